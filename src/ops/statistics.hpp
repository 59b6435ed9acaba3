// Norms, variances and the softmax family: reductions that need care not to overflow or cancel.
#pragma once

#include "../kernels/softmax_gradient.hpp"
#include "conversion.hpp"
#include "math.hpp"
#include "sums.hpp"

namespace nabla::detail {

/// Whether squaring lost nothing that shows in these sums, to overflow or to underflow. NaN is not our doing.
NABLA_LAZY bool squares_fit(const Tensor& sums) {
    return with_float_type(body(sums).dtype, [&](auto type) {
        using Limits = std::numeric_limits<decltype(type)>;
        const auto* const first = elements<decltype(type)>(sums);
        return std::none_of(first, first + shape_of(sums).numel(), [](auto sum) {
            return sum > Limits::max() || sum < Limits::min() / (Limits::epsilon() * Limits::epsilon());
        });
    });
}

/// The corrected two-pass algorithm (Chan, Golub and LeVeque, "Algorithms for computing the sample variance", 1983):
/// the second centring removes the rounding error of the first mean.
template <class X>
X centred(const X& x, const Reduction& reduction) {
    X deviations = x - mean_over(x, reduction.keeping());
    deviations -= mean_over(value_of(deviations), reduction.keeping());
    return deviations;
}

/// sum(x^2) / divisor, or its root.
struct MeanSquare {
    Reduction reduction;
    double divisor;
    bool root;

    template <class Values>
    Tensor from_sums(Values sums) const {
        return root ? (std::move(sums) / divisor).sqrt() : std::move(sums) / divisor;
    }

    /// If the squares do not fit, x is first divided by its largest magnitude. On a device it always is, since finding
    /// out would mean waiting.
    template <class Values>
    Tensor of(const Values& x) const {
        if (device_of(x).is_cpu()) {
            Tensor sums = reduce<SquareSumReducer>(x, reduction);
            if (squares_fit(sums)) return from_sums(std::move(sums));
        }
        const Values largest = reduce<MaxReducer>(x.abs(), reduction);
        const Values scale = where(largest.gt(0) * largest.isfinite(), largest, 1);
        Values result = from_sums(reduce<SquareSumReducer>(x / reduction.lined_up(scale), reduction)) * scale;
        if (!root) result *= scale;
        return result;
    }

    template <class S, class X>
    void give_gradient(S& step, const X& x) const {
        if (!root) return step.give(0, x * reduction.lined_up(step.upstream * (2 / divisor)));
        // Where the root is 0 it has a corner, and the gradient is taken to be 0.
        const auto output = step.output();
        const Tensor is_zero = output.eq(0);
        step.give(0, x / reduction.lined_up(where(is_zero, 1, output)) *
                         reduction.lined_up(where(is_zero, 0, step.upstream / divisor)));
    }
};

template <class X>
X norm_over(const X& x, const Reduction& reduction) {
    const X real = as_real(x);
    const MeanSquare square{reduction, 1, true};
    const auto rule = [square](auto& step) { square.give_gradient(step, step.input(0)); };
    return record("norm", Keep::Both, square.of(value_of(real)), rule, real).dtype(float_type(body(x).dtype));
}

NABLA_LAZY void deviation_kernel(const Tensor& x, const Tensor& sums, const AxisSplit& split, const Tensor& means) {
    // Where later passes reduce more axes, this one has several results for each mean.
    const bool is_last = shape_of(sums).numel() == shape_of(means).numel();
    const Tensor centres = is_last ? means : uninitialized(shape_of(sums), body(x).dtype);
    if (!is_last) overwrite(centres, means);
    with_float_type(body(x).dtype, [&](auto type) {
        using T = decltype(type);
        reduce_axis<DeviationReducer>(elements<T>(x), elements<T>(sums), split, elements<T>(centres));
    });
}

/// Whether the rounding errors of the means, squared, are too small to show in the sums of squared deviations.
NABLA_LAZY bool needs_no_correction(const Tensor& means, const Tensor& sums, Index count) {
    return with_float_type(body(sums).dtype, [&](auto type) {
        using T = decltype(type);
        const T factor = 256 * std::numeric_limits<T>::epsilon() * static_cast<T>(count);
        return std::equal(elements<T>(means), elements<T>(means) + shape_of(means).numel(), elements<T>(sums),
                          [&](T mean, T sum) { return mean * mean * factor <= sum; });
    });
}

/// Most data need only two passes, which write nothing.
template <class Values>
Tensor spread_of(const Values& x, const MeanSquare& square) {
    const Reduction& reduction = square.reduction;
    NABLA_ON_DEVICE((x), square.of(centred(x, reduction)));
    const Tensor means = mean_over(x, reduction.keeping());
    Tensor sums = reduce_with(deviation_kernel, reduce_kernel<SumReducer>, x, reduction, body(x).dtype, means);
    if (squares_fit(sums) && needs_no_correction(means, sums, reduction.count()))
        return square.from_sums(std::move(sums));
    return square.of(centred(x, reduction));
}

template <class X>
X spread_over(const X& x, const Reduction& reduction, double correction, bool root) {
    const X real = as_real(x);
    const MeanSquare square{reduction, std::max(static_cast<double>(reduction.count()) - correction, 0.0), root};
    const auto rule = [square](auto& step) { square.give_gradient(step, centred(step.input(0), square.reduction)); };
    return record(root ? "stddev" : "variance", Keep::Both, spread_of(value_of(real).contiguous(), square), rule, real)
        .dtype(float_type(body(x).dtype));
}

template <class X>
X logsumexp_over(const X& x, const Reduction& reduction) {
    const X real = x.dtype(float_type(body(x).dtype));
    const Tensor largest = reduce<MaxReducer>(value_of(real), reduction);
    const Tensor shift = where(largest.isfinite(), largest, 0);
    X powers = (real - reduction.lined_up(shift)).exp();
    // The largest brings a power of 1, which is kept out of the sum so that it does not round the small ones away.
    const Tensor ones = value_of(powers).eq(1).dtype(body(real).dtype);
    return (sum_over(std::move(powers) - ones, reduction) + (sum_over(ones, reduction) - 1)).log1p() + shift;
}

NABLA_REDUCTION(Self, norm)
NABLA_REDUCTION(Self, logsumexp)

template <class Self>
Self Operations<Self>::variance() const {
    const Call call("variance", self());
    return spread_over(self(), Reduction(shape_of(self())), 0, false);
}

template <class Self>
Self Operations<Self>::variance(const Axes& axes, Flag keep_dims, double correction) const {
    const Call call("variance", self(), axes, correction);
    return spread_over(self(), Reduction(shape_of(self()), axes, keep_dims), correction, false);
}

template <class Self>
Self Operations<Self>::stddev() const {
    const Call call("stddev", self());
    return spread_over(self(), Reduction(shape_of(self())), 0, true);
}

template <class Self>
Self Operations<Self>::stddev(const Axes& axes, Flag keep_dims, double correction) const {
    const Call call("stddev", self(), axes, correction);
    return spread_over(self(), Reduction(shape_of(self()), axes, keep_dims), correction, true);
}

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
/// kernels/softmax_gradient.hpp says why a leader is treated apart.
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
    NABLA_ON_DEVICE((self()), gpu::softmax(self(), axis, false));
    const auto rule = [axis](auto& step) { give_softmax_gradient(step, axis, false); };
    return record("softmax", Keep::Output, softmax_along(value_of(self()), axis, false), rule, self());
}

template <class Self>
Self Operations<Self>::log_softmax(Axis axis) const {
    const Call call("log_softmax", self(), axis);
    NABLA_ON_DEVICE((self()), gpu::softmax(self(), axis, true));
    const auto rule = [axis](auto& step) { give_softmax_gradient(step, axis, true); };
    return record("log_softmax", Keep::Output, softmax_along(value_of(self()), axis, true), rule, self());
}

} // namespace nabla::detail
