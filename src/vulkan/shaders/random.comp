// The stream of tensor/random.hpp: each invocation takes one position, which gives two elements.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "math.glsl"

const uint UNIFORM = 0, NORMAL = 1, BERNOULLI = 2, DROPOUT = 3;
layout(constant_id = 0) const uint distribution = UNIFORM;

layout(binding = 0) writeonly buffer Results { float results[]; };
layout(binding = 1) readonly buffer X { float xs[]; }; // what DROPOUT multiplies

layout(push_constant) uniform Parameters {
    uvec4 offsets;
    uvec2 seed, position; // the low word first
    uvec2 threshold;      // BERNOULLI gives 1 where the top 53 bits are below this
    uint count;
    float scale; // of what DROPOUT keeps
    FIRST_GROUP;
};

// Philox-4x32-10 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", 2011).
uvec4 philox(uvec2 key, uvec4 state) {
    [[unroll]] for (int i = 0; i < 10; ++i, key += uvec2(0x9E3779B9, 0xBB67AE85)) {
        uvec2 high, low;
        umulExtended(uvec2(0xD2511F53, 0xCD9E8D57), state.xz, high, low);
        state = uvec4(high.y ^ state.y ^ key.x, low.y, high.x ^ state.w ^ key.y, low.x);
    }
    return state;
}

uvec2 top_53_bits(uvec2 bits) { return uvec2(bits.x >> 11 | bits.y << 21, bits.y >> 11); }
float unit_interval(uvec2 bits) { return long_to_float(top_53_bits(bits).x, top_53_bits(bits).y) * exp2(-53.0); }

float is_below_threshold(uvec2 bits) {
    const uvec2 top = top_53_bits(bits);
    return float(top.y < threshold.y || (top.y == threshold.y && top.x < threshold.x));
}

// Box and Muller's. Near 1, a float could not hold 1 - u, but the inverted bits do.
vec2 normal_pair(uvec4 bits) {
    const float log_rest = bits.y < sign_bit ? log1p(-unit_interval(bits.xy))
                                             : logarithm(unit_interval(~bits.xy) + exp2(-53.0));
    const float angle = float(int(bits.w)) * (6.28318530717958648 * exp2(-32.0));
    return square_root(-2 * log_rest) * vec2(shifted_sine(angle, 1), shifted_sine(angle, 0));
}

// As in kernels/nn/dropout.hpp, where a run of 256 elements shares one draw.
vec2 dropout_pair(uvec2 pair) {
    const uvec2 bits = philox(seed, uvec4(pair.x << 1 & ~255u, pair.y << 1 | pair.x >> 31, 0, 0)).xy;
    uvec2 terms = bits.x + (pair.x * 2 % 256 + uvec2(0, 1)) * (bits.y | 1);
    terms = (terms ^ terms >> 16) * 0x85EBCA6Bu;
    terms = (terms ^ terms >> 13) * 0xC2B2AE35u;
    return vec2(lessThan(terms >> 1, threshold.xx)) * scale;
}

void main() {
    const uint first = 2 * invocation_number();
    if (first >= count) return;
    uint carry;
    const uint low = uaddCarry(position.x, invocation_number(), carry);
    const uvec4 bits = philox(seed, uvec4(low, position.y + carry, 0, 0));
    const vec2 pair = distribution == UNIFORM     ? vec2(bits.yw >> 8) * exp2(-24.0)
                      : distribution == NORMAL    ? normal_pair(bits)
                      : distribution == BERNOULLI ? vec2(is_below_threshold(bits.xy), is_below_threshold(bits.zw))
                                                  : dropout_pair(uvec2(low, position.y + carry));
    [[unroll]] for (uint i = 0; i < 2; ++i)
        if (first + i < count)
            results[offsets[0] + first + i] = pair[i] * (distribution == DROPOUT ? xs[offsets[1] + first + i] : 1);
}
