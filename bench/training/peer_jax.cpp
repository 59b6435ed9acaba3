#include "peer_jax.hpp"
#include "cases.hpp"

namespace {

using namespace bench;

std::string members_of(const Case& row) {
    return member("model", static_cast<int>(row.model)) + member("input", row.input) + member("widths", row.widths) +
           member("labels", labels_of(row)) + member("learning_rate", learning_rate) +
           member("compared_steps", compared_steps);
}

} // namespace

int main() { return serve_jax("training", cases(), members_of); }
