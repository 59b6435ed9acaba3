// vmap on a device.
#include "device.hpp"

namespace device_vmap {

using namespace support;

TEST_CASE("vmap: per-sample gradients stay on the device, and samples of rank 0 may come from the CPU") {
    Inputs source;
    const Tensor x = source.reals({3, 2, 4}).f32(), weights = source.reals({5, 4}).f32(),
                 gain = source.reals({4}).f32();
    const Tensor labels = tensor({{0, 4}, {-100, 2}, {1, 1}}).dtype(I64), factors = tensor({0.5, 2.0, -1.0}).f32();
    const auto results_on = [&](Device device) {
        const List<Var> leaves{Var::leaf(weights.on(device)), Var::leaf(gain.on(device))};
        return vmap([&](const Var& rows, const Var& label, const Var& factor) {
            const Var loss = nn::cross_entropy(nn::linear(nn::layer_norm(rows * factor, leaves[1]), leaves[0]), label);
            List<Var> results = grad(loss, leaves);
            results.push_back(loss);
            return results;
        })(x.on(device), labels.on(device), factors);
    };
    const List<Var> actual = results_on(gpu()), expected = results_on(Device::cpu());
    for (std::size_t i = 0; i < actual.size(); ++i) CHECK_ON_DEVICE(actual[i], expected[i], 1e-4);
}

TEST_CASE("vmap and compile draw the CPU's numbers on a device, and update its running statistics") {
    const auto results_on = [](Device device) {
        Random random(3);
        const nn::Dropout dropout(0.25, random);
        nn::BatchNorm1d norm(4);
        norm.on(device);
        const auto noisy = vmap([&](const Var& x) {
            const Tensor noise = random.uniform({4}, device);
            return dropout(x + noise * random.bernoulli(x.value().sigmoid()));
        });
        const auto step = compile([&](const Var& x) { return norm(noisy(x)); });
        const Tensor x = Inputs().reals({6, 4}).f32().on(device);
        const Var first = step(x), second = step(x);
        return concat({first, second, noisy(x), norm.running_var.unsqueeze(0)});
    };
    CHECK_ON_DEVICE(results_on(gpu()), results_on(Device::cpu()), 1e-4);
}

} // namespace device_vmap
