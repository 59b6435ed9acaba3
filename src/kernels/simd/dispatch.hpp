// Runs a kernel on the best vectors that the CPU has. A kernel is a struct with
//
//     template <class V> NABLA_INLINE static R run(pointers and scalars);
//
// written against the interface of lane.hpp. Every function and lambda under it that touches a V must be
// NABLA_INLINE or NABLA_INLINE_LAMBDA too, so that it lands inside the entry point and takes its instruction set.
#pragma once

#include "cpu.hpp"
#include "spans.hpp"
#include "vectors.hpp"

namespace nabla::detail::NABLA_ISA {

#if defined(NABLA_VECTORS) && defined(__ARM_NEON) && !defined(__aarch64__)
template <class T>
inline constexpr bool has_simd = std::is_same_v<T, float>; // 32-bit NEON has no double
#elif defined(NABLA_VECTORS)
template <class T>
inline constexpr bool has_simd = std::is_floating_point_v<T>;
#else
template <class T>
inline constexpr bool has_simd = false;
#endif

/// Fast paths that only pay with vectors are left out of other builds, which are often short of flash.
#ifdef NABLA_VECTORS
inline constexpr bool has_vectors = true;
#else
inline constexpr bool has_vectors = false;
#endif

/// A machine with neither vectors nor a heap is a microcontroller. It has no cache to plan for and counts its flash, so
/// products, convolutions and reductions are plain loops there, which need little or no workspace.
#ifdef NABLA_NO_HEAP
inline constexpr bool is_compact = !has_vectors;
#else
inline constexpr bool is_compact = false;
#endif

// The entry points: the functions into which a kernel is inlined. Nothing but `enter` calls them.

template <class Kernel, class V, class... Arguments>
NABLA_NOINLINE auto enter_plain(Arguments... arguments) {
    return Kernel::template run<V>(arguments...);
}

#ifdef NABLA_DISPATCH
/// Few machines lack AVX2, so their copy of a kernel is built to be small and quick to compile.
template <class Kernel, class V, class... Arguments>
NABLA_COLD auto enter_fallback(Arguments... arguments) {
    return Kernel::template run<V>(arguments...);
}

template <class Kernel, class V, class... Arguments>
__attribute__((target("avx2,fma"), flatten, noinline)) auto enter_avx2(Arguments... arguments) {
    return Kernel::template run<V>(arguments...);
}
#endif

#ifdef NABLA_DISPATCH_WIDE
template <class Kernel, class V, class... Arguments>
__attribute__((target("avx512f,fma"), flatten, noinline)) auto enter_avx512(Arguments... arguments) {
    return Kernel::template run<V>(arguments...);
}
#endif

/// Every kernel is entered through this function, which picks the entry point for V and does not check the CPU.
/// `IsFallback` marks the scalar copy of a kernel that most CPUs run on vectors.
template <class Kernel, class V, bool IsFallback = false, class... Arguments>
NABLA_INLINE auto enter(Arguments... arguments) {
#ifdef NABLA_DECLARATIONS_ONLY
    static_assert(sizeof(Kernel) == 0,
                  "a NABLA_SEPARATE file has reached a kernel, which would run without SIMD: a function "
                  "on the way here lacks NABLA_COMPILED_ONCE");
#endif
#ifdef NABLA_DISPATCH_WIDE
    if constexpr (std::is_same_v<V, WideVec<typename V::Element>>) return enter_avx512<Kernel, V>(arguments...);
    else
#endif
#ifdef NABLA_DISPATCH
        if constexpr (std::is_same_v<V, Vec<typename V::Element>>)
        return enter_avx2<Kernel, V>(arguments...);
    else if constexpr (IsFallback) return enter_fallback<Kernel, V>(arguments...);
    else
#endif
        return enter_plain<Kernel, V>(arguments...);
}

/// For a kernel that runs on V and calls another without inlining it.
template <class Kernel, class V, class... Arguments>
NABLA_INLINE auto enter_with(Arguments... arguments) {
    return enter<Kernel, V, V::width == 1>(arguments...);
}

/// Whether `simd_call` and `widest_call` give a kernel more than one lane of T on this CPU.
template <class T>
NABLA_INLINE bool uses_vectors() {
#ifdef NABLA_DISPATCH
    return has_simd<T> && cpu_vector_bits() >= 256;
#else
    return has_simd<T>;
#endif
}

/// `simd_call` for a caller that has already asked `uses_vectors`.
template <class Kernel, class T, class... Arguments>
NABLA_INLINE auto vector_call(Arguments... arguments) {
#ifdef NABLA_VECTORS
    if constexpr (has_simd<T>) return enter<Kernel, Vec<T>>(arguments...);
    else
#endif
        return enter<Kernel, Lane<T>>(arguments...);
}

/// `Kernel::run<V>(arguments...)` for vectors V of T. The arguments are copied, so pass large ones by pointer.
template <class Kernel, class T, class... Arguments>
NABLA_INLINE auto simd_call(Arguments... arguments) {
#ifdef NABLA_DISPATCH
    if constexpr (has_simd<T>)
        if (!uses_vectors<T>()) return enter_with<Kernel, Lane<T>>(arguments...);
#endif
    return vector_call<Kernel, T>(arguments...);
}

/// `simd_call` that also offers AVX-512. That compiles the kernel once more, so it is for those whose speed is set by
/// arithmetic, and not by memory.
template <class Kernel, class T, class... Arguments>
NABLA_INLINE auto widest_call(Arguments... arguments) {
#ifdef NABLA_DISPATCH_WIDE
    if constexpr (has_simd<T>)
        if (cpu_vector_bits() == 512) return enter<Kernel, WideVec<T>>(arguments...);
#endif
    return simd_call<Kernel, T>(arguments...);
}

/// `widest_call` for a caller that has already asked `uses_vectors`.
template <class Kernel, class T, class... Arguments>
NABLA_INLINE auto widest_lanes_call(Arguments... arguments) {
#ifdef NABLA_DISPATCH_WIDE
    if constexpr (has_simd<T>)
        if (cpu_vector_bits() == 512) return enter<Kernel, WideVec<T>>(arguments...);
#endif
    return vector_call<Kernel, T>(arguments...);
}

/// The instruction set that `simd_call` uses on this CPU.
inline const char* simd_name() {
#if defined(NABLA_DISPATCH)
    return uses_vectors<float>() ? "avx2+fma" : "scalar";
#elif !defined(NABLA_VECTORS)
    return "scalar";
#elif defined(__AVX512F__)
    return "avx512";
#elif defined(NABLA_AVX2_FMA)
    return "avx2+fma";
#elif defined(__AVX__)
    return "avx";
#elif defined(__SSE4_1__)
    return "sse4.1";
#elif defined(__aarch64__) || defined(_M_ARM64)
    return "arm64+neon";
#elif defined(__ARM_NEON)
    return "arm32+neon";
#elif defined(__wasm__)
    return "wasm";
#else
    return "sse2";
#endif
}

/// The instruction set that `widest_call` uses on this CPU.
inline const char* widest_name() {
#ifdef NABLA_DISPATCH_WIDE
    if (cpu_vector_bits() == 512) return "avx512";
#endif
    return simd_name();
}

/// Whose vector types the kernels are built on.
inline const char* vector_layer_name() {
#ifdef NABLA_VECTORS
    return Vec<float>::Native::name;
#else
    return "none";
#endif
}

} // namespace nabla::detail::NABLA_ISA
