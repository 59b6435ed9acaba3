// The matrix product of compact builds: a dot product for each element, with no plan and no workspace.
#pragma once

#include "../../core/shape.hpp"
#include "block.hpp"

namespace nabla::detail::NABLA_ISA {

/// Of one term or more. Long sums are halved, so that the error grows with the logarithm of `count`.
template <class T>
NABLA_NOINLINE T strided_dot(const T* a, std::ptrdiff_t a_step, const T* b, std::ptrdiff_t b_step, Index count) {
    if (count > 128) {
        const Index half = count / 2;
        return strided_dot(a, a_step, b, b_step, half) +
               strided_dot(a + half * a_step, a_step, b + half * b_step, b_step, count - half);
    }
    T sum = *a * *b;
    int left = static_cast<int>(count) - 1;
    const auto add_next = [&]() NABLA_INLINE_LAMBDA { sum += *(a += a_step) * *(b += b_step); };
    // At -Os the compiler unrolls nothing. F64 goes without, since it is mostly computed in software anyway.
    if constexpr (std::is_same_v<T, float>) {
        if (a_step == 1 && b_step == 1)
            for (; left >= 4; left -= 4, a += 4, b += 4)
                sum = sum + a[1] * b[1] + a[2] * b[2] + a[3] * b[3] + a[4] * b[4];
        for (; left >= 4; left -= 4) add_next(), add_next(), add_next(), add_next();
    }
    for (; left > 0; --left) add_next();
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

/// For `gemm_batched`.
template <class T>
void multiply_compactly(const BlockProduct<T>& first, const Shape& batch, const Strides& a_strides,
                        const Strides& b_strides) {
    BlockProduct<T> product = first;
    for (Index item = 0; item < batch.numel(); ++item, product.c.data += first.c.rows * first.c.columns) {
        if (first.depth() > 0) {
            product.a.data = first.a.data + strided_offset(item, batch, a_strides);
            product.b.data = first.b.data + strided_offset(item, batch, b_strides);
        }
        multiply_compactly(product);
    }
}

} // namespace nabla::detail::NABLA_ISA
