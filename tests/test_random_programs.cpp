// Seeded random programs of views, writes and gradients against a naive reference. `make fuzz` runs many more.
#include "fuzz/program.hpp"

#include <doctest/doctest.h>

TEST_CASE("after each step of a random program every handle holds what the naive reference holds") {
    using random_programs::steps;
    random_programs::Tally tally = {};
    std::string problem;
    for (std::uint64_t seed = 0; seed < 500 && problem.empty(); ++seed)
        problem = random_programs::run_program(seed, false, tally);
    REQUIRE(problem == "");
    for (std::size_t kind = 0; kind < tally.size(); ++kind) {
        INFO(std::string(steps[kind].name));
        CHECK(tally[kind] >= 20);
    }
}
