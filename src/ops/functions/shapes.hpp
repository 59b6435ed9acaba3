// The methods of tensor/methods/shapes.hpp as free functions. `slice` is left out: it would clash with `std::slice`.
#pragma once

#include "../elementwise.hpp"

namespace nabla {

template <class X>
[[nodiscard]] detail::Joint<X> reshape(const X& x, const Dims& extents) {
    return x.reshape(extents);
}

template <class X, class... Integers, detail::Require<(detail::is_integer<Integers> && ...)> = 0>
[[nodiscard]] detail::Joint<X> reshape(const X& x, Integer first, Integer second, Integers... rest) {
    return x.reshape(first, second, rest...);
}

template <class X>
[[nodiscard]] detail::Joint<X> flatten(const X& x, Axis start = 0, Axis end = -1) {
    return x.flatten(start, end);
}

template <class X>
[[nodiscard]] detail::Joint<X> squeeze(const X& x) {
    return x.squeeze();
}

template <class X>
[[nodiscard]] detail::Joint<X> squeeze(const X& x, Axis axis) {
    return x.squeeze(axis);
}

template <class X>
[[nodiscard]] detail::Joint<X> unsqueeze(const X& x, Axis axis) {
    return x.unsqueeze(axis);
}

template <class X>
[[nodiscard]] detail::Joint<X> transpose(const X& x) {
    return x.transpose();
}

template <class X>
[[nodiscard]] detail::Joint<X> transpose(const X& x, Axis a, Axis b) {
    return x.transpose(a, b);
}

template <class X>
[[nodiscard]] detail::Joint<X> permute(const X& x, const Axes& order) {
    return x.permute(order);
}

template <class X>
[[nodiscard]] detail::Joint<X> broadcast_to(const X& x, const Shape& target) {
    return x.broadcast_to(target);
}

template <class X>
[[nodiscard]] detail::Joint<X> flip(const X& x, Axis axis) {
    return x.flip(axis);
}

template <class X>
[[nodiscard]] detail::Joint<X> narrow(const X& x, Axis axis, Integer start, Integer length) {
    return x.narrow(axis, start, length);
}

template <class X>
[[nodiscard]] detail::Joint<X> slice_axis0(const X& x, Integer index) {
    return x.slice_axis0(index);
}

template <class X>
[[nodiscard]] List<detail::Joint<X>> split(const X& x, Integer size, Axis axis = 0) {
    return x.split(size, axis);
}

template <class X>
[[nodiscard]] detail::Joint<X> pad(const X& x, Axis axis, Integer before, Integer after, Scalar value = 0) {
    return x.pad(axis, before, after, value);
}

template <class X>
[[nodiscard]] detail::Joint<X> tril(const X& x, Integer k = 0) {
    return x.tril(k);
}

template <class X>
[[nodiscard]] detail::Joint<X> triu(const X& x, Integer k = 0) {
    return x.triu(k);
}

template <class X>
[[nodiscard]] detail::Joint<X> diagonal(const X& x) {
    return x.diagonal();
}

template <class X>
[[nodiscard]] detail::Joint<X> diag_embed(const X& x) {
    return x.diag_embed();
}

template <class X>
[[nodiscard]] detail::Joint<X> trace(const X& x) {
    return x.trace();
}

} // namespace nabla
