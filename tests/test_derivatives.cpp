// grad, jacfwd and their kin: the derivatives that nest.
#include "support.hpp"

#include <functional>
#include <tuple>

namespace derivatives_test {

using namespace support;

/// One type for most functions, which keeps the compile time down.
using Function = std::function<Var(const Var&)>;
using Transform = Function (*)(const Function&);
Function forward(const Function& f) { return jacfwd(f); }
Function reverse(const Function& f) { return jacrev(f); }
Function slope(const Function& f) { return grad(f); }
Function batched(const Function& f) { return vmap(f); }
Function compiled(const Function& f) { return compile(f); }

Tensor f64(std::initializer_list<double> values) { return Tensor::from(std::vector<double>(values)); }

Var curve(const Var& x) { return stack({x[0] * x[1], x[0].sin(), x[1].square()}); }
Var rosenbrock(const Var& p) { return (1 - p[0]).square() + 100 * (p[1] - p[0].square()).square(); }

TEST_CASE("derivatives: each gives what calculus does, also under NoGrad") {
    const Var x = Var::leaf(f64({2, 3}));
    const NoGrad no_grad;
    const auto [value, gradient] = value_and_grad(rosenbrock)(x);
    CHECK_SAME(value, tensor(101.0));
    CHECK_SAME(gradient, tensor({802, -200}));
    CHECK((!value.requires_grad() && !gradient.requires_grad() && !x.has_grad()));
    CHECK_SAME(hessian(rosenbrock)(x), tensor({{3602, -800}, {-800, 200}}));
    for (const Transform jacobian_of : {forward, reverse}) {
        CHECK_CLOSE(jacobian_of(curve)(x), f64({3, 2, std::cos(2.0), 0, 0, 6}).reshape(3, 2), 1e-15);
        CHECK_SAME(jacobian_of(slope(rosenbrock))(x), hessian(rosenbrock)(x));
        CHECK(!jacobian_of(curve)(x).requires_grad());
    }
}

TEST_CASE("derivatives: by any argument, of several results, which keep their type") {
    const Tensor a = f64({1, 2}), b = f64({3, 5});
    const auto loss = [](const auto& x, const auto& y) { return (x * y.square()).sum(); };
    CHECK_SAME(grad<1>(loss)(a, b), 2 * a * b);
    CHECK_SAME(grad<1>(grad([](const List<Var>& xs) { return xs[0] * xs[1].square(); }))({a[0], b[0]}), tensor(6.0));
    const ValueAndGrad<Var> each = compile(vmap(value_and_grad<1>(loss)))(a, b);
    const List<Var> listed = each;
    CHECK_SAME(each[0].flatten(), a * b * b);
    CHECK_SAME(listed[1], 2 * a * b);

    const auto parts = [](const Var& x) { return std::tuple(x.square(), x.value(), x.square().sum()); };
    for (const auto& [of_squares, of_constant, of_sum] : {jacfwd(parts)(b), jacrev(parts)(b)}) {
        CHECK_SAME(of_squares, (2 * b).diag());
        CHECK_SAME(of_constant, Tensor::zeros({2, 2}));
        CHECK_SAME(of_sum.flatten(), 2 * b);
    }
    CHECK_ERROR(Error, grad<2>(loss)(a, b), "grad: ", "argument 2");
    CHECK_ERROR(ShapeError, slope(curve)(a), "grad: ", "one element");
    CHECK_ERROR(DTypeError, forward(curve)(a.dtype(I32)), "jacfwd: ", "floats");
}

TEST_CASE("derivatives: nested ones do not confuse their perturbations") {
    for (const Transform outer : {slope, forward, reverse}) {
        for (const Transform inner : {slope, forward, reverse}) {
            const Function f = [&](const Var& x) { return x * inner([&](const Var& y) { return x + y; })(x); };
            const Function g = [&](const Var& x) { return x * inner([&](const Var& y) { return x * y * y; })(x); };
            CHECK_SAME(outer(f)(tensor(5.0)), tensor(1.0));
            CHECK_SAME(outer(g)(tensor(5.0)), tensor(150.0));
            CHECK_SAME(compiled(batched(outer(g)))(f64({1, 2})), tensor({6, 24}));
        }
    }
}

Function layer(const Var& w) {
    return [w](const Var& x) { return w.matmul(x).softmax(); };
}

TEST_CASE("derivatives: backward goes through them, and they record nothing that nobody can want") {
    Inputs inputs;
    const Var a = Var::leaf(inputs.reals({3})), w = Var::leaf(inputs.reals({3, 3}));
    CHECK_DERIVATIVES(forward(layer(y))(x), a, w);
    CHECK_DERIVATIVES(reverse(layer(y))(x), a, w);
    CHECK_DERIVATIVES(slope([&](const Var& v) { return layer(y)(v)[0]; })(x), a, w);
    CHECK(forward(layer(w))(a.value()).requires_grad());
    CHECK(!forward(layer(w.value()))(a.value()).requires_grad());
    CHECK(!slope(slope([](const Var& x) { return x.sin(); }))(tensor(1.0)).requires_grad());
}

Tensor times() { return Tensor::linspace(0, 1, 700, F64); }
Var fit(const Var& p) { return p[0] * (-p[1] * times()).exp() + p[2] - p[0]; }

TEST_CASE("derivatives: tall and wide Jacobians, with few directions and with many") {
    const Tensor t = times(), p = f64({2, 3, 5});
    const Tensor decay = (-3 * t).exp(), expected = stack({decay - 1, -2 * t * decay, t.ones_like()}, 1);
    CHECK_CLOSE(forward(fit)(p), expected, 1e-15);
    CHECK_CLOSE(compiled(forward(fit))(p), expected, 1e-15);
    CHECK_CLOSE(reverse(fit)(p), expected, 1e-15);
    CHECK_CLOSE(jacobian(fit, p), expected, 1e-15);
    CHECK_DERIVATIVES(forward(fit)(x).sum(0), p);
    const Function weighted = [&](const Var& x) { return (x * t).sum(); };
    CHECK_SAME(forward(weighted)(t).flatten(), t);
}

TEST_CASE("derivatives: an infinite slope stays in its own column or row, in a small problem as in a large one") {
    const Tensor p = f64({0, 1, 2});
    for (const Int length : {2, 3000, 100000}) {
        const Tensor t = Tensor::ones({length}, F64);
        const Function sum = [&](const Var& x) { return x[0].sqrt() * t + x[1] * t + x[2]; };
        const Function mixed = [&](const Var& x) { return stack({x[1], x[2], x[0].sqrt()}).exp().sum() * t; };
        CHECK_SAME(forward(sum)(p)[1], f64({inf, 1, 1}));
        CHECK_CLOSE(forward(mixed)(p)[1], f64({inf, std::exp(1.0), std::exp(2.0)}), 1e-15);
    }
    const Function pair = [](const Var& x) { return stack({x[0].sqrt(), x[0] + x[1]}); };
    CHECK_SAME(compiled(reverse(pair))(p), f64({inf, 0, 0, 1, 1, 0}).reshape(2, 3));
    const Function deep = [](const Var& x) { return x * Tensor::ones({1, 1, 1, 1, 1, 1, 1, 5}); };
    CHECK_SAME(jacobian(deep, p[0]).flatten(), Tensor::ones({5}));
}

TEST_CASE("derivatives: many directions go in chunks, so they fit an arena that all at once would not") {
    constexpr int directions = 72, width = 1 << 15;
    const Tensor x = Tensor::ones({directions}), scales = Tensor::ones({width});
    const Function f = [&](const Var& a) { return (a.sum() * scales * a[0]).mean(); };
    std::vector<char> buffer(directions * width * sizeof(float));
    Arena arena(buffer.data(), buffer.size());
    const Arena::Use use(arena);
    for (const Function& g : {forward(f), compiled(forward(f))})
        CHECK_SAME(g(x).flatten(), x + Tensor::eye(1, directions)[0] * directions);
}

TEST_CASE("derivatives: the two-argument forms work under vmap and compile, and refuse to be differentiated") {
    const Tensor points = f64({2, 3, -1, 0.5}).reshape(2, 2);
    const Function all = [](const Var& x) -> Var {
        const auto tall = [](const Var& a) { return concat({curve(a), a * a[0]}); };
        return concat({jacobian(tall, x).flatten(), hessian(rosenbrock, x).flatten(), jvp(curve, x, x).product,
                       value_and_grad(rosenbrock, x).grad});
    };
    CHECK_CLOSE(compiled(batched(all))(points), stack({all(points[0]), all(points[1])}), 1e-15);
    CHECK_ERROR(Error, forward(all)(points[0]), "jacobian: ", "constant");
}

TEST_CASE("derivatives: a function's random draws are made once, also in a checkpoint") {
    const Tensor x = Tensor::ones({16});
    Random random(0);
    const Function drop = [&](const Var& a) { return nn::dropout(a, 0.5, random); };
    const Function kept = [&](const Var& a) { return checkpoint(drop, a); };
    const Tensor expected = drop(x).value().diag();
    for (const Function& g : {forward(drop), forward(kept), reverse(kept), compiled(forward(kept)),
                              forward(compiled(drop)), reverse(compiled(drop))}) {
        random = Random(0);
        CHECK_SAME(g(x), expected);
    }
}

TEST_CASE("derivatives: forward mode has no NaN from a branch that is not taken, and refuses degenerate points") {
    const Function root = [](const Var& x) { return where(x > 0, x.sqrt(), 0); };
    CHECK_SAME(forward(root)(f64({4, -1})), tensor({{0.25, 0.0}, {0.0, 0.0}}));
    const Function of_eigh = [](const Var& x) {
        const auto [values, vectors] = x.eigh();
        return (vectors * values.exp()).matmul(vectors.transpose()).softmax();
    };
    CHECK_ERROR(LinalgError, forward(of_eigh)(Tensor::eye(2, F64)), "repeated");
    CHECK_ERROR(LinalgError, compiled(forward(of_eigh))(Tensor::eye(2, F64)), "repeated");
}

using Rule = std::function<List<Var>(const Var&, const List<Var>&, const Var&)>;

/// Its rule uses the operation itself.
Var own_exp(const Var& x) {
    const Rule rule = [](const Var& up, const List<Var>& in, const Var&) { return List<Var>{up * own_exp(in[0])}; };
    return custom_op("own_exp", {x}, x.value().exp(), rule);
}

/// The rule captures a mask, has a shared input, and is no derivative, so nothing else can give its numbers.
Var gated(const Var& x, const Var& w) {
    const Tensor mask = x > 0;
    const Rule rule = [mask](const Var& up, const List<Var>& in, const Var& y) {
        return List<Var>{where(!mask, up * in[1], 3 * up * y), up * in[0].square()};
    };
    return custom_op("gated", {x, w}, (x * w).value(), rule);
}

/// The rule comes after a first use, and captures the value of its own output.
Var rounded(const Var& x) {
    const Var y = (x * 3).round(), twice = y * 2;
    y.set_grad_fn(Rule([value = y.value()](const Var& up, const List<Var>& in, const Var&) {
        return List<Var>{up * (value + 1) * in[0]};
    }));
    return twice + y;
}

/// The result, its gradients by `x` and `w`, and theirs.
Tensor outcome(const Function& f, const Var& x, const Var& w) {
    const Var y = f(x);
    const List<Var> first = grad(y.square().sum(), {x, w}, true);
    const List<Var> second = grad((first[0] * x).sum() + first[1].square().sum(), {x, w});
    return concat({y.flatten(), first[0].flatten(), first[1], second[0].flatten(), second[1]}).value();
}

TEST_CASE("derivatives: a user's rule, and a checkpoint, hold under every transform") {
    const Var x = Var::leaf(f64({0.5, -1, 0.25, -0.75, 1, 0.4}).reshape(3, 2)), w = Var::leaf(f64({0.5, -0.3}));
    const Function inner = [&](const Var& a) { return own_exp(gated(a, w)); };
    for (const Function& f : std::initializer_list<Function>{inner, [&](const Var& a) { return rounded(a * w); },
                                                             [&](const Var& a) { return checkpoint(inner, a); }}) {
        const Tensor expected = outcome(f, x, w);
        const Function around = [&](const Var& a) { return checkpoint(batched(f), a); };
        for (const Function& g : {batched(f), compiled(f), compiled(batched(batched(f))), around}) {
            const Function in_shape = [&](const Var& a) { return g(a.unsqueeze(0))[0]; };
            CHECK_CLOSE(outcome(in_shape, x, w), expected, 1e-13);
        }
        const Function rows = [&](const Var& a) {
            List<Var> all;
            for (const Var& y : f(a).flatten().unbind()) all.push_back(grad(y, {a}, true)[0]);
            return stack(all).reshape(3, 2, 3, 2);
        };
        for (const Function& g :
             {forward(f), reverse(f), compiled(forward(f)), forward(batched(f)), forward(compiled(f)), reverse(around)})
            CHECK_CLOSE(outcome(g, x, w), outcome(rows, x, w), 1e-12);
    }
}

TEST_CASE("derivatives: a rule that cannot be traced or differentiated is an error only where it must be") {
    const auto square_with = [](const Rule& rule) -> Function {
        return [rule](const Var& x) { return custom_op("mine", {x}, x.value().square(), rule); };
    };
    const Function reads = square_with([](const Var& up, const List<Var>& in, const Var&) {
        return List<Var>{up.sum().item() == 0 ? up : up * in[0] * 2};
    });
    const Tensor many = Tensor::arange(0, 6, F64);
    const Var x = Var::leaf(tensor({3}, F64));
    CHECK_SAME(jacobian([&](const Var& a) { return checkpoint(reads, a) * many; }, x).flatten(), many * 6);
    CHECK_SAME(slope(reads)(x), tensor({6}));
    CHECK_SAME(batched(reads)(many), many * many);
    CHECK_SAME(compiled([&](const Var& a) { return reads(a).detach() * a; })(x), tensor({27}));
    CHECK_ERROR(Error, batched(reads)(x), "custom rule", "cannot be read");

    const Function opaque = square_with(
        [](const Var& up, const List<Var>& in, const Var&) { return List<Var>{up.value() * in[0].value() * 2}; });
    for (const Function& g : {slope(opaque), reverse(opaque), batched(slope(opaque)), slope(batched(opaque))}) {
        const Var gradient = g(x);
        CHECK_SAME(gradient.flatten(), tensor({6}));
        CHECK_ERROR(Error, gradient.backward(), "mine", "cannot be differentiated");
    }
    CHECK_ERROR(Error, forward(opaque)(x), "mine", "cannot be differentiated");

    const Function clips =
        square_with([](const Var& up, const List<Var>&, const Var&) { return List<Var>{up.clamp(-2, 2)}; });
    const Function guards = square_with(
        [](const Var& up, const List<Var>& in, const Var&) { return List<Var>{where(up.eq(0), 0, up * in[0] * 2)}; });
    CHECK_SAME(reverse([&](const Var& a) { return clips(a) * many; })(x).flatten(), many.clamp(-2, 2));
    CHECK_ERROR(Error, forward(clips)(x), "jacfwd: ", "not linear", "jacrev");
    const Function through_matrix = [&](const Var& a) { return guards(a).reshape(1, 1).matrix_exp().log()[0]; };
    CHECK_CLOSE(forward(through_matrix)(x), tensor({{6}}), 1e-13);

    Function higher = batched(own_exp);
    for (int order = 1; order <= 4; ++order) CHECK_CLOSE((higher = slope(higher))(x), x.exp(), 1e-14);
    CHECK_ERROR(Error, slope(higher)(x), "own_exp", "too deep");
}

} // namespace derivatives_test
