// Layer, RMS, group and batch normalization. A weight or bias that is left out, or undefined, has no effect.
#pragma once

#include "../ops/operators.hpp"
#include "../ops/softmax.hpp"
#include "normalization_inputs.hpp"

namespace nabla {
namespace detail {

/// The formula of NormalizeBackward, for all the kinds. The `moments` are undefined if x is empty or they are frozen.
NABLA_LAZY NABLA_NOINLINE std::array<Var, 3> normalization_gradients(const NormSettings& a, std::array<bool, 3> wants,
                                                                     const Var& upstream, const Var& x,
                                                                     const Var& weight, const Var& mean,
                                                                     const Var& variance, const Tensor& moments) {
    const NormAxes axes(a, shape_of(x));
    const auto lined_up = [&](const Var& parameter) { return parameter.dtype(a.dtype).reshape(axes.of_weights); };
    const auto group_mean = [&](const Var& terms) { return terms.mean(axes.within_group, true); };
    const auto moment = [&](Index i) {
        return moments.defined() ? axes.column(moments, i) : Tensor::ones({}, a.dtype);
    };

    // The input's own squares might overflow or vanish. So it is first standardized with the Moments of the forward
    // pass. As constants they only change its units: normalizing undoes any shift, and any stretch that eps shares.
    const Tensor stretch = moment(2), scale = moment(3);
    Var deviations = x.dtype(a.dtype), spread;
    if (a.is_frozen()) {
        deviations = deviations - lined_up(mean);
        spread = lined_up(variance) + double{a.eps};
    } else {
        deviations = (deviations * scale - moment(0) - moment(1)) * stretch;
        if (a.kind != Normalization::Rms) deviations = deviations - group_mean(deviations);
        const Tensor root_eps = stretch * std::sqrt(double{a.eps}) * scale;
        spread = group_mean(deviations * deviations) + root_eps * root_eps;
    }
    const Var inverse_deviation = spread.rsqrt(), standard = deviations * inverse_deviation;

    std::array<Var, 3> gradients;
    const Shape weight_shape = a.weight_shape(shape_of(x));
    if (wants[1]) gradients[1] = sum_to(upstream * standard, axes.of_weights).reshape(weight_shape);
    if (wants[2]) gradients[2] = sum_to(upstream, axes.of_weights).reshape(weight_shape);
    if (!wants[0]) return gradients;
    Var& of_x = gradients[0];
    of_x = (weight.defined() ? upstream * lined_up(weight) : upstream) * inverse_deviation;
    if (a.is_frozen()) return gradients;
    // What would only shift or stretch a whole group is taken out, since normalizing undoes it.
    if (a.kind != Normalization::Rms) of_x = of_x - group_mean(of_x);
    of_x = (of_x - standard * group_mean(of_x * standard)) * (stretch * scale);
    return gradients;
}

struct LayerNormBackward;
struct BatchNormBackward;

/// The inputs are x, the weight and the bias, and a mean and a variance if those are frozen. The further outputs are
/// the Moments of each group (kernels/nn/moments.hpp) for the gradient, and the mean and variance of each channel of a
/// batch for its layer's running statistics. Frozen statistics need neither.
template <bool IsBatch>
struct Normalize : Nonlinear<5, Keep::Inputs> {
    static constexpr int optional_inputs = 4;
    static constexpr int outputs = 3;
    static constexpr int constant_outputs = 2;
    using Attributes = NormSettings;

    static std::array<Spec, 3> infer(const Attributes& a, const Tensor& x, const Tensor&, const Tensor&, const Tensor&,
                                     const Tensor&) {
        const Shape& shape = shape_of(x);
        const bool measures =
            shape.numel() > 0 && !a.is_frozen() && (IsBatch || a.needs_moments || !takes_row_shader(a, x));
        return {Spec(shape, a.dtype), measures ? Spec({a.group_count(shape), 4}, a.dtype) : Spec(),
                measures && IsBatch ? Spec({shape[1], 2}, a.dtype) : Spec()};
    }

    static void eval(const Attributes& a, const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& mean,
                     const Tensor& variance, const Tensor& y, const Tensor& moments, const Tensor& statistics) {
        if (shape_of(x).numel() == 0) return;
        const NormArrays<IsBatch> in(a, x, weight, mean, variance, moments);
        const Tensor biases = in.packed(bias), out = in.is_transposed ? uninitialized(shape_of(in.input), a.dtype) : y;
        with_float_type(a.dtype, [&](auto type) {
            using T = decltype(type);
            const auto arrays = in.template for_kernel<T>();
            if constexpr (IsBatch)
                normalize_channels(arrays, or_null<T>(biases), a.eps, elements<T>(out), or_null<Pair<T>>(statistics));
            else normalize_groups(arrays, or_null<T>(biases), a.eps, elements<T>(out));
        });
        if (IsBatch && in.is_transposed) overwrite(y, out.transpose(0, 1));
    }
    static bool eval_on_device(const Attributes& a, const Tensor& x, const Tensor& weight, const Tensor& bias,
                               const Tensor& mean, const Tensor& variance, const Tensor& y, const Tensor& moments,
                               const Tensor& statistics);

    static void gradient(const Attributes& a, Step& step) {
        using Backward = std::conditional_t<IsBatch, BatchNormBackward, LayerNormBackward>;
        const Var weight = step.input(1), variance = step.input(4);
        auto [of_x, of_weight, of_bias] = apply<Backward>(
            {a, step.needs(0), step.needs(1) || step.needs(4), step.needs(2) || step.needs(3)},
            std::move(step.upstream), step.input(0), weight, step.input(3), variance, step.saved_output(1));
        // A frozen mean shifts the output as the bias does, and a frozen variance scales it as the weight does.
        if (IsBatch && (step.needs(3) || step.needs(4))) {
            const Var inverse_deviation = (variance.dtype(a.dtype) + double{a.eps}).rsqrt();
            const Var slope = weight.defined() ? inverse_deviation * weight : inverse_deviation;
            if (step.needs(3)) step.give(3, of_bias * slope * -1);
            if (step.needs(4)) step.give(4, of_weight * slope * (inverse_deviation * -0.5));
        }
        if (step.needs(0)) step.give(0, std::move(of_x));
        if (step.needs(1)) step.give(1, std::move(of_weight));
        if (step.needs(2)) step.give(2, std::move(of_bias));
    }

private:
    /// A device's shader for rows finds their moments anew in each pass, and writes none.
    static bool takes_row_shader([[maybe_unused]] const Attributes& a, [[maybe_unused]] const Tensor& x) {
        NABLA_ON_DEVICE((x), gpu::prefers_row_shader(x, a.dtype, a.group_count(shape_of(x))));
        return false;
    }
};

/// It is RMS normalization too.
struct LayerNormForward : Normalize<false> {
    static constexpr const char* name = "layer_norm";
};
NABLA_PRIMITIVE(LayerNormForward);

struct BatchNormForward : Normalize<true> {
    static constexpr const char* name = "batch_norm";
};
NABLA_PRIMITIVE(BatchNormForward);

/// The gradients of x, the weight and the bias, as far as they are wanted.
template <bool IsBatch>
struct NormalizeBackward : Fused<6> {
    static constexpr int optional_inputs = 3;
    static constexpr int constant_inputs = 1;
    static constexpr int reusable_inputs = IsBatch ? 1 : 0;
    static constexpr int outputs = 3;
    struct Attributes : NormSettings {
        Attribute<bool> of_x, of_weight, of_bias;
    };

    static bool has_kernel(const Attributes& a, const Tensor&, const Tensor& x, const Tensor&, const Tensor&,
                           const Tensor&, const Tensor&) {
        return shape_of(x).numel() > 0 && (!a.is_frozen() || device_of(x).is_cpu());
    }

    static std::array<Spec, 3> infer(const Attributes& a, const Tensor&, const Tensor& x, const Tensor&, const Tensor&,
                                     const Tensor&, const Tensor&) {
        const Shape weights = a.weight_shape(shape_of(x));
        return {a.of_x ? Spec(shape_of(x), a.dtype) : Spec(), a.of_weight ? Spec(weights, a.dtype) : Spec(),
                a.of_bias ? Spec(weights, a.dtype) : Spec()};
    }

    static void eval(const Attributes& a, const Tensor& upstream, const Tensor& x, const Tensor& weight,
                     const Tensor& mean, const Tensor& variance, const Tensor& moments, const Tensor& of_x,
                     const Tensor& of_weight, const Tensor& of_bias) {
        const NormArrays<IsBatch> in(a, x, weight, mean, variance, moments);
        const Tensor gradients = in.arranged(upstream);
        if constexpr (IsBatch) {
            // The kernel can work in place, so a transposed copy of the upstream gradient may also take the result.
            const bool is_indirect = in.is_transposed && a.of_x;
            const Tensor out = !is_indirect             ? of_x
                               : is_writable(gradients) ? gradients
                                                        : uninitialized(shape_of(gradients), a.dtype);
            with_float_type(a.dtype, [&](auto type) {
                using T = decltype(type);
                normalize_channels_backward<T>(in.template for_kernel<T>(), elements<T>(gradients),
                                               {or_null<T>(out), or_null<T>(of_weight), or_null<T>(of_bias)});
            });
            if (is_indirect) overwrite(of_x, out.transpose(0, 1));
        } else {
            // The weight's and the bias's gradients are summed over blocks of rows, and then over the blocks. There are
            // enough blocks for a few threads, and each is short enough that its running sums stay accurate.
            const Index block = std::clamp<Index>(in.groups.count / 4, 1, column_block);
            const AxisSplit blocks{1, divide_up(in.groups.count, block), in.groups.length};
            const Shape shape(blocks.length, blocks.inner);
            const Tensor weight_sums = a.of_weight ? Tensor::zeros(shape, a.dtype) : Tensor();
            const Tensor bias_sums = a.of_bias ? Tensor::zeros(shape, a.dtype) : Tensor();
            with_float_type(a.dtype, [&](auto type) {
                using T = decltype(type);
                normalize_groups_backward<T>(in.template for_kernel<T>(), elements<T>(gradients),
                                             {or_null<T>(of_x), or_null<T>(weight_sums), or_null<T>(bias_sums), block});
                if (a.of_weight) reduce_axis<SumReducer>(elements<T>(weight_sums), elements<T>(of_weight), blocks);
                if (a.of_bias) reduce_axis<SumReducer>(elements<T>(bias_sums), elements<T>(of_bias), blocks);
            });
        }
    }
    static bool eval_on_device(const Attributes& a, const Tensor& upstream, const Tensor& x, const Tensor& weight,
                               const Tensor&, const Tensor&, const Tensor& moments, const Tensor& of_x,
                               const Tensor& of_weight, const Tensor& of_bias);

    static std::array<Var, 3> formula(const Attributes& a, const Var& upstream, const Var& x, const Var& weight,
                                      const Var& mean, const Var& variance, const Var& saved) {
        Tensor moments = value_of(saved);
        if constexpr (!IsBatch) { // a device may have saved none
            NormSettings measuring = a;
            measuring.needs_moments = true;
            if (!moments.defined())
                moments = apply<LayerNormForward>(measuring, value_of(x), Tensor(), Tensor(), Tensor(), Tensor())[1];
        }
        return normalization_gradients(a, {a.of_x, a.of_weight, a.of_bias}, upstream, x, weight, mean, variance,
                                       moments);
    }
};

struct LayerNormBackward : NormalizeBackward<false> {
    static constexpr const char* name = "layer_norm_backward";
};
NABLA_PRIMITIVE(LayerNormBackward);

struct BatchNormBackward : NormalizeBackward<true> {
    static constexpr const char* name = "batch_norm_backward";
};
NABLA_PRIMITIVE(BatchNormBackward);

template <class X, class W, class Bias>
Joint<X, W, Bias> normalize_last_axes(const char* name, Normalization kind, const X& x, const W& weight,
                                      const Bias& bias, double eps) {
    const NormSettings a = norm_settings(kind, eps, value_of(x), value_of(weight), value_of(bias), {}, {});
    return std::move(apply_as<LayerNormForward>(name, a, x, weight, bias, Tensor(), Tensor())[0]);
}

/// All three outputs of `batch_norm`. In training the mean and variance are checked, but are no inputs.
template <class X, class Mean, class Variance, class W, class Bias>
std::array<Joint<X, Mean, Variance, W, Bias>, 3> normalize_batch(const X& x, const Mean& mean, const Variance& variance,
                                                                 const W& weight, const Bias& bias, bool training,
                                                                 double eps) {
    const NormSettings a = norm_settings(training ? Normalization::Batch : Normalization::Frozen, eps, value_of(x),
                                         value_of(weight), value_of(bias), value_of(mean), value_of(variance));
    return apply<BatchNormForward>(a, x, weight, bias, training ? Mean() : mean, training ? Variance() : variance);
}

NABLA_LAZY void require_groups(Index groups, Index channels) {
    if (groups < 1 || channels % groups != 0)
        fail<ShapeError>("the groups, ", groups, ", must divide the ", channels, " channels");
}

} // namespace detail

namespace nn {

/// Brings the last axes of `x`, as many as the weight or bias has and else one, to mean 0 and variance 1
/// (Ba, Kiros and Hinton, "Layer normalization", 2016).
template <class X, class W = Tensor, class Bias = Tensor>
[[nodiscard]] detail::Joint<X, W, Bias> layer_norm(const X& x, const W& weight = {}, const Bias& bias = {},
                                                   double eps = 1e-5) {
    const detail::Call call("layer_norm", x);
    return detail::normalize_last_axes("layer_norm", detail::Normalization::Layer, x, weight, bias, eps);
}

/// Divides the last axes of `x` by their root mean square (Zhang and Sennrich, "Root mean square layer
/// normalization", 2019). As in PyTorch, `eps` is by default the machine epsilon.
template <class X, class W = Tensor>
[[nodiscard]] detail::Joint<X, W> rms_norm(const X& x, const W& weight = {}, std::optional<double> eps = {}) {
    using namespace detail;
    const Call call("rms_norm", x);
    const double usual_eps = body(x).dtype == DType::F64 ? 0x1p-52 : 0x1p-23;
    return normalize_last_axes("rms_norm", Normalization::Rms, x, weight, Tensor(), eps ? *eps : usual_eps);
}

/// Splits the channels of `x`, which is (N, C, ...), into groups, and brings each group of each sample to mean 0 and
/// variance 1 (Wu and He, "Group normalization", 2018). The weight and bias have a number for each channel.
template <class X, class W = Tensor, class Bias = Tensor>
[[nodiscard]] detail::Joint<X, W, Bias> group_norm(const X& x, Integer groups, const W& weight = {},
                                                   const Bias& bias = {}, double eps = 1e-5) {
    using namespace detail;
    const Call call("group_norm", x);
    const Shape& shape = shape_of(x);
    if (shape.rank() < 2) fail<ShapeError>("the input must be (N, C, ...)");
    require_groups(groups, shape[1]);
    DType dtype = body(x).dtype;
    for (const Tensor* const parameter : {&value_of(weight), &value_of(bias)}) {
        if (!parameter->defined()) continue;
        if (shape_of(*parameter) != Shape(shape[1]))
            fail<ShapeError>("the weight and bias must have shape (", shape[1], "), not ", shape_of(*parameter));
        dtype = promote(dtype, body(*parameter).dtype);
    }
    require_one_device(x, weight, bias);

    const Dims rows(shape[0], groups.value, shape[1] / groups * extent_of(shape, 2, shape.rank()));
    const Dims channels = Shape().padded(shape.rank()).with(1, shape[1]);
    Joint<X, W, Bias> y = layer_norm(x.dtype(float_type(dtype)).reshape(rows), {}, {}, eps).reshape(shape);
    if (weight.defined()) y = std::move(y) * weight.reshape(channels);
    if (bias.defined()) y = std::move(y) + bias.reshape(channels);
    return y;
}

/// Normalizes each channel of `x`, which is (N, C, ...) (Ioffe and Szegedy, "Batch normalization", 2015). In training
/// the batch's own statistics are used, and `mean` and `variance` are neither read nor changed.
template <class X, class Mean = Tensor, class Variance = Tensor, class W = Tensor, class Bias = Tensor>
[[nodiscard]] detail::Joint<X, Mean, Variance, W, Bias>
batch_norm(const X& x, const Mean& mean, const Variance& variance, const W& weight = {}, const Bias& bias = {},
           Flag training = false, double eps = 1e-5) {
    const detail::Call call("batch_norm", x);
    return std::move(detail::normalize_batch(x, mean, variance, weight, bias, training, eps)[0]);
}

} // namespace nn
} // namespace nabla
