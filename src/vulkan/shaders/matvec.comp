// Products that would leave the tiles of product.comp nearly empty: a matrix times a vector, and batches of tiny
// matrices. Each result is a dot product, which a few invocations share.
#version 450
#extension GL_GOOGLE_include_directive : require
#include "common.glsl"
#include "factors.glsl"
#include "lanes.glsl"
#include "strided.glsl"

layout(constant_id = 0) const bool by_quads = false; // both factors are aligned, and contiguous along the depth

// The depth is cut into parts, each with a result of its own. `count` is the number of results of all the parts.
#define depth extras[0]
#define left_step int(extras[1])
#define right_step int(extras[2])
#define part_stride extras[3]
#define has_bias (extras[4] != 0)
#define accumulates (extras[5] != 0)

void main() {
    const uint number = group_number() * rows_per_group + own_row();
    const uint points = extents.x * extents.y * extents.z * extents.w, part = number / points;
    const ivec4 places = places_of(number % points);
    const uint part_depth = 4 * divide_up(depth, 4 * (count / points)), begin = part * part_depth;
    const uint end = number < count ? min(depth, begin + part_depth) : 0; // all invocations must reach the barriers

    float total = 0;
    if (by_quads) {
        vec4 totals = vec4(0);
        for (uint k = begin / 4 + own_lane(); k < end / 4; k += lanes)
            totals = fma(left_quad((places[1] >> 2) + k), right_quad((places[2] >> 2) + k), totals);
        total = (totals.x + totals.y) + (totals.z + totals.w);
    } else {
        for (uint k = begin + own_lane(); k < end; k += lanes)
            total = fma(left_at(places[1] + int(k) * left_step), right_at(places[2] + int(k) * right_step), total);
    }
    total = sum_across(total);

    if (number >= count || own_lane() != 0) return;
    const uint place = places[0] + part * part_stride;
    if (accumulates) total += results[place];
    else if (has_bias && part == 0) total += biases[places[3]];
    results[place] = total;
}
