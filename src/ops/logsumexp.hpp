// The logarithm of a sum of exponentials, which needs care not to overflow.
#pragma once

#include "conversion.hpp"
#include "math.hpp"
#include "sums.hpp"

namespace nabla::detail {

/// What to take off the elements of each result so that their powers are at most 1.
struct ExponentShift : Reducing<Discrete<1>> {
    static constexpr const char* name = "exponent_shift";

    NABLA_LAZY static Spec infer(ReducedAxes axes, const Tensor& x) {
        return reduced_spec(x, axes, float_type(body(x).dtype));
    }

    NABLA_LAZY static void eval(ReducedAxes axes, const Tensor& x, const Tensor& y) {
        const Tensor largest =
            reduce_as<MaxReducer>(x, Reduction(shape_of(x), axes), compute_type(body(x).dtype), body(y).dtype);
        map_into<op::Where>(y, largest.isfinite(), largest, 0);
    }
};
NABLA_PRIMITIVE(ExponentShift);

struct LogSumExp : Reducing<Nonlinear<1, Keep::Inputs>> {
    static constexpr const char* name = "logsumexp";

    NABLA_LAZY static Spec infer(ReducedAxes axes, const Tensor& x) {
        return reduced_spec(x, axes, float_type(body(x).dtype));
    }

    NABLA_LAZY static void eval(ReducedAxes axes, const Tensor& x, const Tensor& y) {
        const DType real = body(y).dtype;
        by_chunks(x, Reduction(shape_of(x), axes), y, nullptr, [real](const Tensor& values, const Chunk& outer) {
            const Reduction& part = outer.reduction;
            const Tensor shift = apply<ExponentShift>(part.axes().keeping(), values);
            // The largest brings a power of 1, which is counted apart so that it does not round the small ones away.
            const auto ones = [&](const Tensor& terms, const Chunk& chunk) {
                return terms.eq(chunk.of(shift)).dtype(real);
            };
            const auto others = [&](const Tensor& terms, const Chunk& chunk) {
                const Tensor largest = chunk.of(shift);
                return where(terms.eq(largest), 0, (terms - largest).exp());
            };
            Tensor rest = reduce_mapped<SumReducer>(values, part, real, ones) - 1 +
                          reduce_mapped<SumReducer>(values, part, real, others);
            return std::move(rest).log1p() + reshaped(shift, part.output());
        });
    }

    /// The softmax of the input, times the upstream gradient.
    NABLA_LAZY static Var gradient(ReducedAxes axes, Step& step) {
        const Var x = step.input(0);
        Var powers = (x.dtype(step.output_dtype()) - apply<ExponentShift>(axes.keeping(), x)).exp();
        const Var weights =
            Reduction(shape_of(x), axes).lined_up(step.upstream) / apply<SumOver>(axes.keeping(), powers);
        return std::move(powers) * weights;
    }
};
NABLA_PRIMITIVE(LogSumExp);
NABLA_REDUCTION(Self, logsumexp, LogSumExp)

} // namespace nabla::detail
