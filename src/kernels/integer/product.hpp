// Exact products of matrices of bytes. This file cuts them into blocks, and hands out the tasks. Integer sums do not
// depend on their order, so every plan and instruction set gives the same bits.
#pragma once

#include "../../core/parallel.hpp"
#include "compact.hpp"
#include "tiles.hpp"

namespace nabla::detail::NABLA_ISA {

/// Given the number of an item in a batch and a copy of the first product, moves that copy's pointers to the item.
using LocateProduct = Callback<Index, IntegerProduct*>;

/// What a plan must know of an instruction set.
struct ByteTraits {
    int strip, parts, offset;

    template <class B>
    NABLA_INLINE static ByteTraits run() {
        return {4 * B::width, B::parts, B::dot_offset};
    }
};

/// How the right factor of a convolution differs from a matrix. ColumnRange explains the pitch and the width.
struct WindowRows {
    const Index* offsets = nullptr;    ///< where each row starts
    const std::uint8_t* end = nullptr; ///< a strip or more beyond the end of every row
    Index pitch = 0, width = 0;
};

struct BytePlan {
    bool uses_dots;
    Index block_depth, row_blocks, column_blocks;
    Index strips;

    NABLA_LAZY BytePlan(const IntegerProduct& product, const ByteTraits& traits, Index count, Index workers)
        : strips(divide_up(product.columns(), traits.strip)) {
        const Index rows = product.rows(), depth = product.depth(), columns = product.columns();
        const MatrixView<const std::uint8_t>& right = product.right.bytes;
        uses_dots =
            rows <= 4 && depth >= traits.strip && product.left.bytes.column_stride == 1 && right.row_stride == 1;

        // With few rows, reading the right factor is most of the work, and that is fastest along its long rows.
        const bool has_long_rows = right.row_stride > 256 && right.column_stride == 1;
        const Index packed_depth = has_long_rows
                                       ? std::clamp<Index>(16 * rows, 32 * Index{traits.parts}, most_packed_depth)
                                       : most_packed_depth;
        const Index depth_blocks = uses_dots ? 1 : divide_up(depth, packed_depth / traits.parts);
        block_depth = uses_dots ? 0 : round_up(divide_up(depth, depth_blocks), 4);

        // A packed block takes at most half of the second-level cache that comes with such vectors.
        const Index block_bytes = Index{traits.strip == 64 ? 256 : 128} << 10;
        const Index block_columns = std::min<Index>(block_bytes / std::max<Index>(block_depth * traits.parts, 1),
                                                    depth_blocks > 1 ? 1024 / traits.parts : 256);
        column_blocks = divide_up(strips, block_columns / traits.strip);
        row_blocks = divide_up(rows, depth_blocks > 1 ? 384 : 3072);

        // Cut the longer side further, until the workers get even shares.
        for (Index tasks = count * row_blocks * column_blocks; tasks < 8 * workers && tasks % workers != 0;
             tasks = count * row_blocks * column_blocks) {
            const bool has_rows_left = rows / row_blocks >= 2 * byte_tile_rows,
                       has_strips_left = column_blocks < strips;
            if (has_rows_left && (!has_strips_left || rows / row_blocks > columns / column_blocks)) ++row_blocks;
            else if (has_strips_left) ++column_blocks;
            else break;
        }
    }
};

/// `multiply_bytes` on the given instructions, for a depth above 0.
NABLA_LAZY void multiply_bytes_as(ByteSet set, const IntegerProduct& first, Index count, LocateProduct locate,
                                  const WindowRows& windows = {}) {
    const ByteTraits traits = byte_call_as<ByteTraits>(set);
    const Index rows = first.rows(), depth = first.depth(), columns = first.columns();
    // Packing a byte takes about as long as eight products with it.
    const double work = static_cast<double>(count * (rows + 8) * columns) * static_cast<double>(depth + 32) / 32;
    const Index workers = work < 2 * work_per_task ? 1 : Team::most_workers();
    const BytePlan plan(first, traits, count, workers);
    const Index blocks = plan.row_blocks * plan.column_blocks, tiles = divide_up(rows, byte_tile_rows);
    const Team team(count * blocks, workers == 1 ? 0 : 2 * work_per_task);

    // Each worker's arrays, in words and in whole cache lines.
    const Index most_rows = std::min(rows, divide_up(tiles, plan.row_blocks) * byte_tile_rows);
    const Index most_columns = divide_up(plan.strips, plan.column_blocks) * traits.strip,
                pitch = round_up(most_columns, 16) + 16;
    const Index tile_rows = std::min<Index>(rows, byte_tile_rows);
    const Index left_words = tile_rows * packed_row_pitch / 4,
                right_words = plan.block_depth * traits.parts * most_columns / 4;
    const Index sum_words = (plan.block_depth < depth ? most_rows : tile_rows) * pitch;
    const Index words = round_up(left_words + sum_words + 2 * pitch + right_words + most_rows, 16);
    const Workspace<std::int32_t> memory(team.size() * words);

    team.run([&](Index number, int worker) {
        ByteTask task;
        task.product = first;
        locate(number / blocks, &task.product);
        const ByteFactor &left = task.product.left, &right = task.product.right;
        task.left = ByteLines::of(left.bytes, left.flip_for(0));
        task.right = ByteLines::of(right.bytes.transposed(), right.flip_for(traits.offset));
        task.right.depth_offsets = windows.offsets;
        if (windows.offsets) task.right.end = windows.end;

        const auto row_of = [&](Index block) {
            return std::min(rows, tiles * block / plan.row_blocks * byte_tile_rows);
        };
        const auto column_of = [&](Index block) {
            return std::min(columns, plan.strips * block / plan.column_blocks * traits.strip);
        };
        const Index down = number % blocks / plan.column_blocks, across = number % plan.column_blocks;
        task.first_row = row_of(down);
        task.rows = row_of(down + 1) - task.first_row;
        task.columns = ColumnRange::in_lines(column_of(across), column_of(across + 1), windows.pitch, windows.width);
        task.block_depth = plan.block_depth;
        task.pitch = pitch;

        std::int32_t* next = memory.data() + worker * words;
        const auto take = [&](Index length) { return std::exchange(next, next + length); };
        task.packed_rows = reinterpret_cast<std::uint8_t*>(take(left_words));
        task.sums = take(sum_words);
        task.column_sums = take(pitch);
        task.column_zeros = take(pitch);
        task.packed_columns = reinterpret_cast<std::uint8_t*>(take(right_words));
        task.row_sums = take(most_rows);
        if (plan.uses_dots) byte_call_as<MultiplyByDots>(set, &std::as_const(task));
        else byte_call_as<MultiplyByTiles>(set, &std::as_const(task));
    });
}

/// The vectors run along the rows of the result, so one column is better computed as one row.
NABLA_LAZY IntegerProduct as_one_row(const IntegerProduct& product) {
    const IntegerOutput& output = product.output;
    return {product.right.transposed(),
            product.left.transposed(),
            {output.data, product.rows(), output.bias.transposed(), output.scale.transposed(), output.range}};
}

/// `count` products of the shape of `first`, which has at least one result. Each result is contiguous.
NABLA_LAZY void multiply_bytes(const IntegerProduct& first, Index count, LocateProduct locate) {
    const Index results = first.rows() * first.columns();
    if constexpr (!is_compact) {
        if (first.depth() > 256 / results) {
            if (first.columns() > 1 || first.rows() == 1)
                return multiply_bytes_as(best_byte_set(), first, count, locate);
            return multiply_bytes_as(best_byte_set(), as_one_row(first), count, [&](Index item, IntegerProduct* row) {
                IntegerProduct column = first;
                locate(item, &column);
                *row = as_one_row(column);
            });
        }
    }
    parallel_ranges(count, 4 * results * (first.depth() + 4), [&](Index begin, Index end) {
        for (Index item = begin; item < end; ++item) {
            IntegerProduct product = first;
            locate(item, &product);
            multiply_bytes_compactly(product);
        }
    });
}

} // namespace nabla::detail::NABLA_ISA
