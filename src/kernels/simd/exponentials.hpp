// The relatives of exp and log on vectors: other bases, and the hyperbolic functions.
#pragma once

#include "transcendental.hpp"

namespace nabla::detail::NABLA_ISA::vec {

inline constexpr double log2_e = 1.4426950408889634, log10_e = 0.4342944819032518;

template <class V>
NABLA_INLINE V exp2(const V& x) {
    if constexpr (V::width == 1) {
        return std::exp2(x.value);
    } else {
        const V bounded = x.at_least_number(is_single<V> ? -152 : -1077).at_most_number(Limits<V>::max_exponent);
        const V n = Nearest<V>(bounded, 1).value();
        const V fraction = small_expm1(((bounded - n).fenced() * ln_2).fenced());
        const Nearest<V> half(n, 0.5), other_half(n - half.value(), 1); // as in exp
        return V::fma(fraction, half.power_of_two(), half.power_of_two()).fenced() * other_half.power_of_two();
    }
}

template <class V>
NABLA_INLINE V log2(const V& x) {
    if constexpr (V::width == 1) {
        return std::log2(x.value);
    } else {
        const Logarithm<V> parts(x);
        return V::fma(parts.of_significand(), log2_e, parts.n);
    }
}

template <class V>
NABLA_INLINE V log10(const V& x) {
    if constexpr (V::width == 1) {
        return std::log10(x.value);
    } else {
        // log10(2) comes in two pieces, and the first times n is exact. So powers of ten give whole numbers.
        constexpr double high = is_single<V> ? 0x1.344p-2 : 0x1.34413509f4p-2;
        constexpr double low = is_single<V> ? 0x1.3509f8p-18 : 0x1.cff7988f8959bp-41;
        const Logarithm<V> parts(x);
        return V::fma(parts.n, high, V::fma(parts.of_significand(), log10_e, parts.n * low).fenced());
    }
}

/// (e^a + sign e^-a) / 2 for a >= 0. It starts from e^a / 8, which is in range a little longer than the result.
template <class V>
NABLA_INLINE V mean_of_exponentials(const V& a, double sign) {
    const Exponential<V> e(a.at_most_number(is_single<V> ? 89.9 : 710.9));
    const V eighth = e.times((e.n.biased - 3).shifted_into_exponent());
    return V::fma(eighth, 4, V(sign / 16) / eighth);
}

template <class V>
NABLA_INLINE V cosh(const V& x) {
    if constexpr (V::width == 1) return std::cosh(x.value);
    else return mean_of_exponentials(x.abs(), 1);
}

/// Below 1 the exponentials would cancel, and the Taylor series serves.
template <class V>
NABLA_INLINE V sinh(const V& x) {
    if constexpr (V::width == 1) {
        return std::sinh(x.value);
    } else {
        constexpr int last_term = is_single<V> ? 11 : 17;
        const V a = x.abs(), z = a * a, series = V::fma(alternate_terms<3, last_term>(z), (z * a).fenced(), a);
        return V::select(a < 1, series, mean_of_exponentials(a, -1)).with_sign_of(x);
    }
}

/// log(1 + excess), where that sum is a + sqrt(a^2 ± 1). If the square could overflow, the sum is just 2a.
template <class V>
NABLA_INLINE V hyperbolic_area(const V& a, const V& excess) {
    const auto is_huge = a > 0x1p60;
    return log1p(V::select(is_huge, a, excess)).fenced() + V::select(is_huge, ln_2, 0);
}

template <class V>
NABLA_INLINE V asinh(const V& x) {
    if constexpr (V::width == 1) {
        return std::asinh(x.value);
    } else {
        const V a = x.abs();
        return hyperbolic_area(a, a + a * a / (V::fma(a, a, 1).sqrt() + 1)).with_sign_of(x);
    }
}

template <class V>
NABLA_INLINE V acosh(const V& x) {
    if constexpr (V::width == 1) {
        return std::acosh(x.value);
    } else {
        const V t = (x - 1).fenced();
        return V::select(x < 1, quiet_nan<V>(), hyperbolic_area(x, t + V::fma(t, t, t + t).sqrt()));
    }
}

template <class V>
NABLA_INLINE V atanh(const V& x) {
    if constexpr (V::width == 1) {
        return std::atanh(x.value);
    } else {
        const V a = x.abs();
        return (log1p((a + a) / (V(1) - a)) * 0.5).with_sign_of(x);
    }
}

/// log(1 + e^-|x|): what a smooth maximum of two numbers that are x apart adds to the greater.
template <class V>
NABLA_INLINE V soft_margin(const V& x) {
    return log1p(exp_of_negative(-x.abs())).fenced();
}

} // namespace nabla::detail::NABLA_ISA::vec
