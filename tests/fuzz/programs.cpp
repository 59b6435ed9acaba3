// Many more random programs than the unit suite runs.
//
// Usage: programs small|large FIRST_SEED COUNT
#include "program.hpp"

#include <iostream>

int main(int argc, char** argv) {
    using namespace random_programs;
    const std::string size = argc == 4 ? argv[1] : "";
    if (size != "small" && size != "large") {
        std::cerr << "usage: programs small|large FIRST_SEED COUNT\n";
        return 2;
    }
    const std::uint64_t first = std::stoull(argv[2]), count = std::stoull(argv[3]);
    nabla::set_num_threads(3); // also on a machine with one core
    Tally tally = {};
    for (std::uint64_t seed = first; seed < first + count; ++seed) {
        if (const std::string problem = run_program(seed, size == "large", tally); !problem.empty()) {
            std::cerr << problem << '\n';
            return 1;
        }
    }
    std::cout << count << ' ' << size << " programs agree with the reference (" << nabla::build_info() << ")\n";
    for (std::size_t kind = 0; kind < tally.size(); ++kind)
        std::cout << (kind == 0 ? "steps: " : ", ") << tally[kind] << ' ' << steps[kind].name;
    std::cout << '\n';
}
