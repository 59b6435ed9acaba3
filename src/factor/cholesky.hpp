// The Cholesky factorization A = L Lᵀ, left-looking: each column subtracts what the columns before it account for.
// See Golub and Van Loan, "Matrix Computations", section 4.2. `CholeskyLanes` is the plain algorithm.
#pragma once

#include "lanes.hpp"
#include "substitute.hpp"

namespace nabla::detail::NABLA_ISA {

inline constexpr LaneLimits cholesky_lane_limits{20, 15};
/// The columns that one matrix product brings up to date.
inline constexpr Index cholesky_panel_width = 32;

/// The input may be the output itself.
struct CholeskyLanes {
    template <class V, class T>
    NABLA_INLINE static void run(const T* input, T* output, Index n, bool* is_done) {
        const auto a = [&](Index i, Index j) NABLA_INLINE_LAMBDA { return V::load(input + (i * n + j) * V::width); };
        const LaneMatrix<V> l{output, n, n};
        V total(0);
        auto fine = V::first(V::width);
        for (Index j = 0; j < n; ++j) {
            V pivot = a(j, j);
            for (Index k = 0; k < j; ++k) pivot = V::fma(-l(j, k), l(j, k), pivot);
            const V root = pivot.abs().sqrt();
            fine = fine && pivot > V(0);
            total = total + root;
            l.set(j, j, root);
            for (Index i = j + 1; i < n; ++i) {
                V rest = a(i, j);
                for (Index k = 0; k < j; ++k) rest = V::fma(-l(i, k), l(j, k), rest);
                l.set(i, j, rest / root);
                l.set(j, i, V(0));
            }
        }
        V::store_mask(is_done, fine && total.is_finite());
    }
};

/// Factors a square whose columns are contiguous and padded to whole vectors, and zeroes what is above the diagonal.
/// Returns the first pivot that is not a positive number, or n.
struct CholeskyColumns {
    template <class V, class T>
    NABLA_INLINE static Index run(T* a, Index n, Index stride) {
        for (Index j = 0; j < n; ++j) {
            T* const column = a + j * stride;
            const Index top = register_start<V>(j);
            Index row = top;
            if constexpr (V::width > 1) row = subtract_earlier_columns<V, 4>(a, stride, j, row, n);
            subtract_earlier_columns<V, 1>(a, stride, j, row, n);
            if (!is_finite_number(column[j]) || column[j] <= 0) return j;
            const V root = V(column[j]).sqrt();
            for (Index i = 0; i < top; i += V::width) V(0).store(column + i);
            const V head = V::select(V::first(j + 1 - top), root, V::load(column + top) / root);
            V::select(V::first(j - top), V(0), head).store(column + top);
            for (Index i = top + V::width; i < n; i += V::width) (V::load(column + i) / root).store(column + i);
        }
        return n;
    }

private:
    /// Subtracts from column j each column k before it, times its entry in row j. It starts at `row` and takes several
    /// registers at a time while they reach into the first n rows. Returns the row at which it stopped.
    template <class V, int Registers, class T>
    NABLA_INLINE static Index subtract_earlier_columns(T* a, Index stride, Index j, Index row, Index n) {
        for (; row + (Registers - 1) * V::width < n; row += Registers * V::width) {
            V rest[to_size(Registers)];
            NABLA_UNROLL
            for (int i = 0; i < Registers; ++i) rest[i] = V::load(a + j * stride + row + i * V::width);
            for (Index k = 0; k < j; ++k) {
                const V factor(a[k * stride + j]);
                NABLA_UNROLL
                for (int i = 0; i < Registers; ++i)
                    rest[i] = V::fma(-factor, V::load(a + k * stride + row + i * V::width), rest[i]);
            }
            NABLA_UNROLL
            for (int i = 0; i < Registers; ++i) rest[i].store(a + j * stride + row + i * V::width);
        }
        return row;
    }
};

/// Both matrices are contiguous, row by row. Each panel of columns is brought up to date by one matrix product. Its top
/// square is then factored, and the rows below that follow by substitution.
template <class T>
Outcome cholesky_matrix(const MatrixView<const T>& a, const MatrixView<T>& l) {
    const Index n = a.rows, stride = padded_stride<T>(n), most_columns = std::min(n, cholesky_panel_width);
    const Workspace<T> memory(most_columns * stride);
    if (n % cache_line<T> != 0) std::fill_n(memory.data(), most_columns * stride, T{0});
    for (Index i = 0; i < n && n > most_columns; ++i) {
        std::copy_n(&a(i, 0), i + 1, &l(i, 0));
        std::fill_n(&l(i, i) + 1, n - i - 1, T{0});
    }
    for (Index first = 0; first < n; first += most_columns) {
        const Index rows = n - first, columns = std::min(most_columns, rows);
        const MatrixView<T> target = l.block(first, first, rows, columns);
        const MatrixView<const T> known = l.block(first, 0, rows, first).as_const();
        if (first > 0) subtract_product(known, known.block(0, 0, columns, first).transposed(), target);

        const MatrixView<T> panel{memory.data(), rows, columns, 1, stride};
        copy_rows_to_columns<T>(first > 0 ? target.data : a.data, n, rows, columns, panel.data, stride);
        // NaN or Inf anywhere in a row reaches that row's pivot.
        if (const Index pivot = simd_call<CholeskyColumns, T>(panel.data, columns, stride); pivot < columns)
            return {triangle_is_finite(a, true) ? Fault::NotPositiveDefinite : Fault::NonFinite, 0, first + pivot};
        if (rows > columns)
            substitute_forward(panel.block(0, 0, columns, columns).as_const(), Diagonal::stored,
                               panel.block(columns, 0, rows - columns, columns).transposed());
        copy_rows_to_columns<T>(panel.data, stride, columns, rows, target.data, n);
    }
    return {};
}

/// Only the lower triangle of `a` counts, and l has zeros above its diagonal.
template <class T>
Outcome cholesky_batch(MatrixBatch batch, const T* a, T* l) {
    const Index n = batch.rows;
    if (batch.count == 1 && n <= cholesky_lane_limits.lone) { // a lone matrix already lies as one lane does
        bool is_done = false;
        enter<CholeskyLanes, Lane<T>>(a, l, n, &is_done);
        if (is_done) return {};
    }
    const auto in_lanes = [=](const LaneGroup& group, T* lanes, bool* is_done) {
        group.pack(a, n * n, lanes);
        group.call<CholeskyLanes, T>(static_cast<const T*>(lanes), lanes, n, is_done);
        group.unpack(lanes, n * n, l);
    };
    const auto general = [=](Index item) {
        return cholesky_matrix(matrix_at(a, item, n, n), matrix_at(l, item, n, n));
    };
    return factor_batch<T>(batch.count, cholesky_lane_limits.lanes_for<T>(batch.count, n), n * n, n * n * (n / 6 + 2),
                           in_lanes, general);
}

} // namespace nabla::detail::NABLA_ISA
