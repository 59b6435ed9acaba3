// What every shader shares. Binding 0 is the output, and offsets and strides count units from the start of a binding:
// elements, or the 32-bit words of those that have two. No shader needs more than the limits that Vulkan guarantees.
#extension GL_EXT_control_flow_attributes : require
#ifdef SUBGROUPS
#extension GL_KHR_shader_subgroup_arithmetic : require
#endif

const uint group_size = 128;
layout(local_size_x = 128) in;

// The queue may cut an operation into several dispatches. Every shader's parameters end with this one, which says where
// its dispatch begins.
#define FIRST_GROUP layout(offset = 124) uint first_group
#define group_number() (first_group + gl_WorkGroupID.x)
#define invocation_number() (group_number() * group_size + gl_LocalInvocationID.x)

uint divide_up(uint count, uint unit) { return (count + unit - 1) / unit; }

#include "floats.glsl"

// nabla::DType. F64 and I64 take two words, the low one first. Bool is kept as I32.
const uint F32 = 0, F64 = 1, F16 = 2, BF16 = 3, I8 = 4, U8 = 5, I32 = 6, I64 = 7, BOOL = 8;
const uint NUMBER = 15; // an operand that stands in the parameters, not in a buffer

#include "narrow.glsl"

// Rounds once: the bits that a float has no room for are folded into the lowest that is kept.
float long_to_float(uint low, uint high) {
    if (int(high) == int(low) >> 31) return float(int(low));
    const bool is_negative = int(high) < 0;
    if (is_negative) high = ~high + uint(low == 0), low = -low;
    const int shift = findMSB(high) + 1;
    uint top = low;
    if (shift == 32) top = high | uint(low != 0);
    else if (shift > 0) top = high << (32 - shift) | low >> shift | uint(low << (32 - shift) != 0);
    return ldexp(is_negative ? -float(top) : float(top), shift);
}
