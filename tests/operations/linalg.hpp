// The rows of the linear algebra. The references are the methods of a first course, which are accurate enough for
// small matrices that are far from singular. Factors whose signs are arbitrary are compared by their squares.
#pragma once

#include "products.hpp"

namespace operations {

inline Array identity(Int rows, Int columns) { return EACH(Shape(rows, columns), i[0] == i[1]); }

/// Applies a function of one matrix to each matrix of a batch.
inline Array per_matrix(Array (*function)(const Array&), const Array& a) {
    const Shape matrix(a.shape[-2], a.shape[-1]), batch = a.shape.without(-1).without(-1);
    std::vector<double> values;
    Shape each = batch.numel() == 0 ? function(identity(matrix[0], matrix[1])).shape : Shape();
    for (const Dims& b : positions(batch)) {
        const Array one = function(EACH(matrix, a[b.inserted(-1, i[0]).inserted(-1, i[1])]));
        values.insert(values.end(), one.values.begin(), one.values.end());
        each = one.shape;
    }
    Dims shape = batch;
    for (const Int extent : each) shape.push_back(extent);
    Array result(shape, 0);
    result.values = values;
    return result;
}

inline Array determinant(const Array& a);

inline double cofactor(const Array& a, Int row, Int column) {
    const Int n = a.shape[0] - 1;
    const Array rest = EACH(Shape(n, n), a[Dims(i[0] + (i[0] >= row), i[1] + (i[1] >= column))]);
    return determinant(rest).values[0] * ((row + column) % 2 == 0 ? 1 : -1);
}

/// Laplace's expansion along the first row.
inline Array determinant(const Array& a) {
    double total = a.shape[0] == 0 ? 1 : 0;
    for (Int column = 0; column < a.shape[0]; ++column) total += a[{0, column}] * cofactor(a, 0, column);
    return total;
}

/// Gauss-Jordan elimination on (A^T A | A^T), which needs no pivoting, or on the transpose if A is wide. For a square
/// matrix the pseudo-inverse is the inverse.
inline Array pseudo_inverse(const Array& a) {
    const Int m = a.shape[0], n = a.shape[1];
    if (m < n) return transposed(pseudo_inverse(transposed(a)));
    Array both = joined(times(transposed(a), a), transposed(a), 1);
    for (Int k = 0; k < n; ++k)
        both = EACH(both.shape,
                    (i[0] == k ? 0 : both[i]) + (i[0] == k ? 1 : -both[{i[0], k}]) * both[{k, i[1]}] / both[{k, k}]);
    return sliced(both, 1, n, m);
}

/// The least-squares solution. Where `may_pair`, a `b` with the shape of A but for its last axis is a batch of vectors.
inline Array solved(const Array& a, const Array& b, bool may_pair) {
    const Array inverse = per_matrix(pseudo_inverse, a);
    if (!may_pair || b.shape != a.shape.without(-1)) return times(inverse, b);
    return reduced(sum_of, inverse * with_axis(b, -2), -1);
}

inline Array cholesky_factor(const Array& a) {
    Array l(a.shape, 0);
    for (const Dims& i : positions(a.shape)) {
        double rest = a[i];
        for (Int k = 0; k < i[1]; ++k) rest -= l[{i[0], k}] * l[{i[1], k}];
        if (i[1] <= i[0]) l[i] = i[0] == i[1] ? std::sqrt(rest) : rest / l[{i[1], i[1]}];
    }
    return l;
}

/// Elimination with partial pivoting. L and U share the matrix, and a further column tells where each row came from.
inline Array eliminated(const Array& a) {
    const Int m = a.shape[0], n = a.shape[1];
    Array lu = joined(a, EACH(Shape(m, 1), i[0]), 1);
    for (Int k = 0; k < std::min(m, n); ++k) {
        Int pivot = k;
        for (Int row = k; row < m; ++row)
            if (std::abs(lu[{row, k}]) > std::abs(lu[{pivot, k}])) pivot = row;
        for (Int column = 0; column <= n; ++column) std::swap(lu[{k, column}], lu[{pivot, column}]);
        for (Int row = k + 1; row < m; ++row) {
            lu[{row, k}] /= lu[{k, k}];
            for (Int column = k + 1; column < n; ++column) lu[{row, column}] -= lu[{row, k}] * lu[{k, column}];
        }
    }
    return lu;
}

inline Int smaller_side(const Array& a) { return std::min(a.shape[-2], a.shape[-1]); }
inline Array lu_pivots(const Array& a) { return reshaped(sliced(eliminated(a), 1, a.shape[1], 1), a.shape[0]); }
inline Array lu_upper(const Array& a) {
    return upper_part(sliced(sliced(eliminated(a), 1, 0, a.shape[1]), 0, 0, smaller_side(a)));
}

inline Array lu_lower(const Array& a) {
    return lower_part(sliced(eliminated(a), 1, 0, smaller_side(a)), -1) + identity(a.shape[0], smaller_side(a));
}

/// Q = A R^-1, where R^T is the Cholesky factor of A^T A. A wide matrix gives only its first columns.
inline Array qr_q(const Array& a) {
    const Array first = sliced(a, 1, 0, smaller_side(a));
    return times(first, transposed(pseudo_inverse(cholesky_factor(times(transposed(first), first)))));
}

inline Array qr_r(const Array& a) { return times(transposed(qr_q(a)), a); }

/// The classical method of Jacobi (1846): rotate the largest entry off the diagonal away, until none is left.
inline Array eigenvectors(const Array& a) {
    const Int n = a.shape[0];
    Array d = a, vectors = identity(n, n);
    const auto rotate = [n](Array& x, bool rows, Int p, Int q, double angle) {
        for (Int k = 0; k < n; ++k) {
            double &first = x[rows ? Dims(p, k) : Dims(k, p)], &second = x[rows ? Dims(q, k) : Dims(k, q)];
            const double old = first;
            first = std::cos(angle) * old + std::sin(angle) * second;
            second = std::cos(angle) * second - std::sin(angle) * old;
        }
    };
    const std::vector<Dims> entries = positions(a.shape);
    while (n > 1) {
        Dims top(1, 0);
        for (const Dims& i : entries)
            if (i[1] < i[0] && std::abs(d[i]) > std::abs(d[top])) top = i;
        if (!(std::abs(d[top]) > 1e-17)) break;
        const Int p = top[0], q = top[1];
        const double angle = std::atan(2 * d[top] / (d[{p, p}] - d[{q, q}])) / 2;
        rotate(d, true, p, q, angle);
        rotate(d, false, p, q, angle);
        rotate(vectors, false, p, q, angle);
        d[{p, q}] = d[{q, p}] = 0;
    }
    return taken(vectors, sort_order(diagonal_of(d), 0, false), 1);
}

inline Array eigenvalues(const Array& a) {
    const Array vectors = eigenvectors(a);
    return reduced(sum_of, vectors * times(a, vectors), 0);
}

/// The right singular vectors are the leading eigenvectors of A^T A.
inline Array svd_v(const Array& a) {
    return sliced(eigenvectors(times(transposed(a), a)), 1, a.shape[1] - 1, smaller_side(a), -1);
}

inline Array svd_s(const Array& a) { return reduced(norm_of, times(a, svd_v(a)), 0); }
inline Array svd_u(const Array& a) { return times(a, svd_v(a)) / svd_s(a); }

inline Array condition(const Array& a) {
    const Group values = svd_s(a).values;
    return values.empty() ? 0 : values.front() / values.back();
}

inline Array sign_of_determinant(const Array& a) { return determinant(a).values[0] < 0 ? -1 : 1; }
inline Array log_of_determinant(const Array& a) { return std::log(std::abs(determinant(a).values[0])); }

inline Array polar_u(const Array& a) { return times(svd_u(a), transposed(svd_v(a))); }
inline Array polar_p(const Array& a) { return times(svd_v(a) * svd_s(a), transposed(svd_v(a))); }

inline Array power_of(const Array& a, Int exponent) {
    if (exponent < 0) return power_of(per_matrix(pseudo_inverse, a), -exponent);
    return exponent == 0 ? EACH(a.shape, i[-1] == i[-2]) : times(power_of(a, exponent - 1), a);
}

/// Taylor's series, in Horner's form, for A / 8; then three squarings.
inline Array exponential(const Array& a) {
    const Array one = identity(a.shape[0], a.shape[0]);
    Array sum = one;
    for (int k = 24; k > 0; --k) sum = one + times(a, sum) / (8.0 * k);
    for (int i = 0; i < 3; ++i) sum = times(sum, sum);
    return sum;
}

/// V f(values) V^T, where the formula also sees the numbers in `y`.
inline Array spectral(Formula formula, const Array& a, const Array& y = {}) {
    const Array vectors = per_matrix(eigenvectors, a);
    return times(vectors * with_axis(mapped(formula, per_matrix(eigenvalues, a), y), -2), transposed(vectors));
}

// The factors multiplied together again. Their gradients reach the factorization all at once.

template <class X>
X multiplied(const Lu<X>& f) {
    return f.l.matmul(f.u);
}

template <class X>
X multiplied(const Qr<X>& f) {
    return f.q.matmul(f.r);
}

template <class X>
X multiplied(const Eigh<X>& f) {
    return (f.vectors * f.values.unsqueeze(-2)).matmul(f.vectors.transpose());
}

template <class X>
X multiplied(const Svd<X>& f) {
    return (f.u * f.s.unsqueeze(-2)).matmul(f.v.transpose());
}

#define LINALG(name, call, reference, cases)                                                                           \
    ROW(name, call, reference, cases, Gives::Float, many_roundings | falls_back)

inline std::vector<Row> linalg_rows() {
    constexpr const char* square = "pivoted(b,m,m) | matrix(n,n)";
    constexpr const char* symmetric = "symmetric(b,m,m) | symmetric(n,n)";
    constexpr const char* any_shape = "pivoted(b,m,2) | pivoted(m,m) | pivoted(5,3) | pivoted(b,n)";
    constexpr const char* systems = "matrix(b,m,m) (b,m,n) | matrix(m,m) (m) | matrix(3,3) (3,2) | matrix(2,3,3) (3) | "
                                    "matrix(3,3) (b,3,2) | matrix(2,3,3) (3,1) | matrix(2,1,2,2) (3,2,1)";
    constexpr const char* paired = "pivoted(2,3,3) (2,3) | pivoted(2,2,2) (2,2)";
    static constexpr Formula root = FORMULA(std::sqrt(x)), inverse_root = FORMULA(1 / std::sqrt(x));
    static constexpr Formula logarithm = FORMULA(std::log(x)), sine = FORMULA(std::sin(x * y));
    static constexpr Row rows[] = {
        LINALG(cholesky, cholesky(x), per_matrix(cholesky_factor, x), symmetric),
        LINALG(try_cholesky, try_cholesky(x).value(), cholesky_factor(x), "symmetric(3,3)"),
        LINALG(lu, lu(x).l, per_matrix(lu_lower, x), any_shape),
        LINALG(lu, lu(x).u, per_matrix(lu_upper, x), any_shape),
        LINALG(lu, multiplied(lu(x)), times(per_matrix(lu_lower, x), per_matrix(lu_upper, x)), any_shape),
        ROW(lu, lu(x).pivots, per_matrix(lu_pivots, x), any_shape, Gives::Positions, falls_back),
        LINALG(qr, qr(x).q.square(), squares(per_matrix(qr_q, x)), any_shape),
        LINALG(qr, qr(x).r.square(), squares(per_matrix(qr_r, x)), any_shape),
        LINALG(qr, multiplied(qr(x)), x, any_shape),
        LINALG(qr, qr(x, QrMode::Full).r.square(),
               padded(squares(per_matrix(qr_r, x)), -2, 0, x.shape[-2] - smaller_side(x), 0), any_shape),
        LINALG(qr, multiplied(qr(x, QrMode::Full)), x, any_shape),
        LINALG(eigvalsh, eigvalsh(x), per_matrix(eigenvalues, x), symmetric),
        LINALG(eigh, eigh(x).vectors.square(), squares(per_matrix(eigenvectors, x)), symmetric),
        LINALG(eigh, multiplied(eigh(x)), x, symmetric),
        LINALG(svdvals, svdvals(x), per_matrix(svd_s, x), any_shape),
        LINALG(svd, svd(x).u.square(), squares(per_matrix(svd_u, x)), any_shape),
        LINALG(svd, svd(x).v.square(), squares(per_matrix(svd_v, x)), any_shape),
        LINALG(svd, multiplied(svd(x)), x, any_shape),
        LINALG(polar, polar(x).u, per_matrix(polar_u, x), any_shape),
        LINALG(polar, polar(x).p, per_matrix(polar_p, x), any_shape),

        ROW(matrix_power, matrix_power(x, s[0]), power_of(x, s[0]), "small(b,m,m) [5] | (b,n,n) [0] | (2,2) [1]",
            Gives::Arithmetic, many_roundings),
        LINALG(matrix_power, x.matrix_power(-2), power_of(x, -2), square),
        LINALG(matrix_exp, matrix_exp(x), per_matrix(exponential, x), "small(b,m,m) | (2,2,2)"),
        LINALG(matrix_sqrt, matrix_sqrt(x), spectral(root, x), symmetric),
        LINALG(matrix_rsqrt, matrix_rsqrt(x), spectral(inverse_root, x), symmetric),
        LINALG(matrix_log, matrix_log(x), spectral(logarithm, x), symmetric),
        LINALG(matrix_function, matrix_function(x, [](const auto& w) { return w.sin(); }), spectral(sine, x, 1),
               symmetric),
        LINALG(matrix_function, x.matrix_function([&](const auto& w) { return (w * y).sin(); }), spectral(sine, x, y),
               "symmetric(2,3,3) (2,1)"),

        LINALG(solve, solve(x, y), solved(x, y, true), systems),
        LINALG(try_solve, try_solve(x, y).value(), solved(x, y, true), paired),
        LINALG(solve_triangular, solve_triangular(x, y, Triangle::Lower), solved(lower_part(x), y, false), systems),
        LINALG(solve_triangular, solve_triangular(x, y, Triangle::Upper), solved(upper_part(x), y, false), systems),
        LINALG(cholesky_solve, cholesky_solve(x, y), solved(times(lower_part(x), transposed(lower_part(x))), y, false),
               systems),
        LINALG(lstsq, lstsq(x, y), solved(x, y, true), systems),
        LINALG(lstsq, x.lstsq(y), solved(x, y, true), "matrix(k,b) (3,k,2) | matrix(2,2,4) (2,2) | matrix(4,2) (4)"),
        LINALG(inv, inv(x), per_matrix(pseudo_inverse, x), square),
        LINALG(try_inv, try_inv(x).value(), pseudo_inverse(x), "pivoted(3,3)"),
        LINALG(pinv, pinv(x), per_matrix(pseudo_inverse, x), any_shape),

        LINALG(det, det(x), per_matrix(determinant, x), square),
        LINALG(slogdet, slogdet(x).logabsdet, per_matrix(log_of_determinant, x), square),
        LINALG(slogdet, slogdet(x).sign, per_matrix(sign_of_determinant, x), square),
        LINALG(cond, cond(x), per_matrix(condition, x), any_shape),
        ROW(matrix_rank, matrix_rank(x), EACH(x.shape.without(-1).without(-1), smaller_side(x)), any_shape,
            Gives::Positions, falls_back),
    };
    return {std::begin(rows), std::end(rows)};
}

#undef LINALG

} // namespace operations
