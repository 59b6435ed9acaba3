// Edges of pooling, convolution and interpolation, and their layers. Written-out values are PyTorch's.
#include "nablatensor.hpp"

#include "support.hpp"

namespace test_windows {

using namespace support;

/// With one batch element and one channel.
Tensor line(const std::vector<double>& values) { return Tensor::from(values).reshape(1, 1, -1); }

TEST_CASE("ceil_mode keeps a window that overhangs, unless it starts in the padding") {
    const Tensor x = line({1, 2, 3, 4, 5, 6});
    const PoolOptions options = PoolOptions().stride(2).padding(1).ceil_mode(true);
    CHECK_SAME(x.avg_pool1d(3, options), line({1, 3, 5, 3}));
    CHECK_SAME(x.avg_pool1d(3, options.count_include_pad(false)), line({1.5, 3, 5, 6}));
    CHECK_SAME(line({0, 1, 2, 3, 4}).max_pool1d(2, options), line({0, 2, 4}));
    CHECK_SAME(line({0, 1}).max_pool1d(3, options.padding(0)), line({1}));
    CHECK_ERROR(ShapeError, line({0}).max_pool1d(3, options.padding(0)), "max_pool1d", "does not fit");
}

TEST_CASE("same() puts the greater half of its padding behind, and later padding replaces it") {
    const Tensor x = line({1, 2, 3, 4, 5}), w = line({1, 10});
    CHECK_SAME(x.conv1d(w, ConvOptions().same()), line({21, 32, 43, 54, 5}));
    CHECK_SAME(x.conv1d(w, ConvOptions().same().stride(3)), line({21, 54}));
    CHECK_SAME(x.conv1d(w, ConvOptions().same().padding_before(1)), line({10, 21, 32, 43, 54}));
    CHECK_SAME(x.max_pool1d(2, PoolOptions().same()), line({2, 4, 5}));
    CHECK_SAME(x.avg_pool1d(2, PoolOptions().same()), line({1.5, 3.5, 2.5}));
    CHECK_SAME(x.avg_pool1d(2, PoolOptions().same().count_include_pad(false)), line({1.5, 3.5, 5}));
    CHECK_SAME(line({1, 2}).conv_transpose1d(w, ConvOptions().same().stride(3)), line({1, 10, 0, 2, 20, 0}));
}

TEST_CASE("output_padding may pass the stride if it stays below the dilation") {
    const ConvOptions options = ConvOptions().dilation(3).output_padding(2);
    CHECK_SAME(line({1, 2, 3}).conv_transpose1d(line({1, 10}), options), line({1, 2, 3, 10, 20, 30, 0, 0}));
}

TEST_CASE("a dilated window may miss the input, or be far larger than it") {
    const PoolOptions options = PoolOptions().stride(1).dilation(2);
    CHECK_SAME(line({7}).max_pool1d(2, options.padding(1)), line({-inf}));
    CHECK_SAME(line({7}).dtype(I8).max_pool1d(2, options.padding(1)), line({-128}).dtype(I8));
    CHECK_SAME(line({3, 1, 2}).max_pool1d((1 << 30) + 1, options.same()), line({3, 1, 3}));
}

TEST_CASE("bad windows are refused by name") {
    const Tensor x = Tensor::ones({1, 2, 5}), w = Tensor::ones({2, 2, 2});
    const PoolOptions none;
    for (const PoolOptions& options : {none.stride(0), none.dilation(0), none.dilation(5), none.padding_after(-1),
                                       none.padding_before(2), none.stride(Int{1} << 62).ceil_mode(true)})
        CHECK_ERROR(ShapeError, x.avg_pool1d(2, options), "avg_pool1d", "(1, 2, 5)");
    CHECK_ERROR(ShapeError, x.max_pool2d({1, 1, 1}, none), "max_pool2d", "(1, 1, 1)");
    CHECK_ERROR(ShapeError, x.flatten().max_pool1d(2), "max_pool1d", "(C, L)");
    CHECK_ERROR(ShapeError, x.max_pool1d(2, 1, 2), "max_pool1d", "padding 2");
    CHECK_ERROR(ShapeError, x.adaptive_avg_pool1d(0), "adaptive_avg_pool1d", "pooled to 0");
    CHECK_ERROR(ShapeError, x.conv1d(w, ConvOptions().padding_after(-3)), "conv1d", "padding -3");
    for (const ConvOptions& options : {ConvOptions().output_padding(1), ConvOptions().output_padding(-1),
                                       ConvOptions().stride(2).same().output_padding(1)})
        CHECK_ERROR(ShapeError, x.conv_transpose1d(w, options), "conv_transpose1d", "output_padding");
}

TEST_CASE("interpolate has PyTorch's coordinates") {
    // 41 * (2 / 82) is just below 1 in F32.
    CHECK_SAME(nn::interpolate(line({0, 1}), 82).narrow(2, 40, 3), line({0, 0, 1}));
    const Tensor ramp = line({0, 1, 2, 3, 4});
    CHECK_SAME(nn::interpolate(ramp, ScaleFactor(1.7)), line({0, 0, 1, 1, 2, 2, 3, 4}));
    CHECK_CLOSE(nn::interpolate(ramp, ScaleFactor(1.7), Interpolation::Linear).narrow(2, 0, 3),
                line({0, 0.3823529412, 0.9705882353}), 1e-9);
    CHECK_SAME(nn::interpolate(ramp, ScaleFactor(1.1), Interpolation::Linear), ramp);
    CHECK_SAME(nn::interpolate(line({1, 4, 2}), {1, 6}, Interpolation::Bicubic),
               line({0.68359375, 1.75, 3.53125, 3.86328125, 2.55859375, 1.7890625}));
}

/// What linear interpolation does along one axis, as a dense matrix with a row for each output.
Tensor tents(Int inputs, Int outputs) {
    const double step = static_cast<double>(inputs) / static_cast<double>(outputs);
    const Tensor places = ((Tensor::arange(0, outputs).f64() + 0.5) * step - 0.5).clamp(0, inputs - 1);
    return (1 - (places.unsqueeze(1) - Tensor::arange(0, inputs).f64()).abs()).relu();
}

TEST_CASE("interpolate and its gradient over several strips, pieces and tasks") {
    // Planes, and the height and width before and after.
    const Int sizes[][5] = {{2, 45, 90, 101, 333}, {1, 140, 300, 67, 131}, {90, 7, 5, 14, 9},  {70, 1, 90, 1, 200},
                            {3, 9, 700, 40, 11},   {1, 300, 20, 3, 70},    {1, 1, 500, 1, 777}};
    Inputs inputs;
    for (const auto& size : sizes) {
        const Tensor down = tents(size[1], size[3]), across = tents(size[2], size[4]);
        const Tensor images = inputs.reals({size[0], size[1], size[2]});
        const Tensor upstream = inputs.reals({size[0], size[3], size[4]});
        const Tensor expected = down.matmul(images).matmul(across.transpose());
        const Tensor gradient = down.transpose().matmul(upstream).matmul(across);
        for (const DType dtype : {F32, F64}) {
            INFO(text(images.shape(), " ", dtype));
            const Var x = Var::leaf(images.dtype(dtype));
            const auto resized = [&](int count) {
                const Threads threads(count);
                return nn::interpolate(x, {size[3], size[4]}, Interpolation::Bilinear);
            };
            const Var y = resized(3);
            const double tolerance = dtype == F32 ? 1e-5 : 1e-11;
            CHECK_SAME(y, resized(1));
            CHECK_CLOSE(y.f64(), expected, tolerance);
            y.backward(upstream.dtype(dtype));
            CHECK_CLOSE(x.grad().f64(), gradient, tolerance);
        }
    }
    const Threads threads(3);
    const Tensor labels = inputs.whole({9, 31, 50}, U8);
    const Tensor repeated = labels.reshape(9, 31, 1, 50, 1).broadcast_to({9, 31, 4, 50, 2}).reshape(9, 124, 100);
    CHECK_SAME(nn::interpolate(labels, {124, 100}), repeated);
}

TEST_CASE("interpolate gives the same for channels that lie side by side") {
    const Threads threads(3);
    Inputs inputs;
    const std::pair<Shape, Dims> cases[] = {
        {{2, 21, 30, 40}, {33, 17}}, {{9, 7, 8}, {4, 15}}, {{2, 20, 30, 3}, {7, 5}}, {{3, 11, 19}, {25}}};
    for (const auto& [shape, size] : cases)
        for (const Interpolation mode :
             {Interpolation::Nearest, size.rank() == 1 ? Interpolation::Linear : Interpolation::Bicubic}) {
            const Var x = Var::leaf(inputs.reals(shape).f32()), view = x.movedim(-1, -1 - size.rank());
            const Var y = nn::interpolate(view, size, mode), planar = nn::interpolate(view.contiguous(), size, mode);
            const Tensor upstream = inputs.reals(y.shape()).f32();
            CHECK(y.is_contiguous() == (shape[-1] == 3));
            CHECK_CLOSE(y, planar, 1e-5);
            CHECK_CLOSE(grad((y * upstream).sum(), {x})[0], grad((planar * upstream).sum(), {x})[0], 1e-5);
        }
}

TEST_CASE("an infinity spoils only the outputs that depend on it") {
    for (const Int rows : {1, 20}) {
        const auto in_rows = [&](const std::vector<double>& values) {
            return line(values).f32().broadcast_to({1, rows, static_cast<Int>(values.size())});
        };
        const Tensor x = in_rows({1, 3, inf, 5});
        CHECK_SAME(nn::interpolate(x, {rows, 7}, Interpolation::Bilinear, true), in_rows({1, 2, 3, inf, inf, inf, 5}));
        CHECK_SAME(nn::interpolate(x, {rows, 4}, Interpolation::Bicubic), x);
        const Var leaf = Var::leaf(in_rows({0, 0, 0, 0, 0, 0, 0}));
        nn::interpolate(leaf, 4, Interpolation::Linear, true).backward(x);
        CHECK_SAME(leaf.grad(), in_rows({1, 0, 3, 0, inf, 0, 5}));
    }
}

TEST_CASE("the gradient of a great enlargement loses no digits") {
    const Var x = Var::leaf(Tensor::ones({1, 1, 1}));
    nn::interpolate(x, 100000).backward(Tensor::full({1, 1, 100000}, 0.1));
    CHECK_CLOSE(x.grad(), Tensor::full({1, 1, 1}, 10000), 1e-7);
}

TEST_CASE("interpolate refuses by name") {
    const Tensor x = Tensor::ones({1, 2, 3, 4});
    CHECK_ERROR(ShapeError, nn::interpolate(x, {0, 2}), "interpolate", "(1, 2, 3, 4)", "cannot become 0");
    CHECK_ERROR(ShapeError, nn::interpolate(x, {2, 2, 2}), "interpolate", "(2, 2, 2)");
    CHECK_ERROR(ShapeError, nn::interpolate(x, 2, Interpolation::Linear), "interpolate", "Bilinear");
    CHECK_ERROR(ShapeError, nn::interpolate(x.narrow(3, 0, 0), 2), "interpolate", "extent of 0");
    CHECK_ERROR(ShapeError, nn::interpolate(x.flatten(), 2), "interpolate", "(N, C, L)");
    CHECK_ERROR(Error, nn::interpolate(x, 2, Interpolation::Nearest, true), "interpolate", "align_corners");
    CHECK_ERROR(MemoryError, nn::interpolate(x, 1 << 30), "interpolate");
    for (const double factor : {0.0, -1.0, 0.1, 1e30, inf, not_a_number})
        CHECK_ERROR(ShapeError, nn::Upsample(ScaleFactor(factor))(x), "Upsample", "positive");
}

TEST_CASE("the layers of windows") {
    const Tensor x = Inputs().whole({2, 4, 5, 7}, F32), signals = x.flatten(2);
    const PoolOptions options = PoolOptions().stride(2, 1).ceil_mode(true);
    CHECK_SAME(nn::MaxPool2d({3, 2})(x), x.max_pool2d({3, 2}, PoolOptions().stride(3, 2)));
    CHECK_SAME(max_pool2d(x, {x.shape().size(), 2}), x.max_pool2d({4, 2}));
    CHECK_SAME((nn::MaxPool2d{3, 2}(x)), x.max_pool2d(3, 2));
    CHECK_SAME(nn::AvgPool2d({2, 3}, options)(Var::leaf(x)), x.avg_pool2d({2, 3}, options));
    CHECK_SAME(nn::MaxPool1d(3, options)(signals), signals.max_pool1d(3, 1));
    CHECK_SAME(nn::AvgPool1d(3, 2, 1)(signals), signals.avg_pool1d(3, 2, 1));
    CHECK_CLOSE(nn::AdaptiveAvgPool1d({5})(signals), signals.avg_pool1d(7), 1e-6);
    CHECK_SAME(nn::Upsample(8)(x), nn::interpolate(x, {8, 8}));
    CHECK_SAME(nn::Upsample({8})(signals), nn::interpolate(signals, 8));
    CHECK_SAME(nn::Upsample({3, 4})(x), nn::interpolate(x, {3, 4}));
    CHECK_SAME(nn::Upsample(ScaleFactor(2), Interpolation::Bicubic, true)(x),
               nn::interpolate(x, {10, 14}, Interpolation::Bicubic, true));
    CHECK_ERROR(ShapeError, nn::MaxPool1d({2, 2}), "MaxPool1d", "kernel");

    Random random(1);
    const ConvOptions twice = ConvOptions().stride(2).output_padding(1).groups(2);
    const nn::ConvTranspose2d up(4, 50, {2, 2}, random, twice);
    CHECK(up.weight.shape() == Shape{4, 25, 2, 2});
    CHECK(std::abs(up.weight.abs().max().item() - 0.095) < 0.005); // the bound is 1 / sqrt(25 * 2 * 2)
    CHECK_SAME(up(x), x.conv_transpose2d(up.weight, up.bias, twice));
    const nn::ConvTranspose1d plain(4, 6, 3, random, twice, false);
    CHECK_SAME(plain(signals), signals.conv_transpose1d(plain.weight, twice));
}

TEST_CASE("the layers of gated activations, and PReLU's slopes") {
    const Tensor x = tensor({{-2.0, -1.0}, {4.0, -3.0}}).f32();
    CHECK_SAME(nn::Hardsigmoid()(x), x.hardsigmoid());
    CHECK_SAME(nn::Hardswish()(x), x.hardswish());
    CHECK_SAME(nn::Mish()(x), x.mish());
    CHECK_SAME(nn::LogSigmoid()(x), x.log_sigmoid());
    CHECK_SAME(nn::PReLU()(x), tensor({{-0.5, -0.25}, {4.0, -0.75}}).f32());
    const nn::PReLU layer(2, 0.5);
    layer(x).sum().backward();
    CHECK_SAME(layer.parameters()[0].grad(), tensor({-2, -4}).f32());
    CHECK_ERROR(ShapeError, nn::PReLU(3)(x), "PReLU", "channel");
}

} // namespace test_windows
