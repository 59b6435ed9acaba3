// Householder reflectors H = I - tau v vᵀ, which mirror a vector so that all but one of its elements become zero. See
// Golub and Van Loan, "Matrix Computations", sections 5.1 and 5.2.
//
// They are stored as in LAPACK. The v of reflector k is zero before element k, which is 1. Only the rest is stored, in
// column k of a matrix below the diagonal, in place of the zeros that the reflector has made there.
#pragma once

#include "columns.hpp"

namespace nabla::detail::NABLA_ISA {

/// A sum of squares below this may have lost digits to underflow. It is a power of two.
template <class T>
inline constexpr T least_safe_square = std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon();

/// Finds the reflector k that turns the elements of x from k on into (beta, 0, ..., 0), and returns its tau. x[k]
/// becomes beta, and the rest becomes v. The squares of x may underflow, but not overflow. If x is like that already,
/// or the squares after x[k] add up to less than `negligible_square`, then tau is 0 and x stays as it is.
template <class T>
NABLA_NOINLINE T make_reflector(T* x, Index k, Index length, T negligible_square = 0) {
    T below = dot(x, x, k + 1, length), unscale = 1;
    if (below < negligible_square) return 0;
    if (below == 0) { // which may be underflow
        Index i = k + 1;
        while (i < length && x[i] == 0) ++i;
        if (i == length) return 0;
    }
    if (x[k] * x[k] + below < least_safe_square<T>) {
        unscale = least_safe_square<T>;
        scale_vector(x, 1 / least_safe_square<T>, x, k, length);
        below = dot(x, x, k + 1, length);
    }
    // Beta takes the opposite sign of alpha, so that alpha - beta does not cancel.
    const T alpha = x[k], beta = -std::copysign(square_root(alpha * alpha + below), alpha);
    scale_vector(x, 1 / (alpha - beta), x, k + 1, length);
    x[k] = beta * unscale;
    return (beta - alpha) / beta;
}

/// The register of v that starts at `position`, at or before element k, with the zeros and the 1 that are not stored.
template <class V, class T>
NABLA_INLINE V reflector_head(const T* stored, Index position, Index k) {
    return V::select(V::first(k - position), 0, V::select(V::first(k - position + 1), 1, V::load(stored + position)));
}

struct Reflect {
    template <class V, class T>
    NABLA_INLINE static void run(const T* v, T tau, Index k, const Columns<T>* matrix) {
        const Columns<T> c = *matrix;
        const Index top = register_start<V>(k);
        const V head = reflector_head<V>(v, top, k);
        for (Index j = 0; j < c.columns; ++j) {
            T* const x = c.column(j);
            const V weight = -tau * (x[k] + DotProduct::run<V>(v, x, k + 1, c.rows));
            V::fma(weight, head, V::load(x + top)).store(x + top);
            for (Index i = top + V::width; i < c.rows; i += V::width)
                V::fma(weight, V::load(v + i), V::load(x + i)).store(x + i);
        }
    }
};

/// c = H c, for the reflector k that `make_reflector` left in v: each column x becomes x - tau (v·x) v.
template <class T>
NABLA_NOINLINE void reflect(const T* v, T tau, Index k, const Columns<T>& c) {
    simd_call<Reflect, T>(v, tau, k, &c);
}

/// Which product of reflectors: Q = H0 H1 ..., of which the last applies first, or its transpose.
enum class Reflection : std::uint8_t { q, q_transposed };

inline constexpr int reflectors_per_group = 4;

/// Applies the `count` reflectors from number `first` on to all columns of c, in two passes over each column where one
/// reflector at a time would take eight. `v` is scratch memory for four columns.
struct ReflectGroup {
    template <class V, class T>
    NABLA_INLINE static void run(const Columns<T>* reflectors, const T* tau, Index first, Index count,
                                 Reflection reflection, const Columns<T>* matrix, T* v) {
        constexpr int together = V::registers == 32 || V::width > 8 ? 4 : 2; // columns in one pass
        const Columns<T> c = *matrix;
        const Index top = register_start<V>(first);

        // The reflectors are written out in the order in which they apply, with their registers interleaved. Missing
        // ones repeat the last, with tau = 0.
        T taus[size];
        for (Index i = 0; i < size; ++i) {
            const Index step = std::min(i, count - 1);
            const Index k = first + (reflection == Reflection::q ? count - 1 - step : step);
            const T* const stored = reflectors->column(k);
            taus[i] = i < count ? tau[k] : 0;
            for (Index row = top; row < c.rows; row += V::width)
                (row <= k ? reflector_head<V>(stored, row, k) : V::load(stored + row))
                    .store(v + row * size + i * V::width);
        }

        // The dot products of the reflectors with each other.
        V sums[to_size(together * size)];
        T overlaps[to_size(together * size)];
        NABLA_UNROLL
        for (V& sum : sums) sum = 0;
        for (Index row = top; row < c.rows; row += V::width) {
            const T* const registers = v + row * size;
            NABLA_UNROLL
            for (int i = 1; i < size; ++i) {
                NABLA_UNROLL
                for (int k = 0; k < i; ++k)
                    sums[pair(i, k)] =
                        V::fma(V::load(registers + i * V::width), V::load(registers + k * V::width), sums[pair(i, k)]);
            }
        }
        add_up<V, together * size>(sums, overlaps);

        for (Index column = 0; column < c.columns; column += together) {
            T* x[to_size(together)]; // past the end, the last column again
            NABLA_UNROLL
            for (int j = 0; j < together; ++j) x[j] = c.column(std::min(column + j, c.columns - 1));
            V entries[to_size(together)];

            NABLA_UNROLL
            for (V& sum : sums) sum = 0;
            for (Index row = top; row < c.rows; row += V::width) {
                NABLA_UNROLL
                for (int j = 0; j < together; ++j) entries[j] = V::load(x[j] + row);
                for_each_product<V, together>(v + row * size,
                                              [&](const V& reflector, int j, int at) NABLA_INLINE_LAMBDA {
                                                  sums[at] = V::fma(reflector, entries[j], sums[at]);
                                              });
            }
            T weights[to_size(together * size)];
            add_up<V, together * size>(sums, weights);

            // Each reflector must see the column as those before it have left it, which the overlaps make up for.
            V factors[to_size(together * size)];
            NABLA_UNROLL
            for (int at = 0; at < together * size; ++at) {
                const int i = at % size;
                NABLA_UNROLL
                for (int k = 0; k < i; ++k) weights[at] += overlaps[pair(i, k)] * weights[at - i + k];
                factors[at] = weights[at] *= -taus[i];
            }

            for (Index row = top; row < c.rows; row += V::width) {
                NABLA_UNROLL
                for (int j = 0; j < together; ++j) entries[j] = V::load(x[j] + row);
                for_each_product<V, together>(v + row * size,
                                              [&](const V& reflector, int j, int at) NABLA_INLINE_LAMBDA {
                                                  entries[j] = V::fma(reflector, factors[at], entries[j]);
                                              });
                NABLA_UNROLL
                for (int j = 0; j < together; ++j) entries[j].store(x[j] + row);
            }
        }
    }

private:
    static constexpr int size = reflectors_per_group;

    /// The place of the overlap of reflector i with the earlier reflector k.
    static constexpr int pair(int i, int k) { return i * (i - 1) / 2 + k; }

    /// Calls `visit(reflector, j, place)` for one register of each reflector and each of the columns j in a pass.
    template <class V, int Together, class T, class Visit>
    NABLA_INLINE static void for_each_product(const T* registers, const Visit& visit) {
        NABLA_UNROLL
        for (int i = 0; i < size; ++i) {
            const V reflector = V::load(registers + i * V::width);
            NABLA_UNROLL
            for (int j = 0; j < Together; ++j) visit(reflector, j, j * size + i);
        }
    }

    /// Adds up the lanes of each of the sums.
    template <class V, int Count, class T>
    NABLA_INLINE static void add_up(const V* sums, T* totals) {
        NABLA_UNROLL
        for (int i = 0; i < Count; i += V::width) V::sums(sums + i).store(totals + i);
    }
};

} // namespace nabla::detail::NABLA_ISA
