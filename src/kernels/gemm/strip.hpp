// The innermost loops of a matrix product: a tile of c stays in registers while a strip of a and a panel of b go by.
// See Goto and van de Geijn, "Anatomy of High-Performance Matrix Multiplication" (2008).
#pragma once

#include "block.hpp"

namespace nabla::detail::NABLA_ISA {

/// With AVX-512, tiles prefetch the rows of a b that lie further apart than this.
inline constexpr Index long_row_bytes = 384;

/// Some rows of c, from one column to another.
struct TileStrip {
    Index row, rows, column, end;
    Index panel;        ///< where in b the panel at `column` starts
    Index panel_stride; ///< to the next panel
};

/// The micro-kernel, for a strip of tiles that are `Rows` high and `Vectors` wide. A tile that is a little smaller
/// needs no code of its own: for each missing row the last one is summed again, and the last vector moves left to end
/// at the last column, so that it overlaps its neighbour. Only a lone vector needs a mask. A tile of `LowRows` rows or
/// fewer has a shorter inner loop, and shares all the rest.
template <int Rows, int Vectors, int LowRows = Rows>
class MultiplyStrip {
public:
    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(const UntypedProduct* product, const TileStrip* strip) {
        Index row = strip->row, left = strip->rows;
        do {
            // The last two tiles share what would leave one of them half empty.
            const Index height = opaque(std::min<Index>(left, left > Rows && left <= 2 * LowRows ? LowRows : Rows));
            multiply_across<V>(*product, *strip, row, Rows == 1 ? 1 : height);
            row += height;
            left -= height;
        } while (Rows > 1 && left > 0);
    }

private:
    template <class V, class T = typename V::Element>
    struct Tile {
        Index column, columns, height;

        /// How far row i is from the first. A missing row stands in the place of the last.
        NABLA_INLINE Index down(int i, Index stride) const {
            return i == 0 ? 0 : std::min<Index>(i, opaque(height - 1)) * stride;
        }

        /// Calls `visit(i, start)` for each row that exists.
        template <class Visit>
        NABLA_INLINE void for_rows(T* start, Index stride, const Visit& visit) const {
            const Index rows = opaque(height); // or else GCC copies the code that follows for each height
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) {
                visit(i, start);
                if (i + 1 == rows) break;
                start = opaque(start + stride);
            }
        }

        /// Where vector j starts in its row.
        NABLA_INLINE Index across(int j) const {
            if (Rows == 1 && j > 0 && j < Vectors - 1) return std::min<Index>(j * V::width, columns - V::width);
            return j < Vectors - 1 || Vectors == 1 ? j * V::width : columns - V::width;
        }

        NABLA_INLINE V load(const T* row, int j) const {
            return Vectors == 1 ? V::load(row, columns) : V::load(row + across(j));
        }
    };

    /// Only the widest tiles stand side by side. The others cover what is left of c beside them.
    template <class V, class T = typename V::Element>
    NABLA_INLINE static void multiply_across(const UntypedProduct& product, const TileStrip& strip, Index row,
                                             Index height) {
        constexpr Index tile_width = Vectors * V::width;
        constexpr bool is_wide = Vectors == tiling_of<V>().vectors;
        const T* const a = product.a.data.as<T>() + row * product.a.row_stride;
        T* const c = product.c.data.as<T>() + row * product.c.row_stride;
        const T* panel = product.b.data.as<T>() + strip.panel;
        Tile<V> tile{strip.column, 0, height};
        do {
            tile.columns = std::min(tile_width, strip.end - tile.column);
            if constexpr (V::width > 1 && is_wide)
                if (product.depth() >= 128) prefetch_for_later(product, tile, a, c);
            V sums[to_size(Rows * Vectors)];
            const V zero = has_cheap_masks<V> ? in_register(V(0)) : V(0); // or else GCC clears the sums in three places
            NABLA_UNROLL
            for (int i = 0; i < Rows * Vectors; ++i) sums[i] = zero;
            if (LowRows == Rows || height <= LowRows) sum<LowRows, 1>(product, tile, a, panel, sums);
            else if constexpr (LowRows < Rows) sum<Rows, LowRows + 1>(product, tile, a, panel, sums);
            scale_and_add_biases(product, tile, row, sums);
            store(product, tile, c, sums);
            if constexpr (!is_wide) return;
            tile.column += tile_width;
            if (tile.column >= strip.end) return;
            panel += strip.panel_stride;
        } while (true);
    }

    /// While a deep tile is summed, there is time to fetch its place in c, and a piece of the next strip of `a`.
    template <class V, class T>
    NABLA_INLINE static void prefetch_for_later(const UntypedProduct& product, const Tile<V>& tile, const T* a,
                                                const T* c) {
        constexpr Index tile_width = Vectors * V::width;
        const Index a_stride = product.a.row_stride, c_stride = product.c.row_stride;
        Index in_a = Rows * a_stride + tile.column, in_c = tile.column;
        for (Index left = tile.height; left > 0; --left, in_a += a_stride, in_c += c_stride) {
            NABLA_UNROLL
            for (Index j = 0; j < tile_width; j += cache_line<T>) {
                prefetch(c, in_c + tile_width - 1 - j);
                prefetch(a, in_a + j);
            }
        }
    }

    /// Sums `Height` rows, of which the first `Least` are sure to exist.
    template <int Height, int Least, class V, class T>
    NABLA_INLINE static void sum(const UntypedProduct& product, const Tile<V>& tile, const T* a, const T* panel,
                                 V* sums) {
        Index a_rows[to_size(Height)];
        NABLA_UNROLL
        for (int i = 0; i < Height; ++i)
            a_rows[i] = i < Least ? i * product.a.row_stride : tile.down(i, product.a.row_stride);
        if constexpr (has_simple_addresses<V>) {
            NABLA_UNROLL
            for (int i = 0; i < Height; ++i) a_rows[i] = opaque(a_rows[i]);
        }
        // The hardware does not follow the long strides of a b that is not packed, and a vector that straddles two
        // cache lines is slow unless both are near. So the widest tiles ask for b a few rows ahead.
        constexpr bool prefetches = has_cheap_masks<V> && Vectors == tiling_of<V>().vectors;
        constexpr Index rows_ahead = 4, long_stride = long_row_bytes / sizeof(T);
        const Index ahead = prefetches ? rows_ahead * product.b.row_stride : 0;
        Index in_a = 0, in_b = 0;
        const auto add_term = [&]() NABLA_INLINE_LAMBDA {
            const T* const b = has_simple_addresses<V> ? opaque(panel + in_b) : panel + in_b;
            V b_row[to_size(Vectors)];
            NABLA_UNROLL
            for (int j = 0; j < Vectors; ++j) {
                b_row[j] = tile.load(b, j);
                if constexpr (Rows > 1) b_row[j] = in_register(b_row[j]);
            }
            if (prefetches && ahead > rows_ahead * long_stride) {
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j) prefetch(b, ahead + j * V::width + V::width - 1);
            }
            // With one vector, GCC would spend an addition on the address of each row.
            const T* const a_column = Vectors == 1 || has_simple_addresses<V> ? opaque(a + in_a) : a + in_a;
            NABLA_UNROLL
            for (int i = 0; i < Height; ++i) {
                split_loads<V, Height, Vectors>(i);
                const V factor(a_column[a_rows[i]]);
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j)
                    sums[i * Vectors + j] = V::fma(factor, b_row[j], sums[i * Vectors + j]);
            }
            in_a += product.a.column_stride;
            in_b += product.b.row_stride;
        };
        // With 16 registers a step is so short that counting it shows, above all on a core that runs a second thread.
        constexpr Tiling tiling = tiling_of<V>();
        if constexpr (V::width > 1 && V::registers == 16 && Height == tiling.rows && Vectors == tiling.vectors) {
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
            V biases[to_size(Vectors)];
            NABLA_UNROLL
            for (int j = 0; j < Vectors; ++j) biases[j] = V(0);
            if (const T* const first = product.column_bias.as<T>()) {
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j) biases[j] = tile.load(first + tile.column, j);
            }
            NABLA_UNROLL
            for (int i = 0; i < Rows * Vectors; ++i) sums[i] = V::fma(alpha, sums[i], biases[i % Vectors]);
        }
        if (!product.row_bias) return;
        tile.for_rows(product.row_bias.as<T>() + row, 1, [&](int i, const T* bias) NABLA_INLINE_LAMBDA {
            NABLA_UNROLL
            for (int j = 0; j < Vectors; ++j) sums[i * Vectors + j] = sums[i * Vectors + j] + V(*bias);
        });
    }

    /// All the old elements are read before any is overwritten, so what is computed twice gets the same value twice.
    template <class V, class T>
    NABLA_INLINE static void store(const UntypedProduct& product, const Tile<V>& tile, T* c, V* sums) {
        const Index stride = product.c.row_stride;
        c += tile.column;
        if (product.accumulate) {
            tile.for_rows(c, stride, [&](int i, const T* row) NABLA_INLINE_LAMBDA {
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j) sums[i * Vectors + j] = sums[i * Vectors + j] + tile.load(row, j);
            });
        }
        if constexpr (Vectors == 1 && !has_cheap_masks<V>) {
            // From the bottom up, so that the last row overwrites the missing ones.
            V upwards[to_size(Rows)];
            T* rows[to_size(Rows)];
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) {
                upwards[Rows - 1 - i] = sums[i];
                rows[Rows - 1 - i] = opaque(c + tile.down(i, stride));
            }
            store_lanes<Rows>(upwards, tile.columns, [&](int i) NABLA_INLINE_LAMBDA { return rows[i]; });
        } else {
            tile.for_rows(c, stride, [&](int i, T* row) NABLA_INLINE_LAMBDA {
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j) {
                    if constexpr (Vectors == 1) sums[i].store(row, tile.columns);
                    else sums[i * Vectors + j].store(row + tile.across(j));
                }
            });
        }
    }
};

} // namespace nabla::detail::NABLA_ISA
