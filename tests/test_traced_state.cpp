// A traced function does what the function itself would, whatever it captures, draws or writes, or else it is refused.
#include "support.hpp"

#include <functional>
#include <memory>
#include <sstream>

namespace traced_state {

using namespace nabla;
using Function = std::function<Var(const Var&)>;

Tensor sample(const Shape& shape, std::uint64_t seed = 1) { return Random(seed).normal(shape); }

bool same(const Var& a, const Var& b) {
    return a.dtype() == b.dtype() && a.shape() == b.shape() && allclose(a, b, 1e-5, 1e-6);
}

std::string error_of(const std::function<void()>& action) {
    try {
        action();
    } catch (const Error& error) {
        return error.what();
    }
    return "no error";
}

/// A function beside its compiled form.
struct Pair {
    explicit Pair(Function f, Tensor input = sample({4, 3})) : plain(std::move(f)), x(std::move(input)) {
        compiled = compile(Function([this](const Var& v) {
            ++traces;
            return plain(v);
        }));
        CHECK(agree());
    }

    bool agree() const {
        const Var y = compiled(x);
        return same(y, plain(x));
    }

    Function plain, compiled;
    Tensor x;
    int traces = 0;
};

Var looped(const Function& f, const Var& xs) {
    List<Var> results;
    for (std::int64_t i = 0; i < xs.size(0); ++i) results.push_back(f(xs[i]));
    return stack(results);
}

TEST_CASE("compile: training does not trace again, and a replaced leaf does") {
    Random random(1);
    nn::Linear layer(3, 3, random, false);
    Pair pair([&](const Var& x) { return layer.forward(x); });
    optim::SGD optimizer(layer.parameters(), 0.1);
    for (int step = 0; step < 3; ++step) {
        List<Var> parameters;
        parameters = layer.parameters();
        optimizer.zero_grad();
        pair.compiled(pair.x).sum().backward();
        optimizer.step();
        layer.load_state_dict(layer.state_dict());
        // Other transforms make and drop handles to the same leaves.
        const Function both = [&](const Var& x) { return layer(x).detach() * x + layer(x) * layer.weight[0]; };
        for (const Function& other : {Function(vmap(both)), Function(jacfwd(both)), Function(compile(both))})
            other(layer.weight).sum().backward();
        std::ignore = vmap(Function([&](const Var&) { return layer.weight; }))(pair.x);
        CHECK(pair.agree());
    }
    CHECK(pair.traces == 1);
    for (const bool wanted : {false, true, false, true}) {
        layer.set_requires_grad(wanted);
        CHECK(pair.compiled(pair.x).requires_grad() == wanted);
    }
    CHECK(pair.traces == 2);

    layer.weight = Var::leaf(sample({3, 3}, 2));
    CHECK(pair.agree());
    layer.bias = Var::leaf(sample({3}, 3));
    CHECK(pair.agree());
    Var other = Var::leaf(sample({3, 3}, 4));
    std::swap(layer.weight, other);
    CHECK(pair.agree());
    const Var old = std::exchange(layer.weight, other);
    CHECK(pair.agree());
    layer.f64();
    CHECK(pair.agree());
    layer.f32();
    layer.quantize(8);
    CHECK(pair.agree());
    layer.load_state_dict(nn::Linear(3, 3, random).state_dict());
    CHECK(pair.agree());
    layer.weight = old;
    CHECK(pair.agree());
}

TEST_CASE("compile: other things that a function captures") {
    List<Var> weights{Var::leaf(sample({3}))};
    Var scale = weights[0] * 2, shift = sample({3}), counter = Var::constant(Tensor::zeros({}));
    Tensor constant = Tensor::ones({3});
    const nn::LayerNorm bystander({3}); // which has no Tensor for a buffer
    Pair pair([&](const Var& x) { return x * weights[0] + scale.detach().exp() + shift + counter + constant; });
    scale = weights[0] * 3;
    CHECK(pair.agree());
    weights = List<Var>{Var::leaf(sample({3}, 2))};
    CHECK(pair.agree());
    shift += 1;
    CHECK(pair.agree());
    shift.set_value(sample({3}, 3));
    CHECK(pair.agree());
    counter += 1; // the handle of the trace does not make it a shared leaf
    CHECK(pair.agree());
    const Var before = pair.plain(pair.x);
    constant += 1;
    CHECK(same(pair.compiled(pair.x), before));

    Var lazy;
    Pair first([&](const Var& x) {
        if (!lazy.defined()) lazy = Var::ones({3});
        return x * lazy + Var::leaf(Tensor::ones({3})) * constant[0].item();
    });
    lazy.set_value(sample({3}));
    CHECK(first.agree());
    CHECK(first.agree());
    CHECK(first.traces == 2);
    lazy = Var();
    first.compiled(first.x).sum().backward();
    CHECK(same(lazy.grad(), first.x.sum(0)));

    CHECK(Pair([&](const Var&) { return lazy; }).compiled(first.x).requires_grad());
    CHECK(Pair([](const Var& x) { return x; }).agree());
}

struct Shifted : nn::Module {
    Tensor table = sample({5, 3});
    void members(nn::Members& add) override { add.buffer("table", table); }
    Var forward(const Var& x) const { return x + table.narrow(0, 0, 4) * 2; }
};

TEST_CASE("compile: modes, layers and buffers") {
    Shifted module;
    Pair pair([&](const Var& x) { return module.forward(x); });
    module.load_state_dict({{"table", sample({5, 3}, 2)}});
    CHECK(pair.agree());
    module.f64();
    CHECK(pair.agree());

    auto model = std::make_unique<nn::Sequential>(Shifted(), nn::BatchNorm1d(3));
    Pair whole([&](const Var& x) { return nn::Sequential(*model).forward(x) + model->forward(x); });
    for (const bool mode : {false, true, false}) {
        model->train(mode);
        CHECK(whole.agree());
    }
    CHECK(whole.traces == 2);
    model->at<Shifted>(0).table = sample({5, 3}, 3);
    CHECK(whole.agree());
    model->push_back(nn::LeakyReLU(0.1));
    CHECK(whole.agree());
    model->at<nn::LeakyReLU>(2) = nn::LeakyReLU(0.5);
    CHECK(whole.agree());
    model = std::make_unique<nn::Sequential>(nn::Tanh());
    CHECK(whole.agree());

    // A function in a Sequential may be a transform, but not one that hides a layer.
    const nn::BatchNorm1d norm(3);
    const Pair hidden([&](const Var& x) { return norm(x); });
    CHECK(error_of([&] { std::ignore = nn::Sequential(hidden.compiled)(hidden.x); }).find("captures a layer") !=
          std::string::npos);
    const Function doubled = [](const Var& x) { return x * 2; };
    const nn::Sequential inner(vmap(doubled), compile(doubled));
    CHECK(same(Pair([&](const Var& x) { return inner(x); }).compiled(hidden.x), inner(hidden.x)));
}

TEST_CASE("compile: a buffer that is a Tensor, in a module of which the trace never hears") {
    Shifted module;
    Tensor& table = module.table;
    Pair pair([&](const Var& x) { return module.forward(x); });
    const TensorMap saved = module.state_dict();
    const std::function<void()> changes[] = {
        [&] {
            table = sample({5, 3}, 2);
        },
        [&] { table += 1; },
        [&] {
            table.set({0, 1}, 5);
        },
        [&] { table.set({Slice(1, 3)}, 6); },
        [&] { table.set({Slice(2, 4)}, sample({3})); },
        [&] {
            table.set_slice(0, 0, sample({1, 3}));
        },
        [&] { table.mutable_data()[2] = 7; },
        [&] { module = Shifted(); },
    };
    for (const auto& change : changes) {
        change();
        CHECK(pair.agree());
        CHECK(pair.agree());
    }
    CHECK(pair.traces == 9);

    // The function itself may update it, and the same done to a local variable costs no further trace.
    Pair local([&](const Var& x) {
        Tensor own = table;
        own += 1;
        own = own * 2;
        return x + own[0] + own.sum();
    });
    const int traces = local.traces + 1; // the plain function has just written to a copy of the buffer
    for (int call = 0; call < 3; ++call) local.compiled(local.x);
    CHECK(local.traces == traces);
    Pair passing([&](const Var&) { return table; });
    Var result;
    for (int call = 0; call < 3; ++call) result = passing.compiled(passing.x);
    CHECK(passing.traces == 1);
    const Function counting = compile(Function([&](const Var& x) {
        table += 1;
        table *= 2;
        return module.forward(x);
    }));
    Tensor expected = table;
    for (int call = 0; call < 3; ++call) {
        const Var y = counting(pair.x);
        expected = (expected + 1) * 2;
        CHECK(same(y, pair.x + expected.narrow(0, 0, 4) * 2));
        CHECK(pair.agree());
    }
}

TEST_CASE("compile: layers that are called through forward, and members that come and go") {
    Random random(1);
    nn::LeakyReLU leaky(0.1);
    auto layer = std::make_unique<nn::Linear>(3, 3, random);
    Var shift;
    Pair pair([&](const Var& x) { return leaky.forward(layer->forward(shift.defined() ? x + shift : x)); });
    leaky = nn::LeakyReLU(0.5);
    CHECK(pair.agree());
    const List<Var> old_parameters = layer->parameters();
    layer = std::make_unique<nn::Linear>(3, 3, random);
    CHECK(pair.agree());
    shift = Var::ones({3});
    CHECK(pair.agree());
    layer->weight = sample({3, 3}); // no leaf, which only `parameters` and its kin mind
    CHECK(pair.agree());

    struct Masked : nn::Module {
        Tensor mask;
        void members(nn::Members& add) override { add.buffer("mask", mask); }
        Var forward(const Var& x) const { return is_training() && mask.defined() ? x * mask : x; }
    } masked;
    Pair optional([&](const Var& x) { return masked.forward(x); });
    masked.mask = sample({3});
    CHECK(optional.agree());
    masked.mask.close();
    CHECK(optional.agree());
}

/// One of each kind of draw, from a generator, from a copy of it and from a seed.
Var noisy(const Var& x, Random& random, const nn::Dropout& layer) {
    Random copy = random, seeded(7);
    const Tensor p = x.value().sigmoid();
    Var y = x + random.uniform(x.shape());
    y = y + random.normal(x.shape());
    y = y + random.randint(-5, 5, x.shape()) + copy.uniform({}) + seeded.bernoulli(p);
    y = y + random.bernoulli(0.5, x.shape()) + seeded.normal({});
    y = y + random.bernoulli(p);
    y = y + random.categorical(p).unsqueeze(-1);
    y = y + random.permutation(x.size(-1));
    return layer(layer(nn::dropout(y, 0.25, random)));
}

TEST_CASE("transforms draw the numbers that the function, or a loop over it, would") {
    using Transform = std::function<Function(const Function&)>;
    const Transform plain = [](const Function& f) { return f; };
    const Transform compiled = [](const Function& f) -> Function { return compile(f); };
    const Transform mapped = [](const Function& f) -> Function { return vmap(f); };
    const Transform loop = [](const Function& f) -> Function { return [f](const Var& x) { return looped(f, x); }; };
    const Transform saving = [](const Function& f) -> Function {
        return [f](const Var& x) { return checkpoint(f, x); };
    };
    const auto run = [](const Transform& outer, const Transform& inner) {
        Random random(3);
        const nn::Dropout layer(0.25, random);
        const Function f = outer(inner([&](const Var& x) { return noisy(x, random, layer); }));
        List<Var> seen;
        for (int call = 0; call < 3; ++call) {
            if (call == 2) random = Random(9);
            const Var x = Var::leaf(sample({2, 3, 5}));
            const Var y = f(x);
            y.sum().backward();
            for (const Var& part : {y, Var(x.grad()), Var(random.uniform({2}))}) seen.push_back(part.flatten());
        }
        seen.push_back(layer.random_state().at("stream").remainder(1000).f32());
        return concat(seen);
    };
    CHECK(same(run(compiled, plain), run(plain, plain)));
    for (const Transform& outer : {plain, compiled, saving}) CHECK(same(run(outer, mapped), run(plain, loop)));
    CHECK(same(run(mapped, mapped), run(loop, loop)));

    // All rows of a Jacobian share the mask.
    for (const bool is_forward : {false, true}) {
        Random random(4), twin(4);
        const Function f = [&](const Var& x) { return nn::dropout(x, 0.5, random); };
        const Tensor x = Tensor::ones({70});
        CHECK(same(is_forward ? jacfwd(f)(x) : jacrev(f)(x), nn::dropout(x, 0.5, twin).diag_embed()));
    }
}

TEST_CASE("compile: generators that are made, given a seed or destroyed") {
    std::optional<Random> kept;
    const Function lazy = compile(Function([&](const Var& x) {
        if (!kept) kept.emplace(5);
        return x + kept->uniform({3});
    }));
    const Tensor x = Tensor::zeros({3});
    for (int round = 0; round < 2; ++round, kept.reset()) {
        Random twin(5);
        for (int call = 0; call < 3; ++call) CHECK(same(lazy(x), twin.uniform({3})));
    }

    auto holding = compile([own = Random(8)](const Var& v) mutable { return v + own.uniform({3}); });
    Random eighth(8);
    CHECK(same(holding(x), eighth.uniform({3})));
    const auto moved = std::move(holding);
    CHECK(same(moved(x), eighth.uniform({3})));
    CHECK(same(decltype(moved)(moved)(x), eighth.uniform({3})));

    Random random(1), twin(6);
    const Function reseeding = compile(Function([&](const Var& v) {
        const Var y = v + random.uniform({3});
        random = Random(6);
        return y;
    }));
    CHECK(same(reseeding(x), Random(1).uniform({3})));
    CHECK(same(reseeding(x), twin.uniform({3})));
    CHECK(same(reseeding(x), Random(6).uniform({3})));
}

TEST_CASE("compile: writes to leaves") {
    const auto run = [](bool is_compiled) {
        const nn::BatchNorm1d norm(3);
        Var w = Var::leaf(sample({3})), total = Var::constant(Tensor::zeros({3}, DType::F64));
        std::optional<nn::BatchNorm1d> lazy;
        Function f = [&](const Var& x) {
            if (!lazy) lazy.emplace(3);
            const Var early = lazy->forward(norm(x)) * w;
            {
                const NoGrad no_grad;
                w -= x[0] * 0.1;
                total.set({1}, x[0][0]);
                total += x.sum(0);
            }
            const Var late = x * w.square();
            w.set_value(w.value() * 2);
            Tensor marks = Tensor::zeros({4, 3});
            marks.set_slice(0, 1, x.value().narrow(0, 0, 2));
            marks.set({2, -1}, 7);
            marks.set({3}, 5);
            return early.square() + late * w + marks;
        };
        if (is_compiled) f = compile(f);
        for (std::uint64_t call = 0; call < 3; ++call) f(sample({4, 3}, call)).square().sum().backward();
        return concat({w, Var(w.grad()), total.f32(), norm.running_mean, norm.running_var, lazy->running_mean,
                       norm.num_batches_tracked.f32().flatten()});
    };
    CHECK(same(run(true), run(false)));
}

TEST_CASE("compile: an argument is a leaf that the function writes") {
    Var state = Var::constant(Tensor::ones({1}));
    const Function by_capture = compile(Function([&](const Var& x) {
        state.set_value(x.value() * 2);
        return x + state;
    }));
    CHECK(by_capture(Tensor::ones({1})).item() == 3);
    CHECK(by_capture(state).item() == 8);

    const Function by_argument = compile(Function([](Var x) {
        const NoGrad no_grad;
        return x += 1;
    }));
    CHECK(by_argument(state.value()).item() == 5);
    CHECK(state.item() == 4);
    by_argument(state);
    CHECK(state.item() == 5);
}

TEST_CASE("what a trace cannot repeat is refused by name, and changes nothing") {
    Random random(1);
    nn::Linear layer(3, 3, random);
    const nn::BatchNorm1d norm(3);
    optim::SGD optimizer(layer.parameters(), 0.1);
    optim::ExponentialLR schedule(optimizer, 0.5);
    nn::KVCache cache(8);
    const TensorMap state = layer.state_dict();
    Var leaf = Var::constant(Tensor::zeros({1})), total = Tensor::zeros({1});
    Tensor sums = Tensor::zeros({3});
    const Random start = random;

    enum Where { Both, Compile, Vmap };
    struct Refusal {
        std::string start;
        Where where;
        std::function<void(const Var&)> action;
    };
    const Refusal refusals[] = {
        {"backward:", Both, [&](const Var& x) { layer(x).sum().backward(); }},
        {"grad:", Compile, [&](const Var&) { std::ignore = layer.weight.grad(); }},
        {"has_grad:", Compile, [&](const Var&) { std::ignore = layer.weight.has_grad(); }},
        {"zero_grad:", Compile, [&](const Var&) { optimizer.zero_grad(); }},
        {"step:", Compile, [&](const Var&) { optimizer.step(); }},
        {"ExponentialLR:", Compile, [&](const Var&) { schedule.step(); }},
        {"clip_grad_norm:", Compile, [&](const Var&) { optim::clip_grad_norm(layer.parameters(), 1); }},
        {"eval:", Compile, [&](const Var&) { layer.eval(); }},
        {"state_dict:", Compile, [&](const Var&) { std::ignore = layer.state_dict(); }},
        {"load_state_dict:", Compile, [&](const Var&) { layer.load_state_dict(state); }},
        {"item:", Compile, [&](const Var&) { std::ignore = leaf.item(); }},
        {"KVCache::append:", Both, [&](const Var& x) { cache.append(x, x); }},
        {"to_string:", Both, [](const Var& x) { std::ostringstream() << x; }},
        {"mutable_data:", Both,
         [](const Var& x) {
             Tensor y = x.value();
             std::ignore = y.mutable_data();
         }},
        {"Linear:", Both, [&](const Var&) { nn::Linear(2, 2, random); }},
        {"Dropout:", Both, [&](const Var&) { nn::Dropout(0.5, random); }},
        {"BatchNorm1d:", Vmap, [&](const Var& x) { std::ignore = norm(x); }},
        {"add:", Vmap, [&](const Var&) { leaf += 1; }},
        {"set_value:", Vmap, [&](const Var& x) { leaf.set_value(x.value().sum()); }},
        {"vmap: the function assigns", Vmap, [&](const Var&) { std::ignore = random.normal({}), random = Random(2); }},
        {"compile: the function stores", Compile, [&](const Var& x) { leaf += 1, total += norm(x).detach().sum(); }},
        {"vmap: the function stores", Vmap, [&](const Var& x) { sums += x.value()[0], sums.set({0}, 1); }},
    };
    for (const Refusal& refusal : refusals) {
        const Function f = [&](const Var& x) {
            std::ignore = random.uniform({});
            refusal.action(x);
            return x;
        };
        const auto check = [&](const Function& traced, const Shape& shape) {
            CHECK(error_of([&] { traced(sample(shape)); }).substr(0, refusal.start.size()) == refusal.start);
        };
        if (refusal.where != Vmap) check(compile(f), {4, 3});
        if (refusal.where != Compile) check(vmap(f), {2, 4, 3});
    }
    CHECK(same(random.uniform({2}), Random(start).uniform({2})));
    CHECK(leaf.item() + total.item() + sums.abs().sum().item() + norm.num_batches_tracked.item() == 0);
    CHECK((layer.is_training() && optimizer.lr() == 0.1 && cache.length() == 0 && !layer.weight.has_grad()));

    // What all samples share can be read, and a function's own leaves can be written.
    const Function reading = [&](const Var& x) {
        Var own = Var::constant(Tensor::ones({1}));
        own += x.sum();
        return own * layer.weight.at({0, 0}) + (layer.weight.has_grad() ? 1 : 0);
    };
    CHECK(same(vmap(reading)(sample({2, 3})), looped(reading, sample({2, 3}))));
}

} // namespace traced_state
