// The views and rearrangements that Tensor and Var share. This file declares; ops/ defines each one once, for both.
#pragma once

#include "linear_algebra.hpp"

namespace nabla {

/// What `pad` puts around `a b c`.
enum class PadMode : std::uint8_t {
    Constant,  ///< 0 0 | a b c | 0 0
    Reflect,   ///< c b | a b c | b a
    Replicate, ///< a a | a b c | c c
    Circular,  ///< b c | a b c | a b
};

namespace detail {

/// Braces let a template deduce nothing, so they take this default. It wins over an overload for one integer.
using Braces = std::initializer_list<Integer>;

/// Admits braces, Dims, a List or a vector of integers.
template <class Integers>
using IfIntegers = decltype(Integer(*std::declval<const Integers&>().begin()), 0);

namespace bases {

template <class Self>
class ShapeMethods : public LinearAlgebra<Self> {
public:
    // Shape: views, wherever the strides allow.

    [[nodiscard]] Self reshape(const Dims& extents) const;
    template <class... Integers, Require<(is_integer<Integers> && ...)> = 0>
    [[nodiscard]] Self reshape(Integer first, Integer second, Integers... rest) const {
        return reshape(Dims(first.value, second.value, rest...));
    }
    [[nodiscard]] Self flatten(Axis start = 0, Axis end = -1) const;
    [[nodiscard]] Self unflatten(Axis axis, const Dims& extents) const;
    [[nodiscard]] Self squeeze() const;
    [[nodiscard]] Self squeeze(Axis axis) const;
    [[nodiscard]] Self unsqueeze(Axis axis) const;
    [[nodiscard]] Self transpose() const { return transpose(-2, -1); }
    [[nodiscard]] Self transpose(Axis a, Axis b) const;
    [[nodiscard]] Self permute(const Axes& order) const;
    template <class... Integers, Require<(is_integer<Integers> && ...)> = 0>
    [[nodiscard]] Self permute(Integer first, Integer second, Integers... rest) const {
        return permute(Axes(first.value, second.value, rest...));
    }
    [[nodiscard]] Self movedim(Axis source, Axis destination) const;
    [[nodiscard]] Self broadcast_to(const Shape& target) const;
    [[nodiscard]] Self flip(Axis axis) const;
    template <class Integers = Braces, IfIntegers<Integers> = 0>
    [[nodiscard]] Self flip(const Integers& axes) const;
    /// Windows of `size` positions, `step` apart. `axis` counts the windows, and a new last axis runs through each.
    [[nodiscard]] Self unfold(Axis axis, Integer size, Integer step) const;

    // Pieces.

    [[nodiscard]] Self narrow(Axis axis, Integer start, Integer length) const;
    [[nodiscard]] Self slice(Axis axis, Integer start, Integer stop, Integer step = 1) const;
    [[nodiscard]] Self slice_axis0(Integer index) const;
    [[nodiscard]] Self select(Axis axis, Integer index) const;
    [[nodiscard]] List<Self> split(Integer size, Axis axis = 0) const;
    template <class Integers = Braces, IfIntegers<Integers> = 0>
    [[nodiscard]] List<Self> split(const Integers& sizes, Axis axis = 0) const;
    /// At most `count` pieces, of which only the last may be shorter.
    [[nodiscard]] List<Self> chunk(Integer count, Axis axis = 0) const;
    [[nodiscard]] List<Self> unbind(Axis axis = 0) const;
    [[nodiscard]] Self pad(Axis axis, Integer before, Integer after, Scalar value = 0) const;
    [[nodiscard]] Self tril(Integer k = 0) const;
    [[nodiscard]] Self triu(Integer k = 0) const;
    [[nodiscard]] Self diagonal() const;
    /// `offset` places above the main diagonal of axes `a` and `b`. It becomes the last axis.
    [[nodiscard]] Self diagonal(Integer offset, Axis a = -2, Axis b = -1) const;
    [[nodiscard]] Self diag_embed() const;
    [[nodiscard]] Self diag_embed(Integer offset, Axis a = -2, Axis b = -1) const;
    /// The diagonal matrix of a vector, or the diagonal of a matrix.
    [[nodiscard]] Self diag(Integer offset = 0) const;
    [[nodiscard]] Self trace() const;

    // Repetition. Without an axis, a call works on the elements in a row.

    [[nodiscard]] Self pad(Axis axis, Integer before, Integer after, PadMode mode) const;
    [[nodiscard]] Self tile(const Dims& counts) const;
    [[nodiscard]] Self repeat_interleave(Integer count) const;
    [[nodiscard]] Self repeat_interleave(Integer count, Axis axis) const;
    template <class Counts, Require<is_array<Counts>> = 0>
    [[nodiscard]] Self repeat_interleave(const Counts& counts) const;
    template <class Counts, Require<is_array<Counts>> = 0>
    [[nodiscard]] Self repeat_interleave(const Counts& counts, Axis axis) const;
    [[nodiscard]] Self roll(Integer shift) const;
    [[nodiscard]] Self roll(Integer shift, Axis axis) const;
    template <class Integers = Braces, IfIntegers<Integers> = 0>
    [[nodiscard]] Self roll(const Integers& shifts, const Axes& axes) const;

protected:
    using Inspection<Self>::self;
};

} // namespace bases

using bases::ShapeMethods;

} // namespace detail
} // namespace nabla
