// The vector kernels that the factorizations are built from. Only such inner loops are compiled for each instruction
// set; the algorithms that call them are ordinary code. Those that do little but call other functions are marked
// NABLA_COLD, which has the compiler make them small rather than fast.
//
// A vector here is a column of a `Columns` matrix (columns.hpp), which ends in enough zeros to fill the last SIMD
// register. So no loop needs a tail: a kernel that is given the range from `begin` to `end` covers whole registers, and
// masks the elements before `begin` in the first.
#pragma once

#include "../kernels/simd/dispatch.hpp"

namespace nabla::detail::NABLA_ISA {

/// The position at which the register that holds element `position` starts.
template <class V>
NABLA_INLINE Index register_start(Index position) {
    return position & -Index{V::width};
}

/// The larger in each lane; `so_far` if `next` is NaN.
template <class V>
NABLA_INLINE V larger(const V& so_far, const V& next) {
    return so_far.at_least(next);
}

/// For a number that is not negative. std::sqrt would still be ready to set errno, and to save all registers for that.
template <class T>
NABLA_INLINE T square_root(T number) {
#if defined(NABLA_VECTORS) && defined(__SSE2__) && !defined(__wasm__)
    if constexpr (std::is_same_v<T, float>) return _mm_cvtss_f32(_mm_sqrt_ss(_mm_set1_ps(number)));
    else return _mm_cvtsd_f64(_mm_sqrt_sd(_mm_set1_pd(number), _mm_set1_pd(number)));
#else
    return std::sqrt(number);
#endif
}

struct DotProduct {
    template <class V, class T>
    NABLA_INLINE static T run(const T* x, const T* y, Index begin, Index end) {
        if (begin >= end) return 0;
        Index i = register_start<V>(begin);
        V sum = V::select(V::first(begin - i), 0, V::load(x + i) * V::load(y + i));
        i += V::width;
        if (end - i > 3 * V::width) {
            // Each addition to a sum waits for the one before, so four sums run four times as fast as one.
            V sums[4] = {sum, 0, 0, 0};
            for (; end - i > 3 * V::width; i += 4 * V::width) {
                NABLA_UNROLL
                for (int j = 0; j < 4; ++j)
                    sums[j] = V::fma(V::load(x + i + j * V::width), V::load(y + i + j * V::width), sums[j]);
            }
            sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        }
        for (; i < end; i += V::width) sum = V::fma(V::load(x + i), V::load(y + i), sum);
        return sum.sum();
    }
};

/// The sum of x[i] y[i] over the range. One of the two is zero from `end` on.
template <class T>
NABLA_NOINLINE T dot(const T* x, const T* y, Index begin, Index end) {
    return simd_call<DotProduct, T>(x, y, begin, end);
}

struct ScaleVector {
    template <class V, class T>
    NABLA_INLINE static void run(T* to, T factor, const T* x, Index begin, Index end) {
        Index i = register_start<V>(begin);
        for (V factors = V::select(V::first(begin - i), 1, factor); i < end; i += V::width, factors = factor)
            (factors * V::load(x + i)).store(to + i);
    }
};

/// to = factor x over the range. Either `to` is x, whose elements before `begin` stay as they are, or `begin` is 0.
template <class T>
NABLA_NOINLINE void scale_vector(T* to, T factor, const T* x, Index begin, Index end) {
    simd_call<ScaleVector, T>(to, factor, x, begin, end);
}

struct CombineVectors {
    template <class V, class T>
    NABLA_INLINE static void run(T* to, T a, const T* x, T b, const T* y, T c, const T* z, Index begin, Index end) {
        Index i = register_start<V>(begin);
        for (auto is_before = V::first(begin - i); i < end; i += V::width, is_before = V::first(0)) {
            const V sum = V::fma(c, V::load(z + i), V::fma(b, V::load(y + i), V(a) * V::load(x + i)));
            V::select(is_before, 0, sum).store(to + i);
        }
    }
};

/// to = a x + b y + c z over the range. The elements before `begin` in the same register become zeros.
template <class T>
NABLA_NOINLINE void combine_vectors(T* to, T a, const T* x, T b, const T* y, T c, const T* z, Index begin, Index end) {
    simd_call<CombineVectors, T>(to, a, x, b, y, c, z, begin, end);
}

struct RotateVectors {
    template <class V, class T>
    NABLA_INLINE static void run(T* x, T* y, Index length, T cosine, T sine) {
        for (Index i = 0; i < length; i += V::width) {
            const V old_x = V::load(x + i), old_y = V::load(y + i);
            V::fma(-sine, old_y, old_x * cosine).store(x + i);
            V::fma(sine, old_x, old_y * cosine).store(y + i);
        }
    }
};

/// (x, y) = (cosine x - sine y, cosine y + sine x)
template <class T>
NABLA_NOINLINE void rotate_vectors(T* x, T* y, Index length, T cosine, T sine) {
    simd_call<RotateVectors, T>(x, y, length, cosine, sine);
}

} // namespace nabla::detail::NABLA_ISA
