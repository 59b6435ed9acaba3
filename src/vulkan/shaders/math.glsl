// Our own elementary functions. GLSL's are undefined outside their domains, its log is inexact near 1, its tanh may
// overflow, and its sin is specified only from -pi to pi.

// A GPU multiplies by the reciprocal, which may be out of range. That of a significand never is.
float divide(float x, float y) {
    if (!is_finite(x) || !is_finite(y) || is_zero(y)) {
        if (!are_ordered(x, y) || magnitude_bits(x) == magnitude_bits(y)) return NOT_A_NUMBER;
        return from_bits((is_infinite(y) ? 0 : exponent_bits) | (bits_of(x) ^ bits_of(y)) & sign_bit);
    }
    int above, below;
    const float quotient = significand(x, above) / significand(y, below);
    return times_power_of_two(quotient, clamp(above - below, -252, 254));
}

float square_root(float x) {
    if (is_less(x, 0)) return NOT_A_NUMBER;
    return is_zero(x) || !is_finite(x) ? x : sqrt(x);
}

// ln 2 in two parts, of which the first times an exponent is exact (Cody and Waite, "Software manual for the
// elementary functions", 1980).
const float ln2_high = 0.693359375, ln2_low = -2.12194440e-4;

// Writes exp(x) as 2^n (1 + result), by Taylor's series.
float reduced_expm1(float x, out int n) {
    const float whole = roundEven(x * 1.44269504);
    n = int(whole);
    const float r = rounded(rounded(x - whole * ln2_high) - whole * ln2_low);
    return r + r * r * (0.5 + r * (1.0 / 6 + r * (1.0 / 24 + r * (1.0 / 120 + r * (1.0 / 720 + r * (1.0 / 5040))))));
}

float exponential(float x) {
    if (is_nan(x)) return x;
    if (is_less(x, -104)) return 0;
    if (is_less(88.722832, x)) return INFINITY;
    int n;
    const float rest = reduced_expm1(rounded(x), n);
    return times_power_of_two(1 + rounded(rest), n);
}

float expm1(float x) {
    if (!is_less(x, 20)) return exponential(x);
    int n;
    const float rest = reduced_expm1(maximum(x, -20), n);
    return is_zero(x) ? x : power_of_two(n) * rest + rounded(power_of_two(n) - 1);
}

// With x = 2^e (1 + f), by the series of 2 atanh(f / (2 + f)).
float logarithm(float x) {
    if (is_zero(x)) return negated(INFINITY);
    if (is_less(x, 0)) return NOT_A_NUMBER;
    if (!is_finite(x)) return x;
    int exponent;
    const float f = rounded(significand(x, exponent) - 1);
    const float e = float(exponent), s = f / (2 + f), z = s * s;
    const float tail = z * (2.0 / 3 + z * (2.0 / 5 + z * (2.0 / 7 + z * (2.0 / 9))));
    return rounded(e * ln2_high + rounded(f - rounded(s * (f - tail) - e * ln2_low)));
}

float log1p(float x) {
    const float sum = rounded(1 + rounded(x));
    if (is_equal(sum, 1)) return x;
    if (!is_less(0, sum) || !is_less(sum, 1e7)) return logarithm(sum);
    return logarithm(sum) - rounded(rounded(sum - 1) - rounded(x)) / sum;
}

float hyperbolic_tangent(float x) {
    if (!is_less(abs(x), 9.1)) return is_nan(x) ? x : with_sign(1, x);
    const float t = rounded(expm1(2 * abs(x)));
    return with_sign(t / (t + 2), x);
}

float sigmoid(float x) {
    const float small = exponential(-abs(x));
    return (is_less(x, 0) ? small : 1) / (1 + small);
}

// As op::Bce in nn/losses.hpp.
float binary_cross_entropy(float logit, float target) {
    const float slope = rounded(float(is_less(0, logit)) - target);
    return (is_zero(slope) ? 0 : slope * logit) + log1p(exponential(-abs(logit)));
}

// The derivative of x sigmoid(u), given u and x du/dx.
float gated_slope(float u, float scaled_slope) { return sigmoid(u) * (1 + scaled_slope * (1 - sigmoid(u))); }

const float gelu_linear = 1.59576912, gelu_cubic = 0.044715 * gelu_linear;
float gelu_tanh_slope(float x) {
    return gated_slope(x * (gelu_linear + gelu_cubic * x * x), x * (gelu_linear + 3 * gelu_cubic * x * x));
}

// 1 - erf(|x|), within 1.5e-7: formula 7.1.26 of Abramowitz and Stegun, "Handbook of mathematical functions", 1964.
float erf_tail(float x) {
    x = minimum(abs(x), 11);
    const float t = 1 / (1 + 0.3275911 * x);
    const float series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    return t * series * exponential(-x * x);
}

// Below 1, by Taylor's series.
float erf(float x) {
    if (is_less(abs(x), 1)) {
        const float z = x * x;
        float sum = 0;
        [[unroll]] for (int n = 10; n > 0; --n) sum = (sum + 1.0 / (2 * n + 1)) * z * (-1.0 / n);
        return with_sign((x + x * sum) * 1.12837917, x);
    }
    return is_nan(x) ? x : with_sign(1 - erf_tail(x), x);
}

float normal_distribution(float x) { return 0.5 * (is_less(x, -1.5) ? erf_tail(x * 0.70710678) : 1 + erf(x * 0.70710678)); }

// Writes x, at least 1/2, as quadrant * pi/2 + result. Only 96 bits of 2/pi matter to any one exponent (Payne and
// Hanek, "Radian reduction for trigonometric functions", 1983).
float reduced_angle(float x, out uint quadrant) {
    const uint two_over_pi[] = {0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB};
    const uint first = (floatBitsToUint(x) >> 23) - 120, word = first / 32, shift = first % 32;
    uvec3 window, high, low;
    [[unroll]] for (uint i = 0; i < 3; ++i)
        window[i] = two_over_pi[word + i] << shift | two_over_pi[word + i + 1] >> 1 >> (31 - shift);
    umulExtended(window, uvec3(floatBitsToUint(x) & 0x7FFFFF | 0x800000), high, low);
    uint carry;
    const uint fine = uaddCarry(low[1], high[2], carry), coarse = low[0] + high[1] + carry;
    quadrant = coarse + (1 << 29) >> 30;
    return long_to_float(fine, coarse - (quadrant << 30)) * (1.57079632679489662 * exp2(-62.0));
}

// sin(x + quarter_turns * pi/2)
float shifted_sine(float x, uint quarter_turns) {
    if (!is_finite(x)) return NOT_A_NUMBER;
    uint quadrant = 0;
    float r = x;
    if (abs(x) > 0.785) {
        r = reduced_angle(abs(x), quadrant);
        if (x < 0) r = -r, quadrant = -quadrant;
    }
    quadrant += quarter_turns;
    const float z = r * r;
    const float sine = r * (1 + z * (-1.0 / 6 + z * (1.0 / 120 + z * (-1.0 / 5040 + z * (1.0 / 362880)))));
    const float cosine = 1 + z * (-0.5 + z * (1.0 / 24 + z * (-1.0 / 720 + z * (1.0 / 40320 + z * (-1.0 / 3628800)))));
    const float result = (quadrant & 1) == 0 ? sine : cosine;
    return (quadrant & 2) == 0 ? result : -result;
}

// The special cases are those of C's pow.
float power(float x, float y) {
    if (is_zero(y) || is_equal(x, 1)) return 1;
    if (!are_ordered(x, y)) return NOT_A_NUMBER;
    const bool is_whole = is_at_most(16777216, abs(y)) || floor(y) == y;
    const bool is_odd = is_whole && is_less(abs(y), 16777216) && (int(y) & 1) != 0;
    if (is_less(x, 0) && is_finite(x) && !is_whole) return NOT_A_NUMBER;
    if (is_equal(x, -1)) return is_odd ? -1 : 1;
    float result = 1;
    if (is_zero(x) || is_infinite(x) || is_infinite(y)) {
        result = is_less(abs(x), 1) == is_less(y, 0) ? INFINITY : 0;
    } else if (is_whole && abs(y) < 32) { // by repeated squaring, which is exact where the result is
        float base = y < 0 ? divide(1, abs(x)) : abs(x);
        [[unroll]] for (int bit = 1; bit < 32; bit *= 2, base *= base)
            if ((int(abs(y)) & bit) != 0) result *= base;
    } else if (abs(y) == 0.5) {
        result = y > 0 ? square_root(abs(x)) : 1 / square_root(abs(x));
    } else {
        result = exponential(y * logarithm(abs(x)));
    }
    return is_odd ? with_sign(result, x) : result;
}
