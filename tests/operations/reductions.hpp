// The rows of the reductions, scans, softmax and searches.
#pragma once

#include "row.hpp"

namespace operations {

/// The elements that go into one result.
using Group = std::vector<double>;
using Statistic = double (*)(const Group&);

inline double sum_of(const Group& group) {
    Real total = 0;
    for (const double value : group) total += value;
    return static_cast<double>(total);
}

inline double product_of(const Group& group) {
    double product = 1;
    for (const double value : group) product *= value;
    return product;
}

inline double total_of(Formula term, const Group& group, double second = 0) {
    Real total = 0;
    for (const double value : group) total += term(value, second, 0);
    return static_cast<double>(total);
}

inline double count_of(const Group& group) { return static_cast<double>(group.size()); }
inline double mean_of(const Group& group) { return sum_of(group) / count_of(group); }
inline double max_of(const Group& group) { return *std::max_element(group.begin(), group.end()); }
inline double min_of(const Group& group) { return *std::min_element(group.begin(), group.end()); }
inline double norm_of(const Group& group) { return std::sqrt(total_of(FORMULA((x * x)), group)); }
inline double logsumexp_of(const Group& group) { return std::log(total_of(FORMULA(std::exp(x)), group)); }
inline double any_nonzero(const Group& group) { return total_of(FORMULA(x != 0), group) > 0; }
inline double all_nonzero(const Group& group) { return total_of(FORMULA(x == 0), group) == 0; }
inline double scatter_of(const Group& group) { return total_of(FORMULA((x - y) * (x - y)), group, mean_of(group)); }
inline double variance_of(const Group& group) { return scatter_of(group) / count_of(group); }
inline double stddev_of(const Group& group) { return std::sqrt(variance_of(group)); }
inline double sample_variance_of(const Group& group) { return scatter_of(group) / std::max(count_of(group) - 1, 0.0); }

inline double place_of_max(const Group& group) {
    return static_cast<double>(std::max_element(group.begin(), group.end()) - group.begin());
}
inline double place_of_min(const Group& group) {
    return static_cast<double>(std::min_element(group.begin(), group.end()) - group.begin());
}

/// The elements of an array, in one group for each result of a reduction over these axes.
struct Groups {
    Shape shape; ///< of the results, in which those axes have an extent of 1
    std::vector<Group> members;

    Groups(const Array& x, const Axes& axes) : shape(x.shape) {
        for (const Int axis : axes) shape = shape.with(axis, 1);
        members.resize(static_cast<std::size_t>(shape.numel()));
        const Array results(shape, 0);
        const double* next = x.values.data();
        for_positions(x.shape, [&](const Dims& i) { members[results.offset(i)].push_back(*next++); });
    }

    Array each(Statistic statistic) const {
        Array results(shape, 0);
        std::transform(members.begin(), members.end(), results.values.begin(), statistic);
        return results;
    }
};

/// The statistic over these axes, which keep an extent of 1.
inline Array kept(Statistic statistic, const Array& x, const Axes& axes) { return Groups(x, axes).each(statistic); }

/// The same without those axes.
inline Array reduced(Statistic statistic, const Array& x, const Axes& axes) {
    Dims marked = x.shape, others;
    for (const Int axis : axes) marked = marked.with(axis, -1);
    for (const Int extent : marked)
        if (extent >= 0) others.push_back(extent);
    return reshaped(kept(statistic, x, axes), others);
}

inline Array overall(Statistic statistic, const Array& x) { return {Shape(1), statistic(x.values)}; }

inline Array running_totals(const Array& x, Int axis) {
    Array totals(x.shape.with(axis, 1), 0);
    return EACH(x.shape, totals[i] += x[i]);
}

inline Array log_probabilities(const Array& x, Int axis) { return x - kept(logsumexp_of, x, axis); }

/// The positions that a stable sort along `axis` puts first. An element's place is the number of those before it.
inline Array sort_order(const Array& x, Int axis, bool descending, Int count = -1) {
    Array order(x.shape, 0);
    const Groups lines(x, axis);
    const Array results(lines.shape, 0);
    for (const Dims& i : positions(x.shape)) {
        const double own = x[i];
        const Int own_place = i[axis];
        Int place = 0, other_place = 0;
        for (const double other : lines.members[results.offset(i)]) {
            place += other == own ? other_place < own_place : descending == (other > own);
            ++other_place;
        }
        order[i.with(axis, place)] = static_cast<double>(own_place);
    }
    return count < 0 ? order : sliced(order, axis, 0, count);
}

inline Array placed_at_maximum(const Array& x, const Array& upstream, Int axis) {
    const Array first = kept(place_of_max, x, axis);
    return EACH(x.shape, first[i] == static_cast<double>(i[axis]) ? upstream[i.without(axis)] : 0);
}

/// The three forms of a reduction: over everything, over the axes `s`, and keeping those axes.
#define REDUCTION(name, everything, along, ...)                                                                        \
    ROW(name, name(x), overall(name##_of, x), everything, __VA_ARGS__),                                                \
        ROW(name, name(x, s), reduced(name##_of, x, s), along, __VA_ARGS__),                                           \
        ROW(name, name(x, s, true), kept(name##_of, x, s), "(2,3,2) [0,-1] | (3,5) [1]", __VA_ARGS__)

inline std::vector<Row> reduction_rows() {
    constexpr const char* everything = "(m,n) | () | (37)";
    constexpr const char* along = "(b,m,n) [1] | (b,3,n) [0,-1] | (5,9) [0] | (3,17) [-1] | (2,3,2,3) [3,1]";
    // An extreme needs at least one element.
    constexpr const char* filled = "(3,4) | () | (1) | (37)";
    constexpr const char* along_filled = "(b,3,n) [1] | (2,m,4) [0,-1] | (5,9) [0] | (3,17) [-1] | (3,1) [1]";
    constexpr const char* one_axis = "(b,m,n) [1] | (m,n) [-1] | (5,9) [0] | (2,19) [1]";
    constexpr const char* filled_axis = "(b,3,n) [1] | (m,17) [-1] | (5,9) [0] | (3,1) [1] | whole(9,3) [0]";
    constexpr const char* top = "(b,5,n) [3,1] | (m,17) [1,-1] | (3,2) [0,0] | whole(9,3) [4,0]";
    static constexpr Row rows[] = {
        REDUCTION(sum, everything, along, Gives::Total),
        REDUCTION(product, everything, along, Gives::Total),
        REDUCTION(mean, everything, along, Gives::Float),
        REDUCTION(max, filled, along_filled, Gives::Extreme),
        REDUCTION(min, filled, along_filled, Gives::Extreme),
        REDUCTION(variance, everything, along, Gives::Float),
        // Of a single element, the standard deviation has a corner.
        REDUCTION(stddev, "(m,n) | (37)", "(b,3,n) [1] | (b,3,n) [0,-1] | (5,9) [0] | (3,17) [-1] | (0,2) [0]",
                  Gives::Float),
        REDUCTION(norm, everything, along, Gives::Float),
        REDUCTION(logsumexp, everything, along, Gives::Float),
        ROW(variance, variance(x, s, false, 1), reduced(sample_variance_of, x, s), "(b,3,n) [1]", Gives::Float),
        ROW(stddev, stddev(x, s, true, 1), roots(kept(sample_variance_of, x, s)), "(b,3,n) [1]", Gives::Float),
        ROW(sum_axis0, sum_axis0(x), reduced(sum_of, x, 0), "(m,n)", Gives::Total),
        ROW(any, x.any(), overall(any_nonzero, x), "whole(m,n) | mask()", Gives::Flags),
        ROW(any, x.any(s), reduced(any_nonzero, x, s), "whole(b,k,n) [0] | mask(9,2,2) [1,2]", Gives::Flags),
        ROW(all, all(x), overall(all_nonzero, x), "whole(m,n) | positive(3) | mask()", Gives::Flags),
        ROW(all, all(x, s, true), kept(all_nonzero, x, s), "whole(b,k,n) [0] | mask(9,1,2) [1,2]", Gives::Flags),

        ROW(cumsum, cumsum(x, s[0]), running_totals(x, s[0]), one_axis, Gives::Total, falls_back),
        ROW(softmax, softmax(x, s[0]), exponentials(log_probabilities(x, s[0])), one_axis, Gives::Float),
        ROW(log_softmax, log_softmax(x, s[0]), log_probabilities(x, s[0]), one_axis, Gives::Float),

        ROW(argmax, argmax(x, s[0]), reduced(place_of_max, x, s), filled_axis, Gives::Single),
        ROW(argmax, argmax(x, s[0], true), kept(place_of_max, x, s), filled_axis, Gives::Single),
        ROW(argmin, argmin(x, s[0], true, I64), kept(place_of_min, x, s), filled_axis, Gives::Positions),
        ROW(argmin, argmin(x, s[0], I64), reduced(place_of_min, x, s), filled_axis, Gives::Positions),
        ROW(max_axis_backward, max_axis_backward(x, y, s[0]), placed_at_maximum(x, y, s[0]),
            "(b,3,n) (b,n) [1] | whole(5,4) (4) [0]", Gives::Extreme),
        ROW(sort, sort(x, s[0]).values, gathered(x, sort_order(x, s[0], false), s[0]), one_axis, Gives::Same,
            falls_back),
        ROW(sort, sort(x, s[0], true).indices, sort_order(x, s[0], true), filled_axis, Gives::Positions, falls_back),
        ROW(topk, topk(x, s[0], s[1]).values, gathered(x, sort_order(x, s[1], true, s[0]), s[1]), top, Gives::Same,
            falls_back),
        ROW(topk, topk(x, s[0], s[1]).indices, sort_order(x, s[1], true, s[0]), top, Gives::Positions, falls_back),
    };
    return {std::begin(rows), std::end(rows)};
}

#undef REDUCTION

} // namespace operations
