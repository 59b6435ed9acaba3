// The innermost loops of a matrix product: a tile of c stays in registers while a strip of a and a panel of b go by.
// See Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication" (2008).
#pragma once

#include "block.hpp"

namespace nabla::detail::NABLA_ISA {

/// Some rows of c, from one column to another.
struct TileStrip {
    Index row, rows, column, end;
    Index panel;        ///< where in b the panel at `column` starts
    Index panel_stride; ///< to the next panel
};

/// The micro-kernel, for a strip of tiles that are `Rows` high and `Vectors` wide. A tile that is a little smaller
/// needs no code of its own: for each missing row the last one is computed again, and the last vector moves left to end
/// at the last column, so that it overlaps its neighbour. Only a lone vector needs a mask. The first `LeastRows`
/// rows are sure to exist.
template <int Rows, int Vectors, int LeastRows = 1>
class MultiplyStrip {
public:
    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(const UntypedProduct* product, const TileStrip* strip) {
        constexpr Index tile_width = Vectors * V::width;
        constexpr bool is_wide = Vectors == tiling_of<V>().vectors;
        const T* const a = product->a.data.as<T>() + strip->row * product->a.row_stride;
        T* const c = product->c.data.as<T>() + strip->row * product->c.row_stride;
        const T* panel = product->b.data.as<T>() + strip->panel;
        Tile<V> tile{strip->column, 0, strip->rows};
        do {
            tile.columns = std::min(tile_width, strip->end - tile.column);
            if constexpr (V::width > 1 && is_wide)
                if (product->depth() >= 128) prefetch_for_later(*product, tile, a, c);
            V sums[to_size(Rows * Vectors)];
            sum(*product, tile, a, panel, sums);
            scale_and_add_biases(*product, tile, strip->row, sums);
            store(*product, tile, c, sums);
            if constexpr (!is_wide) return;
            tile.column += tile_width;
            if (tile.column >= strip->end) return;
            panel += strip->panel_stride;
        } while (true);
    }

private:
    template <class V, class T = typename V::Element>
    struct Tile {
        Index column, columns, height;

        /// Where each row starts.
        template <class Pointer>
        NABLA_INLINE void find_rows(Pointer first, Index stride, Pointer* rows) const {
            rows[0] = first;
            NABLA_UNROLL
            for (int i = 1; i < Rows; ++i) rows[i] = rows[i - 1] + (i < LeastRows || i < height ? stride : 0);
        }

        /// Where vector j starts in its row.
        NABLA_INLINE Index across(int j) const {
            if (Rows == 1) return std::min<Index>(j * V::width, columns - V::width);
            return j < Vectors - 1 || Vectors == 1 ? j * V::width : columns - V::width;
        }

        NABLA_INLINE V load(const T* row, int j) const {
            return Vectors == 1 ? V::load(row, columns) : V::load(row + across(j));
        }
    };

    /// While a deep tile is summed, there is time to fetch its place in c, and a piece of the next strip of `a`.
    template <class V, class T>
    NABLA_INLINE static void prefetch_for_later(const UntypedProduct& product, const Tile<V>& tile, const T* a,
                                                const T* c) {
        constexpr Index tile_width = Vectors * V::width;
        const Index a_stride = product.a.row_stride, c_stride = product.c.row_stride;
        Index in_a = Rows * a_stride + tile.column, in_c = tile.column;
        NABLA_UNROLL
        for (int i = 0; i < Rows; ++i, in_a += a_stride, in_c += c_stride) {
            NABLA_UNROLL
            for (Index j = 0; j < tile_width; j += cache_line<T>) prefetch(c, in_c + tile_width - 1 - j);
            prefetch(a, in_a);
        }
    }

    template <class V, class T>
    NABLA_INLINE static void sum(const UntypedProduct& product, const Tile<V>& tile, const T* a, const T* panel,
                                 V* sums) {
        NABLA_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) sums[i] = V(0);
        Index a_rows[to_size(Rows)];
        tile.find_rows(Index{0}, product.a.row_stride, a_rows);
        Index in_a = 0, in_b = 0;
        const auto add_term = [&]() NABLA_INLINE_LAMBDA {
            V b_row[to_size(Vectors)];
            NABLA_UNROLL
            for (int j = 0; j < Vectors; ++j) {
                b_row[j] = tile.load(panel + in_b, j);
                if constexpr (Rows > 1) b_row[j] = in_register(b_row[j]);
            }
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) {
#if defined(__aarch64__) && defined(__GNUC__)
                // GCC would load all the factors first, and spill sums to make room. It moves nothing across this.
                if (Rows * Vectors + Rows + Vectors > V::registers && i == Rows / 2) __asm__ __volatile__("");
#endif
                const V factor((a + in_a)[a_rows[i]]);
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j)
                    sums[i * Vectors + j] = V::fma(factor, b_row[j], sums[i * Vectors + j]);
            }
            in_a += product.a.column_stride;
            in_b += product.b.row_stride;
        };
        // With 16 registers a step is so short that counting it shows, above all on a core that runs a second thread.
        constexpr Tiling tiling = tiling_of<V>();
        if constexpr (V::width > 1 && V::registers == 16 && Rows == tiling.rows && Vectors == tiling.vectors) {
#ifdef __GNUC__
#pragma GCC unroll 4
#endif
            for (Index left = product.depth(); left > 0; --left) add_term();
        } else {
            for (Index left = product.depth(); left > 0; --left) add_term();
        }
    }

    template <class V, class T = typename V::Element>
    NABLA_INLINE static void scale_and_add_biases(const UntypedProduct& product, const Tile<V>& tile, Index row,
                                                  V* sums) {
        if (product.alpha != 1 || product.column_bias) {
            const V alpha(static_cast<T>(product.alpha));
            NABLA_UNROLL
            for (int j = 0; j < Vectors; ++j) {
                const V bias = product.column_bias ? tile.load(product.column_bias.as<T>() + tile.column, j) : V(0);
                NABLA_UNROLL
                for (int i = j; i < Rows * Vectors; i += Vectors) sums[i] = V::fma(alpha, sums[i], bias);
            }
        }
        if (!product.row_bias) return;
        const T* biases[to_size(Rows)];
        tile.find_rows(product.row_bias.as<const T>() + row, 1, biases);
        NABLA_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) sums[i] = sums[i] + V(*biases[i / Vectors]);
    }

    /// All the old elements are read before any is overwritten, so what is computed twice gets the same value twice.
    template <class V, class T>
    NABLA_INLINE static void store(const UntypedProduct& product, const Tile<V>& tile, T* c, V* sums) {
        T* rows[to_size(Rows)];
        tile.find_rows(c + tile.column, product.c.row_stride, rows);
        if (product.accumulate) {
            NABLA_UNROLL
            for (int i = 0; i < Rows * Vectors; ++i) sums[i] = sums[i] + tile.load(rows[i / Vectors], i % Vectors);
        }
        const auto place = [&](int i) NABLA_INLINE_LAMBDA { return rows[i / Vectors] + tile.across(i % Vectors); };
        if constexpr (Vectors == 1) return store_lanes<Rows>(sums, tile.columns, place);
        NABLA_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) sums[i].store(place(i));
    }
};

} // namespace nabla::detail::NABLA_ISA
