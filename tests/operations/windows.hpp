// The rows of convolution and pooling.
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

/// The settings are the kernel, the stride and the padding, which holds `outside`.
inline Array pooled(Statistic statistic, const Array& x, const Dims& s, double outside) {
    const Array wide = padded(padded(x, -2, s[2], s[2], outside), -1, s[2], s[2], outside);
    const std::vector<Dims> taps = positions(Shape(s[0], s[0]));
    const auto places = [&](int axis) { return (wide.shape[axis] - s[0]) / s[1] + 1; };
    return tabulated(x.shape.with(-2, places(-2)).with(-1, places(-1)), [&](const Dims& i) {
        Group window;
        for (const Dims& tap : taps)
            window.push_back(wide[i.with(-2, i[-2] * s[1] + tap[0]).with(-1, i[-1] * s[1] + tap[1])]);
        return statistic(window);
    });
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

        ROW(max_pool2d, max_pool2d(x, s[0], s[1], s[2]), pooled(max_of, x, s, -inf), poolings, Gives::Extreme),
        ROW(max_pool2d, max_pool2d(x, 2), pooled(max_of, x, Dims(2, 2, 0), -inf), "(2,4,5)", Gives::Extreme),
        ROW(avg_pool2d, avg_pool2d(x, s[0], s[1], s[2]), pooled(mean_of, x, s, 0), poolings, Gives::Float),
        ROW(avg_pool2d, avg_pool2d(x, 2), pooled(mean_of, x, Dims(2, 2, 0), 0), "(2,4,5)", Gives::Float),
    };
    return {std::begin(rows), std::end(rows)};
}

} // namespace operations
