// Reads the samples of a WAV file: integers of 8 to 32 bits, or floats.
#pragma once

#include "nablatensor.hpp"

#include <cstring>
#include <fstream>
#include <sstream>

namespace wav {

struct Sound {
    nabla::Tensor samples; ///< (channels, time), from -1 to 1
    std::uint64_t rate;    ///< samples a second
};

inline std::uint64_t little_endian(std::string_view bytes, std::size_t at, std::size_t size) {
    std::uint64_t number = 0;
    while (size-- > 0) number = number << 8 | static_cast<unsigned char>(bytes[at + size]);
    return number;
}

struct Chunks {
    std::string_view format, data;
};

/// A file is a list of chunks, each with a name of four letters and a size, and padded to an even size.
inline Chunks find_chunks(std::string_view file) {
    if (file.size() < 12 || (file.substr(0, 4) != "RIFF" && file.substr(0, 4) != "RF64") || file.substr(8, 4) != "WAVE")
        throw nabla::IoError("it is not a WAV file, which starts with RIFF and WAVE");
    const std::uint64_t stated_end = 8 + little_endian(file, 4, 4);
    Chunks chunks;
    for (std::size_t at = 12; at + 8 <= file.size();) {
        const std::string_view name = file.substr(at, 4), rest = file.substr(at + 8);
        std::uint64_t size = little_endian(file, at + 4, 4);
        // A program that writes to a pipe cannot go back to fill in the sizes, and leaves them as 0 or huge.
        const bool is_unknown = name == "data" && size == 0 && (stated_end <= at + 8 || stated_end > file.size());
        if (is_unknown || size > rest.size()) size = rest.size();
        const std::string_view content = rest.substr(0, static_cast<std::size_t>(size));
        if (name == "fmt " && chunks.format.empty()) chunks.format = content;
        if (name == "data" && chunks.data.empty()) chunks.data = content;
        at += 8 + content.size() + content.size() % 2;
    }
    if (chunks.format.size() < 16) throw nabla::IoError("its fmt chunk is missing or cut short");
    return chunks;
}

inline float decode(std::uint64_t bits, std::size_t size, bool is_float) {
    if (is_float && size == 8) {
        double sample = 0;
        std::memcpy(&sample, &bits, size);
        return static_cast<float>(sample);
    }
    if (is_float) {
        const auto word = static_cast<std::uint32_t>(bits);
        float sample = 0;
        std::memcpy(&sample, &word, size);
        return sample;
    }
    // Bytes count up from -1, and wider samples are in two's complement.
    const double share = std::ldexp(static_cast<double>(bits), 1 - 8 * static_cast<int>(size));
    return static_cast<float>(size == 1 ? share - 1 : share < 1 ? share : share - 2);
}

inline Sound parse(std::string_view file) {
    constexpr std::uint64_t integers = 1, floats = 3, extensible = 0xFFFE;
    const auto [format, data] = find_chunks(file);
    std::uint64_t encoding = little_endian(format, 0, 2);
    if (encoding == extensible && format.size() >= 26) encoding = little_endian(format, 24, 2);
    if (encoding != integers && encoding != floats)
        throw nabla::IoError("its encoding is number " + std::to_string(encoding) + ", and not PCM or floats");

    const auto channels = static_cast<std::size_t>(little_endian(format, 2, 2));
    const auto size = static_cast<std::size_t>(little_endian(format, 14, 2) + 7) / 8;
    if (encoding == floats ? size != 4 && size != 8 : size < 1 || size > 4)
        throw nabla::IoError("samples of " + std::to_string(size) + " bytes are not supported");
    if (channels == 0 || little_endian(format, 12, 2) != channels * size)
        throw nabla::IoError("its channels, bits and block size do not agree");

    std::vector<float> samples(data.size() / (channels * size) * channels);
    if (samples.empty()) throw nabla::IoError("it has no samples");
    for (std::size_t i = 0; i < samples.size(); ++i)
        samples[i] = decode(little_endian(data, i * size, size), size, encoding == floats);
    const nabla::Tensor interleaved = nabla::Tensor::from(samples, {samples.size() / channels, channels});
    if (!interleaved.isfinite().all()) throw nabla::IoError("a sample is infinite or not a number");
    return {interleaved.transpose(), little_endian(format, 4, 4)};
}

inline Sound load(const std::string& path) {
    const std::ifstream file(path, std::ios::binary);
    if (!file) throw nabla::IoError("cannot open " + path);
    std::ostringstream bytes;
    bytes << file.rdbuf();
    try {
        return parse(bytes.str());
    } catch (const nabla::IoError& error) {
        throw nabla::IoError(path + ": " + error.what());
    }
}

} // namespace wav
