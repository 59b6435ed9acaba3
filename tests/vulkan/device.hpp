// What the tests of the Vulkan backend share. They use the first device, and fail if there is none.
#pragma once

#include "../support.hpp"

namespace support {

inline Device gpu() { return Device::vulkan(); }

inline detail::vulkan::Connection& connection() { return detail::gpu::gpu_of(gpu()).connection; }

/// Limits far below any device's, so that small tensors take the paths that only huge ones would.
class TinyLimits {
public:
    TinyLimits() : limits_(connection().limits, {2048, 3, 1024}) {}

private:
    detail::Override<detail::vulkan::Limits> limits_;
};

/// How the counters have moved since it was made.
class Counted {
public:
    std::uint64_t operator()(std::uint64_t DeviceStats::*counter) const {
        return device_stats(gpu()).*counter - before_.*counter;
    }

private:
    DeviceStats before_ = device_stats(gpu());
};

/// As `mismatch`, for a result that must be on the device, in the expected dtype.
inline std::string device_mismatch(const Var& actual, const Var& expected, double tolerance) {
    if (actual.defined() != expected.defined()) return "only one is defined";
    if (!actual.defined()) return "";
    if (actual.device() != gpu()) return text("it is on ", actual.device());
    if (actual.dtype() != expected.dtype()) return text(actual.dtype(), ", not ", expected.dtype());
    return mismatch(actual.on(Device::cpu()), expected, tolerance);
}

} // namespace support

#define CHECK_ON_DEVICE(actual, expected, tolerance)                                                                   \
    support::report(support::device_mismatch(actual, expected, tolerance), __FILE__, __LINE__)
