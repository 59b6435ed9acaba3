// Layer, RMS and batch normalization on a device.
//
// Short rows, or many, have a shader that gives each row to one workgroup. The channels of a batch, or a few long rows,
// would leave most of a GPU idle that way. They are normalized by reductions and elementwise operations.
#pragma once

#include "../nn/normalization.hpp"
#include "../ops/pieces.hpp"
#include "rows.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail {
namespace gpu {

template <class>
bool prefers_row_shader(const Tensor& x, DType dtype, Index rows) {
    const Index length = shape_of(x).numel() / rows;
    return has_row_shader(device_of(x), dtype, length) && (length <= 1 << 14 || rows >= 128);
}

/// Normalize or NormalizeBackward, with the axes of each group of `x` joined into one row.
NABLA_LAZY void normalize_rows(RowOperation operation, const NormSettings& a, const Tensor& result, const Tensor& x,
                               const Tensor& y = {}, const Tensor& z = {}) {
    over_rows(operation, result, x.flatten(a.first_axis), y, z, {a.kind == Normalization::Layer, a.eps});
}

/// Writes the standard scores of `x` to `y`, and fills the other outputs of Normalize.
NABLA_LAZY void standardize(const NormSettings& a, const NormAxes& axes, const Tensor& x, const Tensor& y,
                            const Tensor& moments, const Tensor& statistics) {
    const double eps = a.eps;
    const Reduction reduction(shape_of(x), axes.within_group, true);
    // Dividing a group by a power of two near its largest element is exact, and keeps its sums and squares in range.
    const double least = std::ldexp(1.0, std::ilogb(std::max(std::sqrt(eps), 0x1p-126)));
    const Tensor magnitude = reduce_runs(ReducePass::Binade, x, reduction).clamp(least, 0x1p126);
    map_into<op::Div>(y, x, magnitude);
    // The mean is subtracted twice. The second mean is the rounding error of the first.
    Tensor means[2];
    for (Tensor& mean : means) {
        mean = a.kind == Normalization::Rms ? Tensor::zeros({}) : y.mean(axes.within_group, true);
        if (a.kind != Normalization::Rms) map_into<op::Sub>(y, y, mean);
    }
    const Tensor variance = reduce_runs(ReducePass::OfSquares, y, reduction, reduction.count());

    // A constant group has only eps to divide by, which would round to zero in a large unit.
    const Tensor unit = where(variance.eq(0), magnitude.minimum(1), magnitude), ratio = magnitude / unit;
    const Tensor inverse_deviation = (variance + eps / unit / unit).rsqrt();
    map_into<op::Mul>(y, y, inverse_deviation);

    map_into<op::Mul>(axes.column(moments, 0), means[0], ratio);
    map_into<op::Mul>(axes.column(moments, 1), means[1], ratio);
    overwrite(axes.column(moments, 2), inverse_deviation);
    map_into<op::Div>(axes.column(moments, 3), 1, unit);
    if (!statistics.defined()) return;
    map_into<op::Mul>(axes.column(statistics, 0), means[0] + means[1], magnitude);
    map_into<op::Mul>(axes.column(statistics, 1), variance * magnitude, magnitude);
}

NABLA_LAZY bool normalize(const NormSettings& a, const Tensor& x, const Tensor& weight, const Tensor& bias,
                          const Tensor& mean, const Tensor& variance, const Tensor& y, const Tensor& moments,
                          const Tensor& statistics) {
    if (!are_single(y) || shape_of(x).numel() == 0) return false;
    if (!a.is_frozen() && !moments.defined()) {
        normalize_rows(RowOperation::Normalize, a, y, x, bias, weight);
        return true;
    }
    const NormAxes axes(a, shape_of(x));
    const auto lined_up = [&](const Tensor& parameter) { return parameter.f32().reshape(axes.of_weights); };
    Tensor factor = weight.defined() ? lined_up(weight) : weight;
    if (a.is_frozen()) {
        map_into<op::Sub>(y, x.f32(), lined_up(mean));
        const Tensor inverse_deviation = (lined_up(variance) + double{a.eps}).rsqrt();
        factor = weight.defined() ? factor * inverse_deviation : inverse_deviation;
    } else {
        standardize(a, axes, x.f32(), y, moments, statistics);
    }
    if (factor.defined()) map_into<op::Mul>(y, y, factor);
    if (bias.defined()) map_into<op::Add>(y, y, lined_up(bias));
    return true;
}

/// `upstream` may be the same memory as `of_x`, which is therefore written last.
NABLA_LAZY bool normalize_backward(const NormSettings& a, const Tensor& upstream, const Tensor& x, const Tensor& weight,
                                   const Tensor& moments, const Tensor& of_x, const Tensor& of_weight,
                                   const Tensor& of_bias) {
    if (!are_single(upstream)) return false;
    const NormAxes axes(a, shape_of(x));
    const auto moment = [&](Index i) { return axes.column(moments, i); };
    const auto group_mean = [&](const Tensor& terms) { return terms.mean(axes.within_group, true); };
    const auto sum_into = [&](const Tensor& total, const Tensor& terms) {
        if (total.defined()) overwrite(total, reshaped(value_of(sum_to(terms, axes.of_weights)), shape_of(total)));
    };
    Tensor scores;
    if (moments.defined()) {
        scores = (x.f32() * moment(3) - moment(0) - moment(1)) * moment(2);
    } else if (of_weight.defined()) {
        scores = allocate(shape_of(x), DType::F32, device_of(x));
        normalize_rows(RowOperation::Normalize, a, scores, x);
    }
    Tensor products = scores.defined() ? upstream * scores : scores;
    sum_into(of_weight, products);
    sum_into(of_bias, upstream);
    if (!of_x.defined()) return true;

    // A channel has one weight, which can wait to be part of the last factor. A row's weights cannot.
    const Tensor weights = weight.defined() ? weight.f32().reshape(axes.of_weights) : weight;
    const bool weighs_first = weight.defined() && !a.is_batch();
    const Tensor gradient = weighs_first ? upstream * weights : upstream;
    if (!moments.defined()) {
        normalize_rows(RowOperation::NormalizeBackward, a, of_x, x, gradient);
        return true;
    }
    const Tensor stretch = group_mean(weighs_first ? std::move(products) * weights : products);
    Tensor rest = gradient - std::move(scores) * stretch;
    if (a.kind != Normalization::Rms) rest = std::move(rest) - group_mean(gradient);
    map_into<op::Mul>(of_x, std::move(rest) * (weight.defined() && a.is_batch() ? moment(2) * weights : moment(2)),
                      moment(3));
    return true;
}

} // namespace gpu

template <bool IsBatch>
bool Normalize<IsBatch>::eval_on_device(const Attributes& a, const Tensor& x, const Tensor& weight, const Tensor& bias,
                                        const Tensor& mean, const Tensor& variance, const Tensor& y,
                                        const Tensor& moments, const Tensor& statistics) {
    return gpu::normalize(a, x, weight, bias, mean, variance, y, moments, statistics);
}

template <bool IsBatch>
bool NormalizeBackward<IsBatch>::eval_on_device(const Attributes& a, const Tensor& upstream, const Tensor& x,
                                                const Tensor& weight, const Tensor&, const Tensor&,
                                                const Tensor& moments, const Tensor& of_x, const Tensor& of_weight,
                                                const Tensor& of_bias) {
    return gpu::normalize_backward(a, upstream, x, weight, moments, of_x, of_weight, of_bias);
}

} // namespace nabla::detail
#endif
