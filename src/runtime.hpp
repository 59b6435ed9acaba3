// What this build is, what its devices have done, and how to wind it down.
#pragma once

#include "core/parallel.hpp"
#include "core/unloading.hpp"
#include "kernels/simd/dispatch.hpp"
#include "tensor/tensor.hpp"

namespace nabla {

struct BuildInfo {
    std::string_view version;
    std::string_view instruction_set;         ///< in use on this CPU: "avx2+fma", "avx512", "scalar", ...
    std::string_view product_instruction_set; ///< that of products and other costly kernels, which may be wider
    int threads;
    int devices;
    std::string_view vector_layer; ///< whose vector types the kernels use: "xsimd", "compiler" or "none"

#ifndef NABLA_NO_IO
    friend std::ostream& operator<<(std::ostream& stream, const BuildInfo& info) {
        stream << "NablaTensor " << info.version << ", " << info.instruction_set;
        if (info.product_instruction_set != info.instruction_set)
            stream << " (products: " << info.product_instruction_set << ")";
        if (info.vector_layer != "none") stream << ", " << info.vector_layer << " vectors";
        stream << ", " << info.threads << (info.threads == 1 ? " thread, " : " threads, ") << "devices: cpu";
        for (int index = 0; index + 1 < info.devices; ++index)
            stream << ", " << Device::vulkan(index) << " (" << Device::vulkan(index).name() << ")";
        return stream;
    }
#endif
};

NABLA_LAZY [[nodiscard]] BuildInfo build_info() {
    return {NABLA_VERSION,
            detail::simd_name(),
            detail::widest_name(),
            num_threads(),
            1 + detail::vulkan_device_count(),
            detail::vector_layer_name()};
}
NABLA_COMPILED_ONCE(BuildInfo build_info());

/// What a device has done since it was opened. For the CPU all are 0.
struct DeviceStats {
    std::uint64_t dispatches = 0;  ///< of a shader
    std::uint64_t submissions = 0; ///< of a batch of commands
    std::uint64_t bytes_uploaded = 0;
    std::uint64_t bytes_downloaded = 0;
    std::uint64_t fallbacks = 0; ///< operations that went through the CPU
    MemoryStats memory;          ///< the device's own

#ifndef NABLA_NO_IO
    friend std::ostream& operator<<(std::ostream& stream, const DeviceStats& stats) {
        return stream << stats.dispatches << " dispatches, " << stats.submissions << " submissions, "
                      << stats.bytes_uploaded << " bytes up, " << stats.bytes_downloaded << " bytes down, "
                      << stats.fallbacks << " fallbacks, " << stats.memory.peak << " bytes at peak";
    }
#endif
};

[[nodiscard]] inline DeviceStats device_stats([[maybe_unused]] Device device) {
#ifdef NABLA_VULKAN
    using namespace detail;
    if (!device.is_cpu()) {
        vulkan::Gpu& gpu = vulkan::Registry::get().open(Access::index(device));
        const vulkan::Segments::Usage usage = gpu.segments.usage();
        const MemoryStats memory{usage.live, usage.reserved - usage.live, usage.peak};
        return gpu.with_queue([&](const vulkan::Queue& queue) -> DeviceStats {
            return {queue.dispatches,       queue.submissions, queue.bytes_uploaded,
                    queue.bytes_downloaded, gpu.fallbacks,     memory};
        });
    }
#endif
    return {};
}

/// Returns the freed memory that the library keeps for reuse to the system. It waits for the devices.
inline void release_cached_memory() {
    detail::release_cached_of_all_heaps();
#ifdef NABLA_VULKAN
    detail::vulkan::Registry::get().release_unused();
#endif
}

/// Joins the workers, frees the caches and closes the devices that hold no tensor, as a plug-in must before it is
/// unloaded. No other thread may be using the library. Later use restarts them.
inline void shutdown() {
    detail::stop_pool();
#ifdef NABLA_VULKAN
    detail::vulkan::Registry::get().close_unused();
#endif
    release_cached_memory();
}

} // namespace nabla
