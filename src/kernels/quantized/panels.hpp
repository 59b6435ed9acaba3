// The inner loops of a quantized product.
//
// One group of a few rows of weights is unpacked into registers, and stays there while all rows of x pass by. The sums
// of floats wait in the cache meanwhile: a group has so many products that loading and storing them costs little. So
// one kernel serves any number of rows of x, reads the weights in the order in which they lie, and needs no packing.
#pragma once

#include "../gemm/block.hpp"
#include "activations.hpp"
#include "padding.hpp"

namespace nabla::detail::NABLA_ISA {

/// Some rows of x, which are called tokens here to tell them from the rows of the weights.
struct TokenBlock {
    /// Each takes 128 bytes of stack, of which a machine without vectors may have little.
    static constexpr Index most_tokens = has_vectors ? 64 : 8;

    Index first, tokens;
    RoundedGroup* groups; ///< the first group of each token, then the second, and so on
};

/// What a dot product on B needs added to the codes of weights.
template <class B>
constexpr int code_offset(int bits) {
    return bits == 4 ? 8 : B::dot_32_offset;
}

struct RoundTokens {
    template <class B>
    NABLA_INLINE static void run(const MatrixView<const float>* matrix, int bits, const TokenBlock* block, Index begin,
                                 Index end) {
        const MatrixView<const float> x = *matrix;
        const Index tokens = block->tokens;
        for (Index token = begin; token < end; ++token) {
            RoundedGroup* const groups = block->groups + (token - block->first);
            for (Index column = 0, i = 0; column < x.columns; column += QuantizedLayout::group_columns, i += tokens)
                round_group<B>(x, token, column, code_offset<B>(bits), groups[i]);
        }
    }
};

/// The kernel takes panels two at a time.
inline constexpr int rows_of_a_pair = 2 * QuantizedLayout::panel_rows;

/// Fills in y for a block of tokens, and for the rows of the weights from `begin`, where a pair starts, to `end`.
template <int Bits>
struct MultiplyCodes {
    template <class B>
    NABLA_INLINE static void run(const QuantizedMatrix* weights, const TokenBlock* block, Index begin, Index end,
                                 const float* bias, float* y) {
        using V = typename B::Floats;
        const Index rows = weights->rows, tokens = block->tokens;
        // Few tokens wait for memory, which serves eight streams faster than two. So their passes have four pairs.
        const Index most_pairs = tokens <= std::min<Index>(4, TokenBlock::most_tokens / 4) ? 4 : 1;
        for (Index row = begin, height = 0; row < end; row += height) {
            const Index pairs_left = divide_up(end - row, rows_of_a_pair);
            const Index pairs = std::min(most_pairs, pairs_left > most_pairs ? (pairs_left + 1) / 2 : pairs_left);
            height = std::min(pairs * rows_of_a_pair, end - row);
            alignas(64) float totals[TokenBlock::most_tokens * rows_of_a_pair]; // by pair, then token, then row
            // Without `opaque` this becomes a call of memset, which one token would notice.
            for (Index i = 0; i < pairs * tokens * rows_of_a_pair; i += V::width) V(0).store(totals + opaque(i));
            add_groups<B>(*weights, row, height, row == begin, row + height == end, block->groups, tokens, totals);
            for (Index token = 0; token < tokens; ++token) {
                float* const to = y + (block->first + token) * rows + row;
                for_vectors_compactly<V>(height, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                    const V total =
                        V::load(totals + (i / rows_of_a_pair * tokens + token) * rows_of_a_pair + i % rows_of_a_pair);
                    span.store(to + i, bias ? total + span.load(bias + row + i) : total);
                });
            }
        }
    }

private:
    static constexpr int panel_rows = QuantizedLayout::panel_rows, group_columns = QuantizedLayout::group_columns;
    static constexpr int run_bytes = 4 * panel_rows, group_bytes = Bits * run_bytes;
    /// By how many groups the prefetches lead the reads.
    static constexpr Index lookahead = 1024 / group_bytes;

    struct Group {
        const std::uint8_t* codes;
        const BFloat16* scales;
    };

    /// One pass. Memory that belongs to another task is not prefetched, since another core may be about to read it.
    template <class B>
    NABLA_INLINE static void add_groups(const QuantizedMatrix& weights, Index row, Index height, bool is_first,
                                        bool is_last, const RoundedGroup* x, Index tokens, float* totals) {
        const Index groups = weights.groups(), whole_groups = weights.columns / group_columns;
        const Index panel_bytes = weights.columns * (group_bytes / group_columns);
        const Group first{weights.codes + row / panel_rows * panel_bytes, weights.scales + row * groups};
        const Index panels = divide_up(height, panel_rows), ahead = std::min(groups, lookahead);
        for (Index group = 0, fetched = is_first ? 0 : ahead; group < groups; ++group, x += tokens) {
            for (; fetched <= group + ahead && (fetched < groups || !is_last); ++fetched) {
                // At the end of its panel, a stream goes on in the next pass.
                const Index skipped = fetched < groups ? 0 : panels;
                const Index wanted = fetched < groups ? fetched : fetched - groups;
                for (Index panel = skipped; panel < skipped + panels; ++panel) {
                    prefetch(first.scales, (panel * groups + wanted) * panel_rows);
                    NABLA_UNROLL
                    for (int line = 0; line < group_bytes; line += 64)
                        prefetch(first.codes, panel * panel_bytes + wanted * group_bytes + line);
                }
            }
            Group next{first.codes + group * group_bytes, first.scales + group * panel_rows};
            for (Index done = 0; done < height; done += rows_of_a_pair) {
                Group pair[2];
                PaddedGroup padded[2];
                NABLA_UNROLL
                for (int i = 0; i < 2; ++i) {
                    if (group < whole_groups && height - done >= (i + 1) * panel_rows) {
                        pair[i] = next;
                        next = {next.codes + panel_bytes, next.scales + groups * panel_rows};
                    } else if (i == 0 || height - done > panel_rows) {
                        padded[i].fill(weights, row + done + i * panel_rows, group * group_columns);
                        pair[i] = {padded[i].codes, padded[i].scales};
                    } else {
                        pair[i] = pair[0]; // there is no second, and these sums are dropped
                    }
                }
                add_pair<B>(pair, height - done, x, tokens, totals + done * tokens);
            }
        }
    }

    template <class B>
    NABLA_INLINE static void add_pair(const Group* pair, Index rows, const RoundedGroup* x, Index tokens,
                                      float* totals) {
        // Two vectors of rows share the loads of x, where there are registers for both.
        constexpr int vectors = B::registers / 16;
        if constexpr (B::width == panel_rows) {
            add_group<B, 2>(pair[0], pair[1], 0, x, tokens, totals);
        } else {
            NABLA_UNROLL
            for (int i = 0; i < 2; ++i)
                for (int lane = 0; lane < std::min<Index>(panel_rows, rows - i * panel_rows);
                     lane += vectors * B::width)
                    add_group<B, vectors>(pair[i], pair[i], lane, x, tokens, totals + i * panel_rows + lane);
        }
    }

    /// A second vector has the next rows, which are in the `second` panel if one vector spans the `first`.
    template <class B, int Vectors>
    NABLA_INLINE static void add_group(Group first, Group second, int first_lane, const RoundedGroup* x, Index tokens,
                                       float* totals) {
        using V = typename B::Floats;
        B unpacked[to_size(Vectors)][8];
        V row_scales[to_size(Vectors)];
        NABLA_UNROLL
        for (int i = 0; i < Vectors; ++i) {
            const Group group = i == 0 ? first : second;
            const int lane = first_lane + i * B::width % panel_rows;
            row_scales[i] = B::load_floats(group.scales + lane);
            NABLA_UNROLL
            for (int run = 0; run < Bits; ++run) {
                const B words = B::load(group.codes + run * run_bytes + 4 * lane);
                if constexpr (Bits == 4) {
                    unpacked[i][2 * run] = words.low_nibbles();
                    unpacked[i][2 * run + 1] = words.high_nibbles();
                } else {
                    unpacked[i][run] = words ^ B(static_cast<std::int32_t>(B::dot_32_offset * 0x01010101U));
                }
            }
        }
        const RoundedGroup* const last = x + tokens;
        do {
            B sums[to_size(Vectors)];
            NABLA_UNROLL
            for (int i = 0; i < Vectors; ++i)
                sums[i] = B::template dot_32<Bits>(B(code_offset<B>(Bits) != 0 ? x->start : 0), unpacked[i], x->codes);
            const V scale = x->scale;
            NABLA_UNROLL
            for (int i = 0; i < Vectors; ++i) {
                float* const total = totals + i * V::width;
                V::fma(sums[i].to_floats(), (row_scales[i] * scale).fenced(), V::load(total)).store(total);
            }
            totals += rows_of_a_pair;
        } while (++x != last);
    }
};

} // namespace nabla::detail::NABLA_ISA
