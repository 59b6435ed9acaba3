// softmax and log_softmax.
#pragma once

#include "../kernels/nn/softmax_gradient.hpp"
#include "conversion.hpp"
#include "math.hpp"
#include "sums.hpp"

namespace nabla::detail {

struct SoftmaxAttributes {
    Index axis;
    Attribute<bool> logarithm;

    AxisSplit split(const Tensor& x) const {
        const int along = resolve_axis(axis, shape_of(x).rank());
        return split_at(shape_of(x), along, along + 1);
    }
};

/// Evaluates P along an axis that its kernel cannot follow, by way of copies in which that axis is the last.
template <class P, class... Tensors>
void eval_along_last_axis(SoftmaxAttributes a, const Tensor& result, const Tensors&... inputs) {
    overwrite(result.transpose(a.axis, -1), apply<P>({-1, a.logarithm}, inputs.transpose(a.axis, -1)...));
}

/// The gradient of the logits, given the output `y` of softmax or log_softmax.
struct SoftmaxBackward : Fused<2> {
    static constexpr const char* name = "softmax_backward";
    using Attributes = SoftmaxAttributes;

    NABLA_LAZY static Spec infer(Attributes, const Tensor&, const Tensor& y) { return {shape_of(y), body(y).dtype}; }

    /// Which axes the kernel takes depends on `has_vectors`, so files that differ in it must not share this function.
    template <bool = has_vectors>
    static void eval(Attributes a, const Tensor& upstream, const Tensor& y, const Tensor& of_x) {
        if (shape_of(y).numel() == 0) return;
        const AxisSplit split = a.split(y);
        if (!softmax_takes(split)) return eval_along_last_axis<SoftmaxBackward>(a, of_x, upstream, y);
        const DType dtype = body(y).dtype;
        const Tensor outputs = dense(y, dtype), gradients = dense(upstream, dtype);
        with_float_type(dtype, [&](auto type) {
            using T = decltype(type);
            softmax_backward_axis(elements<T>(outputs), elements<T>(gradients), elements<T>(of_x), split, a.logarithm);
        });
    }
    NABLA_LAZY static bool eval_on_device(Attributes a, const Tensor& upstream, const Tensor& y, const Tensor& of_x);

    /// The gradients along the axis sum to 0. For a probability near 1 the usual formula leaves only rounding error, so
    /// that element's gradient is taken to be minus the sum of the others.
    NABLA_LAZY static Var formula(Attributes a, const Var& upstream, const Var& y) {
        const Tensor is_near_one = value_of(y).gt(a.logarithm ? leading_log_probability : leading_probability);
        const Var others = where(is_near_one, 0,
                                 a.logarithm ? upstream - y.exp() * upstream.sum(a.axis, true)
                                             : (upstream - (upstream * y).sum(a.axis, true)) * y);
        return where(is_near_one, 0 - others.sum(a.axis, true), others);
    }
};
NABLA_PRIMITIVE(SoftmaxBackward);

struct Softmax : Nonlinear<1, Keep::Output> {
    static constexpr const char* name = "softmax";
    using Attributes = SoftmaxAttributes;

    NABLA_LAZY static Spec infer(Attributes a, const Tensor& x) {
        resolve_axis(a.axis, shape_of(x).rank());
        return {shape_of(x), float_type(body(x).dtype)};
    }

    template <bool = has_vectors>
    static void eval(Attributes a, const Tensor& x, const Tensor& y) {
        if (shape_of(x).numel() == 0) return;
        const AxisSplit split = a.split(x);
        if (!softmax_takes(split)) return eval_along_last_axis<Softmax>(a, y, x);
        const Tensor logits = dense(x, body(y).dtype);
        with_float_type(body(y).dtype, [&](auto type) {
            softmax_axis(elements<decltype(type)>(logits), elements<decltype(type)>(y), split, a.logarithm);
        });
    }
    NABLA_LAZY static bool eval_on_device(Attributes a, const Tensor& x, const Tensor& y);

    NABLA_LAZY static Var gradient(Attributes a, Step& step) {
        return apply<SoftmaxBackward>(a, step.upstream, step.output());
    }
};
NABLA_PRIMITIVE(Softmax);

template <class X>
X softmax_along(const char* name, const X& x, Axis axis, bool logarithm) {
    if (!x.defined() || shape_of(x).rank() > 0) return apply_as<Softmax>(name, {axis, logarithm}, x);
    const Call call(name, x);
    return softmax_along(name, x.unsqueeze(0), resolve_axis_or_scalar(axis, 0), logarithm).squeeze(0);
}

template <class Self>
Self Operations<Self>::softmax(Axis axis) const {
    return softmax_along("softmax", self(), axis, false);
}

template <class Self>
Self Operations<Self>::log_softmax(Axis axis) const {
    return softmax_along("log_softmax", self(), axis, true);
}

} // namespace nabla::detail
