// Covers a block of a matrix product with tiles, and picks the micro-kernel for each.
#pragma once

#include "strip.hpp"

namespace nabla::detail::NABLA_ISA {

/// The panel stride of a b that is not packed.
inline constexpr Index not_packed = -1;

/// Computes a product in tiles. `a` has any strides; b and c have contiguous rows. The panels of b, each as wide as a
/// tile, start `panel_stride` elements apart, so b may be packed or in place.
///
/// Every element of c sums its terms in order, whatever the shape of its tile, so cutting c changes no bits.
struct MultiplyTiles {
    template <class V, class T>
    NABLA_INLINE static void run(const BlockProduct<T>* product, Index panel_stride) {
        constexpr Tiling tiling = tiling_of<V>();
        const Index height = product->c.rows, width = product->c.columns;
        if (panel_stride == not_packed) panel_stride = tiling.panel_width();
        if constexpr (V::width > 1)
            if (height == 1 && panel_stride == tiling.panel_width()) return multiply_row<V>(product);
        // The last panel is narrow if it has fewer vectors than the others. Without SIMD, small code matters more.
        const Index vectors = round_up(divide_up(width, V::width), V::width > 1 ? 1 : tiling.vectors);
        const Index panels = vectors / tiling.vectors, narrow_vectors = vectors % tiling.vectors;
        const Index edge = std::min(width, panels * tiling.panel_width());
        for (Index row = 0, rows = 0; row < height; row += rows) {
            // The last two strips share what would leave one of them half empty.
            const Index left = height - row;
            rows = left > tiling.rows && left <= 2 * low_rows ? low_rows : std::min<Index>(left, tiling.rows);
            if (panels > 0) multiply<V>(product, {row, rows, 0, edge, product->b.data, panel_stride}, tiling.vectors);
            if (V::width > 1 && narrow_vectors > 0)
                multiply<V>(product, {row, rows, edge, width, product->b.data + panels * panel_stride, 0},
                            narrow_vectors);
        }
    }

private:
    static constexpr int low_rows = 4;

    /// Each micro-kernel is a function of its own, or else the compiler would work out the addresses for all of them
    /// before it ran the first.
    template <class V, int Rows, int Vectors, class T>
    NABLA_INLINE static void call(const BlockProduct<T>* product, const TileStrip<T>& strip) {
        enter_with<MultiplyStrip<Rows, Vectors>, V>(product, &strip);
    }

    /// Picks the smallest micro-kernel that covers the strip, of two heights and every width.
    template <class V, int Vectors = tiling_of<V>().vectors, class T>
    NABLA_INLINE static void multiply(const BlockProduct<T>* product, const TileStrip<T>& strip, Index vectors) {
        if constexpr (V::width > 1 && Vectors > 1)
            if (vectors < Vectors) return multiply<V, Vectors - 1>(product, strip, vectors);
        if (strip.rows <= low_rows) call<V, low_rows, Vectors>(product, strip);
        else call<V, tiling_of<V>().rows, Vectors>(product, strip);
    }

    /// A lone row needs eight vectors to keep the multipliers busy. Fewer would take as long, so the spare ones just
    /// repeat the last. Such a tile is wider than a panel, so the panels must continue each other.
    template <class V, class T>
    NABLA_INLINE static void multiply_row(const BlockProduct<T>* product) {
        constexpr int vectors = 8;
        TileStrip<T> strip{0, 1, 0, product->c.columns, product->b.data, 0};
        for (; strip.column < strip.end; strip.column += vectors * V::width) {
            strip.panel = product->b.data + strip.column;
            if (strip.end - strip.column > V::width) call<V, 1, vectors>(product, strip);
            else call<V, low_rows, 1>(product, strip);
        }
    }
};

template <class T>
NABLA_INLINE void multiply_tiles(const BlockProduct<T>& product, Index panel_stride) {
    widest_call<MultiplyTiles, T>(&product, panel_stride);
}

} // namespace nabla::detail::NABLA_ISA
