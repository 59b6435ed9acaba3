// The methods of tensor/methods/indexing.hpp as free functions, and `meshgrid`.
#pragma once

#include "../scatter.hpp"
#include "../subscripts.hpp"

namespace nabla {

template <class X>
[[nodiscard]] detail::For<Tensor, X> one_hot(const X& x, Integer classes, DType dtype = DType::F32) {
    return x.one_hot(classes, dtype);
}

template <class X, class Indices>
[[nodiscard]] detail::For<detail::Joint<X>, Indices> take(const X& x, const Indices& indices, Axis axis = 0) {
    return x.take(indices, axis);
}

template <class X, class Indices>
[[nodiscard]] detail::For<detail::Joint<X>, Indices> gather(const X& x, const Indices& indices, Axis axis) {
    return x.gather(indices, axis);
}

template <class X, class Indices, class Values>
[[nodiscard]] detail::For<detail::Joint<X, Values>, Indices> scatter_add(const X& x, const Indices& indices,
                                                                         const Values& values, Axis axis) {
    return x.scatter_add(indices, values, axis);
}

template <class X, class Indices, class Values>
[[nodiscard]] detail::For<detail::Joint<X, Values>, Indices> index_add(const X& x, const Indices& indices,
                                                                       const Values& values, Axis axis = 0) {
    return x.index_add(indices, values, axis);
}

template <class X, class Indices, class Values>
[[nodiscard]] detail::For<detail::Mixed<detail::Joint<X>, Values>, Indices> scatter(const X& x, const Indices& indices,
                                                                                    const Values& values, Axis axis) {
    return x.scatter(indices, values, axis);
}

template <class X, class Indices, class Values>
[[nodiscard]] detail::For<detail::Joint<X, Values>, Indices>
scatter_reduce(const X& x, const Indices& indices, const Values& values, Axis axis, ScatterMode mode,
               Flag include_self = true) {
    return x.scatter_reduce(indices, values, axis, mode, include_self);
}

template <class X, class Mask, class Value>
[[nodiscard]] detail::For<detail::Mixed<detail::Joint<X>, Value>, Mask> masked_fill(const X& x, const Mask& mask,
                                                                                    const Value& value) {
    return x.masked_fill(mask, value);
}

template <class X, class Mask>
[[nodiscard]] detail::For<detail::Joint<X>, Mask> masked_select(const X& x, const Mask& mask) {
    return x.masked_select(mask);
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> nonzero(const X& x) {
    return x.nonzero();
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> count_nonzero(const X& x) {
    return x.count_nonzero();
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> count_nonzero(const X& x, const Axes& axes, Flag keep_dims = false) {
    return x.count_nonzero(axes, keep_dims);
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> full_like(const X& x, Scalar value) {
    return x.full_like(value);
}

/// Views that spread the elements of each tensor along an axis of its own, over a grid that all share. The order is
/// NumPy's `xy`: the first runs along axis 1, the second along axis 0, and any other along the axis of its place.
template <class... Xs>
[[nodiscard]] std::array<detail::Joint<Xs...>, sizeof...(Xs)> meshgrid(const Xs&... coordinates) {
    using namespace detail;
    constexpr int rank = sizeof...(Xs);
    const Call call("meshgrid", coordinates...);
    Dims extents(shape_of(coordinates).numel()...);
    if (rank > 1) swap_axes(extents, 0, 1);
    std::array<Joint<Xs...>, sizeof...(Xs)> grids{coordinates...};
    for (int i = 0; i < rank; ++i) {
        const int axis = rank > 1 && i < 2 ? 1 - i : i;
        grids[to_size(i)] =
            grids[to_size(i)].reshape(Shape().padded(rank).with(axis, extents[axis])).broadcast_to(extents);
    }
    return grids;
}

} // namespace nabla
