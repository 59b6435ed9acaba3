// QR with column pivoting (Businger and Golub, "Linear least squares solutions by Householder transformations", 1965).
// The rows of its R fall in size, which turns any scaling of a matrix into one that Jacobi's method likes.
#pragma once

#include "../kernels/gemm/matrix_view.hpp"
#include "reflector.hpp"

namespace nabla::detail::NABLA_ISA {

/// Leaves R and the reflectors in `a`, which is not wide and has contiguous columns. Column j is then what was column
/// `origins[j]`. `squares` is scratch for one number a column.
struct PivotedQr {
    template <class V, class T>
    NABLA_INLINE static void run(MatrixView<T> a, T* tau, Index* origins, T* squares) {
        for (Index j = 0; j < a.columns; ++j) {
            origins[j] = j;
            squares[j] = dot<V>(&a(0, j), &a(0, j), a.rows);
        }
        for (Index k = 0; k < a.columns; ++k) {
            const Index longest = std::max_element(squares + k, squares + a.columns) - squares;
            if (longest != k) std::swap_ranges(&a(0, k), &a(0, k) + a.rows, &a(0, longest));
            std::swap(origins[k], origins[longest]);

            const Index below = a.rows - k - 1;
            const T* const tail = &a(k, k) + 1;
            tau[k] = make_reflector<V>(&a(k, k), below + 1);
            for (Index j = k + 1; j < a.columns; ++j) {
                T* const x = &a(k, j) + 1;
                const T weight = tau[k] * (a(k, j) + dot<V>(tail, x, below));
                a(k, j) -= weight;
                // Summed afresh: subtracting the square of a(k, j) from the old sum would cancel.
                V sum = 0;
                for_vectors<V>(below, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                    const V left = V::fma(-weight, span.load(tail + i), span.load(x + i));
                    span.store(x + i, left);
                    sum = V::fma(left, left, sum);
                });
                squares[j] = sum.sum();
            }
        }
    }
};

} // namespace nabla::detail::NABLA_ISA
