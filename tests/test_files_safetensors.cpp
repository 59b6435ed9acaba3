// Loading safetensors, from one file or from shards.
#include "files.hpp"

#include <map>

namespace file_tests {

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

} // namespace file_tests
