// Element types, how they mix, and how one number becomes another.
#pragma once

#include "error.hpp"
#include "half.hpp"
#include "special_values.hpp"

namespace nabla {

/// `Boolean` is `Bool` for programs that include X11, which defines that word.
enum class DType : std::uint8_t { F32, F64, F16, BF16, I8, U8, I32, I64, Bool, Boolean = Bool };

inline void describe(detail::Message& message, DType dtype) {
    static constexpr const char* names[] = {"F32", "F64", "F16", "BF16", "I8", "U8", "I32", "I64", "Bool"};
    message.add(dtype <= DType::Bool ? names[static_cast<int>(dtype)] : "an invalid dtype");
}

#ifndef NABLA_NO_IO
inline std::ostream& operator<<(std::ostream& stream, DType dtype) { return detail::print(stream, dtype); }
#endif

namespace detail {

constexpr bool is_float(DType dtype) { return dtype <= DType::BF16; }

/// Calls `function` with a value of the C++ type that stores `dtype`.
template <class Function>
NABLA_INLINE constexpr decltype(auto) with_type(DType dtype, Function&& function) {
    switch (dtype) {
    case DType::F32: return function(float{});
    case DType::F64: return function(double{});
    case DType::F16: return function(Half{});
    case DType::BF16: return function(BFloat16{});
    case DType::I8: return function(std::int8_t{});
    case DType::U8: return function(std::uint8_t{});
    case DType::I32: return function(std::int32_t{});
    case DType::I64: return function(std::int64_t{});
    default: return function(bool{});
    }
}

/// The same, where `dtype` is known to be F32 or F64.
template <class Function>
NABLA_INLINE decltype(auto) with_float_type(DType dtype, Function&& function) {
    if (dtype == DType::F32) return function(float{});
    return function(double{});
}

/// The same, for the result of `compute_type`.
template <class Function>
NABLA_INLINE decltype(auto) with_compute_type(DType dtype, Function&& function) {
    if (dtype == DType::I64) return function(std::int64_t{});
    return with_float_type(dtype, function);
}

inline constexpr std::uint8_t element_sizes[] = {4, 8, 2, 2, 1, 1, 4, 8, 1};

constexpr Index size_of(DType dtype) { return dtype <= DType::Bool ? element_sizes[static_cast<int>(dtype)] : 1; }

/// The dtype for values of a C++ type. A type that we lack gets the next wider one, or the widest.
template <class T>
constexpr DType dtype_of() {
    static_assert(std::is_arithmetic_v<T> || is_float16<T>, "a tensor holds numbers");
    if constexpr (std::is_same_v<T, bool>) return DType::Bool;
    else if constexpr (is_float16<T>) return std::is_same_v<T, Half> ? DType::F16 : DType::BF16;
    else if constexpr (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::F32 : DType::F64;
    else if constexpr (sizeof(T) == 1) return std::is_signed_v<T> ? DType::I8 : DType::U8;
    else return sizeof(T) == 2 || (sizeof(T) == 4 && std::is_signed_v<T>) ? DType::I32 : DType::I64;
}

/// Whether a T has the very bits of an element of `dtype_of<T>()`.
template <class T>
inline constexpr bool is_stored_as_is = Index{sizeof(T)} == size_of(dtype_of<T>()) &&
                                        !(std::is_unsigned_v<T> && sizeof(T) == 8);

/// The dtype that arithmetic on `dtype` gives.
constexpr DType arithmetic_type(DType dtype) {
    return dtype == DType::F16 || dtype == DType::BF16 ? DType::F32 : dtype;
}

/// The dtype of results that need not be whole.
constexpr DType float_type(DType dtype) { return dtype == DType::F64 ? dtype : DType::F32; }

/// Kernels exist for F32, F64 and I64. This is the one that holds every value of `dtype`.
constexpr DType compute_type(DType dtype) { return is_float(dtype) ? float_type(dtype) : DType::I64; }

/// Truth values, then integers, then floats.
constexpr int category(DType dtype) {
    if (is_float(dtype)) return 2;
    return dtype == DType::Bool ? 0 : 1;
}

/// PyTorch's common type of two tensors.
constexpr DType promote(DType a, DType b) {
    if (a == b) return a;
    if (category(a) != category(b)) return category(a) > category(b) ? a : b;
    if (size_of(a) != size_of(b)) return size_of(a) > size_of(b) ? a : b;
    return is_float(a) ? DType::F32 : DType::I32; // F16 with BF16; I8 with U8
}

constexpr int significand_digits(DType dtype) {
    constexpr int digits[] = {24, 53, 11, 8};
    return is_float(dtype) ? digits[static_cast<int>(dtype)] : 0;
}

/// Whether every whole number from `low` to `high` is a value of `dtype`.
constexpr bool holds_whole_numbers(DType dtype, Index low, Index high) {
    if (dtype == DType::I64) return true;
    if (dtype == DType::Bool || dtype == DType::U8) return low >= 0 && high <= (dtype == DType::U8 ? 255 : 1);
    const Index limit = Index{1} << (is_float(dtype) ? significand_digits(dtype) : 8 * size_of(dtype) - 1);
    return low >= -limit && high <= (is_float(dtype) ? limit : limit - 1);
}

/// A cast that is defined for every value: floats saturate to integers and NaN becomes 0; integers wrap.
template <class To, class From>
NABLA_INLINE To convert(From value) {
    if constexpr (std::is_same_v<To, From>) {
        return value;
    } else if constexpr (is_float16<From>) {
        return convert<To>(value.widened());
    } else if constexpr (is_float16<To>) {
        return To::nearest(static_cast<std::conditional_t<std::is_same_v<From, float>, float, double>>(value));
    } else if constexpr (is_integer<To> && std::is_floating_point_v<From>) {
        using Limits = std::numeric_limits<To>;
        if (value >= static_cast<From>(Limits::max())) return Limits::max();
        if (value > static_cast<From>(Limits::min())) return static_cast<To>(value);
        return value < 0 ? Limits::min() : To{0};
    } else {
        return static_cast<To>(value); // NOLINT(bugprone-signed-char-misuse): I8 holds numbers
    }
}

} // namespace detail

/// Any C++ number, kept exactly: an `int64_t` does not pass through `double`.
class Scalar {
public:
    Scalar() = default;

    template <class Number, detail::Require<std::is_arithmetic_v<Number>> = 0>
    Scalar(Number value) {
        if constexpr (std::is_floating_point_v<Number>) {
            real_ = static_cast<double>(value);
            dtype_ = DType::F32;
        } else if (std::is_unsigned_v<Number> && static_cast<std::int64_t>(value) < 0) { // beyond I64
            real_ = static_cast<double>(value);
            dtype_ = DType::F32;
        } else {
            integer_ = static_cast<std::int64_t>(value); // NOLINT(bugprone-signed-char-misuse)
            dtype_ = std::is_same_v<Number, bool> ? DType::Bool : DType::I64;
        }
    }

    template <int FractionBits>
    Scalar(detail::Float16<FractionBits> value) : Scalar(value.widened()) {}

    /// The dtype that the number asks for when no tensor of its category decides: Bool, I64 or F32.
    DType dtype() const { return dtype_; }

    template <class T>
    T as() const {
        return dtype_ == DType::F32 ? detail::convert<T>(real_) : detail::convert<T>(integer_);
    }

private:
    union {
        std::int64_t integer_ = 0;
        double real_;
    };
    DType dtype_ = DType::I64;
};

} // namespace nabla
