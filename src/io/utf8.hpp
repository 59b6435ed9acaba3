// Text from outside: whether it is UTF-8, and how much of it a message may show.
#pragma once

#include "../core/error.hpp"

namespace nabla::detail {

/// Checks text byte by byte against table 3-7 of the Unicode standard: no overlong forms and no surrogates.
class Utf8Check {
public:
    void add(char letter) {
        const auto byte = static_cast<unsigned char>(letter);
        if (awaited_ > 0) {
            valid_ = valid_ && byte >= low_ && byte <= high_;
            --awaited_;
            low_ = 0x80, high_ = 0xbf;
        } else if (byte >= 0x80) {
            valid_ = valid_ && byte >= 0xc2 && byte <= 0xf4;
            awaited_ = 1 + (byte >= 0xe0) + (byte >= 0xf0);
            low_ = byte == 0xe0 ? 0xa0 : byte == 0xf0 ? 0x90 : 0x80;
            high_ = byte == 0xed ? 0x9f : byte == 0xf4 ? 0x8f : 0xbf;
        }
    }

    bool passed() const { return valid_ && awaited_ == 0; }

private:
    bool valid_ = true;
    int awaited_ = 0, low_ = 0x80, high_ = 0xbf;
};

NABLA_LAZY bool is_utf8(std::string_view text) {
    Utf8Check utf8;
    for (const char byte : text) utf8.add(byte);
    return utf8.passed();
}

/// Shows "?" for each byte of a control character or of invalid UTF-8, so that a file cannot write to the user's
/// terminal, and a message stays valid text even where it cuts a name short.
struct Printable {
    std::string_view text;

    /// The bytes of the first character, or 0 if it must not be shown.
    std::size_t first_size() const {
        Utf8Check utf8;
        for (std::size_t size = 1; size <= std::min<std::size_t>(text.size(), 4); ++size) {
            const auto last = static_cast<unsigned char>(text[size - 1]);
            utf8.add(text[size - 1]);
            if (utf8.passed()) return last < ' ' || last == 0x7f || (text[0] == '\xc2' && last < 0xa0) ? 0 : size;
        }
        return 0;
    }

    NABLA_COLD friend void describe(Message& message, Printable rest) {
        while (!rest.text.empty()) {
            const std::size_t size = rest.first_size();
            message.add(size > 0 ? std::string_view(&rest.text[0], size) : "?");
            rest.text.remove_prefix(std::max<std::size_t>(size, 1));
        }
    }
};

} // namespace nabla::detail
