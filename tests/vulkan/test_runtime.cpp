// Training on a device, its memory, threads and faults.
#include "device.hpp"

#include <filesystem>
#include <thread>

namespace device_runtime {

using namespace support;
using Functions = detail::vulkan::Functions;

struct Reader : nn::Module {
    nn::Embedding words;
    nn::MultiheadAttention attention;
    nn::LSTM lstm;
    nn::Sequential head;

    explicit Reader(Random& random)
        : words(11, 8, random), attention(8, 2, random, nn::MultiheadAttentionOptions().batch_first()),
          lstm(8, 8, random), head{nn::LayerNorm(8), nn::GELU(), nn::Dropout(0.1, random), nn::Flatten(),
                                   nn::Linear(24, 3, random)} {}

    Var forward(const Var& codes) const { return head(lstm(attention(words(codes), true)).output); }
    void members(nn::Members& add) override { add("words", words)("attention", attention)("lstm", lstm)("head", head); }
};

nn::Sequential seer(Random& random) {
    return {nn::Conv2d(1, 4, 3, random), nn::ReLU(), nn::BatchNorm2d(4), nn::MaxPool2d(2), nn::Flatten(),
            nn::Linear(16, 3, random)};
}

template <class Model, class Optimizer>
double step(const Model& model, Optimizer& optimizer, const Tensor& x, Device device) {
    const Var loss = nn::cross_entropy(model.forward(x.on(device)), tensor({0, 2, 1, 2}, I64).on(device));
    optimizer.zero_grad();
    loss.backward();
    optimizer.step();
    return loss.item();
}

/// The two models come from one seed, since the dropout of a clone would have masks of its own.
template <class MakeModel, class MakeOptimizer>
void train_on_both(const MakeModel& make_model, const Tensor& x, const MakeOptimizer& make_optimizer) {
    Random first(2), second(2);
    auto here = make_model(first), there = make_model(second);
    auto ours = make_optimizer(here.parameters()), theirs = make_optimizer(there.parameters());
    for (int i = 0; i < 5; ++i) {
        if (i == 1) there.on(gpu()); // the optimizer's state must follow
        const Counted counted;
        CHECK(step(there, theirs, x, i > 0 ? gpu() : Device::cpu()) ==
              doctest::Approx(step(here, ours, x, {})).epsilon(1e-4));
        if (i < 2 || here.parameters()[0].dtype() == F64) continue;
        CHECK(counted(&DeviceStats::fallbacks) == 0);
        CHECK(counted(&DeviceStats::submissions) == 1);
        CHECK(counted(&DeviceStats::bytes_uploaded) == 4 * 8 + x.numel() * (x.dtype() == I64 ? 8 : 4));
        CHECK(counted(&DeviceStats::bytes_downloaded) == 4);
    }
    const TensorMap state = there.state_dict();
    for (const auto& [name, value] : here.state_dict()) CHECK_CLOSE(state.at(name).on({}), value, 1e-3);
}

TEST_CASE("models train as on the CPU, and a step moves only the batch and the loss") {
    Random random(1);
    const Tensor images = random.normal({4, 1, 6, 6}), codes = random.randint(0, 11, {4, 3});
    const auto adam = [](const List<Var>& all) { return optim::Adam(all, 0.01, 0.9, 0.99, 1e-4, 0.1); };
    train_on_both([](Random& own) { return Reader(own); }, codes, adam);
    train_on_both(seer, images, [](const List<Var>& all) { return optim::AdamW(all, 0.01, 0.9, 0.99, 1e-4); });
    train_on_both(seer, images, [](const List<Var>& all) { return optim::SGD(all, 0.02); });
    train_on_both(seer, images, [](const List<Var>& all) { return optim::SGD(all, 0.02, 0.9, 0.2, 0.1); });
    train_on_both(seer, images, [](const List<Var>& all) { return optim::SGD(all, 0.02, 0.9, 0, 0, true); });
    const auto doubles = [](Random& own) {
        nn::Sequential model = seer(own);
        model.f64();
        return model;
    };
    train_on_both(doubles, images.f64(), adam);
}

TEST_CASE("clipping, L-BFGS and saved state work on a device") {
    const Tensor target = tensor({3, -4}).on(gpu());
    const Var w = Var::leaf(target.zeros_like());
    const auto closure = [&] {
        w.zero_grad();
        Var loss = (w - target).square().sum();
        loss.backward();
        return loss;
    };
    closure();
    CHECK(optim::clip_grad_norm({w}, 1) == doctest::Approx(10));
    CHECK_ON_DEVICE(w.grad(), tensor({-0.6, 0.8}), 1e-6);
    optim::LBFGS({w}).step(closure);
    CHECK_ON_DEVICE(w, tensor({3, -4}), 1e-5);

    Random random(2);
    nn::Linear saved(3, 2, random), loaded(3, 2, random);
    saved.on(gpu());
    loaded.on(gpu());
    const auto path = std::filesystem::temp_directory_path() / text("nabla-", std::random_device()(), ".safetensors");
    save_safetensors(path, saved.state_dict());
    loaded.load_state_dict(load_safetensors(path));
    std::filesystem::remove(path);
    CHECK_ON_DEVICE(loaded.weight, saved.weight.on({}), 0);
}

TEST_CASE("the history of L-BFGS follows its parameters, of which some may get no gradient") {
    Random random(4);
    nn::Linear here(3, 2, random), there = nn::clone(here);
    const Tensor x = random.normal({5, 3});
    const auto descend = [&](optim::LBFGS& optimizer, const nn::Linear& model) {
        optimizer.step([&] { return nn::linear(x.on(model.weight.device()), model.weight).cos().sum(); });
    };
    optim::LBFGS ours(here.parameters(), 1, 2, 10), theirs(there.parameters(), 1, 2, 10);
    for (int i = 0; i < 3; ++i) {
        if (i == 1) there.on(gpu());
        if (i == 2) theirs.load_state_dict(ours.state_dict());
        descend(ours, here);
        descend(theirs, there);
    }
    CHECK_ON_DEVICE(there.weight, here.weight, 1e-3);
}

TEST_CASE("the other layers and transforms work on a device") {
    Random random(5);
    nn::GRU gru(3, 4, random);
    nn::Sequential head{nn::Conv1d(2, 2, 2, random), nn::AdaptiveAvgPool2d({2, 2})};
    const auto results = [&](const Tensor& x) -> List<Var> {
        const auto f = [&](const Var& a) { return nn::clone(head)(gru(a).output).sum(); };
        const Tensor one = x.sum().ones_like();
        return {value_and_grad(f, x).grad, vjp(f, x, one).product, Op::find("elu").diff({x}, x)[0],
                einsum("ij,ij,jj->i", x[0], x[1], x.flatten(0, 1).narrow(0, 0, 3))};
    };
    const Tensor x = random.normal({3, 2, 3});
    const List<Var> expected = results(x);
    gru.on(gpu());
    head.on(gpu());
    const List<Var> actual = results(x.on(gpu()));
    for (std::size_t i = 0; i < actual.size(); ++i) CHECK_ON_DEVICE(actual[i], expected[i], 1e-5);
}

TEST_CASE("device memory is flat over a thousand steps") {
    Random random(3);
    nn::Sequential model{nn::Linear(5, 6, random), nn::ReLU(), nn::Linear(6, 3, random)};
    model.on(gpu());
    optim::Adam adam(model.parameters());
    const Tensor x = random.normal({4, 5});
    MemoryStats warm;
    for (int i = 0; i < 1000; ++i) {
        step(model, adam, x, gpu());
        if (i == 3) warm = device_stats(gpu()).memory;
    }
    const MemoryStats last = device_stats(gpu()).memory;
    CHECK((last.live == warm.live && last.cached == warm.cached && last.peak == warm.peak));
}

TEST_CASE("only a read waits, and memory returns at once while work is in flight") {
    const auto live = [] { return device_stats(gpu()).memory.live; };
    Tensor x = Tensor::ones({256, 64}).on(gpu()).eval();
    const std::size_t with_x = live(), size = std::size_t{256} * 64 * 4;
    const Counted counted;
    Var total;
    {
        const AutoDiff scope;
        total = (Var::leaf(x) * 2).square().square().sum();
        CHECK(live() > with_x + size);
    }
    CHECK(live() < with_x + size);
    x.close();
    CHECK(live() < with_x);
    const Tensor in_its_place = Tensor::zeros({256, 64}).on(gpu());
    CHECK(counted(&DeviceStats::submissions) == 0);
    CHECK(total.item() == 16 * 256 * 64);
    CHECK(counted(&DeviceStats::submissions) == 1);
}

TEST_CASE("a long chain is submitted as it grows") {
    Tensor x = tensor({0, 1}).on(gpu()).eval();
    const Counted counted;
    for (int i = 0; i < 9000; ++i) x = x.flip(0) + 1;
    CHECK(counted(&DeviceStats::submissions) > 3);
    CHECK_SAME(x, tensor({9000, 9001}));
}

TEST_CASE("segments of any sizes never overlap, and join again") {
    release_cached_memory();
    const MemoryStats before = device_stats(gpu()).memory;
    Inputs in;
    std::vector<Tensor> held(40);
    for (int i = 0; i < 600; ++i) {
        const auto slot = static_cast<std::size_t>(in.integer(0, 39));
        held[slot] = tensor(slot).on(gpu()).broadcast_to({in.integer(1, Int{1} << in.integer(0, 19))}).clone();
    }
    for (std::size_t slot = 0; slot < held.size(); ++slot) CHECK(held[slot].eq(slot).all().item() == 1);
    held.clear();
    release_cached_memory();
    CHECK(device_stats(gpu()).memory.cached == before.cached);
}

TEST_CASE("a write makes the device check indices again") {
    const Tensor x = tensor({10, 20, 30}).on(gpu());
    Tensor indices = tensor({0, 2}).on(gpu());
    CHECK_SAME(x.take(indices, 0), tensor({10, 30}));
    indices += 1;
    CHECK_ERROR(ShapeError, x.take(indices, 0), "index 3 is out of range");
    CHECK_ERROR(DTypeError, x.take(indices * 0.5, 0), "whole numbers");
    CHECK_ERROR(ShapeError, nn::cross_entropy(x, tensor(3, I64).on(gpu())), "label 3");
    CHECK_ERROR(ShapeError, tensor({5}).on(gpu()).one_hot(5), "class 5");
}

TEST_CASE("two threads share a device and a leaf") {
    const Var w = Var::leaf(Tensor::ones({8, 8}).on(gpu()));
    double sums[2] = {};
    const auto work = [&](int number) {
        for (int i = 0; i < 50; ++i) {
            const Var loss = Tensor::full({1, 8}, number + 1).on(gpu()).matmul(w).sum();
            loss.backward();
            sums[number] += loss.item();
        }
    };
    std::thread other(work, 1);
    work(0);
    other.join();
    CHECK((sums[0] == 50 * 64 && sums[1] == 100 * 64));
    CHECK_ON_DEVICE(w.grad(), Tensor::full({8, 8}, 150), 0);
}

TEST_CASE("mistakes about devices are named") {
    const Tensor here = Tensor::ones({2, 2});
    Tensor there = here.on(gpu());
    CHECK(devices()[1] == Device::parse("vulkan:0"));
    CHECK_ERROR(DeviceError, Device::vulkan(99), "vulkan:99 does not exist");
    CHECK_ERROR(DeviceError, Device::vulkan(-1), "vulkan:-1 does not exist");
    CHECK_ERROR(DeviceError, here + there, "add", "on cpu and on vulkan:0", "on()");
    CHECK_ERROR(DeviceError, there.matmul(here), "matmul", "on vulkan:0 and on cpu");
    CHECK_ERROR(DeviceError, concat({there, here}), "concat");
    CHECK_ERROR(DeviceError, nn::layer_norm(there, here[0]), "layer_norm");
    CHECK_ERROR(DeviceError, nn::attention(there, there, there, here), "attention");
    CHECK_ERROR(DeviceError, there.data<float>(), "on(Device::cpu())");
    CHECK_ERROR(DeviceError, there.mutable_data<float>(), "on(Device::cpu())");
    CHECK_ON_DEVICE(tensor(2.0) * there, here * 2, 0);
}

TEST_CASE("a layer, a state or a target that was left behind is an error, not a transfer at each call") {
    Random random(6);
    Tensor here = Tensor::ones({2, 2}), there = here.on(gpu()), number = tensor(1.0);
    nn::LSTM lstm(2, 2, random);
    CHECK_ERROR(DeviceError, lstm(there), "LSTM", "on vulkan:0 and on cpu");
    CHECK_ERROR(DeviceError, nn::GRU(2, 2, random)(there), "GRU");
    CHECK_ERROR(DeviceError, nn::MultiheadAttention(2, 1, random)(there), "MultiheadAttention");
    lstm.on(gpu());
    CHECK_ERROR(DeviceError, lstm(here), "LSTM", "on cpu and on vulkan:0");
    CHECK_ERROR(DeviceError, lstm(there, {there.narrow(0, 0, 1), here.narrow(0, 0, 1)}), "LSTM");
    nn::Conv1d conv(2, 2, 1, random);
    conv.weight = conv.weight.on(gpu());
    CHECK_ERROR(DeviceError, conv(there.unsqueeze(0)), "Conv1d");

    const Op op = Op::reciprocal();
    CHECK_ERROR(DeviceError, op.into(there, here), "reciprocal");
    CHECK_ERROR(DeviceError, op.into(here, there), "reciprocal");
    CHECK_ERROR(DeviceError, op.diff({here}, there), "reciprocal");
    CHECK_ERROR(DeviceError, number += there[0][0], "add", "cannot be written to the CPU");
    const NoGrad updating;
    Var leaf = Var::leaf(there);
    CHECK_ERROR(DeviceError, leaf -= here, "sub");
    CHECK_ON_DEVICE(leaf -= number, here * 0, 0);
}

// CI runs it alone, and expects the validation layers to object.
TEST_CASE("without barriers there is a hazard" * doctest::skip()) {
    const detail::Override<PFN_vkCmdPipelineBarrier> none(connection().vk.CmdPipelineBarrier, [](auto...) {});
    (tensor({1, 2}).on(gpu()) * 2).square().eval();
}

TEST_CASE("a device that is out of memory stays usable") {
    const Tensor x = tensor({1, 2}).on(gpu());
    CHECK_ERROR(MemoryError, x.broadcast_to({Int{1} << 36, 2}) + 1, "vulkan:0 is out of memory");
    {
        const detail::Override<PFN_vkAllocateMemory> refusing(connection().vk.AllocateMemory,
                                                              [](auto...) { return VK_ERROR_OUT_OF_DEVICE_MEMORY; });
        CHECK_ERROR(MemoryError, x.broadcast_to({1 << 24, 2}) + 1, "add", "vulkan:0 is out of memory",
                    "134217728 bytes");
    }
    CHECK_SAME((x.broadcast_to({1 << 22, 2}) + 1)[-1], tensor({2, 3}));
}

/// Closes the device, so that the next use starts from nothing.
void restart() {
    REQUIRE(device_stats(gpu()).memory.live == 0);
    shutdown();
}

template <class Function>
void fail_once(Function Functions::*member) {
    restart();
    const auto work = [] { return (tensor({1, 2}).on(gpu()) * 2).to_vector(); };
    {
        const detail::Override<Function> failing(connection().vk.*member,
                                                 [](auto...) { return VK_ERROR_OUT_OF_HOST_MEMORY; });
        CHECK_ERROR(MemoryError, work(), "vulkan:0", "out of memory");
    }
    CHECK(work() == std::vector<float>{2, 4});
}

TEST_CASE("whatever the driver has no memory for can be tried again") {
    fail_once(&Functions::CreateBuffer);
    fail_once(&Functions::MapMemory);
    fail_once(&Functions::CreateFence);
    fail_once(&Functions::AllocateCommandBuffers);
    fail_once(&Functions::BeginCommandBuffer);
    fail_once(&Functions::CreatePipelineLayout);
    fail_once(&Functions::CreateComputePipelines);
    fail_once(&Functions::AllocateDescriptorSets);
}

template <class Function>
void lose_at(Function Functions::*member) {
    {
        const Tensor here = tensor({1, 2}), there = here.on(gpu()) * 2;
        {
            const detail::Override<Function> losing(connection().vk.*member,
                                                    [](auto...) { return VK_ERROR_DEVICE_LOST; });
            CHECK_ERROR(DeviceError, there.eval(), "vulkan:0 was lost");
        }
        CHECK_ERROR(DeviceError, there.to_vector(), "vulkan:0 was lost");
        CHECK_ERROR(DeviceError, here.on(gpu()), "shutdown()");
        CHECK_SAME(here * 2, tensor({2, 4}));
        shutdown(); // which must leave it open while a tensor is there
    }
    restart();
    CHECK(tensor({3}).on(gpu()).square().item() == 9);
}

TEST_CASE("a lost device is an error until it is opened again") {
    lose_at(&Functions::QueueSubmit);
    lose_at(&Functions::WaitForFences);
}

TEST_CASE("without a loader or a driver there is only the CPU") {
    restart();
    {
        const detail::Override<const char*> missing(detail::vulkan::loader_name, "libno-such-vulkan.so");
        CHECK(devices().size() == 1);
        CHECK_ERROR(DeviceError, gpu(), "libno-such-vulkan.so, is not installed");
        shutdown();
    }
    const char* const drivers = std::getenv("VK_ICD_FILENAMES");
    const std::string previous = drivers ? drivers : "";
    setenv("VK_ICD_FILENAMES", "no-such-driver.json", 1);
    CHECK(devices().size() == 1);
    CHECK_ERROR(DeviceError, gpu(), "no Vulkan driver");
    if (drivers) setenv("VK_ICD_FILENAMES", previous.c_str(), 1);
    else unsetenv("VK_ICD_FILENAMES");
    shutdown();
    CHECK(devices().size() > 1);
}

} // namespace device_runtime
