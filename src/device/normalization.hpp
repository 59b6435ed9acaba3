// Layer, RMS and batch normalization on a device.
#pragma once

#include "../nn/normalization.hpp"
#include "../ops/joining.hpp"
#include "rows.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail::gpu {

/// Standard scores over any axes, made of reductions and elementwise operations, each of which fills the device. `X`
/// is Var where they are to be differentiated.
template <class X>
struct StandardScores {
    X scores;
    Tensor mean, variance;
    X inverse_deviation; ///< in multiples of 1 / unit, since by itself it may leave a float's range
    Tensor unit;

    /// `x` is F32 and not empty, and the reduction keeps its axes.
    StandardScores(const X& x, const Reduction& reduction, bool centres, double eps) {
        // Dividing by a power of two is exact, and keeps the sums and the squares in range.
        const double least = std::ldexp(1.0, std::ilogb(std::max(std::sqrt(std::abs(eps)), 0x1p-126)));
        const Tensor scale = reduce_runs(ReducePass::Binade, value_of(x), reduction).clamp(least, 0x1p126);
        X deviations = x / scale;
        // The second pass removes the rounding error of the first mean.
        for (int pass = 0; centres && pass < 2; ++pass) {
            const X shift = mean_over(deviations, reduction);
            deviations = std::move(deviations) - shift;
            mean = pass == 0 ? value_of(shift) : (mean + value_of(shift)) * scale;
        }
        X spread;
        if constexpr (std::is_same_v<X, Var>) spread = mean_over(deviations.square(), reduction);
        else spread = reduce_runs(ReducePass::OfSquares, deviations, reduction, reduction.count());
        variance = value_of(spread) * scale * scale;

        // Constant data have only eps to divide by, which a large unit would round to zero. Their deviations are zeros
        // in any unit, but the derivatives of those are not.
        unit = where(value_of(spread).eq(0), scale.minimum(1), scale);
        if constexpr (std::is_same_v<X, Var>) deviations = deviations * (scale / unit);
        inverse_deviation = (spread + eps / unit / unit).rsqrt();
        scores = std::move(deviations) * inverse_deviation;
    }
};

/// The gradient by the input, from the members of StandardScores.
template <class X>
X standard_gradient(const X& upstream, const X& scores, const X& inverse_deviation, const Tensor& unit,
                    const Reduction& reduction, bool centres) {
    X gradient = upstream - scores * mean_over(upstream * scores, reduction);
    if (centres) gradient = std::move(gradient) - mean_over(upstream, reduction);
    return std::move(gradient) * inverse_deviation / unit;
}

/// The same in a pass that is being recorded, where the scores must be traced from the input again.
template <class S>
void give_recorded_standard_gradient(S& step, const Reduction& reduction, bool centres, double eps) {
    const Var upstream = step.upstream;
    const StandardScores<std::decay_t<decltype(step.input(0))>> s(step.input(0), reduction, centres, eps);
    step.give(0, standard_gradient(upstream, s.scores, s.inverse_deviation, s.unit, reduction, centres));
}

/// Brings `x` to a mean square of 1 over the reduced axes, and first to mean 0 if it `centres`. `statistics`, if not
/// null, gets the means and the variances in two columns.
template <class X>
X standardized(const X& x, const Reduction& reduction, bool centres, double eps, Tensor* statistics = nullptr) {
    StandardScores<Tensor> s(value_of(x), reduction, centres, eps);
    if (statistics) *statistics = concat({s.mean.reshape(-1, 1), s.variance.reshape(-1, 1)}, 1);
    const auto rule = [reduction, centres, eps, inverse_deviation = s.inverse_deviation, unit = s.unit](auto& step) {
        if (is_recording) return give_recorded_standard_gradient(step, reduction, centres, eps);
        step.give(0, Var(standard_gradient<Tensor>(value_of(step.upstream), value_of(step.output()), inverse_deviation,
                                                   unit, reduction, centres)));
    };
    return record("normalize", Keep::Both, std::move(s.scores), rule, x);
}

/// Whether a group for each row is the faster way. A few long rows would leave most of a GPU idle.
template <class X>
bool suits_row_shader(const X& rows) {
    const Index length = shape_of(rows)[-1];
    return has_row_shader(rows) && (length <= 1 << 14 || shape_of(rows).numel() / length >= 128);
}

/// As `standardized`, over the last axis.
template <class X>
X standardized_rows(const X& rows, bool centres, double eps) {
    const Reduction reduction(shape_of(rows), -1, true);
    if (!suits_row_shader(rows)) return standardized(rows, reduction, centres, eps);
    const RowSettings settings{centres, eps};
    const auto rule = [=](auto& step) {
        if (is_recording) return give_recorded_standard_gradient(step, reduction, centres, eps);
        step.give(0, Var(over_rows(RowOperation::NormalizeBackward, value_of(step.input(0)), value_of(step.upstream),
                                   {}, settings)));
    };
    return record("normalize", Keep::Inputs, over_rows(RowOperation::Normalize, value_of(rows), {}, {}, settings), rule,
                  rows);
}

template <class Y, class W, class Bias>
Y scaled_and_shifted(Y y, const W& weight, const Bias& bias, const Dims& lined_up) {
    if (weight.defined()) y = std::move(y) * weight.reshape(lined_up);
    if (bias.defined()) y = std::move(y) + bias.reshape(lined_up);
    return y;
}

template <class X, class W, class Bias>
Joint<X, W, Bias> normalize_last_axes(const X& x, const W& weight, const Bias& bias, int axes, bool centres,
                                      double eps) {
    require_one_device(x, weight, bias);
    const Shape& shape = shape_of(x);
    if (!are_single(x, weight, bias) || shape.numel() == 0) {
        return through_cpu([&](const X& a, const W& b, const Bias& c) {
            return detail::normalize_last_axes(centres ? "layer_norm" : "rms_norm",
                                               centres ? Normalization::Layer : Normalization::Rms, a, b, c, eps);
        })(x, weight, bias);
    }
    const X rows = x.f32().flatten(-axes);
    const Operand operands[] = {x, weight, bias};
    if (suits_row_shader(rows) && !should_record({operands, 3}))
        return reshaped(
            over_rows(RowOperation::Normalize, value_of(rows), value_of(bias), value_of(weight), {centres, eps}),
            shape);
    return scaled_and_shifted<Joint<X, W, Bias>>(standardized_rows(rows, centres, eps), weight, bias,
                                                 shape_of(rows)[-1])
        .reshape(shape);
}

/// In training `statistics` is not null, and gets the mean and the variance of each channel, in two columns.
template <class X, class Mean, class Variance, class W, class Bias>
Joint<X, Mean, Variance, W, Bias> batch_norm(const X& x, const Mean& mean, const Variance& variance, const W& weight,
                                             const Bias& bias, Tensor* statistics, double eps) {
    using Y = Joint<X, Mean, Variance, W, Bias>;
    const Device device = require_one_device(x, mean, variance, weight, bias);
    const Shape& shape = shape_of(x);
    if (!are_single(x, mean, variance, weight, bias) || shape.numel() == 0) {
        return through_cpu([&](const X& a, const Mean& b, const Variance& c, const W& d, const Bias& e) {
            Tensor found;
            Y y = normalize_batch(a, b, c, d, e, statistics != nullptr, eps, found);
            if (statistics) *statistics = moved(found, device);
            return y;
        })(x, mean, variance, weight, bias);
    }
    const Dims lined_up = Shape().padded(shape.rank()).with(1, shape[1]);
    if (statistics) {
        const Reduction all_but_channels(shape, all_axes(shape.rank()).without(1), true);
        return scaled_and_shifted<Y>(standardized(x.f32(), all_but_channels, true, eps, statistics), weight, bias,
                                     lined_up);
    }
    Joint<Variance, W> scale = (variance.f32() + eps).rsqrt();
    if (weight.defined()) scale = std::move(scale) * weight;
    return scaled_and_shifted<Y>(x.f32() - mean.reshape(lined_up), scale, bias, lined_up);
}

} // namespace nabla::detail::gpu
#endif
