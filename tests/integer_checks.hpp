// Integer products and convolutions against their definitions, for one instruction set. Like byte_checks.hpp, it needs
// no test framework. Include the library first.
#pragma once

#include <random>

namespace integer_checks {

using namespace nabla::detail;

using Random = std::minstd_rand;

inline Index draw(Random& random, Index low, Index high) {
    return low + static_cast<Index>(random() >> 4) % (high - low + 1);
}

/// A random factor, in memory that ends with it. `layout` is 0 for contiguous rows, 1 for contiguous columns, and 2 for
/// rows that run backwards and skip every other byte.
struct Factor {
    std::vector<std::uint8_t> bytes, zero_points;
    ByteFactor view;

    Factor(Random& random, Index rows, Index columns, Index layout, Index zero_count)
        : bytes(to_size(layout == 2 ? 2 * rows * columns - 1 : rows * columns)), zero_points(to_size(zero_count)) {
        // Some hold only the extreme bytes, where sums of 16 bits would saturate.
        const bool is_signed = draw(random, 0, 1) == 1, is_extreme = draw(random, 0, 5) == 0,
                   is_centered = draw(random, 0, 2) == 0;
        for (auto& byte : bytes)
            byte = static_cast<std::uint8_t>(!is_extreme ? draw(random, 0, 255) : is_signed ? 128 : 255);
        for (auto& zero : zero_points) zero = static_cast<std::uint8_t>(is_centered ? 0 : draw(random, 0, 255));
        const MatrixView<const std::uint8_t> layouts[] = {{bytes.data(), rows, columns, columns, 1},
                                                          {bytes.data(), rows, columns, 1, rows},
                                                          {&bytes.back(), rows, columns, -2 * columns, -2}};
        view = {layouts[layout], is_signed, zero_points.data(), zero_count > 1 ? 1 : 0};
    }

    int value(std::uint8_t byte) const { return view.is_signed && byte > 127 ? byte - 256 : byte; }
    int centered(Index row, Index column, Index line) const {
        return value(view.bytes(row, column)) - value(zero_points[to_size(line * view.zero_stride)]);
    }
};

/// Room for the results, with or without a bias and a scale, which may change along the rows or the columns.
struct Results {
    std::vector<std::int32_t> sums, biases;
    std::vector<std::uint8_t> bytes;
    std::vector<float> scales;
    IntegerOutput view{};

    Results(Random& random, Index count, Index rows, Index columns, bool varies_by_column) {
        const auto spread = [&](auto& values, auto& matrix, const auto& next) {
            const Index height = draw(random, 0, 1) == 1 ? rows : 1,
                        width = varies_by_column && draw(random, 0, 1) == 1 ? columns : 1;
            values.resize(to_size(height * width));
            std::generate(values.begin(), values.end(), next);
            matrix = {values.data(), height, width, height > 1 ? width : 0, width > 1 ? 1 : 0};
        };
        view.row_stride = columns;
        if (draw(random, 0, 2) > 0)
            spread(biases, view.bias, [&] { return static_cast<std::int32_t>(draw(random, -9999, 9999)); });
        if (draw(random, 0, 1) == 0) {
            sums.resize(to_size(count * rows * columns), -1);
            view.data = sums.data();
            return;
        }
        spread(scales, view.scale, [&] { return static_cast<float>(draw(random, 1, 16)) / 8192; });
        const int lowest = draw(random, 0, 1) == 0 ? -128 : 0;
        view.range = {lowest + static_cast<int>(draw(random, 100, 150)), lowest + static_cast<int>(draw(random, 0, 9)),
                      lowest + 255};
        bytes.resize(to_size(count * rows * columns));
        view.data = bytes.data();
    }

    bool is_wrong(Index place, Index row, Index column, std::int64_t sum) const {
        if (view.bias.data) sum += view.bias(row, column);
        if (!view.scale.data) return sums[to_size(place)] != sum;
        const volatile float scaled = static_cast<float>(sum) * view.scale(row, column);
        const long rounded =
            std::clamp<long>(std::lrint(scaled) + view.range.zero_point, view.range.lowest, view.range.highest);
        return bytes[to_size(place)] != static_cast<std::uint8_t>(rounded);
    }
};

template <class Multiply>
int wrong_product(const Multiply& multiply, Random& random, Index rows, Index depth, Index columns, Index layout) {
    const Factor a(random, rows, depth, draw(random, 0, 3) > 0 ? 0 : draw(random, 1, 2),
                   draw(random, 0, 1) == 0 ? 1 : rows);
    const Factor b(random, depth, columns, layout, draw(random, 0, 1) == 0 ? 1 : columns);
    const Results results(random, 1, rows, columns, true);
    multiply(IntegerProduct{a.view, b.view, results.view});
    int wrong = 0;
    for (Index i = 0; i < rows; ++i)
        for (Index j = 0; j < columns; ++j) {
            std::int64_t sum = 0;
            for (Index k = 0; k < depth; ++k) sum += Index{a.centered(i, k, i)} * b.centered(k, j, j);
            wrong += results.is_wrong(i * columns + j, i, j, sum);
        }
    return wrong;
}

/// Every kind of edge, and shapes that are cut into blocks along each axis.
template <class Multiply>
int wrong_products(const Multiply& multiply) {
    Random random(4);
    int wrong = 0;
    for (Index layout = 0; layout < 3; ++layout) {
        for (const Index rows : {1, 4, 6, 11})
            for (const Index depth : {1, 7, 64, 99})
                for (const Index columns : {1, 19, 64, 101})
                    wrong += wrong_product(multiply, random, rows, depth, columns, layout);
        wrong +=
            wrong_product(multiply, random, 2, 70, 1100, layout) + wrong_product(multiply, random, 7, 2101, 35, layout);
    }
    return wrong + wrong_product(multiply, random, 13, 230, 270, 0) + wrong_product(multiply, random, 390, 2050, 2, 0);
}

template <class Convolve>
int wrong_convolution(const Convolve& convolve, Random& random, const ConvGeometry& g) {
    const Index channels = g.in_channels / g.groups, taps = g.y.kernel * g.x.kernel, pixels = g.y.output * g.x.output;
    const Factor x(random, g.batch * g.in_channels, g.y.input * g.x.input, 0, 1);
    const Factor w(random, g.out_channels, channels * taps, 0, draw(random, 0, 1) == 0 ? 1 : g.out_channels);
    const Results results(random, g.batch, g.out_channels, pixels, false);
    convolve(IntegerConvolution{g, x.view, w.view, results.view});
    int wrong = 0;
    for (Index place = 0; place < g.batch * g.out_channels * pixels; ++place) {
        const Index pixel = place % pixels, filter = place / pixels % g.out_channels,
                    group = place / pixels / (g.out_channels / g.groups);
        std::int64_t sum = 0;
        for (Index k = 0; k < channels * taps; ++k) {
            const Index row = pixel / g.x.output * g.y.stride - g.y.pad + k % taps / g.x.kernel * g.y.dilation;
            const Index column = pixel % g.x.output * g.x.stride - g.x.pad + k % g.x.kernel * g.x.dilation;
            if (row >= 0 && row < g.y.input && column >= 0 && column < g.x.input)
                sum += Index{x.centered(group * channels + k / taps, row * g.x.input + column, 0)} *
                       w.centered(filter, k, filter);
        }
        wrong += results.is_wrong(place, filter, pixel, sum);
    }
    return wrong;
}

inline WindowAxis random_axis(Random& random, Index longest, Index widest) {
    const Index kernel = draw(random, 1, widest), stride = draw(random, 0, 4) / 2 + 1,
                dilation = draw(random, 0, 1) == 0 ? 1 : draw(random, 2, 6);
    const Index reach = (kernel - 1) * dilation + 1, before = draw(random, 0, 3), after = draw(random, 0, 3);
    const Index input = std::max(draw(random, 1, longest), reach - before - after);
    return {input, (input + before + after - reach) / stride + 1, kernel, stride, before, dilation};
}

/// Random windows, half of them depthwise, and then pointwise, large and deep ones.
template <class Convolve>
int wrong_convolutions(const Convolve& convolve) {
    Random random(5);
    int wrong = 0;
    for (int turn = 0; turn < 120; ++turn) {
        const Index groups = draw(random, 1, 3), channels = turn % 2 == 0 ? 1 : draw(random, 2, 3),
                    filters = draw(random, 1, turn % 2 == 0 ? 2 : 8);
        wrong += wrong_convolution(convolve, random,
                                   {draw(random, 1, 2), groups * channels, groups * filters, groups,
                                    random_axis(random, 6, 3), random_axis(random, 45, 6)});
    }
    const auto same = [](Index input, Index kernel) { return WindowAxis{input, input, kernel, 1, kernel / 2, 1}; };
    const ConvGeometry others[] = {{2, 18, 14, 2, same(7, 1), same(7, 1)},
                                   {2, 70, 9, 1, same(1, 1), same(1, 1)},
                                   {2, 5, 5, 5, same(45, 3), same(50, 3)},
                                   {1, 1, 7, 1, same(30, 3), same(21, 3)},
                                   {1, 240, 7, 1, same(3, 3), same(4, 3)}};
    for (const ConvGeometry& g : others) wrong += wrong_convolution(convolve, random, g);
    return wrong;
}

inline int wrong_results(ByteSet set) {
    return wrong_products([set](const IntegerProduct& product) {
               multiply_bytes_as(set, product, 1, [](Index, IntegerProduct*) {});
           }) +
           wrong_convolutions([set](const IntegerConvolution& problem) { convolve_bytes_as(set, problem); });
}

} // namespace integer_checks
