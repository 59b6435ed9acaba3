// Forward and back substitution, which every factorization needs.
#pragma once

#include "../kernels/gemm/gemm.hpp"

namespace nabla::detail::NABLA_ISA {

/// A larger triangle is cut in two, which leaves most of the work to a matrix product.
inline constexpr Index most_rows_substituted = 64;

/// The values on a unit diagonal are ignored.
enum class Diagonal : std::uint8_t { unit, stored };

/// c -= a * b
template <class T>
NABLA_NOINLINE void subtract_product(const MatrixView<const T>& a, const MatrixView<const T>& b,
                                     const MatrixView<T>& c) {
    gemm<T>({a, b, c, -1, true});
}

/// Where a recursion cuts `count` in two: near the middle, at a multiple of `unit`, which is less than `count`.
constexpr Index cut_point(Index count, Index unit) { return round_up(count / 2, unit); }

/// Near the ends of the range, a reciprocal overflows or loses digits.
template <class T>
NABLA_INLINE bool has_reciprocal(T number) {
    constexpr T least = std::numeric_limits<T>::min();
    return std::abs(number) >= least && std::abs(number) <= 1 / least;
}

/// x / divisor, for several x that share the divisor and its reciprocal. A division takes as long as dozens of
/// multiply-adds. So this multiplies, and then corrects the product by its exact remainder, which restores the last
/// digit (Markstein, "Computation of elementary functions on the IBM RISC System/6000 processor", 1990).
template <class V, class T>
NABLA_INLINE V quotient(const V& x, T divisor, T reciprocal) {
    if constexpr (V::has_fma) {
        const V estimate = (x * V(reciprocal)).fenced();
        return V::fma(V::fma(estimate, V(-divisor), x).fenced(), V(reciprocal), estimate);
    } else {
        return x / V(divisor);
    }
}

/// Solves lower * x = b in place, a tile of x in registers at a time. The rows of x are contiguous.
struct SubstituteTiles {
    template <class V, class T>
    NABLA_INLINE static void run(const MatrixView<const T>* lower, Diagonal diagonal, const MatrixView<T>* x) {
        Index column = 0;
        if constexpr (V::registers == 32) {
            for (; column + 4 * V::width <= x->columns; column += 4 * V::width)
                solve_strip<V, 4>(*lower, diagonal, x->data + column, x->row_stride, WholeSpan<V>{});
        }
        if constexpr (V::width > 1) {
            for (; column + 2 * V::width <= x->columns; column += 2 * V::width)
                solve_strip<V, 2>(*lower, diagonal, x->data + column, x->row_stride, WholeSpan<V>{});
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
                factors[i] = &lower(std::min(first + i, lower.rows - 1), 0); // past the end, the last row again
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j) tile[i][j] = V(0);
            }
            // The terms are summed before they are subtracted, which rounds less where they are small beside b.
            V solved[to_size(Vectors)];
            T* row = x;
            Index k = 0;
            for (; k < first; ++k, row += stride) {
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j) solved[j] = in_register(span.load(row + j * V::width));
                NABLA_UNROLL
                for (int i = 0; i < rows; ++i)
                    add_term<Vectors>(factors[i][k * lower.column_stride], solved, tile[i], tile[i]);
            }
            // The top row of the tile is finished, and the others move up.
            for (const Index end = opaque(std::min(first + rows, lower.rows)); k < end; ++k, row += stride) {
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j) solved[j] = span.load(row + j * V::width) - tile[0][j];
                if (diagonal == Diagonal::stored) divide<Vectors>(solved, factors[0][k * lower.column_stride]);
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j) span.store(row + j * V::width, solved[j]);
                NABLA_UNROLL
                for (int i = 1; i < rows; ++i) {
                    add_term<Vectors>(factors[i][k * lower.column_stride], solved, tile[i], tile[i - 1]);
                    factors[i - 1] = factors[i];
                }
            }
        }
    }

    template <int Vectors, class V, class T>
    NABLA_INLINE static void add_term(T factor, const V* solved, const V* sums, V* new_sums) {
        NABLA_UNROLL
        for (int j = 0; j < Vectors; ++j) new_sums[j] = V::fma(V(factor), solved[j], sums[j]);
    }

    template <int Vectors, class V, class T>
    NABLA_INLINE static void divide(V* row, T divisor) {
        if (V::has_fma && has_reciprocal(divisor)) {
            NABLA_UNROLL
            for (int j = 0; j < Vectors; ++j) row[j] = quotient(row[j], divisor, 1 / divisor);
        } else {
            NABLA_UNROLL
            for (int j = 0; j < Vectors; ++j) row[j] = row[j] / V(divisor);
        }
    }
};

/// Solves lower * x = b in place. `lower` has any strides, and x contiguous rows.
template <class T>
void substitute_forward(const MatrixView<const T>& lower, Diagonal diagonal, const MatrixView<T>& x) {
    if (lower.rows <= most_rows_substituted) return widest_call<SubstituteTiles, T>(&lower, diagonal, &x);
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
