// Floats by their bits.
//
// A driver's compiler may regroup arithmetic, ignore the sign of zero, and assume that no NaN or infinity occurs. Vulkan
// has ways to forbid that, but SignedZeroInfNanPreserve is optional, and under Metal `precise` turns every operation
// into a call that is not optimized. So we use neither, and leave the compiler nothing to reason from: special values
// are made, recognized and compared as integers, which first pass through a zero that is known only at run time.

// No dispatch has more than one layer of groups.
uint hidden_zero() { return 1u - gl_NumWorkGroups.z; }
uint bits_of(float x) { return floatBitsToUint(x) + hidden_zero(); }
float from_bits(uint bits) { return uintBitsToFloat(bits + hidden_zero()); }

// The same number. The arithmetic that gave it cannot be regrouped with the arithmetic that uses it.
float rounded(float x) { return from_bits(floatBitsToUint(x)); }

const uint sign_bit = 0x80000000u, exponent_bits = 0x7F800000u;
#define NOT_A_NUMBER from_bits(0x7FC00000u)
#define INFINITY from_bits(exponent_bits)

uint magnitude_bits(float x) { return bits_of(x) & ~sign_bit; }
bool is_nan(float x) { return magnitude_bits(x) > exponent_bits; }
bool is_infinite(float x) { return magnitude_bits(x) == exponent_bits; }
bool is_finite(float x) { return magnitude_bits(x) < exponent_bits; }
bool is_zero(float x) { return magnitude_bits(x) == 0; }
float with_sign(float x, float of) { return from_bits(magnitude_bits(x) | bits_of(of) & sign_bit); }
float negated(float x) { return from_bits(bits_of(x) ^ sign_bit); }

// Integers in the same order as the floats. Both zeros give 0.
int order_of(float x) { return bits_of(x) >= sign_bit ? -int(magnitude_bits(x)) : int(magnitude_bits(x)); }
bool are_ordered(float x, float y) { return max(magnitude_bits(x), magnitude_bits(y)) <= exponent_bits; }
bool is_less(float x, float y) { return all(bvec2(are_ordered(x, y), order_of(x) < order_of(y))); }
bool is_at_most(float x, float y) { return all(bvec2(are_ordered(x, y), order_of(x) <= order_of(y))); }
bool is_equal(float x, float y) { return all(bvec2(are_ordered(x, y), order_of(x) == order_of(y))); }
float maximum(float x, float y) { return mix(x, y, any(bvec2(is_nan(y), is_less(x, y)))); }
float minimum(float x, float y) { return mix(x, y, any(bvec2(is_nan(y), is_less(y, x)))); }

// For n from -126 to 127.
float power_of_two(int n) { return intBitsToFloat(n + 127 << 23); }

// x 2^n, for n from -252 to 254.
float times_power_of_two(float x, int n) {
    return rounded(rounded(rounded(x) * power_of_two(n >> 1)) * power_of_two(n - (n >> 1)));
}

// Writes x as result * 2^exponent, with a result between the roots of 1/2 and 2 in magnitude. Zero, infinity and NaN
// stay as they are.
float significand(float x, out int exponent) {
    exponent = 0;
    if (is_zero(x) || !is_finite(x)) return x;
    const int subnormal_shift = max(23 - findMSB(magnitude_bits(x)), 0);
    const int bits = int(magnitude_bits(x)) << subnormal_shift, steps = bits - floatBitsToInt(0.70710678) >> 23;
    exponent = steps - subnormal_shift;
    return with_sign(intBitsToFloat(bits - (steps << 23)), x);
}
