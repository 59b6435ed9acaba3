// The one list of elementwise operations, as X(name, struct). It gives the methods, the free functions and the
// objects of `Op`. The structs are in ops/.
#pragma once

// clang-format off
#define NABLA_UNARY_OPS(X) \
    X(neg, Neg) X(abs, Abs) X(sign, Sign) X(floor, Floor) X(ceil, Ceil) X(round, Round) \
    X(square, Square) X(reciprocal, Reciprocal) X(sqrt, Sqrt) X(rsqrt, Rsqrt) \
    X(exp, Exp) X(expm1, Expm1) X(log, Log) X(log1p, Log1p) X(sin, Sin) X(cos, Cos) X(erf, Erf) \
    X(tanh, Tanh) X(sigmoid, Sigmoid) X(relu, Relu) X(silu, Silu) X(softplus, Softplus) \
    X(gelu, Gelu) X(gelu_tanh, GeluTanh) \
    X(trunc, Trunc) X(exp2, Exp2) X(log2, Log2) X(log10, Log10) X(tan, Tan) X(asin, Asin) X(acos, Acos) X(atan, Atan) \
    X(sinh, Sinh) X(cosh, Cosh) X(asinh, Asinh) X(acosh, Acosh) X(atanh, Atanh) \
    X(hardsigmoid, Hardsigmoid) X(hardswish, Hardswish) X(mish, Mish) X(log_sigmoid, LogSigmoid)

#define NABLA_BINARY_OPS(X) \
    X(add, Add) X(sub, Sub) X(mul, Mul) X(div, Div) X(pow, Pow) X(maximum, Maximum) X(minimum, Minimum) \
    X(atan2, Atan2) X(hypot, Hypot) X(logaddexp, Logaddexp) X(copysign, Copysign) \
    X(fmod, Fmod) X(remainder, Remainder) X(floor_divide, FloorDivide)

#define NABLA_TEST_OPS(X) X(isnan, IsNan) X(isfinite, IsFinite) X(isinf, IsInf)

// These, and the operations on bits, have no gradient and give a Tensor.
#define NABLA_COMPARISON_OPS(X) \
    X(eq, Eq) X(ne, Ne) X(lt, Lt) X(le, Le) X(gt, Gt) X(ge, Ge) \
    X(bitwise_and, BitwiseAnd) X(bitwise_or, BitwiseOr) X(bitwise_xor, BitwiseXor) \
    X(bitwise_left_shift, BitwiseLeftShift) X(bitwise_right_shift, BitwiseRightShift)

// These have signatures of their own, written out in operations.hpp and functions.hpp.
#define NABLA_OTHER_OPS(X) X(elu, Elu) X(leaky_relu, LeakyRelu) X(prelu, Prelu) X(clamp, Clamp) X(where, Where)
// clang-format on

#define NABLA_ELEMENTWISE_OPS(X)                                                                                       \
    NABLA_UNARY_OPS(X) NABLA_BINARY_OPS(X) NABLA_TEST_OPS(X) NABLA_COMPARISON_OPS(X) NABLA_OTHER_OPS(X)

namespace nabla::detail::op {

#define NABLA_X(name, Struct) struct Struct;
NABLA_ELEMENTWISE_OPS(NABLA_X)
#undef NABLA_X

// These are no `Op`.
struct ClampByTensors;
struct Lerp;

} // namespace nabla::detail::op
