// Every operation as a free function: `relu(x)` is `x.relu()`. operations.hpp lists the methods.
// `any` and `slice` are left out, because they would clash with those of `std`.
#pragma once

#include "elementwise.hpp"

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

template <class X>
[[nodiscard]] detail::For<Tensor, X> isnan(const X& x) {
    return x.isnan();
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> isfinite(const X& x) {
    return x.isfinite();
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> zeros_like(const X& x) {
    return x.zeros_like();
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> ones_like(const X& x) {
    return x.ones_like();
}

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

template <class X>
[[nodiscard]] detail::Joint<X> reshape(const X& x, const Dims& extents) {
    return x.reshape(extents);
}

template <class X, class... Integers, detail::Require<(detail::is_integer<Integers> && ...)> = 0>
[[nodiscard]] detail::Joint<X> reshape(const X& x, Integer first, Integer second, Integers... rest) {
    return x.reshape(first, second, rest...);
}

template <class X>
[[nodiscard]] detail::Joint<X> flatten(const X& x, Axis start = 0, Axis end = -1) {
    return x.flatten(start, end);
}

template <class X>
[[nodiscard]] detail::Joint<X> squeeze(const X& x) {
    return x.squeeze();
}

template <class X>
[[nodiscard]] detail::Joint<X> squeeze(const X& x, Axis axis) {
    return x.squeeze(axis);
}

template <class X>
[[nodiscard]] detail::Joint<X> unsqueeze(const X& x, Axis axis) {
    return x.unsqueeze(axis);
}

template <class X>
[[nodiscard]] detail::Joint<X> transpose(const X& x) {
    return x.transpose();
}

template <class X>
[[nodiscard]] detail::Joint<X> transpose(const X& x, Axis a, Axis b) {
    return x.transpose(a, b);
}

template <class X>
[[nodiscard]] detail::Joint<X> permute(const X& x, const Axes& order) {
    return x.permute(order);
}

template <class X>
[[nodiscard]] detail::Joint<X> broadcast_to(const X& x, const Shape& target) {
    return x.broadcast_to(target);
}

template <class X>
[[nodiscard]] detail::Joint<X> flip(const X& x, Axis axis) {
    return x.flip(axis);
}

template <class X>
[[nodiscard]] detail::Joint<X> narrow(const X& x, Axis axis, Integer start, Integer length) {
    return x.narrow(axis, start, length);
}

template <class X>
[[nodiscard]] detail::Joint<X> slice_axis0(const X& x, Integer index) {
    return x.slice_axis0(index);
}

template <class X>
[[nodiscard]] List<detail::Joint<X>> split(const X& x, Integer size, Axis axis = 0) {
    return x.split(size, axis);
}

template <class X>
[[nodiscard]] detail::Joint<X> pad(const X& x, Axis axis, Integer before, Integer after, Scalar value = 0) {
    return x.pad(axis, before, after, value);
}

template <class X>
[[nodiscard]] detail::Joint<X> tril(const X& x, Integer k = 0) {
    return x.tril(k);
}

template <class X>
[[nodiscard]] detail::Joint<X> triu(const X& x, Integer k = 0) {
    return x.triu(k);
}

template <class X>
[[nodiscard]] detail::Joint<X> diagonal(const X& x) {
    return x.diagonal();
}

template <class X>
[[nodiscard]] detail::Joint<X> diag_embed(const X& x) {
    return x.diag_embed();
}

template <class X>
[[nodiscard]] detail::Joint<X> trace(const X& x) {
    return x.trace();
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> one_hot(const X& x, Integer classes, DType dtype = DType::F32) {
    return x.one_hot(classes, dtype);
}

template <class X, class Indices>
[[nodiscard]] detail::For<detail::Joint<X>, Indices> take(const X& x, const Indices& indices, Axis axis = 0) {
    return x.take(indices, axis);
}

template <class X, class Indices>
[[nodiscard]] detail::For<detail::Joint<X>, Indices> gather(const X& x, const Indices& indices, Axis axis) {
    return x.gather(indices, axis);
}

template <class X, class Indices, class Values>
[[nodiscard]] detail::For<detail::Joint<X, Values>, Indices> scatter_add(const X& x, const Indices& indices,
                                                                         const Values& values, Axis axis) {
    return x.scatter_add(indices, values, axis);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> matmul(const X& x, const Y& y) {
    return x.matmul(y);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> batched_matmul(const X& x, const Y& y) {
    return x.batched_matmul(y);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> relu_backward(const X& x, const Y& y) {
    return x.relu_backward(y);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> conv2d(const X& x, const Y& y, const ConvSpec& spec) {
    return x.conv2d(y, spec);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> conv2d_grad_input(const X& x, const Y& y, const ConvSpec& spec) {
    return x.conv2d_grad_input(y, spec);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> conv2d_grad_weight(const X& x, const Y& y, const ConvSpec& spec) {
    return x.conv2d_grad_weight(y, spec);
}

template <class X, class W>
[[nodiscard]] detail::Joint<X, W> conv2d(const X& x, const W& weights, const ConvOptions& options = {}) {
    return x.conv2d(weights, options);
}

template <class X, class W, class Bias>
[[nodiscard]] detail::Joint<X, W, Bias> conv2d(const X& x, const W& weights, const Bias& bias,
                                               const ConvOptions& options = {}) {
    return x.conv2d(weights, bias, options);
}

template <class X, class W>
[[nodiscard]] detail::Joint<X, W> conv1d(const X& x, const W& weights, const ConvOptions& options = {}) {
    return x.conv1d(weights, options);
}

template <class X, class W, class Bias>
[[nodiscard]] detail::Joint<X, W, Bias> conv1d(const X& x, const W& weights, const Bias& bias,
                                               const ConvOptions& options = {}) {
    return x.conv1d(weights, bias, options);
}

template <class X, class W>
[[nodiscard]] detail::Joint<X, W> conv_transpose2d(const X& x, const W& weights, const ConvOptions& options = {}) {
    return x.conv_transpose2d(weights, options);
}

template <class X, class W, class Bias>
[[nodiscard]] detail::Joint<X, W, Bias> conv_transpose2d(const X& x, const W& weights, const Bias& bias,
                                                         const ConvOptions& options = {}) {
    return x.conv_transpose2d(weights, bias, options);
}

template <class X>
[[nodiscard]] detail::Joint<X> max_pool2d(const X& x, Integer kernel) {
    return x.max_pool2d(kernel);
}

template <class X>
[[nodiscard]] detail::Joint<X> max_pool2d(const X& x, Integer kernel, Integer stride, Integer padding = 0) {
    return x.max_pool2d(kernel, stride, padding);
}

template <class X>
[[nodiscard]] detail::Joint<X> avg_pool2d(const X& x, Integer kernel) {
    return x.avg_pool2d(kernel);
}

template <class X>
[[nodiscard]] detail::Joint<X> avg_pool2d(const X& x, Integer kernel, Integer stride, Integer padding = 0) {
    return x.avg_pool2d(kernel, stride, padding);
}

template <class X, class Y>
[[nodiscard]] detail::Joint<X, Y> max_axis_backward(const X& x, const Y& upstream, Axis axis) {
    return x.max_axis_backward(upstream, axis);
}

} // namespace nabla
