// What one core can do at best. It takes its turn like a contender, so a drift of the machine's speed cancels out.
#include "contender.hpp"

#include <memory>

namespace {

#if defined(__AVX512F__)
constexpr std::size_t vector_bytes = 64;
#elif defined(__AVX__)
constexpr std::size_t vector_bytes = 32;
#else
constexpr std::size_t vector_bytes = 16;
#endif

using Floats [[gnu::vector_size(vector_bytes)]] = float;
using Words [[gnu::vector_size(vector_bytes)]] = unsigned;

volatile float hidden_factor = 0.5F; // the compiler cannot fold what passes through here
volatile unsigned hidden_word = 0;

/// A million F32 flops, in enough independent chains to fill the pipelines.
void multiply_and_add() {
    constexpr std::size_t chains = 12, flops_per_round = 2 * chains * vector_bytes / sizeof(float);
    const Floats factor = Floats{} + hidden_factor;
    Floats sums[chains], total{};
    for (Floats& sum : sums) sum = Floats{} + hidden_factor;
    for (std::size_t round = 0; round < 1000000 / flops_per_round; ++round) {
#pragma GCC unroll 12
        for (Floats& sum : sums) sum = sum * factor + factor;
    }
    for (const Floats& sum : sums) total += sum;
    hidden_word = total[0] > 0;
}

template <std::size_t Streams>
void read_all(const std::vector<Words>& words) {
    const std::size_t length = words.size() / Streams;
    Words seen[4] = {};
    for (std::size_t i = 0; i < length; ++i) {
#pragma GCC unroll 16
        for (std::size_t stream = 0; stream < Streams; ++stream) seen[stream % 4] |= words[stream * length + i];
    }
    const Words all = seen[0] | seen[1] | seen[2] | seen[3];
    for (std::size_t lane = 0; lane < vector_bytes / sizeof(unsigned); ++lane) hidden_word = all[lane];
}

/// A core reads several streams at once faster than one. The best number depends on how far away the bytes are.
bench::Job fastest_reader(std::size_t bytes) {
    const auto words = std::make_shared<std::vector<Words>>(bytes / vector_bytes);
    const long calls = static_cast<long>(1000000 / bytes + 1);
    bench::Job fastest;
    double least = 0;
    for (int round = 0; round < 3; ++round) {
        for (const auto read : {read_all<4>, read_all<8>, read_all<16>}) {
            const bench::Job job{[=] { read(*words); }, {}};
            const double seconds = bench::seconds_per_call(job, calls);
            if (fastest.run && seconds >= least) continue;
            fastest = job;
            least = seconds;
        }
    }
    return fastest;
}

} // namespace

/// "prepare 0" is the FMA peak, and "prepare N" reads N bytes, from whichever cache holds that many.
int main() {
    std::printf("%zu-bit vectors\n0\n", 8 * vector_bytes);
    bench::obey([](std::istream& input) -> bench::Job {
        std::size_t bytes = 0;
        input >> bytes;
        if (bytes == 0) return {multiply_and_add, {}};
        return fastest_reader(bytes);
    });
}
