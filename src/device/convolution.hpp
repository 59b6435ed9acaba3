// Convolutions on a device.
#pragma once

#include "../ops/convolution.hpp"
#include "tiling.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail {
namespace gpu {

/// The batch of products that shaders/convolution.glsl makes of a pass.
inline ProductSizes product_sizes(const ConvGeometry& g, ConvRole computed, Index images) {
    const Index inputs = g.in_channels / g.groups, outputs = g.out_channels / g.groups, taps = g.y.kernel * g.x.kernel;
    const Index output_pixels = images * g.y.output * g.x.output;
    if (computed == ConvRole::Input) return {g.groups, inputs, images * g.y.input * g.x.input, outputs * taps};
    if (computed == ConvRole::Weights) return {g.groups, outputs, inputs * taps, output_pixels};
    return {g.groups, outputs, output_pixels, inputs * taps};
}

/// Whether all that a shader computes from these sizes fits its 32-bit numbers.
inline bool fits_shader_integers(const WindowAxis& axis) {
    return std::max({axis.stride, axis.pad, axis.dilation, axis.kernel}) < Index{1} << 14;
}

/// False, with nothing done, for a dtype or a size that the shaders cannot take.
NABLA_LAZY bool convolve(ConvRole computed, const ConvGeometry& g, const Tensor& first, const Tensor& second,
                         const Tensor& bias, const Tensor& total) {
    const Device device = require_one_device(first, second, bias);
    const bool of_weights = computed == ConvRole::Weights;
    const ProductSizes sizes = product_sizes(g, computed, g.batch);
    const Index input = g.in_channels * g.y.input * g.x.input, output = g.out_channels * g.y.output * g.x.output;
    const Index weights = conv_shape(g, ConvRole::Weights).numel(), image_depth = product_sizes(g, computed, 1).depth;
    if (!are_single(total) || sizes.results() == 0 || sizes.depth == 0 || input == 0 || !fits_shader_integers(g.x) ||
        !fits_shader_integers(g.y) || !fits_binding(gpu_of(device), std::max({input, output, weights})))
        return false;
    Tiling tiling(sizes);
    if (tiling.is_mostly_padding(sizes) && (of_weights || sizes.depth <= 4096))
        tiling.lanes = of_weights ? lanes_for(sizes.depth) : 1;
    if (of_weights) tiling.split(sizes, device, divide_up(image_depth, tiling.deepest_part()));
    // Some drivers end a loop after 65,535 rounds.
    if (image_depth / tiling.parts > 4 * tiling.deepest_part()) return false;

    const bool first_is_left = computed == ConvRole::Input;
    const auto factor = [&](const Tensor& x) { return dense(placed(x, device), factor_type(x)); };
    const Tensor left = factor(first_is_left ? first : second), right = factor(first_is_left ? second : first);
    const FactorTypes types{body(left).dtype, body(right).dtype};
    const Tensor biases = packed(bias, device), results = tiling.room_for_parts(total);
    const Index result = computed == ConvRole::Input ? input : output,
                gathered = computed == ConvRole::Input ? output : input;
    Space space{{written(results, of_weights ? tiling.parts * weights : result),
                 read(left, of_weights ? output : weights), read(right, gathered), read(biases, g.out_channels)},
                {}};
    space.add({g.batch, {of_weights ? 0 : result, of_weights ? output : 0, gathered, 0}});
    if (of_weights) space.loops[0].longest = divide_up(tiling.parts * tiling.deepest_part(sizes, device), image_depth);

    const Shader shader = tiling.lanes > 0
                              ? lanes_shader(space, spirv::depthwise, spirv::depthwise_by_subgroups, 0, tiling.lanes,
                                             false, 0, computed, g.x.kernel, g.y.kernel, g.x.stride, g.y.stride)
                              : Shader(spirv::convolution, tiling.across, tiling.blocks, true, of_weights, computed,
                                       g.x.kernel, g.y.kernel, g.x.stride, g.y.stride);
    space.for_pieces(1, 1, [&](const Space& piece) {
        const ProductSizes own = product_sizes(g, computed, piece.points());
        Parameters parameters;
        piece.add_offsets(parameters);
        parameters.add(g.x.input, g.y.input, g.x.output, g.y.output);
        parameters.add(g.x.pad, g.y.pad, g.x.dilation, g.y.dilation, g.in_channels / g.groups,
                       g.out_channels / g.groups);
        tiling.add_sizes(parameters, own, weights, bias.defined(), of_weights && piece.loops[0].origin > 0);
        tiling.dispatch(piece, types.given_to(shader), parameters, own);
    });
    tiling.add_up_parts(results, total);
    return true;
}

} // namespace gpu

template <ConvRole Computed>
bool Convolving<Computed>::eval_on_device(const Attributes& a, const Tensor& first, const Tensor& second,
                                          const Tensor& bias, const Tensor& result) {
    return gpu::convolve(Computed, a.geometry, first, second, bias, result);
}

} // namespace nabla::detail
#endif
