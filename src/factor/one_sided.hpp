// One-sided Jacobi on long columns. It is `one_sided_sweep` of jacobi.hpp with vectors along the columns, and with a
// matrix product to find the pairs that need a look, a block of columns at a time.
#pragma once

#include "jacobi_scaling.hpp"
#include "vectors.hpp"

namespace nabla::detail::NABLA_ISA {

template <class T>
struct SweepState {
    MatrixView<T> a;
    MatrixView<T> v;
    T* norms; ///< of the columns of `a`
    T tolerance;
    T negligible;
    T largest_cosine = 0; ///< of the pairs that were rotated
    T largest_mix = 0;    ///< the most that a rotation added to a column, relative to that column
};

struct ColumnNorms {
    template <class V, class T>
    NABLA_INLINE static void run(MatrixView<T> a, T* norms) {
        for (Index j = 0; j < a.columns; ++j)
            norms[j] = std::sqrt(dot<V>(&a(0, j), &a(0, j), round_up(a.rows, V::width)));
    }
};

/// Column c of `dots` holds the dot products of column `first + c` with those before it, as they were a moment ago.
struct RotateSkewPairs {
    template <class V, class T>
    NABLA_INLINE static void run(SweepState<T>* state, MatrixView<T> dots, Index first) {
        constexpr Index tile = 16; // so many columns stay in the cache while the block passes them
        const T* const norms = state->norms;
        for (Index start = 0; start < dots.rows; start += tile) {
            for (Index q = std::max(first, start + 1); q < first + dots.columns; ++q) {
                const T* const dot_with = &dots(0, q - first);
                const Index end = std::min(start + tile, q);
                for (Index base = start; base < end; base += V::width) {
                    const T bound = state->tolerance * norms[q];
                    if (!V::any(V::load(dot_with + base).abs() > V::load(norms + base) * bound &&
                                V::first(std::min<Index>(end - base, V::width))))
                        continue;
                    for (Index p = base; p < std::min(base + V::width, end); ++p)
                        if (std::abs(dot_with[p]) > norms[p] * bound) rotate<V>(*state, p, q);
                }
            }
        }
    }

private:
    template <class V, class T>
    NABLA_INLINE static void rotate(SweepState<T>& state, Index p, Index q) {
        T* const norms = state.norms;
        if (std::min(norms[p], norms[q]) <= state.negligible) return;
        const T *const x = &state.a(0, p), *const y = &state.a(0, q);
        ColumnPair<V> even, odd;
        Index i = 0;
        for (; i + V::width < state.a.rows; i += 2 * V::width) {
            even.add(V::load(x + i), V::load(y + i));
            odd.add(V::load(x + i + V::width), V::load(y + i + V::width));
        }
        if (i < state.a.rows) even.add(V::load(x + i), V::load(y + i));
        const T xx = (even.xx + odd.xx).sum(), yy = (even.yy + odd.yy).sum(), xy = (even.xy + odd.xy).sum();
        const ColumnPair<Lane<T>> pair{xx, yy, xy};
        norms[p] = std::sqrt(xx);
        norms[q] = std::sqrt(yy);
        if (!pair.is_skew(state.tolerance, state.negligible)) return;

        const Rotation<Lane<T>> rotation = pair.rotation(true);
        const T shorter = std::min(norms[p], norms[q]), longer = std::max(norms[q], norms[p]);
        state.largest_cosine = std::max(state.largest_cosine, std::abs(xy) / longer / shorter);
        state.largest_mix = std::max(state.largest_mix, std::abs(rotation.sine.value) * longer / shorter);
        // Cancellation must not make a column look negligible; the next look at it corrects the estimate.
        norms[p] = std::sqrt(std::max(xx - rotation.tangent.value * xy, xx * JacobiRange<T>::epsilon));
        norms[q] = std::sqrt(std::max(yy + rotation.tangent.value * xy, yy * JacobiRange<T>::epsilon));

        const V cosine = rotation.cosine.value, sine = rotation.sine.value;
        for (const MatrixView<T>* matrix : {&state.a, &state.v}) {
            T *const left = &(*matrix)(0, p), *const right = &(*matrix)(0, q);
            for (Index row = 0, rows = matrix->rows; row < rows; row += V::width) {
                const V old_left = V::load(left + row), old_right = V::load(right + row);
                V::fma(-sine, old_right, cosine * old_left).store(left + row);
                V::fma(sine, old_left, cosine * old_right).store(right + row);
            }
        }
    }
};

/// Rotates the columns of `a`, and alike those of `v`, until all whose `norms` are above `negligible` are orthogonal.
/// `norms` comes filled in, and padded like a column. False if that does not happen.
template <class T>
bool orthogonalize_columns(const Columns<T>& a, const Columns<T>& v, T* norms, T negligible) {
    const Index n = a.columns;
    const Index block = std::min<Index>(n, 64);
    const Columns<T> dots(n, block);
    const T tolerance = orthogonality_tolerance<T>(a.rows);
    for (int sweep = 0; sweep < most_sweeps; ++sweep) {
        SweepState<T> state{a, v, norms, tolerance, negligible};
        for (Index first = 0; first < n; first += block) {
            const Index last = std::min(first + block, n);
            const MatrixView<T> part = dots.block(0, 0, last, last - first);
            gemm(Product<T>{a.block(0, 0, a.rows, last).transposed().as_const(),
                            a.block(0, first, a.rows, last - first).as_const(), part});
            simd_call<RotateSkewPairs, T>(&state, part, first);
        }
        if (state.largest_cosine > 0) simd_call<ColumnNorms, T>(MatrixView<T>(a), norms);
        // A rotation disturbs other pairs only by its mix times their cosines.
        if (state.largest_cosine <= 2 * tolerance ||
            static_cast<T>(n) * state.largest_mix * state.largest_cosine <= tolerance)
            return true;
    }
    return false;
}

} // namespace nabla::detail::NABLA_ISA
