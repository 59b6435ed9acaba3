// Losses, activations and normalizations where they saturate, overflow or vanish. Errors here are relative: a result of
// 1e-9 must not pass as 0.
#include "nablatensor.hpp"

#include "support.hpp"

namespace test_extreme_inputs {

using namespace support;
using Function = Var (*)(const Var&);

#define OF(...) +[](const Var& x) -> Var { return __VA_ARGS__; }

/// Each element is within `tolerance * |expected| + slack`. What is not finite must be the same.
std::string relative_mismatch(const Var& actual, const Var& expected, double tolerance, double slack = 0) {
    if (actual.numel() != expected.numel()) return text("shape ", actual.shape(), ", not ", expected.shape());
    const std::vector<double> found = actual.value().to_vector<double>(), wanted = expected.value().to_vector<double>();
    for (std::size_t i = 0; i < found.size(); ++i) {
        const double a = found[i], b = wanted[i];
        const bool is_near = std::isfinite(b) && std::abs(a - b) <= tolerance * std::abs(b) + slack;
        if (a != b && !is_near && !(std::isnan(a) && std::isnan(b))) return text(a, ", not ", b, ", at ", i);
    }
    return "";
}

#define CHECK_RELATIVE(actual, ...) report(relative_mismatch(actual, __VA_ARGS__), __FILE__, __LINE__)

/// The value of `function`, and the gradient of its sum by the plain pass and by the recorded one.
void check_point(Function function, const Tensor& at, const Tensor& value, const Tensor& gradient) {
    for (const DType dtype : {F32, F64})
        for (const bool create_graph : {false, true}) {
            INFO(text(at.dtype(dtype), create_graph ? " with create_graph" : ""));
            const double tolerance = dtype == F32 ? 4e-6 : 1e-13;
            const Var x = Var::leaf(at.dtype(dtype)), y = function(x);
            CHECK_RELATIVE(y, value, tolerance);
            CHECK_RELATIVE(grad(y.sum(), {x}, create_graph)[0], gradient, tolerance);
        }
}

Tensor exact(std::initializer_list<double> values) { return Tensor::from(std::vector<double>(values)); }

TEST_CASE("a confident softmax keeps the digits of its loss and of its gradient") {
    for (const double lead : {3.0, 8.0, 20.0, 60.0}) {
        const double small = std::exp(-lead), other = small / (1 + 2 * small), first = 1 / (1 + 2 * small);
        const Tensor logits = exact({0, lead, 0}).unsqueeze(0), loss = exact({std::log1p(2 * small)});
        const Tensor slopes = exact({other, -2 * other, other});
        check_point(OF(nn::cross_entropy(x, tensor({1}))), logits, loss, slopes);
        check_point(OF(nn::cross_entropy(x, tensor({{0, 1, 0}}))), logits, loss, slopes);
        check_point(OF(nn::cross_entropy(x, tensor({0}))), logits, loss + lead, exact({other - 1, first, other}));
        check_point(OF(-x.log_softmax().narrow(1, 1, 1)), logits, loss, slopes);
        check_point(OF(x.softmax().narrow(1, 1, 1)), logits, exact({first}), slopes * -first);
        check_point(OF(x.logsumexp()), logits - lead, loss, exact({other, first, other}));
        // Down a few columns, which are transposed, and down many, which have kernels of their own.
        for (const Int columns : {2, 19}) {
            const Tensor ones = Tensor::ones({columns}, F64), many = logits.transpose() * ones;
            check_point(OF(-x.log_softmax(0)[1]), many, loss * ones, slopes.unsqueeze(1) * ones);
            check_point(OF(x.softmax(0)[1]), many, ones * first, slopes.unsqueeze(1) * ones * -first);
        }
    }
    // The leader anywhere in a row of several vectors.
    const Tensor hot = Tensor::eye(21, F64), small = exact({std::exp(-40)});
    check_point(OF(-(x.log_softmax() * Tensor::eye(21)).sum()), hot * 40, small * 20 * 21, (1 - hot * 21) * small);
    // Ties for the largest.
    check_point(OF(nn::cross_entropy(x, tensor(0))), exact({7, 7, -inf}), exact({std::log(2)}), exact({-0.5, 0.5, 0}));

    const Tensor sharp = exact({0.3, 4, -0.2}).unsqueeze(0);
    CHECK_DERIVATIVES(x.softmax() + x.log_softmax() + nn::cross_entropy(x, tensor({1})) + x.logsumexp(), sharp);
}

TEST_CASE("a soft label of 0 takes no notice of a logit of -inf") {
    const Tensor logits = exact({1, -inf, 1});
    check_point(OF(nn::cross_entropy(x, tensor({0.25, 0, 0.75}))), logits, exact({std::log(2)}),
                exact({0.25, 0, -0.25}));
    check_point(OF(nn::cross_entropy(x, tensor({0.5, 0.5, 0}))), logits, exact({inf}), exact({0, -0.5, 0.5}));
    CHECK_SAME(nn::cross_entropy(tensor({3e38, -3e38}), tensor({1, 0})), tensor({0}));
    CHECK_SAME(nn::cross_entropy(tensor({1, not_a_number}), tensor({1, 0})), tensor({not_a_number}));
    CHECK_DERIVATIVES(nn::cross_entropy(x, y), exact({0.3, 1, -2}), exact({0.4, 0, 0.6}));
}

TEST_CASE("bce_with_logits has its limits, and small values and slopes") {
    const Function of_true = OF(nn::bce_with_logits(x, tensor({1}))),
                   of_false = OF(nn::bce_with_logits(x, tensor({0})));
    for (const double logit : {0.0, 5.0, 18.0, 70.0, inf}) {
        const Tensor at = exact({logit}), loss = exact({std::log1p(std::exp(-logit))});
        const Tensor tail = exact({1 / (1 + std::exp(logit))});
        check_point(of_true, at, loss, -tail);
        check_point(of_false, -at, loss, tail);
        check_point(of_false, at, loss + at, 1 - tail);
        check_point(of_true, -at, loss + at, tail - 1);
    }
    check_point(OF(nn::bce_with_logits(x, tensor({0.25}))), exact({inf, -inf}), exact({inf}), exact({0.375, -0.125}));
    check_point(of_true, exact({not_a_number}), exact({not_a_number}), exact({not_a_number}));
}

TEST_CASE("saturated activations keep the digits of their derivatives") {
    for (const double at : {-30.0, -9.0, 0.5, 9.0, 18.0, 30.0}) {
        const double sigmoid = 1 / (1 + std::exp(-at)), slope = 0.25 / std::pow(std::cosh(at / 2), 2);
        const double tanh_slope = 1 / std::pow(std::cosh(at), 2);
        check_point(OF(x.sigmoid()), exact({at}), exact({sigmoid}), exact({slope}));
        check_point(OF(x.tanh()), exact({at}), exact({std::tanh(at)}), exact({tanh_slope}));
        check_point(OF(grad(x.sigmoid(), {x}, true)[0]), exact({at}), exact({slope}),
                    exact({-std::tanh(at / 2) * slope}));
        check_point(OF(grad(x.tanh(), {x}, true)[0]), exact({at}), exact({tanh_slope}),
                    exact({-2 * std::tanh(at) * tanh_slope}));
        if (at < 20) check_point(OF(grad(x.softplus(), {x}, true)[0]), exact({at}), exact({sigmoid}), exact({slope}));
    }
    check_point(OF(x.sigmoid() + x.tanh()), exact({-inf, inf}), exact({-1, 2}), exact({0, 0}));
}

TEST_CASE("attention that rests on one key keeps the digits of its gradient") {
    // Of 200 keys, which take several tiles, all but one are 0. Each query's score for that one is its own value.
    const auto attend = OF(nn::attention(x, Tensor::arange(0, 200).eq(150).unsqueeze(1).dtype(x.dtype()),
                                         Tensor::arange(0, 200).eq(150).unsqueeze(1).dtype(x.dtype()) + 0.25));
    const Tensor queries = Tensor::arange(0, 40, F64).unsqueeze(1);
    // Just short of leading, a weight magnifies sixteenfold the rounding error of the sum over the keys.
    const Tensor odds = (-queries).exp() * 199, weight = 1 / (1 + odds);
    for (const DType dtype : {F32, F64})
        for (const bool create_graph : {false, true}) {
            const Var q = Var::leaf(queries.dtype(dtype));
            CHECK_RELATIVE(grad(attend(q).sum(), {q}, create_graph)[0], odds * weight * weight,
                           dtype == F32 ? 1e-4 : 1e-12);
        }
}

TEST_CASE("a normalization's gradient scales with its input") {
    const Tensor row = exact({1, -2, 4, 0}), upstream = exact({1, 0.5, -2, 3});
    const auto defined = [&](const Var& x) { return (x - x.mean()) / x.stddev() * upstream; };
    const Tensor value = defined(row).value(), gradient = gradient_at(row, defined);
    for (const double scale : {1e-30, 1e20, 1e30})
        for (const Function function :
             {OF(nn::layer_norm(x, tensor({1, 0.5, -2, 3}), {}, 0)),
              OF(nn::batch_norm(x.unsqueeze(1), {}, {}, {}, {}, true, 0).squeeze(1) * tensor({1, 0.5, -2, 3}))})
            check_point(function, row * scale, value, gradient / scale);
    // Here even the distance from the mean overflows.
    CHECK_CLOSE(nn::layer_norm(tensor({3e38, 3e38, 3e38, -3e38})), exact({1, 1, 1, -3}) / std::sqrt(3), 1e-6);
}

struct Case {
    const char* name;
    Function function; ///< of a (4, 9) matrix
};

#define CASE(...)                                                                                                      \
    Case { #__VA_ARGS__, OF(__VA_ARGS__) }

Tensor moderate(const Shape& shape, const Var& like) { return Inputs().reals(shape, 0.5, 2).dtype(like.dtype()); }

TEST_CASE("the plain pass and the recorded one agree at every scale, and at infinities") {
    const Case cases[] = {
        CASE(nn::layer_norm(x)),
        CASE(nn::layer_norm(x, moderate({9}, x), moderate({9}, x), 0)),
        CASE(nn::layer_norm(moderate({2, 4, 9}, x), x, x)),
        CASE(nn::rms_norm(x)),
        CASE(nn::rms_norm(x, moderate({4, 9}, x), 0)),
        CASE(nn::batch_norm(x, {}, {}, moderate({9}, x), {}, true)),
        CASE(nn::batch_norm(x.reshape(2, 2, 9), {}, {}, {}, {}, true, 0)),
        CASE(nn::batch_norm(x, moderate({9}, x), moderate({9}, x))),
        CASE(x.softmax()),
        CASE(x.softmax(0)),
        CASE(x.log_softmax()),
        CASE(x.log_softmax(0)),
        CASE(nn::cross_entropy(x, tensor({2, 0, 8, 1}))),
        CASE(nn::cross_entropy(x, tensor({2, -100, 8, 1}))),
        CASE(nn::cross_entropy(x, Tensor::eye(9).narrow(0, 0, 4))),
        CASE(nn::bce_with_logits(x, Tensor::eye(9).narrow(0, 0, 4))),
        CASE(nn::mse_loss(x, moderate({9}, x))),
        CASE(nn::linear(x, moderate({3, 9}, x))),
        CASE(nn::linear(moderate({3, 9}, x), x, x.narrow(1, 0, 1).squeeze(1))),
        CASE(x.unsqueeze(0).max_pool2d(2, 2)),
        CASE(x.unsqueeze(0).max_pool2d(3, 1, 1)),
        CASE(x.unsqueeze(0).avg_pool2d(2, 2)),
        CASE(nn::attention(x, moderate({5, 9}, x), moderate({5, 2}, x))),
        CASE(nn::attention(moderate({5, 9}, x), x, moderate({4, 2}, x))),
        CASE(nn::attention(moderate({5, 2}, x), moderate({4, 2}, x), x, true)),
    };
    const Tensor base = Inputs().reals({9, 4}, -4, 4).transpose();
    const Tensor is_special = Tensor::arange(0, 36).eq(11).reshape(4, 9);
    for (const DType dtype : {F32, F64}) {
        std::vector<Tensor> inputs{base * 10, base.ones_like() * 1e30};
        for (const double exponent : {-30, -20, 0, 10, 20, 30, 37})
            inputs.push_back(base * std::pow(10, dtype == F32 ? exponent : 8 * exponent));
        for (const double special : {inf, -inf, not_a_number}) inputs.push_back(where(is_special, special, base));
        for (const Case& row : cases)
            for (const Tensor& input : inputs) {
                INFO(text(row.name, " in ", dtype, " where x(1, 2) is ", input.at({1, 2})));
                const auto gradient = [&](bool create_graph) {
                    const Var x = Var::leaf(input.dtype(dtype)), y = row.function(x);
                    return grad((y * Inputs().reals(y.shape()).dtype(dtype)).sum(), {x}, create_graph)[0].value().f64();
                };
                const Tensor plain = gradient(false);
                const double largest = where(plain.isfinite(), plain.abs(), 0).max().item();
                CHECK_RELATIVE(gradient(true), plain, 0, largest * (dtype == F32 ? 1e-5 : 1e-13));
            }
    }
}

TEST_CASE("a hidden key's value may be too large to multiply, in either pass") {
    const Tensor k = tensor({{1}, {2}, {3}}), mask = tensor({1, 1, 0}, Bool);
    for (const bool create_graph : {false, true}) {
        const auto gradient = [&](double hidden) {
            const Var q = Var::leaf(tensor({{0.5}, {-1}}));
            return grad(nn::attention(q, k, tensor({{1}, {-1}, {hidden}}), mask).sum() * 10, {q}, create_graph)[0];
        };
        CHECK_SAME(gradient(3e38), gradient(0));
    }
}

#undef CASE
#undef CHECK_RELATIVE
#undef OF

} // namespace test_extreme_inputs
