// Lets the validation layers check the shaders' bounds.
//
// They compare an access with the size of the whole buffer, not with the range that is bound, and our tensors are small
// parts of large buffers. So while this fixture lives, each range gets a buffer of its own over the same memory.
#pragma once

#include "device.hpp"

#include <map>
#include <tuple>

namespace support {

class ExactBindings {
public:
    ExactBindings() {
        const char* const checks = std::getenv("VK_LAYER_ENABLES");
        if (!checks || !std::strstr(checks, "GPU_ASSISTED")) return;
        REQUIRE(device_stats(gpu()).memory.live == 0);
        release_cached_memory(); // so that we see each buffer get its memory
        active = this;
        connection().vk.BindBufferMemory = bind_memory;
        connection().vk.UpdateDescriptorSets = update_sets;
    }

    ~ExactBindings() {
        if (!std::exchange(active, nullptr)) return;
        detail::gpu::gpu_of(gpu()).finish();
        connection().vk = real_;
        for (const auto& entry : windows_) real_.DestroyBuffer(connection().device, entry.second, nullptr);
    }

private:
    static VkResult VKAPI_CALL bind_memory(VkDevice device, VkBuffer buffer, VkDeviceMemory memory, VkDeviceSize at) {
        active->memories_[buffer] = memory;
        return active->real_.BindBufferMemory(device, buffer, memory, at);
    }

    static void VKAPI_CALL update_sets(VkDevice device, std::uint32_t, const VkWriteDescriptorSet* given, std::uint32_t,
                                       const VkCopyDescriptorSet*) {
        VkWriteDescriptorSet write = *given;
        std::vector<VkDescriptorBufferInfo> ranges(write.pBufferInfo, write.pBufferInfo + write.descriptorCount);
        for (VkDescriptorBufferInfo& range : ranges) range = {active->window_on(device, range), 0, range.range};
        write.pBufferInfo = ranges.data();
        active->real_.UpdateDescriptorSets(device, 1, &write, 0, nullptr);
    }

    VkBuffer window_on(VkDevice device, const VkDescriptorBufferInfo& range) {
        VkBuffer& window = windows_[{range.buffer, range.offset, range.range}];
        if (window) return window;
        auto info = detail::vulkan::info_of<VkBufferCreateInfo>(VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO);
        info.size = range.range;
        info.usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT;
        window = connection().create(real_.CreateBuffer, info, "testing");
        connection().check(real_.BindBufferMemory(device, window, memories_.at(range.buffer), range.offset), "testing");
        return window;
    }

    static inline ExactBindings* active = nullptr;
    const detail::vulkan::Functions real_ = connection().vk;
    std::map<VkBuffer, VkDeviceMemory> memories_;
    std::map<std::tuple<VkBuffer, VkDeviceSize, VkDeviceSize>, VkBuffer> windows_;
};

} // namespace support
