// Every elementwise operation, computed in F32. The driver keeps only the case of the one that was chosen.
//
// Mesa first inlines all the cases, at each call of `apply`, and that is most of the time that a pipeline takes to make.
// So there is one call, and the file is compiled twice: with FURTHER for the operations from number 58 on, and without.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "math.glsl"
#include "further_math.glsl"
#include "strided.glsl"

layout(constant_id = 0) const uint operation = 0;
layout(constant_id = 1) const bool by_quads = false; // a point is four aligned floats, or one that is repeated
layout(constant_id = 2) const bool reads_narrow = false; // some input has elements of 16 or 8 bits

layout(binding = 0) writeonly buffer Output { uint words0[]; };
layout(binding = 1) readonly buffer X { uint words1[]; };
layout(binding = 2) readonly buffer Y { uint words2[]; };
layout(binding = 3) readonly buffer Z { uint words3[]; };
layout(binding = 0) writeonly buffer OutputQuads { vec4 quads0[]; };
layout(binding = 1) readonly buffer XQuads { vec4 quads1[]; };
layout(binding = 2) readonly buffer YQuads { vec4 quads2[]; };
layout(binding = 3) readonly buffer ZQuads { vec4 quads3[]; };

// extras: each operand's dtype in a byte, then the three inputs' numbers.
uint dtype_of(int operand) { return extras[0] >> 8 * operand & 0xFF; }

uint word(int operand, int place) {
    return operand == 1 ? words1[place] : operand == 2 ? words2[place] : words3[place];
}

float load(int operand, int place) {
    const uint dtype = dtype_of(operand);
    if (dtype == NUMBER) return uintBitsToFloat(extras[operand]);
    uint first = word(operand, reads_narrow ? place >> packing_of(dtype) : place);
    if (reads_narrow) {
        first = element_in(first, place, dtype);
        if (is_float16(dtype)) first = widened(first, dtype);
    }
    if (dtype <= BF16) return uintBitsToFloat(first);
    return dtype == I64 ? long_to_float(first, word(operand, place + 1)) : float(int(first));
}

vec4 load_quad(int operand, int place) {
    if (strides[0][operand] == 0) return vec4(load(operand, place));
    return operand == 1 ? quads1[place >> 2] : operand == 2 ? quads2[place >> 2] : quads3[place >> 2];
}

#ifdef FURTHER
#define HAS_OPERATION(number) (number >= 58)
#else
#define HAS_OPERATION(number) (number < 58)
#endif

float apply(float x, float y, float z) {
    switch (operation) {
#include "operations_generated.glsl"
    }
    return NOT_A_NUMBER;
}

void main() {
    if (invocation_number() >= count) return;
    const ivec4 places = places_of(invocation_number());
    vec4 x, y, z, result;
    if (by_quads) x = load_quad(1, places[1]), y = load_quad(2, places[2]), z = load_quad(3, places[3]);
    else x[0] = load(1, places[1]), y[0] = load(2, places[2]), z[0] = load(3, places[3]);
    [[unroll]] for (int i = 0; i < (by_quads ? 4 : 1); ++i) result[i] = apply(x[i], y[i], z[i]);
    if (by_quads) quads0[places[0] >> 2] = result;
    else words0[places[0]] = dtype_of(0) == BOOL ? uint(!is_zero(result[0])) : floatBitsToUint(result[0]);
}
