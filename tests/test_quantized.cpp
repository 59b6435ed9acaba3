// Quantized weights: alone, in models, and in files. The table of operations has their gradients and dtypes.
#include "files.hpp"

namespace quantized_weights {

using namespace file_tests;

/// Weights that quantizing leaves as they are: codes times 1/8 or 1/128, with the lowest code in each group.
Tensor on_grid(const Shape& shape, int bits) {
    const Int half = Int{1} << (bits - 1);
    return tabulate(
               shape,
               [&](const Dims& i) { return i[-1] % 32 == 0 ? -half : (i[0] * 37 + i[-1] * 11) % (2 * half) - half; })
               .f32() /
           half;
}

double relative_error(const Var& actual, const Var& expected) {
    REQUIRE(actual.shape() == expected.shape());
    return ((actual - expected).norm() / expected.norm()).item();
}

/// The state of a model in which each quantized weight is replaced by the floats that it stands for.
TensorMap dequantized_state(const nn::Module& model) {
    const TensorMap state = model.state_dict();
    TensorMap result;
    for (const auto& [name, value] : state) {
        const std::string stem = name.substr(0, name.rfind('.'));
        if (!state.contains(stem + ".codes")) result[name] = value;
        else result[stem] = Quantized::from_state_dict(state, stem + ".").dequantize();
    }
    return result;
}

struct Tied : nn::Module {
    nn::Embedding tokens;
    nn::Sequential body;
    nn::Linear head;

    explicit Tied(Random random)
        : tokens(50, 40, random), body{nn::Linear(40, 40, random), nn::LayerNorm(40)}, head(40, 50, random, false) {
        head.weight = tokens.weight;
    }
    void members(nn::Members& add) override { add("tokens", tokens)("body", body)("head", head); }
    Var forward() const { return head(body(tokens(tensor({3, 49, 0}, I64)))); }
};

Tied empty_tied(int bits) {
    const nn::NoInit no_init;
    Tied model(Random(0));
    model.quantize(bits);
    return model;
}

TEST_CASE("quantize takes any rank, layout and float dtype, and says what it holds") {
    for (const int bits : {8, 4}) {
        const Tensor w = on_grid({3, 7, 70}, bits);
        for (const DType dtype : {F32, F64, F16, BF16})
            for (const Tensor& view : layouts(w.dtype(dtype))) CHECK_SAME(quantize(view, bits).dequantize(), w);
        const Quantized q = quantize(Var::leaf(w), bits);
        CHECK((q.shape() == w.shape() && q.bits() == bits && q.bytes() == 21 * 70 * bits / 8 + 21 * 3 * 2));
        const Tensor ids = tensor({{2, -3}, {0, 2}}, I32);
        CHECK_SAME(q.take(ids), w.take(ids));
        CHECK_SAME(quantize(w[0][1], bits).take(ids), w[0][1].take(ids));
        CHECK_ERROR(ShapeError, q.take(tensor({3})), "take: index 3 is out of range for axis 0 of extent 3");
        CHECK_ERROR(DTypeError, q.take(tensor({0.5})), "take: indices must be whole numbers");
    }
    CHECK(text(quantize(Tensor::ones({2, 32}), 4)) == "Quantized(shape (2, 32), 4 bits, 36 bytes)");
    CHECK_ERROR(Error, quantize(Tensor::ones({2}), 5), "quantize: the bits must be 8 or 4, not 5");
    CHECK_ERROR(ShapeError, quantize(Tensor::ones({}), 8), "quantize: the weights need an axis");
    CHECK_ERROR(Error, nn::linear(Tensor::ones({2}), Quantized()), "linear: the quantized weights are undefined");
}

TEST_CASE("linear with quantized weights rounds neither F64 nor gradients") {
    Inputs in;
    const Tensor w = on_grid({300, 530}, 4), x = in.reals({2, 3, 530}), bias = in.reals({300});
    const Tensor upstream = in.reals({2, 3, 300});
    const Quantized q = quantize(w, 4);
    CHECK(relative_error(nn::linear(x, q, bias), nn::linear(x, w, bias)) < 1e-14);
    CHECK(relative_error(nn::linear(x.f32(), q, bias.f32()), nn::linear(x, w, bias)) < 5e-3);
    for (const DType dtype : {F32, F64}) {
        const Var input = Var::leaf(x.dtype(dtype)), seed = Var::leaf(upstream.dtype(dtype));
        const Var first = grad((nn::linear(input, q) * seed).sum(), {input}, true)[0];
        const Var second = grad((first * x.dtype(dtype)).sum(), {seed})[0];
        CHECK(relative_error(first, upstream.matmul(w)) < (dtype == F32 ? 1e-6 : 1e-14));
        CHECK(relative_error(second, nn::linear(x, w)) < (dtype == F32 ? 1e-6 : 1e-14));

        const Tensor three = tensor({1, 2, 3}, dtype);
        CHECK_SAME(nn::linear(Tensor::ones({0}, dtype), quantize(Tensor::ones({3, 0}), 8), three), three);
        const auto to_nothing = [](const Var& a) { return nn::linear(a, quantize(Tensor::ones({0, 3}), 8)); };
        CHECK_SAME(gradient_at(three, to_nothing), three * 0);
    }
    CHECK_ERROR(ShapeError, nn::linear(bias, q), "linear: the input must be (..., in)", "(300), (300, 530)");
    CHECK_ERROR(ShapeError, nn::linear(x, q, x), "linear: the bias must have shape (300)");
}

/// Quantizes a layer, and compares it and its input's gradient with a layer that has those weights as floats.
template <class Layer, class Forward>
void check_layer(Layer layer, const Shape& input, std::size_t weights, Forward forward) {
    Layer floats = nn::clone(layer);
    layer.quantize(4);
    CHECK(layer.parameters().size() == floats.parameters().size() - weights);
    floats.load_state_dict(dequantized_state(layer));
    for (const DType dtype : {F32, F64}) {
        const Tensor x = Inputs().reals(input).dtype(dtype);
        const double tolerance = dtype == F32 ? 1e-2 : 1e-13;
        layer.dtype(dtype);
        floats.dtype(dtype);
        const auto gradient = [&](const Layer& one) {
            return gradient_at(x, [&](const Var& a) { return forward(one, a); });
        };
        CHECK(relative_error(gradient(layer), gradient(floats)) < tolerance);
        const NoGrad no_grad;
        CHECK(relative_error(forward(layer, x), forward(floats, x)) < tolerance);
    }
}

TEST_CASE("each kind of layer computes with its quantized weights") {
    Random random(1);
    const auto plain = [](const auto& layer, const Var& x) { return layer(x); };
    const auto output = [](const auto& layer, const Var& x) { return layer(x).output; };
    check_layer(nn::Residual(nn::Linear(9, 33, random), nn::Tanh(), nn::Linear(33, 9, random)), {9}, 2, plain);
    for (const int size : {6, 16, 21}) // the parts of the packed weights may start anywhere in a panel
        check_layer(nn::MultiheadAttention(size, size == 16 ? 2 : 3, random), {5, 2, size}, 2,
                    [](const auto& layer, const Var& x) { return layer(x.narrow(0, 0, 2), x, x * 2); });
    check_layer(nn::MultiheadAttention(6, 2, random), {3, 6}, 2, [](const auto& layer, const Var& x) {
        return checkpoint([&layer](const Var& a) { return layer(a); }, x);
    });
    check_layer(nn::LSTM(5, 7, random, nn::RNNOptions().num_layers(2).bidirectional()), {4, 2, 5}, 8, output);
    check_layer(nn::GRU(5, 7, random), {4, 5}, 2, output);
    check_layer(nn::GRUCell(5, 7, random), {2, 5}, 2, plain);
}

TEST_CASE("every handle to a weight sees it quantized, and its floats are freed") {
    std::vector<char> memory(1 << 17);
    Arena arena(memory.data(), memory.size());
    const Arena::Use use(arena);
    Tied model(Random(0));
    const Tied copy = model;
    const Var handle = model.head.weight;
    optim::SGD sgd(model.parameters(), 0.5);
    const Tensor expected = quantize(handle, 8).dequantize();
    const std::size_t before = arena.used();
    model.quantize(8);
    CHECK(arena.used() < before - 90 * 40);

    const TensorMap state = model.state_dict();
    CHECK(state["head.weight.codes"].data<std::uint8_t>() == state["tokens.weight.codes"].data<std::uint8_t>());
    CHECK_SAME(copy.tokens(tensor({7})), expected.take(tensor({7})));
    CHECK_SAME(nn::linear(expected[1], handle), nn::linear(expected[1], Quantized::of(handle)));
    CHECK((handle.shape() == Shape(50, 40) && !handle.requires_grad()));
    CHECK(!Quantized::of(model.body.at<nn::Linear>(0).bias).defined());
    CHECK_ERROR(Error, handle.transpose(), "transpose: ", "a quantized weight", "nn::linear");
    CHECK_ERROR(Error, handle.value(), "value: ", "Quantized::of");
    CHECK_ERROR(ShapeError, model.tokens(tensor({-1})), "Embedding: id -1 is out of range for 50 embeddings");
    CHECK_ERROR(ShapeError, model.head(tensor({1})), "Linear: the input must be", "(1), (50, 40)");
    CHECK_ERROR(Error, nn::Sequential([&](const Var& x) { return model.head(x); })(expected[0]), "captures");

    // The optimizer goes on with what is not quantized.
    model.set_requires_grad(true);
    model.forward().sum().backward();
    sgd.step();
    CHECK_SAME(Quantized::of(handle).dequantize(), expected);
    CHECK(!allclose(model.state_dict()["body.0.bias"], state["body.0.bias"]));
}

TEST_CASE("a graph from before quantize gives the weight no gradient") {
    Random random(0);
    nn::Linear layer(3, 2, random);
    const Var x = Var::ones({3}), loss = layer(x).sum();
    const Tensor expected = layer.weight.value().sum(0);
    layer.quantize(4);
    loss.backward();
    CHECK_CLOSE(x.grad(), expected, 1e-6);
    CHECK(!layer.weight.has_grad());
}

TEST_CASE("quantize keeps the bits of what is quantized, and changes nothing if it fails") {
    Tied model(Random(0));
    CHECK_ERROR(Error, model.quantize(16), "quantize: the bits must be 8 or 4, not 16");
    model.tokens.quantize(8);
    model.quantize(4);
    model.quantize(4);
    CHECK(Quantized::of(model.head.weight).bits() == 8);
    CHECK(Quantized::of(model.body.at<nn::Linear>(0).weight).bits() == 4);
    CHECK_ERROR(Error, model.head.quantize(4), "quantize: the weights have 8 bits already");

    std::vector<char> memory(80000);
    Arena arena(memory.data(), memory.size());
    const Arena::Use use(arena);
    Random random(0);
    nn::Sequential two{nn::Linear(2, 2, random), nn::Linear(128, 128, random)};
    CHECK_ERROR(MemoryError, two.quantize(8), "quantize: ");
    CHECK(two.parameters().size() == 4);
}

TEST_CASE("a clone of a quantized model is tied, and shares nothing") {
    Tied model(Random(0));
    model.quantize(4);
    const Tensor expected = model.forward().value();
    Tied separate = nn::clone(model);
    model.load_state_dict(Tied(Random(1)).state_dict());
    CHECK_SAME(separate.forward(), expected);
    CHECK(separate.head.weight.grad_fn() == separate.tokens.weight.grad_fn());
    CHECK(relative_error(model.forward(), expected) > 0.5);
}

TEST_CASE("a low-rank adapter learns beside a quantized layer") {
    Random random(0);
    nn::Linear base(16, 8, random);
    base.quantize(4);
    base.set_requires_grad(false);
    nn::Sequential adapter{nn::Linear(16, 1, random, false), nn::Linear(1, 8, random, false)};
    const Tensor x = random.normal({32, 16});
    const Tensor target = base(x).value() + x.matmul(random.normal({16, 1})).matmul(random.normal({1, 8})) / 4;
    optim::Adam adam(adapter.parameters(), 0.03);
    for (int step = 0; step < 300; ++step) {
        adam.zero_grad();
        nn::mse_loss(base(x) + adapter(x), target).backward();
        adam.step();
    }
    CHECK(relative_error(base(x) + adapter(x), target) < 1e-3);
}

TEST_CASE("a quantized model loads floats, and quantizes them on the way") {
    Tied source(Random(1));
    source.dtype(BF16);
    TensorMap floats = source.state_dict("net.");
    source.quantize(4);
    floats["net.extra"] = tensor({1});
    for (const bool has_both_names : {true, false}) {
        if (!has_both_names) floats.erase("net.head.weight");
        Tied model = nn::clone(empty_tied(4));
        CHECK(model.forward().isnan().all().item() == 1);
        CHECK(model.load_state_dict(floats, "net.", nn::ExtraNames::Allow).size() == 1);
        CHECK_SAME(model.forward(), source.forward());
    }

    const nn::NoInit no_init;
    Random random(0);
    nn::Linear huge(1 << 20, 1 << 20, random);
    huge.dtype(BF16);
    CHECK(huge.weight.dtype() == BF16);
    huge.quantize(8);
    CHECK(Quantized::of(huge.weight).bytes() == (Int{34} << 35));
}

TEST_CASE("a quantized model is saved, and read in place") {
    Tied source(Random(1));
    source.quantize(4);
    const Folder folder;
    save_safetensors(folder.path / "model", source.state_dict());
    const std::string flash = contents(folder.path / "model");
    const Tensor expected = source.forward().value();

    Tied copying(Random(0));
    copying.quantize(4);
    copying.load_state_dict(view_safetensors(flash.data(), flash.size()));
    CHECK_SAME(copying.forward(), expected);
    const TensorMap copied = copying.state_dict();
    CHECK(!is_inside(copied["head.weight.codes"].data<std::uint8_t>(), flash));

    nn::Linear wide = [] {
        Random random(2);
        return nn::Linear(1024, 256, random);
    }();
    wide.quantize(4);
    save_safetensors(folder.path / "wide", wide.state_dict());
    const std::string bytes = contents(folder.path / "wide");
    const Tensor x = Tensor::linspace(-1, 1, 1024), y = wide(x).value();
    std::vector<char> memory(14000); // the scales alone take more
    Arena arena(memory.data(), memory.size());
    const Arena::Use use(arena);
    const nn::NoInit no_init;
    Random random(0);
    nn::Linear layer(1024, 256, random);
    layer.quantize(4);
    layer.load_state_dict(view_safetensors(bytes.data(), bytes.size()));
    const NoGrad no_grad;
    CHECK_SAME(layer(x), y);
}

TEST_CASE("quantized entries that do not fit are refused by name, and nothing is loaded") {
    Tied source(Random(1)), model(Random(0));
    source.quantize(8);
    const TensorMap good = source.state_dict();
    CHECK_ERROR(Error, model.load_state_dict(good), "body.0.weight.codes is quantized; call quantize(bits) first");
    CHECK_ERROR(Error, model.load_state_dict(good, nn::ExtraNames::Allow), "call quantize(bits) first");
    CHECK_ERROR(DTypeError, empty_tied(4).load_state_dict(good), "head.weight has 8 bits, and the module's has 4");
    model.quantize(8);
    const Tensor before = model.forward().value();
    const auto load_with = [&](const std::string& part, const Tensor& value) {
        TensorMap map = good;
        map["tokens.weight." + part] = value;
        if (!value.defined()) map.erase("tokens.weight." + part);
        model.load_state_dict(map);
    };
    const auto load_layout = [&](const std::vector<Int>& numbers) { load_with("layout", Tensor::from(numbers)); };
    CHECK_ERROR(Error, load_layout({2, 8, 50, 40}), "load_state_dict: tokens.weight.layout has version 2");
    for (const std::vector<Int>& numbers :
         {std::vector<Int>{}, {1, 8}, {1, 3, 50, 40}, {1, 8, -50, -40}, {1, 8, Int{1} << 32, Int{1} << 31}})
        CHECK_ERROR(Error, load_layout(numbers), "tokens.weight.layout must hold");
    CHECK_ERROR(ShapeError, load_layout({1, 8, 25, 2, 40}), "tokens.weight is (25, 2, 40) for (50, 40)");
    CHECK_ERROR(ShapeError, load_with("codes", Tensor::zeros({1999}, U8)), "tokens.weight.codes is (1999) for (2000)");
    CHECK_ERROR(DTypeError, load_with("scales", Tensor::zeros({100}, F16)), "tokens.weight.scales is F16, not BF16");
    CHECK_ERROR(Error, load_with("scales", Tensor()), "tokens.weight.scales is missing");
    CHECK_ERROR(Error, load_with("zeros", tensor({0})), "1 unexpected: tokens.weight.zeros");
    TensorMap floats = Tied(Random(1)).state_dict();
    floats["tokens.weight"] = Tensor::zeros({50, 40}, I8);
    CHECK_ERROR(DTypeError, model.load_state_dict(floats), "tokens.weight is I8");
    CHECK_SAME(model.forward(), before);
}

TEST_CASE("a file in version 1 of the quantized layout keeps its values") {
    const TensorMap map = load_safetensors("tests/data/quantized_1.safetensors");
    CHECK_SAME(Quantized::from_state_dict(map, "table.").dequantize(), on_grid({3, 7, 69}, 8));
    Random random(0);
    nn::Linear layer(69, 19, random);
    layer.quantize(4);
    layer.load_state_dict(map, "layer.");
    CHECK_SAME(Quantized::of(layer.weight).dequantize(), on_grid({19, 69}, 4));
    CHECK_SAME(layer.bias, Tensor::arange(19));
}

} // namespace quantized_weights
