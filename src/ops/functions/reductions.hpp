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
NABLA_X(median)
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
[[nodiscard]] detail::Joint<X> quantile(const X& x, double q) {
    return x.quantile(q);
}

template <class X>
[[nodiscard]] detail::Joint<X> quantile(const X& x, double q, const Axes& axes, Flag keep_dims = false) {
    return x.quantile(q, axes, keep_dims);
}

template <class X, class Q = std::initializer_list<double>>
[[nodiscard]] detail::Joint<X, detail::Levels<Q>> quantile(const X& x, const Q& q) {
    return x.quantile(q);
}

template <class X, class Q = std::initializer_list<double>>
[[nodiscard]] detail::Joint<X, detail::Levels<Q>> quantile(const X& x, const Q& q, const Axes& axes,
                                                           Flag keep_dims = false) {
    return x.quantile(q, axes, keep_dims);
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
[[nodiscard]] detail::Joint<X> cumprod(const X& x, Axis axis) {
    return x.cumprod(axis);
}

template <class X>
[[nodiscard]] detail::Joint<X> logcumsumexp(const X& x, Axis axis) {
    return x.logcumsumexp(axis);
}

template <class X>
[[nodiscard]] Sorted<detail::Joint<X>> cummax(const X& x, Axis axis) {
    return x.cummax(axis);
}

template <class X>
[[nodiscard]] Sorted<detail::Joint<X>> cummin(const X& x, Axis axis) {
    return x.cummin(axis);
}

template <class X>
[[nodiscard]] detail::Joint<X> diff(const X& x, Axis axis = -1, Integer order = 1) {
    return x.diff(axis, order);
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> argmax(const X& x, DType dtype = DType::F32) {
    return x.argmax(dtype);
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> argmax(const X& x, Axis axis, DType dtype = DType::F32) {
    return x.argmax(axis, dtype);
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> argmax(const X& x, Axis axis, Flag keep_dims, DType dtype = DType::F32) {
    return x.argmax(axis, keep_dims, dtype);
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> argmin(const X& x, DType dtype = DType::F32) {
    return x.argmin(dtype);
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> argmin(const X& x, Axis axis, DType dtype = DType::F32) {
    return x.argmin(axis, dtype);
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> argmin(const X& x, Axis axis, Flag keep_dims, DType dtype = DType::F32) {
    return x.argmin(axis, keep_dims, dtype);
}

template <class X>
[[nodiscard]] Sorted<detail::Joint<X>> sort(const X& x, Axis axis = -1, Flag descending = false) {
    return x.sort(axis, descending);
}

template <class X>
[[nodiscard]] Sorted<detail::Joint<X>> topk(const X& x, Integer k, Axis axis = -1, Flag largest = true) {
    return x.topk(k, axis, largest);
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> argsort(const X& x, Axis axis = -1, Flag descending = false) {
    return x.argsort(axis, descending);
}

template <class X, class Y>
[[nodiscard]] detail::For<Tensor, detail::Joint<X>, Y> searchsorted(const X& x, const Y& values, Flag right = false) {
    return x.searchsorted(values, right);
}

template <class X>
[[nodiscard]] detail::Joint<X> unique(const X& x) {
    return x.unique();
}

template <class X>
[[nodiscard]] Unique<detail::Joint<X>> unique_all(const X& x) {
    return x.unique_all();
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> bincount(const X& x, Integer min_length = 0) {
    return x.bincount(min_length);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> bincount(const X& x, const Y& weights, Integer min_length = 0) {
    return x.bincount(weights, min_length);
}

template <class X>
[[nodiscard]] detail::For<Histogram<>, X> histogram(const X& x, Integer bins = 10) {
    return x.histogram(bins);
}

template <class X>
[[nodiscard]] detail::For<Histogram<>, X> histogram(const X& x, Integer bins, double lo, double hi) {
    return x.histogram(bins, lo, hi);
}

template <class X>
[[nodiscard]] detail::Joint<X> cov(const X& x, double correction = 1) {
    return x.cov(correction);
}

template <class X>
[[nodiscard]] detail::Joint<X> corrcoef(const X& x) {
    return x.corrcoef();
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> cdist(const X& x, const Y& other, double p = 2) {
    return x.cdist(other, p);
}

template <class X, class Y, class Z>
[[nodiscard]] detail::Joint<X, Y, Z> interp(const X& x, const Y& knots, const Z& values) {
    return x.interp(knots, values);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> max_axis_backward(const X& x, const Y& upstream, Axis axis) {
    return x.max_axis_backward(upstream, axis);
}

} // namespace nabla
