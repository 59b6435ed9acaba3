// Runs a kernel on the best vectors that the CPU has. A kernel is a struct with
//
//     template <class V> NABLA_INLINE static R run(pointers and scalars);
//
// written against the interface of lane.hpp. Every function and lambda under it that touches a V must be
// NABLA_INLINE or NABLA_INLINE_LAMBDA too, so that it lands inside the entry point and takes its instruction set.
#pragma once

#include "vec.hpp"

namespace nabla::detail::NABLA_ISA {

#if defined(NABLA_XSIMD) && defined(__ARM_NEON) && !defined(__aarch64__)
template <class T>
inline constexpr bool has_simd = std::is_same_v<T, float>; // 32-bit NEON has no double
#elif defined(NABLA_XSIMD)
template <class T>
inline constexpr bool has_simd = std::is_floating_point_v<T>;
#else
template <class T>
inline constexpr bool has_simd = false;
#endif

/// Fast paths that only pay with vectors are left out of other builds, which are often short of flash.
#ifdef NABLA_XSIMD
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

#ifdef NABLA_DISPATCH_WIDE
/// The bits of the CPU's widest vector that we use, or 0 until someone asks. It is smaller than a static with a guard.
inline int known_vector_bits = 0;

NABLA_COLD inline int find_vector_bits() {
    __builtin_cpu_init(); // a shared library's static constructors run before the program has done this
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const int bits = !has_avx2 ? 128 : __builtin_cpu_supports("avx512f") ? 512 : 256;
    __atomic_store_n(&known_vector_bits, bits, __ATOMIC_RELAXED);
    return bits;
}

NABLA_INLINE int cpu_vector_bits() {
    const int bits = __atomic_load_n(&known_vector_bits, __ATOMIC_RELAXED);
    return bits != 0 ? bits : find_vector_bits();
}
#endif

#ifdef NABLA_DISPATCH
inline bool cpu_has_avx2() { return cpu_vector_bits() >= 256; }

template <class Kernel, class T, class... Arguments>
__attribute__((target("avx2,fma"), flatten, noinline)) auto enter_avx2(Arguments... arguments) {
    return Kernel::template run<Vec<T>>(arguments...);
}

/// Few machines lack AVX2, so their copy of a kernel is built to be small and quick to compile.
template <class Kernel, class T, class... Arguments>
NABLA_COLD auto enter_fallback(Arguments... arguments) {
    return Kernel::template run<Lane<T>>(arguments...);
}
#endif

template <class Kernel, class V, class... Arguments>
NABLA_NOINLINE auto enter(Arguments... arguments) {
    return Kernel::template run<V>(arguments...);
}

/// `simd_call` for a caller that has already seen to the CPU.
template <class Kernel, class T, class... Arguments>
NABLA_INLINE auto vector_call(Arguments... arguments) {
#if defined(NABLA_DISPATCH)
    if constexpr (has_simd<T>) return enter_avx2<Kernel, T>(arguments...);
    else
#elif defined(NABLA_XSIMD)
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
        if (!cpu_has_avx2()) return enter_fallback<Kernel, T>(arguments...);
#endif
    return vector_call<Kernel, T>(arguments...);
}

/// Whether `simd_call` gives a kernel more than one lane of T on this CPU.
template <class T>
bool uses_vectors() {
#ifdef NABLA_DISPATCH
    return has_simd<T> && cpu_has_avx2();
#else
    return has_simd<T>;
#endif
}

/// The instruction set that `simd_call` uses on this CPU.
inline const char* simd_name() {
#if defined(NABLA_DISPATCH)
    return cpu_has_avx2() ? "avx2+fma" : "scalar";
#elif !defined(NABLA_XSIMD)
    return "scalar";
#elif defined(__AVX512F__)
    return "avx512";
#elif defined(NABLA_AVX2_FMA)
    return "avx2+fma";
#else
    return Arch::name();
#endif
}

template <class V>
struct WholeSpan {
    using T = typename V::Element;
    NABLA_INLINE V load(const T* from) const { return V::load(from); }
    NABLA_INLINE void store(T* to, const V& value) const { value.store(to); }
    template <class Masked = V>
    NABLA_INLINE typename Masked::Mask load(const bool* from) const {
        return Masked::load_mask(from);
    }
    template <class Mask>
    NABLA_INLINE void store(bool* to, const Mask& mask) const {
        V::store_mask(to, mask);
    }
    /// `value`, with `padding` in the lanes past the end.
    NABLA_INLINE V padded(const V& value, const V&) const { return value; }
};

template <class V>
struct PartialSpan {
    using T = typename V::Element;
    Index count;
    NABLA_INLINE V load(const T* from) const { return V::load(from, count); }
    NABLA_INLINE void store(T* to, const V& value) const {
        if constexpr (sizeof(V) == 32) store_in_pieces(to, value, count); // AVX's masked stores are slow on AMD
        else value.store(to, count);
    }
    template <class Masked = V>
    NABLA_INLINE typename Masked::Mask load(const bool* from) const {
        bool padded[to_size(V::width)] = {};
        copy_fewer_than<V::width>(padded, from, count);
        return Masked::load_mask(padded);
    }
    template <class Mask>
    NABLA_INLINE void store(bool* to, const Mask& mask) const {
        bool padded[to_size(V::width)];
        V::store_mask(padded, mask);
        copy_fewer_than<V::width>(to, padded, count);
    }
    NABLA_INLINE V padded(const V& value, const V& padding) const { return V::select(V::first(count), value, padding); }
};

/// One or the other, decided at each access.
template <class V>
struct AnySpan {
    Index count;
    template <class Stored>
    NABLA_INLINE auto load(const Stored* from) const {
        return count >= V::width ? WholeSpan<V>{}.load(from) : PartialSpan<V>{count}.load(from);
    }
    template <class Stored, class Value>
    NABLA_INLINE void store(Stored* to, const Value& value) const {
        if (count >= V::width) WholeSpan<V>{}.store(to, value);
        else PartialSpan<V>{count}.store(to, value);
    }
    NABLA_INLINE V padded(const V& value, const V& padding) const {
        return count >= V::width ? value : PartialSpan<V>{count}.padded(value, padding);
    }
};

/// Calls `body(position, span)` from `position` to `count`, a vector at a time. `span.load(p)` and `span.store(p, v)`
/// touch only what is in range, so the tail runs the same code and no value depends on its position.
template <class V, class Body>
NABLA_INLINE void for_vectors(Index count, const Body& body, Index position = 0) {
    for (; position + V::width <= count; position += V::width) body(position, WholeSpan<V>{});
    if constexpr (V::width > 1)
        if (position < count) body(position, PartialSpan<V>{count - position});
}

/// The same with one copy of the body, for bodies so long that a branch or two go unnoticed.
template <class V, class Body>
NABLA_INLINE void for_vectors_compactly(Index count, const Body& body) {
    if constexpr (V::width == 1) for_vectors<V>(count, body);
    else
        for (Index position = 0; position < count; position += V::width) body(position, AnySpan<V>{count - position});
}

} // namespace nabla::detail::NABLA_ISA
