// Operations on a device at the edges: extreme values, every dtype, and sizes beyond what one dispatch holds.
#include "../operations/table.hpp"
#include "device.hpp"

namespace device_extremes {

using namespace operations;

/// The same specials, the same signs, and within `ulps` of the value in F64, or `slack` of it.
std::string inaccuracy(const std::vector<float>& actual, const Tensor& exact, const Tensor& x, double ulps,
                       double slack) {
    const std::vector<double> expected = exact.to_vector<double>();
    for (std::size_t i = 0; i < actual.size(); ++i) {
        const double a = actual[i], b = expected[i], rounded = static_cast<float>(b);
        const bool is_near = std::abs(a - b) <= ulps * 0x1p-23 * std::abs(b) + slack;
        if (std::isnan(b) ? !std::isnan(a) : a != rounded && !(std::isfinite(b) && is_near))
            return text(a, ", not ", b, ", at ", x.flatten().at({i}));
    }
    return "";
}

TEST_CASE("every elementwise operation has a shader that is accurate over the whole range") {
    Inputs in;
    std::vector<double> values{0, -0.0, inf,  -inf, not_a_number, 1,      -1,  2,   -2,
                               3, 0.5,  -0.5, 2.5,  3e38,         -13.24, 100, 0.63};
    const Tensor hard = Tensor::from(values).f32();
    for (int i = 0; i < 3000; ++i)
        values.push_back(in.real(-1, 1) * std::pow(2, i % 2 == 0 ? in.real(-100, 127) : in.real(-3, 7)));
    const Tensor sweep = Tensor::from(values).f32();
    constexpr double flushed = 1.2e-38; // a device may flush subnormal numbers
    for (const Op& op : Op::all()) {
        const std::string_view name = op.name();
        INFO(name);
        if (op.arity() > 2 || name.substr(0, 7) == "bitwise") continue; // these are in the table
        const Tensor x = op.arity() == 1 ? sweep : hard.unsqueeze(1).broadcast_to({hard.numel(), hard.numel()});
        const auto apply = [&](const Tensor& a, const Tensor& b) { return op.arity() == 1 ? op(a) : op(a, b); };
        const Counted counted;
        const std::vector<float> actual = apply(x.on(gpu()), hard.on(gpu())).to_vector();
        CHECK(counted(&DeviceStats::fallbacks) == 0);
        // These two exponentiate a number that was already rounded, and gelu's tail has only an absolute bound.
        const double ulps = name == "pow" || name == "gelu_tanh" ? 128 : 4;
        const bool is_gated = name == "silu" || name == "gelu_tanh" || name == "mish";
        // The two terms of logaddexp may cancel.
        const double slack = name == "gelu" || name == "logaddexp" ? 3e-7 : is_gated ? 128 * flushed : flushed;
        CHECK(inaccuracy(actual, apply(x.f64(), hard.f64()), x, ulps, slack) == "");
        if (op.arity() == 1 || name == "pow") continue;
        const Tensor y = sweep.flip(0), exact = op(sweep.f64(), y.f64());
        CHECK(inaccuracy(op(sweep.on(gpu()), y.on(gpu())).to_vector(), exact, sweep, ulps, slack) == "");
    }
}

/// Each element is within `tolerance` of the expected one, relatively, however small that is.
#define CHECK_RELATIVE(actual, expected, tolerance)                                                                    \
    CHECK_CLOSE((actual).on(Device::cpu()).f64() / (expected), (expected).ones_like(), tolerance)

Var leaf_there(const Tensor& x) { return Var::leaf(x.f32().on(gpu())); }

TEST_CASE("a product overflows or underflows only if its result does") {
    CHECK(Tensor::arange(0, 50, 0.5).on(gpu()).product().item() == 0);
    const Tensor rows = tensor({{0x1p100, 0x1p100, -0x1p-120, 0x3p-60},
                                {1e30, 1e30, 0, 1e30},
                                {1e30, 1e30, -1, 1},
                                {1e-30, 1e-30, 1, 1},
                                {0, 1, inf, 1},
                                {1, not_a_number, 0, 1},
                                {0x1p-140, 0x1p127, 1, 3}});
    CHECK_ON_DEVICE(rows.on(gpu()).product(1), tensor({-0x3p20, 0, -inf, 0, not_a_number, not_a_number, 0x3p-13}), 0);
    const Var factors = leaf_there(tensor({0x1p100, 0x1p100, 0, 0x1p-100, 0x1p-99}));
    CHECK_ON_DEVICE(grad(factors.product(), {factors})[0], tensor({0, 0, 2, 0, 0}), 0);
    // Several passes, whose partial products are far out of range.
    const Tensor halves = concat({Tensor::full({30000}, 0x1p90), tensor({7}), Tensor::full({30000}, 0x1p-90)});
    CHECK(halves.on(gpu()).product().item() == 7);
    const TinyLimits limits;
    CHECK_ON_DEVICE(halves.reshape(-1, 1).broadcast_to({60001, 2}).on(gpu()).product(0), tensor({7, 7}), 0);
}

TEST_CASE("sums, means and spreads overflow only if their results do") {
    const Tensor huge = tensor({2e38, 3e38}).on(gpu());
    CHECK_RELATIVE(huge.mean(), tensor({2.5e38}, F64), 1e-6);
    CHECK_RELATIVE(huge.stddev(), tensor({5e37}, F64), 1e-6);
    CHECK(huge.sum().item() == inf);
    // Two runs of axes, of which the first takes two passes.
    const Tensor opposed = tensor({0x1p127, -0x1p127, 0x1p113}).reshape(3, 1, 1).broadcast_to({3, 2, 9000}).on(gpu());
    CHECK_ON_DEVICE(opposed.sum({0, 2}), Tensor::full({2}, 0x1p113 * 9000), 0);
    CHECK_RELATIVE(Tensor::full({9000}, 1e-37).on(gpu()).mean(), tensor({1e-37}, F64), 1e-5);
}

TEST_CASE("any byte but 0 is true") {
    static const unsigned char bytes[] = {0, 255, 2, 1};
    const Tensor flags = Tensor::wrap(reinterpret_cast<const bool*>(bytes), {4}).on(gpu());
    CHECK(flags.sum().item() == 3);
    CHECK_ON_DEVICE(flags.f32(), tensor({0, 1, 1, 1}), 0);
}

TEST_CASE("normalization and both passes of its gradient hold at any scale") {
    const Tensor x = tensor({{1, -2, 4, 0}}, F64), upstream = tensor({{0.5, 2, -1, 3}}, F64);
    using Norm = Var (*)(const Var&);
    const Norm norms[] = {
        [](const Var& a) { return nn::layer_norm(a, Var(), Var(), 0); },
        [](const Var& a) { return nn::rms_norm(a + a.detach().max(), Var(), 0); },
        [](const Var& a) { return nn::batch_norm(a.transpose(), Var(), Var(), Var(), Var(), true, 0).transpose(); },
    };
    for (const Norm norm : norms) {
        const Var unscaled = Var::leaf(x), expected = norm(unscaled);
        const Tensor slope = grad((expected * upstream).sum(), {unscaled})[0].value();
        for (const double scale : {1e-30, 1e20, 1e35}) {
            for (const bool create_graph : {false, true}) {
                INFO(text(scale, " ", create_graph));
                const Var a = leaf_there(x * scale), y = norm(a);
                CHECK_RELATIVE(y, expected, 1e-5);
                CHECK_RELATIVE(grad((y * upstream.f32().on(gpu())).sum(), {a}, create_graph)[0], slope / scale, 1e-5);
            }
        }
    }
    CHECK_ON_DEVICE(nn::layer_norm(tensor({2e38, 3e38}).on(gpu())), tensor({-1, 1}), 1e-6);

    // A constant row has only eps to divide by.
    const Tensor slope = (upstream - upstream.mean()) / std::sqrt(1e-5);
    for (const bool create_graph : {false, true}) {
        const Var a = leaf_there(Tensor::full({1, 4}, 1e30)), y = nn::layer_norm(a);
        CHECK_ON_DEVICE(y, Tensor::zeros({1, 4}), 0);
        CHECK_RELATIVE(grad((y * upstream.f32().on(gpu())).sum(), {a}, create_graph)[0], slope, 1e-5);
    }
}

TEST_CASE("a confident prediction keeps its small loss and gradient") {
    const double small = std::exp(-20.0);
    const Tensor label = tensor({0}, I64).on(gpu());
    for (const bool create_graph : {false, true}) {
        const Var logits = leaf_there(tensor({{20, 0, 0}})), loss = nn::cross_entropy(logits, label);
        CHECK_RELATIVE(loss, tensor({2 * small}, F64), 1e-6);
        CHECK_RELATIVE(grad(loss, {logits}, create_graph)[0], tensor({{-2 * small, small, small}}, F64), 1e-6);
        for (const Var& first : {logits.softmax()[0][0], logits.log_softmax()[0][0]})
            CHECK_RELATIVE(grad(first, {logits}, create_graph)[0], tensor({{2 * small, -small, -small}}, F64), 1e-6);

        const Var logit = leaf_there(tensor({18})), binary = nn::bce_with_logits(logit, logit.value().ones_like());
        CHECK_RELATIVE(binary, tensor({std::exp(-18.0)}, F64), 1e-6);
        CHECK_RELATIVE(grad(binary, {logit}, create_graph)[0], tensor({-std::exp(-18.0)}, F64), 1e-6);
    }
    CHECK_RELATIVE(tensor({0, 20, -1}).on(gpu()).log_softmax(), tensor({-20, -small * (1 + std::exp(-1.0)), -21}, F64),
                   1e-6);
    CHECK_ON_DEVICE(tensor({3e38, -3e38, 3e38, -inf}).on(gpu()).softmax(), tensor({0.5, 0, 0.5, 0}), 0);
}

TEST_CASE("what is impossible or hidden adds nothing to a loss or a gradient") {
    for (const bool create_graph : {false, true}) {
        const Var logits = leaf_there(tensor({{0, -inf, 0}}));
        const Var loss = nn::cross_entropy(logits, tensor({{1, 0, 0}}).on(gpu()));
        CHECK_ON_DEVICE(loss, tensor({std::log(2.0)}), 1e-6);
        CHECK_ON_DEVICE(grad(loss, {logits}, create_graph)[0], tensor({{-0.5, 0, 0.5}}), 1e-6);

        const Var q = leaf_there(tensor({{1}}));
        const Tensor k = tensor({{0}, {0}, {5}}).on(gpu()), v = tensor({{1}, {1}, {3e38}}).on(gpu());
        const Var seen = nn::attention(q, k, v, tensor({1, 1, 0}, Bool).on(gpu()));
        CHECK_ON_DEVICE(grad((seen * 4).sum(), {q}, create_graph)[0], tensor({{0}}), 0);
    }
    const auto binary = [](double logit, double target) {
        return nn::bce_with_logits(tensor({logit}).on(gpu()), tensor({target}).on(gpu())).item();
    };
    CHECK((binary(inf, 1) == 0 && binary(-inf, 0) == 0 && binary(inf, 0.5) == inf && binary(-inf, 1) == inf));
}

TEST_CASE("every dtype travels whole, and converts as on the CPU") {
    const Tensor reals =
        tensor({0, -0.0, 1, -1.5, 127.9, -129, 256, 3e9, -3e9, 1e15, -1e15, 1e19, -1e19, inf, not_a_number}, F64);
    const Tensor wholes = tensor({0, -1, 200, -200, (1LL << 40) + (1LL << 16) + 1, -(1LL << 53) - 1, 1LL << 31,
                                  1LL << 32, std::numeric_limits<Int>::min(), std::numeric_limits<Int>::max()},
                                 I64);
    for (const Tensor& values : {reals, wholes}) {
        for (const DType from : all_dtypes) {
            for (const DType to : all_dtypes) {
                INFO(text(values.dtype(), " as ", from, " to ", to));
                const Tensor x = values.dtype(from), converted = x.on(gpu()).dtype(to);
                CHECK_ON_DEVICE(converted, x.dtype(to), 0);
                CHECK(converted.to_vector<Int>() == x.dtype(to).to_vector<Int>());
            }
        }
    }
}

TEST_CASE("a device draws the CPU's random numbers") {
    const TinyLimits limits;
    Random here(7), there(7);
    CHECK_ON_DEVICE(there.uniform({33, 31}, gpu()), here.uniform({33, 31}), 0);
    CHECK_ON_DEVICE(there.normal({3001}, gpu()), here.normal({3001}), 1e-6);
    for (const double p : {0.0, 0.3, 1.0})
        CHECK_ON_DEVICE(there.bernoulli(p, {999}, gpu()), here.bernoulli(p, {999}), 0);
    const Tensor logits = Inputs().reals({5, 4});
    CHECK_ON_DEVICE(there.categorical(logits.on(gpu())), here.categorical(logits), 0);
}

TEST_CASE("transforms, reads and text work on a device") {
    const Tensor x = Inputs().reals({2, 3}).f32(), there = x.on(gpu());
    const auto f = [](const Var& a) { return a.matmul(a.transpose()).tanh(); };
    const auto g = [&](const Var& a) { return f(a).sum(); };
    CHECK_ON_DEVICE(jacobian(f, there), jacobian(f, x), 1e-5);
    CHECK_ON_DEVICE(hessian(g, there), hessian(g, x), 1e-5);
    CHECK_ON_DEVICE(jvp(f, there, there).product, jvp(f, x, x).product, 1e-5);
    CHECK(static_cast<bool>(gradcheck([&](const List<Var>& xs) { return g(xs[0]); }, {Var::leaf(there.f64())})));
    CHECK(there.transpose().to_string() == x.transpose().to_string());
    CHECK(there.at({1, -1}) == x.at({1, 2}));
    CHECK(allclose(there * 2, there + there));
    CHECK(to_dot(g(Var::leaf(there))).find("tanh") != std::string::npos);

    const Var leaf = Var::leaf(x);
    (leaf.on(gpu()) * there).on(Device::cpu()).sum().backward();
    CHECK(leaf.grad().device() == Device::cpu());
    CHECK_SAME(leaf.grad(), x);
}

TEST_CASE("operations take more groups than an axis holds, and tensors beyond 128 MiB") {
    constexpr Int rows = 20000000;
    const Tensor ones = tensor({1}).on(gpu()).broadcast_to({rows, 2}) * 1;
    CHECK_SAME(ones.mean(0), tensor({1, 1}));
    CHECK_SAME(ones.narrow(1, 1, 1).sign().min(), tensor({1}));
    Tensor table = ones.reshape(-1, 1000) * 2;
    table.set({-1, -1}, 5);
    CHECK_SAME(table.take(tensor({0, 39999}).on(gpu()), 0).sum(1), tensor({2000, 2003}));
    CHECK(table.flatten().argmax(0, I64).item() == 2 * rows - 1);
}

TEST_CASE("large tiles and deep products") {
    Inputs in;
    const Tensor a = in.whole({1030, 40}, F32), b = in.whole({40, 1028}, F32), deep = in.whole({1000003}, F32, 0, 2);
    CHECK(a.on(gpu()).matmul(b.on(gpu())).to_vector() == a.matmul(b).to_vector());
    CHECK(deep.on(gpu()).matmul(deep.on(gpu())).item() == deep.matmul(deep).item());
    const Tensor image = in.whole({1, 32768, 1, 1}, F32), row = in.reals({1 << 20}).f32();
    CHECK(image.on(gpu()).conv2d(image.on(gpu())).item() == image.conv2d(image).item());
    CHECK(allclose(nn::layer_norm(row.on(gpu())).on(Device::cpu()), nn::layer_norm(row), 1e-4, 1e-5));
}

} // namespace device_extremes
