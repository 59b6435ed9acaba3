// x times a quantized matrix, or times its transpose if the right factor runs deep. Each tile widens its own weights.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "quantized.glsl"

const uint items = 1;
uint item;

#include "tiles.glsl"

mat4 left_square(uint first, uint k) {
    mat4 lines = mat4(0);
    [[unroll]] for (uint i = 0; i < 4; ++i)
        if (first + i < rows) lines[i] = inputs_at(first + i, k, depth_end);
    return transpose(lines);
}

mat4 right_square(uint first, uint k) {
    const uvec2 corner = right_runs_deep ? uvec2(first, k) : uvec2(k, first); // as the weights' (row, column)
    const uvec2 end = right_runs_deep ? uvec2(columns, depth_end) : uvec2(depth_end, columns);
    mat4 lines = mat4(0);
    [[unroll]] for (uint i = 0; i < 4; ++i)
        if (corner.x + i < end.x && corner.y < end.y) lines[i] = weights_at(corner.x + i, corner.y);
    return right_runs_deep ? transpose(lines) : lines;
}

void store(uint row, uint first_column, vec4 values) {
    [[unroll]] for (uint i = 0; i < 4; ++i)
        if (first_column + i < columns) store_sum(row, first_column + i, part, values[i]);
}
