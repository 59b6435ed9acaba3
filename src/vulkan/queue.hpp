// Commands are recorded as they come, and submitted when somebody reads or enough work has gathered. Three batches
// take turns, so the host records one while the device runs another.
#pragma once

#include "pipelines.hpp"

#ifdef NABLA_VULKAN

namespace nabla::detail::vulkan {

/// Bytes of a buffer that a command reads, or also writes.
struct Range {
    VkBuffer buffer{};
    Index begin = 0;
    Index end = 0;
    bool is_written = false;
};

/// What a shader gets in its push constants.
class Parameters {
public:
    template <class... Values>
    Parameters& add(Values... values) {
        ((words_[count_++] = word_of(values)), ...);
        return *this;
    }

    /// The last word is the queue's: see shaders/common.glsl.
    void set_first_group(Index group) { words_[parameter_words - 1] = word_of(group); }

    const std::uint32_t* data() const { return words_; }

private:
    template <class Value>
    static std::uint32_t word_of(Value value) {
        if constexpr (std::is_floating_point_v<Value>) return bit_cast<std::uint32_t>(static_cast<float>(value));
        else return static_cast<std::uint32_t>(value);
    }

    std::uint32_t words_[parameter_words] = {};
    int count_ = 0;
};

/// All that one submission needs until its fence is signalled.
class Batch : Pinned {
public:
    static constexpr std::uint32_t most_dispatches = 2048;

    VkCommandBuffer commands = nullptr;
    VkFence fence{};
    VkDescriptorPool descriptors{};
    Buffer staging;
    bool is_in_flight = false;

    explicit Batch(Connection& connection) : staging(connection), connection_(connection) {}

    ~Batch() {
        connection_.vk.DestroyDescriptorPool(connection_.device, descriptors, nullptr);
        connection_.vk.DestroyFence(connection_.device, fence, nullptr);
        connection_.vk.DestroyCommandPool(connection_.device, pool_, nullptr);
    }

    void wait() {
        if (!is_in_flight) return;
        connection_.check_or_lose(connection_.vk.WaitForFences(connection_.device, 1, &fence, VK_TRUE, UINT64_MAX));
        is_in_flight = false;
    }

    void begin() {
        const Functions& vk = connection_.vk;
        wait();
        if (!commands) make_parts();
        connection_.check(vk.ResetFences(connection_.device, 1, &fence), doing);
        connection_.check(vk.ResetDescriptorPool(connection_.device, descriptors, 0), doing);
        connection_.check(vk.ResetCommandPool(connection_.device, pool_, 0), doing);
        auto info = info_of<VkCommandBufferBeginInfo>(VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO);
        info.flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT;
        connection_.check(vk.BeginCommandBuffer(commands, &info), doing);
    }

private:
    static constexpr const char* doing = "recording commands";

    /// After a failure, it goes on where it stopped.
    void make_parts() {
        const Functions& vk = connection_.vk;
        const VkDescriptorPoolSize buffers{VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, binding_count * most_dispatches};
        auto sets = info_of<VkDescriptorPoolCreateInfo>(VK_STRUCTURE_TYPE_DESCRIPTOR_POOL_CREATE_INFO);
        sets.maxSets = most_dispatches;
        sets.poolSizeCount = 1;
        sets.pPoolSizes = &buffers;
        if (!descriptors) descriptors = connection_.create(vk.CreateDescriptorPool, sets, doing);
        if (!fence)
            fence = connection_.create(vk.CreateFence, info_of<VkFenceCreateInfo>(VK_STRUCTURE_TYPE_FENCE_CREATE_INFO),
                                       doing);
        auto pool = info_of<VkCommandPoolCreateInfo>(VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO);
        pool.queueFamilyIndex = connection_.queue_family;
        if (!pool_) pool_ = connection_.create(vk.CreateCommandPool, pool, doing);
        auto info = info_of<VkCommandBufferAllocateInfo>(VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO);
        info.commandPool = pool_;
        info.commandBufferCount = 1;
        connection_.check(vk.AllocateCommandBuffers(connection_.device, &info, &commands), doing);
    }

    Connection& connection_;
    VkCommandPool pool_{};
};

/// For one thread at a time.
class Queue : Pinned {
public:
    std::uint64_t dispatches = 0, submissions = 0, bytes_uploaded = 0, bytes_downloaded = 0;

    explicit Queue(Connection& connection) : connection_(connection), vk_(connection.vk), pipelines_(connection) {
        vk_.GetDeviceQueue(connection.device, connection.queue_family, 0, &queue_);
    }

    ~Queue() { wait_for_submitted(); }

    /// For destructors: it raises no error.
    void wait_for_submitted() const { vk_.DeviceWaitIdle(connection_.device); }

    /// Runs so many groups of a shader. A binding without a buffer is unused.
    ///
    /// A system resets a device whose submission takes too long. So the groups, which never depend on each other, are
    /// cut into as many dispatches as that requires. `group_work` is what one costs, with all its padding, in
    /// multiply-adds or their equal in time.
    void dispatch(const Shader& shader, const Range (&ranges)[binding_count], Parameters parameters, Index groups,
                  double group_work) {
        const Limits& limits = connection_.limits;
        const double affordable = std::clamp((limits.dispatch_work - launch_work) / group_work, 1.0,
                                             static_cast<double>(limits.dispatch_groups));
        const Index each = divide_up(groups, divide_up(groups, static_cast<Index>(affordable)));
        for (Index first = 0; first < groups; first += each) {
            const Index count = std::min(each, groups - first);
            const double work = launch_work + static_cast<double>(std::max(count, fewest_groups)) * group_work;
            if (recorded_ > 0 && work_ + work > limits.dispatch_work) submit();
            parameters.set_first_group(first);
            record(shader, ranges, parameters, count);
            work_ += work;
            if (++recorded_ == Batch::most_dispatches) submit();
        }
    }

    void upload(const Range& target, const char* source) {
        for (Index at = target.begin; at < target.end;) {
            const auto [staged, bytes] = transfer({target.buffer, at, target.end, true});
            std::memcpy(staged, source + (at - target.begin), to_size(bytes));
            bytes_uploaded += static_cast<std::uint64_t>(bytes);
            at += bytes;
        }
    }

    void download(const Range& source, char* target) {
        for (Index at = source.begin; at < source.end;) {
            const auto [staged, bytes] = transfer({source.buffer, at, source.end, false});
            barrier(VK_PIPELINE_STAGE_HOST_BIT, VK_ACCESS_HOST_READ_BIT);
            finish();
            std::memcpy(target + (at - source.begin), staged, to_size(bytes));
            bytes_downloaded += static_cast<std::uint64_t>(bytes);
            at += bytes;
        }
    }

    /// Submits what is recorded, and waits for all.
    void finish() {
        connection_.require_alive();
        submit();
        for (Batch& batch : batches_) batch.wait();
    }

private:
    /// What it costs to start a dispatch, and to wait for it at a barrier.
    static constexpr double launch_work = 1e5;
    /// Fewer groups than this leave cores of even a small GPU idle, and are done no sooner.
    static constexpr Index fewest_groups = 8;
    static constexpr VkPipelineStageFlags our_stages =
        VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | VK_PIPELINE_STAGE_TRANSFER_BIT;
    static constexpr VkAccessFlags our_writes = VK_ACCESS_SHADER_WRITE_BIT | VK_ACCESS_TRANSFER_WRITE_BIT;

    Batch& recording() {
        connection_.require_alive();
        Batch& batch = batches_[submissions % std::size(batches_)];
        if (is_recording_) return batch;
        batch.begin();
        is_recording_ = true;
        order_after_all(); // a barrier also covers earlier submissions
        return batch;
    }

    void record(const Shader& shader, const Range (&ranges)[binding_count], const Parameters& parameters,
                Index groups) {
        const Batch& batch = recording();
        VkPipeline pipeline = pipelines_.of(shader);
        VkDescriptorSet set = bind(batch, ranges);
        order_after_overlaps(ranges, binding_count);
        vk_.CmdBindPipeline(batch.commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
        vk_.CmdBindDescriptorSets(batch.commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipelines_.layout, 0, 1, &set, 0,
                                  nullptr);
        vk_.CmdPushConstants(batch.commands, pipelines_.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * parameter_words,
                             parameters.data());
        vk_.CmdDispatch(batch.commands, static_cast<std::uint32_t>(groups), 1, 1);
        ++dispatches;
    }

    void submit() {
        if (!is_recording_) return;
        Batch& batch = recording();
        auto info = info_of<VkSubmitInfo>(VK_STRUCTURE_TYPE_SUBMIT_INFO);
        info.commandBufferCount = 1;
        info.pCommandBuffers = &batch.commands;
        connection_.check_or_lose(vk_.EndCommandBuffer(batch.commands));
        connection_.check_or_lose(vk_.QueueSubmit(queue_, 1, &info, batch.fence));
        batch.is_in_flight = true;
        is_recording_ = false;
        work_ = 0;
        recorded_ = 0;
        staged_ = 0;
        ++submissions;
    }

    VkDescriptorSet bind(const Batch& batch, const Range (&ranges)[binding_count]) {
        auto info = info_of<VkDescriptorSetAllocateInfo>(VK_STRUCTURE_TYPE_DESCRIPTOR_SET_ALLOCATE_INFO);
        info.descriptorPool = batch.descriptors;
        info.descriptorSetCount = 1;
        info.pSetLayouts = &pipelines_.set_layout;
        VkDescriptorBufferInfo buffers[binding_count];
        for (std::uint32_t i = 0; i < binding_count; ++i) {
            const Range& range = ranges[ranges[i].buffer ? i : 0];
            buffers[i] = {range.buffer, static_cast<VkDeviceSize>(range.begin),
                          static_cast<VkDeviceSize>(range.end - range.begin)};
        }
        auto write = info_of<VkWriteDescriptorSet>(VK_STRUCTURE_TYPE_WRITE_DESCRIPTOR_SET);
        connection_.check(vk_.AllocateDescriptorSets(connection_.device, &info, &write.dstSet), "recording commands");
        write.descriptorCount = binding_count;
        write.descriptorType = VK_DESCRIPTOR_TYPE_STORAGE_BUFFER;
        write.pBufferInfo = buffers;
        vk_.UpdateDescriptorSets(connection_.device, 1, &write, 0, nullptr);
        return write.dstSet;
    }

    /// Records a copy between the start of `range` and staging memory. Gives that memory, and how many bytes it took.
    std::pair<char*, Index> transfer(Range range) {
        const Index capacity = connection_.limits.staging_bytes, bytes = std::min(range.end - range.begin, capacity);
        if (staged_ + bytes > capacity) submit();
        Batch& batch = recording();
        if (!batch.staging.mapped && !batch.staging.allocate(Limits().staging_bytes, true))
            connection_.check(VK_ERROR_OUT_OF_HOST_MEMORY, "staging a transfer");
        range.end = range.begin + bytes;
        order_after_overlaps(&range, 1);
        const auto inside = static_cast<VkDeviceSize>(range.begin), outside = static_cast<VkDeviceSize>(staged_);
        const VkBufferCopy copy{range.is_written ? outside : inside, range.is_written ? inside : outside,
                                static_cast<VkDeviceSize>(bytes)};
        vk_.CmdCopyBuffer(batch.commands, range.is_written ? batch.staging.handle : range.buffer,
                          range.is_written ? range.buffer : batch.staging.handle, 1, &copy);
        return {batch.staging.mapped + std::exchange(staged_, staged_ + round_up(bytes, binding_alignment)), bytes};
    }

    /// Commands between two barriers may run at the same time, so none may write what another one touches.
    void order_after_overlaps(const Range* ranges, std::size_t count) {
        const auto conflicts = [&](const Range& old) {
            return std::any_of(ranges, ranges + count, [&](const Range& range) {
                return range.buffer == old.buffer && (range.is_written || old.is_written) && range.begin < old.end &&
                       old.begin < range.end;
            });
        };
        if (unordered_count_ + count > std::size(unordered_) ||
            std::any_of(unordered_, unordered_ + unordered_count_, conflicts))
            order_after_all();
        for (std::size_t i = 0; i < count; ++i)
            if (ranges[i].buffer) unordered_[unordered_count_++] = ranges[i];
    }

    void order_after_all() {
        barrier(our_stages, our_writes | VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_TRANSFER_READ_BIT);
        unordered_count_ = 0;
    }

    void barrier(VkPipelineStageFlags later_stages, VkAccessFlags later_accesses) {
        const VkMemoryBarrier memory{VK_STRUCTURE_TYPE_MEMORY_BARRIER, nullptr, our_writes, later_accesses};
        vk_.CmdPipelineBarrier(recording().commands, our_stages, later_stages, 0, 1, &memory, 0, nullptr, 0, nullptr);
    }

    Connection& connection_;
    const Functions& vk_;
    Pipelines pipelines_;
    VkQueue queue_ = nullptr;
    Batch batches_[3] = {Batch(connection_), Batch(connection_), Batch(connection_)};
    bool is_recording_ = false;
    std::uint32_t recorded_ = 0;
    double work_ = 0;
    Index staged_ = 0;
    Range unordered_[128]; ///< touched since the last barrier
    std::size_t unordered_count_ = 0;
};

} // namespace nabla::detail::vulkan
#endif
