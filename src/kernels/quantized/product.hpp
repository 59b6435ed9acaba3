// The product of floats with a quantized matrix. This file hands out the tasks.
#pragma once

#include "../../core/parallel.hpp"
#include "panels.hpp"

namespace nabla::detail::NABLA_ISA {

/// For compact builds, with no workspace.
NABLA_LAZY void multiply_quantized_compactly(const MatrixView<const float>& x, const QuantizedMatrix& weights,
                                             const float* bias, float* y) {
    for (Index token = 0; token < x.rows; ++token, y += weights.rows) {
        std::fill_n(y, weights.rows, 0.0F);
        for (Index column = 0; column < weights.columns; column += QuantizedLayout::group_columns) {
            RoundedGroup rounded;
            round_group<ByteLane>(x, token, column, 0, rounded);
            for (Index row = 0; row < weights.rows; ++row) {
                std::int8_t codes[QuantizedLayout::group_columns];
                const float scale = weights.read_group(row, column, codes) * rounded.scale;
                std::int32_t sum = 0;
                for (int i = 0; i < QuantizedLayout::group_columns; ++i) sum += codes[i] * rounded.codes[i];
                y[row] += static_cast<float>(sum) * scale;
            }
        }
        for (Index row = 0; bias && row < weights.rows; ++row) y[row] += bias[row];
    }
}

/// `multiply_quantized` on the given instructions. All that have a fused multiply-add give the same bits.
NABLA_LAZY void multiply_quantized_as(ByteSet set, const MatrixView<const float>& x, const QuantizedMatrix& weights,
                                      const float* bias, float* y) {
    if (x.rows == 0 || weights.rows == 0) return;
    constexpr Index most_tokens = TokenBlock::most_tokens;
    const Index groups = weights.groups();
    const Workspace<RoundedGroup> rounded(x.rows * groups);
    const auto block_of = [&](Index token) {
        const Index first = token / most_tokens * most_tokens;
        return TokenBlock{first, std::min(most_tokens, x.rows - first), rounded.data() + first * groups};
    };
    parallel_ranges(x.rows, 2 * x.columns, [&](Index begin, Index end) {
        while (begin < end) {
            const TokenBlock block = block_of(begin);
            const Index last = std::min(end, block.first + block.tokens);
            byte_call_as<RoundTokens>(set, &x, weights.bits, &block, begin, last);
            begin = last;
        }
    });

    // Reading a weight from memory takes about as long as eight products with it.
    const Index pair_work = rows_of_a_pair * x.columns * divide_up(std::min(most_tokens, x.rows), 8);
    const Index blocks = divide_up(x.rows, most_tokens), pairs = divide_up(weights.rows, rows_of_a_pair);
    // Each block is cut into even parts, the same number for each worker. A long part keeps more streams going.
    const Index workers = Team(blocks * pairs, pair_work).size();
    const Index long_parts = std::min(divide_up(pairs, 8), divide_up(pairs * pair_work, 4 * work_per_task));
    const Index parts = workers == 1 ? 1 : std::min(pairs, round_up(long_parts, workers));
    Team(blocks * parts, workers == 1 ? 0 : 2 * work_per_task).run([&](Index task, int) {
        const TokenBlock block = block_of(task / parts * most_tokens);
        const Index part = task % parts, begin = pairs * part / parts * rows_of_a_pair;
        const Index end = std::min(weights.rows, pairs * (part + 1) / parts * rows_of_a_pair);
        if (weights.bits == 8) byte_call_as<MultiplyCodes<8>>(set, &weights, &block, begin, end, bias, y);
        else byte_call_as<MultiplyCodes<4>>(set, &weights, &block, begin, end, bias, y);
    });
}

/// y = x transpose(W) + bias, with x rounded as activations.hpp says. `x` has any strides, `bias` is contiguous or
/// null, and `y` is contiguous. A row of x that is not finite gives a row of NaN.
NABLA_LAZY void multiply_quantized(const MatrixView<const float>& x, const QuantizedMatrix& weights, const float* bias,
                                   float* y) {
    if constexpr (is_compact) multiply_quantized_compactly(x, weights, bias, y);
    else multiply_quantized_as(best_byte_set(), x, weights, bias, y);
}

} // namespace nabla::detail::NABLA_ISA
