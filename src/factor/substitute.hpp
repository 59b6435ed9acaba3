// Forward and back substitution, which every factorization needs.
#pragma once

#include "../kernels/gemm/gemm.hpp"

namespace nabla::detail::NABLA_ISA {

/// A larger triangle is cut in two, which leaves most of the work to a matrix product.
inline constexpr Index most_rows_substituted = 64;

/// A unit diagonal is not read.
enum class Diagonal : std::uint8_t { unit, stored };

/// c -= a * b
template <class T>
NABLA_NOINLINE void subtract_product(const MatrixView<const T>& a, const MatrixView<const T>& b,
                                     const MatrixView<T>& c) {
    gemm<T>({a, b, c, -1, true});
}

/// Where a recursion cuts `count` in two: near the middle, at a multiple of `unit`, which is less than `count`.
constexpr Index cut_point(Index count, Index unit) { return round_up(count / 2, unit); }

/// Solves lower * x = b in place, a tile of x in registers at a time. The rows of x are contiguous.
struct SubstituteTiles {
    template <class V, class T>
    NABLA_INLINE static void run(const MatrixView<const T>* lower, Diagonal diagonal, const MatrixView<T>* x) {
        constexpr int vectors = V::registers == 32 ? 4 : 2;
        Index column = 0;
        if constexpr (V::width > 1) {
            for (; column + vectors * V::width <= x->columns; column += vectors * V::width)
                solve_strip<V, vectors>(*lower, diagonal, x->data + column, x->row_stride, WholeSpan<V>{});
        }
        for (; column < x->columns; column += V::width)
            solve_strip<V, 1>(*lower, diagonal, x->data + column, x->row_stride,
                              PartialSpan<V>{std::min<Index>(V::width, x->columns - column)});
    }

private:
    template <class V, int Vectors, class T, class Span>
    NABLA_INLINE static void solve_strip(MatrixView<const T> lower, Diagonal diagonal, T* x, Index stride, Span span) {
        constexpr int rows = 4;
        for (Index first = 0; first < lower.rows; first += rows) {
            V tile[rows][to_size(Vectors)];
            const T* factors[rows];
            NABLA_UNROLL
            for (int i = 0; i < rows; ++i) {
                const Index row = std::min(first + i, lower.rows - 1); // past the end, the last row again
                factors[i] = &lower(row, 0);
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j) tile[i][j] = span.load(x + row * stride + j * V::width);
            }
            const auto eliminate = [&](Index k, const V* solved, int from_row) NABLA_INLINE_LAMBDA {
                NABLA_UNROLL
                for (int i = from_row; i < rows; ++i) {
                    const V factor(factors[i][k * lower.column_stride]);
                    NABLA_UNROLL
                    for (int j = 0; j < Vectors; ++j) tile[i][j] = V::fma(-factor, solved[j], tile[i][j]);
                }
            };
            for (Index k = 0; k < first; ++k) {
                V solved[to_size(Vectors)];
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j) solved[j] = span.load(x + k * stride + j * V::width);
                eliminate(k, solved, 0);
            }
            NABLA_UNROLL
            for (int i = 0; i < rows; ++i) {
                const Index row = first + i;
                if (row >= lower.rows) break;
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j) {
                    if (diagonal == Diagonal::stored) tile[i][j] = tile[i][j] / V(lower(row, row));
                    span.store(x + row * stride + j * V::width, tile[i][j]);
                }
                eliminate(row, tile[i], i + 1);
            }
        }
    }
};

/// Solves lower * x = b in place. `lower` has any strides, and x contiguous rows.
template <class T>
void substitute_forward(const MatrixView<const T>& lower, Diagonal diagonal, const MatrixView<T>& x) {
    if (lower.rows <= most_rows_substituted) return simd_call<SubstituteTiles, T>(&lower, diagonal, &x);
    const Index top = cut_point(lower.rows, 16), bottom = lower.rows - top;
    const MatrixView<T> x_top = x.block(0, 0, top, x.columns), x_bottom = x.block(top, 0, bottom, x.columns);
    substitute_forward(lower.block(0, 0, top, top), diagonal, x_top);
    subtract_product(lower.block(top, 0, bottom, top), x_top.as_const(), x_bottom);
    substitute_forward(lower.block(top, top, bottom, bottom), diagonal, x_bottom);
}

/// Solves upper * x = b in place. Read from its last entry backwards, an upper triangle is a lower one.
template <class T>
void substitute_backward(const MatrixView<const T>& upper, Diagonal diagonal, const MatrixView<T>& x) {
    const Index n = upper.rows;
    substitute_forward<T>({&upper(n - 1, n - 1), n, n, -upper.row_stride, -upper.column_stride}, diagonal,
                          {&x(n - 1, 0), n, x.columns, -x.row_stride, 1});
}

} // namespace nabla::detail::NABLA_ISA
