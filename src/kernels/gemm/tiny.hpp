// Products whose b is so small that it fits in registers, where setting up a tile would cost more than the arithmetic.
#pragma once

#include "block.hpp"

namespace nabla::detail::NABLA_ISA {

/// Each row of c is a weighted sum of the rows of b. `a` and b have any strides; c has contiguous rows.
struct MultiplyByTiny {
    /// The most rows and columns of b.
    static constexpr int most = 8;

    NABLA_INLINE static bool suits(const UntypedProduct& product) {
        const auto is_tiny = [](Index extent) { return extent > 0 && extent <= most; };
        return is_tiny(product.depth()) && is_tiny(product.c.columns) && product.alpha == 1 && !product.accumulate &&
               !product.row_bias && !has_narrow_factor(product);
    }

    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(const UntypedProduct* product) {
        MatrixView<const T> b = typed<const T>(product->b);
        T dense_b[to_size(most * most)];
        if (b.column_stride != 1) {
            for (Index j = 0; j < b.columns; ++j)
                for (Index k = 0; k < b.rows; ++k) dense_b[k * most + j] = b(k, j);
            b.data = dense_b;
            b.row_stride = most;
        }
        Index column = 0;
        do multiply_vector<V>(*product, b, column);
        while (V::width < most && (column += V::width) < b.columns);
    }

private:
    /// Computes the columns of c that one vector holds, two rows at a time.
    template <class V, class T>
    NABLA_INLINE static void multiply_vector(const UntypedProduct& product, const MatrixView<const T>& b,
                                             Index column) {
        const Index columns = V::width < most ? std::min<Index>(V::width, b.columns - column) : b.columns;
        const V bias = product.column_bias ? V::load(product.column_bias.as<T>() + column, columns) : V(0);
        const Index depth = b.rows, a_stride = product.a.row_stride, a_step = product.a.column_stride;
        V b_rows[most];
        NABLA_UNROLL
        for (int k = 0; k < most; ++k) b_rows[k] = V(0);
        const T* in_b = b.data + column;
        NABLA_UNROLL
        for (int k = 0; k < most; ++k) {
            b_rows[k] = V::load(in_b, columns);
            if (k + 1 == depth) break;
            in_b += b.row_stride;
        }

        // Whole vectors are stored faster, and their spare lanes may fall on later rows, which are still to be written.
        const Index c_stride = product.c.row_stride, step = c_stride == columns ? columns : 0;
        Index left = product.c.rows, room = step > 0 ? left * columns : columns;
        const T* a = product.a.data.as<T>();
        T* c = product.c.data.as<T>() + column;
        for (; left > 0; a += 2 * a_stride) {
            const Index rows[2] = {0, left > 1 ? a_stride : 0};
            V sums[2] = {V(0), V(0)};
            const T* in_a = a;
            NABLA_UNROLL
            for (int k = 0; k < most; ++k) {
                NABLA_UNROLL
                for (int i = 0; i < 2; ++i) sums[i] = V::fma(V(in_a[rows[i]]), b_rows[k], sums[i]);
                if (k + 1 == depth) break;
                in_a = opaque(in_a + a_step);
            }
            NABLA_UNROLL
            for (int i = 0; i < 2; ++i, room -= step, c += c_stride) {
                if (room >= V::width) (sums[i] + bias).store(c);
                else PartialSpan<V>{opaque(columns)}.store(c, sums[i] + bias);
                if (--left == 0) return;
            }
        }
    }
};

} // namespace nabla::detail::NABLA_ISA
