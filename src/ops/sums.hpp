// Sums, means, products and truth over axes.
#pragma once

#include "operators.hpp"
#include "reduction.hpp"

namespace nabla::detail {

template <class X>
X sum_over(const X& x, const Reduction& reduction) {
    const auto rule = [reduction](auto& step) {
        step.give(0, reduction.lined_up(step.upstream).broadcast_to(reduction.input()));
    };
    return record("sum", Keep::Nothing, reduce<SumReducer>(value_of(x), reduction), rule, x);
}

/// Integers are averaged in F64, which unlike F32 holds them.
template <class X>
X as_real(const X& x) {
    return is_float(body(x).dtype) ? x.dtype(float_type(body(x).dtype)) : x.f64();
}

template <class X>
X mean_over(const X& x, const Reduction& reduction) {
    const auto rule = [reduction](auto& step) {
        step.give(0, reduction.lined_up(step.upstream / reduction.count()).broadcast_to(reduction.input()));
    };
    const Tensor mean = reduce<SumReducer>(as_real(value_of(x)), reduction) / reduction.count();
    return record("mean", Keep::Nothing, cast(mean, float_type(body(x).dtype)), rule, x);
}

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

template <class X>
X product_over(const X& x, const Reduction& reduction) {
    const auto rule = [reduction](auto& step) {
        step.give(0, reduction.from_rows(products_of_others(reduction.as_rows(step.input(0)))) *
                         reduction.lined_up(step.upstream));
    };
    return record("product", Keep::Inputs, reduce<ProductReducer>(value_of(x), reduction), rule, x);
}

template <class X>
Tensor any_over(const X& x, const Reduction& reduction) {
    return reduce<SumReducer>(x.ne(0).f32(), reduction).ne(0);
}

template <class X>
Tensor all_over(const X& x, const Reduction& reduction) {
    return reduce<SumReducer>(x.eq(0).f32(), reduction).eq(0);
}

/// Defines both forms of a reduction from its function `name_over`.
#define NABLA_REDUCTION(Result, name)                                                                                  \
    template <class Self>                                                                                              \
    Result Operations<Self>::name() const {                                                                            \
        const Call call(#name, self());                                                                                \
        return name##_over(self(), Reduction(shape_of(self())));                                                       \
    }                                                                                                                  \
    template <class Self>                                                                                              \
    Result Operations<Self>::name(const Axes& axes, Flag keep_dims) const {                                            \
        const Call call(#name, self(), axes);                                                                          \
        return name##_over(self(), Reduction(shape_of(self()), axes, keep_dims));                                      \
    }

NABLA_REDUCTION(Self, sum)
NABLA_REDUCTION(Self, mean)
NABLA_REDUCTION(Self, product)
NABLA_REDUCTION(Tensor, any)
NABLA_REDUCTION(Tensor, all)

template <class Self>
Self Operations<Self>::cumsum(Axis axis) const {
    const Call call("cumsum", self(), axis);
    NABLA_THROUGH_CPU((self()), [axis](const Self& x) { return x.cumsum(axis); });
    const Shape& shape = shape_of(self());
    const int along = resolve_axis(axis, shape.rank());
    const Tensor x = dense(value_of(self()), compute_type(body(self()).dtype));
    Tensor result = uninitialized(shape, body(x).dtype);
    if (shape.numel() > 0)
        with_compute_type(body(x).dtype, [&](auto type) {
            cumulative_sum(elements<decltype(type)>(x), elements<decltype(type)>(result),
                           split_at(shape, along, along + 1));
        });
    const auto rule = [axis](auto& step) { step.give(0, step.upstream.flip(axis).cumsum(axis).flip(axis)); };
    return record("cumsum", Keep::Nothing, std::move(result), rule, self());
}

} // namespace nabla::detail
