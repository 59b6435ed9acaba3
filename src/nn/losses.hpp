// The losses that have kernels of their own. Each gives the mean over the batch, in shape (1).
// composed_losses.hpp builds the other losses, and the other forms of these, from simpler operations.
#pragma once

#include "../ops/activations.hpp"
#include "../ops/softmax.hpp"
#include "labels.hpp"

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

/// The derivative of binary cross-entropy, sigmoid(logit) - target. For a positive logit it is computed as
/// (1 - target) - sigmoid(-logit), since subtracting two numbers near 1 would leave only rounding error.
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

/// Binary cross-entropy, as max(logit, 0) - target * logit + log(1 + exp(-|logit|)). In this form no exponential can
/// overflow. For a target from 0 to 1 neither the linear part nor the logarithm is negative, so they do not cancel.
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

/// Writes `unit` times the sum of the contiguous `terms`, over `count`, to `mean`, and says whether that is finite. A
/// loss whose sum overflows tries again with terms that are scaled down by `unit`. Under `vmap` there is a mean
/// for each `sample`, and each has an equal share of the terms.
NABLA_LAZY NABLA_NOINLINE bool write_mean(const Tensor& mean, const Tensor& terms, Index count, double unit = 1,
                                          Index sample = 0) {
    const Index length = shape_of(terms).numel() / shape_of(mean).numel();
    return with_float_type(body(mean).dtype, [&](auto type) {
        using T = decltype(type);
        T* const result = elements<T>(mean) + sample;
        if (length == 1) *result = elements<T>(terms)[sample];
        else reduce_axis<SumReducer>(elements<T>(terms) + sample * length, result, {1, length, 1});
        *result = Lane<T>(*result / static_cast<T>(count)).fenced().value * static_cast<T>(unit);
        return is_finite_number(*result);
    });
}

/// Calls `function(rows, T{}, begin, end)` for ranges of the rows of `logits`, on several threads if they are many.
template <class Function>
void for_labelled_rows(const Tensor& logits, const Tensor& labels, const Tensor& normalizers,
                       const Function& function) {
    const Tensor x = dense(logits, body(normalizers).dtype);
    const Index classes = shape_of(x)[1];
    with_float_type(body(x).dtype, [&](auto type) {
        using T = decltype(type);
        const LabelledRows<T> rows{elements<T>(x), elements<Index>(labels), classes, elements<Pair<T>>(normalizers)};
        parallel_ranges(shape_of(x)[0], classes * 8, [&](Index begin, Index end) { function(rows, type, begin, end); });
    });
}

/// The gradient of the logits: (softmax - one_hot) * upstream / count, and zeros in the rows that are skipped.
struct CrossEntropyBackward : Fused<5> {
    static constexpr const char* name = "cross_entropy_backward";
    static constexpr int constant_inputs = 3;
    static constexpr int reusable_inputs = 1 << 1; ///< the logits, which are often the largest tensor of a step

    /// The shader takes a single scale.
    NABLA_LAZY static bool has_kernel(Attributes, const Tensor&, const Tensor& logits, const Tensor&,
                                      const Tensor& count, const Tensor&) {
        return device_of(logits).is_cpu() || shape_of(count).numel() == 1;
    }

    NABLA_LAZY static Spec infer(Attributes, const Tensor&, const Tensor& logits, const Tensor&, const Tensor&,
                                 const Tensor&) {
        return {shape_of(logits), float_type(body(logits).dtype)};
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& upstream, const Tensor& logits, const Tensor& labels,
                                const Tensor& count, const Tensor& normalizers, const Tensor& of_logits) {
        const Tensor weights = dense(upstream, body(of_logits).dtype);
        const Index* const counts = elements<Index>(count);
        const Index length = shape_of(logits)[0] / shape_of(count).numel();
        for_labelled_rows(logits, labels, normalizers, [&](const auto& rows, auto type, Index begin, Index end) {
            using T = decltype(type);
            const T* const weight = elements<T>(weights);
            while (begin < end) { // one call serves neighbouring samples that have the same scale
                const Index sample = begin / length;
                Index next = sample + 1;
                while (next * length < end && weight[next] == weight[sample] && counts[next] == counts[sample]) ++next;
                const double scale =
                    static_cast<double>(weight[sample]) / static_cast<double>(std::max<Index>(counts[sample], 1));
                const Index stop = std::min(next * length, end);
                costly_call<CrossEntropyBackwardKernel, T>(rows, static_cast<T>(scale), elements<T>(of_logits), begin,
                                                           stop);
                begin = stop;
            }
        });
    }
    NABLA_LAZY static bool eval_on_device(Attributes, const Tensor& upstream, const Tensor& logits,
                                          const Tensor& labels, const Tensor& count, const Tensor&,
                                          const Tensor& of_logits);

    /// The label's entry is minus the sum of the others, since subtracting 1 from its probability could cancel.
    NABLA_LAZY static Var formula(Attributes, const Var& upstream, const Var& logits, const Var& labels,
                                  const Var& count, const Var&) {
        const Index rows = shape_of(logits)[0], classes = shape_of(logits)[1];
        const DType exact = classes <= Index{1} << 24 ? DType::F32 : DType::I64; // shaders compare only floats
        const Tensor column = value_of(labels).reshape(rows, 1).on(device_of(logits)).dtype(exact);
        const Tensor is_label = column.eq(Tensor::arange(0, classes, exact).on(device_of(logits)));
        const Tensor is_counted = column.gt(-1);
        const Tensor divisor = where(value_of(count).gt(0), value_of(count), 1);
        const Index samples = shape_of(count).numel();
        Var scale = upstream / (shape_of(count).rank() == 0 ? divisor : divisor.flatten().on(device_of(logits)));
        if (samples > 1) scale = scale.reshape(samples, 1).broadcast_to({samples, rows / samples}).reshape(rows, 1);
        const Var others = where(is_label, 0, where(is_counted, logits, 0).softmax());
        return where(is_counted, where(is_label, 0 - others.sum(1, true), others) * scale, 0);
    }
};
NABLA_PRIMITIVE(CrossEntropyBackward);

/// The mean loss of the rows of a matrix of logits. The `labels` and their `count` come from CheckLabels. The second
/// output has two numbers for each row, from which the backward kernel gets its softmax in one pass. Under `vmap`
/// the rows of all samples follow each other, and there is a count and a loss for each sample.
struct CrossEntropy : Nonlinear<3, Keep::Inputs> {
    static constexpr const char* name = "cross_entropy";
    static constexpr int constant_inputs = 2;
    static constexpr int outputs = 2;
    static constexpr int constant_outputs = 1;

    NABLA_LAZY static std::array<Spec, 2> infer(Attributes, const Tensor& logits, const Tensor&, const Tensor& count) {
        const DType dtype = float_type(body(logits).dtype);
        return {Spec(shape_of(count).numel(), dtype), Spec({shape_of(logits)[0], 2}, dtype)};
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& logits, const Tensor& labels, const Tensor& count,
                                const Tensor& loss, const Tensor& normalizers) {
        const Tensor losses = uninitialized(shape_of(logits)[0], body(loss).dtype);
        for_labelled_rows(logits, labels, normalizers, [&](const auto& rows, auto type, Index begin, Index end) {
            costly_call<CrossEntropyKernel, decltype(type)>(rows, elements<decltype(type)>(losses), begin, end);
        });
        Tensor scaled;
        for (Index sample = 0; sample < shape_of(loss).numel(); ++sample) {
            const Index counted = elements<Index>(count)[sample];
            if (write_mean(loss, losses, counted, 1, sample)) continue;
            if (!scaled.defined()) scaled = losses * 0x1p-64;
            write_mean(loss, scaled, counted, 0x1p64, sample);
        }
    }
    NABLA_LAZY static bool eval_on_device(Attributes, const Tensor& logits, const Tensor& labels, const Tensor& count,
                                          const Tensor& loss, const Tensor&);

    NABLA_LAZY static Var gradient(Attributes, Step& step) {
        return apply<CrossEntropyBackward>({}, step.upstream, step.take_input(0), step.constant_input(1),
                                           step.constant_input(2), step.saved_output(1));
    }
};
NABLA_PRIMITIVE(CrossEntropy);

NABLA_LAZY int class_axis(const Shape& scores) {
    if (scores.rank() == 0) fail<ShapeError>("the logits must be (N, C, ...) or (C)");
    return scores.rank() > 1 ? 1 : 0;
}

NABLA_LAZY void require_labels(const Shape& labels, const Shape& rows) {
    if (labels != rows) fail<ShapeError>("the labels must have shape ", rows, ", one class for each row");
}

template <class X>
X cross_entropy_of(const X& logits, const X& labels) {
    const Call call("cross_entropy", logits, labels);
    const Shape& shape = shape_of(logits);
    const int axis = class_axis(shape);
    if (shape_of(labels) == shape && is_float(body(labels).dtype))
        return 0 - elementwise<op::Weighted, X>(labels, logits.log_softmax(axis)).sum(axis).mean();
    require_labels(shape_of(labels), shape.without(axis));

    const auto [numbers, count] = apply<CheckLabels>({shape[axis], LabelKind::Class}, labels);
    const X rows = shape.rank() == 2 ? logits
                                     : logits.permute(all_axes(shape.rank()).without(axis).inserted(-1, axis))
                                           .reshape(shape_of(labels).numel(), shape[axis]);
    return std::move(apply<CrossEntropy>({}, rows, numbers, count)[0]);
}
NABLA_COMPILED_ONCE(Tensor cross_entropy_of(const Tensor&, const Tensor&));
NABLA_COMPILED_ONCE(Var cross_entropy_of(const Var&, const Var&));

struct MeanSquaredError : Nonlinear<2, Keep::Inputs> {
    static constexpr const char* name = "mse_loss";

    NABLA_LAZY static Spec infer(Attributes, const Tensor& x, const Tensor& targets) {
        require_paired(shape_of(x), shape_of(targets));
        return {1, float_type(promote(body(x).dtype, body(targets).dtype))};
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& x, const Tensor& targets, const Tensor& loss) {
        const auto errors = [&] { return cast(x, body(loss).dtype) - cast(targets, body(loss).dtype); };
        const Tensor squares = errors().square();
        const Index count = shape_of(squares).numel();
        // A square can overflow although the mean does not. On the smaller scale it cannot, for any number of terms.
        if (!write_mean(loss, squares, count)) write_mean(loss, (errors() * 0x1p-32).square(), count, 0x1p64);
    }
    NABLA_LAZY static bool eval_on_device(Attributes, const Tensor& x, const Tensor& targets, const Tensor& loss);

    NABLA_LAZY static void gradient(Attributes, Step& step) {
        Var errors = step.take_input(0).dtype(step.output_dtype());
        errors = std::move(errors) - step.input(1).dtype(step.output_dtype());
        const double factor = 2 / static_cast<double>(shape_of(errors).numel());
        errors = std::move(errors) * (std::move(step.upstream) * factor);
        if (step.needs(1)) step.give(1, -errors);
        if (step.needs(0)) step.give(0, std::move(errors));
    }
};
NABLA_PRIMITIVE(MeanSquaredError);

template <class X>
X bce_with_logits_of(const X& logits, const X& targets) {
    const Call call("bce_with_logits", logits, targets);
    require_paired(shape_of(logits), shape_of(targets));
    const DType dtype = float_type(promote(body(logits).dtype, body(targets).dtype));
    return elementwise<op::Bce, X>(logits.dtype(dtype), targets.dtype(dtype)).mean();
}
NABLA_COMPILED_ONCE(Tensor bce_with_logits_of(const Tensor&, const Tensor&));
NABLA_COMPILED_ONCE(Var bce_with_logits_of(const Var&, const Var&));

} // namespace detail

namespace nn {

/// For logits (N, C, ...) or (C). The labels are class numbers, without the axis C, of which -100 is skipped as in
/// PyTorch; or they are probabilities, in the shape of the logits.
template <class X, class Labels>
[[nodiscard]] detail::Joint<X, Labels> cross_entropy(const X& logits, const Labels& labels) {
    return detail::cross_entropy_of<detail::Joint<X, Labels>>(logits, labels);
}

/// The mean squared difference.
template <class X, class Targets>
[[nodiscard]] detail::Joint<X, Targets> mse_loss(const X& x, const Targets& targets) {
    return detail::apply<detail::MeanSquaredError>({}, x, targets);
}

/// The binary cross-entropy between sigmoid(logits) and the targets, which are probabilities.
template <class X, class Targets>
[[nodiscard]] detail::Joint<X, Targets> bce_with_logits(const X& logits, const Targets& targets) {
    return detail::bce_with_logits_of<detail::Joint<X, Targets>>(logits, targets);
}

} // namespace nn
} // namespace nabla
