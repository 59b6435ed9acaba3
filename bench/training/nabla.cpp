#include "nabla.hpp"
#include "cases.hpp"

#include <memory>

namespace {

using namespace bench;
using namespace nabla;

struct Layer {
    Var weight, bias;
    Var scale; ///< of a batch normalization
};

using Loss = std::function<Var(const Var& input)>;

class Parameters {
public:
    std::vector<Var> all;

    Var add(const Sizes& sizes) { return all.emplace_back(Var::leaf(tensor_of(initializer_(sizes), sizes))); }
    Var add_ones(std::int64_t count) { return all.emplace_back(Var::leaf(Tensor::ones({count}).on(device()))); }
    Layer add_layer(const Sizes& sizes) { return {add(sizes), add({sizes[0]}), {}}; }
    Layer add_norm(std::int64_t width) { return {add_ones(width), add({width}), {}}; }

private:
    Initializer initializer_;
};

Var linear(const Var& x, const Layer& layer) { return nn::linear(x, layer.weight, layer.bias); }

Loss mlp(const Case& row, Parameters& parameters) {
    std::vector<Layer> layers;
    std::int64_t in = row.input[1];
    for (const std::int64_t out : row.widths) layers.push_back(parameters.add_layer({out, std::exchange(in, out)}));
    const bool regresses = row.model == Model::regressor;
    const Tensor targets = regresses ? random_tensor({row.input[0], in}, 2) : tensor_of(labels_of(row), {row.input[0]});
    return [=](const Var& input) {
        Var x = linear(input, layers[0]);
        for (std::size_t i = 1; i < layers.size(); ++i) x = linear(regresses ? x.tanh() : x.relu(), layers[i]);
        return regresses ? nn::mse_loss(x, targets) : nn::cross_entropy(x, targets);
    };
}

Loss cnn(const Case& row, Parameters& parameters) {
    std::vector<Layer> layers;
    std::int64_t in = row.input[1], side = row.input[2];
    for (std::size_t i = 0; i + 1 < row.widths.size(); in = row.widths[i++], side /= 2) {
        layers.push_back(parameters.add_layer({row.widths[i], in, 3, 3}));
        if (row.model == Model::normalized_cnn) layers.back().scale = parameters.add_ones(row.widths[i]);
    }
    const Layer head = parameters.add_layer({row.widths.back(), in * side * side});
    const Tensor labels = tensor_of(labels_of(row), {row.input[0]});
    return [=](const Var& input) {
        const ConvOptions same = ConvOptions().padding(1);
        Var x = input;
        for (const Layer& layer : layers) {
            x = layer.scale.defined()
                    ? nn::batch_norm(x.conv2d(layer.weight, same), Tensor(), Tensor(), layer.scale, layer.bias, true)
                    : x.conv2d(layer.weight, layer.bias, same);
            x = x.relu().max_pool2d(2, 2);
        }
        return nn::cross_entropy(linear(x.flatten(1), head), labels);
    };
}

Loss transformer(const Case& row, Parameters& parameters) {
    const std::int64_t batch = row.input[0], length = row.input[1], width = row.input[2], depth = row.widths[0];
    const Layer norm1 = parameters.add_norm(width), qkv = parameters.add_layer({3 * width, width});
    const Layer out = parameters.add_layer({width, width}), norm2 = parameters.add_norm(width);
    const Layer up = parameters.add_layer({4 * width, width}), down = parameters.add_layer({width, 4 * width});
    const Tensor targets = random_tensor(row.input, 2);
    return [=](const Var& input) {
        const auto attend = [&](const Var& x) {
            const Var packed = linear(x, qkv);
            const auto heads = [&](int part) {
                return packed.narrow(2, part * width, width).reshape(batch, length, -1, depth).transpose(1, 2);
            };
            return nn::attention(heads(0), heads(1), heads(2), true).transpose(1, 2).reshape(batch, length, width);
        };
        Var x = input + linear(attend(nn::layer_norm(input, norm1.weight, norm1.bias)), out);
        x = x + linear(linear(nn::layer_norm(x, norm2.weight, norm2.bias), up).gelu(), down);
        return nn::mse_loss(x, targets);
    };
}

Job prepare(const Case& row) {
    Parameters parameters;
    const auto model = row.model == Model::transformer ? transformer : row.input.size() == 4 ? cnn : mlp;
    const auto loss_of = as_built(model(row, parameters));
    const Var input = random_tensor(row.input, 1);
    const auto adam = std::make_shared<optim::Adam>(parameters.all, learning_rate);
    return training_job([=] {
        adam->zero_grad();
        const Var loss = loss_of(input);
        loss.backward();
        adam->step();
        return loss.item();
    });
}

} // namespace

int main() { return serve_nabla(cases(), prepare); }
