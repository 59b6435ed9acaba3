// Copies, fills and converts, by the rules of `convert` in core/dtype.hpp. It converts neither to or from F64, nor from
// I32 or I64 to F16 or BF16, which would round twice.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "moves.glsl"
#include "strided.glsl"

bool is_wide(uint dtype) { return dtype == F64 || dtype == I64; }

// It saturates, and NaN gives 0.
uvec2 float_to_integer(float x, uint dtype) {
    if (is_nan(x)) return uvec2(0);
    if (dtype == I8) return uvec2(int(minimum(maximum(x, -128), 127)), 0);
    if (dtype == U8) return uvec2(minimum(maximum(x, 0), 255), 0);
    const float limit = exp2(dtype == I32 ? 31.0 : 63.0);
    if (is_at_most(limit, abs(x)))
        return (dtype == I32 ? uvec2(sign_bit, 0) : uvec2(0, sign_bit)) ^ uvec2(is_less(0, x) ? ~0u : 0u);
    const float high = floor(abs(x) * exp2(-32.0));
    const float low = abs(x) - high * exp2(32.0);
    const uvec2 magnitude = uvec2(low, high);
    return x < 0 ? uvec2(-magnitude.x, ~magnitude.y + uint(magnitude.x == 0)) : magnitude;
}

// Not to F16 or BF16. An integer wraps around when it is stored.
uvec2 convert(uvec2 value, uint from, uint to) {
    if (is_float16(from)) value.x = widened(value.x, from);
    if (from <= BF16 && to == F32) return value;
    if (from <= BF16) {
        const float x = uintBitsToFloat(value.x);
        return to == BOOL ? uvec2(!is_zero(x), 0) : float_to_integer(x, to);
    }
    if (from != I64) value.y = int(value.x) >> 31;
    if (to == F32) return uvec2(floatBitsToUint(long_to_float(value.x, value.y)), 0);
    return to == BOOL ? uvec2(value != uvec2(0), 0) : value;
}

// extras: the target's dtype, the source's, and the two words of a NUMBER, which has the target's dtype.
void main() {
    if (invocation_number() >= count) return;
    const ivec4 places = places_of(invocation_number());
    const uint to = extras[0], from = extras[1];
    uvec2 value = uvec2(extras[2], extras[3]);
    if (from != NUMBER) value.x = load(places[1], from);
    if (is_wide(from)) value.y = source[places[1] + 1];
    if (from != to && from != NUMBER) {
        value = convert(value, from, is_float16(to) ? F32 : to);
        if (is_float16(to)) value.x = narrowed(value.x, to);
    }
    store(places[0], to, value.x);
    if (is_wide(to)) target[places[0] + 1] = value.y;
}
