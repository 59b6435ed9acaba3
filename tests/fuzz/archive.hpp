// Gets a fuzzer past the checksums and the compression of a zip archive, which it could not guess. zlib does that
// work, and is the reference for our own inflate.
#pragma once

#include "require.hpp"

#include <zlib.h>

namespace fuzz {

inline std::string bytes_of(std::uint64_t value, int count) {
    std::string bytes;
    for (int i = 0; i < count; ++i) bytes += static_cast<char>(value >> 8 * i);
    return bytes;
}

inline std::size_t number_at(std::string_view bytes, std::size_t position, std::size_t count) {
    std::size_t value = 0;
    while (count-- > 0) value = value << 8 | static_cast<unsigned char>(bytes[position + count]);
    return value;
}

inline std::string crc_of(std::string_view bytes) {
    return bytes_of(crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()), 4);
}

/// All that `step`, which is zlib's deflate or inflate, makes of the bytes before it stops.
inline std::string through_zlib(z_stream& zlib, int (*step)(z_stream*, int), int flush, std::string_view bytes) {
    zlib.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(bytes.data()));
    zlib.avail_in = static_cast<uInt>(bytes.size());
    std::string result;
    for (int status = Z_OK; status == Z_OK;) {
        char chunk[4096];
        zlib.next_out = reinterpret_cast<Bytef*>(chunk);
        zlib.avail_out = sizeof chunk;
        status = step(&zlib, flush);
        result.append(chunk, sizeof chunk - zlib.avail_out);
    }
    return result;
}

inline std::string deflated(std::string_view bytes, int level = Z_BEST_SPEED, int strategy = Z_DEFAULT_STRATEGY) {
    z_stream zlib = {};
    deflateInit2(&zlib, level, Z_DEFLATED, -MAX_WBITS, 1, strategy);
    std::string result = through_zlib(zlib, deflate, Z_FINISH, bytes);
    deflateEnd(&zlib);
    return result;
}

/// Nothing unless the bytes start with a whole, valid stream.
inline std::optional<std::string> inflated(std::string_view bytes) {
    z_stream zlib = {};
    inflateInit2(&zlib, -MAX_WBITS);
    std::string result = through_zlib(zlib, inflate, Z_NO_FLUSH, bytes);
    const bool has_ended = inflate(&zlib, Z_NO_FLUSH) == Z_STREAM_END;
    inflateEnd(&zlib);
    if (!has_ended) return {};
    return result;
}

/// An archive with the one member "x.npy".
inline std::string archive_of(std::string_view member, bool deflates, bool is_zip64) {
    const std::string data = deflates ? deflated(member) : std::string(member);
    const std::string sizes = is_zip64 ? std::string(8, '\xff') : bytes_of(data.size(), 4) + bytes_of(member.size(), 4);
    const std::string extra =
        is_zip64 ? bytes_of(1, 2) + bytes_of(16, 2) + bytes_of(member.size(), 8) + bytes_of(data.size(), 8) : "";
    const std::string fields = bytes_of(45, 4) + bytes_of(deflates ? 8 : 0, 6) + crc_of(member) + sizes +
                               bytes_of(5, 2) + bytes_of(extra.size(), 2);
    const std::string local = "PK\3\4" + fields + "x.npy" + extra + data;
    const std::string directory = "PK\1\2" + bytes_of(45, 2) + fields + std::string(14, '\0') + "x.npy" + extra;
    return local + directory + "PK\5\6" + bytes_of(0, 4) + bytes_of(1, 2) + bytes_of(1, 2) +
           bytes_of(directory.size(), 4) + bytes_of(local.size(), 4) + bytes_of(0, 2);
}

/// Gives each entry of the directory the checksum of its member's bytes, unless only a zip64 field says where they are.
inline std::string with_right_checksums(std::string archive) {
    const std::string_view bytes = archive;
    for (std::size_t at = 0; (at = bytes.find("PK\1\2", at)) != bytes.npos && at + 46 <= bytes.size(); at += 46) {
        const std::size_t local = number_at(bytes, at + 42, 4);
        if (local + 30 > at) continue;
        const std::size_t start = local + 30 + number_at(bytes, local + 26, 2) + number_at(bytes, local + 28, 2);
        const std::string_view data = bytes.substr(std::min(start, at), number_at(bytes, at + 20, 4));
        crc_of(number_at(bytes, at + 10, 2) == 0 ? std::string(data) : inflated(data).value_or(""))
            .copy(&archive[at + 16], 4);
    }
    return archive;
}

} // namespace fuzz
