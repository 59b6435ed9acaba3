// Regular parts of a tensor: slices and diagonals. `Extract` takes a part out, and `Embed` puts one into a larger
// tensor.
#pragma once

#include "arithmetic.hpp"
#include "in_place.hpp"
#include "shapes.hpp"

namespace nabla::detail {

/// Some of a tensor's elements, of which strides can make a view.
struct Part {
    enum class Kind : std::uint8_t {
        Slice,    ///< `count` positions along `axis`, `step` apart
        Position, ///< the one position `start` along `axis`, which goes
        Diagonal, ///< of the last two axes
    };

    Attribute<Kind> kind;
    Index axis = 0;
    Index start = 0;
    Index count = 1;
    Index step = 1;

    NABLA_LAZY NABLA_NOINLINE Spec spec_in(const Tensor& whole) const {
        const Body& x = body(whole);
        if (kind == Kind::Diagonal)
            return {whole, x.shape.without(-1).with(-1, std::min(x.shape[-2], x.shape[-1])),
                    x.strides.without(-1).with(-1, x.strides[-2] + x.strides[-1])};
        const Index stride = x.strides[axis];
        if (kind == Kind::Position) return {whole, x.shape.without(axis), x.strides.without(axis), start * stride};
        return {whole, x.shape.with(axis, count), x.strides.with(axis, count > 1 ? stride * step : stride),
                start * stride};
    }

    /// For an `eval` to write through.
    NABLA_LAZY Tensor view_in(const Tensor& whole) const { return view(whole, spec_in(whole)); }
};

inline Part slice_part(Index axis, Index start, Index count, Index step = 1) {
    return {Part::Kind::Slice, axis, start, count, step};
}

struct Extract : Linear<1> {
    static constexpr const char* name = "extract";
    using Attributes = Part;

    NABLA_LAZY static Spec infer(const Part& part, const Tensor& x) { return part.spec_in(x); }
    NABLA_LAZY static Var gradient(const Part& part, Step& step);
};
NABLA_PRIMITIVE(Extract);

/// `total`, with `piece` added to a part of it.
struct AddToPart : Linear<2> {
    static constexpr const char* name = "add_to_part";
    static constexpr int reusable_inputs = 1;
    static constexpr bool evals_anywhere = true;
    using Attributes = Part;

    NABLA_LAZY static Spec infer(const Part&, const Tensor& total, const Tensor&) {
        return {shape_of(total), body(total).dtype};
    }

    NABLA_LAZY static void eval(const Part& part, const Tensor& total, const Tensor& piece, const Tensor& y) {
        if (&body(y) != &body(total)) overwrite(y, total);
        const Tensor place = part.view_in(y);
        map_into<op::Add>(place, place, piece);
    }

    NABLA_LAZY static void gradient(const Part& part, Step& step) {
        if (step.needs(1)) step.give(1, apply<Extract>(part, step.upstream));
        if (step.needs(0)) step.give(0, std::move(step.upstream));
    }
};
NABLA_PRIMITIVE(AddToPart);

template <class>
Var Extract::gradient(const Part& part, Step& step) {
    return apply_in_place<AddToPart>(AddToPart::name, part, step.take_total(0), step.upstream);
}

/// A tensor that is `x` in one part, and the only element of `background` everywhere else.
struct Embed : Linear<2> {
    static constexpr const char* name = "embed";
    static constexpr int constant_inputs = 1;
    static constexpr bool evals_anywhere = true;
    struct Attributes {
        Part part;
        Shape shape;
    };

    NABLA_LAZY static Spec infer(const Attributes& a, const Tensor& x, const Tensor&) {
        return {a.shape, body(x).dtype};
    }

    NABLA_LAZY static void eval(const Attributes& a, const Tensor& x, const Tensor& background, const Tensor& y) {
        overwrite(y, background);
        overwrite(a.part.view_in(y), x);
    }

    NABLA_LAZY static Var gradient(const Attributes& a, Step& step) { return apply<Extract>(a.part, step.upstream); }
};
NABLA_PRIMITIVE(Embed);

template <class X>
X embed(const char* name, const X& x, const Part& part, const Shape& shape, Scalar background = 0) {
    return apply_as<Embed>(name, {part, shape}, x, Tensor::full({}, background, body(x).dtype));
}

inline void require_matrices(const Shape& shape) {
    if (shape.rank() < 2) fail<ShapeError>("the tensor must be a matrix, or a batch of them");
}

template <class Self>
Self ShapeMethods<Self>::narrow(Axis axis, Integer start, Integer length) const {
    const Call call("narrow", self());
    const int along = resolve_axis(axis, shape_of(self()).rank());
    const Index extent = shape_of(self())[along];
    const Index first = start < 0 ? start + extent : start.value;
    if (first < 0 || length < 0 || first > extent - length)
        fail<ShapeError>(length.value, " positions from ", start.value, " on do not fit axis ", along);
    return apply_as<Extract>("narrow", slice_part(along, first, length), self());
}

template <class Self>
Self ShapeMethods<Self>::slice(Axis axis, Integer start, Integer stop, Integer step) const {
    const Call call("slice", self());
    if (step < 1) fail<ShapeError>("the step must be positive, not ", step.value, "; flip reverses an axis");
    const int along = resolve_axis(axis, shape_of(self()).rank());
    const Index extent = shape_of(self())[along];
    // Bounds are clamped, as in Python.
    const auto bound = [&](Index at) { return std::clamp<Index>(at < 0 ? at + extent : at, 0, extent); };
    const Index count = divide_up(std::max<Index>(bound(stop) - bound(start), 0), step);
    return apply_as<Extract>("slice", slice_part(along, bound(start), count, step), self());
}

template <class Self>
Self ShapeMethods<Self>::slice_axis0(Integer index) const {
    const Call call("slice_axis0", self());
    return apply_as<Extract>("slice_axis0", {Part::Kind::Position, 0, resolve_index(index, shape_of(self()), 0)},
                             self());
}

template <class Self>
Self ShapeMethods<Self>::select(Axis axis, Integer index) const {
    const Call call("select", self());
    const int along = resolve_axis(axis, shape_of(self()).rank());
    return apply_as<Extract>("select", {Part::Kind::Position, along, resolve_index(index, shape_of(self()), along)},
                             self());
}

template <class Self>
List<Self> ShapeMethods<Self>::split(Integer size, Axis axis) const {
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
template <class Integers, IfIntegers<Integers>>
List<Self> ShapeMethods<Self>::split(const Integers& sizes, Axis axis) const {
    const Call call("split", self());
    const Index extent = shape_of(self())[axis];
    List<Self> pieces;
    Index start = 0;
    for (const Integer size : sizes) {
        if (size < 0) fail<ShapeError>("the size of a piece cannot be ", size.value);
        if (size > extent - start) fail<ShapeError>("the sizes add up to more than the extent, ", extent);
        pieces.push_back(narrow(axis, std::exchange(start, start + size), size));
    }
    if (start != extent) fail<ShapeError>("the sizes add up to ", start, ", not to the extent, ", extent);
    return pieces;
}

template <class Self>
List<Self> ShapeMethods<Self>::chunk(Integer count, Axis axis) const {
    const Call call("chunk", self());
    if (count < 1) fail<ShapeError>("the number of pieces must be positive, not ", count.value);
    if (const Index extent = shape_of(self())[axis]; extent > 0) return split(divide_up(extent, count), axis);
    List<Self> pieces; // as in PyTorch, an empty axis gives them all
    pieces.reserve(to_size(count));
    for (Index i = 0; i < count; ++i) pieces.push_back(self());
    return pieces;
}

template <class Self>
List<Self> ShapeMethods<Self>::unbind(Axis axis) const {
    const Call call("unbind", self());
    const Index extent = shape_of(self())[axis];
    List<Self> pieces;
    pieces.reserve(to_size(extent));
    for (Index i = 0; i < extent; ++i) pieces.push_back(select(axis, i));
    return pieces;
}

template <class Self>
Self ShapeMethods<Self>::pad(Axis axis, Integer before, Integer after, Scalar value) const {
    const Call call("pad", self());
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
    return embed("pad", self(), slice_part(along, before, extent), shape.with(along, before + extent + after), value);
}

/// A Bool matrix for the last two axes of `shape`: whether column - row <= k. It is constant along diagonals, so it
/// is a view of a single line.
NABLA_LAZY Tensor lower_mask(const Shape& shape, Index k, Device device = {}) {
    require_matrices(shape);
    if (shape.numel() == 0) return Tensor::zeros(shape, DType::Bool);
    const Index rows = shape[-2];
    const Index columns = shape[-1];
    const Tensor line = filled(Shape(rows + columns), false, DType::Bool, device);
    overwrite(slice_part(0, 0, rows + std::clamp(k, -rows - 1, columns - 1) + 1).view_in(line),
              Tensor::ones({}, DType::Bool));
    return view(line, {rows, columns}, {-1, 1}, rows);
}

template <class Self>
Self ShapeMethods<Self>::tril(Integer k) const {
    const Call call("tril", self());
    return where(lower_mask(shape_of(self()), k, device_of(self())), self(), false);
}

template <class Self>
Self ShapeMethods<Self>::triu(Integer k) const {
    const Call call("triu", self());
    return where(lower_mask(shape_of(self()), std::max<Index>(k, -max_index) - 1, device_of(self())), false, self());
}

template <class Self>
Self ShapeMethods<Self>::diagonal() const {
    const Call call("diagonal", self());
    require_matrices(shape_of(self()));
    return apply_as<Extract>("diagonal", {Part::Kind::Diagonal}, self());
}

template <class Self>
Self ShapeMethods<Self>::diag_embed() const {
    const Call call("diag_embed", self());
    const Shape& shape = shape_of(self());
    return embed("diag_embed", self(), {Part::Kind::Diagonal}, shape.inserted(-1, shape[-1]));
}

/// The order of axes that brings `a` and `b` to the end, where the other calls expect a matrix.
NABLA_LAZY Axes matrix_last(Axis a, Axis b, int rank) {
    const int rows = resolve_axis(a, rank), columns = resolve_axis(b, rank);
    if (rows == columns) fail<ShapeError>("a diagonal needs two axes, and both are axis ", rows);
    const Axes others = all_axes(rank).without(std::max(rows, columns)).without(std::min(rows, columns));
    return others.inserted(-1, rows).inserted(-1, columns);
}

template <class Self>
Self ShapeMethods<Self>::diagonal(Integer offset, Axis a, Axis b) const {
    const Call call("diagonal", self());
    require_matrices(shape_of(self()));
    const Self matrices = permute(matrix_last(a, b, shape_of(self()).rank()));
    if (offset == 0) return matrices.diagonal();
    return matrices.slice(offset > 0 ? -1 : -2, std::abs(std::max<Index>(offset, -max_index)), max_index).diagonal();
}

template <class Self>
Self ShapeMethods<Self>::diag_embed(Integer offset, Axis a, Axis b) const {
    const Call call("diag_embed", self());
    const Shape& shape = shape_of(self());
    const Index length = shape[-1], distance = std::abs(std::max<Index>(offset, -max_index));
    if (distance > max_index - length) fail<ShapeError>("the extent of the matrix overflows 64 bits");
    const Index side = length + distance;
    const Shape target = shape.with(-1, side).inserted(-1, side);
    const Axes order = inverse_order(matrix_last(a, b, target.rank()));
    // With the rows of a matrix laid end to end, each of its diagonals is a slice.
    const Part line = slice_part(-1, offset > 0 ? distance : distance * side, length, side + 1);
    return embed("diag_embed", self(), line, shape.with(-1, side * side)).reshape(target).permute(order);
}

template <class Self>
Self ShapeMethods<Self>::diag(Integer offset) const {
    const Call call("diag", self());
    const int rank = shape_of(self()).rank();
    if (rank != 1 && rank != 2)
        fail<ShapeError>("the tensor must be a vector or a matrix; diagonal and diag_embed take batches");
    return rank == 1 ? diag_embed(offset) : diagonal(offset);
}

template <class Self>
Self ShapeMethods<Self>::trace() const {
    const Call call("trace", self());
    return diagonal().sum(-1);
}

} // namespace nabla::detail
