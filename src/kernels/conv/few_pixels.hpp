// Convolutions with few pixels and many filters, whose weights were packed ahead of time. The other methods lay their
// vectors along the pixels, of which a 7x7 plane fills three quarters. Here they lie along the filters:
//
//     output' = patches' * weights'
#pragma once

#include "../gemm/packed.hpp"
#include "extras.hpp"
#include "pointwise.hpp"

namespace nabla::detail::NABLA_ISA {

/// Whether this method is faster than the direct and the pointwise one. No extent is zero.
inline bool has_few_pixels(const ConvGeometry& g, const Tiling& tiling) {
    const Index pixels = g.y.output * g.x.output, rows = g.batch * pixels, plane = g.y.input * g.x.input;
    if (tiling.width == 1 || g.groups != 1 || rows <= tiling.rows || rows > 256 || pixels > 100) return false;
    if (is_pointwise(g) && pixels % tiling.panel_width() == 0) return false; // the usual tiles are full
    // The images and the result are transposed, which only many channels and filters repay.
    return plane > 0 && plane <= 8 * pixels && g.in_channels >= 32 && g.out_channels >= 64 &&
           weight_count(g) > 128 << 10 && weight_count(g) / g.out_channels <= most_packed_terms(tiling);
}

/// Copies some channels of an image, which has a row for each pixel, to where they belong in the patches. Those have a
/// row for each output pixel, with all channels for one tap after the other.
NABLA_LAZY void gather_patches(const ConvGeometry& g, const MatrixView<const Untyped>& image, UntypedPointer patches,
                               Index pitch) {
    for (Index row = 0; row < g.y.output; ++row) {
        for (Index column = 0; column < g.x.output; ++column, patches += pitch) {
            for (Index i = 0, y = row * g.y.stride - g.y.pad; i < g.y.kernel; ++i, y += g.y.dilation) {
                for (Index j = 0, x = column * g.x.stride - g.x.pad; j < g.x.kernel; ++j, x += g.x.dilation) {
                    const UntypedPointer to = patches + (i * g.x.kernel + j) * g.in_channels;
                    if (y < 0 || y >= g.y.input || x < 0 || x >= g.x.input) fill_with_zeros(to, image.columns);
                    else
                        std::memcpy(to.as<void>(), (image.data + (y * g.x.input + x) * image.row_stride).as<void>(),
                                    to_size(image.columns * to.element_size()));
                }
            }
        }
    }
}

/// Transposes the images, a chunk of channels at a time. For a pointwise filter that already gives the patches.
NABLA_LAZY void write_patches(const ProductKernels& kernels, const ConvGeometry& g, UntypedPointer input,
                              const MatrixView<Untyped>& patches) {
    constexpr Index chunk = 64;
    const Index pixels = g.y.output * g.x.output, plane = g.y.input * g.x.input,
                chunks = divide_up(g.in_channels, chunk);
    const bool is_own_patches = is_pointwise(g);
    const Team team(g.batch * chunks, 4 * chunk * (plane + pixels * g.y.kernel * g.x.kernel));
    const TeamScratch scratch(team, kernels.element_size, is_own_patches ? 0 : plane * chunk);
    team.run([&](Index task, int worker) {
        const Index image = task / chunks, first = task % chunks * chunk;
        const MatrixView<const Untyped> planes{input + (image * g.in_channels + first) * plane, plane,
                                               std::min(chunk, g.in_channels - first), 1, plane};
        const UntypedPointer own = patches.data + (image * pixels * patches.row_stride + first);
        if (is_own_patches) kernels.pack(planes, patches.row_stride, own);
        else gather_patches(g, kernels.pack(planes, chunk, scratch(worker, 0)), own, patches.row_stride);
    });
}

/// The weights are those of `pack_whole`, with a column for each filter and their rows sorted by tap.
NABLA_LAZY void convolve_few_pixels(const ProductKernels& kernels, const ConvGeometry& g, UntypedPointer input,
                                    UntypedPointer weights, UntypedPointer bias, UntypedPointer output,
                                    const BlockEpilogue* epilogue) {
    const Index pixels = g.y.output * g.x.output, rows = g.batch * pixels, depth = weight_count(g) / g.out_channels;
    const Index pitch = padded_stride(depth, kernels.cache_line);
    const Index sums_pitch = padded_stride(g.out_channels, kernels.cache_line);
    const UntypedWorkspace memory(rows * (pitch + sums_pitch), kernels.element_size);
    const MatrixView<Untyped> patches{memory.data(), rows, depth, pitch, 1};
    const MatrixView<Untyped> sums{patches.data + rows * pitch, rows, g.out_channels, sums_pitch, 1};
    write_patches(kernels, g, input, patches);

    // A block of the sums may reach from one image into the next.
    const auto store = [&](const MatrixView<Untyped>& block) {
        const Index offset = (block.data.as<char>() - sums.data.as<char>()) / kernels.element_size;
        const Index filter = offset % sums_pitch, end = offset / sums_pitch + block.rows;
        for (Index row = end - block.rows, count = 0; row < end; row += count) {
            count = std::min(end - row, pixels - row % pixels);
            const UntypedPointer planes = output + (row / pixels * output_size(g) + filter * pixels + row % pixels);
            kernels.transpose(sums.block(row, filter, count, block.columns).data, sums_pitch,
                              {planes, block.columns, count, pixels, 1});
            finish_runs(epilogue, planes, block.columns, count, pixels);
        }
    };
    const BlockEpilogue callback = store;
    multiply_packed(kernels, {patches.as_const(), {weights, 0, 0, 0, 0}, sums, 1, false, bias}, &callback);
}

} // namespace nabla::detail::NABLA_ISA
