// The directory of a zip archive, after PKWARE's APPNOTE.TXT, whose section numbers the comments give.
#pragma once

#include "formats.hpp"

namespace nabla::detail {

struct ZipDirectory {
    Index begin = 0, size = 0, count = 0;
};

struct ZipMember {
    Word name;
    Index flags = 0, method = 0, crc = 0;
    Index packed_size = 0, size = 0;
    Index header = 0; ///< where its local header starts
    Index data = 0;   ///< where its bytes start
    Index next = 0;   ///< where the directory lists the next member
};

/// The end record (4.3.16) stands before a comment, and before whatever padding a tape, a block device or a transfer
/// has added. So it is sought from the end, in pieces that overlap by less than its signature. Gives -1 if there is
/// none.
NABLA_LAZY Index find_zip_end(Input& input, char (&record)[22]) {
    char piece[1024];
    for (Index end = input.size() - 18, begin = 0; end >= 4; end = begin + 3) {
        begin = std::max<Index>(end - Index{sizeof piece}, 0);
        if (!input.read(begin, piece, end - begin)) break;
        for (Index at = end - 4; at >= begin; --at)
            if (std::memcmp(piece + (at - begin), "PK\5\6", 4) == 0 && input.read(at, record, 22) &&
                little_endian(record + 20, 2) <= input.size() - at - 22)
                return at;
    }
    return -1;
}

NABLA_LAZY bool find_zip_directory(Input& input, ZipDirectory& directory) {
    char record[22] = {}, locator[20] = {}, record64[56] = {};
    input.read(0, record, std::min<Index>(input.size(), 4));
    if (std::memcmp(record, "PK\3\4", 4) != 0 && std::memcmp(record, "PK\5\6", 4) != 0)
        return refuse_format(input, "an npz");
    Index end = find_zip_end(input, record);
    if (end < 0) return input.refuse("it is truncated: the directory of the zip archive is missing");
    directory = {little_endian(record + 16, 4), little_endian(record + 12, 4), little_endian(record + 10, 2)};
    if (end >= 20 && input.read(end - 20, locator, 20) && std::memcmp(locator, "PK\6\7", 4) == 0) { // 4.3.15
        end = little_endian(locator + 8, 8);
        if (!input.read(end, record64, 56) || std::memcmp(record64, "PK\6\6", 4) != 0) // 4.3.14
            return input.refuse("the zip64 end record is missing");
        directory = {little_endian(record64 + 48, 8), little_endian(record64 + 40, 8), little_endian(record64 + 32, 8)};
    }
    if (directory.begin != end - directory.size || directory.count > directory.size / 46)
        return input.refuse("the directory of the zip archive is not where, or as long as, its end record says");
    return input.ok();
}

NABLA_LAZY bool read_zip_name(Input& input, Index position, Index size, Word& name) {
    name.position = position;
    for (char byte = 0; name.size < size && input.read(position + name.size, &byte, 1);) name.add(byte);
    return input.ok();
}

/// A size or offset of 32 bits that are all ones has its true value in an extra field (4.5.3).
NABLA_LAZY bool read_zip64_field(Input& input, Index position, ZipMember& member, Index end) {
    char bytes[8] = {};
    while (position + 4 <= end && input.read(position, bytes, 4)) {
        const Index field_end = position + 4 + little_endian(bytes + 2, 2);
        if (field_end > end) return input.refuse("an extra field of the zip directory is too long");
        if (little_endian(bytes, 2) == 1) {
            position += 4;
            for (Index* const value : {&member.size, &member.packed_size, &member.header}) {
                if (*value != 0xffffffff) continue;
                if (position + 8 > field_end) return input.refuse("a zip64 field is too short");
                input.read(std::exchange(position, position + 8), bytes, 8);
                *value = little_endian(bytes, 8);
            }
            break;
        }
        position = field_end;
    }
    return input.ok();
}

/// Reads the entry of the directory at `position` (4.3.12), and checks it against the member's own header (4.3.7).
NABLA_LAZY bool read_zip_member(Input& input, const ZipDirectory& directory, Index position, ZipMember& member) {
    char entry[46] = {}, local[30] = {};
    if (!input.read(position, entry, 46) || std::memcmp(entry, "PK\1\2", 4) != 0)
        return input.refuse("the directory of the zip archive is damaged");
    member.flags = little_endian(entry + 8, 2);
    member.method = little_endian(entry + 10, 2);
    member.crc = little_endian(entry + 16, 4);
    member.packed_size = little_endian(entry + 20, 4);
    member.size = little_endian(entry + 24, 4);
    member.header = little_endian(entry + 42, 4);
    const Index name_size = little_endian(entry + 28, 2), extra = position + 46 + name_size;
    const Index comment = extra + little_endian(entry + 30, 2);
    member.next = comment + little_endian(entry + 32, 2);
    if (!read_zip_name(input, position + 46, name_size, member.name) ||
        !read_zip64_field(input, extra, member, comment))
        return false;

    Word local_name;
    if (member.header > directory.begin - 30 || !input.read(member.header, local, 30) ||
        std::memcmp(local, "PK\3\4", 4) != 0 || little_endian(local + 8, 2) != member.method ||
        !read_zip_name(input, member.header + 30, little_endian(local + 26, 2), local_name) ||
        local_name.hash != member.name.hash)
        return input.refuse("the zip directory and the header of ", member.name, " disagree");
    member.data = member.header + 30 + local_name.size + little_endian(local + 28, 2);
    return member.packed_size <= directory.begin - member.data ||
           input.refuse(member.name, " runs into the directory of the zip archive");
}

/// Calls `visit(member, position)` for each member until one gives false.
template <class Visit>
bool for_zip_members(Input& input, const ZipDirectory& directory, const Visit& visit) {
    Index position = directory.begin;
    for (Index i = 0; i < directory.count; ++i) {
        ZipMember member;
        if (!read_zip_member(input, directory, position, member) || !visit(member, position)) return false;
        position = member.next;
    }
    return position == directory.begin + directory.size ||
           input.refuse("the directory of the zip archive does not hold the ", directory.count, " members it should");
}

} // namespace nabla::detail
