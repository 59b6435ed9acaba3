// Regular parts of a tensor. A part is a function from a tensor to a view of it; `extract` takes the part out,
// `embed` puts it into a larger tensor, and each is the gradient of the other.
#pragma once

#include "arithmetic.hpp"
#include "shapes.hpp"

namespace nabla::detail {

/// `count` positions along an axis, `step` apart.
struct SlicePart {
    int axis;
    Index start;
    Index count;
    Index step = 1;
    bool drops_axis = false;

    Tensor operator()(const Tensor& whole) const {
        const Body& x = body(whole);
        const Index stride = x.strides[axis];
        if (drops_axis) return view(whole, x.shape.without(axis), x.strides.without(axis), start * stride);
        return view(whole, x.shape.with(axis, count), x.strides.with(axis, count > 1 ? stride * step : stride),
                    start * stride);
    }
};

/// The diagonal of the last two axes.
struct DiagonalPart {
    Tensor operator()(const Tensor& whole) const {
        const Body& x = body(whole);
        return view(whole, x.shape.without(-1).with(-1, std::min(x.shape[-2], x.shape[-1])),
                    x.strides.without(-1).with(-1, x.strides[-2] + x.strides[-1]));
    }
};

template <class X, class Part>
X extract(const char* name, const X& x, const Part& part);

template <class X, class Part>
X embed(const char* name, const X& x, const Part& part, const Shape& shape, Scalar background = 0) {
    Tensor whole = filled(shape, background, body(x).dtype, device_of(x));
    overwrite(part(whole), value_of(x));
    const auto rule = [part](auto& step) { step.give(0, extract("extract", step.upstream, part)); };
    return record(name, Keep::Nothing, std::move(whole), rule, x);
}

template <class X, class Part>
X extract(const char* name, const X& x, const Part& part) {
    const auto rule = [part](auto& step) {
        if (is_recording) return step.give(0, embed("embed", step.upstream, part, step.input_shape(0)));
        const Tensor total = part(step.total_so_far(0));
        const Operand operands[] = {total, value_of(step.upstream)};
        Mapping(map_op<op::Add>(), operands).run(total);
    };
    return record(name, Keep::Nothing, part(value_of(x)), rule, x);
}

inline void require_matrices(const Shape& shape) {
    if (shape.rank() < 2) fail<ShapeError>("the tensor must be a matrix, or a batch of them");
}

template <class Self>
Self Operations<Self>::narrow(Axis axis, Integer start, Integer length) const {
    const Call call("narrow", self());
    const int along = resolve_axis(axis, shape_of(self()).rank());
    const Index extent = shape_of(self())[along];
    const Index first = start < 0 ? start + extent : start.value;
    if (first < 0 || length < 0 || first > extent - length)
        fail<ShapeError>(length.value, " positions from ", start.value, " on do not fit axis ", along);
    return extract("narrow", self(), SlicePart{along, first, length});
}

template <class Self>
Self Operations<Self>::slice(Axis axis, Integer start, Integer stop, Integer step) const {
    const Call call("slice", self());
    if (step < 1) fail<ShapeError>("the step must be positive, not ", step.value, "; flip reverses an axis");
    const int along = resolve_axis(axis, shape_of(self()).rank());
    const Index extent = shape_of(self())[along];
    const auto bound = [&](Index at) {
        return std::clamp<Index>(at < 0 ? at + extent : at, 0, extent);
    }; // as in Python
    const Index count = divide_up(std::max<Index>(bound(stop) - bound(start), 0), step);
    return extract("slice", self(), SlicePart{along, bound(start), count, step});
}

template <class Self>
Self Operations<Self>::slice_axis0(Integer index) const {
    const Call call("slice_axis0", self());
    return extract("slice_axis0", self(), SlicePart{0, resolve_index(index, shape_of(self()), 0), 1, 1, true});
}

template <class Self>
List<Self> Operations<Self>::split(Integer size, Axis axis) const {
    const Call call("split", self());
    if (size < 1) fail<ShapeError>("the size of a piece must be positive, not ", size.value);
    const Index extent = shape_of(self())[axis];
    const Index count = std::max<Index>(divide_up(extent, size), 1);
    List<Self> pieces;
    pieces.reserve(to_size(count));
    for (Index i = 0; i < count; ++i)
        pieces.push_back(narrow(axis, i * size, std::min<Index>(size, extent - i * size)));
    return pieces;
}

template <class Self>
Self Operations<Self>::pad(Axis axis, Integer before, Integer after, Scalar value) const {
    const Call call("pad", self(), axis, before, after);
    const Shape& shape = shape_of(self());
    const int along = resolve_axis(axis, shape.rank());
    const Index extent = shape[along];
    if (before < 0 || after < 0) { // crops, as in PyTorch
        const Index front = std::min<Index>(before, 0);
        const Index back = std::min<Index>(after, 0);
        if (front < -extent || back < -(extent + front))
            fail<ShapeError>("negative padding crops more than axis ", along, " has");
        return narrow(along, -front, extent + front + back).pad(along, before - front, after - back, value);
    }
    if (before > max_index - extent - after) fail<ShapeError>("the padded extent overflows 64 bits");
    return embed("pad", self(), SlicePart{along, before, extent}, shape.with(along, before + extent + after), value);
}

/// A Bool matrix for the last two axes of `shape`: whether column - row <= k. It is constant along diagonals, so it
/// is a view of a single line.
NABLA_LAZY Tensor lower_mask(const Shape& shape, Index k, Device device = {}) {
    require_matrices(shape);
    if (shape.numel() == 0) return Tensor::zeros(shape, DType::Bool);
    const Index rows = shape[-2];
    const Index columns = shape[-1];
    const Tensor line = filled(Shape(rows + columns), false, DType::Bool, device);
    overwrite(SlicePart{0, 0, rows + std::clamp(k, -rows - 1, columns - 1) + 1}(line), Tensor::ones({}, DType::Bool));
    return view(line, {rows, columns}, {-1, 1}, rows);
}

template <class Self>
Self Operations<Self>::tril(Integer k) const {
    const Call call("tril", self(), k);
    return where(lower_mask(shape_of(self()), k, device_of(self())), self(), false);
}

template <class Self>
Self Operations<Self>::triu(Integer k) const {
    const Call call("triu", self(), k);
    return where(lower_mask(shape_of(self()), std::max<Index>(k, -max_index) - 1, device_of(self())), false, self());
}

template <class Self>
Self Operations<Self>::diagonal() const {
    const Call call("diagonal", self());
    require_matrices(shape_of(self()));
    return extract("diagonal", self(), DiagonalPart{});
}

template <class Self>
Self Operations<Self>::diag_embed() const {
    const Call call("diag_embed", self());
    const Shape& shape = shape_of(self());
    return embed("diag_embed", self(), DiagonalPart{}, shape.inserted(-1, shape[-1]));
}

template <class Self>
Self Operations<Self>::trace() const {
    const Call call("trace", self());
    return diagonal().sum(-1);
}

} // namespace nabla::detail
