// The matrix product inside a convolution. It works like gemm/tile.hpp, but a table may say where each row of an
// operand starts, so the rows of a patch matrix can overlap in memory (compare Dukhan, "The Indirect Convolution
// Algorithm", 2019).
#pragma once

#include "upcoming.hpp"

namespace nabla::detail::NABLA_ISA {

/// Rows that are `stride` apart, or else at `offsets`.
struct RowStarts {
    UntypedPointer data;
    Index stride;
    const Index* offsets = nullptr;

    template <class T>
    NABLA_INLINE T* row(Index number) const {
        return data.as<T>() + (offsets ? offsets[number] : number * stride);
    }
};

/// c = a * b + (accumulate ? c : the bias of the row, if any). The rows of b are read in whole vectors, so they need
/// room past their ends. Those of c may overlap if `accumulate` is set.
struct RowProduct {
    Index rows, columns, depth;
    RowStarts a;
    Index a_step; ///< along a row
    RowStarts b;
    RowStarts c;
    bool accumulate;
    UntypedPointer bias = nullptr;
    Upcoming* upcoming = nullptr; ///< `multiply_rows` sets this,
    Index panels = 1;             ///< and how many products are left to fetch it
};

/// The most terms of a sum that go by at once. A strip of `a` this deep stays in the L1 cache, and b in the L2.
inline constexpr Index conv_depth = 160;

/// The sums of a tile that reaches past the end of c.
template <class T>
struct TileEdge {
    const T* sums;
    T* const* c;
    Index rows, pitch, column, columns;
    bool accumulate;
};

struct StoreEdge {
    template <class V, class T>
    NABLA_INLINE static void run(const TileEdge<T>* pointer) {
        const TileEdge<T> tile = *pointer;
        for (Index i = 0; i < tile.rows; ++i) {
            T* const c = tile.c[i] + tile.column;
            for_vectors<V>(tile.columns, [&](Index j, auto span) NABLA_INLINE_LAMBDA {
                const V sum = V::load(tile.sums + i * tile.pitch + j);
                span.store(c + j, tile.accumulate ? sum + span.load(c + j) : sum);
            });
        }
    }
};

/// Only with `Indirect` may b have offsets. `InFours` is for columns that are a multiple of four vectors, and needs 32
/// registers.
template <bool Indirect, bool InFours = false>
struct MultiplyRows {
    /// Filters come in fours more often than in sixes. SSE2 needs a register for each product too.
    template <class V>
    static constexpr int tile_rows = InFours ? 6 : V::registers / 4;
    template <class V>
    static constexpr bool is_narrow = V::width == 1 || (sizeof(V) == 16 && V::registers == 16);
    template <class V>
    static constexpr int tile_vectors = InFours ? 4 : 3 - int{is_narrow<V>};

    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(const RowProduct* pointer) {
        if constexpr (has_cheap_masks<V> && !InFours) {
            const Index vectors = divide_up(pointer->columns, V::width);
            if (vectors % 4 == 0 && vectors <= 8 && pointer->rows >= 24)
                return enter<MultiplyRows<Indirect, true>, V>(pointer);
        }
        RowProduct product = *pointer;
        if constexpr (V::width > 1)
            product.upcoming->spread_over(product.panels * divide_up(product.rows, tile_rows<V>) *
                                          divide_up(product.columns, tile_vectors<V> * V::width) *
                                          divide_up(product.depth, InFours ? pause_depth : conv_depth));
        const Index depth = product.depth <= conv_depth ? product.depth : even_piece(product.depth, conv_depth, 4);
        for (Index left = product.depth;; product.accumulate = true) {
            product.depth = std::min(depth, left);
            multiply_block<V>(product);
            left -= product.depth;
            if (left == 0) return;
            product.a.data += depth * product.a_step;
            if constexpr (Indirect) product.b.offsets += depth;
            else product.b.data += depth * product.b.stride;
        }
    }

private:
    static constexpr Index pause_depth = 32;

    /// The rows of `a` and of c for a row of tiles. Past the last row, that one is repeated.
    template <class V, class T = typename V::Element>
    struct Strip {
        const T* a[to_size(tile_rows<V>)];
        T* c[to_size(tile_rows<V>)];
        T bias[to_size(tile_rows<V>)];
        Index rows;
    };

    template <class V, class T = typename V::Element>
    NABLA_INLINE static void multiply_block(const RowProduct& product) {
        constexpr int most = tile_vectors<V>;
        constexpr bool has_pairs = most == 3 && sizeof(T) == 4;
        for (Index row = 0; row < product.rows; row += tile_rows<V>) {
            Strip<V> strip;
            strip.rows = std::min<Index>(tile_rows<V>, product.rows - row);
            for (int i = 0; i < tile_rows<V>; ++i) {
                const Index own = row + std::min<Index>(i, strip.rows - 1);
                strip.a[i] = product.a.row<T>(own);
                strip.c[i] = product.c.row<T>(own);
                if constexpr (Indirect)
                    strip.bias[i] = product.bias && !product.accumulate ? product.bias.as<T>()[own] : 0;
            }
            for (Index column = 0; column < product.columns;) {
                if (V::width > 1 && !InFours) product.upcoming->fetch_some();
                // A tile of one vector has too few sums to keep the multipliers busy, so four are cut into two pairs.
                const Index vectors = (product.columns - column + V::width - 1) / V::width;
                if (InFours || (vectors >= most && !(has_pairs && vectors == 4)))
                    column = multiply_tile<V, most>(product, strip, column);
                else if (has_pairs && vectors > 1) column = multiply_tile<V, 2>(product, strip, column);
                else column = multiply_tile<V, 1>(product, strip, column);
            }
        }
    }

    /// Returns the column after the tile.
    template <class V, int Vectors, class T = typename V::Element>
    NABLA_INLINE static Index multiply_tile(const RowProduct& product, const Strip<V>& strip, Index column) {
        constexpr int rows = tile_rows<V>;
        V sums[to_size(rows * Vectors)];
        NABLA_UNROLL
        for (int i = 0; i < rows * Vectors; ++i) sums[i] = Indirect ? V(strip.bias[i / Vectors]) : V(0);

        const T* panel = opaque(product.b.data.as<T>() + column);
        const Index a_step = Indirect ? 1 : product.a_step, b_step = product.b.stride;
        const Index end = opaque(product.depth * a_step);
        Index k = 0;
        const auto add_term = [&](Index term) NABLA_INLINE_LAMBDA {
            const T* const b = Indirect ? opaque(panel + product.b.offsets[term]) : panel;
            V b_row[to_size(Vectors)];
            NABLA_UNROLL
            for (int j = 0; j < Vectors; ++j) b_row[j] = in_register(V::load(b + j * V::width));
            NABLA_UNROLL
            for (int i = 0; i < rows; ++i) {
                split_loads<V, rows, Vectors>(i);
                const V factor(strip.a[i][term]);
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j)
                    sums[i * Vectors + j] = V::fma(factor, b_row[j], sums[i * Vectors + j]);
            }
            if constexpr (!Indirect) panel += b_step;
        };
        if constexpr (Indirect && V::width > 1 && V::registers == 16 && Vectors == tile_vectors<V> && sizeof(T) == 4) {
            // With 16 registers a step is so short that reading the table and counting show. Unrolling wins some back.
#ifdef __GNUC__
#pragma GCC unroll 4
#endif
            do add_term(k++);
            while (k < end);
        } else if constexpr (InFours) {
            // These tiles may be few and long, and have registers to spare.
            do {
                product.upcoming->fetch_some();
                const Index pause = std::min(end, k + pause_depth * a_step);
                do add_term(k);
                while ((k += a_step) < pause);
            } while (k < end);
        } else {
            do add_term(k);
            while ((k += a_step) < end);
        }

        constexpr Index pitch = Vectors * V::width;
        const Index columns = std::min(pitch, product.columns - column);
        if (V::width == 1 || strip.rows < rows || columns < pitch) {
            alignas(sizeof(V)) T edge[to_size(rows * Vectors * V::width)];
            NABLA_UNROLL
            for (int i = 0; i < rows * Vectors; ++i) sums[i].store(edge + i * V::width);
            const TileEdge<T> tile{edge, strip.c, strip.rows, pitch, column, columns, product.accumulate};
            if constexpr (V::width == 1) StoreEdge::run<V>(&tile);
            else enter<StoreEdge, V>(&tile);
            return column + pitch;
        }
        NABLA_UNROLL
        for (int i = 0; i < rows; ++i) {
            T* const c = opaque(strip.c[i] + column);
            V* const row = sums + i * Vectors;
            if (opaque(product.accumulate)) {
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j) row[j] = row[j] + V::load(c + j * V::width);
            }
            NABLA_UNROLL
            for (int j = 0; j < Vectors; ++j) row[j].store(c + j * V::width);
        }
        return column + pitch;
    }
};

/// No extent is zero. With `Indirect`, b has offsets and the rows of `a` are contiguous; without, there is no bias.
template <bool Indirect = false>
void multiply_rows(RowProduct product, Upcoming upcoming) {
    product.upcoming = &upcoming;
    const Index element_size = product.c.data.element_size();
    if (!has_vectors || !Indirect || product.rows <= 64 || product.depth < 64)
        return call_for_size<MultiplyRows<Indirect>>(element_size, &std::as_const(product));
    // So many strips read b that it should stay in the L1 cache, a panel at a time. A panel is whole tiles of any
    // instruction set, and the last takes in a remainder that would be a tile of one vector.
    constexpr Index width = 48;
    for (Index left = product.columns; left > 0; left -= product.columns) {
        product.panels = std::max<Index>(left / width, 1);
        product.columns = left <= width + 16 ? left : width;
        call_for_size<MultiplyRows<Indirect>>(element_size, &std::as_const(product));
        product.b.data += product.columns;
        product.c.data += product.columns;
    }
}

} // namespace nabla::detail::NABLA_ISA
