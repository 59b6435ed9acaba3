// Picks the instruction set and includes xsimd for it.
//
// xsimd reads its instruction set from the compiler's macros, and plain -O2 on x86-64 means SSE2. So when the flags
// are below AVX2, we include a private copy of xsimd inside a region that the compiler builds for AVX2, and
// dispatch.hpp checks the CPU before it enters that code. Everything outside the region keeps the user's flags.
//
//   NABLA_XSIMD         xsimd's namespace, where there is SIMD
//   NABLA_DISPATCH      xsimd is AVX2 and the CPU might not be
//   NABLA_SIMD          the attribute of a function that uses xsimd
//   NABLA_DISPATCH_WIDE matrix products use AVX-512 if the CPU has it (wide.hpp)
//   NABLA_HAS_TRANSPOSE xsimd can transpose a square of vectors, which came with 13.1
//   NABLA_ISA           the kernels' namespace: files built with different flags must not share their symbols
#pragma once

#include "../../core/config.hpp"

// A file that only declares the library compiles no kernel (separate.hpp), and is spared reading xsimd.
#if !defined(NABLA_NO_SIMD) && (!defined(NABLA_SEPARATE) || defined(NABLA_IMPLEMENTATION))
#define NABLA_WANTS_SIMD
#endif

// MSVC's /arch:AVX2 includes FMA, and has no macro for it.
#if defined(__AVX2__) && (defined(__FMA__) || (defined(_MSC_VER) && !defined(__clang__)))
#define NABLA_AVX2_FMA
#endif

#if defined(__x86_64__) && defined(__GNUC__) && !defined(_WIN32) && !defined(__AVX512F__) &&                           \
    !defined(NABLA_NO_DISPATCH) && defined(NABLA_WANTS_SIMD)
#define NABLA_DISPATCH_WIDE // not on Windows, where GCC cannot align wide vectors on the stack
#include <immintrin.h>
#endif

// Elsewhere xsimd is left unread: it has nothing for us, and takes any Emscripten build for one with -msimd128.
#if defined(NABLA_WANTS_SIMD) &&                                                                                       \
    (defined(__SSE2__) || defined(_M_X64) || defined(__ARM_NEON) || defined(_M_ARM64) || defined(__wasm_simd128__))
#if __has_include(<xsimd/xsimd.hpp>)

// That file came with xsimd 13; older versions are slow or broken inside a region.
#if defined(NABLA_DISPATCH_WIDE) && !defined(NABLA_AVX2_FMA) && !defined(XSIMD_VERSION_MAJOR) &&                       \
    __has_include(<xsimd/types/xsimd_i8mm_neon64_register.hpp>)
#define NABLA_DISPATCH

// All that xsimd includes comes first, so that no standard function gets AVX2 code.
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

#pragma push_macro("__SSE3__")
#pragma push_macro("__SSSE3__")
#pragma push_macro("__SSE4_1__")
#pragma push_macro("__SSE4_2__")
#pragma push_macro("__AVX__")
#pragma push_macro("__AVX2__")
#pragma push_macro("__FMA__")
#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma")
#endif
// NOLINTBEGIN(bugprone-reserved-identifier): the pragmas do not define these in C++
#define __SSE3__ 1
#define __SSSE3__ 1
#define __SSE4_1__ 1
#define __SSE4_2__ 1
#define __AVX__ 1
#define __AVX2__ 1
#define __FMA__ 1
// NOLINTEND(bugprone-reserved-identifier)
#define xsimd nabla_xsimd
#endif

// On 64-bit ARM, xsimd 14.2 takes every compiler for Windows to be Microsoft's, and asks for a header that only it has.
// So the one file that does so is read first, with the name of the system hidden from it alone.
#if defined(_WIN32) && defined(__aarch64__) && !defined(_MSC_VER)
#include <arm_neon.h>
#include <xsimd/config/xsimd_config.hpp>
#if XSIMD_VERSION_MAJOR >= 14
#pragma push_macro("_WIN32")
#undef _WIN32
#include <xsimd/types/xsimd_neon_register.hpp>
#pragma pop_macro("_WIN32")
#endif
#endif

#include <xsimd/xsimd.hpp>

#if XSIMD_VERSION_MAJOR >= 14 || (defined(NABLA_DISPATCH) && XSIMD_VERSION_MINOR >= 1)
#define NABLA_HAS_TRANSPOSE
#endif

#ifdef NABLA_DISPATCH
// Leave no trace, so that the user's own xsimd can still follow.
#undef xsimd
#include "xsimd_macros_generated.hpp"
#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
#pragma pop_macro("__SSE3__")
#pragma pop_macro("__SSSE3__")
#pragma pop_macro("__SSE4_1__")
#pragma pop_macro("__SSE4_2__")
#pragma pop_macro("__AVX__")
#pragma pop_macro("__AVX2__")
#pragma pop_macro("__FMA__")
#define NABLA_XSIMD ::nabla_xsimd
#elif XSIMD_WITH_SSE2 || XSIMD_WITH_NEON || (defined(XSIMD_WITH_WASM) && XSIMD_WITH_WASM)
#define NABLA_XSIMD ::xsimd
#endif

#else
#pragma message("nablatensor: <xsimd/xsimd.hpp> is not on the include path, so the kernels are scalar and slow. "      \
                "Install xsimd, or define NABLA_NO_SIMD to accept that.")
#endif
#endif

#ifndef NABLA_XSIMD
#undef NABLA_DISPATCH_WIDE
#endif

#ifdef NABLA_DISPATCH
#define NABLA_SIMD __attribute__((target("avx2,fma"))) inline
#else
#define NABLA_SIMD NABLA_INLINE
#endif

#if !defined(NABLA_XSIMD)
#define NABLA_ISA isa_scalar
#elif defined(NABLA_DISPATCH)
#define NABLA_ISA isa_dispatch
#elif defined(__AVX512DQ__)
#define NABLA_ISA isa_avx512dq
#elif defined(__AVX512F__)
#define NABLA_ISA isa_avx512f
#elif defined(NABLA_AVX2_FMA)
#define NABLA_ISA isa_avx2_fma
#elif defined(__AVX2__)
#define NABLA_ISA isa_avx2
#elif defined(__AVX__)
#define NABLA_ISA isa_avx
#elif defined(__SSE4_1__)
#define NABLA_ISA isa_sse4
#elif defined(__SSSE3__) || defined(__SSE3__)
#define NABLA_ISA isa_sse3
#else
#define NABLA_ISA isa_baseline
#endif

namespace nabla::detail {
namespace NABLA_ISA {}
using namespace NABLA_ISA;
} // namespace nabla::detail
