// npy, npz and safetensors: files that their own libraries wrote (tools/file_fixtures.py), files that are wrong in one
// way each, and saving. tests/programs/optional_libraries.cpp has what needs zlib or DLPack.
#include "support.hpp"

#include <filesystem>
#include <fstream>
#include <locale>
#include <map>

#ifdef __unix__
#include <csignal>
#include <sys/resource.h>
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
                    {Npz, patched(fixture("stored.npz"), "<f4", 0, "|O' "), "np.savez("},
                    {Npy, fixture("complex.npy"), "complex64"},
                    {Npy, fixture("structured.npy"), "structured"},
                    {Npy, npy("<U3", "(0,)"), "string"},
                    {Npy, npy("<f16", "(0,)"), "long double"},
                    {Npy, npy("", "(0,)"), "unknown"},
                    {Safetensors, safetensors(entry("z", "C64", "0", 0, 0)), "tensor \"z\": dtype \"C64\" (complex)"},
                    {Safetensors, safetensors(entry("z", "F8_E4M3", "0", 0, 0)), "F8_E4M3"},
                    {Npz, fixture("compressed.npz"), "NABLA_ZLIB"},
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
                    {Npz, patched(patched(npz, "scalar.npy", 7, "txt"), "scalar.npy", 7, "txt"), "not an npy file"}});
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

} // namespace file_tests
