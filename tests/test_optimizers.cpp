// The optimizers against PyTorch's (tools/optimizer_references.py), their saved state, and gradient clipping.
#include "nablatensor.hpp"

#include "support.hpp"

#include <atomic>

#ifdef NABLA_SEPARATE
namespace nabla::detail {
extern std::atomic<int> chosen_thread_count; // which the header declares only to the compiled library
}
#endif

namespace test_optimizers {

using namespace support;

struct Valley {
    Var matrix;
    Var vector;

    explicit Valley(const Tensor& x)
        : matrix(Var::leaf(x.narrow(0, 0, 9).reshape(3, 3).clone())), vector(Var::leaf(x.narrow(0, 9, 2))) {}
    explicit Valley(DType dtype = F64) : Valley(Tensor::arange(0, 11, F64).sin().dtype(dtype)) {}

    List<Var> parameters() const { return {matrix, vector}; }
    Var joined() const { return concat({matrix.flatten(), vector}); }

    Var loss() const {
        const Var x = joined(), front = x.narrow(0, 0, 10);
        return ((x.narrow(0, 1, 10) - front.square()).square() * 5 + (front - 1).square()).sum();
    }

    template <class Optimizer>
    void step(Optimizer& optimizer) const {
        if constexpr (std::is_same_v<Optimizer, optim::LBFGS>) {
            optimizer.step([this] { return loss(); });
        } else {
            optimizer.zero_grad();
            loss().backward();
            optimizer.step();
        }
    }
};

template <class Optimizer>
using Make = Optimizer (*)(const List<Var>&);

/// Twenty steps match PyTorch's, and the same bits come of resuming from a state that was taken on the way.
template <class Optimizer>
void check_steps(const char* name, Make<Optimizer> make, double tolerance = 1e-13) {
    INFO(text(name));
    const Tensor expected = load_safetensors("tests/data/optimizers.safetensors").at(name);
    for (const DType dtype : {F64, F32}) {
        const Valley valley(dtype);
        Optimizer optimizer = make(valley.parameters());
        std::vector<Tensor> rows{valley.joined().value()};
        std::vector<TensorMap> states;
        for (int step = 0; step < 20; ++step) {
            if (step == 10) optimizer.set_lr(optimizer.lr() / 2);
            states.push_back(step == 0 || step == 12 ? optimizer.state_dict("optimizer.") : TensorMap());
            valley.step(optimizer);
            rows.push_back(valley.joined().value());
        }
        // A line search turns rounding into other decisions.
        if (dtype == F64 || !std::is_same_v<Optimizer, optim::LBFGS>)
            CHECK_CLOSE(nabla::stack(List<Tensor>(rows)).narrow(0, 1, 20), expected, dtype == F64 ? tolerance : 1e-5);
        for (const std::size_t first : {0U, 12U}) {
            const Valley resumed(rows[first]);
            Optimizer second(resumed.parameters()); // the settings come with the state
            TensorMap file{{"model.weight", tensor(1)}};
            file.merge(states[first]);
            second.load_state_dict(file, "optimizer.");
            for (int step = 0; step < 4; ++step) resumed.step(second);
            CHECK_SAME(resumed.joined(), rows[first + 4]);
        }
    }
}

#define CHECK_STEPS(name, Kind, tolerance, ...)                                                                        \
    check_steps<optim::Kind>(                                                                                          \
        name, [](const List<Var>& p) { return optim::Kind(__VA_ARGS__); }, tolerance)

TEST_CASE("twenty steps of each optimizer are PyTorch's, and can be resumed bit for bit") {
    CHECK_STEPS("sgd", SGD, 1e-13, p, 0.01);
    CHECK_STEPS("sgd dampened", SGD, 1e-13, p, 0.01, 0.9, 0.3, 0.1);
    CHECK_STEPS("sgd nesterov", SGD, 1e-13, p, 0.005, 0.8, 0, 0.1, true);
    CHECK_STEPS("adam", Adam, 1e-13, p);
    CHECK_STEPS("adam tuned", Adam, 1e-13, p, 0.05, 0.8, 0.9, 1e-3, 0.1);
    CHECK_STEPS("adamw", AdamW, 1e-13, p);
    CHECK_STEPS("adamw tuned", AdamW, 1e-13, p, 0.05, 0.8, 0.9, 1e-3, 0.3);
    CHECK_STEPS("rmsprop", RMSprop, 1e-13, p);
    CHECK_STEPS("rmsprop momentum", RMSprop, 1e-13, p, 0.003, 0.9, 1e-3, 0.1, 0.8);
    CHECK_STEPS("rmsprop centered", RMSprop, 1e-13, p, 0.01, 0.9, 1e-3, 0.1, 0, true);
    CHECK_STEPS("rmsprop both", RMSprop, 1e-13, p, 0.003, 0.9, 1e-3, 0.1, 0.8, true);
    CHECK_STEPS("lbfgs", LBFGS, 1e-8, p);
    CHECK_STEPS("lbfgs forgetful", LBFGS, 1e-8, p, 1, 2, 25, 1e-7, 1e-9, 3);
    CHECK_STEPS("lbfgs timid", LBFGS, 1e-8, p, 0.002, 1, 25);
    CHECK_STEPS("lbfgs bold", LBFGS, 1e-8, p, 30, 1, 25);
    CHECK_STEPS("lbfgs hurried", LBFGS, 1e-8, p, 1, 2, 3);
}

#undef CHECK_STEPS

TEST_CASE("a bad optimizer state is refused whole") {
    const Valley valley, twin;
    optim::AdamW adam(valley.parameters(), 0.1), reference(twin.parameters(), 0.1);
    TensorMap good = adam.state_dict();
    good["lr"] = tensor(0.5);
    valley.step(adam);
    twin.step(reference);
    const auto with = [](TensorMap map, const char* name, const Tensor& value) {
        map[name] = value;
        return map;
    };
    TensorMap wrong = with(with(good, "state.1.exp_avg", tensor({1, 2, 3})), "extra", tensor(1));
    wrong.erase("state.0.step");
    CHECK_ERROR(ShapeError, adam.load_state_dict(wrong), "load_state_dict", "missing: state.0.step",
                "unexpected: extra", "misshapen: state.1.exp_avg is (3) for (2)");
    CHECK_ERROR(Error, adam.load_state_dict(good, "adam."), "missing: adam.lr");
    CHECK_ERROR(Error, adam.load_state_dict(with(good, "state.1.step", tensor(-1))), "state.1.step", "negative");
    CHECK_ERROR(Error, adam.load_state_dict(with(good, "lr", tensor(not_a_number))), "learning rate");
    CHECK_ERROR(Error, adam.load_state_dict(with(good, "beta2", tensor(1))), "betas");
    CHECK_ERROR(ShapeError, adam.load_state_dict(with(good, "eps", tensor({1, 2}))), "misshapen: eps");
    CHECK_ERROR(DTypeError, adam.load_state_dict(with(good, "state.1.exp_avg_sq", tensor({1, 2}, I8))), "I8");
    CHECK_ERROR(Error, optim::SGD(valley.parameters(), 0.1, 0.9).load_state_dict(good), "momentum_buffer");
    valley.step(adam);
    twin.step(reference);
    CHECK_SAME(valley.joined(), twin.joined());

    optim::LBFGS lbfgs(valley.parameters(), 1, 2, 25);
    valley.step(lbfgs);
    const TensorMap state = lbfgs.state_dict();
    CHECK_ERROR(ShapeError, optim::LBFGS({valley.vector}).load_state_dict(state), "steps is (1, 11) for (1, 2)");
    CHECK_ERROR(Error, lbfgs.load_state_dict(with(state, "steps", -state["steps"])), "curvature");
    CHECK_SAME(lbfgs.state_dict()["steps"], state["steps"]);
}

TEST_CASE("every way to update a parameter writes in place, though the loss is still alive") {
    for (int way = 0; way < 5; ++way) {
        CAPTURE(way);
        Var w = Var::leaf(tensor({{1, 2}, {3, 4}}));
        const float* const elements = w.data();
        const auto compute_loss = [&] { return (w.transpose().matmul(w) * w[0] * w.detach()).sum(); };
        const Var loss = compute_loss();
        loss.backward();
        if (way == 0) optim::SGD({w}, 0.1).step();
        if (way == 1) optim::Adam({w}, 0.1).step();
        if (way == 2) optim::LBFGS({w}, 1, 2).step([&] { return w.square().sum(); });
        if (way == 3) w.set_value(-w.grad());
        if (const NoGrad no_grad; way == 4) w -= w.grad();
        REQUIRE(w.data() == elements);
        CHECK(elements[0] < 1);
    }
}

TEST_CASE("so many parameters that they are prefetched each take their own step, if they have a gradient") {
    List<Var> parameters;
    for (int i = 0; i < 300; ++i) parameters.push_back(Var::ones({i % 7}));
    optim::SGD sgd(parameters, 1);
    for (std::size_t i = 0; i < parameters.size(); ++i)
        if (i % 3 != 0) (parameters[i] * i).sum().backward();
    sgd.step();
    sgd.zero_grad();
    for (std::size_t i = 0; i < parameters.size(); ++i) {
        CHECK_SAME(parameters[i], parameters[i].ones_like() - (i % 3 != 0 ? i : 0));
        CHECK(!parameters[i].has_grad());
    }
}

TEST_CASE("optimizers refuse bad settings") {
    const Var w = Var::ones({1});
    CHECK_ERROR(Error, optim::SGD({w}, 0.1, -1), "SGD", "momentum");
    CHECK_ERROR(Error, optim::SGD({w}, 0.1, 0.9, 0.1, 0, true), "SGD", "nesterov");
    CHECK_ERROR(Error, optim::SGD(List<Var>(), 0.1), "SGD", "no parameters");
    CHECK_ERROR(Error, optim::SGD({w}).set_lr(inf), "set_lr", "finite");
    CHECK_ERROR(Error, optim::AdamW({w}, 0.1, 0.9, 0.9, 1e-8, -1), "AdamW", "weight_decay");
    CHECK_ERROR(Error, optim::RMSprop({w}, 0.1, 1.5), "RMSprop", "alpha");
    CHECK_ERROR(Error, optim::Adam({w}).set_momentum(1), "set_momentum", "betas");
    CHECK_ERROR(Error, optim::LBFGS({w}, 1, 0), "LBFGS", "max_iter");
    CHECK_ERROR(Error, optim::LBFGS({w}, 1, 5, {}, -1), "LBFGS", "tolerances");
    CHECK_ERROR(Error, optim::LBFGS({w, w}), "LBFGS", "twice");
}

TEST_CASE("LBFGS takes every kind of closure, and leaves alone what has no gradient") {
    const Valley plain, own, number;
    const Var idle = Var::ones({2}), empty = Var::ones({0});
    const double before = plain.loss().item();
    const auto by_hand = [](const Valley& valley) {
        Var loss = valley.loss();
        loss.backward();
        return loss;
    };
    {
        const NoGrad no_grad;
        CHECK(optim::LBFGS(plain.parameters(), 1, 3).step([&] { return plain.loss(); }) == before);
    }
    optim::LBFGS(own.parameters(), 1, 3).step([&] { return by_hand(own); });
    optim::LBFGS({number.matrix, number.vector, empty, idle}, 1, 3).step([&] { return by_hand(number).item(); });
    CHECK(plain.loss().item() < before / 2);
    CHECK_SAME(own.joined(), plain.joined());
    CHECK_CLOSE(number.joined(), plain.joined(), 1e-12);
    CHECK_SAME(idle, tensor({1, 1}));
    CHECK_ERROR(Error, optim::LBFGS({idle}).step([] { return 1.0; }), "LBFGS::step", "backward()");
    CHECK_ERROR(Error, optim::LBFGS({idle}).step([&] { return idle.sum() * inf; }), "not finite");
}

TEST_CASE("LBFGS follows a module that is converted after it was made") {
    Random random(0);
    nn::Linear layer(2, 1, random);
    optim::LBFGS lbfgs(layer.parameters(), 1, 3);
    layer.f64();
    lbfgs.step([&] { return (layer(tensor({{1, 2}, {3, 5}, {0, 1}})) - 1).square().sum(); });
    const TensorMap state = lbfgs.state_dict();
    lbfgs.load_state_dict(state);
    CHECK(state["steps"].dtype() == F64);
    CHECK_SAME(lbfgs.state_dict()["steps"], state["steps"]);
}

TEST_CASE("LBFGS backs off from NaN and from a LinalgError, and is undone by any other error") {
    for (const bool factors : {false, true}) {
        const Var x = Var::leaf(tensor({{0.1}}, F64));
        int outside = 0;
        optim::LBFGS lbfgs({x}, 1, 1);
        for (int step = 0; step < 30; ++step)
            lbfgs.step([&] {
                outside += x.item() <= 0;
                return (x * 100 - (factors ? x.cholesky().log() * 2 : x.log())).sum();
            });
        CHECK(outside > 0);
        CHECK_CLOSE(x, tensor({{0.01}}, F64), 1e-7);
    }
    const Valley valley;
    optim::LBFGS lbfgs(valley.parameters());
    int calls = 0;
    const auto fails_later = [&] { return ++calls < 5 ? valley.loss() : valley.matrix + valley.vector; };
    CHECK_ERROR(ShapeError, lbfgs.step(fails_later), "add");
    CHECK_SAME(valley.joined(), Valley().joined());
    CHECK((!valley.matrix.has_grad() && lbfgs.state_dict()["last_step"].numel() == 0));
}

TEST_CASE("clip_grad_norm") {
    const Var a = Var::ones({2}), b = Var::ones({1}, true, F64), idle = Var::ones({1});
    a.backward(tensor({3, 4}));
    b.backward(tensor({12}));
    const Tensor held = a.grad();
    CHECK(optim::clip_grad_norm({a, b, idle}, 20) == 13);
    CHECK_SAME(a.grad(), held);
    CHECK(optim::clip_grad_norm({a, b, idle}, 6.5) == 13);
    CHECK_CLOSE(concat({a.grad(), b.grad()}), tensor({1.5, 2, 6}), 1e-6);
    CHECK_SAME(held, tensor({3, 4}));
    b.backward(tensor({inf}));
    CHECK(optim::clip_grad_norm({a, b}, 1) == inf);
    CHECK_CLOSE(a.grad(), tensor({1.5, 2}), 1e-6);
    a.backward(tensor({3e38, 3e38}));
    CHECK(optim::clip_grad_norm({a}, 100) > 4e38);
    CHECK_CLOSE(a.grad(), tensor({70.71068, 70.71068}), 1e-6);
    CHECK_ERROR(Error, optim::clip_grad_norm({a}, -1), "clip_grad_norm", "negative");
    CHECK_ERROR(Error, optim::clip_grad_norm({a, a}, 1), "clip_grad_norm", "twice");
}

/// In ever larger arenas, a step either fails and changes nothing, or does what it does on the heap.
template <class Optimizer>
void check_memory(Make<Optimizer> make) {
    const Valley reference;
    Optimizer on_heap = make(reference.parameters());
    std::vector<char> buffer(1 << 17);
    {
        Arena arena(buffer.data(), buffer.size());
        const Arena::Use use(arena);
        reference.step(on_heap);
        REQUIRE(arena.used() == 0);
    }
    int failures = 0;
    for (Int room = 0;; room += std::is_same_v<Optimizer, optim::LBFGS> ? 448 : 64) {
        Arena arena(buffer.data(), buffer.size());
        const Arena::Use use(arena);
        const Valley valley;
        Optimizer optimizer = make(valley.parameters());
        valley.loss().backward();
        const Tensor held = valley.vector.value();
        detail::Block spare(room);
        std::vector<detail::Block> filling;
        for (Int bytes = 1 << 16; bytes >= 64; bytes /= 2) {
            try {
                while (true) filling.emplace_back(bytes);
            } catch (const MemoryError&) {
            }
        }
        spare = detail::Block();
        try {
            if constexpr (std::is_same_v<Optimizer, optim::LBFGS>) valley.step(optimizer);
            else optimizer.step();
            break;
        } catch (const MemoryError&) {
            ++failures;
        }
        filling.clear();
        valley.step(optimizer);
        CHECK_SAME(valley.joined(), reference.joined());
    }
    CHECK(failures > 5);
}

TEST_CASE("optimizer state lives with its parameter, and a step without enough memory changes nothing") {
    check_memory<optim::SGD>([](const List<Var>& p) { return optim::SGD(p, 0.01, 0.9, 0.5); });
    check_memory<optim::LBFGS>([](const List<Var>& p) { return optim::LBFGS(p, 1, 3); });
}

#if defined(__unix__) && !defined(NABLA_NO_THREADS)
TEST_CASE("a step that cannot read the number of threads changes nothing") {
    const Threads restore(1);
    const Tensor shared = Tensor::ones({40000});
    const Var small = Var::ones({2}), large = Var::leaf(shared);
    (small.sum() + large.sum()).backward();
    optim::SGD sgd({small, large}, 0.5);
    setenv("NABLA_NUM_THREADS", "many", 1);
    detail::chosen_thread_count = 0; // as in a program that has not yet needed its threads
    CHECK_ERROR(Error, sgd.step(), "NABLA_NUM_THREADS");
    unsetenv("NABLA_NUM_THREADS");
    CHECK_SAME(small.value(), Tensor::ones({2}));
    CHECK_SAME(large.value(), shared);
}
#endif

TEST_CASE("a warmed-up step of any optimizer takes no new memory from the system") {
    const Valley valley;
    optim::SGD sgd(valley.parameters(), 1e-3, 0.9);
    optim::AdamW adam(valley.parameters());
    optim::LBFGS lbfgs(valley.parameters(), 1, 1, 1, 0, 0, 2);
    const auto held_after = [&](int steps) {
        for (int step = 0; step < steps; ++step) {
            valley.step(sgd);
            optim::clip_grad_norm(valley.parameters(), 1e-3);
            valley.step(adam);
            valley.step(lbfgs);
        }
        return memory_stats().live + memory_stats().cached;
    };
    release_cached_memory();
    const std::size_t warm = held_after(6);
    CHECK(held_after(10) == warm);
}

} // namespace test_optimizers
