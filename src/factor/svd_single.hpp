// The SVD of one matrix of any size. One-sided Jacobi always has the last word; the steps before it make the matrix
// square and its columns nearly orthogonal, so that a sweep or two suffice (Drmač and Veselić, "New fast and accurate
// Jacobi SVD algorithm", 2008).
//
// None of them spoils the small singular values of a graded matrix. A QR errs in each column by a rounding error of
// that column (and, with sorted rows and pivoting, likewise in each row), and whatever is orthogonal and multiplies
// from the right, Jacobi's rotations included, errs in each row by a rounding error of that row.
#pragma once

#include "bidiagonal.hpp"
#include "divide_and_conquer.hpp"
#include "one_sided.hpp"

namespace nabla::detail::NABLA_ISA {

/// Where the factors of a matrix that is not wide go. The matrices hold zeros. Each step below takes a matrix that it
/// may use up, and returns false if Jacobi's sweeps do not converge. The u of a square matrix goes to the top of `u`.
template <class T>
struct SvdFactors {
    Columns<T> u;
    T* s;
    Columns<T> v;
};

template <class T>
NABLA_COLD Fault svd_of_columns(const Columns<T>& a, const SvdFactors<T>& to);

/// Fills the columns of the square `u` from `known` on with an orthonormal basis for what the others leave out. That is
/// the rest of the Q in their QR factorization.
template <class T>
NABLA_COLD void complete_basis(const Columns<T>& u, Index known) {
    const OwnedColumns<T> memory(u.rows, known + 1);
    const Columns<T> reflectors = memory.slice(0, known);
    T* const tau = memory.column(known);
    copy_columns(u.slice(0, known), reflectors);
    householder_qr(reflectors, tau);
    for (Index j = known; j < u.columns; ++j) u(j, j) = 1;
    apply_q(reflectors, tau, u.slice(known, u.columns));
}

/// A column no longer than either of these is all rounding error, and has no direction worth finding.
template <class T>
struct Noise {
    T absolute;
    T relative; ///< to the longest column
};

/// The SVD of the square matrix y vᵀ, where v is orthogonal. Once the columns of y are orthogonal too, their norms are
/// the singular values, and their directions the columns of u.
template <class T>
NABLA_COLD bool finish_by_jacobi(const Columns<T>& y, const Columns<T>& v, Noise<T> noise, const SvdFactors<T>& to) {
    const Index n = y.columns;
    const Workspace<T> norms(n);
    column_norms(y, norms.data());
    const T negligible =
        std::max(std::max(noise.absolute, JacobiRange<T>::bottom), noise.relative * spread_of(norms.data(), n).largest);
    if (!orthogonalize_columns(y, v, norms.data(), negligible)) return false;
    const Workspace<Index> order = order_by(norms.data(), n);
    Index rank = 0;
    for (Index j = 0; j < n; ++j) {
        to.s[j] = norms[order[j]];
        std::copy_n(v.column(order[j]), n, to.v.column(j));
        if (to.s[j] > negligible) scale_vector(to.u.column(rank++), 1 / to.s[j], y.column(order[j]), 0, n);
    }
    if (rank < n) complete_basis(to.u.top(n), rank);
    return true;
}

/// The SVD of the square x, starting from approximate right singular vectors.
template <class T>
NABLA_COLD bool svd_from_approximation(const Columns<T>& x, T largest, Noise<T> noise, const SvdFactors<T>& to) {
    const OwnedColumns<T> v(x.rows, x.rows);
    approximate_basis(x, largest, BandKind::bidiagonal, bidiagonalize<T>, v);
    const OwnedColumns<T> y(x.rows, x.rows);
    multiply_columns(x, false, v, y);
    return finish_by_jacobi(y, v, noise, to);
}

/// Copies the R of a QR factorization, or its transpose, into a square of zeros.
template <class T>
NABLA_NOINLINE void copy_triangle(const Columns<T>& factored, const Columns<T>& to, bool transposes) {
    for (Index j = 0; j < factored.columns; ++j)
        for (Index i = 0; i <= j; ++i) (transposes ? to(j, i) : to(i, j)) = factored(i, j);
}

/// The SVD of the R that `pivoted_qr` left, in which each row has its largest entry on the diagonal.
template <class T>
NABLA_COLD bool svd_of_graded_triangle(const Columns<T>& factored, const SvdFactors<T>& to) {
    const Index n = factored.columns;
    const Spread<T> rows = spread_of_diagonal(factored);
    const Noise<T> noise{JacobiRange<T>::epsilon * rows.smallest, 0};
    // Approximate vectors are blind to what is below a rounding error of the largest value. But the steeper a triangle
    // is graded, the nearer to diagonal it is brought by a second QR, of its transpose.
    const bool is_steep = rows.smallest <= rows.largest * JacobiRange<T>::epsilon * 64;
    const OwnedColumns<T> r(n, n);
    copy_triangle(factored, r, is_steep);
    if (!is_steep) return svd_from_approximation(r, rows.largest, noise, to);
    const OwnedColumns<T> v(n, n), y(n, n);
    T* const tau = to.s; // which is not needed yet
    householder_qr(r, tau);
    for (Index j = 0; j < n; ++j) v(j, j) = 1;
    apply_q(r, tau, v);
    copy_triangle(r, y, true);
    return finish_by_jacobi(y, v, noise, to);
}

/// Makes row i from what was row `origins[i]`, or with `undoes` moves it back there.
template <class T>
NABLA_NOINLINE void permute_rows(const Columns<T>& a, const Index* origins, bool undoes) {
    const Workspace<T> old(a.rows);
    for (Index j = 0; j < a.columns; ++j) {
        std::copy_n(a.column(j), a.rows, old.data());
        for (Index i = 0; i < a.rows; ++i) a(undoes ? origins[i] : i, j) = old[undoes ? i : origins[i]];
    }
}

/// The SVD of a graded matrix, through a QR with pivoted columns. With `row_sizes`, the largest rows go first (Cox and
/// Higham, "Stability of Householder QR factorization for weighted least squares problems", 1998).
template <class T>
NABLA_COLD bool svd_of_graded(const Columns<T>& a, const T* row_sizes, const SvdFactors<T>& to) {
    const Workspace<Index> row_origins = order_by(row_sizes, row_sizes ? a.rows : 0), column_origins(a.columns);
    if (row_sizes) permute_rows(a, row_origins.data(), false);
    const Workspace<T> tau(a.columns);
    pivoted_qr(a, tau.data(), column_origins.data(), to.s);
    if (!svd_of_graded_triangle(a, to)) return false;
    apply_q(a, tau.data(), to.u.top(a.rows));
    permute_rows(to.v, column_origins.data(), true);
    if (row_sizes) permute_rows(to.u, row_origins.data(), true);
    return true;
}

/// Small rows matter only if the large ones are too few to make up the rank.
template <class T>
NABLA_INLINE bool has_graded_rows(const Columns<T>& a, const Magnitudes<T>& sizes) {
    Index large_rows = 0;
    for (Index i = 0; i < a.rows; ++i) large_rows += sizes.of_rows()[i] >= sizes.columns.largest / 64 ? 1 : 0;
    return large_rows < a.columns && spread_of(sizes.of_rows(), a.rows).is_graded();
}

/// Chooses the way for a matrix that is scaled to the top of its range. `sizes` are its magnitudes before the scaling.
template <class T>
NABLA_COLD bool svd_of_scaled(const Columns<T>& a, const Magnitudes<T>& sizes, T largest, const SvdFactors<T>& to) {
    const Index n = a.columns;
    if (has_graded_rows(a, sizes)) return svd_of_graded(a, sizes.of_rows(), to);

    // A tall matrix is Q R, so its factors are those of the square R, with Q applied to u.
    const bool is_tall = a.rows > n;
    const OwnedColumns<T> memory(n, is_tall ? n + 1 : 0);
    const Columns<T> square = is_tall ? memory.slice(0, n) : a;
    T* const tau = is_tall ? memory.column(n) : nullptr;
    if (is_tall) {
        householder_qr(a, tau);
        copy_triangle(a, square, false);
        largest = Magnitudes<T>(square).columns.largest;
    }
    const bool converged = sizes.columns.is_graded()
                               ? svd_of_graded<T>(square, nullptr, to)
                               : svd_from_approximation(square, largest, {0, 4 * JacobiRange<T>::epsilon}, to);
    if (is_tall) apply_q(a, tau, to.u);
    return converged;
}

/// The SVD of any matrix that is not wide. A singular value that overflows is left infinite.
template <class T>
NABLA_COLD Fault svd_of_columns(const Columns<T>& a, const SvdFactors<T>& to) {
    const Magnitudes<T> sizes(a);
    if (!sizes.is_finite) return Fault::NonFinite;
    if constexpr (std::is_same_v<T, float>) {
        if (sizes.columns.needs_double(spread_of(sizes.of_rows(), a.rows))) {
            const Index n = a.columns;
            const OwnedColumns<double> copy(a.rows, n), u(a.rows, n), v(n, n + 1);
            copy_columns(a, copy);
            const Fault fault = svd_of_columns<double>(copy, {u, v.column(n), v.slice(0, n)});
            copy_columns(u, to.u);
            copy_columns(v.slice(0, n), to.v);
            copy_rows<double>(v.column(n), n, 1, n, to.s, n);
            return fault;
        }
    }
    if (sizes.columns.largest == 0) {
        for (Index j = 0; j < a.columns; ++j) to.u(j, j) = to.v(j, j) = 1, to.s[j] = 0;
        return Fault::None;
    }
    const int exponent = scale_to_top(a, sizes.columns.largest);
    if (!svd_of_scaled(a, sizes, std::ldexp(sizes.columns.largest, -exponent), to)) return Fault::NoConvergence;
    for (Index j = 0; j < a.columns; ++j) to.s[j] = std::ldexp(to.s[j], exponent);
    return Fault::None;
}

/// The same for matrices that are stored row by row. A wide matrix is transposed, which exchanges u and v.
template <class T>
NABLA_COLD Fault svd_single(const T* matrix, Index rows, Index columns, T* u, T* s, T* v) {
    const Index m = std::max(rows, columns), n = std::min(rows, columns);
    const OwnedColumns<T> a(m, n), left(m, n), right(n, n);
    if (rows < columns) copy_rows(matrix, m, n, m, a.data, a.stride);
    else load_columns(matrix, a);
    if (const Fault fault = svd_of_columns<T>(a, {left, s, right}); fault != Fault::None) return fault;
    store_columns(left, rows < columns ? v : u);
    store_columns(right, rows < columns ? u : v);
    return is_finite_number(s[0]) ? Fault::None : Fault::Overflow;
}

} // namespace nabla::detail::NABLA_ISA
