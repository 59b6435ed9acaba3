// Numbers whose exponents are kept apart, so that long products neither overflow nor underflow.
#pragma once

#include "conversion.hpp"
#include "shapes.hpp"

namespace nabla::detail {

/// std::ldexp for any exponent.
template <class T>
T times_power_of_two(T value, Index exponent) {
    constexpr Index beyond_any_double = 1 << 12;
    return std::ldexp(value, static_cast<int>(std::clamp(exponent, -beyond_any_double, beyond_any_double)));
}

/// fraction * 2^exponent: a number with the precision of a double, and no limit to its range.
struct NABLA_TAG Unbounded {
    double fraction = 1;
    Index exponent = 0;

    static Unbounded of(double value, Index exponent = 0) {
        int own = 0;
        const double fraction = std::frexp(value, &own);
        return {fraction, exponent + own};
    }

    Unbounded operator*(const Unbounded& other) const {
        return of(fraction * other.fraction, exponent + other.exponent);
    }
    Unbounded operator/(const Unbounded& other) const {
        return of(fraction / other.fraction, exponent - other.exponent);
    }

    double value() const { return fraction == 0 ? 0 : times_power_of_two(fraction, exponent); }

    double sign() const { return fraction > 0 ? 1 : fraction < 0 ? -1 : 0; }

    double log_magnitude() const {
        constexpr double log_of_two = 0.693147180559945309417;
        if (std::abs(exponent) <= 1) return std::log(std::abs(value())); // near 1 the two terms below would cancel
        return std::log(std::abs(fraction)) + static_cast<double>(exponent) * log_of_two;
    }
};

/// x 2^exponents, where the powers themselves might overflow. The I64 exponents broadcast to the shape of `x`.
struct Ldexp : Linear<2> {
    static constexpr const char* name = "ldexp";
    static constexpr int constant_inputs = 1;

    NABLA_LAZY static Spec infer(Attributes, const Tensor& x, const Tensor&) {
        return {shape_of(x), float_type(body(x).dtype)};
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& x, const Tensor& exponents, const Tensor& y) {
        const Tensor each = exponents.broadcast_to(shape_of(x)).contiguous();
        overwrite(y, x);
        with_float_type(body(y).dtype, [&](auto type) {
            auto* const first = elements<decltype(type)>(y);
            std::transform(first, first + shape_of(x).numel(), elements<Index>(each), first,
                           times_power_of_two<decltype(type)>);
        });
    }

    NABLA_LAZY static Var gradient(Attributes, Step& step);
};
NABLA_PRIMITIVE(Ldexp);

template <class X>
X shifted(const X& x, const Tensor& exponents) {
    return apply<Ldexp>({}, x, exponents);
}

template <class>
Var Ldexp::gradient(Attributes, Step& step) {
    return shifted(step.upstream, step.constant_input(1));
}

} // namespace nabla::detail
