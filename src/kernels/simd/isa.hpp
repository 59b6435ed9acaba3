// Decides which vector instructions the kernels use, and through which layer, from the compiler's macros and the
// user's.
//
//   NABLA_VECTORS       kernels run on vectors; without it they are scalar
//   NABLA_XSIMD         the vectors are xsimd's; without it they are the compiler's own
//   NABLA_DISPATCH      kernels are built for AVX2 although the flags are below it, and the CPU is checked at run time
//   NABLA_DISPATCH_WIDE the same for AVX-512
//   NABLA_ASKS_CPU      the CPU is asked at run time for its dot product of bytes
//   NABLA_ISA           the kernels' namespace: files built with different flags must not share their symbols
#pragma once

#include "../../core/config.hpp"

// MSVC's /arch:AVX2 includes FMA, and has no macro for it.
#if defined(__AVX2__) && (defined(__FMA__) || (defined(_MSC_VER) && !defined(__clang__)))
#define NABLA_AVX2_FMA
#endif

// A file that only declares the library compiles no kernel, and is spared reading any of this.
#if !defined(NABLA_NO_SIMD) && !defined(NABLA_DECLARATIONS_ONLY) &&                                                    \
    (defined(__SSE2__) || defined(_M_X64) || defined(__ARM_NEON) || defined(_M_ARM64) || defined(__wasm_simd128__)) && \
    !defined(__ARM_BIG_ENDIAN)

#if defined(__x86_64__) && defined(__GNUC__) && !defined(__AVX512F__) && !defined(NABLA_NO_DISPATCH)
#define NABLA_DISPATCH_WIDE
#ifndef NABLA_AVX2_FMA
#define NABLA_DISPATCH
#endif
#endif

// That file came with xsimd 13, the oldest that we support. Dispatch reads private copies of xsimd (target.hpp), which
// the include guards of a copy that the user has already read would hide.
#if !defined(NABLA_NO_XSIMD) && __has_include(<xsimd/types/xsimd_i8mm_neon64_register.hpp>) &&                         \
    !(defined(NABLA_DISPATCH_WIDE) && defined(XSIMD_VERSION_MAJOR))
#define NABLA_XSIMD
#endif

// On Windows, GCC misaligns a vector that is passed by value, as xsimd's are unless they are inlined. vectors.hpp has a
// remedy, but -flto keeps it from most of the code. Our layer over the compiler's vectors passes none by value.
#if (defined(_WIN64) || defined(__CYGWIN__)) && defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__)
#define NABLA_GCC_ON_WINDOWS
#ifdef __NO_INLINE__
#undef NABLA_XSIMD
#endif
#endif

// On 32-bit ARM, GCC turns its own vectors of floats back into scalars, since NEON flushes subnormal numbers there.
#if defined(NABLA_XSIMD) || (defined(__GNUC__) && !defined(__arm__))
#define NABLA_VECTORS
#elif !defined(NABLA_NO_XSIMD)
#pragma message("nablatensor: xsimd 13 or later is not on the include path, so the kernels are scalar and slow. "      \
                "Install it, or define NABLA_NO_SIMD to accept that.")
#endif

#if defined(NABLA_VECTORS) && defined(__GNUC__) && !defined(NABLA_NO_DISPATCH) &&                                      \
    (defined(__x86_64__) || (defined(__aarch64__) && defined(__linux__)))
#define NABLA_ASKS_CPU
#endif

#endif

#if !defined(NABLA_VECTORS)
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
