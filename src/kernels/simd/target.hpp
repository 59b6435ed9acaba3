// Builds the vector type for one instruction set. vectors.hpp reads this file, and all that it includes, up to
// twice.
//
// Plain -O2 on x86-64 means SSE2. So under dispatch all of it stands in a region that the compiler builds for AVX2 or
// AVX-512, in which the compiler's macros say the same. xsimd takes its instruction set from those macros, so each
// region has a private copy of it. Nothing of a region is left afterwards, and the user's own xsimd can still follow.
#ifdef NABLA_TARGET

#ifdef NABLA_DISPATCH_WIDE
#pragma push_macro("__SSE3__")
#pragma push_macro("__SSSE3__")
#pragma push_macro("__SSE4_1__")
#pragma push_macro("__SSE4_2__")
#pragma push_macro("__AVX__")
#pragma push_macro("__AVX2__")
#pragma push_macro("__FMA__")
#pragma push_macro("__AVX512F__")
#if defined(__clang__) && defined(NABLA_TARGET_IS_WIDE)
#pragma clang attribute push(__attribute__((target("avx512f,fma"))), apply_to = function)
#elif defined(__clang__)
#pragma clang attribute push(__attribute__((target("avx2,fma"))), apply_to = function)
#elif defined(NABLA_TARGET_IS_WIDE)
#pragma GCC push_options
#pragma GCC target("avx512f,fma")
#else
#pragma GCC push_options
#pragma GCC target("avx2,fma")
#endif
#define __SSE3__ 1
#define __SSSE3__ 1
#define __SSE4_1__ 1
#define __SSE4_2__ 1
#define __AVX__ 1
#define __AVX2__ 1
#define __FMA__ 1
#ifdef NABLA_TARGET_IS_WIDE
#define __AVX512F__ 1
#define xsimd nabla_xsimd_avx512
#else
#define xsimd nabla_xsimd_avx2
#endif
#endif

// A kernel stands outside the region, and so cannot be forced to inline what is inside. That is left to the entry point
// which inlines the kernel (dispatch.hpp).
#if defined(NABLA_DISPATCH) || defined(NABLA_TARGET_IS_WIDE)
#define NABLA_SIMD inline
#else
#define NABLA_SIMD NABLA_INLINE
#endif

#if defined(__AVX512F__)
#define NABLA_VECTOR_BYTES 64
#define NABLA_MM(name) _mm512_##name
#elif defined(__AVX__)
#define NABLA_VECTOR_BYTES 32
#define NABLA_MM(name) _mm256_##name
#else
#define NABLA_VECTOR_BYTES 16
#define NABLA_MM(name) _mm_##name
#endif

// Calls an x86 intrinsic for this width and for the element type T: `max` may be `_mm256_max_ps`.
#define NABLA_RETURN_X86(name, ...)                                                                                    \
    if constexpr (sizeof(T) == 4) return NABLA_MM(name##_ps)(__VA_ARGS__);                                             \
    else return NABLA_MM(name##_pd)(__VA_ARGS__)

// The same for AArch64: `vmaxq` may be `vmaxq_f32`.
#define NABLA_RETURN_NEON(name, ...)                                                                                   \
    if constexpr (sizeof(T) == 4) return name##_f32(__VA_ARGS__);                                                      \
    else return name##_f64(__VA_ARGS__)

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic push // GCC 12 warns of the deliberately undefined operands in its own AVX-512 intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#ifdef NABLA_XSIMD
#include <xsimd/xsimd.hpp>

#include "layer_xsimd.hpp"
#else
#include "layer_compiler.hpp"
#endif

#include "instructions.hpp"

#include "float16.hpp"
#include "vec.hpp"

#include "byte_vec.hpp"

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic pop
#endif

#undef NABLA_MM
#undef NABLA_RETURN_NEON
#undef NABLA_RETURN_X86
#undef NABLA_SIMD
#undef NABLA_VECTOR_BYTES

#ifdef NABLA_DISPATCH_WIDE
#undef xsimd
#ifdef NABLA_XSIMD
#include "xsimd_macros_generated.hpp"
#endif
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
#pragma pop_macro("__AVX512F__")
#endif

#endif
