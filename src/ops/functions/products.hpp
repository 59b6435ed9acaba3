// The products as free functions: `matmul(x, y)` is `x.matmul(y)`.
#pragma once

#include "../elementwise.hpp"

namespace nabla {

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> matmul(const X& x, const Y& y) {
    return x.matmul(y);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> batched_matmul(const X& x, const Y& y) {
    return x.batched_matmul(y);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> dot(const X& x, const Y& y) {
    return x.dot(y);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> outer(const X& x, const Y& y) {
    return x.outer(y);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> cross(const X& x, const Y& y, Axis axis = -1) {
    return x.cross(y, axis);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> kron(const X& x, const Y& y) {
    return x.kron(y);
}

} // namespace nabla
