// The rows of the elementwise operations and the conversions. Their references are formulas in long double.
#pragma once

#include "row.hpp"

namespace operations {

/// A row whose reference is a formula in the numbers `x`, `y` and `z`.
#define MAP(name, call, formula, ...)                                                                                  \
    Row {                                                                                                              \
        (#name), #call, [](OPERANDS(Var)) -> Var { return call; }, [](OPERANDS(Tensor)) -> Tensor { return call; },    \
            [](const Array& a, const Array& b, const Array& c, const Array&, const Array&, const Dims&) {              \
                return mapped(FORMULA(formula), a, b, c);                                                              \
            },                                                                                                         \
            __VA_ARGS__                                                                                                \
    }

inline Real logistic(Real x) { return 1 / (1 + std::exp(-x)); }

inline Real gelu_by_tanh(Real x) {
    return x / 2 * (1 + std::tanh(std::sqrt(2 / std::acos(-1.0L)) * (x + 0.044715L * x * x * x)));
}

inline std::vector<Row> elementwise_rows() {
    constexpr const char* one = "(m,n) | () | (37)";
    constexpr const char* positive = "positive(m,n) | positive() | positive(37)";
    constexpr const char* two = "(2,1,n) (m,1) | (37) (37) | () (3) | (3) ()";
    constexpr const char* tied = "whole(2,1,n) whole(m,1) | (37) (37) | () (3)";
    static constexpr Row rows[] = {
        MAP(neg, neg(x), -x, one, Gives::Arithmetic, refuses_bool),
        MAP(abs, abs(x), std::abs(x), one, Gives::Arithmetic),
        MAP(sign, sign(x), (x > 0) - (x < 0), one, Gives::Arithmetic),
        MAP(floor, floor(x), std::floor(x), one, Gives::Arithmetic),
        MAP(ceil, ceil(x), std::ceil(x), one, Gives::Arithmetic),
        MAP(round, round(x), std::nearbyint(x), one, Gives::Arithmetic),
        MAP(square, square(x), (x * x), one, Gives::Arithmetic),
        MAP(reciprocal, reciprocal(x), 1 / x, one, Gives::Float),
        MAP(sqrt, sqrt(x), std::sqrt(x), positive, Gives::Float),
        MAP(rsqrt, rsqrt(x), 1 / std::sqrt(x), positive, Gives::Float),
        MAP(exp, exp(x), std::exp(x), one, Gives::Float),
        MAP(expm1, expm1(x), std::expm1(x), one, Gives::Float),
        MAP(log, log(x), std::log(x), positive, Gives::Float),
        MAP(log1p, log1p(x), std::log1p(x), positive, Gives::Float),
        MAP(sin, sin(x), reference_sine(x, 0), one, Gives::Float),
        MAP(cos, cos(x), reference_sine(x, 1), one, Gives::Float),
        MAP(erf, erf(x), std::erf(x), one, Gives::Float),

        MAP(tanh, tanh(x), std::tanh(x), one, Gives::Float),
        MAP(sigmoid, sigmoid(x), logistic(x), one, Gives::Float),
        MAP(relu, relu(x), x < 0 ? 0 : x, one, Gives::Arithmetic),
        MAP(relu_backward, relu_backward(x, y), y > 0 ? x : 0, "(m,n) (m,n) | (37) (37)", Gives::Arithmetic),
        MAP(silu, silu(x), (x * logistic(x)), one, Gives::Float),
        MAP(softplus, softplus(x), x > 20 ? x : std::log1p(std::exp(x)), one, Gives::Float),
        MAP(gelu, gelu(x), x / 2 * std::erfc(-x / std::sqrt(2.0L)), one, Gives::Float),
        MAP(gelu_tanh, gelu_tanh(x), gelu_by_tanh(x), one, Gives::Float),
        MAP(elu, elu(x), x > 0 ? x : std::expm1(x), one, Gives::Float),
        MAP(elu, elu(x, 0.25), x > 0 ? x : std::expm1(x) / 4, "(3,4)", Gives::Float),
        MAP(leaky_relu, leaky_relu(x), x > 0 ? x : x / 100, one, Gives::Float),
        MAP(leaky_relu, leaky_relu(x, 0.25), x > 0 ? x : x / 4, "(3,4)", Gives::Float),
        MAP(clamp, clamp(x, -0.5, 1.25), std::clamp(x, -0.5L, 1.25L), one, Gives::Float),

        MAP(add, add(x, y), x + y, two, Gives::Arithmetic),
        MAP(add, 1.75 + x, 1.75 + x, one, Gives::Float),
        MAP(sub, sub(x, y), x - y, two, Gives::Arithmetic, refuses_bool),
        MAP(sub, 0.5 - x, 0.5 - x, one, Gives::Float),
        MAP(sub, x - 1.75, x - 1.75, "(3,4)", Gives::Float),
        MAP(mul, mul(x, y), (x * y), two, Gives::Arithmetic),
        MAP(mul, (x * x), (x * x), "(3,4)", Gives::Arithmetic),
        MAP(scaled, scaled(x, 1.75), 1.75 * x, one, Gives::Float),
        MAP(div, div(x, y), x / y, two, Gives::Float),
        MAP(div, x / 1.75, x / 1.75, one, Gives::Float),
        MAP(div, 0.5 / x, 0.5 / x, "(3,4)", Gives::Float),
        MAP(pow, pow(x, y), std::pow(x, y), "positive(2,1,n) positive(m,1) | positive(37) (37)", Gives::Arithmetic),
        MAP(pow, pow(x, 1.75), std::pow(x, 1.75L), positive, Gives::Float),
        MAP(pow, pow(0.5, x), std::pow(0.5L, x), "(3,4)", Gives::Float),
        ROW(pow, x.pow(static_cast<double>(s[0])), EACH(x.shape, std::pow(x[i], s[0])),
            "(6) [2] | (6) [3] | (6) [1] | (6) [0] | (6) [-1]", Gives::Float),
        MAP(maximum, maximum(x, y), std::isnan(x) || x > y ? x : y, two, Gives::Arithmetic),
        MAP(maximum, maximum(0.5, x), std::max(x, 0.5L), "(3,4)", Gives::Float),
        MAP(minimum, minimum(x, y), std::isnan(x) || x < y ? x : y, two, Gives::Arithmetic),
        MAP(minimum, minimum(x, 0.5), std::min(x, 0.5L), "(3,4)", Gives::Float),

        MAP(eq, eq(x, y), x == y, tied, Gives::Flags),
        MAP(ne, ne(x, y), x != y, tied, Gives::Flags),
        MAP(lt, lt(x, y), x < y, tied, Gives::Flags),
        MAP(le, le(x, y), x <= y, tied, Gives::Flags),
        MAP(gt, gt(x, y), x > y, tied, Gives::Flags),
        MAP(ge, ge(x, y), x >= y, tied, Gives::Flags),
        MAP(isnan, nabla::isnan(x), std::isnan(x), one, Gives::Flags),
        MAP(isfinite, nabla::isfinite(x), std::isfinite(x), one, Gives::Flags),
        MAP(where, where(x, y, z), x > 0 ? y : z, "mask(m,n) (2,1,n) (m,1) | mask(37) (37) (37)", Gives::Same),
        MAP(where, where(x, y, true), x > 0 ? y : 1, "mask(3,4) positive(4)", Gives::Same),

        MAP(zeros_like, zeros_like(x), 0, one, Gives::Same),
        MAP(ones_like, ones_like(x), 1, one, Gives::Same),
        MAP(clone, x.clone(), x, one, Gives::Same),
        MAP(contiguous, x.contiguous(), x, one, Gives::Same),
        MAP(on, x.on(Device::cpu()).on(x.device()), x, one, Gives::Same),
        MAP(f32, x.f32(), static_cast<float>(x), one, Gives::Single),
        MAP(f64, x.f64(), x, one, Gives::Double, falls_back),
        MAP(dtype, x.dtype(I64), std::trunc(x), one, Gives::Positions),
        MAP(dtype, x.dtype(Bool), x != 0, "whole(m,n)", Gives::Flags),
    };
    return {std::begin(rows), std::end(rows)};
}

#undef MAP

} // namespace operations
