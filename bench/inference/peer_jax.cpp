#include "peer_jax.hpp"
#include "cases.hpp"

namespace {

using namespace bench;

std::string members_of(const Case& row) {
    const Decoder& decoder = row.decoder;
    return member("model", static_cast<int>(row.model)) + member("image", image) + member("blocks", resnet_blocks) +
           member("classes", classes) + member("layers", decoder.layers) + member("width", decoder.width) +
           member("heads", decoder.heads) + member("context", decoder.context) +
           member("concatenates", decoder.concatenates) + member("vocabulary", vocabulary) + member("token", token) +
           member("attended", attended) + member("unpadded", unpadded) + member("lstm_inputs", lstm_inputs) +
           member("lstm_units", lstm_units);
}

} // namespace

int main() { return serve_jax("inference", cases(), members_of); }
