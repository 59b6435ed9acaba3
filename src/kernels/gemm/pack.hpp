// Copies a block of a matrix with any strides into the order in which a product reads it.
#pragma once

#include "block.hpp"

namespace nabla::detail::NABLA_ISA {

/// Cuts a matrix into panels of `panel_width` columns, a whole number of vectors, and writes one after the other,
/// each row by row. What stands past the last column is unspecified.
struct PackPanels {
    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(const MatrixView<const Untyped>* matrix, Index panel_width, void* panels) {
        const MatrixView<const T> from = typed<const T>(*matrix);
        T* to = static_cast<T*>(panels);
        if constexpr (V::width > 1) {
            if (from.column_stride == 1) return copy_rows<V>(from, panel_width, to);
        }
        const bool is_tiny = from.rows * from.columns <= 2 * V::width;
        for (Index column = 0; column < from.columns; column += panel_width, to += from.rows * panel_width) {
            const auto panel = from.block(0, column, from.rows, std::min(panel_width, from.columns - column));
            if (V::width == 1 || from.row_stride != 1 || is_tiny) {
                copy_elements(panel, panel_width, to);
                continue;
            }
            // A square fills only a part of each cache line that it writes. The lines of a band stay near for the next.
            constexpr Index band = 128;
            for (Index row = 0; row < from.rows; row += band)
                transpose_squares<V>(panel.block(row, 0, std::min(band, from.rows - row), panel.columns), panel_width,
                                     to + row * panel_width);
        }
    }

private:
    /// A few rows at a time, across all panels: both sides then move in streams that the prefetcher can follow.
    template <class V, class T>
    NABLA_INLINE static void copy_rows(const MatrixView<const T>& from, Index panel_width, T* to) {
        constexpr Index rows_at_a_time = 8;
        for (Index row = 0; row < from.rows; row += rows_at_a_time) {
            const Index rows = std::min(rows_at_a_time, from.rows - row);
            const T* const source = from.data + row * from.row_stride;
            Index in_to = row * panel_width, panel_end = panel_width;
            for_vectors<V>(from.columns, [&](Index j, auto span) NABLA_INLINE_LAMBDA {
                if (j == panel_end) {
                    in_to += (from.rows - 1) * panel_width;
                    panel_end += panel_width;
                }
                if (std::is_same_v<decltype(span), WholeSpan<V>> && rows == rows_at_a_time) {
                    V values[rows_at_a_time];
                    NABLA_UNROLL
                    for (int i = 0; i < rows_at_a_time; ++i) values[i] = V::load(source + j + i * from.row_stride);
                    NABLA_UNROLL
                    for (int i = 0; i < rows_at_a_time; ++i) values[i].store(to + in_to + j + i * panel_width);
                } else {
                    for (Index i = 0; i < rows; ++i)
                        span.load(source + j + i * from.row_stride).store(to + in_to + j + i * panel_width);
                }
            });
        }
    }

    template <class V, class T>
    NABLA_INLINE static void transpose_squares(const MatrixView<const T>& from, Index to_stride, T* to) {
        for (Index column = 0; column < from.columns; column += V::width) {
            const Index columns = from.columns - column;
            for (Index row = 0; row < from.rows; row += V::width) {
                const Index rows = std::min<Index>(V::width, from.rows - row);
                V square[V::width];
                load_square(&from(row, column), rows, columns, from.column_stride, square);
                V::transpose(square);
                T* target = to + row * to_stride + column;
                NABLA_UNROLL
                for (int i = 0; i < V::width; ++i) {
                    square[i].store(target);
                    prefetch(target, cache_line<T>);
                    if (i + 1 == rows) break;
                    target = opaque(target + to_stride);
                }
            }
        }
    }

    /// A vector for each column. The last of `columns` stands in for those that are missing.
    template <class V, class T>
    NABLA_INLINE static void load_square(const T* from, Index rows, Index columns, Index stride, V* square) {
        if (rows == V::width && columns >= V::width) {
            // The hardware cannot foresee a jump to the next columns.
            const Index ahead = columns >= 2 * V::width ? V::width * stride : 0;
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i) {
                square[i] = V::load(from);
                prefetch(from, ahead);
                if (i + 1 < V::width) from = opaque(from + stride);
            }
            return;
        }
        NABLA_UNROLL
        for (int i = 0; i < V::width; ++i) {
            square[i] = V::load(from, rows);
            from = opaque(from + (i + 1 < opaque(columns) ? stride : 0));
        }
    }

    template <class T>
    NABLA_INLINE static void copy_elements(const MatrixView<const T>& from, Index to_stride, T* to) {
        for (Index row = 0; row < from.rows; ++row)
            for (Index column = 0; column < from.columns; ++column) to[row * to_stride + column] = from(row, column);
    }
};

} // namespace nabla::detail::NABLA_ISA
