// The 8-bit floats that files may hold. Every value of each of them is a value of BF16.
#pragma once

#include "../core/config.hpp"

namespace nabla::detail {

/// E4M3 and E5M2 are those of Micikevicius et al., "FP8 formats for deep learning", 2022. The FNUZ forms (Noune et al.,
/// "8-bit numerical formats for deep neural networks", 2022) are finite, and have their one NaN in the place of -0.
/// E8M0 is a bare exponent, the scale of the Open Compute Project's microscaling formats.
enum class Float8 : std::uint8_t { No, E4M3, E5M2, E4M3Fnuz, E5M2Fnuz, E8M0 };

/// The bits of the BF16 that equals this byte.
NABLA_LAZY std::uint16_t widen_float8(Float8 format, int byte) {
    constexpr std::uint16_t infinity = 0x7f80, nan = 0x7fc0, two_to_minus_127 = 0x40;
    if (format == Float8::E8M0)
        return byte == 0xff ? nan : byte == 0 ? two_to_minus_127 : static_cast<std::uint16_t>(byte << 7);
    const bool is_fnuz = format == Float8::E4M3Fnuz || format == Float8::E5M2Fnuz;
    const int fraction_bits = format == Float8::E4M3 || format == Float8::E4M3Fnuz ? 3 : 2;
    const int bias = (1 << (6 - fraction_bits)) - (is_fnuz ? 0 : 1);
    const int sign = (byte & 0x80) << 8, magnitude = byte & 0x7f;
    if (is_fnuz ? byte == 0x80 : magnitude > (format == Float8::E4M3 ? 0x7e : 0x7c)) return nan;
    if (format == Float8::E5M2 && magnitude == 0x7c) return static_cast<std::uint16_t>(sign | infinity);
    if (magnitude == 0) return static_cast<std::uint16_t>(sign);
    int bits = magnitude << (7 - fraction_bits), exponent = 127 - bias;
    for (; bits < 0x80; bits *= 2) --exponent; // a subnormal number is a normal one in BF16
    return static_cast<std::uint16_t>(sign | (bits + (exponent << 7)));
}

} // namespace nabla::detail
