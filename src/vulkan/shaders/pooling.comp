// Pooling of contiguous planes. Forward, an invocation has one window. Backward it has one input pixel, and collects
// from the windows that cover it, so no two write to one place.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"

const uint MAXIMUM = 0, POSITION = 1, AVERAGE = 2, MAXIMUM_BACKWARD = 3, AVERAGE_BACKWARD = 4;
layout(constant_id = 0) const uint operation = MAXIMUM;

layout(binding = 0) writeonly buffer Results { uint results[]; };
layout(binding = 1) readonly buffer Values { float values[]; };
layout(binding = 2) readonly buffer Positions { int positions[]; }; // of each window's first maximum, in its plane

layout(push_constant) uniform Parameters {
    ivec4 offsets;
    ivec2 input_size, output_size, kernel, stride, pad; // as (x, y)
    int divisor;
    uint count;
    FIRST_GROUP;
};

uint pool(ivec2 window, int plane) {
    const ivec2 corner = window * stride - pad, first = max(corner, 0), end = min(corner + kernel, input_size);
    const int start = offsets[1] + plane * input_size.x * input_size.y;
    int best = first.y * input_size.x + first.x;
    float total = operation == AVERAGE ? 0 : values[start + best];
    for (int y = first.y; y < end.y; ++y) {
        for (int x = first.x; x < end.x; ++x) {
            const float value = values[start + y * input_size.x + x];
            if (operation == AVERAGE) total += value;
            else if (!is_nan(total) && (is_nan(value) || is_less(total, value))) total = value, best = y * input_size.x + x;
        }
    }
    return operation == POSITION ? best : floatBitsToUint(operation == AVERAGE ? total / divisor : total);
}

uint collect(ivec2 pixel, int plane) {
    const ivec2 first = max(pixel + pad - kernel + stride, 0) / stride;
    const ivec2 end = min((pixel + pad) / stride + 1, output_size);
    float total = 0;
    for (int y = first.y; y < end.y; ++y) {
        for (int x = first.x; x < end.x; ++x) {
            const int window = (plane * output_size.y + y) * output_size.x + x;
            if (operation == AVERAGE_BACKWARD || positions[offsets[2] + window] == pixel.y * input_size.x + pixel.x)
                total += values[offsets[1] + window];
        }
    }
    return floatBitsToUint(operation == AVERAGE_BACKWARD ? total / divisor : total);
}

void main() {
    if (invocation_number() >= count) return;
    const int n = int(invocation_number());
    const ivec2 size = operation >= MAXIMUM_BACKWARD ? input_size : output_size;
    const ivec2 at = ivec2(n % size.x, n / size.x % size.y);
    const int plane = n / size.x / size.y;
    results[offsets[0] + n] = operation >= MAXIMUM_BACKWARD ? collect(at, plane) : pool(at, plane);
}
