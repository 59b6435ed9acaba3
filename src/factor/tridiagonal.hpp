// The two stages of qr_iteration.hpp for the eigenvectors of a symmetric matrix, by way of its tridiagonal form.
#pragma once

#include "qr_iteration.hpp"

namespace nabla::detail::NABLA_ISA {

/// a -= v wᵀ + w vᵀ and then product = a u, in one pass over the lower triangle from row and column `begin` on. The
/// squares along the diagonal are updated whole, and an entry below them also stands for its mirror image.
struct UpdateSymmetric {
    template <class V, class T>
    NABLA_INLINE static void run(const Columns<T>* matrix, Index begin, const T* v, const T* w, const T* u,
                                 T* product) {
        constexpr int count = columns_per_pass<V>;
        constexpr Index square = std::max(V::width, count);
        const Columns<T> a = *matrix;
        for (Index i = begin & -square; i < a.rows; i += V::width) V(0).store(product + i);
        for (Index j = begin & -Index{count}; j < a.rows; j += count) {
            V sums[to_size(count)], v_j[to_size(count)], w_j[to_size(count)], u_j[to_size(count)];
            NABLA_UNROLL
            for (int c = 0; c < count; ++c) sums[c] = 0, v_j[c] = v[j + c], w_j[c] = w[j + c], u_j[c] = u[j + c];
            const Index top = j & -square;
            for (Index i = top; i < a.rows; i += V::width) {
                const V v_i = -V::load(v + i), w_i = -V::load(w + i), u_i = i < top + square ? V(0) : V::load(u + i);
                V total = V::load(product + i);
                NABLA_UNROLL
                for (int c = 0; c < count; ++c) {
                    const V x = V::fma(v_i, w_j[c], V::fma(w_i, v_j[c], V::load(&a(i, j + c))));
                    x.store(&a(i, j + c));
                    total = V::fma(x, u_j[c], total);
                    sums[c] = V::fma(x, u_i, sums[c]);
                }
                total.store(product + i);
            }
            if (top + square >= a.rows) continue;
            NABLA_UNROLL
            for (int c = 0; c < count; ++c) product[j + c] += sums[c].sum();
        }
    }
};

/// Step k reflects from both sides, to clear column k below its off-diagonal entry. For a reflector v that is
/// a -= v wᵀ + w vᵀ, where w = tau a v - (tau² / 2) (v·a v) v. The update is put off until the next step, so that one
/// pass over the matrix both applies it and forms the product a u for the next reflector u.
template <class T>
void tridiagonalize(const BandReduction<T>& reduction) {
    const Columns<T>& a = reduction.matrix;
    const Index n = a.rows;
    T *w = reduction.work.column(0), *product = reduction.work.column(1);
    for (Index k = 0; k < n; ++k) {
        const T* const v = reduction.reflectors.column(k);
        reduction.band.diagonal[k] = a(k, k) - 2 * v[k] * w[k];
        if (k + 1 == n) break;

        T* const u = reduction.reflectors.column(k + 1);
        combine_vectors<T>(u, 1, a.column(k), -w[k], v, -v[k], w, k + 1, n);
        const T tau = reduction.tau[k + 1] = reduction.reflector_from(u, k + 1, reduction.band.off_diagonal[k]);
        simd_call<UpdateSymmetric, T>(&a, k + 1, v, w, u, product);
        const T along_u = -tau * tau / 2 * dot(product, u, k + 1, n);
        combine_vectors<T>(product, tau, product, along_u, u, 0, u, k + 1, n);
        std::swap(w, product);
    }
}

/// A `Band::Step`. The first rotation is that of a QR factorization of the matrix less a shift. It leaves a bulge, one
/// entry outside the band, and each further rotation moves the bulge down a row, until it falls off the end.
template <class T>
Index tridiagonal_qr_step(const Band<T>& band, Index first, Index last, Givens<T>* rotations) {
    T *const d = band.diagonal, *const e = band.off_diagonal;
    // Wilkinson's shift is the eigenvalue of the last 2 x 2 block that is nearer to the last diagonal entry.
    const T half_gap = (d[last - 1] - d[last]) / 2, corner = e[last - 1] * e[last - 1];
    const T shift = d[last] - corner / (half_gap + std::copysign(std::sqrt(half_gap * half_gap + corner), half_gap));

    // Rotation k turns (x, bulge) into (length, 0). `above` and `off` are d[k] and e[k] as the one before left them.
    T x = d[first] - shift, bulge = e[first], above = d[first], off = e[first], square = x * x + bulge * bulge;
    Index k = first;
    do {
        const T length = std::sqrt(square);
        *rotations++ = {x / length, bulge / length};
        if (k > first) e[k - 1] = length;
        // Each rotation waits for the one before. These formulas divide by the square and not by the length, so that
        // the processor can work on the division and the square root at the same time.
        const T reciprocal = 1 / square;
        const T mixed = (bulge * (d[k + 1] - above) + 2 * off * x) * reciprocal;
        const T next = e[k + 1] * reciprocal * length;
        d[k] = above + bulge * mixed;
        above = d[k + 1] - bulge * mixed;
        const T next_x = x * mixed - off;
        off = x * next;
        bulge *= next;
        x = next_x;
        square = x * x + bulge * bulge;
    } while (++k < last && square > negligible_square<T>);
    d[k] = above;
    e[k - 1] = x;
    e[k] = off;
    return k;
}

} // namespace nabla::detail::NABLA_ISA
