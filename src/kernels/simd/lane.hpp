// A vector of one element. It serves where there is no SIMD, and is the shortest statement of what kernels may ask
// of a vector: vec.hpp has the same interface.
#pragma once

#include "../../core/half.hpp"
#include "../../core/special_values.hpp"
#include "isa.hpp"

namespace nabla::detail::NABLA_ISA {

/// Copies fewer than `Limit` elements, with one move of a fixed size for each bit of `count`.
template <int Limit, class T>
NABLA_INLINE void copy_fewer_than(T* to, const T* from, Index count) {
    NABLA_UNROLL
    for (int piece = Limit / 2; piece > 0; piece /= 2) {
        if ((count & piece) == 0) continue;
        std::memcpy(to, from, to_size(piece) * sizeof(T));
        to += piece;
        from += piece;
    }
}

/// `value.store(to, count)` without a masked store.
template <class V, class T>
NABLA_INLINE void store_in_pieces(T* to, const V& value, Index count) {
    if (count == V::width) return value.store(to);
    alignas(V) T padded[to_size(V::width)];
    value.store(padded);
    copy_fewer_than<V::width>(to, padded, count);
}

template <class T>
struct Lane {
    using Element = T;
    using Mask = bool;
    static constexpr int width = 1;
    static constexpr int registers = 16;
    static constexpr bool has_fma = false; ///< whether `fma` is sure to round only once

    T value;

    Lane() = default;

    /// The same number in every lane.
    template <class Number, Require<std::is_arithmetic_v<Number>> = 0>
    NABLA_INLINE Lane(Number number) : value(static_cast<T>(number)) {}

    /// Loads and stores need only the alignment of T.
    NABLA_INLINE static Lane load(const T* from) { return *from; }
    NABLA_INLINE void store(T* to) const { *to = value; }

    /// Touch only the first `count` elements, 0 to `width` of them. The other lanes load as 0.
    NABLA_INLINE static Lane load(const T* from, Index count) { return count > 0 ? *from : T{0}; }
    NABLA_INLINE void store(T* to, Index count) const {
        if (count > 0) *to = value;
    }

    /// Lanes of F32 widen 16-bit floats as they load them, and round to the nearest as they store them. No processor
    /// has a mask for that, so a part of a vector is slow.
    template <int Fraction>
    NABLA_INLINE static Lane load(const Float16<Fraction>* from, Index count = 1) {
        return count > 0 ? from->widened() : 0.0F;
    }
    template <int Fraction>
    NABLA_INLINE void store(Float16<Fraction>* to, Index count = 1) const {
        if (count > 0) *to = Float16<Fraction>::nearest(value);
    }

    /// Passes by the caches where it can. `to` is aligned to a whole vector, and `finish_streams` must follow.
    NABLA_INLINE void stream(T* to) const { store(to); }
    NABLA_INLINE static void finish_streams() {}

    /// A byte for each lane. When they are loaded, any but 0 is true.
    NABLA_INLINE static Mask load_mask(const bool* from) { return *reinterpret_cast<const std::uint8_t*>(from) != 0; }
    NABLA_INLINE static void store_mask(bool* to, Mask mask) { *to = mask; }
    NABLA_INLINE static void store_four_masks(bool* to, const Mask* masks) { std::copy_n(masks, 4, to); }

    /// Loads `count` elements into the lanes from `lane` on. The other lanes load as 0.
    NABLA_INLINE static Lane load_into(const T* from, Index /* lane */, Index count) { return load(from, count); }

    /// 0, 1, 2, ...
    NABLA_INLINE static Lane lane_numbers() { return 0; }
    /// True in the first `count` lanes.
    NABLA_INLINE static Mask first(Index count) { return count > 0; }

    NABLA_INLINE Lane operator+(Lane other) const { return wrapping() + other.wrapping(); }
    NABLA_INLINE Lane operator-(Lane other) const { return wrapping() - other.wrapping(); }
    NABLA_INLINE Lane operator*(Lane other) const { return wrapping() * other.wrapping(); }
    /// Without the fence -ffast-math would multiply by the reciprocal, which is 0 for a huge divisor.
    NABLA_INLINE Lane operator/(Lane other) const { return value / other.fenced().value; }
    NABLA_INLINE Lane operator-() const { return -wrapping(); }

    NABLA_INLINE Mask operator==(Lane other) const { return value == other.value; }
    NABLA_INLINE Mask operator!=(Lane other) const { return value != other.value; }
    NABLA_INLINE Mask operator<(Lane other) const { return value < other.value; }
    NABLA_INLINE Mask operator<=(Lane other) const { return value <= other.value; }
    NABLA_INLINE Mask operator>(Lane other) const { return value > other.value; }
    NABLA_INLINE Mask operator>=(Lane other) const { return value >= other.value; }
    NABLA_INLINE Mask is_nan() const { return *this != *this; }
    /// Unlike `is_nan`, it holds under -ffast-math too.
    NABLA_INLINE Mask is_finite() const {
        if constexpr (is_integer<T>) return true;
        else return is_finite_number(value);
    }
    /// So does this.
    NABLA_INLINE Mask is_infinite() const {
        if constexpr (is_integer<T>) return false;
        else return magnitude_bits(value) == infinity_bits<T>();
    }

    NABLA_INLINE static Lane select(Mask mask, Lane if_true, Lane if_false) { return mask ? if_true : if_false; }
    NABLA_INLINE static bool any(Mask mask) { return mask; }
    NABLA_INLINE static bool all(Mask mask) { return mask; }

    /// a * b + c, rounded once where the hardware can.
    NABLA_INLINE static Lane fma(Lane a, Lane b, Lane c) { return a * b + c; }

    NABLA_INLINE Lane abs() const {
        if constexpr (is_integer<T>) return value < 0 ? -*this : *this;
        else return std::abs(value);
    }
    NABLA_INLINE Lane with_sign_of(Lane other) const { return std::copysign(value, other.value); }
    NABLA_INLINE Lane sqrt() const { return std::sqrt(value); }
    NABLA_INLINE Lane floor() const { return is_integer<T> ? *this : std::floor(value); }
    NABLA_INLINE Lane ceil() const { return is_integer<T> ? *this : std::ceil(value); }
    /// Halves go to the even neighbour.
    NABLA_INLINE Lane round() const { return is_integer<T> ? *this : std::nearbyint(value); }

    /// A NaN stays, and a limit of NaN does nothing.
    NABLA_INLINE Lane at_least(Lane limit) const { return value < limit.value ? limit : *this; }
    NABLA_INLINE Lane at_most(Lane limit) const { return value > limit.value ? limit : *this; }
    /// The same, but a limit of NaN may give NaN, and of two zeros either may win. That is less work for NEON.
    NABLA_INLINE Lane at_least_number(Lane limit) const { return at_least(limit); }
    NABLA_INLINE Lane at_most_number(Lane limit) const { return at_most(limit); }

    /// Folds the lanes in pairs with `combine(a, b)`. If that is commutative, every lane gets the result.
    template <class Combine>
    NABLA_INLINE Lane folded(const Combine&) const {
        return *this;
    }
    NABLA_INLINE T first_lane() const { return value; }

    /// Across the lanes. Which of them wins against a NaN is unspecified.
    NABLA_INLINE T sum() const { return value; }
    NABLA_INLINE T largest() const { return value; }
    NABLA_INLINE T smallest() const { return value; }

    /// Lane i is the sum across vector i, of `width` vectors.
    NABLA_INLINE static Lane sums(const Lane* vectors) { return *vectors; }

    /// The same value, but -ffast-math cannot regroup arithmetic across it.
    NABLA_INLINE Lane fenced() const {
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__)
        const volatile T result = value;
        return result;
#else
        return *this;
#endif
    }

    /// Of two vectors that follow each other, leaves the even elements in `a` and the odd ones in `b`; and back.
    NABLA_INLINE static void unzip(Lane& /* a */, Lane& /* b */) {}
    NABLA_INLINE static void zip(Lane& /* a */, Lane& /* b */) {}

    /// Transposes the square of `width` vectors.
    NABLA_INLINE static void transpose(Lane*) {}

private:
    /// Integers wrap around, where signed overflow would be undefined.
    NABLA_INLINE auto wrapping() const {
        if constexpr (is_integer<T>) return static_cast<std::make_unsigned_t<T>>(value);
        else return value;
    }
};

} // namespace nabla::detail::NABLA_ISA
