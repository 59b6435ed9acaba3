// Jacobi's method, plain and whole (Jacobi, 1846; for the SVD, Hestenes, 1958).
//
// A plane rotation can zero any one off-diagonal entry of a symmetric matrix. Later rotations fill it in again, but
// each lowers the sum of the off-diagonal squares, and after a few sweeps over all pairs only the eigenvalues are
// left. An entry is judged against its own two diagonal entries, not against the largest, so that even the tiny
// eigenvalues of a graded matrix come out right (Demmel and Veselić, "Jacobi's method is more accurate than QR", 1992).
//
// The entries are of a vector type V. With Lane<T> that is one matrix; with a wider V, one matrix in each lane.
#pragma once

#include "../kernels/gemm/matrix_view.hpp"
#include "../kernels/simd/dispatch.hpp"

namespace nabla::detail::NABLA_ISA {

/// Convergence is quadratic in the end, and takes under ten sweeps or so.
inline constexpr int most_sweeps = 60;

template <class T>
constexpr T two_to_the(int exponent) {
    T power = 1;
    for (int i = 0; i < exponent; ++i) power *= 2;
    for (int i = 0; i > exponent; --i) power /= 2;
    return power;
}

/// The methods square their entries, so these must stay within about half of the exponent range.
template <class T>
struct JacobiRange {
    using Limits = std::numeric_limits<T>;
    static constexpr T epsilon = Limits::epsilon();
    static constexpr int top_exponent = Limits::max_exponent / 2 - 4;
    /// No norm may be above this.
    static constexpr T top = two_to_the<T>(top_exponent);
    /// Below this, a rounding error of the number has no square.
    static constexpr T bottom = two_to_the<T>(Limits::min_exponent / 2 + Limits::digits);
};

/// The cosine up to which columns of this length count as orthogonal: a little above the noise of a dot product.
template <class T>
T orthogonality_tolerance(Index length) {
    return JacobiRange<T>::epsilon * std::clamp<T>(std::sqrt(static_cast<T>(length)), 2, 12);
}

/// The Jacobi rotation, which makes the symmetric matrix [a, off; off, b] diagonal.
///
/// Turning both axes by an angle t changes `off` to off cos 2t - (b - a) sin 2t / 2, which is zero for
/// tan 2t = 2 off / (b - a). Of the angles that do this, the sweeps converge with the one within 45 degrees. Think of
/// 2t as the angle in a right triangle with the base |b - a| and the height `rise` = ±2 off. Lengthening the base by
/// the hypotenuse halves that angle, so tan t = rise / run, and no trigonometry is needed. The diagonal entries become
/// a - off tan t and b + off tan t.
template <class V>
struct Rotation {
    V cosine, sine, tangent;

    /// Where `wanted` is false it is exactly the identity.
    NABLA_INLINE Rotation(const V& b_minus_a, const V& off, const typename V::Mask& wanted) {
        const V gap = V::select(wanted, b_minus_a, 1);
        const V twice_off = V::select(wanted, off + off, 0);
        const V rise = V::select(gap < 0, -twice_off, twice_off);
        const V run = gap.abs() + V::fma(gap, gap, rise * rise).sqrt(); // a sum, so nothing cancels
        const V length = V::fma(run, run, rise * rise).sqrt();
        cosine = run / length;
        sine = rise / length;
        tangent = rise / run;
    }

    NABLA_INLINE void apply(V& x, V& y) const {
        const V old_x = x;
        x = V::fma(cosine, old_x, -(sine * y));
        y = V::fma(cosine, y, sine * old_x);
    }

    NABLA_INLINE void apply_to_columns(const MatrixView<V>& matrix, Index p, Index q) const {
        for (Index row = 0; row < matrix.rows; ++row) apply(matrix(row, p), matrix(row, q));
    }
};

/// Calls `function(p, q)` for all p < q < n, as in a round-robin tournament: the pairs of one round share no index,
/// so the processor can work on several rotations at once.
template <class Function>
NABLA_INLINE void for_pairs(Index n, const Function& function) {
    const Index circle = (n - 1) | 1; // all but one of an even number of players
    for (Index round = 0; round < circle; ++round) {
        Index left = round, right = round;
        for (Index table = 0; table <= circle / 2; ++table) {
            const Index other = table == 0 ? circle : right;
            if (other < n) function(std::min(left, other), std::max(left, other));
            left = (left == 0 ? circle : left) - 1;
            right = right + 1 == circle ? 0 : right + 1;
        }
    }
}

/// One sweep over the lower triangle of the symmetric `a`; `vectors` gathers the rotations. Entries up to `negligible`
/// count as zero. True where anything was rotated.
template <class V>
NABLA_INLINE typename V::Mask two_sided_sweep(const MatrixView<V>& a, const MatrixView<V>& vectors,
                                              const V& negligible) {
    constexpr auto epsilon = JacobiRange<typename V::Element>::epsilon;
    auto rotated = V::first(0); // false in every lane
    for_pairs(a.rows, [&](Index p, Index q) NABLA_INLINE_LAMBDA {
        const V off = a(q, p);
        const auto wanted = off.abs() > negligible && off * off > (a(p, p) * a(q, q)).abs() * (epsilon * epsilon);
        if (!V::any(wanted)) return;
        rotated = rotated || wanted;

        const Rotation<V> rotation(a(q, q) - a(p, p), off, wanted);
        a(p, p) = V::fma(-rotation.tangent, off, a(p, p));
        a(q, q) = V::fma(rotation.tangent, off, a(q, q));
        a(q, p) = V::select(wanted, 0, off);
        // The rest of rows and columns p and q, each entry at its place in the lower triangle.
        for (Index i = 0; i < p; ++i) rotation.apply(a(p, i), a(q, i));
        for (Index i = p + 1; i < q; ++i) rotation.apply(a(i, p), a(q, i));
        for (Index i = q + 1; i < a.rows; ++i) rotation.apply(a(i, p), a(i, q));
        rotation.apply_to_columns(vectors, p, q);
    });
    return rotated;
}

/// `two_sided_sweep` for one matrix, which small and large ones share. The rows of `a` and the columns of `vectors` are
/// contiguous, and `stride` apart.
template <class T>
NABLA_NOINLINE bool sweep_one_matrix(T* a, T* vectors, Index n, Index stride, T negligible) {
    return two_sided_sweep<Lane<T>>({reinterpret_cast<Lane<T>*>(a), n, n, stride, 1},
                                    {reinterpret_cast<Lane<T>*>(vectors), n, n, 1, stride}, negligible);
}

/// What two columns x and y need in order to become orthogonal: the rotation for [x·x, x·y; x·y, y·y].
template <class V>
struct NABLA_TAG ColumnPair {
    V xx = 0, yy = 0, xy = 0;

    NABLA_INLINE void add(const V& x, const V& y) {
        xx = V::fma(x, x, xx);
        yy = V::fma(y, y, yy);
        xy = V::fma(x, y, xy);
    }

    /// Whether the cosine of their angle is above `tolerance`, and both norms are above `negligible`.
    NABLA_INLINE typename V::Mask is_skew(const V& tolerance, const V& negligible) const {
        const V scale = V(1) / (xx + yy); // these are squares already, and would overflow if multiplied
        const V least = negligible * negligible;
        const V shorter = V::select(xx < yy, xx, yy), longer = V::select(xx < yy, yy, xx);
        return shorter > least &&
               (xy * scale).fenced() * xy > (longer * scale).fenced() * (shorter * tolerance * tolerance);
    }

    NABLA_INLINE Rotation<V> rotation(const typename V::Mask& wanted) const {
        const V scale = V(1) / (xx + yy);
        return {((yy - xx) * scale).fenced(), (xy * scale).fenced(), wanted};
    }
};

/// One sweep that makes the columns of `a` more nearly orthogonal; `v` gathers the rotations. Once they are, `a` is
/// U diag(s). This is the two-sided sweep on the product of a's transpose with `a`, which is never formed.
template <class V>
NABLA_INLINE typename V::Mask one_sided_sweep(const MatrixView<V>& a, const MatrixView<V>& v, const V& tolerance,
                                              const V& negligible) {
    auto rotated = V::first(0); // false in every lane
    for_pairs(a.columns, [&](Index p, Index q) NABLA_INLINE_LAMBDA {
        ColumnPair<V> pair;
        for (Index row = 0; row < a.rows; ++row) pair.add(a(row, p), a(row, q));
        const auto wanted = pair.is_skew(tolerance, negligible);
        if (!V::any(wanted)) return;
        rotated = rotated || wanted;

        const Rotation<V> rotation = pair.rotation(wanted);
        rotation.apply_to_columns(a, p, q);
        rotation.apply_to_columns(v, p, q);
    });
    return rotated;
}

} // namespace nabla::detail::NABLA_ISA
