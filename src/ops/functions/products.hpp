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

} // namespace nabla
