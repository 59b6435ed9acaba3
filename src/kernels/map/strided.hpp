// Brings arrays of any strides and dtypes to an elementwise kernel. What the kernel cannot take as it is passes through
// a buffer, a small tile at a time.
#pragma once

#include "copy.hpp"
#include "map.hpp"

namespace nabla::detail::NABLA_ISA {

/// How one array reaches the kernel.
struct MapRoute {
    TileCopy copy{}; ///< to or from the buffer
    bool is_buffered = false;
    bool is_repeated = false; ///< the kernel gets one element for each row
    bool overruns = false;    ///< its rows are copied up to the end of a vector, and the next overwrites the excess
};

/// From this many columns on, it does not pay to write out a second operand that has one number for each row.
NABLA_INLINE Index narrowest_with_column([[maybe_unused]] const MapTask& task) {
#ifdef NABLA_VECTORS
    if (task.is_often_broadcast && task.dtype == DType::F32) return Vec<float>::width; // see MapLoop::with_column
#endif
    return 16;
}

/// Starting a short row costs more than the row, so short rows are joined into one. An input that repeats a row or a
/// column is then written out, which for a row pays only if the same buffer serves many tiles.
inline bool joins_rows(const Grid& grid, const View* views, const MapTask& task, Index capacity) {
    bool joins = has_vectors && grid.columns() <= capacity / 8 && grid.rows() > 1;
    for (int i = 0; i <= task.arity; ++i) {
        if (grid.row_stride(i) == 0)
            joins &= grid.column_stride(i) == 0 || grid.rows() * grid.columns() >= 8 * capacity;
        else if (grid.column_stride(i) == 0)
            joins &= grid.columns() < (i == 2 ? narrowest_with_column(task) : 16) &&
                     views[i].dtype == task.dtype_of(i) && is_float(views[i].dtype);
        else joins &= grid.column_stride(i) == 1 && grid.row_stride(i) == grid.columns();
    }
    return joins;
}

NABLA_LAZY MapRoute route_of(const Grid& grid, const View* views, const MapTask& task, int array, bool joins) {
    const DType given = views[array].dtype, wanted = task.dtype_of(array);
    const bool along_row = grid.column_stride(array) != 0, along_column = grid.row_stride(array) != 0;
    if constexpr (has_vectors)
        if (joins && !along_row && along_column) return {vector_copy<ShortRowsKernel>(given), true, false, true};
    const bool is_repeated = array > 0 && task.arity > 1 && !along_row;
    const bool is_adjacent = grid.column_stride(array) == 1 && (along_column || !joins);
    if (given == wanted && (is_repeated || is_adjacent)) return {{}, false, is_repeated};
    return {array == 0 ? tile_reader(given, wanted) : tile_reader(wanted, given), true, is_repeated};
}

/// `views` holds the output, then the inputs, all with strides for `shape`. The output may be an input.
NABLA_LAZY void map_strided(const MapTask& task, const Shape& shape, const View* views) {
    constexpr Index buffer_bytes = has_vectors ? 4096 : 128; // a microcontroller has little stack
    constexpr Index unit = has_vectors ? 8 : 0;              // elements that a vector, or a few, will hold
    constexpr Index padded_bytes = buffer_bytes + 8 * unit;
    if (shape.numel() == 0) return;
    const int arrays = task.arity + 1;
    Grid grid(shape, views, arrays);
    const Index capacity = buffer_bytes / size_of(task.dtype);
    const bool joins = joins_rows(grid, views, task, capacity);
    MapRoute routes[Grid::max_arrays];
    Index tile_size = work_per_task / 4;
    for (int i = 0; i < arrays; ++i) {
        routes[i] = route_of(grid, views, task, i, joins);
        if (routes[i].is_buffered) tile_size = capacity;
    }
    const Index tile_rows = std::max<Index>(tile_size / grid.columns(), 1);
    const Index tile_count = grid.cut(joins ? tile_rows & -unit : tile_rows, tile_size); // so that tiles stay aligned

    parallel_ranges(tile_count, grid.tile_size() * task.cost, [&](Index begin, Index end) {
        alignas(alignment) char buffers[Grid::max_arrays][padded_bytes];
        struct {
            const char* source = nullptr;
            Index count = 0;
        } buffered[Grid::max_arrays]; // a broadcast input often brings the same tile again

        grid.walk(begin, end, [&](const Tile* tiles, Index rows, Index columns) {
            Index row_strides[Grid::max_arrays] = {routes[0].is_buffered ? columns : tiles[0].row_stride};
            MapRun run{routes[0].is_buffered ? buffers[0] : tiles[0].data, {}, {}, columns, false, rows, row_strides};
            for (int i = 1; i < arrays; ++i) {
                const MapRoute& route = routes[i];
                const Index width = route.is_repeated ? 1 : columns;
                run.inputs[i - 1] = route.is_buffered ? buffers[i] : tiles[i].data;
                run.masks[i - 1] = route.is_repeated ? 0 : -1;
                row_strides[i] = route.is_buffered ? width : tiles[i].row_stride;
                if (!route.is_buffered || (buffered[i].source == tiles[i].data && buffered[i].count >= rows * width))
                    continue;
                route.copy({buffers[i], width, 1}, tiles[i], rows, route.overruns ? (width + unit - 1) & -unit : width);
                buffered[i] = {tiles[i].data, rows * width};
            }
            if (joins) run.count *= std::exchange(run.rows, 1);
            map_rows(task, run);
            if (routes[0].is_buffered) routes[0].copy(tiles[0], {buffers[0], columns, 1}, rows, columns);
        });
    });
}

} // namespace nabla::detail::NABLA_ISA
