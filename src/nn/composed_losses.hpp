// The losses that are built from simpler operations, and those of losses.hpp with options.
#pragma once

#include "../ops/math.hpp"
#include "loss_options.hpp"
#include "losses.hpp"

namespace nabla {
namespace detail {
namespace op {

/// The Huber loss of an error, for a delta that is a number. Its slope is the error, clamped to that.
struct Huber : Elementwise<2, Typing::Float, Keep::Inputs, 2> {
    static constexpr OpNames names{99, "huber_loss"};
    NABLA_GLSL("minimum(abs(x), y) * (abs(x) - 0.5 * minimum(abs(x), y))");
    template <class V>
    NABLA_INLINE static V forward(const V& error, const V& delta) {
        const V size = error.abs(), slope = V::select(size < delta, size, delta);
        return slope * (size - slope * 0.5);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return elementwise<Clamp, X>(s.x, -s.y, s.y) * s.upstream;
    }
};

} // namespace op

template <class X>
X huber_terms(X errors, double delta) {
    return elementwise<op::Huber, X>(std::move(errors), delta);
}
NABLA_COMPILED_ONCE(Tensor huber_terms(Tensor, double));
NABLA_COMPILED_ONCE(Var huber_terms(Var, double));

/// `x` in the dtype in which a loss compares it with `other`.
template <class X>
X comparable(const X& x, const X& other) {
    require_paired(shape_of(x), shape_of(other));
    return x.dtype(float_type(promote(body(x).dtype, body(other).dtype)));
}

/// A weight for the elements of `terms`, in their dtype.
template <class X>
Tensor element_weights(const Tensor& weight, const X& terms) {
    if (!fits_into(shape_of(weight), shape_of(terms)))
        fail<ShapeError>("the weight, ", shape_of(weight), ", does not broadcast to the terms, ", shape_of(terms));
    require_one_device(weight, terms);
    return weight.dtype(body(terms).dtype);
}

template <class X>
X weighted_terms(X terms, const Tensor& weight) {
    if (!weight.defined()) return terms;
    const Tensor factors = element_weights(weight, terms);
    return std::move(terms) * factors;
}

/// A weight for each class, shaped to broadcast against `logs`. Without one, all are 1.
template <class X>
Tensor class_weights(const Tensor& weight, const X& logs, int axis) {
    const Shape& shape = shape_of(logs);
    const Shape lined_up = Shape().padded(shape.rank()).with(axis, shape[axis]);
    if (!weight.defined()) return filled(lined_up, 1, body(logs).dtype, device_of(logs));
    if (shape_of(weight) != Shape(shape[axis]))
        fail<ShapeError>("the weight must have shape (", shape[axis], "), one for each class, not ", shape_of(weight));
    require_one_device(weight, logs);
    return weight.dtype(body(logs).dtype).reshape(lined_up);
}

/// Minus the logarithm of each label's probability, with weights and smoothing (Szegedy et al., "Rethinking the
/// Inception architecture for computer vision", 2016). The `scores` are logits, or else those logarithms already.
template <class X>
X labelled_loss(const X& scores, bool are_logits, const Tensor& labels, const LossSettings& settings) {
    const Shape& shape = shape_of(scores);
    const int axis = class_axis(shape);
    const Index classes = shape[axis];
    require_labels(shape_of(labels), shape.without(axis));
    if (classes == 0) fail<ShapeError>("there are no classes");
    const DType exact = classes <= Index{1} << 24 ? DType::F32 : DType::I64; // shaders compare only floats
    const Tensor numbers = apply<CheckLabels>({classes, LabelKind::Class}, labels)[0].unsqueeze(axis);
    const Tensor column = numbers.on(device_of(scores)).dtype(exact);
    const Tensor is_counted = column.gt(-1), picks = column.maximum(0).dtype(DType::I64);

    // Whatever a skipped row holds must reach neither the loss nor the gradient.
    const X logs =
        are_logits ? where(is_counted, scores, 0).log_softmax(axis) : scores.dtype(float_type(scores.dtype()));
    const Tensor weights = class_weights(settings.weight, logs, axis);
    const Tensor shares = where(is_counted, apply<Gather>({axis}, weights.broadcast_to(shape), picks), 0);
    const double smoothing = settings.smoothing;
    X terms = elementwise<op::Weighted, X>(shares * (1 - smoothing), apply<Gather>({axis}, logs, picks));
    if (smoothing > 0) {
        const X all = settings.weight.defined() ? elementwise<op::Weighted, X>(weights, logs) : logs;
        terms = std::move(terms) + all.mean(axis, true) * smoothing;
    }
    return settings.reduced(where(is_counted, 0 - terms, 0).squeeze(axis), shares);
}
NABLA_COMPILED_ONCE(Tensor labelled_loss(const Tensor&, bool, const Tensor&, const LossSettings&));
NABLA_COMPILED_ONCE(Var labelled_loss(const Var&, bool, const Tensor&, const LossSettings&));

/// The same for targets that are probabilities. As in PyTorch, their mean is over the rows whatever the weights.
template <class X>
X soft_target_loss(const X& logits, const X& targets, const LossSettings& settings) {
    const int axis = class_axis(shape_of(logits));
    const auto classes = static_cast<double>(std::max<Index>(shape_of(logits)[axis], 1));
    const X logs = comparable(logits, targets).log_softmax(axis);
    const X smoothed = comparable(targets, logits) * (1 - settings.smoothing) + settings.smoothing / classes;
    const X terms = elementwise<op::Weighted, X>(smoothed * class_weights(settings.weight, logs, axis), logs);
    return settings.reduced(0 - terms.sum(axis));
}
NABLA_COMPILED_ONCE(Tensor soft_target_loss(const Tensor&, const Tensor&, const LossSettings&));
NABLA_COMPILED_ONCE(Var soft_target_loss(const Var&, const Var&, const LossSettings&));

/// The terms of `bce_with_logits`. The inputs have one dtype.
template <class X>
X binary_terms(const X& logits, const X& targets, const Tensor& pos_weight) {
    if (!pos_weight.defined()) return elementwise<op::Bce, X>(logits, targets);
    const auto part = [&](const X& share, int outcome) {
        return elementwise<op::Weighted, X>(share, elementwise<op::Bce, X>(logits, outcome));
    };
    const X negative = part(1 - targets, 0);
    return part(targets * element_weights(pos_weight, negative), 1) + negative;
}
NABLA_COMPILED_ONCE(Tensor binary_terms(const Tensor&, const Tensor&, const Tensor&));
NABLA_COMPILED_ONCE(Var binary_terms(const Var&, const Var&, const Tensor&));

} // namespace detail

namespace nn {

/// With a weight, the mean is over the weights of the labels that are counted.
template <class X, class Labels>
[[nodiscard]] detail::Joint<X, Labels> cross_entropy(const X& logits, const Labels& labels,
                                                     const LossOptions& options) {
    using namespace detail;
    const Call call("cross_entropy", logits, labels);
    const LossSettings& settings = LossSettings::of(options, LossSettings::Weight | LossSettings::Smoothing);
    if (settings.is_plain()) return cross_entropy(logits, labels);
    if (shape_of(labels) == shape_of(logits) && is_float(body(labels).dtype))
        return soft_target_loss<Joint<X, Labels>>(logits, labels, settings);
    return labelled_loss<Joint<X, Labels>>(logits, true, value_of(labels), settings);
}

/// `cross_entropy` of class numbers, for the logarithms of probabilities, as `log_softmax` gives them.
template <class X, class Labels>
[[nodiscard]] detail::Joint<X, Labels> nll_loss(const X& logs, const Labels& labels, const LossOptions& options = {}) {
    using namespace detail;
    const Call call("nll_loss", logs, labels);
    const LossSettings& settings = LossSettings::of(options, LossSettings::Weight);
    return labelled_loss<Joint<X, Labels>>(logs, false, value_of(labels), settings);
}

/// With a weight, the mean is over the weights.
template <class X, class Targets, class Y = detail::Joint<X, Targets>>
[[nodiscard]] Y mse_loss(const X& x, const Targets& targets, const LossOptions& options) {
    using namespace detail;
    const Call call("mse_loss", x, targets);
    const LossSettings& settings = LossSettings::of(options, LossSettings::Weight);
    if (settings.is_plain()) return mse_loss(x, targets);
    Y errors = comparable<Y>(x, targets) - comparable<Y>(targets, x);
    return settings.reduced(weighted_terms(std::move(errors).square(), settings.weight), settings.weight);
}

/// The mean absolute difference. With a weight, the mean is over the weights.
template <class X, class Targets, class Y = detail::Joint<X, Targets>>
[[nodiscard]] Y l1_loss(const X& x, const Targets& targets, const LossOptions& options = {}) {
    using namespace detail;
    const Call call("l1_loss", x, targets);
    const LossSettings& settings = LossSettings::of(options, LossSettings::Weight);
    Y errors = comparable<Y>(x, targets) - comparable<Y>(targets, x);
    return settings.reduced(weighted_terms(std::move(errors).abs(), settings.weight), settings.weight);
}

/// Half the squared difference up to a difference of `delta`, and from there on its tangent (Huber, "Robust estimation
/// of a location parameter", 1964).
template <class X, class Targets, class Y = detail::Joint<X, Targets>>
[[nodiscard]] Y huber_loss(const X& x, const Targets& targets, const LossOptions& options = {}) {
    using namespace detail;
    const Call call("huber_loss", x, targets);
    const LossSettings& settings = LossSettings::of(options, LossSettings::Weight | LossSettings::Delta);
    Y terms = huber_terms(comparable<Y>(x, targets) - comparable<Y>(targets, x), settings.delta);
    return settings.reduced(weighted_terms(std::move(terms), settings.weight));
}

template <class X, class Targets, class Y = detail::Joint<X, Targets>>
[[nodiscard]] Y bce_with_logits(const X& logits, const Targets& targets, const LossOptions& options) {
    using namespace detail;
    const Call call("bce_with_logits", logits, targets);
    const LossSettings& settings = LossSettings::of(options, LossSettings::Weight | LossSettings::PosWeight);
    Y terms = binary_terms(comparable<Y>(logits, targets), comparable<Y>(targets, logits), settings.pos_weight);
    return settings.reduced(weighted_terms(std::move(terms), settings.weight));
}

/// The terms `target * (log(target) - log)` of the Kullback-Leibler divergence, for the logarithms of the predicted
/// probabilities. A target of 0 adds nothing. The divergence of a row, averaged, is `Reduction::BatchMean`.
template <class X, class Targets, class Y = detail::Joint<X, Targets>>
[[nodiscard]] Y kl_div(const X& logs, const Targets& targets, const LossOptions& options = {}) {
    using namespace detail;
    const Call call("kl_div", logs, targets);
    const LossSettings& settings = LossSettings::of(options, LossSettings::BatchMean);
    const Y shares = comparable<Y>(targets, logs);
    const Tensor is_impossible = shares.eq(0);
    Y ratios = where(is_impossible, 1, shares).log() - where(is_impossible, 0, comparable<Y>(logs, targets));
    return settings.reduced(std::move(ratios) * shares);
}

} // namespace nn
} // namespace nabla
