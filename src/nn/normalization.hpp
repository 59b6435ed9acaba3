// Layer, RMS and batch normalization. A weight or bias that is left out, or undefined, has no effect.
#pragma once

#include "../kernels/nn/batch_norm.hpp"
#include "../kernels/nn/normalize.hpp"
#include "../ops/softmax.hpp"

namespace nabla {
namespace detail {

/// One normalization, from its checked arguments to its gradients. The operands are the input, the weight, the bias
/// and, for Frozen, the mean and variance.
template <bool IsBatch>
class Normalizer {
public:
    /// The last `axes` axes are normalized, or in a batch all but the second.
    Normalizer(Normalization kind, const Shape& shape, int axes, double eps) : kind_(kind), shape_(shape), eps_(eps) {
        if (!(eps >= 0)) fail<Error>("eps must not be negative");
        const int rank = shape.rank();
        first_axis_ = IsBatch ? 2 : rank - axes;
        const Index length = extent_of(shape, first_axis_, rank);
        if (!IsBatch) groups_ = {1, extent_of(shape, 0, first_axis_), length};
        else if (is_transposed()) groups_ = {1, shape[1], shape[0] * length};
        else groups_ = {shape[0], shape[1], length};
    }

    void admit_all(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& mean = {},
                   const Tensor& variance = {}) {
        dtype_ = body(x).dtype;
        admit("weight", weight);
        admit("bias", bias);
        admit("mean", mean);
        admit("variance", variance);
        dtype_ = float_type(dtype_);
    }

    /// For operands that were admitted.
    Tensor forward(const Tensor& x, const Tensor& weight, const Tensor& bias, const Tensor& mean = {},
                   const Tensor& variance = {}) {
        if (shape_.numel() == 0) return uninitialized(shape_, dtype_);
        const Tensor input = arranged(x), weights = packed(weight), biases = packed(bias);
        const Tensor y = uninitialized(shape_of(input), dtype_);
        moments_ = uninitialized({groups_.count, 4}, dtype_);
        with_float_type(dtype_, [&](auto type) {
            using T = decltype(type);
            if constexpr (IsBatch) {
                if (kind_ == Normalization::Frozen) freeze<T>(packed(mean), packed(variance));
                else statistics_ = uninitialized({groups_.count, 2}, dtype_);
                normalize_channels(arrays<T>(input, weights), or_null<T>(biases), eps_, elements<T>(y),
                                   or_null<Pair<T>>(statistics_));
            } else {
                normalize_groups(arrays<T>(input, weights), or_null<T>(biases), eps_, elements<T>(y));
            }
        });
        return restored(y);
    }

    /// After the forward pass of a batch in training: the mean and the variance of each channel, in two columns.
    Tensor take_statistics() { return std::move(statistics_); }

    /// The gradient rule.
    template <class S>
    void operator()(S& step) const {
        const bool moves_moments = kind_ == Normalization::Frozen && (step.needs(3) || step.needs(4));
        if (is_recording || moves_moments || shape_.numel() == 0) return give_by_formula(step);

        // Enough blocks for a few threads, and short enough that no running sum grows long.
        const Index block = std::clamp<Index>(groups_.count / 4, 1, column_block);
        const Shape sums = IsBatch ? Shape(groups_.count) : Shape(divide_up(groups_.count, block), groups_.length);
        const Tensor input = arranged(value_of(step.input(0)));
        const bool overwrites = IsBatch && is_writable(value_of(step.upstream)); // the kernel may work in place
        const Tensor upstream = arranged(value_of(step.upstream));
        const Tensor weights = packed(value_of(step.input(1)));
        const Tensor gradients[] = {!step.needs(0) ? Tensor()
                                    : overwrites   ? upstream
                                                   : uninitialized(shape_of(input), dtype_),
                                    step.needs(1) ? Tensor::zeros(sums, dtype_) : Tensor(),
                                    step.needs(2) ? Tensor::zeros(sums, dtype_) : Tensor()};
        with_float_type(dtype_, [&](auto type) {
            using T = decltype(type);
            T *const dx = or_null<T>(gradients[0]), *const dw = or_null<T>(gradients[1]),
                     *const db = or_null<T>(gradients[2]);
            if constexpr (IsBatch)
                normalize_channels_backward<T>(arrays<T>(input, weights), elements<T>(upstream), {dx, dw, db});
            else normalize_groups_backward<T>(arrays<T>(input, weights), elements<T>(upstream), {dx, dw, db, block});
        });
        if (step.needs(0)) step.give(0, Var(restored(gradients[0])));
        for (const int i : {1, 2})
            if (step.needs(i))
                step.give(i, Var(IsBatch ? gradients[i] : reshaped(gradients[i].sum(0), step.input_shape(i))));
    }

private:
    /// Runs too short to fill a vector are joined, by putting the channels first.
    bool is_transposed() const { return IsBatch && shape_[0] > 1 && extent_of(shape_, 2, shape_.rank()) < 8; }

    Tensor arranged(const Tensor& x) const { return dense(is_transposed() ? x.transpose(0, 1) : x, dtype_); }
    Tensor restored(const Tensor& y) const { return is_transposed() ? dense(y.transpose(0, 1), dtype_) : y; }
    Tensor packed(const Tensor& optional) const { return optional.defined() ? dense(optional, dtype_) : optional; }

    void admit(const char* role, const Tensor& optional) {
        if (!optional.defined()) return;
        Dims wanted;
        for (int axis = 0; axis < shape_.rank(); ++axis)
            if (IsBatch ? axis == 1 : axis >= first_axis_) wanted.push_back(shape_[axis]);
        if (shape_of(optional) != wanted)
            fail<ShapeError>("the ", role, " must have shape ", wanted, ", not ", shape_of(optional));
        dtype_ = promote(dtype_, body(optional).dtype);
    }

    template <class T>
    auto arrays(const Tensor& input, const Tensor& weights) const {
        auto* const moments = elements<Moments<T>>(moments_);
        if constexpr (IsBatch)
            return Channels<T>{groups_, kind_ == Normalization::Frozen, elements<T>(input), or_null<T>(weights),
                               moments};
        else return NormalizeArrays<T>{kind_, groups_, elements<T>(input), or_null<T>(weights), moments};
    }

    template <class T>
    void freeze(const Tensor& mean, const Tensor& variance) {
        for (Index i = 0; i < groups_.count; ++i) {
            const double deviation = std::sqrt(static_cast<double>(elements<T>(variance)[i]) + eps_);
            elements<Moments<T>>(moments_)[i] = {elements<T>(mean)[i], 0, static_cast<T>(1 / deviation), 1};
        }
    }

    /// The same gradients in public operations, which can be differentiated again.
    template <class S>
    void give_by_formula(S& step) const {
        Axes axes;
        Dims lined_up, one_for_each_group;
        for (int axis = 0; axis < shape_.rank(); ++axis) {
            const bool is_within_group = IsBatch ? axis != 1 : axis >= first_axis_;
            if (is_within_group) axes.push_back(axis);
            one_for_each_group.push_back(is_within_group ? 1 : shape_[axis]);
            lined_up.push_back((IsBatch ? axis == 1 : axis >= first_axis_) ? shape_[axis] : 1);
        }
        const auto operand = [&](int i) { return step.input(i).dtype(dtype_).reshape(lined_up); };
        const auto give = [&](int i, const auto& terms) {
            step.give(i, sum_to(terms, lined_up).reshape(step.input_shape(i)));
        };
        const auto moment = [&](Index column) {
            return moments_.defined() ? moments_.narrow(1, column, 1).reshape(one_for_each_group)
                                      : Tensor::ones({}, dtype_);
        };
        const bool is_frozen = kind_ == Normalization::Frozen, is_centred = !is_frozen && kind_ != Normalization::Rms;

        // The input's own squares might overflow or vanish. So it is first standardized with the Moments of the forward
        // pass. As constants they only change its units: normalizing undoes any shift, and any stretch that eps shares.
        const Tensor centre = moment(0), residue = moment(1), stretch = moment(2), scale = moment(3);
        auto x = step.input(0).dtype(dtype_);
        x = is_frozen ? x - operand(3) : (x * scale - centre - residue) * stretch;
        if (is_centred) x = x - x.mean(axes, true);
        const Tensor root_eps = stretch * std::sqrt(eps_) * scale;
        const auto inverse_deviation =
            (is_frozen ? operand(4) + eps_ : (x * x).mean(axes, true) + root_eps * root_eps).rsqrt();
        const auto standard = x * inverse_deviation;
        if (step.needs(1)) give(1, step.upstream * standard);
        if (step.needs(2)) give(2, step.upstream);

        auto gradient = (step.input(1).defined() ? step.upstream * operand(1) : step.upstream) * inverse_deviation;
        if (is_frozen && step.needs(3)) give(3, gradient * -1);
        if (is_frozen && step.needs(4)) give(4, gradient * standard * (inverse_deviation * -0.5));
        if (!step.needs(0)) return;
        if (is_frozen) return step.give(0, gradient);
        if (is_centred) gradient = gradient - gradient.mean(axes, true);
        step.give(0, (gradient - standard * (gradient * standard).mean(axes, true)) * (stretch * scale));
    }

    Normalization kind_;
    DType dtype_ = DType::F32;
    int first_axis_ = 0; ///< of a run
    Shape shape_;
    Groups groups_{};
    double eps_;
    Tensor moments_;
    Tensor statistics_;
};

template <class X, class W, class Bias>
Joint<X, W, Bias> normalize_last_axes(const char* name, Normalization kind, const X& x, const W& weight,
                                      const Bias& bias, double eps) {
    const int axes = weight.defined() ? shape_of(weight).rank() : bias.defined() ? shape_of(bias).rank() : 1;
    if (axes == 0) fail<ShapeError>("the weight and bias must have the shape of the input's last axes, not ()");
    if (axes > shape_of(x).rank()) fail<ShapeError>("the input has fewer axes than the ", axes, " to be normalized");
    Normalizer<false> normalizer(kind, shape_of(x), axes, eps);
    normalizer.admit_all(value_of(x), value_of(weight), value_of(bias));
    NABLA_ON_DEVICE((x, weight, bias),
                    gpu::normalize_last_axes(x, weight, bias, axes, kind == Normalization::Layer, eps));
    Tensor y = normalizer.forward(value_of(x), value_of(weight), value_of(bias));
    return record(name, Keep::Inputs, std::move(y), normalizer, x, weight, bias);
}

/// `batch_norm`, which in training also gives the batch's statistics.
template <class X, class Mean, class Variance, class W, class Bias>
Joint<X, Mean, Variance, W, Bias> normalize_batch(const X& x, const Mean& mean, const Variance& variance,
                                                  const W& weight, const Bias& bias, bool training, double eps,
                                                  Tensor& statistics) {
    const Shape& shape = shape_of(x);
    if (shape.rank() < 2) fail<ShapeError>("the input must be (N, C, ...)");
    if (training && shape[0] * extent_of(shape, 2, shape.rank()) == 1)
        fail<ShapeError>("training needs more than one value for each channel; use a larger batch");
    if (!training && !(mean.defined() && variance.defined()))
        fail<Error>("outside training, the mean and variance must be given");
    Normalizer<true> normalizer(training ? Normalization::Batch : Normalization::Frozen, shape, 0, eps);
    normalizer.admit_all(value_of(x), value_of(weight), value_of(bias), value_of(mean), value_of(variance));
    NABLA_ON_DEVICE((x, mean, variance, weight, bias),
                    gpu::batch_norm(x, mean, variance, weight, bias, training ? &statistics : nullptr, eps));
    Tensor y = normalizer.forward(value_of(x), value_of(weight), value_of(bias), value_of(mean), value_of(variance));
    statistics = normalizer.take_statistics();
    if (training) return record("batch_norm", Keep::Inputs, std::move(y), normalizer, x, weight, bias);
    return record("batch_norm", Keep::Inputs, std::move(y), normalizer, x, weight, bias, mean, variance);
}

} // namespace detail

namespace nn {

/// Brings the last axes of `x`, as many as the weight or bias has and else one, to mean 0 and variance 1
/// (Ba, Kiros and Hinton, "Layer normalization", 2016).
template <class X, class W = Tensor, class Bias = Tensor>
[[nodiscard]] detail::Joint<X, W, Bias> layer_norm(const X& x, const W& weight = {}, const Bias& bias = {},
                                                   double eps = 1e-5) {
    const detail::Call call("layer_norm", x, eps);
    return detail::normalize_last_axes("layer_norm", detail::Normalization::Layer, x, weight, bias, eps);
}

/// Divides the last axes of `x` by their root mean square (Zhang and Sennrich, "Root mean square layer
/// normalization", 2019). As in PyTorch, `eps` is by default the machine epsilon.
template <class X, class W = Tensor>
[[nodiscard]] detail::Joint<X, W> rms_norm(const X& x, const W& weight = {}, std::optional<double> eps = {}) {
    using namespace detail;
    const Call call("rms_norm", x, eps ? *eps : -1);
    const double usual_eps = body(x).dtype == DType::F64 ? 0x1p-52 : 0x1p-23;
    return normalize_last_axes("rms_norm", Normalization::Rms, x, weight, Tensor(), eps ? *eps : usual_eps);
}

/// Normalizes each channel of `x`, which is (N, C, ...) (Ioffe and Szegedy, "Batch normalization", 2015). In training
/// the batch's own statistics are used, and `mean` and `variance` are neither read nor changed.
template <class X, class Mean = Tensor, class Variance = Tensor, class W = Tensor, class Bias = Tensor>
[[nodiscard]] detail::Joint<X, Mean, Variance, W, Bias>
batch_norm(const X& x, const Mean& mean, const Variance& variance, const W& weight = {}, const Bias& bias = {},
           Flag training = false, double eps = 1e-5) {
    using namespace detail;
    const Call call("batch_norm", x, training, eps);
    Tensor statistics;
    return normalize_batch(x, mean, variance, weight, bias, training, eps, statistics);
}

} // namespace nn
} // namespace nabla
