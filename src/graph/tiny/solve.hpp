// The tiny step that solves a linear system.
#pragma once

#include "../../factor/solve.hpp"
#include "codes.hpp"

namespace nabla::detail::NABLA_ISA {

/// Elimination with partial pivoting. It doubts what `SolveLanes` doubts, but has the right sides in its lanes.
struct TinySolve {
    template <class V, class T>
    NABLA_INLINE static bool run(const TinyField* step, char* const* bases, T* x) {
        if constexpr (V::width > 1) {
            if (step[0] == 2) return solve<V, 2>(step, bases, x);
            if (step[0] == 3) return solve<V, 3>(step, bases, x);
        }
        return solve<V, 0>(step, bases, x);
    }

private:
    /// Calls `body(i)` from `first` to `end`. If the size is `Fixed` it leaves no loop, and the matrix is in registers.
    template <int Fixed, class Body>
    NABLA_INLINE static void loop(int first, int end, const Body& body) {
        if constexpr (Fixed == 0) {
            for (int i = first; i < end; ++i) body(i);
        } else {
            NABLA_UNROLL
            for (int i = 0; i < Fixed; ++i)
                if (i >= first && i < end) body(i);
        }
    }

    template <class V, int Fixed, class T>
    NABLA_INLINE static bool solve(const TinyField* step, char* const* bases, T* x) {
        constexpr std::size_t most = Fixed > 0 ? Fixed : tiny_matrix;
        const int n = Fixed > 0 ? Fixed : step[0], columns = step[1], vectors = (columns + V::width - 1) / V::width;
        const T *const from = reinterpret_cast<T*>(bases[step[2]]), *const scratch = reinterpret_cast<T*>(bases[0]);
        const TinyField *const entries = step + 3, *const sides = entries + n * n;
        const auto each = [](int first, int end, const auto& body)
                              NABLA_INLINE_LAMBDA { loop<Fixed>(first, end, body); };

        T a[most][most];
        int order[most];
        each(0, n, [&](int i) NABLA_INLINE_LAMBDA {
            order[i] = i;
            each(0, n, [&](int j) NABLA_INLINE_LAMBDA { a[i][j] = from[entries[i * n + j]]; });
        });
        bool is_fine = true;
        each(0, n, [&](int k) NABLA_INLINE_LAMBDA {
            each(k + 1, n, [&](int i) NABLA_INLINE_LAMBDA {
                if (!(std::abs(a[i][k]) > std::abs(a[k][k]))) return;
                std::swap(order[i], order[k]);
                each(0, n, [&](int j) NABLA_INLINE_LAMBDA { std::swap(a[i][j], a[k][j]); });
            });
            T largest = 0;
            each(0, k, [&](int i) NABLA_INLINE_LAMBDA { largest = std::max(largest, std::abs(a[i][k])); });
            is_fine &= is_finite_number(a[k][k]) &&
                       std::abs(a[k][k]) > largest * rounding_level<T>(tiny_matrix) + least_safe_pivot<T>;
            each(k + 1, n, [&](int i) NABLA_INLINE_LAMBDA {
                a[i][k] = (Lane<T>(a[i][k]) / a[k][k]).value;
                each(k + 1, n, [&](int j) NABLA_INLINE_LAMBDA { a[i][j] -= a[i][k] * a[k][j]; });
            });
        });

        for (int vector = 0; vector < vectors; ++vector) {
            V rows[most];
            each(0, n, [&](int i) NABLA_INLINE_LAMBDA {
                V rest = V::load(scratch + sides[order[i] * vectors + vector]);
                each(0, i, [&](int k) NABLA_INLINE_LAMBDA { rest = V::fma(V(-a[i][k]), rows[k], rest); });
                rows[i] = rest;
            });
            const auto is_padding = !V::first(columns - vector * V::width);
            each(0, n, [&](int done) NABLA_INLINE_LAMBDA {
                const int i = n - 1 - done;
                V rest = rows[i];
                each(i + 1, n, [&](int k) NABLA_INLINE_LAMBDA { rest = V::fma(V(-a[i][k]), rows[k], rest); });
                rows[i] = rest / V(a[i][i]);
                rows[i].store(x + (i * vectors + vector) * V::width);
                is_fine &= V::all(is_padding || rows[i].is_finite());
            });
        }
        return is_fine;
    }
};

} // namespace nabla::detail::NABLA_ISA
