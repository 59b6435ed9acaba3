// The kernels of a matrix product, as a table for each dtype and instruction set. Only they are compiled more than
// once: all that decides which of them to call takes the table as an argument. See Van Zee and van de Geijn, "BLIS: A
// Framework for Rapidly Instantiating BLAS Functionality" (2015).
#pragma once

#include "gemv.hpp"
#include "pack.hpp"
#include "streamed.hpp"
#include "tile.hpp"
#include "tiny.hpp"
#include "widen.hpp"

namespace nabla::detail::NABLA_ISA {

/// Tiles and packing can compute any product. The other kernels are faster for some shapes, and may be null.
struct ProductKernels {
    using Kernel = void (*)(const UntypedProduct*);

    TileKernels tiles;
    Index element_size, cache_line;
    void (*pack_panels)(const MatrixView<const Untyped>*, Index panel_width, void* to);
    Kernel dots = nullptr, combine_rows = nullptr, tiny = nullptr;
    Kernel stream_dots = nullptr, stream_rows = nullptr; ///< only for F32; they alone read 16-bit floats in place

    /// Packs `from` at `to`. The view has the strides of the first panel, so it is true only if there is no other.
    /// 16-bit floats become F32.
    NABLA_LAZY NABLA_NOINLINE MatrixView<const Untyped> pack(const MatrixView<const Untyped>& from, Index panel_width,
                                                             UntypedPointer to) const {
        if (!from.data.is_narrow()) pack_panels(&from, panel_width, to.as<void>());
        else if (!has_vectors || from.row_stride != 1 || from.column_stride == 1)
            widen_rows(from, panel_width, to.as<float>());
        else widen_columns(from, panel_width, to.as<float>(), pack_panels);
        return {to, from.rows, from.columns, panel_width, 1};
    }

    /// Fills `to`, whose rows are contiguous, from a matrix whose rows are its columns and lie `stride` apart.
    NABLA_LAZY NABLA_INLINE void transpose(UntypedPointer from, Index stride, const MatrixView<Untyped>& to) const {
        // Packing writes whole vectors, so the last few columns are copied one element at a time.
        const Index rows = to.rows, columns = to.columns, in_vectors = columns & -Index{tiles.tiling.width};
        pack({from, rows, in_vectors, 1, stride}, to.row_stride, to.data);
        for (Index row = 0; row < rows; ++row)
            for (Index column = in_vectors; column < columns; ++column)
                copy_element(from + (column * stride + row), to.data + (row * to.row_stride + column));
    }
};

/// `kernel_entry` for a kernel that waits for memory or is over at once. AVX-512 would only add code there, so a
/// processor that has it runs the copy that the others use.
template <class Kernel, class V, class... Arguments>
void narrow_kernel_entry(Arguments... arguments) {
    if constexpr (sizeof(V) == 64) vector_call<Kernel, typename V::Element>(arguments...);
    else enter_with<Kernel, V>(arguments...);
}

/// Where the widest vectors take one column at a time, narrower ones that take three are faster for that many.
template <class V>
void wide_or_joined_dots(const UntypedProduct* product) {
    if (product->c.columns < 3) kernel_entry<MultiplyDots, V>(product);
    else narrow_kernel_entry<MultiplyDots, V>(product);
}

template <class V, class T = typename V::Element>
constexpr ProductKernels product_kernels_of() {
    ProductKernels kernels{tile_kernels_of<V>(), sizeof(T), cache_line<T>, narrow_kernel_entry<PackPanels, V>};
    // A build with SIMD meets few processors that lack its instructions, and gives those only the tiles.
    if constexpr (V::width > 1 || !has_simd<T>) {
        if constexpr (V::width == 1 || MultiplyDots::joins_columns<V>) kernels.dots = kernel_entry<MultiplyDots, V>;
        else kernels.dots = wide_or_joined_dots<V>;
        kernels.combine_rows = narrow_kernel_entry<CombineRows, V>;
        if constexpr (std::is_same_v<T, float>) {
            kernels.stream_dots = multiply_streamed_dots<V>;
            kernels.stream_rows = narrow_kernel_entry<StreamRows, V>;
        }
    }
    if constexpr (V::width > 1) kernels.tiny = narrow_kernel_entry<MultiplyByTiny, V>;
    return kernels;
}

/// The table stands inside a function, so that files with different flags each have their own (core/flags.hpp).
template <class V>
const ProductKernels* product_kernel_table() {
    static constexpr ProductKernels kernels = product_kernels_of<V>();
    return &kernels;
}

struct GetProductKernels {
    template <class V>
    NABLA_INLINE static const ProductKernels* run() {
        return product_kernel_table<V>();
    }
};

/// The table for this processor.
template <class T>
NABLA_NOINLINE const ProductKernels& product_kernels() {
    return *widest_call<GetProductKernels, T>();
}

// The next three are for callers that do their own blocking. Unlike `gemm` they never allocate, so a task may use them.

template <class T>
NABLA_INLINE void multiply_tiles(const BlockProduct<T>& product, Index panel_stride) {
    const ProductKernels& kernels = product_kernels<T>();
    multiply_tiles(kernels.tiles, untyped(product), panel_stride);
}

/// The rows of `a` are contiguous, and b and c are one contiguous column each.
template <class T>
NABLA_INLINE void multiply_dots(const BlockProduct<T>& product) {
    const ProductKernels& kernels = product_kernels<T>();
    const UntypedProduct work = untyped(product);
    if (kernels.dots) kernels.dots(&work);
    else multiply_tiles(kernels.tiles, work, not_packed);
}

template <class T>
NABLA_NOINLINE MatrixView<const T> pack(const MatrixView<const T>& from, Index panel_width, T* to) {
    return typed<const T>(product_kernels<T>().pack(untyped(from), panel_width, to));
}

} // namespace nabla::detail::NABLA_ISA
