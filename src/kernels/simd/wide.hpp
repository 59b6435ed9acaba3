// AVX-512 for matrix products in a program that was not built for it. A translation unit has only one xsimd, so this
// is the part of lane.hpp's interface that products need, written on intrinsics.
#pragma once

#include "dispatch.hpp"

#ifdef NABLA_DISPATCH_WIDE
#define NABLA_WIDE __attribute__((target("avx512f,fma"))) inline

#ifndef __clang__
#pragma GCC diagnostic push // GCC 12 warns of the deliberately undefined operands in its own AVX-512 intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

namespace nabla::detail::NABLA_ISA {

template <class T>
struct Wide {
    using Element = T;
    static constexpr int width = 64 / sizeof(T);
    static constexpr int registers = 32;

    Wide() = default;

    // Written out for the same reason as in Vec: the type must travel in memory.
    // NOLINTBEGIN(modernize-use-equals-default)
    NABLA_WIDE Wide(const Wide& other) : lanes_(other.lanes_) {}
    NABLA_WIDE Wide& operator=(const Wide& other) {
        lanes_ = other.lanes_;
        return *this;
    }
    // NOLINTEND(modernize-use-equals-default)

    template <class Number, Require<std::is_arithmetic_v<Number>> = 0>
    NABLA_WIDE Wide(Number number) {
        if constexpr (single) lanes_ = _mm512_set1_ps(static_cast<T>(number));
        else lanes_ = _mm512_set1_pd(static_cast<T>(number));
    }

    NABLA_WIDE static Wide load(const T* from) {
        if constexpr (single) return Wide(_mm512_loadu_ps(from));
        else return Wide(_mm512_loadu_pd(from));
    }
    NABLA_WIDE void store(T* to) const {
        if constexpr (single) _mm512_storeu_ps(to, lanes_);
        else _mm512_storeu_pd(to, lanes_);
    }

    NABLA_WIDE static Wide load(const T* from, Index count) {
        if constexpr (single) return Wide(_mm512_maskz_loadu_ps(prefix(count), from));
        else return Wide(_mm512_maskz_loadu_pd(prefix(count), from));
    }
    NABLA_WIDE void store(T* to, Index count) const {
        if constexpr (single) _mm512_mask_storeu_ps(to, prefix(count), lanes_);
        else _mm512_mask_storeu_pd(to, prefix(count), lanes_);
    }

    NABLA_WIDE static Wide load_into(const T* from, Index lane, Index count) {
        const auto mask = static_cast<Bits>(prefix(count) << lane);
        if constexpr (single) return Wide(_mm512_maskz_loadu_ps(mask, lane_zero(from, lane)));
        else return Wide(_mm512_maskz_loadu_pd(mask, lane_zero(from, lane)));
    }

    NABLA_WIDE Wide operator+(const Wide& other) const { return Wide(lanes_ + other.lanes_); }
    NABLA_WIDE Wide operator-(const Wide& other) const { return Wide(lanes_ - other.lanes_); }
    NABLA_WIDE Wide operator*(const Wide& other) const { return Wide(lanes_ * other.lanes_); }

    NABLA_WIDE static Wide fma(const Wide& a, const Wide& b, const Wide& c) {
        if constexpr (single) return Wide(_mm512_fmadd_ps(a.lanes_, b.lanes_, c.lanes_));
        else return Wide(_mm512_fmadd_pd(a.lanes_, b.lanes_, c.lanes_));
    }

    NABLA_WIDE T sum() const {
        if constexpr (single) return _mm512_reduce_add_ps(lanes_);
        else return _mm512_reduce_add_pd(lanes_);
    }

    NABLA_INLINE static Wide sums(const Wide* vectors) { return sums_by_zips(vectors); }
    NABLA_INLINE static void transpose(Wide* rows) { transpose_by_zips(rows); }

    NABLA_WIDE static void zip(Wide& a, Wide& b) {
        const Wide lower = interleave(a, b, 0);
        b = interleave(a, b, 1);
        a = lower;
    }

    NABLA_WIDE static void unzip(Wide& a, Wide& b) {
        const Wide evens = every_other(a, b, 0);
        b = every_other(a, b, 1);
        a = evens;
    }

    NABLA_WIDE Wide fenced() const {
        Register result = lanes_;
        __asm__("" : "+v"(result));
        return Wide(result);
    }

private:
    static constexpr bool single = sizeof(T) == 4;
    using Register __attribute__((vector_size(64))) = T;
    using Bits = std::conditional_t<single, __mmask16, __mmask8>;

    NABLA_WIDE explicit Wide(const Register& from) : lanes_(from) {}

    NABLA_WIDE static Bits prefix(Index count) { return static_cast<Bits>((1U << count) - 1); }

    /// The lower (0) or upper (1) halves of `a` and `b`, a lane of each in turn.
    NABLA_WIDE static Wide interleave(const Wide& a, const Wide& b, int half) {
        if constexpr (single) {
            const __m512i order = half == 0
                                      ? _mm512_set_epi32(23, 7, 22, 6, 21, 5, 20, 4, 19, 3, 18, 2, 17, 1, 16, 0)
                                      : _mm512_set_epi32(31, 15, 30, 14, 29, 13, 28, 12, 27, 11, 26, 10, 25, 9, 24, 8);
            return Wide(_mm512_permutex2var_ps(a.lanes_, order, b.lanes_));
        } else {
            const __m512i order =
                half == 0 ? _mm512_set_epi64(11, 3, 10, 2, 9, 1, 8, 0) : _mm512_set_epi64(15, 7, 14, 6, 13, 5, 12, 4);
            return Wide(_mm512_permutex2var_pd(a.lanes_, order, b.lanes_));
        }
    }

    /// The even (0) or odd (1) lanes of `a`, and then those of `b`.
    NABLA_WIDE static Wide every_other(const Wide& a, const Wide& b, int first) {
        if constexpr (single) {
            const __m512i evens = _mm512_set_epi32(30, 28, 26, 24, 22, 20, 18, 16, 14, 12, 10, 8, 6, 4, 2, 0);
            return Wide(_mm512_permutex2var_ps(a.lanes_, _mm512_or_si512(evens, _mm512_set1_epi32(first)), b.lanes_));
        } else {
            const __m512i evens = _mm512_set_epi64(14, 12, 10, 8, 6, 4, 2, 0);
            return Wide(_mm512_permutex2var_pd(a.lanes_, _mm512_or_si512(evens, _mm512_set1_epi64(first)), b.lanes_));
        }
    }

    Register lanes_;
};

inline bool cpu_has_avx512() { return cpu_vector_bits() == 512; }

template <class Kernel, class T, class... Arguments>
__attribute__((target("avx512f,fma"), flatten, noinline)) auto enter_avx512(Arguments... arguments) {
    return Kernel::template run<Wide<T>>(arguments...);
}

} // namespace nabla::detail::NABLA_ISA

#ifndef __clang__
#pragma GCC diagnostic pop
#endif
#endif

namespace nabla::detail::NABLA_ISA {

/// `simd_call` for a kernel that asks no more of a vector than Wide has.
template <class Kernel, class T, class... Arguments>
NABLA_INLINE auto widest_call(Arguments... arguments) {
#ifdef NABLA_DISPATCH_WIDE
    if (cpu_has_avx512()) return enter_avx512<Kernel, T>(arguments...);
#endif
    return simd_call<Kernel, T>(arguments...);
}

/// For a kernel that runs on V and calls another without inlining it. The CPU is not checked again.
template <class Kernel, class V, class... Arguments>
NABLA_INLINE auto enter_with(Arguments... arguments) {
    using T [[maybe_unused]] = typename V::Element;
#ifdef NABLA_DISPATCH_WIDE
    if constexpr (std::is_same_v<V, Wide<T>>) return enter_avx512<Kernel, T>(arguments...);
    else
#endif
#ifdef NABLA_DISPATCH
        if constexpr (std::is_same_v<V, Lane<T>>)
        return enter_fallback<Kernel, T>(arguments...);
    else if constexpr (std::is_same_v<V, Vec<T>>) return enter_avx2<Kernel, T>(arguments...);
    else
#endif
        return enter<Kernel, V>(arguments...);
}

/// The instruction set that `widest_call` uses on this CPU.
inline const char* widest_name() {
#ifdef NABLA_DISPATCH_WIDE
    if (cpu_has_avx512()) return "avx512";
#endif
    return simd_name();
}

} // namespace nabla::detail::NABLA_ISA
