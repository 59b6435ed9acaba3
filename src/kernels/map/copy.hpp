// Copies between strided arrays, with or without a change of dtype.
#pragma once

#include "../simd/dispatch.hpp"
#include "grid.hpp"

namespace nabla::detail::NABLA_ISA {

using TileCopy = void (*)(const Tile& to, const Tile& from, Index rows, Index columns);

/// An element of a Bool tensor. Compilers vectorize loads of bytes but not of bools, and in memory that the user
/// filled any byte but 0 means true.
struct BoolByte {
    std::uint8_t byte;

    template <class T>
    NABLA_INLINE explicit operator T() const {
        return static_cast<T>(byte != 0 ? 1 : 0);
    }
};

/// At -O2 compilers vectorize only loops of a known length over pointers that cannot alias.
template <class To, class From, int Step>
NABLA_INLINE Index convert_chunks(To* __restrict to, const From* __restrict from, Index count) {
    constexpr int chunk = 16;
    Index done = 0;
    for (; done + chunk <= count; done += chunk)
        for (int i = 0; i < chunk; ++i) to[done + i] = convert<To>(from[(done + i) * Step]);
    return done;
}

template <class To, class From>
NABLA_NOINLINE void copy_tile(const Tile& to, const Tile& from, Index rows, Index columns) {
    // A tile is small. There are dozens of these functions, and 64-bit counters would double them on a 32-bit machine.
    const auto to_step = static_cast<std::ptrdiff_t>(to.column_stride);
    const auto from_step = static_cast<std::ptrdiff_t>(from.column_stride);
    const auto height = static_cast<std::ptrdiff_t>(rows), width = static_cast<std::ptrdiff_t>(columns);
    for (std::ptrdiff_t row = 0; row < height; ++row) {
        To* const target = to.row<To>(row);
        const From* const source = from.row<From>(row);
        Index done = 0;
#ifdef NABLA_VECTORS
        if constexpr (std::is_same_v<To, From>) {
            if (to_step == 1 && from_step == 1 && columns >= 16) {
                std::memcpy(target, source, to_size(columns) * sizeof(To));
                continue;
            }
            if (to_step == 1 && from_step == 0) done = convert_chunks<To, From, 0>(target, source, columns);
        } else if constexpr (sizeof(From) == 1 || (std::is_same_v<To, float> && sizeof(From) != 2) ||
                             (std::is_same_v<From, float> && sizeof(To) != 2)) {
            if (to_step == 1 && from_step == 1) done = convert_chunks<To, From, 1>(target, source, columns);
        }
#endif
        for (auto i = static_cast<std::ptrdiff_t>(done); i < width; ++i)
            target[i * to_step] = convert<To>(source[i * from_step]);
    }
}

/// The type that holds the bits of a T.
template <class T>
using RawElement = std::conditional_t<std::is_same_v<T, bool>, std::uint8_t, T>;

/// The routine that reads `from` as `to`, which is `from` itself, F32, F64 or I64.
NABLA_LAZY TileCopy tile_reader(DType to, DType from) {
    return with_type(from, [&](auto source) -> TileCopy {
        using From = std::conditional_t<std::is_same_v<decltype(source), bool>, BoolByte, decltype(source)>;
        if (to == from) return copy_tile<RawElement<decltype(source)>, From>;
        return with_compute_type(to, [](auto target) -> TileCopy { return copy_tile<decltype(target), From>; });
    });
}

/// The routine that writes `from`, which is F32, F64, I64 or Bool, as `to`.
NABLA_LAZY TileCopy tile_writer(DType to, DType from) {
    return with_type(to, [&](auto target) -> TileCopy {
        using To = decltype(target);
        if (from == DType::Bool) return copy_tile<RawElement<To>, std::uint8_t>;
        return with_compute_type(from, [](auto source) -> TileCopy { return copy_tile<To, decltype(source)>; });
    });
}

/// Copies rows too short to be worth a call of memcpy. A row of the source is contiguous, or one element repeated.
struct ShortRowsKernel {
    template <class V>
    NABLA_INLINE static void run(Tile to, Tile from, Index rows, Index columns) {
        using T = typename V::Element;
        if (from.column_stride == 0)
            for (Index row = 0; row < rows; ++row) {
                const V element = *from.row<T>(row);
                for_vectors<V>(columns, [&](Index i, auto span)
                                            NABLA_INLINE_LAMBDA { span.store(to.row<T>(row) + i, element); });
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
    NABLA_INLINE static void run(Tile to, Tile from, Index rows, Index columns) {
        using T = typename V::Element;
        if (rows < V::width) {
            for (Index row = 0; row < rows; ++row)
                copy_line(to.row<T>(row), 1, from.row<T>(row), from.column_stride, columns);
        } else if (columns < V::width) {
            for (Index column = 0; column < columns; ++column)
                copy_line(to.row<T>(0) + column, to.row_stride, from.row<T>(0) + column * from.column_stride, 1, rows);
        } else {
            // The last square in each direction overlaps the one before.
            for (Index row = 0; row < rows; row += V::width)
                for (Index column = 0; column < columns; column += V::width)
                    copy_square<V>(to, from, std::min(row, rows - V::width), std::min(column, columns - V::width));
        }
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

/// One of those kernels, for F32 or F64.
template <class Kernel>
TileCopy vector_copy(DType dtype) {
    return with_float_type(dtype, [](auto type) -> TileCopy {
        return [](const Tile& to, const Tile& from, Index rows, Index columns) {
            simd_call<Kernel, decltype(type)>(to, from, rows, columns);
        };
    });
}

/// Copies between arrays that do not overlap. One of the dtypes is F32, F64 or I64, or they are the same.
NABLA_LAZY void copy_array(const Shape& shape, const View& to, const View& from) {
    if (shape.numel() == 0) return;
    const View views[] = {to, from};
    Grid grid(shape, views, 2);
    TileCopy copy = to.dtype == from.dtype || to.dtype == compute_type(to.dtype) ? tile_reader(to.dtype, from.dtype)
                                                                                 : tile_writer(to.dtype, from.dtype);
    Index tile_columns = work_per_task;
    Index tile_size = work_per_task;
    const bool is_transposed = grid.face_transposed(1);
    if (is_transposed) {
        // Both arrays pass through the cache in whole lines only if the tiles are small, and if possible square.
        tile_size = 2048;
        tile_columns = std::max<Index>(32, tile_size / grid.rows());
    }
    if constexpr (has_vectors) {
        const bool is_plain = to.dtype == from.dtype && to.dtype == float_type(to.dtype) && grid.column_stride(0) == 1;
        if (is_plain && is_transposed) copy = vector_copy<TransposeKernel>(to.dtype);
        else if (is_plain && grid.columns() <= 128 && (grid.column_stride(1) == 0 || grid.column_stride(1) == 1))
            copy = vector_copy<ShortRowsKernel>(to.dtype);
    }
    grid.for_tiles(tile_size / std::min(tile_columns, grid.columns()), tile_columns,
                   [&](const Tile* tiles, Index rows, Index columns) { copy(tiles[0], tiles[1], rows, columns); });
}

} // namespace nabla::detail::NABLA_ISA
