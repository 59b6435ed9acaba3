// How a compiled function is kept and run: its cache, its memory, its work ahead of the calls, and its printout.
#include "support.hpp"

#include <atomic>
#include <functional>
#include <optional>
#include <thread>

namespace planning {
using namespace support;

using Function = std::function<List<Var>(const List<Var>&)>;

Tensor numbers(const Shape& shape, double seed = 1) {
    return (Tensor::arange(shape.numel(), F64) * 1.7 + seed).sin().reshape(shape);
}

bool shows(const std::string& printout, const char* part) { return printout.find(part) != std::string::npos; }

/// The results of one call must survive the next.
void check_against_eager(const Function& f, const Shape& shape) {
    const auto compiled = compile(f);
    const List<Var> x{numbers(shape)}, y{numbers(shape, 2)};
    const List<Var> of_x = compiled(x), of_y = compiled(y), expected_of_x = f(x), expected_of_y = f(y);
    REQUIRE(of_x.size() == expected_of_x.size());
    for (std::size_t i = 0; i < of_x.size(); ++i) {
        CHECK_CLOSE(of_x[i], expected_of_x[i], 1e-12);
        CHECK_CLOSE(of_y[i], expected_of_y[i], 1e-12);
    }
    CHECK_SAME(x[0], numbers(shape));
}

TEST_CASE("plan: results may be views, duplicates, inputs and constants") {
    const Var w = Var::constant(numbers({20, 20}, 5));
    const Tensor constant = numbers({3});
    check_against_eager(
        [&](const List<Var>& xs) -> List<Var> {
            const Var &x = xs[0], y = x.cumsum(0), z = y.cumsum(1);
            return {y[3], y, y, z.flip(0), z.reshape(-1), x, x.transpose(), constant, w, w.exp()[1], z.narrow(0, 2, 0)};
        },
        {20, 20});

    const auto windows = compile([](const Var& x) { return x.cumsum(0).unfold(0, 2, 1); });
    Tensor written = windows(Tensor::ones({3})).value();
    written.set({0, 1}, 9);
    CHECK_SAME(written, Tensor::from(std::vector<float>{1, 9, 2, 3}, {2, 2}));
}

TEST_CASE("plan: a step overwrites only what nothing reads after it") {
    check_against_eager(
        [](const List<Var>& xs) -> List<Var> {
            const Var a = xs[0].cumsum(0), row = a[2], b = xs[0].cumsum(1);
            Var c = a;
            c.set({2}, 7);
            c.set({3}, row);
            c.set({Slice()}, c.flip(0));
            return {c + row, b + b.transpose(), (a * a).cumsum(0)};
        },
        {20, 20});
}

TEST_CASE("plan: values of many sizes and lifetimes share the block") {
    for (const unsigned seed : {1U, 2U, 3U}) {
        check_against_eager(
            [&](const List<Var>& xs) {
                std::mt19937 choices(seed);
                List<Var> alive = std::vector<Var>(12, xs[0]);
                for (int step = 0; step < 100; ++step) {
                    const Var a = alive[choices() % 12], b = alive[choices() % 12];
                    const Var joined = concat({a, b}, 0);
                    const Int length = 1 + static_cast<Int>(choices() % 900) % joined.numel();
                    alive[choices() % 12] = joined.flip(0).narrow(0, 0, length).cumsum(0) / length;
                }
                return alive;
            },
            {500});
    }
}

TEST_CASE("plan: a chain needs two buffers, or one and its result's, and changes of parts need none") {
    const auto chain = [](const Var& x) {
        Var y = x;
        for (int i = 0; i < 10; ++i) y = y.cumsum(0);
        return y;
    };
    const auto whole = compile(chain);
    const auto summed = compile([&](const Var& x) { return chain(x).sum(); });
    const auto rows = compile([](const Var& x) {
        Var y = x.cumsum(0);
        for (int i = 0; i < 32; ++i) y.set({i}, x[31 - i]);
        return y;
    });
    const Tensor x = numbers({32, 32});
    CHECK_SAME(whole(x), chain(x));
    CHECK_CLOSE(summed(x), chain(x).sum(), 1e-12);
    CHECK_SAME(rows(x), x.flip(0));
    CHECK(whole.block_bytes() == 8192);
    CHECK(summed.block_bytes() == 2 * 8192);
    CHECK(rows.block_bytes() < 8192);
}

TEST_CASE("plan: a result may be undefined") {
    const auto f = compile([](const Var& x) { return std::pair(Var(), x * 2); });
    for (const Var& x : List<Var>{numbers({3}), Var::leaf(numbers({3}))}) {
        const auto [nothing, doubled] = f(x);
        CHECK(!nothing.defined());
        CHECK_SAME(doubled, x * 2);
    }
}

TEST_CASE("plan: a large batch goes through wide layers in parts") {
    const NoGrad inference;
    Random random(1);
    const auto check = [&](bool is_cut, const Shape& shape, const std::function<Var(const Var&)>& f) {
        const Tensor x = random.normal(shape);
        const auto compiled = compile(f);
        CHECK(allclose(compiled(x), f(x), 1e-4, 1e-4));
        CHECK_MESSAGE(shows(text(compiled), "= concat(") == is_cut, text(compiled));
    };
    const nn::MultiheadAttention attention(4, 2, random);
    const nn::Linear up(4, 1024, random), down(1024, 4, random);
    const auto feed = [&](const Var& x) { return down(up(nn::layer_norm(x)).relu()); };
    const Tensor table = random.normal({6, 1, 4});
    check(true, {6, 88, 4}, [&](const Var& x) { return feed(x + attention(x + table)).softmax(); });
    check(true, {3, 131, 4}, [&](const Var& x) { return feed(x.flip(0).reshape(-1, 4)).softmax(0); });
    check(true, {4, 88, 4}, [&](const Var& x) { return down(up(x).narrow(0, 1, 3).flip(0).tanh()); });
    check(true, {260, 4}, [&](const Var& x) { return feed(x).matmul(x.transpose()).narrow(1, 0, 1); });
    check(false, {260, 4}, [&](const Var& x) { return down(up(x).softmax(0)); });
    check(false, {260, 4}, [&](const Var& x) { return down(up(x).flip(0)); });
    check(false, {260, 1024}, [&](const Var& x) { return (x * 2).gt(1).sum(); });
    check(false, {260, 4},
          [&](const Var& x) { return down(up(x).flatten().narrow(0, 1024, 258 * 1024).reshape(-1, 1024)); });

    nn::Sequential images{nn::Conv2d(1, 16, 3, random), nn::BatchNorm2d(16), nn::ReLU(), nn::MaxPool2d(2),
                          nn::AvgPool2d(2)};
    images.eval();
    check(true, {6, 1, 58, 58}, [&](const Var& x) { return images(x); });
}

TEST_CASE("plan: part of a leaf, or of an argument that expires, is written in place") {
    Var keys = Var::constant(numbers({40, 8})), values = Var::constant(numbers({40, 8}, 2));
    const auto append = compile([&](const Var& x, const Var& at) {
        keys.set({at.value()}, x);
        values.set({at.value()}, x * 2);
        return keys + values;
    });
    const auto row = [](Int i) { return Tensor::full({1}, i, I64); };
    const Tensor x = numbers({8}, 3), held = values.value();
    const double* const memory = keys.data<double>();
    CHECK_CLOSE(append(x, row(5))[5], x * 3, 1e-15);
    CHECK_ERROR(ShapeError, append(x, row(40)), "set");
    CHECK_SAME(held, numbers({40, 8}, 2));
    CHECK_SAME(keys[5], x);
    CHECK_SAME(keys[6], numbers({40, 8})[6]);
    CHECK(keys.data<double>() == memory);
    const std::size_t live = memory_stats().live;
    {
        std::vector<char> buffer(5000); // for the sum alone
        Arena arena(buffer.data(), buffer.size());
        const Arena::Use use(arena);
        CHECK(append(x, row(7)).at({7, 0}) == doctest::Approx(3 * x.at({0})));
    }
    CHECK(memory_stats().live == live);

    const auto checked_later = compile([&](const Var& at) { return keys.set({1}, x), keys.take(at, 0); });
    CHECK_ERROR(ShapeError, checked_later(row(40)), "take");
    CHECK_SAME(keys[1], numbers({40, 8})[1]);

    const auto put =
        compile([](Var whole, const Var& other) { return whole.set({0}, other[39]), std::pair(whole, other[0] * 1); });
    Tensor whole = numbers({40, 8});
    const Tensor last = whole[39].clone(), first = whole[0].clone();
    CHECK_SAME(put(whole, held).first[0], held[39]);
    CHECK_SAME(put(std::move(whole), whole).second, first); // NOLINT(*-use-after-move, *-cplusplus.Move)
    whole = numbers({40, 8});
    const double* const before = whole.data<double>();
    const Var changed = put(std::move(whole), held).first;
    CHECK(changed.data<double>() == before);
    CHECK_SAME(changed[39], last);
}

TEST_CASE("plan: an error names its call, and the next call works") {
    const auto pick = compile([](const Var& x, const Var& at) { return x.cumsum(0).take(at, 0) * 2; });
    const Tensor x = Tensor::ones({4});
    CHECK_ERROR(ShapeError, pick(x, Tensor::full({1}, 4, I64)), "take");
    CHECK_SAME(pick(x, Tensor::full({1}, 2, I64)), Tensor::full({1}, 6));
    CHECK_ERROR(Error, pick(x, Tensor()), "compile", "undefined");
    CHECK(pick.trace_count() == 1);

    Tensor passed = x;
    const auto closing = compile([&](const Var& y) { return passed.close(), y * 2; });
    CHECK_ERROR(Error, closing(passed), "compile", "argument 0");
}

TEST_CASE("plan: work on weights is done again after every kind of change") {
    Var w = Var::leaf(numbers({8})), scale = Var::constant(numbers({8}, 3));
    int traces = 0;
    const auto f = [&](const Var& x) { return x * (w.cumsum(0) * scale).cumsum(0); };
    const auto compiled = compile([&](const Var& x) { return ++traces, f(x); });
    const Tensor x = numbers({3, 8}, 2);
    const auto check = [&] {
        const NoGrad no_grad;
        CHECK_CLOSE(compiled(x), f(x), 1e-12);
    };
    optim::SGD optimizer({w}, 0.5);
    const std::function<void()> changes[] = {
        [&] { w.set_value(w.value() + 1); },
        [&] { scale *= 2; },
        [&] {
            const NoGrad no_grad;
            scale.set({2}, -1);
        },
        [&] {
            w.sum().backward();
            optimizer.step();
        },
        [&] {
            const Tensor held = w.value();
            optimizer.step();
        },
    };
    check();
    CHECK(shows(text(compiled), "computed ahead"));
    for (const int calls : {20, 1, 1, 20}) { // weights that change at every call get another plan meanwhile
        for (const auto& change : changes) {
            change();
            for (int call = 0; call < calls; ++call) check();
        }
    }
    CHECK(traces == 1);

    const double* const before = w.data<double>();
    optimizer.step();
    CHECK(w.data<double>() == before);
}

TEST_CASE("plan: borrowed weights and large broadcasts are not kept") {
    double memory[] = {1, 2};
    const Var borrowed = Var::constant(Tensor::wrap(memory, {2})), w = Var::constant(numbers({200}));
    const auto scaled = compile([&](const Var& x) { return x * borrowed.cumsum(0); });
    CHECK_SAME(scaled(Tensor::ones({2}, F64)), Tensor::from(std::vector<double>{1, 3}));
    memory[0] = 5;
    CHECK_SAME(scaled(Tensor::ones({2}, F64)), Tensor::from(std::vector<double>{5, 7}));

    const auto outer = [&](const Var& x) { return (w.unsqueeze(1) - w).cumsum(0) * x; };
    const auto compiled = compile(outer);
    CHECK_CLOSE(compiled(w.value()), outer(w.value()), 1e-12);
    CHECK(!shows(text(compiled), "computed ahead"));
}

TEST_CASE("cache: one trace for each kind of call, and the least recently used goes") {
    int traces = 0;
    const auto compiled = compile([&](const Var& x) { return ++traces, x.reshape(-1).cumsum(0); });
    const Tensor x = numbers({2, 2});
    for (int round = 0; round < 2; ++round) {
        for (const Var& y : List<Var>{x, x.transpose(), x.f32(), x.reshape(4), Var::leaf(x)})
            CHECK_SAME(compiled(y), y.reshape(-1).cumsum(0));
        const NoGrad no_grad;
        CHECK(!compiled(Var::leaf(x)).requires_grad());
        CHECK(traces == 6);
    }
    for (int length = 1; length <= 40; ++length) {
        CHECK(compiled(Tensor::ones({length})).numel() == length);
        CHECK(compiled(x).numel() == 4);
    }
    CHECK(traces == 46);
    CHECK(compiled.trace_count() == 32);
}

TEST_CASE("cache: copies share it only if they cannot differ") {
    const Tensor x = Tensor::ones({});
    const auto doubled = compile([](const Var& y) { return y * 2; });
    const auto copy = doubled; // NOLINT(performance-unnecessary-copy-initialization)
    CHECK(copy(x).item() == 2);
    CHECK(doubled.trace_count() == 1);

    const auto counting = compile([count = 0](const Var& y) mutable { return y * ++count; });
    const auto other = counting; // NOLINT(performance-unnecessary-copy-initialization)
    CHECK(counting(x.f64()).item() == 1);
    CHECK(counting(x).item() == 2);
    CHECK(other(x).item() == 1);
}

TEST_CASE("cache: a function outlives an Arena in which it was only called, and takes only its results from it") {
    const Var w = Var::constant(numbers({600}));
    const auto f = [&](const Var& x) { return std::pair((x * w.cumsum(0)).cumsum(0).cumsum(0), x[0]); };
    const auto compiled = compile(f);
    const Tensor x = numbers({600}, 2), expected = f(x).first.value();
    for (int round = 0; round < 2; ++round) {
        std::vector<char> buffer(6000);
        Arena arena(buffer.data(), buffer.size());
        std::optional<Arena::Use> use(arena);
        const auto [sums, first] = compiled(x);
        use.reset();
        CHECK(arena.used() > 4800);
        CHECK_CLOSE(sums, expected, 1e-12);
        CHECK(first.item() == x[0].item());
    }
}

TEST_CASE("cache: a result outlives the Arena of the function") {
    const Tensor table = numbers({4, 3});
    const auto f = [&](const Var&) {
        return List<Var>{table[1], (table * 2).flip(0)[{Slice(), 1}], table.narrow(0, 0, 0)};
    };
    std::vector<char> buffer(1 << 16);
    Arena arena(buffer.data(), buffer.size());
    std::optional<Arena::Use> use(arena);
    std::optional compiled = compile(f);
    use.reset();
    const List<Var> results = (*compiled)(table);
    compiled.reset();
    CHECK(arena.used() == 0);
    for (std::size_t i = 0; i < results.size(); ++i) CHECK_SAME(results[i], f(table)[i]);
}

#ifndef NABLA_NO_THREADS
TEST_CASE("cache: threads share a function while it traces and evicts") {
    const Var w = Var::constant(numbers({50}));
    const auto f = [&](const Var& x) { return (x.unsqueeze(1) * w.cumsum(0)).cumsum(0).cumsum(1).sum(0); };
    const auto compiled = compile(f);
    std::atomic<int> wrong{0};
    std::vector<std::thread> threads;
    threads.reserve(4);
    for (int number = 0; number < 4; ++number) {
        threads.emplace_back([&, number] {
            for (int call = 0; call < 80; ++call) {
                const Tensor x = numbers({number < 2 ? 7 : 1 + call / 2}, number + call);
                wrong += mismatch(compiled(x), f(x), 1e-12).empty() ? 0 : 1;
            }
        });
    }
    for (std::thread& thread : threads) thread.join();
    CHECK(wrong == 0);
}
#endif

TEST_CASE("a compiled function prints and draws its steps") {
    const Var w = Var::constant(numbers({4})).named("a \"weight\"");
    const auto compiled = compile([&](const Var& x) { return x.cumsum(0).take(w.argmax(0), 1).cumsum(0); });
    CHECK(text(compiled) == "compiled function with 0 traces");
    CHECK(compiled(numbers({100, 4})).numel() == 100);
    const std::string printout = text(compiled), drawing = to_dot(compiled);
    for (const char* part : {"with 1 trace\n", "a \"weight\"", "ahead of the calls", "= argmax(", "result 0"})
        CHECK_MESSAGE(shows(printout, part), printout);
    for (const char* part : {"= cumsum(v0)", "F64 (100, 4)", "argument 0", "a block of "}) {
        CHECK_MESSAGE(shows(printout, part), printout);
        CHECK_MESSAGE(shows(drawing, part), drawing);
    }
    CHECK(shows(drawing, "a \\\"weight\\\""));
    CHECK(shows(drawing, " -> "));
    CHECK(!shows(drawing, "n0 "));
}

} // namespace planning
