// A contender is a program that does the cases of one group with one library, as bench/run.py tells it on its standard
// input. Each has a process of its own, so no library's threads, allocator or BLAS gets in another's way.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <functional>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#ifdef __GLIBC__
#include <malloc.h>
#endif

namespace bench {

using Sizes = std::vector<std::int64_t>;
using Values = std::vector<double>;

/// What the driver knows of a case. Each group derives its own `Case` from this.
struct Row {
    std::string name;
    int threads = 1;
    bool is_f64 = false;
    double flops = 0;        ///< of one call, to compare with the FMA peak
    double bytes = 0;        ///< that one call must read and write, to compare with the memory bandwidth
    double tolerance = 1e-5; ///< how far two libraries' results may differ, over the largest magnitude in them
    bool compares_memory = false;
};

/// One library's way to do one case, on its own copy of the inputs. It is empty if the library has no way.
struct Job {
    std::function<void()> run;
    std::function<Values()> result;                   ///< called once, before any `run`
    std::function<void()> wait = [] {};               ///< for work that `run` only started
    double (*activation_bytes)(const Job&) = nullptr; ///< only our builds tell
};

inline std::int64_t numel(const Sizes& sizes) {
    std::int64_t count = 1;
    for (const std::int64_t size : sizes) count *= size;
    return count;
}

inline std::string to_text(const Sizes& sizes) {
    std::string text;
    for (const std::int64_t size : sizes) text += (text.empty() ? "" : "x") + std::to_string(size);
    return text;
}

/// The same in every contender, and exact in F32.
template <class T = float>
std::vector<T> uniform(std::int64_t count, unsigned seed, float low = -1, float high = 1) {
    std::mt19937 random(seed);
    std::vector<T> values(static_cast<std::size_t>(count));
    // Only the last addition rounds, so flags that fuse it with the product change nothing.
    for (T& value : values) value = static_cast<float>(low + double{high - low} * (double(random() >> 8) / (1 << 24)));
    return values;
}

inline double seconds_per_call(const Job& job, long calls) {
    const auto start = std::chrono::steady_clock::now();
    for (long i = 0; i < calls; ++i) job.run();
    job.wait();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / static_cast<double>(calls);
}

/// Prints a long result at an odd stride, which visits every column of a matrix.
inline void print_sample(const Values& values) {
    std::printf("%zu", values.size());
    const std::size_t stride = values.size() / 4000 | 1;
    for (std::size_t i = values.empty() ? 0 : (values.size() - 1) % stride; i < values.size(); i += stride)
        std::printf(" %.17g", values[i]);
}

/// One of the sizes that Linux reports for this process, or 0 on other systems.
inline double status_bytes(const std::string& name) {
    std::ifstream status("/proc/self/status");
    double kibibytes = 0;
    for (std::string word; status >> word;)
        if (word == name) status >> kibibytes;
    return 1024 * kibibytes;
}

/// How far a job raises the resident memory of a process that has done nothing else. A library's code does not count;
/// its caches and its threads' stacks do.
inline double peak_bytes(const std::function<Job()>& prepare) {
#ifdef __GLIBC__
    // Large blocks go back to the system when freed, so that nobody is charged for the holes in malloc's heap.
    mallopt(M_MMAP_MAX, 1 << 16);
    mallopt(M_MMAP_THRESHOLD, 1 << 16);
    mallopt(M_TRIM_THRESHOLD, 1 << 16);
#endif
    const double before = status_bytes("RssAnon:");
    const Job job = prepare();
    seconds_per_call(job, 3);
    return std::max(status_bytes("VmHWM:") - status_bytes("RssFile:"), status_bytes("RssAnon:")) - before;
}

/// Answers each command with one line. `prepare` reads the rest of its command.
inline void obey(const std::function<Job(std::istream&)>& prepare) {
    Job job;
    std::fflush(stdout);
    for (std::string command; std::cin >> command; std::puts(""), std::fflush(stdout)) {
        if (command == "prepare") {
            job = {};
            job = prepare(std::cin);
            std::printf("%d", job.run ? 1 : 0);
        } else if (command == "memory") {
            std::printf("%.0f", peak_bytes([&] { return prepare(std::cin); }));
        } else if (command == "activations") {
            std::printf("%.0f", job.activation_bytes(job));
        } else if (command == "result") {
            print_sample(job.result());
        } else if (long calls = 0; command == "time" && std::cin >> calls) {
            std::printf("%.6g", seconds_per_call(job, calls));
        }
    }
}

/// What a contender says before its first command.
template <class Case>
void introduce(const std::string& description, const std::vector<Case>& cases) {
    std::printf("%s\n%zu\n", description.c_str(), cases.size());
    for (const Row& row : cases)
        std::printf("%d %d %g %g %g %d %s\n", row.threads, row.is_f64 ? 1 : 0, row.flops, row.bytes, row.tolerance,
                    row.compares_memory ? 1 : 0, row.name.c_str());
    std::fflush(stdout);
}

/// The body of a contender's `main`. `prepare(const Case&)` gives a Job, and sets the number of threads.
template <class Case, class Prepare>
int serve(const std::string& description, const std::vector<Case>& cases, Prepare prepare) {
    introduce(description, cases);
    obey([&](std::istream& input) {
        std::size_t index = 0;
        input >> index;
        return prepare(cases.at(index));
    });
    return 0;
}

} // namespace bench
