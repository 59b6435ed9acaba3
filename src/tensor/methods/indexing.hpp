// The ways of indexing that Tensor and Var share. This file declares; ops/ defines each one once, for both.
#pragma once

#include "../subscripts.hpp"
#include "shapes.hpp"

namespace nabla {

/// How `scatter_reduce` joins the values that land on one element.
enum class ScatterMode : std::uint8_t { Sum, Product, Mean, Max, Min };

namespace detail {
namespace bases {

template <class Self>
class IndexMethods : public ShapeMethods<Self> {
public:
    // NumPy's indexing. The results are `const`, so that `x[i] = y` and `x[i] += y`, which would change only a
    // temporary, do not compile.

    // NOLINTBEGIN(*-const-return-type)
    [[nodiscard]] const Self operator[](Integer index) const;
    [[nodiscard]] const Self operator[](const MixedSubscripts& subscripts) const;
    template <class... Xs, Require<(sizeof...(Xs) > 0) && (is_subscript<Xs> && ...)> = 0>
    [[nodiscard]] const Self operator()(const Xs&... subscripts) const;
    // NOLINTEND(*-const-return-type)

    // For a range-`for`. As members they would make `std::begin` take a tensor for a container, as nn::Members does.
    friend RowIterator<Self> begin(const Self& x) { return {&x, 0}; }
    friend RowIterator<Self> end(const Self& x) { return {&x, x.row_count()}; }

    // By indices along one axis.

    [[nodiscard]] Tensor one_hot(Integer classes, DType dtype = DType::F32) const;
    template <class Indices>
    [[nodiscard]] For<Self, Indices> take(const Indices& indices, Axis axis = 0) const;
    template <class Indices, class Values>
    [[nodiscard]] For<Joint<Self, Values>, Indices> index_add(const Indices& indices, const Values& values,
                                                              Axis axis = 0) const;
    template <class Indices>
    [[nodiscard]] For<Self, Indices> gather(const Indices& indices, Axis axis) const;
    template <class Indices, class Values>
    [[nodiscard]] For<Mixed<Self, Values>, Indices> scatter(const Indices& indices, const Values& values,
                                                            Axis axis) const;
    template <class Indices, class Values>
    [[nodiscard]] For<Joint<Self, Values>, Indices> scatter_add(const Indices& indices, const Values& values,
                                                                Axis axis) const;
    template <class Indices, class Values>
    [[nodiscard]] For<Joint<Self, Values>, Indices> scatter_reduce(const Indices& indices, const Values& values,
                                                                   Axis axis, ScatterMode mode,
                                                                   Flag include_self = true) const;

    // By masks.

    template <class Mask, class Value>
    [[nodiscard]] For<Mixed<Self, Value>, Mask> masked_fill(const Mask& mask, const Value& value) const;
    template <class Mask>
    [[nodiscard]] For<Self, Mask> masked_select(const Mask& mask) const;
    [[nodiscard]] Tensor nonzero() const;
    [[nodiscard]] Tensor count_nonzero() const;
    [[nodiscard]] Tensor count_nonzero(const Axes& axes, Flag keep_dims = false) const;

protected:
    using Inspection<Self>::self;

private:
    Index row_count() const;
};

} // namespace bases

using bases::IndexMethods;

} // namespace detail
} // namespace nabla
