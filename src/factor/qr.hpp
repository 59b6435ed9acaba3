// The QR factorization of a batch. `QrLanes` is the plain algorithm, and householder.hpp has the one for large
// matrices.
#pragma once

#include "householder.hpp"
#include "lanes.hpp"

namespace nabla::detail::NABLA_ISA {

inline constexpr LaneLimits qr_lane_limits{24, 7};

struct QrLanes {
    template <class V, class T>
    NABLA_INLINE static void run(T* a_lanes, Index rows, Index columns, T* q_lanes, Index q_columns, T* tau_lanes,
                                 bool* is_done) {
        const Index steps = std::min(rows - 1, columns);
        const LaneMatrix<V> a{a_lanes, rows, columns}, q{q_lanes, rows, q_columns}, tau{tau_lanes, steps, 1};
        V total(0);
        auto fine = V::first(V::width);
        for (Index k = 0; k < steps; ++k) {
            V below(0), magnitudes(0);
            for (Index i = k + 1; i < rows; ++i) {
                below = V::fma(a(i, k), a(i, k), below);
                magnitudes = magnitudes + a(i, k).abs();
            }
            const V alpha = a(k, k), square = V::fma(alpha, alpha, below), beta = -square.sqrt().with_sign_of(alpha);
            const auto is_clear = magnitudes == V(0);
            fine = fine && (is_clear || square >= V(least_safe_square<T>));
            total = total + magnitudes;
            const V scale = V::select(is_clear, V(0), V(1) / (alpha - beta));
            for (Index i = k + 1; i < rows; ++i) a.set(i, k, a(i, k) * scale);
            a.set(k, k, V::select(is_clear, alpha, beta));
            tau.set(k, 0, V::select(is_clear, V(0), (beta - alpha) / beta));
            for (Index j = k + 1; j < columns; ++j) reflect_column(a, k, tau(k, 0), a, j);
        }
        for (Index i = 0; i < rows; ++i)
            for (Index j = 0; j < q_columns; ++j) q.set(i, j, V(i == j ? 1 : 0));
        for (Index k = steps - 1; k >= 0; --k) {
            for (Index j = k; j < q_columns; ++j) reflect_column(a, k, tau(k, 0), q, j);
            for (Index i = k + 1; i < rows; ++i) a.set(i, k, V(0));
        }
        V::store_mask(is_done, fine && (total + a.sum()).is_finite());
    }

private:
    /// Applies the reflector in column k of `v` to column j of c.
    template <class V>
    NABLA_INLINE static void reflect_column(const LaneMatrix<V>& v, Index k, const V& tau, const LaneMatrix<V>& c,
                                            Index j) {
        V weight = c(k, j);
        for (Index i = k + 1; i < c.rows; ++i) weight = V::fma(v(i, k), c(i, j), weight);
        weight = -(weight * tau);
        c.set(k, j, c(k, j) + weight);
        for (Index i = k + 1; i < c.rows; ++i) c.set(i, j, V::fma(weight, v(i, k), c(i, j)));
    }
};

/// What to divide a column by, given the sum of its squares. That is 1 unless they are near overflow or underflow, and
/// else a power of two that moves them to where they are safe.
template <class T>
T column_scale(T square) {
    if (!is_finite_number(square) || square > std::numeric_limits<T>::max() / 16)
        return static_cast<T>(sizeof(T) == 4 ? 0x1p84 : 0x1p536);
    return square < least_safe_square<T> ? least_safe_square<T> : 1;
}

/// Writes `from` row by row, or with `is_upper` its upper triangle and zeros. A large matrix goes a few rows at a time.
/// Zeroing those first brings them into the cache, far faster than the transposition would.
template <class T>
NABLA_NOINLINE void store_in_bands(const Columns<T>& from, bool is_upper, T* to) {
    const Index n = from.columns, band = from.rows * n > 4096 ? 32 : from.rows;
    for (Index first = 0; first < from.rows; first += band) {
        const Index rows = std::min(band, from.rows - first), left = is_upper ? first : 0;
        T* const target = to + first * n;
        if (band < from.rows) std::fill_n(target, rows * n, T{0});
        transpose_widest<T>(&from(first, left), from.stride, n - left, rows, target + left, n);
        for (Index i = 1; is_upper && i < rows; ++i) std::fill_n(target + i * n + left, i, T{0});
    }
}

/// q is rows x k, and r is k x columns.
template <class T>
Outcome qr_matrix(const T* a, Index rows, Index columns, T* q, T* r, Index k) {
    // Q will take the place of the reflectors, which halves what the cache must hold.
    const Index count = std::min(rows, columns), width = std::max(columns, k + reflectors_per_group);
    const Index stride = rows > 128 ? padded_stride<T>(rows) : round_up(rows, column_padding<T>);
    const Workspace<T> memory(width * stride + 2 * columns);
    const Columns<T> factors{memory.data(), rows, columns, stride};
    T *const tau = factors.column(width), *const scales = tau + columns;

    constexpr Index band = 32;
    for (Index first = 0; first < columns; first += band) {
        const Index end = std::min(columns, first + band);
        std::fill(factors.column(first), factors.column(end), T{0});
        transpose_widest(a + first, columns, rows, end - first, factors.column(first), stride);
        // Q does not depend on the scale of a column, and the column of R is simply scaled back.
        for (Index j = first; j < end; ++j) {
            T* const column = factors.column(j);
            scales[j] = column_scale(dot(column, column, 0, rows));
            if (scales[j] == 1) continue;
            if (!all_finite(column, rows)) return {Fault::NonFinite};
            scale_vector(column, 1 / scales[j], column, 0, rows);
        }
    }
    householder_qr<T, has_vectors>(factors, tau);

    store_in_bands(factors.top(count), true, r);
    std::fill(r + count * columns, r + k * columns, T{0});
    for (Index j = 0; j < columns; ++j) {
        for (Index i = 0; scales[j] != 1 && i < std::min(j + 1, count); ++i) {
            r[i * columns + j] *= scales[j];
            if (!is_finite_number(r[i * columns + j])) return {Fault::Overflow};
        }
    }

    const Columns<T> basis = factors.slice(reflectors_per_group, reflectors_per_group + k);
    form_q<T, has_vectors>(factors.slice(0, count), tau, basis);
    store_in_bands(basis, false, q);
    return {};
}

/// q is rows x k and r is k x columns, where k is `rows` if `full` and else min(rows, columns). The signs are LAPACK's.
template <class T>
Outcome qr_batch(MatrixBatch batch, const T* a, T* q, T* r, bool full) {
    const Index rows = batch.rows, columns = batch.columns, k = full ? rows : std::min(rows, columns);
    const auto in_lanes = [=](const LaneGroup& group, T* a_lanes, bool* is_done) {
        T *const q_lanes = a_lanes + rows * columns * group.width, *const tau = q_lanes + rows * k * group.width;
        group.pack(a, rows * columns, a_lanes);
        group.call<QrLanes, T>(a_lanes, rows, columns, q_lanes, k, tau, is_done);
        group.unpack(q_lanes, rows * k, q);
        group.unpack(a_lanes, k * columns, r);
    };
    const auto general = [=](Index item) {
        return qr_matrix(a + item * rows * columns, rows, columns, q + item * rows * k, r + item * k * columns, k);
    };
    return factor_batch<T>(batch.count, qr_lane_limits.lanes_for<T>(batch.count, std::max(rows, columns)),
                           rows * (columns + k + 1), 2 * rows * columns * k, in_lanes, general);
}

} // namespace nabla::detail::NABLA_ISA
