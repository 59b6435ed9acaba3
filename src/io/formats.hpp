// Telling by its first bytes what a file is, so that a loader which cannot read it can say so.
#pragma once

#include "input.hpp"

namespace nabla::detail {

inline constexpr char pickle_refusal[] =
    "it is a pickle, which can run code; convert it in Python: import torch, safetensors.torch as s; "
    "s.save_file({k: v.contiguous().clone() for k, v in torch.load('model.pt', 'cpu', weights_only=True).items()}, "
    "'model.safetensors')";

enum class Format {
    Unknown,
    Empty,
    Npy,
    Npz,
    Safetensors,
    Json,
    Pickle,
    Zip,
    Gzip,
    Lfs,
    Html,
    Xml,
    Gguf,
    Onnx,
    Hdf5,
    Tflite
};

NABLA_LAZY NABLA_COLD Format format_of(Input& input) {
    constexpr std::size_t absent = std::string_view::npos;
    char bytes[30 + 256] = {};
    if (input.size() == 0) return Format::Empty;
    const Index count = std::min(input.size(), Index{sizeof bytes});
    input.read(0, bytes, count);
    const auto starts = [](const char* text, std::string_view magic) {
        return std::string_view(text, magic.size()) == magic;
    };
    // This comes first, since the length that it starts with may look like anything.
    if (little_endian(bytes + 4, 4) == 0 && bytes[8] == '{') return Format::Safetensors;
    if (starts(bytes, "PK\3\4")) {
        const std::string_view member(bytes + 30, to_size(std::min<Index>(little_endian(bytes + 26, 2), 256)));
        if (member.find(".npy") != absent) return Format::Npz;
        return member.find("/data") != absent ? Format::Pickle : Format::Zip;
    }
    static constexpr struct {
        char magic[13];
        Format format;
    } magics[] = {{"\x93NUMPY", Format::Npy},
                  {"GGUF", Format::Gguf},
                  {"\x89HDF", Format::Hdf5},
                  {"\x1f\x8b", Format::Gzip},
                  {"version http", Format::Lfs}};
    for (const auto& known : magics)
        if (starts(bytes, known.magic)) return known.format;
    if (starts(bytes + 4, "TFL3")) return Format::Tflite;
    if (bytes[0] == '\x80' && bytes[1] >= 2 && bytes[1] <= 5) return Format::Pickle;
    // ONNX has no magic number. A model is a protocol buffer that starts with its field 1, a small version number, and
    // goes on with one of its fields 2 to 8.
    constexpr std::string_view onnx_tags = "\x12\x1a\x22\x28\x32\x3a\x42";
    if (bytes[0] == 8 && bytes[1] > 0 && bytes[1] < 32 && onnx_tags.find(bytes[2]) != absent) return Format::Onnx;

    const std::string_view text(bytes, to_size(count));
    const std::size_t first = text.find_first_not_of("\xef\xbb\xbf \t\r\n"); // past a byte order mark too
    if (first == absent || text.find('\0') < 8) return Format::Unknown;
    if (text[first] == '{') return Format::Json;
    if (text[first] != '<') return Format::Unknown;
    return text.find("<?xml") == first && text.find("html") == absent ? Format::Xml : Format::Html;
}

/// Refuses an input that is not of the `expected` format, and says what it is instead.
NABLA_LAZY NABLA_COLD bool refuse_format(Input& input, const char* expected) {
    const auto hint = [](Format format) {
        switch (format) {
        case Format::Empty: return ": it is empty";
        case Format::Npy: return "; use load_npy";
        case Format::Npz: return "; use load_npz";
        case Format::Safetensors: return "; use load_safetensors";
        case Format::Json: return ", but JSON; if it is an index of shards, give its path to load_safetensors";
        case Format::Zip: return ", but a zip archive";
        case Format::Gzip: return ", but gzip data; unpack it";
        case Format::Lfs: return ", but a Git LFS pointer to one; run git lfs pull";
        case Format::Html: return ", but an HTML page; download the file itself";
        case Format::Xml: return ", but XML, as from a download that failed";
        case Format::Gguf: return ", but a GGUF model";
        case Format::Onnx: return ", but an ONNX model";
        case Format::Hdf5: return ", but HDF5";
        case Format::Tflite: return ", but a TensorFlow Lite model";
        default: return "";
        }
    };
    const Format format = format_of(input);
    return format == Format::Pickle ? input.refuse(+pickle_refusal)
                                    : input.refuse("it is not ", expected, " file", hint(format));
}

} // namespace nabla::detail
