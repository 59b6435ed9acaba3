// Between decimal digits and the bits of a number, in exact integer arithmetic, so that no locale, rounding mode or
// compiler flag has a say. std::from_chars takes floats only from GCC 11 and libc++ 20 on, and never those of 16 bits.
#pragma once

#include "../core/dtype.hpp"

namespace nabla::detail {

/// `bits` times 2^`twos`, and less than one such unit more if `has_more`. The top bit is set, unless the number is 0.
struct BinaryNumber {
    std::uint64_t bits = 0;
    int twos = 0;
    bool has_more = false;
};

/// The position of the highest bit that is set, in a number from 1 to 2^53. A double holds it in its exponent.
inline int top_bit(std::uint64_t number) {
    return static_cast<int>(bit_cast<std::uint64_t>(static_cast<double>(static_cast<Index>(number))) >> 52) - 1023;
}

/// `digits` over 10^`places`, for digits from 1 to 2^53 and at most 13 places. Two divisions give 64 bits of it.
inline BinaryNumber short_number(std::uint64_t digits, int places) {
    const int shift = 63 - top_bit(digits);
    if (places == 0) return {digits << shift, -shift, false};
    std::uint64_t fives = 5;
    for (int i = 1; i < places; ++i) fives *= 5;
    const std::uint64_t high = (digits << shift) / fives;
    const int zeros = 52 - top_bit(high >> 11);
    const std::uint64_t rest = (digits << shift) % fives << zeros;
    return {high << zeros | rest / fives, -shift - zeros - places, rest % fives != 0};
}

/// A whole number of many digits, with the short multiplication and division of Knuth's "Seminumerical Algorithms".
template <class = void>
class LongNumber {
public:
    /// No point halfway between two doubles has more, so later digits matter only if all are 0 or not.
    static constexpr int max_digits = 768;

    explicit LongNumber(std::uint64_t value = 0) {
        for (; value != 0; value >>= 32) limbs_[size_++] = static_cast<std::uint32_t>(value);
    }

    void multiply_add(std::uint32_t factor, std::uint64_t carry) {
        for (int i = 0; i < size_; ++i, carry >>= 32) {
            carry += std::uint64_t{limbs_[i]} * factor;
            limbs_[i] = static_cast<std::uint32_t>(carry);
        }
        if (carry != 0) limbs_[size_++] = static_cast<std::uint32_t>(carry);
    }

    /// The leading bits of this number times 10^`power`, which must lie between 1e-340 and 1e340. It is used up.
    NABLA_NOINLINE BinaryNumber times_ten_to(int power) {
        if (size_ == 0) return {};
        BinaryNumber result{0, power, false}; // ten is two times five
        // A quotient must keep 64 bits, and each division by 5 takes less than 75/1024 of a limb.
        if (const int added = 4 - power * 75 / 1024 - size_; power < 0 && added > 0) {
            for (int i = size_ + added - 1; i >= 0; --i) limbs_[i] = limb(i - added);
            size_ += added;
            result.twos -= 32 * added;
        }
        for (int left = std::abs(power); left > 0;) {
            std::uint32_t factor = 1;
            for (int i = 0; i < 13 && left > 0; ++i, --left) factor *= 5;
            if (power > 0) multiply_add(factor, 0);
            else result.has_more |= divide(factor) != 0;
        }
        const int zeros = 31 - top_bit(limb(size_ - 1));
        const std::uint64_t third = std::uint64_t{limb(size_ - 3)} << zeros;
        result.bits = (std::uint64_t{limb(size_ - 1)} << 32 | limb(size_ - 2)) << zeros | third >> 32;
        result.twos += 32 * (size_ - 2) - zeros;
        result.has_more |= third << 32 != 0;
        for (int i = 0; i < size_ - 3; ++i) result.has_more |= limbs_[i] != 0;
        return result;
    }

private:
    std::uint32_t limb(int i) const { return i >= 0 ? limbs_[i] : 0; }

    /// Gives the remainder.
    std::uint64_t divide(std::uint32_t divisor) {
        std::uint64_t rest = 0;
        for (int i = size_ - 1; i >= 0; --i, rest %= divisor) {
            rest = rest << 32 | limbs_[i];
            limbs_[i] = static_cast<std::uint32_t>(rest / divisor);
        }
        if (limbs_[size_ - 1] == 0) --size_;
        return rest;
    }

    std::uint32_t limbs_[88]; ///< the least significant first
    int size_ = 0;
};

/// How IEEE 754 lays out the floats of a dtype. The functions deal in magnitudes, which lack the sign bit.
template <class = void>
struct FloatFormat {
    explicit FloatFormat(DType dtype)
        : fraction_bits(std::max(significand_digits(dtype) - 1, 0)), sign(std::uint64_t{1} << (8 * size_of(dtype) - 1)),
          infinite(sign - (std::uint64_t{1} << fraction_bits)), bias(static_cast<int>(infinite >> fraction_bits >> 1)) {
    }

    /// The nearest float, with ties to even. It is `infinite` if the number is too large.
    std::uint64_t nearest(const BinaryNumber& number, bool& is_exact) const {
        constexpr std::uint64_t half = std::uint64_t{1} << 63;
        const int field = std::min(number.twos + 63 + bias, 2 * bias + 1);
        const int dropped = 63 - fraction_bits + std::max(1 - field, 0); // subnormal numbers keep fewer bits
        is_exact = number.bits == 0;
        if (number.bits == 0 || dropped > 64) return 0;
        const std::uint64_t kept = number.bits >> 1 >> (dropped - 1), rest = number.bits << (64 - dropped);
        is_exact = rest == 0 && !number.has_more;
        const bool up = (rest | (kept & 1) | number.has_more) > half; // without a branch, which would be unpredictable
        // The leading one, and any carry out of the rounding, add themselves to the exponent.
        return std::min((static_cast<std::uint64_t>(std::max(field - 1, 0)) << fraction_bits) + kept + up, infinite);
    }

    /// Digits that read back as this finite F32 or F64, which is not 0, when they are multiplied by 10^`power`. Six
    /// digits or fifteen always survive the way through a float, so it tries those first, and then one more at a time.
    std::uint64_t digits_of(std::uint64_t magnitude, int& power) const {
        const std::uint64_t one = std::uint64_t{1} << fraction_bits;
        const int field = static_cast<int>(magnitude >> fraction_bits);
        const std::uint64_t significand = (magnitude & (one - 1)) + (field > 0 ? one : 0);
        const int twos = std::max(field, 1) - bias - fraction_bits;
        // A power of two times 0.30103, rounded down, is the power of ten.
        const int scale = 17 - (((twos + top_bit(significand)) * 30103 + 40000000) / 100000 - 400);
        const BinaryNumber scaled = LongNumber<>(significand).times_ten_to(scale);
        const std::uint64_t leading = scaled.bits >> -(scaled.twos + twos); // it has 18 digits, or 19
        std::uint64_t unit = 1;
        power = -scale;
        for (int i = (fraction_bits < 52 ? 6 : 15) - (leading >= 1000000000000000000); i < 18; ++i, ++power) unit *= 10;
        for (bool is_exact = false;; unit /= 10, --power) {
            std::uint64_t digits = (leading + unit / 2) / unit;
            if (unit > 1 && nearest(LongNumber<>(digits).times_ten_to(power), is_exact) != magnitude) continue;
            for (; digits % 10 == 0; digits /= 10) ++power;
            return digits;
        }
    }

    int fraction_bits;
    std::uint64_t sign, infinite;
    int bias;
};

} // namespace nabla::detail
