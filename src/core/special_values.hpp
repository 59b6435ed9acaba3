// Infinity and NaN, in a form that survives -ffast-math.
//
// That flag lets the compiler assume that neither occurs: it drops code that uses one as a constant, and answers
// std::isfinite and std::isnan without looking. But even finite inputs need them, for a masked score, the start of a
// maximum, or a sum that overflowed. So the library makes them and tells them only here, by bits that the compiler
// cannot see. The processor then treats them as it always does.
#pragma once

#include "config.hpp"

namespace nabla::detail {

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;

/// An exponent of all ones, and nothing else.
template <class T>
NABLA_INLINE BitsOf<T> infinity_bits() {
    constexpr std::uint32_t high_word = sizeof(T) == 4 ? 0x7F800000 : 0x7FF00000;
#if defined(__GNUC__) || defined(__clang__)
    std::uint32_t hidden = high_word;
    __asm__("" : "+r"(hidden));
#else
    const volatile std::uint32_t hidden = high_word;
#endif
    return BitsOf<T>{hidden} << (8 * sizeof(T) - 32);
}

/// Under that flag Clang warns of any function that is named just `infinity`.
template <class T>
NABLA_INLINE T positive_infinity() {
    return bit_cast<T>(infinity_bits<T>());
}

/// A quiet NaN has the first bit of the fraction set too.
template <class T>
NABLA_INLINE T quiet_nan() {
    return bit_cast<T>(infinity_bits<T>() | BitsOf<T>{1} << (std::numeric_limits<T>::digits - 2));
}

template <class T>
NABLA_INLINE BitsOf<T> magnitude_bits(T value) {
    return bit_cast<BitsOf<T>>(value) & ~BitsOf<T>{0} >> 1;
}

template <class T>
NABLA_INLINE bool is_finite_number(T value) {
    return magnitude_bits(value) < infinity_bits<T>();
}

template <class T>
NABLA_INLINE bool is_not_a_number(T value) {
    return magnitude_bits(value) > infinity_bits<T>();
}

} // namespace nabla::detail
