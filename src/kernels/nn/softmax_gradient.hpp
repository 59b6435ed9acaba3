// The gradients of softmax and log_softmax.
//
// Adding one number to all the logits changes nothing, so their gradients sum to 0. That matters where one probability,
// the leader, is close to 1. By the usual formula its gradient is the difference of two numbers that are nearly equal,
// and only rounding error is left. So it is taken to be minus the sum of the others.
#pragma once

#include "softmax.hpp"

namespace nabla::detail {

/// A probability above this is a leader. Below it the usual formula loses at most four bits.
inline constexpr double leading_probability = 15.0 / 16;
inline constexpr double leading_log_probability = -0.06453852113757118;

namespace NABLA_ISA {

/// The formulas of both functions, in terms of an output `y` and its upstream gradient.
struct SoftmaxSlope {
    bool logarithm;

    /// What an element adds to the total of its row.
    template <class V>
    NABLA_INLINE V term(const V& y, const V& upstream) const {
        return logarithm ? upstream : upstream * y;
    }
    template <class V>
    NABLA_INLINE V gradient(const V& y, const V& upstream, const V& total) const {
        return logarithm ? upstream - vec::exp_of_negative(y) * total : (upstream - total).fenced() * y;
    }
    /// The output above which an element leads.
    double threshold() const { return logarithm ? leading_log_probability : leading_probability; }
};

struct SoftmaxBackwardKernel {
    template <class V, class T>
    NABLA_INLINE static void run(const T* y, const T* upstream, T* dx, Index rows, Index length, SoftmaxSlope slope) {
        const V threshold = slope.threshold();
        for (Index row = 0; row < rows; ++row, y += length, upstream += length, dx += length) {
            const V total = sum_terms<V>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                return slope.term(span.load(y + i), span.load(upstream + i));
            });
            V largest = threshold;
            for_vectors<V>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                const V output = span.load(y + i);
                span.store(dx + i, slope.gradient(output, span.load(upstream + i), total));
                largest = span.padded(output, threshold).at_least(largest);
            });
            if (!V::any(largest > threshold)) continue;

            const V balance = 0 - sum_terms<V>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                                  return V::select(span.load(y + i) > threshold, 0, span.load(dx + i));
                              });
            for_vectors_compactly<V>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                span.store(dx + i, V::select(span.load(y + i) > threshold, balance, span.load(dx + i)));
            });
        }
    }
};

/// The same down `width` columns of `length` rows.
struct ColumnSoftmaxBackwardKernel {
    template <class V, class T>
    NABLA_INLINE static void run(const T* y, const T* upstream, T* dx, ColumnStrip strip, SoftmaxSlope slope) {
        alignas(V) T totals[ColumnStrip::most_columns] = {}, balances[ColumnStrip::most_columns] = {};
        const V threshold = slope.threshold();
        strip.each_vector<V>([&](Index at, Index i, auto span) NABLA_INLINE_LAMBDA {
            (V::load(totals + i) + slope.term(span.load(y + at), span.load(upstream + at))).store(totals + i);
        });
        strip.each_vector<V, true>([&](Index at, Index i, auto span) NABLA_INLINE_LAMBDA {
            const V output = span.load(y + at);
            const V gradient = slope.gradient(output, span.load(upstream + at), V::load(totals + i));
            span.store(dx + at, gradient);
            (V::load(balances + i) - V::select(output > threshold, 0, gradient)).store(balances + i);
        });
        strip.each_vector<V>([&](Index at, Index i, auto span) NABLA_INLINE_LAMBDA {
            span.store(dx + at, V::select(span.load(y + at) > threshold, V::load(balances + i), span.load(dx + at)));
        });
    }
};

/// `y` is what `softmax_axis` gave.
template <class T>
void softmax_backward_axis(const T* y, const T* upstream, T* dx, const AxisSplit& split, bool logarithm) {
    const SoftmaxSlope slope{logarithm};
    if (split.inner == 1)
        return parallel_ranges(split.outer, split.length * (logarithm ? 8 : 2), [&](Index begin, Index end) {
            const Index at = begin * split.length;
            costly_call<SoftmaxBackwardKernel, T>(y + at, upstream + at, dx + at, end - begin, split.length, slope);
        });
    if constexpr (has_vectors)
        for_column_strips(split, [&](Index at, ColumnStrip strip) {
            simd_call<ColumnSoftmaxBackwardKernel, T>(y + at, upstream + at, dx + at, strip, slope);
        });
}

} // namespace NABLA_ISA
} // namespace nabla::detail
