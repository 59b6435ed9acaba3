// The ways to describe a convolution or a pooling.
#pragma once

#include "../core/shape.hpp"
#include "../kernels/conv/geometry.hpp"

namespace nabla {
namespace detail {

/// How a window moves along one axis, as the user gave it.
struct Sliding {
    Index stride = 1;
    Index before = 0; ///< the padding in front of the input
    Index after = 0;  ///< and behind it
    Index dilation = 1;
};

/// Checks a sliding window along one axis, and works out how many places it has. `is_same` replaces the padding by the
/// least that gives a place for every `stride` inputs; if that is odd, the greater half goes behind.
NABLA_NOINLINE inline WindowAxis fit_window(Index input, Index kernel, const Sliding& s, bool is_same = false) {
    // Below 2^31, no product of two overflows.
    if (kernel == 0 || s.stride == 0 || s.dilation == 0 || (kernel | s.stride | s.dilation | s.before | s.after) >> 31)
        fail<ShapeError>("kernel ", kernel, ", stride ", s.stride, " and dilation ", s.dilation,
                         " must be positive and padding ", s.after < 0 || s.after >> 31 ? s.after : s.before,
                         " not negative, all below 2^31");
    if (input < 1 || input > max_index / 2) fail<ShapeError>("an image cannot have an extent of ", input);
    const Index span = (kernel - 1) * s.dilation + 1;
    const Index padding = is_same ? std::max<Index>(span - 1 - (input - 1) % s.stride, 0) : s.before + s.after;
    if (span > input + padding)
        fail<ShapeError>("a window that spans ", span, " does not fit an input of ", input, ", or ", input + padding,
                         " with its padding; use a smaller kernel or more padding");
    return {input,    (input + padding - span) / s.stride + 1, kernel,
            s.stride, is_same ? padding / 2 : s.before,        s.dilation};
}

namespace bases {

/// What ConvOptions and PoolOptions (`Self`) share. One number stands for both axes, and two are the height and the
/// width. A 1-D operation uses those of the width.
template <class Self>
class WindowOptions {
public:
    struct Pair {
        std::int64_t height;
        std::int64_t width;
    };

    [[nodiscard]] Self stride(Integer both) const { return stride(both, both); }
    [[nodiscard]] Self stride(Integer h, Integer w) const {
        Self result = with(&Sliding::stride, h, w);
        result.has_stride_ = true;
        return result;
    }
    [[nodiscard]] Self dilation(Integer both) const { return dilation(both, both); }
    [[nodiscard]] Self dilation(Integer h, Integer w) const { return with(&Sliding::dilation, h, w); }

    [[nodiscard]] Self padding(Integer both) const { return padding(both, both); }
    [[nodiscard]] Self padding(Integer h, Integer w) const { return padded(h, w, h, w); }
    /// Only at the top and on the left.
    [[nodiscard]] Self padding_before(Integer both) const { return padding_before(both, both); }
    [[nodiscard]] Self padding_before(Integer h, Integer w) const { return padded(h, w, y_.after, x_.after); }
    /// Only at the bottom and on the right.
    [[nodiscard]] Self padding_after(Integer both) const { return padding_after(both, both); }
    [[nodiscard]] Self padding_after(Integer h, Integer w) const { return padded(y_.before, x_.before, h, w); }
    /// Pads so that the output has the input's size, divided by the stride and rounded up.
    [[nodiscard]] Self same() const {
        Self result = padding(0);
        result.is_same_ = true;
        return result;
    }

    Pair stride() const { return {y_.stride, x_.stride}; }
    Pair dilation() const { return {y_.dilation, x_.dilation}; }
    Pair padding() const { return {y_.before, x_.before}; }
    Pair padding_after() const { return {y_.after, x_.after}; }
    bool is_same() const { return is_same_; }

    /// Axis -2 is the height, and -1 the width.
    friend const Sliding& sliding_of(const WindowOptions& options, int axis) {
        return axis == -2 ? options.y_ : options.x_;
    }

protected:
    template <class T>
    Self with(T Self::*option, T value) const {
        Self result = static_cast<const Self&>(*this);
        result.*option = value;
        return result;
    }

    bool has_stride() const { return has_stride_; }

private:
    Self with(Index Sliding::*option, Index h, Index w) const {
        Self result = static_cast<const Self&>(*this);
        result.y_.*option = h;
        result.x_.*option = w;
        return result;
    }

    Self padded(Index top, Index left, Index bottom, Index right) const {
        Self result = static_cast<const Self&>(*this);
        result.y_.before = top;
        result.x_.before = left;
        result.y_.after = bottom;
        result.x_.after = right;
        result.is_same_ = false;
        return result;
    }

    Sliding y_, x_;
    bool is_same_ = false;
    bool has_stride_ = false;
};

} // namespace bases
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
        return detail::fit_window(extent, kernel, {stride, pad, pad, 1}).output;
    }
};

/// PyTorch's options, for NCHW tensors: `ConvOptions().stride(2).padding(1)`.
class ConvOptions : public detail::bases::WindowOptions<ConvOptions> {
public:
    [[nodiscard]] ConvOptions groups(Integer count) const { return with(&ConvOptions::groups_, count.value); }
    /// Several sizes give the same size under a stride. This lengthens a transposed convolution's result, to pick one
    /// of them. Other convolutions do not read it, so one set of options can describe the way there and back.
    [[nodiscard]] ConvOptions output_padding(Integer both) const { return output_padding(both, both); }
    [[nodiscard]] ConvOptions output_padding(Integer h, Integer w) const {
        return with(&ConvOptions::output_padding_, {h, w});
    }

    std::int64_t groups() const { return groups_; }
    Pair output_padding() const { return output_padding_; }

private:
    std::int64_t groups_ = 1;
    Pair output_padding_{0, 0};
};

/// `PoolOptions().stride(2, 1).ceil_mode(true)`. Without a stride, a window moves by its kernel.
class PoolOptions : public detail::bases::WindowOptions<PoolOptions> {
public:
    /// Keeps a last window that runs over the end, unless it would start in the padding.
    [[nodiscard]] PoolOptions ceil_mode(Flag rounds_up) const {
        return with(&PoolOptions::ceil_mode_, rounds_up.value);
    }
    /// Whether an average counts padding as zeros. It does by default.
    [[nodiscard]] PoolOptions count_include_pad(Flag counts) const {
        return with(&PoolOptions::count_include_pad_, counts.value);
    }

    bool ceil_mode() const { return ceil_mode_; }
    bool count_include_pad() const { return count_include_pad_; }
    using WindowOptions::has_stride;

private:
    bool ceil_mode_ = false;
    bool count_include_pad_ = true;
};

} // namespace nabla
