// The contents of a member of a zip archive: stored, or deflated.
#pragma once

#include "inflate.hpp"
#include "zip.hpp"

namespace nabla::detail {

/// CRC-32, eight bytes a step (Kounavis and Berry, "A systematic approach to building high performance software-based
/// CRC generators", 2005).
template <class Word32>
class Crc32 {
public:
    void add(const unsigned char* bytes, Index count) {
        static constexpr Table table;
        Word32 state = state_;
        for (; count >= 8; count -= 8, bytes += 8) {
            std::uint64_t word = 0;
            std::memcpy(&word, bytes, 8);
            word ^= std::exchange(state, 0);
            NABLA_UNROLL
            for (int i = 0; i < 8; ++i) state ^= table.rows[7 - i][word >> 8 * i & 0xff];
        }
        for (; count > 0; --count) state = state >> 8 ^ table.rows[0][(state ^ *bytes++) & 0xff];
        state_ = state;
    }

    Index value() const { return ~state_; }

private:
    /// Row r holds the remainder of each byte followed by r zero bytes.
    struct Table {
        Word32 rows[8][256] = {};
        constexpr Table() {
            for (Word32 byte = 0; byte < 256; ++byte) {
                Word32 remainder = byte;
                for (auto& row : rows) {
                    for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1 ^ (remainder & 1) * 0xedb88320;
                    row[byte] = remainder;
                }
            }
        }
    };

    Word32 state_ = 0xffffffff;
};

/// A stream like InputStream.
template <class Lazy = void>
class NABLA_TAG ZipStream {
public:
    Input& input;

    ZipStream(Input& archive, const ZipMember& member, bool checks_crc)
        : input(archive), member_(member), checks_crc_(checks_crc) {
        if (member.method != 0) inflater_.emplace(archive, member.data, member.packed_size);
    }

    Index remaining() const { return member_.size - done_; }

    bool read(void* target, Index count) {
        if (count > remaining()) return input.refuse("it is truncated: it ends after ", member_.size, " bytes");
        auto* const bytes = static_cast<unsigned char*>(target);
        if (!fetch(bytes, count)) return false;
        if (checks_crc_) crc_.add(bytes, count);
        done_ += count;
        return true;
    }

    bool skip(Index count) {
        unsigned char chunk[4096];
        for (; count > 0; count -= Index{sizeof chunk})
            if (!read(chunk, std::min(count, Index{sizeof chunk}))) return false;
        return true;
    }

    /// Once everything has been read.
    bool check_end() {
        if (inflater_ && !inflater_->finish()) return false;
        return crc_.value() == member_.crc || input.refuse("it is damaged: its CRC does not match");
    }

private:
    bool fetch(unsigned char* target, Index count) {
        if (inflater_) return inflater_->read(target, count);
        return input.read(member_.data + done_, target, count);
    }

    const ZipMember& member_;
    bool checks_crc_;
    Index done_ = 0;
    Crc32<std::conditional_t<true, std::uint32_t, Lazy>> crc_;
    std::optional<Inflater<Lazy>> inflater_;
};

/// Whether a ZipStream can give the contents of this member, and its sizes are possible.
NABLA_LAZY bool check_zip_method(Input& input, const ZipMember& member) {
    constexpr Index stored = 0, deflated = 8, best_deflate_ratio = 1032;
    if (member.flags & 1) return input.refuse("it is encrypted");
    if (member.method != stored && member.method != deflated)
        return input.refuse("zip compression method ", member.method, " is not supported");
    if (member.method == stored ? member.size != member.packed_size
                                : member.size / best_deflate_ratio > member.packed_size)
        return input.refuse(member.packed_size, " bytes cannot hold the ", member.size, " that the archive claims");
    return true;
}

} // namespace nabla::detail
