// A matrix in someone else's memory.
#pragma once

#include "untyped.hpp"

namespace nabla::detail {

/// Strides count elements, and may be zero or negative.
template <class T>
struct MatrixView {
    PointerTo<T> data;
    Index rows;
    Index columns;
    Index row_stride;
    Index column_stride;

    T& operator()(Index row, Index column) const { return data[row * row_stride + column * column_stride]; }

    MatrixView transposed() const { return {data, columns, rows, column_stride, row_stride}; }

    MatrixView block(Index row, Index column, Index height, Index width) const {
        return {data + row * row_stride + column * column_stride, height, width, row_stride, column_stride};
    }

    MatrixView<const T> as_const() const { return {data, rows, columns, row_stride, column_stride}; }
};

template <class T>
NABLA_INLINE MatrixView<std::conditional_t<std::is_const_v<T>, const Untyped, Untyped>>
untyped(const MatrixView<T>& matrix) {
    return {matrix.data, matrix.rows, matrix.columns, matrix.row_stride, matrix.column_stride};
}

/// The way back from `untyped`.
template <class T, class From>
NABLA_INLINE MatrixView<T> typed(const MatrixView<From>& matrix) {
    return {matrix.data.template as<T>(), matrix.rows, matrix.columns, matrix.row_stride, matrix.column_stride};
}

} // namespace nabla::detail
