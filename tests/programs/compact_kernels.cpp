// flags: -fno-exceptions -DNABLA_NO_HEAP -DNABLA_NO_THREADS -DNABLA_NO_SIMD -O0
// The kernels that microcontrollers get, against plain loops. Only convolution gets an Arena for workspace.
// The inputs are small whole numbers, whose sums are exact in any order.
#include "nablatensor.hpp"

#include <random>

using namespace nabla::detail;

namespace {

static_assert(is_compact);

std::vector<float> whole_numbers(Index count) {
    static std::minstd_rand random(1);
    std::vector<float> numbers(to_size(count));
    for (float& number : numbers) number = static_cast<float>(random() % 9) - 4;
    return numbers;
}

void require(bool holds, const char* what) {
    if (!holds) fatal(what);
}

/// Two products of (3, depth) by (depth, 2), in which `a` is read backwards and b is transposed.
void check_products(Index depth, bool accumulate) {
    const std::vector<float> a = whole_numbers(6 * depth + 1), b = whole_numbers(2 * depth + 1),
                             biases = whole_numbers(5);
    const std::vector<float> before = whole_numbers(12);
    std::vector<float> c = before;
    const Product<float> first{{&a.back(), 3, depth, -depth, -1},
                               {b.data(), depth, 2, 1, depth},
                               {c.data(), 3, 2, 2, 1},
                               -0.5F,
                               accumulate,
                               biases.data(),
                               biases.data() + 2};
    multiply_batched_as<float>(untyped(first), 2, -3 * depth, 1);
    for (std::size_t i = 0, terms = to_size(depth); i < c.size(); ++i) {
        float sum = 0;
        for (std::size_t k = 0; k < terms; ++k) sum += a[(6 - i / 2) * terms - k] * b[i / 6 + i % 2 * terms + k];
        require(c[i] == (accumulate ? before[i] : 0) - sum / 2 + biases[i % 2] + biases[2 + i / 2 % 3], "a product");
    }
}

void check_reductions(const AxisSplit& split) {
    const std::size_t length = to_size(split.length), inner = to_size(split.inner),
                      count = to_size(split.outer) * inner;
    const std::vector<float> x = whole_numbers(split.outer * split.length * split.inner);
    const std::vector<float> centres = whole_numbers(split.outer * split.inner);
    std::vector<float> deviations(count), minima(count);
    std::vector<Index> lowest(count), highest(count);
    reduce_axis<DeviationReducer>(x.data(), deviations.data(), split, centres.data());
    reduce_axis<MinReducer>(x.data(), minima.data(), split);
    locate_extremes<MinReducer>(x.data(), lowest.data(), split);
    locate_extremes<MaxReducer>(x.data(), highest.data(), split);
    for (std::size_t outer = 0, i = 0; i < count; ++outer)
        for (std::size_t column = 0; column < inner; ++column, ++i) {
            std::vector<float> line;
            for (std::size_t k = 0; k < length; ++k) line.push_back(x[(outer * length + k) * inner + column]);
            float deviation = 0;
            for (const float value : line) deviation += (value - centres[i]) * (value - centres[i]);
            require(deviations[i] == deviation, "a sum of squared deviations");
            require(minima[i] == *std::min_element(line.begin(), line.end()), "a minimum");
            require(lowest[i] == std::min_element(line.begin(), line.end()) - line.begin(), "the first minimum");
            require(highest[i] == std::max_element(line.begin(), line.end()) - line.begin(), "the first maximum");
        }
}

WindowAxis window(Index input, Index kernel, Index stride, Index pad, Index dilation) {
    return {input, (input + 2 * pad - dilation * (kernel - 1) - 1) / stride + 1, kernel, stride, pad, dilation};
}

/// Calls `function(tap, position in the plane)` for those taps of an output pixel that miss the padding.
template <class Function>
void for_taps(const WindowAxis& y, const WindowAxis& x, Index pixel, const Function& function) {
    for (Index tap = 0; tap < y.kernel * x.kernel; ++tap) {
        const Index row = pixel / x.output * y.stride - y.pad + tap / x.kernel * y.dilation;
        const Index column = pixel % x.output * x.stride - x.pad + tap % x.kernel * x.dilation;
        if (row >= 0 && row < y.input && column >= 0 && column < x.input) function(tap, row * x.input + column);
    }
}

void check_convolution(const ConvGeometry& g) {
    const Index area = g.y.input * g.x.input, pixels = g.y.output * g.x.output, channels = g.in_channels / g.groups;
    const std::vector<float> input = whole_numbers(g.batch * g.in_channels * area);
    const std::vector<float> weights = whole_numbers(weight_count(g)), bias = whole_numbers(g.out_channels);
    std::vector<float> output(to_size(g.batch * g.out_channels * pixels));
    char buffer[1024];
    nabla::Arena arena(buffer, sizeof buffer);
    const nabla::Arena::Use use(arena);
    conv_forward(g, input.data(), weights.data(), bias.data(), output.data());
    for (Index i = 0; to_size(i) < output.size(); ++i) {
        const Index filter = i / pixels % g.out_channels,
                    first_plane = i / pixels / (g.out_channels / g.groups) * channels;
        float sum = bias[to_size(filter)];
        for (Index channel = 0; channel < channels; ++channel)
            for_taps(g.y, g.x, i % pixels, [&](Index tap, Index position) {
                sum += weights[to_size((filter * channels + channel) * g.y.kernel * g.x.kernel + tap)] *
                       input[to_size((first_plane + channel) * area + position)];
            });
        require(output[to_size(i)] == sum, "a convolution");
    }
}

void check_pooling(const WindowAxis& y, const WindowAxis& x) {
    const Index area = y.input * x.input, pixels = y.output * x.output;
    const std::vector<float> input = whole_numbers(3 * area);
    std::vector<float> maxima(to_size(3 * pixels)), quarters = maxima;
    pool_planes<MaxReducer>(input.data(), maxima.data(), 3, y, x, 1.0F);
    pool_planes<SumReducer>(input.data(), quarters.data(), 3, y, x, 4.0F);
    for (Index i = 0; i < 3 * pixels; ++i) {
        float maximum = -9, sum = 0;
        for_taps(y, x, i % pixels, [&](Index, Index position) {
            maximum = std::max(maximum, input[to_size(i / pixels * area + position)]);
            sum += input[to_size(i / pixels * area + position)];
        });
        require(maxima[to_size(i)] == maximum && quarters[to_size(i)] == sum / 4, "a pooling");
    }
}

void check_nan() {
    const float nan = std::numeric_limits<float>::quiet_NaN(), x[] = {1, 3, nan, 9, nan, -9};
    float maximum = 0;
    Index lowest = 0, highest = 0;
    reduce_axis<MaxReducer>(x, &maximum, {1, 6, 1});
    locate_extremes<MinReducer>(x, &lowest, {1, 6, 1});
    locate_extremes<MaxReducer>(x, &highest, {1, 6, 1});
    require(std::isnan(maximum) && lowest == 2 && highest == 2, "NaN as the extreme");
}

/// A running sum of these would be off by 1%.
void check_long_sums() {
    constexpr Index count = 1 << 20;
    const std::vector<float> tenths(count, 0.1F);
    const float one = 1, expected = 0.1F * count;
    float sum = 0, dot = 0;
    reduce_axis<SumReducer>(tenths.data(), &sum, {1, count, 1});
    gemm<float>({{tenths.data(), 1, count, 0, 1}, {&one, count, 1, 0, 0}, {&dot, 1, 1, 1, 1}});
    require(std::abs(sum / expected - 1) < 2e-6F && std::abs(dot / expected - 1) < 2e-6F, "a long sum");
}

} // namespace

int main() {
    for (const Index depth : {0, 1, 7, 128, 129, 1001})
        for (const bool accumulate : {false, true}) check_products(depth, accumulate);
    for (const Index length : {1, 2, 64, 65, 1001})
        for (const Index inner : {1, 3}) check_reductions({2, length, inner});
    for (const Index groups : {1, 2, 4}) {
        check_convolution({2, 4, 8, groups, window(5, 3, 1, 1, 1), window(6, 3, 1, 1, 1)});
        check_convolution({2, 4, 4, groups, window(9, 2, 3, 4, 2), window(11, 4, 2, 0, 3)});
    }
    check_pooling(window(5, 2, 2, 0, 1), window(8, 2, 2, 0, 1));
    check_pooling(window(7, 3, 2, 1, 1), window(4, 3, 1, 1, 1));
    check_nan();
    check_long_sums();
}
