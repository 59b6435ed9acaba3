// What the shaders of quantized weights share. kernels/quantized/layout.hpp says how those lie in memory.

layout(constant_id = 4) const uint bits = 8;

layout(binding = 0) buffer Results { float results[]; };
layout(binding = 1) readonly buffer Left { float lefts[]; };
layout(binding = 2) readonly buffer Codes { uint codes[]; }; // they start at a whole word
layout(binding = 3) readonly buffer Scales { uint scales[]; };

layout(push_constant) uniform Parameters {
    uvec4 offsets;
    uint weight_rows, weight_columns; // of the matrix that is bound
    uint row_origin, column_origin;   // where in it this piece of the work starts; the column is a multiple of four
    uint rows, columns, depth, parts, part_stride, accumulates, result_stride, left_stride;
    FIRST_GROUP;
};

// Four weights of a row, from a column that is a multiple of four. Both count from the origin. Past the row's end, zeros.
vec4 weights_at(uint row, uint column) {
    row += row_origin, column += column_origin;
    const uint panel = row & ~15u, in_panel = row & 15, height = min(16, weight_rows - panel);
    const uint group = column & ~31u, in_group = column & 31;
    const uint first_byte = offsets[2] + (panel * weight_columns + group * height) / (8 / bits);
    const uint place = offsets[3] + panel * divide_up(weight_columns, 32) + group / 32 * height + in_panel;
    const float scale = uintBitsToFloat(scales[place >> 1] >> 16 * (place & 1) << 16);
    uvec4 found = uvec4(bits == 8 ? 0 : 8); // each code in the lowest bits
    if (group + 32 <= weight_columns) {
        const uint word = codes[first_byte / 4 + in_group / (32 / bits) * height + in_panel];
        found = uvec4(bits == 8 ? word : word >> (in_group & 4)) >> uvec4(0, 8, 16, 24);
    } else {
        [[unroll]] for (uint i = 0; i < 4; ++i) {
            const uint bit = ((in_group + i) * height + in_panel) * bits;
            if (column + i < weight_columns) found[i] = codes[first_byte / 4 + bit / 32] >> bit % 32;
        }
    }
    return scale * vec4(bits == 8 ? ivec4(found << 24) >> 24 : ivec4(found & 15) - 8);
}

// Four inputs of a row. From `end` on, zeros.
vec4 inputs_at(uint row, uint k, uint end) {
    vec4 values = vec4(0);
    [[unroll]] for (uint i = 0; i < 4; ++i)
        if (k + i < end) values[i] = lefts[offsets[1] + row * left_stride + k + i];
    return values;
}

void store_sum(uint row, uint column, uint part, float sum) {
    const uint place = offsets[0] + part * part_stride + row * result_stride + column;
    results[place] = accumulates != 0 ? results[place] + sum : sum;
}
