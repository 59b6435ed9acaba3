// tan, the inverse trigonometric functions and hypot on vectors. The polynomials were fitted for the least greatest
// relative error by Remez's exchange algorithm.
#pragma once

#include "transcendental.hpp"

namespace nabla::detail::NABLA_ISA::vec {

template <class V>
NABLA_INLINE V tan(const V& x) {
    const auto by_library = [](auto angle, auto) { return std::tan(angle); };
    if constexpr (V::width == 1) {
        return by_library(x.value, 0);
    } else {
        const ReducedAngle<V> angle(x);
        const auto is_even = V(1).negated_by_bit(angle.quarters.biased, 0) < 0; // the bias is odd
        const V ratio = V::select(is_even, angle.sine, -angle.cosine) / V::select(is_even, angle.cosine, angle.sine);
        return ReducedAngle<V>::unless_too_large(x, ratio, by_library);
    }
}

/// angle + count * pi/2, for a count from 0 to 2.
template <class V>
NABLA_INLINE V plus_quarter_turns(const V& angle, const V& count) {
    const V rest = V::fma(count, is_single<V> ? -0x1.777a5cp-25 : 0x1.1a62633145c07p-54, angle.fenced());
    return V::fma(count, 0x1.921fb54442d18p0, rest.fenced());
}

/// The angle of the point (x, y), which is first mirrored into the octant where 0 <= y <= x.
template <class V>
NABLA_INLINE V atan2(const V& y, const V& x) {
    if constexpr (V::width == 1) {
        return std::atan2(y.value, x.value);
    } else {
        const V a = y.abs(), b = x.abs();
        const auto is_steep = a > b;
        // Two zeros and two infinities have an angle too.
        const V t = V::select(a == b, V::select(a == 0, 0, 1), V::select(is_steep, b, a) / V::select(is_steep, a, b));
        const V z = t * t;
        V higher_terms;
        if constexpr (is_single<V>)
            higher_terms = polynomial(z, -0.33333153, 0.19993769, -0.14211026, 0.106658995, -0.07552005, 0.043209523,
                                      -0.016366558, 0.002920363);
        else
            higher_terms =
                polynomial(z, -0.3333333333333186, 0.19999999999755178, -0.14285714271341007, 0.11111110678881816,
                           -0.09090901237172003, 0.07692212946620926, -0.06665860466593261, 0.058773082615312756,
                           -0.05239234753324692, 0.04673954397593921, -0.04092648325952773, 0.034067975925475835,
                           -0.02582700491301293, 0.016978236718645835, -0.00918470470967118, 0.0038560514313251137,
                           -0.0011640993347926845, 0.0002230284860637534, -2.0259173260663124e-05);
        const V angle = V::fma((t * z).fenced(), higher_terms, t), side = V(1).with_sign_of(x);
        const V turned =
            plus_quarter_turns(angle * V::select(is_steep, -side, side), V::select(is_steep, 1, V(1) - side));
        return turned.with_sign_of(y);
    }
}

template <class V>
NABLA_INLINE V atan(const V& x) {
    if constexpr (V::width == 1) return std::atan(x.value);
    else return atan2(x, V(1));
}

/// asin(a) for a up to 1/2. Above that the curve is too steep for a polynomial, and this gives acos(a), which is
/// 2 asin(sqrt((1 - a) / 2)).
template <class V>
NABLA_INLINE V smaller_angle(const V& a) {
    const auto is_steep = a > 0.5;
    const V z = V::select(is_steep, V::fma(a, -0.5, 0.5), a * a).fenced(), s = V::select(is_steep, z.sqrt() * 2, a);
    V higher_terms;
    if constexpr (is_single<V>)
        higher_terms = polynomial(z, 0.16666752, 0.074953094, 0.045469172, 0.02418465, 0.042158544);
    else
        higher_terms = polynomial(z, 0.16666666666665408, 0.07500000000337097, 0.04464285682827357, 0.03038195913891642,
                                  0.02237175800883575, 0.017359705330086305, 0.013885230366534348, 0.012169242325667332,
                                  0.00652785287847465, 0.0195285761867963, -0.016224708866532454, 0.03191256376733402);
    return V::fma((s * z).fenced(), higher_terms, s);
}

template <class V>
NABLA_INLINE V asin(const V& x) {
    if constexpr (V::width == 1) {
        return std::asin(x.value);
    } else {
        const V angle = smaller_angle(x.abs());
        return V::select(x.abs() > 0.5, plus_quarter_turns(-angle, V(1)), angle).with_sign_of(x);
    }
}

template <class V>
NABLA_INLINE V acos(const V& x) {
    if constexpr (V::width == 1) {
        return std::acos(x.value);
    } else {
        const auto is_steep = x.abs() > 0.5;
        const V angle = smaller_angle(x.abs()).with_sign_of(x);
        return plus_quarter_turns(V::select(is_steep, angle, -angle), V::select(is_steep, V::select(x < 0, 2, 0), 1));
    }
}

/// A point, scaled by a power of two so that the squares of its coordinates stay in range, and its length then.
template <class V>
struct ScaledPoint {
    V scale;
    V inverse_scale;
    V length;

    NABLA_INLINE ScaledPoint(const V& x, const V& y) {
        constexpr double limit = is_single<V> ? 0x1p50 : 0x1p450, step = is_single<V> ? 0x1p90 : 0x1p600;
        const V larger = x.abs().at_least(y.abs());
        const auto is_huge = larger > limit, is_tiny = larger < 1 / limit;
        scale = V::select(is_huge, 1 / step, V::select(is_tiny, step, 1));
        inverse_scale = V::select(is_huge, step, V::select(is_tiny, 1 / step, 1));
        const V a = (x * scale).fenced(), b = (y * scale).fenced();
        length = V::fma(a, a, b * b).sqrt().fenced();
    }
};

template <class V>
NABLA_INLINE typename V::Mask is_infinite(const V& x) {
    return x.abs() == positive_infinity<V>();
}

template <class V>
NABLA_INLINE V hypot(const V& x, const V& y) {
    const ScaledPoint<V> point(x, y);
    // An infinity wins even against a NaN.
    return V::select(is_infinite(x) || is_infinite(y), positive_infinity<V>(), point.length * point.inverse_scale);
}

/// x / hypot(x, y), even where that length is out of range. It is 0 at the origin.
template <class V>
NABLA_INLINE V direction_cosine(const V& x, const V& y) {
    const ScaledPoint<V> point(x, y);
    const V cosine = V::select(point.length == 0, 0, (x * point.scale).fenced() / point.length);
    return V::select(is_infinite(x), V::select(is_infinite(y), 0.7071067811865476, 1).with_sign_of(x), cosine);
}

} // namespace nabla::detail::NABLA_ISA::vec
