// What the tests of npy, npz and safetensors share: the files that their own libraries wrote (tools/file_fixtures.py),
// and ways to make files that are wrong in one way each. tests/programs/optional_libraries.cpp has what needs DLPack.
#pragma once

#include "support.hpp"

#include <filesystem>
#include <fstream>

namespace file_tests {

using namespace support;
using namespace std::string_literals;
namespace fs = std::filesystem;

inline const char* const odd_name = "a \"quoted\"\\ name\n\x01 é 重 😀 "
                                    "longlonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglong";

inline std::string contents(const fs::path& path) {
    std::ifstream file(path, std::ios::binary);
    return text(file.rdbuf());
}

inline void write_file(const fs::path& path, const std::string& bytes) {
    std::ofstream(path, std::ios::binary) << bytes;
}

inline std::string fixture(const char* name) { return contents("tests/data/"s + name); }

inline Tensor cube() { return Tensor::arange(0, 24).reshape(2, 3, 4); }

inline bool is_inside(const void* pointer, const std::string& bytes) {
    return reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(bytes.data()) < bytes.size();
}

struct Folder {
    const fs::path path = fs::temp_directory_path() / text("nabla-test-", std::random_device()());
    Folder() { fs::create_directory(path); }
    ~Folder() { fs::remove_all(path); }
    Int count() const { return std::distance(fs::directory_iterator(path), fs::directory_iterator()); }
};

inline std::string number_bytes(std::uint64_t value, int count) {
    std::string bytes;
    for (int i = 0; i < count; ++i) bytes += static_cast<char>(value >> 8 * i);
    return bytes;
}

inline std::string npy_of(const std::string& dictionary, const std::string& data = "") {
    return "\x93NUMPY\1\0"s + number_bytes(dictionary.size(), 2) + dictionary + data;
}

inline std::string npy(const char* descr, const char* shape, const std::string& data = "") {
    return npy_of("{'descr': '"s + descr + "', 'fortran_order': False, 'shape': " + shape + ", }\n", data);
}

inline std::string safetensors(const std::string& members, const std::string& data = "") {
    return number_bytes(members.size() + 2, 8) + "{" + members + "}" + data;
}

inline std::string entry(const std::string& name, const char* dtype, const char* shape, Int begin, Int end) {
    return text('"', name, R"(":{"dtype":")", dtype, R"(","shape":[)", shape, R"(],"data_offsets":[)", begin, ",", end,
                "]}");
}

/// Overwrites the bytes that stand `offset` behind the first `mark`.
inline std::string patched(std::string bytes, const char* mark, std::size_t offset, const std::string& with) {
    return bytes.replace(bytes.find(mark) + offset, with.size(), with);
}

enum Format { Npy, Npz, Safetensors };

/// Why the bytes do not load, or "". They are copied so that a sanitizer sees any read past their end.
inline std::string refusal(Format format, const std::string& bytes) {
    const std::vector<char> copy(bytes.begin(), bytes.end());
    if (format == Npy) return try_load_npy(copy.data(), copy.size()).error();
    if (format == Npz) return try_load_npz(copy.data(), copy.size()).error();
    return try_view_safetensors(copy.data(), copy.size()).error();
}

struct Refused {
    Format format;
    std::string bytes;
    const char* reason;
};

/// In an Arena with no room, so that any allocation would be a MemoryError.
inline void check_refusals(std::initializer_list<Refused> cases) {
    Arena nothing(nullptr, 0);
    const Arena::Use use(nothing);
    for (const Refused& refused : cases) {
        const std::string message = refusal(refused.format, refused.bytes);
        const bool explains = message.find(refused.reason) != std::string::npos;
        report(explains ? "" : text("no \"", refused.reason, "\" in: ", message), __FILE__, __LINE__);
    }
}

inline void check_extremes(const TensorMap& tensors, const std::string& prefix) {
    constexpr Int lowest = std::numeric_limits<Int>::min(), highest = std::numeric_limits<Int>::max();
    const struct {
        const char* code;
        DType dtype;
        Int low, high;
    } integers[] = {{"b1", Bool, 0, 1},         {"i1", I8, -128, 127},        {"u1", U8, 0, 255},
                    {"i2", I32, -32768, 32767}, {"u2", I32, 0, 65535},        {"i4", I32, -2147483648, 2147483647},
                    {"u4", I64, 0, 4294967295}, {"i8", I64, lowest, highest}, {"u8", I64, 0, highest}};
    for (const auto& [code, dtype, low, high] : integers) {
        const Tensor& x = tensors.at(prefix + code);
        CHECK((x.dtype() == dtype && x.to_vector<Int>() == std::vector<Int>{low, 1, high}));
    }
    for (const auto& [code, dtype] : {std::pair("f2", F16), {"f4", F32}, {"f8", F64}}) {
        CHECK(tensors.at(prefix + code).dtype() == dtype);
        CHECK_SAME(tensors.at(prefix + code), tensor({-1.5, 1, inf}));
    }
}

} // namespace file_tests
