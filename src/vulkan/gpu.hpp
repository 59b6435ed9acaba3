// The open devices. Threads may share one.
#pragma once

#include "../core/memory.hpp"
#include "queue.hpp"
#include "segments.hpp"

#ifdef NABLA_VULKAN

namespace nabla::detail::vulkan {

/// Recursive, since an error handler may call `exit` while one is held.
using Mutex = std::recursive_mutex;

inline void wait_when_thread_ends();

class Gpu : Pinned {
public:
    Connection connection;
    Segments segments;
    std::atomic<std::uint64_t> fallbacks{0};

    Gpu(const Instance& instance, int index)
        : connection(instance, index), segments(connection, *this), queue_(connection) {}

    /// Calls `function(queue)`, with the queue to itself.
    template <class Function>
    auto with_queue(const Function& function) {
        NABLA_NEEDS_LINK_ORDER("Vulkan");
        wait_when_thread_ends();
        const std::lock_guard<Mutex> guard(mutex_);
        return function(queue_);
    }

    void finish() {
        with_queue([](Queue& queue) { queue.finish(); });
    }

    Segment* allocate(Index bytes) {
        connection.require_alive();
        if (bytes > max_block_bytes)
            fail<MemoryError>("cannot allocate ", bytes, " bytes on vulkan:", connection.index);
        if (bytes > connection.limits.allocation_bytes)
            fail<MemoryError>("vulkan:", connection.index, " is out of memory: a tensor needs ", bytes,
                              " bytes, and maxMemoryAllocationSize and maxBufferSize allow ",
                              connection.limits.allocation_bytes, " in one piece");
        if (Segment* const segment = segments.take(bytes)) return segment;
        release_unused();
        if (Segment* const segment = segments.take(bytes)) return segment;
        fail<MemoryError>("vulkan:", connection.index, " is out of memory: it refused ", bytes, " bytes with ",
                          segments.usage().live, " in use");
    }

    void release_unused() {
        with_queue([this](Queue& queue) {
            if (connection.is_lost()) return;
            queue.finish();
            segments.release_unused();
        });
    }

private:
    Mutex mutex_;
    Queue queue_;
};

/// It is never destroyed, since tensors in static storage may outlive any destructor of ours.
class Registry : Pinned {
public:
    static Registry& get() {
        NABLA_NEEDS_LINK_ORDER("Vulkan");
        std::call_once(is_made_, [] {
            alignas(Registry) static char storage[sizeof(Registry)];
            only_one_ = new (storage) Registry;
        });
        return *only_one_;
    }

    int count() {
        const std::lock_guard<Mutex> guard(mutex_);
        return static_cast<int>(started().adapters.size());
    }

    bool has_hardware() {
        const std::lock_guard<Mutex> guard(mutex_);
        return started().has_hardware();
    }

    /// Raises an error if there is no such device. The name lasts until `close_unused`.
    const char* name(int index) {
        const std::lock_guard<Mutex> guard(mutex_);
        return adapter(index).properties.deviceName;
    }

    Gpu& open(int index) {
        const std::lock_guard<Mutex> guard(mutex_);
        adapter(index);
        std::unique_ptr<Gpu>& gpu = gpus_[to_size(index)];
        if (!gpu) gpu = std::make_unique<Gpu>(*instance_, index);
        return *gpu;
    }

    void release_unused() {
        const std::lock_guard<Mutex> guard(mutex_);
        for (const std::unique_ptr<Gpu>& gpu : gpus_)
            if (gpu) gpu->release_unused();
    }

    void wait_for_submitted() {
        const std::lock_guard<Mutex> guard(mutex_);
        for (const std::unique_ptr<Gpu>& gpu : gpus_)
            if (gpu) gpu->with_queue([](const Queue& queue) { queue.wait_for_submitted(); });
    }

    /// Closes the devices that hold no tensor, and with the last of them Vulkan itself.
    void close_unused() {
        const std::lock_guard<Mutex> guard(mutex_);
        for (std::unique_ptr<Gpu>& gpu : gpus_)
            if (gpu && gpu->segments.usage().live == 0) gpu.reset();
        if (std::count(gpus_.begin(), gpus_.end(), nullptr) != static_cast<std::ptrdiff_t>(gpus_.size())) return;
        gpus_ = std::vector<std::unique_ptr<Gpu>>();
        instance_.reset();
    }

private:
    Registry() = default;

    const Instance& started() {
        if (!instance_) instance_ = std::make_unique<Instance>();
        gpus_.resize(instance_->adapters.size());
        return *instance_;
    }

    const Adapter& adapter(int index) {
        const Instance& instance = started();
        if (instance.adapters.empty())
            fail<DeviceError>("vulkan:", index, " is not available: ", instance.absence.c_str());
        if (index < 0 || to_size(index) >= gpus_.size())
            fail<DeviceError>("vulkan:", index, " does not exist: the last device is vulkan:", gpus_.size() - 1);
        return instance.adapters[to_size(index)];
    }

    static inline std::once_flag is_made_;
    static inline Registry* only_one_ = nullptr;

    Mutex mutex_;
    std::unique_ptr<Instance> instance_;
    std::vector<std::unique_ptr<Gpu>> gpus_;
};

/// `exit` destroys the driver's static objects, which its threads need for any work in flight. It makes some of them
/// late, so `atexit` would come after those; only a thread's own objects are sure to be destroyed first.
inline void wait_when_thread_ends() {
    static thread_local bool is_due = false;
    if (std::exchange(is_due, true)) return;
    static thread_local const struct Waiter {
        ~Waiter() {
            if (is_due) Registry::get().wait_for_submitted();
        }
    } waiter;
#ifdef NABLA_FORK
    // A child has none of the driver's threads, and would wait for ever.
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { is_due = false; });
#endif
}

} // namespace nabla::detail::vulkan
#endif
