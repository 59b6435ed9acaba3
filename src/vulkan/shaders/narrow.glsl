// Elements of 16 and 8 bits. Storage for such types is optional in Vulkan, so they are read as parts of 32-bit words,
// the first in the lowest bits. All is done with integers: unpackHalf2x16 may flush subnormal numbers to zero, and
// packHalf2x16 may round either way.

bool is_float16(uint dtype) { return dtype == F16 || dtype == BF16; }

// A word holds two to the power of this many elements.
int packing_of(uint dtype) { return is_float16(dtype) ? 1 : dtype == I8 || dtype == U8 ? 2 : 0; }

// The bits of the element at `place`, out of the word that holds it. An I8 keeps its sign.
uint element_in(uint word, int place, uint dtype) {
    const int width = 32 >> packing_of(dtype), first = (place & 3) * width & 31;
    return dtype == I8 ? uint(int(word << 24 - first) >> 24) : word >> first & ~0u >> 32 - width;
}

// The bits of the F32 that equals this F16 or BF16.
uint widened(uint bits, uint dtype) {
    if (dtype == BF16) return bits << 16;
    const uint magnitude = bits & 0x7FFF, rebias = magnitude >= 0x7C00 ? 224 : 112;
    const uint subnormal = floatBitsToUint(float(magnitude) * exp2(-24.0));
    return (bits & 0x8000) << 16 | (magnitude < 0x400 ? subnormal : (magnitude << 13) + (rebias << 23));
}

// Shifts to the right, and rounds to the nearest, with ties to even.
uint rounded_off(uint bits, uint count) { return bits + (1u << count - 1) - 1 + (bits >> count & 1) >> count; }

// The bits of the F16 or BF16 that is nearest to this F32, as in core/half.hpp.
uint narrowed(uint bits, uint dtype) {
    const uint magnitude = bits & ~sign_bit, exponent = magnitude >> 23;
    uint result;
    if (magnitude > exponent_bits) result = dtype == BF16 ? magnitude >> 16 | 0x40 : magnitude >> 13 & 0x3FF | 0x7E00;
    else if (dtype == BF16) result = rounded_off(magnitude, 16);
    else if (exponent > 112) result = min(rounded_off(magnitude - (112 << 23), 13), 0x7C00);
    else result = rounded_off(magnitude & 0x7FFFFF | 0x800000, min(126 - exponent, 25));
    return bits >> 16 & 0x8000 | result;
}
