// Extremes, where they stand, and sorting. NaN counts as the extreme in both directions, and sorts as the greatest.
#pragma once

#include "../kernels/reduce/locate.hpp"
#include "conversion.hpp"
#include "indexing.hpp"
#include "sums.hpp"

namespace nabla::detail {

inline void require_elements(Index count) {
    if (count == 0) fail<ShapeError>("an empty axis has no largest or smallest element");
}

/// `first_extreme` for a dtype that has no kernel. F64 holds all of its values, so a short stretch of the axis is
/// converted at a time, and no widened copy of the tensor is made.
template <class Reducer>
void locate_in_stretches(const Tensor& x, int axis, const Tensor& positions) {
    constexpr Index capacity = is_compact ? 16 : 256;
    const Body& from = body(x);
    const Index length = from.shape[axis], stride = from.strides[axis], size = size_of(from.dtype);
    const TileCopy read = tile_reader(DType::F64, from.dtype);
    const Body& to = body(positions);
    parallel_ranges(shape_of(positions).numel(), length, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
            char* const line = from.data + strided_offset(i, shape_of(positions), from.strides) * size;
            double values[capacity], best = 0;
            Index position = 0;
            for (Index first = 0; first < length; first += capacity) {
                const Index count = std::min(capacity, length - first);
                read({reinterpret_cast<char*>(values), 0, 1}, {line + first * stride * size, 0, stride}, 1, count);
                for (Index k = 0; k < count; ++k) {
                    if (first + k > 0 && !is_more_extreme<Reducer>(values[k], best)) continue;
                    best = values[k];
                    position = first + k;
                }
            }
            store_number(to.data + i * size_of(to.dtype), to.dtype, position);
        }
    });
}

/// The position of the first extreme along `axis`, which stays with extent 1.
template <class Reducer>
Tensor first_extreme(const Tensor& x, int axis, DType dtype = DType::I64) {
    const Shape& shape = shape_of(x);
    require_elements(shape[axis]);
    NABLA_ON_DEVICE((x), cast(gpu::first_extreme<Reducer>(x, axis), dtype));
    const DType stored = body(x).dtype;
    const bool has_kernel = stored == compute_type(stored);
    const Tensor positions = uninitialized(shape.with(axis, 1), has_kernel ? DType::I64 : dtype);
    if (!has_kernel) {
        locate_in_stretches<Reducer>(x, axis, positions);
    } else if (shape.numel() > 0) {
        with_compute_type(stored, [&](auto type) {
            locate_extremes<Reducer>(elements<decltype(type)>(dense(x, stored)), elements<Index>(positions),
                                     split_at(shape, axis, axis + 1));
        });
    }
    return cast(positions, dtype);
}

/// Zeros in the shape of `x`, but for `upstream` at the first extreme of each reduction.
template <class Reducer, class X>
X at_extremes(const Tensor& x, const X& upstream, const Reduction& reduction) {
    const Tensor rows = reduction.as_rows(x);
    const Tensor positions = first_extreme<Reducer>(rows, 1);
    const Tensor zeros = filled(shape_of(rows), 0, body(upstream).dtype, device_of(x));
    return reduction.from_rows(apply<ScatterAdd>({1}, zeros, upstream.reshape(shape_of(positions)), positions));
}

template <class Reducer, class X>
X extreme_over(const char* name, const X& x, const Reduction& reduction) {
    require_elements(reduction.count());
    const auto rule = [reduction](auto& step) {
        step.give(0, at_extremes<Reducer>(step.input(0).value(), step.upstream, reduction));
    };
    const DType dtype = body(x).dtype;
    return record(name, Keep::Inputs,
                  reduce_as<Reducer>(value_of(x), reduction, compute_type(dtype), arithmetic_type(dtype)), rule, x);
}

template <class X>
X max_over(const X& x, const Reduction& reduction) {
    return extreme_over<MaxReducer>("max", x, reduction);
}

template <class X>
X min_over(const X& x, const Reduction& reduction) {
    return extreme_over<MinReducer>("min", x, reduction);
}

NABLA_REDUCTION(Self, max)
NABLA_REDUCTION(Self, min)

template <class Self>
template <class Upstream>
Joint<Self, Upstream> Operations<Self>::max_axis_backward(const Upstream& upstream, Axis axis) const {
    const Call call("max_axis_backward", self(), upstream, axis);
    const Reduction reduction(shape_of(self()), axis.value, false);
    if (shape_of(upstream) != reduction.output() && shape_of(upstream) != reduction.keeping().output())
        fail<ShapeError>("the upstream gradient must have the shape of the maxima, ", reduction.output());
    // A step function of this tensor, so its gradient there is zero.
    const Upstream result = at_extremes<MaxReducer>(value_of(self()), upstream, reduction);
    const auto rule = [](auto& step) {
        if (step.needs(0)) step.give(0, decltype(step.upstream)(step.upstream.zeros_like()));
        if (step.needs(1)) step.give(1, std::move(step.upstream));
    };
    return record("max_axis_backward", Keep::Nothing, value_of(result), rule, self(), result);
}

template <class Reducer>
Tensor position_of_extreme(const Tensor& x, Axis axis, DType dtype) {
    if (is_scalar_along(x, axis)) return position_of_extreme<Reducer>(reshaped(x, 1), 0, dtype);
    const Shape& shape = shape_of(x);
    const int along = resolve_axis(axis, shape.rank());
    if (!holds_whole_numbers(dtype, 0, shape[along] - 1))
        fail<DTypeError>(dtype, " cannot hold every position of an axis of ", shape[along],
                         "; pass DType::I64 after the axis");
    return reshaped(first_extreme<Reducer>(x, along, dtype), shape.without(along));
}

template <class Self>
Tensor Operations<Self>::argmax(Axis axis, DType dtype) const {
    const Call call("argmax", self());
    return position_of_extreme<MaxReducer>(value_of(self()), axis, dtype);
}

template <class Self>
Tensor Operations<Self>::argmin(Axis axis, DType dtype) const {
    const Call call("argmin", self());
    return position_of_extreme<MinReducer>(value_of(self()), axis, dtype);
}

/// The first `kept` in sorted order. The values are gathered by their positions, which gives them their gradient.
template <class X>
Sorted<X> sorted(const char* name, const X& x, Axis axis, Index kept, bool descending) {
    NABLA_THROUGH_CPU((x), [&](const X& a) { return sorted(name, a, axis, kept, descending); });
    if (is_scalar_along(x, axis)) return {x, Tensor::zeros({}, DType::I64)};
    const Tensor rows = value_of(x).transpose(axis, -1).contiguous();
    const Shape& shape = shape_of(rows);
    const Tensor positions = uninitialized(shape.with(-1, kept), DType::I64);
    if (shape_of(positions).numel() > 0)
        with_compute_type(compute_type(body(rows).dtype), [&](auto type) {
            sorted_positions<decltype(type)>(view_of(rows), elements<Index>(positions), shape.numel() / shape[-1],
                                             shape[-1], kept, descending);
        });
    const Tensor indices = positions.transpose(axis, -1).contiguous();
    return {apply_as<Gather>(name, {resolve_axis(axis, shape.rank())}, x, indices), indices};
}

template <class Self>
Sorted<Self> Operations<Self>::sort(Axis axis, Flag descending) const {
    const Call call("sort", self());
    return sorted("sort", self(), axis, is_scalar_along(self(), axis) ? 1 : shape_of(self())[axis], descending);
}

template <class Self>
Sorted<Self> Operations<Self>::topk(Integer k, Axis axis) const {
    const Call call("topk", self());
    if (k < 0 || k > (is_scalar_along(self(), axis) ? 1 : shape_of(self())[axis]))
        fail<ShapeError>("axis ", axis.value, " does not have ", k.value, " elements");
    return sorted("topk", self(), axis, k, true);
}

} // namespace nabla::detail
