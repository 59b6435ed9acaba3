// Kernels that go where indices say: gather, scatter and sort.
#pragma once

#include "../../core/memory.hpp"
#include "../simd/dispatch.hpp"
#include "copy.hpp"

namespace nabla::detail {

/// Three arrays walked in the shape of the indices, which are I64 and in range. `indexed` has stride 0 along the
/// axis that they index, and `axis_stride` instead.
struct IndexedArrays {
    Shape shape;
    View plain;
    View indices;
    View indexed;
    Index axis_stride;
};

namespace NABLA_ISA {

/// Calls `function(plain element, indexed element)` for all of a tile.
template <class T, class Function>
NABLA_INLINE void for_indexed(const Tile* tiles, Index rows, Index columns, Index axis_stride,
                              const Function& function) {
    const Index plain_step = tiles[0].column_stride;
    const Index index_step = tiles[1].column_stride;
    const Index indexed_step = tiles[2].column_stride;
    for (Index row = 0; row < rows; ++row) {
        T* const plain = tiles[0].row<T>(row);
        const Index* const indices = tiles[1].row<Index>(row);
        T* const indexed = tiles[2].row<T>(row);
        for (Index i = 0; i < columns; ++i)
            function(plain[i * plain_step], indexed[i * indexed_step + indices[i * index_step] * axis_stride]);
    }
}

template <class T>
void gather_tile(const Tile* tiles, Index rows, Index columns, Index axis_stride) {
    if (tiles[1].column_stride != 0)
        return for_indexed<T>(tiles, rows, columns, axis_stride, [](T& to, const T& from) { to = from; });
    for (Index row = 0; row < rows; ++row) { // one index picks a whole row
        T* const from = tiles[2].row<T>(row) + *tiles[1].row<Index>(row) * axis_stride;
        copy_tile<T, T>({reinterpret_cast<char*>(tiles[0].row<T>(row)), 0, tiles[0].column_stride},
                        {reinterpret_cast<char*>(from), 0, tiles[2].column_stride}, 1, columns);
    }
}

NABLA_LAZY void gather_elements(const IndexedArrays& arrays) {
    if (arrays.shape.numel() == 0) return;
    const View views[] = {arrays.plain, arrays.indices, arrays.indexed};
    const auto gather = with_type(arrays.plain.dtype, [](auto type) { return &gather_tile<RawElement<sizeof type>>; });
    Grid grid(arrays.shape, views, 3);
    constexpr Index tile_size = work_per_task / 4;
    grid.for_tiles(divide_up(tile_size, grid.columns()), tile_size, [&](const Tile* tiles, Index rows, Index columns) {
        gather(tiles, rows, columns, arrays.axis_stride);
    });
}

/// Adds contiguous rows, each of which has one index, as the gradient of an embedding does.
struct ScatterRowsKernel {
    template <class V>
    NABLA_INLINE static void run(const Tile* tiles, Index rows, Index columns, Index axis_stride) {
        using T = typename V::Element;
        for (Index row = 0; row < rows; ++row) {
            const T* const values = tiles[0].row<T>(row);
            T* const totals = tiles[2].row<T>(row) + *tiles[1].row<Index>(row) * axis_stride;
            for_vectors<V>(columns, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                span.store(totals + i, span.load(totals + i) + span.load(values + i));
            });
        }
    }
};

/// On one thread, since indices may repeat.
template <class T>
void scatter_add_elements(const IndexedArrays& arrays) {
    if (arrays.shape.numel() == 0) return;
    const View views[] = {arrays.plain, arrays.indices, arrays.indexed};
    Grid grid(arrays.shape, views, 3);
    grid.walk(0, grid.cut(grid.rows(), grid.columns()), [&](const Tile* tiles, Index rows, Index columns) {
        if (columns >= 8 && tiles[0].column_stride == 1 && tiles[1].column_stride == 0 && tiles[2].column_stride == 1)
            return simd_call<ScatterRowsKernel, T>(tiles, rows, columns, arrays.axis_stride);
        for_indexed<T>(tiles, rows, columns, arrays.axis_stride,
                       [](const T& value, T& total) { total = (Lane<T>(total) + value).value; });
    });
}

/// An element on its way through a sort. Its key is an integer that orders as the element does, so that one copy of
/// std::sort serves every dtype and both directions.
struct SortEntry {
    std::uint64_t key;
    Index position;
};

/// The key for the bits of an I64 or an F64. NaN is the greatest, and the two zeros are equal.
inline std::uint64_t sort_key(std::uint64_t bits, bool is_real) {
    constexpr std::uint64_t sign = std::uint64_t{1} << 63;
    if (!is_real) return bits ^ sign;
    const std::uint64_t magnitude = bits & ~sign;
    if (magnitude > infinity_bits<double>()) return ~std::uint64_t{0};
    return bits == magnitude ? sign + magnitude : sign - magnitude;
}

/// Writes, for each contiguous row, the positions of its first `kept` elements in sorted order. NaN is the greatest,
/// and equal elements keep their order.
NABLA_LAZY NABLA_NOINLINE void sort_rows(const View& x, Index* positions, Index rows, Index length, Index kept,
                                         bool descending) {
    const auto precedes = [](const SortEntry& a, const SortEntry& b) {
        return a.key != b.key ? a.key < b.key : a.position < b.position;
    };
    const Index rows_per_task = divide_up(work_per_task / 32, length);
    const Team team(divide_up(rows, rows_per_task), work_per_task);
    // To keep a few of a long row, it is read a stretch at a time, behind the best that came before.
    const Index capacity = kept < length / 32 ? std::min(length, std::max<Index>(32 * kept, 4096)) : length;
    const Workspace<SortEntry> scratch(team.size() * capacity);
    const TileCopy read = tile_reader(is_float(x.dtype) ? DType::F64 : DType::I64, x.dtype);
    team.run([&](Index task, int worker) {
        SortEntry* const entries = &scratch[worker * capacity];
        for (Index row = task * rows_per_task; row < std::min(rows, (task + 1) * rows_per_task); ++row) {
            for (Index done = 0, held = 0; done < length; held = kept) {
                const Index count = std::min(capacity - held, length - done);
                read({reinterpret_cast<char*>(&entries[held].key), 0, sizeof(SortEntry) / 8},
                     {x.data + (row * length + done) * size_of(x.dtype), 0, 1}, 1, count);
                for (Index i = 0; i < count; ++i, ++held) {
                    const std::uint64_t key = sort_key(bit_cast<std::uint64_t>(entries[held].key), is_float(x.dtype));
                    entries[held] = {descending ? ~key : key, done++};
                }
                if (kept < length / 8) std::partial_sort(entries, entries + kept, entries + held, precedes);
                else std::sort(entries, entries + held, precedes);
            }
            for (Index i = 0; i < kept; ++i) positions[row * kept + i] = entries[i].position;
        }
    });
}

} // namespace NABLA_ISA
} // namespace nabla::detail
