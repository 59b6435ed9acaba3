// The reduction and the QR step of band.hpp for the right singular vectors of a square matrix, by way of its bidiagonal
// form (Golub and Kahan, "Calculating the singular values and pseudo-inverse of a matrix", 1965). The reflectors and
// rotations on the left side are not kept.
#pragma once

#include "band.hpp"

namespace nabla::detail::NABLA_ISA {

/// Step k reflects from the left to clear column k below the diagonal, and from the right to clear row k after its
/// off-diagonal entry. Applying the two is put off until the next step, so that each step passes over the matrix once.
/// That works because v is, but for its first element and a factor, the row that the left reflector leaves (Van Zee,
/// van de Geijn, Quintana-Ortí and Elizondo, "Families of algorithms for reducing a matrix to condensed form", 2012).
template <class T>
NABLA_COLD void bidiagonalize(const BandReduction<T>& reduction) {
    const Columns<T>&a = reduction.matrix, &work = reduction.work;
    const Index n = a.rows;
    ReductionPass<T> pass{a,
                          BandKind::bidiagonal,
                          {work.column(0), work.column(4), work.column(1), reduction.reflectors.column(0)},
                          {work.column(2), work.column(4), work.column(3), nullptr}};
    TwoSidedReflection<T>&last = pass.last, &next = pass.next;
    for (Index k = 0; k < n; ++k) {
        combine_vectors<T>(next.u, 1, a.column(k), -last.v[k], last.z, -last.y[k], last.u, k, n);
        const T left_tau = reduction.reflector_from(next.u, k, reduction.band.diagonal[k]);
        if (k + 1 == n) break;

        next.v = reduction.reflectors.column(k + 1);
        update_and_multiply(pass, k, left_tau);
        const T alpha = next.v[k + 1];
        const T tau = reduction.tau[k + 1] = reduction.reflector_from(next.v, k + 1, reduction.band.off_diagonal[k]);

        // So far z is `a` times the row from which v was made. Make it tau (a - u yᵀ) v.
        const T beta = static_cast<T>(reduction.band.off_diagonal[k]), factor = tau == 0 ? 0 : tau / (alpha - beta);
        const T along_u = -tau * dot(next.y, next.v, k + 1, n);
        combine_vectors<T>(next.z, factor, next.z, -factor * beta, a.column(k + 1), along_u, next.u, k, n);
        std::swap(last, next);
    }
}

/// The rotation that turns (x, y) into (length, 0). Where both are too small to square, it is the identity.
template <class T>
NABLA_INLINE Givens<T> rotation_onto_axis(T x, T y, T& length) {
    const T square = x * x + y * y;
    if (square < std::numeric_limits<T>::min()) return length = x, Givens<T>{1, 0};
    length = std::sqrt(square);
    return {x / length, y / length};
}

/// One QR step, for the singular values alone. It has the effect of a tridiagonal QR step on BᵀB, but rotates B itself:
/// each rotation of two columns leaves a bulge below the band, and a rotation of two rows moves that above the band
/// again, one column further on.
template <class T>
void bidiagonal_qr_step(const Band<T>& band, Index first, Index last) {
    T *const d = band.diagonal, *const e = band.off_diagonal;
    for (Index row = first; row < last; ++row) {
        if (std::abs(d[row]) > band.negligible) continue;
        // A zero on the diagonal would stop the bulge. Rotations from the left empty its row instead.
        T stray = std::exchange(e[row], T{0});
        for (Index k = row + 1; k <= last; ++k) {
            const Givens<T> left = rotation_onto_axis(d[k], stray, d[k]);
            stray = -left.sine * e[k];
            e[k] *= left.cosine;
        }
        return;
    }

    // The shift is the square of the smaller singular value of the last 2 x 2 block. If that block's off-diagonal
    // element moves it by no more than its rounding error, steps may achieve nothing, and none is needed.
    const T f = std::abs(d[last - 1]), g = e[last - 1], h = std::abs(d[last]);
    if (std::abs(g) <= 3 * JacobiRange<T>::epsilon * h) {
        e[last - 1] = 0;
        return;
    }
    const T smaller = 2 * f * h / (std::sqrt((f + h) * (f + h) + g * g) + std::sqrt((f - h) * (f - h) + g * g));

    // Rotation k turns (x, bulge) into (length, 0). `above` and `off` are d[k] and e[k] as the one before left them.
    T x = (d[first] - smaller) * (1 + smaller / d[first]), bulge = e[first], above = d[first], off = e[first];
    Index k = first;
    do {
        const T length = std::sqrt(x * x + bulge * bulge);
        const Givens<T> right{x / length, bulge / length};
        if (k > first) e[k - 1] = length;
        // The left rotation is found from `length` times the column that the right one leaves, so it need not wait.
        T scaled = 0;
        const Givens<T> left = rotation_onto_axis(x * above + bulge * off, bulge * d[k + 1], scaled);
        d[k] = scaled / length;
        const T beside = right.cosine * off - right.sine * above, below = right.cosine * d[k + 1];
        x = left.cosine * beside + left.sine * below;
        above = left.cosine * below - left.sine * beside;
        bulge = left.sine * e[k + 1];
        off = left.cosine * e[k + 1];
    } while (++k < last && x * x + bulge * bulge > negligible_square<T>);
    d[k] = above;
    e[k - 1] = x;
    e[k] = off;
}

} // namespace nabla::detail::NABLA_ISA
