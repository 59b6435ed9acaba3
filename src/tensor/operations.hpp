// The methods that Tensor and Var share: the elementwise ones here, and each other family in a base class in methods/.
// These files declare; ops/ defines each method once, for both.
#pragma once

#include "elementwise_list.hpp"
#include "methods/windows.hpp"

namespace nabla::detail {

template <class Op, class Result, class... Operands>
Result elementwise(Operands&&... operands);

template <class Op, class... Operands>
void map_into(Tensor output, const Operands&... operands);

namespace bases {

template <class Self>
class Operations : public WindowMethods<Self> {
    using Inspection<Self>::expiring;
    using Inspection<Self>::self;

public:
    // Elementwise. A temporary that alone owns its buffer gives it to the result.

#define NABLA_X(name, Struct)                                                                                          \
    [[nodiscard]] Self name() const& { return elementwise<op::Struct, Self>(self()); }                                 \
    [[nodiscard]] Self name()&& { return elementwise<op::Struct, Self>(expiring()); }
    NABLA_UNARY_OPS(NABLA_X)
#undef NABLA_X

#define NABLA_X(name, Struct)                                                                                          \
    template <class Other>                                                                                             \
    [[nodiscard]] Mixed<Self, Other> name(Other&& other) const& {                                                      \
        return elementwise<op::Struct, Mixed<Self, Other>>(self(), std::forward<Other>(other));                        \
    }                                                                                                                  \
    template <class Other>                                                                                             \
    [[nodiscard]] Mixed<Self, Other> name(Other&& other)&& {                                                           \
        return elementwise<op::Struct, Mixed<Self, Other>>(expiring(), std::forward<Other>(other));                    \
    }
    NABLA_BINARY_OPS(NABLA_X)
#undef NABLA_X

#define NABLA_X(name, Struct)                                                                                          \
    template <class X = Self>                                                                                          \
    [[nodiscard]] For<Tensor, X> name() const {                                                                        \
        return elementwise<op::Struct, For<Tensor, X>>(self());                                                        \
    }
    NABLA_TEST_OPS(NABLA_X)
#undef NABLA_X

#define NABLA_X(name, Struct)                                                                                          \
    template <class Other>                                                                                             \
    [[nodiscard]] For<Tensor, Self, Other> name(const Other& other) const {                                            \
        return elementwise<op::Struct, For<Tensor, Self, Other>>(self(), other);                                       \
    }
    NABLA_COMPARISON_OPS(NABLA_X)
#undef NABLA_X

    [[nodiscard]] Tensor bitwise_not() const;

    /// These take any dtype, in which all but 0 is true.
    [[nodiscard]] Tensor logical_not() const;
    template <class Other>
    [[nodiscard]] For<Tensor, Self, Other> logical_and(const Other& other) const;
    template <class Other>
    [[nodiscard]] For<Tensor, Self, Other> logical_or(const Other& other) const;
    template <class Other>
    [[nodiscard]] For<Tensor, Self, Other> logical_xor(const Other& other) const;

    [[nodiscard]] Self scaled(Scalar factor) const& { return mul(factor); }
    [[nodiscard]] Self scaled(Scalar factor) && { return expiring().mul(factor); }
    [[nodiscard]] Self clamp(Scalar lo, Scalar hi) const& { return elementwise<op::Clamp, Self>(self(), lo, hi); }
    [[nodiscard]] Self clamp(Scalar lo, Scalar hi) && { return elementwise<op::Clamp, Self>(expiring(), lo, hi); }
    template <class Lo, class Hi, Require<is_array<Lo> || is_array<Hi>> = 0>
    [[nodiscard]] Mixed<Self, Lo, Hi> clamp(const Lo& lo, const Hi& hi) const {
        return elementwise<op::ClampByTensors, Mixed<Self, Lo, Hi>>(self(), lo, hi);
    }
    template <class Bound>
    [[nodiscard]] Mixed<Self, Bound> clamp_min(const Bound& lo) const;
    template <class Bound>
    [[nodiscard]] Mixed<Self, Bound> clamp_max(const Bound& hi) const;
    template <class End, class Weight>
    [[nodiscard]] Mixed<Self, End, Weight> lerp(const End& end, const Weight& weight) const {
        return elementwise<op::Lerp, Mixed<Self, End, Weight>>(self(), end, weight);
    }
    [[nodiscard]] Self deg2rad() const;
    [[nodiscard]] Self rad2deg() const;
    /// By default the infinities become the dtype's greatest and lowest numbers.
    [[nodiscard]] Self nan_to_num(Scalar nan = 0, std::optional<Scalar> posinf = {},
                                  std::optional<Scalar> neginf = {}) const;
    /// Whether `|x - other| <= atol + rtol * |other|`. An infinity is close only to itself.
    template <class Other>
    [[nodiscard]] For<Tensor, Self, Other> isclose(const Other& other, double rtol = 1e-5, double atol = 1e-8,
                                                   Flag equal_nan = false) const;

    /// With one slope, or one for each channel along axis 1.
    template <class Slopes>
    [[nodiscard]] Joint<Self, Slopes> prelu(const Slopes& slopes) const;
    [[nodiscard]] Self elu(double alpha = 1) const& { return elementwise<op::Elu, Self>(self(), alpha); }
    [[nodiscard]] Self elu(double alpha = 1) && { return elementwise<op::Elu, Self>(expiring(), alpha); }
    [[nodiscard]] Self leaky_relu(double slope = 0.01) const& {
        return elementwise<op::LeakyRelu, Self>(self(), slope);
    }
    [[nodiscard]] Self leaky_relu(double slope = 0.01) && {
        return elementwise<op::LeakyRelu, Self>(expiring(), slope);
    }
    [[nodiscard]] Self softmax(Axis axis = -1) const;
    [[nodiscard]] Self log_softmax(Axis axis = -1) const;
    [[nodiscard]] Tensor zeros_like() const;
    [[nodiscard]] Tensor ones_like() const;

    /// A backward kernel, for those who write a backward pass by hand.
    template <class X>
    [[nodiscard]] Joint<Self, X> relu_backward(const X& x) const;
};

} // namespace bases

using bases::Operations;

} // namespace nabla::detail
