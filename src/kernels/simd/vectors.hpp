// Defines `Vec<T>`, the vector that `simd_call` gives to a kernel, and `WideVec<T>` for AVX-512 under dispatch.
//
// The instruction set of a function cannot depend on a template parameter. So both come from one source, target.hpp,
// which is read once for each, into the namespace NABLA_TARGET. That name also tells the two layers apart.
#pragma once

#include "byte_lane.hpp"
#include "lane.hpp"

#ifdef NABLA_VECTORS

// On Windows, GCC may move a vector to the stack with an instruction that needs more alignment than the stack has there
// (GCC bug 54412). These macros make the assembler write the unaligned form of each, which is no slower.
#if defined(NABLA_GCC_ON_WINDOWS) && (defined(NABLA_DISPATCH_WIDE) || defined(__AVX__))
__asm__(".ifndef .Lnabla_moves_are_unaligned\n"
        ".set .Lnabla_moves_are_unaligned, 1\n"
        ".macro vmovaps operands:vararg\n vmovups \\operands\n .endm\n"
        ".macro vmovapd operands:vararg\n vmovupd \\operands\n .endm\n"
        ".macro vmovdqa operands:vararg\n vmovdqu \\operands\n .endm\n"
        ".macro vmovdqa32 operands:vararg\n vmovdqu32 \\operands\n .endm\n"
        ".macro vmovdqa64 operands:vararg\n vmovdqu64 \\operands\n .endm\n"
        ".endif");
#endif

// System headers must be read outside of target.hpp, or their functions would get its instruction set.
// GCC 12 warns of the deliberately undefined operands in its own AVX-512 intrinsics (its bug 105593), and under -flto
// no pragma silences it. So while its headers are read, those operands are zeros, which no instruction looks at either.
// NOLINTBEGIN(bugprone-reserved-identifier)
#if defined(__GNUC__) && __GNUC__ == 12
#define NABLA_UNDEFINED_void(name, Type) name(void)
#define NABLA_UNDEFINED_(name, Type) (Type{})
#define _mm512_undefined_ps(none) NABLA_UNDEFINED_##none(_mm512_undefined_ps, __m512)
#define _mm512_undefined_pd(none) NABLA_UNDEFINED_##none(_mm512_undefined_pd, __m512d)
#define _mm512_undefined_epi32(none) NABLA_UNDEFINED_##none(_mm512_undefined_epi32, __m512i)
#define _mm_undefined_si128(none) NABLA_UNDEFINED_##none(_mm_undefined_si128, __m128i)
#endif
// NOLINTEND(bugprone-reserved-identifier)

#if defined(__ARM_NEON) && !defined(_M_ARM64)
#include <arm_neon.h>
#elif defined(__wasm__)
#include <wasm_simd128.h>
#elif defined(NABLA_DISPATCH_WIDE) && !defined(__clang__) && __GNUC__ <= 16 && !defined(__FMA4__) &&                   \
    !defined(_IMMINTRIN_H_INCLUDED)
// GCC takes most of a second to read <immintrin.h>, so we read only the parts that we need, and stand in for its
// include guard meanwhile. The user can still include the whole afterwards.
#define NABLA_BORROWS_GUARD
#define _IMMINTRIN_H_INCLUDED
// clang-format off
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <avx512fintrin.h>
#include <avx512dqintrin.h> // xsimd 13.0 names some of it
#include <fmaintrin.h>
// clang-format on
using __mmask32 = unsigned int; // xsimd names these two, which belong to a part that we leave out
using __mmask64 = unsigned long long;
#elif defined(NABLA_DISPATCH_WIDE) || defined(__SSE3__) || defined(_M_X64)
#include <immintrin.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

#ifdef NABLA_UNDEFINED_
#undef NABLA_UNDEFINED_void
#undef NABLA_UNDEFINED_
#undef _mm512_undefined_ps
#undef _mm512_undefined_pd
#undef _mm512_undefined_epi32
#undef _mm_undefined_si128
#endif

#if defined(NABLA_XSIMD) && defined(NABLA_DISPATCH_WIDE) // all that xsimd includes
#include <array>
#include <cassert>
#include <climits>
#include <complex>
#include <functional>
#include <memory>
#include <numeric>
#include <ostream>
#include <tuple>
#if __cplusplus > 201703L
#include <bit>
#include <version>
#endif
#endif

// On 64-bit ARM, xsimd 14.2 takes every compiler for Windows to be Microsoft's, and asks for a header that only it has.
// So the one file that does so is read first, with the name of the system hidden from it alone.
#if defined(NABLA_XSIMD) && defined(_WIN32) && defined(__aarch64__) && !defined(_MSC_VER)
#include <xsimd/config/xsimd_config.hpp>
#if XSIMD_VERSION_MAJOR >= 14
#pragma push_macro("_WIN32")
#undef _WIN32
#include <xsimd/types/xsimd_neon_register.hpp>
#pragma pop_macro("_WIN32")
#endif
#endif

#ifdef NABLA_XSIMD
#define NABLA_TARGET through_xsimd
#else
#define NABLA_TARGET through_compiler
#endif
#include "target.hpp"
namespace nabla::detail::NABLA_ISA {
using NABLA_TARGET::Vec;
}
#undef NABLA_TARGET

#ifdef NABLA_DISPATCH_WIDE
#ifdef NABLA_XSIMD
#define NABLA_TARGET wide_through_xsimd
#else
#define NABLA_TARGET wide_through_compiler
#endif
#define NABLA_TARGET_IS_WIDE
#include "target.hpp"
namespace nabla::detail::NABLA_ISA {
template <class T>
using WideVec = NABLA_TARGET::Vec<T>;
} // namespace nabla::detail::NABLA_ISA
#undef NABLA_TARGET_IS_WIDE
#undef NABLA_TARGET
#endif

#ifdef NABLA_BORROWS_GUARD
#undef NABLA_BORROWS_GUARD
#undef _IMMINTRIN_H_INCLUDED
#endif

#endif
