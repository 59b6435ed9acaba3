// What the kernels of a matrix product share: the description of their work, and the tiles of each instruction set.
#pragma once

#include "../../core/callback.hpp"
#include "../simd/hints.hpp"
#include "matrix_view.hpp"

namespace nabla::detail::NABLA_ISA {

/// A row stride for `columns` elements: an odd number of cache lines, so that rows do not compete for a cache set.
/// `line` is the elements in a cache line, which are a power of two.
constexpr Index padded_stride(Index columns, Index line) { return ((columns + line - 1) & -line) | line; }

template <class T>
constexpr Index padded_stride(Index columns) {
    return padded_stride(columns, cache_line<T>);
}

/// A tile is the piece of c that a micro-kernel keeps in registers, and a panel the columns of b that it reads.
struct Tiling {
    int width;   ///< of a vector
    int rows;    ///< of a tile
    int vectors; ///< in each row of a tile
    int depth;   ///< the most terms that a tile sums before it is stored
    int panels;  ///< in a packed block of b, which should fill about half of the L2 cache

    constexpr Index panel_width() const { return vectors * width; }
    constexpr Index block_width() const { return panels * panel_width(); }
};

/// A tile needs rows * vectors registers for its sums, `vectors` for a row of b and one for an element of a.
template <class V>
constexpr Tiling tiling_of() {
    constexpr auto bytes = V::width * sizeof(typename V::Element);
    if (V::width == 1) return {V::width, 4, 2, 256, 16};      // no SIMD
    if (bytes == 64) return {V::width, 6, 4, 512, 4};         // AVX-512
    if (V::registers == 32) return {V::width, 6, 4, 256, 16}; // NEON
    if (bytes == 32) return {V::width, 6, 2, 256, 16};        // AVX, AVX2
    return {V::width, 4, 2, 256, 16};                         // SSE2, which needs a register for each product too
}

struct GetTiling {
    template <class V>
    NABLA_INLINE static Tiling run() {
        return tiling_of<V>();
    }
};

/// c = (accumulate ? c : 0) + alpha * a * b + the biases, which are contiguous or null.
template <class T>
struct BlockProduct {
    MatrixView<const T> a, b;
    MatrixView<T> c;
    std::conditional_t<std::is_same_v<T, Untyped>, double, T> alpha = 1;
    bool accumulate = false;
    PointerTo<const T> column_bias = nullptr;
    PointerTo<const T> row_bias = nullptr;

    Index depth() const { return a.columns; }

    NABLA_NOINLINE BlockProduct transposed() const {
        return {b.transposed(), a.transposed(), c.transposed(), alpha, accumulate, row_bias, column_bias};
    }

    /// The product for one block of c.
    NABLA_NOINLINE BlockProduct block(Index row, Index column, Index height, Index width) const {
        return {a.block(row, 0, height, depth()),
                b.block(0, column, depth(), width),
                c.block(row, column, height, width),
                alpha,
                accumulate,
                column_bias ? column_bias + column : nullptr,
                row_bias ? row_bias + row : nullptr};
    }

    /// Some terms of every sum. Those after the first are added to c.
    NABLA_NOINLINE BlockProduct terms(Index first, Index count) const {
        return {
            a.block(0, first, a.rows, count),  b.block(first, 0, count, b.columns), c, alpha, accumulate || first > 0,
            first > 0 ? nullptr : column_bias, first > 0 ? nullptr : row_bias};
    }
};

/// What the planner works on, and hands to the kernels.
using UntypedProduct = BlockProduct<Untyped>;

/// Gets each block of a result once, as soon as that is finished and on the thread that made it. It may change the
/// block, whose rows are contiguous.
using BlockEpilogue = Callback<const MatrixView<Untyped>&>;

inline bool has_narrow_factor(const UntypedProduct& product) {
    return product.a.data.is_narrow() || product.b.data.is_narrow();
}

template <class T>
NABLA_INLINE UntypedProduct untyped(const BlockProduct<T>& product) {
    return {untyped(product.a), untyped(product.b),  untyped(product.c), product.alpha,
            product.accumulate, product.column_bias, product.row_bias};
}

/// With AVX-512 a load or store of some lanes costs what one of all lanes does, so edges need no code of their own.
template <class V>
inline constexpr bool has_cheap_masks = sizeof(V) == 64;

/// An address on AArch64 has no room for both an index and an offset. GCC's choice of counters then costs an addition
/// or two for each load, unless the pointer that the loads share, and their indices, are `opaque`.
template <class V>
inline constexpr bool has_simple_addresses = sizeof(V) == 16 && V::registers == 32;

/// To be called before each row of a tile's step. On AArch64, GCC would load all the factors first, and spill sums to
/// make room. It moves nothing across this.
template <class V, int Rows, int Vectors>
NABLA_INLINE void split_loads([[maybe_unused]] int row) {
#if defined(__aarch64__) && defined(__GNUC__)
    if (Rows * Vectors + Rows + Vectors > V::registers && row == Rows / 2) __asm__ __volatile__("");
#endif
}

/// Stores the first `count` lanes of each value at `place(i)`. A masked store takes a dozen cycles on AMD's AVX2 cores,
/// and NEON has none, so there the lanes go in pieces, one for each bit of the count.
template <int Values, class V, class Place>
NABLA_INLINE void store_lanes(const V* values, Index count, const Place& place) {
    using T = typename V::Element;
    if constexpr (has_cheap_masks<V>) {
        NABLA_UNROLL
        for (int i = 0; i < Values; ++i) values[i].store(place(i), count);
        return;
    }
    if (V::width == 1 || count == V::width) {
        NABLA_UNROLL
        for (int i = 0; i < Values; ++i) values[i].store(place(i));
        return;
    }
    T lanes[to_size(Values * V::width)];
    NABLA_UNROLL
    for (int i = 0; i < Values; ++i) values[i].store(lanes + i * V::width);
    NABLA_UNROLL
    for (int bit = 0; bit < 4; ++bit) {
        const int piece = 1 << bit;
        if (piece >= V::width || (count & piece) == 0) continue;
        const Index first = count & (V::width - 2 * piece);
        NABLA_UNROLL
        for (int i = 0; i < Values; ++i)
            std::memcpy(place(i) + first, lanes + i * V::width + first, to_size(piece) * sizeof(T));
    }
}

} // namespace nabla::detail::NABLA_ISA
