// The views and rearrangements that Tensor and Var share. This file declares; ops/ defines each one once, for both.
#pragma once

#include "linear_algebra.hpp"

namespace nabla {
namespace detail {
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
    [[nodiscard]] Self squeeze() const;
    [[nodiscard]] Self squeeze(Axis axis) const;
    [[nodiscard]] Self unsqueeze(Axis axis) const;
    [[nodiscard]] Self transpose() const { return transpose(-2, -1); }
    [[nodiscard]] Self transpose(Axis a, Axis b) const;
    [[nodiscard]] Self permute(const Axes& order) const;
    [[nodiscard]] Self broadcast_to(const Shape& target) const;
    [[nodiscard]] Self flip(Axis axis) const;

    // Pieces.

    [[nodiscard]] Self narrow(Axis axis, Integer start, Integer length) const;
    [[nodiscard]] Self slice(Axis axis, Integer start, Integer stop, Integer step = 1) const;
    [[nodiscard]] Self slice_axis0(Integer index) const;
    [[nodiscard]] List<Self> split(Integer size, Axis axis = 0) const;
    [[nodiscard]] Self pad(Axis axis, Integer before, Integer after, Scalar value = 0) const;
    [[nodiscard]] Self tril(Integer k = 0) const;
    [[nodiscard]] Self triu(Integer k = 0) const;
    [[nodiscard]] Self diagonal() const;
    [[nodiscard]] Self diag_embed() const;
    [[nodiscard]] Self trace() const;

protected:
    using Inspection<Self>::self;
};

} // namespace bases

using bases::ShapeMethods;

} // namespace detail
} // namespace nabla
