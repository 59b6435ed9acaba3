// Integer products and convolutions as plain loops, with no workspace. They serve compact builds, and tiny products.
#pragma once

#include "problem.hpp"

namespace nabla::detail::NABLA_ISA {

/// Reads the bytes of one row or column of a factor, less their zero point.
struct Centered {
    int flip, zero_point;

    Centered(const ByteFactor& factor, Index line)
        : flip(factor.flip_for(128)), zero_point(factor.zero_point(line, 128)) {}
    int operator()(std::uint8_t byte) const { return (byte ^ flip) - zero_point; }
};

NABLA_LAZY void store_sum(const IntegerOutput& output, Index row, Index column, std::uint32_t sum) {
    ByteLane total(static_cast<std::int32_t>(sum));
    if (output.bias.data) total = total + ByteLane(output.bias(row, column));
    if (output.scale.data) rescaled(total, output.scale(row, column), output.range).store_bytes(output.at(row, column));
    else total.store(output.at(row, column));
}

NABLA_LAZY void multiply_bytes_compactly(const IntegerProduct& product) {
    const MatrixView<const std::uint8_t> a = product.left.bytes, b = product.right.bytes;
    for (Index row = 0; row < a.rows; ++row)
        for (Index column = 0; column < b.columns; ++column) {
            const Centered left(product.left, row), right(product.right, column);
            std::uint32_t sum = 0;
            for (Index k = 0; k < a.columns; ++k)
                sum += static_cast<std::uint32_t>(left(a(row, k)) * right(b(k, column)));
            store_sum(product.output, row, column, sum);
        }
}

/// One filter on the window with this top left corner. `planes` are those of the filter's group.
NABLA_LAZY std::uint32_t window_sum(const IntegerConvolution& problem, const std::uint8_t* planes, Index filter,
                                    Index top, Index left) {
    const ConvGeometry& g = problem.geometry;
    const Centered input(problem.input, 0), weight(problem.weights, filter);
    const std::size_t area = to_size(g.y.input * g.x.input), taps = to_size(g.y.kernel * g.x.kernel);
    const std::size_t depth = to_size(problem.weights.bytes.columns);
    const std::uint8_t* const weights = problem.weights.bytes.data + to_size(filter) * depth;
    const Index bottom = top + g.y.kernel * g.y.dilation, right = left + g.x.kernel * g.x.dilation;
    std::uint32_t sum = 0;
    std::size_t tap = 0;
    for (Index row = top; row < bottom; row += g.y.dilation)
        for (Index column = left; column < right; column += g.x.dilation, ++tap) {
            if (row < 0 || row >= g.y.input || column < 0 || column >= g.x.input) continue;
            for (std::size_t k = tap, place = to_size(row * g.x.input + column); k < depth; k += taps, place += area)
                sum += static_cast<std::uint32_t>(input(planes[place]) * weight(weights[k]));
        }
    return sum;
}

NABLA_LAZY void convolve_bytes_compactly(const IntegerConvolution& problem) {
    const ConvGeometry& g = problem.geometry;
    const Index group_size = input_size(g) / g.groups, filters_of_group = g.out_channels / g.groups;
    for (Index image = 0; image < g.batch; ++image) {
        const IntegerOutput output = problem.output_of(image);
        for (Index filter = 0; filter < g.out_channels; ++filter) {
            const std::uint8_t* const planes =
                problem.input.bytes.data + (image * g.groups + filter / filters_of_group) * group_size;
            for (Index row = 0, pixel = 0; row < g.y.output; ++row)
                for (Index column = 0; column < g.x.output; ++column, ++pixel)
                    store_sum(
                        output, filter, pixel,
                        window_sum(problem, planes, filter, row * g.y.stride - g.y.pad, column * g.x.stride - g.x.pad));
        }
    }
}

} // namespace nabla::detail::NABLA_ISA
