// The error bounds that docs/operations.md states, over the whole range of each function.
#include "nablatensor.hpp"

#include "operations/elementwise.hpp"

namespace transcendental_tests {

using namespace support;
using operations::log_of_sum;
using Real = long double;

struct Bound {
    Op op;
    double single_ulps;
    double double_ulps;
    Real (*reference)(Real, Real);
};

/// In the form that cannot overflow, since long double may be no wider than double.
Real logistic(Real x) { return std::exp(std::min<Real>(x, 0)) / (1 + std::exp(-std::abs(x))); }

/// The special values, every power of two with its neighbours, random numbers of every magnitude, and many moderate
/// ones.
template <class T>
std::vector<T> whole_range(Inputs& inputs) {
    using Limits = std::numeric_limits<T>;
    std::vector<T> values = {0, Limits::infinity(), Limits::quiet_NaN(), Limits::max()};
    for (int exponent = Limits::min_exponent - Limits::digits; exponent < Limits::max_exponent; ++exponent) {
        const T power = std::ldexp(T{1}, exponent);
        values.insert(values.end(), {power, std::nextafter(power, T{0}), power * static_cast<T>(inputs.real(1, 1.99))});
    }
    for (int i = 0; i < 3000; ++i) values.push_back(static_cast<T>(std::exp2(inputs.real(-4, i % 4 == 0 ? 21 : 4))));
    for (int i = 0; i < 200; ++i) // where exp overflows and underflows, and where sin and cos are 0
        values.insert(values.end(), {std::log(Limits::max()) * static_cast<T>(inputs.real(0.98, 1.06)),
                                     static_cast<T>(static_cast<Real>(inputs.integer(1, 8000)) * std::acos(Real{0}))});
    for (std::size_t i = values.size(); i-- > 0;) values.push_back(-values[i]);
    return values;
}

template <class T>
std::string first_violation(const Bound& bound, const std::vector<T>& xs, const std::vector<T>& ys) {
    using Limits = std::numeric_limits<T>;
    const Op& op = bound.op;
    const Tensor result = op.arity() == 1 ? op(Tensor::from(xs)) : op(Tensor::from(xs), Tensor::from(ys));
    const std::vector<T> values = result.to_vector<T>();
    // Without a wider type the reference has an error of its own.
    const double slack = sizeof(Real) > sizeof(T) ? 0 : 2;
    for (std::size_t i = 0; i < xs.size(); ++i) {
        const Real exact = bound.reference(xs[i], ys[i]);
        const auto rounded = static_cast<T>(exact);
        const T actual = values[i];
        const Real least_scale = op == Op::logaddexp() ? 1 : Limits::min();
        const Real scale = std::max<Real>(std::abs(op == Op::gelu() ? xs[i] : exact), least_scale);
        bool is_right = std::isnan(rounded) ? std::isnan(actual) : actual == rounded;
        if (!is_right && std::isfinite(rounded))
            is_right = std::abs(std::ldexp(actual - exact, Limits::digits - 1 - std::ilogb(scale))) <=
                       (sizeof(T) == 4 ? bound.single_ulps : bound.double_ulps) + slack;
        if (op == Op::sigmoid() && exact < Limits::min()) is_right |= actual == 0;
        if ((op == Op::log_sigmoid() || op == Op::mish()) && std::exp(-std::abs(Real{xs[i]})) < Limits::min())
            is_right |= std::abs(actual - exact) <= Limits::min() * (op == Op::mish() ? 1000 : 1);
        if (sizeof(T) == 4 && !has_subnormal_floats)
            is_right |= std::fpclassify(xs[i]) == FP_SUBNORMAL || std::abs(actual - exact) <= Limits::min();
        if (exact == 0 && op != Op::log_sigmoid() && std::signbit(actual) != std::signbit(rounded)) is_right = false;
        if (!is_right) return text(op, "(", xs[i], ", ", ys[i], ") is ", actual, ", not ", exact);
    }
    return "";
}

TEST_CASE_TEMPLATE("each transcendental keeps its stated bound", T, float, double) {
    const Bound bounds[] = {
        {Op::exp(), 1.5, 1.5, [](Real x, Real) { return std::exp(x); }},
        {Op::expm1(), 2, 2.5, [](Real x, Real) { return std::expm1(x); }},
        {Op::log(), 1.5, 1.5, [](Real x, Real) { return std::log(x); }},
        {Op::log1p(), 2, 2, [](Real x, Real) { return std::log1p(x); }},
        {Op::sin(), 3, 3, [](Real x, Real) { return reference_sine(x, 0); }},
        {Op::cos(), 3, 3, [](Real x, Real) { return reference_sine(x, 1); }},
        {Op::exp2(), 1.5, 1.5, [](Real x, Real) { return std::exp2(x); }},
        {Op::log2(), 2, 2, [](Real x, Real) { return std::log2(x); }},
        {Op::log10(), 2.5, 2.5, [](Real x, Real) { return std::log10(x); }},
        {Op::tan(), 4, 4, [](Real x, Real) { return reference_sine(x, 0) / reference_sine(x, 1); }},
        {Op::asin(), 2.5, 2.5, [](Real x, Real) { return std::asin(x); }},
        {Op::acos(), 1.5, 1.5, [](Real x, Real) { return std::acos(x); }},
        {Op::atan(), 2.5, 2.5, [](Real x, Real) { return std::atan(x); }},
        {Op::sinh(), 2.5, 2.5, [](Real x, Real) { return std::sinh(x); }},
        {Op::cosh(), 2, 2, [](Real x, Real) { return std::cosh(x); }},
        {Op::asinh(), 3, 3, [](Real x, Real) { return std::asinh(x); }},
        {Op::acosh(), 3, 3, [](Real x, Real) { return std::acosh(x); }},
        {Op::atanh(), 3, 3, [](Real x, Real) { return std::atanh(x); }},
        {Op::log_sigmoid(), 3, 3, [](Real x, Real) { return -log_of_sum(-x, 0); }},
        {Op::mish(), 5, 5, [](Real x, Real) { return x * std::tanh(log_of_sum(x, 0)); }},
        {Op::tanh(), 5, 3.5, [](Real x, Real) { return std::tanh(x); }},
        {Op::erf(), 6, 3, [](Real x, Real) { return std::erf(x); }},
        {Op::sigmoid(), 3, 3, [](Real x, Real) { return logistic(x); }},
        {Op::softplus(), 3, 3, [](Real x, Real) { return x > 20 ? x : std::log1p(std::exp(x)); }},
        {Op::gelu(), 2.5, 2.5, [](Real x, Real) { return x / 2 * std::erfc(-x / std::sqrt(Real{2})); }}};
    Inputs inputs;
    const std::vector<T> xs = whole_range<T>(inputs);
    for (const Bound& bound : bounds) CHECK(first_violation(bound, xs, xs) == "");

    // Exponents that take the result anywhere in its range, whole ones, and every pair of special values.
    const Bound power{Op::pow(), 2, 2, [](Real x, Real y) { return std::pow(x, y); }};
    std::vector<T> spread, whole, bases, exponents;
    for (const T x : xs) {
        const double octaves = inputs.real(-1.1, 1.1) * std::numeric_limits<T>::max_exponent;
        spread.push_back(static_cast<T>(octaves) / std::log2(std::abs(x)));
        whole.push_back(static_cast<T>(inputs.integer(-6, 6)));
    }
    const double special[] = {0, 0.25, 0.5, 1, 2, 3, 5, 0x1p24, 1e30, inf, not_a_number};
    for (const double x : special)
        for (const double y : special)
            for (int signs = 0; signs < 4; ++signs) {
                bases.push_back(static_cast<T>(signs % 2 == 0 ? x : -x));
                exponents.push_back(static_cast<T>(signs / 2 == 0 ? y : -y));
            }
    CHECK(first_violation(power, xs, spread) == "");
    CHECK(first_violation(power, xs, whole) == "");
    CHECK(first_violation(power, bases, exponents) == "");

    // The same pairs of special values, pairs of like size, and pairs of any ratio.
    const Bound binary_bounds[] = {{Op::atan2(), 2.5, 2.5, [](Real x, Real y) { return std::atan2(x, y); }},
                                   {Op::hypot(), 1.5, 1.5, [](Real x, Real y) { return std::hypot(x, y); }},
                                   {Op::logaddexp(), 1.5, 1.5, log_of_sum},
                                   {Op::fmod(), 0, 0, [](Real x, Real y) { return std::fmod(x, y); }}};
    std::vector<T> near;
    for (const T x : xs) near.push_back(x * static_cast<T>(inputs.real(-1, 1)));
    for (const Bound& bound : binary_bounds) {
        CHECK(first_violation(bound, bases, exponents) == "");
        CHECK(first_violation(bound, xs, near) == "");
        CHECK(first_violation(bound, xs, {xs.rbegin(), xs.rend()}) == "");
    }
}

TEST_CASE("whole powers of 2 and 10 have whole logarithms") {
    for (const DType dtype : {F32, F64}) {
        const Int octaves = dtype == F32 ? 126 : 1022, decades = dtype == F32 ? 37 : 307;
        std::vector<double> twos, tens;
        for (Int n = -octaves; n <= octaves + 1; ++n) twos.push_back(std::ldexp(1.0, static_cast<int>(n)));
        for (Int n = -decades; n <= decades + 1; ++n) tens.push_back(std::stod(text("1e", n)));
        const Tensor exponents = Tensor::arange(-octaves, octaves + 2, 1, dtype), powers = Tensor::from(twos);
        CHECK_SAME(exponents.exp2(), powers);
        CHECK_SAME(powers.dtype(dtype).log2(), exponents);
        CHECK_SAME(Tensor::from(tens).dtype(dtype).log10(), Tensor::arange(-decades, decades + 2, 1, dtype));
    }
}

TEST_CASE("quotients, roots and rounding are exactly those of the scalar instructions") {
    Inputs inputs;
    const Tensor x =
        concat({inputs.reals({200}, -1e3, 1e3), tensor({0, -0.0, 2.5, -0.3, 1e-44, 5e9, 3e38, inf}, F64)}).f32();
    const Tensor y = x.flip(0);
    const auto expected = [&](float (*function)(float, float)) {
        return tabulate(x.shape(), [&](const Dims& i) {
            return function(static_cast<float>(x.at(i)), static_cast<float>(y.at(i)));
        });
    };
    CHECK_SAME(x / y, expected([](float a, float b) { return a / b; }));
    CHECK_SAME(x.sqrt(), expected([](float a, float) { return std::sqrt(a); }));
    CHECK_SAME(x.floor(), expected([](float a, float) { return std::floor(a); }));
    CHECK_SAME(x.round(), expected([](float a, float) { return std::nearbyint(a); }));
}

TEST_CASE("rounding to zero keeps the sign") {
    for (const DType dtype : {F32, F64}) {
        const Tensor x = tensor({-0.0, 0, -0.25, 0.25}, dtype);
        CHECK_SAME(x.floor().reciprocal(), tensor({-inf, inf, -1, inf}));
        CHECK_SAME(x.ceil().reciprocal(), tensor({-inf, inf, -inf, 1}));
        CHECK_SAME(x.round().reciprocal(), tensor({-inf, inf, -inf, inf}));
        CHECK_SAME(x.trunc().reciprocal(), tensor({-inf, inf, -inf, inf}));
    }
}

TEST_CASE("tanh and erf reach 1 and never pass it") {
    for (const DType dtype : {F32, F64}) {
        const Tensor x = Tensor::linspace(0, 25, 20001, dtype);
        for (const Tensor& y : {x.tanh(), x.erf(), -(-x).tanh(), -(-x).erf()}) CHECK_SAME(y.max(), tensor({1}));
        const Tensor distant = tensor({-1e30, -25, 25, 1e30}, dtype);
        for (const Tensor& y : {distant.tanh(), distant.erf()}) CHECK_SAME(y, distant.sign());
        CHECK_SAME(distant.gelu(), distant.relu());
    }
}

} // namespace transcendental_tests
