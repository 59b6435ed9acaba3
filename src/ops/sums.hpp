// Sums, means and truth over axes.
#pragma once

#include "chunks.hpp"
#include "comparisons.hpp"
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

/// Whether one of these sums of `x` may not be finite. They are summed in turn, which is faster than a search.
NABLA_LAZY NABLA_NOINLINE bool may_have_overflowed(const Tensor& sums, const Tensor& x) {
    if (!is_float(body(x).dtype) || !device_of(x).is_cpu()) return false;
    return with_float_type(body(sums).dtype, [&](auto total) {
        const auto* const first = elements<decltype(total)>(sums);
        const Index count = shape_of(sums).numel();
        if (count > 32) reduce_axis<SumReducer>(first, &total, {1, count, 1});
        for (Index i = 0; count <= 32 && i < count; ++i) total += first[i];
        return ScaledSum::doubts(total);
    });
}

/// The gradient of a sum: each term gets that of its result.
NABLA_LAZY NABLA_NOINLINE Var spread_back(const Var& upstream, const Reduction& reduction) {
    return reduction.lined_up(upstream).broadcast_to(reduction.input());
}

struct SumOver : Reducing<Linear<1>> {
    static constexpr const char* name = "sum";

    NABLA_LAZY static Spec infer(ReducedAxes axes, const Tensor& x) {
        return reduced_spec(x, axes, compute_type(body(x).dtype));
    }

    NABLA_LAZY static void eval(ReducedAxes axes, const Tensor& x, const Tensor& y) {
        const Reduction reduction(shape_of(x), axes);
        reduce_into<SumReducer>(y, x, reduction, body(y).dtype);
        if (may_have_overflowed(y, x)) recompute(y, x, reduction, ScaledSum{1});
    }

    NABLA_LAZY static Var gradient(ReducedAxes axes, Step& step) {
        return spread_back(step.upstream, Reduction(step.input_shape(0), axes));
    }
};
NABLA_PRIMITIVE(SumOver);
NABLA_REDUCTION(Self, sum, SumOver)

template <class X>
X sum_over(const X& x, const Reduction& reduction) {
    return apply<SumOver>(reduction.axes(), x);
}

/// The dtype that means and norms are computed in. For integers it is F64, which unlike F32 holds them.
constexpr DType real_type(DType dtype) { return is_float(dtype) ? float_type(dtype) : DType::F64; }

/// Fills `y`, which has the `real_type` of `x`.
NABLA_LAZY NABLA_NOINLINE void average_into(const Tensor& y, const Tensor& x, const Reduction& reduction) {
    NABLA_ON_DEVICE((x), gpu::average_into(y, x, reduction));
    reduce_into<SumReducer>(y, x, reduction, body(y).dtype);
    map_into<op::Div>(y, y, reduction.count());
    if (may_have_overflowed(y, x)) recompute(y, x, reduction, ScaledSum{static_cast<double>(reduction.count())});
}

NABLA_LAZY Tensor means_of(const Tensor& x, const Reduction& reduction) {
    Tensor y = uninitialized(reduction.output(), real_type(body(x).dtype), device_of(x));
    average_into(y, x, reduction);
    return y;
}

struct MeanOver : Reducing<Linear<1>> {
    static constexpr const char* name = "mean";

    NABLA_LAZY static Spec infer(ReducedAxes axes, const Tensor& x) {
        return reduced_spec(x, axes, float_type(body(x).dtype));
    }

    NABLA_LAZY static void eval(ReducedAxes axes, const Tensor& x, const Tensor& y) {
        const Reduction reduction(shape_of(x), axes);
        if (is_float(body(x).dtype)) return average_into(y, x, reduction);
        by_chunks(x, reduction, y, nullptr,
                  [](const Tensor& values, const Chunk& chunk) { return means_of(values, chunk.reduction); });
    }

    NABLA_LAZY static Var gradient(ReducedAxes axes, Step& step) {
        const Reduction reduction(step.input_shape(0), axes);
        return spread_back(std::move(step.upstream) / reduction.count(), reduction);
    }
};
NABLA_PRIMITIVE(MeanOver);
NABLA_REDUCTION(Self, mean, MeanOver)

template <class X>
X mean_over(const X& x, const Reduction& reduction) {
    return apply<MeanOver>(reduction.axes(), x);
}

/// Sets `y` to whether `Test(element, 0)` holds of any element. F32 has the fastest kernel to count them.
template <class Test>
void find_any(const Tensor& y, const Tensor& x, ReducedAxes axes) {
    const auto of_chunk = [](const Tensor& values, const Chunk& chunk) {
        return reduce_as<SumReducer>(elementwise<Test, Tensor>(values, 0), chunk.reduction, DType::F32, DType::F32)
            .ne(0);
    };
    by_chunks(x, Reduction(shape_of(x), axes), y, reduce_kernel<SumReducer>, of_chunk);
}

struct AnyOver : Reducing<Discrete<1>> {
    static constexpr const char* name = "any";
    NABLA_LAZY static Spec infer(ReducedAxes axes, const Tensor& x) { return reduced_spec(x, axes, DType::Bool); }
    NABLA_LAZY static void eval(ReducedAxes axes, const Tensor& x, const Tensor& y) { find_any<op::Ne>(y, x, axes); }
};
NABLA_PRIMITIVE(AnyOver);
NABLA_REDUCTION(Tensor, any, AnyOver)

struct AllOver : AnyOver {
    static constexpr const char* name = "all";
    NABLA_LAZY static void eval(ReducedAxes axes, const Tensor& x, const Tensor& y) {
        find_any<op::Eq>(y, x, axes);
        map_into<op::Eq>(y, y, 0);
    }
};
NABLA_PRIMITIVE(AllOver);
NABLA_REDUCTION(Tensor, all, AllOver)

} // namespace nabla::detail
