// A batch of matrix products, with any strides.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "factors.glsl"

layout(constant_id = 4) const bool left_is_aligned = false; // all its quads are, along the axis that it runs
layout(constant_id = 5) const bool right_is_aligned = false;

layout(push_constant) uniform Parameters {
    ivec4 offsets; // these five by binding
    ivec4 item_strides, row_strides, column_strides, depth_strides;
    uint items, rows, columns, depth, parts, part_stride, has_bias, accumulates;
    FIRST_GROUP;
};

uint item;

#include "tiles.glsl"

mat4 square(int factor, uint first, uint k, uint extent, int stride, bool runs_deep, bool is_aligned) {
    const int step = depth_strides[factor];
    const int start = offsets[factor] + int(item) * item_strides[factor] + int(first) * stride + int(k) * step;
    mat4 result = mat4(0);
    if (is_aligned) { // the extent along which it runs is then a multiple of four
        [[unroll]] for (int i = 0; i < 4; ++i) {
            if (first + (runs_deep ? i : 0) >= extent || k + (runs_deep ? 0 : i) >= depth_end) continue;
            const int quad = start + i * (runs_deep ? stride : step) >> 2;
            result[i] = factor == 1 ? left_quad(quad) : right_quad(quad);
        }
        return runs_deep ? transpose(result) : result;
    }
    [[unroll]] for (int deep = 0; deep < 4; ++deep) {
        [[unroll]] for (int i = 0; i < 4; ++i) {
            const int place = start + deep * step + i * stride;
            if (first + i < extent && k + deep < depth_end)
                result[deep][i] = factor == 1 ? left_at(place) : right_at(place);
        }
    }
    return result;
}

mat4 left_square(uint first, uint k) {
    return square(1, first, k, rows, row_strides[1], left_runs_deep, left_is_aligned);
}

mat4 right_square(uint first, uint k) {
    return square(2, first, k, columns, column_strides[2], right_runs_deep, right_is_aligned);
}

void store(uint row, uint first_column, vec4 values) {
    ivec4 places = offsets + int(item) * item_strides + int(row) * row_strides + int(first_column) * column_strides;
    places[0] += int(part * part_stride);
    [[unroll]] for (int i = 0; i < 4; ++i, places += column_strides) {
        if (first_column + i >= columns) continue;
        if (accumulates != 0) values[i] += results[places[0]];
        else if (has_bias != 0 && part == 0) values[i] += biases[places[3]];
        results[places[0]] = values[i];
    }
}
