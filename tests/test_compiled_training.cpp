// A compiled function as one node of the tape. The expected values come from the same function, not compiled.
#include "support.hpp"

#include <functional>
#include <thread>

namespace compiled_training {
using namespace support;

using Function = std::function<List<Var>(const List<Var>&)>;

Var leaf_of(const Shape& shape, std::uint64_t seed, DType dtype = F64) {
    return Var::leaf(Random(seed).normal(shape).dtype(dtype));
}

/// Takes the gradients away from the leaves.
List<Tensor> taken(const List<Var>& leaves) {
    List<Tensor> gradients;
    for (const Var& leaf : leaves) {
        gradients.push_back(leaf.grad());
        leaf.zero_grad();
    }
    return gradients;
}

/// `use(f)` runs some backward pass. It must leave the same gradients, or none, whether `f` is compiled or not.
void check_against_eager(const Function& f, const List<Var>& leaves, const std::function<void(const Function&)>& use,
                         double tolerance = 1e-12) {
    use(f);
    const List<Tensor> expected = taken(leaves);
    const Function compiled = compile(f);
    for (int call = 0; call < 2; ++call) {
        use(compiled);
        const List<Tensor> actual = taken(leaves);
        for (std::size_t i = 0; i < leaves.size(); ++i) {
            REQUIRE(actual[i].defined() == expected[i].defined());
            if (expected[i].defined()) CHECK_CLOSE(actual[i], expected[i], tolerance);
        }
    }
}

TEST_CASE("compiled node: it is one node, with the arguments and the captured leaves as parents") {
    const Var w = leaf_of({3, 3}, 1).named("w"), x = leaf_of({2, 3}, 2).named("x");
    const Var y = compile([&](const Var& a) { return (a.matmul(w).tanh() * a).sum(); })(x);
    CHECK(y.grad_fn().name() == "compiled");
    const List<GradFn> parents = y.grad_fn().parents();
    CHECK((parents.size() == 2 && parents[0] == x.grad_fn() && parents[1] == w.grad_fn()));

    y.backward(true); // the function itself is gone by now
    y.backward();
    CHECK_CLOSE(w.grad(), 2 * grad((x.matmul(w).tanh() * x).sum(), {w})[0].value(), 1e-13);
    CHECK(to_dot(y).find("compiled(x, w)") != std::string::npos);
    CHECK_ERROR(Error, y.backward(), "an earlier backward() freed the values that compiled saved");

    Var inside;
    {
        const AutoDiff scope;
        inside = compile([&](const Var& a) { return a.matmul(w).sum(); })(x);
    }
    CHECK_ERROR(Error, inside.backward(), "AutoDiff");
}

TEST_CASE("compiled node: an output without a gradient adds nothing, not even zeros") {
    const Var a = leaf_of({4}, 1), b = Var::leaf(Tensor::zeros({4}, F64)), unused = leaf_of({4}, 3);
    const Function f = [&](const List<Var>& xs) {
        const Var y = xs[0].exp() * a;
        return List<Var>{y, (xs[0] * b).sqrt(), xs[0].argmax(), xs[0], y, y.detach(), xs[1].detach() + y};
    };
    const Var x = leaf_of({4}, 2);
    for (const std::size_t i : {0U, 3U, 4U, 6U})
        check_against_eager(f, {x, a, b, unused}, [&](const Function& g) {
            const List<Var> ys = g({x, unused});
            CHECK((!ys[2].requires_grad() && !ys[5].requires_grad()));
            (ys[i].sum() + (ys[0] * ys[5]).sum()).backward();
        });
}

TEST_CASE("compiled node: hundreds of outputs, in more patterns than plans are kept") {
    const Var x = leaf_of({300}, 1);
    const Function f = [](const List<Var>& xs) { return xs[0].square().unbind(0); };
    check_against_eager(f, {x}, [&](const Function& g) {
        const List<Var> ys = g({x});
        for (std::size_t i = 299; i > 289; --i) (ys[i] * ys[i - 280]).backward(true);
    });
}

TEST_CASE("compiled node: the graph keeps the weights of its own call") {
    Var w = leaf_of({3}, 1);
    const Var x = leaf_of({3}, 2);
    const Tensor start = w.value();
    check_against_eager([&](const List<Var>& xs) { return List<Var>{(xs[0] * w).sin() * w}; }, {x, w},
                        [&](const Function& g) {
                            w.set_value(start);
                            const Var first = g({x})[0];
                            w.set_value(start * 2);
                            const Var second = g({first})[0];
                            w.set_value(start * 3);
                            second.sum().backward();
                        });
}

TEST_CASE("compiled node: borrowed memory that eager code is done with may be filled again") {
    const Var w = leaf_of({40, 400}, 1); // so wide that it pays to divide the pixels again
    const Function f = [&](const List<Var>& xs) { return List<Var>{(xs[0].f64() / 255).matmul(w).tanh()}; };
    for (const Int step : {1, 2})
        for (const bool twice : {false, true})
            check_against_eager(f, {w}, [&](const Function& g) {
                std::vector<std::uint8_t> pixels(3200, 7);
                const Tensor frame = Tensor::wrap(pixels.data(), {40, 80});
                const Var y = g({step == 1 ? frame.reshape(80, 40) : frame.slice(1, 0, 80, step)})[0].sum();
                std::fill(pixels.begin(), pixels.end(), std::uint8_t{200});
                (twice ? grad(y, {w}, true)[0].sum() : y).backward();
            });
}

TEST_CASE("compiled node: a state that is detached inside is cut off from its graph") {
    const Var w = leaf_of({3}, 1);
    const auto step = compile([&](const Var& h) { return (h.detach() * w).tanh(); });
    Var h = leaf_of({3}, 2);
    for (int i = 0; i < 3; ++i) {
        const Tensor before = h.value();
        h = step(h);
        h.sum().backward();
        CHECK_CLOSE(taken({w})[0], before * (1 - h.value().square()), 1e-12);
    }
}

TEST_CASE("compiled node: a recurrent cell in a loop, and its second and third derivatives") {
    const Var w = leaf_of({8, 5}, 1), x = leaf_of({3, 3}, 2), start = leaf_of({3, 2}, 3);
    const Function cell = [&](const List<Var>& xs) {
        const List<Var> gates = nn::linear(concat({x, xs[0]}, 1), w).chunk(4, 1);
        const Var c = gates[0].sigmoid() * xs[1] + gates[1].sigmoid() * gates[2].tanh();
        return List<Var>{gates[3].sigmoid() * c.tanh(), c};
    };
    for (const int order : {1, 2, 3})
        check_against_eager(cell, {w, x, start}, [&](const Function& g) {
            List<Var> state{start, start};
            for (int t = 0; t < 3; ++t) state = g(state);
            Var y = state[0].transpose()[1].sum();
            for (int i = 1; i < order; ++i) y = y + grad(y, {i == 1 ? start : w}, true)[0].square().sum();
            y.backward();
        });
}

TEST_CASE("compiled node: Jacobians go through it") {
    const Var w = leaf_of({6, 6}, 1), x = leaf_of({6}, 2);
    const std::function<Var(const Var&)> plain = [&](const Var&a) { return w.matmul(a.sin()).tanh(); },
                                         compiled = compile(plain);
    CHECK_CLOSE(jacrev(compiled)(x.value()), jacrev(plain)(x.value()), 1e-13);
    CHECK_CLOSE(jacfwd(compiled)(x.value()), jacfwd(plain)(x.value()), 1e-13);
    const NoGrad no_grad;
    CHECK_CLOSE(jacrev(compiled)(x), jacrev(plain)(x), 1e-13);
    CHECK_CLOSE(jacfwd(compiled)(x), jacfwd(plain)(x), 1e-13);
}

TEST_CASE("compiled node: what the backward pass computes again is what the forward pass had") {
    const Var x = leaf_of({6, 4, 9, 22}, 1, F32), scale = leaf_of({4}, 2, F32), w = leaf_of({11, 11}, 3, F32);
    const Function f = [&](const List<Var>& xs) {
        const Var planes = nn::batch_norm(xs[0], Tensor(), Tensor(), scale, scale, true).relu().max_pool2d(2, 2);
        const Var rows = nn::linear(nn::linear(nn::layer_norm(planes, w[0]), w).gelu(), w);
        return List<Var>{(rows * rows + planes).max(-1).sum() + xs[0].max_pool2d(2, 2).square().sum()};
    };
    check_against_eager(
        f, {x, scale, w}, [&](const Function& g) { g({x})[0].backward(); }, 1e-3);
}

TEST_CASE("compiled node: pooling sends a gradient to the first maximum, or to NaN, with or without a relu") {
    Tensor planes = (Random(1).normal({2, 3, 5, 37}) * 2).round();
    planes.set({1, 1, 1, 20}, not_a_number);
    const Var x = Var::leaf(planes), weights = Random(2).normal({2, 3, 2, 18});
    const Function f = [](const List<Var>& xs) {
        const Var shared = (xs[0] + 1).relu();
        return List<Var>{xs[0].relu().max_pool2d(2, 2), xs[0].max_pool2d(2, 2), shared.max_pool2d(2, 2), shared};
    };
    for (std::size_t i = 0; i < 3; ++i) {
        CHECK_SAME(compile(f)(List<Var>{x})[i], f({x})[i]);
        check_against_eager(
            f, {x}, [&](const Function& g) { (g({x})[i] * weights).sum().backward(); }, 0);
    }
    check_against_eager(
        f, {x}, [&](const Function& g) { grad(g({x})[0].square().sum(), {x}, true)[0].sum().backward(); }, 0);
}

TEST_CASE("compiled node: large steps write over nothing that somebody holds") {
    const Var w = leaf_of({128, 128}, 1, F32), x = leaf_of({64, 128}, 2, F32);
    const Function f = [&](const List<Var>& xs) {
        const Var h = nn::linear(nn::linear(xs[0], w).silu(), w * 0.1).relu();
        return List<Var>{nn::linear(h, w) * 0.01, h};
    };
    check_against_eager(
        f, {x, w},
        [&](const Function& g) {
            const Var input = x * 0.1;
            const Tensor seed = Tensor::ones({64, 128});
            const List<Var> ys = g({input});
            const Tensor h = ys[1].value().clone();
            ys[0].backward(seed, true);
            ys[0].backward(seed);
            CHECK_SAME(ys[1], h);
            CHECK_SAME(input, x * 0.1);
            CHECK_SAME(seed, seed.ones_like());
        },
        1e-3);
}

TEST_CASE("compiled node: the backward pass repeats the draws of its own call") {
    const Var w = leaf_of({4, 4}, 1), x = leaf_of({5, 4}, 2);
    Random random(0);
    const Function f = [&](const List<Var>& xs) {
        return List<Var>{nn::dropout(nn::dropout(xs[0], 0.3, random).matmul(w).tanh(), 0.3, random).matmul(w)};
    };
    for (const bool twice : {false, true})
        check_against_eager(f, {x, w}, [&](const Function& g) {
            random = Random(3);
            const Var y = g(g({x}))[0].square().sum();
            (twice ? grad(y, {x}, true)[0].sum() : y).backward();
            CHECK(y.item() != g(g({x}))[0].square().sum().item());
        });
}

TEST_CASE("compiled node: a rule of the user's is followed") {
    const Var x = leaf_of({5}, 1);
    const Function f = [](const List<Var>& xs) {
        const auto rule = [](const Var& upstream, const List<Var>& inputs, const Var&) {
            return upstream.clamp(-0.5, 0.5) * inputs[0];
        };
        const Var y = xs[0].exp();
        return List<Var>{custom_op("clipped", {y}, y.value().round(), rule).sin()};
    };
    check_against_eager(f, {x}, [&](const Function& g) { g({x})[0].square().sum().backward(); });
}

TEST_CASE("compiled node: a training step of a deep network takes less memory") {
    const Var w = leaf_of({256, 256}, 1, F32);
    const Function f = [&](const List<Var>& xs) {
        Var h = xs[0];
        for (int layer = 0; layer < 4; ++layer) h = nn::linear(nn::layer_norm(h.relu()).relu(), w);
        return List<Var>{h};
    };
    const Function compiled = compile(f);
    const auto held_by = [&](const Function& g) {
        const std::size_t before = memory_stats().live;
        const Var y = g({w.narrow(0, 0, 32)})[0];
        return memory_stats().live - before;
    };
    held_by(compiled);
    CHECK(held_by(compiled) < held_by(f) * 7 / 10);
}

#ifndef NABLA_NO_THREADS
TEST_CASE("compiled node: threads share the function and its plans") {
    const Var w = leaf_of({4, 4}, 1);
    const Function f = [&](const List<Var>& xs) { return List<Var>{xs[0].matmul(w).tanh(), xs[0].exp() * w}; };
    check_against_eager(f, {w}, [&](const Function& g) {
        const auto work = [&](std::size_t output) {
            for (int i = 0; i < 5; ++i) g({Tensor::full({4, 4}, i, F64)})[output].sum().backward();
        };
        std::thread other(work, 0);
        work(1);
        other.join();
    });
}
#endif

} // namespace compiled_training
