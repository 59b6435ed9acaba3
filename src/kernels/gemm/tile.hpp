// Covers a block of a matrix product with tiles, and picks the micro-kernel for each.
#pragma once

#include "strip.hpp"

namespace nabla::detail::NABLA_ISA {

/// The panel stride of a b that is not packed.
inline constexpr Index not_packed = -1;

/// The micro-kernels of one dtype on one instruction set, by the width of their tiles.
struct TileKernels {
    using Kernel = void (*)(const UntypedProduct*, const TileStrip*);

    static constexpr int row_vectors = 8; ///< that a lone row needs to keep the multipliers busy

    Tiling tiling;
    Kernel panel = nullptr;
    Kernel narrow[3] = {};     ///< of one, two and three vectors, as far as that is less than a panel
    Kernel lone_row = nullptr; ///< stays null without SIMD

    /// The narrowest tiles that cover so many columns, which are at most a panel.
    Kernel for_width(Index columns) const {
        const Index lanes = tiling.width;
        if (columns > tiling.panel_width() - lanes) return panel;
        return narrow[columns > 2 * lanes ? 2 : columns > lanes ? 1 : 0];
    }
};

/// A plain function that runs a kernel on V, for a table to point to.
template <class Kernel, class V, class... Arguments>
void kernel_entry(Arguments... arguments) {
    enter_with<Kernel, V>(arguments...);
}

template <class V>
constexpr TileKernels tile_kernels_of() {
    constexpr Tiling tiling = tiling_of<V>();
    constexpr int rows = tiling.rows, vectors = tiling.vectors, low_rows = 4;
    TileKernels kernels{tiling, kernel_entry<MultiplyStrip<rows, vectors, low_rows>, V>};
    // A tile of one vector waits for each multiply-add to finish, so a lower one would be no faster, and with AVX-512
    // two more rows are nearly free.
    if constexpr (V::width == 1) kernels.narrow[0] = kernels.panel;
    else if constexpr (has_cheap_masks<V>) kernels.narrow[0] = kernel_entry<MultiplyStrip<rows + 2, 1, rows>, V>;
    else kernels.narrow[0] = kernel_entry<MultiplyStrip<rows, 1>, V>;
    if constexpr (vectors == 4) {
        kernels.narrow[1] = kernel_entry<MultiplyStrip<rows, 2, low_rows>, V>;
        kernels.narrow[2] = kernel_entry<MultiplyStrip<rows, 3, low_rows>, V>;
    }
    if constexpr (V::width > 1) kernels.lone_row = kernel_entry<MultiplyStrip<1, TileKernels::row_vectors>, V>;
    return kernels;
}

NABLA_LAZY NABLA_NOINLINE void multiply_panels(const TileKernels& kernels, const UntypedProduct& product,
                                               Index panel_stride) {
    const Index height = product.c.rows, width = product.c.columns;
    const Index lanes = kernels.tiling.width, panel_width = kernels.tiling.panel_width();
    if (panel_stride == not_packed) panel_stride = panel_width;
    const bool panels_adjoin = panel_stride == panel_width;
    if (height == 1 && panels_adjoin && kernels.lone_row) {
        for (Index column = 0; column < width; column += TileKernels::row_vectors * lanes) {
            const TileStrip strip{0, 1, column, width, column, 0};
            (width - column > lanes ? kernels.lone_row : kernels.narrow[0])(&product, &strip);
        }
        return;
    }

    // Narrow tiles cover a last panel that has fewer vectors than the others.
    Index rest = width & (panel_width - 1); // the width of a panel is a power of two
    if (rest > panel_width - lanes) rest = 0;
    // A tile of one vector is slow, so five vectors are cut into three and two, if b has no gap between them.
    const bool is_five = rest > 0 && rest <= lanes && rest < width && panels_adjoin && kernels.narrow[2];
    const Index middle = width - rest - (is_five ? lanes : 0), edge = middle - (is_five ? 3 * lanes : 0);
    const Index middle_in_b = panels_adjoin ? middle : middle / panel_width * panel_stride;
    const TileKernels::Kernel last = kernels.for_width(width - middle);
    // A strip is whole tiles of every height, and so low that its rows of `a` stay in the cache for the narrow tiles.
    constexpr Index strip_rows = 24;
    for (Index row = 0, rows = 0; row < height; row += rows) {
        rows = height - row < 2 * strip_rows ? height - row : strip_rows;
        const auto multiply = [&](TileKernels::Kernel kernel, Index column, Index end, Index in_b) {
            const TileStrip strip{row, rows, column, end, in_b, panel_stride};
            kernel(&product, &strip);
        };
        if (edge > 0) multiply(kernels.panel, 0, edge, 0);
        if (is_five) multiply(kernels.narrow[2], edge, middle, edge);
        if (width > middle) multiply(last, middle, width, middle_in_b);
    }
}

/// Computes a product in tiles. `a` has any strides; b and c have contiguous rows. The panels of b, each as wide as a
/// tile, start `panel_stride` elements apart, so b may be packed or in place.
///
/// Every element of c sums its terms in order, whatever the shape of its tile, so cutting c changes no bits.
NABLA_LAZY NABLA_NOINLINE void multiply_tiles(const TileKernels& kernels, const UntypedProduct& product,
                                              Index panel_stride) {
    const Index height = product.c.rows, width = product.c.columns;
    // The kernel for a lone row would load each of two vectors four times.
    const Index widest = height > 1 ? kernels.tiling.panel_width() : 2 * kernels.tiling.width;
    if (height <= 0 || width <= 0 || width > widest) return multiply_panels(kernels, product, panel_stride);
    const TileStrip strip{0, height, 0, width, 0, 0};
    kernels.for_width(width)(&product, &strip);
}

} // namespace nabla::detail::NABLA_ISA
