// The layout in which the factorizations work on a matrix, and the copies between it and the caller's layout.
#pragma once

#include "../kernels/gemm/gemm.hpp"
#include "vectors.hpp"

namespace nabla::detail::NABLA_ISA {

/// Matrix number `item` of a batch.
template <class T>
MatrixView<T> matrix_at(T* batch, Index item, Index rows, Index columns) {
    return {batch + item * rows * columns, rows, columns, columns, 1};
}

/// A column is padded to a multiple of this many elements: a cache line, which holds a whole number of registers of any
/// width, or without SIMD the four elements that some kernels take at a time.
template <class T>
inline constexpr Index column_padding = has_vectors ? 64 / sizeof(T) : 4;

/// A view of a matrix that is stored column by column. Each column is padded with zeros, as vectors.hpp requires.
template <class T>
struct Columns {
    T* data;
    Index rows;
    Index columns;
    Index stride; ///< from one column to the next

    T* column(Index number) const { return data + number * stride; }
    T& operator()(Index row, Index number) const { return column(number)[row]; }

    /// The columns from `begin` up to `end`.
    Columns slice(Index begin, Index end) const { return {column(begin), rows, end - begin, stride}; }
    /// The first rows.
    Columns top(Index height) const { return {data, height, columns, stride}; }

    MatrixView<T> view() const { return {data, rows, columns, 1, stride}; }
};

/// Such a matrix with memory of its own. It starts as zeros.
template <class T>
class OwnedColumns : public Columns<T> {
public:
    /// Long columns take an odd number of cache lines, so that neighbours do not compete for one set of the cache.
    NABLA_NOINLINE OwnedColumns(Index height, Index width)
        : Columns<T>{nullptr, height, width,
                     (divide_up(height, column_padding<T>) | Index{height > 128}) * column_padding<T>},
          memory_(this->stride * width) {
        this->data = memory_.data();
        std::fill_n(this->data, this->stride * width, T{0});
    }

private:
    Workspace<T> memory_;
};

/// c = a b, or with `transposes_a` the dot products of the columns of `a` with those of b.
template <class T>
NABLA_NOINLINE void multiply_columns(const Columns<T>& a, bool transposes_a, const Columns<T>& b, const Columns<T>& c) {
    gemm<T>({(transposes_a ? a.view().transposed() : a.view()).as_const(), b.view().as_const(), c.view()});
}

struct CopyTransposed {
    template <class V, class T>
    NABLA_INLINE static void run(const T* from, Index from_stride, Index rows, Index columns, T* to, Index to_stride) {
        if (V::width == 1 || rows < V::width || columns < V::width) {
            for (Index i = 0; i < rows; ++i)
                for (Index j = 0; j < columns; ++j) to[j * to_stride + i] = from[i * from_stride + j];
            return;
        }
        // The matrix goes in squares of registers. One that would stick out moves back, and overlaps the one before it.
        // Within a band of rows, both sides use whole cache lines, whatever the width of a register.
        constexpr Index band = 16;
        for (Index top = 0; top < rows; top += band) {
            for (Index column = 0; column < columns; column += V::width) {
                for (Index row = top; row < std::min(rows, top + band); row += V::width) {
                    const Index i = std::min(row, rows - V::width), j = std::min(column, columns - V::width);
                    V square[to_size(V::width)];
                    NABLA_UNROLL
                    for (int k = 0; k < V::width; ++k) square[k] = V::load(from + (i + k) * from_stride + j);
                    V::transpose(square);
                    NABLA_UNROLL
                    for (int k = 0; k < V::width; ++k) square[k].store(to + (j + k) * to_stride + i);
                }
            }
        }
    }
};

/// Writes each of the `rows` rows of `from` as a column of `to`. The strides lead from one row to the next.
template <class T>
NABLA_NOINLINE void copy_rows_to_columns(const T* from, Index from_stride, Index rows, Index columns, T* to,
                                         Index to_stride) {
    simd_call<CopyTransposed, T>(from, from_stride, rows, columns, to, to_stride);
}

/// Copies the same rows as rows, and converts their elements if the types differ.
template <class From, class To>
NABLA_NOINLINE void copy_rows(const From* from, Index from_stride, Index rows, Index columns, To* to, Index to_stride) {
    for (Index i = 0; i < rows; ++i, from += from_stride, to += to_stride) {
        if constexpr (std::is_same_v<From, To>) {
            std::copy_n(from, columns, to);
        } else {
            Index j = 0;
            for (; has_vectors && j + 4 <= columns; j += 4) { // which compilers turn into vector instructions
                NABLA_UNROLL
                for (int k = 0; k < 4; ++k) to[j + k] = static_cast<To>(from[j + k]);
            }
            for (; j < columns; ++j) to[j] = static_cast<To>(from[j]);
        }
    }
}

template <class From, class To>
void copy_columns(const Columns<From>& from, const Columns<To>& to) {
    copy_rows<From>(from.data, from.stride, from.columns, from.rows, to.data, to.stride);
}

/// Fills `to` from a matrix of its shape that is stored row by row.
template <class T>
void load_columns(const T* from, const Columns<T>& to) {
    copy_rows_to_columns(from, to.columns, to.rows, to.columns, to.data, to.stride);
}

/// The reverse of `load_columns`.
template <class T>
void store_columns(const Columns<T>& from, T* to) {
    copy_rows_to_columns<T>(from.data, from.stride, from.columns, from.rows, to, from.columns);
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
NABLA_NOINLINE bool all_finite(const T* values, Index count) {
    return simd_call<AllFinite, T>(values, count);
}

/// Looks at the diagonal and one side of it, in a matrix with contiguous rows.
template <class T>
NABLA_COLD bool triangle_is_finite(const MatrixView<const T>& a, bool lower) {
    for (Index i = 0; i < a.rows; ++i)
        if (!(lower ? all_finite(&a(i, 0), i + 1) : all_finite(&a(i, i), a.columns - i))) return false;
    return true;
}

} // namespace nabla::detail::NABLA_ISA
