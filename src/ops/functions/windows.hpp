// The methods of tensor/methods/windows.hpp as free functions.
#pragma once

#include "../elementwise.hpp"

namespace nabla {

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

template <class X, class W>
[[nodiscard]] detail::Joint<X, W> conv_transpose1d(const X& x, const W& weights, const ConvOptions& options = {}) {
    return x.conv_transpose1d(weights, options);
}

template <class X, class W, class Bias>
[[nodiscard]] detail::Joint<X, W, Bias> conv_transpose1d(const X& x, const W& weights, const Bias& bias,
                                                         const ConvOptions& options = {}) {
    return x.conv_transpose1d(weights, bias, options);
}

template <class X>
[[nodiscard]] detail::Joint<X> max_pool2d(const X& x, Integer kernel) {
    return x.max_pool2d(kernel);
}

template <class X>
[[nodiscard]] detail::Joint<X> max_pool2d(const X& x, Integer kernel, Integer stride, Integer padding = 0) {
    return x.max_pool2d(kernel, stride, padding);
}

template <class X, std::size_t N, detail::Require<N == 2> = 0>
[[nodiscard]] detail::Joint<X> max_pool2d(const X& x, const Integer (&kernel)[N]) {
    return x.max_pool2d(kernel);
}

template <class X>
[[nodiscard]] detail::Joint<X> max_pool2d(const X& x, const Dims& kernel, const PoolOptions& options) {
    return x.max_pool2d(kernel, options);
}

template <class X>
[[nodiscard]] detail::Joint<X> max_pool1d(const X& x, Integer kernel) {
    return x.max_pool1d(kernel);
}

template <class X>
[[nodiscard]] detail::Joint<X> max_pool1d(const X& x, Integer kernel, Integer stride, Integer padding = 0) {
    return x.max_pool1d(kernel, stride, padding);
}

template <class X>
[[nodiscard]] detail::Joint<X> max_pool1d(const X& x, Integer kernel, const PoolOptions& options) {
    return x.max_pool1d(kernel, options);
}

template <class X>
[[nodiscard]] detail::Joint<X> avg_pool2d(const X& x, Integer kernel) {
    return x.avg_pool2d(kernel);
}

template <class X>
[[nodiscard]] detail::Joint<X> avg_pool2d(const X& x, Integer kernel, Integer stride, Integer padding = 0) {
    return x.avg_pool2d(kernel, stride, padding);
}

template <class X, std::size_t N, detail::Require<N == 2> = 0>
[[nodiscard]] detail::Joint<X> avg_pool2d(const X& x, const Integer (&kernel)[N]) {
    return x.avg_pool2d(kernel);
}

template <class X>
[[nodiscard]] detail::Joint<X> avg_pool2d(const X& x, const Dims& kernel, const PoolOptions& options) {
    return x.avg_pool2d(kernel, options);
}

template <class X>
[[nodiscard]] detail::Joint<X> avg_pool1d(const X& x, Integer kernel) {
    return x.avg_pool1d(kernel);
}

template <class X>
[[nodiscard]] detail::Joint<X> avg_pool1d(const X& x, Integer kernel, Integer stride, Integer padding = 0) {
    return x.avg_pool1d(kernel, stride, padding);
}

template <class X>
[[nodiscard]] detail::Joint<X> avg_pool1d(const X& x, Integer kernel, const PoolOptions& options) {
    return x.avg_pool1d(kernel, options);
}

template <class X>
[[nodiscard]] detail::Joint<X> adaptive_avg_pool2d(const X& x, const Dims& size) {
    return x.adaptive_avg_pool2d(size);
}

template <class X>
[[nodiscard]] detail::Joint<X> adaptive_avg_pool1d(const X& x, Integer size) {
    return x.adaptive_avg_pool1d(size);
}

} // namespace nabla
