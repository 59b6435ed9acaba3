// Copies between strided arrays, with or without a change of dtype.
#pragma once

#include "convert.hpp"

namespace nabla::detail::NABLA_ISA {

/// Copies rows too short to be worth a call of memcpy. A row of the source is contiguous, or one element repeated.
struct ShortRowsKernel {
    template <class V>
    NABLA_INLINE static void run(const Tile* target, const Tile* source, Index rows, Index columns) {
        using T = typename V::Element;
        const Tile to = *target, from = *source;
        if (from.column_stride == 0)
            for (Index row = 0; row < rows; ++row) {
                const T element = *from.row<T>(row);
                Index done = 0;
                for (; done + V::width <= columns; done += V::width) V(element).store(to.row<T>(row) + done);
                for (; done < columns; ++done) to.row<T>(row)[done] = element;
            }
        else
            for (Index row = 0; row < rows; ++row)
                for_vectors<V>(columns, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                    span.store(to.row<T>(row) + i, span.load(from.row<T>(row) + i));
                });
    }
};

/// Copies a tile whose target is contiguous along rows and whose source is along columns, a square at a time.
struct TransposeKernel {
    template <class V>
    NABLA_INLINE static void run(const Tile* target, const Tile* source, Index rows, Index columns) {
        using T = typename V::Element;
        Tile to = *target, from = *source;
        if (rows >= V::width && columns >= V::width) {
            // The last square in each direction overlaps the one before.
            for (Index row = 0; row < rows; row += V::width)
                for (Index column = 0; column < columns; column += V::width)
                    copy_square<V>(to, from, std::min(row, rows - V::width), std::min(column, columns - V::width));
            return;
        }
        // No square fits, so single elements are copied, with the inner loop along the longer side.
        if (rows > columns) {
            std::swap(rows, columns);
            std::swap(to.row_stride, to.column_stride);
            std::swap(from.row_stride, from.column_stride);
        }
        for (Index row = 0; row < rows; ++row)
            copy_line(to.row<T>(row), to.column_stride, from.row<T>(row), from.column_stride, columns);
    }

private:
    template <class V>
    NABLA_INLINE static void copy_square(const Tile& to, const Tile& from, Index row, Index column) {
        using T = typename V::Element;
        const T* source = from.row<T>(0) + row + column * from.column_stride;
        T* target = to.row<T>(row) + column;
        V square[to_size(V::width)];
        NABLA_UNROLL
        for (int i = 0; i < V::width; ++i) square[i] = V::load(source + i * from.column_stride);
        V::transpose(square);
        NABLA_UNROLL
        for (int i = 0; i < V::width; ++i) square[i].store(target + i * to.row_stride);
    }

    template <class T>
    NABLA_INLINE static void copy_line(T* to, Index to_step, const T* from, Index from_step, Index count) {
        Index done = 0;
        for (; done + 4 <= count; done += 4) {
            NABLA_UNROLL
            for (int i = 0; i < 4; ++i)
                std::memcpy(to + (done + i) * to_step, from + (done + i) * from_step, sizeof(T));
        }
        for (; done < count; ++done) to[done * to_step] = from[done * from_step];
    }
};

template <class Kernel, class T>
void vector_copy_tile(const Tile& to, const Tile& from, Index rows, Index columns) {
    vector_call<Kernel, T>(&to, &from, rows, columns);
}

/// One of those two kernels for F32 or F64, or else the plain loop, which also serves a processor without vectors.
template <class Kernel>
TileCopy vector_copy(DType dtype) {
    if (dtype == DType::F32 && uses_vectors<float>()) return {vector_copy_tile<Kernel, float>, dtype, dtype};
    if (dtype == DType::F64 && uses_vectors<double>()) return {vector_copy_tile<Kernel, double>, dtype, dtype};
    return tile_reader(dtype, dtype);
}

/// Copies between arrays that do not overlap, and converts the elements if the dtypes differ.
NABLA_LAZY void copy_array(const Shape& shape, const View& to, const View& from) {
    if (shape.numel() == 0) return;
    const View views[] = {to, from};
    Grid grid(shape, views, 2);
    TileCopy copy = tile_reader(to.dtype, from.dtype);
    Index tile_columns = work_per_task;
    Index tile_size = work_per_task;
    const bool is_transposed = grid.face_transposed(1);
    if (is_transposed) {
        // Both arrays pass through the cache in whole lines only if the tiles are small. Within that, long rows let the
        // processor fetch the target ahead.
        const bool is_wide = has_vectors && grid.rows() >= 16 && grid.columns() >= 64;
        tile_size = is_wide ? 8192 : 2048;
        tile_columns = std::max<Index>(is_wide ? 256 : 32, tile_size / grid.rows());
    }
    if constexpr (has_vectors) {
        const bool is_plain = to.dtype == from.dtype && grid.column_stride(0) == 1;
        if (is_plain && is_transposed) copy = vector_copy<TransposeKernel>(to.dtype);
        else if (is_plain && grid.columns() <= 128 && (grid.column_stride(1) == 0 || grid.column_stride(1) == 1))
            copy = vector_copy<ShortRowsKernel>(to.dtype);
    }
    grid.for_tiles(tile_size / std::min(tile_columns, grid.columns()), tile_columns,
                   [&](const Tile* tiles, Index rows, Index columns) { copy(tiles[0], tiles[1], rows, columns); });
}

} // namespace nabla::detail::NABLA_ISA
