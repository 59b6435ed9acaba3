// Turns codes and scales back into floats. That is exact: a code times a BF16 scale fits in a float.
#pragma once

#include "../../core/parallel.hpp"
#include "../gemm/gemm.hpp"
#include "layout.hpp"

namespace nabla::detail::NABLA_ISA {

/// Writes the columns of one row from `begin`, where a group starts, to `end`. It starts no threads.
template <class T>
NABLA_NOINLINE void dequantize_row(const QuantizedMatrix& weights, Index row, Index begin, Index end, T* to) {
    constexpr Index group = QuantizedLayout::group_columns;
    for (Index column = begin; column < end; column += group) {
        std::int8_t codes[group];
        const T scale = weights.read_group(row, column, codes);
        T last[group];
        T* const values = end - column < group ? last : to + (column - begin);
        // Adding 0 keeps a negative scale from making -0 of a zero.
        for (int i = 0; i < group; ++i) values[i] = scale * codes[i] + T{0};
        if (values == last) std::copy_n(last, end - column, to + (column - begin));
    }
}

/// Fills the contiguous rows of `to` with the block of `weights` that starts at `row` and `column`, where a group
/// starts.
template <class T = float>
void dequantize_block(const QuantizedMatrix& weights, Index row, Index column, const MatrixView<T>& to) {
    if (to.columns == 0) return;
    parallel_ranges(to.rows, 2 * to.columns, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) dequantize_row(weights, row + i, column, column + to.columns, &to(i, 0));
    });
}

/// y = x W + bias, or the same with W transposed, without rounding x. The first is the gradient of the input of
/// `multiply_quantized`. `x` has any strides, `y` is contiguous, and `bias` is contiguous or null. The weights are
/// widened a block at a time.
template <class T>
void multiply_dequantized(const MatrixView<const T>& x, const QuantizedMatrix& weights, T* y, bool transposed = false,
                          const T* bias = nullptr) {
    const Index outputs = transposed ? weights.rows : weights.columns;
    const MatrixView<T> sums{y, x.rows, outputs, outputs, 1};
    if (x.rows == 0 || outputs == 0) return;
    if (x.columns == 0) return gemm<T>({x, {nullptr, 0, outputs, outputs, 1}, sums, 1, false, bias});
    const Index height = std::min<Index>(weights.rows, is_compact ? 4 : 256);
    const Index width = std::min<Index>(weights.columns, is_compact ? QuantizedLayout::group_columns : 512);
    const Workspace<T> widened(height * width);
    for (Index column = 0; column < weights.columns; column += width)
        for (Index row = 0; row < weights.rows; row += height) {
            const MatrixView<T> block{widened.data(), std::min(height, weights.rows - row),
                                      std::min(width, weights.columns - column), width, 1};
            dequantize_block(weights, row, column, block);
            const MatrixView<const T> factor = (transposed ? block.transposed() : block).as_const();
            const Index term = transposed ? column : row, output = transposed ? row : column;
            gemm<T>({x.block(0, term, x.rows, factor.rows), factor, sums.block(0, output, x.rows, factor.columns), 1,
                     term > 0, bias && term == 0 ? bias + output : nullptr});
        }
}

} // namespace nabla::detail::NABLA_ISA
