// Lets the kernel for whole groups of a quantized matrix take those at its edges too.
#pragma once

#include "layout.hpp"

namespace nabla::detail {

/// A group at the edge of a matrix, laid out like a whole one. The codes past the edge are of no account: those columns
/// meet zeros, and the sums of those rows are dropped.
struct PaddedGroup {
    static constexpr int rows = QuantizedLayout::panel_rows, columns = QuantizedLayout::group_columns;

    std::uint8_t codes[rows * columns];
    BFloat16 scales[rows];

    /// The loops have fixed lengths, so that compilers turn them into vector code.
    NABLA_LAZY NABLA_NOINLINE void fill(const QuantizedMatrix& weights, Index row, Index column) {
        const int height = static_cast<int>(weights.height_at(row)), width = static_cast<int>(weights.width_at(column));
        const std::uint8_t* const from = weights.codes + weights.codes_at(row, column);
        std::memset(scales, 0, sizeof scales);
        std::copy_n(weights.scales + weights.scales_at(row, column), height, scales);
        std::uint8_t stored[sizeof codes] = {};
        std::memcpy(stored, from, to_size(weights.bytes_of(height * width)));
        if (width == columns) {
            for (int run = 0; run < weights.bits; ++run)
                std::memcpy(codes + run * 4 * rows, stored + run * 4 * height, 4 * rows);
        } else if (weights.bits == 8) {
            for (int run = 0; run * 4 < width; ++run)
                interleave(run, [&](int i, int lane) { return stored[(run * 4 + i) * height + lane]; });
            std::memset(codes + round_up(width, 4) * rows, 0, to_size((columns - round_up(width, 4)) * rows));
        } else {
            std::uint8_t nibbles[sizeof codes];
            for (int i = 0; i < rows * columns / 2; ++i) {
                nibbles[2 * i] = stored[i] & 15;
                nibbles[2 * i + 1] = stored[i] >> 4;
            }
            for (int run = 0; run < 4; ++run)
                interleave(run, [&](int i, int lane) {
                    const std::uint8_t* const low = nibbles + (run * 8 + i) * height;
                    return static_cast<std::uint8_t>(low[lane] + 16 * (low + 4 * height)[lane]);
                });
        }
    }

private:
    template <class Byte>
    NABLA_INLINE void interleave(int run, const Byte& byte) {
        std::uint8_t* const words = codes + run * 4 * rows;
        for (int lane = 0; lane < rows; ++lane) {
            NABLA_UNROLL
            for (int i = 0; i < 4; ++i) words[4 * lane + i] = byte(i, lane);
        }
    }
};

} // namespace nabla::detail
