// Fourier transforms of contiguous signals. An inverse divides by the length.
#pragma once

#include "contender.hpp"

namespace bench {

enum class Kind { Fft, Rfft, Irfft };

struct Case : Row {
    Kind kind;
    std::int64_t count, n;

    Sizes spectrum() const { return {count, kind == Kind::Fft ? n : n / 2 + 1, 2}; }
    Sizes signal() const { return kind == Kind::Fft ? spectrum() : Sizes{count, n}; }
    Sizes input() const { return kind == Kind::Irfft ? spectrum() : signal(); }
    Sizes output() const { return kind == Kind::Irfft ? signal() : spectrum(); }
};

inline Case case_of(Kind kind, std::int64_t count, std::int64_t n, bool is_f64, int threads = 1) {
    Case row{{}, kind, count, n};
    const char* const call = kind == Kind::Fft ? "fft " : kind == Kind::Rfft ? "rfft " : "irfft ";
    row.name = std::string(count == 1 ? "single: " : "") + call + to_text({count, n}) + (is_f64 ? " F64" : "") +
               (threads > 1 ? ", 2 threads" : "");
    row.threads = threads;
    row.is_f64 = is_f64;
    row.tolerance = is_f64 ? 1e-14 : 5e-6;
    return row;
}

inline std::vector<Case> cases() {
    std::vector<Case> rows;
    for (const bool is_f64 : {false, true}) {
        for (const Kind kind : {Kind::Fft, Kind::Rfft})
            for (const std::int64_t n : {256, 257, 400, 441, 1000, 1009, 1024, 1125, 4093, 4096})
                rows.push_back(case_of(kind, 64, n, is_f64));
        for (const std::int64_t n : {400, 1009, 2048}) rows.push_back(case_of(Kind::Irfft, 64, n, is_f64));
    }
    rows.push_back(case_of(Kind::Rfft, 3000, 400, false));
    rows.push_back(case_of(Kind::Fft, 1024, 1024, false));
    rows.push_back(case_of(Kind::Fft, 1024, 1024, false, 2));
    for (const Kind kind : {Kind::Fft, Kind::Rfft})
        for (const std::int64_t n : {1009, 1024, 65536, 1000000}) rows.push_back(case_of(kind, 1, n, false));
    return rows;
}

} // namespace bench
