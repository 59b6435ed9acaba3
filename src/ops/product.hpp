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
template <class X>
X products_of_others(const X& rows) {
    const Index count = shape_of(rows)[0];
    const Index length = shape_of(rows)[1];
    if (length <= 1) return rows.ones_like();
    const X pairs = rows.pad(1, 0, length % 2, 1).reshape(count, divide_up(length, 2), 2);
    const X outside = products_of_others((pairs.narrow(2, 0, 1) * pairs.narrow(2, 1, 1)).squeeze(2));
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

/// I64 exponents E for which all those products are near 1 in `rows` / 2^E. Undefined if the rows need none.
NABLA_LAZY Tensor levelling_exponents(const Tensor& rows) {
    const Tensor x = readable(rows, float_type(body(rows).dtype));
    const Index count = shape_of(x)[0], length = shape_of(x)[1];
    return with_float_type(body(x).dtype, [&](auto type) -> Tensor {
        const auto* const factors = elements<decltype(type)>(x);
        if (runs_stay_in_range(factors, count, length)) return {};
        Tensor exponents = Tensor::zeros(shape_of(x), DType::I64);
        Unbounded running;
        for (Index i = 0; i < count * length; ++i) {
            if (factors[i] == 0 || !is_finite_number(factors[i])) continue;
            running = Unbounded{running.fraction} * Unbounded::of(factors[i]);
            elements<Index>(exponents)[i] = running.exponent;
        }
        return exponents;
    });
}

template <class X>
X product_gradient(const X& x, const X& upstream, const Reduction& reduction) {
    const X rows = reduction.as_rows(x);
    const X weights = upstream.reshape(Shape(upstream.numel(), 1));
    const Tensor exponents = levelling_exponents(value_of(rows));
    if (!exponents.defined()) return reduction.from_rows(products_of_others(rows) * weights);
    const X others = products_of_others(shifted(rows.on(Device::cpu()), 0 - exponents));
    return reduction.from_rows(shifted(others * weights.on(Device::cpu()), exponents.sum(1, true) - exponents));
}

template <class X>
X product_over(const X& x, const Reduction& reduction) {
    Tensor products = reduce<ProductReducer>(value_of(x), reduction);
    if (is_float(body(x).dtype) && device_of(x).is_cpu())
        recompute(products, value_of(x), reduction, UnboundedProduct());
    const auto rule = [reduction](auto& step) {
        step.give(0, product_gradient(step.input(0), step.upstream, reduction));
    };
    return record("product", Keep::Inputs, std::move(products), rule, x);
}

NABLA_REDUCTION(Self, product)

} // namespace nabla::detail
