#include "peer_jax.hpp"
#include "cases.hpp"

namespace {

using namespace bench;

std::string members_of(const Case& row) {
    return member("a_sizes", row.a_sizes()) + member("a_transposed", row.a_transposed) +
           member("b_sizes", row.b_sizes()) + member("b_transposed", row.b_transposed);
}

} // namespace

int main() { return serve_jax("matmul", cases(), members_of); }
