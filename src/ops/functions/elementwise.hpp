// The elementwise operations as free functions: `relu(x)` is `x.relu()`.
#pragma once

#include "../blending.hpp"
#include "../logic.hpp"

namespace nabla {

#define NABLA_X(name, Struct)                                                                                          \
    template <class X>                                                                                                 \
    [[nodiscard]] detail::Joint<X> name(X&& x) {                                                                       \
        return std::forward<X>(x).name();                                                                              \
    }
NABLA_UNARY_OPS(NABLA_X)
#undef NABLA_X

#define NABLA_X(name, Struct)                                                                                          \
    template <class A, class B>                                                                                        \
    [[nodiscard]] detail::Mixed<A, B> name(A&& a, B&& b) {                                                             \
        return detail::elementwise<detail::op::Struct, detail::Mixed<A, B>>(std::forward<A>(a), std::forward<B>(b));   \
    }
NABLA_BINARY_OPS(NABLA_X)
#undef NABLA_X

#define NABLA_X(name, Struct)                                                                                          \
    template <class A, class B>                                                                                        \
    [[nodiscard]] detail::For<Tensor, A, B> name(const A& a, const B& b) {                                             \
        return detail::elementwise<detail::op::Struct, detail::For<Tensor, A, B>>(a, b);                               \
    }
NABLA_COMPARISON_OPS(NABLA_X)
#undef NABLA_X

#define NABLA_X(name, Struct)                                                                                          \
    template <class A, class B>                                                                                        \
    [[nodiscard]] detail::For<Tensor, A, B> name(const A& a, const B& b) {                                             \
        return detail::logical<detail::op::Struct>(#name, a, b);                                                       \
    }
NABLA_X(logical_and, BitwiseAnd)
NABLA_X(logical_or, BitwiseOr)
NABLA_X(logical_xor, BitwiseXor)
#undef NABLA_X

template <class X>
[[nodiscard]] detail::Joint<X> scaled(X&& x, Scalar factor) {
    return std::forward<X>(x).scaled(factor);
}

template <class X>
[[nodiscard]] detail::Joint<X> clamp(X&& x, Scalar lo, Scalar hi) {
    return std::forward<X>(x).clamp(lo, hi);
}

template <class X, class Lo, class Hi,
          detail::Require<detail::is_array<X> && (detail::is_array<Lo> || detail::is_array<Hi>)> = 0>
[[nodiscard]] detail::Mixed<X, Lo, Hi> clamp(const X& x, const Lo& lo, const Hi& hi) {
    return x.clamp(lo, hi);
}

// Beside `using namespace std`, three of a kind would otherwise go to std::clamp.
NABLA_LAZY [[nodiscard]] Tensor clamp(const Tensor& x, const Tensor& lo, const Tensor& hi) { return x.clamp(lo, hi); }
NABLA_LAZY [[nodiscard]] Var clamp(const Var& x, const Var& lo, const Var& hi) { return x.clamp(lo, hi); }

template <class X, class Bound>
[[nodiscard]] detail::Mixed<detail::Joint<X>, Bound> clamp_min(const X& x, const Bound& lo) {
    return x.clamp_min(lo);
}

template <class X, class Bound>
[[nodiscard]] detail::Mixed<detail::Joint<X>, Bound> clamp_max(const X& x, const Bound& hi) {
    return x.clamp_max(hi);
}

template <class Start, class End, class Weight>
[[nodiscard]] detail::Mixed<Start, End, Weight> lerp(const Start& start, const End& end, const Weight& weight) {
    return detail::elementwise<detail::op::Lerp, detail::Mixed<Start, End, Weight>>(start, end, weight);
}

template <class X>
[[nodiscard]] detail::Joint<X> deg2rad(const X& x) {
    return x.deg2rad();
}

template <class X>
[[nodiscard]] detail::Joint<X> rad2deg(const X& x) {
    return x.rad2deg();
}

template <class X>
[[nodiscard]] detail::Joint<X> nan_to_num(const X& x, Scalar nan = 0, std::optional<Scalar> posinf = {},
                                          std::optional<Scalar> neginf = {}) {
    return x.nan_to_num(nan, posinf, neginf);
}

template <class X, class Other>
[[nodiscard]] detail::For<Tensor, detail::Joint<X>, Other> isclose(const X& x, const Other& other, double rtol = 1e-5,
                                                                   double atol = 1e-8, Flag equal_nan = false) {
    return x.isclose(other, rtol, atol, equal_nan);
}

template <class X, class Slopes>
[[nodiscard]] detail::Joint<X, Slopes> prelu(const X& x, const Slopes& slopes) {
    return x.prelu(slopes);
}

template <class X>
[[nodiscard]] detail::Joint<X> elu(X&& x, double alpha = 1) {
    return std::forward<X>(x).elu(alpha);
}

template <class X>
[[nodiscard]] detail::Joint<X> leaky_relu(X&& x, double slope = 0.01) {
    return std::forward<X>(x).leaky_relu(slope);
}

template <class X>
[[nodiscard]] detail::Joint<X> softmax(const X& x, Axis axis = -1) {
    return x.softmax(axis);
}

template <class X>
[[nodiscard]] detail::Joint<X> log_softmax(const X& x, Axis axis = -1) {
    return x.log_softmax(axis);
}

#define NABLA_X(name, Struct)                                                                                          \
    template <class X>                                                                                                 \
    [[nodiscard]] detail::For<Tensor, X> name(const X& x) {                                                            \
        return x.name();                                                                                               \
    }
NABLA_TEST_OPS(NABLA_X)
NABLA_X(bitwise_not, )
NABLA_X(logical_not, )
NABLA_X(zeros_like, )
NABLA_X(ones_like, )
#undef NABLA_X

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> relu_backward(const X& x, const Y& y) {
    return x.relu_backward(y);
}

} // namespace nabla
