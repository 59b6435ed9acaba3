// Elements picked by a tensor of indices. Gathering and scattering are each other's gradients.
#pragma once

#include "../kernels/map/indexing.hpp"
#include "shapes.hpp"

namespace nabla::detail {

/// The same numbers as contiguous I64 on the CPU, which nobody can change behind our back.
NABLA_LAZY Tensor whole_numbers(const Tensor& indices) {
    NABLA_ON_DEVICE((indices), whole_numbers(on_host(indices)));
    const Body& given = body(indices);
    if (given.dtype == DType::Bool) fail<DTypeError>("indices cannot be Bool; where() selects by a mask");
    if (is_float(given.dtype)) {
        const Tensor wide = dense(indices, DType::F64);
        for (Index i = 0; i < given.shape.numel(); ++i)
            if (const double value = elements<double>(wide)[i]; value != std::floor(value))
                fail<DTypeError>("indices must be whole numbers, and the one at position ", i, " is not");
    }
    return given.borrowed ? copy_of(indices, DType::I64) : dense(indices, DType::I64);
}

/// Indices along `axis` of `shape`, checked and counted from the front.
NABLA_LAZY Tensor resolve_indices(const Tensor& indices, const Shape& shape, int axis) {
    if (is_known_below(indices, shape[axis])) return dense(indices, DType::I64);
    Tensor result = whole_numbers(indices);
    const Index count = shape_of(result).numel();
    const auto is_plain = [extent = shape[axis]](Index index) { return index >= 0 && index < extent; };
    if (std::all_of(elements<Index>(result), elements<Index>(result) + count, is_plain)) return result;
    result = copy_of(result, DType::I64);
    for (Index* index = elements<Index>(result); index != elements<Index>(result) + count; ++index)
        *index = resolve_index(*index, shape, axis);
    return result;
}

/// Runs a kernel of kernels/map/indexing.hpp.
inline void run_indexed(void (*kernel)(const IndexedArrays&), const Tensor& plain, const Tensor& indices,
                        const Tensor& indexed, int axis) {
    const Body& x = body(indexed);
    const Strides others = x.strides.with(axis, 0);
    kernel({shape_of(indices), view_of(plain), view_of(indices), {x.data, x.dtype, others.begin()}, x.strides[axis]});
}

/// Adds to `total`, which nobody else may see, and is F32, F64 or I64.
NABLA_LAZY void scatter_into(const Tensor& total, const Tensor& indices, const Tensor& values, int axis) {
    NABLA_ON_DEVICE((total, indices, values), gpu::scatter_into(total, indices, values, axis));
    const DType dtype = body(total).dtype;
    // Many values may land on one element, and cannot be summed in blocks.
    if (dtype == DType::F32 && shape_of(indices)[axis] > 4096 && shape_of(indices).numel() >= shape_of(total).numel()) {
        const Tensor wide = copy_of(total, DType::F64);
        scatter_into(wide, indices, values, axis);
        return overwrite(total, wide);
    }
    run_indexed(with_compute_type(dtype, [](auto type) { return &scatter_add_elements<decltype(type)>; }),
                cast(values, dtype), indices, total, axis);
}

template <class X>
X gathered(const char* name, const X& x, const Tensor& indices, int axis);

template <class Base, class Values>
Joint<Base, Values> scattered(const Base& base, const Tensor& indices, const Values& values, int axis) {
    const DType dtype = arithmetic_type(promote(body(base).dtype, body(values).dtype));
    const Tensor total = copy_of(placed(value_of(base), common_device(base, values)), compute_type(dtype));
    scatter_into(total, indices, value_of(values), axis);
    const auto rule = [indices, axis](auto& step) {
        if (step.needs(0)) step.give(0, step.upstream);
        if (step.needs(1)) step.give(1, gathered("gather", step.upstream, indices, axis));
    };
    return record("scatter_add", Keep::Nothing, cast(total, dtype), rule, base, values);
}

/// Gives `gradient`, which has the shape of `indices`, to those elements of the node's input.
template <class S>
void give_scattered(S& step, const Var& gradient, const Tensor& indices, int axis) {
    if (!is_recording) return scatter_into(step.total_so_far(0), indices, value_of(gradient), axis);
    step.give(0, scattered(filled(step.input_shape(0), 0, body(gradient).dtype, device_of(gradient)), indices, gradient,
                           axis));
}

NABLA_LAZY Tensor gather_values(const Tensor& x, const Tensor& indices, int axis) {
    NABLA_ON_DEVICE((x, indices), gpu::gather(x, indices, axis));
    Tensor result = uninitialized(shape_of(indices), body(x).dtype);
    run_indexed(gather_elements<>, result, indices, x, axis);
    return may_hold_other_bytes(x) ? copy_of(result, DType::Bool) : result;
}

template <class X>
X gathered(const char* name, const X& x, const Tensor& indices, int axis) {
    Tensor result = gather_values(value_of(x), indices, axis);
    const auto rule = [indices, axis](auto& step) { give_scattered(step, step.upstream, indices, axis); };
    return record(name, Keep::Nothing, std::move(result), rule, x);
}

/// PyTorch's rule for gather and scatter. `except` is the indexed axis, or -1.
inline void require_within(const Shape& indices, const Shape& shape, int except) {
    if (indices.rank() != shape.rank())
        fail<ShapeError>("the indices must have rank ", shape.rank(), "; take() needs no such match");
    for (int axis = 0; axis < shape.rank(); ++axis)
        if (axis != except && indices[axis] > shape[axis])
            fail<ShapeError>("the indices are longer than ", shape, " along axis ", axis);
}

template <class Self>
template <class Indices>
For<Self, Indices> Operations<Self>::gather(const Indices& indices, Axis axis) const {
    const Call call("gather", self(), indices, axis);
    if (is_scalar_along(self(), axis)) return unsqueeze(0).gather(indices, 0);
    if (shape_of(indices).rank() == 0 && shape_of(self()).rank() == 1) return take(indices, axis);
    const Shape& shape = shape_of(self());
    const int along = resolve_axis(axis, shape.rank());
    require_within(shape_of(indices), shape, along);
    return gathered("gather", self(), resolve_indices(value_of(indices), shape, along), along);
}

template <class Self>
template <class Indices>
For<Self, Indices> Operations<Self>::take(const Indices& indices, Axis axis) const {
    const Call call("take", self(), indices, axis);
    if (is_scalar_along(self(), axis)) return unsqueeze(0).take(indices, 0);
    const Shape& shape = shape_of(self());
    const int along = resolve_axis(axis, shape.rank());
    const Shape& picks = shape_of(indices);
    Dims target = shape.without(along);
    for (int i = 0; i < picks.rank(); ++i) target = target.inserted(along + i, picks[i]);

    // A gather whose indices repeat along every other axis.
    Strides strides;
    for (int i = 0; i < shape.rank(); ++i) strides.push_back(i == along ? 1 : 0);
    const Tensor positions = placed(resolve_indices(value_of(indices), shape, along), device_of(self()));
    const Tensor repeated = view(positions, shape.with(along, picks.numel()), strides);
    const Self taken = gathered("take", self(), repeated, along);
    return picks.rank() == 1 ? taken : taken.reshape(target);
}

template <class Self>
template <class Indices, class Values>
For<Joint<Self, Values>, Indices> Operations<Self>::scatter_add(const Indices& indices, const Values& values,
                                                                Axis axis) const {
    const Call call("scatter_add", self(), indices, values, axis);
    if (is_scalar_along(self(), axis)) return unsqueeze(0).scatter_add(indices, values, 0).squeeze(0);
    if (shape_of(self()).rank() == 1) {
        if (shape_of(indices).rank() == 0) return scatter_add(indices.unsqueeze(0), values, axis);
        if (shape_of(values).rank() == 0) return scatter_add(indices, values.unsqueeze(0), axis);
    }
    const Shape& shape = shape_of(self());
    const Shape& picks = shape_of(indices);
    const int along = resolve_axis(axis, shape.rank());
    require_within(picks, shape, along);
    require_within(picks, shape_of(values), -1);
    Values used = values;
    for (int i = 0; i < picks.rank(); ++i)
        if (picks[i] < shape_of(used)[i]) used = used.narrow(i, 0, picks[i]);
    return scattered(self(), resolve_indices(value_of(indices), shape, along), used, along);
}

template <class Self>
Tensor Operations<Self>::one_hot(Integer classes, DType dtype) const {
    const Call call("one_hot", self());
    NABLA_ON_DEVICE((self()), gpu::one_hot(value_of(self()), classes, dtype));
    const Tensor labels = whole_numbers(value_of(self()));
    const Index count = shape_of(labels).numel();
    const Index* const label = elements<Index>(labels);
    for (Index i = 0; i < count; ++i)
        if (label[i] < 0 || label[i] >= classes)
            fail<ShapeError>("class ", label[i], " is out of range for ", classes.value, " classes");
    Tensor result = Tensor::zeros(shape_of(labels).inserted(-1, classes), dtype);
    for (Index i = 0; i < count; ++i)
        store_number(elements<char>(result) + (i * classes + label[i]) * size_of(dtype), dtype, 1);
    return result;
}

} // namespace nabla::detail
