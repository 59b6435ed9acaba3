// Layer and RMS normalization, and their gradients. Each group is one run, a row, and each position along it has a
// weight and a bias.
#pragma once

#include "moments.hpp"

namespace nabla::detail {

enum class Normalization : std::uint8_t {
    Layer,
    Rms,    ///< nothing is subtracted
    Batch,  ///< see batch_norm.hpp
    Frozen, ///< the same, with moments that are given
};

namespace NABLA_ISA {

template <class T>
struct NormalizeArrays {
    Normalization kind;
    Groups groups;
    const T* x;
    const T* weights; ///< may be null
    Moments<T>* moments;
};

struct NormalizeKernel {
    /// `biases` may be null.
    template <class V, class T>
    NABLA_INLINE static void run(NormalizeArrays<T> in, const T* biases, double eps, T* y, Index begin, Index end) {
        const Groups rows{1, in.groups.count, in.groups.length};
        const Index batch = rows_in_step<V>(rows.length);
        for (Index row = begin, measured = begin; row < end; ++row) {
            if (measured == row)
                for (; measured < std::min(row + batch, end); ++measured)
                    in.moments[measured] = measure<V>(in.x, rows, measured, in.kind != Normalization::Rms, eps).moments;
            const Moments<T> moments = in.moments[row];
            const Index at = row * rows.length;
            for_vectors<V>(rows.length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                span.store(y + at + i, V::fma(moments.standardize(span.load(in.x + at + i)),
                                              in.weights ? span.load(in.weights + i) : V(1),
                                              biases ? span.load(biases + i) : V(0)));
            });
        }
    }
};

template <class T>
void normalize_groups(const NormalizeArrays<T>& in, const T* biases, double eps, T* y) {
    parallel_ranges(in.groups.count, in.groups.size() * 3,
                    [&](Index begin, Index end) { costly_call<NormalizeKernel, T>(in, biases, eps, y, begin, end); });
}

/// Where the gradients go; null for those that nobody wants. Weights and biases get one row of sums for each block
/// of groups, which must start as zeros.
template <class T>
struct NormalizeGradients {
    T* x;
    T* weights;
    T* biases;
    Index block;
};

struct NormalizeBackwardKernel {
    template <class V, class T>
    NABLA_INLINE static void run(NormalizeArrays<T> in, const T* upstream, NormalizeGradients<T> out, Index begin,
                                 Index end) {
        const Index length = in.groups.length;
        const auto weighted = [&](Index at, Index i, auto span) NABLA_INLINE_LAMBDA {
            return in.weights ? span.load(upstream + at + i) * span.load(in.weights + i) : span.load(upstream + at + i);
        };
        for (Index row = begin; row < end; ++row) {
            const Moments<T> moments = in.moments[row];
            const Index at = row * length;
            T* const weight_sums = out.weights ? out.weights + row / out.block * length : nullptr;
            T* const bias_sums = out.biases ? out.biases + row / out.block * length : nullptr;
            const Pair<double> sums = sum_pairs<V>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                const V standard = moments.standardize(span.load(in.x + at + i));
                const V plain = span.load(upstream + at + i), gradient = weighted(at, i, span);
                if (weight_sums) span.store(weight_sums + i, V::fma(plain, standard, span.load(weight_sums + i)));
                if (bias_sums) span.store(bias_sums + i, plain + span.load(bias_sums + i));
                return Pair<V>{gradient, gradient * standard};
            });
            if (!out.x) continue;

            // What would only shift or stretch the whole row is taken out, since normalizing undoes it.
            const V shift = in.kind == Normalization::Rms ? 0 : sums.first / static_cast<double>(length);
            const V stretch = sums.second / static_cast<double>(length);
            for_vectors<V>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                const V undone = V::fma(moments.standardize(span.load(in.x + at + i)), stretch, shift);
                span.store(out.x + at + i, (weighted(at, i, span) - undone) * moments.slope());
            });
        }
    }
};

template <class T>
void normalize_groups_backward(const NormalizeArrays<T>& in, const T* upstream, const NormalizeGradients<T>& out) {
    const Index count = in.groups.count;
    parallel_ranges(divide_up(count, out.block), out.block * in.groups.size() * 4, [&](Index begin, Index end) {
        costly_call<NormalizeBackwardKernel, T>(in, upstream, out, begin * out.block, std::min(count, end * out.block));
    });
}

} // namespace NABLA_ISA
} // namespace nabla::detail
