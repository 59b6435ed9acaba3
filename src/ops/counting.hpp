// How often values occur: distinct values, counts of whole numbers, and histograms.
#pragma once

#include "cumsum.hpp"
#include "pieces.hpp"
#include "search.hpp"
#include "sorting.hpp"

namespace nabla::detail {

/// The sum of the weights in each of `count` bins. `bins` has the number of each weight's bin.
template <class X>
X totals_by_bin(const Tensor& bins, const X& weights, Index count) {
    return filled(count, 0, compute_type(body(weights).dtype), common_device(bins, weights))
        .scatter_add(bins.flatten(), weights.flatten(), 0);
}

/// The weights that make those sums counts.
NABLA_LAZY Tensor unit_weights(const Tensor& bins) {
    return filled({}, 1, DType::I64, device_of(bins)).broadcast_to(shape_of(bins));
}

template <class Self>
template <class Weights>
Joint<Self, Weights> ReductionMethods<Self>::bincount(const Weights& weights, Integer min_length) const {
    const Call call("bincount", self(), weights);
    if (shape_of(weights) != shape_of(self())) fail<ShapeError>("the weights must have the shape of the numbers");
    if (min_length < 0) fail<ShapeError>("the least length, ", min_length.value, ", is negative");
    const Tensor& given = value_of(self());
    const Tensor numbers = body(given).dtype == DType::Bool ? given.dtype(DType::U8) : given;
    Index count = 0;
    if (shape_of(numbers).numel() > 0) {
        const double highest = numbers.max().item();
        if (!is_finite_number(highest) || numbers.min().item() < 0)
            fail<ShapeError>("the numbers must be finite, and none negative");
        count = std::min(convert<Index>(highest), max_index - 1) + 1;
    }
    // However many bins there are, one may get nearly all weights, and F32 would round the later ones away.
    const DType dtype = compute_type(body(weights).dtype);
    return totals_by_bin(numbers, is_float(dtype) ? weights.f64() : weights, std::max(count, min_length.value))
        .dtype(dtype);
}

template <class Self>
Tensor ReductionMethods<Self>::bincount(Integer min_length) const {
    const Call call("bincount", self());
    return value_of(self()).bincount(unit_weights(value_of(self())), min_length);
}

/// The distinct values of `x`. Only `with_inverse` is that member defined.
template <class X>
Unique<X> distinct(const X& x, bool with_inverse) {
    const X flat = x.flatten();
    const Index length = shape_of(flat).numel();
    const auto [values, order] = value_of(flat).sort();
    if (length == 0) return {flat, order, order.reshape(shape_of(x)), order};
    // For each sorted element, the number of its run of equal ones.
    const Tensor runs = values.narrow(0, 1, length - 1).ne(values.narrow(0, 0, length - 1)).cumsum(0).pad(0, 1, 0);
    const auto count = static_cast<Index>(runs.narrow(0, length - 1, 1).item()) + 1;
    const Tensor counts = totals_by_bin(runs, unit_weights(runs), count);
    const Tensor indices = order.take(counts.cumsum(0) - counts);
    return {flat.take(indices), indices,
            with_inverse ? totals_by_bin(order, runs, length).reshape(shape_of(x)) : Tensor(), counts};
}

template <class Self>
Self ReductionMethods<Self>::unique() const {
    const Call call("unique", self());
    return distinct(self(), false).values;
}

template <class Self>
Unique<Self> ReductionMethods<Self>::unique_all() const {
    const Call call("unique_all", self());
    return distinct(self(), true);
}

/// The edges of equal bins between two numbers. They are rounded step by step as NumPy's are, in the dtype of those
/// numbers, so that a value on an edge falls into the same bin.
struct BinEdges : Discrete<2> {
    static constexpr const char* name = "bin_edges";
    static constexpr bool checks_values = true;
    struct Attributes {
        Index bins;
    };

    NABLA_LAZY static Spec infer(Attributes a, const Tensor& lo, const Tensor&) {
        if (a.bins < 1 || a.bins > max_block_bytes) fail<ShapeError>("there cannot be ", a.bins, " bins");
        return {Shape(a.bins + 1), body(lo).dtype};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& lo, const Tensor& hi, const Tensor& y) {
        const double given[] = {lo.item(), hi.item()}, margin = given[0] == given[1] ? 0.5 : 0;
        if (!is_finite_number(given[0]) || !is_finite_number(given[1]))
            fail<Error>("the range is not finite; give a finite one to leave out NaN and infinities");
        if (given[0] > given[1]) fail<Error>("the range ends before it starts");
        const Tensor first = lo - margin, last = hi + margin;
        const double unit = is_finite_number((last - first).item()) ? 1 : 2; // half of any range is finite
        const Tensor step = (last / unit - first / unit) / a.bins;
        overwrite(y, (Tensor::arange(0, a.bins + 1, DType::I64) * step + first / unit) * unit);
        overwrite(y.narrow(0, a.bins, 1), last);
    }
};
NABLA_PRIMITIVE(BinEdges);

NABLA_LAZY Histogram<> histogram_between(const Tensor& x, Index bins, const Tensor& lo, const Tensor& hi) {
    const Tensor edges = apply<BinEdges>({bins}, lo, hi).dtype(real_type(body(x).dtype)).on(device_of(x));
    const Tensor values = x.flatten();
    // The bins count from 1 here, and 0 takes what is outside. The last one includes its right edge.
    const Tensor numbers =
        where(values.le(edges.narrow(0, bins, 1)), edges.narrow(0, 0, bins).searchsorted(values, true), 0);
    return {totals_by_bin(numbers, unit_weights(numbers), bins + 1).narrow(0, 1, bins), edges};
}

template <class Self>
Histogram<> ReductionMethods<Self>::histogram(Integer bins, double lo, double hi) const {
    const Call call("histogram", self());
    return histogram_between(value_of(self()), bins, Tensor::full({}, lo, DType::F64),
                             Tensor::full({}, hi, DType::F64));
}

template <class Self>
Histogram<> ReductionMethods<Self>::histogram(Integer bins) const {
    const Call call("histogram", self());
    const Tensor& x = value_of(self());
    if (shape_of(x).numel() == 0) return histogram(bins, 0, 1);
    const DType real = real_type(body(x).dtype);
    return histogram_between(x, bins, x.min().dtype(real), x.max().dtype(real));
}

} // namespace nabla::detail
