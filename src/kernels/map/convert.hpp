// Copies a tile from any dtype to any other. The common pairs have a loop of their own, and the rest pass through a
// small buffer of a wider dtype, since a loop for each of the 81 pairs would be a large part of every program.
#pragma once

#include "../simd/dispatch.hpp"
#include "grid.hpp"

namespace nabla::detail::NABLA_ISA {

using TileKernel = void (*)(const Tile& to, const Tile& from, Index rows, Index columns);

/// An element that is only moved, so that all dtypes of one size share a loop.
template <std::size_t Size>
struct RawElement {
    alignas(Size < alignof(Index) ? Size : alignof(Index)) unsigned char bytes[Size];
};

/// An element of a Bool tensor. Compilers vectorize loads of bytes but not of bools, and in memory that the user
/// filled any byte but 0 means true.
struct BoolByte {
    std::uint8_t byte;

    template <class T>
    NABLA_INLINE explicit operator T() const {
        return static_cast<T>(byte != 0 ? 1 : 0);
    }
};

/// Converts the start of a contiguous row, and returns how many elements that was. At -O2 compilers vectorize only
/// loops of a known length over pointers that cannot alias.
template <class To, class From>
NABLA_INLINE std::ptrdiff_t convert_chunks(To* __restrict to, const From* __restrict from, std::ptrdiff_t count) {
    constexpr int chunk = 16;
    std::ptrdiff_t done = 0;
    for (; done + chunk <= count; done += chunk)
        for (int i = 0; i < chunk; ++i) to[done + i] = convert<To>(from[done + i]);
    return done;
}

/// The same for a row that is filled with one element.
template <class T>
NABLA_INLINE std::ptrdiff_t fill_chunks(T* to, T element, std::ptrdiff_t count) {
    constexpr auto piece = static_cast<std::ptrdiff_t>(16 / sizeof(T));
    T pattern[to_size(piece)];
    for (T& copy : pattern) copy = element;
    std::ptrdiff_t done = 0;
    for (; done + 4 * piece <= count; done += 4 * piece) {
        NABLA_UNROLL
        for (int i = 0; i < 4; ++i) std::memcpy(to + done + i * piece, pattern, sizeof pattern);
    }
    return done;
}

/// A tile is small, and 64-bit counters would double the size of these loops on a 32-bit machine.
using TileIndex = std::ptrdiff_t;

template <class T>
NABLA_NOINLINE void copy_tile(const Tile& to, const Tile& from, Index rows, Index columns) {
    const auto to_step = static_cast<TileIndex>(to.column_stride), to_row = static_cast<TileIndex>(to.row_stride);
    const auto from_step = static_cast<TileIndex>(from.column_stride),
               from_row = static_cast<TileIndex>(from.row_stride);
    const auto height = static_cast<TileIndex>(rows), width = static_cast<TileIndex>(columns);
    T* const first_target = to.row<T>(0);
    const T* const first_source = from.row<T>(0);
    for (TileIndex row = 0; row < height; ++row) {
        T* const target = first_target + row * to_row;
        const T* const source = first_source + row * from_row;
        TileIndex done = 0;
        if constexpr (has_vectors) {
            if (to_step == 1 && from_step == 1 && width >= 16) {
                std::memcpy(target, source, to_size(width) * sizeof(T));
                continue;
            }
            if (to_step == 1 && from_step == 0) done = fill_chunks(target, *source, width);
        }
        for (; done < width; ++done) target[done * to_step] = source[done * from_step];
    }
}

/// The loop that copies elements of this many bytes as they are.
NABLA_LAZY TileKernel plain_copy(Index size) {
    if (size == 4) return copy_tile<RawElement<4>>;
    if (size == 8) return copy_tile<RawElement<8>>;
    return size == 2 ? copy_tile<RawElement<2>> : copy_tile<RawElement<1>>;
}

/// There are many conversions, so each does only one line of a tile, and they share the loop over the lines.
using LineKernel = void (*)(void* to, TileIndex to_step, const void* from, TileIndex from_step, TileIndex count);

/// Between F32 and 16-bit floats. It converts the whole vectors of a contiguous line, and returns how many elements
/// those were.
struct ConvertFloat16 {
    template <class V, class To, class From>
    NABLA_INLINE static TileIndex run(To* to, const From* from, TileIndex count) {
        TileIndex done = 0;
        for (; done + V::width <= count; done += V::width) V::load(from + done).store(to + done);
        return done;
    }
};

/// With `InChunks`, contiguous lines get a vectorized loop as well.
template <class To, class From, bool InChunks = false>
NABLA_NOINLINE void convert_line(void* to, TileIndex to_step, const void* from, TileIndex from_step, TileIndex count) {
    To* const target = static_cast<To*>(to);
    const From* const source = static_cast<const From*>(from);
    TileIndex done = 0;
    if constexpr (has_vectors && InChunks)
        if (to_step == 1 && from_step == 1) done = convert_chunks(target, source, count);
    if constexpr (has_vectors && (is_float16<To> || is_float16<From>)&&sizeof(To) + sizeof(From) == 6)
        if (to_step == 1 && from_step == 1 && uses_vectors<float>())
            done = vector_call<ConvertFloat16, float>(target, source, count);
    for (; done < count; ++done) target[done * to_step] = convert<To>(source[done * from_step]);
}

constexpr int dtype_pair(DType to, DType from) { return 9 * static_cast<int>(to) + static_cast<int>(from); }

/// The loop for a pair of dtypes, or null if it has none.
NABLA_LAZY NABLA_NOINLINE LineKernel direct_conversion(DType to, DType from) {
    using D = DType;
    using std::int32_t, std::int8_t, std::uint8_t;
    switch (dtype_pair(to, from)) {
    case dtype_pair(D::U8, D::Bool):
    case dtype_pair(D::Bool, D::Bool): return convert_line<uint8_t, BoolByte, true>;

    case dtype_pair(D::F32, D::F64): return convert_line<float, double, true>;
    case dtype_pair(D::F32, D::F16): return convert_line<float, Half>;
    case dtype_pair(D::F32, D::BF16): return convert_line<float, BFloat16>;
    case dtype_pair(D::F32, D::I8): return convert_line<float, int8_t, true>;
    case dtype_pair(D::F32, D::U8): return convert_line<float, uint8_t, true>;
    case dtype_pair(D::F32, D::I32): return convert_line<float, int32_t, true>;
    case dtype_pair(D::F32, D::I64): return convert_line<float, Index>;
    case dtype_pair(D::F32, D::Bool): return convert_line<float, BoolByte, true>;

    case dtype_pair(D::F64, D::F32): return convert_line<double, float, true>;
    case dtype_pair(D::F16, D::F32): return convert_line<Half, float>;
    case dtype_pair(D::BF16, D::F32): return convert_line<BFloat16, float>;
    case dtype_pair(D::U8, D::F32): return convert_line<uint8_t, float, true>;
    case dtype_pair(D::I32, D::F32): return convert_line<int32_t, float>;
    case dtype_pair(D::I64, D::F32): return convert_line<Index, float>;
    case dtype_pair(D::Bool, D::F32): return convert_line<bool, float, true>;

    case dtype_pair(D::F16, D::F64): return convert_line<Half, double>;
    case dtype_pair(D::BF16, D::F64): return convert_line<BFloat16, double>;
    case dtype_pair(D::I8, D::F64): return convert_line<int8_t, double>;
    case dtype_pair(D::U8, D::F64): return convert_line<uint8_t, double>;
    case dtype_pair(D::I32, D::F64): return convert_line<int32_t, double>;
    case dtype_pair(D::I64, D::F64): return convert_line<Index, double>;
    case dtype_pair(D::Bool, D::F64): return convert_line<bool, double>;

    case dtype_pair(D::I64, D::I8): return convert_line<Index, int8_t>;
    case dtype_pair(D::I64, D::U8): return convert_line<Index, uint8_t, true>;
    case dtype_pair(D::I64, D::I32): return convert_line<Index, int32_t>;
    case dtype_pair(D::I64, D::Bool): return convert_line<Index, BoolByte, true>;

    case dtype_pair(D::F64, D::I64): return convert_line<double, Index>;
    case dtype_pair(D::I8, D::I64):
    case dtype_pair(D::U8, D::I64): return convert_line<uint8_t, Index>; // both keep the lowest byte
    case dtype_pair(D::I32, D::I64): return convert_line<int32_t, Index>;
    case dtype_pair(D::Bool, D::I64): return convert_line<bool, Index>;
    default: return nullptr;
    }
}

/// Copies tiles of one dtype to tiles of another.
struct TileCopy {
    TileKernel kernel; ///< null if the elements must be converted
    DType to_dtype, from_dtype;

    NABLA_LAZY void operator()(const Tile& to, const Tile& from, Index rows, Index columns) const {
        if (kernel) kernel(to, from, rows, columns);
        else convert_tile(to, from, rows, columns);
    }

private:
    NABLA_LAZY NABLA_NOINLINE void convert_tile(const Tile& to, const Tile& from, Index rows, Index columns) const {
        const LineKernel conversion = direct_conversion(to_dtype, from_dtype);
        if (!conversion) return through_buffer(to, from, rows, columns);
        // A very short row is not worth a call, so then the lines run down the columns.
        const bool down = !is_compact && columns < 8 && rows > columns;
        const auto along = [&](const Tile& x) { return static_cast<TileIndex>(down ? x.row_stride : x.column_stride); };
        const auto across = [&](const Tile& x) {
            return static_cast<TileIndex>(down ? x.column_stride : x.row_stride);
        };
        const auto lines = static_cast<TileIndex>(down ? columns : rows),
                   count = static_cast<TileIndex>(down ? rows : columns);
        const TileIndex to_line = across(to) * static_cast<TileIndex>(size_of(to_dtype));
        const TileIndex from_line = across(from) * static_cast<TileIndex>(size_of(from_dtype));
        for (TileIndex line = 0; line < lines; ++line)
            conversion(to.data + line * to_line, along(to), from.data + line * from_line, along(from), count);
    }

    /// The buffer's dtype is one on the way to the target that does not change the result.
    NABLA_LAZY NABLA_COLD void through_buffer(const Tile& to, const Tile& from, Index rows, Index columns) const {
        const bool fits_f32 = is_float(from_dtype) || (size_of(from_dtype) == 1 && is_float(to_dtype));
        const DType wider = from_dtype == compute_type(from_dtype) ? DType::F64 : fits_f32 ? DType::F32 : DType::I64;
        const TileCopy widen{nullptr, wider, from_dtype}, finish{nullptr, to_dtype, wider};
        constexpr int capacity = is_compact ? 8 : 256;
        alignas(8) char buffer[8 * capacity];
        const int width = static_cast<int>(std::clamp<Index>(columns, 1, capacity)), height = capacity / width;
        const Tile middle{buffer, width, 1};
        for (Index row = 0; row < rows; row += height)
            for (Index column = 0; column < columns; column += width) {
                const Index down = std::min<Index>(height, rows - row);
                const Index across = std::min<Index>(width, columns - column);
                widen(middle, from.starting_at(row, column, from_dtype), down, across);
                finish(to.starting_at(row, column, to_dtype), middle, down, across);
            }
    }
};

/// The routine that reads elements of dtype `from` as `to`. A number that is no dtype counts as Bool, as elsewhere.
NABLA_LAZY NABLA_NOINLINE TileCopy tile_reader(DType to, DType from) {
    to = std::min(to, DType::Bool);
    from = std::min(from, DType::Bool);
    return {to == from && to != DType::Bool ? plain_copy(size_of(to)) : nullptr, to, from};
}

} // namespace nabla::detail::NABLA_ISA
