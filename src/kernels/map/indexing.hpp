// Kernels that go where indices say: gather and scatter.
#pragma once

#include "../simd/hints.hpp"
#include "copy.hpp"

namespace nabla::detail {

/// The axis that indices choose along.
struct IndexedAxis {
    Index extent;
    Index stride;

    NABLA_INLINE bool holds(Index index) const {
        return static_cast<std::uint64_t>(index) < static_cast<std::uint64_t>(extent);
    }

    /// Makes an index count from the front. False if it is out of range.
    NABLA_INLINE bool resolve(Index& index) const {
        if (holds(index)) return true;
        if (index >= 0 || index < -extent) return false;
        index += extent;
        return true;
    }
};

/// Three arrays walked in the shape of the indices, which is not empty. The indices are I64, and the indexed array has
/// stride 0 along `axis`.
struct IndexedArrays {
    Shape shape;
    View views[3]; ///< the plain array, the indices and the indexed array
    IndexedAxis axis;
};

/// Returns false if it met an index that is out of range. Checking on the way spares a pass over the indices.
using IndexedKernel = bool (*)(const IndexedArrays&);

namespace NABLA_ISA {

/// Calls `function(plain element, indexed element)` for all of a tile.
template <class T, class Function>
NABLA_INLINE bool for_indexed(const Tile* tiles, Index rows, Index columns, IndexedAxis axis,
                              const Function& function) {
    const Index plain_step = tiles[0].column_stride;
    const Index index_step = tiles[1].column_stride;
    const Index indexed_step = tiles[2].column_stride;
    // With fewer instructions for each element, the processor has more loads under way at once.
    const bool is_dense = has_vectors && plain_step == 1 && index_step == 1 && indexed_step == 0 && axis.stride == 1;
    for (Index row = 0; row < rows; ++row) {
        T* const plain = tiles[0].row<T>(row);
        const Index* const indices = tiles[1].row<Index>(row);
        T* const indexed = tiles[2].row<T>(row);
        Index i = 0;
        for (; is_dense && i < columns && axis.holds(indices[i]); ++i) function(plain[i], indexed[indices[i]]);
        for (; i < columns; ++i) {
            Index index = indices[i * index_step];
            if (!axis.resolve(index)) return false;
            function(plain[i * plain_step], indexed[i * indexed_step + index * axis.stride]);
        }
    }
    return true;
}

/// Copies from the indexed array to the plain one, or with `Scatters` the other way.
template <class T, bool Scatters>
bool move_tile(const Tile* tiles, Index rows, Index columns, IndexedAxis axis) {
    const auto move = [](T& plain, T& indexed) { (Scatters ? indexed : plain) = Scatters ? plain : indexed; };
    if (tiles[1].column_stride != 0) return for_indexed<T>(tiles, rows, columns, axis, move);
    // One index picks a whole row. The processor cannot guess where the next rows lie, so it is told.
    constexpr Index rows_ahead = 8, line = cache_line<T>;
    const Tile plain = tiles[0], indices = tiles[1], indexed = tiles[2];
    const Index fetched = has_vectors && indexed.column_stride == 1 ? std::min(columns, 16 * line) : 0;
    for (Index row = 0; row < rows; ++row) {
        const Index later = std::min(row + rows_ahead, rows - 1), coming = *indices.row<Index>(later);
        for (Index i = 0; i < fetched && axis.holds(coming); i += line)
            prefetch(indexed.row<T>(later), coming * axis.stride + i);
        Index index = *indices.row<Index>(row);
        if (!axis.resolve(index)) return false;
        T *const own = plain.row<T>(row), *const picked = indexed.row<T>(row) + index * axis.stride;
        if (columns <= 16) {
            for (Index i = 0; i < columns; ++i) move(own[i * plain.column_stride], picked[i * indexed.column_stride]);
        } else {
            const Tile ends[] = {{reinterpret_cast<char*>(own), 0, plain.column_stride},
                                 {reinterpret_cast<char*>(picked), 0, indexed.column_stride}};
            copy_tile<T>(ends[Scatters], ends[!Scatters], 1, columns);
        }
    }
    return true;
}

using IndexedTileKernel = bool (*)(const Tile* tiles, Index rows, Index columns, IndexedAxis axis);

template <bool Scatters>
IndexedTileKernel tile_mover(DType dtype) {
    return with_type(dtype, [](auto type) { return &move_tile<RawElement<sizeof type>, Scatters>; });
}

NABLA_LAZY bool gather_elements(const IndexedArrays& arrays) {
    const IndexedTileKernel gather = tile_mover<false>(arrays.views[0].dtype);
    Grid grid(arrays.shape, arrays.views, 3);
    // Where each element of a picked row has a cache line of its own, narrow tiles let other rows use those lines.
    const bool is_spread = grid.column_stride(1) == 0 && std::abs(grid.column_stride(2)) > 1;
    const Index width = std::min(grid.columns(), is_spread ? 16 : work_per_task);
    Atomic<bool> is_valid{true};
    grid.for_tiles(work_per_task / width, width, [&](const Tile* tiles, Index rows, Index columns) {
        if (!gather(tiles, rows, columns, arrays.axis)) is_valid.store(false);
    });
    return is_valid.load();
}

/// In order and on one thread, since indices may repeat.
NABLA_LAZY NABLA_NOINLINE bool scatter_tiles(const IndexedArrays& arrays, IndexedTileKernel kernel) {
    Grid grid(arrays.shape, arrays.views, 3);
    bool is_valid = true;
    grid.walk(0, grid.cut(grid.rows(), grid.columns()), [&](const Tile* tiles, Index rows, Index columns) {
        is_valid = is_valid && kernel(tiles, rows, columns, arrays.axis);
    });
    return is_valid;
}

NABLA_LAZY bool scatter_elements(const IndexedArrays& arrays) {
    return scatter_tiles(arrays, tile_mover<true>(arrays.views[0].dtype));
}

/// Adds contiguous rows, each of which has one index, as the gradient of an embedding does.
struct ScatterRowsKernel {
    template <class V>
    NABLA_INLINE static void run(const Tile* tiles, Index rows, Index columns, const IndexedAxis* axis,
                                 bool* is_valid) {
        using T = typename V::Element;
        for (Index row = 0; row < rows; ++row) {
            Index index = *tiles[1].row<Index>(row);
            *is_valid = axis->resolve(index);
            if (!*is_valid) return;
            const T* const values = tiles[0].row<T>(row);
            T* const totals = tiles[2].row<T>(row) + index * axis->stride;
            for_vectors<V>(columns, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                span.store(totals + i, span.load(totals + i) + span.load(values + i));
            });
        }
    }
};

template <class T>
bool scatter_add_elements(const IndexedArrays& arrays) {
    return scatter_tiles(arrays, [](const Tile* tiles, Index rows, Index columns, IndexedAxis axis) {
        if (columns < 8 || tiles[0].column_stride != 1 || tiles[1].column_stride != 0 || tiles[2].column_stride != 1)
            return for_indexed<T>(tiles, rows, columns, axis,
                                  [](const T& value, T& total) { total = (Lane<T>(total) + value).value; });
        bool is_valid = true;
        simd_call<ScatterRowsKernel, T>(tiles, rows, columns, &std::as_const(axis), &is_valid);
        return is_valid;
    });
}

/// The reducer of `product` gives up on a subnormal result, which is then computed again. This one just multiplies.
struct Multiplier {
    template <class V>
    NABLA_INLINE static V combine(const V& a, const V& b) {
        return a * b;
    }
};

template <class Reducer, class T>
bool scatter_reduce_elements(const IndexedArrays& arrays) {
    return scatter_tiles(arrays, [](const Tile* tiles, Index rows, Index columns, IndexedAxis axis) {
        return for_indexed<T>(tiles, rows, columns, axis, [](const T& value, T& total) {
            total = Reducer::combine(Lane<T>(total), Lane<T>(value)).value;
        });
    });
}

} // namespace NABLA_ISA
} // namespace nabla::detail
