// The logarithm of a sum of exponentials, which needs care not to overflow.
#pragma once

#include "conversion.hpp"
#include "math.hpp"
#include "sums.hpp"

namespace nabla::detail {

/// What to take off the elements of each result so that their powers are at most 1.
template <class Values>
Tensor exponent_shift(const Values& x, const Reduction& reduction) {
    const DType real = float_type(body(x).dtype);
    const Values largest = reduce_as<MaxReducer>(x, reduction.keeping(), compute_type(body(x).dtype), real);
    return where(largest.isfinite(), largest, 0);
}

template <class X>
X logsumexp_over(const X& x, const Reduction& reduction) {
    const DType real = float_type(body(x).dtype);
    const auto of_chunk = [real](const auto& values, const Chunk& outer) {
        const Reduction& part = outer.reduction;
        const Tensor shift = exponent_shift(values, part);
        // The largest brings a power of 1, which is counted apart so that it does not round the small ones away.
        const auto ones = [&](const auto& terms, const Chunk& chunk) { return terms.eq(chunk.of(shift)).dtype(real); };
        const auto others = [&](const auto& terms, const Chunk& chunk) {
            const Tensor largest = chunk.of(shift);
            return where(terms.eq(largest), 0, (terms - largest).exp());
        };
        return (reduce_mapped<SumReducer>(values, part, real, ones) - 1 +
                reduce_mapped<SumReducer>(values, part, real, others))
                   .log1p() +
               reshaped(shift, part.output());
    };
    const auto rule = [reduction](auto& step) {
        const auto input = step.input(0);
        auto powers = (input.dtype(step.output_dtype()) - exponent_shift(value_of(input), reduction)).exp();
        const auto weights = reduction.lined_up(step.upstream) / sum_over(powers, reduction.keeping());
        step.give(0, std::move(powers) * weights);
    };
    return record("logsumexp", Keep::Inputs, by_chunks(value_of(x), reduction, real, nullptr, of_chunk), rule, x);
}

NABLA_REDUCTION(Self, logsumexp)

} // namespace nabla::detail
