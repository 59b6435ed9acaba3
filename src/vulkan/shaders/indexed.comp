// gather and scatter. A binding may hold only a window of the indexed axis, so indices outside it are passed over.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "moves.glsl"
#include "strided.glsl"

const uint gathers = 0, adds = 1, writes = 2;
layout(constant_id = 0) const uint task = gathers;
layout(constant_id = 1) const uint dtype = F32;
const bool is_wide = dtype == F64 || dtype == I64;

layout(binding = 2) readonly buffer Indices { uint indices[]; }; // of an I64, the low word

#define window_begin extras[0]
#define window_length extras[1]
#define axis_stride int(extras[2])

void move(int to, int from) {
    store(to, dtype, load(from, dtype));
    if (is_wide) target[to + 1] = source[from + 1];
}

void gather() {
    const ivec4 places = places_of(invocation_number());
    const uint position = indices[places[2]] - window_begin;
    if (position < window_length) move(places[0], places[1] + int(position) * axis_stride);
}

// Atomic additions would round differently from run to run, and of two writes either might be the last. Instead an
// invocation owns a band of one line of the target, and goes through all the values of that line in order.
void scatter() {
    const uint lines = extents.x * extents.y * extents.z * extents.w;
    const uint band = divide_up(window_length, count / lines), value_count = extras[3];
    const uint first = invocation_number() / lines * band, width = min(band, window_length - first);
    ivec4 places = places_of(invocation_number() % lines);
    for (uint i = 0; i < value_count; ++i, places.yz += ivec2(extras[4], extras[5])) {
        const uint position = indices[places[2]] - window_begin;
        if (position - first >= width) continue;
        const int to = places[0] + int(position) * axis_stride;
        if (task == writes) move(to, places[1]);
        else target[to] = floatBitsToUint(uintBitsToFloat(target[to]) + uintBitsToFloat(source[places[1]]));
    }
}

void main() {
    if (invocation_number() >= count) return;
    if (task == gathers) gather();
    else scatter();
}
