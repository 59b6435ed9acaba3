// The QR factorization of a batch. `QrLanes` is the plain algorithm, and householder.hpp has the one for large
// matrices.
#pragma once

#include "householder.hpp"
#include "lanes.hpp"

namespace nabla::detail::NABLA_ISA {

inline constexpr LaneLimits qr_lane_limits{24, 6};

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

/// q is rows x k, and r is k x columns.
template <class T>
Outcome qr_matrix(const T* a, Index rows, Index columns, T* q, T* r, Index k) {
    const Index count = std::min(rows, columns);
    const OwnedColumns<T> memory(rows, columns + k + 1);
    const Columns<T> factors = memory.slice(0, columns), basis = memory.slice(columns, columns + k);
    T* const tau = memory.column(columns + k);
    load_columns(a, factors);

    // Q does not depend on the scale of a column, and the column of R is simply scaled back.
    const Workspace<T> scales(columns);
    for (Index j = 0; j < columns; ++j) {
        T* const column = factors.column(j);
        scales[j] = column_scale(dot(column, column, 0, rows));
        if (scales[j] == 1) continue;
        if (!all_finite(column, rows)) return {Fault::NonFinite};
        scale_vector(column, 1 / scales[j], column, 0, rows);
    }
    householder_qr(factors, tau);
    form_q(factors.slice(0, count), tau, basis);
    store_columns(basis, q);

    for (Index j = 0; j < columns; ++j) {
        if (scales[j] == 1) continue;
        scale_vector(factors.column(j), scales[j], factors.column(j), 0, rows);
        if (!all_finite(factors.column(j), std::min(j + 1, count))) return {Fault::Overflow};
    }
    store_columns(factors.top(count), r);
    for (Index i = 1; i < k; ++i) std::fill_n(r + i * columns, std::min(i, columns), T{0});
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
