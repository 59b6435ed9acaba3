// erf and the normal distribution on vectors.
#pragma once

#include "transcendental.hpp"

namespace nabla::detail::NABLA_ISA::vec {

/// The Taylor series of erf(x) sqrt(pi) / 2x, in z = -x^2, from term N on.
template <int N, class V>
NABLA_INLINE V erf_series([[maybe_unused]] const V& z) {
    constexpr double coefficient = 1 / (factorial(N) * (2 * N + 1));
    if constexpr (N == 13) return coefficient;
    else return V::fma(erf_series<N + 1>(z), z, coefficient);
}

template <class V>
NABLA_INLINE V erf(const V& x) {
    if constexpr (V::width == 1) {
        return std::erf(x.value);
    } else if constexpr (is_single<V>) {
        // tanh(atanh(erf(x)) / 2) is close to a ratio of short polynomials.
        const V a = x.at_least_number(-4.1).at_most_number(4.1), z = a * a;
        return tanh_doubled(V::fma(a * z, polynomial(z, 0.2837667, 0.030283075, 0.002519203), a),
                            polynomial(z, 0.8862269, 0.2647972, 0.044694107, 0.0059062457, 9.8802295e-05));
    } else {
        // From 0.65 to 6, where erf reaches 1, erfc(a) e^(a^2) is a polynomial in (a - 3) / (a + 3): mpmath's
        // chebyfit, within 4e-17.
        const V a = x.abs().at_most_number(6);
        const V z = -(a * a);
        const V scaled_tail =
            polynomial((a - 3) / (a + 3), 0.17900115118138996, -0.3262335600430371, 0.24560380171233276,
                       -0.15011593650079963, 0.07166583719775284, -0.02439249931740192, 0.004269136343608129,
                       0.0007077464126758046, -0.0005970622034004394, 4.525542530260901e-05, 6.405967070091384e-05,
                       -1.2858033246908623e-05, -7.99607044181852e-06, 2.08665613148617e-06, 1.2799904536730272e-06,
                       -1.739418576208122e-07, -1.4780352489429951e-07);
        const V near_zero = erf_series<0>(z) * 1.1283791670955126 * a;
        return V::select(a < 0.65, near_zero, V::fma(-exp_of_negative(z), scaled_tail, 1)).with_sign_of(x);
    }
}

/// The chance that a standard normal variable is below x.
template <class V>
NABLA_INLINE V normal_distribution(const V& x) {
    return V::fma(erf(x * 0.7071067811865476), 0.5, 0.5);
}

inline constexpr double density_at_zero = 0.3989422804014327;

template <class V>
NABLA_INLINE V normal_density(const V& x) {
    return exp_of_negative(x * x * -0.5) * density_at_zero;
}

} // namespace nabla::detail::NABLA_ISA::vec
