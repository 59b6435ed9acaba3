// npy, npz and safetensors: files that their own libraries wrote (tools/file_fixtures.py), files that are wrong in one
// way each, and saving. tests/programs/optional_libraries.cpp has what needs DLPack.
#include "support.hpp"

#include <filesystem>
#include <fstream>
#include <locale>
#include <map>
#include <thread>

#ifdef __unix__
#include <csignal>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>
#endif

namespace file_tests {

using namespace support;
using namespace std::string_literals;
namespace fs = std::filesystem;

const char* const odd_name = "a \"quoted\"\\ name\n\x01 é 重 😀 "
                             "longlonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglonglong";

std::string contents(const fs::path& path) {
    std::ifstream file(path, std::ios::binary);
    return text(file.rdbuf());
}

void write_file(const fs::path& path, const std::string& bytes) { std::ofstream(path, std::ios::binary) << bytes; }

std::string fixture(const char* name) { return contents("tests/data/"s + name); }

Tensor cube() { return Tensor::arange(0, 24).reshape(2, 3, 4); }

bool is_inside(const void* pointer, const std::string& bytes) {
    return reinterpret_cast<std::uintptr_t>(pointer) - reinterpret_cast<std::uintptr_t>(bytes.data()) < bytes.size();
}

struct Folder {
    const fs::path path = fs::temp_directory_path() / text("nabla-test-", std::random_device()());
    Folder() { fs::create_directory(path); }
    ~Folder() { fs::remove_all(path); }
    Int count() const { return std::distance(fs::directory_iterator(path), fs::directory_iterator()); }
};

std::string number_bytes(std::uint64_t value, int count) {
    std::string bytes;
    for (int i = 0; i < count; ++i) bytes += static_cast<char>(value >> 8 * i);
    return bytes;
}

std::string npy_of(const std::string& dictionary, const std::string& data = "") {
    return "\x93NUMPY\1\0"s + number_bytes(dictionary.size(), 2) + dictionary + data;
}

std::string npy(const char* descr, const char* shape, const std::string& data = "") {
    return npy_of("{'descr': '"s + descr + "', 'fortran_order': False, 'shape': " + shape + ", }\n", data);
}

std::string safetensors(const std::string& members, const std::string& data = "") {
    return number_bytes(members.size() + 2, 8) + "{" + members + "}" + data;
}

std::string entry(const std::string& name, const char* dtype, const char* shape, Int begin, Int end) {
    return text('"', name, R"(":{"dtype":")", dtype, R"(","shape":[)", shape, R"(],"data_offsets":[)", begin, ",", end,
                "]}");
}

/// A zip archive of one member.
std::string stored_member(const std::string& name, const std::string& data, std::uint32_t crc) {
    const std::string size = number_bytes(data.size(), 4);
    const std::string fields =
        std::string(10, '\0') + number_bytes(crc, 4) + size + size + number_bytes(name.size(), 4);
    const std::string local = "PK\3\4" + fields + name + data;
    const std::string listed = "PK\1\2\0\0"s + fields + std::string(14, '\0') + name;
    return local + listed + "PK\5\6\0\0\0\0\1\0\1\0"s + number_bytes(listed.size(), 4) + number_bytes(local.size(), 6);
}

/// Overwrites the bytes that stand `offset` behind the first `mark`.
std::string patched(std::string bytes, const char* mark, std::size_t offset, const std::string& with) {
    return bytes.replace(bytes.find(mark) + offset, with.size(), with);
}

enum Format { Npy, Npz, Safetensors };

/// Why the bytes do not load, or "". They are copied so that a sanitizer sees any read past their end.
std::string refusal(Format format, const std::string& bytes) {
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
void check_refusals(std::initializer_list<Refused> cases) {
    Arena nothing(nullptr, 0);
    const Arena::Use use(nothing);
    for (const Refused& refused : cases) {
        const std::string message = refusal(refused.format, refused.bytes);
        const bool explains = message.find(refused.reason) != std::string::npos;
        report(explains ? "" : text("no \"", refused.reason, "\" in: ", message), __FILE__, __LINE__);
    }
}

void check_extremes(const TensorMap& tensors, const std::string& prefix) {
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

TEST_CASE("npy and npz files that NumPy wrote give their logical values") {
    // Versions 2 and 3 are in Fortran order, and the last is big-endian int16 too.
    for (const Tensor& x : {load_npy("tests/data/version1.npy"), load_npy("tests/data/version2.npy"s),
                            load_npy(fs::path("tests/data") / "version3.npy")}) {
        CHECK(x.is_contiguous());
        CHECK_SAME(x, cube());
    }
    const TensorMap types = load_npz("tests/data/types.npz");
    check_extremes(types, "<");
    check_extremes(types, ">");
    const std::string zip64 = fixture("zip64.npz");
    const std::string commented = patched(fixture("stored.npz"), "PK\5\6", 20, "\5") + "hello";
    CHECK(zip64.find("PK\6\6") != std::string::npos);
    for (const std::string& bytes : {zip64, commented}) {
        const TensorMap arrays = load_npz(bytes.data(), bytes.size());
        CHECK_SAME(arrays.at("cube"), cube());
        CHECK_SAME(arrays.at("é/重"), cube().permute({2, 1, 0}));
        CHECK_SAME(arrays.at("scalar"), tensor(2.5));
        CHECK((arrays.size() == 4 && arrays.at("empty").shape() == Shape(2, 0)));
    }
    const std::string old = npy_of("{\"shape\":(1L,2L),'fortran_order':True,'descr':'u1'}", "\7\11");
    CHECK_SAME(load_npy(old.data(), old.size()), tensor({{7, 9}}));
    CHECK(refusal(Npz, "PK\5\6" + std::string(18, '\0')).empty());
}

TEST_CASE("an npz file may be followed by padding") {
    // The last few put the end record across two of the pieces in which it is sought.
    for (const char* name : {"stored.npz", "zip64.npz"})
        for (const std::size_t size : {1U, 512U, 100000U, 1020U, 1021U, 1022U, 1023U, 1024U}) {
            const std::string bytes = fixture(name) + std::string(size, size % 2 ? '\xff' : '\0');
            CHECK_SAME(load_npz(bytes.data(), bytes.size()).at("cube"), cube());
        }
}

TEST_CASE("a descr may be spelled in any way that NumPy takes") {
    std::ifstream spellings("tests/data/spellings.txt");
    int count = 0;
    for (std::string name, usual; spellings >> name >> usual; ++count) {
        const std::string data = usual[1] == 'b'   ? "\1"
                                 : usual[2] == '1' ? "\xfe"
                                                   : "\1\2\3\4\5\6\7\10"s.substr(0, std::stoul(&usual[2]));
        const std::string spelled = npy(name.c_str(), "()", data), plain = npy(usual.c_str(), "()", data);
        const Tensor x = load_npy(spelled.data(), spelled.size()), expected = load_npy(plain.data(), plain.size());
        CHECK(x.dtype() == expected.dtype());
        CHECK_SAME(x, expected);
    }
    CHECK(count > 80);
    CHECK(refusal(Npy, npy_of("{u'descr': u'|?', u'fortran_order': False, u'shape': ()}", "\1")).empty());
}

TEST_CASE("compressed npz files load, however zlib packed them") {
    const TensorMap arrays = load_npz("tests/data/compressed.npz");
    CHECK((arrays.size() == 5 && arrays["zeros"].to_vector() == std::vector<float>(1 << 18)));
    for (const auto& [name, x] : load_npz("tests/data/stored.npz")) CHECK_SAME(arrays[name], x);

    const TensorMap ways = load_npz("tests/data/deflated.npz");
    CHECK((ways.size() == 5 && ways["best"].shape() == Shape(120000)));
    for (const auto& way : ways) {
        Int i = 0, wrong = 0;
        for (const Int value : way.second.to_vector<Int>()) {
            const Int place = i % 32000, noise = place * place * 2654435761 >> 16 & 0xff;
            wrong += value != (place < 3000 ? noise >> place % 8 : i % (1 + i / 4000 % 12));
            ++i;
        }
        CHECK(wrong == 0);
    }
}

TEST_CASE("damaged compressed data is refused before room is taken for what it claims to hold") {
    // With room to inflate, but not for the first array, which is the megabyte of zeros.
    std::vector<char> buffer(65 << 10);
    Arena arena(buffer.data(), buffer.size());
    const std::string whole = fixture("compressed.npz");
    const auto is_refused = [&](std::size_t position, const std::string& with, const char* reason) {
        const Arena::Use use(arena);
        return refusal(Npz, std::string(whole).replace(position, with.size(), with)).find(reason) != std::string::npos;
    };
    const std::size_t first = whole.find("PK\1\2"), last = whole.rfind("PK\1\2"), data = 30 + 9 + 20;
    CHECK(is_refused(first + 24, "\xff\xff\xff\x7f", "cannot hold"));
    CHECK(is_refused(first + 24, "\x81", "too long"));
    CHECK(is_refused(last + 20, "\x70", "ends early"));
    CHECK(is_refused(last + 16, "crc!", "CRC"));
    CHECK(is_refused(data, "\7", "unknown type"));
    CHECK(is_refused(data, "\1\1\1\1\1", "disagree"));
    CHECK(is_refused(data, "\xfd\xff", "invalid code"));
    CHECK(is_refused(data, "\3\2\0"s, "distance is invalid")); // a match before any byte
    CHECK(is_refused(data, "\x1b\3", "length is invalid"));    // symbol 286 of the fixed code
    CHECK(is_refused(data, "\3\0"s, "less than its stated size"));
}

TEST_CASE("the numbers of an npz file load, and asking for another member names the cause") {
    TensorMap arrays = load_npz("tests/data/mixed.npz");
    CHECK((arrays.size() == 2 && arrays["bare"].item() == 7 && !arrays.contains("names")));
    CHECK_SAME(arrays["x"], tensor({1.5, 2.5}));
    const TensorMap copy = arrays;
    TensorMap merged;
    merged.merge(try_load_npz("tests/data/mixed.npz").value());
    const char* const causes[][2] = {
        {"names", "\"<U3\" (string)"}, {"bytes", "string"},     {"settings", "pickle"},
        {"complex", "complex64"},      {"dates", "datetime64"}, {"records", "structured"},
        {"seed", "does not fit I64"},  {"deep", "limit of 8"},  {"notes.txt", "not in the npy format"}};
    for (const auto& cause : causes) {
        CHECK_ERROR(IoError, arrays[cause[0]], "mixed.npz", cause[0], cause[1]);
        CHECK_ERROR(IoError, copy.at(cause[0]), cause[1]);
        CHECK_ERROR(IoError, merged.at(cause[0]), cause[1]);
    }
    arrays.insert_or_assign("names", tensor(1.0));
    CHECK(arrays["names"].item() == 1);
    arrays.clear();
    CHECK(!arrays["bytes"].defined());
}

TEST_CASE("every 8-bit float widens to the value that PyTorch gives it") {
    const std::string file = fixture("float8.safetensors");
    for (const TensorMap& tensors :
         {load_safetensors("tests/data/float8.safetensors"), view_safetensors(file.data(), file.size())})
        for (const char* name : {"e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"}) {
            CHECK((tensors[name].dtype() == BF16 && tensors[name].shape() == Shape(2, 128)));
            const std::vector<float> ours = tensors[name].to_vector(), theirs = tensors[name + " widened"s].to_vector();
            CHECK(std::equal(ours.begin(), ours.end(), theirs.begin(), theirs.end(), [](float a, float b) {
                return std::isnan(b) ? std::isnan(a) : a == b && std::signbit(a) == std::signbit(b);
            }));
        }
}

TEST_CASE("a sharded model loads from its index, and only from its own folder") {
    const Folder folder;
    const fs::path model = folder.path / "model", index = model / "model.safetensors.index.json";
    fs::create_directories(model / "more");
    const std::string long_name(100, 'n');
    save_safetensors(model / "1", {{"a", cube()}, {"b", tensor(-1.0)}, {"unlisted", tensor(3.0)}}, {{"format", "pt"}});
    save_safetensors(model / "more" / "2", {{"b", tensor(2.0)}, {long_name, tensor(4.0)}});
    save_safetensors(folder.path / "outside", {{"a", tensor(5.0)}});
    const auto load = [&](const std::string& weight_map) {
        write_file(index, "{\n  \"metadata\": {\"total_size\": 104},\n  \"weight_map\": {" + weight_map + "}\n}\n");
        return load_safetensors(index);
    };
    const TensorMap tensors = load(R"("a": "1", "b": "more/2", ")" + long_name + R"(": "more\/2")");
    CHECK_SAME(tensors["a"], cube());
    CHECK((tensors.size() == 4 && tensors["b"].item() == 2 && tensors["unlisted"].item() == 3));
    CHECK((tensors[long_name].item() == 4 && load_safetensors_metadata(index).at("format") == "pt"));
    CHECK(refusal(Safetensors, contents(index)).find("give its path") != std::string::npos);

    for (const std::string& name : {"../outside"s, "more/../../outside"s, "..\\\\outside"s, "\\u002e./outside"s, ""s,
                                    "C:outside"s, (folder.path / "outside").generic_string()})
        CHECK_ERROR(IoError, load(R"("a": ")" + name + '"'), "must lie in the folder");
    CHECK_ERROR(IoError, load(R"("a": "1\u0000")"), "null character");
    CHECK_ERROR(IoError, load(R"("a": "1", "c": "absent")"), "absent\": cannot read");
    CHECK_ERROR(IoError, load(R"("a": "more/2")"), "tensor \"a\" is not in \"more/2\"");
    CHECK_ERROR(IoError, load(R"("a": "1", "a": "1")"), "duplicate");
    CHECK_ERROR(IoError, load(R"("a": "1", ")" + long_name + R"(": "more/2")"), "\"b\" is in two shards");
    CHECK_ERROR(IoError, load(R"("a": 1)"), "the index of shards is malformed");
    CHECK_ERROR(IoError, load(R"("a": "model.safetensors.index.json")"), "not a safetensors file");
    write_file(model / "3", fixture("zip.pt"));
    CHECK_ERROR(IoError, load(R"("a": "1", "c": "3")"), "3\": it is a pickle");
#if defined(__unix__) && !defined(__EMSCRIPTEN__)
    fs::create_symlink("../outside", model / "link"); // as in the cache of Hugging Face
    CHECK(load(R"("a": "link")")["a"].item() == 5);
#endif
    write_file(index, R"({"model_type": "llama"})");
    CHECK_ERROR(IoError, try_load_safetensors(index).value(), "lacks a \"weight_map\"");

    // The length of this header is a brace.
    write_file(index, number_bytes('{', 8) + " {}" + std::string('{' - 3, ' '));
    CHECK(load_safetensors(index).empty());
}

TEST_CASE("every loader names a file of another format") {
    const std::string tail(300, ' ');
    for (const Format format : {Npy, Npz, Safetensors})
        check_refusals({{format, "<!DOCTYPE html>\n<html>" + tail, "HTML"},
                        {format, "\xef\xbb\xbf\n  <HTML><head>", "HTML"},
                        {format, "<style>p{}</style>", "HTML"},
                        {format, "<?xml version=\"1.0\"?><Error>", "XML"},
                        {format, "GGUF\3\0\0\0\2\0\0\0\0\0\0\0"s + tail, "GGUF"},
                        {format, "GGUF\3\0\0\0{\0\0\0\0\0\0\0"s + tail, "GGUF"}, // with 123 tensors
                        {format, "\x08\x0a\x12\x07pytorch" + tail, "ONNX"},
                        {format, "\x08\x07\x3a\xc1\x02\x0a" + tail, "ONNX"},
                        {format, "\x89HDF\r\n\x1a\n" + tail, "HDF5"},
                        {format, "\x1c\0\0\0TFL3"s + tail, "TensorFlow Lite"},
                        {format, "\x1f\x8b\x08" + tail, "gzip"},
                        {format, "{\"error\": \"Entry not found\"}", "JSON"},
                        {format, "version https://git-lfs.github.com/spec/v1\n", "Git LFS"},
                        {format, fixture("zip.pt"), "pickle"},
                        {format, fixture("legacy.pt"), "pickle"}});
}

TEST_CASE("a file that the safetensors package wrote loads, and is borrowed where it is aligned") {
    const std::string file = fixture("types.safetensors");
    for (const std::size_t shift : {0U, 1U}) {
        const std::string memory = std::string(shift, ' ') + file;
        TensorMap tensors = view_safetensors(memory.data() + shift, file.size());
        check_extremes(tensors, "");
        CHECK(is_inside(tensors["f4"].data<float>(), memory) == (shift == 0));
        CHECK(is_inside(tensors["u1"].data<std::uint8_t>(), memory));
        tensors["f4"] *= 2;
        CHECK(memory.substr(shift) == file);
    }
    const std::map<std::string, Tensor> tensors = load_safetensors("tests/data/types.safetensors");
    check_extremes(tensors, "");
    CHECK_SAME(tensors.at(odd_name), cube());
    CHECK_SAME(tensors.at("scalar"), tensor(2.5));
    CHECK_SAME(tensors.at("bf16"), tensor({-1.5, 1, inf}));
    CHECK((tensors.at("bf16").dtype() == BF16 && tensors.at("empty").shape() == Shape(2, 0)));
    CHECK(load_safetensors_metadata(file.data(), file.size()).at("scalar") == odd_name);

    // Not padded, with every kind of escape, and with a field that a later version of the format might add.
    const std::string loose = safetensors(R"( "__metadata__" : null, "\u00e9\u91CD\ud83d\uDE00\/\b\f\n\r\t\u0000" : {
        "data_offsets": [0, 4], "new": [{"a": -1.5e+30}, true, "x"], "shape": [], "dtype": "F32" })",
                                          "\0\0\x20\x40"s);
    CHECK(loose.size() % 4 != 0);
    CHECK_SAME(load_safetensors(loose.data(), loose.size()).at("é重😀/\b\f\n\r\t\0"s), tensor(2.5));
}

TEST_CASE("files that version 0.1.0 saved still open") {
    CHECK_SAME(load_npy("tests/data/ours_0.1.0.npy"), cube());
    const TensorMap tensors = load_safetensors("tests/data/ours_0.1.0.safetensors");
    for (const DType dtype : all_dtypes) {
        CHECK(tensors.at(text(dtype)).dtype() == dtype);
        CHECK_SAME(tensors.at(text(dtype)), cube().dtype(dtype));
    }
    CHECK(load_safetensors_metadata("tests/data/ours_0.1.0.safetensors").at("note") == "é \"q\"\n");
}

TEST_CASE("pickles, foreign dtypes and other formats are refused with the way out") {
    const char* const torch_line = "weights_only=True).items()}, 'model.safetensors')";
    check_refusals({{Safetensors, fixture("zip.pt"), torch_line},
                    {Safetensors, fixture("legacy.pt"), torch_line},
                    {Npz, fixture("zip.pt"), torch_line},
                    {Npy, fixture("legacy.pt"), torch_line},
                    {Npy, fixture("object.npy"), "allow_pickle=True).tolist())"},
                    {Npy, fixture("complex.npy"), "complex64"},
                    {Npy, fixture("structured.npy"), "structured"},
                    {Npy, npy("<U3", "(0,)"), "string"},
                    {Npy, npy("<f16", "(0,)"), "long double"},
                    {Npy, npy("", "(0,)"), "unknown"},
                    {Safetensors, safetensors(entry("z", "C64", "0", 0, 0)), "tensor \"z\": dtype \"C64\" (complex)"},
                    {Safetensors, safetensors(entry("z", "F4", "0", 0, 0)), "F4"},
                    {Npy, npy("complex64", "(0,)"), "(complex64)"},
                    {Npy, npy("datetime64[ns]", "(0,)"), "(datetime64)"},
                    {Npy, npy("float", "(1,)", "1234"), "needs 8 bytes"},
                    {Npy, npy("float3", "(0,)"), "unknown"},
                    {Npy, npy("<f4x", "(0,)"), "unknown"},
                    {Npz, stored_member("a.npy", fixture("object.npy"), 0x61372f41), "np.savez("},
                    {Npz, stored_member("a.txt", "123456789", 0xcbf43926), "not in the npy format"},
                    {Npy, fixture("stored.npz"), "use load_npz"},
                    {Npz, fixture("types.safetensors"), "use load_safetensors"},
                    {Safetensors, fixture("version1.npy"), "use load_npy"},
                    {Safetensors, "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
                    {Npy, "", "empty"}});
    CHECK_ERROR(IoError, load_safetensors("tests/data/" + std::string(200, '/') + "zip.pt"), "zip.pt\": ", torch_line);
    CHECK_ERROR(IoError, load_npy("tests/data/absent.npy"), "load_npy: \"tests/data/absent.npy\": cannot read");
    CHECK_ERROR(IoError, load_npy("tests/data/version1.npy\0x"s), "null character");
    CHECK_ERROR(IoError, load_npy(std::string(100000, 'a')), "too long");
    CHECK_ERROR(IoError, try_load_npz("tests/data").value(), "cannot read");
    CHECK_ERROR(IoError, load_safetensors(nullptr, 8), "null");
}

TEST_CASE("an inconsistent npy or npz file is refused before anything is allocated") {
    const std::string npz = fixture("stored.npz");
    const auto listed = [&](std::size_t offset, const std::string& with) {
        return patched(npz, "PK\1\2", offset, with);
    };
    const std::string sizes = number_bytes(300, 4) + number_bytes(300, 4);
    std::string twice = fixture("types.npz");
    twice = patched(patched(twice, "<i1.npy", 0, "<u1"), "<i1.npy", 0, "<u1");
    check_refusals({{Npy, npy("<f4", "(1000000000,)", "1234"), "truncated: shape (1000000000) needs 4000000000 bytes"},
                    {Npy, npy("<f4", "(1,)", "12345"), "too long"},
                    {Npy, npy("<f4", "(4294967296, 4294967296)"), "overflows"},
                    {Npy, npy("<f4", "(0, 4294967296, 4294967296)"), "overflows"},
                    {Npy, npy("<f4", "(18446744073709551617,)", "1234"), "63 bits"},
                    {Npy, npy("<f4", "(-1,)"), "not negative"},
                    {Npy, npy("<f4", "(1,1,1,1,1,1,1,1,1)", "1234"), "limit of 8"},
                    {Npy, npy("<f4", "(), 'shape': ()", "1234"), "duplicate"},
                    {Npy, npy("|b1", "(2,)", "\1\2"), "neither 0 nor 1: 2"},
                    {Npy, npy(">u8", "()", "\x80\0\0\0\0\0\0\0"s), "does not fit I64: 9223372036854775808"},
                    {Npy, npy_of("{'descr': '<f4', 'shape': ()}", "1234"), "lacks"},
                    {Npy, "\x93NUMPY\4\0\0\0\0\0"s, "version 4.0"},
                    {Npy, "\x93NUMPY\2\0\xff\xff\xff\xff"s, "limit of 1 MiB"},
                    {Npz, patched(npz, "NUMPY", 200, "\x55"), "tensor \"cube.npy\": it is damaged: its CRC"},
                    {Npz, twice, "\"<u1.npy\" is a duplicate"},
                    {Npz, listed(20, sizes), "overlaps"},
                    {Npz, listed(24, number_bytes(1U << 31, 4)), "cannot hold"},
                    {Npz, listed(20, number_bytes(1U << 31, 4)), "runs into"},
                    {Npz, listed(8, "\1"), "encrypted"},
                    {Npz, listed(46, "t"), "disagree"},
                    {Npz, patched(npz, "PK\5\6", 10, "\3"), "3 members"},
                    {Npz, patched(npz, "PK\5\6", 10, "\xff\xff"), "end record"},
                    {Npz, patched(npz, "<f4", 0, "<U1"), "CRC"},
                    {Npz, patched(patched(fixture("mixed.npz"), "bare", 0, "seed"), "bare", 0, "seed"), "duplicate"}});
}

TEST_CASE("an inconsistent safetensors file is refused before anything is allocated") {
    const auto two = [](const char* name, Int begin, const char* data) {
        return safetensors(entry("a", "U8", "2", 0, 2) + "," + entry(name, "U8", "2", begin, begin + 2), data);
    };
    const auto named = [](const char* name) { return safetensors(entry(name, "U8", "0", 0, 0)); };
    const auto shaped = [](const char* shape) { return safetensors(entry("a", "F32", shape, 0, 0)); };
    check_refusals({{Safetensors, shaped("4294967296,4294967296"), "overflows"},
                    {Safetensors, shaped("1000000000"), "needs 4000000000 bytes"},
                    {Safetensors, shaped("-0"), "not negative"},
                    {Safetensors, shaped("00"), "malformed"},
                    {Safetensors, shaped("0.0"), "malformed"},
                    {Safetensors, shaped("0,"), "malformed"},
                    {Safetensors, safetensors(entry("a", "U8", "2", 2, 0), "12"), "span -2"},
                    {Safetensors, two("b", 2, "123"), "tensor \"b\": the file is truncated"},
                    {Safetensors, two("b", 1, "123"), "overlaps"},
                    {Safetensors, two("b", 1, "1234"), "overlaps"},
                    {Safetensors, two("b", 3, "12345"), "gap"},
                    {Safetensors, two("b", 2, "12345"), "gap"},
                    {Safetensors, two("\\u0061", 2, "1234"), "\"a\" is a duplicate"},
                    {Safetensors, safetensors(entry("a", "BOOL", "1", 0, 1), "\xff"), "neither 0 nor 1"},
                    {Safetensors, named("\xc0\x80"), "UTF-8"},
                    {Safetensors, named("\xed\xa0\x80"), "UTF-8"},
                    {Safetensors, named("\xf4\x90\x80\x80"), "UTF-8"},
                    {Safetensors, named("\xe9\x87"), "UTF-8"},
                    {Safetensors, named("\n"), "malformed"},
                    {Safetensors, named("\\x41"), "escape"},
                    {Safetensors, named("\\ud83d"), "escape"},
                    {Safetensors, named("\\ude00\\ude00"), "escape"},
                    {Safetensors, safetensors(R"("a":{"dtype":"U8","shape":[0]})"), "lacks"},
                    {Safetensors, safetensors(R"("a":{"shape":[0],"shape":[0]})"), "duplicate"},
                    {Safetensors, safetensors(R"("a":{"b":)" + std::string(100000, '[')), "limit of 16"},
                    {Safetensors, safetensors(R"("__metadata__":{"a":1})"), "not a string"},
                    {Safetensors, safetensors(R"("__metadata__":{"a":"","a":""})"), "duplicate"},
                    {Safetensors, safetensors("}{"), "its end"},
                    {Safetensors, number_bytes(640, 8) + "{", "truncated"},
                    {Safetensors, number_bytes(~0ULL, 8) + "{}", "limit of 100000000"}});
}

TEST_CASE("a message shows no control character and no broken UTF-8, whatever a file holds or is named") {
    const auto named = [](const std::string& name) { return safetensors(entry(name, "U8", "1", 0, 0)); };
    const std::string filler(63, 'a');
    check_refusals({{Safetensors, named("é重😀\\u001b\\u007f\\u009b\\u00a1"), "\"é重😀????¡\""},
                    {Safetensors, named(filler + "é"), "a?...\""},
                    {Npy, npy("\x9b\xe9\x87x\xc0\x80", "()"), "\"???x??\""}});
    CHECK_ERROR(IoError, load_npy("\x1b[2J.npy"), "\"?[2J.npy\"");
    CHECK_ERROR(IoError, load_npy("é" + filler), "\"...?a");
}

TEST_CASE("every truncation is refused, and damage either is or leaves tensors that can be read") {
    Inputs inputs;
    const std::pair<Format, const char*> seeds[] = {
        {Npy, "version3.npy"}, {Npz, "zip64.npz"}, {Safetensors, "types.safetensors"}};
    for (const auto& [format, name] : seeds) {
        const std::string whole = fixture(name);
        bool all_refused = true;
        for (std::size_t size = 0; size < whole.size(); size += size < 200 ? 1 : 7)
            all_refused = all_refused && !refusal(format, whole.substr(0, size)).empty();
        CHECK(all_refused);
        int loaded = 0;
        for (int trial = 0; trial < 500; ++trial) {
            std::string bytes = whole;
            for (Int change = inputs.integer(1, 3); change > 0; --change) {
                const auto place = [&] { return static_cast<std::size_t>(inputs.integer(0, Int(whole.size()) - 1)); };
                const char other = trial % 2 ? whole[place()] : static_cast<char>(inputs.integer(0, 255));
                bytes[place()] = other;
            }
            if (!refusal(format, bytes).empty()) continue;
            ++loaded;
            const TensorMap tensors = format == Npy   ? TensorMap{{"", load_npy(bytes.data(), bytes.size())}}
                                      : format == Npz ? load_npz(bytes.data(), bytes.size())
                                                      : view_safetensors(bytes.data(), bytes.size());
            for (const auto& item : tensors) static_cast<void>(item.second.to_vector<double>());
        }
        CHECK((loaded > 0 && loaded < 500));
    }
}

TEST_CASE("every dtype, layout and name comes back from a save") {
    const Folder folder;
    const fs::path path = folder.path / "saved";
    TensorMap tensors{{odd_name, tensor(2.5)}, {"", Tensor::zeros({0, 3})}, {"a\0b"s, tensor({1}).broadcast_to({5})}};
    for (const DType dtype : all_dtypes)
        for (const Tensor& x : layouts(cube().narrow(2, 0, 3).dtype(dtype))) tensors[text(tensors.size())] = x;
    save_safetensors(path, tensors, {{"format", "pt"}, {odd_name, odd_name}});
    const TensorMap loaded = load_safetensors(path);
    CHECK((loaded.size() == tensors.size() && load_safetensors_metadata(path).at(odd_name) == odd_name));
    const std::string bytes = contents(path);
    for (const auto& [name, x] : view_safetensors(bytes.data(), bytes.size()))
        if (x.dtype() == F64) CHECK(is_inside(x.data<double>(), bytes)); // it was saved aligned
    CHECK(refusal(Safetensors, patched(bytes, "\"38\"", 2, "7")).find("\"37\" is a duplicate") != std::string::npos);
    for (const auto& [name, x] : tensors) {
        if (x.dtype() != BF16) save_npy(path, x);
        for (const Tensor& back : {loaded.at(name), x.dtype() != BF16 ? load_npy(path) : x}) {
            CHECK(back.dtype() == x.dtype());
            CHECK_SAME(back, x);
        }
    }
    const std::uint8_t mask[] = {0, 255, 2};
    save_npy(path, Tensor::wrap(reinterpret_cast<const bool*>(mask), {3}));
    CHECK_SAME(load_npy(path), tensor({0, 1, 1}));
    Tensor owned = Tensor::zeros({3}, Bool);
    std::memcpy(owned.mutable_data<bool>(), mask, 3);
    save_npy(path, owned);
    CHECK_SAME(load_npy(path), tensor({0, 1, 1}));
    save_npy(path, Var::leaf(cube()));
    CHECK((contents(path) == fixture("version1.npy") && folder.count() == 1));
}

TEST_CASE("a path may hold any character, as UTF-8 or as a filesystem::path") {
    const Folder folder;
    const fs::path inside = folder.path / U"é重", path = inside / U"😀.npy";
    fs::create_directory(inside);
    save_npy(path, tensor(1.0));
    const auto utf8 = path.u8string();
    const std::string name(utf8.begin(), utf8.end());
    CHECK((fs::exists(path) && load_npy(name).item() == 1));
    save_npy(name, cube());
    CHECK_SAME(load_npy(path), cube());
    CHECK(std::distance(fs::directory_iterator(inside), fs::directory_iterator()) == 1);
    CHECK_ERROR(IoError, load_npy(inside / U"ü"), "ü\": cannot read");
}

TEST_CASE("a locale that groups digits changes no file, and loading takes the memory of the weights") {
    struct Grouping : std::numpunct<char> {
        std::string do_grouping() const override { return "\3"; }
    };
    const Folder folder;
    const Tensor x = Tensor::ones({2621, 401}, U8);
    const std::locale before = std::locale::global(std::locale(std::locale::classic(), new Grouping));
    save_npy(folder.path / "a", x);
    save_safetensors(folder.path / "b", {{"x", x}});
    std::vector<char> buffer(2621 * 401 + 1024);
    Arena arena(buffer.data(), buffer.size());
    const Arena::Use use(arena);
    CHECK(load_npy(folder.path / "a").shape() == x.shape());
    CHECK(load_safetensors(folder.path / "b").at("x").shape() == x.shape());
    std::locale::global(before);
    CHECK(contents(folder.path / "a").find("'shape': (2621, 401), }") == 51);
    CHECK(contents(folder.path / "b").find("[2621,401],\"data_offsets\":[0,1051021]") != std::string::npos);
}

TEST_CASE("a save that fails leaves the old file whole, and nothing beside it") {
    const Folder folder;
    const fs::path path = folder.path / "weights";
    save_npy(path, cube());
    const Tensor huge = tensor(1.0).broadcast_to({Int{1} << 50});
    CHECK_ERROR(DTypeError, save_npy(path, cube().dtype(BF16)), "BF16", "f32()");
    CHECK_ERROR(Error, save_npy(path, Tensor()), "undefined");
    CHECK_ERROR(Error, save_safetensors(path, {{"a", cube()}, {"b", Tensor()}}), "\"b\" is undefined");
    CHECK_ERROR(IoError, save_safetensors(path, {{"__metadata__", cube()}}), "reserves");
    CHECK_ERROR(IoError, save_safetensors(path, {{"caf\xe9", cube()}}), "\"caf?\"", "UTF-8");
    CHECK_ERROR(MemoryError, save_safetensors(path, {{"a", cube()}, {"b", huge}}), "save_safetensors");
    CHECK_ERROR(IoError, save_npy(folder.path / "absent" / "x", cube()), "absent", "cannot write");
    CHECK_ERROR(IoError, save_npy(folder.path, cube()), "cannot write");
#if defined(__unix__) && !defined(__EMSCRIPTEN__)
    rlimit before = {};
    getrlimit(RLIMIT_FSIZE, &before);
    const rlimit full_disk = {1000, before.rlim_max};
    const auto handler = std::signal(SIGXFSZ, SIG_IGN);
    for (const int count : {300, 100000}) { // fails when the buffer is flushed, and while it is written
        std::string message;
        setrlimit(RLIMIT_FSIZE, &full_disk);
        try {
            save_npy(path, Tensor::zeros({count}));
        } catch (const IoError& error) {
            message = error.what();
        }
        setrlimit(RLIMIT_FSIZE, &before);
        CHECK(message.find("cannot write") != std::string::npos);
    }
    std::signal(SIGXFSZ, handler);
#endif
    CHECK((contents(path) == fixture("version1.npy") && folder.count() == 1));
#ifdef __unix__
    const fs::perms private_file = fs::perms::owner_read | fs::perms::owner_write;
    fs::permissions(path, private_file);
    fs::create_symlink("weights", folder.path / "link");
    save_npy(folder.path / "link", tensor(7.0));
    CHECK((load_npy(path).item() == 7 && fs::status(path).permissions() == private_file));
#endif
}

#ifndef __EMSCRIPTEN__
TEST_CASE("saves of one file at the same time all succeed, and one of them stays") {
    const Folder folder;
    std::thread threads[4];
    std::string errors[4];
    for (int i = 0; i < 4; ++i)
        threads[i] = std::thread([&, i] {
            try {
                for (int repeat = 0; repeat < 5; ++repeat) save_npy(folder.path / "x", Tensor::full({10000}, i));
            } catch (const Error& error) {
                errors[i] = error.what();
            }
        });
    for (std::thread& thread : threads) thread.join();
    for (const std::string& error : errors) CHECK(error == "");
    const std::vector<float> values = load_npy(folder.path / "x").to_vector();
    CHECK((values == std::vector<float>(10000, values[0]) && folder.count() == 1));
}

TEST_CASE("a save removes the drafts that were abandoned, and leaves one that is being written") {
    const Folder folder;
    const fs::path path = folder.path / "weights";
    const auto draft = [&](int slot) { return folder.path / text(".nabla-f08a411e-", slot, ".tmp"); };
    for (const int slot : {0, 1, 3}) write_file(draft(slot), "half a file");
    std::FILE* const held = std::fopen(draft(0).string().c_str(), "r+b"); // which on Windows is the lock
#ifdef __unix__
    flock(fileno(held), LOCK_EX);
#endif
    save_npy(path, cube());
    CHECK((folder.count() == 2 && contents(draft(0)) == "half a file"));
    std::fclose(held);
    save_npy(path, cube());
    CHECK((folder.count() == 1 && contents(path) == fixture("version1.npy")));
}
#endif

#if defined(__unix__) && !defined(__EMSCRIPTEN__)
TEST_CASE("saves that are killed leave the old file, and no pile of drafts") {
    const Folder folder;
    const fs::path path = folder.path / "weights";
    const Tensor large = Tensor::zeros({10000});
    save_npy(path, cube());
    for (int run = 0; run < 4; ++run) {
        const pid_t child = fork();
        if (child == 0) {
            const rlimit limit = {1000, 1000};
            setrlimit(RLIMIT_FSIZE, &limit);
            std::signal(SIGXFSZ, [](int) { std::raise(SIGKILL); });
            save_npy(path, large);
            std::_Exit(0);
        }
        int status = 0;
        CHECK((waitpid(child, &status, 0) == child && WIFSIGNALED(status)));
    }
    CHECK((contents(path) == fixture("version1.npy") && folder.count() <= 2));
    save_npy(path, large);
    CHECK(folder.count() == 1);
}

TEST_CASE("a save follows a chain of links to a file that does not exist yet") {
    const Folder folder;
    fs::create_directory(folder.path / "runs");
    fs::create_symlink(folder.path / "runs" / "last", folder.path / "latest");
    fs::create_symlink("7.npy", folder.path / "runs" / "last");
    save_npy(folder.path / "latest", cube());
    CHECK((fs::is_symlink(folder.path / "latest") && fs::is_symlink(folder.path / "runs" / "last")));
    CHECK(contents(folder.path / "runs" / "7.npy") == fixture("version1.npy"));

    fs::create_symlink("loop", folder.path / "loop");
    fs::create_symlink("absent/x", folder.path / "astray");
    for (const char* name : {"loop", "astray"}) {
        CHECK_ERROR(IoError, save_npy(folder.path / name, cube()), "cannot write");
        CHECK(fs::is_symlink(folder.path / name));
    }
}
#endif

} // namespace file_tests
