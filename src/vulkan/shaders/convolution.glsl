// What the two shaders of convolution share. Each pass is a batch of matrix products, with an item for each group of
// channels:
//
//   computed   rows              columns                  depth
//   OUTPUT     output channels   images x output pixels   input channels x taps
//   INPUT      input channels    images x input pixels    output channels x taps
//   WEIGHTS    output channels   input channels x taps    images x output pixels

const uint INPUT = 0, WEIGHTS = 1, OUTPUT = 2;
layout(constant_id = 4) const uint computed = OUTPUT;
// A division by a constant costs a small part of one by a parameter.
layout(constant_id = 5) const uint kernel_width = 3;
layout(constant_id = 6) const uint kernel_height = 3;
layout(constant_id = 7) const uint stride_x = 1;
layout(constant_id = 8) const uint stride_y = 1;
const uvec2 kernel = uvec2(kernel_width, kernel_height), stride = uvec2(stride_x, stride_y);

#include "factors.glsl"

layout(push_constant) uniform Parameters {
    uvec4 offsets;
    uvec2 input_size, output_size, pad, dilation; // as (x, y)
    uint in_channels, out_channels;               // of one group
    uint items, rows, columns, depth, parts, part_stride, has_bias, accumulates;
    FIRST_GROUP;
};

uint item;

// Number n of a stack of planes, as (x, y, plane).
uvec3 unravel(uint n, uvec2 size) {
    const uint line = n / size.x, plane = line / size.y;
    return uvec3(n - line * size.x, line - plane * size.y, plane);
}

uint place_in(uvec2 size, uint channels, uint image, uint channel, uvec2 pixel) {
    return (((image * items + item) * channels + channel) * size.y + pixel.y) * size.x + pixel.x;
}

// The input under a tap, which is (x, y, channel), for an output pixel, which is (x, y, image).
float input_under(uvec3 tap, uvec3 pixel) {
    const uvec2 at = pixel.xy * stride + tap.xy * dilation - pad; // what would be negative is huge
    if (any(greaterThanEqual(at, input_size))) return 0;
    return right_at(offsets[2] + place_in(input_size, in_channels, pixel.z, tap.z, at));
}

// The upstream gradient of the output that had this tap on this input pixel, if any had.
float output_over(uvec3 tap, uvec3 pixel) {
    const uvec2 scaled = pixel.xy + pad - tap.xy * dilation, at = scaled / stride;
    if (any(lessThan(ivec2(scaled), ivec2(0))) || at * stride != scaled || any(greaterThanEqual(at, output_size)))
        return 0;
    return right_at(offsets[2] + place_in(output_size, out_channels, pixel.z, tap.z, at));
}
