// Runs a kernel on the best instructions for dot products of bytes that the CPU has. It is written as in dispatch.hpp,
// but against the interface of byte_lane.hpp:
//
//     template <class B> NABLA_INLINE static R run(pointers and scalars);
#pragma once

#include "byte_lane.hpp"
#include "dispatch.hpp"

namespace nabla::detail::NABLA_ISA {

/// From the slowest to the fastest.
enum class ByteSet {
    Plain,
    Vectors, ///< AVX2 or NEON; or AVX-512, if the flags ask for it
    Dot,     ///< the same with VNNI, or with NEON's dot product
    WideDot  ///< AVX-512 VNNI, if the flags are below AVX-512
};

#ifndef NABLA_VECTORS
template <bool HasDot>
using ByteVec = ByteLane;
#endif

// Whether the flags promise the instruction of ByteSet::Dot, and whether the CPU is asked for it. The assemblers that
// come with older compilers do not know AVX-VNNI.
#if defined(NABLA_VECTORS) && defined(__GNUC__) &&                                                                     \
    (defined(__AVX512VNNI__) || (defined(__AVXVNNI__) && !defined(__AVX512F__)) ||                                     \
     (defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)))
inline constexpr bool flags_have_byte_dot = true, asks_for_byte_dot = false;
#elif defined(NABLA_ASKS_CPU) &&                                                                                       \
    (defined(__aarch64__) || __GNUC__ >= 11 || (defined(__clang__) && __clang_major__ >= 13))
inline constexpr bool flags_have_byte_dot = false, asks_for_byte_dot = true;
#else
inline constexpr bool flags_have_byte_dot = false, asks_for_byte_dot = false;
#endif

/// Whether `byte_call_as` may be given `set`, in this build and on this CPU.
NABLA_LAZY NABLA_INLINE bool has_byte_set(ByteSet set) {
#ifdef NABLA_DISPATCH_WIDE
    if (set == ByteSet::WideDot) return cpu_vector_bits() == 512 && cpu_has_byte_dot(512);
#endif
    if (set == ByteSet::Plain) return true;
    if (set == ByteSet::WideDot || !uses_vectors<float>()) return false;
    if (set == ByteSet::Vectors) return !flags_have_byte_dot && ByteVec<false>::width > 1;
#ifdef NABLA_ASKS_CPU
    if constexpr (asks_for_byte_dot) return cpu_has_byte_dot(32 * ByteVec<true>::width);
#endif
    return flags_have_byte_dot;
}

NABLA_LAZY NABLA_NOINLINE ByteSet best_byte_set() {
    if (has_byte_set(ByteSet::WideDot)) return ByteSet::WideDot;
    if (has_byte_set(ByteSet::Dot)) return ByteSet::Dot;
    return has_byte_set(ByteSet::Vectors) ? ByteSet::Vectors : ByteSet::Plain;
}

/// Lets the entry points of dispatch.hpp, which know only floats, run a kernel on B.
template <class Kernel, class B>
struct OnBytes {
    template <class V, class... Arguments>
    NABLA_INLINE static auto run(Arguments... arguments) {
        return Kernel::template run<B>(arguments...);
    }
};

/// `Kernel::run<B>(arguments...)`, with no check of the CPU. A kernel that runs on B calls another this way.
template <class Kernel, class B, class... Arguments>
NABLA_INLINE auto enter_bytes(Arguments... arguments) {
    return enter_with<OnBytes<Kernel, B>, typename B::Floats>(arguments...);
}

/// What a kernel returns. To deduce an `auto`, the compiler would instantiate the kernel wherever a NABLA_LAZY function
/// names it, even if nobody calls that function.
template <class Kernel, class... Arguments>
using ByteResult = decltype(Kernel::template run<ByteLane>(std::declval<Arguments>()...));

template <class Kernel, class... Arguments>
NABLA_INLINE ByteResult<Kernel, Arguments...> byte_call_as([[maybe_unused]] ByteSet set, Arguments... arguments) {
#ifdef NABLA_DISPATCH_WIDE
    if (set == ByteSet::WideDot) return enter_bytes<Kernel, WideByteVec>(arguments...);
#endif
    if constexpr (flags_have_byte_dot || asks_for_byte_dot)
        if (set == ByteSet::Dot) return enter_bytes<Kernel, ByteVec<true>>(arguments...);
    if constexpr (!flags_have_byte_dot && has_vectors)
        if (set == ByteSet::Vectors) return enter_bytes<Kernel, ByteVec<false>>(arguments...);
    return enter_bytes<Kernel, ByteLane>(arguments...);
}

template <class Kernel, class... Arguments>
NABLA_INLINE ByteResult<Kernel, Arguments...> byte_call(Arguments... arguments) {
    return byte_call_as<Kernel>(best_byte_set(), arguments...);
}

} // namespace nabla::detail::NABLA_ISA
