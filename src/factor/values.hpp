// Eigenvalues and singular values without their vectors.
//
// Small matrices take Jacobi's sweeps, and gather no rotations. For a large one, QR steps on its band leave the values
// on the diagonal, each within rounding of the largest. That is all that most matrices determine. A graded one
// determines more, and takes the whole method.
#pragma once

#include "eigh_single.hpp"
#include "jacobi_small.hpp"

namespace nabla::detail::NABLA_ISA {

template <class Kernel>
struct WithoutVectors {
    template <class V, class... Arguments>
    NABLA_INLINE static void run(Arguments... arguments) {
        Kernel::template run<V, typename V::Element, false>(arguments...);
    }
};

/// The eigenvalues of the square `a` times 2^exponent, ascending; or its singular values, descending. `largest` is the
/// largest magnitude in `a`, and not 0. False if the QR steps do not converge.
template <bool IsSymmetric, class T>
NABLA_COLD bool values_by_qr_steps(const Columns<T>& a, T largest, int exponent, T* values) {
    const Index n = a.rows;
    const int scale = std::ilogb(largest); // a power of two changes no digit
    const BandReduction<T> reduction(a, std::ldexp(T{1}, -scale), IsSymmetric ? tridiagonalize<T> : bidiagonalize<T>);
    const Band<Precise<T>>& band = reduction.band;
    const Workspace<Givens<Precise<T>>> rotations(IsSymmetric ? n : 0);
    const auto step = [&](Index first, Index last) {
        if constexpr (IsSymmetric) tridiagonal_qr_step(band, first, last, rotations.data());
        else bidiagonal_qr_step(band, first, last);
    };
    if (!band.diagonalize(n, step)) return false;
    for (Index j = 0; j < n && !IsSymmetric; ++j) band.diagonal[j] = std::abs(band.diagonal[j]);
    const Workspace<Index> order = order_by<Precise<T>>(band.diagonal, n, IsSymmetric ? -1 : 1);
    for (Index j = 0; j < n; ++j) values[j] = std::ldexp(static_cast<T>(band.diagonal[order[j]]), exponent + scale);
    return true;
}

/// False, for a matrix that needs the whole method.
template <class T>
NABLA_COLD bool eigenvalues_alone(const T* matrix, Index n, T* values) {
    Index positive = 0, negative = 0;
    for (Index j = 0; j < n; ++j) positive += matrix[j * (n + 1)] > 0, negative += matrix[j * (n + 1)] < 0;
    const bool may_be_definite = positive == n || negative == n;
    if (may_be_definite && spread_of(matrix, n, n + 1).is_graded()) return false;
    const OwnedColumns<T> a(n, n);
    load_columns(matrix, a);
    for (Index j = 1; j < n; ++j) std::copy_n(matrix + j * n, j, a.column(j)); // the mirror image of row j
    const Magnitudes<T> sizes(a);
    if (!sizes.is_finite || sizes.columns.largest == 0) return false;
    const int exponent = scale_to_top(a, sizes.columns.largest);
    return values_by_qr_steps<true>(a, std::ldexp(sizes.columns.largest, -exponent), exponent, values);
}

/// The same for singular values. A tall matrix has those of the R in its QR.
template <class T>
NABLA_COLD bool singular_values_alone(const T* matrix, Index rows, Index columns, T* values) {
    const Index m = std::max(rows, columns), n = std::min(rows, columns);
    const OwnedColumns<T> a(m, n), triangle(n, m > n ? n : 0);
    if (rows < columns) copy_rows(matrix, m, n, m, a.data, a.stride);
    else load_columns(matrix, a);
    const Magnitudes<T> sizes(a);
    if (!sizes.is_finite || sizes.columns.largest == 0 || sizes.columns.is_graded() || has_graded_rows(a, sizes))
        return false;
    const int exponent = scale_to_top(a, sizes.columns.largest);
    if (m > n) {
        householder_qr(a, values);
        copy_triangle(a, triangle, false);
    }
    return values_by_qr_steps<false>(m > n ? triangle : a, std::ldexp(sizes.columns.largest, -exponent), exponent,
                                     values);
}

/// Reads the lower triangles. The values ascend.
template <class T>
Outcome eigenvalues_batch(MatrixBatch batch, const T* a, T* values) {
    const Index n = batch.rows, width = lanes_for_sweeps<T>(batch.count, n, n);
    const auto in_lanes = [=](const LaneGroup& group, T* matrix, bool* is_done) {
        T *const basis = matrix + n * n * group.width, *const diagonal = basis + n * n * group.width;
        group.pack(a, n * n, matrix);
        group.call<WithoutVectors<SmallEigh>, T>(n, matrix, diagonal, basis, is_done);
        group.unpack(diagonal, n, values);
    };
    const auto general = [=](Index item) {
        T* const found = values + item * n;
        if (width > 0 || !eigenvalues_alone(a + item * n * n, n, found)) {
            const Fault fault = eigh_single(a + item * n * n, n, found, Workspace<T>(n * n).data());
            if (fault != Fault::None) return Outcome{fault};
        }
        return Outcome{all_finite(found, n) ? Fault::None : Fault::Overflow};
    };
    return factor_batch<T>(batch.count, width, 2 * n * n + n, 12 * n * n * n, in_lanes, general);
}

/// The values descend.
template <class T>
Outcome singular_values_batch(MatrixBatch batch, const T* a, T* s) {
    const Index m = batch.rows, n = batch.columns, k = std::min(m, n);
    const Index width = lanes_for_sweeps<T>(batch.count, std::max(m, n), k);
    const auto in_lanes = [=](const LaneGroup& group, T* matrix, bool* is_done) {
        T* const values = matrix + m * n * group.width;
        if (m >= n) group.pack(a, m * n, matrix);
        else
            for (Index i = 0; i < m; ++i) group.pack_entries(a + i * n, m * n, n, matrix + i * group.width, m);
        group.call<WithoutVectors<SmallSvd>, T>(std::max(m, n), k, matrix, values, static_cast<T*>(nullptr), is_done);
        group.unpack(values, k, s);
    };
    const auto general = [=](Index item) {
        T* const found = s + item * k;
        if (width == 0 && singular_values_alone(a + item * m * n, m, n, found))
            return Outcome{is_finite_number(found[0]) ? Fault::None : Fault::Overflow};
        const Workspace<T> vectors((m + n) * k);
        return Outcome{svd_single(a + item * m * n, m, n, vectors.data(), found, vectors.data() + m * k)};
    };
    return factor_batch<T>(batch.count, width, m * n + k, 14 * m * n * k, in_lanes, general);
}

} // namespace nabla::detail::NABLA_ISA
