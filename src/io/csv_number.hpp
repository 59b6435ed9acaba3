// The number that a cell of a CSV file says.
#pragma once

#include "csv_cells.hpp"
#include "numerals.hpp"

namespace nabla::detail {

template <class = void>
class CsvNumber {
public:
    enum class Kind : std::uint8_t { Other, Empty, Missing, Infinite, Finite };

    Kind kind = Kind::Other;
    BinaryNumber magnitude;
    char mark = 0; ///< the decimal point or comma that it has
    bool is_negative = false;
    bool is_whole = true;        ///< and written out, without an exponent
    bool may_be_grouped = false; ///< its mark could stand between thousands, as in 1,234
    bool starts_with_digits = false;

    /// Without a `decimal`, either mark will do.
    NABLA_NOINLINE CsvNumber(std::string_view text, char decimal, char thousands) : rest_(text) {
        if (!read_short(decimal)) read_any(decimal, thousands);
    }

private:
    /// Most cells are a few digits, perhaps with a minus and a decimal mark. It changes nothing for any other.
    NABLA_INLINE bool read_short(char decimal) {
        if (rest_.empty() || rest_.size() > 15) return false;
        const char *const first = rest_.data() + (rest_[0] == '-'), *const end = rest_.data() + rest_.size();
        const char* at = first;
        std::uint64_t digits = 0;
        const auto take_digits = [&] {
            const char* const start = at;
            for (; at < end && is_digit(*at); ++at) digits = 10 * digits + static_cast<std::uint64_t>(*at - '0');
            return static_cast<int>(at - start);
        };
        const int before_mark = take_digits();
        const char found = at < end && is_decimal_mark(*at, decimal) ? *at++ : '\0';
        const int places = take_digits();
        if (at < end || before_mark == 0 || (found != 0 && places == 0)) return false;
        kind = Kind::Finite;
        starts_with_digits = true;
        is_negative = rest_[0] == '-';
        mark = found;
        may_be_grouped = places == 3 && before_mark <= 3 && *first != '0';
        for (at = end - places; at < end; ++at) is_whole &= *at == '0';
        if (digits != 0) magnitude = short_number(digits, places);
        return true;
    }

    static bool is_decimal_mark(char c, char decimal) { return decimal != 0 ? c == decimal : c == '.' || c == ','; }

    NABLA_NOINLINE void read_any(char decimal, char thousands) {
        while (!rest_.empty() && rest_.back() == ' ') rest_.remove_suffix(1);
        while (skip(" ")) continue;
        if (rest_.empty()) {
            kind = Kind::Empty;
            return;
        }
        const std::string_view whole = rest_;
        is_negative = skip("-") || skip("\xe2\x88\x92"); // the minus sign of Unicode
        if (!is_negative) skip("+");
        const std::string_view unsigned_part = rest_;
        if (read_digits(decimal, thousands)) kind = Kind::Finite;
        else if (!starts_with_digits) read_name(whole, unsigned_part);
    }

    bool skip(std::string_view start) {
        if (rest_.size() < start.size() || std::memcmp(rest_.data(), start.data(), start.size()) != 0) return false;
        rest_.remove_prefix(start.size());
        return true;
    }

    /// A space also stands for the two that do not break, and an apostrophe for the curly one.
    NABLA_COLD bool skip_thousands(char thousands) {
        return skip({&thousands, 1}) || (thousands == ' ' && (skip("\xc2\xa0") || skip("\xe2\x80\xaf"))) ||
               (thousands == '\'' && skip("\xe2\x80\x99"));
    }

    NABLA_INLINE bool read_digits(char decimal, char thousands) {
        const bool starts_with_zero = !rest_.empty() && rest_[0] == '0';
        LongNumber<> number;
        std::uint32_t group = 0, unit = 1; // digits that have yet to join the number
        Index power = 0, significant = 0, run = 0, before_mark = 0;
        bool is_grouped = false, has_more = false;
        for (;;) {
            std::size_t i = 0;
            for (; i < rest_.size() && is_digit(rest_[i]); ++i) {
                const auto digit = static_cast<std::uint32_t>(rest_[i] - '0');
                is_whole &= mark == 0 || digit == 0;
                if (significant == LongNumber<>::max_digits) {
                    has_more |= digit != 0;
                    power += mark == 0;
                    continue;
                }
                significant += significant > 0 || digit != 0;
                power -= mark != 0;
                group = 10 * group + digit;
                if ((unit *= 10) == 1000000000) number.multiply_add(std::exchange(unit, 1U), std::exchange(group, 0U));
            }
            rest_.remove_prefix(i);
            run = static_cast<Index>(i);
            starts_with_digits |= run > 0;
            if (mark != 0) break;
            if (is_grouped && run != 3) return false;
            if (thousands != 0 && run >= 1 && run <= 3 && !starts_with_zero && skip_thousands(thousands)) {
                is_grouped = true;
                continue;
            }
            if (rest_.empty() || !is_decimal_mark(rest_[0], decimal)) break;
            mark = rest_[0];
            before_mark = run;
            rest_.remove_prefix(1);
        }
        if (!starts_with_digits || (mark == ',' && run == 0)) return false;
        may_be_grouped = run == 3 && before_mark >= 1 && before_mark <= 3 && !starts_with_zero && rest_.empty();
        if (!rest_.empty() && !read_exponent(power)) return false;
        if (significant == 0) return true;
        number.multiply_add(unit, group);
        // What no dtype can tell from 0 or from infinity needs no digits.
        if (const Index size = power + significant; std::abs(size) > 330)
            magnitude = {std::uint64_t{1} << 63, size > 0 ? 2000 : -2000, true};
        else magnitude = number.times_ten_to(static_cast<int>(power));
        magnitude.has_more |= has_more;
        return true;
    }

    bool read_exponent(Index& power) {
        if (!skip("e") && !skip("E")) return false;
        const bool is_down = skip("-") || skip("\xe2\x88\x92");
        if (!is_down) skip("+");
        Index exponent = 0;
        for (const char c : rest_) {
            if (!is_digit(c)) return false;
            exponent = std::min(10 * exponent + (c - '0'), Index{1} << 50);
        }
        power += is_down ? -exponent : exponent;
        is_whole = false;
        return !rest_.empty();
    }

    NABLA_COLD void read_name(std::string_view whole, std::string_view unsigned_part) {
        const bool is_true = equals_in_any_case(whole, "true");
        if (is_true || equals_in_any_case(whole, "false")) kind = Kind::Finite;
        if (is_true) magnitude = {std::uint64_t{1} << 63, -63, false};
        if (equals_in_any_case(unsigned_part, "inf") || equals_in_any_case(unsigned_part, "infinity"))
            kind = Kind::Infinite;
        if (equals_in_any_case(unsigned_part, "nan") || unsigned_part == "nan(ind)" ||
            equals_in_any_case(whole, "n/a") || equals_in_any_case(whole, "null"))
            kind = Kind::Missing;
        // Na is sodium.
        if (whole == "NA" || whole == "<NA>" || whole == "None" ||
            (whole[0] == '#' && means_not_available(whole.substr(1))))
            kind = Kind::Missing;
    }

    std::string_view rest_;
};

} // namespace nabla::detail
