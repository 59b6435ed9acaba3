// pow on vectors, as e^(y log x). An error in the product is a relative error in the result, and the product reaches
// the hundreds, so it is formed with twice the digits (Dekker, "A floating-point technique for extending the available
// precision", 1971).
#pragma once

#include "transcendental.hpp"

namespace nabla::detail::NABLA_ISA::vec {

/// A rounded number, and what the rounding lost.
template <class V>
struct Extended {
    V high;
    V low;

    NABLA_INLINE Extended operator*(const V& factor) const {
        const V product = (high * factor).fenced();
        return {product, V::fma(low, factor, V::fma(high, factor, -product).fenced())};
    }
    NABLA_INLINE Extended operator*(const Extended& other) const {
        const Extended product = *this * other.high;
        return {product.high, V::fma(high, other.low, product.low)};
    }
    /// This one must be the larger, or else 0.
    NABLA_INLINE Extended operator+(const Extended& other) const {
        const V sum = (high + other.high).fenced();
        return {sum, (other.high - (sum - high).fenced()).fenced() + (low + other.low)};
    }
};

/// n ln(2) + 2s + s^3 (2/3 + 2/5 s^2 + ...)
template <class V>
NABLA_INLINE Extended<V> extended_log(const Logarithm<V>& parts) {
    // The remainder of the division is f - s (2 + f), and 1 / (2 + f) is (1 - s) / 2.
    const V remainder = V::fma(-parts.s, parts.f, V::fma(parts.s, -2, parts.f).fenced());
    const Extended<V> s{parts.s, remainder * V::fma(parts.s, -0.5, 0.5)}, square = s * s;
    const V& z = square.high;
    V higher_terms;
    if constexpr (is_single<V>) higher_terms = polynomial(z, 0.40000153, 0.28547087, 0.23419763);
    else
        higher_terms = polynomial(z, 0.4000000000000227, 0.28571428570091356, 0.22222222521438076, 0.18181784230451187,
                                  0.15386763807620607, 0.1325666292971028, 0.13197801011610188);
    const Extended<V> two_thirds{2.0 / 3, is_single<V> ? -0x1p-24 / 3 : 0x1p-53 / 3};
    const Extended<V> series = square * s * (two_thirds + Extended<V>{(z * higher_terms).fenced(), 0});
    const Extended<V> octaves{(parts.n * (is_single<V> ? 0x1.62e4p-1 : 0x1.62e42fefa4p-1)).fenced(),
                              parts.n * (is_single<V> ? 0x1.7f7d1cf79abcap-20 : -0x1.8432a1b0e2634p-43)};
    return octaves + (Extended<V>{(s.high * 2).fenced(), s.low * 2} + series);
}

template <class T>
NABLA_INLINE T library_pow(T base, T exponent) {
#ifdef __MINGW32__ // It multiplies whole powers out, and the errors add up.
    return static_cast<T>(std::pow(static_cast<long double>(base), static_cast<long double>(exponent)));
#else
    return std::pow(base, exponent);
#endif
}

template <class V>
NABLA_INLINE V pow(const V& x, const V& y) {
    if constexpr (V::width == 1) {
        return library_pow(x.value, y.value);
    } else if constexpr (!V::has_fma) {
        return each_lane(x, y, [](auto base, auto exponent) { return library_pow(base, exponent); });
    } else {
        const Extended<V> product = extended_log(Logarithm<V>(x.abs())) * y;
        const auto is_in_range = product.high.abs() < 1000;
        const V magnitude = exp(product.high, V::select(is_in_range, product.low, 0));
        if (V::all(is_in_range && x > 0)) return magnitude;

        // The cases of the C standard, annex F.
        const auto is_whole = y.round() == y, is_odd = is_whole && (y * 0.5).round() != y * 0.5;
        V result = V::select(is_odd, magnitude.with_sign_of(x), magnitude);
        result = V::select(x < 0 && x.is_finite() && !is_whole, quiet_nan<V>(), result);
        return V::select(y == 0 || x == 1 || (x == -1 && is_whole && !is_odd), 1, result);
    }
}

} // namespace nabla::detail::NABLA_ISA::vec
