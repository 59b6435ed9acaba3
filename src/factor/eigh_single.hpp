// The eigendecomposition of one symmetric matrix of any size.
#pragma once

#include "cholesky.hpp"
#include "svd_single.hpp"

namespace nabla::detail::NABLA_ISA {

struct TwoSidedJacobi {
    template <class V, class T>
    NABLA_INLINE static bool run(MatrixView<Lane<T>> a, MatrixView<Lane<T>> vectors, T negligible) {
        for (int sweep = 0; sweep < most_sweeps; ++sweep)
            if (!two_sided_sweep<Lane<T>>(a, vectors, negligible)) return true;
        return false;
    }
};

template <class T>
MatrixView<Lane<T>> as_lanes(const MatrixView<T>& a) {
    return {reinterpret_cast<Lane<T>*>(a.data), a.rows, a.columns, a.row_stride, a.column_stride};
}

/// Turns `a` to a basis of approximate eigenvectors, and lets Jacobi's sweeps finish. Every eigenvalue errs by a
/// rounding error of the largest, which is all that a matrix without grading determines.
template <class T>
bool eigh_from_guess(const Columns<T>& a, T largest, T* values, const Columns<T>& vectors) {
    const Index n = a.rows;
    guess_eigenvectors(a, largest, vectors);
    const Columns<T> half(n, n);
    gemm(Product<T>{a.as_const(), vectors.as_const(), half});
    for (Index first = 0, block = std::max<Index>(round_up(n / 4, 64), 64); first < n;
         first += block) { // the lower triangle
        const Index width = std::min(block, n - first);
        gemm(Product<T>{vectors.block(0, first, n, n - first).transposed().as_const(),
                        half.block(0, first, n, width).as_const(), a.block(first, first, n - first, width)});
    }
    const T norm = std::max(largest, spread_of(a.data, n, a.column_stride + 1).largest);
    if (!simd_call<TwoSidedJacobi, T>(as_lanes<T>(a), as_lanes<T>(vectors), norm * orthogonality_tolerance<T>(n)))
        return false;
    for (Index j = 0; j < n; ++j) values[j] = a(j, j);
    return true;
}

/// A definite matrix whose diagonal is graded determines even its smallest eigenvalues to full precision, and a
/// change of basis would drown them. With a = L Lᵀ they are the squares of the singular values of L, which one-sided
/// Jacobi finds (Veselić and Hari, "A note on a one-sided Jacobi algorithm", 1989). False if `a` is not of that kind.
template <class T>
bool eigh_if_graded(const Columns<T>& a, T* values, const Columns<T>& vectors) {
    const Index n = a.rows;
    const T sign = a(0, 0) < 0 ? -1 : 1;
    if (!spread_of(a.data, n, a.column_stride + 1).is_graded()) return false;
    const Workspace<T> positive(n * n), factor(n * n);
    for (Index j = 0; j < n; ++j) scale_elements(&positive[j * n], a.column(j), n, sign);
    if (cholesky_matrix(matrix_at<const T>(positive.data(), 0, n, n), matrix_at(factor.data(), 0, n, n)).failed())
        return false;
    if (svd_single<T, T>({factor.data(), n, n, 1, n}, {positive.data(), n, n, 1, n}, values, vectors) != Fault::None)
        return false;
    for (Index j = 0; j < n; ++j) values[j] *= sign * values[j];
    return true;
}

/// Reads the lower triangle. The results may have a narrower type than T, in which the work is done.
template <class T, class Result>
Fault eigh_single(Index n, const Result* matrix, Result* values, Result* vectors) {
    const Columns<T> a(n, n);
    convert_matrix(matrix_at(matrix, 0, n, n), a);
    for (Index first = 0; first < n; first += 16) { // the mirror, in strips that stay in the cache
        for (Index j = first + 1; j < n; ++j)
            for (Index i = first; i < std::min(first + 16, j); ++i) a(i, j) = a(j, i);
    }
    const Magnitudes<T> sizes(a);
    if (!sizes.finite) return Fault::NonFinite;
    if constexpr (sizeof(T) == 4)
        if (spread_of(a.data, n, a.column_stride + 1).needs_double())
            return eigh_single<double>(n, matrix, values, vectors);

    const T largest = spread_of(sizes.of_columns.data(), n).largest;
    const int exponent = scale_to_top(a, largest);
    const Columns<T> basis(n, n), unsorted(n, 1);
    if (largest == 0) {
        for (Index j = 0; j < n; ++j) basis(j, j) = 1;
    } else if (!eigh_if_graded(a, unsorted.data, basis) &&
               !eigh_from_guess(a, std::ldexp(largest, -exponent), unsorted.data, basis)) {
        return Fault::NoConvergence;
    }
    const Workspace<Index> order = order_by<T>(unsorted.data, n, -1);
    for (Index j = 0; j < n; ++j) {
        values[j] = static_cast<Result>(std::ldexp(unsorted.data[order[j]], exponent));
        std::copy_n(basis.column(order[j]), n, a.column(j));
    }
    convert_matrix(a.as_const(), matrix_at(vectors, 0, n, n));
    return is_finite_number(values[0]) && is_finite_number(values[n - 1]) ? Fault::None : Fault::Overflow;
}

} // namespace nabla::detail::NABLA_ISA
