// Runs one seeded random program, and checks every handle after every step.
#pragma once

#include "state_steps.hpp"

#include <array>

namespace random_programs {

struct Step {
    const char* name;
    void (*run)(Machine&);
    int weight;
    bool needs_tape = false;
};

inline constexpr Step steps[] = {{"flip", flip, 2},
                                 {"permute", permute, 4},
                                 {"slice", slice, 4},
                                 {"subscript", subscript, 1},
                                 {"reshape", reshape, 3},
                                 {"broadcast_to", broadcast_to, 2},
                                 {"diagonal", diagonal, 1},
                                 {"triangle", triangle, 1},
                                 {"pad", pad, 1},
                                 {"concat", concat, 1},
                                 {"convert", convert, 2},
                                 {"elementwise", elementwise, 10},
                                 {"with_numbers", with_numbers, 1},
                                 {"where", where, 1},
                                 {"reduce", reduce, 4},
                                 {"cumsum", cumsum, 1},
                                 {"sort", sort, 1},
                                 {"matmul", matmul, 4},
                                 {"indexing", indexing, 3},
                                 {"update", update, 4},
                                 {"write_into", write_into, 3},
                                 {"set_element", set_element, 2},
                                 {"set_slice", set_slice, 2},
                                 {"copy_handle", copy_handle, 2},
                                 {"drop_handle", drop_handle, 1},
                                 {"make_leaf", make_leaf, 10, true},
                                 {"take_out", take_out, 3, true},
                                 {"change_leaf", change_leaf, 6, true},
                                 {"backward", backward, 8, true},
                                 {"grad", grad, 8, true},
                                 {"zero_grad", zero_grad, 1, true},
                                 {"without_recording", without_recording, 1, true}};

/// How often each kind of step ran to its end.
using Tally = std::array<Int, std::size(steps)>;

/// "" if all is well, or else what is wrong, with the seed and the program up to there.
inline std::string run_program(std::uint64_t seed, bool is_large, Tally& tally) {
    const std::size_t live = nabla::memory_stats().live;
    std::string problem, program;
    {
        Machine m(seed, is_large);
        // Each program favours other kinds of steps, which makes rare sequences likelier than one even mix would.
        const bool has_tape = !m.one_in(3);
        // A history holds on to every value, so that none is overwritten. That would hide faults from other programs.
        if (seed % 3 == 0) m.history.emplace();
        std::vector<std::size_t> lots;
        for (std::size_t kind = 0; kind < std::size(steps); ++kind)
            lots.insert(lots.end(),
                        to_size(steps[kind].needs_tape && !has_tape ? 0 : steps[kind].weight * m.draw(0, 3)), kind);
        for (int left = is_large ? 25 : 60; left > 0 && problem.empty(); --left) {
            const std::size_t kind = lots[to_size(m.draw(0, static_cast<Int>(lots.size()) - 1))];
            try {
                m.begin_step();
                steps[kind].run(m);
                m.check();
                ++tally[kind];
            } catch (const Skipped&) { // NOLINT(bugprone-empty-catch)
            } catch (const std::exception& error) {
                problem = error.what();
            }
            is_recording = true;
        }
        try {
            if (m.history && problem.empty()) m.history->check_transforms(seed);
        } catch (const std::exception& error) {
            problem = error.what();
        }
        program = m.program;
    }
    if (problem.empty() && nabla::memory_stats().live != live) problem = "memory stays live";
    if (problem.empty()) return "";
    return (is_large ? "large seed " : "seed ") + std::to_string(seed) + ":\n" + program + problem;
}

} // namespace random_programs
