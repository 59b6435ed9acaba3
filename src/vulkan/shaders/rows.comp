// Operations that need a statistic of each contiguous row: softmax, cross-entropy and normalization.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "lanes.glsl"
#include "math.glsl"

const uint SOFTMAX = 0, LOG_SOFTMAX = 1, ATTENTION = 2, CROSS_ENTROPY = 3, CROSS_ENTROPY_BACKWARD = 4,
           SOFTMAX_BACKWARD = 5, LOG_SOFTMAX_BACKWARD = 6, NORMALIZE = 7, NORMALIZE_BACKWARD = 8;
layout(constant_id = 0) const uint operation = SOFTMAX;

layout(binding = 0) writeonly buffer Results { float results[]; };
layout(binding = 1) readonly buffer X { float xs[]; };
layout(binding = 2) readonly buffer Y { uint ys[]; };
layout(binding = 3) readonly buffer Z { float zs[]; };

layout(push_constant) uniform Parameters {
    uvec4 offsets;
    uvec4 row_strides; // by binding
    uint row_count, first_row, row_length;
    uint has_y, has_z;
    // ATTENTION: the number of queries if it is causal, else 0. SOFTMAX_BACKWARD: whether it is attention's. NORMALIZE:
    // whether it centres.
    uint setting;
    float number; // NORMALIZE: eps. CROSS_ENTROPY_BACKWARD: 1 over the number of rows that count.
    FIRST_GROUP;
};

uint row, length; // past the last row the length is 0, since all invocations must reach the barriers
uvec4 places;

#define FOR_ROW for (uint i = own_lane(); i < length; i += lanes)
float x(uint i) { return xs[places[1] + i]; }
float y(uint i) { return uintBitsToFloat(ys[places[2] + i]); }
float z(uint i) { return zs[places[3] + i]; }
void put(uint i, float value) { results[places[0] + i] = value; }

// An element less the row's largest. A masked one stays as it is.
float largest;
float shifted(uint i) { return is_infinite(x(i)) ? x(i) : rounded(x(i) - largest); }

// For cross-entropy y holds the labels, of which a negative one is skipped, and z the upstream gradient.
void softmax() {
    int visible = int(length);
    if (operation == ATTENTION && setting != 0) visible -= int(setting - 1 - (first_row + row) % setting);
    const uint lowest_rank = rank_of(negated(INFINITY));
    uint rank = lowest_rank;
    FOR_ROW if (int(i) < visible) rank = max(rank, rank_of(x(i)));
    rank = across_lanes(LARGEST, rank);
    largest = ranked(rank);

    // The sum of the exponentials is 1 + rest. Adding that 1 would round away the loss of a confident prediction.
    float rest = 0, ties = 0;
    FOR_ROW if (int(i) < visible) {
        if (is_zero(shifted(i))) ties += 1;
        else rest += exponential(shifted(i));
    }
    rest = sum_across(rest);
    rest += rounded(sum_across(ties) - 1);
    if (length == 0) return;
    if (!is_finite(largest)) rest = NOT_A_NUMBER;

    if (operation == ATTENTION && rank == lowest_rank) visible = 0;
    const int label = operation >= CROSS_ENTROPY ? int(ys[places[2]]) : 0;
    const float log_total = log1p(rest), share = 1 / (1 + rest);
    if (operation == CROSS_ENTROPY) {
        if (own_lane() == 0) put(0, label < 0 ? 0 : log_total - shifted(max(label, 0)));
        return;
    }
    FOR_ROW {
        if (operation == LOG_SOFTMAX) {
            put(i, shifted(i) - log_total);
        } else if (operation != CROSS_ENTROPY_BACKWARD) {
            put(i, int(i) < visible ? exponential(shifted(i)) * share : 0);
        } else {
            float slope = exponential(shifted(i)) * share;
            if (int(i) == label) slope = is_zero(shifted(i)) ? -rest * share : slope - 1;
            put(i, label < 0 ? 0 : slope * (z(0) * number));
        }
    }
}

// For these x is the output of the forward pass, and y the upstream gradient.
bool leads(uint i) { return is_less(operation == SOFTMAX_BACKWARD ? 15.0 / 16 : log(15.0 / 16), x(i)); }
float upstream(uint i) { return setting != 0 && is_zero(x(i)) ? 0 : y(i); }
float logit_slope(uint i, float total) {
    return operation == SOFTMAX_BACKWARD ? x(i) * rounded(upstream(i) - total) : y(i) - exponential(x(i)) * total;
}

// The gradients of a row sum to 0. For a probability near 1 the usual formula cancels, so that one is found from the
// others.
void softmax_backward() {
    float total = 0, others = 0;
    FOR_ROW total += operation == SOFTMAX_BACKWARD ? x(i) * upstream(i) : y(i);
    total = sum_across(total);
    FOR_ROW if (!leads(i)) others += logit_slope(i, total);
    others = sum_across(others);
    FOR_ROW put(i, leads(i) ? -others : logit_slope(i, total));
}

// The row is scaled by a power of two, which is exact, so that neither its sum nor its squares leave a float's range.
// The mean is kept in two parts, of which the second is the rounding error of the first.
float scale, mean = 0, mean_error = 0;
float centred(uint i) { return rounded(rounded(rounded(x(i) * scale) - mean) - mean_error); }

float mean_across(float partial_sum) { return rounded(sum_across(partial_sum) / float(row_length)); }

// Forward, y is the bias and z the weight, if there are any. Backward, y is the upstream gradient.
void normalize_row() {
    uint magnitude = magnitude_bits(square_root(abs(number)));
    FOR_ROW magnitude = max(magnitude, magnitude_bits(x(i)));
    scale = power_of_two(clamp(127 - int(across_lanes(LARGEST, magnitude) >> 23), -126, 126));
    if (setting != 0) {
        float total = 0, rest = 0;
        FOR_ROW total += rounded(x(i) * scale);
        mean = mean_across(total);
        FOR_ROW rest += centred(i);
        mean_error = mean_across(rest);
    }
    float squares = 0;
    FOR_ROW squares += centred(i) * centred(i);
    const float variance = mean_across(squares);
    // A constant row has only eps to divide by, which a small scale would round to zero.
    const float eps_scale = is_zero(variance) ? max(scale, 1.0) : scale;
    const float inverse_deviation = divide(1, square_root(variance + rounded(number * eps_scale) * eps_scale));
    if (operation == NORMALIZE) {
        FOR_ROW put(i, centred(i) * inverse_deviation * (has_z != 0 ? z(i) : 1) + (has_y != 0 ? y(i) : 0));
        return;
    }
    float plain = 0, along = 0;
    FOR_ROW {
        plain += y(i);
        along += y(i) * (centred(i) * inverse_deviation);
    }
    plain = setting != 0 ? mean_across(plain) : 0;
    along = mean_across(along);
    FOR_ROW put(i, rounded((y(i) - plain - centred(i) * inverse_deviation * along) * inverse_deviation) * eps_scale);
}

void main() {
    row = group_number() * rows_per_group + own_row();
    length = row < row_count ? row_length : 0;
    places = offsets + row * row_strides;
    if (operation < SOFTMAX_BACKWARD) softmax();
    else if (operation < NORMALIZE) softmax_backward();
    else normalize_row();
}
