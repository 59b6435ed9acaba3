#include "nabla.hpp"
#include "cases.hpp"

#include <memory>

namespace {

using namespace bench;
using namespace nabla;

Tensor draw(Initializer& initializer, const Sizes& sizes) { return tensor_of(initializer(sizes), sizes); }

/// `model` takes and gives a Tensor.
template <class Model>
Job model_job(const Tensor& input, const Model& model) {
    const auto built = as_built([model](const Var& x) -> Var { return model(x.value()); });
    return job_of([built, x = Var(input)] { return built(x).value(); });
}

struct Affine {
    Tensor weight, bias;

    Affine(Initializer& initializer, const Sizes& sizes)
        : weight(draw(initializer, sizes)), bias(draw(initializer, {sizes[0]})) {}

    Tensor linear(const Tensor& x) const { return nn::linear(x, weight, bias); }
    Tensor normalize(const Tensor& x) const { return nn::layer_norm(x, weight, bias); }
};

/// A convolution and its batch normalization.
struct Convolution {
    Tensor kernel, mean, variance, weight, bias;
    ConvOptions options;

    Convolution(Initializer& initializer, std::int64_t in, std::int64_t out, std::int64_t size, std::int64_t stride)
        : kernel(draw(initializer, {out, in, size, size})), mean(draw(initializer, {out})),
          variance(draw(initializer, {out}) + 0.5), weight(draw(initializer, {out}) + 1),
          bias(draw(initializer, {out})), options(ConvOptions().stride(stride).padding(size / 2)) {}

    Tensor operator()(const Tensor& x) const {
        return nn::batch_norm(x.conv2d(kernel, options), mean, variance, weight, bias);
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
    return model_job(random_tensor(image, 1), [=](const Tensor& input) {
        Tensor x = stem(input).relu().max_pool2d(3, 2, 1);
        for (const auto& block : blocks)
            x = (block[1](block[0](x).relu()) + (block.size() > 2 ? block[2](x) : x)).relu();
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

    Tensor operator()(Tensor x) {
        const Tensor packed = qkv_.linear(norm1_.normalize(x)).reshape(3, 1, model_.heads, 1, -1);
        const Tensor mixed = nn::attention(packed[0], extended(keys_, packed[1]), extended(values_, packed[2]), true);
        x += out_.linear(mixed.reshape(1, -1));
        return down_.linear(up_.linear(norm2_.normalize(x)).gelu_tanh()) + x;
    }

private:
    /// Every call adds the same token, so that all do the same work.
    Tensor extended(Tensor& cache, const Tensor& entry) const {
        if (model_.concatenates) return concat({cache, entry}, 2);
        cache.set_slice(2, model_.context, entry);
        return cache.narrow(2, 0, model_.context + 1);
    }

    Decoder model_;
    Affine norm1_, qkv_, out_, norm2_, up_, down_;
    Tensor keys_, values_;
};

Job decoder_step(const Decoder& model) {
#ifdef BENCH_COMPILES
    if (!model.concatenates) return {}; // a compiled function cannot write to a Tensor that it captures
#endif
    Initializer initializer;
    const Tensor words = draw(initializer, {vocabulary, model.width});
    const Tensor positions = draw(initializer, {model.context + 1, model.width});
    const auto layers = std::make_shared<std::vector<DecoderLayer>>();
    for (std::int64_t i = 0; i < model.layers; ++i) layers->emplace_back(initializer, model, model.width);
    const Affine norm(initializer, {model.width});
    return model_job(words.narrow(0, token, 1), [=](const Tensor& word) {
        Tensor x = word + positions.narrow(0, model.context, 1);
        for (DecoderLayer& layer : *layers) x = layer(std::move(x));
        return nn::linear(norm.normalize(x), words);
    });
}

Job padded_attention() {
    const Tensor q = random_tensor(attended, 1), k = random_tensor(attended, 2), v = random_tensor(attended, 3);
    const Tensor mask = Tensor::arange(0, attended[2]).lt(unpadded).reshape(1, 1, 1, -1).on(device());
    return model_job(q, [=](const Tensor& queries) { return nn::attention(queries, k, v, mask); });
}

Job lstm_step() {
    Initializer initializer;
    Random random(0);
    const auto lstm = std::make_shared<nn::LSTM>(lstm_inputs, lstm_units, random);
    TensorMap weights;
    weights["weight_ih_l0"] = draw(initializer, {4 * lstm_units, lstm_inputs});
    weights["weight_hh_l0"] = draw(initializer, {4 * lstm_units, lstm_units});
    weights["bias_ih_l0"] = draw(initializer, {4 * lstm_units});
    weights["bias_hh_l0"] = draw(initializer, {4 * lstm_units});
    lstm->on(device());
    lstm->load_state_dict(weights);
    const Var x = random_tensor({1, 1, lstm_inputs}, 1);
    const nn::LSTMState state{random_tensor({1, 1, lstm_units}, 2), random_tensor({1, 1, lstm_units}, 3)};
    const auto step = as_built([lstm](const Var& input, const Var& h, const Var& c) {
        return lstm->forward(input, {h, c}).output;
    });
    return job_of([=] {
        const NoGrad inference;
        return step(x, state.h, state.c).value();
    });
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

int main() { return serve_nabla(cases(), prepare); }
