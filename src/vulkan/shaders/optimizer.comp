// One update of Adam, SGD or RMSprop, as in kernels/nn/.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "math.glsl"

const uint ADAM = 0, PLAIN = 1, MOMENTUM = 2, NESTEROV = 3, RMS = 4, RMS_MOMENTUM = 5, RMS_CENTERED = 6;
layout(constant_id = 0) const uint method = ADAM;

layout(binding = 0) buffer Values { float values[]; };
layout(binding = 1) readonly buffer Gradients { float gradients[]; };
layout(binding = 2) buffer Means { float means[]; }; // or velocities
layout(binding = 3) buffer MeanSquares { float mean_squares[]; };

layout(push_constant) uniform Parameters {
    uvec4 offsets;
    uint count;
    float step_size, decay, kept;
    float beta1, rest1, beta2, rest2, root_correction, eps;
    FIRST_GROUP;
};

void main() {
    if (invocation_number() >= count) return;
    const uvec4 places = offsets + invocation_number();
    const float value = values[places[0]];
    float gradient = gradients[places[1]];
    if (decay != 0) gradient += decay * value;
    float mean = 0, direction = gradient;
    if (method <= NESTEROV ? method != PLAIN : method == RMS_CENTERED)
        mean = means[places[2]] = beta1 * means[places[2]] + rest1 * gradient;
    if (method == ADAM || method == MOMENTUM) direction = mean;
    if (method == NESTEROV) direction = gradient + beta1 * mean;
    if (method == ADAM || method >= RMS) {
        float mean_square = beta2 * mean_squares[places[3]] + rest2 * gradient * gradient;
        mean_squares[places[3]] = mean_square;
        if (method == RMS_CENTERED) mean_square = maximum(mean_square - mean * mean, 0);
        direction /= square_root(mean_square) * root_correction + eps;
    }
    if (method == RMS_MOMENTUM) direction = means[places[2]] = beta1 * means[places[2]] + direction;
    values[places[0]] = value * kept - step_size * direction;
}
