// Where a tensor lives.
#pragma once

#include "../core/list.hpp"
#include "../vulkan/gpu.hpp"

namespace nabla {

namespace detail {
struct Access;
}

class Device {
public:
    /// The CPU.
    Device() = default;

    static Device cpu() { return {}; }

    /// Discrete GPUs come first, then integrated ones, then drivers that run on the CPU.
    static Device vulkan(int index = 0);

    /// A discrete GPU, or else an integrated one, or else the CPU. It is never a Vulkan driver that runs on the CPU,
    /// which is far slower than the CPU's own kernels.
    static Device best();

    /// Reads "cpu", "vulkan" or "vulkan:N".
    static Device parse(std::string_view text) {
        if (text == "cpu") return cpu();
        if (text == "vulkan") return vulkan();
        constexpr std::string_view prefix = "vulkan:";
        if (text.substr(0, prefix.size()) == prefix && text.find('-') == text.npos) { // from_chars would take "-0"
            const char* const end = text.data() + text.size();
            int index = -1;
            if (std::from_chars(text.data() + prefix.size(), end, index).ptr == end && index >= 0) return vulkan(index);
        }
        detail::fail<DeviceError>("Device::parse: expected \"cpu\", \"vulkan\" or \"vulkan:N\", not \"", text, "\"");
    }

    bool is_cpu() const { return index_ < 0; }

    /// A name for people to read, such as a GPU's model. The text lasts until `shutdown()`.
    std::string_view name() const;

    friend bool operator==(const Device& a, const Device& b) { return a.index() == b.index(); }
    friend bool operator!=(const Device& a, const Device& b) { return !(a == b); }

    /// As `parse` reads it.
    friend void describe(detail::Message& message, const Device& device) {
        if (device.is_cpu()) message.add("cpu");
        else message.add("vulkan:", device.index());
    }

#ifndef NABLA_NO_IO
    friend std::ostream& operator<<(std::ostream& stream, const Device& device) {
        return detail::print(stream, device);
    }
#endif

private:
    friend struct detail::Access;

    int index() const { return index_; }

#ifdef NABLA_VULKAN
    int index_ = -1;
#else
    static constexpr int index_ = -1; // so that the compiler drops all that asks for another device
#endif
};

#ifdef NABLA_VULKAN

inline Device Device::vulkan(int index) {
    detail::vulkan::Registry::get().name(index);
    Device device;
    device.index_ = index;
    return device;
}

inline Device Device::best() { return detail::vulkan::Registry::get().has_hardware() ? vulkan() : cpu(); }

inline std::string_view Device::name() const { return is_cpu() ? "cpu" : detail::vulkan::Registry::get().name(index_); }

#else

inline Device Device::vulkan(int index) {
    detail::fail<DeviceError>("vulkan:", index, " is not available: define NABLA_VULKAN before including the header");
}

inline Device Device::best() { return cpu(); }

inline std::string_view Device::name() const { return "cpu"; }

#endif

namespace detail {

inline int vulkan_device_count() {
#ifdef NABLA_VULKAN
    return vulkan::Registry::get().count();
#else
    return 0;
#endif
}

} // namespace detail

/// The devices that this program can use, the CPU first.
[[nodiscard]] inline List<Device> devices() {
    List<Device> all{Device::cpu()};
    for (int index = 0; index < detail::vulkan_device_count(); ++index) all.push_back(Device::vulkan(index));
    return all;
}

} // namespace nabla
