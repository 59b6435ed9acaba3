// Householder reflectors H = I - tau v v', stored as in LAPACK: v starts with a 1, which is left out, and the rest of
// it stands below the diagonal. See Golub and Van Loan, "Matrix Computations", sections 5.1 and 5.2.
#pragma once

#include "../kernels/gemm/matrix_view.hpp"
#include "../kernels/simd/wide.hpp"
#include "vectors.hpp"

namespace nabla::detail::NABLA_ISA {

/// A sum of squares below this may have lost digits to underflow. It is a power of two.
template <class T>
inline constexpr T least_safe_square = std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon();

/// Finds the reflector that turns x into (beta, 0, ..., 0) and returns tau, which is 0 if x is like that already.
/// x[0] becomes beta and the rest becomes v. The squares of x may underflow, but not overflow.
struct MakeReflector {
    template <class V, class T>
    NABLA_INLINE static T run(T* x, Index length) {
        T unscale = 1, square = 0;
        for (bool scaled = false;; scaled = true) {
            const T below = dot<V>(x + 1, x + 1, length - 1);
            if (below == 0 && std::all_of(x + 1, x + length, [](T entry) { return entry == 0; })) return 0;
            square = x[0] * x[0] + below;
            if (square >= least_safe_square<T> || scaled) break;
            unscale = least_safe_square<T>;
            for (Index i = 0; i < length; ++i) x[i] *= 1 / least_safe_square<T>;
        }
        // The opposite sign keeps alpha - beta from cancelling.
        const T alpha = x[0], beta = -std::copysign(std::sqrt(square), alpha);
        scale_vector<V>(1 / (alpha - beta), x + 1, length - 1);
        x[0] = beta * unscale;
        return (beta - alpha) / beta;
    }
};

/// It runs once for each column, which does not repay a copy in every kernel.
template <class V, class T>
NABLA_INLINE T make_reflector(T* x, Index length) {
    return enter_with<MakeReflector, V>(x, length);
}

/// x = H x, for the reflector that `make_reflector` left in v.
template <class V, class T>
NABLA_INLINE void apply_reflector(const T* v, T tau, T* x, Index length) {
    const T weight = tau * (x[0] + dot<V>(v + 1, x + 1, length - 1));
    x[0] -= weight;
    axpy<V>(-weight, v + 1, x + 1, length - 1);
}

/// Which product of reflectors: Q = H0 H1 ..., or its transpose.
enum class Reflection : std::uint8_t { q, q_transposed };

inline constexpr int reflectors_per_group = 4;

/// A group starts this many rows apart from the top, so that its vectors lie as those of the group before did. A load
/// that straddles two recent stores has to wait for both to reach the cache.
template <class T>
inline constexpr Index row_grid = 64 / sizeof(T);

/// The elements of scratch memory that `ReflectGroup` needs.
template <class T>
constexpr Index group_scratch(Index rows) {
    return reflectors_per_group * round_up(rows, row_grid<T>);
}

/// Applies the `count` reflectors from number `first` on to all columns of c, in two passes over each column where
/// one reflector at a time would take eight. Columns are contiguous, and c has the rows of `reflectors`.
struct ReflectGroup {
    template <class V, class T>
    NABLA_INLINE static void run(const MatrixView<const T>* reflectors, const T* tau, Index first, Index count,
                                 Reflection reflection, const MatrixView<T>* c, T* v) {
        constexpr int together = V::registers == 32 ? 4 : 2;
        const Index top = first / row_grid<T> * row_grid<T>, length = c->rows - top;
        const Index stride = round_up(length, row_grid<T>);

        // The reflectors are written out in the order in which they apply. Missing ones repeat the last, with tau = 0.
        T taus[size];
        const T* written[size];
        for (Index i = 0; i < size; ++i) {
            const Index step = std::min(i, count - 1);
            const Index number = first + (reflection == Reflection::q ? count - 1 - step : step);
            taus[i] = i < count ? tau[number] : 0;
            write_out<V>(&(*reflectors)(top, number), number - top, length, v + i * stride);
            written[i] = v + i * stride;
        }
        T overlaps[size][size];
        for (int j = 0; j < size; j += together) dots<V, together>(v, stride, written + j, length, overlaps + j);

        for (Index column = 0; column < c->columns; column += together) {
            T* columns[to_size(together)]; // past the end, the last column again
            NABLA_UNROLL
            for (int j = 0; j < together; ++j) columns[j] = &(*c)(top, std::min(column + j, c->columns - 1));
            T weights[to_size(together)][size];
            dots<V, together>(v, stride, columns, length, weights);
            // Each reflector must see the column as those before it have left it.
            NABLA_UNROLL
            for (int j = 0; j < together; ++j) {
                NABLA_UNROLL
                for (int i = 0; i < size; ++i) {
                    NABLA_UNROLL
                    for (int k = 0; k < i; ++k) weights[j][i] += overlaps[i][k] * weights[j][k];
                    weights[j][i] *= -taus[i];
                }
            }
            add_multiples<V, together>(v, stride, weights, columns, length);
        }
    }

private:
    static constexpr int size = reflectors_per_group;

    /// Zeros, a one at `diagonal`, the rest of `from`, and zeros to the end of the last vector.
    template <class V, class T>
    NABLA_INLINE static void write_out(const T* from, Index diagonal, Index length, T* to) {
        for_vectors<V>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
            V value = span.load(from + i);
            if (i <= diagonal)
                value = V::select(V::first(diagonal - i), V(0), V::select(V::first(diagonal - i + 1), V(1), value));
            value.store(to + i);
        });
    }

    template <class V, int Columns, class T>
    NABLA_INLINE static void dots(const T* v, Index stride, const T* const* columns, Index length, T (*totals)[size]) {
        V sums[to_size(Columns * size)];
        NABLA_UNROLL
        for (int i = 0; i < Columns * size; ++i) sums[i] = V(0);
        for_vectors<V>(length, [&](Index row, auto span) NABLA_INLINE_LAMBDA {
            V entries[to_size(Columns)];
            NABLA_UNROLL
            for (int j = 0; j < Columns; ++j) entries[j] = span.load(columns[j] + row);
            NABLA_UNROLL
            for (int i = 0; i < size; ++i) {
                const V reflector = V::load(v + i * stride + row);
                NABLA_UNROLL
                for (int j = 0; j < Columns; ++j)
                    sums[j * size + i] = V::fma(reflector, entries[j], sums[j * size + i]);
            }
        });
        NABLA_UNROLL
        for (int i = 0; i < Columns * size; ++i) totals[i / size][i % size] = sums[i].sum();
    }

    template <class V, int Columns, class T>
    NABLA_INLINE static void add_multiples(const T* v, Index stride, const T (*weights)[size], T* const* columns,
                                           Index length) {
        V factors[to_size(Columns * size)];
        NABLA_UNROLL
        for (int i = 0; i < Columns * size; ++i) factors[i] = V(weights[i / size][i % size]);
        for_vectors<V>(length, [&](Index row, auto span) NABLA_INLINE_LAMBDA {
            V entries[to_size(Columns)];
            NABLA_UNROLL
            for (int j = 0; j < Columns; ++j) entries[j] = span.load(columns[j] + row);
            NABLA_UNROLL
            for (int i = 0; i < size; ++i) {
                const V reflector = V::load(v + i * stride + row);
                NABLA_UNROLL
                for (int j = 0; j < Columns; ++j) entries[j] = V::fma(reflector, factors[j * size + i], entries[j]);
            }
            NABLA_UNROLL
            for (int j = 0; j < Columns; ++j) span.store(columns[j] + row, entries[j]);
        });
    }
};

/// The textbook QR factorization, a reflector at a time. Columns are contiguous.
struct ReflectColumns {
    template <class V, class T>
    NABLA_INLINE static void run(const MatrixView<T>* matrix, T* tau) {
        const MatrixView<T> a = *matrix;
        for (Index k = 0; k < std::min(a.rows, a.columns); ++k) {
            tau[k] = make_reflector<V>(&a(k, k), a.rows - k);
            for (Index j = k + 1; j < a.columns; ++j) apply_reflector<V>(&a(k, k), tau[k], &a(k, j), a.rows - k);
        }
    }
};

} // namespace nabla::detail::NABLA_ISA
