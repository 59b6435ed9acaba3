// UTF-8, and regular expressions that know Unicode's letters and numbers. It needs ICU (Debian: libicu-dev).
#pragma once

#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <unicode/regex.h>
#include <unicode/utf8.h>

namespace chat {

constexpr char32_t not_a_character = 0xffffffff;

/// Takes a character off the front of `text`, or else the bytes that fail to be one.
inline char32_t take_character(std::string_view& text) {
    const auto* const bytes = reinterpret_cast<const std::uint8_t*>(text.data());
    const int available = text.size() < 4 ? static_cast<int>(text.size()) : 4;
    int length = 0;
    UChar32 character = 0;
    U8_NEXT(bytes, length, available, character);
    text.remove_prefix(static_cast<std::size_t>(length));
    return character < 0 ? not_a_character : static_cast<char32_t>(character);
}

inline std::u32string code_points(std::string_view text) {
    std::u32string characters;
    while (!text.empty()) characters += take_character(text);
    return characters;
}

inline bool is_utf8(std::string_view text) { return code_points(text).find(not_a_character) == std::u32string::npos; }

/// Turns bytes that come a few at a time into valid UTF-8. A token may end in the middle of a character, and a terminal
/// must not see that half.
class Utf8Stream {
public:
    /// Gives the characters that `bytes` completes, with U+FFFD for bytes that are no character.
    std::string add(std::string_view bytes) {
        pending_ += bytes;
        std::string text;
        std::string_view rest = pending_;
        while (!rest.empty()) {
            std::string_view after = rest;
            const bool is_valid = take_character(after) != not_a_character;
            if (!is_valid && after.empty()) break; // the next bytes may complete it
            text += is_valid ? rest.substr(0, rest.size() - after.size()) : replacement;
            rest = after;
        }
        pending_.erase(0, pending_.size() - rest.size());
        return text;
    }

    /// What is left when no more bytes come.
    [[nodiscard]] std::string_view end() const { return pending_.empty() ? "" : replacement; }

private:
    static constexpr std::string_view replacement = "\xef\xbf\xbd";
    std::string pending_;
};

class Pattern {
public:
    explicit Pattern(const char* expression) {
        UErrorCode status = U_ZERO_ERROR;
        pattern_.reset(icu::RegexPattern::compile(icu::UnicodeString::fromUTF8(expression), 0, status));
        require_success(status);
    }

    /// The parts of `text`, which is valid UTF-8, that match, from left to right.
    [[nodiscard]] std::vector<std::string_view> matches(std::string_view text) const {
        UErrorCode status = U_ZERO_ERROR;
        const icu::LocalUTextPointer input(
            utext_openUTF8(nullptr, text.data(), static_cast<std::int64_t>(text.size()), &status));
        const std::unique_ptr<icu::RegexMatcher> matcher(pattern_->matcher(status));
        require_success(status);
        matcher->setStackLimit(0, status); // a word may have any length
        matcher->reset(input.getAlias());
        std::vector<std::string_view> parts;
        while (matcher->find(status)) {
            const auto start = static_cast<std::size_t>(matcher->start64(status));
            parts.push_back(text.substr(start, static_cast<std::size_t>(matcher->end64(status)) - start));
        }
        require_success(status);
        return parts;
    }

private:
    static void require_success(UErrorCode status) {
        if (U_FAILURE(status)) throw std::runtime_error(std::string("ICU fails with ") + u_errorName(status));
    }

    std::unique_ptr<icu::RegexPattern> pattern_;
};

} // namespace chat
