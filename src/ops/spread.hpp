// Norms, variances and standard deviations: sums of squares, which need care not to overflow, underflow or cancel.
#pragma once

#include "conversion.hpp"
#include "math.hpp"
#include "sums.hpp"

namespace nabla::detail {

/// Whether all of these floats are positive, and far from both ends of their range. 0 counts only if `zero_is_safe`.
NABLA_LAZY bool are_moderate(const Tensor& x, bool zero_is_safe) {
    if (!device_of(x).is_cpu()) return false; // finding out would mean waiting for the device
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

/// The corrected two-pass algorithm (Chan, Golub and LeVeque, "Algorithms for computing the sample variance", 1983):
/// the second centring removes the rounding error of the first mean.
template <class X>
X centred(const X& x, const Reduction& reduction) {
    X deviations = x - mean_over(x, reduction.keeping());
    deviations -= mean_over(value_of(deviations), reduction.keeping());
    return deviations;
}

/// A change of units for the elements of each result, after which their sums and squares stay in range. For a spread
/// it also moves the middle of their range to 0, so that no digits cancel when their mean is taken off.
template <class T = Tensor>
struct Rescaling {
    T middle; ///< undefined for a norm
    T unit;   ///< 1 unless the elements are huge or tiny

    Rescaling(const T& x, const Reduction& reduction, bool is_centred) {
        const DType real = real_type(body(x).dtype);
        const T highest = reduce_as<MaxReducer>(x, reduction.keeping(), real, real);
        const T lowest = reduce_as<MinReducer>(x, reduction.keeping(), real, real);
        if (is_centred) middle = highest * 0.5 + lowest * 0.5;
        const T reach = is_centred ? (highest - middle).maximum(middle - lowest) : highest.maximum(0 - lowest);
        const T finite = with_float_type(real, [&](auto type) {
            return reach.clamp(std::numeric_limits<decltype(type)>::min(), std::numeric_limits<decltype(type)>::max());
        });
        unit = where(reach.eq(0), 1, finite / finite.clamp(0x1p-30, 0x1p30));
    }

    template <class X>
    X apply(X values, const Chunk& chunk) const {
        if (middle.defined()) values = std::move(values) - chunk.of(middle);
        return std::move(values) / chunk.of(unit);
    }
};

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

/// `gradient` is that of a root by `x`, and is taken to be 0 at the root's corner. Its own derivative there would
/// come out as 0 too, although that of norm^2 is 2I. The chain rule cannot find that value, so this makes it NaN.
template <class X>
X undefined_at_corners(const X& gradient, const X& x, const Tensor& is_corner, const Reduction& reduction) {
    const auto rule = [is_corner, reduction](auto& step) {
        if (step.needs(0)) {
            const Tensor is_asked = is_corner * any_over(value_of(step.upstream), reduction.keeping());
            step.give(0, where(is_asked, quiet_nan<double>(), 0) * step.input(0));
        }
        if (step.needs(1)) step.give(1, std::move(step.upstream));
    };
    return record("corner", Keep::First, value_of(gradient), rule, x, gradient);
}

/// The sum of the squares of the elements, or if `IsCentred` of their deviations from the mean, over a divisor; or
/// the root of that.
template <bool IsCentred>
class MeanSquare {
public:
    MeanSquare(const Reduction& reduction, double divisor, bool root)
        : reduction_(reduction), divisor_(divisor), root_(root) {}

    template <class X>
    X record_of(const char* name, const X& x) const {
        const auto of_chunk = [&](const Tensor& values, const Chunk& chunk) { return of(values, chunk.reduction); };
        const auto rule = [square = *this](auto& step) {
            const auto input = step.input(0);
            step.give(0, square.gradient(input.dtype(real_type(input.dtype())), step.output(), step.upstream));
        };
        return record(name, Keep::Both,
                      by_chunks(value_of(x), reduction_, float_type(body(x).dtype), nullptr, of_chunk), rule, x);
    }

private:
    template <class T>
    T from_sums(T sums) const {
        sums = std::move(sums) / divisor_;
        return root_ ? std::move(sums).sqrt() : std::move(sums);
    }

    template <class T>
    T of(const T& x, const Reduction& reduction) const {
        if (T sums = device_of(x).is_cpu() ? quick_sums(x, reduction) : T(); sums.defined())
            return from_sums(std::move(sums));

        const DType real = real_type(body(x).dtype);
        const Rescaling<T> rescaling(x, reduction, IsCentred);
        const auto rescaled = [&](T values, const Chunk& chunk) { return rescaling.apply(std::move(values), chunk); };
        T result;
        if constexpr (IsCentred) {
            const T means = reduce_mapped<SumReducer>(x, reduction.keeping(), real, rescaled) / reduction.count();
            result = reduce_mapped<SquareSumReducer>(x, reduction, real, [&](T values, const Chunk& chunk) {
                return rescaled(std::move(values), chunk) - chunk.of(means);
            });
        } else {
            result = reduce_mapped<SquareSumReducer>(x, reduction, real, rescaled);
        }
        const T unit = reshaped(rescaling.unit, reduction.output());
        result = from_sums(std::move(result)) * unit;
        return root_ ? result : result * unit;
    }

    /// Most data need only one pass for a norm and two or three for a spread. Undefined for the rest.
    template <class T>
    static T quick_sums(const T& x, const Reduction& reduction) {
        const DType real = real_type(body(x).dtype);
        if constexpr (IsCentred) {
            const T packed = needs_chunks(x, reduction) ? x : dense(x, real);
            const T means = means_of(packed, reduction.keeping());
            const auto of_chunk = [&](const T& values, const Chunk& chunk) {
                return reduce_with(deviation_kernel, reduce_kernel<SumReducer>, dense(values, real), chunk.reduction,
                                   real, dense(chunk.of(means), real));
            };
            T sums = by_chunks(packed, reduction, real, reduce_kernel<SumReducer>, of_chunk);
            if (!are_moderate(sums, false)) return {};
            if (needs_no_correction(means, sums, reduction.count())) return sums;
            // The deviations add up to the error of the mean. Its share comes off, unless that would cancel digits.
            const T error = reduce_mapped<SumReducer>(packed, reduction, real, [&](T&& values, const Chunk& chunk) {
                return std::move(values) - chunk.of(means);
            });
            const T share = error / reduction.count() * error;
            return are_moderate(sums - share * 4, false) ? sums - share : T();
        } else {
            const T sums = reduce_as<SquareSumReducer>(x, reduction, real, real);
            return are_moderate(sums, false) ? sums : T();
        }
    }

    template <class X>
    X gradient(const X& x, const X& output, const X& upstream) const {
        X terms = x;
        Tensor unit;
        if (!are_moderate(value_of(output), true)) {
            const Rescaling<> rescaling(value_of(x), reduction_, IsCentred);
            terms = rescaling.apply(x, {reduction_});
            unit = rescaling.unit;
        }
        if constexpr (IsCentred) terms = centred(terms, reduction_);
        const X weights = reduction_.lined_up(upstream);
        if (!root_) {
            terms = std::move(terms) * (weights * (2 / divisor_));
            return unit.defined() ? std::move(terms) * unit : terms;
        }

        // The output may have overflowed, so in other units the root is computed again.
        const X size = unit.defined() ? sum_over(terms.square(), reduction_.keeping()) : reduction_.lined_up(output);
        const Tensor is_zero = size.eq(0);
        const X nonzero = where(is_zero, 1, size);
        X result =
            std::move(terms) / (unit.defined() ? from_sums(nonzero) : nonzero) * where(is_zero, 0, weights / divisor_);
        if (!is_recording) return result;
        // A corner whose weight is a constant 0, as under a mask, has no part in the loss.
        return undefined_at_corners(result, x, weights.requires_grad() ? is_zero : is_zero * weights.ne(0), reduction_);
    }

    Reduction reduction_;
    double divisor_;
    bool root_;
};

template <class X>
X norm_over(const X& x, const Reduction& reduction) {
    return MeanSquare<false>(reduction, 1, true).record_of("norm", x);
}

template <class X>
X spread_over(const X& x, const Reduction& reduction, double correction, bool root) {
    const double divisor = std::max(static_cast<double>(reduction.count()) - correction, 0.0);
    return MeanSquare<true>(reduction, divisor, root).record_of(root ? "stddev" : "variance", x);
}

NABLA_REDUCTION(Self, norm)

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

} // namespace nabla::detail
