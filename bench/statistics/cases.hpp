// Sorting, the largest k, and Euclidean distances. Both libraries give values and positions, and the values are
// compared.
#pragma once

#include "contender.hpp"

namespace bench {

enum class Task { Sort, Topk, Cdist };

struct Case : Row {
    Task task;
    Sizes sizes;
    std::int64_t axis;
    std::int64_t count; ///< k, or the number of points in the second set

    Sizes other_points() const { return {count, sizes[1]}; }
};

inline std::vector<Case> cases() {
    std::vector<Case> rows;
    const auto add = [&](Task task, const Sizes& sizes, std::int64_t axis, std::int64_t count) {
        Case row{{}, task, sizes, axis, count};
        const std::string along = to_text(sizes) + (sizes.size() > 1 ? " axis " + std::to_string(axis) : "");
        if (task == Task::Sort) row.name = "sort " + along;
        else if (task == Task::Topk) row.name = "topk " + std::to_string(count) + " of " + along;
        else row.name = "cdist " + to_text(sizes) + " to " + to_text(row.other_points());
        if (task == Task::Cdist) row.tolerance = 1e-3; // libtorch loses half of the digits of near points
        rows.push_back(row);
    };
    for (const std::int64_t length : {49152, 1000000}) {
        add(Task::Sort, {length}, 0, 0);
        for (const std::int64_t k : {1, 50, 20000}) add(Task::Topk, {length}, 0, k);
    }
    for (const Sizes& sizes : {Sizes{10000, 8}, Sizes{4096, 64}, Sizes{256, 1024}}) {
        for (const std::int64_t axis : {0, 1}) {
            add(Task::Sort, sizes, axis, 0);
            add(Task::Topk, sizes, axis, 5);
        }
    }
    for (const std::int64_t width : {3, 16, 64, 784}) add(Task::Cdist, {1000, width}, 0, 1000);
    add(Task::Cdist, {20, 64}, 0, 20);
    add(Task::Cdist, {1, 128}, 0, 20000);
    add(Task::Cdist, {20000, 32}, 0, 10);
    return rows;
}

} // namespace bench
