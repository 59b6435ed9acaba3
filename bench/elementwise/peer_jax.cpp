#include "peer_jax.hpp"
#include "cases.hpp"

namespace {

using namespace bench;

std::string members_of(const Case& row) {
    return member("work", static_cast<int>(row.work)) + member("shape", row.shape) + member("other", row.other) +
           member("axes", row.axes) + member("low", row.low()) + member("high", row.high());
}

} // namespace

int main() { return serve_jax("elementwise", cases(), members_of); }
