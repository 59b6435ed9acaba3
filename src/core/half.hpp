// The two 16-bit floating-point formats. They only store numbers: arithmetic happens in float.
#pragma once

#include "config.hpp"

namespace nabla::detail {

/// The bits of the 16-bit float that is nearest to `value`, with ties to even.
NABLA_NOINLINE inline std::uint16_t nearest_float16(double value, int fraction_bits) {
    constexpr std::uint64_t hidden_one = std::uint64_t{1} << 52, wide_infinity = std::uint64_t{0x7FF} << 52;
    const int bias = (1 << (14 - fraction_bits)) - 1;
    const std::uint32_t infinity = (0x7FFFU >> fraction_bits) << fraction_bits;
    const auto wide = bit_cast<std::uint64_t>(value);
    const std::uint64_t magnitude = wide & (wide_infinity | (hidden_one - 1));
    const int exponent = static_cast<int>(magnitude >> 52) - 1023 + bias;
    const int dropped = 52 - fraction_bits + std::max(1 - exponent, 0); // subnormal results keep fewer bits

    std::uint32_t result = 0;
    if (magnitude > wide_infinity) {
        // A NaN becomes a quiet one and keeps its first digits, as it does in the processors' own conversions.
        result = static_cast<std::uint32_t>((magnitude | hidden_one / 2) >> (52 - fraction_bits)) & 0x7FFFU;
    } else if (dropped <= 53) {
        const std::uint64_t significand = (magnitude & (hidden_one - 1)) | hidden_one;
        const std::uint64_t nearly_half = (std::uint64_t{1} << (dropped - 1)) - 1 + ((significand >> dropped) & 1);
        // The hidden one, and any carry out of the rounding, add themselves to the exponent.
        result = static_cast<std::uint32_t>(std::max(exponent - 1, 0) << fraction_bits);
        result = std::min(result + static_cast<std::uint32_t>((significand + nearly_half) >> dropped), infinity);
    }
    return static_cast<std::uint16_t>(wide == magnitude ? result : result | 0x8000U);
}

/// A sign bit, `15 - FractionBits` bits of exponent and the fraction, laid out as IEEE 754 does.
template <int FractionBits>
struct Float16 {
    std::uint16_t bits;

    static constexpr int bias = (1 << (14 - FractionBits)) - 1;
    static constexpr std::uint32_t infinity = (0x7FFFU >> FractionBits) << FractionBits;

    Float16() = default;
    Float16(float value) : Float16(nearest(value)) {}
    template <class Number, Require<std::is_arithmetic_v<Number>> = 0>
    Float16(Number value) : Float16(nearest(static_cast<double>(value))) {}
    operator float() const { return widened(); }

    static constexpr Float16 from_bits(std::uint16_t pattern) {
        Float16 result{};
        result.bits = pattern;
        return result;
    }

    /// A double does not pass through float, which would round it twice.
    static Float16 nearest(double value) { return from_bits(nearest_float16(value, FractionBits)); }

    /// Without vectors whole tensors pass through here, so the usual case, a result with all its digits, needs no call.
    static Float16 nearest(float value) {
        constexpr int dropped = 23 - FractionBits;
        const auto wide = bit_cast<std::uint32_t>(value);
        const std::uint32_t magnitude = wide & 0x7FFFFFFFU;
        constexpr std::uint32_t rebias = std::uint32_t{127 - bias} << 23;
        // BF16 has the subnormal numbers of float. Zero needs no branch, which sparse data would mispredict.
        const bool is_subnormal = rebias > 0 && magnitude - 1 < rebias + (1U << 23) - 1;
        if (is_subnormal || magnitude >= rebias + (infinity << dropped)) return nearest(static_cast<double>(value));
        const std::uint32_t rebiased = std::max(magnitude, rebias) - rebias;
        const std::uint32_t rounded = (rebiased + (1U << (dropped - 1)) - 1 + ((rebiased >> dropped) & 1)) >> dropped;
        return from_bits(static_cast<std::uint16_t>(rounded | ((wide >> 16) & 0x8000U)));
    }

    float widened() const {
        if constexpr (bias == 127) {
            return bit_cast<float>(std::uint32_t{bits} << 16);
        } else {
            const std::uint32_t sign = (std::uint32_t{bits} & 0x8000U) << 16;
            const std::uint32_t magnitude = bits & 0x7FFFU;
            if (magnitude < (1U << FractionBits)) {
                constexpr float smallest = 1.0F / (1 << (bias - 1 + FractionBits));
                return bit_cast<float>(sign | bit_cast<std::uint32_t>(static_cast<float>(magnitude) * smallest));
            }
            const std::uint32_t rebias = magnitude >= infinity ? 255 - (2 * bias + 1) : 127 - bias;
            return bit_cast<float>(sign | ((magnitude << (23 - FractionBits)) + (rebias << 23)));
        }
    }
};

using Half = Float16<10>;
using BFloat16 = Float16<7>;

template <class T>
inline constexpr bool is_float16 = std::is_same_v<T, Half> || std::is_same_v<T, BFloat16>;

} // namespace nabla::detail

namespace nabla {

/// The elements of F16 and BF16 tensors. Each is made from any number, by rounding to the nearest, and converts to
/// float, in which all arithmetic on it happens. `bits` and `from_bits` give and take its 16 bits.
using detail::BFloat16;
using detail::Half;

} // namespace nabla
