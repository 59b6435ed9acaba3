// The thin singular value decomposition of a batch of matrices, by one-sided Jacobi.
#pragma once

#include "jacobi_small.hpp"
#include "svd_single.hpp"

namespace nabla::detail::NABLA_ISA {

/// a = u diag(s) vᵀ, with `s` descending.
template <class T>
Outcome svd_batch(MatrixBatch batch, const T* a, T* u, T* s, T* v) {
    const Index m = batch.rows, n = batch.columns, k = std::min(m, n);
    const auto in_lanes = [=](const LaneGroup& group, T* matrix, bool* is_done) {
        T *const square = matrix + m * n * group.width, *const values = square + k * k * group.width;
        if (m >= n) group.pack(a, m * n, matrix);
        else // a wide matrix is transposed, which exchanges u and v
            for (Index i = 0; i < m; ++i) group.pack_entries(a + i * n, m * n, n, matrix + i * group.width, m);
        group.call<SmallSvd, T>(std::max(m, n), k, matrix, values, square, is_done);
        group.unpack(values, k, s);
        group.unpack(matrix, m * n, m < n ? v : u);
        group.unpack(square, k * k, m < n ? u : v);
    };
    const auto general = [=](Index item) {
        return Outcome{svd_single(a + item * m * n, m, n, u + item * m * k, s + item * k, v + item * n * k)};
    };
    return factor_batch<T>(batch.count, lanes_for_sweeps<T>(batch.count, std::max(m, n), k), m * n + k * k + k,
                           20 * m * n * k, in_lanes, general);
}

} // namespace nabla::detail::NABLA_ISA
