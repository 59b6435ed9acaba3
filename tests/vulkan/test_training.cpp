// The parts of training and decoding that keep state, and so have no row in the table of operations.
#include "device.hpp"

namespace test_device_training {

using namespace support;

TEST_CASE("each form of RMSprop takes the CPU's steps, in F32 without a fallback") {
    const Tensor start = Inputs().reals({301});
    for (int form = 0; form < 5; ++form) {
        const auto trained = [&](Device device) {
            Var w = Var::leaf(start.dtype(form < 4 ? F32 : F64).on(device));
            optim::RMSprop rmsprop({w}, 0.01, 0.9, 1e-3, 0.1, form % 2 == 0 ? 0.8 : 0, form >= 2);
            for (int step = 0; step < 4; ++step) {
                rmsprop.zero_grad();
                w.backward((w.value() * 3).cos());
                rmsprop.step();
            }
            return w;
        };
        const Counted counted;
        CHECK_ON_DEVICE(trained(gpu()), trained(Device::cpu()), 1e-5);
        CHECK((counted(&DeviceStats::fallbacks) == 0) == (form < 4));
    }
}

TEST_CASE("a cache and batches stay on the device") {
    const Tensor x = Inputs().reals({2, 5, 4}).f32(), there = x.on(gpu());
    const Counted counted;
    nn::KVCache cache(9);
    const Tensor early = cache.append(there.narrow(1, 0, 3), there.narrow(1, 0, 3)).keys;
    const auto [keys, values] = cache.append(there.narrow(1, 3, 2), there.narrow(1, 3, 2));
    CHECK_ON_DEVICE(nn::attention(there, keys, values, true), nn::attention(x, x, x, true), 1e-5);
    CHECK_ON_DEVICE(early, x.narrow(1, 0, 3), 0);
    CHECK_ERROR(DeviceError, cache.append(x.narrow(1, 0, 1), x.narrow(1, 0, 1)), "KVCache::append");

    Random random(1);
    const auto [on_device, on_cpu] = batches(2, random, there, x)[0];
    CHECK_ON_DEVICE(on_device, on_cpu, 0);
    CHECK(counted(&DeviceStats::fallbacks) == 0);
}

} // namespace test_device_training
