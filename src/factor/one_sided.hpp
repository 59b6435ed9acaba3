// One-sided Jacobi on long columns. It is `one_sided_sweep` of jacobi.hpp with SIMD along the columns, and with a
// matrix product to find the few pairs that are not orthogonal yet, a block of columns at a time.
#pragma once

#include "scaling.hpp"

namespace nabla::detail::NABLA_ISA {

/// The three dot products of two columns, in one pass.
struct MeasureColumnPair {
    template <class V, class T>
    NABLA_INLINE static void run(const T* x, const T* y, Index length, ColumnPair<Lane<T>>* pair) {
        ColumnPair<V> even, odd; // two sets of sums, so that the additions overlap
        Index i = 0;
        for (; V::width > 1 && i + V::width < length; i += 2 * V::width) {
            even.add(V::load(x + i), V::load(y + i));
            odd.add(V::load(x + i + V::width), V::load(y + i + V::width));
        }
        for (; i < length; i += V::width) even.add(V::load(x + i), V::load(y + i));
        *pair = {(even.xx + odd.xx).sum(), (even.yy + odd.yy).sum(), (even.xy + odd.xy).sum()};
    }
};

template <class T>
NABLA_NOINLINE void column_norms(const Columns<T>& a, T* norms) {
    for (Index j = 0; j < a.columns; ++j) norms[j] = std::sqrt(dot(a.column(j), a.column(j), 0, a.rows));
}

/// One sweep over the pairs of columns of the square `a`.
template <class T>
struct OneSidedSweep {
    const Columns<T>& a;
    const Columns<T>& v; ///< gathers the rotations
    T* norms;            ///< of the columns of `a`
    T tolerance;
    T negligible;
    T largest_cosine = 0; ///< of the pairs that were rotated
    T largest_mix = 0;    ///< the most that a rotation added to a column, relative to that column

    /// Makes columns p and q orthogonal, unless they are.
    NABLA_COLD void rotate(Index p, Index q) {
        if (std::min(norms[p], norms[q]) <= negligible) return;
        ColumnPair<Lane<T>> pair;
        simd_call<MeasureColumnPair, T>(a.column(p), a.column(q), a.rows, &pair);
        const T xx = pair.xx.value, yy = pair.yy.value, xy = pair.xy.value;
        const T x_norm = norms[p] = std::sqrt(xx), y_norm = norms[q] = std::sqrt(yy);
        if (!pair.is_skew(tolerance, negligible)) return;

        const Rotation<Lane<T>> rotation = pair.rotation(true);
        const T cosine = rotation.cosine.value, sine = rotation.sine.value, tangent = rotation.tangent.value;
        const T shorter = std::min(x_norm, y_norm), longer = std::max(y_norm, x_norm);
        largest_cosine = std::max(largest_cosine, std::abs(xy) / longer / shorter);
        largest_mix = std::max(largest_mix, std::abs(sine) * longer / shorter);
        // Cancellation must not make a column look negligible; the next look at it corrects the estimate.
        norms[p] = std::sqrt(std::max(xx - tangent * xy, xx * JacobiRange<T>::epsilon));
        norms[q] = std::sqrt(std::max(yy + tangent * xy, yy * JacobiRange<T>::epsilon));
        rotate_vectors(a.column(p), a.column(q), a.rows, cosine, sine);
        rotate_vectors(v.column(p), v.column(q), v.rows, cosine, sine);
    }

    /// Visits the pairs whose second column is from `first` up to `last`. `dots` is scratch memory for their products.
    NABLA_NOINLINE void visit_block(Index first, Index last, const Columns<T>& dots) {
        multiply_columns(a.slice(first, last), true, a.slice(0, last), dots.top(last - first).slice(0, last));
        for (Index p = 0; p < last; ++p) { // the block stays in the cache while the other columns pass it
            const T* const products = dots.column(p);
            const T bound = tolerance * norms[p];
            for (Index q = std::max(first, p + 1); q < last; ++q)
                if (std::abs(products[q - first]) > norms[q] * bound) rotate(p, q);
        }
    }
};

/// Rotates the columns of the square `a`, and alike those of `v`, until all whose `norms` are above `negligible` are
/// orthogonal. `norms` comes filled in, and is kept up to date. False if the sweeps do not converge.
template <class T>
NABLA_COLD bool orthogonalize_columns(const Columns<T>& a, const Columns<T>& v, T* norms, T negligible) {
    const Index n = a.columns, block = std::min<Index>(n, 64);
    const OwnedColumns<T> dots(block, n);
    const T tolerance = orthogonality_tolerance<T>(n);
    for (int sweeps = 0; sweeps < most_sweeps; ++sweeps) {
        OneSidedSweep<T> sweep{a, v, norms, tolerance, negligible};
        for (Index first = 0; first < n; first += block) sweep.visit_block(first, std::min(first + block, n), dots);
        if (sweep.largest_cosine > 0) column_norms(a, norms);
        // A rotation disturbs other pairs only by its mix times their cosines.
        if (sweep.largest_cosine <= 2 * tolerance ||
            static_cast<T>(n) * sweep.largest_mix * sweep.largest_cosine <= tolerance)
            return true;
    }
    return false;
}

} // namespace nabla::detail::NABLA_ISA
