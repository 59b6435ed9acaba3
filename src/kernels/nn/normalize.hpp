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
        const Index length = in.groups.length;
        const Index batch = std::min<Index>(rows_in_step<V>(length), V::width);
        for (Index first = begin; first < end; first += batch) {
            const Index count = std::min(batch, end - first);
            measure_rows<V>(in, first, count, eps, y);
            for (Index row = first; row < first + count; ++row) {
                const Moments<T> moments = in.moments[row];
                const T* const x = in.x + row * length;
                if (is_common<V> && in.weights && biases && moments.centre == 0 && moments.scale == 1)
                    store_vectors<V>(y + row * length, length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                        const V standard = (span.load(x + i) - moments.residue) * moments.inverse_deviation;
                        return V::fma(standard, span.load(in.weights + i), span.load(biases + i));
                    });
                else
                    store_vectors<V>(y + row * length, length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                        return V::fma(moments.standardize(span.load(x + i)),
                                      in.weights ? span.load(in.weights + i) : V(1),
                                      biases ? span.load(biases + i) : V(0));
                    });
            }
        }
    }

private:
    /// Only these are worth the code of the shortcuts.
    template <class V>
    static constexpr bool is_common = V::width > 1 && vec::is_single<V>;

    /// Rows that are no longer than one block of a sum make the first attempt of `measure` together.
    template <class V, class T>
    NABLA_INLINE static void measure_rows(const NormalizeArrays<T>& in, Index first, Index count, double eps,
                                          const T* y) {
        const Groups rows{1, in.groups.count, in.groups.length};
        const bool is_centred = in.kind != Normalization::Rms,
                   is_short = is_common<V> && rows.length <= vectors_in_block * V::width;
        T sums[to_size(V::width)] = {}, squares[to_size(V::width)] = {};
        if constexpr (is_common<V>)
            if (is_short)
                sum_rows<V>(in.x + first * rows.length, y + first * rows.length, count, rows.length, sums, squares);
        for (Index i = 0; i < count; ++i) {
            if (is_short) {
                const GroupSpread<T> spread({static_cast<double>(sums[i]), static_cast<double>(squares[i])},
                                            static_cast<double>(rows.length), is_centred);
                in.moments[first + i] = spread.moments(0, eps);
                if (spread.is_well_centred() && is_finite_number(squares[i]) && !spread.is_tiny(eps)) continue;
            }
            in.moments[first + i] = measure<V>(in.x, rows, first + i, is_centred, eps, is_short).moments;
        }
    }

    /// The lanes of all these sums are folded at once, and meanwhile the cache fetches the output `y`.
    template <class V, class T>
    NABLA_INLINE static void sum_rows(const T* x, const T* y, Index count, Index length, T* sums, T* squares) {
        V sums_in_lanes[to_size(V::width)], squares_in_lanes[to_size(V::width)];
        NABLA_UNROLL
        for (int row = 0; row < V::width; ++row) sums_in_lanes[row] = squares_in_lanes[row] = 0;
        for (Index row = 0; row < count; ++row, x += length, y += length) {
            Pair<V> even{0, 0}, odd{0, 0};
            const auto add = [&](Pair<V>& totals, const V& loaded) NABLA_INLINE_LAMBDA {
                const V values = in_register(loaded);
                totals = {totals.first + values, V::fma(values, values, totals.second)};
            };
            Index done = 0;
            for (; done + 2 * V::width <= length; done += 2 * V::width) {
                prefetch_vectors<V, 2>(y, done);
                add(even, V::load(x + done));
                add(odd, V::load(x + done + V::width));
            }
            for_vectors<V>(
                length, [&](Index i, auto span) NABLA_INLINE_LAMBDA { add(even, span.load(x + i)); }, done);
            sums_in_lanes[row] = even.first + odd.first;
            squares_in_lanes[row] = even.second + odd.second;
        }
        V::sums(sums_in_lanes).store(sums);
        V::sums(squares_in_lanes).store(squares);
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
