// Cutting the text of a CSV file into cells (RFC 4180, but with any separator), and what a cell may say.
#pragma once

#include "numerals.hpp"

namespace nabla::detail {

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
inline char lower_case(char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c + 32) : c; }

/// Whether a character can separate cells, or start a comment.
inline bool is_mark(char c) {
    const bool is_letter = lower_case(c) >= 'a' && lower_case(c) <= 'z';
    return c == '\t' || (c >= ' ' && c <= '~' && c != '"' && !is_digit(c) && !is_letter);
}

NABLA_LAZY NABLA_NOINLINE bool equals_in_any_case(std::string_view a, std::string_view b) {
    if (a.size() != b.size()) return false;
    for (std::size_t i = 0; i < a.size(); ++i)
        if (lower_case(a[i]) != lower_case(b[i])) return false;
    return true;
}

/// Whether it has two letters in a row, which no number has, however it is mistyped or separated.
NABLA_LAZY NABLA_COLD bool has_word(std::string_view text) {
    int letters = 0;
    for (const char c : text) {
        const auto byte = static_cast<unsigned char>(lower_case(c));
        if (byte >= 0x80 && byte < 0xc0) continue; // the rest of a character
        letters = (byte >= 'a' && byte <= 'z') || byte >= 0xc0 ? letters + 1 : 0;
        if (letters == 2) return true;
    }
    return false;
}

/// Whether a name is saved behind an apostrophe: a spreadsheet would take it for a formula or a separator's hint, or a
/// reader for a number or for no name. Apostrophes that it already has do not count, so taking one off gives it back.
NABLA_LAZY NABLA_COLD bool needs_apostrophe(std::string_view name) {
    const std::size_t first = name.find_first_not_of('\'');
    return first == std::string_view::npos || std::strchr("=+-@\t\r", name[first]) ||
           equals_in_any_case(name.substr(first, 4), "sep=") ||
           (name.find(',') != std::string_view::npos && !has_word(name));
}

struct CsvCell {
    std::string_view text; ///< without the blanks or quotes around it; a quote inside quotes is still doubled
    bool is_quoted = false;
};

/// What is wrong with a quote.
struct CsvFault {
    const char* cause = nullptr;
    const char* place = nullptr;
    Index column = 0;
};

template <class = void>
struct CsvCursor {
    const char* at;
    const char* end;
    char separator; ///< a space stands for runs of blanks
    char comment;
    bool row_has_ended = false;
    Index column = 0;    ///< of the next cell
    CsvFault fault = {}; ///< the first that it has passed

    bool is_blank(char c) const { return c == ' ' || (c == '\t' && separator != '\t'); }
    bool at_line_end() const { return at == end || *at == '\n' || *at == '\r'; }
    NABLA_COLD std::string_view rest_of_line() const {
        CsvCursor line = *this;
        while (!line.at_line_end()) ++line.at;
        return {at, to_size(line.at - at)};
    }
    bool at_cell_end() const {
        if (at == end || *at == separator) return true;
        return static_cast<unsigned char>(*at) < ' ' && (at_line_end() || (separator == ' ' && *at == '\t'));
    }

    void skip_blanks() {
        while (at < end && is_blank(*at)) ++at;
    }

    NABLA_NOINLINE void skip_line() {
        while (!at_line_end()) ++at;
        if (at < end && *at++ == '\r' && at < end && *at == '\n') ++at;
    }

    /// At the start of a line. A spreadsheet's #N/A, #DIV/0! or ##### starts a row, and so does a column named #.
    NABLA_NOINLINE bool at_comment() {
        skip_blanks();
        if (at == end || *at != comment) return false;
        if (comment != '#') return true;
        CsvCursor next = *this;
        while (next.at < end && *next.at == '#') ++next.at;
        if (next.at < end && *next.at == separator && separator != ' ' && separator != '\t') return false;
        while (next.at < end && (lower_case(*next.at) != *next.at || *next.at == '/' || *next.at == '0')) ++next.at;
        const std::string_view code(at + 1, to_size(next.at - at - 1));
        const bool exclaims =
            code.size() >= 3 && code[0] != '#' && next.at < end && (*next.at == '!' || *next.at == '?');
        next.at += exclaims;
        return !((exclaims || code == "N/A" || code == "NV") && next.at_cell_end());
    }

    /// Gives false once after the last cell of a row, and has then moved to the next line.
    NABLA_NOINLINE bool next(CsvCell& cell) {
        if (std::exchange(row_has_ended, false)) return skip_line(), column = 0, false;
        skip_blanks();
        cell = {};
        if (at == end || *at != '"' || !take_quoted(cell)) {
            const char* const first = at;
            CsvCursor rest = *this; // which the compiler can keep in registers
            while (!rest.at_cell_end()) ++rest.at;
            const char* last = at = rest.at;
            while (last > first && is_blank(last[-1])) --last;
            cell.text = {first, to_size(last - first)};
        }
        if (separator == ' ') skip_blanks();
        row_has_ended = at_line_end();
        if (!row_has_ended && separator != ' ') ++at;
        ++column;
        return true;
    }

private:
    bool note_fault(const char* cause) {
        if (!fault.cause) fault = {cause, at, column};
        return false;
    }

    /// If it fails, the cell counts as one without quotes, so that a search for the layout can go on.
    bool take_quoted(CsvCell& cell) {
        CsvCursor rest = *this;
        for (++rest.at; rest.at < end && (*rest.at != '"' || (rest.at + 1 < end && rest.at[1] == '"'));)
            rest.at += *rest.at == '"' ? 2 : 1;
        if (rest.at == end) return note_fault("a quote is never closed");
        const std::string_view inside(at + 1, to_size(rest.at++ - at - 1));
        if (separator != ' ') rest.skip_blanks();
        if (!rest.at_cell_end())
            return note_fault("a quote is open, and the next one does not end a cell; double a quote inside quotes");
        cell = {inside, true};
        at = rest.at;
        return true;
    }
};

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

private:
    bool skip(std::string_view start) {
        if (rest_.size() < start.size() || std::memcmp(rest_.data(), start.data(), start.size()) != 0) return false;
        rest_.remove_prefix(start.size());
        return true;
    }

    /// A space also stands for the two that do not break.
    NABLA_COLD bool skip_thousands(char thousands) {
        return skip({&thousands, 1}) || (thousands == ' ' && (skip("\xc2\xa0") || skip("\xe2\x80\xaf")));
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
            if (rest_.empty() || (decimal != 0 ? rest_[0] != decimal : rest_[0] != '.' && rest_[0] != ',')) break;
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
        if (equals_in_any_case(unsigned_part, "nan") || equals_in_any_case(whole, "n/a") ||
            equals_in_any_case(whole, "null"))
            kind = Kind::Missing;
        for (const char* const name : {"NA", "#N/A", "#NV", "<NA>", "None"}) // but not Na, which is sodium
            if (whole == name) kind = Kind::Missing;
    }

    std::string_view rest_;
};

} // namespace nabla::detail
