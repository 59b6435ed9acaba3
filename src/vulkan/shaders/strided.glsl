// One invocation for each point of up to four axes, along which each of four operands has its own strides.

layout(push_constant) uniform Parameters {
    uvec4 extents;    // the innermost first
    ivec4 offsets;    // by operand
    ivec4 strides[4]; // by axis, then by operand
    uint count;       // of invocations
    uint extras[6];
    FIRST_GROUP;
};

// Where each operand has this point.
ivec4 places_of(uint point) {
    ivec4 places = offsets;
    [[unroll]] for (int axis = 0; axis < 4; ++axis) {
        if (extents[axis] == 1) continue;
        const uint rest = point < extents[axis] ? 0 : point / extents[axis];
        places += int(point - rest * extents[axis]) * strides[axis];
        point = rest;
    }
    return places;
}
