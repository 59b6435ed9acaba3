// The same elements in another shape or order. These change strides, and copy only where a reshape must.
#pragma once

#include "define.hpp"

namespace nabla {
namespace detail {

/// Finds strides that show the elements of `x`, in order, in the shape `target`. That is possible unless an axis of
/// the target would have to cross from one evenly spaced run of elements to another.
NABLA_NOINLINE inline bool find_strides(const Body& x, const Shape& target, Strides& strides) {
    strides = contiguous_strides(target);
    if (x.contiguous) return true;
    int source = x.shape.rank();
    Index stride = 1;
    Index left = 1; // of the current run
    for (int axis = target.rank() - 1; axis >= 0; --axis) {
        const Index extent = target.begin()[axis];
        while (left % extent != 0) {
            if (x.shape.begin()[--source] == 1) continue;
            if (left == 1) stride = x.strides.begin()[source];
            else if (x.strides.begin()[source] != stride * left) return false;
            left *= x.shape.begin()[source];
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

NABLA_NOINLINE inline Dims reordered(const Dims& dims, const Axes& order) {
    Dims result;
    for (const Index axis : order) result.push_back(dims[axis]);
    return result;
}

NABLA_LAZY NABLA_NOINLINE Tensor permuted(const Tensor& x, const Axes& order) {
    return view(x, reordered(shape_of(x), order), reordered(body(x).strides, order));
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

struct Reshape : Linear<1> {
    static constexpr const char* name = "reshape";
    static constexpr bool evals_anywhere = true;
    using Attributes = Dims; ///< the extents, of which one may be -1

    /// The shape that `extents` stand for, if there are `count` elements.
    NABLA_LAZY NABLA_INLINE static Shape resolved(const Dims& extents, Index count) {
        int open = -1;
        for (int axis = 0; axis < extents.rank(); ++axis)
            if (extents.begin()[axis] == -1 && std::exchange(open, axis) >= 0)
                fail<ShapeError>("only one extent of ", extents, " may be -1");
        Shape shape = open < 0 ? extents : extents.with(open, 1);
        if (open >= 0 && shape.numel() == 0)
            fail<ShapeError>("the -1 in ", extents, " could be anything, since another extent is 0");
        if (open >= 0) shape = extents.with(open, count / shape.numel());
        if (shape.numel() != count) fail<ShapeError>(count, " elements do not make shape ", extents);
        return shape;
    }

    NABLA_LAZY static Spec infer(const Dims& extents, const Tensor& x) {
        const Shape shape = resolved(extents, shape_of(x).numel());
        Strides strides;
        return find_strides(body(x), shape, strides) ? Spec(x, shape, strides) : Spec(shape, body(x).dtype);
    }

    /// For when no strides will do.
    NABLA_LAZY static void eval(const Dims&, const Tensor& x, const Tensor& y) {
        fill_from(view(y, shape_of(x), contiguous_strides(shape_of(x))), x);
    }

    NABLA_LAZY static Var gradient(const Dims&, Step& step) { return step.upstream.reshape(step.input_shape(0)); }
};
NABLA_PRIMITIVE(Reshape);

template <class Self>
Self ShapeMethods<Self>::reshape(const Dims& extents) const {
    return apply<Reshape>(extents, self());
}

template <class Self>
Self ShapeMethods<Self>::flatten(Axis start, Axis end) const {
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
    return apply_as<Reshape>("flatten", target, self());
}

template <class Self>
Self ShapeMethods<Self>::unflatten(Axis axis, const Dims& extents) const {
    const Call call("unflatten", self());
    const Shape& shape = shape_of(self());
    int along = resolve_axis(axis, shape.rank());
    if (extents.rank() == 0) fail<ShapeError>("there must be at least one extent");
    // The axis alone settles a -1, even where another axis is empty.
    const Shape parts = Reshape::resolved(extents, shape[along]);
    Dims target = shape.without(along);
    for (const Index extent : parts) target = target.inserted(along++, extent);
    return apply_as<Reshape>("unflatten", target, self());
}

template <class Self>
Self ShapeMethods<Self>::squeeze() const {
    const Call call("squeeze", self());
    Dims target;
    for (const Index extent : shape_of(self()))
        if (extent != 1) target.push_back(extent);
    return apply_as<Reshape>("squeeze", target, self());
}

template <class Self>
Self ShapeMethods<Self>::squeeze(Axis axis) const {
    const Call call("squeeze", self());
    const Shape& shape = shape_of(self());
    if (is_scalar_along(self(), axis) || shape[axis] != 1) return self();
    return apply_as<Reshape>("squeeze", shape.without(axis), self());
}

template <class Self>
Self ShapeMethods<Self>::unsqueeze(Axis axis) const {
    const Call call("unsqueeze", self());
    return apply_as<Reshape>("unsqueeze", shape_of(self()).inserted(axis, 1), self());
}

struct Transpose : Linear<1> {
    static constexpr const char* name = "transpose";
    struct Attributes {
        Index first, second;
    };

    NABLA_LAZY static Spec infer(Attributes a, const Tensor& x) {
        const Body& b = body(x);
        const int first = resolve_axis_or_scalar(a.first, b.shape.rank());
        const int second = resolve_axis_or_scalar(a.second, b.shape.rank());
        Spec result(x, b.shape, b.strides);
        swap_axes(result.shape, first, second);
        swap_axes(result.strides, first, second);
        return result;
    }
    NABLA_LAZY static Var gradient(Attributes a, Step& step) { return step.upstream.transpose(a.first, a.second); }
};
NABLA_PRIMITIVE(Transpose);

template <class Self>
Self ShapeMethods<Self>::transpose(Axis a, Axis b) const {
    return apply<Transpose>({a, b}, self());
}

struct Permute : Linear<1> {
    static constexpr const char* name = "permute";
    using Attributes = Axes;

    NABLA_LAZY static Spec infer(const Axes& order, const Tensor& x) {
        const int rank = shape_of(x).rank();
        if (axis_set(order, rank) != (1U << rank) - 1) fail<ShapeError>("the order ", order, " must name every axis");
        return {x, reordered(shape_of(x), order), reordered(body(x).strides, order)};
    }
    NABLA_LAZY static Var gradient(const Axes& order, Step& step) {
        return step.upstream.permute(inverse_order(order));
    }
};
NABLA_PRIMITIVE(Permute);

template <class Self>
Self ShapeMethods<Self>::permute(const Axes& order) const {
    return apply<Permute>(order, self());
}

template <class Self>
Self ShapeMethods<Self>::movedim(Axis source, Axis destination) const {
    const Call call("movedim", self());
    const int rank = shape_of(self()).rank();
    const int from = resolve_axis_or_scalar(source, rank), to = resolve_axis_or_scalar(destination, rank);
    return apply_as<Permute>("movedim", rank == 0 ? Axes() : all_axes(rank).without(from).inserted(to, from), self());
}

struct BroadcastTo : Linear<1> {
    static constexpr const char* name = "broadcast_to";
    using Attributes = Shape;

    NABLA_LAZY static Spec infer(const Shape& target, const Tensor& x) {
        return {x, target, broadcast_strides(shape_of(x), body(x).strides, target)};
    }
    /// `Step::give` sums it back to the input's shape.
    NABLA_LAZY static Var gradient(const Shape&, Step& step) { return std::move(step.upstream); }
};
NABLA_PRIMITIVE(BroadcastTo);

template <class Self>
Self ShapeMethods<Self>::broadcast_to(const Shape& target) const {
    return apply<BroadcastTo>(target, self());
}

struct Flip : Linear<1> {
    static constexpr const char* name = "flip";
    struct Attributes {
        Index axis;
    };

    NABLA_LAZY static Spec infer(Attributes a, const Tensor& x) {
        const Body& b = body(x);
        if (is_scalar_along(x, a.axis)) return {x, b.shape, b.strides};
        const Index stride = b.strides[a.axis];
        return {x, b.shape, b.strides.with(a.axis, -stride), (b.shape[a.axis] - 1) * stride};
    }
    NABLA_LAZY static Var gradient(Attributes a, Step& step) { return step.upstream.flip(a.axis); }
};
NABLA_PRIMITIVE(Flip);

template <class Self>
Self ShapeMethods<Self>::flip(Axis axis) const {
    return apply<Flip>({axis}, self());
}

template <class Self>
template <class Integers, IfIntegers<Integers>>
Self ShapeMethods<Self>::flip(const Integers& axes) const {
    const Call call("flip", self());
    Axes named;
    for (const Axis axis : axes) named.push_back(axis);
    axis_set(named, shape_of(self()).rank());
    Self result = self();
    for (const Index axis : named) result = result.flip(axis);
    return result;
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
