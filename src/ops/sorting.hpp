// Sorting, and searching in what is sorted. NaN is the greatest, and equal elements keep their order.
#pragma once

#include "../kernels/reduce/sort.hpp"
#include "conversion.hpp"
#include "indexing.hpp"

namespace nabla::detail {

/// The positions of the elements that a sort would put in these places.
struct SortPositions : Discrete<1> {
    static constexpr const char* name = "sort_positions";
    struct Attributes {
        Index axis;
        Places places;
        Attribute<bool> descending;
    };

    NABLA_LAZY static Spec infer(Attributes a, const Tensor& x) {
        return {shape_of(x).with(a.axis, a.places.last - a.places.first), DType::I64};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& x, const Tensor& y) {
        if (shape_of(y).numel() == 0) return;
        const Tensor rows = x.transpose(a.axis, -1).contiguous(), target = y.transpose(a.axis, -1);
        const Tensor positions = body(target).contiguous ? target : uninitialized(shape_of(target), DType::I64);
        const Shape& shape = shape_of(rows);
        with_compute_type(compute_type(body(x).dtype), [&](auto type) {
            order_rows<decltype(type)>(view_of(rows), elements<Index>(positions), shape.numel() / shape[-1], shape[-1],
                                       a.places, a.descending);
        });
        if (!body(target).contiguous) overwrite(target, positions);
    }
};
NABLA_PRIMITIVE(SortPositions);

template <class Self>
Tensor ReductionMethods<Self>::argsort(Axis axis, Flag descending) const {
    const Call call("argsort", self());
    if (is_scalar_along(self(), axis)) return filled({}, 0, DType::I64, device_of(self()));
    return apply<SortPositions>({axis, {0, shape_of(self())[axis]}, descending.value}, self());
}

/// The values are gathered by their positions, which gives them their gradient.
template <class X>
Sorted<X> picked_along(const char* name, const X& x, const Tensor& indices, Axis axis) {
    if (is_scalar_along(x, axis)) return {x, indices};
    return {apply_as<Gather>(name, {resolve_axis(axis, shape_of(x).rank())}, x, indices), indices};
}

template <class Self>
Sorted<Self> ReductionMethods<Self>::sort(Axis axis, Flag descending) const {
    const Call call("sort", self());
    return picked_along("sort", self(), argsort(axis, descending), axis);
}

template <class Self>
Sorted<Self> ReductionMethods<Self>::topk(Integer k, Axis axis, Flag largest) const {
    const Call call("topk", self());
    const bool is_scalar = is_scalar_along(self(), axis);
    if (k < 0 || k > (is_scalar ? 1 : shape_of(self())[axis]))
        fail<ShapeError>("axis ", axis.value, " does not have ", k.value, " elements");
    return picked_along("topk", self(),
                        is_scalar ? argsort() : apply<SortPositions>({axis, {0, k}, largest.value}, self()), axis);
}

struct SearchSorted : Discrete<2> {
    static constexpr const char* name = "searchsorted";
    struct Attributes {
        Attribute<bool> right;
    };

    NABLA_LAZY static Spec infer(Attributes, const Tensor& sorted, const Tensor& values) {
        const Shape &rows = shape_of(sorted), &shape = shape_of(values);
        if (rows.rank() == 0) fail<ShapeError>("the sorted sequence needs an axis");
        if (rows.rank() > 1 && (shape.rank() == 0 || rows.without(-1) != shape.without(-1)))
            fail<ShapeError>("several sorted rows and their values must agree in all axes but the last");
        return {shape, DType::I64};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& sorted, const Tensor& values, const Tensor& y) {
        const DType own = compute_type(body(sorted).dtype);
        const DType dtype = own == compute_type(body(values).dtype) ? own : DType::F64;
        const Tensor rows = dense(sorted, dtype), sought = dense(values, dtype);
        const Index count = shape_of(y).numel(), length = shape_of(rows)[-1];
        const Index per_row = shape_of(rows).rank() == 1 ? count : shape_of(y)[-1];
        Index* const points = elements<Index>(y);
        with_compute_type(dtype, [&](auto type) {
            const auto *const first = elements<decltype(type)>(rows), *const value = elements<decltype(type)>(sought);
            parallel_ranges(count, 64, [&](Index begin, Index end) {
                for (Index i = begin, row = begin / per_row; i < end; ++row)
                    for (const Index stop = std::min(end, (row + 1) * per_row); i < stop; ++i)
                        points[i] = insertion_point(first + row * length, length, value[i], a.right);
            });
        });
    }
};
NABLA_PRIMITIVE(SearchSorted);

template <class Self>
template <class Values>
For<Tensor, Self, Values> ReductionMethods<Self>::searchsorted(const Values& values, Flag right) const {
    const Call call("searchsorted", self(), values);
    if constexpr (is_number<Values>) {
        // Among floats a number is rounded as they were, so that 0.1 finds the F32 that stands for it.
        const DType own = body(self()).dtype, exact = is_float(Scalar(values).dtype()) ? DType::F64 : DType::I64;
        return searchsorted(Tensor::full({}, values, is_float(own) ? own : exact), right);
    } else {
        return apply<SearchSorted>({right.value}, self(), values);
    }
}

} // namespace nabla::detail
