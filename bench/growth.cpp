// How the time of a training step grows with the length of the tape and with the batch, on one thread, and whether
// memory that was freed stays resident. The argument is the number of rounds.
#include "nablatensor.hpp"

#include "contender.hpp"

#include <cstdlib>

namespace {

using namespace nabla;

struct Network {
    std::int64_t layers, width, batch;
    bool shares_weights;
};

/// The best time of a warm step with Adam. Each layer starts as the identity and hardly learns, so that no gradient
/// vanishes into subnormal numbers, on which processors crawl.
double seconds_per_step(const Network& network) {
    List<Var> parameters;
    for (std::int64_t i = 0; i < (network.shares_weights ? 1 : network.layers); ++i) {
        parameters.push_back(Var::leaf(Tensor::eye(network.width)));
        parameters.push_back(Var::zeros({network.width}));
    }
    optim::Adam adam(parameters, 1e-12);
    const Tensor input = Random(0).normal({network.batch, network.width});
    bench::Job step;
    step.run = [&] {
        adam.zero_grad();
        Var x = input;
        for (std::int64_t i = 0; i < network.layers; ++i) {
            const auto first = static_cast<std::size_t>(network.shares_weights ? 0 : 2 * i);
            x = nn::linear(x, parameters[first], parameters[first + 1]).tanh();
        }
        x.sum().backward();
        adam.step();
    };
    bench::seconds_per_call(step, 2);
    double best = bench::seconds_per_call(step, 1);
    for (double spent = 0; spent < 0.03;) {
        const double seconds = bench::seconds_per_call(step, 1);
        best = std::min(best, seconds);
        spent += seconds;
    }
    return best;
}

double median(std::vector<double> values) {
    std::sort(values.begin(), values.end());
    return values[values.size() / 2];
}

/// Makes one extent of the network ten and a hundred times as large. The three sizes take turns.
void print_growth(const char* name, const Network& smallest, std::int64_t Network::*extent, int rounds) {
    std::vector<double> seconds, first_ratios, second_ratios;
    for (int round = 0; round < rounds; ++round) {
        Network network = smallest;
        double times[3];
        for (double& time : times) {
            release_cached_memory(); // or a small network would lie scattered over the blocks of a large one
            time = seconds_per_step(network);
            network.*extent *= 10;
        }
        seconds.push_back(times[0]);
        first_ratios.push_back(times[1] / times[0]);
        second_ratios.push_back(times[2] / times[1]);
    }
    std::printf("| %s | %.0f µs | %.1f | %.1f |\n", name, 1e6 * median(seconds), median(first_ratios),
                median(second_ratios));
}

void print_resident(const char* when) {
    std::printf("| %s | %.0f |\n", when, bench::status_bytes("RssAnon:") / (1 << 20));
}

void print_memory() {
    std::puts("\n| When | Resident MiB (on Linux) |\n|---|--:|");
    release_cached_memory();
    print_resident("at first");
    Tensor large = Tensor::ones({192 << 20});
    print_resident("with a tensor of 768 MiB");
    large.close();
    print_resident("once that is freed");
    Tensor x = Tensor::ones({4});
    for (int i = 0; i < 100'000; ++i) x = x + 1;
    print_resident("after 100,000 small operations");
}

} // namespace

int main(int count, char** arguments) {
    const int rounds = count > 1 ? static_cast<int>(std::clamp(std::strtol(arguments[1], nullptr, 10), 1L, 999L)) : 9;
    set_num_threads(1);
    std::puts("| Layers | A step of 100 | 100 to 1,000 | 1,000 to 10,000 |\n|---|--:|--:|--:|");
    print_growth("16 wide, batch of 8, sharing their weights", {100, 16, 8, true}, &Network::layers, rounds);
    print_growth("8 wide, batch of 4, each with its own weights", {100, 8, 4, false}, &Network::layers, rounds);
    print_growth("16 wide, batch of 16, each with its own weights", {100, 16, 16, false}, &Network::layers, rounds);
    std::puts("\n| Batch | A step of 64 | 64 to 640 | 640 to 6,400 |\n|---|--:|--:|--:|");
    print_growth("3 layers, 32 wide", {3, 32, 64, false}, &Network::batch, rounds);
    print_growth("3 layers, 256 wide", {3, 256, 64, false}, &Network::batch, rounds);
    print_memory();
}
