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

/// With `InChunks`, contiguous rows get a vectorized loop as well.
template <class To, class From, bool InChunks = false>
NABLA_NOINLINE void copy_tile(const Tile& to, const Tile& from, Index rows, Index columns) {
    // A tile is small, and 64-bit counters would double the size of these functions on a 32-bit machine.
    using Small = std::ptrdiff_t;
    const auto to_step = static_cast<Small>(to.column_stride), to_row = static_cast<Small>(to.row_stride);
    const auto from_step = static_cast<Small>(from.column_stride), from_row = static_cast<Small>(from.row_stride);
    const auto height = static_cast<Small>(rows), width = static_cast<Small>(columns);
    To* const first_target = to.row<To>(0);
    const From* const first_source = from.row<From>(0);
    for (Small row = 0; row < height; ++row) {
        To* const target = first_target + row * to_row;
        const From* const source = first_source + row * from_row;
        Small done = 0;
        if constexpr (has_vectors && std::is_same_v<To, From>) {
            if (to_step == 1 && from_step == 1 && width >= 16) {
                std::memcpy(target, source, to_size(width) * sizeof(To));
                continue;
            }
            if (to_step == 1 && from_step == 0) done = fill_chunks(target, *source, width);
        } else if constexpr (has_vectors && InChunks) {
            if (to_step == 1 && from_step == 1) done = convert_chunks(target, source, width);
        }
        for (; done < width; ++done) target[done * to_step] = convert<To>(source[done * from_step]);
    }
}

constexpr int dtype_pair(DType to, DType from) { return 9 * static_cast<int>(to) + static_cast<int>(from); }

/// The loop for a pair of dtypes, or null if it has none.
NABLA_LAZY NABLA_NOINLINE TileKernel direct_copy(DType to, DType from) {
    using D = DType;
    using std::int32_t, std::int8_t, std::uint8_t;
    switch (dtype_pair(to, from)) {
    case dtype_pair(D::I8, D::I8):
    case dtype_pair(D::U8, D::U8): return copy_tile<RawElement<1>, RawElement<1>>;
    case dtype_pair(D::F16, D::F16):
    case dtype_pair(D::BF16, D::BF16): return copy_tile<RawElement<2>, RawElement<2>>;
    case dtype_pair(D::F32, D::F32):
    case dtype_pair(D::I32, D::I32): return copy_tile<RawElement<4>, RawElement<4>>;
    case dtype_pair(D::F64, D::F64):
    case dtype_pair(D::I64, D::I64): return copy_tile<RawElement<8>, RawElement<8>>;
    case dtype_pair(D::U8, D::Bool):
    case dtype_pair(D::Bool, D::Bool): return copy_tile<uint8_t, BoolByte, true>;

    case dtype_pair(D::F32, D::F64): return copy_tile<float, double, true>;
    case dtype_pair(D::F32, D::F16): return copy_tile<float, Half>;
    case dtype_pair(D::F32, D::BF16): return copy_tile<float, BFloat16>;
    case dtype_pair(D::F32, D::I8): return copy_tile<float, int8_t, true>;
    case dtype_pair(D::F32, D::U8): return copy_tile<float, uint8_t, true>;
    case dtype_pair(D::F32, D::I32): return copy_tile<float, int32_t, true>;
    case dtype_pair(D::F32, D::I64): return copy_tile<float, Index>;
    case dtype_pair(D::F32, D::Bool): return copy_tile<float, BoolByte, true>;

    case dtype_pair(D::F64, D::F32): return copy_tile<double, float, true>;
    case dtype_pair(D::F16, D::F32): return copy_tile<Half, float>;
    case dtype_pair(D::BF16, D::F32): return copy_tile<BFloat16, float>;
    case dtype_pair(D::U8, D::F32): return copy_tile<uint8_t, float, true>;
    case dtype_pair(D::I32, D::F32): return copy_tile<int32_t, float>;
    case dtype_pair(D::I64, D::F32): return copy_tile<Index, float>;
    case dtype_pair(D::Bool, D::F32): return copy_tile<bool, float, true>;

    case dtype_pair(D::F16, D::F64): return copy_tile<Half, double>;
    case dtype_pair(D::BF16, D::F64): return copy_tile<BFloat16, double>;
    case dtype_pair(D::I8, D::F64): return copy_tile<int8_t, double>;
    case dtype_pair(D::U8, D::F64): return copy_tile<uint8_t, double>;
    case dtype_pair(D::I32, D::F64): return copy_tile<int32_t, double>;
    case dtype_pair(D::I64, D::F64): return copy_tile<Index, double>;
    case dtype_pair(D::Bool, D::F64): return copy_tile<bool, double>;

    case dtype_pair(D::I64, D::I8): return copy_tile<Index, int8_t, true>;
    case dtype_pair(D::I64, D::U8): return copy_tile<Index, uint8_t, true>;
    case dtype_pair(D::I64, D::I32): return copy_tile<Index, int32_t>;
    case dtype_pair(D::I64, D::Bool): return copy_tile<Index, BoolByte, true>;

    case dtype_pair(D::F64, D::I64): return copy_tile<double, Index>;
    case dtype_pair(D::I8, D::I64):
    case dtype_pair(D::U8, D::I64): return copy_tile<uint8_t, Index>; // both keep the lowest byte
    case dtype_pair(D::I32, D::I64): return copy_tile<int32_t, Index>;
    case dtype_pair(D::Bool, D::I64): return copy_tile<bool, Index>;
    default: return nullptr;
    }
}

/// Copies tiles of one dtype to tiles of another.
struct TileCopy {
    TileKernel kernel; ///< null if the pair has no loop of its own
    DType to_dtype, from_dtype;

    NABLA_LAZY void operator()(const Tile& to, const Tile& from, Index rows, Index columns) const {
        if (kernel) kernel(to, from, rows, columns);
        else through_buffer(to, from, rows, columns);
    }

private:
    /// The buffer's dtype is one on the way to the target that does not change the result.
    NABLA_LAZY NABLA_NOINLINE void through_buffer(const Tile& to, const Tile& from, Index rows, Index columns) const {
        const bool fits_f32 = is_float(from_dtype) || (size_of(from_dtype) == 1 && is_float(to_dtype));
        const DType wider = from_dtype == compute_type(from_dtype) ? DType::F64 : fits_f32 ? DType::F32 : DType::I64;
        const TileKernel widen = direct_copy(wider, from_dtype);
        const TileCopy finish{direct_copy(to_dtype, wider), to_dtype, wider};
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
NABLA_LAZY TileCopy tile_reader(DType to, DType from) {
    to = std::min(to, DType::Bool);
    from = std::min(from, DType::Bool);
    return {direct_copy(to, from), to, from};
}

} // namespace nabla::detail::NABLA_ISA
