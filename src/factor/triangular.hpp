// Solves triangular systems.
#pragma once

#include "lanes.hpp"
#include "substitute.hpp"

namespace nabla::detail::NABLA_ISA {

inline constexpr LaneLimits triangular_lane_limits{12, 4};

/// The textbook substitution, in place.
template <class V>
NABLA_INLINE void substitute_lanes(const LaneMatrix<V>& a, bool lower, Diagonal diagonal, const LaneMatrix<V>& x) {
    for (Index step = 0; step < a.rows; ++step) {
        const Index i = lower ? step : a.rows - 1 - step, first_solved = lower ? 0 : i + 1;
        for (Index j = 0; j < x.columns; ++j) {
            V rest = x(i, j);
            for (Index k = first_solved; k < first_solved + step; ++k) rest = V::fma(-a(i, k), x(k, j), rest);
            x.set(i, j, diagonal == Diagonal::unit ? rest : rest / a(i, i));
        }
    }
}

struct SolveTriangularLanes {
    template <class V, class T>
    NABLA_INLINE static void run(T* a_lanes, Index n, bool lower, T* x_lanes, Index right_sides, bool* is_done) {
        const LaneMatrix<V> a{a_lanes, n, n}, x{x_lanes, n, right_sides};
        substitute_lanes(a, lower, Diagonal::stored, x);
        V total = x.sum();
        for (Index i = 0; i < n; ++i) total = total + a(i, i);
        V::store_mask(is_done, total.is_finite());
    }
};

/// Substitution for one right side, which would fill only one lane of a tile. Dot products bring a few rows up to date
/// with all that is solved, and only their own small triangle is left to scalar code.
template <class T>
NABLA_NOINLINE void substitute_vector(const MatrixView<const T>& a, bool lower, Diagonal diagonal, T* x) {
    const Index n = a.rows;
    for (Index done = 0; done < n; done += MultiplyDots::rows) {
        const Index count = std::min<Index>(MultiplyDots::rows, n - done);
        const Index first = lower ? done : n - done - count, first_solved = lower ? 0 : n - done;
        if (done > 0) {
            const BlockProduct<T> known{a.block(first, first_solved, count, done),
                                        {x + first_solved, done, 1, 1, 1},
                                        {x + first, count, 1, 1, 1},
                                        -1,
                                        true};
            multiply_dots(known);
        }
        const Index forwards = lower ? 1 : -1, start = lower ? first : first + count - 1;
        T solved[MultiplyDots::rows];
        NABLA_UNROLL
        for (int step = 0; step < MultiplyDots::rows; ++step) {
            if (step >= count) break;
            const Index i = start + step * forwards;
            const T* const row = a.data + i * a.row_stride;
            T rest = x[i];
            NABLA_UNROLL
            for (int k = 0; k < step; ++k) rest -= row[start + k * forwards] * solved[k];
            x[i] = solved[step] = diagonal == Diagonal::unit ? rest : rest / row[i];
        }
    }
}

/// Solves a * x = b in place, for one triangle of `a`, whose rows are contiguous. All of x is contiguous.
template <class T>
void substitute(const MatrixView<const T>& a, bool lower, Diagonal diagonal, const MatrixView<T>& x) {
    if (x.columns == 1) substitute_vector(a, lower, diagonal, x.data);
    else if (lower) substitute_forward(a, diagonal, x);
    else substitute_backward(a, diagonal, x);
}

template <class T>
Outcome solve_triangular_matrix(const MatrixView<const T>& a, bool lower, const T* b, const MatrixView<T>& x) {
    const Index size = x.rows * x.columns;
    Index pivot = 0;
    while (pivot < a.rows && is_finite_number(a(pivot, pivot)) && a(pivot, pivot) != 0) ++pivot;
    if (pivot == a.rows) {
        std::copy_n(b, size, x.data);
        substitute(a, lower, Diagonal::stored, x);
        if (all_finite(x.data, size)) return {};
    }
    if (!triangle_is_finite(a, lower) || !all_finite(b, size)) return {Fault::NonFinite};
    return pivot < a.rows ? Outcome{Fault::Singular, 0, pivot} : Outcome{Fault::Overflow};
}

/// Solves a * x = b, where only the lower or the upper triangle of `a` counts. b and x are rows x right_sides.
template <class T>
Outcome solve_triangular_batch(MatrixBatch batch, const T* a, bool lower, const T* b, T* x, Index right_sides) {
    const Index n = batch.rows;
    const auto general = [=](Index item) {
        return solve_triangular_matrix(matrix_at(a, item, n, n), lower, b + item * n * right_sides,
                                       matrix_at(x, item, n, right_sides));
    };
    const auto in_lanes = [=](const LaneGroup& group, T* a_lanes, bool* is_done) {
        T* const x_lanes = a_lanes + n * n * group.width;
        group.pack(a, n * n, a_lanes);
        group.pack(b, n * right_sides, x_lanes);
        group.call<SolveTriangularLanes, T>(a_lanes, n, lower, x_lanes, right_sides, is_done);
        group.unpack(x_lanes, n * right_sides, x);
    };
    return factor_batch<T>(batch.count, triangular_lane_limits.lanes_for<T>(batch.count, std::max(n, right_sides)),
                           n * (n + right_sides), n * n * (1 + right_sides), in_lanes, general);
}

} // namespace nabla::detail::NABLA_ISA
