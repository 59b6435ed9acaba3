// Values between known ones: quantiles, which lie between two sorted elements, and a table's linear interpolation.
#pragma once

#include "arithmetic.hpp"
#include "pieces.hpp"
#include "sorting.hpp"
#include "sums.hpp"

namespace nabla::detail {

/// The point at a `share` of the way from `a` to `b`, from 0 to below 1. Going along their difference is exact if they
/// are equal. Where that is not finite, a weighted mean neither overflows nor makes NaN of an infinite end.
template <class X>
X part_way(const X& a, const X& b, const X& share) {
    const X span = b - a;
    const Tensor is_finite = span.isfinite();
    return where(is_finite, a + share * where(is_finite, span, 0), a * (1 - share) + where(share.eq(0), 0, b) * share);
}

/// Where quantile `q` stands among sorted elements whose last position is `last`.
inline double quantile_place(double q, Index last) {
    if (is_not_a_number(q) || q < 0 || q > 1) fail<Error>("q must be from 0 to 1");
    return q * static_cast<double>(last);
}

/// The F64 `values` of each row in the dtype of the result, or NaN if the row has one.
template <class Rows, class X>
X as_quantiles(const Rows& rows, const X& values) {
    return where(value_of(rows).max(1, true).isnan(), quiet_nan<double>(), values).dtype(float_type(body(rows).dtype));
}

/// Only the one or two elements that it needs are selected from each row.
template <class X>
X quantile_over(const X& x, double q, const Reduction& reduction) {
    const double place = quantile_place(q, reduction.count() - 1), share = place - std::floor(place);
    if (reduction.count() == 0) return mean_over(x, reduction);
    const Index below = std::min(static_cast<Index>(place), reduction.count() - 1);
    const X rows = reduction.as_rows(x);
    const Tensor positions = apply<SortPositions>({1, {below, below + (share == 0 ? 1 : 2)}, false}, rows);
    const X ends = apply<Gather>({1}, rows, positions).f64();
    const X value = share == 0 || share == 0.5 ? ends.mean(1, true)
                                               : part_way<X>(ends.narrow(1, 0, 1), ends.narrow(1, 1, 1),
                                                             filled({}, share, DType::F64, device_of(x)));
    return as_quantiles(rows, value).reshape(reduction.output());
}

template <class Self>
Self ReductionMethods<Self>::quantile(double q) const {
    const Call call("quantile", self());
    return quantile_over(self(), q, Reduction(shape_of(self())));
}

template <class Self>
Self ReductionMethods<Self>::quantile(double q, const Axes& axes, Flag keep_dims) const {
    const Call call("quantile", self());
    return quantile_over(self(), q, Reduction(shape_of(self()), axes, keep_dims));
}

/// Checks each `q`, and gives the position at or before its place.
struct QuantilePositions : Discrete<1> {
    static constexpr const char* name = "quantile_positions";
    static constexpr bool checks_values = true;
    struct Attributes {
        Index last;
    };

    NABLA_LAZY static Spec infer(Attributes, const Tensor& q) { return {shape_of(q), DType::I64}; }

    NABLA_LAZY static void eval(Attributes a, const Tensor& q, const Tensor& y) {
        const Tensor levels = dense(q, DType::F64);
        for (Index i = 0; i < shape_of(q).numel(); ++i)
            elements<Index>(y)[i] = static_cast<Index>(quantile_place(elements<double>(levels)[i], a.last));
    }
};
NABLA_PRIMITIVE(QuantilePositions);

/// One sort serves every `q`.
template <class X, class Q>
Joint<X, Levels<Q>> quantiles_over(const X& x, const Q& q, const Reduction& reduction) {
    if constexpr (!is_array<Q>) {
        return quantiles_over(x, Tensor::from(std::data(q), q.size()), reduction);
    } else {
        if (shape_of(q).rank() > 1) fail<ShapeError>("q must be a number or a vector");
        const Index last = reduction.count() - 1, count = shape_of(q).numel();
        Shape shape = reduction.output();
        if (reduction.axes().form == ReducedAxes::Form::Single) shape = count;
        else if (shape_of(q).rank() == 1) shape = shape.inserted(0, count);
        const Q levels = q.flatten().f64().on(device_of(x));
        const Tensor below = apply<QuantilePositions>({last}, levels);
        if (last < 0) return mean_over(x, reduction).broadcast_to(shape).clone();
        const X rows = reduction.as_rows(x);
        const Tensor order = rows.argsort();
        const auto at = [&](const Tensor& places) { return rows.gather(order.take(places, 1), 1).f64(); };
        const auto values = part_way<Joint<X, Q>>(at(below), at((below + 1).minimum(last)), levels * last - below);
        return as_quantiles(rows, values).transpose().contiguous().reshape(shape);
    }
}

template <class Self>
template <class Q>
Joint<Self, Levels<Q>> ReductionMethods<Self>::quantile(const Q& q) const {
    Call call("quantile", self());
    if constexpr (is_array<Q>) call.add(q);
    return quantiles_over(self(), q, Reduction(shape_of(self())));
}

template <class Self>
template <class Q>
Joint<Self, Levels<Q>> ReductionMethods<Self>::quantile(const Q& q, const Axes& axes, Flag keep_dims) const {
    Call call("quantile", self());
    if constexpr (is_array<Q>) call.add(q);
    return quantiles_over(self(), q, Reduction(shape_of(self()), axes, keep_dims));
}

template <class Self>
Self ReductionMethods<Self>::median() const {
    const Call call("median", self());
    return quantile(0.5);
}

template <class Self>
Self ReductionMethods<Self>::median(const Axes& axes, Flag keep_dims) const {
    const Call call("median", self());
    return quantile(0.5, axes, keep_dims);
}

template <class Self>
template <class Knots, class Values>
Joint<Self, Knots, Values> ReductionMethods<Self>::interp(const Knots& knots, const Values& values) const {
    const Call call("interp", self(), knots, values);
    const Index count = shape_of(knots).numel();
    if (shape_of(knots).rank() != 1 || shape_of(values) != shape_of(knots) || count == 0)
        fail<ShapeError>("the knots and their values must be vectors of one length, and not empty");
    using X = Joint<Self, Knots, Values>;
    const X x = self().on(device_of(knots)).f64(), xs = knots.f64(), ys = values.f64();
    const Tensor next = xs.searchsorted(x, true), left = (next - 1).maximum(0), right = next.minimum(count - 1);
    const X start = xs.take(left), stop = xs.take(right);
    const Tensor scale = where((stop - start).isfinite(), 1, 0.5); // half of any width is finite
    const Tensor is_outside = where(x.isnan(), false, left.eq(right));
    const X share =
        where(is_outside, 0, x * scale - start * scale) / where(is_outside, 1, stop * scale - start * scale);
    return part_way(ys.take(left), ys.take(right), share)
        .dtype(float_type(promote(body(self()).dtype, promote(body(knots).dtype, body(values).dtype))));
}

} // namespace nabla::detail
