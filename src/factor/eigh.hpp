// Eigenvalues and eigenvectors of a batch of symmetric matrices, by cyclic Jacobi.
#pragma once

#include "eigh_single.hpp"
#include "jacobi_small.hpp"

namespace nabla::detail::NABLA_ISA {

/// Reads the lower triangles. The values ascend, and the vectors are columns.
template <class T>
Outcome eigh_batch(MatrixBatch batch, const T* a, T* values, T* vectors) {
    const Index n = batch.rows;
    const auto in_lanes = [=](const LaneGroup& group, T* matrix, bool* is_done) {
        T *const basis = matrix + n * n * group.width, *const diagonal = basis + n * n * group.width;
        group.pack(a, n * n, matrix);
        group.call<SmallEigh, T>(n, matrix, diagonal, basis, is_done);
        group.unpack(diagonal, n, values);
        group.unpack(basis, n * n, vectors);
    };
    const auto general = [=](Index item) {
        T* const found = values + item * n;
        const Fault fault = eigh_single(a + item * n * n, n, found, vectors + item * n * n);
        if (fault != Fault::None) return Outcome{fault};
        return Outcome{is_finite_number(found[0]) && is_finite_number(found[n - 1]) ? Fault::None : Fault::Overflow};
    };
    return factor_batch<T>(batch.count, lanes_for_sweeps<T>(batch.count, n, n), 2 * n * n + n, 20 * n * n * n, in_lanes,
                           general);
}

} // namespace nabla::detail::NABLA_ISA
