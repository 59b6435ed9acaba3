// Threads share all that docs/api.md lets them share, and must get the results of a serial run. Built with
// ThreadSanitizer.
#include "common.hpp"

#include <atomic>
#include <deque>
#include <future>
#include <thread>

namespace soak {

constexpr int thread_count = 4;
constexpr int rounds = is_quick ? 4 : 60;

/// Four threads that start together. The heaps' shared count orders some of what they do, which could hide races from
/// the sanitizer, so in odd rounds each thread has an arena.
class Crew {
public:
    explicit Crew(int round) {
        for (int i = 0; round % 2 == 1 && i < thread_count; ++i) arenas_.emplace_back();
    }

    /// Gives `task(0)`, `task(1)` and so on.
    std::vector<Snapshot> run(const std::function<Snapshot(int)>& task) {
        std::atomic<int> waiting{thread_count};
        std::vector<std::future<Snapshot>> futures;
        futures.reserve(thread_count);
        for (int i = 0; i < thread_count; ++i)
            futures.push_back(std::async(std::launch::async, [&, i] {
                std::optional<Arena::Use> use;
                if (!arenas_.empty()) use.emplace(arenas_[detail::to_size(i)].arena);
                for (--waiting; waiting > 0;) std::this_thread::yield();
                return task(i);
            }));
        for (const auto& future : futures) future.wait();
        std::vector<Snapshot> results;
        results.reserve(thread_count);
        for (auto& future : futures) results.push_back(future.get());
        return results;
    }

private:
    struct OwnedArena {
        std::unique_ptr<char[]> buffer{new char[4 << 20]};
        Arena arena{buffer.get(), 4 << 20};
    };
    std::deque<OwnedArena> arenas_;
};

/// `Scene` is what the threads share. It has `task(thread)`, and `outcome()` for when they have finished.
template <class Scene>
void check_against_serial_run(int round_count = rounds, int round_step = 1) {
    const std::size_t live = memory_stats().live;
    std::vector<Snapshot> results;
    Snapshot outcome;
    {
        const Threads one(1);
        Scene scene;
        for (int thread = 0; thread < thread_count; ++thread) results.push_back(scene.task(thread));
        outcome = scene.outcome();
    }
    for (int round = 0; round < round_count * round_step; round += round_step) {
        const Threads several(3);
        Crew crew(round);
        Scene scene;
        CHECK((crew.run([&](int thread) { return scene.task(thread); }) == results));
        CHECK((scene.outcome() == outcome));
    }
    CHECK(memory_stats().live == live);
}

/// Sums of whole numbers do not depend on the order in which threads add them.
Tensor whole_numbers(const Shape& shape, int seed = 0) { return Random(seed).randint(-3, 4, shape).f64(); }

// Tensors

struct OneHandle {
    const Tensor x = whole_numbers({6, 6});
    const TensorMap map{{"x", x}, {"row", x[2]}};

    Snapshot task(int thread) const {
        Tensor copy = x, view = map["row"].flip(0), slice = x.transpose();
        copy += thread;
        view.set({thread}, 9);
        slice.set_slice(0, thread, x.narrow(0, 0, 1));
        Tensor raw = x;
        raw.mutable_data<double>()[thread] = 7;
        return Snapshot::of(copy, view, slice, raw, x.matmul(x).sum(0), x.to_string(), x.at({thread, 1}));
    }
    Snapshot outcome() const { return Snapshot::of(x, map); }
};

TEST_CASE("threads read one handle, and write to their copies and views") { check_against_serial_run<OneHandle>(); }

/// Whichever thread comes last owns the buffer alone, writes in place where the others have read, and frees it.
struct LastOwner {
    std::vector<Tensor> handles[thread_count];

    LastOwner() {
        for (int i = 0; i < 40; ++i) {
            const Tensor x = whole_numbers({i == 0 ? 2500 : 4, 2}, i);
            for (int thread = 0; thread < thread_count; ++thread)
                handles[thread].push_back((i + thread) % 3 == 0 ? x.narrow(0, 1, 2) : x);
        }
    }
    Snapshot task(int thread) {
        Snapshot seen;
        for (Tensor& x : handles[thread]) {
            if (thread % 2 == 0) x *= thread + 2;
            else x = std::move(x) + thread;
            seen.add(std::exchange(x, {}));
        }
        return seen;
    }
    static Snapshot outcome() { return {}; }
};

TEST_CASE("the last owner of a buffer is on any thread") { check_against_serial_run<LastOwner>(); }

// The tape

struct SharedGraph {
    const Var w = Var::leaf(whole_numbers({3, 3})), b = Var::leaf(whole_numbers({3}, 1));
    const Var hidden = (w.matmul(w) + b).relu() * 2;
    const Var repeated = checkpoint([this](const Var& x) { return x * b; }, hidden);
    const Var loss = (hidden * w + repeated).sum();

    Snapshot task(int thread) const {
        (hidden * thread + w.square()).sum().backward(true);
        loss.backward(true);
        const Var first = grad(loss, {w}, true)[0];
        const Snapshot gradients = Snapshot::of(first.value(), grad(first.square().sum(), {w, b}));
        return Snapshot::of(gradients, w.grad().numel() == 9 && hidden.has_grad(), hidden.grad_fn().name());
    }
    Snapshot outcome() const { return Snapshot::of(w, b, hidden, repeated, loss); }
};

TEST_CASE("threads differentiate one graph") { check_against_serial_run<SharedGraph>(); }

/// Rules that keep something from the forward pass.
struct SharedRules {
    const Network model{};
    const Var a = Var::leaf(definite({4, 4}));
    const Var loss = model.loss(0) + a.cholesky().sum() + a.eigh().vectors.sum() + a.solve(a.tanh()).sum();

    Snapshot task(int) const { return Snapshot::of(grad(loss, {a, model.convolution.weight})); }
    static Snapshot outcome() { return {}; }
};

TEST_CASE("threads run the same fused rules") { check_against_serial_run<SharedRules>(rounds / 2); }

/// A gradient that is read while others add to it and clear it holds a whole number of contributions.
struct ClearedGradient {
    const Var w = Var::leaf(whole_numbers({40}));

    Snapshot task(int thread) const {
        bool is_whole = true;
        for (int i = 0; i < 20; ++i) {
            if (thread == 0) w.zero_grad();
            else w.sum().backward();
            if (const Tensor seen = w.grad(); seen.defined()) is_whole &= seen.min().item() == seen.max().item();
            is_whole &= to_dot(w).find("shape (40)") != std::string::npos;
        }
        return Snapshot::of(is_whole);
    }
    Snapshot outcome() const { return Snapshot::of(w.value()); }
};

TEST_CASE("zero_grad and grad meet backward") { check_against_serial_run<ClearedGradient>(); }

/// Each thread holds a piece of one graph, and the last to finish frees the rest.
struct DyingGraph {
    const Var w = Var::leaf(whole_numbers({5}));
    Var pieces[thread_count];

    DyingGraph() {
        Var chain = w;
        for (int i = 0; i < 40; ++i) pieces[i % thread_count] = chain = i % 2 == 0 ? chain + w : chain.flip(0);
    }
    Snapshot task(int thread) {
        std::exchange(pieces[thread], {}).sum().backward(true);
        return {};
    }
    Snapshot outcome() const { return Snapshot::of(w); }
};

TEST_CASE("a graph dies on any thread") { check_against_serial_run<DyingGraph>(); }

TEST_CASE("one thread frees a graph while others go through it") {
    const Var w = Var::leaf(whole_numbers({5}));
    for (int round = 0; round < 10 * rounds; ++round) {
        const Var loss = ((w * whole_numbers({5}, 1)).square() * w).sum();
        const Tensor expected = grad(loss, {w})[0].value();
        std::future<bool> reader = std::async(std::launch::async, [&] {
            try {
                for (;;)
                    if (!allclose(grad(loss, {w})[0], expected) || to_dot(loss).empty()) return false;
            } catch (const Error& error) {
                return std::strstr(error.what(), "retain_graph") != nullptr;
            }
        });
        if (round % 2 == 1) std::this_thread::yield();
        loss.backward();
        CHECK(reader.get());
    }
}

TEST_CASE("an AutoDiff scope ends while other threads read and drop its Vars") {
    const Var w = Var::leaf(whole_numbers({5}));
    for (int round = 0; round < 10 * rounds; ++round) {
        std::vector<char> buffer(1 << 16);
        Arena arena(buffer.data(), buffer.size());
        std::future<bool> reader;
        {
            const Arena::Use use(arena);
            const AutoDiff scope;
            Var y = w + 1;
            const Var z = y.tanh();
            reader = std::async(std::launch::async, [y = std::move(y), &w]() mutable {
                const Var last = std::move(y);
                return !last.is_leaf() && !last.has_grad() && last.at({0}) == w.at({0}) + 1;
            });
            if (round % 2 == 1) std::this_thread::yield();
        }
        CHECK(reader.get());
    }
}

/// Between the steps one thread has the leaves to itself, and the graphs of the step before are still alive.
TEST_CASE("data-parallel training matches one thread") {
    const auto train = [](const std::function<void(const std::function<Snapshot(int)>&)>& run) {
        Var w = Var::leaf(whole_numbers({4, 2})), losses[thread_count];
        optim::SGD optimizer({w}, 1.0 / 64, 0.5);
        for (int step = 0; step < 4; ++step) {
            optimizer.zero_grad();
            run([&](int thread) {
                losses[thread] = whole_numbers({3, 4}, 4 * step + thread).matmul(w).square().sum();
                losses[thread].backward();
                return Snapshot();
            });
            optimizer.step();
            w.set_value(w.value().round());
        }
        return Snapshot::of(w);
    };
    const Snapshot serial = train([](const auto& task) {
        for (int thread = 0; thread < thread_count; ++thread) task(thread);
    });
    for (int round = 0; round < rounds; ++round) {
        Crew crew(round);
        CHECK((train([&](const auto& task) { crew.run(task); }) == serial));
    }
}

struct SharedModel {
    Network model;

    SharedModel() { model.eval(); }
    Snapshot task(int thread) const {
        const Var loss = model.loss(thread);
        return Snapshot::of(loss, grad(loss, model.parameters()), model.state_dict());
    }
    static Snapshot outcome() { return {}; }
};

TEST_CASE("threads share a model in eval mode") { check_against_serial_run<SharedModel>(rounds / 2); }

/// There are more shapes than traces are kept, so some threads run a trace that another has just evicted.
struct SharedFunctions {
    const Var w = Var::leaf(whole_numbers({3, 3}));
    const std::function<Var(const Var&)> mapped =
        vmap([this](const Var& x) { return x.matmul(w.cumsum(0)).cumsum(0); });
    const std::function<Var(const Var&)> compiled = compile(mapped);

    Snapshot task(int thread) const {
        Snapshot seen;
        for (int i = 0; i < 12; ++i) {
            const Tensor x = whole_numbers({i % 3 == 0 ? 2 : 1 + i + 12 * thread, 3}, thread);
            (compiled(x) + mapped(x)).sum().backward();
            const NoGrad inference;
            seen.add(compiled(x));
        }
        return seen;
    }
    Snapshot outcome() const { return Snapshot::of(w); }
};

TEST_CASE("threads share compiled and mapped functions") { check_against_serial_run<SharedFunctions>(rounds / 2); }

// Arenas

/// Threads free blocks of one arena, and take their gradients from it, while thread 0 allocates there.
struct SharedArena {
    std::vector<char> buffer = std::vector<char>(1 << 18);
    Arena arena{buffer.data(), buffer.size()};
    std::vector<Tensor> gifts[thread_count];
    Var w;

    SharedArena() {
        const Arena::Use use(arena);
        w = Var::leaf(whole_numbers({7}));
        for (int i = 0; i < 80; ++i) gifts[i % thread_count].push_back(whole_numbers({1 + i}, i));
    }
    Snapshot task(int thread) {
        std::optional<Arena::Use> use;
        if (thread == 0) use.emplace(arena);
        for (Tensor& gift : gifts[thread]) (w * std::exchange(gift, {}).sum()).sum().backward();
        return {};
    }
    Snapshot outcome() const { return Snapshot::of(w, static_cast<double>(arena.used())); }
};

TEST_CASE("an arena's blocks are freed on other threads") { check_against_serial_run<SharedArena>(); }

// The pool

/// Each of these is large enough for several workers.
Snapshot large_work(int kind) {
    const Tensor x = Random(kind).uniform({260, 260});
    if (kind == 0) return Snapshot::of((x * x).transpose().sum(0), x.max());
    if (kind == 1) return Snapshot::of(x.narrow(0, 0, is_quick ? 16 : 200).matmul(x), x.softmax().sum(1));
    if (kind == 2) {
        const Var image = Var::leaf(x.reshape(10, 10, 26, 26));
        const Var filters = Var::leaf(Random(0).uniform({is_quick ? 2 : 32, 10, 3, 3}));
        const Var y = image.conv2d(filters);
        if (!is_quick) nn::batch_norm(y, {}, {}, {}, {}, true).max_pool2d(2, 2).square().sum().backward();
        return Snapshot::of(y.sum(0), filters, image.has_grad() ? image.grad().sum(0) : Tensor());
    }
    if (is_quick) return Snapshot::of(definite({1000, 4, 4}).cholesky().sum(0));
    const Var q = Var::leaf(x.reshape(10, 260, 26));
    nn::attention(q, q, q, true).sum().backward();
    return Snapshot::of(q, definite({3000, 4, 4}).svd().s, x.qr().r, x.inv());
}

struct BusyPool {
    static Snapshot task(int thread) {
        set_num_threads(num_threads() == 1 ? 1 : 2 + 3 * thread); // the serial run stays serial
        const Snapshot result = large_work(thread);
        release_cached_memory();
        return Snapshot::of(result, memory_stats().peak > 0);
    }
    static Snapshot outcome() {
        shutdown();
        return {};
    }
};

// An arena would keep the work from the pool.
TEST_CASE("threads compete for the pool, and resize it") { check_against_serial_run<BusyPool>(rounds / 4, 2); }

TEST_CASE("the pool stops and restarts, with more workers than cores") {
    const int cores = static_cast<int>(std::thread::hardware_concurrency());
    for (int kind = 0; kind < (is_quick ? 1 : 4); ++kind) {
        const Threads one(1);
        const Snapshot serial = large_work(kind);
        for (const int workers : {2, 4 * cores + 1, 3}) {
            set_num_threads(workers);
            CHECK((large_work(kind) == serial));
            std::this_thread::sleep_for(std::chrono::milliseconds(2)); // the workers fall asleep
            CHECK((std::async(std::launch::async, large_work, kind).get() == serial));
            if (workers > 2) shutdown();
        }
    }
}

} // namespace soak
