// The dot, outer, cross and Kronecker products, each in terms of simpler operations.
#pragma once

#include "joining.hpp"
#include "matmul.hpp"
#include "pieces.hpp"

namespace nabla::detail {

template <class Self>
template <class Other>
Joint<Self, Other> LinearAlgebra<Self>::dot(const Other& other) const {
    const Call call("dot", self(), other);
    if (shape_of(self()).rank() != 1 || shape_of(other) != shape_of(self()))
        fail<ShapeError>("both must be vectors of one length; matmul takes matrices");
    return matmul(other);
}

template <class Self>
template <class Other>
Joint<Self, Other> LinearAlgebra<Self>::outer(const Other& other) const {
    const Call call("outer", self(), other);
    if (shape_of(self()).rank() != 1 || shape_of(other).rank() != 1) fail<ShapeError>("both must be vectors");
    return self().unsqueeze(1) * other;
}

template <class Self>
template <class Other>
Joint<Self, Other> LinearAlgebra<Self>::cross(const Other& other, Axis axis) const {
    const Call call("cross", self(), other);
    const int rank = std::max(shape_of(self()).rank(), shape_of(other).rank());
    const int along = resolve_axis(axis, rank) - rank; // counted from the end, as broadcasting does
    if (shape_of(self()).padded(rank)[along] != 3 || shape_of(other).padded(rank)[along] != 3)
        fail<ShapeError>("both must have extent 3 along axis ", axis.value);
    const List<Self> a = self().split(1, along);
    const List<Other> b = other.split(1, along);
    return concat({a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]}, along);
}

/// Along each axis, a position in the product is a position in `a` and then one in `b`. So each axis becomes two, and
/// broadcasting does the rest.
template <class Self>
template <class Other>
Joint<Self, Other> LinearAlgebra<Self>::kron(const Other& other) const {
    const Call call("kron", self(), other);
    const int rank = std::max(shape_of(self()).rank(), shape_of(other).rank());
    const Shape a = shape_of(self()).padded(rank), b = shape_of(other).padded(rank);
    Dims extents;
    for (int axis = 0; axis < rank; ++axis) {
        if (product_overflows(a[axis], b[axis])) fail<ShapeError>("an extent of the product overflows 64 bits");
        extents.push_back(a[axis] * b[axis]);
    }
    const Shape shape = extents;
    if (2 * rank > max_rank) { // there is no room for so many axes, so the first two go as one, and are parted again
        const auto merged = self().reshape(a).flatten(0, 1).kron(other.reshape(b).flatten(0, 1));
        return merged.reshape(a[0], a[1], b[0], b[1], extent_of(shape, 2, rank)).transpose(1, 2).reshape(shape);
    }
    Dims left, right;
    for (int axis = 0; axis < rank; ++axis) {
        left = left.inserted(-1, a[axis]).inserted(-1, 1);
        right = right.inserted(-1, 1).inserted(-1, b[axis]);
    }
    return (self().reshape(left) * other.reshape(right)).reshape(shape);
}

} // namespace nabla::detail
