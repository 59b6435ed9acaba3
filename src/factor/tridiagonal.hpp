// The reduction and the QR step of band.hpp for the eigenvectors of a symmetric matrix, by way of its tridiagonal form.
#pragma once

#include "band.hpp"

namespace nabla::detail::NABLA_ISA {

/// Step k reflects from both sides, to clear column k below its off-diagonal entry. For a reflector v that is
/// a -= v wᵀ + w vᵀ, where w = tau a v - (tau² / 2) (v·a v) v. The update is put off until the next step, so that one
/// pass over the matrix both applies it and forms the product a u for the next reflector u.
template <class T>
NABLA_COLD void tridiagonalize(const BandReduction<T>& reduction) {
    const Columns<T>& a = reduction.matrix;
    const Index n = a.rows;
    T *w = reduction.work.column(0), *next_w = reduction.work.column(1), *const mirrored = reduction.work.column(2);
    for (Index k = 0; k < n; ++k) {
        T* const v = reduction.reflectors.column(k);
        reduction.band.diagonal[k] = a(k, k) - 2 * v[k] * w[k];
        if (k + 1 == n) break;

        T* const u = reduction.reflectors.column(k + 1);
        combine_vectors<T>(u, 1, a.column(k), -w[k], v, -v[k], w, k + 1, n);
        const T tau = reduction.tau[k + 1] = reduction.reflector_from(u, k + 1, reduction.band.off_diagonal[k]);
        update_and_multiply<T>({a, BandKind::tridiagonal, {v, w, w, v}, {u, next_w, mirrored, u}}, k, tau);
        const T along_u = -tau / 2 * (dot(next_w, u, k + 1, n) + tau * dot(mirrored, u, k + 1, n));
        combine_vectors<T>(next_w, 1, next_w, tau, mirrored, along_u, u, k + 1, n);
        std::swap(w, next_w);
    }
}

/// One QR step: rotations make the matrix less a shift triangular, and then apply to its columns too. Rotation k goes
/// to `rotations[k]`. It turns (p, e[k]) into (r, 0), where p is what the one before has left on the diagonal.
///
/// Written that way, each would wait for the square root and the division of the one before. So p and r are carried
/// times the product of all earlier r. That makes p a leading minor, and both follow from products and sums alone
/// (Sameh and Kuck, "A parallel QR algorithm for symmetric tridiagonal matrices", 1977).
template <class T>
NABLA_NOINLINE void tridiagonal_qr_step(const Band<T>& band, Index first, Index last, Givens<T>* rotations) {
    T *const d = band.diagonal, *const e = band.off_diagonal;
    // Wilkinson's shift is the eigenvalue of the last 2 x 2 block that is nearer to the last diagonal entry.
    const T half_gap = (d[last - 1] - d[last]) / 2, corner = e[last - 1] * e[last - 1];
    const T shift = d[last] - corner / (half_gap + std::copysign(std::sqrt(half_gap * half_gap + corner), half_gap));

    constexpr T limit = two_to_the<T>(std::numeric_limits<T>::max_exponent / 4);
    T pivot = d[first] - shift, pivot_before = 1, square = 1, length = 1, reciprocal = 1, sine = 0;
    T diagonal = pivot; // entry k less the shift, after the rotations before k have applied from both sides
    for (Index k = first; k < last; ++k) {
        const T off = e[k], next_pivot = (d[k + 1] - shift) * pivot - off * off * pivot_before;
        square = pivot * pivot + off * off * square;
        const T height = off * std::exchange(length, std::sqrt(square));
        if (k > first) e[k - 1] = sine * reciprocal * length;
        reciprocal = 1 / length;
        const T cosine = pivot * reciprocal, next_diagonal = cosine * (next_pivot * reciprocal);
        sine = height * reciprocal;
        rotations[k] = {cosine, sine};
        d[k] = diagonal + (d[k + 1] - next_diagonal); // a rotation keeps the trace
        diagonal = next_diagonal;
        pivot_before = std::exchange(pivot, next_pivot);
        if (square < 1 / limit || square > limit) { // start the product afresh
            pivot *= reciprocal;
            pivot_before = cosine;
            square = length = reciprocal = 1;
        }
    }
    e[last - 1] = sine * (pivot * reciprocal);
    d[last] = diagonal + shift;
}

} // namespace nabla::detail::NABLA_ISA
