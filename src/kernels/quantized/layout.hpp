// How a quantized matrix lies in memory. Each weight is a small integer, its code, times the scale of its group.
//
// Rows come in panels of 16, and the last panel has those that are left. The columns of a row come in groups of 32, and
// the last group has those that are left. Nothing is padded or aligned. In a panel of h rows:
//   - `scales` has h values for each group in turn.
//   - A whole group of `codes` is runs of h words of 4 bytes, a word for each row. With 8 bits, a word of run j has the
//     columns from 4j on, as signed bytes. So a vector holds four columns of several rows, which is what the dot
//     product instructions take (simd/bytes.hpp), and no sum across lanes is ever needed.
//   - With 4 bits, a nibble holds the code plus 8. A word of run j has the columns from 8j on in its low nibbles, and
//     those from 8j + 4 on in its high ones.
//   - A last group that is short has h codes for each column in turn. Of two nibbles, the low one comes first.
#pragma once

#include "../../core/half.hpp"

namespace nabla::detail {

struct QuantizedLayout {
    /// Files record it. Any change to the layout needs a new number.
    static constexpr int version = 1;
    static constexpr Index panel_rows = 16, group_columns = 32;

    Index rows, columns;
    int bits; ///< 8 or 4

    Index panels() const { return divide_up(rows, panel_rows); }
    Index groups() const { return divide_up(columns, group_columns); }
    Index code_bytes() const { return bytes_of(rows * columns); }
    Index scale_count() const { return rows * groups(); }

    Index bytes_of(Index codes) const { return bits == 8 ? codes : (codes + 1) / 2; }
    /// Of the panel that has this row, and of the group that starts at this column.
    Index height_at(Index row) const { return std::min(panel_rows, rows - row / panel_rows * panel_rows); }
    Index width_at(Index column) const { return std::min(group_columns, columns - column); }

    /// Where the panel that starts at `row` has the group that starts at `column`.
    Index codes_at(Index row, Index column) const { return bytes_of(row * columns + column * height_at(row)); }
    Index scales_at(Index row, Index column) const { return row * groups() + column / group_columns * height_at(row); }
};

/// A quantized matrix in someone else's memory.
struct QuantizedMatrix : QuantizedLayout {
    const std::uint8_t* codes;
    const BFloat16* scales;

    /// The codes of one row in the group that starts at `column`, followed by zeros if that is short. Returns their
    /// scale.
    NABLA_LAZY float read_group(Index row, Index column, std::int8_t* to) const {
        const int in_panel = static_cast<int>(row % panel_rows);
        const int height = static_cast<int>(height_at(row)), width = static_cast<int>(width_at(column));
        const std::uint8_t* const group = codes + codes_at(row - in_panel, column);
        if (width < group_columns) {
            std::memset(to, 0, group_columns);
            for (int i = 0; i < width; ++i) {
                const int place = i * height + in_panel;
                to[i] =
                    static_cast<std::int8_t>(bits == 8 ? group[place] : (group[place / 2] >> place % 2 * 4 & 15) - 8);
            }
        } else if (bits == 8) {
            for (int run = 0; run < 8; ++run) std::memcpy(to + run * 4, group + (run * height + in_panel) * 4, 4);
        } else {
            for (int half = 0; half < 8; ++half) {
                std::uint32_t word = 0;
                std::memcpy(&word, group + (half / 2 * height + in_panel) * 4, 4);
                // Takes 8 from each of four nibbles: adding 120 carries into no other byte, and the top bit is worth
                // 128.
                word = ((word >> half % 2 * 4 & 0x0F0F0F0FU) + 0x78787878U) ^ 0x80808080U;
                std::memcpy(to + half * 4, &word, 4);
            }
        }
        return scales[scales_at(row - in_panel, column) + in_panel].widened();
    }
};

} // namespace nabla::detail
