// Hints to the cache and to the compiler, which change no result.
#pragma once

#include "dispatch.hpp"

namespace nabla::detail::NABLA_ISA {

/// The elements in a cache line.
template <class T>
inline constexpr Index cache_line = 64 / sizeof(T);

/// Asks the cache for the element `offset` away. That element need not exist, so its address is formed as an integer.
template <int Locality = 3, class T>
NABLA_INLINE void prefetch([[maybe_unused]] const T* from, [[maybe_unused]] Index offset = 0) {
#ifdef __GNUC__
    __builtin_prefetch(
        reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + to_size(offset) * sizeof(T)), 0,
        Locality);
#endif
}

/// The same for the L2 cache, which can wait for more lines at once.
template <class T>
NABLA_INLINE void prefetch_far(const T* from, Index offset) {
    prefetch<2>(from, offset);
}

/// For a vector that is loaded once and used several times. Otherwise GCC loads it again for each use.
template <class V>
NABLA_INLINE V in_register(const V& value) {
    if constexpr (V::width > 1) return value.fenced();
    else return value;
}

/// For the default of a hot switch, which then need not check its range.
NABLA_INLINE void never_reached() {
#ifdef __GNUC__
    __builtin_unreachable();
#endif
}

/// The same pointer or integer, but the compiler cannot know that. Otherwise GCC works out every address of an unrolled
/// loop in advance and keeps them all in memory, which can double the instructions.
template <class Value>
NABLA_INLINE Value opaque(Value value) {
#ifdef __GNUC__
    __asm__("" : "+r"(value));
#endif
    return value;
}

/// As the default of a switch, it spares the test of whether there is a case.
NABLA_INLINE void assume_unreachable() {
#ifdef __GNUC__
    __builtin_unreachable();
#endif
}

} // namespace nabla::detail::NABLA_ISA
