// Floating-point numbers as text, in exact integer arithmetic. std::to_chars takes them only from GCC 11, libc++ 14 and
// macOS 13.3 on. printf follows the locale and the rounding mode, and on microcontrollers it often lacks them.
//
// The shortest form is that of Steele and White, "How to Print Floating-Point Numbers Accurately" (1990).
#pragma once

#include "config.hpp"

namespace nabla::detail {

enum class Notation : std::uint8_t { Fixed, Scientific };

/// A finite float or double with all of its decimal digits, until it is rounded.
template <class Real>
class Decimal {
public:
    explicit Decimal(Real value) {
        using Limits = std::numeric_limits<Real>;
        const std::uint64_t bits = bit_cast<std::conditional_t<sizeof(Real) == 4, std::uint32_t, std::uint64_t>>(value);
        constexpr std::uint64_t one = std::uint64_t{1} << (Limits::digits - 1);
        const auto field = static_cast<int>(bits / one % (2 * Limits::max_exponent));
        const std::uint64_t significand = bits % one + (field > 0 ? one : 0);
        is_negative_ = bits >> (8 * sizeof(Real) - 1) != 0;
        is_even_ = significand % 2 == 0;

        // In quarters of the last bit, since the number below a power of two is only half a bit away.
        const int twos = std::max(field, 1) + Limits::min_exponent - Limits::digits - 3;
        const std::uint64_t below = significand == 0 ? 0 : significand == one && field > 1 ? 1 : 2;
        const int length = 20 + std::abs(twos);
        low_ = expand(4 * significand - below, twos, length);
        digits_ = expand(4 * significand, twos, length);
        high_ = expand(4 * significand + 2, twos, length);
        point_ = length + std::min(twos, 0);
    }

    /// The fewest digits that still identify the number, but at most `most` after the point.
    std::string shortest(Notation notation, int most) {
        const int point = notation == Notation::Fixed ? point_ : first() + 1;
        for (int end = point; end <= point + most; ++end) {
            for (const bool up : {rounds_up(end), !rounds_up(end)}) {
                const std::string nearby = cut(end, up);
                if (is_even_ ? nearby < low_ || nearby > high_ : nearby <= low_ || nearby >= high_) continue;
                digits_ = nearby;
                return text(notation);
            }
        }
        digits_ = cut(point + most, rounds_up(point + most));
        return text(notation);
    }

    /// As printf's %g.
    std::string general(int significant) {
        digits_ = cut(first() + significant, rounds_up(first() + significant));
        return text(exponent() < -4 || exponent() >= significant ? Notation::Scientific : Notation::Fixed);
    }

private:
    /// The digits of `integer` * 2^`twos` without the point, which a negative power moves: 1 / 2 is 5 / 10.
    static std::string expand(std::uint64_t integer, int twos, int length) {
        std::string digits = std::to_string(integer);
        digits.insert(0, to_size(length) - digits.size(), '0');
        for (int left = std::abs(twos); left > 0;) {
            std::uint64_t factor = 1, carry = 0;
            for (; left > 0 && factor < std::uint64_t{1} << 57; --left) factor *= twos > 0 ? 2 : 5;
            for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit, carry /= 10) {
                carry += factor * static_cast<std::uint64_t>(*digit - '0');
                *digit = static_cast<char>('0' + carry % 10);
            }
        }
        return digits;
    }

    /// Where the first significant digit is; for 0, the units.
    int first() const { return has_more(0) ? static_cast<int>(digits_.find_first_not_of('0')) : point_ - 1; }
    int exponent() const { return point_ - 1 - first(); }
    bool has_more(int end) const { return digits_.find_first_not_of('0', to_size(end)) != std::string::npos; }

    /// To nearest, with ties to even.
    bool rounds_up(int end) const {
        if (!has_more(end)) return false;
        const char next = digits_[to_size(end)];
        return next > '5' || (next == '5' && (has_more(end + 1) || (digits_[to_size(end - 1)] - '0') % 2 == 1));
    }

    /// The digits with zeros from `end` on. A leading zero always has room for the carry.
    std::string cut(int end, bool up) const {
        std::string result = digits_.substr(0, to_size(end));
        if (up) {
            result.erase(result.find_last_not_of('9') + 1);
            ++result.back();
        }
        result.resize(digits_.size(), '0');
        return result;
    }

    std::string text(Notation notation) const {
        const int point = notation == Notation::Fixed ? point_ : first() + 1, start = std::min(first(), point - 1);
        std::string result = (is_negative_ ? "-" : "") + digits_.substr(to_size(start), to_size(point - start));
        if (has_more(point))
            result += '.' + digits_.substr(0, digits_.find_last_not_of('0') + 1).substr(to_size(point));
        if (notation == Notation::Fixed) return result;
        const int size = std::abs(exponent());
        return result + (exponent() < 0 ? "e-" : "e+") + (size < 10 ? "0" : "") + std::to_string(size);
    }

    /// All of one length, so that they compare as their numbers do. What lies between `low_` and `high_` reads back as
    /// this number, and so do they if it is even.
    std::string digits_, low_, high_;
    int point_; ///< how many digits stand before it
    bool is_negative_, is_even_;
};

} // namespace nabla::detail
