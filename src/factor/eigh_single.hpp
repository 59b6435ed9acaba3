// The eigendecomposition of one symmetric matrix of any size.
#pragma once

#include "svd_single.hpp"

namespace nabla::detail::NABLA_ISA {

/// Turns `a` to a basis of approximate eigenvectors, and lets Jacobi's sweeps finish. Every eigenvalue errs by a
/// rounding error of the largest, which is all that a matrix without grading determines.
template <class T>
NABLA_COLD Fault eigh_from_approximation(const Columns<T>& a, T largest, T* values, const Columns<T>& vectors) {
    const Index n = a.rows;
    approximate_basis(a, largest, BandKind::tridiagonal, tridiagonalize<T>, vectors);

    // In that basis the matrix is Vᵀ a V = Λ + Vᵀ R, with the residuals R = a V - V Λ.
    const OwnedColumns<T> residuals(n, n);
    multiply_columns(a, false, vectors, residuals);
    for (Index j = 0; j < n; ++j) {
        T *const r = residuals.column(j), *const v = vectors.column(j);
        values[j] = dot(v, r, 0, n) / dot(v, v, 0, n);
        combine_vectors<T>(r, 1, r, -values[j], v, 0, v, 0, n);
    }

    // No entry in a column of Vᵀ R exceeds the length of its residual. So where that is negligible, they all pass
    // Jacobi's test, and need not be computed. Of the others only the upper triangle is. Read row by row, that is the
    // lower triangle which the sweeps use.
    const T negligible = std::max(largest, spread_of(values, n).largest) * orthogonality_tolerance<T>(n);
    bool is_diagonal = true;
    for (Index first = 0, last = 0; first < n; first = last) {
        last = std::min(n, first + 48);
        bool is_known = false;
        for (Index j = first; j < last; ++j) {
            if (dot(residuals.column(j), residuals.column(j), 0, n) <= negligible * negligible) {
                std::memset(a.column(j), 0, to_size(j) * sizeof(T));
            } else {
                if (!std::exchange(is_known, true))
                    multiply_columns(vectors.slice(0, last), true, residuals.slice(j, last),
                                     a.top(last).slice(j, last));
                is_diagonal = is_diagonal && spread_of(a.column(j), j).largest <= negligible;
            }
            a(j, j) = values[j];
        }
    }
    for (int sweeps = 1; !is_diagonal && sweep_one_matrix(a.data, vectors.data, n, a.stride, negligible); ++sweeps)
        if (sweeps == most_sweeps) return Fault::NoConvergence;
    for (Index j = 0; j < n; ++j) values[j] = a(j, j);
    return Fault::None;
}

/// A definite matrix whose diagonal is graded determines even its smallest eigenvalues to full precision, and a change
/// of basis would drown them. With ±a = Rᵀ R, they are ± the squares of the singular values of R, which one-sided
/// Jacobi finds (Veselić and Hari, "A note on a one-sided Jacobi algorithm", 1989). The SVD takes far longer than the
/// Cholesky factorization, so this is the plain one. It fails if `a` is not definite.
template <class T>
NABLA_COLD Fault eigh_of_definite(const Columns<T>& a, T* values, const Columns<T>& vectors) {
    const Index n = a.rows;
    const T sign = a(0, 0) < 0 ? -1 : 1;
    for (Index j = 0; j < n; ++j) // most indefinite matrices show it here, at no cost
        if (sign * a(j, j) <= 0) return Fault::NotPositiveDefinite;
    const OwnedColumns<T> r(n, n), u(n, n);
    for (Index i = 0; i < n; ++i) {
        const T pivot = sign * a(i, i) - dot(r.column(i), r.column(i), 0, i);
        if (!is_finite_number(pivot) || pivot <= 0) return Fault::NotPositiveDefinite;
        const T root = std::sqrt(pivot);
        for (Index j = i + 1; j < n; ++j) r(i, j) = (sign * a(j, i) - dot(r.column(i), r.column(j), 0, i)) / root;
        r(i, i) = root;
    }
    const Fault fault = svd_of_columns<T>(r, {u, values, vectors});
    for (Index j = 0; j < n; ++j) values[j] *= sign * values[j];
    return fault;
}

/// Reads the lower triangle of `matrix`. An eigenvalue that overflows is left infinite.
template <class T>
NABLA_COLD Fault eigh_single(const T* matrix, Index n, T* values, T* vectors) {
    const Spread<T> diagonal = spread_of(matrix, n, n + 1);
    if constexpr (std::is_same_v<T, float>) {
        if (diagonal.needs_double()) {
            const Workspace<double> memory(2 * n * n + n);
            double *const copy = memory.data(), *const basis = copy + n * n, *const spectrum = basis + n * n;
            copy_rows(matrix, n, n, n, copy, n);
            if (const Fault fault = eigh_single<double>(copy, n, spectrum, basis); fault != Fault::None) return fault;
            copy_rows<double>(basis, n, n, n, vectors, n);
            copy_rows<double>(spectrum, n, 1, n, values, n);
            return Fault::None;
        }
    }
    const OwnedColumns<T> memory(n, 2 * n + 1);
    const Columns<T> a = memory.slice(0, n), basis = memory.slice(n, 2 * n);
    T* const unsorted = memory.column(2 * n);
    load_columns(matrix, a);
    for (Index j = 1; j < n; ++j) std::copy_n(matrix + j * n, j, a.column(j)); // the mirror image of row j
    const Magnitudes<T> sizes(a);
    if (!sizes.is_finite) return Fault::NonFinite;

    int exponent = 0;
    if (sizes.columns.largest == 0) {
        for (Index j = 0; j < n; ++j) basis(j, j) = 1;
    } else {
        exponent = scale_to_top(a, sizes.columns.largest);
        Fault fault = diagonal.is_graded() ? eigh_of_definite(a, unsorted, basis) : Fault::NotPositiveDefinite;
        if (fault == Fault::NotPositiveDefinite)
            fault = eigh_from_approximation(a, std::ldexp(sizes.columns.largest, -exponent), unsorted, basis);
        if (fault != Fault::None) return fault;
    }
    const Workspace<Index> order = order_by<T>(unsorted, n, -1);
    for (Index j = 0; j < n; ++j) {
        values[j] = std::ldexp(unsorted[order[j]], exponent);
        std::copy_n(basis.column(order[j]), n, a.column(j));
    }
    store_columns(a, vectors);
    return Fault::None;
}

} // namespace nabla::detail::NABLA_ISA
