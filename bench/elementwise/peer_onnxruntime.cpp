#include "peer_onnxruntime.hpp"
#include "cases.hpp"

namespace {

using namespace bench;

Name mask_of(Graph& graph, const Case& row) {
    const std::vector<float> a = uniform(numel(row.shape), 1, row.low(), row.high()), b = uniform(numel(row.shape), 2);
    std::vector<bool> mask(a.size());
    std::transform(a.begin(), a.end(), b.begin(), mask.begin(), std::greater<>());
    return graph.input(mask, row.shape);
}

Name build(Graph& graph, const Case& row) {
    const Name a = graph.random_input(row.shape, 1, row.low(), row.high());
    const auto b = [&] { return graph.random_input(row.other, 2); };
    const auto reduce = [&](const std::string& type, const Name& x) {
        return row.axes.empty() ? graph(type, {x}) : graph(type, {x, graph.list(row.axes)});
    };
    switch (row.work) {
    case Work::add: return graph("Add", {a, b()});
    case Work::mul: return graph("Mul", {a, b()});
    case Work::relu: return graph("Relu", {a});
    case Work::chain: return graph("Relu", {graph("Add", {graph("Mul", {a, b()}), a})});
    case Work::greater: return graph("Greater", {a, b()});
    case Work::where: return graph("Where", {mask_of(graph, row), a, b()});
    case Work::exp: return graph("Exp", {a});
    case Work::log: return graph("Log", {a});
    case Work::tanh: return graph("Tanh", {a});
    case Work::sigmoid: return graph("Sigmoid", {a});
    case Work::gelu: return graph("Gelu", {a});
    case Work::erf: return graph("Erf", {a});
    case Work::sin: return graph("Sin", {a});
    case Work::pow: return graph("Pow", {a, b()});
    case Work::sum: return reduce("ReduceSum", a);
    case Work::mean: return reduce("ReduceMean", a);
    case Work::max: return reduce("ReduceMax", a);
    case Work::argmax: return graph("ArgMax", {a}, {{"axis", row.axes[0]}});
    case Work::variance: {
        const Name centered = graph("Sub", {a, reduce("ReduceMean", a)});
        return reduce("ReduceMean", graph("Mul", {centered, centered}));
    }
    case Work::softmax: return graph("Softmax", {a}, {{"axis", row.axes[0]}});
    case Work::log_softmax: return graph("LogSoftmax", {a}, {{"axis", row.axes[0]}});
    case Work::layer_norm:
        return graph("LayerNormalization",
                     {a, graph.random_input(row.last_axis(), 3), graph.random_input(row.last_axis(), 4)});
    case Work::permute: return graph("Transpose", {a}, {{"perm", row.axes}});
    default: return {}; // there are no gradients
    }
}

} // namespace

int main() { return serve_onnxruntime(cases(), build); }
