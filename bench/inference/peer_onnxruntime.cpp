// The weights are constants, so ONNX Runtime folds batch normalization into them and packs them beforehand.
#include "peer_onnxruntime.hpp"
#include "cases.hpp"

namespace {

using namespace bench;

/// Each layer draws its weights when it is added, so the layers are added in the order in which the others draw.
class Layers {
public:
    explicit Layers(Graph& graph) : graph_(graph) {}

    std::vector<float> values(const Sizes& sizes) { return initializer_(sizes); }

    Name draw(const Sizes& sizes, float offset = 0) {
        std::vector<float> drawn = values(sizes);
        for (float& value : drawn) value += offset;
        return graph_.constant(drawn, sizes);
    }

    Name linear(const Name& x, std::int64_t in, std::int64_t out) {
        return graph_("Gemm", {x, draw({out, in}), draw({out})}, {{"transB", 1}});
    }

    Name normalize(const Name& x, std::int64_t width) {
        return graph_("LayerNormalization", {x, draw({width}), draw({width})});
    }

    /// A convolution and its batch normalization.
    Name convolve(const Name& x, std::int64_t in, std::int64_t out, std::int64_t size, std::int64_t stride) {
        const Name y = graph_("Conv", {x, draw({out, in, size, size})},
                              {{"strides", Sizes(2, stride)}, {"pads", Sizes(4, size / 2)}});
        const Name mean = draw({out}), variance = draw({out}, 0.5), weight = draw({out}, 1), bias = draw({out});
        return graph_("BatchNormalization", {y, weight, bias, mean, variance});
    }

private:
    Graph& graph_;
    Initializer initializer_;
};

Name resnet18(Graph& graph) {
    Layers layers(graph);
    std::int64_t in = resnet_blocks[0];
    Name x = graph("Relu", {layers.convolve(graph.random_input(image, 1), image[1], in, 7, 2)});
    x = graph("MaxPool", {x}, {{"kernel_shape", Sizes(2, 3)}, {"strides", Sizes(2, 2)}, {"pads", Sizes(4, 1)}});
    for (const std::int64_t out : resnet_blocks) {
        const Name inner = layers.convolve(graph("Relu", {layers.convolve(x, in, out, 3, out / in)}), out, out, 3, 1);
        x = graph("Relu", {graph("Add", {inner, out == in ? x : layers.convolve(x, in, out, 1, 2)})});
        in = out;
    }
    return layers.linear(graph("Flatten", {graph("GlobalAveragePool", {x})}), in, classes);
}

/// GroupQueryAttention adds the token to the cache too: in place, if the new cache is bound to the old one.
Name attend(Graph& graph, const Decoder& model, const Name& packed) {
    const Sizes cache = {1, model.heads, model.context * (model.concatenates ? 1 : 2), model.width / model.heads};
    const Name keys = graph.random_input(cache, 1), values = graph.random_input(cache, 2);
    const Name last = graph.constant<std::int32_t>({std::int32_t(model.context)}, {1});
    const Name length = graph.constant<std::int32_t>({std::int32_t(model.context + 1)}, {});
    const std::vector<Name> results =
        graph.node("com.microsoft", "GroupQueryAttention",
                   {graph("Reshape", {packed, graph.list({1, 1, -1})}), "", "", keys, values, last, length},
                   {{"num_heads", model.heads}, {"kv_num_heads", model.heads}}, 3);
    graph.keep(results[1], model.concatenates ? "" : keys);
    graph.keep(results[2], model.concatenates ? "" : values);
    return graph("Reshape", {results[0], graph.list({1, model.width})});
}

Name decoder_step(Graph& graph, const Decoder& model) {
    Layers layers(graph);
    const std::int64_t width = model.width;
    const Name words = layers.draw({vocabulary, width}), positions = layers.draw({model.context + 1, width});
    // Were the indices constants too, the start of the model would be folded away.
    const auto look_up = [&](const Name& table, std::int64_t index) {
        return graph("Gather", {table, graph.input(Sizes{index}, {1})});
    };
    Name x = graph("Add", {look_up(words, token), look_up(positions, model.context)});
    for (std::int64_t i = 0; i < model.layers; ++i) {
        const Name mixed = attend(graph, model, layers.linear(layers.normalize(x, width), width, 3 * width));
        x = graph("Add", {x, layers.linear(mixed, width, width)});
        const Name up = layers.linear(layers.normalize(x, width), width, 4 * width);
        x = graph("Add", {x, layers.linear(graph("Gelu", {up}, {{"approximate", "tanh"}}), 4 * width, width)});
    }
    return graph("Gemm", {layers.normalize(x, width), words}, {{"transB", 1}});
}

/// The scale and the transposition are fused into the first product. The fused attention that skips the scores takes
/// no mask.
Name padded_attention(Graph& graph) {
    const Name q = graph.random_input(attended, 1), k = graph.random_input(attended, 2);
    const auto scalar = [&](float value) { return graph.constant<float>({value}, {}); };
    std::vector<bool> mask(attended[2]);
    std::fill_n(mask.begin(), unpadded, true);
    const Name penalty = graph("Where", {graph.input(mask, {attended[2]}), scalar(0), scalar(-1e30F)});
    const Name products = graph("MatMul", {q, graph("Transpose", {k}, {{"perm", Sizes{0, 1, 3, 2}}})});
    const Name scores = graph("Add", {graph("Mul", {products, scalar(1 / std::sqrt(float(attended[3])))}), penalty});
    return graph("MatMul", {graph("Softmax", {scores}), graph.random_input(attended, 3)});
}

Name lstm_step(Graph& graph) {
    Layers layers(graph);
    // ONNX has the output gate second, where PyTorch has it last.
    const auto gates = [&](const Sizes& sizes) {
        std::vector<float> values = layers.values(sizes);
        std::rotate(values.begin() + values.size() / 4, values.end() - values.size() / 4, values.end());
        return values;
    };
    const std::int64_t rows = 4 * lstm_units;
    const Name weight_ih = graph.constant(gates({rows, lstm_inputs}), {1, rows, lstm_inputs});
    const Name weight_hh = graph.constant(gates({rows, lstm_units}), {1, rows, lstm_units});
    std::vector<float> biases = gates({rows});
    for (const float bias : gates({rows})) biases.push_back(bias);
    const Name x = graph.random_input({1, 1, lstm_inputs}, 1);
    const Name h = graph.random_input({1, 1, lstm_units}, 2), c = graph.random_input({1, 1, lstm_units}, 3);
    const std::vector<Name> results =
        graph.node("", "LSTM", {x, weight_ih, weight_hh, graph.constant(biases, {1, 2 * rows}), "", h, c},
                   {{"hidden_size", lstm_units}}, 3);
    graph.keep(results[2]);
    return results[1];
}

Name build(Graph& graph, const Case& row) {
    switch (row.model) {
    case Model::Decoder: return decoder_step(graph, row.decoder);
    case Model::PaddedAttention: return padded_attention(graph);
    case Model::LstmStep: return lstm_step(graph);
    default: return resnet18(graph);
    }
}

} // namespace

int main() { return serve_onnxruntime(cases(), build); }
