// The pooling calls. Those with plain numbers are one primitive. Those with options add what it lacks from other
// operations, so a program that uses no options has none of that code.
#pragma once

#include "arithmetic.hpp"
#include "joining.hpp"
#include "pieces.hpp"
#include "pooling.hpp"

namespace nabla::detail {

inline void require_pooling_rank(const Shape& input, int axes) {
    if (input.rank() != axes + 1 && input.rank() != axes + 2)
        fail<ShapeError>(axes == 2 ? "the input must be (N, C, H, W) or (C, H, W)"
                                   : "the input must be (N, C, L) or (C, L)");
}

/// Checks a pooling of the last `Axes` axes that is the same along each. One axis is pooled as planes of one row.
template <int Axes>
Pooling plain_pooling(const Shape& input, Index kernel, const Sliding& sliding) {
    require_pooling_rank(input, Axes);
    const Pooling p{extent_of(input, 0, input.rank() - Axes),
                    Axes == 2 ? fit_window(input.end()[-2], kernel, sliding) : WindowAxis{1, 1, 1, 1, 0, 1},
                    fit_window(input.end()[-1], kernel, sliding), Axes == 2 ? kernel * kernel : kernel};
    if (p.x.pad > kernel / 2) fail<ShapeError>("padding ", p.x.pad, " is more than half of kernel ", kernel);
    return p;
}

/// Checks the windows along one axis of a pooling with options.
NABLA_LAZY WindowAxis pool_windows(Index input, Index kernel, const PoolOptions& options, int axis) {
    Sliding s = sliding_of(options, axis);
    if (!options.has_stride()) s.stride = kernel;
    fit_window(max_index / 2, kernel, s); // checks the options
    const Index span = (kernel - 1) * s.dilation + 1;
    if (std::max(s.before, s.after) >= span)
        fail<ShapeError>("padding ", std::max(s.before, s.after), " must be less than the window, which spans ", span);
    if (options.ceil_mode() && input <= max_index / 2) {
        // One more window counts if it overhangs by less than a stride, and starts before the input ends.
        const Index room = input + s.before + s.after - span, start = round_up(std::max<Index>(room, 0), s.stride);
        if (start - room < s.stride && start < s.before + input) s.after += start - room;
    }
    return fit_window(input, kernel, s, options.is_same());
}

/// The taps of one window that lie from `low` up to `high`, as positions in the input.
struct TapsWithin {
    Index first, count;

    TapsWithin(const WindowAxis& w, Index output, Index low, Index high) {
        const Index start = output * w.stride - w.pad, skipped = divide_up(std::max<Index>(low - start, 0), w.dilation);
        first = start + skipped * w.dilation;
        count = std::max<Index>(std::min(w.kernel, divide_up(high - start, w.dilation)) - skipped, 0);
    }
};

/// What each sum along an axis is divided by. It is undefined if they are all the kernel's size.
NABLA_LAZY Tensor pool_divisors(const WindowAxis& w, const PoolOptions& options, int axis) {
    if (options.count_include_pad() && options.is_same()) return {};
    const Index low = options.count_include_pad() ? -w.pad : 0;
    const Index high = w.input + (options.count_include_pad() ? sliding_of(options, axis).after : 0);
    const auto count = [&](Index output) { return TapsWithin(w, output, low, high).count; };
    if (count(0) == w.kernel && count(w.output - 1) == w.kernel) return {};
    const Tensor counts = uninitialized(axis == -2 ? Shape(w.output, 1) : Shape(w.output), DType::I64);
    for (Index i = 0; i < w.output; ++i) elements<Index>(counts)[i] = count(i);
    return counts;
}

/// Copies the taps of each dilated window next to each other, and changes `w` to describe the copy. A window that is
/// short of taps repeats its last for a maximum, so that no gradient is lost to the padding, and gets zeros for a sum.
template <class X>
X without_dilation(const X& x, WindowAxis& w, int axis, bool is_max) {
    if (w.dilation == 1) return x;
    const Index taps = std::min(w.kernel, divide_up(w.input, w.dilation));
    const Tensor positions = uninitialized(Shape(w.output, taps), DType::I64);
    bool reads_padding = false;
    for (Index output = 0, *to = elements<Index>(positions); output < w.output; ++output) {
        const TapsWithin inside(w, output, 0, w.input);
        for (Index i = 0; i < taps; ++i) {
            const bool is_padding = (is_max ? 0 : i) >= inside.count;
            *to++ = is_padding ? w.input : inside.first + std::min(i, inside.count - 1) * w.dilation;
            reads_padding = reads_padding || is_padding;
        }
    }
    w = {w.output * taps, w.output, taps, taps, 0, 1};
    const double padding = is_max && x.dtype() != DType::Bool ? -positive_infinity<double>() : 0;
    return take_in_range(reads_padding ? x.pad(axis, 0, 1, padding) : x, placed(positions.flatten(), device_of(x)),
                         x.rank() + axis);
}

/// Applies MaxPool or AveragePool to the last `axes` axes.
template <class P, class X>
X pool_with_options(const X& x, int axes, const Dims& kernel, const PoolOptions& options) {
    constexpr bool is_max = std::is_same_v<P, MaxPool>;
    const Shape& shape = shape_of(x);
    require_pooling_rank(shape, axes);
    if (kernel.rank() != 1 && kernel.rank() != axes) fail<ShapeError>("the kernel cannot be ", kernel);
    const WindowAxis down = axes == 2 ? pool_windows(shape[-2], kernel[0], options, -2) : WindowAxis{1, 1, 1, 1, 0, 1};
    const WindowAxis across = pool_windows(shape[-1], kernel[-1], options, -1);
    Pooling p{extent_of(shape, 0, shape.rank() - axes), down, across, down.kernel * across.kernel};
    X y = axes == 2 ? x : x.unsqueeze(-2);
    y = without_dilation(without_dilation(y, p.y, -2, is_max), p.x, -1, is_max);
    if constexpr (is_max) {
        y = apply<P>(p, y);
    } else {
        const Tensor rows = axes == 2 ? pool_divisors(down, options, -2) : Tensor();
        const Tensor columns = pool_divisors(across, options, -1);
        const bool is_even = !rows.defined() && !columns.defined() && down.dilation == 1 && across.dilation == 1;
        if (!is_even) p.divisor = 1;
        y = apply<P>(p, y);
        const auto divisors = [&](const Tensor& counts, Index size) {
            return placed(counts.defined() ? cast(counts, y.dtype()) : Tensor::full({}, size, y.dtype()), y.device());
        };
        if (!is_even) y = y.div(divisors(rows, down.kernel).mul(divisors(columns, across.kernel)));
    }
    return axes == 2 ? y : y.squeeze(-2);
}

template <class Self>
Self WindowMethods<Self>::max_pool2d(Integer kernel, Integer stride, Integer padding) const {
    const Call call("max_pool2d", self());
    return apply<MaxPool>(plain_pooling<2>(shape_of(self()), kernel, {stride, padding, padding, 1}), self());
}

template <class Self>
Self WindowMethods<Self>::max_pool1d(Integer kernel, Integer stride, Integer padding) const {
    const Call call("max_pool1d", self());
    const Pooling p = plain_pooling<1>(shape_of(self()), kernel, {stride, padding, padding, 1});
    return apply<MaxPool>(p, self().unsqueeze(-2)).squeeze(-2);
}

template <class Self>
Self WindowMethods<Self>::max_pool2d(const Dims& kernel, const PoolOptions& options) const {
    const Call call("max_pool2d", self());
    return pool_with_options<MaxPool>(self(), 2, kernel, options);
}

template <class Self>
Self WindowMethods<Self>::max_pool1d(Integer kernel, const PoolOptions& options) const {
    const Call call("max_pool1d", self());
    return pool_with_options<MaxPool>(self(), 1, kernel.value, options);
}

template <class Self>
Self WindowMethods<Self>::avg_pool2d(Integer kernel, Integer stride, Integer padding) const {
    const Call call("avg_pool2d", self());
    return apply<AveragePool>(plain_pooling<2>(shape_of(self()), kernel, {stride, padding, padding, 1}), self());
}

template <class Self>
Self WindowMethods<Self>::avg_pool1d(Integer kernel, Integer stride, Integer padding) const {
    const Call call("avg_pool1d", self());
    const Pooling p = plain_pooling<1>(shape_of(self()), kernel, {stride, padding, padding, 1});
    return apply<AveragePool>(p, self().unsqueeze(-2)).squeeze(-2);
}

template <class Self>
Self WindowMethods<Self>::avg_pool2d(const Dims& kernel, const PoolOptions& options) const {
    const Call call("avg_pool2d", self());
    return pool_with_options<AveragePool>(self(), 2, kernel, options);
}

template <class Self>
Self WindowMethods<Self>::avg_pool1d(Integer kernel, const PoolOptions& options) const {
    const Call call("avg_pool1d", self());
    return pool_with_options<AveragePool>(self(), 1, kernel.value, options);
}

/// The means of `count` windows that together cover `axis`. They overlap where `count` does not divide its extent.
template <class X>
X adaptive_means(const X& x, int axis, Index count) {
    const Index extent = shape_of(x)[axis];
    if (count < 1 || extent < 1 || product_overflows(count, extent))
        fail<ShapeError>("an extent of ", extent, " cannot be pooled to ", count);
    if (count == 1) return x.mean(axis, true);
    List<X> means;
    means.reserve(to_size(count));
    for (Index i = 0; i < count; ++i)
        means.push_back(x.slice(axis, i * extent / count, divide_up((i + 1) * extent, count)).mean(axis));
    return stack(means, axis);
}

template <class Self>
Self WindowMethods<Self>::adaptive_avg_pool2d(const Dims& size) const {
    const Call call("adaptive_avg_pool2d", self());
    require_pooling_rank(shape_of(self()), 2);
    if (size.rank() != 1 && size.rank() != 2) fail<ShapeError>("the size cannot be ", size);
    const Shape& shape = shape_of(self());
    if (size[0] == 1 && size[-1] == 1 && shape[-2] > 0 && shape[-1] > 0) return self().mean({-2, -1}, true);
    return adaptive_means(adaptive_means(self(), -2, size[0]), -1, size[-1]);
}

template <class Self>
Self WindowMethods<Self>::adaptive_avg_pool1d(Integer size) const {
    const Call call("adaptive_avg_pool1d", self());
    require_pooling_rank(shape_of(self()), 1);
    return adaptive_means(self(), -1, size);
}

} // namespace nabla::detail
