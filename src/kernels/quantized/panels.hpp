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

/// Two panels are read side by side, since memory serves two streams faster than one.
inline constexpr int rows_of_a_pass = 2 * QuantizedLayout::panel_rows;

/// Fills in y for a block of tokens, and for the rows of the weights from `begin`, where a pass starts, to `end`.
template <int Bits>
struct MultiplyCodes {
    template <class B>
    NABLA_INLINE static void run(const QuantizedMatrix* weights, const TokenBlock* block, Index begin, Index end,
                                 const float* bias, float* y) {
        using V = typename B::Floats;
        const Index rows = weights->rows, tokens = block->tokens;
        for (Index row = begin; row < end; row += rows_of_a_pass) {
            const int height = static_cast<int>(std::min<Index>(rows_of_a_pass, end - row));
            alignas(64) float totals[TokenBlock::most_tokens * rows_of_a_pass];
            // Without `opaque` this becomes a call of memset, which one token would notice.
            for (Index i = 0; i < tokens * rows_of_a_pass; i += V::width) V(0).store(totals + opaque(i));
            add_groups<B>(*weights, row, height, block->groups, tokens, totals);
            for (Index token = 0; token < tokens; ++token) {
                float* const to = y + (block->first + token) * rows + row;
                for_vectors_compactly<V>(height, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                    const V total = V::load(totals + token * rows_of_a_pass + i);
                    span.store(to + i, bias ? total + span.load(bias + row + i) : total);
                });
            }
        }
    }

private:
    static constexpr int panel_rows = QuantizedLayout::panel_rows, group_columns = QuantizedLayout::group_columns;
    static constexpr int run_bytes = 4 * panel_rows, group_bytes = Bits * run_bytes;
    /// How far ahead of the reads each stream is prefetched.
    static constexpr Index lookahead = 4096;

    struct Group {
        const std::uint8_t* codes;
        const BFloat16* scales;
    };

    template <class B>
    NABLA_INLINE static void add_groups(const QuantizedMatrix& weights, Index row, int height, const RoundedGroup* x,
                                        Index tokens, float* totals) {
        // Two vectors of rows share the loads of x, where there are registers for both.
        constexpr int vectors = B::registers / 16;
        const Index groups = weights.groups(), whole_groups = weights.columns / group_columns;
        const Index panel_bytes = weights.columns * (group_bytes / group_columns);
        const Group first{weights.codes + row / panel_rows * panel_bytes, weights.scales + row * groups};
        for (Index group = 0; group < groups; ++group, x += tokens) {
            // At the end of its panel, a stream goes on with the next but one.
            const Index ahead = lookahead + (group * group_bytes + lookahead >= panel_bytes ? panel_bytes : 0);
            Group panels[2];
            PaddedGroup padded[2];
            NABLA_UNROLL
            for (int i = 0; i < 2; ++i) {
                if (group < whole_groups && height >= (i + 1) * panel_rows) {
                    panels[i] = {first.codes + i * panel_bytes + group * group_bytes,
                                 first.scales + (i * groups + group) * panel_rows};
                    NABLA_UNROLL
                    for (int line = 0; line < group_bytes; line += 64) prefetch(panels[i].codes, ahead + line);
                    prefetch(panels[i].scales, ahead / (group_bytes / panel_rows));
                } else if (i == 0 || height > panel_rows) {
                    padded[i].fill(weights, row + i * panel_rows, group * group_columns);
                    panels[i] = {padded[i].codes, padded[i].scales};
                } else {
                    panels[i] = panels[0]; // there is no second, and these sums are dropped
                }
            }
            if constexpr (B::width == panel_rows) {
                add_group<B, 2>(panels[0], panels[1], 0, x, tokens, totals);
            } else {
                NABLA_UNROLL
                for (int i = 0; i < 2; ++i)
                    for (int lane = 0; lane < std::min(panel_rows, height - i * panel_rows); lane += vectors * B::width)
                        add_group<B, vectors>(panels[i], panels[i], lane, x, tokens, totals + i * panel_rows + lane);
            }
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
            totals += rows_of_a_pass;
        } while (++x != last);
    }
};

} // namespace nabla::detail::NABLA_ISA
