// The three passes of a convolution as matrix products whose factors are gathered straight from the images (Chetlur et
// al., "cuDNN: efficient primitives for deep learning", 2014).
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "convolution.glsl"
#include "tiles.glsl"

// From what `unravel` gives for n to what it gives for n + 1, without a division.
uvec3 following(uvec3 at, uvec2 size) {
    if (at.x + 1 < size.x) return at + uvec3(1, 0, 0);
    return at.y + 1 < size.y ? uvec3(0, at.y + 1, at.z) : uvec3(0, 0, at.z + 1);
}

mat4 left_square(uint first, uint k) {
    const uint taps = kernel.x * kernel.y, pixels = output_size.x * output_size.y;
    mat4 result = mat4(0);
    uvec3 pixel = unravel(k, uvec2(pixels, ~0u)); // as (place in the plane, image)
    [[unroll]] for (uint deep = 0; deep < 4; ++deep, pixel = following(pixel, uvec2(pixels, ~0u))) {
        const uint n = k + deep;
        uint start = item * out_channels * depth + n, step = depth;
        if (computed == INPUT) start = (item * out_channels + n / taps) * in_channels * taps + n % taps, step = taps;
        if (computed == WEIGHTS) start = (pixel.y * items + item) * out_channels * pixels + pixel.x, step = pixels;
        [[unroll]] for (uint i = 0; i < 4; ++i)
            if (first + i < rows && n < depth_end) result[deep][i] = left_at(offsets[1] + start + (first + i) * step);
    }
    return result;
}

mat4 right_square(uint first, uint k) {
    const uvec2 plane = computed == INPUT ? input_size : output_size;
    const uvec2 across_size = computed == WEIGHTS ? kernel : plane, deep_size = computed == WEIGHTS ? plane : kernel;
    const uvec3 first_across = unravel(first, across_size);
    uvec3 in_depth = unravel(k, deep_size);
    mat4 result = mat4(0);
    [[unroll]] for (uint deep = 0; deep < 4; ++deep, in_depth = following(in_depth, deep_size)) {
        uvec3 in_column = first_across;
        [[unroll]] for (uint i = 0; i < 4; ++i, in_column = following(in_column, across_size)) {
            const uvec3 tap = computed == WEIGHTS ? in_column : in_depth, pixel = computed == WEIGHTS ? in_depth : in_column;
            if (first + i < columns && k + deep < depth_end)
                result[deep][i] = computed == INPUT ? output_over(tap, pixel) : input_under(tap, pixel);
        }
    }
    return result;
}

void store(uint row, uint first_column, vec4 values) {
    const uint pixels = computed == INPUT ? input_size.x * input_size.y : output_size.x * output_size.y;
    if (has_bias != 0) values += biases[offsets[3] + item * rows + row];
    uvec3 pixel = unravel(first_column, uvec2(pixels, ~0u));
    [[unroll]] for (uint i = 0; i < 4; ++i, pixel = following(pixel, uvec2(pixels, ~0u))) {
        if (first_column + i >= columns) continue;
        uint place = offsets[0] + ((pixel.y * items + item) * rows + row) * pixels + pixel.x;
        if (computed == WEIGHTS) place = offsets[0] + part * part_stride + (item * rows + row) * columns + first_column + i;
        if (computed == WEIGHTS && accumulates != 0) values[i] += results[place];
        results[place] = values[i];
    }
}
