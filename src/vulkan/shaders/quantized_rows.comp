// Work on single rows of a quantized matrix: their dot products with a few vectors, or their weights as F32.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "lanes.glsl"
#include "quantized.glsl"

const uint multiplies = 0, widens = 1, takes = 2;
layout(constant_id = 0) const uint task = multiplies;

layout(binding = 1) readonly buffer Indices { uint indices[]; }; // I64

// With eight interleaved lanes, the invocations of a group read the words of one panel in the order of memory.
void multiply() {
    const uint number = group_number() * rows_per_group + own_row();
    const uint column = number % columns, row = number / columns % rows, part = number / columns / rows;
    const uint part_depth = 4 * divide_up(depth, 4 * parts), begin = part * part_depth;
    const uint end = part < parts ? min(depth, begin + part_depth) : 0; // all invocations must reach the barriers
    vec4 totals = vec4(0);
    for (uint k = begin + 4 * own_lane(); k < end; k += 4 * lanes)
        totals = fma(inputs_at(row, k, end), weights_at(column, k), totals);
    const float total = sum_across((totals.x + totals.y) + (totals.z + totals.w));
    if (part < parts && own_lane() == 0) store_sum(row, column, part, total);
}

// An invocation has one weight. Each index stands for a part, which has `depth` rows in all. The rows that are not in
// the bound matrix are passed over.
void widen() {
    const uint number = invocation_number();
    const uint column = number % columns, row = number / columns % rows, part = number / columns / rows;
    if (part >= parts) return;
    const uint source = task == takes ? indices[offsets[1] + 2 * part] * depth + row : row;
    if (row_origin + source < weight_rows) store_sum(row, column, part, weights_at(source, column & ~3u)[column & 3]);
}

void main() {
    if (task == multiplies) multiply();
    else widen();
}
