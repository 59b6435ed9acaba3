// Loss functions. Each gives the mean over the batch, in shape (1).
#pragma once

#include "../ops/activations.hpp"
#include "../ops/indexing.hpp"
#include "../ops/softmax.hpp"

namespace nabla {
namespace detail {
namespace op {

/// A probability times a logarithm. What cannot happen adds nothing to an expectation, even if it is infinite.
struct Weighted : Elementwise<2, Typing::Float, Keep::Partner> {
    static constexpr OpNames names{50, "weighted"};
    NABLA_GLSL("is_zero(x) ? 0 : x * y");
    template <class V>
    NABLA_INLINE static V forward(const V& weight, const V& x) {
        return V::select(weight == 0, 0, weight * x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return elementwise<Weighted, X>(std::move(s.upstream), s.wrt == 0 ? s.y : s.x);
    }
};

/// sigmoid(logit) - target. For a positive logit both are measured from 1, where they would cancel.
struct BceSlope : Elementwise<2, Typing::Float, Keep::Inputs, 6> {
    static constexpr OpNames names{51, "bce_with_logits_backward"};
    NABLA_GLSL("is_less(0, x) ? rounded(1 - y) - sigmoid(-x) : sigmoid(x) - y");
    template <class V>
    NABLA_INLINE static V forward(const V& logit, const V& target) {
        const V tail = vec::sigmoid(-logit.abs());
        return V::select(logit > 0, (V(1) - target).fenced() - tail, tail - target);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        if (s.wrt == 1) return -std::move(s.upstream);
        return elementwise<SigmoidBackward, X>(std::move(s.upstream), s.x, value_of(s.x).sigmoid());
    }
};

/// The line that the loss approaches on the logit's side of 0, plus what lies above it. Neither part can overflow, and
/// for a target from 0 to 1 neither is negative, so they do not cancel.
struct Bce : Elementwise<2, Typing::Float, Keep::Inputs, 12> {
    static constexpr OpNames names{52, "bce_with_logits"};
    NABLA_GLSL("binary_cross_entropy(x, y)");
    template <class V>
    NABLA_INLINE static V forward(const V& logit, const V& target) {
        const V slope = (V::select(logit > 0, 1, 0) - target).fenced();
        return Weighted::forward(slope, logit) + vec::log1p(vec::exp_of_negative(-logit.abs()));
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return (s.wrt == 0 ? elementwise<BceSlope, X>(s.x, s.y) : -s.x) * s.upstream;
    }
};

} // namespace op

/// Broadcasting (N, 1) against (N) would compare every prediction with every target.
inline void require_paired(const Shape& x, const Shape& targets) {
    Dims both;
    if (!broadcast_extents(x, targets, both) || (both != x && both != targets))
        fail<ShapeError>("the input and the target must have one shape, or one must broadcast to the other's");
}

/// scale * (softmax - one_hot), in public operations. `is_label` has the shape of the logits, and `is_counted` is a
/// column. The label's entry is minus the sum of the others, since subtracting 1 from its probability could cancel.
template <class X>
X cross_entropy_gradient(const X& logits, const Tensor& is_label, const Tensor& is_counted, const X& scale) {
    const X others = where(is_label, 0, where(is_counted, logits, 0).softmax());
    return where(is_counted, where(is_label, 0 - others.sum(1, true), others) * scale, 0);
}

/// The mean loss of the `counted` rows of `logits`, a matrix, whose labels are not negative.
template <class X>
X labelled_cross_entropy(const X& logits, const Tensor& labels, Index counted) {
    NABLA_ON_DEVICE((logits, labels), gpu::cross_entropy(logits, labels, counted));
    const DType dtype = float_type(body(logits).dtype);
    const Index rows = shape_of(logits)[0], classes = shape_of(logits)[1];
    const Tensor normalizers = uninitialized({rows, 2}, dtype);
    // Calls `function(labelled_rows, T{}, begin, end)` on ranges of rows.
    const auto for_rows = [=](const Tensor& given, const auto& function) {
        const Tensor x = dense(given, dtype);
        with_float_type(dtype, [&](auto type) {
            using T = decltype(type);
            const LabelledRows<T> all{elements<T>(x), elements<Index>(labels), classes, elements<Pair<T>>(normalizers)};
            parallel_ranges(rows, classes * 8, [&](Index begin, Index end) { function(all, type, begin, end); });
        });
    };
    const Tensor losses = uninitialized(rows, dtype);
    for_rows(value_of(logits), [&](const auto& all, auto type, Index begin, Index end) {
        simd_call<CrossEntropyKernel, decltype(type)>(all, elements<decltype(type)>(losses), begin, end);
    });

    const auto rule = [for_rows, labels, dtype,
                       divisor = static_cast<double>(std::max<Index>(counted, 1))](auto& step) {
        const auto x = step.input(0);
        if (is_recording) {
            const Tensor is_label = Tensor::zeros(shape_of(x), DType::Bool);
            const Tensor is_counted = Tensor::zeros({shape_of(x)[0], 1}, DType::Bool);
            for (Index row = 0; row < shape_of(x)[0]; ++row)
                if (const Index label = elements<Index>(labels)[row]; label >= 0)
                    elements<bool>(is_counted)[row] = elements<bool>(is_label)[row * shape_of(x)[1] + label] = true;
            return step.give(0, cross_entropy_gradient(x, is_label, is_counted, step.upstream / divisor));
        }
        Tensor gradient = uninitialized(shape_of(x), dtype);
        const double scale = step.upstream.item() / divisor;
        for_rows(value_of(x), [&](const auto& all, auto type, Index begin, Index end) {
            using T = decltype(type);
            simd_call<CrossEntropyBackwardKernel, T>(all, static_cast<T>(scale), elements<T>(gradient), begin, end);
        });
        step.give(0, Var(std::move(gradient)));
    };
    Tensor mean = losses.sum() / counted;
    if (may_have_overflowed(mean, losses))
        recompute(mean, losses, Reduction(shape_of(losses)), ScaledSum{static_cast<double>(counted)});
    return record("cross_entropy", Keep::Inputs, std::move(mean), rule, logits);
}

} // namespace detail

namespace nn {

/// For logits (N, C, ...) or (C). The labels are class numbers, without the axis C, of which -100 is skipped as in
/// PyTorch; or they are probabilities, in the shape of the logits.
template <class X, class Labels>
[[nodiscard]] detail::Joint<X, Labels> cross_entropy(const X& logits, const Labels& labels) {
    using namespace detail;
    const Call call("cross_entropy", logits, labels);
    const Shape& shape = shape_of(logits);
    if (shape.rank() == 0) fail<ShapeError>("the logits must be (N, C, ...) or (C)");
    const int axis = shape.rank() > 1 ? 1 : 0;
    const Index classes = shape[axis];
    if (shape_of(labels) == shape && is_float(body(labels).dtype))
        return 0 - elementwise<op::Weighted, Joint<X, Labels>>(labels, logits.log_softmax(axis)).sum(axis).mean();
    if (shape_of(labels) != shape.without(axis))
        fail<ShapeError>("the labels must have shape ", shape.without(axis), ", one class for each row");

    constexpr Index skipped = -100;
    const bool are_checked = is_known_below(value_of(labels), classes);
    const Tensor numbers = are_checked ? dense(value_of(labels), DType::I64) : whole_numbers(value_of(labels));
    Index counted = are_checked ? shape_of(numbers).numel() : 0;
    for (Index i = 0; !are_checked && i < shape_of(numbers).numel(); ++i) {
        const Index label = elements<Index>(numbers)[i];
        if (label == skipped) continue;
        if (label < 0 || label >= classes)
            fail<ShapeError>("label ", label, " is out of range for ", classes, " classes");
        ++counted;
    }
    if (shape.rank() == 2) return labelled_cross_entropy(logits, numbers, counted);
    const X rows = logits.permute(all_axes(shape.rank()).without(axis).inserted(-1, axis));
    return labelled_cross_entropy(rows.reshape(Shape(shape_of(numbers).numel(), classes)), numbers, counted);
}

/// The mean squared difference.
template <class X, class Targets>
[[nodiscard]] detail::Joint<X, Targets> mse_loss(const X& x, const Targets& targets) {
    using namespace detail;
    const Call call("mse_loss", x, targets);
    require_paired(shape_of(x), shape_of(targets));
    const DType dtype = float_type(promote(body(x).dtype, body(targets).dtype));
    const auto rule = [dtype](auto& step) {
        auto errors = step.input(0).dtype(dtype) - step.input(1).dtype(dtype);
        const double factor = 2 / static_cast<double>(shape_of(errors).numel());
        if (is_recording || !device_of(errors).is_cpu()) errors = errors * (step.upstream.squeeze() * factor);
        else errors = std::move(errors) * (step.upstream.item() * factor);
        if (step.needs(1)) step.give(1, -errors);
        if (step.needs(0)) step.give(0, std::move(errors));
    };
    const auto differences = [&] { return cast(value_of(x), dtype) - cast(value_of(targets), dtype); };
    Tensor loss = differences().square().mean();
    // A square can overflow although the mean does not. On this scale it cannot, for any number of terms.
    if (may_have_overflowed(loss, loss)) loss = (differences() * 0x1p-32).square().mean() * 0x1p64;
    return record("mse_loss", Keep::Inputs, std::move(loss), rule, x, targets);
}

/// The binary cross-entropy between sigmoid(logits) and the targets, which are probabilities.
template <class X, class Targets>
[[nodiscard]] detail::Joint<X, Targets> bce_with_logits(const X& logits, const Targets& targets) {
    using namespace detail;
    const Call call("bce_with_logits", logits, targets);
    require_paired(shape_of(logits), shape_of(targets));
    const DType dtype = float_type(promote(body(logits).dtype, body(targets).dtype));
    return elementwise<op::Bce, Joint<X, Targets>>(logits.dtype(dtype), targets.dtype(dtype)).mean();
}

} // namespace nn
} // namespace nabla
