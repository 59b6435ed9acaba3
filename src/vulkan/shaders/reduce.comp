// One pass of a reduction along the middle axis of (outer, length, inner). Each chunk of that axis gives one result,
// so a long sum takes several passes and is summed in blocks.
//
// A partial sum or product may leave a float's range although the whole does not. So between passes each has a
// companion: for a sum the same sum on a scale where it cannot overflow, and for a product its exponent.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "lanes.glsl"
#include "math.glsl"

const uint OF_VALUES = 0, OF_SQUARES = 1, MULTIPLY = 2, MAXIMUM = 3, MINIMUM = 4, BINADE = 5, FIRST_MATCH = 6, FIRST = 7;
layout(constant_id = 0) const uint reducer = OF_VALUES;

layout(binding = 0) writeonly buffer Results { uint results[]; };
layout(binding = 1) readonly buffer Values { uint values[]; };
layout(binding = 2) readonly buffer Companions { float companions[]; }; // for FIRST_MATCH, the values to look for
layout(binding = 3) writeonly buffer ResultCompanions { float result_companions[]; };

layout(push_constant) uniform Parameters {
    uvec4 offsets;
    uvec4 outer_strides; // by binding
    uint outer, chunks, inner;
    uint stride; // along the reduced axis, which is also that between chunks of the results
    uint chunk_length, first_position, total_length;
    uint has_companions, gives_companions;
    float divisor; // of a finished sum
    FIRST_GROUP;
};

uint begin, length; // of the chunk; past the last one the length is 0, since all invocations must reach the barriers
uvec4 places;

#define FOR_CHUNK for (uint i = own_lane(); i < length; i += lanes)
uint bits_at(uint i) { return values[places[1] + (begin + i) * stride]; }
float companion_at(uint i) { return companions[places[2] + (begin + i) * stride]; }

// These two give a result and its companion.

vec2 add() {
    float total = 0, scaled = 0;
    FOR_CHUNK {
        float x = uintBitsToFloat(bits_at(i));
        if (reducer == OF_SQUARES) x *= x;
        total += x;
        scaled += has_companions != 0 ? companion_at(i) : rounded(x * exp2(-64.0));
    }
    total = sum_across(total);
    scaled = sum_across(scaled);
    if (gives_companions != 0) return vec2(total, scaled);
    if (!is_finite(total)) return vec2(rounded(divide(scaled, divisor)) * exp2(64.0));
    return vec2(divisor == 1 ? total : divide(total, divisor));
}

// A lane has at most 64 significands and a group 128 lanes, whose products are well within range.
vec2 multiply() {
    float product = 1, exponent = 0;
    int step;
    FOR_CHUNK {
        product *= significand(uintBitsToFloat(bits_at(i)), step);
        exponent += step;
        if (has_companions != 0) exponent += companion_at(i);
    }
    product = significand(product, step);
    exponent = sum_across(exponent + step);
    product = significand(uintBitsToFloat(across_lanes(PRODUCT, floatBitsToUint(product))), step);
    exponent += step;
    if (gives_companions != 0) return vec2(product, exponent);
    return vec2(times_power_of_two(product, int(clamp(exponent, -252.0, 254.0))));
}

// The least is found as the largest of the opposites.
uint term(uint bits, uint position, float match) {
    const float x = uintBitsToFloat(bits);
    switch (reducer) {
    case MAXIMUM: return rank_of(x);
    case MINIMUM: return rank_of(uintBitsToFloat(bits ^ sign_bit));
    case BINADE: return bits & exponent_bits;
    case FIRST_MATCH: return is_nan(x) || is_equal(x, match) ? ~position : 0;
    }
    return ~bits;
}

uint search() {
    float match = 0;
    if (reducer == FIRST_MATCH && length > 0) match = companions[places[2]];
    uint largest = 0;
    FOR_CHUNK largest = max(largest, term(bits_at(i), first_position + begin + i, match));
    largest = across_lanes(LARGEST, largest);
    if (reducer >= BINADE) return reducer == BINADE ? largest : ~largest;
    return floatBitsToUint(ranked(largest)) ^ (reducer == MINIMUM ? sign_bit : 0);
}

void main() {
    const uint row = group_number() * rows_per_group + own_row();
    const uint column = row % inner, chunk = row / inner % chunks, item = row / inner / chunks;
    begin = chunk * chunk_length;
    length = item < outer ? min(chunk_length, total_length - begin) : 0;
    places = offsets + item * outer_strides + column;
    const bool writes = item < outer && own_lane() == 0;

    uint result;
    if (reducer <= MULTIPLY) {
        const vec2 both = reducer == MULTIPLY ? multiply() : add();
        result = floatBitsToUint(both.x);
        if (writes && gives_companions != 0) result_companions[places[3] + chunk * stride] = both.y;
    } else {
        result = search();
    }
    if (writes) results[places[0] + chunk * stride] = result;
}
