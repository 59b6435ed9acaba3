// What must hold for the loaders on any bytes.
#pragma once

#include "archive.hpp"

#include <clocale>
#include <cwchar>
#include <cwctype>
#include <filesystem>
#include <fstream>
#include <map>

namespace fuzz {

/// Why a file was refused, or else all that it held, as bytes under names.
struct Outcome {
    std::string refusal;
    std::map<std::string, std::string> contents;
};

template <class T>
std::string elements_of(const Tensor& x) {
    const std::vector<T> values = x.to_vector<T>();
    return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

inline std::string contents_of(std::string_view text) { return std::string(text); }

inline std::string contents_of(const Tensor& x) {
    require(x.is_contiguous(), "a loaded tensor is contiguous");
    std::string bytes = bytes_of(static_cast<std::uint64_t>(x.dtype()), 1);
    for (const Int extent : x.shape()) bytes += bytes_of(static_cast<std::uint64_t>(extent), 8);
    return bytes + (x.dtype() == DType::I64 ? elements_of<Int>(x) : elements_of<double>(x));
}

inline Outcome outcome_of(const Tensor& x) { return {"", {{"x", contents_of(x)}}}; }

template <class Map>
Outcome outcome_of(const Map& map) {
    Outcome outcome;
    for (const auto& [name, value] : map) outcome.contents.emplace(name, contents_of(value));
    require(outcome.contents.size() == map.size(), "names are distinct");
    return outcome;
}

/// By the C library's account of UTF-8 and of control characters.
inline bool is_printable(const std::string& text) {
    static const bool has_locale = std::setlocale(LC_CTYPE, "C.UTF-8") != nullptr;
    require(has_locale, "the locale C.UTF-8 is installed");
    std::mbstate_t state = {};
    for (std::size_t done = 0; done < text.size();) {
        wchar_t letter = 0;
        const std::size_t size = std::mbrtowc(&letter, &text[done], text.size() - done, &state);
        if (size > 4 || letter < ' ' || (letter >= 0x7f && letter < 0xa0)) return false;
        done += size;
    }
    return true;
}

inline constexpr std::size_t inflate_scratch = 64 << 10;

/// The plain form runs on the heap, which tells AddressSanitizer where its blocks end. The `try_` form runs in an Arena
/// of `room` bytes, so that a loader which wants more ends the run with a MemoryError.
template <class T>
Outcome load_both_ways(std::string_view file, std::size_t room, T (*load)(const void*, std::size_t),
                       Result<T> (*try_load)(const void*, std::size_t), std::size_t scratch = 0) {
    Outcome plain;
    try {
        plain = outcome_of(load(file.data(), file.size()));
    } catch (const IoError& error) {
        plain.refusal = error.what();
        require(starts_with(plain.refusal, "load_") || starts_with(plain.refusal, "view_"), "a refusal names the call");
        require(is_printable(plain.refusal), "a refusal is printable text");
    }

    static std::vector<char> memory;
    memory.resize(std::max(memory.size(), room + scratch + 1024));
    Arena arena(memory.data(), room + scratch + 1024);
    const Result<T> result = [&] {
        const Arena::Use use(arena);
        return try_load(file.data(), file.size());
    }();
    require(result.error() == plain.refusal, "both forms refuse alike", result.error());
    if (result) require(outcome_of(result.value()).contents == plain.contents, "both forms load the same");
    else require(arena.peak() <= 6 * file.size() + scratch + 64, "a refusal takes only scratch space", plain.refusal);
    return plain;
}

/// Widening doubles the elements at most.
inline Outcome npy_outcome(std::string_view file) {
    return load_both_ways<Tensor>(file, 2 * file.size(), load_npy, try_load_npy);
}

inline Outcome npz_outcome(const std::string& file) {
    const std::vector<char> exact(file.begin(), file.end()); // a string would hide a read just past its end
    const bool may_be_deflated = contains(file, std::string_view("\x08\0", 2));
    return load_both_ways<TensorMap>({exact.data(), exact.size()}, (may_be_deflated ? 2 * 1032 : 8) * file.size(),
                                     load_npz, try_load_npz, may_be_deflated ? inflate_scratch : 0);
}

inline void npy(std::string_view input) { npy_outcome(input); }

/// An input that is an npy file becomes the member of an archive, and must load from there just as it does alone.
inline void npz(std::string_view input) {
    if (!starts_with(input, "\x93NUMPY")) {
        const std::string file(input);
        if (contains(npz_outcome(file).refusal, "CRC")) npz_outcome(with_right_checksums(file));
        return;
    }
    const std::size_t kind = number_at(crc_of(input), 0, 1);
    const Outcome member = npz_outcome(archive_of(input, kind & 1, kind & 2));
    require(member.contents == npy_outcome(input).contents, "a member loads as its file does", member.refusal);
}

/// Our inflate must take the streams that zlib takes, give the same bytes, and refuse all others.
inline void check_inflate(std::string_view stream) {
    const std::optional<std::string> expected = inflated(stream);
    const std::vector<char> exact(stream.begin(), stream.end());
    detail::Input input(exact.data(), exact.size());
    detail::Inflater<> inflater(input, 0, input.size());
    std::string bytes(expected ? expected->size() : 4096, '\0');
    const auto read = [&] { return inflater.read(reinterpret_cast<unsigned char*>(bytes.data()), Int(bytes.size())); };
    if (expected) {
        require(read() && inflater.finish(), "a valid stream inflates", input.failure().message.c_str());
        require(bytes == *expected, "it inflates as with zlib");
        return;
    }
    while (read()) {
    }
    require(contains(input.failure().message.c_str(), "damaged"), "an invalid stream is refused");
}

/// The input is tried as a stream, then packed in a way that its checksum picks, and then with one bit of that changed.
inline void deflate_stream(std::string_view input) {
    check_inflate(input);
    const std::size_t choice = number_at(crc_of(input), 0, 4);
    std::string text(input);
    while (choice % 61 == 0 && !text.empty() && text.size() < 60000) text += text; // so that the window has to slide
    std::string stream = deflated(text, static_cast<int>(choice / 16 % 10), static_cast<int>(choice / 160 % 5));
    check_inflate(stream);
    char& changed = stream[choice / 800 % std::min<std::size_t>(stream.size(), choice % 2 ? 64 : 1 << 20)];
    changed = static_cast<char>(changed ^ 1 << choice % 7);
    check_inflate(stream);
}

inline void check_safetensors(const std::string& bytes) {
    const std::size_t shift = bytes.size() % 8; // which decides what a view can borrow
    std::vector<char> memory(shift + bytes.size());
    const std::string_view file(memory.data() + shift, bytes.copy(memory.data() + shift, bytes.size()));
    // An entry of 50 bytes needs a header and a node of the map; a note of 6 bytes needs a node.
    const Outcome loaded = load_both_ways<TensorMap>(file, 12 * file.size(), load_safetensors, try_load_safetensors);
    const Outcome viewed = load_both_ways<TensorMap>(file, 12 * file.size(), view_safetensors, try_view_safetensors);
    const Outcome notes =
        load_both_ways<TextMap>(file, 48 * file.size(), load_safetensors_metadata, try_load_safetensors_metadata);
    require(loaded.contents == viewed.contents, "loading and viewing give the same tensors");
    require(loaded.refusal.empty() == viewed.refusal.empty() && loaded.refusal.empty() == notes.refusal.empty(),
            "all three loaders take the same files");
    require(file == bytes, "a file is not written to");
}

/// A mutation that changes the length of the header seldom mends the number before it. So an input that starts with a
/// brace is a header that ends at the first newline, and gets its number here.
inline void safetensors(std::string_view input) {
    const std::string length = starts_with(input, "{") ? bytes_of(std::min(input.find('\n'), input.size()), 8) : "";
    std::string file = length + std::string(input);
    if (!length.empty() && contains(input, "\n")) file.erase(8 + input.find('\n'), 1);
    check_safetensors(file);
}

/// A model's folder with the shards "1" and "2". A third, which holds only zeros, lies outside it.
struct ShardFolder {
    std::string root = std::filesystem::temp_directory_path() / "nabla-fuzz-XXXXXX";
    ShardFolder() {
        require(mkdtemp(root.data()) != nullptr, "a folder can be made");
        std::filesystem::create_directory(root + "/model");
        save_safetensors(root + "/model/1", {{"a", tensor(1.0)}, {"b", tensor(1.0)}});
        save_safetensors(root + "/model/2", {{"b", tensor(2.0)}, {"c", tensor(2.0)}});
        save_safetensors(root + "/1", {{"a", tensor(0.0)}, {"b", tensor(0.0)}});
    }
    ~ShardFolder() { std::filesystem::remove_all(root); }
};

inline void shard_index(std::string_view input) {
    static const ShardFolder folder;
    if (!starts_with(input, "{\"")) return;
    const std::string path = folder.root + "/model/index";
    std::filesystem::remove(path); // some file systems flush a file that is truncated and written again
    std::ofstream(path, std::ios::binary) << input;
    const Result<TensorMap> result = try_load_safetensors(path);
    require(is_printable(result.error()), "a refusal is printable text");
    for (const auto& entry : result ? result.value() : TensorMap())
        require(entry.second.item() > 0, "no shard outside the folder is read");
}

} // namespace fuzz
