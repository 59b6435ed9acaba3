// The layers: against PyTorch (tools/layer_references.py), their first weights, and what they refuse.
#include "support.hpp"

#include <functional>

namespace test_layers {

using namespace support;
using Vars = List<Var>;

const char* const references_path = "tests/data/layers.safetensors";

void compare(const TensorMap& references, const std::string& name, nn::Module& layer,
             const std::function<Vars(const Vars&)>& call) {
    INFO(name);
    layer.f64();
    layer.load_state_dict(references, name + ".state.");
    Vars inputs;
    while (references.contains(text(name, ".in.", inputs.size())))
        inputs.push_back(Var::leaf(references[text(name, ".in.", inputs.size())]));
    const Vars outputs = call(inputs);

    TensorMap ours = layer.state_dict(name + ".after.");
    Var loss = Tensor::zeros({1}, F64);
    for (std::size_t i = 0; i < outputs.size(); ++i) {
        ours[text(name, ".out.", i)] = outputs[i].value();
        loss += outputs[i].sin().sum();
    }
    loss.backward();
    for (std::size_t i = 0; i < inputs.size(); ++i) ours[text(name, ".grad.", i)] = inputs[i].grad();
    for (const auto& [key, parameter] : layer.named_parameters()) ours[name + ".grad." + key] = parameter.grad();

    int compared = 0;
    for (const auto& entry : references) {
        const std::string key = entry.first;
        if (!entry.first.starts_with(name + ".out.") && !entry.first.starts_with(name + ".grad.") &&
            !entry.first.starts_with(name + ".after."))
            continue;
        INFO(key);
        CHECK_CLOSE(ours[key], entry.second, 1e-12);
        ++compared;
    }
    CHECK(compared >= 2);
}

Vars all_of(const nn::RNNResult<nn::LSTMState>& result) { return {result.output, result.state.h, result.state.c}; }
Vars all_of(const nn::RNNResult<Var>& result) { return {result.output, result.state}; }
Vars all_of(const nn::LSTMState& state) { return {state.h, state.c}; }
Vars all_of(const Var& result) { return {result}; }

TEST_CASE("layers give PyTorch's values, gradients and statistics") {
    const TensorMap references = load_safetensors(references_path);
    Random random(0);
    const auto check = [&](const char* name, auto layer, auto call) {
        compare(references, name, layer, [&](const Vars& x) { return call(layer, x); });
    };
    const auto plainly = [](const auto& layer, const Vars& x) { return all_of(layer(x[0])); };

    const nn::RNNOptions deep = nn::RNNOptions().num_layers(2).bidirectional().batch_first();
    check("lstm", nn::LSTM(3, 2, random), plainly);
    check("lstm_single", nn::LSTM(3, 2, random, nn::RNNOptions().bias(false).batch_first(true)), plainly);
    check("lstm_deep", nn::LSTM(3, 2, random, deep), [](auto& f, const Vars& x) {
        return all_of(f(x[0], {x[1], x[2]}));
    });
    check("gru", nn::GRU(3, 2, random), plainly);
    check("gru_deep", nn::GRU(3, 2, random, deep), [](auto& f, const Vars& x) { return all_of(f(x[0], x[1])); });

    const nn::MultiheadAttentionOptions options;
    const Tensor is_padding = Tensor::arange(0, 5).ge(tensor({{5}, {3}}));
    check("self", nn::MultiheadAttention(4, 2, random), [](auto& f, const Vars& x) { return Vars{f(x[0], true)}; });
    check("cross", nn::MultiheadAttention(6, 2, random, options.batch_first()),
          [&](auto& f, const Vars& x) { return Vars{f(x[0], x[1], x[2], nn::key_padding_mask(is_padding))}; });
    const Tensor is_future = Tensor::ones({3, 3}, Bool).triu(1);
    check("self", nn::MultiheadAttention(4, 2, random),
          [&](auto& f, const Vars& x) { return Vars{f(x[0], x[0], x[0], nn::attn_mask(is_future))}; });
    check("single", nn::MultiheadAttention(4, 2, random, options.bias(false)), plainly);

    check("batch_norm", nn::BatchNorm2d(3, 1e-3, 0.3), [](auto& f, const Vars& x) {
        return Vars{f(x[0]), f(x[0] * x[0])};
    });
    nn::BatchNorm2d frozen(3, random);
    frozen.eval();
    check("batch_norm_eval", frozen, plainly);
    check("layer_norm", nn::LayerNorm({3, 2}), plainly);
    check("rms_norm", nn::RMSNorm({3, 2}), plainly);
    check("group_norm", nn::GroupNorm(2, 6, 1e-3), plainly);
    check("batch_norm1d", nn::BatchNorm1d(3), [](auto& f, const Vars& x) { return Vars{f(x[0]), f(x[1])}; });
    check("lstm_cell", nn::LSTMCell(3, 2, random), [](auto& f, const Vars& x) {
        const auto [h, c] = f(x[1], f(x[0]));
        return Vars{h, c};
    });
    check("gru_cell", nn::GRUCell(3, 2, random, false), [](auto& f, const Vars& x) { return Vars{f(x[1], f(x[0]))}; });
    check("conv1d", nn::Conv1d(2, 3, 2, random, ConvOptions().stride(2).padding(1)), plainly);
    check("embedding", nn::Embedding(4, 2, random), [](auto& f, const Vars&) {
        return Vars{f(tensor({{3, 0}, {3, 1}}, I64))};
    });
    // clang-format off
    check("chain", nn::Sequential{
        nn::Conv2d(2, 4, {3, 2}, random, ConvOptions().padding(1).groups(2), false), nn::LeakyReLU(0.2),
        nn::MaxPool2d(3, 1, 1), nn::AvgPool2d(2, 1), nn::AdaptiveAvgPool2d({2, 3}), nn::ELU(), nn::Flatten(),
        nn::Sequential{nn::Linear(24, 3, random), nn::GELU(), nn::SiLU(), nn::Softplus(), nn::Tanh(), nn::Sigmoid()},
        nn::GELUTanh(), nn::ReLU(), nn::Identity(), nn::Softmax(0), nn::LogSoftmax()}, plainly);
    // clang-format on
    CHECK_SAME(nn::AdaptiveAvgPool2d(1)(tensor({{{1, 2}, {3, 6}}})), tensor({{{3}}}));
}

TEST_CASE("layers draw their first weights as PyTorch does") {
    Random random(1);
    const nn::MultiheadAttention attention(64, 2, random);
    const std::pair<Var, double> bounds[] = {
        {nn::Linear(100, 50, random).weight, 0.1},
        {nn::Linear(4, 5000, random).bias, 0.5},
        {nn::Conv2d(8, 100, 5, random, ConvOptions().groups(2)).weight, 0.1},
        {nn::Conv1d(20, 50, 5, random).weight, 0.1},
        {nn::LSTM(50, 25, random).parameters()[0], 0.2},
        {attention.in_proj_weight, std::sqrt(6.0 / (64 + 192))},
        {attention.out_proj.weight, 0.125},
    };
    for (const auto& [weights, bound] : bounds) {
        CHECK_CLOSE(weights.max() / bound, tensor({1}), 0.002);
        CHECK_CLOSE(weights.min() / bound, tensor({-1}), 0.002);
        CHECK_CLOSE(weights.stddev() / bound, tensor({std::sqrt(1 / 3.0)}), 0.01);
    }
    CHECK_SAME(concat({attention.in_proj_bias, attention.out_proj.bias}), Tensor::zeros({256}));
    CHECK_CLOSE(nn::Embedding(100, 50, random).weight.stddev(), tensor({1}), 0.02);
}

TEST_CASE("Dropout draws afresh at each call in training, and not otherwise") {
    Random random(2);
    nn::Dropout dropout(0.25, random);
    const Tensor ones = Tensor::ones({4000});
    const Tensor first = dropout(ones), second = dropout(ones), other = nn::Dropout(0.25, random)(ones);
    CHECK_CLOSE(first.eq(0).mean(), tensor({0.25}), 0.02);
    CHECK_CLOSE(first.max(), tensor({4 / 3.0}), 1e-7);
    for (const Tensor& later : {second, other}) CHECK_CLOSE((first + later).eq(0).mean(), tensor({0.0625}), 0.02);
    dropout.eval();
    CHECK_SAME(dropout(ones), ones);

    nn::GRU gru(2, 8, random, nn::RNNOptions().num_layers(2).dropout(0.5));
    const Tensor x = Tensor::ones({3, 2});
    CHECK(!allclose(gru(x).output, gru(x).output));
    gru.eval();
    CHECK_SAME(gru(x).output, gru(x).output);
}

/// The layer gives under NoGrad, by its kernel, what it gives on the tape, where it is compared with PyTorch.
template <class Layer, class... Arguments>
void check_without_tape(Layer layer, DType dtype, const Arguments&... arguments) {
    if (dtype == F64) layer.f64();
    const Vars expected = all_of(layer(arguments...));
    const NoGrad inference;
    const Vars actual = all_of(layer(arguments...));
    for (std::size_t i = 0; i < actual.size(); ++i) {
        CHECK(actual[i].dtype() == expected[i].dtype());
        CHECK_CLOSE(actual[i], expected[i], dtype == F64 ? 1e-13 : 1e-5);
    }
}

TEST_CASE("recurrent layers give the same without the tape") {
    Random random(7);
    const nn::RNNOptions deep = nn::RNNOptions().num_layers(2).bidirectional().batch_first();
    for (const DType dtype : {F32, F64}) {
        for (const Int size : {1, 19}) {
            const auto draw = [&](const Shape& shape) { return Var(random.normal(shape, dtype) * 3); };
            const Var x = draw({5, 3, 2}), h = draw({4, 5, size}), c = draw({4, 5, size});
            check_without_tape(nn::LSTM(2, size, random, deep), dtype, x, nn::LSTMState{h, c});
            check_without_tape(nn::GRU(2, size, random, deep), dtype, x, h);
            check_without_tape(nn::LSTM(2, size, random, nn::RNNOptions().bias(false)), dtype, x[0]);
            check_without_tape(nn::GRU(2, size, random), dtype, x.flip(0));
            check_without_tape(nn::GRU(2, size, random), dtype, x.narrow(1, 0, 0));
            check_without_tape(nn::LSTM(2, size, random), dtype, x.dtype(F16));
            check_without_tape(nn::LSTMCell(2, size, random), dtype, x[0][0], nn::LSTMState{h[0][0], c[0][0]});
            check_without_tape(nn::LSTMCell(2, size, random), dtype, x[0],
                               nn::LSTMState{{}, c.select(1, 0).narrow(0, 0, 3)});
            check_without_tape(nn::GRUCell(2, size, random, false), dtype, x[0], h[0].narrow(0, 1, 3));
        }
    }
    const Threads threads(3);
    check_without_tape(nn::LSTM(2, 33, random), F32, Var(random.normal({2, 300, 2})));

    nn::GRUCell cell(2, 3, random);
    cell.bias_hh = Var::zeros(8);
    const NoGrad inference;
    CHECK_ERROR(ShapeError, cell(Tensor::ones({2})), "GRUCell", "bias must have shape (9)");
}

TEST_CASE("each clone of a dropout draws masks of its own, the same in every run, and leaves the original's alone") {
    const Tensor ones = Tensor::ones({4000});
    const auto masks = [&](int clones) {
        Random random(2);
        const nn::Dropout original(0.5, random);
        List<Tensor> all{original(ones)};
        for (int i = 0; i < clones; ++i) all.push_back(nn::clone(original)(ones));
        all.push_back(original(ones));
        all.push_back(nn::clone(nn::clone(original))(ones));
        all.push_back(nn::clone(original)(ones));
        return nabla::stack(all);
    };
    const Tensor all = masks(2);
    CHECK_SAME(masks(2), all);
    CHECK_SAME(masks(0)[1], all[3]);
    for (int i = 0; i < 6; ++i)
        for (int j = 0; j < i; ++j) CHECK_CLOSE(all[i].eq(all[j]).mean(), tensor({0.5}), 0.03);
}

TEST_CASE("attn_mask and key_padding_mask hide where they are true, and add up where they are floats") {
    Random random(5);
    Inputs inputs;
    const nn::MultiheadAttention layer(4, 2, random);
    const Tensor q = inputs.reals({3, 2, 4}).f32(), k = inputs.reals({5, 2, 4}).f32();
    const Tensor pairs = inputs.reals({4, 3, 5}), keys = inputs.reals({2, 5});
    const auto as_scores = [](const Tensor& mask) {
        return mask.dtype() == Bool ? where(mask, -inf, tensor(0)) : mask;
    };
    for (const Tensor& attn : {pairs, pairs.gt(0.5), pairs[0].gt(0.5)}) {
        const Tensor of_attn = as_scores(attn.rank() == 3 ? attn.reshape(2, 2, 3, 5) : attn);
        CHECK_SAME(layer(q, k, k, nn::attn_mask(attn)), layer(q, k, k, of_attn));
        for (const Tensor& padding : {keys, keys.gt(0.5)}) {
            const Var expected = layer(q, k, k, of_attn + as_scores(padding).reshape(2, 1, 1, 5));
            CHECK_SAME(layer(q, k, k, nn::attn_mask(attn), nn::key_padding_mask(padding)), expected);
            CHECK_SAME(layer(q, k, k, nn::key_padding_mask(padding), nn::attn_mask(attn)), expected);
        }
    }
    const Tensor lone_q = q.transpose(0, 1)[0], lone_k = k.transpose(0, 1)[0], tokens = lone_k.narrow(0, 0, 3);
    CHECK_CLOSE(layer(lone_q, lone_k, lone_k, nn::key_padding_mask(Tensor::arange(0, 5).ge(3))),
                layer(lone_q, tokens, tokens), 1e-6);

    CHECK_ERROR(DTypeError, layer(q, k, k, pairs[0].gt(0)), "MultiheadAttention", "attn_mask", "key_padding_mask");
    CHECK_ERROR(ShapeError, layer(q, k, k, nn::attn_mask(keys)), "attn_mask must be (3, 5) or (4, 3, 5)");
    CHECK_ERROR(ShapeError, layer(q, k, k, nn::key_padding_mask(pairs[0])), "key_padding_mask must be (2, 5)");
    CHECK_ERROR(DTypeError, layer(q, k, k, nn::key_padding_mask(keys.dtype(I64))), "I64");
    CHECK_ERROR(Error, layer(q, k, k, nn::attn_mask(pairs), nn::attn_mask(pairs)), "one kind");
}

TEST_CASE("a checkpoint neither counts a batch twice nor moves a dropout stream") {
    Random random(3);
    const nn::Sequential plain{nn::BatchNorm2d(2), nn::Dropout(0.5, random)};
    nn::Sequential wrapped = nn::clone(plain);
    wrapped.load_random_state(plain.random_state());
    const Tensor x = random.normal({2, 2, 2, 2});
    plain(x).sin().sum().backward();
    checkpoint([&](const Var& input) { return wrapped(input); }, x).sin().sum().backward();
    CHECK_SAME(wrapped.parameters()[0].grad(), plain.parameters()[0].grad());
    for (const auto& [name, value] : plain.state_dict()) CHECK_SAME(wrapped.state_dict()[name], value);
    CHECK_SAME(wrapped(x), plain(x));
}

TEST_CASE("layers refuse what does not fit") {
    Random random(4);
    const auto zeros = [](const Shape& shape) { return Tensor::zeros(shape); };
    CHECK_ERROR(ShapeError, nn::Linear(0, 2, random), "Linear", "input size");
    CHECK_ERROR(ShapeError, nn::Linear(3, 2, random)(zeros({2})), "Linear", "(2, 3)");
    CHECK_ERROR(ShapeError, nn::Conv2d(3, 2, 3, random, ConvOptions().groups(2)), "Conv2d", "groups");
    CHECK_ERROR(ShapeError, nn::Conv1d(1, 1, {2, 2}, random), "Conv1d", "kernel");
    CHECK_ERROR(ShapeError, nn::Embedding(3, 2, random)(tensor({-1})), "Embedding", "id -1");
    CHECK_ERROR(ShapeError, nn::LayerNorm(3)(zeros({3, 1})), "LayerNorm");
    CHECK_ERROR(Error, nn::Dropout(1.5, random), "Dropout", "probability");
    CHECK_ERROR(ShapeError, nn::AdaptiveAvgPool2d(0), "positive");

    CHECK_ERROR(ShapeError, nn::GroupNorm(4, 6), "GroupNorm", "groups, 4", "6 channels");
    CHECK_ERROR(ShapeError, nn::GroupNorm(2, 6)(zeros({1, 4})), "GroupNorm", "shape (4)");
    CHECK_ERROR(ShapeError, nn::BatchNorm1d(2)(zeros({2, 2, 2, 2})), "BatchNorm1d", "(N, 2)");
    CHECK_ERROR(ShapeError, nn::GRUCell(3, 2, random)(zeros({4, 3}), zeros({1, 2})), "GRUCell", "must be (4, 2)");

    const nn::BatchNorm2d norm(2);
    CHECK_ERROR(ShapeError, norm(zeros({4, 1, 2, 2})), "(N, 2, H, W)");
    CHECK_ERROR(ShapeError, norm(zeros({1, 2, 1, 1})), "eval()");
    CHECK_SAME(norm.num_batches_tracked, tensor(0));

    const nn::LSTM lstm(3, 2, random);
    CHECK_ERROR(ShapeError, lstm(zeros({4, 1, 2})), "LSTM", "(length, N, 3)");
    CHECK_ERROR(ShapeError, lstm(zeros({0, 1, 3})), "length above 0");
    CHECK_ERROR(ShapeError, lstm(zeros({4, 5, 3}), {zeros({1, 1, 2}), zeros({1, 5, 2})}), "state must be (1, 5, 2)");

    const nn::MultiheadAttention attention(4, 2, random);
    const Tensor x = zeros({3, 2, 4});
    CHECK_ERROR(ShapeError, nn::MultiheadAttention(4, 3, random), "multiple of the heads");
    CHECK_ERROR(ShapeError, attention(x, zeros({3, 1, 4}), zeros({3, 1, 4})), "(length, N, 4)");
    CHECK_ERROR(ShapeError, attention(x, x, x, zeros({2, 3, 3})), "the batch or the heads");
}

TEST_CASE("an error inside a Sequential names the layer, and a later one does not") {
    Random random(4);
    const nn::Sequential inner{nn::ReLU(), nn::Tanh(), nn::Linear(5, 2, random)};
    const nn::Sequential model{nn::Linear(3, 4, random), inner};
    CHECK_ERROR(ShapeError, model(Tensor::ones({2})), "Sequential layer 0: Linear: ");
    CHECK_ERROR(ShapeError, model(Tensor::ones({3})), "Sequential layer 1.2: Linear: ", "(4), (2, 5)");
    CHECK(std::string(try_cholesky(tensor({{-1}})).error()).rfind("cholesky", 0) == 0);
}

TEST_CASE("load_state_dict passes over extra names on request, but not over missing ones") {
    nn::RMSNorm norm(2);
    TensorMap map{{"norm.weight", tensor({3, 4})}, {"norm.bias", tensor(1)}, {"head.weight", tensor(1)}};
    CHECK_ERROR(Error, norm.load_state_dict(map, "norm.", nn::ExtraNames::Refuse), "1 unexpected: norm.bias");
    CHECK_ERROR(Error, norm.load_state_dict(map, nn::ExtraNames::Allow), "load_state_dict: 1 missing: weight");
    const auto unused = norm.load_state_dict(map, "norm.", nn::ExtraNames::Allow);
    CHECK((unused.size() == 1 && unused[0] == "norm.bias"));
    CHECK_SAME(norm.weight, tensor({3, 4}));
}

} // namespace test_layers
