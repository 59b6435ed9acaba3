// Enlarging and shrinking of signals and images in NCHW, with few channels and with many.
#pragma once

#include "contender.hpp"

namespace bench {

enum class Mode : std::uint8_t { Nearest, Linear, Cubic };

struct Case : Row {
    Mode mode;
    Sizes input, size;
    bool is_backward;

    Sizes output() const {
        Sizes result{input[0], input[1]};
        result.insert(result.end(), size.begin(), size.end());
        return result;
    }
};

inline Case case_of(Mode mode, const Sizes& input, const Sizes& size, bool is_backward = false, int threads = 1) {
    Case row{{}, mode, input, size, is_backward};
    const char* const names[] = {"nearest ", "linear ", "cubic "};
    row.name = std::string(is_backward ? "backward " : "") + names[static_cast<int>(mode)] + to_text(input) + " to " +
               to_text(size);
    row.threads = threads;
    // libtorch works out its coordinates in F32, so their error grows with the extent.
    if (mode != Mode::Nearest) row.tolerance = 1e-5 + 5e-7 * static_cast<double>(input.back());
    return row;
}

inline std::vector<Case> cases() {
    const Sizes images[][2] = {{{1, 3, 224, 224}, {448, 448}},   {{1, 3, 720, 1280}, {224, 224}},
                               {{1, 1, 1024, 2048}, {128, 256}}, {{1, 21, 33, 33}, {257, 257}},
                               {{1, 64, 56, 56}, {112, 112}},    {{1, 256, 14, 14}, {28, 28}},
                               {{8, 128, 56, 56}, {28, 28}}};
    std::vector<Case> rows;
    for (const Mode mode : {Mode::Nearest, Mode::Linear, Mode::Cubic}) {
        for (const auto& sizes : images) rows.push_back(case_of(mode, sizes[0], sizes[1]));
        rows.push_back(case_of(mode, {8, 32, 32, 32}, {64, 64}, true));
        rows.push_back(case_of(mode, {8, 32, 32, 32}, {64, 64}, false, 2));
    }
    for (const Mode mode : {Mode::Nearest, Mode::Linear}) {
        rows.push_back(case_of(mode, {1, 1, 16000}, {44100}));
        rows.push_back(case_of(mode, {4, 80, 400}, {1000}));
    }
    return rows;
}

} // namespace bench
