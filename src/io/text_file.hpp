// A file of text as UTF-8, whether it was saved as that, as UTF-16 or as Windows-1252.
#pragma once

#include "formats.hpp"

namespace nabla::detail {

template <class = void>
class TextFile : Pinned {
public:
    /// UTF-8 in memory is read where it is.
    NABLA_NOINLINE TextFile(Input& input, const char* expected) : input_(input) {
        if (!input.memory()) {
            // A folder may claim any size, and fails only when it is read.
            if (char first = 0; input.size() > 0 && !input.read(0, &first, 1)) return;
            bytes_ = Workspace<char>(input.size());
            if (!input.read(0, bytes_.data(), input.size())) return;
        }
        if (input.size() > 0) text_ = {input.memory() ? input.memory() : bytes_.data(), to_size(input.size())};
        const bool is_utf16 = skip("\xff\xfe") || (is_big_endian_ = skip("\xfe\xff"));
        if (!is_utf16) skip("\xef\xbb\xbf");
        if (is_utf16 || !is_utf8(text_)) convert(is_utf16);

        // A header may start with a bracket too, as in "<DATE>,<OPEN>".
        const Format format = format_of(input);
        const bool is_markup = format == Format::Html && text_.find("</") != std::string_view::npos;
        if (text_.empty() || text_.find('\0') != std::string_view::npos || is_markup || format == Format::Xml ||
            format == Format::Json || format == Format::Lfs) {
            if (format != Format::Unknown) refuse_format(input, expected);
            else
                input.refuse(text_.empty() ? "it is empty"
                                           : "it has a null character, so it is not text; save it as UTF-8");
        }
    }

    const char* begin() const { return text_.data(); }
    const char* end() const { return text_.data() + text_.size(); }

    /// Counted from 1. A line ends with LF, CRLF or CR.
    NABLA_COLD Index line_of(const char* place) const {
        Index line = 1;
        for (const char* at = begin(); at < place; ++at)
            line += *at == '\r' || (*at == '\n' && (at == begin() || at[-1] != '\r'));
        return line;
    }

private:
    bool skip(std::string_view mark) {
        if (text_.substr(0, mark.size()) != mark) return false;
        text_.remove_prefix(mark.size());
        return true;
    }

    std::uint32_t byte_at(std::size_t i) const { return i < text_.size() ? static_cast<unsigned char>(text_[i]) : 0; }
    std::uint32_t unit_at(std::size_t i) const {
        return byte_at(i + !is_big_endian_) << 8 | byte_at(i + is_big_endian_);
    }

    /// Takes the character at `i`, and moves on.
    std::uint32_t take(std::size_t& i, bool is_utf16) const {
        if (!is_utf16) { // Windows-1252 differs from the start of Unicode in 32 places
            const std::uint32_t code = byte_at(i++);
            if (code < 0x80 || code >= 0xa0) return code;
            return u"\u20ac\ufffd\u201a\u0192\u201e\u2026\u2020\u2021\u02c6\u2030\u0160\u2039\u0152\ufffd\u017d\ufffd"
                   u"\ufffd\u2018\u2019\u201c\u201d\u2022\u2013\u2014\u02dc\u2122\u0161\u203a\u0153\ufffd\u017e\u0178"
                       [code - 0x80];
        }
        const std::uint32_t first = unit_at(i), second = unit_at(i += 2);
        if (first >> 11 != 0x1b) return first;
        if (first >> 10 != 0x36 || second >> 10 != 0x37) return 0xfffd; // half of a surrogate pair
        i += 2;
        return 0x10000 + ((first & 0x3ff) << 10 | (second & 0x3ff));
    }

    /// Once to measure, and once to write.
    NABLA_COLD void convert(bool is_utf16) {
        if (is_utf16 && text_.size() % 2 == 1) input_.refuse("it is truncated: it ends inside a character of UTF-16");
        Workspace<char> converted;
        Index size = 0;
        for (int pass = 0; pass < 2; ++pass) {
            converted = Workspace<char>(std::exchange(size, 0));
            for (std::size_t i = 0; i < text_.size();) {
                const std::uint32_t code = take(i, is_utf16);
                const int more = (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
                for (int k = 0; pass == 1 && k <= more; ++k) {
                    const std::uint32_t part = code >> 6 * (more - k);
                    converted[size + k] = static_cast<char>(k > 0      ? 0x80 | (part & 0x3f)
                                                            : more > 0 ? 0xff80U >> more | part
                                                                       : part);
                }
                size += 1 + more;
            }
        }
        bytes_ = std::move(converted);
        text_ = {size > 0 ? bytes_.data() : "", to_size(size)};
    }

    Input& input_;
    Workspace<char> bytes_;
    std::string_view text_ = ""; // NOLINT(readability-redundant-string-init): its data is never null
    bool is_big_endian_ = false;
};

} // namespace nabla::detail
