// What Tensor and Var both tell about themselves. This file declares; reading.hpp, creation.hpp, printing.hpp
// and ops/conversion.hpp define.
#pragma once

#include "../../core/dtype.hpp"
#include "../../core/shape.hpp"
#include "../device.hpp"

namespace nabla {

class Tensor;
class Var;

namespace detail {

template <class X>
using Plain = std::remove_cv_t<std::remove_reference_t<X>>;

template <class X>
inline constexpr bool is_var = std::is_same_v<Plain<X>, Var>;

template <class X>
inline constexpr bool is_array = is_var<X> || std::is_same_v<Plain<X>, Tensor>;

template <class X>
inline constexpr bool is_number =
    std::is_arithmetic_v<Plain<X>> || is_float16<Plain<X>> || std::is_same_v<Plain<X>, Scalar>;

/// The result of an operation on these Tensors and Vars: a Var if any of them is one.
template <class... Xs>
using Joint = std::enable_if_t<(is_array<Xs> && ...), std::conditional_t<(is_var<Xs> || ...), Var, Tensor>>;

/// The same, where all but one may be numbers.
template <class... Xs>
using Mixed = std::enable_if_t<((is_array<Xs> || is_number<Xs>)&&...) && (is_array<Xs> || ...),
                               std::conditional_t<(is_var<Xs> || ...), Var, Tensor>>;

/// `T`, if `Xs` are valid operands.
template <class T, class... Xs>
using For = std::conditional_t<true, T, Mixed<Xs...>>;

namespace bases {

/// A base of Tensor and Var (`Self`). Members of a class template are compiled only when called.
template <class Self>
class Inspection {
public:
    [[nodiscard]] Shape shape() const;
    /// In elements. They may be zero or negative.
    [[nodiscard]] Strides strides() const;
    [[nodiscard]] int rank() const;
    [[nodiscard]] std::int64_t numel() const;
    /// The extent of one axis.
    [[nodiscard]] std::int64_t size(Axis axis) const;
    [[nodiscard]] DType dtype() const;
    [[nodiscard]] Device device() const;
    [[nodiscard]] bool is_contiguous() const;
    /// The strides that read this tensor as one of shape `target`.
    [[nodiscard]] Strides broadcast_strides(const Shape& target) const;

    [[nodiscard]] Self dtype(DType target) const;
    [[nodiscard]] Self f32() const { return dtype(DType::F32); }
    [[nodiscard]] Self f64() const { return dtype(DType::F64); }
    [[nodiscard]] Self on(Device target) const;
    [[nodiscard]] Self contiguous() const;
    [[nodiscard]] Self clone() const;
    [[nodiscard]] Tensor full_like(Scalar value) const;

    /// The only element.
    [[nodiscard]] double item() const;
    /// Whether the only element is other than 0, for `if (x)`.
    explicit operator bool() const;
    [[nodiscard]] double at(const Dims& position) const;
    template <class... Integers, Require<(is_integer<Integers> && ...)> = 0>
    [[nodiscard]] double at(Integer first, Integer second, Integers... rest) const {
        return at(Dims(first.value, second.value, rest...));
    }
    template <class T = float>
    [[nodiscard]] std::vector<T> to_vector() const;
    template <class T = float>
    [[nodiscard]] std::vector<std::vector<T>> to_vector2d() const;
    /// The elements of a contiguous tensor of T, for as long as this handle keeps its value.
    template <class T = float>
    [[nodiscard]] const T* data() const&;
    template <class T = float>
    const T* data() const&& = delete; // the pointer would dangle
    /// Writes `numel()` elements, last axis fastest.
    template <class T>
    void copy_to(T* target) const;
    [[nodiscard]] std::string to_string() const;

protected:
    const Self& self() const { return static_cast<const Self&>(*this); }
    Self&& expiring() { return static_cast<Self&&>(*this); }
};

} // namespace bases

using bases::Inspection;

} // namespace detail
} // namespace nabla
