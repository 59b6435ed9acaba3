// The kernels of integer products and convolutions, on every instruction set of this processor.
#include "support.hpp"

#include "byte_checks.hpp"
#include "integer_checks.hpp"

namespace integer_kernel {

using namespace integer_checks;

TEST_CASE("integer kernels: every instruction set gives the sums of the definition") {
    for (const ByteSet set : byte_checks::byte_sets) {
        if (!has_byte_set(set)) continue;
        const support::Threads threads(set == best_byte_set() ? 3 : 1);
        INFO(static_cast<int>(set));
        CHECK(wrong_results(set) == 0);
    }
}

TEST_CASE("integer kernels: so do the plain loops of compact builds") {
    CHECK(wrong_products([](const IntegerProduct& product) { multiply_bytes_compactly(product); }) == 0);
    CHECK(wrong_convolutions([](const IntegerConvolution& problem) { convolve_bytes_compactly(problem); }) == 0);
}

} // namespace integer_kernel
