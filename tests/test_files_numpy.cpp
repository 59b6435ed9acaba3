// Loading NumPy's formats, npy and npz.
#include "files.hpp"

namespace file_tests {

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

} // namespace file_tests
