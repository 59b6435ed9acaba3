// Finds Vulkan when the program runs, so that nothing is linked and a machine without it merely lists no device.
#pragma once

#include "../core/error.hpp"

#ifdef NABLA_VULKAN
#if defined(NABLA_NO_HEAP) || defined(NABLA_NO_THREADS)
#error "NABLA_VULKAN cannot be combined with NABLA_NO_HEAP or NABLA_NO_THREADS: a Vulkan driver needs both"
#endif

#include <vulkan/vulkan_core.h>

#ifdef _WIN32
// As <windows.h> declares them, without its thousands of macros.
struct HINSTANCE__;
extern "C" __declspec(dllimport) HINSTANCE__* __stdcall LoadLibraryA(const char*);
extern "C" __declspec(dllimport) std::intptr_t(__stdcall* __stdcall GetProcAddress(HINSTANCE__*, const char*))();
#else
#include <dlfcn.h>
#endif

namespace nabla::detail::vulkan {

// clang-format off
#define NABLA_VULKAN_FUNCTIONS(X) \
    X(DestroyInstance) X(EnumeratePhysicalDevices) X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2) \
    X(GetPhysicalDeviceQueueFamilyProperties) X(GetPhysicalDeviceMemoryProperties) \
    X(EnumerateDeviceExtensionProperties) \
    X(CreateDevice) X(DestroyDevice) X(DeviceWaitIdle) X(GetDeviceQueue) X(QueueSubmit) \
    X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(BindBufferMemory) \
    X(AllocateMemory) X(FreeMemory) X(MapMemory) \
    X(CreateShaderModule) X(DestroyShaderModule) X(CreateComputePipelines) X(DestroyPipeline) \
    X(CreatePipelineLayout) X(DestroyPipelineLayout) X(CreateDescriptorSetLayout) X(DestroyDescriptorSetLayout) \
    X(CreateDescriptorPool) X(DestroyDescriptorPool) X(ResetDescriptorPool) \
    X(AllocateDescriptorSets) X(UpdateDescriptorSets) \
    X(CreateCommandPool) X(DestroyCommandPool) X(ResetCommandPool) X(AllocateCommandBuffers) \
    X(CreateFence) X(DestroyFence) X(ResetFences) X(WaitForFences) \
    X(BeginCommandBuffer) X(EndCommandBuffer) X(CmdPipelineBarrier) X(CmdCopyBuffer) \
    X(CmdBindPipeline) X(CmdBindDescriptorSets) X(CmdPushConstants) X(CmdDispatch)
// clang-format on

struct Functions {
#define NABLA_X(name) PFN_vk##name name = nullptr;
    NABLA_VULKAN_FUNCTIONS(NABLA_X)
#undef NABLA_X
};

/// A structure of this type, with every other member zero.
template <class Info>
Info info_of(VkStructureType type) {
    Info info{};
    info.sType = type;
    return info;
}

/// Calls one of Vulkan's functions that first give a count, and then that many items.
template <class Item, class Function, class... Arguments>
std::vector<Item> enumerate(Function function, Arguments... arguments) {
    std::uint32_t count = 0;
    function(arguments..., &count, nullptr);
    std::vector<Item> items(count);
    function(arguments..., &count, items.data());
    items.resize(count);
    return items;
}

inline bool is_listed(const std::vector<VkExtensionProperties>& extensions, std::string_view name) {
    return std::any_of(extensions.begin(), extensions.end(),
                       [&](const auto& each) { return each.extensionName == name; });
}

/// A device that can run our shaders.
struct Adapter {
    VkPhysicalDevice handle;
    VkPhysicalDeviceProperties properties;
    std::uint32_t queue_family;
    bool has_subgroup_arithmetic;
};

#if defined(_WIN32)
inline const char* loader_name = "vulkan-1.dll";
#elif defined(__APPLE__)
inline const char* loader_name = "libvulkan.1.dylib";
#elif defined(__ANDROID__)
inline const char* loader_name = "libvulkan.so";
#else
inline const char* loader_name = "libvulkan.so.1";
#endif

#ifndef _WIN32
/// Null if there is none.
inline void* open_loader() {
    void* library = dlopen(loader_name, RTLD_NOW | RTLD_LOCAL);
#ifdef __APPLE__
    // macOS does not search the folders of the Vulkan SDK, Homebrew or MacPorts. An application may also bring MoltenVK
    // alone, which has the loader's entry point.
    for (const char* const name :
         {"libvulkan.dylib", "/usr/local/lib/libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib",
          "/opt/local/lib/libvulkan.1.dylib", "libMoltenVK.dylib", "/usr/local/lib/libMoltenVK.dylib",
          "/opt/homebrew/lib/libMoltenVK.dylib", "/opt/local/lib/libMoltenVK.dylib"})
        if (!library) library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
#endif
    return library;
}
#endif

class Instance : Pinned {
public:
    Functions vk;
    std::vector<Adapter> adapters; ///< discrete GPUs, then integrated ones, then the rest
    Message absence;               ///< why there are none

    Instance() {
        // The loader stays loaded: some drivers leave threads behind that run its code.
#ifdef _WIN32
        HINSTANCE__* const library = LoadLibraryA(loader_name);
        const auto entry =
            reinterpret_cast<PFN_vkVoidFunction>(library ? GetProcAddress(library, "vkGetInstanceProcAddr") : nullptr);
#else
        void* const library = open_loader();
        void* const entry = library ? dlsym(library, "vkGetInstanceProcAddr") : nullptr;
#endif
        if (entry) start(reinterpret_cast<PFN_vkGetInstanceProcAddr>(entry));
        else absence.add("the Vulkan loader, ", loader_name, ", is not installed");
    }

    ~Instance() {
        if (handle_) vk.DestroyInstance(handle_, nullptr);
    }

    /// Whether the first device, which is of the fastest kind, is more than a driver that runs on the CPU.
    bool has_hardware() const {
        return !adapters.empty() && adapters[0].properties.deviceType != VK_PHYSICAL_DEVICE_TYPE_CPU;
    }

private:
    void start(PFN_vkGetInstanceProcAddr find) {
        auto application = info_of<VkApplicationInfo>(VK_STRUCTURE_TYPE_APPLICATION_INFO);
        application.pEngineName = "NablaTensor";
        application.apiVersion = VK_API_VERSION_1_1;
        auto info = info_of<VkInstanceCreateInfo>(VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO);
        info.pApplicationInfo = &application;
        // The loader hides drivers that implement only a subset of Vulkan, such as MoltenVK, unless we ask for them.
        // Headers before 1.3.208 have no names for this extension and its flag.
        const char* const portability = "VK_KHR_portability_enumeration";
        constexpr VkInstanceCreateFlags enumerate_portability = 1;
        const auto list_extensions = reinterpret_cast<PFN_vkEnumerateInstanceExtensionProperties>(
            find(nullptr, "vkEnumerateInstanceExtensionProperties"));
        if (is_listed(enumerate<VkExtensionProperties>(list_extensions, nullptr), portability)) {
            info.flags = enumerate_portability;
            info.enabledExtensionCount = 1;
            info.ppEnabledExtensionNames = &portability;
        }
        VkInstance created = nullptr;
        const auto create = reinterpret_cast<PFN_vkCreateInstance>(find(nullptr, "vkCreateInstance"));
        if (const VkResult result = create(&info, nullptr, &created); result != VK_SUCCESS) {
            absence.add("no Vulkan driver could be started (VkResult ", int{result}, ")");
            return;
        }
        handle_ = created;
#define NABLA_X(name) vk.name = reinterpret_cast<PFN_vk##name>(find(handle_, "vk" #name));
        NABLA_VULKAN_FUNCTIONS(NABLA_X)
#undef NABLA_X
        const auto all = enumerate<VkPhysicalDevice>(vk.EnumeratePhysicalDevices, handle_);
        for (const VkPhysicalDeviceType type :
             {VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU, VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
              VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU, VK_PHYSICAL_DEVICE_TYPE_OTHER, VK_PHYSICAL_DEVICE_TYPE_CPU})
            for (VkPhysicalDevice device : all) consider(device, type);
        if (adapters.empty()) absence.add("no device offers compute shaders with Vulkan 1.1");
    }

    void consider(VkPhysicalDevice device, VkPhysicalDeviceType type) {
        VkPhysicalDeviceProperties properties;
        vk.GetPhysicalDeviceProperties(device, &properties);
        const auto families = enumerate<VkQueueFamilyProperties>(vk.GetPhysicalDeviceQueueFamilyProperties, device);
        const auto family = std::find_if(families.begin(), families.end(),
                                         [](const auto& each) { return each.queueFlags & VK_QUEUE_COMPUTE_BIT; });
        if (properties.deviceType != type || properties.apiVersion < VK_API_VERSION_1_1 || family == families.end())
            return;
        auto subgroups =
            info_of<VkPhysicalDeviceSubgroupProperties>(VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SUBGROUP_PROPERTIES);
        auto more = info_of<VkPhysicalDeviceProperties2>(VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2);
        more.pNext = &subgroups;
        vk.GetPhysicalDeviceProperties2(device, &more);
        adapters.push_back({device, properties, static_cast<std::uint32_t>(family - families.begin()),
                            (subgroups.supportedStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0 &&
                                (subgroups.supportedOperations & VK_SUBGROUP_FEATURE_ARITHMETIC_BIT) != 0});
    }

    VkInstance handle_ = nullptr;
};

} // namespace nabla::detail::vulkan

#undef NABLA_VULKAN_FUNCTIONS
#endif
