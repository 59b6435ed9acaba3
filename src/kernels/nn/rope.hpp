// The kernels of rotary position embedding: a table of the angles' cosines and sines, and one pass that turns pairs.
#pragma once

#include "../gemm/matrix_view.hpp"
#include "../simd/dispatch.hpp"
#include "../simd/power.hpp"

namespace nabla::detail::NABLA_ISA {

/// Pair i of `pairs` has the frequency base^(-i / pairs).
struct FrequenciesKernel {
    template <class V>
    NABLA_INLINE static void run(double base, Index pairs, double* to) {
        for_vectors_compactly<V>(pairs, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
            span.store(to + i, vec::pow(V(base), (V::lane_numbers() + i) / -pairs));
        });
    }
};

/// The cosines of a position's angles, and then their sines. In F32 an angle at position 100,000 would be off by 0.004.
struct TurnsKernel {
    template <class V, class T>
    NABLA_INLINE static void run(double position, const double* frequencies, Index pairs, T* to) {
        for_vectors_compactly<V>(pairs, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
            const V angles = (span.load(frequencies + i) * position).fenced();
            double cosines[to_size(V::width)], sines[to_size(V::width)];
            vec::shifted_sin<1>(angles).store(cosines);
            vec::shifted_sin<0>(angles).store(sines);
            const auto keep = [&](Index count) NABLA_INLINE_LAMBDA {
                for (Index lane = 0; lane < count; ++lane) to[i + lane] = static_cast<T>(cosines[lane]);
                for (Index lane = 0; lane < count; ++lane) to[pairs + i + lane] = static_cast<T>(sines[lane]);
            };
            if (pairs - i >= V::width) keep(V::width); // a constant, so that the compiler converts a whole vector
            else keep(pairs - i);
        });
    }
};

/// Turns the pairs in the contiguous rows of `x` by those of `turns`, which `TurnsKernel` wrote.
struct TurnPairsKernel {
    template <class V, class T>
    NABLA_INLINE static void run(MatrixView<const T> x, MatrixView<const T> turns, bool is_interleaved, T* y) {
        const Index pairs = x.columns / 2;
        for (Index row = 0; row < x.rows; ++row, y += x.columns) {
            const T *const from = &x(row, 0), *const cosines = &turns(row, 0);
            for_vectors<V>(pairs, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                // Interleaved pairs lie in two vectors, of which the second may be short or empty.
                const Index count = std::min<Index>(pairs - i, V::width);
                const Index lead = is_interleaved ? std::min<Index>(2 * count, V::width) : count;
                const Index first = is_interleaved ? 2 * i : i, second = first + (is_interleaved ? lead : pairs);
                constexpr bool is_whole = std::is_same_v<decltype(span), WholeSpan<V>>;
                V a = is_whole ? V::load(from + first) : V::load(from + first, lead);
                V b = is_whole ? V::load(from + second) : V::load(from + second, 2 * count - lead);
                if (is_interleaved) V::unzip(a, b);
                const V cosine = span.load(cosines + i), sine = span.load(cosines + pairs + i);
                V turned_a = V::fma(-b, sine, a * cosine), turned_b = V::fma(a, sine, b * cosine);
                if (is_interleaved) V::zip(turned_a, turned_b);
                if constexpr (is_whole) {
                    turned_a.store(y + first);
                    turned_b.store(y + second);
                } else {
                    turned_a.store(y + first, lead);
                    turned_b.store(y + second, 2 * count - lead);
                }
            });
        }
    }
};

} // namespace nabla::detail::NABLA_ISA
