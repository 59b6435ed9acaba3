// Loops over contiguous vectors, to be inlined into the kernels of the factorizations.
#pragma once

#include "../kernels/simd/dispatch.hpp"

namespace nabla::detail::NABLA_ISA {

template <class V, class T>
NABLA_INLINE T dot(const T* x, const T* y, Index length) {
    V sum(0);
    Index done = 0;
    if (length >= 4 * V::width) {
        // A lone sum would wait for itself.
        V sums[4] = {V(0), V(0), V(0), V(0)};
        for (; done + 4 * V::width <= length; done += 4 * V::width) {
            NABLA_UNROLL
            for (int i = 0; i < 4; ++i)
                sums[i] = V::fma(V::load(x + done + i * V::width), V::load(y + done + i * V::width), sums[i]);
        }
        sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    }
    for_vectors<V>(length - done, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
        sum = V::fma(span.load(x + done + i), span.load(y + done + i), sum);
    });
    return sum.sum();
}

/// y += factor * x
template <class V, class T>
NABLA_INLINE void axpy(T factor, const T* x, T* y, Index length) {
    const V factors(factor);
    for_vectors<V>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
        span.store(y + i, V::fma(factors, span.load(x + i), span.load(y + i)));
    });
}

/// x *= factor
template <class V, class T>
NABLA_INLINE void scale_vector(T factor, T* x, Index length) {
    const V factors(factor);
    for_vectors<V>(length,
                   [&](Index i, auto span) NABLA_INLINE_LAMBDA { span.store(x + i, factors * span.load(x + i)); });
}

template <class V, class T>
NABLA_INLINE void copy_vector(const T* from, T* to, Index length) {
    for_vectors<V>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA { span.store(to + i, span.load(from + i)); });
}

/// Subtracts from y the first `count` vectors at x, `stride` apart, each times its weight, and calls
/// `finish(position, difference)` in place of storing. It covers whole vectors from `begin` to `end` or beyond.
template <class V, class T, class Weight, class Finish>
NABLA_INLINE void subtract_combination(const T* y, const T* x, Index stride, Index count, Index begin, Index end,
                                       const Weight& weight, const Finish& finish) {
    const auto subtract = [&](auto together) NABLA_INLINE_LAMBDA {
        constexpr int vectors = decltype(together)::value;
        for (; begin + (vectors - 1) * V::width < end; begin += vectors * V::width) {
            V rest[to_size(vectors)];
            NABLA_UNROLL
            for (int i = 0; i < vectors; ++i) rest[i] = V::load(y + begin + i * V::width);
            for (Index k = 0; k < count; ++k) {
                const V factor(weight(k));
                NABLA_UNROLL
                for (int i = 0; i < vectors; ++i)
                    rest[i] = V::fma(-factor, V::load(x + k * stride + begin + i * V::width), rest[i]);
            }
            NABLA_UNROLL
            for (int i = 0; i < vectors; ++i) finish(begin + i * V::width, rest[i]);
        }
    };
    subtract(std::integral_constant<int, 4>{});
    subtract(std::integral_constant<int, 1>{});
}

/// 0, 1, 2 and so on.
template <class V>
NABLA_INLINE V lane_numbers() {
    static constexpr typename V::Element numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return V::load(numbers);
}

/// The larger in each lane; `so_far` if `next` is NaN.
template <class V>
NABLA_INLINE V larger(const V& so_far, const V& next) {
    return V::select(next > so_far, next, so_far);
}

} // namespace nabla::detail::NABLA_ISA
