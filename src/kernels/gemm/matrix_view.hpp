// A matrix in someone else's memory.
#pragma once

#include "../../core/config.hpp"

namespace nabla::detail {

/// Strides count elements, and may be zero or negative.
template <class T>
struct MatrixView {
    T* data;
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

} // namespace nabla::detail
