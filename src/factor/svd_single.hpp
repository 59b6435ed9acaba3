// The SVD of one matrix of any size. One-sided Jacobi always has the last word; the steps before it make the matrix
// square and its columns nearly orthogonal, so that a sweep or two suffice (Drmač and Veselić, "New fast and accurate
// Jacobi SVD algorithm", 2008).
//
// None of them spoils the small singular values of a graded matrix. A QR errs in each column by a rounding error of
// that column (and, with sorted rows and pivoting, likewise in each row), and whatever is orthogonal and multiplies
// from the right, Jacobi's rotations included, errs in each row by a rounding error of that row.
#pragma once

#include "bidiagonal.hpp"
#include "one_sided.hpp"
#include "pivoted_qr.hpp"

namespace nabla::detail::NABLA_ISA {

/// Where the factors of a matrix that is not wide go. The views have contiguous columns, and hold zeros.
template <class T>
struct SvdFactors {
    MatrixView<T> u;
    T* s;
    MatrixView<T> v;
};

/// Fills the columns of the square `u` from `known` on with an orthonormal basis for what the others leave out.
template <class T>
NABLA_COLD void complete_basis(const MatrixView<T>& u, Index known) {
    const Columns<T> reflectors(u.rows, known);
    const Workspace<T> tau(known);
    convert_matrix(u.block(0, 0, u.rows, known).as_const(), reflectors);
    householder_qr<T>(reflectors, tau.data());
    for (Index j = known; j < u.columns; ++j) u(j, j) = 1;
    apply_q(reflectors.as_const(), tau.data(), u.block(0, known, u.rows, u.columns - known));
}

/// A column no longer than either of these is all rounding error, and has no direction worth finding.
template <class T>
struct Noise {
    T absolute;
    T relative; ///< to the longest column
};

/// For the square matrix `y` times the transpose of the orthogonal `v`.
template <class T>
bool finish_by_jacobi(const Columns<T>& y, const Columns<T>& v, Noise<T> noise, const SvdFactors<T>& to) {
    const Index n = y.columns;
    const Columns<T> norms(n, 1);
    simd_call<ColumnNorms, T>(MatrixView<T>(y), norms.data);
    const T negligible =
        std::max({noise.absolute, noise.relative * spread_of(norms.data, n).largest, JacobiRange<T>::bottom});
    if (!orthogonalize_columns(y, v, norms.data, negligible)) return false;
    const Workspace<Index> order = order_by(norms.data, n);
    Index rank = 0;
    for (Index j = 0; j < n; ++j) {
        to.s[j] = norms.data[order[j]];
        std::copy_n(v.column(order[j]), n, &to.v(0, j));
        if (to.s[j] > negligible) scale_elements(&to.u(0, rank++), y.column(order[j]), n, 1 / to.s[j]);
    }
    if (rank < n) complete_basis(to.u.block(0, 0, n, n), rank);
    return true;
}

template <class T>
bool svd_from_guess(const Columns<T>& x, T largest, Noise<T> noise, const SvdFactors<T>& to) {
    const Columns<T> v(x.rows, x.rows), y(x.rows, x.rows);
    guess_right_vectors(x, largest, v);
    gemm(Product<T>{x.as_const(), v.as_const(), y});
    return finish_by_jacobi(y, v, noise, to);
}

template <class T>
void copy_upper_triangle(const MatrixView<T>& to, const MatrixView<T>& from) {
    for (Index j = 0; j < from.columns; ++j)
        for (Index i = 0; i <= j; ++i) to(i, j) = from(i, j);
}

/// The R of a pivoted QR has its row's largest entry on the diagonal.
template <class T>
bool svd_of_graded_triangle(const MatrixView<T>& factored, const SvdFactors<T>& to) {
    const Index n = factored.columns;
    const Spread<T> rows = spread_of(factored.data, n, factored.column_stride + 1);
    const Noise<T> noise{JacobiRange<T>::epsilon * rows.smallest, 0};
    const Columns<T> r(n, n);
    // The guess is blind to what is below a rounding error of the largest.
    if (rows.smallest > rows.largest * JacobiRange<T>::epsilon * 64) {
        copy_upper_triangle<T>(r, factored);
        return svd_from_guess(r, rows.largest, noise, to);
    }
    // A second QR, of the transpose, brings it nearer to diagonal the steeper it is graded.
    const Columns<T> v(n, n), y(n, n);
    const Workspace<T> tau(n);
    copy_upper_triangle(r.transposed(), factored);
    householder_qr<T>(r, tau.data());
    form_q<T>(r.as_const(), tau.data(), v);
    copy_upper_triangle<T>(y.transposed(), r);
    return finish_by_jacobi(y, v, noise, to);
}

template <class T>
void move_rows(const MatrixView<T>& matrix, const Index* targets) {
    const Workspace<T> column(matrix.rows);
    for (Index j = 0; j < matrix.columns; ++j) {
        std::copy_n(&matrix(0, j), matrix.rows, column.data());
        for (Index i = 0; i < matrix.rows; ++i) matrix(targets[i], j) = column[i];
    }
}

/// With `row_sizes`, the largest rows go first (Cox and Higham, "Stability of Householder QR factorization for
/// weighted least squares problems", 1998).
template <class T>
bool svd_by_pivoted_qr(const Columns<T>& a, const T* row_sizes, const SvdFactors<T>& to) {
    const Workspace<Index> row_origins = order_by(row_sizes, row_sizes ? a.rows : 0);
    if (row_sizes) {
        const Workspace<Index> places(a.rows);
        for (Index i = 0; i < a.rows; ++i) places[row_origins[i]] = i;
        move_rows<T>(a, places.data());
    }
    const Workspace<Index> column_origins(a.columns);
    const Workspace<T> tau(a.columns);
    simd_call<PivotedQr, T>(MatrixView<T>(a), tau.data(), column_origins.data(), to.s);
    if (!svd_of_graded_triangle<T>(a, to)) return false;
    apply_q(a.as_const(), tau.data(), to.u.block(0, 0, a.rows, a.columns));
    move_rows(to.v, column_origins.data());
    if (row_sizes) move_rows(to.u, row_origins.data());
    return true;
}

/// `a` is not wide, is scaled to the top of its range, and is used up. `sizes` are its magnitudes before the scaling.
template <class T>
bool svd_of_columns(const Columns<T>& a, const Magnitudes<T>& sizes, T largest, const SvdFactors<T>& to) {
    const Index n = a.columns;
    const Spread<T> columns = spread_of(sizes.of_columns.data(), n);
    // Small rows matter only if the large ones are too few to make up the rank.
    const auto is_large = [bound = columns.largest / 64](T size) { return size >= bound; };
    const T* const row_sizes = sizes.of_rows.data;
    if (std::count_if(row_sizes, row_sizes + a.rows, is_large) < n && spread_of(row_sizes, a.rows).is_graded())
        return svd_by_pivoted_qr(a, row_sizes, to);

    const auto svd_of_square = [&](const Columns<T>& x, T bound) {
        if (columns.is_graded()) return svd_by_pivoted_qr<T>(x, nullptr, to);
        return svd_from_guess(x, bound, {0, 4 * JacobiRange<T>::epsilon}, to);
    };
    if (a.rows == n) return svd_of_square(a, largest);
    const Workspace<T> tau(n);
    const Columns<T> r(n, n);
    householder_qr<T>(a, tau.data());
    copy_upper_triangle<T>(r, a);
    if (!svd_of_square(r, spread_of(Magnitudes<T>(r).of_columns.data(), n).largest)) return false;
    apply_q(a.as_const(), tau.data(), to.u);
    return true;
}

/// The results may have any strides, and a narrower type than T, in which the work is done.
template <class T, class Result>
Fault svd_single(MatrixView<const Result> matrix, MatrixView<Result> u, Result* s, MatrixView<Result> v) {
    if (matrix.rows < matrix.columns) return svd_single<T>(matrix.transposed(), v, s, u);
    const Index m = matrix.rows, n = matrix.columns;
    const Columns<T> a(m, n);
    convert_matrix(matrix, a);
    const Magnitudes<T> sizes(a);
    if (!sizes.finite) return Fault::NonFinite;
    const Spread<T> columns = spread_of(sizes.of_columns.data(), n);
    if constexpr (sizeof(T) == 4)
        if (columns.needs_double(spread_of(sizes.of_rows.data, m))) return svd_single<double>(matrix, u, s, v);

    const Columns<T> left(m, n), right(n, n), values(n, 1);
    int exponent = 0;
    if (columns.largest == 0) {
        for (Index j = 0; j < n; ++j) left(j, j) = right(j, j) = 1;
    } else {
        exponent = scale_to_top(a, columns.largest);
        if (!svd_of_columns<T>(a, sizes, std::ldexp(columns.largest, -exponent), {left, values.data, right}))
            return Fault::NoConvergence;
    }
    convert_matrix(left.as_const(), u);
    convert_matrix(right.as_const(), v);
    for (Index j = 0; j < n; ++j) s[j] = static_cast<Result>(std::ldexp(values.data[j], exponent));
    return is_finite_number(s[0]) ? Fault::None : Fault::Overflow;
}

} // namespace nabla::detail::NABLA_ISA
