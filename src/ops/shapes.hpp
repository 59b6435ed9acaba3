// The same elements in another shape or order. These change strides, and copy only where a reshape must.
#pragma once

#include "../autodiff/backward.hpp"

namespace nabla {
namespace detail {

/// Finds strides that show the elements of `x`, in order, in the shape `target`. That is possible unless an axis of
/// the target would have to cross from one evenly spaced run of elements to another.
inline bool find_strides(const Body& x, const Shape& target, Strides& strides) {
    strides = contiguous_strides(target);
    if (x.contiguous) return true;
    int source = x.shape.rank();
    Index stride = 1;
    Index left = 1; // of the current run
    for (int axis = target.rank() - 1; axis >= 0; --axis) {
        const Index extent = target[axis];
        while (left % extent != 0) {
            if (x.shape[--source] == 1) continue;
            if (left == 1) stride = x.strides[source];
            else if (x.strides[source] != stride * left) return false;
            left *= x.shape[source];
        }
        strides = strides.with(axis, stride);
        stride *= extent;
        left /= extent;
    }
    return true;
}

NABLA_LAZY NABLA_NOINLINE Tensor reshaped(const Tensor& x, const Shape& target) {
    if (shape_of(x) == target) return x;
    Strides strides;
    if (find_strides(body(x), target, strides)) return view(x, target, strides);
    return view(copy_of(x, body(x).dtype), target, contiguous_strides(target));
}

NABLA_NOINLINE inline Tensor permuted(const Tensor& x, const Axes& order) {
    Dims extents;
    Strides strides;
    for (const Index axis : order) {
        extents.push_back(shape_of(x)[axis]);
        strides.push_back(body(x).strides[axis]);
    }
    return view(x, extents, strides);
}

inline Axes inverse_order(const Axes& order) {
    Axes inverse = order;
    for (int axis = 0; axis < order.rank(); ++axis) inverse = inverse.with(order[axis], axis);
    return inverse;
}

NABLA_NOINLINE inline Axes all_axes(int rank) {
    Axes axes;
    for (int axis = 0; axis < rank; ++axis) axes.push_back(axis);
    return axes;
}

/// The axes as bits. None may be named twice.
NABLA_NOINLINE inline unsigned axis_set(const Axes& axes, int rank) {
    unsigned set = 0;
    for (const Index axis : axes) {
        const unsigned member = 1U << resolve_axis_or_scalar(axis, rank);
        if (set & member) fail<ShapeError>("axis ", axis, " is named twice in ", axes);
        set |= member;
    }
    return set;
}

/// Whether an operation along `axis` is given a tensor of rank 0, which it then treats as one of shape (1).
template <class X>
bool is_scalar_along(const X& x, Axis axis) {
    return shape_of(x).rank() == 0 && resolve_axis_or_scalar(axis, 0) == 0;
}

template <class X>
X record_reshape(const char* name, const X& x, const Shape& target) {
    const auto rule = [](auto& step) { step.give(0, step.upstream.reshape(step.input_shape(0))); };
    return record(name, Keep::Nothing, reshaped(value_of(x), target), rule, x);
}

template <class Self>
Self Operations<Self>::reshape(const Dims& extents) const {
    const Call call("reshape", self());
    const Index count = shape_of(self()).numel();
    Dims target = extents;
    if (const Index* const open = std::find(extents.begin(), extents.end(), -1); open != extents.end()) {
        if (std::count(open, extents.end(), -1) > 1) fail<ShapeError>("only one extent of ", extents, " may be -1");
        const Index known = Shape(extents.with(open - extents.begin(), 1)).numel();
        if (known == 0) fail<ShapeError>("the -1 in ", extents, " could be anything, since another extent is 0");
        target = extents.with(open - extents.begin(), count / known);
    }
    const Shape shape = target;
    if (shape.numel() != count) fail<ShapeError>(count, " elements do not make shape ", extents);
    return record_reshape("reshape", self(), shape);
}

template <class Self>
Self Operations<Self>::flatten(Axis start, Axis end) const {
    const Call call("flatten", self());
    const Shape shape = shape_of(self()).padded(std::max(shape_of(self()).rank(), 1));
    const int first = resolve_axis(start, shape.rank());
    const int last = resolve_axis(end, shape.rank());
    if (first > last) fail<ShapeError>("the start, axis ", start.value, ", comes after the end, axis ", end.value);
    Dims target;
    for (int axis = 0; axis < shape.rank(); ++axis) {
        if (axis == first) target.push_back(extent_of(shape, first, last + 1));
        else if (axis < first || axis > last) target.push_back(shape[axis]);
    }
    return record_reshape("flatten", self(), target);
}

template <class Self>
Self Operations<Self>::squeeze() const {
    const Call call("squeeze", self());
    Dims target;
    for (const Index extent : shape_of(self()))
        if (extent != 1) target.push_back(extent);
    return record_reshape("squeeze", self(), target);
}

template <class Self>
Self Operations<Self>::squeeze(Axis axis) const {
    const Call call("squeeze", self());
    const Shape& shape = shape_of(self());
    if (is_scalar_along(self(), axis) || shape[axis] != 1) return self();
    return record_reshape("squeeze", self(), shape.without(axis));
}

template <class Self>
Self Operations<Self>::unsqueeze(Axis axis) const {
    const Call call("unsqueeze", self());
    return record_reshape("unsqueeze", self(), shape_of(self()).inserted(axis, 1));
}

template <class Self>
Self Operations<Self>::transpose(Axis a, Axis b) const {
    const Call call("transpose", self());
    if (is_scalar_along(self(), a) && is_scalar_along(self(), b)) return self();
    const Body& x = body(self());
    const auto swapped = [&](const Dims& dims) { return dims.with(a, dims[b]).with(b, dims[a]); };
    const auto rule = [a, b](auto& step) { step.give(0, step.upstream.transpose(a, b)); };
    return record("transpose", Keep::Nothing, view(value_of(self()), swapped(x.shape), swapped(x.strides)), rule,
                  self());
}

template <class Self>
Self Operations<Self>::permute(const Axes& order) const {
    const Call call("permute", self());
    const int rank = shape_of(self()).rank();
    if (axis_set(order, rank) != (1U << rank) - 1) fail<ShapeError>("the order ", order, " must name every axis");
    const auto rule = [order](auto& step) { step.give(0, step.upstream.permute(inverse_order(order))); };
    return record("permute", Keep::Nothing, permuted(value_of(self()), order), rule, self());
}

template <class Self>
Self Operations<Self>::broadcast_to(const Shape& target) const {
    const Call call("broadcast_to", self());
    const Body& x = body(self());
    const auto rule = [](auto& step) { step.give(0, std::move(step.upstream)); };
    return record("broadcast_to", Keep::Nothing,
                  view(value_of(self()), target, detail::broadcast_strides(x.shape, x.strides, target)), rule, self());
}

template <class Self>
Self Operations<Self>::flip(Axis axis) const {
    const Call call("flip", self());
    if (is_scalar_along(self(), axis)) return self();
    const Body& x = body(self());
    const Index stride = x.strides[axis];
    const auto rule = [axis](auto& step) { step.give(0, step.upstream.flip(axis)); };
    return record("flip", Keep::Nothing,
                  view(value_of(self()), x.shape, x.strides.with(axis, -stride), (x.shape[axis] - 1) * stride), rule,
                  self());
}

} // namespace detail

/// Views of both in the shape that they broadcast to.
template <class A, class B>
[[nodiscard]] std::pair<detail::Joint<A>, detail::Joint<B>> broadcast_tensors(const A& a, const B& b) {
    const detail::Call call("broadcast_tensors", a, b);
    const Shape shape = broadcast_shape(detail::shape_of(a), detail::shape_of(b));
    return {a.broadcast_to(shape), b.broadcast_to(shape)};
}

} // namespace nabla
