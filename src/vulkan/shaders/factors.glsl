// The bindings of a product. Each factor is F32, F16 or BF16, and is widened as it is read.

layout(constant_id = 9) const uint left_dtype = F32;
layout(constant_id = 10) const uint right_dtype = F32;

layout(binding = 0) buffer Results { float results[]; };
layout(binding = 1) readonly buffer Left { uint left_words[]; };
layout(binding = 2) readonly buffer Right { uint right_words[]; };
layout(binding = 3) readonly buffer Bias { float biases[]; };
layout(binding = 1) readonly buffer LeftPairs { uvec2 left_pairs[]; };
layout(binding = 2) readonly buffer RightPairs { uvec2 right_pairs[]; };
layout(binding = 1) readonly buffer LeftQuads { vec4 left_vectors[]; };
layout(binding = 2) readonly buffer RightQuads { vec4 right_vectors[]; };

float half_of(uint word, uint place, uint dtype) {
    return uintBitsToFloat(widened(word >> 16 * (place & 1) & 0xFFFF, dtype));
}

vec4 halves_of(uvec2 words, uint dtype) {
    vec4 values;
    [[unroll]] for (uint i = 0; i < 4; ++i) values[i] = half_of(words[i >> 1], i, dtype);
    return values;
}

float left_at(uint place) {
    if (left_dtype == F32) return uintBitsToFloat(left_words[place]);
    return half_of(left_words[place >> 1], place, left_dtype);
}

float right_at(uint place) {
    if (right_dtype == F32) return uintBitsToFloat(right_words[place]);
    return half_of(right_words[place >> 1], place, right_dtype);
}

// The four elements from 4 n on.
vec4 left_quad(uint n) { return left_dtype == F32 ? left_vectors[n] : halves_of(left_pairs[n], left_dtype); }
vec4 right_quad(uint n) { return right_dtype == F32 ? right_vectors[n] : halves_of(right_pairs[n], right_dtype); }
