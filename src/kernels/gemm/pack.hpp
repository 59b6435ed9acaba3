// Copies a block of a matrix with any strides into the order in which a product reads it.
#pragma once

#include "block.hpp"

namespace nabla::detail::NABLA_ISA {

/// Cuts a matrix into panels of `panel_width` columns, a whole number of vectors, and writes one after the other,
/// each row by row. What stands past the last column is unspecified.
struct PackPanels {
    template <class V, class T>
    NABLA_INLINE static void run(const MatrixView<const T>* matrix, Index panel_width, T* to) {
        const MatrixView<const T> from = *matrix;
        if constexpr (V::width > 1) {
            if (from.column_stride == 1) return copy_rows<V>(from, panel_width, to);
        }
        const bool is_tiny = from.rows * from.columns <= 2 * V::width;
        for (Index column = 0; column < from.columns; column += panel_width, to += from.rows * panel_width) {
            const auto panel = from.block(0, column, from.rows, std::min(panel_width, from.columns - column));
            if (V::width > 1 && from.row_stride == 1 && !is_tiny) transpose_squares<V>(panel, panel_width, to);
            else copy_elements(panel, panel_width, to);
        }
    }

private:
    /// A few rows at a time, across all panels: both sides then move in streams that the prefetcher can follow.
    template <class V, class T>
    NABLA_INLINE static void copy_rows(const MatrixView<const T>& from, Index panel_width, T* to) {
        constexpr int rows_at_a_time = 8;
        Index row = 0;
        for (; row + rows_at_a_time <= from.rows; row += rows_at_a_time)
            copy_across<V, rows_at_a_time>(from, row, panel_width, to);
        for (; row < from.rows; ++row) copy_across<V, 1>(from, row, panel_width, to);
    }

    template <class V, int Rows, class T>
    NABLA_INLINE static void copy_across(const MatrixView<const T>& from, Index row, Index panel_width, T* to) {
        const T* const source = from.data + row * from.row_stride;
        Index in_to = row * panel_width, panel_end = panel_width;
        for_vectors<V>(from.columns, [&](Index j, auto span) NABLA_INLINE_LAMBDA {
            if (j == panel_end) {
                in_to += (from.rows - 1) * panel_width;
                panel_end += panel_width;
            }
            V values[to_size(Rows)];
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) values[i] = span.load(source + j + i * from.row_stride);
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) values[i].store(to + in_to + j + i * panel_width);
        });
    }

    template <class V, class T>
    NABLA_INLINE static void transpose_squares(const MatrixView<const T>& from, Index to_stride, T* to) {
        for (Index column = 0; column < from.columns; column += V::width) {
            const Index columns = from.columns - column;
            // The hardware cannot foresee a jump to the next columns.
            const Index ahead = columns >= 2 * V::width ? V::width * from.column_stride : 0;
            for (Index row = 0; row < from.rows; row += V::width) {
                const Index rows = std::min<Index>(V::width, from.rows - row);
                const T* source = from.data + column * from.column_stride + row;
                V square[V::width];
                NABLA_UNROLL
                for (int i = 0; i < V::width; ++i) {
                    square[i] = V::load(source, rows);
                    prefetch(source + ahead);
                    source += i + 1 < columns ? from.column_stride : 0;
                }
                V::transpose(square);
                T* const target = to + row * to_stride + column;
                NABLA_UNROLL
                for (int i = 0; i < V::width; ++i)
                    if (i < rows) square[i].store(target + i * to_stride);
            }
        }
    }

    template <class T>
    NABLA_INLINE static void copy_elements(const MatrixView<const T>& from, Index to_stride, T* to) {
        for (Index row = 0; row < from.rows; ++row)
            for (Index column = 0; column < from.columns; ++column) to[row * to_stride + column] = from(row, column);
    }
};

/// Packs `from` at `to`. The view has the strides of the first panel, so it is true only if there is no other.
template <class T>
NABLA_NOINLINE MatrixView<const T> pack(const MatrixView<const T>& from, Index panel_width, T* to) {
    simd_call<PackPanels, T>(&from, panel_width, to); // memory sets the pace, so wider vectors would only add code
    return {to, from.rows, from.columns, panel_width, 1};
}

/// Unlike `pack`, this writes nothing past the last column. The rows of `to` are contiguous and in ascending order.
template <class T>
void copy_into_rows(const MatrixView<const T>& from, const MatrixView<T>& to, Index vector_width) {
    const Index whole = from.columns / vector_width * vector_width;
    pack(from.block(0, 0, from.rows, whole), to.row_stride, to.data);
    for (Index row = 0; row < from.rows; ++row)
        for (Index column = whole; column < from.columns; ++column) to(row, column) = from(row, column);
}

/// A row stride for `columns` elements: an odd number of cache lines, so that rows do not compete for a cache set.
template <class T>
constexpr Index padded_stride(Index columns) {
    return (divide_up(columns, cache_line<T>) | 1) * cache_line<T>;
}

} // namespace nabla::detail::NABLA_ISA
