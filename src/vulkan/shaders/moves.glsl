// The two bindings of a shader that moves elements of any dtype. One of 64 bits takes two calls.

layout(binding = 0) buffer Target { uint target[]; };
layout(binding = 1) readonly buffer Source { uint source[]; };

uint load(int place, uint dtype) { return element_in(source[place >> packing_of(dtype)], place, dtype); }

// Other invocations may be writing the rest of the word. Atomic operations on its own bits leave theirs alone, in any
// order.
void store(int place, uint dtype, uint bits) {
    const int packing = packing_of(dtype), width = 32 >> packing, first = (place & 3) * width & 31;
    if (packing == 0) {
        target[place] = bits;
    } else {
        const uint own = ~0u >> 32 - width << first;
        atomicAnd(target[place >> packing], ~own);
        atomicOr(target[place >> packing], bits << first & own);
    }
}
