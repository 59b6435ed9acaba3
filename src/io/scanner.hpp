// Reading the text of a header: JSON (RFC 8259) for safetensors, and the pieces of a Python literal for npy.
#pragma once

#include "input.hpp"

namespace nabla::detail {

/// Reads the next `size` bytes of a stream through a small buffer. No result depends on the locale.
template <class Stream>
class Scanner {
public:
    static constexpr int end = -1;
    static constexpr int max_depth = 16;

    /// Messages call the text by its `title`.
    Scanner(Stream& stream, Index size, const char* title = "the header")
        : stream_(stream), title_(title), unread_(size) {}

    /// The bytes that have been taken.
    Index position() const { return position_; }

    /// The next byte that is not white space. It stays to be taken.
    NABLA_NOINLINE int peek() {
        while (ahead() == ' ' || ahead() == '\n' || ahead() == '\r' || ahead() == '\t') take();
        return ahead();
    }

    NABLA_NOINLINE bool accept(char symbol) { return peek() == symbol && take() != end; }

    bool expect(char symbol) {
        const char quoted[] = {'\'', symbol, '\'', '\0'};
        return accept(symbol) || refuse(quoted);
    }

    bool expect_end() { return (peek() == end && stream_.input.ok()) || refuse("its end"); }

    bool keyword(const char* word) {
        peek();
        for (const char* letter = word; *letter; ++letter)
            if (take() != *letter) return refuse(word);
        return true;
    }

    NABLA_NOINLINE bool whole_number(Index& value) {
        const bool is_zero = peek() == '0';
        if (!is_digit(ahead())) return refuse("a whole number that is not negative");
        value = 0;
        do {
            const int digit = take() - '0';
            if (value > max_index / 10 || 10 * value > max_index - digit) return refuse("a number that fits 63 bits");
            value = 10 * value + digit;
        } while (!is_zero && is_digit(ahead()));
        return true;
    }

    /// Calls `item()` for each of the items between two brackets.
    template <class Item>
    bool sequence(char open, char close, bool allows_last_comma, const Item& item) {
        if (!expect(open)) return false;
        if (accept(close)) return true;
        while (item()) {
            if (!accept(',')) return expect(close);
            if (allows_last_comma && accept(close)) return true;
        }
        return false;
    }

    /// Calls `value(key)` for each member of a JSON object.
    template <class Value>
    bool object(const Value& value) {
        return sequence('{', '}', false, [&] {
            Word key;
            return json_string(key) && expect(':') && value(key);
        });
    }

    /// Without escapes, which no key or dtype needs.
    bool python_string(Word& word) {
        accept('u'); // as Python 2 marked Unicode
        const int quote = peek();
        if (quote != '\'' && quote != '"') return refuse("a string");
        take();
        for (int byte = take(); byte != quote; byte = take()) {
            if (byte == end) return refuse("the end of the string");
            word.add(static_cast<char>(byte));
        }
        return true;
    }

    /// If there is a `copy`, up to `room` bytes of the string go there too.
    NABLA_NOINLINE bool json_string(Word& word, char* copy = nullptr, Index room = 0) {
        if (!expect('"')) return false;
        word.position = position_ - 1;
        Utf8Check utf8;
        const auto add = [&](Index value) {
            const char next = static_cast<char>(value);
            if (word.size < room) copy[word.size] = next;
            word.add(next);
            utf8.add(next);
        };
        for (int byte = take(); byte != '"'; byte = take()) {
            if (byte < ' ') return refuse("the end of the string");
            const std::int32_t code = byte == '\\' ? escaped() : byte;
            if (code < 0) return refuse("a valid escape");
            const int tail = byte != '\\' ? 0 : (code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
            add(tail == 0 ? code : (0xff80 >> tail | code >> 6 * tail) & 0xff);
            for (int i = tail - 1; i >= 0; --i) add(0x80 | (code >> 6 * i & 0x3f));
        }
        return utf8.passed() || refuse("valid UTF-8");
    }

    /// Any JSON value that stands inside `depth` brackets.
    bool skip_value(int depth) {
        const int first = peek();
        if ((first == '{' || first == '[') && depth >= max_depth)
            return stream_.input.refuse(title_, " is nested deeper than the limit of ", max_depth, " levels");
        if (first == '{') return object([&](const Word&) { return skip_value(depth + 1); });
        if (first == '[') return sequence('[', ']', false, [&] { return skip_value(depth + 1); });
        if (first == 't' || first == 'f' || first == 'n')
            return keyword(first == 't' ? "true" : first == 'f' ? "false" : "null");
        Word ignored;
        return first == '"' ? json_string(ignored) : skip_number() || refuse("a value");
    }

    NABLA_COLD bool refuse(const char* expected) {
        return stream_.input.refuse(title_, " is malformed: expected ", expected, " near its byte ", position_);
    }

private:
    static bool is_digit(int byte) { return byte >= '0' && byte <= '9'; }

    NABLA_NOINLINE int ahead() {
        if (next_ == filled_) {
            const Index count = std::min(unread_, Index{sizeof buffer_});
            if (count == 0 || !stream_.read(buffer_, count)) return end;
            unread_ -= count;
            filled_ = static_cast<int>(count);
            next_ = 0;
        }
        return buffer_[next_];
    }

    NABLA_NOINLINE int take() {
        const int byte = ahead();
        if (byte != end) ++next_, ++position_;
        return byte;
    }

    bool take_if(char a, char b) { return (ahead() == a || ahead() == b) && take() != end; }

    bool skip_digits() {
        const Index start = position_;
        while (is_digit(ahead())) take();
        return position_ > start;
    }

    bool skip_number() {
        take_if('-', '-');
        if (!take_if('0', '0') && !skip_digits()) return false;
        if (take_if('.', '.') && !skip_digits()) return false;
        if (!take_if('e', 'E')) return true;
        take_if('+', '-');
        return skip_digits();
    }

    /// Four hexadecimal digits, or -1.
    std::int32_t code_unit() {
        std::int32_t unit = 0;
        for (int i = 0; i < 4; ++i) {
            const int byte = take(), lower = byte | 0x20;
            if (!is_digit(byte) && (lower < 'a' || lower > 'f')) return -1;
            unit = 16 * unit + (is_digit(byte) ? byte - '0' : lower - 'a' + 10);
        }
        return unit;
    }

    /// The code point that follows a backslash, or -1.
    std::int32_t escaped() {
        const int letter = take();
        for (const char* pair = "\"\"\\\\//b\bf\fn\nr\rt\t"; *pair; pair += 2)
            if (letter == pair[0]) return pair[1];
        const std::int32_t high = letter == 'u' ? code_unit() : -1;
        if (high < 0xd800 || high > 0xdfff) return high;
        const std::int32_t low = high < 0xdc00 && take() == '\\' && take() == 'u' ? code_unit() : -1;
        return low >= 0xdc00 && low <= 0xdfff ? 0x10000 + (high - 0xd800) * 0x400 + (low - 0xdc00) : -1;
    }

    Stream& stream_;
    const char* title_;
    Index unread_;
    Index position_ = 0;
    int next_ = 0, filled_ = 0;
    unsigned char buffer_[64] = {};
};

/// Reads the JSON string at this position of the input again.
template <class Stream = InputStream>
NABLA_NOINLINE Word json_word_at(Input& input, Index position, char* copy = nullptr, Index room = 0) {
    Stream stream{input, position};
    Word word;
    Scanner<Stream>(stream, stream.remaining()).json_string(word, copy, room);
    return word;
}

/// The whole of a string that was met in the JSON text which begins at `start`.
NABLA_LAZY Text json_text(Input& input, Index start, const Word& word) {
    if (word.is_whole()) return word.text();
    const Workspace<char> copy(word.size);
    const Index size = std::min(json_word_at(input, start + word.position, copy.data(), word.size).size, word.size);
    return std::string_view(copy.data(), to_size(size));
}

} // namespace nabla::detail
