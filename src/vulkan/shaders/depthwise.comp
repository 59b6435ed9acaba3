// The three passes of a depthwise convolution, or of any other whose groups have too few channels to fill the tiles of
// convolution.comp. Each result is summed directly.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "convolution.glsl"
#include "lanes.glsl"

// An invocation has one pixel of the output or of the input, in the order of memory.
void sum_window(uint number) {
    if (number >= items * rows * columns) return;
    const uvec3 at = unravel(number, computed == INPUT ? input_size : output_size);
    const uint row = at.z % rows, taps = kernel.x * kernel.y;
    const uvec3 pixel = uvec3(at.xy, at.z / rows / items);
    item = at.z / rows % items;
    float total = 0;
    for (uint channel = 0; channel < (computed == INPUT ? out_channels : in_channels); ++channel) {
        const uint out_channel = computed == INPUT ? channel : row, in_channel = computed == INPUT ? row : channel;
        const uint first = offsets[1] + ((item * out_channels + out_channel) * in_channels + in_channel) * taps;
        for (uint i = 0; i < taps; ++i) {
            const uvec3 tap = uvec3(i % kernel.x, i / kernel.x, channel);
            total = fma(left_at(first + i), computed == INPUT ? output_over(tap, pixel) : input_under(tap, pixel), total);
        }
    }
    if (has_bias != 0) total += biases[offsets[3] + item * rows + row];
    results[offsets[0] + number] = total;
}

// Several invocations share one weight and one part of the pixels. The taps of a filter, which read the same memory,
// have neighbouring numbers.
void sum_pixels(uint number) {
    const uint weight = number % (items * rows * columns), part = number / (items * rows * columns);
    const uint row = weight / columns % rows, part_depth = divide_up(depth, parts);
    const uvec3 tap = unravel(weight % columns, kernel);
    item = weight / columns / rows;
    const uint end = part < parts ? min(depth, (part + 1) * part_depth) : 0; // all invocations must reach the barriers
    float total = 0;
    for (uint k = part * part_depth + own_lane(); k < end; k += lanes) {
        const uvec3 pixel = unravel(k, output_size);
        const float upstream = left_at(offsets[1] + place_in(output_size, out_channels, pixel.z, row, pixel.xy));
        total = fma(upstream, input_under(tap, pixel), total);
    }
    total = sum_across(total);
    if (part >= parts || own_lane() != 0) return;
    const uint place = offsets[0] + part * part_stride + weight;
    if (accumulates != 0) total += results[place];
    results[place] = total;
}

void main() {
    const uint number = group_number() * rows_per_group + own_row();
    if (computed == WEIGHTS) sum_pixels(number);
    else sum_window(number);
}
