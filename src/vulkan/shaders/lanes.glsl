// Combines one value from each of the invocations that share a row. Values travel as bits.

layout(constant_id = 1) const uint lanes = 1;           // invocations to a row; a power of two
layout(constant_id = 2) const bool interleaved = false; // neighbouring invocations take neighbouring rows

const uint rows_per_group = group_size / lanes;
uint own_lane() { return interleaved ? gl_LocalInvocationID.x / rows_per_group : gl_LocalInvocationID.x % lanes; }
uint own_row() { return interleaved ? gl_LocalInvocationID.x % rows_per_group : gl_LocalInvocationID.x / lanes; }

const uint SUM = 0, PRODUCT = 1, LARGEST = 2;

// Floats as unsigned numbers in the same order, with NaN above all.
uint rank_of(float x) {
    const uint bits = bits_of(x);
    return is_nan(x) ? ~0u : bits >= sign_bit ? ~bits : bits | sign_bit;
}
float ranked(uint rank) { return from_bits(rank >= sign_bit ? rank & ~sign_bit : ~rank); }

uint combine(uint how, uint a, uint b) {
    if (how == LARGEST) return max(a, b);
    const float x = uintBitsToFloat(a), y = uintBitsToFloat(b);
    return floatBitsToUint(how == SUM ? x + y : x * y);
}

shared uint partials[group_size];

// Every invocation of the group must call this, and each gets the result of its row.
uint across_lanes(uint how, uint value) {
    if (lanes == 1) return value;
    barrier(); // the last result has been read
#ifdef SUBGROUPS
    if (lanes == group_size) {
        const float x = uintBitsToFloat(value);
        value = how == LARGEST ? subgroupMax(value) : floatBitsToUint(how == SUM ? subgroupAdd(x) : subgroupMul(x));
        if (subgroupElect()) partials[gl_SubgroupID] = value;
        barrier();
        value = partials[0];
        for (uint i = 1; i < gl_NumSubgroups; ++i) value = combine(how, value, partials[i]);
        return value;
    }
#endif
    const uint self = gl_LocalInvocationID.x, spacing = interleaved ? rows_per_group : 1;
    partials[self] = value;
    [[unroll]] for (uint reach = lanes / 2; reach > 0; reach /= 2) {
        barrier();
        if (own_lane() < reach) partials[self] = combine(how, partials[self], partials[self + reach * spacing]);
    }
    barrier();
    return partials[self - own_lane() * spacing];
}

float sum_across(float x) { return uintBitsToFloat(across_lanes(SUM, floatBitsToUint(x))); }
