// The elementwise operations as free functions: `relu(x)` is `x.relu()`.
#pragma once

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
