// The methods of tensor/methods/reductions.hpp as free functions. `any` is left out: it would clash with `std::any`.
#pragma once

#include "../elementwise.hpp"

namespace nabla {

template <class X>
[[nodiscard]] detail::For<Tensor, X> all(const X& x) {
    return x.all();
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> all(const X& x, const Axes& axes, Flag keep_dims = false) {
    return x.all(axes, keep_dims);
}

#define NABLA_X(name)                                                                                                  \
    template <class X>                                                                                                 \
    [[nodiscard]] detail::Joint<X> name(const X& x) {                                                                  \
        return x.name();                                                                                               \
    }                                                                                                                  \
    template <class X>                                                                                                 \
    [[nodiscard]] detail::Joint<X> name(const X& x, const Axes& axes, Flag keep_dims = false) {                        \
        return x.name(axes, keep_dims);                                                                                \
    }
NABLA_X(sum)
NABLA_X(mean)
NABLA_X(max)
NABLA_X(min)
NABLA_X(product)
NABLA_X(variance)
NABLA_X(stddev)
NABLA_X(norm)
NABLA_X(logsumexp)
#undef NABLA_X

template <class X>
[[nodiscard]] detail::Joint<X> variance(const X& x, const Axes& axes, Flag keep_dims, double correction) {
    return x.variance(axes, keep_dims, correction);
}

template <class X>
[[nodiscard]] detail::Joint<X> stddev(const X& x, const Axes& axes, Flag keep_dims, double correction) {
    return x.stddev(axes, keep_dims, correction);
}

template <class X>
[[nodiscard]] detail::Joint<X> sum_axis0(const X& x) {
    return x.sum_axis0();
}

template <class X>
[[nodiscard]] detail::Joint<X> cumsum(const X& x, Axis axis) {
    return x.cumsum(axis);
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> argmax(const X& x, Axis axis, DType dtype = DType::F32) {
    return x.argmax(axis, dtype);
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> argmin(const X& x, Axis axis, DType dtype = DType::F32) {
    return x.argmin(axis, dtype);
}

template <class X>
[[nodiscard]] Sorted<detail::Joint<X>> sort(const X& x, Axis axis = -1, Flag descending = false) {
    return x.sort(axis, descending);
}

template <class X>
[[nodiscard]] Sorted<detail::Joint<X>> topk(const X& x, Integer k, Axis axis = -1) {
    return x.topk(k, axis);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> max_axis_backward(const X& x, const Y& upstream, Axis axis) {
    return x.max_axis_backward(upstream, axis);
}

} // namespace nabla
