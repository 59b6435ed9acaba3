// flags: -O2 -ffast-math
// The compiler may reorder arithmetic here, which breaks argument reductions that rely on rounding. It may also assume
// that nothing is infinite or NaN, though kernels use both on finite inputs. CI builds this with GCC and with Clang 19.
#include "nablatensor.hpp"

#include <cstdio>

namespace {

using namespace nabla;
using Int = std::int64_t;

int failures = 0;

/// By its bits, which pass through memory so that the compiler must look at them.
bool is_finite(double value) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    const volatile std::uint64_t stored = bits;
    return (stored >> 52 & 0x7FF) != 0x7FF;
}

void require(const char* name, bool holds) {
    if (holds) return;
    std::printf("%s is wrong\n", name);
    ++failures;
}

/// Each element is within `tolerance * (floor + |expected|)`.
void check(const char* name, const Var& actual, const std::vector<double>& expected, double tolerance = 1e-5,
           double floor = 1) {
    const std::vector<double> values = actual.value().to_vector<double>();
    if (values.size() != expected.size()) return require(name, false);
    for (std::size_t i = 0; i < values.size(); ++i) {
        if (is_finite(values[i]) && std::abs(values[i] - expected[i]) <= tolerance * (floor + std::abs(expected[i])))
            continue;
        std::printf("%s: element %zu is %.17g, not %.17g\n", name, i, values[i], expected[i]);
        ++failures;
        return;
    }
}

void check_function(const char* name, const Tensor& x, const Tensor& y, double (*reference)(double)) {
    std::vector<double> expected = x.to_vector<double>();
    for (double& value : expected) value = reference(value);
    check(name, y, expected, x.dtype() == DType::F32 ? 1e-6 : 1e-14);
}

void check_elementwise(DType dtype) {
    Tensor x = Tensor::linspace(-30, 30, 1001, dtype);
    x.set({0}, 0.63);
    check_function("sin", x, x.sin(), [](double v) { return std::sin(v); });
    check_function("cos", x, x.cos(), [](double v) { return std::cos(v); });
    check_function("tanh", x, x.tanh(), [](double v) { return std::tanh(v); });
    check_function("exp", x, x.exp(), [](double v) { return std::exp(v); });
    check_function("erf", x, x.erf(), [](double v) { return std::erf(v); });
    check_function("round", x, x.round(), [](double v) { return std::nearbyint(v); });
    check_function("softplus", x, x.softplus(), [](double v) { return v > 20 ? v : std::log1p(std::exp(v)); });

    const Tensor far = tensor({-1e10, -100, 100, 1e10}, dtype);
    check("the ends of tanh", far.tanh(), {-1, -1, 1, 1}, 0);
    check("the ends of erf", far.erf(), {-1, -1, 1, 1}, 0);
    check("the ends of softplus", far.softplus(), {0, 0, 100, 1e10});
    check("pow", tensor({-2, 0, 0, 4, 2}, dtype).pow(tensor({5, 1.5, 0, 0.5, -2000}, dtype)), {-32, 0, 1, 2, 0});
    check("exact quotients", tensor({3, 21, 82}, dtype) / tensor({3, 7, 41}, dtype), {1, 3, 2}, 0);
    check("exact roots", tensor({0, 1, 4, 49}, dtype).sqrt(), {0, 1, 2, 7}, 0);
    check("a huge divisor", tensor({1.5e38, 3e38}, dtype) / 3e38, {0.5, 1});
    check("the exp of the log of 0", tensor({0, 2}, dtype).log().exp(), {0, 2});
    check("isfinite after an overflow", tensor({1, 1000}, dtype).exp().isfinite(), {1, 0}, 0);
}

void check_mathematics(DType dtype) {
    const Tensor x = Tensor::linspace(-30, 30, 1001, dtype), inside = x / 31, large = x.abs() + 1;
    check_function("tan", x, x.tan(), [](double v) { return std::tan(v); });
    check_function("asin", inside, inside.asin(), [](double v) { return std::asin(v); });
    check_function("acos", inside, inside.acos(), [](double v) { return std::acos(v); });
    check_function("atan2", x, x.atan2(-2), [](double v) { return std::atan2(v, -2); });
    check_function("sinh", x, x.sinh(), [](double v) { return std::sinh(v); });
    check_function("asinh", x, x.asinh(), [](double v) { return std::asinh(v); });
    check_function("acosh", large, large.acosh(), [](double v) { return std::acosh(v); });
    check_function("atanh", inside, inside.atanh(), [](double v) { return std::atanh(v); });
    check_function("exp2", x, x.exp2(), [](double v) { return std::exp2(v); });
    check_function("fmod", x, x.fmod(0.75), [](double v) { return std::fmod(v, 0.75); });
    check_function("mish", x, x.mish(), [](double v) { return v * std::tanh(std::log1p(std::exp(v))); });

    check("log10", tensor({1, 10, 1000, 1e10}, dtype).log10(), {0, 1, 3, 10}, 0);
    check("floor_divide", tensor({1, -1, 21}, dtype).floor_divide(tensor({0.1, 0.1, 7}, dtype)), {9, -10, 3}, 0);
    check("the end of cosh", tensor({89}, dtype).cosh(), {2.2448064095871727e38});
    check("the tail of log_sigmoid", tensor({50}, dtype).log_sigmoid(), {-std::exp(-50)}, 1e-5, 0);
    for (const double size : {dtype == DType::F32 ? 1e30 : 1e300, dtype == DType::F32 ? 1e-30 : 1e-300}) {
        const Var leg = Var::leaf(tensor({3 * size}, dtype)), length = leg.hypot(4 * size);
        check("hypot", length, {5 * size}, 1e-5, 0);
        check("its gradient", grad(length, {leg})[0], {0.6});
    }
}

/// A maximum starts at -inf, and so does the padding of a pooling and of a vector's last lanes.
void check_extremes(DType dtype) {
    const Var x = Var::leaf(tensor({-9, -8, -7, -6, -5, -4, -3, -2, -1}, dtype).reshape({1, 3, 3}));
    check("max", x.max(), {-1});
    check("min", (-x).min(), {1});
    check("max down columns", x.max(1), {-3, -2, -1});
    check("max of a long row", Tensor::linspace(-5, -2, 101, dtype).max(), {-2});
    const Var pooled = x.max_pool2d(3, 2, 1);
    check("padded pooling", pooled, {-5, -4, -2, -1});
    check("its gradient", grad(pooled.sum(), {x})[0], {0, 0, 0, 0, 1, 1, 0, 1, 1});

    const Tensor logits = tensor({-1000 + std::log(3), -1000, -3e38}, DType::F64).dtype(dtype);
    check("softmax", logits.softmax(), {0.75, 0.25, 0}, 1e-4);
    check("softmax down columns", logits.reshape({3, 1}).broadcast_to({3, 9}).softmax(0).narrow(1, 8, 1),
          {0.75, 0.25, 0}, 1e-4);
    check("logsumexp", logits.logsumexp(), {-1000 + std::log(4)});
    check("cross_entropy", nn::cross_entropy(logits.unsqueeze(0), tensor({1})), {std::log(4)}, 1e-4);

    // Regrouping a sum would let its 1 swallow the small terms.
    const Var confident = Var::leaf(tensor({{50, 0, 0}}, dtype));
    const double small = std::exp(-50);
    for (const Var& loss :
         {nn::cross_entropy(confident, tensor({0})), nn::cross_entropy(confident, tensor({{1, 0, 0}}))}) {
        check("a small loss", loss, {2 * small}, 1e-5, 0);
        check("its gradient", grad(loss, {confident})[0], {-2 * small, small, small}, 1e-5, 0);
    }
    const Var logit = Var::leaf(tensor({50}, dtype)), binary = nn::bce_with_logits(logit, tensor({1}));
    check("a small bce_with_logits", binary, {small}, 1e-5, 0);
    check("its gradient", grad(binary, {logit})[0], {-small}, 1e-5, 0);
}

/// Squares that overflow must be noticed, and computed again on a smaller scale.
void check_overflows(DType dtype) {
    const double huge = dtype == DType::F32 ? 1e20 : 1e200;
    check("norm", tensor({3 * huge, 4 * huge}, dtype).norm(), {5 * huge});
    check("stddev", tensor({2e38, 3e38}, dtype).stddev(), {5e37});
    check("a product with a 0", Tensor::arange(0, 500, 0.5, dtype).product(), {0}, 0);
    check("layer_norm", nn::layer_norm(tensor({huge, 3 * huge}, dtype)), {-1, 1});
    check("layer_norm at the end of the range", nn::layer_norm(tensor({-3e38, 3e38}, dtype)), {-1, 1});

    const Var weights = Var::leaf(Tensor::zeros({2}, dtype));
    weights.backward(tensor({3e38, -3e38}, dtype));
    optim::clip_grad_norm({weights}, std::sqrt(2) * 1e10);
    check("clip_grad_norm", weights.grad(), {1e10, -1e10});
}

/// Winograd's transforms add neighbouring pixels, which overflows here, so the outputs must be computed again.
void check_convolution() {
    const Tensor filter = tensor({0, 0, 0, 0, 0x1p-6, -0x1p-7, 0, 0, 0}).reshape({3, 3}).broadcast_to({32, 32, 3, 3});
    const Tensor y = (Tensor::ones({32, 18, 18}) * 2e38).conv2d(filter);
    check("a convolution of huge pixels", y, std::vector<double>(static_cast<std::size_t>(y.numel()), 5e37));
}

/// Sums and products that leave the range on the way must be noticed too.
void check_reductions(DType dtype) {
    const double top = dtype == DType::F32 ? 1e38 : 5e307, huge = dtype == DType::F32 ? 1e30 : 1e300,
                 root = std::sqrt(2);
    const Var apart = Var::leaf(tensor({3 * top, 3 * top, -3 * top}, dtype));
    check("sum", apart.sum(), {3 * top});
    check("mean", apart.abs().mean(), {3 * top});
    check("stddev", apart.stddev(), {root * (2 * top)});
    check("its gradient", grad(apart.stddev(), {apart})[0], {root / 6, root / 6, -root / 3});
    check("a tiny norm", tensor({3 / huge, 4 / huge}, dtype).norm(), {5 / huge}, 1e-5, 0);
    check("logsumexp over the whole range", apart.logsumexp(), {3 * top});
    check("sort", apart.sort().indices, {2, 0, 1});
    check("argmin", apart.argmin(0), {2});
    check("a product with a zero", Tensor::arange(0, 500, 0.5, dtype).product(), {0}, 0);
    const Var factors = Var::leaf(tensor({huge, 1 / huge, huge, 1 / huge}, dtype));
    check("product", factors.product(), {1});
    check("its gradient", grad(factors.product(), {factors})[0], {1 / huge, huge, 1 / huge, huge}, 1e-5, 0);
}

/// Tiny matrices are tried in the lanes of a vector, which mark with an infinity those that need more care.
void check_linear_algebra(DType dtype) {
    const double huge = dtype == DType::F32 ? 1e30 : 1e300;
    for (const Int count : {1, 9}) {
        const auto batch = [&](const Tensor& a) { return a.dtype(dtype).broadcast_to({count, 2, 2}); };
        require("an indefinite matrix", !batch(tensor({{1, 2}, {2, 1}})).try_cholesky());
        require("a singular matrix", !batch(tensor({{1, 2}, {2, 4}})).try_inv());
        require("the condition of a singular matrix", !is_finite(batch(tensor({{1, 0}, {0, 0}})).cond().at(0)));
        for (const double size : {huge, 1 / huge}) {
            const Tensor a = batch(tensor({{2, 1}, {1, 2}}, dtype) * size);
            check("inv", a.inv()[-1] * size, {2.0 / 3, -1.0 / 3, -1.0 / 3, 2.0 / 3});
            check("svdvals", a.svdvals()[-1] / size, {3, 1});
            check("lstsq", a.lstsq(tensor({4, 5}, dtype) * size)[-1], {1, 2});
        }
    }
}

/// Both eigenvalues are `size`, where the gradient of each function is its slope times the upstream gradient.
void check_matrix_functions(DType dtype) {
    const Tensor swap = tensor({{0, 1}, {1, 0}}, dtype);
    for (const double size : {1e-20, 1.0, 1e20}) {
        const Var a = Var::leaf(Tensor::eye(2, dtype) * size);
        const auto check_slope = [&](const char* name, const Var& y, double slope) {
            check(name, grad((y * swap).sum(), {a})[0] / slope, {0, 1, 1, 0});
        };
        check_slope("matrix_sqrt", a.matrix_sqrt(), 0.5 / std::sqrt(size));
        check_slope("matrix_rsqrt", a.matrix_rsqrt(), -0.5 / size / std::sqrt(size));
        check_slope("matrix_log", a.matrix_log(), 1 / size);
        check_slope("matrix_function", a.matrix_function([](const Var& w) { return w.log(); }), 1 / size);
        check_slope("polar", a.polar().p, 1);
    }
    const Var close = Var::leaf(tensor({1, 1 + 1e-13}, dtype).diag_embed());
    const Var sine = close.matrix_function([](const Var& w) { return w.sin(); });
    check("close eigenvalues", grad((sine * swap).sum(), {close})[0] / std::cos(1), {0, 1, 1, 0});
    check("matrix_exp", tensor({-1e20, 1}, dtype).diag_embed().matrix_exp(), {0, 0, 0, std::exp(1)});
    const Tensor quotients = tensor({0, 1, -1, 4}, dtype) / tensor({0, 0, 0, 2});
    check("nan_to_num", quotients.nan_to_num(5, 6, 7), {5, 6, 7, 2});
    check("isinf", quotients.isinf(), {0, 1, 1, 0});
}

/// With q of zeros a query weighs alike all the keys that it sees, so the output is the mean of their values.
void check_attention(DType dtype, Int queries, Int keys, bool causal, bool masked) {
    const auto is_allowed = [&](Int query, Int key) { return !masked || (query != 1 && (query + key) % 3 != 0); };
    const auto sees = [&](Int query, Int key) {
        return is_allowed(query, key) && (!causal || key <= query + keys - queries);
    };
    Tensor mask = Tensor::zeros({queries, keys}, DType::Bool);
    std::vector<double> means, shares(static_cast<std::size_t>(keys));
    for (Int query = 0; query < queries; ++query) {
        double seen = 0, total = 0;
        for (Int key = 0; key < keys; ++key) {
            mask.set({query, key}, is_allowed(query, key));
            if (sees(query, key)) ++seen, total += static_cast<double>(key);
        }
        means.push_back(total / std::max(seen, 1.0));
        for (Int key = 0; key < keys; ++key)
            if (sees(query, key)) shares[static_cast<std::size_t>(key)] += 1 / seen;
    }
    const Var v = Var::leaf(Tensor::arange(0, keys, 1, dtype).unsqueeze(1));
    for (const bool create_graph : {false, true}) {
        const Var y = nn::attention(Tensor::zeros({queries, 2}, dtype), Tensor::ones({keys, 2}, dtype), v,
                                    masked ? mask : Tensor(), causal);
        check(masked ? "masked attention" : "causal attention", y, means);
        check("the gradient of attention", grad(y.sum(), {v}, create_graph)[0], shares);
    }
}

} // namespace

int main() {
    for (const DType dtype : {DType::F32, DType::F64}) {
        check_elementwise(dtype);
        check_mathematics(dtype);
        check_extremes(dtype);
        check_overflows(dtype);
        check_reductions(dtype);
        check_linear_algebra(dtype);
        check_matrix_functions(dtype);
        for (const Int queries : {1, 5, 37})
            for (const Int keys : {3, 130}) {
                check_attention(dtype, queries, keys, true, false);
                check_attention(dtype, queries, keys, false, true);
                check_attention(dtype, queries, keys, true, true);
            }
    }
    check_convolution();
    check("clamp without bounds", Op::clamp()(tensor({-3e38, 1, 3e38})), {-3e38, 1, 3e38});
    check("linspace", Tensor::linspace(-0x1.8p1023, 0x1.8p1023, 4, DType::F64) * 0x1p-1022, {-3, -1, 1, 3});
    check("F16", tensor({6e-8, -1.5, 65504}).dtype(DType::F16), {0x1p-24, -1.5, 65504}, 0);
    require("an overflow of F16", !is_finite(tensor({1e5}).dtype(DType::F16).item()));
    // No cubic with these slopes has a minimum, so the root in its formula is NaN.
    require("the line search", detail::cubic_minimum({0, 0, -1, {}}, {1, -0.7, -1, {}}, 2, 4) == 3);
    return failures;
}
