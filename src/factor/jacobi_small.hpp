// eigh and svd of small matrices: the plain sweeps of jacobi.hpp, with one matrix in each lane of a vector.
// They neither scale nor complete a basis, and leave a matrix that needs either to the general method.
#pragma once

#include "jacobi.hpp"
#include "lanes.hpp"

namespace nabla::detail::NABLA_ISA {

template <class V>
NABLA_INLINE void set_identity(const MatrixView<V>& matrix) {
    for (Index i = 0; i < matrix.rows; ++i)
        for (Index j = 0; j < matrix.columns; ++j) matrix(i, j) = i == j ? 1 : 0;
}

/// Sorts `keys` upwards or downwards by exchanging neighbours, and the columns of both matrices with them.
template <class V>
NABLA_INLINE void sort_columns(V* keys, bool descending, const MatrixView<V>& first, const MatrixView<V>& second) {
    for (Index end = first.columns - 1; end > 0; --end) {
        for (Index j = 0; j < end; ++j) {
            const auto misplaced = descending ? keys[j] < keys[j + 1] : keys[j] > keys[j + 1];
            if (!V::any(misplaced)) continue;
            const auto exchange = [&](V& x, V& y) NABLA_INLINE_LAMBDA {
                const V old_x = x;
                x = V::select(misplaced, y, old_x);
                y = V::select(misplaced, old_x, y);
            };
            exchange(keys[j], keys[j + 1]);
            for (Index i = 0; i < first.rows; ++i) exchange(first(i, j), first(i, j + 1));
            for (Index i = 0; i < second.rows; ++i) exchange(second(i, j), second(i, j + 1));
        }
    }
}

template <class V, class T>
NABLA_INLINE MatrixView<V> vectors_at(T* lanes, Index rows, Index columns) {
    return {reinterpret_cast<V*>(lanes), rows, columns, columns, 1};
}

struct SmallEigh {
    template <class V, class T, bool WantsVectors = true>
    NABLA_INLINE static void run(Index n, T* matrix, T* values, T* vectors, bool* is_done) {
        using Range = JacobiRange<T>;
        constexpr bool has_basis = WantsVectors || V::width == 1; // the sweep for one matrix always gathers it
        const MatrixView<V> a = vectors_at<V>(matrix, n, n), basis = vectors_at<V>(vectors, has_basis ? n : 0, n);
        V* const diagonal = reinterpret_cast<V*>(values);
        V total = 0;
        for (Index i = 0; i < n; ++i)
            for (Index j = 0; j <= i; ++j) total = total + a(i, j).abs();
        auto fine = total < Range::top;
        set_identity(basis);

        auto rotated = fine;
        constexpr T negligible = Range::bottom * Range::epsilon;
        for (int sweep = 0; sweep < most_sweeps && V::any(rotated); ++sweep) {
            if constexpr (V::width == 1) rotated = sweep_one_matrix(matrix, vectors, n, n, negligible);
            else rotated = two_sided_sweep<V>(a, basis, negligible) && fine;
        }

        for (Index j = 0; j < n; ++j) {
            if constexpr (V::width == 1) // that sweep stores the vectors the other way round
                for (Index i = 0; i < j; ++i) std::swap(basis(i, j), basis(j, i));
            diagonal[j] = a(j, j);
            fine = fine && a(j, j).abs() > Range::bottom;
        }
        sort_columns(diagonal, false, basis, {});
        V::store_mask(is_done, fine && !rotated && total.is_finite());
    }
};

struct SmallSvd {
    /// `matrix`, which is not wide, becomes u, and `square` becomes v.
    template <class V, class T, bool WantsVectors = true>
    NABLA_INLINE static void run(Index rows, Index columns, T* matrix, T* values, T* square, bool* is_done) {
        using Range = JacobiRange<T>;
        const MatrixView<V> a = vectors_at<V>(matrix, rows, columns);
        const MatrixView<V> v = vectors_at<V>(square, WantsVectors ? columns : 0, columns);
        V* const norms = reinterpret_cast<V*>(values);
        V total = 0;
        for (Index i = 0; i < rows * columns; ++i) total = total + a.data[i].abs();
        auto fine = total < Range::top;
        set_identity(v);

        const V tolerance = orthogonality_tolerance<T>(a.rows);
        auto rotated = fine;
        for (int sweep = 0; sweep < most_sweeps && V::any(rotated); ++sweep)
            rotated = one_sided_sweep<V>(a, v, tolerance, Range::bottom) && fine;

        for (Index j = 0; j < a.columns; ++j) {
            V squares = 0;
            for (Index i = 0; i < a.rows; ++i) squares = V::fma(a(i, j), a(i, j), squares);
            norms[j] = squares.sqrt();
            fine = fine && norms[j] > 2 * Range::bottom;
            const V reciprocal = V(1) / norms[j];
            for (Index i = 0; i < a.rows; ++i) a(i, j) = a(i, j) * reciprocal;
        }
        sort_columns(norms, true, a, v);
        V::store_mask(is_done, fine && !rotated && total.is_finite());
    }
};

/// How many matrices go side by side, or 0 where the general method is faster. The plain sweeps do more arithmetic, so
/// the more lanes they fill, the larger are the matrices for which they win.
template <class T>
Index lanes_for_sweeps(Index count, Index longer_side, Index shorter_side) {
    const Index width = lane_count<T>(count), limit = std::min<Index>(5 + 2 * std::min(count, width), 24);
    return shorter_side <= limit && longer_side <= 2 * limit ? width : 0;
}

} // namespace nabla::detail::NABLA_ISA
