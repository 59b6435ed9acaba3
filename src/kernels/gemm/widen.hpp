// Packing for F16 and BF16, which widens them to F32 on the way. So the tiles need no copy for each format.
#pragma once

#include "../map/convert.hpp"
#include "block.hpp"

namespace nabla::detail::NABLA_ISA {

/// Widens `count` 16-bit floats that are `step` apart.
NABLA_LAZY NABLA_NOINLINE void widen_line(UntypedPointer from, TileIndex step, TileIndex count, float* to) {
    const LineKernel widen = from.dtype() == DType::BF16 ? convert_line<float, BFloat16> : convert_line<float, Half>;
    widen(to, 1, from.as<void>(), step, count);
}

/// `count` contiguous elements as T: where they lie or, if they are narrow, in `buffer`.
template <class T>
NABLA_INLINE const T* read_line(UntypedPointer from, [[maybe_unused]] Index count, [[maybe_unused]] T* buffer) {
    if constexpr (std::is_same_v<T, float>)
        if (from.is_narrow()) {
            widen_line(from, 1, static_cast<TileIndex>(count), buffer);
            return buffer;
        }
    return from.as<T>();
}

/// `V::load` of `count` F16 or BF16 elements. One copy of the code serves both, since a part of a vector takes much.
template <class V>
NABLA_INLINE V load_narrow(const void* from, DType dtype, Index count = V::width) {
    std::uint16_t padded[to_size(V::width)];
    if (count < V::width) {
        std::memset(padded, 0, sizeof padded);
        copy_fewer_than<V::width>(padded, static_cast<const std::uint16_t*>(from), count);
        from = padded;
    }
    if (dtype == DType::F16) return V::load(static_cast<const Half*>(from));
    return V::load(static_cast<const BFloat16*>(from));
}

/// `PackPanels` for 16-bit floats in contiguous rows.
struct WidenRows {
    template <class V>
    NABLA_INLINE static void run(const MatrixView<const Untyped>* matrix, Index panel_width, float* to) {
        const MatrixView<const Half> from = typed<const Half>(*matrix);
        const DType dtype = matrix->data.dtype();
        // Rows are short, and the hardware cannot foresee the jump to the next. Below a low block lies the next block.
        const Index ahead = std::min<Index>(from.rows, 16) * from.row_stride;
        for (Index row = 0; row < from.rows; ++row) {
            Index in_to = row * panel_width;
            for (Index first = 0; first < from.columns; first += panel_width, in_to += from.rows * panel_width) {
                const Half* const source = &from(row, first);
                float* const target = to + in_to;
                const Index count = std::min(panel_width, from.columns - first);
                Index j = 0;
                const auto widen_pairs = [&](const auto* stored) NABLA_INLINE_LAMBDA {
                    for (; j + 2 * V::width <= count; j += 2 * V::width) {
                        prefetch_far(stored, ahead + j);
                        V::load(stored + j).store(target + j);
                        V::load(stored + j + V::width).store(target + j + V::width);
                    }
                };
                if (dtype == DType::F16) widen_pairs(source);
                else widen_pairs(reinterpret_cast<const BFloat16*>(source));
                for (; j < count; j += V::width) {
                    // A whole vector that overlaps the one before is quicker to load than a part of one.
                    const Index at = std::clamp<Index>(count - V::width, 0, j);
                    load_narrow<V>(source + at, dtype, count - at).store(target + at);
                }
            }
        }
    }
};

/// `WidenRows` for any strides, and any processor.
NABLA_LAZY NABLA_NOINLINE void widen_rows(const MatrixView<const Untyped>& from, Index panel_width, float* to) {
    if constexpr (has_vectors)
        if (from.column_stride == 1 && uses_vectors<float>())
            return vector_call<WidenRows, float>(&from, panel_width, to);
    for (Index first = 0; first < from.columns; first += panel_width)
        for (Index row = 0; row < from.rows; ++row, to += panel_width)
            widen_line(from.data + (row * from.row_stride + first * from.column_stride),
                       static_cast<TileIndex>(from.column_stride),
                       static_cast<TileIndex>(std::min(panel_width, from.columns - first)), to);
}

/// The same for contiguous columns. A few at a time are widened as they lie, and `pack_floats` transposes them.
NABLA_LAZY NABLA_NOINLINE void widen_columns(const MatrixView<const Untyped>& from, Index panel_width, float* to,
                                             void (*pack_floats)(const MatrixView<const Untyped>*, Index, void*)) {
    constexpr Index columns = 16, band = 272;
    alignas(64) float buffer[columns * band];
    for (Index first = 0; first < from.columns; first += panel_width, to += from.rows * panel_width) {
        const Index width = std::min(panel_width, from.columns - first);
        for (Index row = 0; row < from.rows; row += band)
            for (Index column = 0; column < width; column += columns) {
                MatrixView<const Untyped> piece =
                    from.block(row, first + column, std::min(band, from.rows - row), std::min(columns, width - column));
                widen_rows(piece.transposed(), band, buffer);
                piece.data = &buffer[0];
                piece.column_stride = band;
                pack_floats(&piece, panel_width, to + row * panel_width + column);
            }
    }
}

} // namespace nabla::detail::NABLA_ISA
