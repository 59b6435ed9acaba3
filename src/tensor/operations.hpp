// The operations that Tensor and Var share. This file declares; ops/ defines each one once, for both.
#pragma once

#include "conv_options.hpp"
#include "elementwise_list.hpp"
#include "linear_algebra.hpp"

namespace nabla {

/// What `sort` and `topk` return. The indices are I64.
template <class Values, class Indices = Tensor>
struct Sorted {
    Values values;
    Indices indices;
};

namespace detail {

template <class Op, class Result, class... Operands>
Result elementwise(Operands&&... operands);

template <class Op, class... Operands>
void map_into(Tensor output, const Operands&... operands);

namespace bases {

template <class Self>
class Operations : public LinearAlgebra<Self> {
    using Inspection<Self>::expiring;
    using Inspection<Self>::self;

public:
    // Elementwise. A temporary that alone owns its buffer gives it to the result.

#define NABLA_X(name, Struct)                                                                                          \
    [[nodiscard]] Self name() const& { return elementwise<op::Struct, Self>(self()); }                                 \
    [[nodiscard]] Self name()&& { return elementwise<op::Struct, Self>(expiring()); }
    NABLA_UNARY_OPS(NABLA_X)
#undef NABLA_X

#define NABLA_X(name, Struct)                                                                                          \
    template <class Other>                                                                                             \
    [[nodiscard]] Mixed<Self, Other> name(Other&& other) const& {                                                      \
        return elementwise<op::Struct, Mixed<Self, Other>>(self(), std::forward<Other>(other));                        \
    }                                                                                                                  \
    template <class Other>                                                                                             \
    [[nodiscard]] Mixed<Self, Other> name(Other&& other)&& {                                                           \
        return elementwise<op::Struct, Mixed<Self, Other>>(expiring(), std::forward<Other>(other));                    \
    }
    NABLA_BINARY_OPS(NABLA_X)
#undef NABLA_X

#define NABLA_X(name, Struct)                                                                                          \
    template <class X = Self>                                                                                          \
    [[nodiscard]] For<Tensor, X> name() const {                                                                        \
        return elementwise<op::Struct, For<Tensor, X>>(self());                                                        \
    }
    NABLA_TEST_OPS(NABLA_X)
#undef NABLA_X

#define NABLA_X(name, Struct)                                                                                          \
    template <class Other>                                                                                             \
    [[nodiscard]] For<Tensor, Self, Other> name(const Other& other) const {                                            \
        return elementwise<op::Struct, For<Tensor, Self, Other>>(self(), other);                                       \
    }
    NABLA_COMPARISON_OPS(NABLA_X)
#undef NABLA_X

    [[nodiscard]] Self scaled(Scalar factor) const& { return mul(factor); }
    [[nodiscard]] Self scaled(Scalar factor) && { return expiring().mul(factor); }
    [[nodiscard]] Self clamp(Scalar lo, Scalar hi) const& { return elementwise<op::Clamp, Self>(self(), lo, hi); }
    [[nodiscard]] Self clamp(Scalar lo, Scalar hi) && { return elementwise<op::Clamp, Self>(expiring(), lo, hi); }
    [[nodiscard]] Self elu(double alpha = 1) const& { return elementwise<op::Elu, Self>(self(), alpha); }
    [[nodiscard]] Self elu(double alpha = 1) && { return elementwise<op::Elu, Self>(expiring(), alpha); }
    [[nodiscard]] Self leaky_relu(double slope = 0.01) const& {
        return elementwise<op::LeakyRelu, Self>(self(), slope);
    }
    [[nodiscard]] Self leaky_relu(double slope = 0.01) && {
        return elementwise<op::LeakyRelu, Self>(expiring(), slope);
    }
    [[nodiscard]] Self softmax(Axis axis = -1) const;
    [[nodiscard]] Self log_softmax(Axis axis = -1) const;
    [[nodiscard]] Tensor zeros_like() const;
    [[nodiscard]] Tensor ones_like() const;

    // Reductions: over everything, giving shape (1); or over one axis, or several in braces.

    [[nodiscard]] Self sum() const;
    [[nodiscard]] Self sum(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self mean() const;
    [[nodiscard]] Self mean(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self max() const;
    [[nodiscard]] Self max(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self min() const;
    [[nodiscard]] Self min(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self product() const;
    [[nodiscard]] Self product(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self variance() const;
    [[nodiscard]] Self variance(const Axes& axes, Flag keep_dims = false, double correction = 0) const;
    [[nodiscard]] Self stddev() const;
    [[nodiscard]] Self stddev(const Axes& axes, Flag keep_dims = false, double correction = 0) const;
    [[nodiscard]] Self norm() const;
    [[nodiscard]] Self norm(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self logsumexp() const;
    [[nodiscard]] Self logsumexp(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Tensor any() const;
    [[nodiscard]] Tensor any(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Tensor all() const;
    [[nodiscard]] Tensor all(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self sum_axis0() const { return sum(0); }
    [[nodiscard]] Self cumsum(Axis axis) const;

    // Search.

    [[nodiscard]] Tensor argmax(Axis axis, DType dtype = DType::F32) const;
    [[nodiscard]] Tensor argmin(Axis axis, DType dtype = DType::F32) const;
    [[nodiscard]] Sorted<Self> sort(Axis axis = -1, Flag descending = false) const;
    [[nodiscard]] Sorted<Self> topk(Integer k, Axis axis = -1) const;

    // Shape: views, wherever the strides allow.

    [[nodiscard]] Self reshape(const Dims& extents) const;
    template <class... Integers, Require<(is_integer<Integers> && ...)> = 0>
    [[nodiscard]] Self reshape(Integer first, Integer second, Integers... rest) const {
        return reshape(Dims(first.value, second.value, rest...));
    }
    [[nodiscard]] Self flatten(Axis start = 0, Axis end = -1) const;
    [[nodiscard]] Self squeeze() const;
    [[nodiscard]] Self squeeze(Axis axis) const;
    [[nodiscard]] Self unsqueeze(Axis axis) const;
    [[nodiscard]] Self transpose() const { return transpose(-2, -1); }
    [[nodiscard]] Self transpose(Axis a, Axis b) const;
    [[nodiscard]] Self permute(const Axes& order) const;
    [[nodiscard]] Self broadcast_to(const Shape& target) const;
    [[nodiscard]] Self flip(Axis axis) const;

    // Pieces.

    [[nodiscard]] Self narrow(Axis axis, Integer start, Integer length) const;
    [[nodiscard]] Self slice(Axis axis, Integer start, Integer stop, Integer step = 1) const;
    [[nodiscard]] Self slice_axis0(Integer index) const;
    /// `const`, so that `x[i] = y` and `x[i] += y`, which would change only a temporary, do not compile.
    [[nodiscard]] const Self operator[](Integer index) const {
        return slice_axis0(index);
    } // NOLINT(*-const-return-type)
    [[nodiscard]] List<Self> split(Integer size, Axis axis = 0) const;
    [[nodiscard]] Self pad(Axis axis, Integer before, Integer after, Scalar value = 0) const;
    [[nodiscard]] Self tril(Integer k = 0) const;
    [[nodiscard]] Self triu(Integer k = 0) const;
    [[nodiscard]] Self diagonal() const;
    [[nodiscard]] Self diag_embed() const;
    [[nodiscard]] Self trace() const;
    [[nodiscard]] Tensor one_hot(Integer classes, DType dtype = DType::F32) const;
    template <class Indices>
    [[nodiscard]] For<Self, Indices> take(const Indices& indices, Axis axis = 0) const;
    template <class Indices>
    [[nodiscard]] For<Self, Indices> gather(const Indices& indices, Axis axis) const;
    template <class Indices, class Values>
    [[nodiscard]] For<Joint<Self, Values>, Indices> scatter_add(const Indices& indices, const Values& values,
                                                                Axis axis) const;

    // Products.

    template <class Other>
    [[nodiscard]] Joint<Self, Other> matmul(const Other& other) const;
    template <class Other>
    [[nodiscard]] Joint<Self, Other> batched_matmul(const Other& other) const;

    // Convolution and pooling.

    template <class W>
    [[nodiscard]] Joint<Self, W> conv2d(const W& weights, const ConvSpec& spec) const;
    template <class W>
    [[nodiscard]] Joint<Self, W> conv2d(const W& weights, const ConvOptions& options = {}) const;
    template <class W, class Bias>
    [[nodiscard]] Joint<Self, W, Bias> conv2d(const W& weights, const Bias& bias,
                                              const ConvOptions& options = {}) const;
    template <class W>
    [[nodiscard]] Joint<Self, W> conv1d(const W& weights, const ConvOptions& options = {}) const;
    template <class W, class Bias>
    [[nodiscard]] Joint<Self, W, Bias> conv1d(const W& weights, const Bias& bias,
                                              const ConvOptions& options = {}) const;
    template <class W>
    [[nodiscard]] Joint<Self, W> conv_transpose2d(const W& weights, const ConvOptions& options = {}) const;
    template <class W, class Bias>
    [[nodiscard]] Joint<Self, W, Bias> conv_transpose2d(const W& weights, const Bias& bias,
                                                        const ConvOptions& options = {}) const;
    [[nodiscard]] Self max_pool2d(Integer kernel) const { return max_pool2d(kernel, kernel); }
    [[nodiscard]] Self max_pool2d(Integer kernel, Integer stride, Integer padding = 0) const;
    [[nodiscard]] Self avg_pool2d(Integer kernel) const { return avg_pool2d(kernel, kernel); }
    [[nodiscard]] Self avg_pool2d(Integer kernel, Integer stride, Integer padding = 0) const;

    // Backward kernels, for those who write a backward pass by hand.

    template <class W>
    [[nodiscard]] Joint<Self, W> conv2d_grad_input(const W& weights, const ConvSpec& spec) const;
    template <class Upstream>
    [[nodiscard]] Joint<Self, Upstream> conv2d_grad_weight(const Upstream& upstream, const ConvSpec& spec) const;
    template <class X>
    [[nodiscard]] Joint<Self, X> relu_backward(const X& x) const;
    template <class Upstream>
    [[nodiscard]] Joint<Self, Upstream> max_axis_backward(const Upstream& upstream, Axis axis) const;
};

} // namespace bases

using bases::Operations;

} // namespace detail
} // namespace nabla
