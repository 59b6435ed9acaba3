// Products over axes. A result or a gradient is 0 or infinite only if its true value is out of range, whatever the
// order of the factors.
#pragma once

#include "conversion.hpp"
#include "sums.hpp"
#include "unbounded.hpp"

namespace nabla::detail {

/// For `recompute`.
struct NABLA_TAG UnboundedProduct {
    Unbounded product;

    /// An overflow on the way leaves infinity or NaN, and ProductReducer sees to it that an underflow leaves 0.
    template <class T>
    static bool doubts(T result) {
        return !is_finite_number(result) || result == 0;
    }

    void add(const double* values, Index count) {
        const auto is_moderate = [](double x) { return x == 0 || (std::abs(x) > 0x1p-500 && std::abs(x) < 0x1p500); };
        for (const double* value = values; value != values + count; ++value) {
            // Taking the exponents out is slow, so it waits until it is needed.
            if (is_moderate(product.fraction) && is_moderate(*value)) product.fraction *= *value;
            else product = Unbounded::of(product.fraction, product.exponent) * Unbounded::of(*value);
        }
    }

    double value() const { return times_power_of_two(product.fraction, product.exponent); }
};

/// For each element of a row, the product of all the others. Dividing the whole product by the element would fail at
/// zeros; instead, multiply neighbours, solve that half-size problem, and multiply each by its neighbour.
NABLA_LAZY Var products_of_others(const Var& rows) {
    const Index count = shape_of(rows)[0];
    const Index length = shape_of(rows)[1];
    if (length <= 1) return rows.ones_like();
    const Var pairs = rows.pad(1, 0, length % 2, 1).reshape(count, divide_up(length, 2), 2);
    const Var outside = products_of_others((pairs.narrow(2, 0, 1) * pairs.narrow(2, 1, 1)).squeeze(2));
    return (outside.unsqueeze(2) * pairs.flip(2)).flatten(1).narrow(1, 0, length);
}

/// Whether the product of any run of neighbours in a row, and that of the rest of the row, is well inside the range.
/// Zeros do not count.
template <class T>
bool runs_stay_in_range(const T* rows, Index count, Index length) {
    constexpr double limit = sizeof(T) == 4 ? 0x1p60 : 0x1p500;
    for (Index row = 0; row < count; ++row) {
        double running = 1, lowest = 1, highest = 1;
        for (const T* x = rows + row * length; x != rows + (row + 1) * length; ++x) {
            if (*x != 0) running *= std::abs(static_cast<double>(*x));
            lowest = std::min(lowest, running), highest = std::max(highest, running);
            if (highest >= lowest * limit) return false;
        }
    }
    return true;
}

NABLA_LAZY bool runs_stay_in_range(const Tensor& rows) {
    const Tensor x = readable(rows, float_type(body(rows).dtype));
    return with_float_type(body(x).dtype, [&](auto type) {
        return runs_stay_in_range(elements<decltype(type)>(x), shape_of(x)[0], shape_of(x)[1]);
    });
}

/// Exponents E for which all those products are near 1 in `rows` / 2^E. They are 0 if the rows need none.
struct LevellingExponents : Discrete<1> {
    static constexpr const char* name = "levelling_exponents";

    NABLA_LAZY static Spec infer(Attributes, const Tensor& rows) { return {shape_of(rows), DType::I64}; }

    NABLA_LAZY static void eval(Attributes, const Tensor& rows, const Tensor& exponents) {
        overwrite(exponents, Tensor::zeros({}, DType::I64));
        if (runs_stay_in_range(rows)) return;
        const Tensor factors = dense(rows, DType::F64);
        Unbounded running;
        for (Index i = 0; i < shape_of(rows).numel(); ++i) {
            const double factor = elements<double>(factors)[i];
            if (factor == 0 || !is_finite_number(factor)) continue;
            running = Unbounded{running.fraction} * Unbounded::of(factor);
            elements<Index>(exponents)[i] = running.exponent;
        }
    }
};
NABLA_PRIMITIVE(LevellingExponents);

/// The formula is right at any scale. The `eval` looks at the factors first, and seldom needs to level them.
struct ProductBackward : Reducing<Fused<2>> {
    static constexpr const char* name = "product_backward";

    NABLA_LAZY static Spec infer(ReducedAxes, const Tensor& x, const Tensor& upstream) {
        return {shape_of(x), body(upstream).dtype};
    }

    NABLA_LAZY static void eval(ReducedAxes axes, const Tensor& x, const Tensor& upstream, const Tensor& y) {
        const Reduction reduction(shape_of(x), axes);
        const Tensor rows = reduction.as_rows(x);
        if (!runs_stay_in_range(rows)) return overwrite(y, value_of(formula(axes, x, upstream)));
        const Var gradient = products_of_others(rows) * upstream.reshape(Shape(upstream.numel(), 1));
        overwrite(y, value_of(reduction.from_rows(gradient)));
    }

    NABLA_LAZY static Var formula(ReducedAxes axes, const Var& x, const Var& upstream) {
        const Reduction reduction(shape_of(x), axes);
        const Var rows = reduction.as_rows(x).on(Device::cpu()); // no shader can take a number apart
        const Var weights = upstream.reshape(Shape(upstream.numel(), 1)).on(Device::cpu());
        const Tensor exponents = apply<LevellingExponents>({}, rows);
        const Var others = products_of_others(shifted(rows, 0 - exponents));
        return reduction.from_rows(shifted(others * weights, exponents.sum(1, true) - exponents));
    }
};
NABLA_PRIMITIVE(ProductBackward);

struct ProductOver : Reducing<Nonlinear<1, Keep::Inputs>> {
    static constexpr const char* name = "product";

    NABLA_LAZY static Spec infer(ReducedAxes axes, const Tensor& x) {
        return reduced_spec(x, axes, compute_type(body(x).dtype));
    }

    NABLA_LAZY static void eval(ReducedAxes axes, const Tensor& x, const Tensor& y) {
        const Reduction reduction(shape_of(x), axes);
        reduce_into<ProductReducer>(y, x, reduction, body(y).dtype);
        if (is_float(body(x).dtype) && device_of(x).is_cpu()) recompute(y, x, reduction, UnboundedProduct());
    }

    NABLA_LAZY static Var gradient(ReducedAxes axes, Step& step) {
        return apply<ProductBackward>(axes, step.input(0), step.upstream);
    }
};
NABLA_PRIMITIVE(ProductOver);
NABLA_REDUCTION(Self, product, ProductOver)

} // namespace nabla::detail
