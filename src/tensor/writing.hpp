// Writing single elements and slices. The other forms of `set` are in ops/subscripts.hpp, and the arithmetic
// assignments in ops/operators.hpp.
#pragma once

#include "creation.hpp"

namespace nabla {
namespace detail {

/// `set` with fewer integers than axes.
NABLA_LAZY NABLA_NOINLINE void fill_at(Tensor& x, const Dims& position, Scalar value) {
    const Shape& shape = shape_of(x);
    Tensor result = is_writable(x) ? x : copy_of(x, body(x).dtype);
    const Strides& strides = body(result).strides;
    Dims extents = shape;
    Index offset = 0;
    for (int axis = 0; axis < position.rank(); ++axis) {
        offset += resolve_index(position[axis], shape, axis) * strides[axis];
        extents = extents.with(axis, 1);
    }
    overwrite(view(result, extents, strides, offset), Tensor::full({}, value, body(x).dtype));
    x = std::move(result);
}

} // namespace detail

template <class>
void Tensor::set(const Dims& position, Scalar value) & {
    using namespace detail;
    note_write(*this);
    const Call call("set", *this);
    if (body_->is_placeholder && position.rank() <= body_->shape.rank() && Surroundings::current()) {
        *this = Surroundings::current()->with_number(*this, position, value);
        return;
    }
    if (position.rank() < body_->shape.rank()) return fill_at(*this, position, value);
    byte_offset(*this, position); // checks the position before anything is copied
    if (!is_writable(*this)) *this = copy_of(*this, body_->dtype);
    NABLA_ON_DEVICE((*this), overwrite(element_at(*this, position), full({}, value, body_->dtype)));
    store_number(body_->data + byte_offset(*this, position), body_->dtype, value);
}

template <class>
void Tensor::set_slice(Axis axis, Integer start, const Tensor& values) & {
    using namespace detail;
    note_write(*this);
    const Call call("set_slice", *this, values);
    const Shape& whole = body_->shape;
    const int along = resolve_axis(axis, whole.rank());
    if (shape_of(values).rank() != whole.rank())
        fail<ShapeError>("the values must have the tensor's rank; see unsqueeze");
    const Index length = shape_of(values)[along];
    const Index first = start < 0 ? start + whole[along] : start.value;
    if (first < 0 || first > whole[along] - length)
        fail<ShapeError>(length, " positions from ", start.value, " on do not fit axis ", along);
    if ((body_->is_placeholder || body(values).is_placeholder) && Surroundings::current()) {
        *this = Surroundings::current()->with_slice(*this, along, first, values);
        return;
    }

    const bool in_place = is_writable(*this) && &values != this && !borrows_from(values, *this);
    Tensor result = in_place ? *this : copy_of(*this, body_->dtype);
    const Strides& steps = body(result).strides;
    overwrite(view(result, whole.with(along, length), steps, first * steps[along]), values);
    *this = std::move(result);
}

template <class T>
T* Tensor::mutable_data() & {
    using namespace detail;
    note_write(*this);
    const Call call("mutable_data", *this);
    require_dtype_of<T>(*this);
    if (!is_writable(*this) || !body_->contiguous) *this = copy_of(*this, body_->dtype);
    return elements<T>(*this);
}

} // namespace nabla
