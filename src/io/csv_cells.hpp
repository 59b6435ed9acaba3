// Cutting the text of a CSV file into cells (RFC 4180, but with any separator), and what their text may be.
#pragma once

#include "../core/error.hpp"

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

/// Whether it has `length` letters in a row. No number has two, however it is mistyped or separated.
NABLA_LAZY NABLA_COLD bool has_word(std::string_view text, int length = 2) {
    int letters = 0;
    for (const char c : text) {
        const auto byte = static_cast<unsigned char>(lower_case(c));
        if (byte >= 0x80 && byte < 0xc0) continue; // the rest of a character
        letters = (byte >= 'a' && byte <= 'z') || byte >= 0xc0 ? letters + 1 : 0;
        if (letters == length) return true;
    }
    return false;
}

/// Whether it may be one number with a comma inside, as 1,5 and $1,234.50 and 12,5% are.
NABLA_LAZY NABLA_COLD bool is_amount(std::string_view text) {
    const std::size_t comma = text.find(',', 1);
    return comma != std::string_view::npos && comma + 1 < text.size() && is_digit(text[comma - 1]) &&
           is_digit(text[comma + 1]) && text[0] != '\'' && !has_word(text);
}

/// Whether a spreadsheet's error is #N/A, in one of its languages. The `code` follows the #.
NABLA_LAZY NABLA_COLD bool means_not_available(std::string_view code) {
    return code == "N/A" || code == "NA" || code == "NV" || code == "N/D" || code == "N/B" || code == "I/T" ||
           code == "\xd0\x9d/\xd0\x94";
}

/// Whether text can name a column. A ? or a #DIV/0! rather stands for a value that is missing.
NABLA_LAZY NABLA_COLD bool may_be_name(std::string_view text) {
    return text == "#" || (has_word(text, 1) && (text[0] != '#' || !std::strchr("!?", text.back())));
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

    /// At the start of a line. A spreadsheet's #N/A, #DIV/0! or ##### starts a row, in whatever language, and so does a
    /// column named #.
    NABLA_NOINLINE bool at_comment() {
        skip_blanks();
        if (at == end || *at != comment) return false;
        if (comment != '#') return true;
        CsvCursor next = *this;
        while (next.at < end && *next.at == '#') ++next.at;
        if (next.at < end && *next.at == separator && separator != ' ' && (separator != '\t' || next.at - at > 2))
            return false;
        const auto is_of_code = [](char c) { return lower_case(c) != c || c == '/' || c == '0' || (c & 0x80) != 0; };
        while (next.at < end && is_of_code(*next.at)) ++next.at;
        const std::string_view code(at + 1, to_size(next.at - at - 1));
        const bool exclaims =
            code.size() >= 3 && code[0] != '#' && next.at < end && (*next.at == '!' || *next.at == '?');
        next.at += exclaims;
        if (separator != ' ') next.skip_blanks();
        return !((exclaims || means_not_available(code)) && next.at_cell_end());
    }

    /// Gives false once after the last cell of a row, and has then moved to the next line.
    NABLA_NOINLINE bool next(CsvCell& cell) { return next_in_place(cell); }

    /// The same for the one loop that sees every cell.
    NABLA_INLINE bool next_in_place(CsvCell& cell) {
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
    NABLA_NOINLINE bool take_quoted(CsvCell& cell) {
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

} // namespace nabla::detail
