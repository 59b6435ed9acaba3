// The operators, and the edges of the mathematical functions and of their gradients.
#include "nablatensor.hpp"

#include "support.hpp"

#include <algorithm>

namespace mathematics_tests {

using namespace support;

template <class A, class B, class = void>
inline constexpr bool can_assign_and = false;
template <class A, class B>
inline constexpr bool can_assign_and<A, B, std::void_t<decltype(std::declval<A>() &= std::declval<B>())>> = true;

static_assert(can_assign_and<Tensor&, int> && can_assign_and<Var&, Tensor> && !can_assign_and<Tensor&, Var>);
static_assert(!can_assign_and<Tensor, Tensor> && !can_assign_and<const Tensor&, Tensor>);
static_assert(std::is_same_v<decltype(Var() < 1), Tensor> && std::is_same_v<decltype(1 % Var()), Var>);

TEST_CASE("comparison operators take numbers on either side, and are false for NaN") {
    const Var x = Var::leaf(tensor({1, 2, 3, not_a_number}));
    CHECK_SAME(stack({x<2, x <= 2, x> 2, x >= 2, x == 2, x != 2}),
               tensor({{1, 0, 0, 0}, {1, 1, 0, 0}, {0, 0, 1, 0}, {0, 1, 1, 0}, {0, 1, 0, 0}, {1, 0, 1, 1}}));
    CHECK_SAME(2 < x, tensor({0, 0, 1, 0}));
    CHECK_SAME(!tensor({0, -0.0, 0.5, not_a_number}), tensor({1, 1, 0, 0}));
    CHECK_SAME(x.logical_and(0.5), tensor({1, 1, 1, 1}));
    CHECK_ERROR(DTypeError, x & 1, "bitwise_and", "parentheses");
    CHECK_ERROR(DTypeError, tensor(1, I64) ^ UINT64_MAX, "bitwise_xor", "does not fit I64");
    CHECK_ERROR(DTypeError, ~x, "bitwise_not", "floats");
    CHECK_ERROR(ShapeError, x.logical_or(tensor({1, 2})), "logical_or", "(4)", "(2)");
}

TEST_CASE("masks combine at any length, and any byte but 0 is true") {
    static const unsigned char bytes[] = {0, 255, 2, 1, 128, 0, 64, 0, 4, 0, 127};
    const Tensor odd = Tensor::wrap(reinterpret_cast<const bool*>(bytes), {11});
    const Tensor truth = tensor({0, 1, 1, 1, 1, 0, 1, 0, 1, 0, 1});
    CHECK_SAME(odd & true, truth);
    CHECK_SAME(~odd, 1 - truth);
    CHECK_SAME(odd ^ (truth > 0), truth * 0);

    Inputs inputs;
    const Tensor a = inputs.whole({3, 70001}, F32, 0, 1), b = inputs.whole({3, 70001}, F32, 0, 1);
    Tensor mask = a > 0;
    const Tensor before = mask;
    CHECK_SAME(mask &= b > 0, a * b);
    CHECK_SAME(mask |= b[0] > 0, maximum(a * b, b[0]));
    CHECK_SAME(before, a);
    Tensor counts = Tensor::zeros({11}, I32);
    CHECK_SAME(Op::bitwise_or().into(odd, false, counts), truth);
    CHECK_ERROR(DTypeError, mask ^= 2, "bitwise_xor", "Bool");
}

TEST_CASE("integers keep their dtype under bitwise operators, and shift by any count") {
    const Tensor bytes = tensor({0, 5, 255}, U8), counts = tensor({0, 1, 31, 32, 63, 64, 1000, -1}, I32);
    CHECK((~bytes).dtype() == U8);
    CHECK_SAME(~bytes, tensor({255, 250, 0}));
    CHECK_SAME((bytes & 6) | (bytes ^ 9), tensor({9, 12, 246}));
    CHECK_SAME(3 << counts, tensor({3, 6, -0x1p31, 0, 0, 0, 0, 0}, F64));
    CHECK_SAME(-6 >> counts, tensor({-6, -3, -1, -1, -1, -1, -1, -1}));
    CHECK_SAME(1 << counts.dtype(I64), tensor({1, 2, 0x1p31, 0x1p32, -0x1p63, 0, 0, 0}, F64));
    Var x = bytes;
    x <<= 1;
    x >>= 2;
    x %= 10;
    CHECK_SAME(x, tensor({0, 2, 3}));
    CHECK(text(bytes >> 1) == tensor({0, 2, 127}, U8).to_string());
}

TEST_CASE("whole quotients and remainders are exact, and never raise a signal") {
    const Tensor x = tensor({7, -7, 7, -7, 6, 5}, I32), y = tensor({2, 2, -2, -2, -3, 0}, I32);
    CHECK_SAME(x.floor_divide(y), tensor({3, -4, -4, 3, -2, 0}));
    CHECK_SAME(x % y, tensor({1, 1, -1, -1, 0, 0}));
    CHECK_SAME(x.fmod(y), tensor({1, -1, 1, -1, 0, 0}));
    const Tensor lowest = tensor({INT64_MIN}, I64);
    CHECK(lowest.floor_divide(-1).to_vector<Int>()[0] == INT64_MIN);
    CHECK(lowest.floor_divide(3).to_vector<Int>()[0] == -3074457345618258603);
    CHECK_SAME(concat({lowest % -1, lowest.fmod(-1), lowest % 3}), tensor({0, 0, 1}));
    CHECK_SAME(tensor({INT32_MIN}, I32).floor_divide(-1), tensor({-0x1p31}));

    for (const DType dtype : {F32, F64}) {
        // 0.1 is rounded up in both, and the third quotient is 2^23 + 2/3.
        const Tensor a = tensor({1, -1e-30, 12582913, 1, -1, 1}, dtype),
                     b = tensor({0.1, 1e30, 1.5, inf, inf, 0}, dtype);
        CHECK_SAME(a.floor_divide(b), tensor({9, -1, 0x1p23, 0, -1, inf}));
        CHECK_SAME(tensor({0x1p100, -0x1p100}, dtype) % 7, tensor({2, 5}));
    }
}

TEST_CASE("isclose and nan_to_num") {
    const Tensor x = tensor({1, 1, inf, inf, not_a_number, 1}),
                 y = tensor({1.000001, 1.01, inf, -inf, not_a_number, inf});
    CHECK_SAME(x.isclose(y), tensor({1, 0, 1, 0, 0, 0}));
    CHECK_SAME(isclose(x, y, 0.1, 0, true), tensor({1, 1, 1, 0, 1, 0}));
    CHECK_SAME(tensor({16777217, 16777216}, I32).isclose(16777217, 0, 0), tensor({1, 0}));
    CHECK_ERROR(ShapeError, x.isclose(tensor({1, 2})), "isclose", "(6)", "(2)");

    const Tensor holed = tensor({not_a_number, inf, -inf, 2});
    const std::pair<DType, double> largest[] = {{F32, std::numeric_limits<float>::max()},
                                                {F64, std::numeric_limits<double>::max()},
                                                {F16, 65504},
                                                {BF16, 0x1p128 - 0x1p120}};
    for (const auto& [dtype, top] : largest)
        CHECK_SAME(holed.dtype(dtype).nan_to_num(), tensor({0, top, -top, 2}, F64));
    CHECK_SAME(nan_to_num(holed, inf, 5, -6), tensor({inf, 5, -6, 2}));
    CHECK_SAME(holed.nan_to_num(1, 5), tensor({1, 5, 0x1p104 - 0x1p128, 2}));
    CHECK_SAME(holed.nan_to_num(-inf, {}, -6), tensor({-inf, 0x1p128 - 0x1p104, -6, 2}));
    CHECK_SAME(gradient_at(holed, [](const Var& v) { return v.nan_to_num(); }), tensor({0, 0, 0, 1}));
}

TEST_CASE("lerp reaches its ends, clamp takes tensors, and prelu a slope for each channel") {
    const Tensor start = tensor({0.1, 1e10, -3e38}), end = tensor({0.7, 1e-10, 3e38});
    CHECK_SAME(start.lerp(end, 0), start);
    CHECK_SAME(start.lerp(end, 1), end);
    CHECK_SAME(lerp(-3e38, 3e38, tensor({0.5})), tensor({0}));

    const Tensor x = tensor({-2, 0, 2}), bound = tensor({-1, 0, 1});
    using nabla::clamp;
    using std::clamp;
    CHECK_SAME(clamp(x, bound, bound), bound);
    CHECK_SAME(clamp(Var(x), Var(bound), Var(bound)), bound);
    CHECK_SAME(gradient_at(bound, [&](const Var& lo) { return x.clamp(lo, 5); }), tensor({1, 0, 0}));
    CHECK_ERROR(DTypeError, tensor({1}, U8).clamp_min(300), "clamp_min", "300");
    CHECK_ERROR(ShapeError, Tensor::ones({2, 3, 4}).prelu(Tensor::ones({4})), "prelu", "axis 1", "(2, 3, 4)");
}

/// Derivative number `order` at one point in F32, over the expected one.
double derivative_ratio(Var (*function)(const Var&), double point, int order, double expected) {
    const Var x = Var::leaf(tensor({point}));
    Var y = function(x);
    for (int i = 0; i < order; ++i) y = grad(y, {x}, true, true)[0];
    return expected == 0 ? 1 + y.item() * 1e37 : y.item() / expected;
}

#define CHECK_DERIVATIVE(call, point, order, expected)                                                                 \
    CHECK(std::abs(derivative_ratio([](const Var& x) { return call; }, point, order, expected) - 1) < 1e-5)

TEST_CASE("derivatives keep their digits far out, and close to a pole") {
    CHECK_DERIVATIVE(x.asinh(), 1e30, 1, 1e-30);
    CHECK_DERIVATIVE(x.asinh(), -1e15, 2, 1e-30);
    CHECK_DERIVATIVE(x.acosh(), 1e30, 1, 1e-30);
    CHECK_DERIVATIVE(x.acosh(), 1 + 0x1p-23, 1, 0x1p11);
    CHECK_DERIVATIVE(x.atan(), 1e12, 2, -2e-36);
    CHECK_DERIVATIVE(x.atan(), inf, 2, 0);
    CHECK_DERIVATIVE(x.asin(), 1 - 0x1p-23, 1, 0x1p11);
    CHECK_DERIVATIVE(x.asin(), 1e-20, 2, 1e-20);
    CHECK_DERIVATIVE(x.atanh(), 1e-20, 2, 2e-20);
    CHECK_DERIVATIVE(x.log10(), 3e37, 1, 1 / (3e37 * std::log(10)));

    CHECK_DERIVATIVE(x.hypot(3e38), 3e38, 1, std::sqrt(0.5));
    CHECK_DERIVATIVE(x.hypot(4e-30), 3e-30, 2, 0.128e30);
    CHECK_DERIVATIVE(x.hypot(1e-6), 1, 2, 1e-12);
    CHECK_DERIVATIVE(x.hypot(1), -inf, 1, -1);
    CHECK_DERIVATIVE(x.atan2(4e30), 3e30, 1, 0.16e-30);
    CHECK_DERIVATIVE(atan2(3e-30, x), 4e-30, 1, -0.12e30);
    for (const int order : {1, 2}) CHECK_DERIVATIVE(x.hypot(0) + x.atan2(0), 0, order, 0);

    CHECK_DERIVATIVE(x.logaddexp(-inf), -inf, 1, 0.5);
    CHECK_DERIVATIVE(x.logaddexp(-inf), 1, 1, 1);
    CHECK_DERIVATIVE(x.logaddexp(inf), 1, 2, 0);
    CHECK_DERIVATIVE(x.logaddexp(1), 1, 2, 0.25);
    CHECK_DERIVATIVE(x.log_sigmoid(), 60, 1, std::exp(-60));
    CHECK_DERIVATIVE(x.log_sigmoid(), -60, 2, -std::exp(-60));
    CHECK_DERIVATIVE(x.mish(), -60, 1, -59 * std::exp(-60));
    CHECK_DERIVATIVE(x.mish(), -60, 2, -58 * std::exp(-60));
    CHECK_DERIVATIVE(x.mish(), 30, 2, -232 * std::exp(-60));
    CHECK_DERIVATIVE(x.mish(), 3e38, 3, 0);
    CHECK_DERIVATIVE(fmod(1, x), 0.1, 1, -9);
}

#undef CHECK_DERIVATIVE

} // namespace mathematics_tests
