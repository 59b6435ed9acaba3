// What training needs: linear, cross_entropy and Adam, and the memory and threads that a step runs on.
#include "nablatensor.hpp"

#include "support.hpp"

#include <atomic>
#include <cfenv>
#include <thread>

#ifdef __unix__
#include <sys/wait.h>
#include <unistd.h>
#endif

using namespace support;

namespace {

std::atomic<long> system_allocations{0};
std::atomic<std::size_t> largest_granted{SIZE_MAX};

void* allocate(std::size_t bytes, std::size_t alignment = alignof(std::max_align_t)) noexcept {
    ++system_allocations;
    if (bytes > largest_granted) return nullptr;
#ifdef _WIN32
    return _aligned_malloc(bytes, alignment);
#else
    void* block = nullptr;
    return posix_memalign(&block, alignment, bytes) == 0 ? block : nullptr;
#endif
}

void deallocate(void* block) noexcept {
#ifdef _WIN32
    _aligned_free(block);
#else
    std::free(block);
#endif
}

void* or_throw(void* block) { return block ? block : throw std::bad_alloc(); }

} // namespace

// The system allocator of the whole test program, which counts, and can be told to refuse. GCC mistakes the pairs for
// mismatches if it inlines them.
#define REPLACED [[gnu::noinline]]
REPLACED void* operator new(std::size_t bytes) { return or_throw(allocate(bytes)); }
REPLACED void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept { return allocate(bytes); }
REPLACED void* operator new(std::size_t bytes, std::align_val_t to) {
    return or_throw(allocate(bytes, std::size_t(to)));
}
REPLACED void* operator new(std::size_t bytes, std::align_val_t to, const std::nothrow_t&) noexcept {
    return allocate(bytes, std::size_t(to));
}
REPLACED void operator delete(void* block) noexcept { deallocate(block); }
REPLACED void operator delete(void* block, std::size_t) noexcept { deallocate(block); }
REPLACED void operator delete(void* block, std::align_val_t) noexcept { deallocate(block); }
REPLACED void operator delete(void* block, std::size_t, std::align_val_t) noexcept { deallocate(block); }

namespace {

/// A small convolutional classifier, and a batch for it to learn by heart.
struct Trainer {
    Random random{3};
    Tensor images;
    Tensor labels;
    Var filters = Var::leaf(random.normal({4, 1, 3, 3}) * 0.3);
    Var weights = Var::leaf(random.normal({3, 36}) * 0.1);
    Var bias = Var::zeros({3});
    optim::Adam adam{{filters, weights, bias}, 0.03};

    explicit Trainer(Int batch = 6) : images(random.normal({batch, 1, 8, 8})), labels(random.randint(0, 3, {batch})) {}

    Var loss() const {
        const Var features = images.conv2d(filters).relu().max_pool2d(2).flatten(1);
        return nn::cross_entropy(nn::linear(features, weights, bias), labels);
    }

    double step() {
        adam.zero_grad();
        const Var value = loss();
        value.backward();
        adam.step();
        return value.item();
    }

    /// Copies, which share no memory with the parameters.
    std::vector<float> state(bool gradients = false) const {
        std::vector<float> all;
        for (const Var& parameter : {filters, weights, bias})
            for (const float value : (gradients ? parameter.grad() : parameter.value()).to_vector())
                all.push_back(value);
        return all;
    }
};

} // namespace

TEST_CASE("linear") {
    const Tensor w = tensor({{1, 2, 3}, {0, -1, 1}}), b = tensor({10, 20});
    CHECK_SAME(nn::linear(tensor({{1, 0, 1}, {2, 1, 0}}), w, b), tensor({{14, 21}, {14, 19}}));
    CHECK_SAME(nn::linear(tensor({1, 0, 1}), w, b), tensor({14, 21}));
    CHECK_SAME(nn::linear(tensor({{{1, 0, 1}}, {{2, 1, 0}}}, I32), w), tensor({{{4, 1}}, {{4, -1}}}));
    CHECK_SAME(nn::linear(Tensor::ones({1, 0}), Tensor::ones({2, 0}), b), tensor({{10, 20}}));
    CHECK_ERROR(ShapeError, nn::linear(b, w), "linear", "(2)", "(2, 3)");
    CHECK_ERROR(ShapeError, nn::linear(w, w, tensor({1})), "linear", "bias", "(1)");
}

TEST_CASE("cross_entropy gives PyTorch's values") {
    const Tensor logits = tensor({{1, 2, 3}, {0.5, -1, 0}}, F64), labels = tensor({2, 1}, I64);
    const Tensor soft = tensor({{0.2, 0.3, 0.5}, {1, 0, 0}}, F64);
    CHECK_CLOSE(nn::cross_entropy(logits, labels), tensor({1.2558682848905545}, F64), 1e-14);
    CHECK_CLOSE(nn::cross_entropy(logits.transpose().unsqueeze(0), tensor({{2, 1}})), tensor({1.2558683}), 1e-7);
    CHECK_CLOSE(nn::cross_entropy(logits, tensor({-100, 1})), tensor({2.1041306053367284}, F64), 1e-14);
    CHECK_CLOSE(nn::cross_entropy(logits[1], tensor(1)), tensor({2.1041306053367284}, F64), 1e-14);
    CHECK_CLOSE(nn::cross_entropy(logits, soft), tensor({0.8558682848905544}, F64), 1e-14);
    CHECK_SAME(nn::cross_entropy(tensor({{1000, 0, -inf}}), tensor({1})), tensor({1000}));
    CHECK_SAME(gradient_at(tensor({{1000, 0, -inf}}), [](const Var& x) { return nn::cross_entropy(x, tensor({1})); }),
               tensor({{1, -1, 0}}));
    CHECK_ERROR(ShapeError, nn::cross_entropy(logits, tensor({0, 3})), "cross_entropy", "label 3", "(2, 3)");
    CHECK_ERROR(ShapeError, nn::cross_entropy(logits, tensor({0, -1})), "cross_entropy", "label -1");
    CHECK_ERROR(ShapeError, nn::cross_entropy(logits, tensor({0, 1, 2})), "cross_entropy", "(2, 3)", "(3)");
    CHECK_ERROR(DTypeError, nn::cross_entropy(logits, tensor({0, 0.5})), "cross_entropy", "whole");
}

TEST_CASE("a gradient takes over the memory of an input that nobody else sees, and only then") {
    Random random(3);
    const Tensor start = random.normal({37, 43}), weights = random.normal({43, 43}),
                 labels = Tensor::arange(0, 37, I64);
    for (int rule = 0; rule < 3; ++rule) {
        CAPTURE(rule);
        Tensor expected[2];
        for (const int way : {0, 1, 2}) { // the graph is retained, the input is held, or neither
            const Var x = Var::leaf(start), w = Var::leaf(weights);
            const float *input_at = nullptr, *gradient_at = nullptr;
            Var input = custom_op("watch", {x}, start * 2, [&](const Var& upstream, const List<Var>&, const Var&) {
                gradient_at = upstream.data();
                return upstream;
            });
            input = input + 1; // the rule above keeps its output, and this one does not
            input_at = input.data();
            const Var loss = rule == 0   ? nn::linear(input, w).square().sum()
                             : rule == 1 ? nn::cross_entropy(input, labels)
                                         : nn::mse_loss(input, start);
            if (way != 1) input = Var();
            loss.backward(way == 0);
            CHECK((gradient_at == input_at) == (way == 2));
            if (way == 1) CHECK_SAME(input, start * 2 + 1);
            if (way == 0) expected[0] = x.grad();
            if (way == 0) expected[1] = w.grad();
            CHECK_SAME(x.grad(), expected[0]);
            if (rule == 0) CHECK_SAME(w.grad(), expected[1]);
        }
        if (rule == 1) CHECK_CLOSE(expected[0] * 37, (start * 2).softmax() - Tensor::eye(43).narrow(0, 0, 37), 1e-6);
    }
}

TEST_CASE("Adam takes PyTorch's steps") {
    for (const DType dtype : {F32, F64}) {
        const Tensor start = tensor({1, -2, 0.5}, dtype);
        const Var plain = Var::leaf(start), idle = Var::leaf(start);
        const Var tuned = Var::leaf(start.broadcast_to({11, 3}));
        optim::Adam first({plain, idle}, 1), second({tuned}, 0.05, 0.8, 0.9, 1e-3, 0.1);
        first.set_lr(0.1);
        for (int step = 0; step < 5; ++step) {
            first.zero_grad();
            second.zero_grad();
            ((plain * plain * plain).sum() + (tuned * tuned * tuned).sum()).backward();
            first.step();
            second.step();
        }
        const double tolerance = dtype == F32 ? 1e-6 : 1e-14;
        CHECK_CLOSE(plain, tensor({0.5199626042808441, -2.5022200599377262, 0.05983948656973698}, F64), tolerance);
        CHECK_CLOSE(tuned,
                    tensor({0.7537885867269609, -2.2508914345671247, 0.2606348541360524}, F64).broadcast_to({11, 3}),
                    tolerance);
        for (const Var& untouched : {idle, Var(start)}) CHECK_SAME(untouched, tensor({1, -2, 0.5}));
    }
    const Var w = Var::ones({1});
    CHECK_ERROR(Error, optim::Adam({w}, -1), "Adam", "learning rate");
    CHECK_ERROR(Error, optim::Adam({w}, 0.1, 1), "Adam", "betas");
    CHECK_ERROR(Error, optim::Adam({w, w}, 0.1), "Adam", "twice");
    CHECK_ERROR(Error, optim::Adam({w * 2}, 0.1), "Adam", "leaf");
    CHECK_ERROR(DTypeError, optim::Adam({Var::ones({1}, true, F16)}, 0.1), "Adam", "F16");
}

TEST_CASE("a network learns, and its warmed-up step asks the system for nothing") {
    release_cached_memory(); // or what earlier tests left is found idle halfway
    Trainer trainer;
    const double first = trainer.step();
    trainer.step();
    const long allocations = system_allocations;
    const std::size_t live = memory_stats().live;
    double last = first;
    for (int step = 0; step < 40; ++step) last = trainer.step();
    const long added = system_allocations - allocations;
    CHECK(added == 0);
    CHECK(memory_stats().live == live);
    CHECK(last < first / 20);
}

TEST_CASE("each kind of model trains to the same bits on any number of threads, and once warm without the system") {
    release_cached_memory();
    using Model = std::pair<nn::Sequential, Tensor>; // and its input, large enough to be shared among threads
    Model (*const models[])(Random&) = {
        [](Random& r) -> Model {
            return {{nn::Linear(200, 300, r), nn::ReLU(), nn::Dropout(0.2, r), nn::Linear(300, 5, r)},
                    r.normal({130, 200})};
        },
        [](Random& r) -> Model {
            return {{nn::Conv2d(3, 12, 3, r), nn::BatchNorm2d(12), nn::ReLU(), nn::MaxPool2d(2),
                     nn::Conv2d(12, 8, 3, r), nn::MaxPool2d(3, 2), nn::Flatten(), nn::Linear(200, 5, r)},
                    r.normal({9, 3, 30, 30})};
        },
        [](Random& r) -> Model {
            return {{nn::Embedding(20, 48, r), nn::LayerNorm(48),
                     nn::MultiheadAttention(48, 3, r, nn::MultiheadAttentionOptions().batch_first()),
                     nn::Linear(48, 160, r), nn::GELU(), nn::Flatten(), nn::Linear(70 * 160, 5, r)},
                    r.randint(0, 20, {3, 70})};
        }};
    for (const auto make : models) {
        const auto train = [&](int count) {
            const Threads threads(count);
            Random random(1);
            const auto [model, input] = make(random);
            const Tensor labels = random.randint(0, 5, {input.shape()[0]});
            optim::Adam adam(model.parameters());
            long allocations = 0;
            for (int step = 0; step < 4; ++step) {
                if (step == 2) allocations = system_allocations;
                adam.zero_grad();
                nn::cross_entropy(model(input), labels).backward();
                adam.step();
            }
            const long added = system_allocations - allocations;
            CHECK(added == 0);
            std::vector<std::vector<float>> state;
            for (const auto& entry : model.state_dict()) state.push_back(entry.second.to_vector());
            return state;
        };
        const auto alone = train(1);
        CHECK(train(2) == alone);
        CHECK(train(5) == alone);
    }
}

TEST_CASE("memory_stats follows a buffer into the cache and out") {
    release_cached_memory();
    const MemoryStats before = memory_stats();
    Tensor x = Tensor::zeros({100000});
    const std::size_t bytes = memory_stats().live - before.live;
    CHECK((bytes >= 400000 && bytes < 460000 && before.cached == 0));
    CHECK(memory_stats().peak >= before.live + bytes);
    x.close();
    CHECK((memory_stats().live == before.live && memory_stats().cached == bytes));
    release_cached_memory();
    CHECK(memory_stats().cached == 0);
}

TEST_CASE("memory that the system refuses is a MemoryError") {
    Tensor x = Tensor::ones({1000, 100});
    const Tensor shared = x;
    release_cached_memory();
    struct Refusal {
        Refusal() { largest_granted = 100000; }
        ~Refusal() { largest_granted = SIZE_MAX; }
    } const refusal;
    std::vector<detail::Block> filling; // of the room that the heap's slabs have to spare
    const auto fill = [&] {
        while (true) filling.emplace_back(300000);
    };
    CHECK_THROWS_AS(fill(), MemoryError);
    CHECK_ERROR(MemoryError, x += 1, "add", "(1000, 100)", "bytes");
    CHECK_ERROR(MemoryError, x.set({0, 0}, 5), "set", "(1000, 100)");
    CHECK_ERROR(MemoryError, x.matmul(x.transpose()), "matmul", "(1000, 100)", "(100, 1000)");
    CHECK_ERROR(MemoryError, x.to_vector(), "to_vector", "(1000, 100)");
    CHECK_ERROR(MemoryError, Tensor::zeros({Int{1} << 62, 0}).to_vector2d(), "to_vector2d");
    largest_granted = SIZE_MAX; // the comparison takes memory too
    CHECK_SAME(x, tensor(1).broadcast_to({1000, 100}));
}

TEST_CASE("training in an Arena uses nothing else, and peak() suffices at any alignment") {
    const Threads threads(3);
    Trainer on_heap(300);
    for (int step = 0; step < 3; ++step) on_heap.step();
    std::vector<char> buffer(8 << 20);
    const auto train = [&](std::size_t offset, std::size_t bytes) {
        Arena arena(buffer.data() + offset, bytes);
        const long allocations = system_allocations;
        const MemoryStats before = memory_stats();
        const Arena::Use use(arena);
        Trainer trainer(300);
        for (int step = 0; step < 3; ++step) trainer.step();
        const long added = system_allocations - allocations;
        CHECK((added == 0 && memory_stats().live == before.live));
        CHECK(trainer.state() == on_heap.state());
        return arena.peak();
    };
    const std::size_t peak = train(0, buffer.size());
    for (const std::size_t offset : {0U, 1U, 17U, 49U}) CHECK(train(offset, peak) == peak);
    CHECK_ERROR(MemoryError, train(0, peak / 2), "Arena", "bytes");
}

TEST_CASE("blocks outlive Arena::Use, return to their arena and are joined") {
    std::vector<char> buffer(64 << 10);
    Arena arena(buffer.data(), buffer.size());
    std::vector<Tensor> pieces;
    {
        const Arena::Use use(arena);
        for (int i = 0; i < 30; ++i) pieces.push_back(Tensor::full({400}, i));
        CHECK_ERROR(MemoryError, Tensor::zeros({15000}), "zeros", "Arena", "(15000)");
    }
    const std::size_t used = arena.used();
    const Tensor outside = pieces[7] + 1;
    CHECK((arena.used() == used && outside.at(0) == 8));
    for (std::size_t i = 0; i < 30; ++i) pieces[i * 7 % 30].close();
    CHECK(arena.used() == 0);
    const Arena::Use use(arena);
    Tensor whole = Tensor::zeros({15000});
#ifdef NABLA_NO_THREADS
    whole.close();
#else
    std::thread([&] { whole.close(); }).join();
#endif
    CHECK(Tensor::ones({15000}).at(-1) == 1);
}

TEST_CASE("gradients and optimizer state come from their parameter's allocator") {
    Trainer trainer, reference;
    std::vector<char> buffer(1 << 20);
    for (int step = 0; step < 2; ++step) {
        Arena arena(buffer.data(), buffer.size());
        const Arena::Use use(arena);
        trainer.step();
        trainer.bias.set_value(trainer.bias.value() * 1);
        REQUIRE(arena.used() == 0);
    }
    for (int step = 0; step < 2; ++step) reference.step();
    CHECK(trainer.state() == reference.state());
}

TEST_CASE("wherever memory runs out in a step, nothing is half done and nothing leaks") {
    Trainer reference(2);
    const std::vector<float> start = reference.state();
    reference.loss().backward();
    const std::vector<float> once = reference.state(true);
    reference.loss().backward();
    reference.adam.step();

    std::vector<char> buffer(1 << 20);
    int failures = 0;
    bool finished = false;
    for (Int room = 0; !finished; room += 64) {
        Arena arena(buffer.data(), buffer.size());
        const Arena::Use use(arena);
        Trainer trainer(2);
        trainer.loss().backward();
        // Keeps the gradients and a parameter from being updated in place, then fills all but `room` bytes.
        const Tensor held[] = {trainer.weights.grad(), trainer.weights.value()};
        detail::Block spare(room);
        std::vector<detail::Block> filling;
        for (Int bytes = 1 << 19; bytes >= 64; bytes /= 2) {
            try {
                while (true) filling.emplace_back(bytes);
            } catch (const MemoryError&) {
            }
        }
        spare = {};
        const auto fits = [&](void (*action)(Trainer&)) {
            try {
                action(trainer);
                return true;
            } catch (const MemoryError&) {
                ++failures;
                return false;
            }
        };
        const bool accumulated = fits([](Trainer& t) { t.loss().backward(); });
        CHECK((accumulated || trainer.state(true) == once));
        const bool stepped = fits([](Trainer& t) { t.adam.step(); });
        CHECK((stepped || trainer.state() == start));
        finished = accumulated && stepped;
        if (finished) CHECK(trainer.state() == reference.state());
    }
    CHECK(failures > 20);
}

TEST_CASE("threads never change the answer") {
    const auto compute = [](int count) {
        const Threads threads(count);
        Trainer trainer(700);
        trainer.step();
        trainer.step();
        const Tensor x = Random(5).normal({300, 701});
        std::vector<std::vector<float>> results{trainer.state()};
        for (const Tensor& result : {x, x.sum(), x.sum(0), x.sum(1), x.log_softmax(0), x.exp() * x[0],
                                     x.matmul(x.transpose()), x.matmul(x[0]), x.transpose()[0].matmul(x)})
            results.push_back(result.to_vector());
        return results;
    };
    const auto alone = compute(1);
    CHECK(compute(2) == alone);
    shutdown();
    CHECK(memory_stats().cached == 0);
    CHECK(compute(3) == alone);
    CHECK_ERROR(Error, set_num_threads(0), "set_num_threads");
}

#ifndef NABLA_NO_THREADS
TEST_CASE("workers round as their caller does, and callers share them") {
    const Threads threads(3);
    CHECK((build_info().threads == 3 && text(build_info()).find(build_info().instruction_set) != std::string::npos));
    const Tensor ones = Tensor::ones({1 << 20}, F64); // 32-bit NEON has only one way to round F32
    CHECK(ones.sum().item() == 0x1p20);               // starts the workers in the default mode
    std::fesetround(FE_UPWARD);
    const Tensor rounded_up = ones + 0x1p-60;
    std::fesetround(FE_TONEAREST);
    CHECK((rounded_up - 1).sum().item() == 0x1p-32);

    std::atomic<int> right{0};
    const auto work = [&] {
        for (int i = 0; i < 10; ++i) right += (ones + i).sum().item() == 0x1p20 * (i + 1);
    };
    std::thread other(work);
    work();
    other.join();
    CHECK(right == 20);
}
#endif

#if defined(__unix__) && !defined(NABLA_NO_THREADS)
TEST_CASE("a child of fork computes without its parent's workers") {
    const Threads threads(3);
    const Tensor x = Tensor::ones({256, 256});
    CHECK(x.matmul(x).at({255, 255}) == 256);
    const pid_t child = fork();
    REQUIRE(child >= 0);
    if (child == 0) {
        alarm(120); // turns a deadlock into a failure
        const bool right = x.matmul(x).sum().item() == 0x1p24;
        shutdown();
        _exit(right ? 0 : 1);
    }
    int status = -1;
    waitpid(child, &status, 0);
    CHECK(status == 0);
}
#endif
