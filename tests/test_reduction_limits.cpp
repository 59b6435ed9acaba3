// Reductions at the ends of the range, at their corners, of rank 0, and of large tensors in narrow dtypes.
#include "support.hpp"

using namespace support;

namespace {

/// Equal within a relative tolerance, however small the expected values are.
bool agrees(const Var& actual, const std::vector<double>& expected, double tolerance = 2e-6) {
    const std::vector<double> values = actual.to_vector<double>();
    const bool same =
        std::equal(values.begin(), values.end(), expected.begin(), expected.end(), [&](double a, double b) {
            return a == b || (std::isfinite(b) && std::abs(a - b) <= tolerance * std::abs(b));
        });
    if (!same) MESSAGE(text(actual));
    return same;
}

/// Whether the plain pass and the recorded one both give this gradient.
bool has_gradient(Var (*function)(const Var&), const Tensor& at, const std::vector<double>& expected) {
    const Var x = Var::leaf(at);
    return agrees(grad(function(x).sum(), {x})[0], expected) && agrees(grad(function(x).sum(), {x}, true)[0], expected);
}

} // namespace

TEST_CASE("a product leaves the range only if its result does") {
    CHECK_SAME(Tensor::arange(0, 50, 0.5).product(), tensor({0}));
    CHECK_SAME(Tensor::arange(0, 500, 0.5, F64).flip(0).product(), tensor({0}));
    CHECK_SAME(tensor({{inf, 0}, {not_a_number, 0}, {1e30, -1e30}, {1e-30, 1e-30}}).product(1),
               tensor({not_a_number, not_a_number, -inf, 0}));
    for (const DType dtype : {F32, BF16, F64}) {
        // Two of the middle size give a subnormal number, which has too few digits for 1.25^2.
        for (const Int exponent : dtype == F64 ? Dims(1000, 536) : Dims(120, 74)) {
            const double large = std::ldexp(1.0, static_cast<int>(exponent)), small = 1.25 / large;
            std::vector<double> factors{small, small, large, large};
            do {
                const Tensor x = Tensor::from(factors).dtype(dtype);
                CHECK_SAME(x.product(), tensor({1.5625}));
                for (const Tensor& rows : layouts(stack({x, x.ones_like(), x.flip(0)}).dtype(dtype))) {
                    CHECK_SAME(rows.product(1), tensor({1.5625, 1, 1.5625}));
                    CHECK_SAME(rows.reshape(3, 2, 2).transpose(0, 1).product({0, 2}), tensor({1.5625, 1, 1.5625}));
                }
            } while (std::next_permutation(factors.begin(), factors.end()));
        }
        const Tensor there_and_back = concat({Tensor::full({20000}, 4, dtype), Tensor::full({20000}, 0.25, dtype)});
        CHECK_SAME(there_and_back.product(), tensor({1}));
    }
}

TEST_CASE("the gradient of a product leaves the range only where it must") {
    const auto whole = [](const Var& x) { return x.product(); };
    CHECK(has_gradient(whole, tensor({1e30, 1e30, 0, 1e-30}), {0, 0, 1e30, 0}));
    CHECK(has_gradient(whole, tensor({1e30, 1e30, 1e-30, 1e-30}), {1e-30, 1e-30, 1e30, 1e30}));
    CHECK(has_gradient(whole, tensor({1e300, 1e300, -1e-300, 1e-300}, F64), {-1e-300, -1e-300, 1e300, -1e300}));
    CHECK(has_gradient([](const Var& x) { return x.product() * 1e-30; }, tensor({1e30, 1e30, 0}), {0, 0, 1e30}));
    CHECK(has_gradient([](const Var& x) { return x.product(0); }, tensor({{1e30, 1}, {1e30, 2}, {0, 3}, {0, 4}}),
                       {0, 24, 0, 12, 0, 8, 0, 6}));
    std::vector<double> at_zero(100);
    at_zero[0] = inf;
    CHECK(has_gradient(whole, Tensor::arange(0, 50, 0.5), at_zero));
    CHECK(agrees(hessian(whole, tensor({1e20, 1e-20, 3})), {0, 3, 1e-20, 3, 0, 1e20, 1e-20, 1e20, 0}));
}

TEST_CASE("sums, means and spreads of numbers near the ends of the range") {
    CHECK(agrees(tensor({2e38, 3e38}).stddev(), {5e37}));
    for (const DType dtype : {F32, F64}) {
        const double top = dtype == F32 ? 1e38 : 5e307, root = std::sqrt(2);
        for (const Tensor& x : layouts(tensor({{2 * top, 3 * top}, {1, 3}, {3 * top, 3 * top}}, dtype))) {
            CHECK(agrees(x.mean(1), {2.5 * top, 2, 3 * top}));
            CHECK(agrees(x.stddev(1), {0.5 * top, 1, 0}));
            CHECK(agrees(x.variance(1), {inf, 1, 0}));
            CHECK(agrees(x.sum(1), {inf, 4, inf}));
        }
        CHECK(agrees(Tensor::full({300, 40}, -3 * top, dtype).mean(0), std::vector(40, -3 * top)));
        CHECK(agrees(tensor({3 * top, 3 * top, 3 * top, -3 * top, -3 * top}, dtype).sum(), {3 * top}));
        CHECK(agrees(tensor({3 * top, -3 * top, 3 * top, -3 * top, 3 * top}, dtype).sum(), {3 * top}));

        // The second deviation is out of range itself.
        const Tensor apart = tensor({3 * top, -3 * top, 3 * top}, dtype);
        CHECK(agrees(apart.stddev(), {2 * root * top}));
        CHECK(has_gradient([](const Var& x) { return x.stddev(); }, apart, {root / 6, -root / 3, root / 6}));
        CHECK(has_gradient([](const Var& x) { return x.variance(); }, apart, {top / 0.75, -top / 0.375, top / 0.75}));
        CHECK(has_gradient([](const Var& x) { return x.norm(); }, apart.narrow(0, 0, 2), {1 / root, -1 / root}));
        CHECK(has_gradient([](const Var& x) { return x.logsumexp(); }, apart, {0.5, 0, 0.5}));
    }
    CHECK(agrees(tensor({1.5e19, -1.5e19, 1.5e19, -1.5e19}).variance(), {2.25e38}));
    // Neighbouring floats, whose mean is rounded by as much as they differ, and floats a little farther apart.
    CHECK(agrees(tensor({0x1p23, 0x1p23 + 1}).variance(), {0.25}));
    CHECK(agrees(tensor({0x1p23, 0x1p23 + 1, 0x1p23 + 7}).variance(), {86.0 / 9}));
    CHECK(agrees(tensor({0x1p127, 0x1.8p127}, BF16).stddev(), {0x1p125}));
    CHECK_SAME(tensor({{inf, -3e38, -3e38}, {inf, -inf, 1}}).mean(1), tensor({inf, not_a_number}));
    if (has_subnormal_floats)
        CHECK(has_gradient([](const Var& x) { return x.norm(); }, tensor({0x1p-149, 0x2p-149}),
                           {std::sqrt(0.2), std::sqrt(0.8)}));
}

TEST_CASE("a loss overflows only if its mean does") {
    CHECK_CLOSE(nn::cross_entropy(tensor({{2e38, 0}, {2e38, 0}, {0, 0}}), tensor({1, 1, -100})), tensor({2e38}), 1e-6);
    CHECK_CLOSE(nn::cross_entropy(tensor({{1e308, 0}, {1e308, 0}}, F64), tensor({1, 1})), tensor({1e308}, F64), 1e-15);
    CHECK_CLOSE(nn::mse_loss(tensor({2e19, 0, 0, 0}), Tensor::zeros({4})), tensor({1e38}), 1e-6);
    CHECK_CLOSE(nn::mse_loss(tensor({2e154, 0, 0, 0}, F64), Tensor::zeros({4})), tensor({1e308}, F64), 1e-15);
    CHECK_SAME(nn::mse_loss(tensor({4e19, 0, 0, 0}), Tensor::zeros({4})), tensor({inf}));
}

TEST_CASE("second derivatives at the corner of a norm are NaN, and nowhere else") {
    const Tensor unknown = Tensor::full({2, 2}, not_a_number);
    CHECK_SAME(hessian([](const Var& x) { return x.norm().square(); }, tensor({0, 0})), unknown);
    CHECK_SAME(hessian([](const Var& x) { return x.norm(); }, tensor({0, 0})), unknown);
    CHECK_SAME(hessian([](const Var& x) { return x.stddev().square(); }, tensor({7, 7})), unknown);
    CHECK_SAME(hessian([](const Var& x) { return x.variance(); }, tensor({7, 7})), tensor({{0.5, -0.5}, {-0.5, 0.5}}));
    CHECK_CLOSE(hessian([](const Var& x) { return x.reshape(2, 2).norm(1).square().sum(); }, tensor({0, 0, 3, 4})),
                concat({unknown.pad(1, 0, 2), (Tensor::eye(2) * 2).pad(1, 2, 0)}), 1e-6);
    CHECK(has_gradient([](const Var& x) { return x.norm().square(); }, tensor({0, 0}), {0, 0}));
    CHECK_SAME(jvp([](const Var& x) { return x.norm(); }, tensor({0, 0}), tensor({1, 2})).product, tensor({0}));

    // The distance from a point to itself never leaves the corner, and a masked norm has no part in the loss.
    CHECK_DERIVATIVES((x.unsqueeze(0) - x.unsqueeze(1)).norm(-1), Inputs().reals({3, 2}));
    const Var x = Var::leaf(tensor({{0, 0}, {0, 2}}));
    const Var slope = grad((x.norm(1) * tensor({0, 1})).sum(), {x}, true)[0];
    CHECK_SAME(grad(slope.sum(), {x})[0], tensor({{0, 0}, {0.5, 0}}));
}

TEST_CASE("a tensor of rank 0 has the axes 0 and -1") {
    CHECK_DERIVATIVES(x.sum(0) * x.product(0) * x.max(-1) + x.norm(0) * x.logsumexp(0) + x.mean(0) * x.cumsum(0) +
                          x.softmax() + x.variance(0) + x.sort().values,
                      tensor(0.7));
    const Tensor x = tensor(-2);
    for (const int axis : {0, -1}) {
        for (const Tensor& same : {x.sum(axis), x.sum(axis, true), x.mean(axis), x.product(axis), x.max(axis),
                                   x.min(axis, true), x.logsumexp(axis), -x.norm(axis), x.cumsum(axis), x.flip(axis),
                                   x.squeeze(axis), x.transpose(0, axis), x.sort(axis).values, x.topk(1, axis).values,
                                   x.topk(0, axis).values, x.gather(tensor(0), axis), x.take(tensor(0), axis)})
            CHECK_SAME(same, x);
        for (const Tensor& zero : {x.variance(axis), x.stddev(axis), x.argmax(axis), x.argmin(axis),
                                   x.log_softmax(axis), x.sort(axis).indices, x.scatter_add(tensor(0), -x, axis)})
            CHECK_SAME(zero, tensor(0));
        for (const Tensor& one : {x.softmax(axis), x.any(axis), x.all(axis, true)}) CHECK_SAME(one, tensor(1));
    }
    CHECK_SAME(x.gather(tensor({0, 0}), 0), tensor({-2, -2}));
    CHECK_SAME(tensor({1, 2}).gather(tensor(1), 0), tensor(2));
    CHECK_SAME(tensor({1, 2}).scatter_add(tensor(1), x, 0), tensor({1, 0}));
    CHECK_ERROR(ShapeError, x.sum(1), "sum", "axis 1", "rank 0");
    CHECK_ERROR(ShapeError, x.sum({0, -1}), "sum", "twice");
    CHECK_ERROR(ShapeError, x.cumsum(-2), "cumsum", "axis -2");
    CHECK_ERROR(ShapeError, x.topk(2), "topk", "2 elements");
    CHECK_ERROR(ShapeError, x.permute(0), "permute");
    CHECK_ERROR(ShapeError, x.narrow(0, 0, 1), "narrow");
}

TEST_CASE("narrow dtypes are reduced in chunks, with the results of their F64 copies") {
    Inputs inputs;
    const Tensor values = inputs.whole({60060}, F64, 0, 120);
    const std::pair<Shape, Axes> cases[] = {{{60060}, {0}},     {{20020, 3}, {0}}, {{20020, 3}, {1}},
                                            {{3, 20020}, {1}},  {{30, 2002}, {0}}, {{77, 26, 30}, {0, 2}},
                                            {{7, 2860, 3}, {1}}};
    int turn = 0;
    for (const auto& [shape, axes] : cases) {
        for (const DType dtype : {U8, F16, all_dtypes[3 + turn % 6]}) {
            const std::string place = text(shape, " ", dtype, " over ", axes);
            INFO(place);
            Tensor x = values.reshape(shape).dtype(dtype);
            x.set(shape.rank() == 1 ? Dims(50000) : shape.rank() == 2 ? Dims(-2, -2) : Dims(-2, -2, -2), 127);
            x = layouts(x)[static_cast<std::size_t>(turn++ % 4)];
            const Tensor wide = x.f64();
            const auto differ = [](const Tensor& a, const Tensor& b, double tolerance = 0) {
                return a.shape() != b.shape() || !allclose(a, b, tolerance, tolerance);
            };
            CHECK(!differ(x.sum(axes), wide.sum(axes)));
            CHECK(!differ(x.max(axes), wide.max(axes)));
            CHECK(!differ(x.min(axes, true), wide.min(axes, true)));
            CHECK(!differ(x.any(axes), wide.max(axes).ne(0)));
            CHECK(!differ(x.all(axes), wide.min(axes).ne(0)));
            CHECK(!differ(x.mean(axes), wide.mean(axes), 1e-6));
            CHECK(!differ(x.stddev(axes), wide.stddev(axes), 2e-6));
            CHECK(!differ(x.norm(axes), wide.norm(axes), 2e-6));
            CHECK(!differ(x.logsumexp(axes), wide.logsumexp(axes), 2e-6));
            CHECK(!differ(x.argmax(axes[0]), wide.argmax(axes[0])));
            CHECK(!differ(x.argmin(axes[0], I64), wide.argmin(axes[0])));
            CHECK(!differ(x.cumsum(axes[0]), wide.cumsum(axes[0])));
        }
    }
    const Tensor bytes = values.dtype(U8);
    CHECK_SAME(bytes.topk(200).indices, values.sort(0, true).indices.narrow(0, 0, 200));
    CHECK_CLOSE((values + 2e9).dtype(I32).variance(), values.variance(), 1e-6);
    Tensor halves = values.dtype(F16);
    for (const int place : {59000, 40000}) halves.set({place}, not_a_number);
    CHECK_SAME(halves.max(), tensor({not_a_number}));
    CHECK_SAME(halves.argmin(0), tensor(40000));
}

TEST_CASE("no reduction makes a widened copy") {
    std::vector<char> buffer(300 << 10);
    for (const DType dtype : {U8, F16, Bool}) {
        const Tensor x = Tensor::ones({640, 500}, dtype); // more bytes than the arena has
        Arena arena(buffer.data(), buffer.size());
        const Arena::Use use(arena);
        for (const Axes& axes : {Axes(0, 1), Axes(0), Axes(1)}) {
            for (const Tensor& one : {x.max(axes), x.mean(axes), x.product(axes), x.any(axes), x.all(axes)})
                CHECK(one.min().item() == 1);
            CHECK(x.variance(axes).max().item() == 0);
            CHECK(x.norm(axes).square().sum().item() == doctest::Approx(x.sum(axes).sum().item()));
            CHECK(x.argmax(axes[0]).max().item() == 0);
        }
        CHECK(x.logsumexp().item() == doctest::Approx(1 + std::log(640 * 500)));
        CHECK_SAME(x.flatten().topk(2).indices, tensor({0, 1}));
        CHECK(x.reshape(2, -1).argmin(0, U8).max().item() == 0);
    }
}
