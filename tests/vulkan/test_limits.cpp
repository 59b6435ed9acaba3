// What real devices ask of us and lavapipe does not: their watchdogs, their limits and their extensions.
#include "exact_bindings.hpp"

#include <functional>
#include <numeric>

namespace device_limits {

using namespace support;
using detail::vulkan::Connection;
using detail::vulkan::Instance;

/// While it lives, dispatches are noted and not run.
class DryRun {
public:
    static inline std::vector<Int> groups;            ///< of each dispatch
    static inline std::vector<Int> submission_groups; ///< of each submission, of which the last is still open

    DryRun() {
        detail::gpu::gpu_of(gpu()).finish();
        groups.clear();
        submission_groups = {0};
    }

private:
    static void VKAPI_CALL dispatch(VkCommandBuffer, std::uint32_t x, std::uint32_t y, std::uint32_t z) {
        groups.push_back(Int{x} * y * z);
        submission_groups.back() += groups.back();
    }

    static VkResult VKAPI_CALL submit(VkQueue queue, std::uint32_t count, const VkSubmitInfo* info, VkFence fence) {
        submission_groups.push_back(0);
        return real_submit(queue, count, info, fence);
    }

    static inline PFN_vkQueueSubmit real_submit;
    detail::Override<PFN_vkQueueSubmit> real_{real_submit, connection().vk.QueueSubmit};
    detail::Override<PFN_vkQueueSubmit> submit_{connection().vk.QueueSubmit, submit};
    detail::Override<PFN_vkCmdDispatch> dispatch_{connection().vk.CmdDispatch, dispatch};
};

Tensor unwritten(const Shape& shape) { return detail::gpu::allocate(shape, F32, gpu()); }

Int sum_of(const std::vector<Int>& counts) { return std::accumulate(counts.begin(), counts.end(), Int{0}); }

/// No submission may have more of the operation's multiply-adds than the budget.
void check_cut(double multiply_adds, const std::function<Tensor()>& operation) {
    const DryRun run;
    operation().eval();
    const Int most = *std::max_element(DryRun::submission_groups.begin(), DryRun::submission_groups.end());
    INFO(multiply_adds);
    CHECK(multiply_adds * static_cast<double>(most) / static_cast<double>(sum_of(DryRun::groups)) <= 1e9);
}

TEST_CASE("no submission outlasts the watchdog of a small GPU") {
    const detail::Override<double> work(connection().limits.dispatch_work, detail::vulkan::Limits().dispatch_work);
    const Counted counted;
    const Tensor image = unwritten({1, 256, 192, 192}), filters = unwritten({256, 256, 3, 3});
    const double convolution = 256.0 * 256 * 9 * 192 * 192;
    const ConvOptions same = ConvOptions().padding(1);
    check_cut(convolution, [&] { return image.conv2d(filters, same); });
    check_cut(convolution, [&] { return image.conv_transpose2d(filters, same); });
    const Tensor deep = unwritten({1, 512, 90, 90});
    const Shape weights{512, 512, 3, 3};
    check_cut(512.0 * 512 * 9 * 90 * 90, [&] {
        const detail::ConvGeometry geometry = detail::conv_geometry(deep.shape(), weights, same);
        return detail::apply<detail::ConvWeightGradient>({geometry, weights}, deep, deep, Tensor());
    });
    check_cut(256.0 * 961 * 162 * 162, [&] {
        return image.conv2d(unwritten({256, 1, 31, 31}), ConvOptions().groups(256));
    });
    check_cut(256.0 * 4096 * 129 * 129, [&] { return image.avg_pool2d(64, 1); });
    const Tensor square = unwritten({2048, 2048});
    check_cut(0x1p33, [&] { return square.matmul(square); });
    check_cut(0x1p34, [&] { return square.matmul(unwritten({4096, 2048, 1})); });
    // Each of these products fills a tile of 16 x 128 x 16.
    const Tensor small = unwritten({16, 16}).broadcast_to({100000, 16, 16}), narrow = unwritten({100000, 16, 16});
    check_cut(1e5 * 16 * 128 * 16, [&] { return small.matmul(narrow); });
    // Many operations add up, each of which reads and writes its elements once.
    check_cut(2 * 400 * 0x1p22, [&] {
        Tensor x = square;
        for (int i = 0; i < 400; ++i) x = x + 1;
        return x;
    });
    CHECK(counted(&DeviceStats::fallbacks) == 0);
}

TEST_CASE("an operation that is cut for the watchdog has the same result") {
    Inputs in;
    const Tensor a = in.whole({70, 600}, F32), b = in.whole({600, 130}, F32), image = in.whole({2, 8, 9, 30}, F32);
    const Tensor filters = in.whole({8, 8, 3, 3}, F32);
    const detail::Override<double> work(connection().limits.dispatch_work, 4096);
    const Counted counted;
    CHECK_ON_DEVICE(a.on(gpu()).matmul(b.on(gpu())), a.matmul(b), 0);
    CHECK_ON_DEVICE(image.on(gpu()).conv2d(filters.on(gpu())), image.conv2d(filters), 0);
    CHECK(counted(&DeviceStats::submissions) >= counted(&DeviceStats::dispatches));
}

TEST_CASE("narrow work has shaders of its own, and large work has many groups") {
    const auto groups_of = [](const auto& operation) {
        const DryRun run;
        static_cast<void>(operation());
        return sum_of(DryRun::groups);
    };
    // A tile would take a whole group for each product, and for 128 results of a channel in each of 16 rows.
    const Tensor tiny = unwritten({128000, 3, 3});
    CHECK(groups_of([&] { return tiny.matmul(tiny); }) == 9000);
    CHECK(groups_of([&] { return unwritten({1024, 2048}).transpose().contiguous(); }) == 32 * 64);

    for (const Shape& shape : {Shape(16, 16, 112, 112), Shape(200000, 16), Shape(1, 2, 1500000)}) {
        const Var x = Var::leaf(unwritten(shape));
        const DryRun run;
        nn::batch_norm(x, Var(), Var(), Var(), Var(), true).sum().backward();
        // A dispatch is either a pass over the data, or over no more than a few thousand partial results.
        CHECK(std::count_if(DryRun::groups.begin(), DryRun::groups.end(), [](Int n) { return n >= 256; }) >= 15);
    }
}

TEST_CASE("no allocation is larger than the device allows") {
    release_cached_memory();
    static VkDeviceSize largest;
    static PFN_vkAllocateMemory allocate;
    largest = 0;
    allocate = connection().vk.AllocateMemory;
    const Tensor one = tensor({1}).on(gpu());
    const detail::Override<PFN_vkAllocateMemory> noting(
        connection().vk.AllocateMemory,
        [](VkDevice device, const VkMemoryAllocateInfo* info, const auto* callbacks, auto* memory) {
            largest = std::max(largest, info->allocationSize);
            return allocate(device, info, callbacks, memory);
        });
    const detail::Override<Int> limit(connection().limits.allocation_bytes, 20 << 20);
    std::vector<Tensor> held;
    for (int i = 0; i < 20; ++i) held.push_back(unwritten({(i % 2 == 0 ? 5 : 3) << 20}));
    CHECK_ERROR(MemoryError, one.broadcast_to({(5 << 20) + 1}) + 1, "20971524 bytes", "maxBufferSize", "20971520");
    CHECK(largest == 20 << 20);
}

TEST_CASE("the largest allocation is the smaller of the device's two limits") {
    static VkDeviceSize memory_bytes, buffer_bytes;
    Instance instance;
    instance.vk.EnumerateDeviceExtensionProperties = [](auto, auto, std::uint32_t* count, VkExtensionProperties* all) {
        *count = 1;
        if (all) *all = {VK_KHR_MAINTENANCE_4_EXTENSION_NAME, 2};
        return VK_SUCCESS;
    };
    instance.vk.GetPhysicalDeviceProperties2 = [](auto, VkPhysicalDeviceProperties2* properties) {
        auto* const memory = static_cast<VkPhysicalDeviceMaintenance3Properties*>(properties->pNext);
        memory->maxMemoryAllocationSize = memory_bytes;
        static_cast<VkPhysicalDeviceMaintenance4PropertiesKHR*>(memory->pNext)->maxBufferSize = buffer_bytes;
    };
    const auto limit = [&](VkDeviceSize memory, VkDeviceSize buffer) {
        memory_bytes = memory;
        buffer_bytes = buffer;
        return Connection(instance, 0).limits.allocation_bytes;
    };
    const bool is_minimal = connection().limits.allocation_bytes == 1 << 30;
    CHECK(limit(0xFFFFFFFF, 0x80000000) == (is_minimal ? 1 << 30 : 0x80000000));
    CHECK(limit(0xFFFFFFFF, UINT64_MAX) == (is_minimal ? 1 << 30 : 0xFFFFFF00));
}

TEST_CASE("the portability subset is enabled where a device lists it") {
    static std::string enabled;
    Instance instance;
    instance.vk.EnumerateDeviceExtensionProperties = [](auto, auto, std::uint32_t* count, VkExtensionProperties* all) {
        *count = 1;
        if (all) *all = {"VK_KHR_portability_subset", 1};
        return VK_SUCCESS;
    };
    instance.vk.CreateDevice = [](auto, const VkDeviceCreateInfo* info, auto...) {
        if (info->enabledExtensionCount == 1) enabled = info->ppEnabledExtensionNames[0];
        return VK_ERROR_EXTENSION_NOT_PRESENT;
    };
    CHECK_ERROR(DeviceError, Connection(instance, 0), "opening it");
    CHECK(enabled == "VK_KHR_portability_subset");
}

TEST_CASE("the best device is a GPU, or else the CPU itself") {
    Instance instance;
    VkPhysicalDeviceType& type = instance.adapters[0].properties.deviceType;
    CHECK(Device::best() == (type == VK_PHYSICAL_DEVICE_TYPE_CPU ? Device::cpu() : gpu()));
    type = VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU;
    CHECK(instance.has_hardware());
    type = VK_PHYSICAL_DEVICE_TYPE_CPU;
    CHECK(!instance.has_hardware());
}

// CI runs it alone, and expects the validation layers to object. The stray reads stay inside the tensor.
TEST_CASE_FIXTURE(ExactBindings, "a shader that reads past its binding is noticed" * doctest::skip()) {
    const Tensor source = Tensor::ones({256}).on(gpu()), target = unwritten({256});
    detail::vulkan::Space space = detail::gpu::elementwise_space({target, source});
    detail::vulkan::Parameters parameters = strided_parameters(space, 0, 256);
    space.loops[0].strides[1] = 0;
    space.dispatch_each(detail::vulkan::Shader(detail::vulkan::spirv::copy), parameters.add(F32, F32), 256);
    target.eval();
}

} // namespace device_limits
