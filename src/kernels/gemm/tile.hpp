// Covers a block of a matrix product with tiles, and picks the micro-kernel for each.
#pragma once

#include "strip.hpp"

namespace nabla::detail::NABLA_ISA {

/// The panel stride of a b that is not packed.
inline constexpr Index not_packed = -1;

/// The micro-kernels of one dtype on one instruction set, by the width of their tiles.
struct TileKernels {
    using Kernel = void (*)(const UntypedProduct*, const TileStrip*);

    static constexpr int low_rows = 4;    ///< of a low tile, for the last rows of c
    static constexpr int row_vectors = 8; ///< that a lone row needs to keep the multipliers busy

    Tiling tiling;
    Kernel panel = nullptr, low_panel = nullptr;
    Kernel two_vectors = nullptr, low_two_vectors = nullptr;
    Kernel one_vector = nullptr;
    Kernel lone_row = nullptr; ///< stays null without SIMD
};

/// A plain function that runs a kernel on V, for a table to point to.
template <class Kernel, class V, class... Arguments>
void kernel_entry(Arguments... arguments) {
    enter_with<Kernel, V>(arguments...);
}

template <class V>
constexpr TileKernels tile_kernels_of() {
    constexpr Tiling tiling = tiling_of<V>();
    constexpr int rows = tiling.rows, vectors = tiling.vectors, low_rows = TileKernels::low_rows;
    TileKernels kernels{tiling};
    // Each shape of tile costs a kilobyte or two of code. So with AVX-512, which has many, F64 has no low tiles, and
    // computes a few rows twice instead.
    if constexpr (rows > low_rows && (sizeof(V) < 64 || std::is_same_v<typename V::Element, float>)) {
        kernels.panel = kernel_entry<MultiplyStrip<rows, vectors, low_rows + 1>, V>;
        kernels.two_vectors = kernel_entry<MultiplyStrip<rows, 2, low_rows + 1>, V>;
        kernels.low_panel = kernel_entry<MultiplyStrip<low_rows, vectors>, V>;
        kernels.low_two_vectors = kernel_entry<MultiplyStrip<low_rows, 2>, V>;
    } else {
        kernels.panel = kernels.low_panel = kernel_entry<MultiplyStrip<rows, vectors>, V>;
        kernels.two_vectors = kernels.low_two_vectors = kernel_entry<MultiplyStrip<rows, 2>, V>;
    }
    // A tile of one vector waits for each multiply-add to finish, so a lower one would be no faster.
    kernels.one_vector = kernel_entry<MultiplyStrip<rows, (V::width > 1 ? 1 : vectors)>, V>;
    if constexpr (V::width > 1) kernels.lone_row = kernel_entry<MultiplyStrip<1, TileKernels::row_vectors>, V>;
    return kernels;
}

/// Computes a product in tiles. `a` has any strides; b and c have contiguous rows. The panels of b, each as wide as a
/// tile, start `panel_stride` elements apart, so b may be packed or in place.
///
/// Every element of c sums its terms in order, whatever the shape of its tile, so cutting c changes no bits.
NABLA_LAZY NABLA_NOINLINE void multiply_tiles(const TileKernels& kernels, const UntypedProduct& product,
                                              Index panel_stride) {
    const Index height = product.c.rows, width = product.c.columns;
    const Index lanes = kernels.tiling.width, panel_width = kernels.tiling.panel_width();
    if (panel_stride == not_packed) panel_stride = panel_width;
    const bool panels_adjoin = panel_stride == panel_width;
    if (height == 1 && panels_adjoin && kernels.lone_row) {
        for (Index column = 0; column < width; column += TileKernels::row_vectors * lanes) {
            const TileStrip strip{0, 1, column, width, column, 0};
            (width - column > lanes ? kernels.lone_row : kernels.one_vector)(&product, &strip);
        }
        return;
    }

    // A last panel with fewer vectors than the others is covered by a tile of one vector, one of two, or both.
    Index rest = width & (panel_width - 1); // the width of a panel is a power of two
    if (rest > panel_width - lanes) rest = 0;
    const Index edge = width - rest, edge_in_b = panels_adjoin ? edge : edge / panel_width * panel_stride;
    const Index in_one_vector = rest <= lanes ? rest : rest > 2 * lanes ? lanes : 0, middle = edge + in_one_vector;
    constexpr Index low_rows = TileKernels::low_rows;
    for (Index row = 0, rows = 0; row < height; row += rows) {
        // The last two strips share what would leave one of them half empty.
        const Index left = height - row;
        rows =
            left <= 2 * low_rows && left > kernels.tiling.rows ? low_rows : std::min<Index>(left, kernels.tiling.rows);
        const auto multiply = [&](TileKernels::Kernel kernel, Index column, Index end, Index in_b) {
            const TileStrip strip{row, rows, column, end, in_b, panel_stride};
            kernel(&product, &strip);
        };
        if (edge > 0) multiply(rows > low_rows ? kernels.panel : kernels.low_panel, 0, edge, 0);
        if (middle > edge) multiply(kernels.one_vector, edge, middle, edge_in_b);
        if (width > middle)
            multiply(rows > low_rows ? kernels.two_vectors : kernels.low_two_vectors, middle, width,
                     edge_in_b + in_one_vector);
    }
}

} // namespace nabla::detail::NABLA_ISA
