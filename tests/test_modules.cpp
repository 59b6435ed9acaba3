// Module and Sequential: names, copies, conversion, and saving and loading state.
#include "support.hpp"

#include <filesystem>
#include <functional>
#include <memory>

namespace test_modules {

using namespace support;

/// Holds a member of every kind.
struct Model : nn::Module {
    nn::Linear first;
    std::vector<nn::Linear> rest;
    std::optional<nn::Linear> absent;
    nn::BatchNorm2d norm{2};
    Var scale = Var::ones({1});
    Tensor mask = Tensor::ones({2});

    explicit Model(Random random) : first(2, 2, random), rest{nn::Linear(2, 2, random, false)} {
        rest[0].weight = first.weight;
    }

    void members(nn::Members& add) override {
        add("first", first)("rest", rest)("absent", absent)("norm", norm)("scale", scale).buffer("mask", mask);
    }

    Var forward(const Var& x) const { return rest[0](first(x)) * scale * mask; }
};

template <class Entries>
std::string names(const Entries& entries) {
    std::string all;
    for (const auto& entry : entries) all += entry.first + " ";
    return all;
}

void check_same_state(const TensorMap& actual, const TensorMap& expected) {
    CHECK(names(actual) == names(expected));
    for (const auto& [name, value] : expected) CHECK_SAME(actual[name], value);
}

TEST_CASE("a module names its members, also after it has moved") {
    auto original = std::make_unique<Model>(Random(0));
    const Model model = std::move(*original);
    original.reset();
    CHECK(names(model.named_parameters()) == "first.weight first.bias norm.weight norm.bias scale ");
    CHECK(model.parameters().size() == 5);
    CHECK(names(model.state_dict()) == "first.bias first.weight mask norm.bias norm.num_batches_tracked "
                                       "norm.running_mean norm.running_var norm.weight rest.0.weight scale ");

    Model faulty(Random(0));
    faulty.scale = faulty.scale * 2;
    CHECK_ERROR(Error, faulty.parameters(), "scale is not a leaf");
    struct Twice : nn::Module {
        Var a = Var::ones({1}), b = Var::ones({1});
        void members(nn::Members& add) override { add("a", a)("a", b); }
    };
    CHECK_ERROR(Error, Twice().state_dict(), "two members are named a");
}

TEST_CASE("a copy shares the parameters, and a clone does not") {
    Model model(Random(0));
    const Model copy = model, separate = nn::clone(model);
    const TensorMap before = model.state_dict();
    model.load_state_dict(Model(Random(1)).state_dict());
    static_cast<void>(model.norm(Inputs().reals({2, 2, 1, 1})));
    model.eval();
    check_same_state(copy.state_dict(), model.state_dict());
    check_same_state(separate.state_dict(), before);
    CHECK(separate.parameters().size() == 5);
    const Model latest = nn::clone(model);
    CHECK(latest.first.weight.data() != model.first.weight.data());
    CHECK((!model.norm.is_training() && copy.norm.is_training()));
}

TEST_CASE("a module converts, freezes and clears its parameters in place") {
    Model model(Random(0));
    const Var weight = model.first.weight;
    optim::Adam adam(model.parameters());
    model.forward(tensor({1, 2})).sum().backward();
    adam.step();
    const Tensor gradient = weight.grad();
    Model unconverted = nn::clone(model);
    model.f64();
    model.on(Device::cpu());
    CHECK_SAME(weight.grad(), gradient);
    for (const DType dtype :
         {weight.dtype(), weight.grad().dtype(), model.mask.dtype(), model.norm.running_var.dtype()})
        CHECK(dtype == F64);
    CHECK(model.norm.num_batches_tracked.dtype() == I64);
    CHECK_ERROR(DTypeError, model.dtype(I32), "float");

    adam.step(); // with the same gradient, each step of Adam is the learning rate
    CHECK_CLOSE(weight, unconverted.first.weight - 1e-3 * gradient.sign(), 1e-7);

    model.zero_grad();
    CHECK(!weight.has_grad());
    model.first.set_requires_grad(false);
    model.forward(tensor({1, 2})).sum().backward();
    CHECK((!weight.has_grad() && model.scale.has_grad()));
}

TEST_CASE("a parameter that was frozen in the forward pass gets no gradient from it, though it thaws before backward") {
    Random random(0);
    nn::Linear critic(2, 1, random);
    const Var x = Var::leaf(tensor({1, 2}));
    critic.set_requires_grad(false);
    const Var frozen = critic(x) + (critic.weight * x).sum();
    critic.set_requires_grad(true);
    frozen.backward(true);
    CHECK_CLOSE(x.grad(), critic.weight[0] * 2, 1e-6);
    CHECK((!critic.weight.has_grad() && !critic.bias.has_grad()));
    CHECK(!grad(frozen, {x}, true)[0].requires_grad());
    (frozen + critic(x)).backward();
    CHECK_SAME(critic.weight.grad(), tensor({{1, 2}}));
    CHECK_SAME(critic.bias.grad(), tensor({1}));
}

TEST_CASE("load_state_dict converts halves, and shares what it can") {
    const TensorMap source = Model(Random(1)).state_dict("net.");
    const float flash[] = {5, 6};
    TensorMap map = source;
    map["net.first.bias"] = Tensor::wrap(flash, {2});
    map["net.scale"] = tensor({0.5}, BF16);
    map["net.mask"] = tensor({1, 0}, F16);
    map["other.weight"] = tensor({1});
    map.erase("net.rest.0.weight");
    map.erase("net.norm.num_batches_tracked");

    const nn::NoInit no_init;
    Model model(Random(0));
    CHECK(model.first.weight.isnan().all().item() == 1);
    model.load_state_dict(map, "net.");
    CHECK(model.rest[0].weight.data() == source["net.first.weight"].data());
    CHECK(model.first.bias.data() == flash);
    CHECK((model.scale.dtype() == F32 && model.scale.item() == 0.5 && model.mask.dtype() == F32));
    Random random(0);
    CHECK(nn::Linear(1 << 20, 1 << 20, random).weight.numel() == Int{1} << 40);

    const Tensor weight = source["net.first.weight"].clone();
    optim::Adam adam(model.parameters());
    model.forward(tensor({1, 2})).sum().backward();
    adam.step();
    CHECK_SAME(source["net.first.weight"], weight);
    CHECK((flash[0] == 5 && model.first.bias.at({0}) != 5));
}

TEST_CASE("load_state_dict and clone copy borrowed memory, which only layers made under NoInit keep") {
    float memory[] = {5, 6};
    Model model(Random(0));
    TensorMap map = Model(Random(1)).state_dict();
    map["first.bias"] = map["norm.running_var"] = map["mask"] = Tensor::wrap(memory, {2});
    const float* const bias = model.first.bias.data();
    model.load_state_dict(map);
    Model borrower = [] {
        const nn::NoInit no_init;
        return Model(Random(0));
    }();
    borrower.load_state_dict(map);
    const Model separate = nn::clone(borrower);
    CHECK((model.first.bias.data() == bias && borrower.norm.running_var.data() == memory));
    memory[0] = 0;
    for (const Model* const own : {&std::as_const(model), &separate})
        for (const char* const name : {"first.bias", "norm.running_var", "mask"})
            CHECK_SAME(own->state_dict()[name], tensor({5, 6}));
}

TEST_CASE("a compound assignment moves frozen parameters and buffers") {
    Model online(Random(0)), target(Random(1));
    const Model copy = target;
    const Tensor before = target.first.weight.value();
    target.set_requires_grad(false);
    {
        const NoGrad no_grad;
        for (Var p : target.parameters()) p *= 0.5;
        target.first.weight += 0.5 * online.first.weight;
    }
    for (Var p : target.parameters()) p += 1;
    target.norm.running_mean -= 2;
    CHECK_ERROR(Error, target.first.weight += online.first.weight, "NoGrad");
    CHECK_CLOSE(copy.state_dict()["first.weight"], (before + online.first.weight) / 2 + 1, 1e-7);
    CHECK_SAME(copy.norm.running_mean, tensor({-2, -2}));
    check_same_state(target.state_dict(), copy.state_dict());
}

TEST_CASE("a module of very many leaves is listed, loaded and cloned in about linear time") {
    struct Many : nn::Module {
        std::vector<Var> leaves;
        void members(nn::Members& add) override { add("leaves", leaves); }
    } many;
    for (int i = 0; i < 10000; ++i) many.leaves.insert(many.leaves.end(), 2, Var::ones({1}));
    CHECK(many.parameters().size() == 10000);
    TensorMap once;
    for (const auto& [name, parameter] : many.named_parameters()) once[name] = parameter.value() * 2;
    many.load_state_dict(once);
    const Many separate = nn::clone(many);
    CHECK((separate.parameters().size() == 10000 && separate.leaves.back().item() == 2));
}

TEST_CASE("load_state_dict takes all or nothing, and lists what is wrong") {
    Model model(Random(0));
    const TensorMap before = model.state_dict(), good = Model(Random(1)).state_dict();
    TensorMap map = good;
    map["scale"] = tensor({1}, I8);
    CHECK_ERROR(DTypeError, model.load_state_dict(map), "scale is I8");
    map.erase("scale");
    map["extra"] = tensor({1});
    CHECK_ERROR(Error, model.load_state_dict(map), "load_state_dict: 1 missing: scale; 1 unexpected: extra");
    map["norm.bias"] = Tensor::zeros({1, 2});
    map[std::string(500, 'a') + ".tail"] = tensor({1});
    for (int i = 0; i < 1000; ++i) map[text("more.", i)] = tensor({1});
    CHECK_ERROR(ShapeError, model.load_state_dict(map), "1 missing: scale", "1002 unexpected: ...a",
                "a.tail and 1001 more", "1 misshapen: norm.bias is (1, 2) for (2)");
    check_same_state(model.state_dict(), before);
}

TEST_CASE("a model lives in an arena, and a load that exhausts it changes nothing") {
    const TensorMap state = Model(Random(1)).state_dict();
    std::vector<char> buffer(32 << 10);
    Arena arena(buffer.data(), buffer.size());
    std::size_t failures = 0;
    for (bool is_loaded = false; !is_loaded;) {
        std::unique_ptr<nn::Module> model;
        std::vector<Tensor> ballast;
        try {
            const Arena::Use use(arena);
            model = std::make_unique<Model>(Random(0));
            for (;;) ballast.push_back(tensor({0}));
        } catch (const MemoryError&) {
            ballast.resize(ballast.size() - failures); // leaves room for that many small tensors
        }
        const TensorMap before = model->state_dict();
        try {
            model->load_state_dict(state);
            is_loaded = true;
        } catch (const MemoryError&) {
            ++failures;
        }
        check_same_state(model->state_dict(), is_loaded ? state : before);
    }
    CHECK(failures > 5);
    CHECK(arena.used() == 0);
}

TEST_CASE("Sequential holds layers, models and functions") {
    Random random(0);
    const nn::Linear linear(2, 2, random);
    nn::Sequential chain(linear, [](const Var& x) { return x * 2; });
    chain.push_back(Model(Random(1)));
    const Tensor x = tensor({1, 2});
    CHECK_SAME(chain(x), Model(Random(1)).forward(linear(x) * 2));
    CHECK_SAME(chain[-2](x), x * 2);
    CHECK_SAME(nn::Sequential()(x), x);
    CHECK(chain.at<nn::Linear>(0).weight.data() == linear.weight.data());
    CHECK(chain.state_dict().contains("2.rest.0.weight"));
    chain.at(2).eval();
    CHECK((chain.is_training() && !chain.at<Model>(2).norm.is_training()));
    CHECK_ERROR(Error, chain.at<nn::ReLU>(0), "another type");
    CHECK_ERROR(ShapeError, chain[3], "out of range");
}

TEST_CASE("Sequential refuses a function that captures a layer or parameter, and takes any other") {
    Random random(0);
    const nn::Linear inner(2, 2, random);
    nn::Linear frozen(2, 2, random);
    frozen.set_requires_grad(false);
    nn::Dropout dropout(0.5, random);
    dropout.eval();
    const Var x = Var::leaf(tensor({1, 2})), scale = Var::ones({1});
    using Function = std::function<Var(const Var&)>;
    const Function by_value[] = {[inner](const Var& h) { return h + inner(h); },
                                 [dropout](const Var& h) { return dropout(h); }};
    for (const Function& function : by_value) CHECK_ERROR(Error, nn::Sequential(function), "captures", "nn::Residual");
    const Function hidden[] = {[&](const Var& h) { return inner(h); }, [&](const Var& h) { return frozen(h); },
                               [&](const Var& h) { return dropout(h); }, [scale](const Var& h) { return h * scale; }};
    for (const Function& function : hidden) {
        const nn::Sequential chain(function);
        CHECK_ERROR(Error, chain(x), "Sequential", "captures", "members()");
        const NoGrad no_grad;
        CHECK_ERROR(Error, chain(x), "captures");
    }

    struct Noise : nn::Module {
        void members(nn::Members&) override {}
        Var forward(const Var& h) const { return is_training() ? h + 1 : h; }
    };
    const Function with_noise = [noise = Noise()](const Var& h) { return noise.forward(h); };
    nn::Sequential noisy(with_noise);
    CHECK_SAME(noisy(x), x + 1);
    noisy.eval();
    CHECK_ERROR(Error, noisy(x), "captures");

    const Var context = inner(x), offset = Var::constant(tensor({3}));
    const Function without_state = [=, relu = nn::ReLU()](const Var& h) {
        const Var own = Var::leaf(h.value());
        return relu(h) * context + offset + grad(own.square().sum(), {own})[0];
    };
    CHECK_SAME(nn::Sequential(without_state)(x), x * context + 3 + x * 2);
}

TEST_CASE("Residual adds its input to that of its layers, and names them") {
    Random random(0);
    const nn::Linear inner(2, 2, random);
    const nn::Sequential branch{inner, nn::Tanh(), nn::Dropout(0.5, random)};
    nn::Sequential model{nn::Linear(2, 2, random), nn::Residual(branch), nn::Residual{inner, nn::ReLU()}};
    CHECK(names(model.state_dict()) == "0.bias 0.weight 1.0.bias 1.0.weight 2.0.bias 2.0.weight ");
    model.eval();
    const Tensor x = tensor({1, 2});
    const Var first = model[0](x), second = first + inner(first).tanh();
    CHECK_SAME(model(x), second + inner(second).relu());
    CHECK_ERROR(ShapeError, nn::Residual(nn::Linear(2, 1, random))(x), "Residual", "(2)", "(1)");
}

struct Training {
    nn::Sequential model;
    optim::Adam adam{model.parameters(), 0.01};

    explicit Training(Random random)
        : model{nn::Conv2d(1, 2, 2, random), nn::BatchNorm2d(2), nn::Dropout(0.5, random), nn::Flatten(),
                nn::Linear(8, 3, random)} {}

    void run(std::uint64_t first_step, std::uint64_t last_step) {
        for (std::uint64_t step = first_step; step < last_step; ++step) {
            Random batch(step);
            const Tensor images = batch.normal({4, 1, 3, 3});
            model.zero_grad();
            nn::cross_entropy(model(images), batch.randint(0, 3, {4})).backward();
            adam.step();
        }
    }
};

TEST_CASE("training that is saved and resumed matches an unbroken run bit for bit") {
    Training unbroken(Random(0)), stopped(Random(0)), resumed(Random(1));
    unbroken.run(0, 6);
    stopped.run(0, 3);

    const std::string path = (std::filesystem::temp_directory_path() / text("nabla-", std::random_device()())).string();
    const auto through_a_file = [&](const TensorMap& map) {
        save_safetensors(path, map);
        TensorMap loaded = load_safetensors(path);
        std::filesystem::remove(path);
        return loaded;
    };
    resumed.model.load_state_dict(through_a_file(stopped.model.state_dict()));
    resumed.model.load_random_state(through_a_file(stopped.model.random_state()));
    resumed.adam.load_state_dict(through_a_file(stopped.adam.state_dict()));
    resumed.run(3, 6);
    check_same_state(resumed.model.state_dict(), unbroken.model.state_dict());
    check_same_state(resumed.adam.state_dict(), unbroken.adam.state_dict());
    CHECK(names(resumed.model.random_state()) == "2.stream ");
    CHECK(!resumed.model.state_dict().contains("2.stream"));
}

TEST_CASE("training that version 0.1.0 saved resumes with the constructor's settings") {
    const TensorMap file = load_safetensors("tests/data/training_0.1.0.safetensors");
    const auto resume = [&](const std::string& name, auto make) {
        INFO(name);
        Random random(1);
        nn::Sequential model{nn::Linear(2, 2, random), nn::Dropout(0.25, random)};
        model.f64();
        auto optimizer = make(model.parameters());
        model.load_state_dict(file, name + ".model.");
        model.load_random_state(file, name + ".random.");
        optimizer.load_state_dict(file, name + ".optimizer.");
        const auto loss = [&] { return (model(tensor({{1, 2}, {3, -1}})) - 1).square().sum(); };
        if constexpr (std::is_same_v<decltype(optimizer), optim::LBFGS>) {
            model.eval();
            optimizer.step(loss);
        } else {
            loss().backward();
            optimizer.step();
        }
        for (const auto& [key, value] : model.state_dict(name + ".next.")) CHECK_CLOSE(value, file[key], 1e-12);
    };
    resume("sgd", [](const List<Var>& p) { return optim::SGD(p, 1, 0.9, 0.2, 0.1); });
    resume("adamw", [](const List<Var>& p) { return optim::AdamW(p, 1, 0.8, 0.9, 1e-3, 0.3); });
    resume("lbfgs", [](const List<Var>& p) { return optim::LBFGS(p, 1, 1, 25); });
}

} // namespace test_modules
