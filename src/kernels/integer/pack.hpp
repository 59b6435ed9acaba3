// Copies of the factors in the order in which a tile reads them, and the sums of their rows and columns.
//
// A word is four neighbours along the depth, which is what one lane of a dot product takes. A strip of the right factor
// has as many columns as a vector has bytes, so one word of each makes four vectors. The depth is padded with zeros.
#pragma once

#include "../gemm/block.hpp"
#include "problem.hpp"

namespace nabla::detail::NABLA_ISA {

/// The most bytes in a packed row of the left factor, and the distance between such rows.
inline constexpr Index most_packed_depth = 2048, packed_row_pitch = most_packed_depth + 64;

/// A factor from some element on, with a line for each row of a left factor or each column of a right one.
struct ByteLines {
    const std::uint8_t* data;
    Index lines, depth;
    Index line_stride, depth_stride;
    const Index* depth_offsets; ///< if not null, they take the place of multiples of `depth_stride`
    const std::uint8_t* end;    ///< all below this may be read
    std::uint8_t flip;

    /// `matrix` has a row for each line.
    static ByteLines of(const MatrixView<const std::uint8_t>& matrix, std::uint8_t bits) {
        const Index last = std::max<Index>((matrix.rows - 1) * matrix.row_stride, 0) +
                           std::max<Index>((matrix.columns - 1) * matrix.column_stride, 0);
        return {matrix.data,          matrix.rows, matrix.columns,         matrix.row_stride,
                matrix.column_stride, nullptr,     matrix.data + last + 1, bits};
    }

    ByteLines part(Index line, Index count, Index start, Index length) const {
        const std::uint8_t* const first = data + line * line_stride + (depth_offsets ? 0 : start * depth_stride);
        return {first, count, length, line_stride, depth_stride, depth_offsets ? depth_offsets + start : nullptr,
                end,   flip};
    }

    /// Up to a vector of bytes, flipped. Those beyond `count` are arbitrary.
    template <class B>
    NABLA_INLINE B load(const std::uint8_t* from, Index stride, Index count) const {
        if (stride == 1 && end - from >= 4 * B::width) return B::load(from) ^ flips<B>();
        std::uint8_t gathered[to_size(4 * B::width)];
        B(0).store(gathered);
        for (Index i = 0; i < std::min<Index>(count, 4 * B::width); ++i) gathered[i] = from[i * stride];
        return B::load(gathered) ^ flips<B>();
    }

    template <class B>
    NABLA_INLINE B flips() const {
        return B(static_cast<std::int32_t>(flip * 0x01010101U));
    }
};

/// All bits of the first `count` bytes, which are at most a vector.
template <class B>
NABLA_INLINE B first_bytes(Index count) {
    std::uint8_t bytes[to_size(8 * B::width)];
    B(-1).store(bytes);
    B(0).store(bytes + 4 * B::width);
    return B::load(bytes + 4 * B::width - count);
}

template <class B>
NABLA_INLINE std::int32_t sum_of_lanes(const B& vector) {
    std::uint32_t lanes[to_size(B::width)], sum = 0;
    vector.store(lanes);
    for (const std::uint32_t lane : lanes) sum += lane;
    return static_cast<std::int32_t>(sum);
}

/// A 1 in every byte. A dot product with it sums the other factor.
inline constexpr std::int32_t byte_ones = 0x01010101;

/// Adds to `sums`. With a null `packed` it does only that.
struct PackRows {
    template <class B>
    NABLA_INLINE static void run(const ByteLines* source, std::uint8_t* packed, std::int32_t* sums) {
        constexpr Index bytes = 4 * B::width;
        const ByteLines rows = *source;
        const B last = first_bytes<B>((rows.depth - 1) % bytes + 1);
        for (Index row = 0; row < rows.lines; ++row) {
            const std::uint8_t* const from = rows.data + row * rows.line_stride;
            B sum(0);
            for (Index k = 0; k < rows.depth; k += bytes) {
                B words = rows.load<B>(from + k * rows.depth_stride, rows.depth_stride, rows.depth - k);
                if (k + bytes > rows.depth) words = words & last;
                sum = sum + B::dot(B(0), B(byte_ones), words);
                if (!packed) continue;
                std::uint8_t* const to = packed + row * packed_row_pitch + k * B::parts;
                if constexpr (B::parts == 2) {
                    B even = words.part_of_second(0), odd = words.part_of_second(1);
                    B::zip(even, odd);
                    even.store(to);
                    odd.store(to + bytes);
                } else {
                    words.store(to);
                }
            }
            (ByteLane(sums[row]) + ByteLane(sum_of_lanes(sum))).store(sums + row);
        }
    }
};

/// Packs strip after strip, and adds to `sums`.
struct PackColumns {
    template <class B>
    NABLA_INLINE static void run(const ByteLines* source, std::uint8_t* packed, std::int32_t* sums) {
        constexpr Index strip = 4 * B::width;
        const ByteLines columns = *source;
        const Index strip_bytes = strip * round_up(columns.depth, 4) * B::parts;
        for (Index first = 0; first < columns.lines; first += strip, packed += strip_bytes) {
            if (columns.depth_stride == 1 && columns.line_stride != 1)
                transpose_strip<B>(columns, first, packed, sums + first);
            else interleave_strip<B>(columns, first, packed, sums + first);
        }
    }

private:
    /// Stores one of the four vectors of a word.
    template <class B>
    NABLA_INLINE static void put(const B& words, std::uint8_t* to, B& sum) {
        sum = B::dot(sum, words, B(byte_ones));
        NABLA_UNROLL
        for (int part = 0; part < B::parts; ++part) words.part_of_first(part).store(to + part * 16 * B::width);
    }

    template <class B>
    NABLA_INLINE static void interleave_strip(const ByteLines& columns, Index first, std::uint8_t* to,
                                              std::int32_t* sums) {
        const std::uint8_t* const top = columns.data + first * columns.line_stride;
        B totals[4];
        NABLA_UNROLL
        for (int i = 0; i < 4; ++i) totals[i] = B::load(sums + i * B::width);
        const auto put_word = [&](B* rows) NABLA_INLINE_LAMBDA {
            B::interleave(rows);
            NABLA_UNROLL
            for (int i = 0; i < 4; ++i) put(rows[i], to + i * 4 * B::width, totals[i]);
            to += 16 * B::width * B::parts;
        };
        const auto row_at = [&](Index k) NABLA_INLINE_LAMBDA {
            return top + (columns.depth_offsets ? columns.depth_offsets[k] : k * columns.depth_stride);
        };
        Index k = 0;
        for (const Index end = columns.line_stride == 1 ? columns.depth - 3 : 0; k < end; k += 4) {
            const std::uint8_t* const from[] = {row_at(k), row_at(k + 1), row_at(k + 2), row_at(k + 3)};
            if (columns.end - std::max(from[0], from[3]) < 4 * B::width) break;
            B rows[4];
            NABLA_UNROLL
            for (int i = 0; i < 4; ++i) rows[i] = B::load(from[i]) ^ columns.flips<B>();
            put_word(rows);
        }
        for (; k < columns.depth; k += 4) {
            B rows[4];
            for (int i = 0; i < 4; ++i)
                rows[i] = k + i < columns.depth
                              ? columns.load<B>(row_at(k + i), columns.line_stride, columns.lines - first)
                              : B(0);
            put_word(rows);
        }
        NABLA_UNROLL
        for (int i = 0; i < 4; ++i) totals[i].store(sums + i * B::width);
    }

    /// For columns that are contiguous, and so are words already.
    template <class B>
    NABLA_INLINE static void transpose_strip(const ByteLines& columns, Index first, std::uint8_t* packed,
                                             std::int32_t* sums) {
        constexpr Index bytes = 4 * B::width;
        const B last = first_bytes<B>((columns.depth - 1) % bytes + 1);
        for (Index lane = 0; lane < std::min(bytes, columns.lines - first); lane += B::width) {
            B total = B::load(sums + lane);
            for (Index k = 0; k < columns.depth; k += bytes) {
                B square[to_size(B::width)];
                for (int i = 0; i < B::width; ++i) {
                    const std::uint8_t* const from =
                        columns.data + std::min(first + lane + i, columns.lines - 1) * columns.line_stride + k;
                    prefetch(from, B::width * columns.line_stride);
                    const B words = columns.load<B>(from, 1, columns.depth - k);
                    square[i] = k + bytes > columns.depth ? words & last : words;
                }
                B::transpose(square);
                for (Index i = 0; i < std::min(bytes, columns.depth - k); i += 4)
                    put(square[i / 4], packed + (k + i) * bytes * B::parts + 4 * lane, total);
            }
            total.store(sums + lane);
        }
    }
};

} // namespace nabla::detail::NABLA_ISA
