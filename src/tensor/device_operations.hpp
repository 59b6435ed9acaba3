// What the code that evaluates operations may ask of a device. This file declares; device/ defines.
//
// Most primitives have an `eval_on_device` of their own (ops/define.hpp). The helpers that several of them share, such
// as copying and summing, hand over with NABLA_ON_DEVICE instead, which without NABLA_VULKAN is nothing. Only the
// user's operands must share a device: any other tensor that an operation made on the CPU is sent along where it is
// needed.
#pragma once

#include "tensor.hpp"

#ifndef NABLA_VULKAN

#define NABLA_ON_DEVICE(operands, ...) static_cast<void>(0)

#else

/// Returns the expression if any of the operands, which stand in parentheses, is on a device.
#define NABLA_ON_DEVICE(operands, ...)                                                                                 \
    if (!::nabla::detail::common_device operands.is_cpu()) return __VA_ARGS__

namespace nabla::detail {

class Reduction;

namespace gpu {

/// The constants of shaders/random.comp.
enum class Distribution : std::uint8_t { Uniform, Normal, Bernoulli, Dropout };

NABLA_LAZY Tensor allocate(const Shape& shape, DType dtype, Device device);
NABLA_LAZY void fill_from(const Tensor& fresh, const Tensor& x);
NABLA_LAZY void overwrite(const Tensor& target, const Tensor& source);
NABLA_LAZY Tensor draw(Distribution distribution, const Shape& shape, Device device, StreamPosition position,
                       double p = 0);

NABLA_LAZY Tensor fall_back(const Tensor& x);
NABLA_LAZY void eval_through_cpu(const Application& a);
NABLA_LAZY bool eval_map(const Application& a);
template <class Reducer>
void reduce_into(const Tensor& y, const Tensor& x, const Reduction& reduction, DType compute);
NABLA_LAZY void average_into(const Tensor& y, const Tensor& x, const Reduction& reduction);
NABLA_LAZY void scatter_into(const Tensor& total, const Tensor& indices, const Tensor& values, int axis);

/// Whether shaders/rows.comp can take rows of this length, and whether it is the faster way to normalize them.
NABLA_LAZY bool has_row_shader(Device device, DType dtype, Index length);
NABLA_LAZY bool prefers_row_shader(const Tensor& x, DType dtype, Index rows);

template <class Method>
void update_elements(Method& method, const Tensor& value, const Tensor& gradient, const Tensor* arrays, double lr,
                     Index step);

} // namespace gpu
} // namespace nabla::detail

#endif
