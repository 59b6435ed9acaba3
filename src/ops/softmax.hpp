// softmax and log_softmax.
#pragma once

#include "../kernels/nn/softmax_gradient.hpp"
#include "conversion.hpp"
#include "math.hpp"
#include "sums.hpp"

namespace nabla::detail {

/// The kernel must be the one that `softmax_takes` spoke for, so files with and without vectors get symbols of their
/// own.
template <bool = has_vectors>
Tensor softmax_along(const Tensor& x, Axis axis, bool logarithm) {
    const Shape& shape = shape_of(x);
    const int along = resolve_axis(axis, shape.rank());
    const AxisSplit split = split_at(shape, along, along + 1);
    if (shape.numel() > 0 && !softmax_takes(split))
        return softmax_along(x.transpose(axis, -1), -1, logarithm).transpose(axis, -1).contiguous();
    const Tensor input = dense(x, float_type(body(x).dtype));
    Tensor result = uninitialized(shape, body(input).dtype);
    if (shape.numel() > 0)
        with_float_type(body(input).dtype, [&](auto type) {
            softmax_axis(elements<decltype(type)>(input), elements<decltype(type)>(result), split, logarithm);
        });
    return result;
}

/// The gradient of the logits, given the output `y` of softmax or log_softmax, in public operations.
/// kernels/nn/softmax_gradient.hpp says why a leader is treated apart.
template <class X>
X softmax_gradient(const X& y, const X& upstream, Axis axis, bool logarithm) {
    const Tensor leads = value_of(y).gt(logarithm ? leading_log_probability : leading_probability);
    const X others = where(leads, 0,
                           logarithm ? upstream - y.exp() * upstream.sum(axis.value, true)
                                     : (upstream - (upstream * y).sum(axis.value, true)) * y);
    return where(leads, 0 - others.sum(axis.value, true), others);
}

/// The rule of both. It takes the fused kernel unless the pass is being recorded or the layout does not suit it.
template <class S, bool = has_vectors>
void give_softmax_gradient(S& step, Axis axis, bool logarithm) {
    const Tensor y = value_of(step.output());
    const Shape& shape = shape_of(y);
    const int along = resolve_axis(axis, shape.rank());
    const AxisSplit split = split_at(shape, along, along + 1);
    if (is_recording || shape.numel() == 0 || !softmax_takes(split))
        return step.give(0, softmax_gradient(step.output(), step.upstream, axis, logarithm));
    const Tensor upstream = dense(value_of(step.upstream), body(y).dtype);
    Tensor gradient = uninitialized(shape, body(y).dtype);
    with_float_type(body(y).dtype, [&](auto type) {
        using T = decltype(type);
        softmax_backward_axis(elements<T>(y), elements<T>(upstream), elements<T>(gradient), split, logarithm);
    });
    step.give(0, Var(std::move(gradient)));
}

template <class Self>
Self Operations<Self>::softmax(Axis axis) const {
    const Call call("softmax", self(), axis);
    if (is_scalar_along(self(), axis)) return unsqueeze(0).softmax(0).squeeze(0);
    NABLA_ON_DEVICE((self()), gpu::softmax(self(), axis, false));
    const auto rule = [axis](auto& step) { give_softmax_gradient(step, axis, false); };
    return record("softmax", Keep::Output, softmax_along(value_of(self()), axis, false), rule, self());
}

template <class Self>
Self Operations<Self>::log_softmax(Axis axis) const {
    const Call call("log_softmax", self(), axis);
    if (is_scalar_along(self(), axis)) return unsqueeze(0).log_softmax(0).squeeze(0);
    NABLA_ON_DEVICE((self()), gpu::softmax(self(), axis, true));
    const auto rule = [axis](auto& step) { give_softmax_gradient(step, axis, true); };
    return record("log_softmax", Keep::Output, softmax_along(value_of(self()), axis, true), rule, self());
}

} // namespace nabla::detail
