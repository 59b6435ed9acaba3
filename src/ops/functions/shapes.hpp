// The methods of tensor/methods/shapes.hpp as free functions. `slice` is left out: it would clash with `std::slice`.
#pragma once

#include "../repetition.hpp"
#include "../unfold.hpp"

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
[[nodiscard]] detail::Joint<X> unflatten(const X& x, Axis axis, const Dims& extents) {
    return x.unflatten(axis, extents);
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

template <class X, class... Integers, detail::Require<(detail::is_integer<Integers> && ...)> = 0>
[[nodiscard]] detail::Joint<X> permute(const X& x, Integer first, Integer second, Integers... rest) {
    return x.permute(first, second, rest...);
}

template <class X>
[[nodiscard]] detail::Joint<X> movedim(const X& x, Axis source, Axis destination) {
    return x.movedim(source, destination);
}

template <class X>
[[nodiscard]] detail::Joint<X> broadcast_to(const X& x, const Shape& target) {
    return x.broadcast_to(target);
}

template <class X>
[[nodiscard]] detail::Joint<X> flip(const X& x, Axis axis) {
    return x.flip(axis);
}

template <class X, class Integers = detail::Braces, detail::IfIntegers<Integers> = 0>
[[nodiscard]] detail::Joint<X> flip(const X& x, const Integers& axes) {
    return x.flip(axes);
}

template <class X>
[[nodiscard]] detail::Joint<X> unfold(const X& x, Axis axis, Integer size, Integer step) {
    return x.unfold(axis, size, step);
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
[[nodiscard]] detail::Joint<X> select(const X& x, Axis axis, Integer index) {
    return x.select(axis, index);
}

template <class X>
[[nodiscard]] List<detail::Joint<X>> split(const X& x, Integer size, Axis axis = 0) {
    return x.split(size, axis);
}

template <class X, class Integers = detail::Braces, detail::IfIntegers<Integers> = 0>
[[nodiscard]] List<detail::Joint<X>> split(const X& x, const Integers& sizes, Axis axis = 0) {
    return x.split(sizes, axis);
}

template <class X>
[[nodiscard]] List<detail::Joint<X>> chunk(const X& x, Integer count, Axis axis = 0) {
    return x.chunk(count, axis);
}

template <class X>
[[nodiscard]] List<detail::Joint<X>> unbind(const X& x, Axis axis = 0) {
    return x.unbind(axis);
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
[[nodiscard]] detail::Joint<X> diagonal(const X& x, Integer offset, Axis a = -2, Axis b = -1) {
    return x.diagonal(offset, a, b);
}

template <class X>
[[nodiscard]] detail::Joint<X> diag_embed(const X& x) {
    return x.diag_embed();
}

template <class X>
[[nodiscard]] detail::Joint<X> diag_embed(const X& x, Integer offset, Axis a = -2, Axis b = -1) {
    return x.diag_embed(offset, a, b);
}

template <class X>
[[nodiscard]] detail::Joint<X> diag(const X& x, Integer offset = 0) {
    return x.diag(offset);
}

template <class X>
[[nodiscard]] detail::Joint<X> trace(const X& x) {
    return x.trace();
}

template <class X>
[[nodiscard]] detail::Joint<X> pad(const X& x, Axis axis, Integer before, Integer after, PadMode mode) {
    return x.pad(axis, before, after, mode);
}

template <class X>
[[nodiscard]] detail::Joint<X> tile(const X& x, const Dims& counts) {
    return x.tile(counts);
}

template <class X, class Counts>
[[nodiscard]] detail::Joint<X> repeat_interleave(const X& x, const Counts& counts) {
    return x.repeat_interleave(counts);
}

template <class X, class Counts>
[[nodiscard]] detail::Joint<X> repeat_interleave(const X& x, const Counts& counts, Axis axis) {
    return x.repeat_interleave(counts, axis);
}

template <class X>
[[nodiscard]] detail::Joint<X> roll(const X& x, Integer shift) {
    return x.roll(shift);
}

template <class X>
[[nodiscard]] detail::Joint<X> roll(const X& x, Integer shift, Axis axis) {
    return x.roll(shift, axis);
}

template <class X, class Integers = detail::Braces, detail::IfIntegers<Integers> = 0>
[[nodiscard]] detail::Joint<X> roll(const X& x, const Integers& shifts, const Axes& axes) {
    return x.roll(shifts, axes);
}

} // namespace nabla
