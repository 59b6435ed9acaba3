// The two ways to describe a convolution.
#pragma once

#include "../core/shape.hpp"
#include "../kernels/conv/geometry.hpp"

namespace nabla {
namespace detail {

/// Checks a sliding window along one axis, and works out how many places it has.
inline WindowAxis fit_window(Index input, Index kernel, Index stride, Index pad, Index dilation) {
    constexpr Index limit = (Index{1} << 31) - 1; // so that no product of two overflows
    if (std::min({kernel, stride, dilation}) < 1 || pad < 0 || std::max({kernel, stride, dilation, pad}) > limit)
        fail<ShapeError>("kernel ", kernel, ", stride ", stride, " and dilation ", dilation,
                         " must be positive and padding ", pad, " not negative, all below 2^31");
    if (input < 1 || input > max_index / 2) fail<ShapeError>("an image cannot have an extent of ", input);
    const Index span = (kernel - 1) * dilation + 1;
    if (span > input + 2 * pad)
        fail<ShapeError>("a window that spans ", span, " does not fit an input of ", input, " with padding ", pad,
                         "; use a smaller kernel or more padding");
    return {input, (input + 2 * pad - span) / stride + 1, kernel, stride, pad, dilation};
}

} // namespace detail

/// A convolution with square kernels, for images that are stored one to a row.
struct ConvSpec {
    std::int64_t in_channels;
    std::int64_t in_height;
    std::int64_t in_width;
    std::int64_t out_channels;
    std::int64_t kernel;
    std::int64_t stride;
    std::int64_t pad;

    constexpr ConvSpec(Integer channels, Integer height, Integer width, Integer filters, Integer kernel_size,
                       Integer step = 1, Integer padding = 0)
        : in_channels(channels), in_height(height), in_width(width), out_channels(filters), kernel(kernel_size),
          stride(step), pad(padding) {}

    std::int64_t out_height() const { return places(in_height); }
    std::int64_t out_width() const { return places(in_width); }
    std::int64_t input_size() const { return Shape(in_channels, in_height, in_width).numel(); }
    std::int64_t output_size() const { return Shape(out_channels, out_height(), out_width()).numel(); }
    Shape weight_shape() const { return {out_channels, Shape(in_channels, kernel, kernel).numel()}; }

private:
    std::int64_t places(std::int64_t extent) const {
        const detail::CallSite call("ConvSpec");
        return detail::fit_window(extent, kernel, stride, pad, 1).output;
    }
};

/// PyTorch's options, for NCHW tensors: `ConvOptions().stride(2).padding(1)`. `conv1d` uses those of the width.
class ConvOptions {
public:
    struct Pair {
        std::int64_t height;
        std::int64_t width;
    };

    [[nodiscard]] ConvOptions stride(Integer both) const { return stride(both, both); }
    [[nodiscard]] ConvOptions padding(Integer both) const { return padding(both, both); }
    [[nodiscard]] ConvOptions dilation(Integer both) const { return dilation(both, both); }
    [[nodiscard]] ConvOptions stride(Integer h, Integer w) const { return with(&ConvOptions::stride_, {h, w}); }
    [[nodiscard]] ConvOptions padding(Integer h, Integer w) const { return with(&ConvOptions::padding_, {h, w}); }
    [[nodiscard]] ConvOptions dilation(Integer h, Integer w) const { return with(&ConvOptions::dilation_, {h, w}); }
    [[nodiscard]] ConvOptions groups(Integer count) const { return with(&ConvOptions::groups_, count.value); }

    Pair stride() const { return stride_; }
    Pair padding() const { return padding_; }
    Pair dilation() const { return dilation_; }
    std::int64_t groups() const { return groups_; }

private:
    template <class T>
    ConvOptions with(T ConvOptions::*option, T value) const {
        ConvOptions result = *this;
        result.*option = value;
        return result;
    }

    Pair stride_{1, 1};
    Pair padding_{0, 0};
    Pair dilation_{1, 1};
    std::int64_t groups_ = 1;
};

} // namespace nabla
