// Elements that come again, or come round: tile, repeat_interleave, roll, and padding with a tensor's own elements.
// Each copies even where a view would do, so that it never depends on an argument whether wrapped memory shows through.
#pragma once

#include "indexing.hpp"
#include "joining.hpp"

namespace nabla::detail {

/// Makes `axis` `count` times as long, by repeating each block of the axes from `first_in_block` on.
template <class X>
X repeat_blocks(const X& x, int axis, int first_in_block, Index count) {
    const Shape& shape = shape_of(x);
    if (count < 0) fail<ShapeError>("a count cannot be ", count);
    if (product_overflows(shape[axis], count)) fail<ShapeError>("the repeated extent overflows 64 bits");
    const Index blocks = extent_of(shape, 0, first_in_block), length = extent_of(shape, first_in_block, shape.rank());
    return x.reshape(blocks, 1, length)
        .broadcast_to({blocks, count, length})
        .clone()
        .reshape(shape.with(axis, shape[axis] * count));
}

template <class Self>
Self ShapeMethods<Self>::tile(const Dims& counts) const {
    const Call call("tile", self());
    const int rank = std::max(shape_of(self()).rank(), counts.rank());
    Self result = reshape(shape_of(self()).padded(rank));
    // The last axis goes first, so that the largest copy has the longest runs.
    for (int back = 1; back <= counts.rank(); ++back)
        if (counts[-back] != 1) result = repeat_blocks(result, rank - back, rank - back, counts[-back]);
    return shape_of(result).numel() == shape_of(self()).numel() ? result.clone() : result;
}

template <class Self>
Self ShapeMethods<Self>::repeat_interleave(Integer count, Axis axis) const {
    const Call call("repeat_interleave", self());
    if (is_scalar_along(self(), axis)) return repeat_interleave(count);
    const int along = resolve_axis(axis, shape_of(self()).rank());
    return repeat_blocks(self(), along, along + 1, count);
}

template <class Self>
Self ShapeMethods<Self>::repeat_interleave(Integer count) const {
    const Call call("repeat_interleave", self());
    return flatten().repeat_interleave(count, 0);
}

/// Each position of a vector of counts, as often as its count says. With a negative `total`, only how many that makes.
struct RepeatPositions : Discrete<1> {
    static constexpr const char* name = "repeat_positions";
    static constexpr bool checks_values = true;
    struct Attributes {
        Index total;
    };

    NABLA_LAZY static Spec infer(Attributes a, const Tensor& counts) {
        if (body(counts).dtype == DType::Bool) fail<DTypeError>("the counts cannot be Bool");
        return {a.total < 0 ? Shape() : Shape(a.total), DType::I64};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& counts, const Tensor& y) {
        constexpr Index most = Index{1} << 52; // `item` gives a double, which holds it exactly
        const Tensor wide = dense(counts, DType::F64);
        Index* const positions = elements<Index>(y);
        Index total = 0;
        for (Index i = 0; i < shape_of(counts).numel(); ++i) {
            const double count = elements<double>(wide)[i];
            if (!is_finite_number(count) || count < 0 || count != std::floor(count))
                fail<ShapeError>("counts must be whole and not negative, unlike the one at position ", i);
            if (count > static_cast<double>(most - total)) fail<ShapeError>("the counts add up to more than 2^52");
            const Index start = std::exchange(total, total + static_cast<Index>(count));
            for (Index place = start; place < std::min(total, a.total); ++place) positions[place] = i;
        }
        if (a.total < 0) *positions = total;
        else if (total != a.total) fail<ShapeError>("the counts add up to ", total, ", not to ", a.total);
    }
};
NABLA_PRIMITIVE(RepeatPositions);

template <class Self>
template <class Counts, Require<is_array<Counts>>>
Self ShapeMethods<Self>::repeat_interleave(const Counts& counts, Axis axis) const {
    const Call call("repeat_interleave", self(), counts);
    if (is_scalar_along(self(), axis)) return repeat_interleave(counts);
    const Index extent = shape_of(self())[axis];
    if (!fits_into(shape_of(counts), extent))
        fail<ShapeError>("there must be one count, or one for each of the ", extent, " positions");
    const Tensor each = value_of(counts).broadcast_to(extent);
    const auto total = static_cast<Index>(apply<RepeatPositions>({-1}, each).item());
    return self().take(apply<RepeatPositions>({total}, each), axis);
}

template <class Self>
template <class Counts, Require<is_array<Counts>>>
Self ShapeMethods<Self>::repeat_interleave(const Counts& counts) const {
    const Call call("repeat_interleave", self(), counts);
    return flatten().repeat_interleave(counts, 0);
}

template <class Self>
Self ShapeMethods<Self>::roll(Integer shift, Axis axis) const {
    const Call call("roll", self());
    const Index extent = is_scalar_along(self(), axis) ? 1 : shape_of(self())[axis];
    if (extent == 0 || shift % extent == 0) return this->clone();
    const Index wrapped = shift % extent + (shift < 0 ? extent : 0), rest = extent - wrapped;
    return join("roll", List<Self>{narrow(axis, rest, wrapped), narrow(axis, 0, rest)}, axis, false);
}

template <class Self>
Self ShapeMethods<Self>::roll(Integer shift) const {
    const Call call("roll", self());
    return flatten().roll(shift, 0).reshape(shape_of(self()));
}

template <class Self>
template <class Integers, IfIntegers<Integers>>
Self ShapeMethods<Self>::roll(const Integers& shifts, const Axes& axes) const {
    const Call call("roll", self());
    if (shifts.size() != axes.size()) fail<ShapeError>("there must be one shift for each of the axes ", axes);
    Self result = self();
    const Index* axis = axes.begin();
    for (const Integer shift : shifts) result = result.roll(shift, *axis++);
    return axes.size() == 0 ? result.clone() : result;
}

template <class Self>
Self ShapeMethods<Self>::pad(Axis axis, Integer before, Integer after, PadMode mode) const {
    const Call call("pad", self());
    if (mode == PadMode::Constant) return pad(axis, before, after);
    // Negative padding crops. As in PyTorch, a circle is closed around what is left, and a mirror sees the whole.
    const Index front = std::max<Index>(before, 0), back = std::max<Index>(after, 0);
    const Self middle = before < 0 || after < 0 ? pad(axis, before - front, after - back) : self();
    const Self& source = mode == PadMode::Circular ? middle : self();
    const Index extent = shape_of(source)[axis];
    const Index most = mode == PadMode::Reflect                   ? extent - 1
                       : mode == PadMode::Circular || extent == 0 ? extent
                                                                  : max_index;
    if (std::max(front, back) > std::max<Index>(most, 0))
        fail<ShapeError>("in this mode an axis of extent ", extent, " can be padded by at most ",
                         std::max<Index>(most, 0), ", not by ", std::max(front, back));

    const auto margin = [&](Index width, bool is_front) {
        if (mode == PadMode::Circular) return source.narrow(axis, is_front ? extent - width : 0, width);
        if (mode == PadMode::Reflect) return source.narrow(axis, is_front ? 1 : extent - 1 - width, width).flip(axis);
        return source.narrow(axis, is_front ? 0 : extent - 1, 1).broadcast_to(shape_of(source).with(axis, width));
    };
    List<Self> pieces;
    if (front > 0) pieces.push_back(margin(front, true));
    pieces.push_back(middle);
    if (back > 0) pieces.push_back(margin(back, false));
    return join("pad", pieces, axis, false);
}

} // namespace nabla::detail
