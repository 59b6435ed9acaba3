// flags: -fno-exceptions -DNABLA_NO_HEAP -DNABLA_NO_THREADS -DNABLA_NO_SIMD -O0
// The kernels that microcontrollers get, against plain loops. There is no Arena, so taking any workspace is fatal.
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
    gemm_batched(first, 2, -3 * depth, 1);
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
    check_nan();
    check_long_sums();
}
