// The function transforms, checkpoint and to_dot.
#include "support.hpp"

#include <functional>
#include <locale>

namespace transforms_test {

using namespace support;

Tensor f64(std::initializer_list<double> values) { return Tensor::from(std::vector<double>(values)); }

/// (x0 x1, sin x0, x1²), whose Jacobian is written out below.
Var curve(const Var& x) { return stack({x[0] * x[1], x[0].sin(), x[1].square()}); }
Tensor curve_jacobian() { return f64({3, 2, std::cos(2.0), 0, 0, 6}).reshape(3, 2); }

Var rosenbrock(const Var& p) { return (1 - p[0]).square() + 100 * (p[1] - p[0].square()).square(); }

TEST_CASE("the transforms give the derivatives that calculus does, also under NoGrad") {
    const Var x = Var::leaf(f64({2, 3}));
    const NoGrad no_grad;
    const auto [value, gradient] = value_and_grad(rosenbrock, x);
    CHECK_SAME(value, tensor(101.0));
    CHECK_SAME(gradient, tensor({802, -200}));
    CHECK_SAME(hessian(rosenbrock, x), tensor({{3602, -800}, {-800, 200}}));
    CHECK_CLOSE(jacobian(curve, x), curve_jacobian(), 1e-15);

    const Tensor v = f64({5, -1});
    const Tensor u = f64({1, -2, 4});
    const auto [output, pushed] = jvp(curve, x, v);
    CHECK_SAME(output, curve(x));
    CHECK_CLOSE(pushed, curve_jacobian().matmul(v), 1e-15);
    CHECK_SAME(vjp(curve, x, u).value, output);
    CHECK_CLOSE(vjp(curve, x, u).product, u.matmul(curve_jacobian()), 1e-15);
    CHECK(!x.has_grad());
    CHECK(!(x * 2).requires_grad());
}

TEST_CASE("value_and_grad takes lists, and treats what the function captures as constant") {
    const Var w = Var::leaf(tensor({1, 2}));
    const auto by_name = [&](const Var& a, const Var& b, const Var&) { return (a * b * w).sum(); };
    const auto by_list = [&](const std::vector<Var>& xs) { return by_name(xs[0], xs[1], xs[2]); };
    const std::vector<Tensor> tensors{w.value(), tensor(3.0, F64), Tensor::ones({2}, F16)};
    for (const auto& [value, gradients] :
         {value_and_grad(by_name, {w, tensors[1], tensors[2]}), value_and_grad(by_list, tensors)}) {
        CHECK_SAME(value, tensor({15}));
        CHECK_SAME(gradients[0], tensor({3, 6}));
        CHECK_SAME(gradients[1], tensor(5.0));
        CHECK_SAME(gradients[2], tensor({0, 0}));
        CHECK((gradients[0].dtype() == F32 && gradients[1].dtype() == F64 && gradients[2].dtype() == F16));
    }
    CHECK(!w.has_grad());
}

using Function = Var (*)(const Var&);

TEST_CASE("a Jacobian has the output's axes and then the input's, for any shape and output") {
    const Function transposed = [](const Var& x) { return x.transpose(); };
    CHECK_SAME(jacobian(transposed, Tensor::ones({2, 3})),
               tabulate({3, 2, 2, 3}, [](const Dims& p) { return p[0] == p[3] && p[1] == p[2]; }));

    const Function identity = [](const Var& x) { return x; };
    const Function total = [](const Var& x) { return x.sum(); };
    const Function constant = [](const Var&) { return Var(tensor({7})); };
    const Function integer = [](const Var& x) { return x.sum().dtype(I32); };
    const Function captured = [](const Var&) { return Var::ones({1}) * 2; };
    for (const Shape& shape : {Shape(), Shape(2), Shape(0, 3)}) {
        const Tensor x = Tensor::ones(shape);
        CHECK_SAME(jacobian(identity, x).flatten(), Tensor::eye(x.numel()).flatten());
        CHECK_SAME(jvp(identity, x, x * 3).product, x * 3);
        CHECK_SAME(jacobian(total, x), x.unsqueeze(0));
        CHECK_SAME(hessian(total, x), jacobian(identity, x) * 0);
        for (const Function f : {constant, integer, captured}) {
            CHECK_SAME(value_and_grad(f, x).grad, x * 0);
            CHECK_SAME(jacobian(f, x), x.unsqueeze(0) * 0);
            CHECK_SAME(hessian(f, x), jacobian(identity, x) * 0);
            CHECK_SAME(jvp(f, x, x).product, tensor({0}));
            CHECK_SAME(vjp(f, x, tensor({1})).product, x * 0);
        }
    }

    const Var freed = [] {
        const AutoDiff scope;
        return Var::leaf(tensor({3})) * 2;
    }();
    CHECK_SAME(value_and_grad([&](const Var& x) { return x * freed; }, tensor({1})).grad, tensor({6}));
}

TEST_CASE("the transforms refuse what would be a wrong number") {
    const Function f = curve;
    const Tensor x = f64({2, 3});
    CHECK_ERROR(ShapeError, value_and_grad(f, x), "value_and_grad: ", "one element", "(3)");
    CHECK_ERROR(ShapeError, hessian(f, x), "hessian: ", "one element");
    CHECK_ERROR(ShapeError, jvp(f, x, tensor({1})), "jvp: ", "shape of x");
    CHECK_ERROR(ShapeError, vjp(f, x, x), "vjp: ", "output");
    CHECK_ERROR(ShapeError,
                jacobian(
                    +[](const Var& y) { return y; }, Tensor::ones({1, 1, 1, 1, 1})),
                "8 axes");
    CHECK_ERROR(DTypeError, jacobian(f, x.dtype(I32)), "jacobian: ", "floats");
    CHECK_ERROR(Error, jacobian(f, Tensor()), "jacobian: ", "undefined");
    CHECK_ERROR(Error,
                jacobian(
                    +[](const Var&) { return Var(); }, x),
                "undefined Var");
    CHECK_ERROR(Error,
                jacobian(
                    +[](const Var& y) { return Var(jacobian(curve, y)); }, x),
                "grad(y, {x}, true)");
    CHECK_SAME(jacobian(
                   +[](const Var& y) { return grad(rosenbrock(y), {y}, true)[0]; }, x),
               hessian(rosenbrock, x));

    const Var w = Var::leaf(x), unused = Var::leaf(x);
    const auto like_a_model = [&](const List<Var>& xs) { return (xs[0] * w.sin()).sum(); };
    CHECK_ERROR(Error, value_and_grad(like_a_model, {x, w}), "value_and_grad: ", "argument 1",
                "grad(loss, parameters)");
    CHECK_SAME(value_and_grad(like_a_model, {w, unused}).grad[1], x * 0);
    CHECK_SAME(value_and_grad(like_a_model, {x, w.value()}).grad[1], x * 0);

    const Function off_the_tape = [](const Var& y) {
        return custom_op("opaque", {y}, y.value().square(), [](const Var& upstream, const List<Var>& in, const Var&) {
            return upstream.value() * in[0].value() * 2;
        });
    };
    CHECK_SAME(jacobian(off_the_tape, tensor(3.0)), tensor(6.0));
    CHECK_ERROR(Error, hessian(off_the_tape, tensor(3.0)), "opaque", "cannot be differentiated");
    CHECK_ERROR(Error, jvp(off_the_tape, tensor(3.0), tensor(1.0)), "opaque", "cannot be differentiated");
}

TEST_CASE("a transform refuses zeros that come from a gradient without create_graph") {
    bool create_graph = false;
    const auto slope = [&](const Var& x) { return grad(x.pow(3).sum(), {x}, create_graph)[0]; };
    const Tensor x = tensor({1, 2});
    CHECK_ERROR(Error, jacobian(slope, x), "jacobian", "create_graph");
    CHECK_ERROR(Error, jvp(slope, x, x), "jvp", "create_graph");
    create_graph = true;
    CHECK_SAME(jacobian(slope, x), tensor({{6, 0}, {0, 12}}));
}

/// One closure type for all checkpoints, which keeps the compile time down.
using Body = std::function<Var(const Var&)>;
Var maybe_checkpoint(bool is_on, const Body& f, const Var& x) { return is_on ? checkpoint(f, x) : f(x); }

/// Captures a leaf, a result of that leaf, and its own input; one checkpoint stands in another.
Var tangled(bool is_on, const Var& x, const Var& w) {
    const Var h = (w * x).sin();
    const Var input = x * h;
    const Body inner = [=](const Var& a) { return (a * w + h).tanh() * input; };
    const Body outer = [=](const Var& a) {
        const Var b = maybe_checkpoint(is_on, inner, a * w);
        return b * h + grad(b.sum(), {a}, true)[0];
    };
    return maybe_checkpoint(is_on, outer, input.clone()) * h;
}

TEST_CASE("checkpoint sends gradients to its inputs and to all that it captures, once") {
    Inputs inputs;
    const Var a = Var::leaf(inputs.reals({3}));
    const Var w = Var::leaf(inputs.reals({3}));
    const List<Var> expected = grad(tangled(false, a, w).sum(), {a, w});
    const Var loss = tangled(true, a, w).sum();
    CHECK_CLOSE(grad(loss, {w})[0], expected[1], 1e-14);
    CHECK(!w.has_grad());
    for (const int times : {1, 2}) {
        loss.backward(times == 1);
        CHECK_CLOSE(a.grad(), expected[0] * times, 1e-14);
        CHECK_CLOSE(w.grad(), expected[1] * times, 1e-14);
    }
    CHECK_DERIVATIVES(tangled(true, x, y), a, w);

    const auto product = [](const Var& p, const Var& q) { return p * q; };
    CHECK_SAME(grad(checkpoint(product, a, a).sum(), {a})[0], a * 2);
    CHECK_SAME(grad(checkpoint(product, {a.value(), w}).sum(), {w})[0], a);
    CHECK_SAME(grad(checkpoint([&] { return w * 3; }).sum(), {w})[0], tensor({3, 3, 3}));
    CHECK_SAME(grad(maybe_checkpoint(
                        true, [](const Var& p) { return p; }, a)
                        .sum(),
                    {a})[0],
               tensor({1, 1, 1}));
    CHECK(!checkpoint(product, a.value(), w.value()).requires_grad());
    const Var empty = Var::zeros({0, 2});
    CHECK_SAME(grad(checkpoint(product, empty, empty).sum(), {empty})[0], empty);
    const NoGrad no_grad;
    CHECK(!checkpoint(product, a, w).requires_grad());
}

TEST_CASE("checkpoint keeps only its inputs, and works in an arena") {
    constexpr std::size_t bytes = 40000;
    const Var x = Var::ones({bytes / 4});
    const Body deep = [](Var y) {
        for (int i = 0; i < 20; ++i) y = y.sin();
        return y;
    };
    const std::size_t live = memory_stats().live;
    for (const bool is_on : {false, true}) {
        const Var y = maybe_checkpoint(is_on, deep, x);
        CHECK((memory_stats().live - live) / bytes == (is_on ? 1 : 20));
    }
    CHECK(memory_stats().live == live);

    std::vector<char> buffer(1 << 17);
    Arena arena(buffer.data(), buffer.size());
    release_cached_memory();
    {
        const Arena::Use use(arena);
        const Var small = Var::ones({3});
        tangled(true, small, small).sum().backward();
    }
    CHECK((arena.used() == 0 && memory_stats().cached == 0));
}

TEST_CASE("checkpoint repeats random draws, and leaves the generator where the first run left it") {
    const auto outcome = [](bool is_on) {
        Random random(7);
        const Var x = Var::zeros({32}); // so that the output does not tell one mask from another
        const Body inner = [&](const Var& a) { return nn::dropout(a, 0.5, random).take(random.permutation(32)); };
        const Body outer = [&](const Var& a) {
            const Var b = maybe_checkpoint(is_on, inner, a * random.normal({32}));
            const Tensor picks = random.categorical(Tensor::zeros({32, 4}));
            const Tensor mask = random.bernoulli(Tensor::full({32}, 0.9));
            return b * (picks + random.randint(1, 9, {32})) * mask;
        };
        const Var y = maybe_checkpoint(is_on, outer, x);
        const Tensor between = random.uniform({1});
        y.backward(Tensor::arange(0, 32));
        return concat({x.grad(), between, random.uniform({1})});
    };
    CHECK_SAME(outcome(true), outcome(false));
}

TEST_CASE("under checkpoint, layers get their gradients and update their state once") {
    const auto outcome = [](bool is_on) {
        Random random(3);
        const nn::Sequential model{nn::BatchNorm2d(2), nn::Dropout(0.5, random), nn::Linear(3, 1, random)};
        const Var x = random.normal({4, 2, 3, 3});
        for (int step = 0; step < 2; ++step) maybe_checkpoint(is_on, model, x).square().sum().backward();
        List<Tensor> all{model.at<nn::BatchNorm2d>(0).running_mean.value()};
        for (const Var& parameter : model.parameters()) all.push_back(parameter.grad().flatten());
        return concat(all);
    };
    CHECK_SAME(outcome(true), outcome(false));
}

TEST_CASE("checkpoint refuses a function that has changed, even if its output has not") {
    for (int change = 0; change < 8; ++change) {
        CAPTURE(change);
        const Var x = Var::zeros({2});
        Var w = Var::ones({2});
        const Var others[] = {Var::zeros({2}), Var::zeros({2})};
        Var h = w * 2;
        Tensor scale = tensor({1, 1});
        Tensor picks = tensor({0, 1});
        int factor = 1, position = 0, which = 0;
        Random random(0);
        bool draws = false;
        const Body inner = [&](const Var& a) {
            if (draws) static_cast<void>(random.uniform({1}));
            return (a * w * h * scale * factor).take(picks) + a[position] + others[which];
        };
        const Var loss = maybe_checkpoint(
                             true, [&](const Var& a) { return checkpoint(inner, a); }, x)
                             .sum();
        CHECK_SAME(grad(loss, {x})[0], tensor({4, 2}));
        if (change == 0) w.set_value(tensor({1, 5}));
        if (change == 1) scale *= 2;
        if (change == 2) picks = tensor({1, 1});
        if (change == 3) factor = 2;
        if (change == 4) position = 1;
        if (change == 5) which = 1;
        if (change == 6) draws = true;
        if (change == 7) h = Var();
        CHECK_ERROR(Error, loss.backward(), "checkpoint", change == 7 ? "capture it by value" : "did not repeat");
        CHECK(!x.has_grad());
    }

    Var input = Var::leaf(tensor({3}));
    const Var y = maybe_checkpoint(
        true, [](const Var& a) { return a.square(); }, input);
    input.set_value(tensor({5}));
    CHECK_SAME(grad(y, {input})[0], tensor({6}));
}

/// On zeros each of these gives the same output for a setting of 0 and of 1, but another gradient.
Var with_setting(int operation, const Var& a, int setting) {
    const Var image = a.reshape(1, 1, 4, 4);
    const Tensor picks = Tensor::zeros({4, 4}, I64);
    switch (operation) {
    case 0: return a.softmax(setting);
    case 1: return a.log_softmax(setting);
    case 2: return a.sum(setting);
    case 3: return a.max(setting);
    case 4: return a.logsumexp(setting);
    case 5: return a.cumsum(setting);
    case 6: return a.tril(setting);
    case 7: return a.pad(0, setting, 1 - setting);
    case 8: return a.gather(picks, setting);
    case 9: return a.take(picks[0], setting);
    case 10: return nabla::stack({a, a * 2, a * 3, a * 4}, setting);
    case 11: return image.avg_pool2d(1 + setting, 2);
    case 12: return image.conv2d(Tensor::ones({1, 1, 3, 3}), ConvOptions().padding(1 + setting).dilation(1 + setting));
    case 13: return nn::layer_norm(a, Tensor(), Tensor(), 1 + setting);
    case 14: return nn::attention(a, a, a, setting == 1);
    case 15: {
        const Var twice = a * 2, thrice = a * 3;
        return setting == 0 ? twice - thrice : thrice - twice;
    }
    default: return Var(Tensor::ones({4, 4})).solve_triangular(a, setting == 0 ? Triangle::Lower : Triangle::Upper);
    }
}

TEST_CASE("checkpoint refuses a function in which an axis or another setting has changed") {
    for (int operation = 0; operation < 17; ++operation) {
        CAPTURE(operation);
        const Var x = Var::zeros({4, 4});
        int setting = 0;
        const Body f = [&](const Var& a) { return with_setting(operation, a, setting); };
        const Var y = maybe_checkpoint(true, f, x);
        const Tensor weights = Inputs().whole(y.shape());
        CHECK_SAME(grad((y * weights).sum(), {x})[0], grad((f(x) * weights).sum(), {x})[0]);
        setting = 1;
        CHECK_SAME(f(x), y);
        CHECK_ERROR(Error, y.backward(weights), "checkpoint", "did not repeat");
    }
}

void check_holds(const std::string& dot, std::initializer_list<const char*> parts) {
    for (const char* const part : parts)
        report(dot.find(part) == std::string::npos ? text("no ", part, " in ", dot) : "", __FILE__, __LINE__);
}

TEST_CASE("to_dot shows operations, numbers, and the values and gradients of results that nobody holds") {
    const Var x = Var::leaf(tensor({{1, 2}, {3, 4}})).named("x");
    const Var y = ((1 - x.transpose() * 2).sum() + tensor(0.5)).square().named("y");
    CHECK(to_dot(y).find("grad") == std::string::npos);
    y.backward(true);
    check_holds(to_dot(y), {R"(n1 [label="x\nshape (2, 2)\nvalue [1, 2, 3, 4]\ngrad [62, 62, 62, 62]")",
                            R"(v3 = mul(v2, 2)\nshape (2, 2)\nvalue [2, 6, 4, 8]\ngrad [31, 31, 31, 31]")",
                            R"(v4 = sub(1, v3)\n)", R"(v6 (constant)\nvalue 0.5")", "n6 -> n7;",
                            R"(v7 = add(v5, v6)\nshape (1)\nvalue -15.5\ngrad -31")", R"(y = square(v7)\n)"});
    static_cast<void>(grad(y, {x}));
    y.backward();
    check_holds(to_dot(y), {R"(value -15.5\ngrad -62")"});

    const auto drawn_after_backward = [](bool retain_graph) {
        const Var w = Var::leaf(tensor({{1}, {2}}));
        const Var loss = (Tensor::ones({5, 2}).matmul(w * tensor({{3}, {4}})).tanh().sum() * Var::constant(tensor(2)));
        loss.backward(retain_graph);
        return to_dot(loss);
    };
    CHECK(drawn_after_backward(false) == drawn_after_backward(true));

    const Var wide = Var::leaf(f64({1e200}));
    check_holds(to_dot(wide * 1e-300 * 2), {"value 1e+200", R"-(mul(v1, 1e-300)\nshape (1)")-", "value 2e-100"});
    check_holds(to_dot(Var::ones({5}).exp()), {R"-(exp(v1)\nshape (5)")-"});
    check_holds(to_dot(nn::layer_norm(x)), {"v2 = layer_norm(x)"});
    check_holds(to_dot(nn::layer_norm(x, Tensor(), f64({1, 2}))), {"v3 = layer_norm(x, none, v2)"});
    check_holds(to_dot(tensor({1, 2}, I32)), {R"(v1 (constant)\nshape (2)\nvalue [1, 2]")"});
    CHECK_ERROR(Error, to_dot(Var()), "to_dot: ", "undefined");
}

TEST_CASE("to_dot keeps labels text, ignores the locale, and takes linear time") {
    const Var x = Var::leaf(tensor({1234.0, 0.5})).named("\"a\" \\N\n{b|c} <d> &lt; é∇\x01\xFF\\");
    const Var y = custom_op("\"];", {x}, x.value(), [](const Var& up, const List<Var>&, const Var&) { return up; });
    const std::string dot = to_dot(y);
    check_holds(dot, {R"("\"a\" \\N\n{b|c} <d> &amp;lt; é∇��\\\nshape)", R"(v2 = \"];()", "[1234, 0.5]"});
    CHECK(to_dot(x.named(std::string(100000, '&'))).size() < 2000);

    struct Grouping : std::numpunct<char> {
        char do_decimal_point() const override { return ','; }
        std::string do_grouping() const override { return "\1"; }
    };
    Var chain = Var::leaf(tensor(0.25));
    for (int i = 0; i < 60; ++i) chain = chain + chain;
    for (int i = 0; i < 50000; ++i) chain = -chain;
    const std::locale previous = std::locale::global(std::locale(std::locale::classic(), new Grouping));
    const std::string long_dot = to_dot(chain);
    std::locale::global(previous);
    CHECK(long_dot.find("value 0.25") != std::string::npos);
    CHECK(long_dot.find("n50060 -> n50061;") != std::string::npos);
}

} // namespace transforms_test
