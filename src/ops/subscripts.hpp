// `x(...)`, `x[...]` and `x.set(...)`, by NumPy's rules. Integers, slices and new axes describe a Region, and all index
// tensors and masks together become one tensor of positions in it.
#pragma once

#include "masks.hpp"
#include "operators.hpp"

namespace nabla {
namespace detail {

inline bool is_mask(const Subscript& item) { return item.array && body(*item.array).dtype == DType::Bool; }

/// How many axes of the tensor an index stands for. An ellipsis takes what the others leave.
inline int axes_named_by(const Subscript& item) {
    if (item.kind == Subscript::Kind::NewAxis || item.kind == Subscript::Kind::Ellipsis) return 0;
    return is_mask(item) ? shape_of(*item.array).rank() : 1;
}

/// The tensor among the subscripts, if there is just one. Else null.
inline const Tensor* lone_array(const Subscripts& subscripts) {
    const Tensor* array = nullptr;
    for (const Subscript& item : subscripts)
        if (item.array && std::exchange(array, item.array)) return nullptr;
    return array;
}

/// The positions of a slice along one axis.
struct SlicedAxis {
    Index start, step, count;
};

/// Bounds are clamped, as in Python.
NABLA_LAZY SlicedAxis resolve_slice(const Slice& slice, Index extent) {
    const Index step = slice.step.is_given ? std::max(slice.step.value, -max_index) : 1;
    if (step == 0) fail<ShapeError>("the step of a Slice cannot be 0");
    const bool rises = step > 0;
    const Index low = rises ? 0 : -1, high = low + extent;
    const auto bound = [&](Slice::Bound at, Index open) {
        return at.is_given ? std::clamp<Index>(at.value < 0 ? at.value + extent : at.value, low, high) : open;
    };
    const Index start = bound(slice.start, rises ? low : high), stop = bound(slice.stop, rises ? high : low);
    const Index count = divide_up(std::max<Index>(rises ? stop - start : start - stop, 0), rises ? step : -step);
    return {count > 0 ? start : 0, count > 1 ? step : 1, count};
}

/// Checks the subscripts, and adds their tensors to the call.
NABLA_LAZY NABLA_NOINLINE Region region_of(Call& call, const Shape& shape, const Subscripts& subscripts) {
    using Kind = Subscript::Kind;
    int named = 0, ellipses = 0;
    for (const Subscript& item : subscripts) {
        if (item.array) call.add(*item.array);
        named += axes_named_by(item);
        ellipses += item.kind == Kind::Ellipsis ? 1 : 0;
    }
    if (ellipses > 1) fail<ShapeError>("there can be only one ellipsis");
    if (named > shape.rank()) fail<ShapeError>("there are too many indices: they need a tensor of rank ", named);

    Region region;
    const auto add_axis = [&](Index axis, Index step, Index extent) {
        region.axes.push_back(axis);
        region.steps.push_back(step);
        region.extents.push_back(extent);
    };
    const auto slice_next = [&](const Slice& slice) {
        const int axis = region.starts.rank();
        const SlicedAxis sliced = resolve_slice(slice, shape[axis]);
        region.starts.push_back(sliced.start);
        add_axis(axis, sliced.step, sliced.count);
    };
    Axes picked;
    int groups = 0; // of neighbouring integers and tensors
    bool follows_pick = false;
    for (const Subscript& item : subscripts) {
        const bool picks = item.kind == Kind::Position || item.kind == Kind::Array;
        // What the tensors choose takes their place among the axes. If they stand in several places, it comes first.
        if (picks && !follows_pick) region.first = ++groups == 1 ? region.axes.rank() : 0;
        follows_pick = picks;
        const int axis = region.starts.rank();
        if (item.kind == Kind::Position) region.starts.push_back(resolve_index(item.position, shape, axis));
        if (item.kind == Kind::Range) slice_next(*item.range);
        if (item.kind == Kind::NewAxis) add_axis(0, 0, 1);
        for (int i = named; item.kind == Kind::Ellipsis && i < shape.rank(); ++i) slice_next(Slice());
        for (int i = 0; item.array && i < axes_named_by(item); ++i) {
            if (is_mask(item) && shape_of(*item.array)[i] != shape[axis + i])
                fail<ShapeError>("a mask of shape ", shape_of(*item.array), " does not match the tensor along axis ",
                                 axis + i);
            picked.push_back(axis + i);
            region.starts.push_back(0);
        }
    }
    while (region.starts.rank() < shape.rank()) slice_next(Slice());
    for (const Index axis : picked) {
        const Index place = region.first + region.picked++;
        region.axes = region.axes.inserted(place, axis);
        region.steps = region.steps.inserted(place, 1);
        region.extents = region.extents.inserted(place, shape[axis]);
    }
    return region;
}

/// What the index tensors and masks among the subscripts choose. Without any, `positions` is undefined.
struct Choice {
    Tensor positions;
    Shape shape; ///< as the user sees it, with the axes of the index tensors where the primitives have one
};

NABLA_LAZY NABLA_NOINLINE Choice choice_of(const Region& region, const Tensor& x, const Subscripts& subscripts) {
    // A kernel can be left to check a lone index tensor, if it runs at all, and would name the right axis in its error.
    const auto positions_along = [&](Index place, const Tensor& indices) {
        const int axis = static_cast<int>(region.axes[place]);
        const bool is_left = lone_array(subscripts) && axis == place && Shape(region.extents).numel() > 0;
        return is_left ? kernel_indices(indices, x, axis) : resolve_indices(indices, x, axis);
    };
    Tensor total;
    Index place = region.first;
    for (const Subscript& item : subscripts) {
        if (!item.array) continue;
        const Index span = is_mask(item) ? shape_of(*item.array).numel() : region.extents[place];
        Tensor own = is_mask(item) ? flat_nonzero(item.array->on(device_of(x))) : positions_along(place, *item.array);
        place += axes_named_by(item);
        if (Dims common; total.defined() && !broadcast_extents(shape_of(total), shape_of(own), common))
            fail<ShapeError>("indices of shapes ", shape_of(total), " and ", shape_of(own), " do not broadcast");
        total = total.defined() ? std::move(total).mul(span).add(std::move(own)) : std::move(own);
    }
    if (!total.defined()) return {{}, region.extents};
    const Shape shape = region.replacing(region.extents, shape_of(total));
    const int rank = region.extents.rank() - static_cast<int>(region.picked) + 1;
    return {along_axis(total, static_cast<int>(region.first), rank), shape};
}

template <class X>
X subscripted(const char* name, const X& x, const Subscripts& subscripts) {
    Call call(name, x);
    const Region region = region_of(call, shape_of(x), subscripts);
    const Choice choice = choice_of(region, value_of(x), subscripts);
    X chosen = apply_as<Pick>(name, region, x, choice.positions);
    return shape_of(chosen) == choice.shape ? std::move(chosen) : chosen.reshape(choice.shape);
}

// NOLINTBEGIN(*-const-return-type)
template <class Self>
const Self IndexMethods<Self>::operator[](Integer index) const {
    const Call call("operator[]", self());
    return apply_as<Extract>("operator[]", {Part::Kind::Position, 0, resolve_index(index, shape_of(self()), 0)},
                             self());
}

template <class Self>
const Self IndexMethods<Self>::operator[](const MixedSubscripts& subscripts) const {
    return subscripted("operator[]", self(), subscripts);
}

template <class Self>
template <class... Xs, Require<(sizeof...(Xs) > 0) && (is_subscript<Xs> && ...)>>
const Self IndexMethods<Self>::operator()(const Xs&... subscripts) const {
    return subscripted("operator()", self(), Subscripts(subscripts...));
}
// NOLINTEND(*-const-return-type)

template <class Self>
Index IndexMethods<Self>::row_count() const {
    const Call call("range-for", self());
    return shape_of(self())[0];
}

/// Replaces `target` by a value that differs from it where the subscripts say. The old one gives its memory to the new
/// one if it can, and stays as it was if there is an error.
template <class X>
void write_part(X& target, const Subscripts& subscripts, X values) {
    Call call("set", target);
    // In `x.set({i}, x[j])` the values share the buffer, and it is cheaper to copy them than all of it.
    if (values.defined() && !body(values).is_placeholder && &owner_of(value_of(values)) == &owner_of(value_of(target)))
        values = values.clone();
    call.add(values);
    const Region region = region_of(call, shape_of(target), subscripts);

    // One value under a mask needs no positions, so then no shape depends on what the mask holds.
    const Tensor* const mask = lone_array(subscripts);
    if (mask && body(*mask).dtype == DType::Bool && shape_of(values).numel() == 1) {
        Dims extents = shape_of(*mask);
        while (region.first + extents.rank() < region.extents.rank()) extents.push_back(1);
        const Tensor lined_up = mask->reshape(extents);
        const X value = values.reshape(Dims()).dtype(body(target).dtype);
        if (subscripts.size() == 1) {
            target = where(lined_up, value, std::move(target));
        } else {
            const X part = where(lined_up, value, apply<Pick>(region, target, Tensor()));
            target = apply_in_place<Put>("set", region, std::move(target), part, Tensor());
        }
        return;
    }

    const Choice choice = choice_of(region, value_of(target), subscripts);
    X source = values;
    while (shape_of(source).rank() > choice.shape.rank() && shape_of(source)[0] == 1) source = source.squeeze(0);
    if (!fits_into(shape_of(source), choice.shape))
        fail<ShapeError>("values of shape ", shape_of(values), " do not broadcast to the part that is written, ",
                         choice.shape);
    if (const Shape flat = region.shape_for(choice.positions); flat != choice.shape)
        source = source.broadcast_to(choice.shape).reshape(flat);
    target = apply_in_place<Put>("set", region, std::move(target), source, choice.positions);
}

/// A number in the dtype of the tensor that `set` writes it to.
template <class X>
Tensor number_for(const X& target, Scalar value) {
    const Call call("set", target);
    return Tensor::full({}, value, body(target).dtype);
}

} // namespace detail

template <class>
void Tensor::set(const detail::Subscripts& subscripts, Tensor values) & {
    detail::note_write(*this);
    detail::write_part(*this, subscripts, std::move(values));
}

template <class>
void Tensor::set(const detail::MixedSubscripts& subscripts, Scalar value) & {
    detail::note_write(*this);
    detail::write_part(*this, subscripts, detail::number_for(*this, value));
}

template <class>
void Var::set(const detail::Subscripts& subscripts, Var values) & {
    using namespace detail;
    Operand source; // only its place on the tape counts here, since `write_part` checks its shape
    source.node = values.node_;
    const auto is_leaf_written = [&] {
        const Call call("set", *this, values);
        if (is_recording && values.requires_grad() && !is_float(body(*this).dtype))
            fail<DTypeError>("the values would lose their gradient in ", body(*this).dtype, "; detach() them");
        return writes_leaf<true>(*this, source);
    };
    if (!is_leaf_written()) return write_part(*this, subscripts, std::move(values));
    Tensor constants = std::exchange(values, Var()).value();
    const AllocateFrom allocator(home_to_write(*node_));
    write_part(leaf_to_write(*node_), subscripts, std::move(constants));
}

template <class>
void Var::set(const detail::Subscripts& subscripts, Scalar value) & {
    set(subscripts, Var(detail::number_for(*this, value)));
}

} // namespace nabla
