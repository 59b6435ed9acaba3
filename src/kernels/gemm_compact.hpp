// The matrix product of compact builds: a dot product for each element, with no plan and no workspace.
#pragma once

#include "gemm_block.hpp"

namespace nabla::detail::NABLA_ISA {

/// Long sums are halved, so that the error grows with the logarithm of `count`.
template <class T>
NABLA_NOINLINE T strided_dot(const T* a, std::ptrdiff_t a_step, const T* b, std::ptrdiff_t b_step, Index count) {
    if (count > 128) {
        const Index half = count / 2;
        return strided_dot(a, a_step, b, b_step, half) +
               strided_dot(a + half * a_step, a_step, b + half * b_step, b_step, count - half);
    }
    T sum = 0;
    for (int k = 0, terms = static_cast<int>(count); k < terms; ++k) sum += a[k * a_step] * b[k * b_step];
    return sum;
}

template <class T>
NABLA_NOINLINE void multiply_compactly(const BlockProduct<T>& product) {
    const auto a_step = static_cast<std::ptrdiff_t>(product.a.column_stride);
    const auto b_step = static_cast<std::ptrdiff_t>(product.b.row_stride);
    for (Index row = 0; row < product.c.rows; ++row)
        for (Index column = 0; column < product.c.columns; ++column) {
            T value = 0;
            if (product.depth() > 0) // or else the operands may be null
                value = product.alpha *
                        strided_dot(&product.a(row, 0), a_step, &product.b(0, column), b_step, product.depth());
            if (product.column_bias) value += product.column_bias[column];
            if (product.row_bias) value += product.row_bias[row];
            T& target = product.c(row, column);
            target = product.accumulate ? target + value : value;
        }
}

} // namespace nabla::detail::NABLA_ISA
