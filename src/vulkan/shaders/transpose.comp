// A copy whose target runs along the first axis in memory, and whose source along the second. A group passes a square
// through shared memory, so that neighbouring invocations both read and write neighbouring words.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "strided.glsl"

layout(constant_id = 0) const uint words = 1; // of an element

layout(binding = 0) writeonly buffer Target { uint target[]; };
layout(binding = 1) readonly buffer Source { uint source[]; };

const uint side = 32;

// The spare element of each line spreads a column over the banks.
shared uint square[side][(side + 1) * words];

void main() {
    const uvec2 squares = uvec2(divide_up(extents.x, side), divide_up(extents.y, side));
    const uvec2 corner = uvec2(group_number() % squares.x, group_number() / squares.x % squares.y) * side;
    const uvec2 size = min(extents.xy - corner, side);
    const uint matrix = group_number() / squares.x / squares.y;
    const ivec4 start = offsets + int(corner.x) * strides[0] + int(corner.y) * strides[1] +
                        int(matrix % extents.z) * strides[2] + int(matrix / extents.z) * strides[3];
    const uint own = gl_LocalInvocationID.x % side, first_line = gl_LocalInvocationID.x / side;

    for (uint x = first_line; x < size.x && own < size.y; x += group_size / side) {
        const int place = start[1] + int(x) * strides[0][1] + int(own) * strides[1][1];
        for (uint i = 0; i < words; ++i) square[x][own * words + i] = source[place + i];
    }
    barrier();
    for (uint y = first_line; y < size.y && own < size.x; y += group_size / side) {
        const int place = start[0] + int(own) * strides[0][0] + int(y) * strides[1][0];
        for (uint i = 0; i < words; ++i) target[place + i] = square[own][y * words + i];
    }
}
