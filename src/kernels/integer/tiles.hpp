// The inner loops of an integer product, and the loops over one task.
#pragma once

#include "finish.hpp"
#include "pack.hpp"

namespace nabla::detail::NABLA_ISA {

inline constexpr int byte_tile_rows = 6;

/// Multiplies packed rows by vectors of a strip. It adds to `sums`, or else overwrites them.
template <int Rows, int Vectors>
struct ByteTile {
    template <class B>
    NABLA_INLINE static void run(const std::uint8_t* left, const std::uint8_t* right, Index steps, std::int32_t* sums,
                                 Index pitch, bool adds) {
        const auto place_of = [&](int i)
                                  NABLA_INLINE_LAMBDA { return sums + i / Vectors * pitch + i % Vectors * B::width; };
        B tile[to_size(Rows * Vectors)];
        NABLA_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) tile[i] = adds ? B::load(place_of(i)) : B(0);
        const std::uint8_t* const end = left + 4 * steps;
        do {
            B columns[to_size(Vectors)];
            NABLA_UNROLL
            for (int j = 0; j < Vectors; ++j) columns[j] = B::load(right + j * 4 * B::width);
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) {
                const B word = B::broadcast(left + i * packed_row_pitch);
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j)
                    tile[i * Vectors + j] = B::dot_part(tile[i * Vectors + j], columns[j], word);
            }
            right += 16 * B::width;
        } while ((left += 4) != end);
        NABLA_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) tile[i].store(place_of(i));
    }
};

/// One block of the results of a product, and the memory of the worker that computes it.
struct ByteTask {
    IntegerProduct product;
    ByteLines left, right;
    Index first_row, rows;
    ColumnRange columns;
    Index block_depth;
    Index pitch; ///< of the rows of `sums`, and the length of the two arrays for columns
    std::uint8_t *packed_rows, *packed_columns;
    std::int32_t *sums, *row_sums, *column_sums, *column_zeros;
};

/// A block of the right factor is packed and stays in the cache, while the rows of the left one pass by, a tile at a
/// time.
struct MultiplyByTiles {
    template <class B>
    NABLA_INLINE static void run(const ByteTask* given) {
        const ByteTask& task = *given;
        const Index depth = task.left.depth, count = task.columns.count;
        const std::int32_t* const zeros =
            column_zeros_of(task.product.right, task.columns, B::dot_offset, task.column_zeros);
        std::fill_n(task.column_sums, task.pitch, 0);
        std::fill_n(task.row_sums, task.rows, 0);
        for (Index start = 0; start < depth; start += task.block_depth) {
            const Index length = std::min(task.block_depth, depth - start);
            const bool is_last = start + length == depth;
            const ByteLines columns = task.right.part(task.columns.first, count, start, length);
            enter_bytes<PackColumns, B>(&columns, task.packed_columns, task.column_sums);
            for (Index row = 0; row < task.rows; row += byte_tile_rows) {
                const ByteLines rows = task.left.part(task.first_row + row,
                                                      std::min<Index>(byte_tile_rows, task.rows - row), start, length);
                enter_bytes<PackRows, B>(&rows, task.packed_rows, task.row_sums + row);
                std::int32_t* const sums = task.sums + (length == depth ? 0 : row * task.pitch);
                multiply_rows<B>(task, rows.lines, divide_up(length, 4) * B::parts, sums, start > 0);
                const RawSums raw{task.first_row + row, rows.lines,       sums, task.pitch,
                                  task.row_sums + row,  task.column_sums, 0,    zeros};
                if (is_last) enter_bytes<FinishSums, B>(&task.product, &task.columns, &raw);
            }
        }
    }

private:
    template <class B>
    NABLA_INLINE static void multiply_rows(const ByteTask& task, Index rows, Index steps, std::int32_t* sums,
                                           bool adds) {
        constexpr int strip = 4 * B::width, vectors = B::registers / 8;
        const Index count = task.columns.count;
        const auto multiply = [&](auto tile, Index row, Index column) NABLA_INLINE_LAMBDA {
            const std::uint8_t* const left = task.packed_rows + row * packed_row_pitch;
            const std::uint8_t* const right =
                task.packed_columns + 4 * (column / strip * strip * steps + column % strip);
            enter_bytes<decltype(tile), B>(left, right, steps, sums + row * task.pitch + column, task.pitch, adds);
        };
        if (rows == byte_tile_rows) {
            Index column = 0;
            for (; count - column > vectors / 2 * B::width; column += vectors * B::width)
                multiply(ByteTile<byte_tile_rows, vectors>(), 0, column);
            for (; column < count; column += B::width) multiply(ByteTile<byte_tile_rows, 1>(), 0, column);
            return;
        }
        for (Index column = 0; column < count; column += strip) {
            for (Index row = 0; row + 1 < rows; row += 2) multiply(ByteTile<2, 4>(), row, column);
            if (rows % 2 == 1) multiply(ByteTile<1, 4>(), rows - 1, column);
        }
    }
};

/// For a few rows, where both factors are contiguous along the depth. Packing would take longer than the products.
struct MultiplyByDots {
    template <class B>
    NABLA_INLINE static void run(const ByteTask* given) {
        const ByteTask& task = *given;
        const Index depth = task.left.depth, count = task.columns.count;
        const ByteLines rows = task.left.part(task.first_row, task.rows, 0, depth);
        const ByteLines columns = task.right.part(task.columns.first, count, 0, depth);
        std::fill_n(task.row_sums, task.rows, 0);
        enter_bytes<PackRows, B>(&rows, static_cast<std::uint8_t*>(nullptr), task.row_sums);
        for (Index first = 0; first < count; first += B::width)
            for (Index row = 0; row < task.rows; ++row) {
                B sums[2][to_size(std::max(B::width, together))];
                for (Index lane = 0; lane < B::width; lane += together) {
                    if (first + lane < count) dots<B>(rows, row, columns, first + lane, sums[0] + lane, sums[1] + lane);
                    else
                        for (int i = 0; i < together; ++i) sums[0][lane + i] = sums[1][lane + i] = B(0);
                }
                for (int kind = 0; kind < (row == 0 ? 2 : 1); ++kind) {
                    B::transpose(sums[kind]);
                    B total(0);
                    NABLA_UNROLL
                    for (int i = 0; i < B::width; ++i) total = total + sums[kind][i];
                    total.store((kind == 0 ? task.sums + row * task.pitch : task.column_sums) + first);
                }
            }
        const RawSums raw{task.first_row,
                          task.rows,
                          task.sums,
                          task.pitch,
                          task.row_sums,
                          task.column_sums,
                          0,
                          column_zeros_of(task.product.right, task.columns, B::dot_offset, task.column_zeros)};
        enter_bytes<FinishSums, B>(&task.product, &task.columns, &raw);
    }

private:
    static constexpr int together = 4;

    /// The depth is at least a vector. The last vector ends with it, and leaves out what the one before has counted.
    template <class B>
    NABLA_INLINE static void dots(const ByteLines& rows, Index row, const ByteLines& columns, Index first, B* products,
                                  B* sums) {
        constexpr Index bytes = 4 * B::width;
        const std::uint8_t *const left = rows.data + row * rows.line_stride, *right[together];
        const B left_flips = rows.flips<B>(), right_flips = columns.flips<B>();
        const Index ahead = together * columns.line_stride, last = rows.depth - bytes;
        B totals[2][together];
        NABLA_UNROLL
        for (int i = 0; i < together; ++i) {
            right[i] = columns.data + std::min(first + i, columns.lines - 1) * columns.line_stride;
            totals[0][i] = totals[1][i] = B(0);
        }
        const auto add = [&](Index k, const B& mask) NABLA_INLINE_LAMBDA {
            const B words = (B::load(left + k) ^ left_flips) & mask, ones = B(byte_ones) & mask;
            NABLA_UNROLL
            for (int i = 0; i < together; ++i) {
                prefetch(right[i] + k, ahead);
                const B column = B::load(right[i] + k) ^ right_flips;
                totals[0][i] = B::dot(totals[0][i], column, words);
                totals[1][i] = B::dot(totals[1][i], column, ones);
            }
        };
        Index k = 0;
        for (; k <= last; k += bytes) add(k, B(-1));
        if (k < rows.depth) add(last, first_bytes<B>(k - last) ^ B(-1));
        NABLA_UNROLL
        for (int i = 0; i < together; ++i) {
            products[i] = totals[0][i];
            sums[i] = totals[1][i];
        }
    }
};

} // namespace nabla::detail::NABLA_ISA
