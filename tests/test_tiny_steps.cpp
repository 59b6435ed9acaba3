// What `compile` makes of small operations, against the same operations run one by one.
#include "support.hpp"

#include <functional>
#include <random>

namespace tiny_steps_test {

using namespace support;

using Function = std::function<List<Var>(const List<Var>&)>;

void check_against_eager(const Function& f, const List<Var>& xs, double tolerance) {
    const NoGrad no_grad;
    const List<Var> actual = compile(f)(xs), expected = f(xs);
    REQUIRE(actual.size() == expected.size());
    for (std::size_t i = 0; i < actual.size(); ++i) {
        CAPTURE(i);
        CHECK(actual[i].dtype() == expected[i].dtype());
        CHECK_CLOSE(actual[i], expected[i], tolerance);
    }
}

double tolerance_of(DType dtype) { return dtype == DType::F32 ? 2e-5 : 1e-13; }

/// Makes matrices from earlier ones. The same seed gives the same operations.
class RandomProgram {
public:
    RandomProgram(unsigned seed, const List<Var>& inputs) : values(inputs), engine_(seed) {}

    Int below(Int limit) { return static_cast<Int>(engine_() % static_cast<unsigned>(limit)); }

    /// Some value, in some layout, cut or padded to these extents.
    Var any(Int rows, Int columns) {
        Var x = values[static_cast<std::size_t>(below(static_cast<Int>(values.size())))];
        if (below(3) == 0) x = x.transpose();
        if (below(8) == 0) x = x.flip(below(2));
        if (below(8) == 0) x = x.reshape(x.shape()[1], -1);
        for (const int axis : {0, 1}) {
            const Int has = x.shape()[axis], wanted = axis == 0 ? rows : columns;
            if (has > wanted) x = x.narrow(axis, below(has - wanted + 1), wanted);
            else if (has < wanted && below(2) == 0) x = x.pad(axis, 0, wanted - has, 0.25);
            else if (has < wanted)
                x = concat(std::vector<Var>(static_cast<std::size_t>(wanted / has + 1), x), axis)
                        .narrow(axis, 0, wanted);
        }
        return x;
    }

    /// With `is_exact`, only operations that must give the very bits of the eager ones. The others are continuous.
    void add_step(bool is_exact) {
        const Int extents[] = {1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 17, 24};
        const Int m = extents[below(10)], n = extents[below(14)], k = extents[below(12)];
        const Var x = any(m, n);
        const Int rows = below(4) == 0 ? 1 : m, columns = below(4) == 0 ? 1 : n;
        const Var y = any(rows, columns);
        values.push_back(is_exact || below(3) == 0 ? elementwise(x, y, below(is_exact ? 18 : 8)) : summed(x, k));
    }

    List<Var> values;

private:
    static Var elementwise(const Var& x, const Var& y, Int choice) {
        switch (choice) {
        case 0: return x + y;
        case 1: return (0.5 - x) * y;
        case 2: return x.sigmoid() - y.tanh();
        case 3: return -x.relu().square();
        case 4: return x.sin() * y.cos();
        case 5: return x.maximum(y).clamp(-0.5, 0.75);
        case 6: return x.contiguous().maximum(0.125);
        case 7: return stack({x[0], x[-1], x[0] * 2}, 1);
        case 8: return x / y;
        case 9: return x.sqrt();
        case 10: return x.atan2(y);
        case 11: return where(x.lt(y), x, 2);
        case 12: return x * y.gt(0) + x.isnan();
        case 13: return x.tril();
        case 14: return x.abs().pow(1.5);
        case 15: return x * y + where(x.eq(y), y, x * x);
        case 16: return x * x[0][0].hypot(y[0][0]) + y * x[-1][-1].hypot(2);
        default: return x.dtype(DType::F64).exp().dtype(x.dtype());
        }
    }

    Var summed(const Var& x, Int k) {
        const Int m = x.shape()[0], n = x.shape()[1], choice = below(9);
        if (choice == 0) return x.matmul(any(n, k)).tanh();
        if (choice == 1) return any(k, m).matmul(x[0].sum() * x.select(1, 0)).unsqueeze(0).tanh();
        if (choice == 2) return x.unsqueeze(1).matmul(any(n, 2).broadcast_to({m, n, 2})).squeeze(1).tanh();
        if (choice == 3) return x.mean(below(2), true);
        if (choice == 4) {
            const Var weights = any(k, n);
            return nn::linear(x, weights, any(1, k)[0]).tanh();
        }
        // Well conditioned, and with its large entries off the diagonal if it is flipped.
        const Var square = any(m, m).tanh() * 0.1 + Tensor::eye(m, x.dtype()) * 2;
        if (choice == 5) return square.flip(0).solve(x);
        if (choice == 6) return square.flip(1).inv();
        if (choice == 7) return square.solve_triangular(x, below(2) == 0 ? Triangle::Lower : Triangle::Upper);
        return square.cholesky();
    }

    std::minstd_rand engine_;
};

TEST_CASE("tiny steps: random programs give what they give eagerly") {
    for (unsigned seed = 1; seed <= 40; ++seed) {
        CAPTURE(seed);
        Random random(seed);
        const DType dtype = seed % 2 == 0 ? DType::F32 : DType::F64;
        const bool is_exact = seed / 2 % 2 == 0;
        const auto draw = [&](const Shape& shape) { return random.uniform(shape, dtype) * 2 - 1; };
        const Var weights = Var::leaf(draw({24, 17}));
        const Tensor constants = draw({5, 6});
        const auto f = [&](List<Var> xs) {
            xs.push_back(weights);
            xs.push_back(constants);
            RandomProgram program(seed, xs);
            for (int step = 0; step < 12; ++step) program.add_step(is_exact);
            List<Var> results{program.values.back()};
            for (const Var& value : program.values)
                if (program.below(2) == 0) results.push_back(value);
            return results;
        };
        check_against_eager(f, {draw({4, 4}), draw({20, 9}).transpose(), draw({1, 30})},
                            is_exact ? 0 : 5 * tolerance_of(dtype));
    }
}

TEST_CASE("tiny steps: recurrent layers and products with large steady weights") {
    Random random(1);
    for (const Int size : {1, 5, 24, 27, 64}) {
        CAPTURE(size);
        const nn::LSTMCell lstm(3, size, random, size != 5);
        const nn::GRU gru(3, size, random, nn::RNNOptions().bidirectional());
        const auto f = [&](const List<Var>& xs) {
            const nn::LSTMState state = lstm(xs[0], lstm(xs[0]));
            return List<Var>{state.h, state.c, gru(xs[0].reshape(-1, 3)).output,
                             lstm.weight_hh.matmul(state.h.reshape(-1, size)[0])};
        };
        for (const Shape& shape : {Shape(3), Shape(2, 3)}) check_against_eager(f, {random.normal(shape)}, 1e-5);
    }
}

TEST_CASE("tiny steps: gradients of a small network, and a Jacobian") {
    Random random(2);
    const auto f = [](const List<Var>& xs) {
        const auto loss = [&](const Var& w) {
            return nn::mse_loss(nn::linear(nn::linear(xs[0], w, w.select(1, 0)).tanh(), w.transpose()), xs[0]);
        };
        const auto polar = [](const Var& x) { return stack({(x[0] * x[0] + x[1] * x[1]).sqrt(), x[1].atan2(x[0])}); };
        return List<Var>{nn::mse_loss(xs[0][0][0], xs[0][1]), loss(xs[1]), grad(loss)(xs[1]), jacfwd(polar)(xs[0][0]),
                         jacrev(polar)(xs[0][1])};
    };
    check_against_eager(f, {random.normal({4, 3}), random.normal({7, 3})}, 1e-5);
}

TEST_CASE("tiny steps: a run of them is one step of the plan") {
    const auto step = compile([](const Var& a, const Var& x) { return a.matmul(a).solve(x.sin() + x[0]).sum(); });
    CHECK_SAME(step(Tensor::eye(3), Tensor::zeros({3})), Tensor::zeros({1}));
    const std::string shown = text(step);
    CHECK(shown.find("tiny_steps") != std::string::npos);
    CHECK(shown.find("tiny_steps") == shown.rfind("tiny_steps"));
}

TEST_CASE("tiny steps: infinities, overflowing sums and bad matrices") {
    const Function products = [](const List<Var>& xs) {
        return List<Var>{xs[0] * 0, xs[0].matmul(Tensor::eye(3)), xs[1].sum() * 0.5, xs[1].mean(), xs[0].sum()};
    };
    check_against_eager(products, {tensor({1.0, inf, 2.0}).f32(), tensor({3e38, 3e38, -3e38}).f32()}, 1e-6);

    const Function solve = [](const List<Var>& xs) { return List<Var>{(xs[0] * 2).solve(xs[1]) + 1}; };
    const Function factor = [](const List<Var>& xs) { return List<Var>{xs[0].cholesky() + 1}; };
    const Tensor b = Tensor::ones({2});
    CHECK_ERROR(LinalgError, compile(solve)(List<Var>{tensor({{1, 2}, {2, 4}}).f32(), b}), "solve",
                "singular: pivot 1");
    CHECK_ERROR(LinalgError, compile(solve)(List<Var>{tensor({{1.0, inf}, {2.0, 4.0}}).f32(), b}), "NaN or Inf");
    CHECK_ERROR(LinalgError, compile(factor)(List<Var>{tensor({{1, 2}, {2, 1}}).f32()}), "cholesky",
                "not positive definite");
    // The second error has more waiting for it, but the first is the one to be raised.
    const auto both = [](const Var& a) { return List<Var>{a.cholesky(), (a.inv().sin() * a).tanh()}; };
    CHECK_ERROR(LinalgError, compile(both)(Tensor::zeros({2, 2})), "cholesky");
    // Nearly singular, which is no error.
    check_against_eager(solve, {tensor({{1.0, 1.0}, {1.0, 1.0001}}).f32(), tensor({1, 2}).f32()}, 1e-6);
}

TEST_CASE("tiny steps: results are values, although their memory serves later calls") {
    const NoGrad no_grad;
    const auto twice = compile([](const Var& x) { return (x + 1) * 2; });
    const auto of = [&](int n) { return twice(Tensor::full({2, 2}, n)).value(); };
    const Tensor whole = of(0), row = of(1)[0];
    Tensor written = of(2);
    written += 1;
    for (int n = 3; n < 8; ++n) CHECK_SAME(of(n), Tensor::full({2, 2}, 2 * n + 2));
    CHECK_SAME(whole, Tensor::full({2, 2}, 2));
    CHECK_SAME(row, Tensor::full({2}, 4));
    CHECK_SAME(written, Tensor::full({2, 2}, 7));

    // A plan knows its weights by their tensors, and must see that one has been filled again.
    Var weights = Var::leaf(of(0));
    const auto layer = compile([&](const Var& x) { return x.matmul(weights); });
    for (int n = 1; n < 4; ++n) {
        weights.set_value(whole);
        weights.set_value(of(n));
        CHECK_SAME(layer(Tensor::ones({2})), Tensor::full({2}, 4 * n + 4));
    }

    alignas(64) char memory[4096];
    Arena arena(memory, sizeof memory);
    const Tensor x = Tensor::ones({2, 2});
    const Arena::Use use(arena);
    CHECK(twice(x).sum().item() == 16);
    CHECK(arena.used() == 0);
}

} // namespace tiny_steps_test
