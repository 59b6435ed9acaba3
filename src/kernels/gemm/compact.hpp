// The matrix product of compact builds: a dot product for each element, with no plan and no workspace.
#pragma once

#include "../../core/shape.hpp"
#include "widen.hpp"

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

/// The same for F32 and 16-bit floats in any mix. Those are widened a few at a time.
NABLA_LAZY NABLA_NOINLINE float widening_dot(UntypedPointer a, std::ptrdiff_t a_step, UntypedPointer b,
                                             std::ptrdiff_t b_step, std::ptrdiff_t count) {
    constexpr std::ptrdiff_t piece = 32;
    if (const std::ptrdiff_t half = count / 2; half > 64 * piece)
        return widening_dot(a, a_step, b, b_step, half) +
               widening_dot(a + half * a_step, a_step, b + half * b_step, b_step, count - half);
    float total = 0, wide_a[piece], wide_b[piece];
    for (std::ptrdiff_t done = 0; done < count; done += piece) {
        const std::ptrdiff_t length = std::min(piece, count - done);
        const UntypedPointer x = a + done * a_step, y = b + done * b_step;
        if (x.is_narrow()) widen_line(x, a_step, length, wide_a);
        if (y.is_narrow()) widen_line(y, b_step, length, wide_b);
        total += strided_dot(x.is_narrow() ? wide_a : x.as<float>(), x.is_narrow() ? 1 : a_step,
                             y.is_narrow() ? wide_b : y.as<float>(), y.is_narrow() ? 1 : b_step, length);
    }
    return total;
}

template <class T>
NABLA_INLINE T untyped_dot(UntypedPointer a, std::ptrdiff_t a_step, UntypedPointer b, std::ptrdiff_t b_step,
                           Index count) {
    if constexpr (std::is_same_v<T, float>)
        if (a.is_narrow() || b.is_narrow())
            return widening_dot(a, a_step, b, b_step, static_cast<std::ptrdiff_t>(count));
    return strided_dot(a.as<T>(), a_step, b.as<T>(), b_step, count);
}

template <class T>
NABLA_NOINLINE void multiply_compactly(const UntypedProduct& product) {
    const auto a_step = static_cast<std::ptrdiff_t>(product.a.column_stride);
    const auto b_step = static_cast<std::ptrdiff_t>(product.b.row_stride);
    const auto alpha = static_cast<T>(product.alpha);
    for (Index row = 0; row < product.c.rows; ++row)
        for (Index column = 0; column < product.c.columns; ++column) {
            T value = 0;
            if (product.depth() > 0) // or else the operands may be null
                value =
                    alpha * untyped_dot<T>(product.a.data + row * product.a.row_stride, a_step,
                                           product.b.data + column * product.b.column_stride, b_step, product.depth());
            if (product.column_bias) value += product.column_bias.as<T>()[column];
            if (product.row_bias) value += product.row_bias.as<T>()[row];
            T& target = typed<T>(product.c)(row, column);
            target = product.accumulate ? target + value : value;
        }
}

/// For `multiply_batched_as`.
NABLA_LAZY void multiply_compactly(const UntypedProduct& first, const Shape& batch, const Strides& a_strides,
                                   const Strides& b_strides) {
    UntypedProduct product = first;
    for (Index item = 0; item < batch.numel(); ++item, product.c.data += first.c.rows * first.c.columns) {
        if (first.depth() > 0) {
            product.a.data = first.a.data + strided_offset(item, batch, a_strides);
            product.b.data = first.b.data + strided_offset(item, batch, b_strides);
        }
        if (first.c.data.element_size() == sizeof(float)) multiply_compactly<float>(product);
        else multiply_compactly<double>(product);
    }
}

} // namespace nabla::detail::NABLA_ISA
