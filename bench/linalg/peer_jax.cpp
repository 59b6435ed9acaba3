#include "peer_jax.hpp"
#include "cases.hpp"

namespace {

using namespace bench;

std::string members_of(const Case& row) {
    return member("call", static_cast<int>(row.call)) + member("shape", Sizes{row.count, row.rows, row.columns}) +
           member("is_against_jacobi", row.is_against_jacobi);
}

} // namespace

int main() { return serve_jax("linalg", cases(), members_of); }
