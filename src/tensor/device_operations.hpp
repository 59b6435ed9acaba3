// Where operations hand over to a device. This file declares; device/ defines.
//
// An operation checks its arguments and then says NABLA_ON_DEVICE, which without NABLA_VULKAN is nothing. Only the
// user's operands, and those of a product, must share a device: any other tensor that an operation made on the CPU is
// sent along where it is needed.
#pragma once

#include "tensor.hpp"

#ifndef NABLA_VULKAN

#define NABLA_ON_DEVICE(operands, ...) static_cast<void>(0)
#define NABLA_THROUGH_CPU(operands, ...) static_cast<void>(0)

#else

/// Returns the expression if any of the operands, which stand in parentheses, is on a device.
#define NABLA_ON_DEVICE(operands, ...)                                                                                 \
    if (!::nabla::detail::common_device operands.is_cpu()) return __VA_ARGS__

/// The fallback for what has no shader: calls the function on copies on the CPU, and brings its result back.
#define NABLA_THROUGH_CPU(operands, ...)                                                                               \
    NABLA_ON_DEVICE(operands, ::nabla::detail::gpu::through_cpu(__VA_ARGS__) operands)

namespace nabla::detail {

class Reduction;
struct ConvGeometry;
struct Pooling;
enum class ConvRole : std::uint8_t;

namespace gpu {

template <class Function>
struct ThroughCpu {
    Function function;
    template <class... Xs>
    std::invoke_result_t<Function, const Xs&...> operator()(const Xs&... operands) const;
};

template <class Function>
ThroughCpu<Function> through_cpu(Function function) {
    return {function};
}

/// The constants of shaders/random.comp.
enum class Distribution : std::uint8_t { Uniform, Normal, Bernoulli, Dropout };

NABLA_LAZY Tensor allocate(const Shape& shape, DType dtype, Device device);
NABLA_LAZY void fill_from(const Tensor& fresh, const Tensor& x);
NABLA_LAZY void overwrite(const Tensor& target, const Tensor& source);
NABLA_LAZY Tensor draw(Distribution distribution, const Shape& shape, Device device, StreamPosition position,
                       double p = 0);

NABLA_LAZY void eval_through_cpu(const Application& a);
NABLA_LAZY bool eval_map(const Application& a);
template <class Reducer>
void reduce_into(const Tensor& y, const Tensor& x, const Reduction& reduction, DType compute);
NABLA_LAZY void average_into(const Tensor& y, const Tensor& x, const Reduction& reduction);
NABLA_LAZY void scatter_into(const Tensor& total, const Tensor& indices, const Tensor& values, int axis);

template <ConvRole Computed>
Tensor convolve(const ConvGeometry& g, const Shape& shape, const Tensor& first, const Tensor& second,
                const Tensor& bias);

template <class Method>
void update_elements(Method& method, const Tensor& value, const Tensor& gradient, const Tensor* arrays, double lr,
                     Index step);

// These are whole operations, with gradients of their own.

template <class X>
X pool(const X& x, const Pooling& pooling, bool takes_maximum);
template <class X>
X softmax(const X& x, Axis axis, bool logarithm);
template <class X>
X cross_entropy(const X& logits, const Tensor& labels, Index counted);
template <class X>
X drop_out(const X& x, double p, std::uint64_t key);
template <class X, class W, class Bias>
Joint<X, W, Bias> normalize_last_axes(const X& x, const W& weight, const Bias& bias, int axes, bool centres,
                                      double eps);
template <class X, class Mean, class Variance, class W, class Bias>
Joint<X, Mean, Variance, W, Bias> batch_norm(const X& x, const Mean& mean, const Variance& variance, const W& weight,
                                             const Bias& bias, Tensor* statistics, double eps);
template <class Q, class K, class V, class Mask>
Joint<Q, K, V, Mask> attention(const Q& q, const K& k, const V& v, const Mask& mask, bool causal);

} // namespace gpu
} // namespace nabla::detail

#endif
