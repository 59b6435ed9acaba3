// The checks of byte_checks.hpp and integer_checks.hpp, on every instruction set for bytes that the build and the
// processor have.
//
// Usage: bytes BEST_SET, which is plain, vectors, dot, wide-dot or any
#include "src/kernels/integer/convolution.hpp"
#include "src/kernels/quantized/product.hpp"

#include "tests/byte_checks.hpp"
#include "tests/integer_checks.hpp"

int main(int count, char** arguments) {
    using namespace byte_checks;
    const char* const names[] = {"plain", "vectors", "dot", "wide-dot"};
    const std::string expected = count == 2 ? arguments[1] : "";
    bool has_failed = expected != "any" && expected != names[static_cast<int>(best_byte_set())];
    for (const ByteSet set : byte_sets) {
        if (!has_byte_set(set)) continue;
        const int lanes = wrong_lanes(set), products = wrong_products(set) + integer_checks::wrong_results(set);
        std::printf("%s: %d wrong lanes, %d wrong products\n", names[static_cast<int>(set)], lanes, products);
        has_failed = has_failed || lanes + products > 0;
    }
    return has_failed ? 1 : 0;
}
