// exp, log, sin and their relatives on vectors. docs/operations.md gives their error bounds.
//
// Most bring their argument into a short range, in steps that are exact (Cody and Waite, "Software Manual for the
// Elementary Functions", 1980), and evaluate a polynomial there. Unless that is a Taylor series, it was fitted for the
// least greatest relative error (Lawson, "Contributions to the theory of linear least maximum approximation", 1961).
// They are ours rather than xsimd's because those give wrong signs under -ffast-math, and pick their method by what the
// other lanes hold.
#pragma once

#include "dispatch.hpp"

namespace nabla::detail::NABLA_ISA::vec {

template <class V>
inline constexpr bool is_single = sizeof(typename V::Element) == 4;

template <class V>
using Limits = std::numeric_limits<typename V::Element>;

inline constexpr double ln_2 = 0.6931471805599453;

template <class V>
NABLA_INLINE V positive_infinity() {
    return detail::positive_infinity<typename V::Element>();
}

template <class V>
NABLA_INLINE V quiet_nan() {
    return detail::quiet_nan<typename V::Element>();
}

/// Tells the compiler that a case is rare, so that it keeps the constants of the usual one in registers.
NABLA_INLINE bool rarely(bool condition) {
#ifdef __GNUC__
    return __builtin_expect(static_cast<long>(condition), 0) != 0;
#else
    return condition;
#endif
}

/// The greater; NaN if either is.
template <class V>
NABLA_INLINE V maximum(const V& a, const V& b) {
    return V::select(a.is_nan(), a, b.at_least(a));
}

template <class V>
NABLA_INLINE V minimum(const V& a, const V& b) {
    return V::select(a.is_nan(), a, b.at_most(a));
}

/// Applies a scalar function to each lane, for rare or awkward cases.
template <class V, class Function>
NABLA_INLINE V each_lane(const V& x, const V& y, const Function& function) {
    typename V::Element xs[to_size(V::width)];
    typename V::Element ys[to_size(V::width)];
    x.store(xs);
    y.store(ys);
    for (int lane = 0; lane < V::width; ++lane) xs[lane] = function(xs[lane], ys[lane]);
    return V::load(xs);
}

/// By Horner's rule, from the constant term up.
template <class V, class... Rest>
NABLA_INLINE V polynomial([[maybe_unused]] const V& x, double constant, Rest... rest) {
    if constexpr (sizeof...(Rest) == 0) return constant;
    else return V::fma(polynomial(x, rest...), x, constant);
}

/// x - n * (the sum of the pieces). All pieces but the last have so few bits that their products with n are exact.
template <class V, class... Pieces>
NABLA_INLINE V reduced(V x, const V& n, Pieces... pieces) {
    ((x = V::fma(n, -pieces, x).fenced()), ...);
    return x;
}

/// The whole number nearest to x * factor. Adding a large constant rounds it, and leaves it in the lowest bits.
template <class V>
struct Nearest {
    static constexpr double offset = (is_single<V> ? 0x1.8p23 : 0x1.8p52) + (Limits<V>::max_exponent - 1);
    V biased;

    NABLA_INLINE Nearest(const V& x, double factor) : biased(V::fma(x, factor, offset).fenced()) {}
    NABLA_INLINE V value() const { return (biased - offset).fenced(); }
    /// 2 to its power, which must be a normal number. One step below those it is 0.
    NABLA_INLINE V power_of_two() const { return biased.shifted_into_exponent(); }
};

/// e^r - 1, for r within ln(2) / 2 of 0.
template <class V>
NABLA_INLINE V small_expm1(const V& r) {
    V higher_terms;
    if constexpr (is_single<V>)
        higher_terms = polynomial(r, 0.49999997, 0.16666546, 0.041667435, 0.008366272, 0.0013870696);
    else
        higher_terms = polynomial(r, 0.5000000000000006, 0.1666666666666664, 0.04166666666657571, 0.008333333333364635,
                                  0.0013888888931632936, 0.0001984126976205549, 2.480150528478286e-05,
                                  2.755737567073817e-06, 2.762602594996373e-07, 2.5062384295317607e-08);
    return V::fma(r * r, higher_terms, r).fenced();
}

/// e^x = 2^n (1 + fraction)
template <class V>
struct Exponential {
    Nearest<V> n;
    V fraction;

    /// `Rest` is a second, much smaller part of the argument, if there is one.
    template <class... Rest>
    NABLA_INLINE explicit Exponential(const V& x, const Rest&... rest) : n(x, 1 / ln_2) {
        V r;
        if constexpr (is_single<V>) r = (reduced(x, n.value(), 0x1.62e4p-1, 0x1.7f7d1cp-20) + ... + rest);
        else r = (reduced(x, n.value(), 0x1.62e42fefa4p-1, -0x1.8432a1b0e2634p-43) + ... + rest);
        fraction = small_expm1(r);
    }

    NABLA_INLINE V times(const V& scale) const { return V::fma(fraction, scale, scale).fenced(); }
};

/// e^(x + rest)
template <class V, class... Rest>
NABLA_INLINE V exp(const V& x, const Rest&... rest) {
    if constexpr (V::width == 1) {
        return std::exp(x.value);
    } else {
        const bool is_moderate = !V::any(x.abs() > (is_single<V> ? 64 : 640));
        const Exponential<V> e(
            is_moderate ? x : x.at_least_number(is_single<V> ? -104 : -746).at_most_number(is_single<V> ? 88.9 : 709.9),
            rest...);
        if (is_moderate) return e.times(e.n.power_of_two());
        // 2^n comes in two factors, since alone it may be out of range when the result is not.
        const Nearest<V> half(e.n.value(), 0.5), other_half(e.n.value() - half.value(), 1);
        return e.times(half.power_of_two()) * other_half.power_of_two();
    }
}

/// e^x for x <= 0, as softmax needs it: without branches, and 0 where the result would be subnormal and slow.
template <class V>
NABLA_INLINE V exp_of_negative(const V& x) {
    if constexpr (V::width == 1) {
        return std::exp(x.value);
    } else {
        const Exponential<V> e(x.at_least_number(is_single<V> ? -88 : -709));
        return e.times(e.n.power_of_two());
    }
}

template <class V>
NABLA_INLINE V expm1(const V& x) {
    if constexpr (V::width == 1) {
        return std::expm1(x.value);
    } else {
        const Exponential<V> e(x.at_least_number(-40).at_most_number(is_single<V> ? 88.9 : 709.9));
        const V scale = (e.n.biased - 1).shifted_into_exponent(); // half of 2^n, which may be out of range
        const V half = V::fma(e.fraction, scale, (scale - 0.5).fenced()).fenced();
        return V::select(x.abs() < 0x1p-60, x, half + half);
    }
}

/// x = 2^n (1 + f), and log(1 + f) = 2 atanh(s) with s = f / (2 + f).
template <class V>
struct Logarithm {
    V n;
    V f;
    V s;

    NABLA_INLINE explicit Logarithm(const V& x) {
        V significand = x.significand();
        n = x.exponent();
        if (rarely(V::any(!(x >= Limits<V>::min() && x <= Limits<V>::max())))) {
            const auto is_subnormal = x < Limits<V>::min();
            const V normal = V::select(is_subnormal, x * 0x1p54, x);
            significand = normal.significand();
            n = normal.exponent() - V::select(is_subnormal, 54, 0);
            // Where the logarithm is not finite, n carries it.
            n = V::select(x.is_finite(), n, x);
            n = V::select(x == 0, -positive_infinity<V>(), V::select(x < 0, quiet_nan<V>(), n));
        }
        f = (significand - 1).fenced();
        s = (f / (significand + 1)).fenced();
    }

    /// log(1 + f)
    NABLA_INLINE V of_significand() const {
        const V z = s * s;
        V higher_terms;
        if constexpr (is_single<V>) higher_terms = polynomial(z, 0.66666776, 0.39977568, 0.2987146);
        else
            higher_terms = polynomial(z, 0.6666666666666735, 0.3999999999940984, 0.28571428743501187, 0.222221984542414,
                                      0.18183570767075327, 0.15313878977416812, 0.1479773451769802);
        // The first term, 2s, is written as f - s f, since f is exact and s is not.
        return V::fma(s, V::fma(z, higher_terms, -f).fenced(), f).fenced();
    }
};

template <class V>
NABLA_INLINE V log(const V& x) {
    if constexpr (V::width == 1) {
        return std::log(x.value);
    } else {
        const Logarithm<V> parts(x);
        const V rest = parts.of_significand();
        // A float happens to hold ln(2) almost exactly. A double needs two pieces.
        if constexpr (is_single<V>) return V::fma(parts.n, ln_2, rest);
        else return V::fma(parts.n, 0x1.62e42feep-1, V::fma(parts.n, 0x1.a39ef35793c76p-33, rest).fenced());
    }
}

template <class V>
NABLA_INLINE V log1p(const V& x) {
    if constexpr (V::width == 1) {
        return std::log1p(x.value);
    } else {
        // The logarithm of the rounded sum, and to first order that of what the rounding lost.
        const V sum = (x + 1).fenced();
        const V lost = (x - (sum - 1).fenced()).fenced();
        const V result = log(sum) + V::select(sum > 0 && sum < 0x1p60, lost / sum, 0);
        return V::select(sum == 1, x, result);
    }
}

/// tanh(2a), where 2 tanh(a) = p / q. The curve is flat where it reaches 1, so a rough argument gives a smooth result.
/// The divisor is p^2 / 4 + q^2, written so that it is never less than the dividend: the result never passes 1.
template <class V>
NABLA_INLINE V tanh_doubled(const V& p, const V& q) {
    const V product = (p * q).fenced(), gap = V::fma(p.abs(), -0.5, q).fenced();
    return product / V::fma(gap, gap, product.abs()).fenced();
}

template <class V>
NABLA_INLINE V tanh(const V& x) {
    if constexpr (V::width == 1) {
        return std::tanh(x.value);
    } else if constexpr (is_single<V>) {
        const V a = x.at_least_number(-9.5).at_most_number(9.5), z = a * a;
        return tanh_doubled(V::fma(a * z, polynomial(z, 0.029748748, 0.00011370689), a),
                            polynomial(z, 1, 0.113082045, 0.00120391742, 1.21737625e-06));
    } else {
        // By the addition theorem, from the tanh of a small remainder and tanh(n ln(2) / 2) = (2^n - 1) / (2^n + 1).
        const V a = x.at_least_number(-20).at_most_number(20);
        const Nearest<V> n(a, 2 / ln_2);
        const V r = reduced(a, n.value(), ln_2 / 2); // one piece will do, since tanh flattens faster than n grows
        const V of_rest = r * polynomial(r * r, 1, -0.33333333333332477, 0.13333333332779357, -0.05396825277451961,
                                         0.021869370158307703, -0.0088572901398079, 0.0034446073196233557);
        const V above = (n.power_of_two() + 1).fenced(), shortfall = (V(1) - n.power_of_two()).fenced();
        return V::fma(above, of_rest, -shortfall) / V::fma(-shortfall, of_rest, above);
    }
}

template <class V>
NABLA_INLINE V sigmoid(const V& x) {
    const V e = exp_of_negative(-x.abs()); // never overflows, so tiny results keep their digits
    return V::select(x >= 0, 1, e) / (e + 1);
}

/// sigmoid(x) sigmoid(-x), which keeps its digits in both tails.
template <class V>
NABLA_INLINE V sigmoid_slope(const V& x) {
    const V e = exp_of_negative(-x.abs()), sum = e + 1;
    return e / (sum * sum);
}

constexpr double factorial(int n) { return n == 0 ? 1 : n * factorial(n - 1); }

/// 1/First! + z/(First + 2)! + z^2/(First + 4)! + ... up to Last!
template <int First, int Last, class V>
NABLA_INLINE V alternate_terms([[maybe_unused]] const V& z) {
    constexpr double coefficient = 1 / factorial(First);
    if constexpr (First == Last) return coefficient;
    else return V::fma(alternate_terms<First + 2, Last>(z), z, coefficient);
}

/// x = quarters * pi/2 + r, with the sine and the cosine of r.
template <class V>
struct ReducedAngle {
    Nearest<V> quarters;
    V sine;
    V cosine;

    NABLA_INLINE explicit ReducedAngle(const V& x) : quarters(x, 0.6366197723675814) {
        const V n = quarters.value();
        V r;
        if constexpr (!is_single<V>)
            r = reduced(x, n, 0x1.921fb544p0, 0x1.0b4611a6p-34, 0x1.3198a2ep-69, 0x1.b839a252049c1p-104);
        else if constexpr (V::has_fma) // whose products are exact with pieces of any length
            r = reduced(x, n, 0x1.921fb4p0, 0x1.4442dp-24, 0x1.84698ap-48);
        else r = reduced(x, n, 0x1.92p0, 0x1.fb4p-12, 0x1.444p-24, 0x1.68cp-39, 0x1.1a6264p-54);
        const V z = r * r;
        V higher_terms;
        if constexpr (is_single<V>) {
            higher_terms = polynomial(z, -0.16666654, 0.008332151, -0.00019513929);
            cosine = polynomial(z, 1, -0.5, 0.041666646, -0.0013887302, 2.443162e-05);
        } else {
            higher_terms = -alternate_terms<3, 17>(-z);
            cosine = alternate_terms<0, 16>(-z);
        }
        sine = V::fma(V::fma(z, higher_terms, 0).fenced(), r, r); // adding 0 lets the sine of -0 keep its sign
    }

    /// Where the quarters have more bits than the pieces allow, a scalar function takes over.
    template <class Function>
    NABLA_INLINE static V unless_too_large(const V& x, const V& result, const Function& by_library) {
        using T = typename V::Element;
        constexpr T limit = is_single<V> ? 12000 : 1000000;
        if (!rarely(V::any(x.abs() > limit))) return result;
        return each_lane(x, result,
                         [&](T angle, T value) { return std::abs(angle) > limit ? by_library(angle, angle) : value; });
    }
};

/// sin(x + Quarters * pi/2), for an x that has been reduced.
template <int Quarters, class V>
NABLA_INLINE V shifted_sin(const V& x, const ReducedAngle<V>& angle) {
    const auto by_library = [](auto large, auto) { return Quarters == 0 ? std::sin(large) : std::cos(large); };
    // It is in the lowest two bits, once the 1 has filled up the bias.
    const V quadrant = angle.quarters.biased + (1 + Quarters);
    const V result =
        V::select(V(1).negated_by_bit(quadrant, 0) < 0, angle.cosine, angle.sine).negated_by_bit(quadrant, 1);
    return ReducedAngle<V>::unless_too_large(x, result, by_library);
}

template <int Quarters, class V>
NABLA_INLINE V shifted_sin(const V& x) {
    if constexpr (V::width == 1) return Quarters == 0 ? std::sin(x.value) : std::cos(x.value);
    else return shifted_sin<Quarters>(x, ReducedAngle<V>(x));
}

} // namespace nabla::detail::NABLA_ISA::vec
