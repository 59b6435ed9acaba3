// flags: -O0
#include "nablatensor.hpp"

#include <xsimd/xsimd.hpp>

#include "own_xsimd.hpp"

#if defined(__x86_64__) && !defined(__AVX__)
static_assert(xsimd::batch<float>::size == 4, "the user's xsimd follows the user's flags");

// The library reads only parts of this header, and must leave the others to be read.
#include <immintrin.h>
using FromAnotherPart = decltype(_mm512_add_epi8(__m512i{}, __m512i{})[0]);
#endif

int main() { return both_work() ? 0 : 1; }
