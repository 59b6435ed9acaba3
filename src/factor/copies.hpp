// Moves matrices between the caller's layout and the one in which a factorization is fastest, and inspects them.
#pragma once

#include "../kernels/gemm/matrix_view.hpp"
#include "vectors.hpp"

namespace nabla::detail::NABLA_ISA {

/// Matrix number `item` of a batch.
template <class T>
MatrixView<T> matrix_at(T* batch, Index item, Index rows, Index columns) {
    return {batch + item * rows * columns, rows, columns, columns, 1};
}

struct CopyTransposed {
    template <class V, class T>
    NABLA_INLINE static void run(const T* from, Index from_stride, Index rows, Index columns, T* to, Index to_stride) {
        // Both sides use whole cache lines, whatever the width of a vector.
        constexpr Index band = 16;
        for (Index top = 0; top < rows; top += band)
            for (Index column = 0; column < columns; column += V::width)
                for (Index row = top; row < std::min(rows, top + band); row += V::width)
                    copy_square<V>(from + row * from_stride + column, from_stride, rows - row, columns - column,
                                   to + column * to_stride + row, to_stride);
    }

private:
    template <class V, class T>
    NABLA_INLINE static void copy_square(const T* from, Index from_stride, Index rows, Index columns, T* to,
                                         Index to_stride) {
        V square[to_size(V::width)];
        if (rows >= V::width && columns >= V::width) {
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i) square[i] = V::load(from + i * from_stride);
            V::transpose(square);
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i) square[i].store(to + i * to_stride);
            return;
        }
        rows = std::min<Index>(rows, V::width), columns = std::min<Index>(columns, V::width);
        NABLA_UNROLL
        for (int i = 0; i < V::width; ++i) square[i] = i < rows ? V::load(from + i * from_stride, columns) : V(0);
        V::transpose(square);
        NABLA_UNROLL
        for (int i = 0; i < V::width; ++i)
            if (i < columns) square[i].store(to + i * to_stride, rows);
    }
};

struct CopyLines {
    template <class V, class T>
    NABLA_INLINE static void run(const T* from, Index from_stride, Index lines, Index length, T* to, Index to_stride) {
        for (Index line = 0; line < lines; ++line)
            copy_vector<V>(from + line * from_stride, to + line * to_stride, length);
    }
};

/// Each of the two has contiguous rows or contiguous columns.
template <class T>
NABLA_INLINE void copy_matrix(MatrixView<const T> from, MatrixView<T> to) {
    if (from.column_stride != 1) from = from.transposed(), to = to.transposed();
    if (to.column_stride == 1)
        simd_call<CopyLines, T>(from.data, from.row_stride, from.rows, from.columns, to.data, to.row_stride);
    else simd_call<CopyTransposed, T>(from.data, from.row_stride, from.rows, from.columns, to.data, to.column_stride);
}

struct AllFinite {
    template <class V, class T>
    NABLA_INLINE static bool run(const T* values, Index count) {
        V zeros(0); // x - x is NaN unless x is finite
        for_vectors<V>(count, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
            const V value = span.load(values + i);
            zeros = zeros + (value.fenced() - value).fenced();
        });
        return is_finite_number(zeros.sum());
    }
};

/// NaN and Inf always spread to the result of a factorization, so its input is searched only after something failed.
template <class T>
bool all_finite(const T* values, Index count) {
    return simd_call<AllFinite, T>(values, count);
}

/// Looks at the diagonal and one side of it.
template <class T>
NABLA_COLD bool triangle_is_finite(const MatrixView<const T>& a, bool lower) {
    for (Index i = 0; i < a.rows; ++i)
        if (!(lower ? all_finite(&a(i, 0), i + 1) : all_finite(&a(i, i), a.columns - i))) return false;
    return true;
}

} // namespace nabla::detail::NABLA_ISA
