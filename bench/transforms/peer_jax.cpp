#include "peer_jax.hpp"
#include "cases.hpp"

namespace {

using namespace bench;

std::string members_of(const Case& row) {
    return member("work", static_cast<int>(row.work)) + member("sizes", row.sizes);
}

} // namespace

int main() { return serve_jax("transforms", cases(), members_of); }
