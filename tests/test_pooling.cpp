// The vector paths of pooling, forward and backward, against loops over single windows.
#include "nablatensor.hpp"

#include "support.hpp"

namespace test_pooling {

using namespace support;

struct Pooled {
    std::vector<double> values, gradient;
};

Pooled by_definition(const Tensor& images, const Tensor& upstream, Int kernel, Int stride, Int pad, bool is_max) {
    const Int height = images.shape()[1], width = images.shape()[2];
    const std::vector<double> x = images.to_vector<double>();
    Pooled result{{}, std::vector<double>(x.size())};
    for_positions(upstream.shape(), [&](const Dims& at) {
        std::vector<std::size_t> window;
        for (Int row = at[1] * stride - pad; row < at[1] * stride - pad + kernel; ++row)
            for (Int column = at[2] * stride - pad; column < at[2] * stride - pad + kernel; ++column)
                if (row >= 0 && row < height && column >= 0 && column < width)
                    window.push_back(static_cast<std::size_t>((at[0] * height + row) * width + column));
        const auto is_less = [&](std::size_t a, std::size_t b) { return !std::isnan(x[a]) && !(x[b] <= x[a]); };
        if (is_max) window = {*std::max_element(window.begin(), window.end(), is_less)};
        const double divisor = is_max ? 1 : static_cast<double>(kernel * kernel);
        result.values.push_back(0);
        for (const std::size_t i : window) {
            result.values.back() += x[i] / divisor;
            result.gradient[i] += upstream.at(at) / divisor;
        }
    });
    return result;
}

void check_pooling(const Tensor& images, Int kernel, Int stride, Int pad, bool is_max) {
    INFO(text(images.shape(), " ", images.dtype(), " by ", Dims{kernel, stride, pad}, is_max ? " max" : " average"));
    const Var x = Var::leaf(images);
    const Var y = is_max ? x.max_pool2d(kernel, stride, pad) : x.avg_pool2d(kernel, stride, pad);
    const Tensor upstream = Inputs().whole(y.shape(), y.dtype(), 1, 9);
    const Pooled expected = by_definition(images, upstream, kernel, stride, pad, is_max);
    const double tolerance = is_max ? 0 : 1e-6;
    CHECK_CLOSE(y, Tensor::from(expected.values, y.shape()), tolerance);
    for (const bool create_graph : {false, true})
        CHECK_CLOSE(grad((y * upstream).sum(), {x}, create_graph)[0], Tensor::from(expected.gradient, x.shape()),
                    tolerance);
}

TEST_CASE("pooling and its gradient, for rows of any length, with ties, NaN and -inf") {
    Inputs inputs;
    const Int windows[][3] = {{2, 2, 0}, {3, 2, 1}, {3, 2, 0}, {3, 1, 1}, {2, 2, 1},
                              {3, 3, 0}, {1, 1, 0}, {2, 1, 1}, {2, 3, 0}, {5, 9, 2}};
    for (const Int width : {3, 4, 7, 14, 16, 17, 34, 67}) {
        const Tensor whole = inputs.whole({3, 4 + width % 3, width}, F64, -9, 9);
        const Tensor images = where(whole.eq(9), not_a_number, where(whole.lt(-3), -inf, (whole / 3).floor()));
        for (const auto& [kernel, stride, pad] : windows) {
            for (const DType dtype : {F32, F64}) {
                check_pooling(images.dtype(dtype), kernel, stride, pad, true);
                check_pooling(whole.dtype(dtype), kernel, stride, pad, false);
            }
        }
    }
    check_pooling(Tensor::full({2, 5, 20}, -inf), 3, 2, 1, true);
}

TEST_CASE("no task of a pooling writes to another's planes") {
    const Threads threads(3);
    const Tensor images = Inputs().whole({900, 7, 6}, F32);
    for (const bool is_max : {true, false}) check_pooling(images, 2, 2, 0, is_max);
    check_pooling(images, 3, 2, 1, true);
    for (const bool is_max : {true, false}) check_pooling(Inputs().whole({27, 40, 41}, F32), 2, 2, 0, is_max);
}

} // namespace test_pooling
