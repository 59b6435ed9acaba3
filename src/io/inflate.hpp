// Decompressing the deflate format, after RFC 1951, whose section numbers the comments give.
#pragma once

#include "huffman.hpp"
#include "input.hpp"

namespace nabla::detail {

/// Inflates `size` bytes of the input piece by piece, in 64 KiB of library memory whatever they hold.
template <class Lazy = void>
class NABLA_TAG Inflater : Pinned {
public:
    Inflater(Input& input, Index position, Index size)
        : packed_{input, position}, unread_(size), block_(sizeof(Memory)), memory_(*new (block_.data()) Memory) {
        bits_.next = memory_.packed + packed_size;
    }

    bool read(unsigned char* target, Index count) {
        while (count > 0) {
            if (!has_more()) return packed_.input.refuse("it inflates to less than its stated size");
            const Index part = std::min(count, filled_ - taken_);
            std::memcpy(target, memory_.window + taken_, to_size(part));
            taken_ += part, target += part, count -= part;
        }
        return true;
    }

    /// Checks that everything has been read.
    bool finish() {
        return has_more() ? packed_.input.refuse("it inflates to more than its stated size") : packed_.input.ok();
    }

private:
    using Code = HuffmanCode<Lazy>;

    static constexpr Index history = 32 << 10, window_size = history + (22 << 10), packed_size = 4 << 10;
    static constexpr int longest_match = 258, end_of_block = 256, literal_symbols = 286, distance_symbols = 30;

    struct Memory {
        Code literals, distances;
        unsigned char packed[packed_size];
        unsigned char window[window_size + longest_match + 8]; ///< the last match may run over, 8 bytes at a time
    };
    static_assert(sizeof(Memory) <= 64 << 10);

    /// The next bits of the input, lowest first.
    struct Bits {
        std::uint64_t value = 0;
        int count = 0;
        const unsigned char* next = nullptr;

        NABLA_INLINE void drop(int size) { value >>= size, count -= size; }

        NABLA_INLINE int take(int size) {
            const auto taken = static_cast<int>(value & ((1U << size) - 1));
            drop(size);
            return taken;
        }

        NABLA_INLINE int take(const Code& code) {
            const typename Code::Decoded decoded = code.decode(value);
            drop(decoded.length);
            return decoded.symbol;
        }
    };

    enum class Stage { Header, Stored, Coded };

    /// Leaves at least 56 bits, which is enough for a whole match, without a loop over the bytes (Giesen, "Reading bits
    /// in far too many ways", 2018).
    NABLA_INLINE void refill(Bits& bits, Memory& memory) {
        if (bits.next > memory.packed + packed_size - 8) bits.next = fetch(bits.next);
        std::uint64_t fresh = 0;
        std::memcpy(&fresh, bits.next, 8);
        bits.value |= fresh << bits.count;
        bits.next += (63 - bits.count) >> 3;
        bits.count |= 56;
    }

    /// Zeros follow the end of the input, so that decoding need not look for it. `has_more` sees whether any were used.
    NABLA_NOINLINE const unsigned char* fetch(const unsigned char* next) {
        const Index kept = memory_.packed + packed_size - next, room = packed_size - kept;
        std::memmove(memory_.packed, next, to_size(kept));
        std::memset(memory_.packed + kept, 0, to_size(room));
        if (unread_ > 0) packed_.read(memory_.packed + kept, std::min(unread_, room));
        unread_ -= room;
        return memory_.packed;
    }

    NABLA_NOINLINE int take(int size) {
        refill(bits_, memory_);
        return bits_.take(size);
    }

    /// Inflates until the window holds bytes that have not been taken, or the data ends.
    bool has_more() {
        while (taken_ == filled_ && packed_.input.ok() && !(is_last_ && stage_ == Stage::Header)) {
            if (filled_ >= window_size) {
                std::memmove(memory_.window, memory_.window + filled_ - history, history);
                taken_ = filled_ = history;
            }
            const char* fault = stage_ == Stage::Header ? start_block() : stage_ == Stage::Stored ? copy() : decode();
            if (unread_ + (memory_.packed + packed_size - bits_.next) + bits_.count / 8 < 0) fault = "it ends early";
            if (fault) packed_.input.refuse("its compressed data is damaged: ", fault);
        }
        return taken_ < filled_ && packed_.input.ok();
    }

    // Each of the steps below gives what is wrong with the data, or null.

    /// 3.2.3
    const char* start_block() {
        is_last_ = take(1) == 1;
        const int type = take(2);
        stage_ = type == 0 ? Stage::Stored : Stage::Coded;
        if (type == 1) return use_fixed_codes();
        if (type == 2) return read_codes();
        if (type == 3) return "a block is of an unknown type";
        take(bits_.count % 8);
        stored_ = take(16);
        return stored_ + take(16) == 0xffff ? nullptr : "the two lengths of a stored block disagree";
    }

    /// 3.2.6
    const char* use_fixed_codes() {
        if (std::exchange(has_fixed_codes_, true)) return nullptr;
        unsigned char lengths[Code::max_symbols];
        for (int i = 0; i < Code::max_symbols; ++i) lengths[i] = i < 144 || i >= 280 ? 8 : i < 256 ? 9 : 7;
        memory_.literals.assign(lengths, Code::max_symbols);
        std::memset(lengths, 5, 32);
        memory_.distances.assign(lengths, 32);
        return nullptr;
    }

    /// 3.2.7: the lengths of the two codes are themselves written in a third.
    const char* read_codes() {
        static constexpr unsigned char order[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
        const char* const fault = "a block has an invalid code";
        has_fixed_codes_ = false;
        const int literals = 257 + take(5), distances = 1 + take(5), listed = 4 + take(4), total = literals + distances;
        unsigned char lengths[literal_symbols + distance_symbols] = {};
        for (int i = 0; i < listed; ++i) lengths[order[i]] = static_cast<unsigned char>(take(3));
        Code& code = memory_.distances;
        if (literals > literal_symbols || distances > distance_symbols || !code.assign(lengths, sizeof order))
            return fault;
        for (int done = 0; done < total;) {
            refill(bits_, memory_);
            const int symbol = bits_.take(code);
            const int run = symbol < 16 ? 1 : symbol == 16 ? 3 + take(2) : symbol == 17 ? 3 + take(3) : 11 + take(7);
            if (symbol == Code::invalid || (symbol == 16 && done == 0) || run > total - done) return fault;
            std::memset(lengths + done, symbol < 16 ? symbol : symbol == 16 ? lengths[done - 1] : 0, to_size(run));
            done += run;
        }
        return memory_.literals.assign(lengths, literals) && code.assign(lengths + literals, distances) ? nullptr
                                                                                                        : fault;
    }

    /// 3.2.4. The first few bytes have already been taken in as bits.
    const char* copy() {
        for (; stored_ > 0 && bits_.count > 0 && filled_ < window_size; --stored_)
            memory_.window[filled_++] = static_cast<unsigned char>(bits_.take(8));
        if (bits_.count == 0) {
            bits_.value = 0;
            if (bits_.next == memory_.packed + packed_size) bits_.next = fetch(bits_.next);
            const Index count =
                std::min<Index>({stored_, memory_.packed + packed_size - bits_.next, window_size - filled_});
            std::memcpy(memory_.window + filled_, bits_.next, to_size(count));
            bits_.next += count, filled_ += count, stored_ -= count;
        }
        if (stored_ == 0) stage_ = Stage::Header;
        return nullptr;
    }

    /// 3.2.5. It works on copies of the members, which the compiler would else load again after each byte it stores.
    const char* decode() {
        Memory& memory = memory_;
        Bits bits = bits_;
        unsigned char* place = memory.window + filled_;
        const char* fault = nullptr;
        while (place < memory.window + window_size) {
            refill(bits, memory);
            const int symbol = bits.take(memory.literals);
            if (symbol < end_of_block) {
                *place++ = static_cast<unsigned char>(symbol);
                continue;
            }
            if (symbol == end_of_block || symbol >= literal_symbols) {
                if (symbol != end_of_block) fault = "a length is invalid";
                stage_ = Stage::Header;
                break;
            }
            const int length = symbol == literal_symbols - 1 ? longest_match : 3 + take_number<2>(bits, symbol - 257);
            const int code = bits.take(memory.distances);
            const Index distance = code < distance_symbols ? 1 + take_number<1>(bits, code) : 2 * window_size;
            if (distance > place - memory.window) {
                fault = "a distance is invalid";
                break;
            }
            place = repeat(place - distance, place, length);
        }
        bits_ = bits;
        filled_ = place - memory.window;
        return fault;
    }

    /// The tables of lengths and distances are small floating-point formats: the code holds an exponent and the first
    /// bits of the fraction, and the others follow it in the input.
    template <int FractionBits>
    NABLA_INLINE static int take_number(Bits& bits, int code) {
        const int extra = std::max((code >> FractionBits) - 1, 0);
        return ((code - (extra << FractionBits)) << extra) + bits.take(extra);
    }

    /// Copies a match 8 bytes at a time. One that overlaps itself is a pattern, which is doubled until it is that long.
    NABLA_INLINE static unsigned char* repeat(const unsigned char* from, unsigned char* to, int length) {
        unsigned char* const end = to + length;
        const auto copy_eight = [&] {
            std::uint64_t bytes = 0;
            std::memcpy(&bytes, from, 8);
            std::memcpy(to, &bytes, 8);
        };
        for (; to - from < 8; to += to - from) copy_eight();
        for (; to < end; from += 8, to += 8) copy_eight();
        return end;
    }

    InputStream packed_;
    Index unread_; ///< below 0 once zeros have been added
    Block block_;
    Memory& memory_;
    Bits bits_;
    Index taken_ = 0, filled_ = 0; ///< places in the window
    Stage stage_ = Stage::Header;
    Index stored_ = 0; ///< the bytes that are left of a stored block
    bool is_last_ = false, has_fixed_codes_ = false;
};

} // namespace nabla::detail
