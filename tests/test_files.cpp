// What every loader must do: open old files, and explain files that are foreign or damaged.
#include "files.hpp"

namespace file_tests {

/// A zip archive of one member.
std::string stored_member(const std::string& name, const std::string& data, std::uint32_t crc) {
    const std::string size = number_bytes(data.size(), 4);
    const std::string fields =
        std::string(10, '\0') + number_bytes(crc, 4) + size + size + number_bytes(name.size(), 4);
    const std::string local = "PK\3\4" + fields + name + data;
    const std::string listed = "PK\1\2\0\0"s + fields + std::string(14, '\0') + name;
    return local + listed + "PK\5\6\0\0\0\0\1\0\1\0"s + number_bytes(listed.size(), 4) + number_bytes(local.size(), 6);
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

} // namespace file_tests
