// Reading and writing by index tensors and masks. The indices are I64, and random.
#pragma once

#include "contender.hpp"

namespace bench {

enum class Task : std::uint8_t {
    Take,       ///< x.take(i, axis)
    Gather,     ///< x.gather(i, axis)
    Scatter,    ///< x.scatter(i, values, axis)
    ScatterAdd, ///< x.scatter_add(i, values, axis)
    Rows,       ///< x[i]
    Ends,       ///< x[i, ..., j]
    SetRows,    ///< x[i] = values
    Mask,       ///< x[mask]
    SetMask,    ///< x[mask] = values
    FillMask,   ///< x[mask] = 0
    Nonzero,    ///< mask.nonzero()
};

struct Case : Row {
    Task task;
    Sizes shape;
    Sizes picks; ///< the shape of the indices
    int axis;
    float density; ///< the share of a mask that is true
};

/// The same in every contender.
inline std::vector<std::int64_t> indices_below(std::int64_t limit, const Sizes& sizes, unsigned seed) {
    std::mt19937 random(seed);
    std::vector<std::int64_t> indices(static_cast<std::size_t>(numel(sizes)));
    for (std::int64_t& index : indices) index = static_cast<std::int64_t>(random()) % limit;
    return indices;
}

inline std::vector<Case> cases() {
    std::vector<Case> rows;
    const auto add = [&](const std::string& name, Task task, const Sizes& shape, const Sizes& picks, int axis = 0) {
        rows.push_back({{}, task, shape, picks, axis, 0});
        rows.back().name =
            name + " " + to_text(shape) + " by " + to_text(picks) + (axis > 0 ? " along " + std::to_string(axis) : "");
    };
    add("take", Task::Take, {100000}, {1000000});
    add("take", Task::Take, {30000, 256}, {4096});
    add("take", Task::Take, {100000, 3}, {100000});
    add("take", Task::Take, {1000, 1000}, {500}, 1);
    for (const int axis : {0, 1}) {
        add("gather", Task::Gather, {1000, 1000}, {1000, 1000}, axis);
        add("scatter", Task::Scatter, {1000, 1000}, {1000, 1000}, axis);
        add("scatter_add", Task::ScatterAdd, {1000, 1000}, {1000, 1000}, axis);
    }
    add("gather", Task::Gather, {4096, 1000}, {4096, 1}, 1);
    for (const auto& [name, task] : {std::pair("x[i]", Task::Rows), {"x[i] = y", Task::SetRows}}) {
        add(name, task, {100000}, {1000000});
        add(name, task, {30000, 256}, {4096});
        add(name, task, {10, 10}, {4});
    }
    add("x[i, j]", Task::Ends, {1000, 1000}, {500000});
    add("x[i, :, j]", Task::Ends, {100, 64, 100}, {4000});
    for (const int percent : {1, 50}) {
        for (const auto& [name, task] : {std::pair("x[mask]", Task::Mask),
                                         {"x[mask] = y", Task::SetMask},
                                         {"x[mask] = 0", Task::FillMask},
                                         {"nonzero", Task::Nonzero}}) {
            rows.push_back({{}, task, {1000, 1000}, {}, 0, static_cast<float>(percent) / 100});
            rows.back().name = std::string(name) + " 1000x1000, " + std::to_string(percent) + "% true";
        }
    }
    return rows;
}

} // namespace bench
