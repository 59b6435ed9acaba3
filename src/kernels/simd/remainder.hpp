// Division with a remainder, of floats on vectors and of integers.
#pragma once

#include "transcendental.hpp"

namespace nabla::detail::NABLA_ISA::vec {

/// The exact remainder with the sign of x. For integers, that of a division by 0 is 0.
template <class V>
NABLA_INLINE V fmod(const V& x, const V& y) {
    if constexpr (is_integer<typename V::Element>) {
        return y == 0 || y == -1 ? 0 : x.value % y.value; // the processor would trap on the lowest number by -1
    } else {
        const auto by_library = [](auto dividend, auto divisor) { return std::fmod(dividend, divisor); };
        if constexpr (!V::has_fma) {
            return each_lane(x, y, by_library);
        } else {
            // While floats hold every whole number up to the quotient, its floor is right or one too large, and what a
            // multiply-add leaves of the dividend is exact.
            const V a = x.abs(), b = y.abs(), quotient = (a / b).floor();
            if (!V::all(quotient < 1 / Limits<V>::epsilon() && b.is_finite())) return each_lane(x, y, by_library);
            const V rest = V::fma(-quotient, b, a).fenced();
            return V::select(rest < 0, rest + b, rest).with_sign_of(x);
        }
    }
}

/// Whether the quotient that left this `fmod` was rounded up.
template <class V>
NABLA_INLINE typename V::Mask opposes(const V& rest, const V& y) {
    return (rest < 0 && y > 0) || (rest > 0 && y < 0);
}

/// The remainder with the sign of y.
template <class V>
NABLA_INLINE V remainder(const V& x, const V& y) {
    const V rest = fmod(x, y).fenced(), result = V::select(opposes(rest, y), rest + y, rest);
    if constexpr (is_integer<typename V::Element>) return result;
    else return result.with_sign_of(y);
}

/// The floor of the exact quotient. That of the rounded one may be greater, as for 1 and 0.1.
template <class V>
NABLA_INLINE V floor_divide(const V& x, const V& y) {
    if constexpr (is_integer<typename V::Element>) {
        return y == 0 ? 0 : y == -1 ? -x : x / y - V::select(opposes(fmod(x, y), y), 1, 0);
    } else {
        // A quotient that was rounded up to a whole number leaves more than half of the divisor.
        const V quotient = x / y, whole = quotient.floor(), rest = remainder(x, y).abs();
        const auto is_rounded_up =
            whole == quotient && !(rest < y.abs() - rest) && whole.abs() <= 2 / Limits<V>::epsilon();
        return V::select(x.is_finite() || y == 0, V::select(is_rounded_up, whole - 1, whole), quiet_nan<V>());
    }
}

} // namespace nabla::detail::NABLA_ISA::vec
