// Var and the tape: what is recorded, where gradients go, and when a graph is freed.
#include "nablatensor.hpp"

#include "support.hpp"

#include <memory>
#include <thread>

using namespace support;

TEST_CASE("backward reaches leaves and the intermediates that are still held") {
    const Var x = Var::leaf(tensor({1, 2})), unused = Var::ones({2}), constant = Var::constant(tensor({3, 4}));
    const Var product = x * constant;
    const Var loss = (product * product).sum();
    CHECK((!x.has_grad() && !x.grad().defined() && loss.requires_grad() && !constant.requires_grad()));
    loss.backward(true);
    CHECK_SAME(x.grad(), tensor({18, 64}));
    CHECK_SAME(product.grad(), tensor({6, 16}));
    CHECK((!unused.has_grad() && !constant.has_grad()));

    const Tensor first = x.grad();
    loss.backward(true);
    CHECK_SAME(x.grad(), tensor({36, 128}));
    CHECK_SAME(first, tensor({18, 64}));
    x.zero_grad();
    CHECK(!x.has_grad());
    product.backward(tensor({1, -1}, I8));
    CHECK_SAME(x.grad(), tensor({3, -4}));
}

TEST_CASE("leaves that get one gradient do not share it") {
    const Var a = Var::zeros({2}), b = Var::zeros({2});
    (a + b).backward(tensor({1, 2}));
    a.backward(tensor({10, 10}));
    CHECK_SAME(a.grad(), tensor({11, 12}));
    CHECK_SAME(b.grad(), tensor({1, 2}));

    float memory[] = {1, 2};
    b.zero_grad();
    b.backward(Tensor::wrap(memory, {2}));
    memory[0] = 9;
    CHECK_SAME(b.grad(), tensor({1, 2}));
}

TEST_CASE("a gradient has its leaf's shape and dtype") {
    for (const DType dtype : {F32, F64, F16, BF16}) {
        const Var x = Var::leaf(tensor({{1}, {2}}, dtype)), scale = Var::leaf(tensor(2, dtype));
        const Var loss = (x.f64() * tensor({1, 2, 3}) * scale).f32().sum() + x[0].on(Device::cpu());
        for (const Var& gradient : grad(loss, {x, scale})) CHECK(gradient.dtype() == dtype);
        loss.backward(true);
        loss.backward();
        CHECK((x.grad().dtype() == dtype && scale.grad().dtype() == dtype));
        CHECK_SAME(x.grad(), tensor({{26}, {24}}));
        CHECK_SAME(scale.grad(), tensor(36));
        CHECK(!x.dtype(I32).requires_grad());
    }
}

TEST_CASE("misuse of the tape") {
    Var x = Var::leaf(tensor({1, 2}));
    Var y = x * 2;
    CHECK_ERROR(DTypeError, Var::leaf(tensor({1}, I32)), "leaf", "I32");
    CHECK_ERROR(Error, Var::leaf(Tensor()), "leaf", "undefined");
    CHECK_ERROR(Error, Var().backward(), "backward", "undefined");
    CHECK_ERROR(Error, Var().value(), "value", "undefined");
    CHECK_ERROR(ShapeError, y.backward(), "backward", "(2)", "seed");
    CHECK_ERROR(ShapeError, y.backward(tensor({1, 2, 3})), "backward", "(2)", "(3)");
    CHECK_ERROR(Error, y.detach().sum().backward(), "backward", "no leaf");
    CHECK_ERROR(ShapeError, grad(y, {x}), "grad", "(2)");
    CHECK_ERROR(Error, grad(y.sum(), {x, x.detach()}), "grad", "input 1");
    CHECK_ERROR(Error, y.set_value(tensor({1, 2})), "set_value", "leaf");
    CHECK_ERROR(ShapeError, x.set_value(tensor({1})), "set_value", "(2)", "(1)");
    CHECK_ERROR(Error, x -= 1, "NoGrad");
    CHECK_ERROR(ShapeError, y += tensor({1, 2, 3}), "add", "(2)", "(3)");
    CHECK_SAME(x + y, tensor({3, 6}));
    CHECK(!x.has_grad());
}

TEST_CASE("a new value reaches every handle to a leaf, but no recorded graph") {
    Var w = Var::leaf(tensor({3}));
    const Var other = w;
    const Tensor first_value = w.value();
    const Var first_graph = w * w;
    w.set_value(tensor({5}, F64));
    const Var second_graph = w * other;
    {
        const NoGrad no_grad;
        w -= 1;
        w *= w;
        w /= tensor({2});
        w += other;
    }
    CHECK_SAME(other, tensor({16}));
    CHECK((other.dtype() == F32 && w.requires_grad() && w.is_leaf()));
    CHECK_SAME(first_value, tensor({3}));
    first_graph.backward(true);
    CHECK_SAME(w.grad(), tensor({6}));
    second_graph.backward();
    CHECK_SAME(other.grad(), tensor({16}));
    CHECK_SAME(grad(grad(first_graph * first_graph, {w}, true)[0], {w})[0], tensor({108}));

    Var total = Var::constant(tensor({1}));
    const Var before = total;
    total += w;
    total *= w;
    CHECK_SAME(before, tensor({1}));
    CHECK_SAME(grad(total, {w})[0], tensor({33}));
}

TEST_CASE("a compound assignment writes a leaf, never cuts a graph, and keeps the shape") {
    Var constant = Var::constant(tensor({1, 2}));
    constant *= 2;
    const Var alias = constant;
    CHECK_ERROR(Error, constant += 1, "add", "NoGrad", "w = w + x");
    const Var x = Var::leaf(tensor({1, 2}));
    Var y = x * 3, plain = tensor({1, 1});
    const Var other_plain = plain;
    {
        const NoGrad no_grad;
        constant += x;
        plain += x;
        CHECK_ERROR(Error, y *= 2, "mul", "NoGrad", "detach()");
        CHECK_ERROR(ShapeError, constant -= Tensor::ones({2, 2}), "sub", "(2, 2)");
    }
    CHECK_SAME(alias, tensor({3, 6}));
    CHECK_SAME(plain - other_plain, x);
    for (Var* const target : {&y, &plain})
        CHECK_ERROR(ShapeError, *target += Var::ones({3, 2}), "add", "w = w + x", "(3, 2)");
    y *= 2;
    y.sum().backward();
    CHECK_SAME(x.grad(), tensor({6, 6}));
    {
        const NoGrad no_grad;
        y /= 6; // its graph is spent, so there is nothing to cut
    }
    CHECK_SAME(y, x);

    // A rule works on its own copies.
    const Var six = Var::constant(tensor(6));
    const Var cube = custom_op("cube", {x}, x.value().pow(3), [&](const Var& up, const List<Var>& in, const Var& out) {
        Var slope = out, input = in[0], three = six;
        three /= 2;
        input /= three;
        slope /= input;
        return slope * up;
    });
    CHECK_CLOSE(grad(cube.sum(), {x})[0], tensor({3, 12}), 1e-6);
    CHECK_SAME(concat({x, six}), tensor({1, 2, 6}));
}

TEST_CASE("grad refuses an input that y does not depend on, unless it is asked for zeros") {
    const Var x = Var::leaf(tensor({2})), w = Var::leaf(tensor({5}));
    const Var slope = grad(x.pow(3), {x})[0];
    CHECK_ERROR(Error, grad(slope, {x}), "grad", "input 0", "create_graph", "materialize_grads");
    CHECK_ERROR(Error, grad(slope * w, {w, x}), "input 1", "create_graph");
    CHECK_SAME(grad(slope * w, {w, x}, false, true)[1], tensor({0}));
    CHECK_SAME(grad(grad(x.pow(3), {x}, true)[0], {x})[0], tensor({12}));
    CHECK_SAME(grad(x.round(), {x})[0], tensor({0}));
}

TEST_CASE("backward frees what the graph saved, and a second pass is an error unless the first retained it") {
    constexpr std::size_t bytes = 400000;
    const Var w = Var::ones({bytes / 4});
    w.sum().backward();
    const std::size_t live = memory_stats().live;
    Var total = Tensor::zeros({1});
    for (int step = 0; step < 10; ++step) {
        const Var batch = step % 2 == 0 ? Var::constant(w.value() * 2) : Var(w.value() * 2);
        const Var loss = ((w * batch).tanh() * Var::leaf(w.value() + 1).exp()).mean();
        loss.backward();
        total += loss;
    }
    CHECK(memory_stats().live < live + bytes / 2);
    CHECK_ERROR(Error, total.backward(), "backward", "retain_graph");

    const Var x = Var::leaf(tensor({1, 2}));
    const Var hidden = x.square(), first = hidden.sum();
    first.backward();
    CHECK_SAME(hidden.grad(), tensor({1, 1}));
    CHECK_ERROR(Error, first.backward(), "retain_graph");
    CHECK_ERROR(Error, grad(first, {x}), "retain_graph");
    CHECK_ERROR(Error, hidden.set_grad_fn([](const Var& up, const List<Var>&, const Var&) { return up; }), "freed");
    // A state that was carried over. The refusal comes before anything new is freed.
    const Var fresh = x * 3, second = (hidden * fresh).sum();
    CHECK_ERROR(Error, second.backward(), "square", "detach()");
    CHECK_SAME(grad(second, {fresh})[0], hidden);
    CHECK_SAME(x.grad(), tensor({2, 4}));
}

TEST_CASE("backward frees each saved value as soon as its rule has run") {
    constexpr std::size_t bytes = 40000;
    const Var x = Var::ones({bytes / 4});
    const std::size_t live = memory_stats().live;
    std::size_t live_at_the_end = 0;
    Var y = custom_op("first", {x}, x.value(), [&](const Var& upstream, const List<Var>&, const Var&) {
        live_at_the_end = memory_stats().live;
        return upstream;
    });
    for (int i = 0; i < 20; ++i) y = y.tanh();
    y.sum().backward();
    CHECK(live_at_the_end < live + 6 * bytes);
}

TEST_CASE("NoGrad nests, and holds on its own thread only") {
    const Var x = Var::ones({1});
    {
        const NoGrad outer;
        { const NoGrad inner; }
        for (const Var& y : {x * 2, x.sum(), x.reshape(1, 1), x.clone(), stack({x, x})}) CHECK(!y.requires_grad());
#ifndef NABLA_NO_THREADS
        bool recorded = false;
        std::thread([&] { recorded = (x * 2).requires_grad(); }).join();
        CHECK(recorded);
#endif
    }
    CHECK((x * 2).requires_grad());
}

TEST_CASE("grad leaves the leaves alone, and goes to any order") {
    const Var x = Var::leaf(tensor(2, F64)), unreached = Var::ones({2});
    const Var square = x * x;
    Var y = square * square;
    const List<Var> gradients = grad(y, {x, unreached, square, x, y}, false, true);
    CHECK_SAME(stack({gradients[0], gradients[2], gradients[3], gradients[4]}), tensor({32, 8, 32, 1}));
    CHECK_SAME(gradients[1], tensor({0, 0}));
    CHECK(!gradients[0].requires_grad());
    for (const double expected : {32, 48, 48, 24, 0}) {
        y = grad(y, {x}, true, true)[0];
        CHECK(y.item() == expected);
    }
    CHECK((!x.has_grad() && !square.has_grad()));
}

TEST_CASE("grad_fn shows the graph") {
    const Var w = Var::ones({2}).named("w");
    const GradFn root = (w * tensor({1, 2})).sum().grad_fn();
    const List<GradFn> factors = root.parents()[0].parents();
    REQUIRE(factors.size() == 2);
    CHECK(text(root.name(), " ", root.parents()[0].name(), " ", factors[0].name(), " ", factors[0].label(), " ",
               factors[1].name()) == "sum mul leaf w constant");
    CHECK((root && !w.grad_fn() && factors[0] == w.grad_fn()));
}

TEST_CASE("custom_op records a rule, which can be differentiated again and is freed with its node") {
    const auto product = [](const Var& x, const Var& y, const Var&) {
        return custom_op(std::string("my product"), {x, y}, x.value() * y.value(),
                         [](const Var& upstream, const List<Var>& in, const Var& output) -> List<Var> {
                             return {upstream * in[1], upstream * output / in[1]};
                         });
    };
    CHECK(derivative_mismatch(product, {tensor({1, 2}), tensor({{3}, {4}})}) == "");
    const Var x = Var::leaf(tensor({1, 2}));
    CHECK(text(product(x, x, x).grad_fn().name()) == "my product");

    const auto captured = std::make_shared<int>(7);
    Var y = custom_op("skip", {x * 2, x}, x.value(), [captured](const Var& upstream, const List<Var>&, const Var&) {
        return std::vector<Var>{Var(), upstream * *captured};
    });
    y.sum().backward(true);
    CHECK_SAME(x.grad(), tensor({7, 7}));
    CHECK(captured.use_count() == 2);
    y = Var();
    CHECK(captured.use_count() == 1);
}

TEST_CASE("a rule that fails leaves every gradient as it was") {
    const Var x = Var::leaf(tensor({1, 2}));
    x.sum().backward();
    const auto run = [&](const List<Var>& returned) {
        const auto rule = [returned](const Var& upstream, const List<Var>&, const Var&) {
            return returned.empty() ? List<Var>{upstream + tensor({1, 2, 3})} : returned;
        };
        (custom_op("faulty", {x}, x.value(), rule) + x).sum().backward();
    };
    CHECK_ERROR(Error, run({x, x}), "faulty", "2 gradients");
    CHECK_ERROR(ShapeError, run({tensor({1, 2, 3})}), "faulty", "(3)", "(2)");
    CHECK_ERROR(ShapeError, run({}), "add", "(3)");
    CHECK_SAME(x.grad(), tensor({1, 1}));
    CHECK((x * 2).requires_grad());
}

TEST_CASE("set_grad_fn replaces a rule") {
    const Var x = Var::leaf(tensor({0.25, 1.75}));
    const auto rule = [](const Var& upstream, const List<Var>& inputs, const Var& output) {
        return List<Var>{upstream * (inputs[0] + output)};
    };
    const Var loss = [&] {
        const Var rounded = (x * 1).round();
        rounded.set_grad_fn(rule);
        return rounded.sum();
    }();
    loss.backward();
    CHECK_SAME(x.grad(), tensor({0.25, 3.75}));
    CHECK_ERROR(Error, x.set_grad_fn(rule), "set_grad_fn");
}

TEST_CASE("gradcheck finds a wrong rule, and says where") {
    const auto square_with = [](const Tensor& factors) {
        return [factors](const Var& x) {
            return custom_op("square", {x}, x.value() * x.value(),
                             [factors](const Var& u, const List<Var>& in, const Var&) { return u * in[0] * factors; });
        };
    };
    const Tensor x = tensor({1, 3});
    CHECK(gradcheck(square_with(tensor({2, 2})), x).passed);
    CHECK(!gradcheck(square_with(tensor({2, not_a_number})), x).passed);
    const GradCheck check = gradcheck(square_with(tensor({2, 2.25})), x);
    CHECK((!check && check.input == 0 && check.input_element == 1 && check.output_element == 1));
    CHECK((check.analytic == 6.75 && std::abs(check.numeric - 6) < 1e-6));
    const NoGrad no_grad;
    CHECK(gradcheck([](const Var& a, const Var& b) { return a * b; }, x, Var::ones({2})).passed);
    CHECK(gradcheck([](const Var& a, const Var& b) { return a * b.detach(); }, {x, x}).input == 1);

    // Right values and first derivatives, but a rule that cannot be differentiated again.
    const auto opaque = [](const Var& a, const Var&, const Var&) {
        return custom_op("square", {a}, a.value() * a.value(),
                         [](const Var& u, const List<Var>& in, const Var&) { return u * in[0].detach() * 2; });
    };
    CHECK(derivative_mismatch(opaque, {x}).find("derivative 2") == 0);
}

TEST_CASE("a graph dies with its last handle, and keeps only what its rules read") {
    constexpr std::size_t bytes = 40000;
    const Var x = Var::ones({bytes / 4});
    const std::size_t live = memory_stats().live;
    Var y = x;
    for (int i = 0; i < 10; ++i) y = (y + x) * 0.5;
    CHECK(memory_stats().live < live + 4 * bytes);
    y = y.exp().sum();
    Var gradient = grad(y, {x}, true)[0];
    gradient.sum().backward();
    x.zero_grad();
    y = gradient = Var();
    CHECK(memory_stats().live == live);
}

TEST_CASE("AutoDiff frees the graph made in it, whoever holds the root") {
    const Var x = Var::ones({10000});
    const Var before = x * 3;
    const std::size_t live = memory_stats().live;
    Var outer_root, inner_root, inner_leaf;
    {
        const AutoDiff outer;
        outer_root = (before * before).sum();
        {
            const AutoDiff inner;
            inner_leaf = Var::ones({1});
            inner_root = x.exp().exp().sum() * inner_leaf * 0;
        }
        CHECK_ERROR(Error, inner_root.backward(), "backward", "AutoDiff");
        outer_root.backward(true);
    }
    CHECK_ERROR(Error, (outer_root + x.sum()).backward(), "AutoDiff");
    CHECK_ERROR(Error, grad(outer_root, {x}), "AutoDiff");
    CHECK((outer_root.item() == 90000 && outer_root.grad().item() == 1 && x.grad().at(0) == 18));
    x.zero_grad();
    before.zero_grad();
    CHECK(memory_stats().live < live + 10000);
    (before.sum() * inner_leaf).backward();
    CHECK((x.grad().at(0) == 3 && inner_leaf.grad().item() == 30000));
}

TEST_CASE("a chain of a million operations needs no stack") {
    const Var x = Var::leaf(tensor(0));
    const std::size_t live = memory_stats().live;
    Var y = x;
    for (int i = 0; i < 1000000; ++i) y = y + 1;
    y.backward();
    CHECK((y.item() == 1e6 && x.grad().item() == 1));
    y = Var();
    x.zero_grad();
    CHECK(memory_stats().live == live);
    release_cached_memory();
}

TEST_CASE("a tape that is long enough to be prefetched gives each leaf its gradient") {
    constexpr int links = 700;
    const Var x = Var::ones({5});
    std::vector<Var> leaves;
    Var y = x;
    for (int i = 0; i < links; ++i) {
        leaves.push_back(Var::leaf(tensor(i)));
        static_cast<void>(y * y); // a node that is gone by the time of the pass
        y = y + leaves.back() * x * tensor(2);
    }
    CHECK(grad(y.sum(), {leaves[links / 2]})[0].item() == 10);
    y.sum().backward();
    CHECK(x.grad().at(4) == 1 + links * (links - 1));
    CHECK(std::all_of(leaves.begin(), leaves.end(), [](const Var& leaf) { return leaf.grad().item() == 10; }));
}

TEST_CASE("a node that is used twice is visited once") {
    const Var x = Var::leaf(tensor(1));
    Var y = x;
    for (int i = 0; i < 60; ++i) y = y + y;
    y.backward();
    CHECK(x.grad().item() == 0x1p60);
}

#ifndef NABLA_NO_THREADS
TEST_CASE("threads share leaves and graphs") {
    const Var w = Var::ones({64});
    const Var shared = w * 2;
    std::vector<std::thread> threads;
    for (int factor = 1; factor <= 4; ++factor)
        threads.emplace_back([&, factor] {
            for (int i = 0; i < 300; ++i) {
                const AutoDiff scope;
                (shared * factor + w).sum().backward(true);
            }
        });
    for (std::thread& thread : threads) thread.join();
    CHECK_SAME(w.grad(), Tensor::full({64}, 300 * (2 * 10 + 4)));
}

TEST_CASE("of the threads that free one graph at once, one succeeds and the others get the error") {
    const Var w = Var::ones({64});
    for (int round = 0; round < 50; ++round) {
        const Var loss = (w * w).sum();
        std::atomic<int> successes{0};
        std::vector<std::thread> threads;
        for (int i = 0; i < 3; ++i)
            threads.emplace_back([&, i] {
                try {
                    if (i == 0) return static_cast<void>(grad(loss, {w}));
                    loss.backward();
                    ++successes;
                } catch (const Error&) {
                }
            });
        for (std::thread& thread : threads) thread.join();
        CHECK(successes == 1);
    }
    CHECK_SAME(w.grad(), Tensor::full({64}, 100));
}
#endif
