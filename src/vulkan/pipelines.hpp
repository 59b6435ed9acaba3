// Shaders, compiled for the device when they are first used. All have one layout: four buffers and 128 bytes of
// parameters, which is what Vulkan guarantees.
#pragma once

#include "connection.hpp"
#include "spirv_generated.hpp"

#ifdef NABLA_VULKAN
#include <array>
#include <map>

namespace nabla::detail::vulkan {

inline constexpr std::uint32_t binding_count = 4;
inline constexpr std::uint32_t parameter_words = 32;
inline constexpr Index group_size = 128;

/// SPIR-V, with the values of its specialization constants.
struct Shader {
    template <std::size_t Words, class... Constants>
    explicit Shader(const std::uint32_t (&spirv)[Words], Constants... values)
        : code(spirv), bytes(sizeof spirv), constants{static_cast<std::uint32_t>(values)...} {}

    const std::uint32_t* code;
    std::size_t bytes;
    std::array<std::uint32_t, 11> constants;

    friend bool operator<(const Shader& a, const Shader& b) {
        return a.code != b.code ? std::less<>()(a.code, b.code) : a.constants < b.constants;
    }
};

class Pipelines : Pinned {
public:
    VkDescriptorSetLayout set_layout{};
    VkPipelineLayout layout{};

    explicit Pipelines(Connection& connection) : connection_(connection) {}

    ~Pipelines() {
        for (const auto& entry : compiled_) connection_.vk.DestroyPipeline(connection_.device, entry.second, nullptr);
        connection_.vk.DestroyPipelineLayout(connection_.device, layout, nullptr);
        connection_.vk.DestroyDescriptorSetLayout(connection_.device, set_layout, nullptr);
    }

    VkPipeline of(const Shader& shader) {
        VkPipeline& pipeline = compiled_[shader];
        if (!pipeline) pipeline = compile(shader);
        return pipeline;
    }

private:
    void make_layouts() {
        VkDescriptorSetLayoutBinding bindings[binding_count];
        for (std::uint32_t i = 0; i < binding_count; ++i)
            bindings[i] = {i, VK_DESCRIPTOR_TYPE_STORAGE_BUFFER, 1, VK_SHADER_STAGE_COMPUTE_BIT, nullptr};
        auto set = info_of<VkDescriptorSetLayoutCreateInfo>(VK_STRUCTURE_TYPE_DESCRIPTOR_SET_LAYOUT_CREATE_INFO);
        set.bindingCount = binding_count;
        set.pBindings = bindings;
        if (!set_layout) set_layout = connection_.create(connection_.vk.CreateDescriptorSetLayout, set, "compiling");

        const VkPushConstantRange parameters{VK_SHADER_STAGE_COMPUTE_BIT, 0, 4 * parameter_words};
        auto info = info_of<VkPipelineLayoutCreateInfo>(VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO);
        info.setLayoutCount = info.pushConstantRangeCount = 1;
        info.pSetLayouts = &set_layout;
        info.pPushConstantRanges = &parameters;
        layout = connection_.create(connection_.vk.CreatePipelineLayout, info, "compiling");
    }

    VkPipeline compile(const Shader& shader) {
        if (!layout) make_layouts();
        auto source = info_of<VkShaderModuleCreateInfo>(VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO);
        source.codeSize = shader.bytes;
        source.pCode = shader.code;
        VkSpecializationMapEntry entries[std::tuple_size_v<decltype(shader.constants)>];
        for (std::uint32_t i = 0; i < std::size(entries); ++i) entries[i] = {i, 4 * i, 4};
        const VkSpecializationInfo constants{std::size(entries), entries, sizeof shader.constants,
                                             shader.constants.data()};

        auto info = info_of<VkComputePipelineCreateInfo>(VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO);
        info.layout = layout;
        info.stage.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO;
        info.stage.stage = VK_SHADER_STAGE_COMPUTE_BIT;
        info.stage.module = connection_.create(connection_.vk.CreateShaderModule, source, "compiling");
        info.stage.pName = "main";
        info.stage.pSpecializationInfo = &constants;
        VkPipeline pipeline{};
        const VkResult result =
            connection_.vk.CreateComputePipelines(connection_.device, {}, 1, &info, nullptr, &pipeline);
        connection_.vk.DestroyShaderModule(connection_.device, info.stage.module, nullptr);
        connection_.check(result, "compiling");
        return pipeline;
    }

    Connection& connection_;
    std::map<Shader, VkPipeline> compiled_;
};

} // namespace nabla::detail::vulkan
#endif
