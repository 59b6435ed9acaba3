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

/// The remainder with the sign of y.
inline Real floored_remainder(Real x, Real y) {
    const Real rest = std::fmod(x, y);
    return rest != 0 && (rest < 0) != (y < 0) ? rest + y : rest;
}

inline Real floored_quotient(Real x, Real y) {
    if (y == 0) return x / y;
    const Real rest = std::fmod(x, y);
    return std::round((x - rest) / y) - (rest != 0 && (rest < 0) != (y < 0));
}

/// In the form that cannot overflow, since long double may be no wider than double.
inline Real log_of_sum(Real x, Real y) {
    return x == y ? x + std::log(Real{2}) : std::max(x, y) + std::log1p(std::exp(-std::abs(x - y)));
}

inline Real hard_gate(Real x) { return std::clamp<Real>(x + 3, 0, 6) / 6; }

inline Int bits(Real x) { return static_cast<Int>(x); }

inline std::vector<Row> elementwise_rows() {
    constexpr const char* one = "(m,n) | () | (37)";
    constexpr const char* positive = "positive(m,n) | positive() | positive(37)";
    constexpr const char* two = "(2,1,n) (m,1) | (37) (37) | () (3) | (3) ()";
    constexpr const char* tied = "whole(2,1,n) whole(m,1) | (37) (37) | () (3)";
    constexpr const char* inside = "inside(m,n) | inside() | inside(37)";
    constexpr const char* divided = "(2,1,n) positive(m,1) | (37) (37) | () (3)";
    constexpr const char* masks = "mask(2,1,n) mask(m,1) | mask(37) mask(37) | mask() mask(19) | mask(300,3) mask(3)";
    constexpr const char* whole = "whole(2,1,n) whole(m,1) | whole(37) whole(37)";
    constexpr const char* shifted = "whole(2,1,n) below3(m,1)";
    constexpr const char* three = "(2,1,n) (m,1) (n) | (37) (37) (37) | () (3) ()";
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
        MAP(trunc, trunc(x), std::trunc(x), one, Gives::Arithmetic),
        MAP(exp2, exp2(x), std::exp2(x), one, Gives::Float),
        MAP(log2, log2(x), std::log2(x), positive, Gives::Float),
        MAP(log10, log10(x), std::log10(x), positive, Gives::Float),
        MAP(tan, tan(x), reference_sine(x, 0) / reference_sine(x, 1), inside, Gives::Float),
        MAP(asin, asin(x), std::asin(x), inside, Gives::Float),
        MAP(acos, acos(x), std::acos(x), inside, Gives::Float),
        MAP(atan, atan(x), std::atan(x), one, Gives::Float),
        MAP(sinh, sinh(x), std::sinh(x), one, Gives::Float),
        MAP(cosh, cosh(x), std::cosh(x), one, Gives::Float),
        MAP(asinh, asinh(x), std::asinh(x), one, Gives::Float),
        MAP(acosh, acosh(x), std::acosh(x), "large(m,n) | large() | large(37)", Gives::Float),
        MAP(atanh, atanh(x), std::atanh(x), inside, Gives::Float),
        MAP(deg2rad, deg2rad(x), x / 180 * std::acos(-1.0L), one, Gives::Float),
        MAP(rad2deg, rad2deg(x), x * 180 / std::acos(-1.0L), one, Gives::Float),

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
        MAP(prelu, prelu(x, y), x > 0 ? x : x * y, "(m,n) (n) | (37) () | () ()", Gives::Float),
        ROW(prelu, x.prelu(y), EACH(x.shape, x[i] > 0 ? x[i] : x[i] * y[Dims{i[1]}]), "(b,m,n) (m)", Gives::Float),
        MAP(log_sigmoid, log_sigmoid(x), -log_of_sum(-x, 0), one, Gives::Float),
        MAP(mish, mish(x), (x * std::tanh(log_of_sum(x, 0))), one, Gives::Float),
        MAP(hardsigmoid, hardsigmoid(x), hard_gate(x), one, Gives::Float),
        MAP(hardsigmoid, hardsigmoid(x * 2.5), hard_gate(x * 2.5), "(37)", Gives::Float),
        MAP(hardswish, hardswish(x), (x * hard_gate(x)), one, Gives::Float),
        MAP(hardswish, hardswish(x * 2.5), x * 2.5 * hard_gate(x * 2.5), "(37)", Gives::Float),
        MAP(clamp, clamp(x, -0.5, 1.25), std::clamp(x, -0.5L, 1.25L), one, Gives::Float),
        MAP(clamp, clamp(x, y, z), std::min(std::max(x, y), z), three, Gives::Extreme),
        MAP(clamp_min, clamp_min(x, 0.5), std::max(x, 0.5L), one, Gives::Float),
        MAP(clamp_max, clamp_max(x, y), std::min(x, y), two, Gives::Extreme),
        MAP(nan_to_num, nan_to_num(x), x, one, Gives::Same),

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
        MAP(atan2, atan2(x, y), std::atan2(x, y), two, Gives::Float),
        MAP(hypot, hypot(x, y), std::hypot(x, y), two, Gives::Float),
        MAP(logaddexp, logaddexp(x, y), log_of_sum(x, y), two, Gives::Float),
        MAP(copysign, copysign(x, y), std::copysign(x, y), two, Gives::Float),
        MAP(fmod, fmod(x, y), std::fmod(x, y), divided, Gives::Arithmetic),
        MAP(remainder, remainder(x, y), floored_remainder(x, y), divided, Gives::Arithmetic),
        MAP(operator%, x % -0.75, floored_remainder(x, -0.75), one, Gives::Float),
        MAP(floor_divide, floor_divide(x, y), floored_quotient(x, y), divided, Gives::Arithmetic),
        MAP(lerp, lerp(x, y, z), x + (y - x) * z, three, Gives::Float),
        MAP(lerp, x.lerp(y, 0.25), x + (y - x) / 4, "(3,4) (4)", Gives::Float),

        MAP(bitwise_and, bitwise_and(x, y), bits(x) & bits(y), masks, Gives::Flags),
        MAP(bitwise_or, bitwise_or(x, y), bits(x) | bits(y), masks, Gives::Flags),
        MAP(bitwise_xor, bitwise_xor(x, y), bits(x) ^ bits(y), masks, Gives::Flags),
        MAP(bitwise_not, bitwise_not(x), x == 0, "mask(m,n) | mask() | mask(37)", Gives::Flags),
        MAP(bitwise_and, x.dtype(I64) & ~y.dtype(I64), bits(x) & ~bits(y), whole, Gives::Positions, falls_back),
        MAP(bitwise_left_shift, bitwise_left_shift(x.dtype(I64), y.dtype(I64)), (x * std::exp2(y)), shifted,
            Gives::Positions, falls_back),
        MAP(bitwise_right_shift, bitwise_right_shift(x.dtype(I64), y.dtype(I64)), std::floor(x / std::exp2(y)), shifted,
            Gives::Positions, falls_back),
        MAP(logical_and, nabla::logical_and(x, y), x != 0 && y != 0, whole, Gives::Flags),
        MAP(logical_or, nabla::logical_or(x, y), x != 0 || y != 0, whole, Gives::Flags),
        MAP(logical_xor, logical_xor(x, y), (x != 0) != (y != 0), whole, Gives::Flags),
        MAP(logical_not, nabla::logical_not(x), x == 0, "whole(m,n) | whole()", Gives::Flags),

        MAP(eq, eq(x, y), x == y, tied, Gives::Flags),
        MAP(ne, ne(x, y), x != y, tied, Gives::Flags),
        MAP(lt, lt(x, y), x < y, tied, Gives::Flags),
        MAP(le, le(x, y), x <= y, tied, Gives::Flags),
        MAP(gt, gt(x, y), x > y, tied, Gives::Flags),
        MAP(ge, ge(x, y), x >= y, tied, Gives::Flags),
        MAP(isnan, nabla::isnan(x), std::isnan(x), one, Gives::Flags),
        MAP(isfinite, nabla::isfinite(x), std::isfinite(x), one, Gives::Flags),
        MAP(isinf, nabla::isinf(x), std::isinf(x), one, Gives::Flags),
        MAP(isclose, isclose(x, y, 0.25, 0.5), std::abs(x - y) <= 0.5 + std::abs(y) / 4, tied, Gives::Flags),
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
