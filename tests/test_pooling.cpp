// The vector paths of pooling, forward and backward, against loops over single windows.
#include "nablatensor.hpp"

#include "support.hpp"

namespace test_pooling {

using namespace support;

struct Pooled {
    std::vector<double> values, gradient;
};

/// The options have a stride, and not `same`.
Pooled by_definition(const Tensor& images, const Tensor& upstream, const Dims& kernel, const PoolOptions& o,
                     bool is_max) {
    const Int height = images.shape()[1], width = images.shape()[2];
    const std::vector<double> x = images.to_vector<double>();
    Pooled result{{}, std::vector<double>(x.size())};
    for_positions(upstream.shape(), [&](const Dims& at) {
        std::vector<std::size_t> window;
        double count = 0;
        for (Int tap = 0; tap < kernel[0] * kernel[-1]; ++tap) {
            const Int row = at[1] * o.stride().height - o.padding().height + tap / kernel[-1] * o.dilation().height;
            const Int column = at[2] * o.stride().width - o.padding().width + tap % kernel[-1] * o.dilation().width;
            const bool is_inside = row >= 0 && row < height && column >= 0 && column < width;
            const bool is_padded = row < height + o.padding_after().height && column < width + o.padding_after().width;
            if (is_inside) window.push_back(static_cast<std::size_t>((at[0] * height + row) * width + column));
            count += o.count_include_pad() ? is_padded : is_inside;
        }
        const auto is_less = [&](std::size_t a, std::size_t b) { return !std::isnan(x[a]) && !(x[b] <= x[a]); };
        if (is_max) window = {*std::max_element(window.begin(), window.end(), is_less)};
        const double divisor = is_max ? 1 : count;
        result.values.push_back(0);
        for (const std::size_t i : window) {
            result.values.back() += x[i] / divisor;
            result.gradient[i] += upstream.at(at) / divisor;
        }
    });
    return result;
}

void check_pooling(const Tensor& images, const Dims& kernel, const PoolOptions& options, bool is_max) {
    INFO(text(images.shape(), " ", images.dtype(), " by ", kernel, " with stride ", options.stride().width,
              " and padding ", options.padding().width, is_max ? " max" : " average"));
    const Var x = Var::leaf(images);
    const Var y = is_max ? x.max_pool2d(kernel, options) : x.avg_pool2d(kernel, options);
    const Tensor upstream = Inputs().whole(y.shape(), y.dtype(), 1, 9);
    const Pooled expected = by_definition(images, upstream, kernel, options, is_max);
    const double tolerance = is_max ? 0 : 1e-6;
    CHECK_CLOSE(y, Tensor::from(expected.values, y.shape()), tolerance);
    for (const bool create_graph : {false, true})
        CHECK_CLOSE(grad((y * upstream).sum(), {x}, create_graph)[0], Tensor::from(expected.gradient, x.shape()),
                    tolerance);
}

void check_pooling(const Tensor& images, Int kernel, Int stride, Int pad, bool is_max) {
    check_pooling(images, kernel, PoolOptions().stride(stride).padding(pad), is_max);
}

Tensor with_ties_and_holes(const Tensor& whole) {
    return where(whole.eq(9), not_a_number, where(whole.lt(-3), -inf, (whole / 3).floor()));
}

TEST_CASE("pooling and its gradient, for rows of any length, with ties, NaN and -inf") {
    Inputs inputs;
    const Int windows[][3] = {{2, 2, 0}, {3, 2, 1}, {3, 2, 0}, {3, 1, 1}, {2, 2, 1},
                              {3, 3, 0}, {1, 1, 0}, {2, 1, 1}, {2, 3, 0}, {5, 9, 2}};
    for (const Int width : {3, 4, 7, 14, 16, 17, 34, 67}) {
        const Tensor whole = inputs.whole({3, 4 + width % 3, width}, F64, -9, 9);
        const Tensor images = with_ties_and_holes(whole);
        for (const auto& [kernel, stride, pad] : windows) {
            for (const DType dtype : {F32, F64}) {
                check_pooling(images.dtype(dtype), kernel, stride, pad, true);
                check_pooling(whole.dtype(dtype), kernel, stride, pad, false);
            }
        }
    }
    check_pooling(Tensor::full({2, 5, 20}, -inf), 3, 2, 1, true);
    for (const bool is_max : {true, false}) // a few long windows
        check_pooling(inputs.whole({2, 2, 43}, F32), {1, 40}, PoolOptions().stride(1), is_max);
}

TEST_CASE("pooling with any options") {
    Inputs inputs;
    for (int trial = 0; trial < 300; ++trial) {
        // Every fourth differs in few respects from 2x2 windows that do not overlap, which have their own kernels.
        const auto any = [&](Int usual, Int low, Int high) {
            return trial % 4 == 0 && inputs.integer(0, 5) > 0 ? usual : inputs.integer(low, high);
        };
        const Int height = any(2, 1, 3), width = any(2, 1, 4);
        const Dims stride{any(2, 1, 3), any(2, 1, 3)}, dilation{any(1, 1, 2), trial % 3 == 1 ? any(1, 1, 3) : 1};
        const Dims pads{any(0, 0, height - 1), any(0, 0, width - 1), any(0, 0, height - 1), any(0, 0, width - 1)};
        const PoolOptions options = PoolOptions()
                                        .stride(stride[0], stride[1])
                                        .dilation(dilation[0], dilation[1])
                                        .padding_before(pads[0], pads[1])
                                        .padding_after(pads[2], pads[3])
                                        .ceil_mode(inputs.integer(0, 1) == 1)
                                        .count_include_pad(trial % 3 == 0);
        const Shape shape{2, inputs.integer(5, 7), inputs.integer(10, 37)};
        const Tensor whole = inputs.whole(shape, F64, -9, 9);
        const DType dtype = trial % 5 == 0 ? F64 : F32;
        INFO(text("trial ", trial));
        check_pooling(with_ties_and_holes(whole).dtype(dtype), {height, width}, options, true);
        check_pooling(whole.dtype(dtype), {height, width}, options, false);
    }
}

TEST_CASE("no task of a pooling writes to another's planes") {
    const Threads threads(3);
    const Tensor images = Inputs().whole({900, 7, 6}, F32);
    for (const bool is_max : {true, false}) check_pooling(images, 2, 2, 0, is_max);
    check_pooling(images, 3, 2, 1, true);
    for (const bool is_max : {true, false}) check_pooling(Inputs().whole({27, 40, 41}, F32), 2, 2, 0, is_max);
}

} // namespace test_pooling
