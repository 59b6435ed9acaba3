// Norms, variances and standard deviations: sums of squares, which need care not to overflow, underflow or cancel.
#pragma once

#include "conversion.hpp"
#include "math.hpp"
#include "sums.hpp"

namespace nabla::detail {

/// Whether all of these floats are positive, and far from both ends of their range. 0 counts only if `zero_is_safe`.
NABLA_LAZY bool are_moderate(const Tensor& x, bool zero_is_safe) {
    return with_float_type(body(x).dtype, [&](auto type) {
        using Limits = std::numeric_limits<decltype(type)>;
        constexpr auto margin = Limits::epsilon() * Limits::epsilon();
        const auto* const first = elements<decltype(type)>(x);
        return std::all_of(first, first + shape_of(x).numel(), [&](auto value) {
            if (!is_finite_number(value)) return false;
            return value == 0 ? zero_is_safe : value >= Limits::min() / margin && value <= Limits::max() * margin;
        });
    });
}

/// The attributes of a norm, a variance or a standard deviation. Each is a sum of squares over a divisor.
struct SpreadForm {
    ReducedAxes axes;
    Attribute<double> correction; ///< taken off the count of elements to give a spread's divisor
    Attribute<bool> is_centred;   ///< the mean comes off the elements first; false for a norm
    Attribute<bool> takes_root;

    double divisor(const Reduction& reduction) const {
        return is_centred ? std::max(static_cast<double>(reduction.count()) - correction, 0.0) : 1;
    }

    template <class X>
    X from_sums(X sums, const Reduction& reduction) const {
        sums = std::move(sums) / divisor(reduction);
        return takes_root ? std::move(sums).sqrt() : std::move(sums);
    }
};

/// A change of units for the elements of each result, after which their sums and squares stay in range. The unit is 1
/// unless they are huge or tiny. For a spread, the second output is the middle of their range: moving that to 0 keeps
/// digits from cancelling when their mean is taken off.
struct Rescaling : Discrete<1> {
    static constexpr const char* name = "rescaling";
    static constexpr int outputs = 2;
    static constexpr bool evals_anywhere = true;
    using Attributes = SpreadForm;

    NABLA_LAZY static std::array<Spec, 2> infer(const SpreadForm& form, const Tensor& x) {
        const Spec each = reduced_spec(x, form.axes.keeping(), real_type(body(x).dtype));
        return {each, form.is_centred ? each : Spec()};
    }

    NABLA_LAZY static void eval(const SpreadForm& form, const Tensor& x, const Tensor& unit, const Tensor& middle) {
        const Reduction reduction(shape_of(x), form.axes.keeping());
        const DType real = body(unit).dtype;
        const Tensor highest = reduce_as<MaxReducer>(x, reduction, real, real);
        const Tensor lowest = reduce_as<MinReducer>(x, reduction, real, real);
        if (form.is_centred) map_into<op::Add>(middle, highest * 0.5, lowest * 0.5);
        const Tensor reach =
            form.is_centred ? (highest - middle).maximum(middle - lowest) : highest.maximum(0 - lowest);
        const Tensor finite = with_float_type(real, [&](auto type) {
            return reach.clamp(std::numeric_limits<decltype(type)>::min(), std::numeric_limits<decltype(type)>::max());
        });
        map_into<op::Where>(unit, reach.eq(0), 1, finite / finite.clamp(0x1p-30, 0x1p30));
    }
};
NABLA_PRIMITIVE(Rescaling);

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

/// The sums of squared deviations, in the two or three passes that most data need. Undefined for the rest.
NABLA_LAZY Tensor quick_deviation_sums(const Tensor& x, const Reduction& reduction) {
    const DType real = real_type(body(x).dtype);
    const Tensor packed = needs_chunks(x, reduction) ? x : dense(x, real);
    const Tensor means = means_of(packed, reduction.keeping());
    const auto of_chunk = [&](const Tensor& values, const Chunk& chunk) {
        Tensor part = uninitialized(chunk.reduction.output(), real);
        reduce_with(deviation_kernel, reduce_kernel<SumReducer>, dense(values, real), chunk.reduction, part,
                    dense(chunk.of(means), real));
        return part;
    };
    Tensor sums = by_chunks(packed, reduction, real, reduce_kernel<SumReducer>, of_chunk);
    if (!are_moderate(sums, false)) return {};
    if (needs_no_correction(means, sums, reduction.count())) return sums;
    // The deviations add up to the error of the mean. Its share comes off, unless that would cancel digits.
    const Tensor error = reduce_mapped<SumReducer>(packed, reduction, real, [&](Tensor&& values, const Chunk& chunk) {
        return std::move(values) - chunk.of(means);
    });
    const Tensor share = error / reduction.count() * error;
    return are_moderate(sums - share * 4, false) ? sums - share : Tensor();
}

/// A norm or a spread of data at any scale, in the `real_type` of `x`.
NABLA_LAZY Tensor rescaled_spread(const SpreadForm& form, const Tensor& x, const Reduction& reduction) {
    const DType real = real_type(body(x).dtype);
    const std::array<Tensor, 2> rescaling = apply<Rescaling>(form, x);
    Tensor means;
    const auto rescaled = [&](Tensor values, const Chunk& chunk) {
        if (form.is_centred) values = std::move(values) - chunk.of(rescaling[1]);
        values = std::move(values) / chunk.of(rescaling[0]);
        if (means.defined()) values = std::move(values) - chunk.of(means);
        return values;
    };
    if (form.is_centred) means = reduce_mapped<SumReducer>(x, reduction.keeping(), real, rescaled) / reduction.count();
    const Tensor unit = reshaped(rescaling[0], reduction.output());
    const Tensor result =
        form.from_sums(reduce_mapped<SquareSumReducer>(x, reduction, real, rescaled), reduction) * unit;
    return form.takes_root ? result : result * unit;
}

/// Passes on a root's gradient by `x`, which is taken to be 0 at the root's corner. Its own derivative there would come
/// out as 0 too, although that of norm^2 is 2I. The chain rule cannot find that value, so this makes it NaN.
struct UndefinedAtCorners : Nonlinear<3, Keep::Inputs> {
    static constexpr const char* name = "corner";
    static constexpr int constant_inputs = 1;
    using Attributes = ReducedAxes;

    NABLA_LAZY static Spec infer(ReducedAxes, const Tensor& gradient, const Tensor& /* x */,
                                 const Tensor& /* is_corner */) {
        return {gradient, shape_of(gradient), body(gradient).strides};
    }

    NABLA_LAZY static void gradient(ReducedAxes axes, Step& step) {
        if (step.needs(1)) {
            const Tensor is_asked = step.constant_input(2) * apply<AnyOver>(axes.keeping(), step.upstream);
            step.give(1, where(is_asked, quiet_nan<double>(), 0) * step.input(1));
        }
        if (step.needs(0)) step.give(0, std::move(step.upstream));
    }
};
NABLA_PRIMITIVE(UndefinedAtCorners);

/// The gradient of a norm or a spread by `x`, which is F32 or F64. The formula is right at any scale. The `eval` sees
/// from the forward pass's `output` that most data need no rescaling.
///
/// Both centre twice: the second time removes the rounding error of the first mean (Chan, Golub and LeVeque,
/// "Algorithms for computing the sample variance", 1983).
struct SpreadBackward : Fused<3> {
    static constexpr const char* name = "spread_backward";
    using Attributes = SpreadForm;

    NABLA_LAZY static bool has_kernel(const SpreadForm&, const Tensor& x, const Tensor&, const Tensor&) {
        return device_of(x).is_cpu();
    }

    NABLA_LAZY static Spec infer(const SpreadForm&, const Tensor& x, const Tensor&, const Tensor&) {
        return {shape_of(x), body(x).dtype};
    }

    NABLA_LAZY static void eval(const SpreadForm& form, const Tensor& x, const Tensor& output, const Tensor& upstream,
                                const Tensor& y) {
        if (!are_moderate(output, true)) return overwrite(y, value_of(formula(form, x, output, upstream)));
        const Reduction reduction(shape_of(x), form.axes);
        if (form.is_centred) {
            map_into<op::Sub>(y, x, means_of(x, reduction.keeping()));
            map_into<op::Sub>(y, y, means_of(y, reduction.keeping()));
        }
        const Tensor &terms = form.is_centred ? y : x, weights = reduction.lined_up(upstream);
        if (!form.takes_root) return map_into<op::Mul>(y, terms, weights * (2 / form.divisor(reduction)));
        const Tensor root = reduction.lined_up(output), is_zero = root.eq(0);
        map_into<op::Div>(y, terms, where(is_zero, 1, root));
        map_into<op::Mul>(y, y, where(is_zero, 0, weights / form.divisor(reduction)));
    }

    NABLA_LAZY static Var formula(const SpreadForm& form, const Var& x, const Var& /* output */, const Var& upstream) {
        const Reduction reduction(shape_of(x), form.axes);
        const ReducedAxes kept = form.axes.keeping();
        const auto [unit, middle] = apply<Rescaling>(form, x);
        Var terms = (form.is_centred ? x - middle : x) / unit;
        if (form.is_centred) {
            terms = terms - apply<MeanOver>(kept, terms);
            terms = terms - apply<MeanOver>(kept, value_of(terms));
        }
        const Var weights = reduction.lined_up(upstream);
        if (!form.takes_root) return std::move(terms) * (weights * (2 / form.divisor(reduction))) * unit;

        // The output may have overflowed, so the root is computed again in the new units.
        const Var sums = apply<SumOver>(kept, terms.square());
        const Tensor is_zero = sums.eq(0);
        const Var result = std::move(terms) / form.from_sums(where(is_zero, 1, sums), reduction) *
                           where(is_zero, 0, weights / form.divisor(reduction));
        // A corner whose weight is a constant 0, as under a mask, has no part in the loss.
        return apply<UndefinedAtCorners>(form.axes, result, x,
                                         weights.requires_grad() ? is_zero : is_zero * weights.ne(0));
    }
};
NABLA_PRIMITIVE(SpreadBackward);

/// Two primitives, so that a program with only norms has no code for deviations.
template <bool IsCentred>
struct Spreading : Nonlinear<1, Keep::Both> {
    static constexpr bool evals_anywhere = true;
    using Attributes = SpreadForm;

    static Spec infer(const SpreadForm& form, const Tensor& x) {
        return reduced_spec(x, form.axes, float_type(body(x).dtype));
    }

    static void eval(const SpreadForm& form, const Tensor& x, const Tensor& y) {
        by_chunks(x, Reduction(shape_of(x), form.axes), y, nullptr, [&](const Tensor& values, const Chunk& chunk) {
            const Reduction& part = chunk.reduction;
            Tensor sums;
            if (device_of(values).is_cpu()) {
                const DType real = real_type(body(values).dtype);
                if constexpr (IsCentred) sums = quick_deviation_sums(values, part);
                else if (sums = reduce_as<SquareSumReducer>(values, part, real, real); !are_moderate(sums, false))
                    sums = {};
            }
            return sums.defined() ? form.from_sums(std::move(sums), part) : rescaled_spread(form, values, part);
        });
    }

    static Var gradient(const SpreadForm& form, Step& step) {
        return apply<SpreadBackward>(form, step.input(0).dtype(step.output_dtype()), step.output(), step.upstream);
    }
};

struct NormOver : Spreading<false> {
    static constexpr const char* name = "norm";
};
NABLA_PRIMITIVE(NormOver);

struct SpreadOver : Spreading<true> {
    static constexpr const char* name = "variance";
};
NABLA_PRIMITIVE(SpreadOver);

template <class Self>
Self ReductionMethods<Self>::norm() const {
    return apply<NormOver>({{}, 0, false, true}, self());
}

template <class Self>
Self ReductionMethods<Self>::norm(const Axes& axes, Flag keep_dims) const {
    const Call call("norm", self());
    return apply<NormOver>({reduced_axes(shape_of(self()).rank(), axes, keep_dims), 0, false, true}, self());
}

template <class Self>
Self ReductionMethods<Self>::variance() const {
    return apply<SpreadOver>({{}, 0, true, false}, self());
}

template <class Self>
Self ReductionMethods<Self>::variance(const Axes& axes, Flag keep_dims, double correction) const {
    const Call call("variance", self());
    return apply<SpreadOver>({reduced_axes(shape_of(self()).rank(), axes, keep_dims), correction, true, false}, self());
}

template <class Self>
Self ReductionMethods<Self>::stddev() const {
    return apply_as<SpreadOver>("stddev", {{}, 0, true, true}, self());
}

template <class Self>
Self ReductionMethods<Self>::stddev(const Axes& axes, Flag keep_dims, double correction) const {
    const Call call("stddev", self());
    const ReducedAxes reduced = reduced_axes(shape_of(self()).rank(), axes, keep_dims);
    return apply_as<SpreadOver>("stddev", {reduced, correction, true, true}, self());
}

} // namespace nabla::detail
