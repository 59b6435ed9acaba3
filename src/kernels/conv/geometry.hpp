// The sizes of a convolution or a pooling, already checked.
#pragma once

#include "../../core/config.hpp"

namespace nabla::detail {

/// One spatial axis. Tap `k` of output `o` reads input `o * stride - pad + k * dilation`; outside 0 to `input` that
/// is padding. So `pad` is the padding in front, and `output` alone tells how much there is behind.
struct WindowAxis {
    Index input;
    Index output;
    Index kernel;
    Index stride;
    Index pad;
    Index dilation;
};

/// The positions from the first tap of a window to its last.
inline Index reach_of(const WindowAxis& axis) { return (axis.kernel - 1) * axis.dilation + 1; }

/// The input is (batch, in_channels, y.input, x.input), the weights (out_channels, in_channels / groups, y.kernel,
/// x.kernel) and the output (batch, out_channels, y.output, x.output), all contiguous.
struct ConvGeometry {
    Index batch;
    Index in_channels;
    Index out_channels;
    Index groups;
    WindowAxis y;
    WindowAxis x;
};

/// The elements of one image.
inline Index input_size(const ConvGeometry& g) { return g.in_channels * g.y.input * g.x.input; }
inline Index output_size(const ConvGeometry& g) { return g.out_channels * g.y.output * g.x.output; }

inline Index weight_count(const ConvGeometry& g) {
    return g.out_channels * (g.in_channels / g.groups) * g.y.kernel * g.x.kernel;
}

/// The convolution that leads from the output's gradient, with zeros put where a stride skipped, to the input's. It
/// reads each filter backwards, and its padding may be negative.
NABLA_NOINLINE inline ConvGeometry reversed_convolution(const ConvGeometry& g) {
    const auto reversed = [](const WindowAxis& axis) {
        const Index pad = (axis.kernel - 1) * axis.dilation - axis.pad;
        return WindowAxis{axis.output, axis.input, axis.kernel, 1, pad, axis.dilation};
    };
    return {g.batch, g.out_channels, g.in_channels, g.groups, reversed(g.y), reversed(g.x)};
}

} // namespace nabla::detail
