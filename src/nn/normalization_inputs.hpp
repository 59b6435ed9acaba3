// What all kinds of normalization share: the checks of their arguments, and the layouts in which they are computed.
#pragma once

#include "../kernels/nn/batch_norm.hpp"
#include "../kernels/nn/normalize.hpp"
#include "../ops/shapes.hpp"

namespace nabla::detail {

/// The attributes of a normalization. A group is the elements that share one mean and variance: a row, or in batch
/// normalization a channel.
struct NormSettings {
    Attribute<Normalization> kind;
    Index first_axis; ///< of those that make up a row, or one image's part of a channel
    Attribute<double> eps;
    Attribute<DType> dtype;
    Attribute<bool> needs_moments = false; ///< even from a device that could do without them

    bool is_batch() const { return kind == Normalization::Batch || kind == Normalization::Frozen; }
    bool is_frozen() const { return kind == Normalization::Frozen; }

    /// Whether the weight and the bias run along this axis.
    bool is_weighted(int axis) const { return is_batch() ? axis == 1 : axis >= first_axis; }

    NABLA_NOINLINE Shape weight_shape(const Shape& x) const {
        Dims extents;
        for (int axis = 0; axis < x.rank(); ++axis)
            if (is_weighted(axis)) extents.push_back(x[axis]);
        return extents;
    }

    Index group_count(const Shape& x) const {
        return is_batch() ? x[1] : extent_of(x, 0, static_cast<int>(first_axis));
    }
};

/// Checks the arguments of any normalization. All but `x` may be undefined.
NABLA_LAZY NABLA_NOINLINE NormSettings norm_settings(Normalization kind, double eps, const Tensor& x,
                                                     const Tensor& weight, const Tensor& bias, const Tensor& mean,
                                                     const Tensor& variance) {
    NormSettings a{kind, 2, eps, {}};
    const Shape& shape = shape_of(x);
    if (a.is_batch()) {
        if (shape.rank() < 2) fail<ShapeError>("the input must be (N, C, ...)");
        if (!a.is_frozen() && shape[0] * extent_of(shape, 2, shape.rank()) == 1)
            fail<ShapeError>("training needs more than one value for each channel; use a larger batch");
        if (a.is_frozen() && !(mean.defined() && variance.defined()))
            fail<Error>("outside training, the mean and variance must be given");
    } else {
        const int axes = weight.defined() ? shape_of(weight).rank() : bias.defined() ? shape_of(bias).rank() : 1;
        if (axes == 0) fail<ShapeError>("the weight and bias must have the shape of the input's last axes, not ()");
        if (axes > shape.rank()) fail<ShapeError>("the input has fewer axes than the ", axes, " to be normalized");
        a.first_axis = shape.rank() - axes;
    }
    if (!(eps >= 0)) fail<Error>("eps must not be negative");
    const Shape wanted = a.weight_shape(shape);
    DType dtype = body(x).dtype;
    const std::pair<const char*, const Tensor*> parameters[] = {
        {"weight", &weight}, {"bias", &bias}, {"mean", &mean}, {"variance", &variance}};
    for (const auto& [role, parameter] : parameters) {
        if (!parameter->defined()) continue;
        if (shape_of(*parameter) != wanted)
            fail<ShapeError>("the ", role, " must have shape ", wanted, ", not ", shape_of(*parameter));
        dtype = promote(dtype, body(*parameter).dtype);
    }
    require_one_device(x, mean, variance, weight, bias);
    a.dtype = float_type(dtype);
    return a;
}
NABLA_COMPILED_ONCE(NormSettings norm_settings(Normalization, double, const Tensor&, const Tensor&, const Tensor&,
                                               const Tensor&, const Tensor&));

/// For computing a normalization with reductions and broadcasting.
struct NormAxes {
    Axes within_group;
    Dims of_weights; ///< the shape in which a weight or a bias broadcasts against the input
    Dims of_groups;  ///< the same for one number to a group

    NormAxes(const NormSettings& a, const Shape& x) {
        for (int axis = 0; axis < x.rank(); ++axis) {
            const bool is_within_group = a.is_weighted(axis) != a.is_batch();
            if (is_within_group) within_group.push_back(axis);
            of_weights.push_back(a.is_weighted(axis) ? x[axis] : 1);
            of_groups.push_back(is_within_group ? 1 : x[axis]);
        }
    }

    /// One column of a matrix with a row for each group, such as its Moments.
    NABLA_LAZY Tensor column(const Tensor& matrix, Index i) const { return matrix.narrow(1, i, 1).reshape(of_groups); }
};

/// The inputs of a normalization as the CPU's kernels read them: contiguous, and in one dtype.
template <bool IsBatch>
struct NormArrays {
    const NormSettings& settings;
    /// Where an image's part of a channel is too short to fill a vector, the channels go first, which joins the parts.
    bool is_transposed;
    Groups groups;
    Tensor input, weights, moments;

    NABLA_NOINLINE NormArrays(const NormSettings& a, const Tensor& x, const Tensor& weight, const Tensor& mean,
                              const Tensor& variance, Tensor saved)
        : settings(a), weights(packed(weight)), moments(std::move(saved)) {
        const Shape& shape = shape_of(x);
        const Index images = IsBatch ? shape[0] : 1, count = a.group_count(shape);
        const Index length = extent_of(shape, static_cast<int>(a.first_axis), shape.rank());
        is_transposed = images > 1 && length < 8;
        groups = is_transposed ? Groups{1, count, images * length} : Groups{images, count, length};
        input = arranged(x);
        if (IsBatch && a.is_frozen()) moments = given_moments(packed(mean), packed(variance));
    }

    Tensor packed(const Tensor& optional) const {
        return optional.defined() ? dense(optional, settings.dtype) : optional;
    }
    Tensor arranged(const Tensor& x) const { return packed(IsBatch && is_transposed ? x.transpose(0, 1) : x); }

    template <class T>
    auto for_kernel() const {
        auto* const saved = elements<Moments<T>>(moments);
        if constexpr (IsBatch)
            return Channels<T>{groups, settings.is_frozen(), elements<T>(input), or_null<T>(weights), saved};
        else return NormalizeArrays<T>{settings.kind, groups, elements<T>(input), or_null<T>(weights), saved};
    }

private:
    Tensor given_moments(const Tensor& mean, const Tensor& variance) const {
        Tensor result = uninitialized({groups.count, 4}, settings.dtype);
        with_float_type(settings.dtype, [&](auto type) {
            using T = decltype(type);
            for (Index i = 0; i < groups.count; ++i) {
                const double deviation = std::sqrt(static_cast<double>(elements<T>(variance)[i]) + settings.eps);
                elements<Moments<T>>(result)[i] = {elements<T>(mean)[i], 0, static_cast<T>(1 / deviation), 1};
            }
        });
        return result;
    }
};

} // namespace nabla::detail
