// Products whose b is so small that it fits in registers, where setting up a tile would cost more than the arithmetic.
#pragma once

#include "block.hpp"

namespace nabla::detail::NABLA_ISA {

/// Each row of c is a weighted sum of the rows of b. `a` has any strides; b and c have contiguous rows.
struct MultiplyByTiny {
    /// The most rows and columns of b.
    static constexpr int most = 8;

    template <class T>
    NABLA_INLINE static bool suits(const BlockProduct<T>& product) {
        return has_simd<T> && product.depth() <= most && product.c.columns <= most && product.alpha == 1 &&
               !product.accumulate && !product.row_bias;
    }

    template <class V, class T>
    NABLA_INLINE static void run(const BlockProduct<T>* product) {
        const MatrixView<const T>&a = product->a, &b = product->b;
        T* const c = product->c.data;
        const Index depth = a.columns, c_stride = product->c.row_stride;
        for (Index column = 0; column < b.columns; column += V::width) {
            const Index columns = std::min<Index>(V::width, b.columns - column);
            V b_rows[most];
            NABLA_UNROLL
            for (int k = 0; k < most; ++k) b_rows[k] = k < depth ? V::load(&b(k, 0) + column, columns) : V(0);
            const V bias = product->column_bias ? V::load(product->column_bias + column, columns) : V(0);
            const bool rows_adjoin = c_stride == columns;
            for (Index row = 0; row < a.rows; ++row) {
                V sum(0);
                NABLA_UNROLL
                for (int k = 0; k < most; ++k) {
                    if (k == depth) break;
                    sum = V::fma(V(a(row, k)), b_rows[k], sum);
                }
                sum = sum + bias;
                T* const to = c + row * c_stride + column;
                // The spare lanes may fall on later rows, which are still to be written.
                if (rows_adjoin && (a.rows - row) * columns >= V::width) sum.store(to);
                else store_lanes<1>(&sum, columns, [&](int) NABLA_INLINE_LAMBDA { return to; });
            }
        }
    }
};

template <class T>
NABLA_NOINLINE void multiply_by_scattered_tiny(BlockProduct<T> product) {
    constexpr Index most = MultiplyByTiny::most;
    T rows[to_size(most * most)];
    const MatrixView<const T> b = product.b;
    for (Index k = 0; k < b.rows; ++k)
        for (Index j = 0; j < b.columns; ++j) rows[k * most + j] = b(k, j);
    product.b = {rows, b.rows, b.columns, most, 1};
    simd_call<MultiplyByTiny, T>(&std::as_const(product));
}

template <class T>
NABLA_INLINE void multiply_by_tiny(const BlockProduct<T>& product) {
    if constexpr (has_simd<T>) {
        if (product.b.column_stride == 1) simd_call<MultiplyByTiny, T>(&product);
        else multiply_by_scattered_tiny(product);
    }
}

} // namespace nabla::detail::NABLA_ISA
