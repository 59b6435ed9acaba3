// The ways of indexing that Tensor and Var share. This file declares; ops/ defines each one once, for both.
#pragma once

#include "shapes.hpp"

namespace nabla {
namespace detail {
namespace bases {

template <class Self>
class IndexMethods : public ShapeMethods<Self> {
public:
    /// `const`, so that `x[i] = y` and `x[i] += y`, which would change only a temporary, do not compile.
    [[nodiscard]] const Self operator[](Integer index) const {
        return self().slice_axis0(index);
    } // NOLINT(*-const-return-type)
    [[nodiscard]] Tensor one_hot(Integer classes, DType dtype = DType::F32) const;
    template <class Indices>
    [[nodiscard]] For<Self, Indices> take(const Indices& indices, Axis axis = 0) const;
    template <class Indices>
    [[nodiscard]] For<Self, Indices> gather(const Indices& indices, Axis axis) const;
    template <class Indices, class Values>
    [[nodiscard]] For<Joint<Self, Values>, Indices> scatter_add(const Indices& indices, const Values& values,
                                                                Axis axis) const;

protected:
    using Inspection<Self>::self;
};

} // namespace bases

using bases::IndexMethods;

} // namespace detail
} // namespace nabla
