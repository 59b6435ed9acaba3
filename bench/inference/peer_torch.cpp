#include "peer_torch.hpp"
#include "cases.hpp"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/layer_norm.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/lstm_cell.h>
#include <ATen/ops/max_pool2d.h>
#include <ATen/ops/scaled_dot_product_attention.h>

namespace {

using namespace bench;
using at::Tensor;

Tensor draw(Initializer& initializer, const Sizes& sizes) {
    return in_best_layout(at::tensor(initializer(sizes)).view(sizes));
}

struct Affine {
    Tensor weight, bias;

    Affine(Initializer& initializer, const Sizes& sizes)
        : weight(draw(initializer, sizes)), bias(draw(initializer, {sizes[0]})) {}

    Tensor linear(const Tensor& x) const { return at::linear(x, weight, bias); }
    Tensor normalize(const Tensor& x) const { return at::layer_norm(x, weight.sizes(), weight, bias); }
};

/// A convolution and its batch normalization.
struct Convolution {
    Tensor kernel, mean, variance, weight, bias;
    std::int64_t stride;

    Convolution(Initializer& initializer, std::int64_t in, std::int64_t out, std::int64_t size, std::int64_t step)
        : kernel(draw(initializer, {out, in, size, size})), mean(draw(initializer, {out})),
          variance(draw(initializer, {out}) + 0.5), weight(draw(initializer, {out}) + 1),
          bias(draw(initializer, {out})), stride(step) {}

    Tensor operator()(const Tensor& x) const {
        return at::batch_norm(at::conv2d(x, kernel, {}, stride, kernel.size(2) / 2), weight, bias, mean, variance,
                              false, 0.1, 1e-5, false);
    }
};

Job resnet18() {
    Initializer initializer;
    std::int64_t in = resnet_blocks[0];
    const Convolution stem(initializer, image[1], in, 7, 2);
    std::vector<std::vector<Convolution>> blocks; // a third convolution is the shortcut's
    for (const std::int64_t out : resnet_blocks) {
        blocks.push_back({{initializer, in, out, 3, out / in}, {initializer, out, out, 3, 1}});
        if (out != in) blocks.back().emplace_back(initializer, in, out, 1, 2);
        in = out;
    }
    const Affine head(initializer, {classes, in});
    const Tensor input = in_best_layout(random_tensor(image, 1));
    return job_of([=] {
        Tensor x = at::max_pool2d(stem(input).relu_(), 3, 2, 1);
        for (const auto& block : blocks)
            x = block[1](block[0](x).relu_()).add_(block.size() > 2 ? block[2](x) : x).relu_();
        return head.linear(x.mean({2, 3}));
    });
}

class DecoderLayer {
public:
    DecoderLayer(Initializer& initializer, const Decoder& model, std::int64_t width)
        : model_(model), norm1_(initializer, {width}), qkv_(initializer, {3 * width, width}),
          out_(initializer, {width, width}), norm2_(initializer, {width}), up_(initializer, {4 * width, width}),
          down_(initializer, {width, 4 * width}) {
        const Sizes cache = {1, model.heads, model.context * (model.concatenates ? 1 : 2), width / model.heads};
        keys_ = random_tensor(cache, 1);
        values_ = random_tensor(cache, 2);
    }

    Tensor operator()(const Tensor& x) const {
        const Tensor packed = qkv_.linear(norm1_.normalize(x)).view({3, 1, model_.heads, 1, -1});
        const Tensor mixed =
            at::scaled_dot_product_attention(packed[0], extended(keys_, packed[1]), extended(values_, packed[2]));
        x.add_(out_.linear(mixed.view({1, -1})));
        return x.add_(down_.linear(at::gelu(up_.linear(norm2_.normalize(x)), "tanh")));
    }

private:
    /// Every call adds the same token, so that all do the same work.
    Tensor extended(const Tensor& cache, const Tensor& entry) const {
        if (model_.concatenates) return at::cat({cache, entry}, 2);
        cache.narrow(2, model_.context, 1).copy_(entry);
        return cache.narrow(2, 0, model_.context + 1);
    }

    Decoder model_;
    Affine norm1_, qkv_, out_, norm2_, up_, down_;
    Tensor keys_, values_;
};

Job decoder_step(const Decoder& model) {
    Initializer initializer;
    const Tensor words = draw(initializer, {vocabulary, model.width});
    const Tensor positions = draw(initializer, {model.context + 1, model.width});
    std::vector<DecoderLayer> layers;
    for (std::int64_t i = 0; i < model.layers; ++i) layers.emplace_back(initializer, model, model.width);
    const Affine norm(initializer, {model.width});
    return job_of([=] {
        Tensor x = words.narrow(0, token, 1) + positions.narrow(0, model.context, 1);
        for (const DecoderLayer& layer : layers) x = layer(x);
        return at::linear(norm.normalize(x), words);
    });
}

Job padded_attention() {
    const Tensor q = random_tensor(attended, 1), k = random_tensor(attended, 2), v = random_tensor(attended, 3);
    const Tensor mask = at::arange(attended[2]).lt(unpadded).view({1, 1, 1, -1});
    return job_of([=] { return at::scaled_dot_product_attention(q, k, v, mask); });
}

/// For one step the cell is faster than the layer.
Job lstm_step() {
    Initializer initializer;
    const Tensor weight_ih = draw(initializer, {4 * lstm_units, lstm_inputs});
    const Tensor weight_hh = draw(initializer, {4 * lstm_units, lstm_units});
    const Tensor bias_ih = draw(initializer, {4 * lstm_units}), bias_hh = draw(initializer, {4 * lstm_units});
    const Tensor x = random_tensor({1, lstm_inputs}, 1);
    const std::vector<Tensor> state = {random_tensor({1, lstm_units}, 2), random_tensor({1, lstm_units}, 3)};
    return job_of([=] { return std::get<0>(at::lstm_cell(x, state, weight_ih, weight_hh, bias_ih, bias_hh)); });
}

Job prepare(const Case& row) {
    switch (row.model) {
    case Model::Decoder: return decoder_step(row.decoder);
    case Model::PaddedAttention: return padded_attention();
    case Model::LstmStep: return lstm_step();
    default: return resnet18();
    }
}

} // namespace

int main() { return serve_torch(cases(), prepare); }
