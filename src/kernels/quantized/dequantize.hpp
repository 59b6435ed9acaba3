// Turns codes and scales back into floats. That is exact: a code times a BF16 scale fits in a float.
#pragma once

#include "../../core/parallel.hpp"
#include "../gemm/gemm.hpp"
#include "layout.hpp"

namespace nabla::detail::NABLA_ISA {

/// Writes the columns of one row from `begin`, where a group starts, to `end`. It starts no threads.
NABLA_LAZY NABLA_NOINLINE void dequantize_row(const QuantizedMatrix& weights, Index row, Index begin, Index end,
                                              float* to) {
    constexpr Index group = QuantizedLayout::group_columns;
    for (Index column = begin; column < end; column += group) {
        std::int8_t codes[group];
        const float scale = weights.read_group(row, column, codes);
        float last[group];
        float* const values = end - column < group ? last : to + (column - begin);
        // Adding 0 keeps a negative scale from making -0 of a zero.
        for (int i = 0; i < group; ++i) values[i] = scale * codes[i] + 0.0F;
        if (values == last) std::copy_n(last, end - column, to + (column - begin));
    }
}

/// Fills the contiguous rows of `to` with the block of `weights` that starts at `row` and `column`, where a group
/// starts.
NABLA_LAZY void dequantize_block(const QuantizedMatrix& weights, Index row, Index column, const MatrixView<float>& to) {
    if (to.columns == 0) return;
    parallel_ranges(to.rows, 2 * to.columns, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) dequantize_row(weights, row + i, column, column + to.columns, &to(i, 0));
    });
}

/// y = x W, with x as it is. It is the gradient of the input of `multiply_quantized`. `x` has any strides, and `y` is
/// contiguous. The weights are widened a block at a time.
NABLA_LAZY void multiply_dequantized(const MatrixView<const float>& x, const QuantizedMatrix& weights, float* y) {
    if (x.rows == 0 || weights.columns == 0) return;
    if (weights.rows == 0) return static_cast<void>(std::fill_n(y, x.rows * weights.columns, 0.0F));
    const Index height = std::min<Index>(weights.rows, is_compact ? 4 : 256);
    const Index width = std::min<Index>(weights.columns, is_compact ? QuantizedLayout::group_columns : 512);
    const Workspace<float> widened(height * width);
    for (Index column = 0; column < weights.columns; column += width)
        for (Index row = 0; row < weights.rows; row += height) {
            const MatrixView<float> block{widened.data(), std::min(height, weights.rows - row),
                                          std::min(width, weights.columns - column), width, 1};
            dequantize_block(weights, row, column, block);
            const MatrixView<float> sums{y + column, x.rows, block.columns, weights.columns, 1};
            gemm<float>({x.block(0, row, x.rows, block.rows), block.as_const(), sums, 1, row > 0});
        }
}

} // namespace nabla::detail::NABLA_ISA
