// An open device: its limits, its failures, and whole buffers.
#pragma once

#include "loader.hpp"

#ifdef NABLA_VULKAN
#include <atomic>

namespace nabla::detail::vulkan {

/// The limits that we make use of, by default at what Vulkan guarantees. All the others we take at that in any case.
struct Limits {
    Index binding_bytes = Index{1} << 27;
    Index dispatch_groups = 65535;
    Index staging_bytes = Index{1} << 24; ///< our own choice
    bool has_subgroups = false;
    /// The multiply-adds of one dispatch, and of one submission. The drivers of phones and single-board computers reset
    /// a GPU after 500 ms, and this fits if it does two billion a second.
    double dispatch_work = 1e9;
    Index allocation_bytes = Index{1} << 30; ///< of one buffer with its memory
};

/// Faster kinds of GPU get more at once, since they need more groups to be busy.
inline double dispatch_work_for(const VkPhysicalDeviceProperties& properties) {
    if (properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU) return 2e10;
    constexpr std::uint32_t amd = 0x1002, apple = 0x106B, nvidia = 0x10DE, intel = 0x8086;
    const std::uint32_t vendor = properties.vendorID;
    return vendor == amd || vendor == apple || vendor == nvidia || vendor == intel ? 5e9 : Limits().dispatch_work;
}

/// No device asks for more of a binding's offset.
inline constexpr Index binding_alignment = 256;

class Connection : Pinned {
public:
    Functions vk;
    VkDevice device = nullptr;
    const int index;
    const std::uint32_t queue_family;
    Limits limits;

    Connection(const Instance& instance, int number)
        : vk(instance.vk), index(number), queue_family(instance.adapters[to_size(number)].queue_family) {
        const Adapter& adapter = instance.adapters[to_size(number)];
        vk.GetPhysicalDeviceMemoryProperties(adapter.handle, &memory_);
        const auto extensions =
            enumerate<VkExtensionProperties>(vk.EnumerateDeviceExtensionProperties, adapter.handle, nullptr);
        const char* const minimal = std::getenv("NABLA_VULKAN_MINIMUM_LIMITS");
        if (!minimal || std::string_view(minimal) != "1") {
            // Shaders count words in signed 32-bit numbers, and all devices can allocate 1 GiB at once.
            limits.binding_bytes = std::min<Index>(adapter.properties.limits.maxStorageBufferRange, Index{1} << 30);
            limits.has_subgroups = adapter.has_subgroup_arithmetic;
            limits.dispatch_work = dispatch_work_for(adapter.properties);
            limits.allocation_bytes = largest_allocation(adapter, extensions);
        }
        const float priority = 1;
        auto queue = info_of<VkDeviceQueueCreateInfo>(VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO);
        queue.queueFamilyIndex = queue_family;
        queue.queueCount = 1;
        queue.pQueuePriorities = &priority;
        auto info = info_of<VkDeviceCreateInfo>(VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO);
        info.queueCreateInfoCount = 1;
        info.pQueueCreateInfos = &queue;
        // A device that implements only a subset of Vulkan, as on macOS, must be told that we know.
        const char* const subset = "VK_KHR_portability_subset";
        info.enabledExtensionCount = is_listed(extensions, subset) ? 1 : 0;
        info.ppEnabledExtensionNames = &subset;
        check(vk.CreateDevice(adapter.handle, &info, nullptr, &device), "opening it");
    }

    ~Connection() { vk.DestroyDevice(device, nullptr); }

    static bool is_out_of_memory(VkResult result) {
        return result == VK_ERROR_OUT_OF_DEVICE_MEMORY || result == VK_ERROR_OUT_OF_HOST_MEMORY ||
               result == VK_ERROR_TOO_MANY_OBJECTS;
    }

    void check(VkResult result, const char* doing) {
        if (result == VK_SUCCESS) return;
        if (result == VK_ERROR_DEVICE_LOST) check_or_lose(result);
        if (is_out_of_memory(result)) fail<MemoryError>("vulkan:", index, " ran out of memory while ", doing);
        fail<DeviceError>("vulkan:", index, " failed while ", doing, " (VkResult ", int{result}, ")");
    }

    /// For a failure that drops recorded work. No tensor on the device can be trusted after that.
    void check_or_lose(VkResult result) {
        if (result != VK_SUCCESS) loss_ = result;
        require_alive();
    }

    bool is_lost() const { return loss_ != VK_SUCCESS; }

    void require_alive() const {
        if (is_lost())
            fail<DeviceError>("vulkan:", index, " was lost (VkResult ", int{loss_.load()},
                              "), and its tensors with it; drop them and call shutdown() to open it again");
    }

    /// Makes an object with one of Vulkan's `vkCreate` functions.
    template <class Handle, class Info>
    Handle create(VkResult(VKAPI_PTR* function)(VkDevice, const Info*, const VkAllocationCallbacks*, Handle*),
                  const Info& info, const char* doing) {
        Handle handle{};
        check(function(device, &info, nullptr, &handle), doing);
        return handle;
    }

    /// The first memory type that has all of `wanted`, or else of `required`, and whose heap is large enough; or -1.
    int memory_type(const VkMemoryRequirements& needs, VkMemoryPropertyFlags required, VkMemoryPropertyFlags wanted,
                    Index bytes_in_all) const {
        for (const VkMemoryPropertyFlags flags : {required | wanted, required}) {
            for (std::uint32_t i = 0; i < memory_.memoryTypeCount; ++i) {
                const VkMemoryType& type = memory_.memoryTypes[i];
                if (((needs.memoryTypeBits >> i) & 1U) != 0 && (type.propertyFlags & flags) == flags &&
                    memory_.memoryHeaps[type.heapIndex].size >= static_cast<VkDeviceSize>(bytes_in_all))
                    return static_cast<int>(i);
            }
        }
        return -1;
    }

private:
    /// The smaller of maxMemoryAllocationSize and maxBufferSize, in whole segments.
    Index largest_allocation(const Adapter& adapter,
                             [[maybe_unused]] const std::vector<VkExtensionProperties>& extensions) const {
        auto properties = info_of<VkPhysicalDeviceProperties2>(VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2);
        auto memory =
            info_of<VkPhysicalDeviceMaintenance3Properties>(VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_3_PROPERTIES);
        properties.pNext = &memory;
        VkDeviceSize bytes = VkDeviceSize{1} << 62;
#ifdef VK_KHR_maintenance4
        auto buffers = info_of<VkPhysicalDeviceMaintenance4PropertiesKHR>(
            VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_MAINTENANCE_4_PROPERTIES_KHR);
        if (is_listed(extensions, VK_KHR_MAINTENANCE_4_EXTENSION_NAME)) memory.pNext = &buffers;
#endif
        vk.GetPhysicalDeviceProperties2(adapter.handle, &properties);
#ifdef VK_KHR_maintenance4
        if (memory.pNext) bytes = std::min(bytes, buffers.maxBufferSize);
#endif
        return static_cast<Index>(std::min(bytes, memory.maxMemoryAllocationSize)) / binding_alignment *
               binding_alignment;
    }

    VkPhysicalDeviceMemoryProperties memory_{};
    std::atomic<VkResult> loss_{VK_SUCCESS};
};

/// A buffer with an allocation of its own: in the device's memory, or mapped for staging.
class Buffer : Pinned {
public:
    VkBuffer handle{};
    char* mapped = nullptr;

    explicit Buffer(Connection& connection) : connection_(connection) {}
    ~Buffer() { release(); }

    /// False if there is not that much memory beside the `bytes_held` that we have of the same kind.
    bool allocate(Index bytes, bool is_staging, Index bytes_held = 0) {
        release();
        const VkResult result = attempt(bytes, is_staging, bytes_held);
        if (result != VK_SUCCESS) release();
        if (Connection::is_out_of_memory(result)) return false;
        connection_.check(result, "allocating memory");
        return true;
    }

private:
    VkResult attempt(Index bytes, bool is_staging, Index bytes_held) {
        const Functions& vk = connection_.vk;
        VkDevice device = connection_.device;
        if (bytes > connection_.limits.allocation_bytes || connection_.memory_type({0, 0, ~0U}, 0, 0, bytes) < 0)
            return VK_ERROR_OUT_OF_DEVICE_MEMORY;
        auto info = info_of<VkBufferCreateInfo>(VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO);
        info.size = static_cast<VkDeviceSize>(bytes);
        info.usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT;
        if (!is_staging) info.usage |= VK_BUFFER_USAGE_STORAGE_BUFFER_BIT;
        VkBuffer buffer{};
        if (const VkResult result = vk.CreateBuffer(device, &info, nullptr, &buffer)) return result;
        handle = buffer;

        VkMemoryRequirements needs;
        vk.GetBufferMemoryRequirements(device, handle, &needs);
        if (needs.size > static_cast<VkDeviceSize>(connection_.limits.allocation_bytes))
            return VK_ERROR_OUT_OF_DEVICE_MEMORY; // the driver has added some of its own
        constexpr VkMemoryPropertyFlags host =
            VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
        const int type =
            is_staging ? connection_.memory_type(needs, host, VK_MEMORY_PROPERTY_HOST_CACHED_BIT, bytes)
                       : connection_.memory_type(needs, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, 0, bytes_held + bytes);
        if (type < 0) return VK_ERROR_OUT_OF_DEVICE_MEMORY;
        auto allocation = info_of<VkMemoryAllocateInfo>(VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO);
        allocation.allocationSize = needs.size;
        allocation.memoryTypeIndex = static_cast<std::uint32_t>(type);
        VkDeviceMemory memory{};
        if (const VkResult result = vk.AllocateMemory(device, &allocation, nullptr, &memory)) return result;
        memory_ = memory;

        if (const VkResult result = vk.BindBufferMemory(device, handle, memory_, 0)) return result;
        void* address = nullptr;
        const VkResult result = is_staging ? vk.MapMemory(device, memory_, 0, VK_WHOLE_SIZE, 0, &address) : VK_SUCCESS;
        mapped = static_cast<char*>(address);
        return result;
    }

    void release() {
        connection_.vk.DestroyBuffer(connection_.device, std::exchange(handle, {}), nullptr);
        connection_.vk.FreeMemory(connection_.device, std::exchange(memory_, {}), nullptr);
        mapped = nullptr;
    }

    Connection& connection_;
    VkDeviceMemory memory_{};
};

} // namespace nabla::detail::vulkan
#endif
