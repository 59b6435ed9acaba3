#include "peer_jax.hpp"
#include "cases.hpp"

namespace {

using namespace bench;

std::string members_of(const Case& row) {
    const Layer& layer = row.layer;
    return member("input", layer.input()) + member("weights", layer.weights()) + member("output", layer.output()) +
           member("stride", layer.stride) + member("groups", layer.groups) + member("is_backward", row.is_backward);
}

} // namespace

int main() { return serve_jax("convolution", cases(), members_of); }
