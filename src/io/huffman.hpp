// The prefix codes of deflate (RFC 1951, section 3.2.2).
#pragma once

#include "../core/config.hpp"

namespace nabla::detail {

/// A canonical Huffman code. Its words are in the order of their lengths and then of their symbols, so the lengths
/// alone describe it. A word arrives with its highest bit first, in the lowest bit of the input.
template <class = void>
class HuffmanCode {
public:
    static constexpr int max_symbols = 288, max_length = 15;

    /// What bits that are no word decode to.
    static constexpr int invalid = max_symbols;

    struct Decoded {
        int symbol, length;
    };

    /// A length of 0 leaves a symbol out. Gives false unless the words use up all patterns of bits, or there is at
    /// most one word, of one bit.
    bool assign(const unsigned char* lengths, int size) {
        std::memset(counts_, 0, sizeof counts_);
        for (int symbol = 0; symbol < size; ++symbol) ++counts_[lengths[symbol]];
        int starts[max_length + 2] = {};
        std::int32_t unused = 1;
        for (int length = 1; length <= max_length; ++length) {
            unused = 2 * unused - counts_[length];
            starts[length + 1] = starts[length] + counts_[length];
        }
        if (unused < 0 || (unused > 0 && starts[max_length + 1] != counts_[1])) return false;
        for (int symbol = 0; symbol < size; ++symbol)
            if (lengths[symbol] > 0) symbols_[starts[lengths[symbol]]++] = static_cast<std::uint16_t>(symbol);
        fill_table();
        return true;
    }

    /// The word that `bits` start with.
    NABLA_INLINE Decoded decode(std::uint64_t bits) const {
        const int entry = table_[bits % table_size];
        return entry != 0 ? Decoded{entry >> 4, entry & 15} : decode_long(bits);
    }

private:
    static constexpr int table_bits = 10;
    static constexpr unsigned table_size = 1U << table_bits;

    /// A short word stands at every index that starts with it.
    void fill_table() {
        std::memset(table_, 0, sizeof table_);
        const std::uint16_t* symbol = symbols_;
        unsigned pattern = 0;
        for (int length = 1; length <= table_bits; ++length, pattern *= 2) {
            for (int i = 0; i < counts_[length]; ++i, ++pattern, ++symbol) {
                unsigned index = 0;
                for (int place = 0; place < length; ++place) index = 2 * index + (pattern >> place & 1);
                for (; index < table_size; index += 1U << length)
                    table_[index] = static_cast<std::uint16_t>(*symbol << 4 | length);
            }
        }
    }

    /// Long words are rare, and are read bit by bit. `rank` is the place of the bits so far among the patterns of their
    /// length that no shorter word begins.
    NABLA_NOINLINE Decoded decode_long(std::uint64_t bits) const {
        int rank = 0, shorter = 0;
        for (int length = 1; length <= max_length; ++length, bits >>= 1) {
            rank = 2 * rank + static_cast<int>(bits & 1);
            if (rank < counts_[length]) return {symbols_[shorter + rank], length};
            rank -= counts_[length];
            shorter += counts_[length];
        }
        return {invalid, 0};
    }

    std::uint16_t table_[table_size];      ///< 16 times the symbol plus the length, or 0 for a longer word
    std::uint16_t counts_[max_length + 1]; ///< of the words of each length
    std::uint16_t symbols_[max_symbols];   ///< in the order of their words
};

} // namespace nabla::detail
