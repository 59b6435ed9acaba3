// The functions that only elementwise operations need, on top of math.glsl. Those of GLSL may be thousands of units
// off, or overflow early.

// The angle of the point (x, y), which is first mirrored into the octant where 0 <= y <= x. As vec::atan2.
float angle_of(float x, float y) {
    if (!are_ordered(x, y)) return NOT_A_NUMBER;
    const float a = with_sign(y, 1), b = with_sign(x, 1);
    const bool is_steep = is_less(b, a);
    const float t = is_equal(a, b) ? float(!is_zero(a)) : divide(minimum(a, b), maximum(a, b)), z = t * t;
    const float high_terms = -0.07552005 + z * (0.043209523 + z * (-0.016366558 + z * 0.002920363));
    const float series = -0.33333153 + z * (0.19993769 + z * (-0.14211026 + z * (0.106658995 + z * high_terms)));
    float angle = rounded(t + t * z * series);
    if (is_steep) angle = rounded(1.57079633 - angle);
    return with_sign(bits_of(x) >= sign_bit ? 3.14159265 - angle : angle, y);
}

// The other leg of a right triangle whose hypotenuse is 1.
float cathetus(float x) { return is_at_most(abs(x), 1) ? square_root(rounded(1 - x) * rounded(1 + x)) : NOT_A_NUMBER; }

// Brings the larger of two finite numbers near 1, and returns the exponent that both have lost.
int normalize_pair(inout float x, inout float y) {
    int exponent;
    significand(maximum(abs(x), abs(y)), exponent);
    x = times_power_of_two(x, -exponent);
    y = times_power_of_two(y, -exponent);
    return exponent;
}

float hypotenuse(float x, float y) {
    if (is_infinite(x) || is_infinite(y)) return INFINITY;
    if (!are_ordered(x, y)) return NOT_A_NUMBER;
    const int exponent = normalize_pair(x, y);
    return times_power_of_two(square_root(x * x + y * y), exponent);
}

float direction_cosine(float x, float y) {
    if (is_infinite(x)) return with_sign(is_infinite(y) ? 0.70710678 : 1, x);
    if (!are_ordered(x, y)) return NOT_A_NUMBER;
    if (is_zero(x) || is_infinite(y)) return 0;
    normalize_pair(x, y);
    return x / sqrt(x * x + y * y);
}

float binary_exponential(float x) {
    if (!is_less(x, 128)) return is_nan(x) ? x : INFINITY;
    const float bounded = maximum(x, -160), whole = roundEven(bounded);
    return times_power_of_two(exponential(rounded(bounded - whole) * 0.693147181), int(whole));
}

float binary_logarithm(float x) {
    int exponent;
    const float rest = logarithm(significand(x, exponent));
    return is_finite(rest) ? float(exponent) + rest * 1.44269504 : rest;
}

// log10(2) comes in two parts, of which the first times an exponent is exact.
float decimal_logarithm(float x) {
    int exponent;
    const float rest = logarithm(significand(x, exponent)), e = float(exponent);
    return is_finite(rest) ? e * 0.301025390625 + rounded(rest * 0.434294482 + e * 4.60503898e-6) : rest;
}

// e^x / 2 for x above 64. That much is taken out first, since e^x overflows before the result does.
float half_of_huge_exponential(float x) { return is_finite(x) ? rounded(exponential(x - 64)) * 3.11757454e27 : x; }

float hyperbolic_cosine(float x) {
    const float a = with_sign(x, 1), e = exponential(a);
    return is_less(a, 64) ? 0.5 * e + 0.5 / e : half_of_huge_exponential(a);
}

float hyperbolic_sine(float x) {
    const float a = with_sign(x, 1), t = rounded(expm1(a));
    return with_sign(is_less(a, 64) ? 0.5 * (t + rounded(t / (t + 1))) : half_of_huge_exponential(a), x);
}

// The logarithm of 2x, which the next two approach.
float huge_area(float x) { return is_finite(x) ? logarithm(x) + 0.693147181 : x; }

float area_sine(float x) {
    const float a = with_sign(x, 1);
    return with_sign(is_less(a, 1e9) ? log1p(a + a * a / (1 + sqrt(1 + a * a))) : huge_area(a), x);
}

float area_cosine(float x) {
    if (is_less(x, 1)) return NOT_A_NUMBER;
    const float t = rounded(x - 1);
    return is_less(x, 1e9) ? log1p(t + square_root(t * (t + 2))) : huge_area(x);
}

float soft_margin(float x) { return log1p(exponential(-abs(x))); }

// C's fmod, which is exact: a long division of the significands as integers, eight bits at a time.
float truncated_remainder(float x, float y) {
    if (!is_finite(x) || is_nan(y) || is_zero(y)) return NOT_A_NUMBER;
    const uvec2 bits = uvec2(magnitude_bits(x), magnitude_bits(y));
    if (bits.x < bits.y) return x;
    const uvec2 exponents = max(bits >> 23, 1), digits = bits - (exponents - 1 << 23);
    uint rest = digits.x % digits.y;
    for (int gap = int(exponents.x - exponents.y); gap > 0; gap -= 8) rest = (rest << min(gap, 8)) % digits.y;
    return with_sign(times_power_of_two(float(rest), int(exponents.y) - 150), x);
}

bool opposes(float rest, float y) { return !is_zero(rest) && (bits_of(rest) ^ bits_of(y)) >= sign_bit; }

float floored_remainder(float x, float y) {
    const float rest = truncated_remainder(x, y);
    return with_sign(opposes(rest, y) && !is_nan(rest) ? rest + y : rest, y);
}

float floored_quotient(float x, float y) {
    const float rest = truncated_remainder(x, y), quotient = divide(x, y);
    if (is_nan(rest)) return is_zero(y) ? quotient : rest;
    return with_sign(roundEven(divide(x - rest, y)) - float(opposes(rest, y)), quotient);
}

// As op::Lerp in ops/blending.hpp.
float interpolated(float start, float end, float weight) {
    const float span = rounded(end - start), complement = rounded(1 - weight);
    if (!is_finite(span)) return rounded(start * complement) + rounded(end * weight);
    return is_less(weight, 0.5) ? start + weight * span : end - complement * span;
}

float hard_sigmoid(float x) { return rounded(minimum(maximum(x + 3, 0), 6) * (1.0 / 6)); }

// tanh(softplus(x)) is n / (n + 2), with n = e^x (e^x + 2).
float mish_gate(float x) {
    const float e = exponential(minimum(x, 20)), n = rounded(e * (e + 2));
    return is_less(20, x) ? 1 : rounded(n / (n + 2));
}

float mish_slope(float x) {
    const float e = exponential(minimum(x, 20)), denominator = e * (e + 2) + 2;
    return is_less(20, x) ? 1 : mish_gate(x) + 4 * x * rounded(e / denominator) * rounded((e + 1) / denominator);
}
