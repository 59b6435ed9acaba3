// The rows of convolution, pooling and interpolation.
#pragma once

#include "shapes.hpp"

namespace operations {

/// A convolution's settings are the stride, padding and dilation, each for height and width, and then the groups.
inline ConvOptions options_of(const Dims& s) {
    return ConvOptions().stride(s[0], s[1]).padding(s[2], s[3]).dilation(s[4], s[5]).groups(s[6]);
}

inline ConvSpec spec_of(const Dims& s) { return {s[0], s[1], s[2], s[3], s[4], s[5], s[6]}; }

/// The positions of the three elements that one product of a convolution involves.
struct Tap {
    Dims input, weight, output;
};

inline std::vector<Tap> taps_of(const Shape& input, const Shape& weights, const Shape& output, const Dims& s) {
    std::vector<Tap> taps;
    const std::vector<Dims> window = positions(weights.without(0));
    for (const Dims& out : positions(output)) {
        const Int first_channel = out[-3] / (weights[0] / s[6]) * weights[1];
        for (const Dims& tap : window) {
            const Int row = out[-2] * s[0] - s[2] + tap[1] * s[4], column = out[-1] * s[1] - s[3] + tap[2] * s[5];
            if (row < 0 || row >= input[-2] || column < 0 || column >= input[-1]) continue;
            taps.push_back(
                {out.with(-3, first_channel + tap[0]).with(-2, row).with(-1, column), tap.inserted(0, out[-3]), out});
        }
    }
    return taps;
}

inline Shape convolved_shape(const Shape& x, const Shape& w, const Dims& s) {
    const auto places = [&](int axis) {
        return (x[axis - 2] + 2 * s[2 + axis] - s[4 + axis] * (w[2 + axis] - 1) - 1) / s[axis] + 1;
    };
    return x.with(-3, w[0]).with(-2, places(0)).with(-1, places(1));
}

inline Array per_channel(const Array& bias) { return reshaped(bias, Shape(bias.shape.numel(), 1, 1)); }

inline Array convolved(const Array& x, const Array& w, const Dims& s) {
    Array y(convolved_shape(x.shape, w.shape, s), 0);
    for (const Tap& tap : taps_of(x.shape, w.shape, y.shape, s)) y[tap.output] += x[tap.input] * w[tap.weight];
    return y;
}

/// The transposed convolution, which gives an input of this shape.
inline Array spread_back(const Array& y, const Array& w, const Dims& s, const Shape& input) {
    Array x(input, 0);
    for (const Tap& tap : taps_of(input, w.shape, y.shape, s)) x[tap.input] += y[tap.output] * w[tap.weight];
    return x;
}

inline Array spread_back(const Array& y, const Array& w, const Dims& s) {
    const auto span = [&](int axis) {
        return (y.shape[axis - 2] - 1) * s[axis] - 2 * s[2 + axis] + s[4 + axis] * (w.shape[2 + axis] - 1) + 1;
    };
    return spread_back(y, w, s, y.shape.with(-3, w.shape[1] * s[6]).with(-2, span(0)).with(-1, span(1)));
}

inline Array convolved_1d(const Array& x, const Array& w, const Array& bias, const Dims& s) {
    const Array y = convolved(with_axis(x, -2), with_axis(w, -2), s.with(2, 0)) + per_channel(bias);
    return reshaped(y, y.shape.without(-2));
}

/// A convolution whose `count` images are stored one to a row, for the settings of a ConvSpec.
struct RowConvolution {
    Dims settings;
    Shape images, filters, outputs;

    RowConvolution(Int count, const Dims& s)
        : settings(s[5], s[5], s[6], s[6], 1, 1, 1), images(count, s[0], s[1], s[2]), filters(s[3], s[0], s[4], s[4]),
          outputs(convolved_shape(images, filters, settings)) {}

    static Array in_rows(const Array& x) { return reshaped(x, Shape(x.shape[0], Shape(x.shape.without(0)).numel())); }

    Array output(const Array& x, const Array& w) const {
        return in_rows(convolved(reshaped(x, images), reshaped(w, filters), settings));
    }

    Array input_gradient(const Array& upstream, const Array& w) const {
        return in_rows(spread_back(reshaped(upstream, outputs), reshaped(w, filters), settings, images));
    }

    Array weight_gradient(const Array& x, const Array& upstream) const {
        const Array input = reshaped(x, images), y = reshaped(upstream, outputs);
        Array w(filters, 0);
        for (const Tap& tap : taps_of(images, filters, outputs, settings))
            w[tap.weight] += input[tap.input] * y[tap.output];
        return in_rows(w);
    }
};

/// With so many zeros at the top, bottom, left and right.
inline Array with_border(const Array& x, Int top, Int bottom, Int left, Int right) {
    return padded(padded(x, -2, top, bottom, 0), -1, left, right, 0);
}

/// A transposed convolution along the last axis, which gives `length` elements.
inline Array spread_back_1d(const Array& y, const Array& w, const Array& bias, const Dims& s, Int length) {
    const Shape input = y.shape.with(-2, w.shape[1] * s[6]).with(-1, length);
    const Array x = spread_back(with_axis(y, -2), with_axis(w, -2), s.with(2, 0), input.inserted(-2, 1));
    return reshaped(x + per_channel(bias), input);
}

/// The windows of a pooling along one axis.
struct PoolAxis {
    Int kernel, stride, before, after, dilation = 1;
    bool ceil_mode = false;

    /// The positions in each window, without those that lie beyond the padding.
    std::vector<std::vector<Int>> over(Int extent) const {
        std::vector<std::vector<Int>> windows;
        const Int end = extent + after + (ceil_mode ? stride - 1 : 0);
        for (Int start = -before; start < extent && start + (kernel - 1) * dilation < end; start += stride) {
            windows.emplace_back();
            for (Int tap = 0; tap < kernel && start + tap * dilation < extent + after; ++tap)
                windows.back().push_back(start + tap * dilation);
        }
        return windows;
    }
};

/// Pools the last two axes. Padding is left out, or counts as zeros.
inline Array pooled(Statistic statistic, const Array& x, const PoolAxis& y_axis, const PoolAxis& x_axis,
                    bool counts_padding) {
    const auto rows = y_axis.over(x.shape[-2]), columns = x_axis.over(x.shape[-1]);
    return tabulated(x.shape.with(-2, Int(rows.size())).with(-1, Int(columns.size())), [&](const Dims& i) {
        Group window;
        for (const Int row : rows[std::size_t(i[-2])]) {
            for (const Int column : columns[std::size_t(i[-1])]) {
                const bool is_inside = row >= 0 && row < x.shape[-2] && column >= 0 && column < x.shape[-1];
                if (is_inside || counts_padding) window.push_back(is_inside ? x[i.with(-2, row).with(-1, column)] : 0);
            }
        }
        return statistic(window);
    });
}

/// The settings are the kernel, the stride and the padding.
inline Array pooled(Statistic statistic, const Array& x, const Dims& s, int axes) {
    const PoolAxis windows{s[0], s[1], s[2], s[2]};
    return pooled(statistic, x, axes == 2 ? windows : PoolAxis{1, 1, 0, 0}, windows, statistic == mean_of);
}

// Here they are the kernel's height and width, the stride and dilation of the width, the padding before and after,
// ceil_mode and count_include_pad. The height has the stride and the dilation the other way round.

inline PoolOptions pool_options_of(const Dims& s) {
    const PoolOptions options = PoolOptions().stride(s[3], s[2]).dilation(s[2], s[3]);
    return options.padding(s[4]).padding_after(s[5]).ceil_mode(s[6] == 1).count_include_pad(s[7] == 1);
}

inline Array pooled_with_options(Statistic statistic, const Array& x, const Dims& s, int axes) {
    return pooled(statistic, x, axes == 2 ? PoolAxis{s[0], s[3], s[4], s[5], s[2], s[6] == 1} : PoolAxis{1, 1, 0, 0},
                  {s[1], s[2], s[4], s[5], s[3], s[6] == 1}, statistic == mean_of && s[7] == 1);
}

/// Gives `axis` `count` elements, each of them the sum of `weight(output, input)` times the inputs.
template <class Weight>
Array resampled(const Array& x, int axis, Int count, Weight weight) {
    return tabulated(x.shape.with(axis, count), [&](const Dims& i) {
        double sum = 0;
        for (Int j = 0; j < x.shape[axis]; ++j) sum += weight(i[axis], j) * x[i.with(axis, j)];
        return sum;
    });
}

inline Array adaptively_pooled(const Array& x, int axis, Int count) {
    const Int extent = x.shape[axis];
    return resampled(x, axis, count, [&](Int i, Int j) {
        const Int first = i * extent / count, end = ((i + 1) * extent + count - 1) / count;
        return j >= first && j < end ? 1 / double(end - first) : 0;
    });
}

/// By a tent or by Keys's cubic, over a signal that repeats its ends.
inline Array resized_smoothly(const Array& x, int axis, Int count, bool is_cubic, bool align_corners,
                              double factor = 0) {
    const Int extent = x.shape[axis];
    const double step = factor > 0 ? 1 / factor : double(extent) / double(count);
    return resampled(x, axis, count, [&](Int i, Int j) {
        const double place = align_corners ? double(i * (extent - 1)) / double(std::max<Int>(count - 1, 1))
                                           : (double(i) + 0.5) * step - 0.5;
        double weight = 0;
        for (Int tap = -2; tap < extent + 2; ++tap) {
            const double d = std::abs(place - double(tap));
            if (std::clamp<Int>(tap, 0, extent - 1) != j || d >= (is_cubic ? 2 : 1)) continue;
            if (!is_cubic) weight += 1 - d;
            else weight += d < 1 ? 1.25 * d * d * d - 2.25 * d * d + 1 : -0.75 * d * d * d + 3.75 * d * d - 6 * d + 3;
        }
        return weight;
    });
}

inline Array resized_to_nearest(const Array& x, int axis, Int count, bool is_centred = false) {
    return EACH(x.shape.with(axis, count), x[i.with(axis, (2 * i[axis] + is_centred) * x.shape[axis] / (2 * count))]);
}

inline std::vector<Row> window_rows() {
    constexpr const char* convolutions =
        "(b,2,4,5) (3,2,2,3) (3) [1,1,0,0,1,1,1] | (1,2,5,4) (2,2,3,2) (2) [2,1,1,2,1,1,1] | "
        "(1,4,5,5) (2,2,2,2) (2) [1,3,0,0,2,1,2] | (2,3,3,3) (3,1,3,3) (3) [1,1,1,1,1,1,3] | "
        "(2,3,3) (2,2,1,1) (2) [1,1,0,0,1,1,1]";
    constexpr const char* transposes =
        "(b,3,3,3) (3,2,2,3) (2) [1,1,0,0,1,1,1] | (1,2,3,7) (2,2,3,2) (2) [2,1,1,2,1,1,1] | "
        "(1,2,3,2) (2,2,2,2) (4) [1,3,0,0,2,1,2] | (2,3,3,3) (3,1,3,3) (3) [1,1,1,1,1,1,3] | "
        "(2,3,3) (2,2,1,1) (2) [1,1,0,0,1,1,1]";
    constexpr const char* poolings = "(b,2,4,5) [3,2,1] | (2,5,5) [1,1,0] | (2,5,5) [2,2,0] | (2,5,5) [2,1,1] | "
                                     "(2,5,5) [2,3,0] | (2,5,5) [5,9,2]";
    constexpr const char* with_options = "(b,2,4,6) [2,3,2,1,0,0,1,1] | (2,5,4) [3,2,1,1,1,0,0,0] | "
                                         "(2,6,7) [2,3,3,2,1,2,1,1] | (2,3,2) [3,3,1,1,2,2,0,0]";
    static constexpr Row rows[] = {
        ROW(conv2d, conv2d(x, y, z, options_of(s)), convolved(x, y, s) + per_channel(z), convolutions, Gives::Float,
            many_roundings),
        ROW(conv2d, conv2d(x, y, options_of(s)), convolved(x, y, s), "(b,2,4,5) (4,1,2,3) [2,1,1,0,1,1,2]",
            Gives::Float, many_roundings),
        ROW(conv_transpose2d, conv_transpose2d(x, y, z, options_of(s)), spread_back(x, y, s) + per_channel(z),
            transposes, Gives::Float, many_roundings),
        ROW(conv_transpose2d, conv_transpose2d(x, y, options_of(s)), spread_back(x, y, s),
            "(b,2,3,2) (2,3,2,3) [2,1,1,0,1,1,1]", Gives::Float, many_roundings),
        ROW(conv1d, conv1d(x, y, z, options_of(s)), convolved_1d(x, y, z, s),
            "(b,2,7) (3,2,2) (3) [2,2,1,1,2,2,1] | (2,7) (3,2,2) (3) [2,2,0,0,1,1,1]", Gives::Float, many_roundings),
        ROW(conv1d, conv1d(x, y, options_of(s)), convolved_1d(x, y, 0, s), "(2,2,7) (3,2,2) [2,2,1,1,2,2,1]",
            Gives::Float, many_roundings),
        ROW(conv2d, conv2d(x, y, spec_of(s)), RowConvolution(x.shape[0], s).output(x, y),
            "(b,40) (3,18) [2,4,5,3,3,2,1]", Gives::Float, many_roundings),
        ROW(conv2d_grad_input, conv2d_grad_input(x, y, spec_of(s)), RowConvolution(x.shape[0], s).input_gradient(x, y),
            "(b,18) (3,18) [2,4,5,3,3,2,1]", Gives::Float, many_roundings),
        ROW(conv2d_grad_weight, conv2d_grad_weight(x, y, spec_of(s)),
            RowConvolution(x.shape[0], s).weight_gradient(x, y), "(b,40) (b,18) [2,4,5,3,3,2,1]", Gives::Float,
            many_roundings),

        ROW(conv2d, conv2d(x, y, options_of(s).same()),
            convolved(with_border(x, s[7] / 2, s[7] - s[7] / 2, 0, 1), y, s),
            "(b,2,4,5) (3,2,4,2) [1,1,0,0,1,1,1,3] | (2,6,6) (2,1,2,3) [2,2,0,0,3,1,2,2]", Gives::Float,
            many_roundings),
        ROW(conv2d, conv2d(x, y, ConvOptions().padding_before(2, 0).padding_after(1, 3)),
            convolved(with_border(x, 2, 1, 0, 3), y, s), "(2,2,3,3) (3,2,2,2) [1,1,0,0,1,1,1]", Gives::Float,
            many_roundings),
        ROW(conv_transpose2d, conv_transpose2d(x, y, options_of(s).output_padding(1, 2)),
            spread_back(x, y, s, Shape(3, 5, 7)), "(2,2,2) (2,3,2,2) [2,1,0,0,1,3,1]", Gives::Float, many_roundings),
        ROW(conv_transpose1d, conv_transpose1d(x, y, z, options_of(s).output_padding(2)),
            spread_back_1d(x, y, z, s, 10), "(b,2,3) (2,3,4) (3) [3,3,1,1,1,1,1] | (2,3) (2,1,2) (2) [3,3,0,0,1,1,2]",
            Gives::Float, many_roundings),
        ROW(conv_transpose1d, conv_transpose1d(x, y, ConvOptions().stride(2).same()), spread_back_1d(x, y, 0, s, 6),
            "(2,2,3) (2,3,5) [2,2,1,1,1,1,1]", Gives::Float, many_roundings),

        ROW(max_pool2d, max_pool2d(x, s[0], s[1], s[2]), pooled(max_of, x, s, 2), poolings, Gives::Extreme),
        ROW(max_pool2d, max_pool2d(x, 2), pooled(max_of, x, Dims(2, 2, 0), 2), "(2,4,5)", Gives::Extreme),
        ROW(max_pool2d, max_pool2d(x, {2, 3}), pooled(max_of, x, {2, 2, 0, 0}, {3, 3, 0, 0}, false), "(2,4,7)",
            Gives::Extreme),
        ROW(max_pool2d, max_pool2d(x, {s[0], s[1]}, pool_options_of(s)), pooled_with_options(max_of, x, s, 2),
            with_options, Gives::Extreme),
        ROW(max_pool1d, max_pool1d(x, s[0], s[1], s[2]), pooled(max_of, x, s, 1), "(b,2,7) [3,2,1] | (2,5) [2,2,0]",
            Gives::Extreme),
        ROW(max_pool1d, max_pool1d(x, s[1], pool_options_of(s)), pooled_with_options(max_of, x, s, 1),
            "(b,2,8) [1,3,2,1,0,0,1,1] | (2,7) [1,2,1,2,1,2,0,0]", Gives::Extreme),
        ROW(avg_pool2d, avg_pool2d(x, s[0], s[1], s[2]), pooled(mean_of, x, s, 2), poolings, Gives::Float),
        ROW(avg_pool2d, avg_pool2d(x, 2), pooled(mean_of, x, Dims(2, 2, 0), 2), "(2,4,5)", Gives::Float),
        ROW(avg_pool2d, avg_pool2d(x, {2, 3}), pooled(mean_of, x, {2, 2, 0, 0}, {3, 3, 0, 0}, false), "(2,4,7)",
            Gives::Float),
        ROW(avg_pool2d, avg_pool2d(x, {s[0], s[1]}, pool_options_of(s)), pooled_with_options(mean_of, x, s, 2),
            with_options, Gives::Float),
        ROW(avg_pool1d, avg_pool1d(x, s[0], s[1], s[2]), pooled(mean_of, x, s, 1), "(b,2,7) [3,2,1] | (2,5) [2,2,0]",
            Gives::Float),
        ROW(avg_pool1d, avg_pool1d(x, s[1], pool_options_of(s)), pooled_with_options(mean_of, x, s, 1),
            "(b,2,8) [1,3,2,1,0,0,1,1] | (2,7) [1,2,1,2,1,2,0,0]", Gives::Float),
        ROW(adaptive_avg_pool2d, adaptive_avg_pool2d(x, s),
            adaptively_pooled(adaptively_pooled(x, -2, s[0]), -1, s[-1]),
            "(b,2,5,3) [2,4] | (2,3,4) [1] | (2,3,4) [1,2]", Gives::Float, many_roundings),
        ROW(adaptive_avg_pool1d, adaptive_avg_pool1d(x, 3), adaptively_pooled(x, -1, 3), "(b,2,7)", Gives::Float,
            many_roundings),

        ROW(interpolate, nn::interpolate(x, s), resized_to_nearest(resized_to_nearest(x, -2, s[0]), -1, s[-1]),
            "(b,2,3,7) [5,4] | (2,4,2) [2,4] | (1,2,3,2) [3]", Gives::Same),
        ROW(interpolate, nn::interpolate(x, s, Interpolation::NearestExact), resized_to_nearest(x, -1, s[0], true),
            "(b,2,5) [8] | (2,2,9) [2]", Gives::Same),
        ROW(interpolate, nn::interpolate(x, s[0], Interpolation::Linear, s[1] == 1),
            resized_smoothly(x, -1, s[0], false, s[1] == 1), "(b,2,4) [7,0] | (2,2,9) [4,1] | (1,2,3) [1,1]",
            Gives::Float, many_roundings),
        ROW(interpolate, nn::interpolate(x, ScaleFactor(1.5, 0.7), Interpolation::Bilinear),
            resized_smoothly(resized_smoothly(x, -2, 4, false, false, 1.5), -1, 3, false, false, 0.7), "(b,2,3,5)",
            Gives::Float, many_roundings),
        ROW(interpolate, nn::interpolate(x, {s[0], s[1]}, Interpolation::Bicubic, s[2] == 1),
            resized_smoothly(resized_smoothly(x, -2, s[0], true, s[2] == 1), -1, s[1], true, s[2] == 1),
            "(b,2,3,5) [5,3,0] | (2,5,2) [3,6,1] | (2,1,2) [2,1,0]", Gives::Float, many_roundings),
    };
    return {std::begin(rows), std::end(rows)};
}

} // namespace operations
