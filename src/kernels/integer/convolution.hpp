// Exact convolutions of bytes. Each group of each image is a product of its filters with a matrix of windows, which is
// never formed: its rows are the runs of planes.hpp.
#pragma once

#include "depthwise.hpp"

namespace nabla::detail::NABLA_ISA {

/// `convolve_bytes` on the given instructions, for at least one input channel.
NABLA_LAZY void convolve_bytes_as(ByteSet set, const IntegerConvolution& problem) {
    const ConvGeometry& g = problem.geometry;
    const Index channels = g.in_channels / g.groups, filters = g.out_channels / g.groups;
    if (channels == 1 && filters < byte_tile_rows) return convolve_bytes_depthwise(set, problem);

    const PhasedPlanes planes(g);
    const Index depth = problem.weights.bytes.columns, size = planes.plane_size(), count = g.batch * g.in_channels;
    const auto is_identity = [](const WindowAxis& axis) {
        return axis.kernel == 1 && axis.stride == 1 && axis.output == axis.input;
    };
    const bool is_pointwise = is_identity(g.y) && is_identity(g.x);
    const Workspace<std::uint8_t> copies(is_pointwise ? 0 : count * size + PhasedPlanes::slack);
    const Workspace<Index> offsets(is_pointwise ? 0 : depth);
    IntegerProduct first{problem.weights, problem.input, problem.output};
    first.left.bytes.rows = filters;
    first.right.bytes.rows = depth;
    WindowRows windows;
    if (!is_pointwise) {
        const std::uint8_t padding = *problem.input.zero_points;
        std::memset(copies.data() + count * size, padding, to_size(PhasedPlanes::slack));
        parallel_ranges(count, size, [&](Index begin, Index end) {
            std::memset(copies.data() + begin * size, padding, to_size((end - begin) * size));
            planes.copy(&problem.input.bytes(begin, 0), end - begin, 0, copies.data() + begin * size);
        });
        const Index taps = depth / channels;
        for (Index k = 0; k < depth; ++k)
            offsets[k] = k < taps ? planes.offset_of(k / g.x.kernel, k % g.x.kernel) : offsets[k - taps] + size;
        first.right.bytes = {copies.data(), depth, planes.starts(), 0, 1};
        windows = {offsets.data(), copies.data() + count * size + PhasedPlanes::slack, planes.pitch(), g.x.output};
    }

    const auto locate = [&](Index item, IntegerProduct* product) {
        const Index filter = item % g.groups * filters;
        product->left.bytes.data += filter * depth;
        product->left.zero_points += filter * first.left.zero_stride;
        product->right.bytes.data += item * channels * size;
        product->output.data = first.output.at(item * filters, 0);
        product->output.bias.data += filter * first.output.bias.row_stride;
        product->output.scale.data += filter * first.output.scale.row_stride;
    };
    if (is_pointwise && size == 1) multiply_bytes(first, g.batch * g.groups, locate); // which makes one column a row
    else multiply_bytes_as(set, first, g.batch * g.groups, locate, windows);
}

/// It has at least one result.
NABLA_LAZY void convolve_bytes(const IntegerConvolution& problem) {
    if constexpr (!is_compact)
        if (problem.geometry.in_channels > 0) return convolve_bytes_as(best_byte_set(), problem);
    convolve_bytes_compactly(problem);
}

} // namespace nabla::detail::NABLA_ISA
