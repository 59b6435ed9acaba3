// The weights are constants, as in a model, so they are reordered beforehand. There are no gradients.
#include "peer_onnxruntime.hpp"
#include "cases.hpp"

namespace {

using namespace bench;

Name build(Graph& graph, const Case& row) {
    if (row.is_backward) return {};
    const Layer& layer = row.layer;
    const Name x = graph.random_input(layer.input(), 1);
    const Name w = graph.constant(uniform(numel(layer.weights()), 2), layer.weights());
    const Name bias = graph.constant(uniform(layer.out, 3), {layer.out});
    return graph("Conv", {x, w, bias},
                 {{"strides", Sizes(2, layer.stride)}, {"pads", Sizes(4, layer.pad())}, {"group", layer.groups}});
}

} // namespace

int main() { return serve_onnxruntime(cases(), build); }
