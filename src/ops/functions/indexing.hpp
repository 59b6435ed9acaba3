// The methods of tensor/methods/indexing.hpp as free functions.
#pragma once

#include "../elementwise.hpp"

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

} // namespace nabla
