// The product of floats with a quantized matrix.
#pragma once

#include "../../core/parallel.hpp"
#include "../gemm/matrix_view.hpp"
#include "../simd/dispatch.hpp"
#include "layout.hpp"

namespace nabla::detail::NABLA_ISA {

/// y = x transpose(W) + bias. `x` has any strides, `bias` is contiguous or null, and `y` is contiguous.
NABLA_LAZY void multiply_quantized(const MatrixView<const float>& x, const QuantizedMatrix& weights, const float* bias,
                                   float* y) {
    parallel_ranges(weights.rows, x.rows * weights.columns, [&](Index begin, Index end) {
        for (Index row = begin; row < end; ++row)
            for (Index token = 0; token < x.rows; ++token) {
                float total = 0;
                for (Index column = 0; column < weights.columns; column += QuantizedLayout::group_columns) {
                    std::int8_t codes[QuantizedLayout::group_columns];
                    const float scale = weights.read_group(row, column, codes);
                    float sum = 0;
                    for (Index i = 0; i < weights.width_at(column); ++i) sum += x(token, column + i) * codes[i];
                    total += scale * sum;
                }
                y[token * weights.rows + row] = bias ? total + bias[row] : total;
            }
    });
}

} // namespace nabla::detail::NABLA_ISA
