// Sums, means and truth over axes.
#pragma once

#include "chunks.hpp"
#include "operators.hpp"
#include "recompute.hpp"

namespace nabla::detail {

/// For `recompute`: a sum over a divisor, on a scale where no number of terms can overflow.
struct ScaledSum {
    static constexpr double scale = 0x1p-64;
    double divisor;
    double total = 0;

    template <class T>
    static bool doubts(T result) {
        return !is_finite_number(result);
    }

    void add(const double* values, Index count) {
        double sum = 0;
        for (Index i = 0; i < count; ++i) sum += Lane<double>(values[i] * scale).fenced().value;
        total += sum;
    }

    double value() const { return Lane<double>(total / divisor).fenced().value / scale; }
};

/// Whether one of these sums of `x` is not finite. Many are first summed in turn, which is faster than a search.
NABLA_LAZY NABLA_NOINLINE bool may_have_overflowed(const Tensor& sums, const Tensor& x) {
    if (!is_float(body(x).dtype) || !device_of(x).is_cpu()) return false;
    return with_float_type(body(sums).dtype, [&](auto total) {
        const auto* const first = elements<decltype(total)>(sums);
        const Index count = shape_of(sums).numel();
        if (count <= 32) return std::any_of(first, first + count, ScaledSum::doubts<decltype(total)>);
        reduce_axis<SumReducer>(first, &total, {1, count, 1});
        return ScaledSum::doubts(total);
    });
}

template <class X>
X sum_over(const X& x, const Reduction& reduction) {
    Tensor sums = reduce<SumReducer>(value_of(x), reduction);
    if (may_have_overflowed(sums, value_of(x))) recompute(sums, value_of(x), reduction, ScaledSum{1});
    const auto rule = [reduction](auto& step) {
        step.give(0, reduction.lined_up(step.upstream).broadcast_to(reduction.input()));
    };
    return record("sum", Keep::Nothing, std::move(sums), rule, x);
}

/// The dtype that means and norms are computed in. For integers it is F64, which unlike F32 holds them.
constexpr DType real_type(DType dtype) { return is_float(dtype) ? float_type(dtype) : DType::F64; }

/// In the `real_type` of `x`.
template <class Values>
Tensor means_of(const Values& x, const Reduction& reduction) {
    NABLA_ON_DEVICE((x), gpu::means_of(x, reduction));
    const DType real = real_type(body(x).dtype);
    Values means = reduce_as<SumReducer>(x, reduction, real, real) / reduction.count();
    if (may_have_overflowed(means, x))
        recompute(means, x, reduction, ScaledSum{static_cast<double>(reduction.count())});
    return means;
}

template <class X>
X mean_over(const X& x, const Reduction& reduction) {
    const auto of_chunk = [](const Tensor& values, const Chunk& chunk) { return means_of(values, chunk.reduction); };
    const auto rule = [reduction](auto& step) {
        step.give(0, reduction.lined_up(step.upstream / reduction.count()).broadcast_to(reduction.input()));
    };
    return record("mean", Keep::Nothing,
                  by_chunks(value_of(x), reduction, float_type(body(x).dtype), nullptr, of_chunk), rule, x);
}

/// Whether the Bool `test(values)` is true of any element. F32 has the fastest kernel to count them.
template <class Test>
Tensor holds_anywhere(const Tensor& x, const Reduction& reduction, const Test& test) {
    const auto of_chunk = [&](const auto& values, const Chunk& chunk) {
        return reduce_as<SumReducer>(test(values), chunk.reduction, DType::F32, DType::F32).ne(0);
    };
    return by_chunks(x, reduction, DType::Bool, reduce_kernel<SumReducer>, of_chunk);
}

template <class X>
Tensor any_over(const X& x, const Reduction& reduction) {
    return holds_anywhere(value_of(x), reduction, [](const auto& values) { return values.ne(0); });
}

template <class X>
Tensor all_over(const X& x, const Reduction& reduction) {
    return holds_anywhere(value_of(x), reduction, [](const auto& values) { return values.eq(0); }).eq(0);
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
NABLA_REDUCTION(Tensor, any)
NABLA_REDUCTION(Tensor, all)

template <class Self>
Self Operations<Self>::cumsum(Axis axis) const {
    const Call call("cumsum", self(), axis);
    NABLA_THROUGH_CPU((self()), [axis](const Self& x) { return x.cumsum(axis); });
    if (is_scalar_along(self(), axis)) return unsqueeze(0).cumsum(0).squeeze(0);
    const Shape& shape = shape_of(self());
    const int along = resolve_axis(axis, shape.rank());
    const DType dtype = compute_type(body(self()).dtype);
    // If the elements have to be copied for the kernel, their sums take their place.
    const Tensor x = dense(value_of(self()), dtype);
    Tensor result = &body(x) == &body(self()) ? uninitialized(shape, dtype) : x;
    if (shape.numel() > 0)
        with_compute_type(dtype, [&](auto type) {
            cumulative_sum(elements<decltype(type)>(x), elements<decltype(type)>(result),
                           split_at(shape, along, along + 1));
        });
    const auto rule = [axis](auto& step) { step.give(0, step.upstream.flip(axis).cumsum(axis).flip(axis)); };
    return record("cumsum", Keep::Nothing, std::move(result), rule, self());
}

} // namespace nabla::detail
