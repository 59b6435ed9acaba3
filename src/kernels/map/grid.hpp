// Walks several strided arrays of one shape together.
#pragma once

#include "../../core/dtype.hpp"
#include "../../core/parallel.hpp"
#include "../../core/shape.hpp"

namespace nabla::detail {

/// An array in someone else's memory. Strides count elements, and may be zero or negative.
struct View {
    char* data;
    DType dtype;
    const Index* strides;
};

/// A rectangle of one array. Strides count elements.
struct Tile {
    char* data;
    Index row_stride;
    Index column_stride;

    template <class T>
    T* row(Index number) const {
        return reinterpret_cast<T*>(data) + number * row_stride;
    }

    /// The part of it whose corner is this element.
    NABLA_NOINLINE Tile starting_at(Index first_row, Index first_column, DType dtype) const {
        return {data + (first_row * row_stride + first_column * column_stride) * size_of(dtype), row_stride,
                column_stride};
    }
};

/// The loop nest over up to four arrays, with axes of extent 1 dropped and neighbours merged wherever every array
/// allows it. Axis 0 is the innermost (the columns), axis 1 the rows.
class Grid {
public:
    static constexpr int max_arrays = 4;

    /// The shape must not be empty.
    NABLA_NOINLINE Grid(const Shape& shape, const View* views, int count) : count_(count) {
        for (int axis = shape.rank() - 1; axis >= 0; --axis) {
            const Index extent = shape.begin()[axis];
            if (extent == 1) continue;
            bool merges = rank_ > 0;
            for (int i = 0; merges && i < count; ++i)
                merges = views[i].strides[axis] == axes_[rank_ - 1].strides[i] * axes_[rank_ - 1].extent;
            if (!merges) {
                for (int i = 0; i < count; ++i) axes_[rank_].strides[i] = views[i].strides[axis];
                ++rank_;
            }
            axes_[rank_ - 1].extent *= extent;
        }
        rank_ = std::max(rank_, 2);
        for (int i = 0; i < count; ++i) {
            data_[i] = views[i].data;
            element_sizes_[i] = size_of(views[i].dtype);
        }
    }

    Index columns() const { return axes_[0].extent; }
    Index rows() const { return axes_[1].extent; }
    Index column_stride(int array) const { return axes_[0].strides[array]; }
    Index row_stride(int array) const { return axes_[1].strides[array]; }

    /// If `array` is contiguous along another axis than the columns, makes that axis the rows and returns true.
    bool face_transposed(int array) {
        if (std::abs(column_stride(array)) <= 1) return false;
        for (int axis = 1; axis < rank_; ++axis) {
            if (axes_[axis].strides[array] != 1) continue;
            std::swap(axes_[1], axes_[axis]);
            return true;
        }
        return false;
    }

    /// Sets the largest tile, and returns how many tiles there are.
    NABLA_NOINLINE Index cut(Index tile_rows, Index tile_columns) {
        axes_[0].step = std::min(tile_columns, columns());
        axes_[1].step = std::min(tile_rows, rows());
        Index tiles = 1;
        for (int axis = 0; axis < rank_; ++axis) tiles *= axes_[axis].steps();
        return tiles;
    }

    Index tile_size() const { return axes_[0].step * axes_[1].step; }

    /// Takes one Tile for each array, and their rows and columns.
    using Visitor = Callback<const Tile*, Index, Index>;

    /// Visits tiles `begin` up to `end`.
    NABLA_NOINLINE void walk(Index begin, Index end, Visitor visit) const {
        Index position[max_rank] = {};
        Index offsets[max_arrays] = {};
        const auto move = [&](int axis, Index distance) {
            position[axis] += distance;
            for (int i = 0; i < max_arrays; ++i) offsets[i] += distance * axes_[axis].strides[i];
        };
        Index rest = begin;
        for (int axis = 0; rest > 0; rest /= axes_[axis++].steps())
            move(axis, rest % axes_[axis].steps() * axes_[axis].step);

        for (Index tile = begin; tile < end; ++tile) {
            Tile tiles[max_arrays] = {};
            for (int i = 0; i < count_; ++i)
                tiles[i] = {data_[i] + offsets[i] * element_sizes_[i], axes_[1].strides[i], axes_[0].strides[i]};
            visit(tiles, std::min(axes_[1].step, rows() - position[1]),
                  std::min(axes_[0].step, columns() - position[0]));
            // Count up like an odometer.
            int axis = 0;
            for (; axis < rank_ && position[axis] + axes_[axis].step >= axes_[axis].extent; ++axis)
                move(axis, -position[axis]);
            if (axis < rank_) move(axis, axes_[axis].step);
        }
    }

    /// Cuts and walks all of the grid, on several threads if it is large.
    NABLA_NOINLINE void for_tiles(Index tile_rows, Index tile_columns, Visitor visit) {
        const Index tiles = cut(tile_rows, tile_columns);
        parallel_ranges(tiles, tile_size(), [&](Index begin, Index end) { walk(begin, end, visit); });
    }

private:
    struct LoopAxis {
        Index extent = 1;
        Index step = 1;
        Index strides[max_arrays] = {};
        Index steps() const { return step == 1 ? extent : divide_up(extent, step); }
    };

    LoopAxis axes_[max_rank];
    char* data_[max_arrays] = {};
    Index element_sizes_[max_arrays] = {};
    int rank_ = 0;
    int count_;
};

} // namespace nabla::detail
