// Floating-point numbers as text, in exact integer arithmetic. std::to_chars takes them only from GCC 11, libc++ 14 and
// macOS 13.3 on. printf follows the locale and the rounding mode, and on microcontrollers it often lacks them.
//
// The shortest form is that of Steele and White, "How to Print Floating-Point Numbers Accurately" (1990).
#pragma once

#include "error.hpp"

namespace nabla::detail {

enum class Notation : std::uint8_t { Fixed, Scientific };

/// A finite float or double with all of its decimal digits, until it is rounded.
class Decimal : Pinned {
public:
    explicit Decimal(float value) { expand(bit_cast<std::uint32_t>(value), 23, 8); }
    explicit Decimal(double value) { expand(bit_cast<std::uint64_t>(value), 52, 11); }

    /// The fewest digits that still identify the number, but at most `most` after the point.
    NABLA_COLD std::string shortest(Notation notation, int most) {
        const int point = notation == Notation::Fixed ? point_ : first() + 1;
        char* const nearby = high_ + length_;
        for (int end = point; end <= point + most; ++end) {
            for (const bool up : {rounds_up(end), !rounds_up(end)}) {
                cut(nearby, end, up);
                const int margin = std::min(compare(nearby, low_), compare(high_, nearby));
                if (margin > 0 || (margin == 0 && is_even_)) return rounded(notation, end, up);
            }
        }
        return rounded(notation, point + most, rounds_up(point + most));
    }

    /// As printf's %f or %e.
    NABLA_COLD std::string exactly(Notation notation, int decimals) {
        const int end = (notation == Notation::Fixed ? point_ : first() + 1) + decimals;
        return rounded(notation, end, rounds_up(end), decimals);
    }

    /// As printf's %g.
    NABLA_COLD std::string general(int significant) {
        cut(digits_, first() + significant, rounds_up(first() + significant));
        const bool is_plain = exponent() >= -4 && exponent() < significant;
        return rounded(is_plain ? Notation::Fixed : Notation::Scientific, length_, false);
    }

private:
    NABLA_COLD void expand(std::uint64_t bits, int fraction_bits, int exponent_bits) {
        const std::uint64_t one = std::uint64_t{1} << fraction_bits;
        const int field = static_cast<int>(bits >> fraction_bits) & ((1 << exponent_bits) - 1);
        const std::uint64_t significand = (bits & (one - 1)) + (field > 0 ? one : 0);
        is_negative_ = bits >> (fraction_bits + exponent_bits) != 0;
        is_even_ = significand % 2 == 0;

        // The unit is a quarter of the last bit, since the number below a power of two is only half a bit away.
        const int twos = std::max(field, 1) - ((1 << (exponent_bits - 1)) - 1) - fraction_bits - 2;
        const std::uint64_t below = significand == 0 ? 0 : significand == one && field > 1 ? 1 : 2;
        length_ = 20 + std::abs(twos);
        point_ = length_ + std::min(twos, 0);
        digits_ = storage_.append(4 * to_size(length_), '\0').data();
        low_ = digits_ + length_;
        high_ = low_ + length_;
        write_product(low_, 4 * significand - below, twos);
        write_product(digits_, 4 * significand, twos);
        write_product(high_, 4 * significand + 2, twos);
    }

    /// The digits of `integer` * 2^`twos` without the point, which a negative power moves: 1 / 2 is 5 / 10.
    NABLA_NOINLINE void write_product(char* digits, std::uint64_t integer, int twos) const {
        std::uint64_t factor = 1, carry = integer;
        for (int left = std::abs(twos);;) {
            for (int i = length_ - 1; i >= 0; --i, carry /= 10) {
                carry += factor * static_cast<std::uint64_t>(digits[i]);
                digits[i] = static_cast<char>(carry % 10);
            }
            if (left == 0) return;
            for (factor = 1; left > 0 && factor < std::uint64_t{1} << 57; --left) factor *= twos > 0 ? 2 : 5;
        }
    }

    int compare(const char* a, const char* b) const { return std::memcmp(a, b, to_size(length_)); }

    /// Where the first digit other than 0 is from `position` on, or the length if there is none.
    NABLA_NOINLINE int next_nonzero(int position) const {
        while (position < length_ && digits_[position] == 0) ++position;
        return position;
    }

    bool has_more(int end) const { return next_nonzero(end) < length_; }
    /// Where the first significant digit is; for 0, the units.
    int first() const { return has_more(0) ? next_nonzero(0) : point_ - 1; }
    int exponent() const { return point_ - 1 - first(); }

    /// To nearest, with ties to even.
    NABLA_COLD bool rounds_up(int end) const {
        if (!has_more(end)) return false;
        return digits_[end] > 5 || (digits_[end] == 5 && (has_more(end + 1) || digits_[end - 1] % 2 == 1));
    }

    /// Writes the digits with zeros from `end` on, and adds 1 before that if `up`. A leading zero takes the carry.
    NABLA_NOINLINE void cut(char* to, int end, bool up) const {
        end = std::min(end, length_);
        std::memmove(to, digits_, to_size(end));
        while (up && to[end - 1] == 9) --end;
        if (up) ++to[end - 1];
        std::memset(to + end, 0, to_size(length_ - end));
    }

    /// The text after `cut`, with at `least` so many digits after the point.
    NABLA_COLD std::string rounded(Notation notation, int end, bool up, int least = 0) {
        cut(digits_, end, up);
        const int point = notation == Notation::Fixed ? point_ : first() + 1;
        std::string text(is_negative_ ? "-" : "");
        for (int i = std::min(first(), point - 1); i < point + least || has_more(i); ++i)
            text.append(i == point ? "." : "").append(1, static_cast<char>('0' + (i < length_ ? digits_[i] : 0)));
        if (notation == Notation::Fixed) return text;
        const int size = std::abs(exponent());
        return text.append(Message().add(exponent() < 0 ? "e-" : "e+", size < 10 ? "0" : "", size).c_str());
    }

    std::string storage_; ///< for the three numbers below, and one to try
    /// Digits from 0 to 9, the most significant first. What lies between `low_` and `high_` reads back as this number,
    /// and so do they if it is even.
    char *digits_, *low_, *high_;
    int length_; ///< of all three, so that they compare as their numbers do
    int point_;  ///< how many digits stand before it
    bool is_negative_, is_even_;
};

} // namespace nabla::detail
