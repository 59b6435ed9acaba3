// The rows of the statistics: order, counts, scans, covariances and distances.
#pragma once

#include "reductions.hpp"

namespace operations {

inline double quantile_in(Group group, double q) {
    if (group.empty()) return not_a_number;
    std::sort(group.begin(), group.end());
    const double place = q * (count_of(group) - 1), share = place - std::floor(place);
    const auto below = static_cast<std::size_t>(place);
    return share == 0 ? group[below] : group[below] * (1 - share) + group[below + 1] * share;
}

inline double median_of(const Group& group) { return quantile_in(group, 0.5); }
inline double third_decile_of(const Group& group) { return quantile_in(group, 0.3); }
inline double last_place_of_min(const Group& group) {
    return count_of(group) - 1 - place_of_min({group.rbegin(), group.rend()});
}

/// The elements along `axis` through position `i`, or the first `count` of them.
inline Group line_through(const Array& x, const Dims& i, Int axis, Int count = -1) {
    Group line;
    for (Int k = 0; k < (count < 0 ? x.shape[axis] : count); ++k) line.push_back(x[i.with(axis, k)]);
    return line;
}

inline Array so_far(Statistic statistic, const Array& x, Int axis) {
    return EACH(x.shape, statistic(line_through(x, i, axis, i[axis] + 1)));
}

inline Array steps_of(const Array& x, Int axis) {
    const Int length = std::max<Int>(x.shape[axis] - 1, 0);
    return sliced(x, axis, 1, length) - sliced(x, axis, 0, length);
}

inline double count_below(const Group& group, double limit, bool or_equal) {
    return total_of(FORMULA(x < y), group, limit) + (or_equal ? total_of(FORMULA(x == y), group, limit) : 0);
}

inline Array insertion_points(const Array& rows, const Array& values, bool right) {
    return EACH(values.shape, count_below(line_through(rows, rows.rank() == 1 ? Dims(0) : i, -1), values[i], right));
}

inline Array ascending(const Array& x) { return gathered(x, sort_order(x, -1, false), -1); }

inline Array distinct_values(const Array& x) {
    Group values = x.values;
    std::sort(values.begin(), values.end());
    values.erase(std::unique(values.begin(), values.end()), values.end());
    return EACH(Shape(values.size()), values[static_cast<std::size_t>(i[0])]);
}

inline Array occurrences(const Array& values, const Array& x) {
    return EACH(values.shape, std::count(x.values.begin(), x.values.end(), values[i]));
}

inline Array first_places(const Array& values, const Array& x) {
    return EACH(values.shape, std::find(x.values.begin(), x.values.end(), values[i]) - x.values.begin());
}

inline Array weight_by_number(const Array& x, const Array& weights, Int least) {
    Array totals(Shape(x.values.empty() ? least : std::max(least, static_cast<Int>(max_of(x.values)) + 1)), 0);
    for (const Dims& i : positions(x.shape)) totals[static_cast<Int>(x[i])] += weights[i];
    return totals;
}

inline Array equal_edges(Int bins, double lo, double hi) {
    return EACH(Shape(bins + 1), i[0] == bins ? hi : lo + (hi - lo) * double(i[0]) / double(bins));
}

inline Array counts_between(const Array& x, const Array& edges) {
    const Int bins = edges.shape[0] - 1;
    const auto below = [&](Int edge) { return count_below(x.values, edges[edge], edge == bins); };
    return EACH(Shape(bins), below(i[0] + 1) - below(i[0]));
}

/// For each row of `a` and each of `b`, the statistic of the terms that their elements give.
inline Array over_pairs(Statistic statistic, Formula term, const Array& a, const Array& b) {
    const Array terms = mapped(term, reshaped(a, a.shape.inserted(-2, 1)), reshaped(b, b.shape.inserted(-3, 1)));
    return reduced(statistic, terms, -1);
}

inline Array covariances(const Array& rows, double correction) {
    const Array centred = rows - kept(mean_of, rows, -1);
    return over_pairs(sum_of, FORMULA((x * y)), centred, centred) / (double(rows.shape[-1]) - correction);
}

inline Array correlations(const Array& x) { return covariances(x / kept(stddev_of, x, -1), 0); }

inline double cubic_norm_of(const Group& group) { return std::cbrt(total_of(FORMULA((x * x * x)), group)); }
inline Array distances(Statistic norm, const Array& a, const Array& b) {
    return over_pairs(norm, FORMULA(std::abs(x - y)), a, b);
}

inline double broken_line(double x, const Group& knots, const Group& values) {
    if (x < knots[0]) return values[0];
    for (std::size_t k = 1; k < knots.size(); ++k)
        if (x < knots[k])
            return values[k - 1] + (values[k] - values[k - 1]) * (x - knots[k - 1]) / (knots[k] - knots[k - 1]);
    return values.back();
}

inline std::vector<Row> statistics_rows() {
    constexpr const char* one_axis = "(b,m,n) [1] | (m,n) [-1] | (5,9) [0] | whole(2,7) [1]";
    constexpr const char* along = "(b,m,n) [1] | (b,3,n) [0,-1] | (6,5) [0] | (2,37) [-1]";
    constexpr const char* tied = "whole(m,k) | whole() | whole(40)";
    constexpr const char* points = "(b,m,k) (n,k) | (9,7) (2,10,7) | (2,19) (3,19)";
    constexpr unsigned counted = falls_back | shape_from_values, rounded = falls_back | many_roundings;
    static constexpr Row rows[] = {
        ROW(argmax, argmax(x), overall(place_of_max, x), "(3,4) | () | whole(37)", Gives::Single),
        ROW(argmin, argmin(x, I64), overall(place_of_min, x), "(3,4) | () | whole(37)", Gives::Positions),
        ROW(argsort, argsort(x, s[0]), sort_order(x, s[0], false), one_axis, Gives::Positions, falls_back),
        ROW(topk, topk(x, s[0], s[1], false).indices, sort_order(x, s[1], false, s[0]),
            "whole(b,60) [3,1] | (5,n) [2,0]", Gives::Positions, falls_back),
        ROW(searchsorted, searchsorted(x.sort().values, y), insertion_points(x, y, false),
            "whole(k) whole(m,n) | (b,7) (b,n) | (4) ()", Gives::Positions, falls_back),
        ROW(searchsorted, searchsorted(x.sort().values, y, true), insertion_points(x, y, true), "whole(b,k) whole(b,n)",
            Gives::Positions, falls_back),
        ROW(median, median(x), overall(median_of, x), "(m,n) | () | (37)", Gives::Float, falls_back),
        ROW(median, median(x, s), reduced(median_of, x, s), along, Gives::Float, falls_back),
        ROW(quantile, quantile(x, 0.3), overall(third_decile_of, x), "(m,n) | ()", Gives::Float, falls_back),
        ROW(quantile, quantile(x, 0.3, s, true), kept(third_decile_of, x, s), along, Gives::Float, falls_back),
        ROW(quantile, quantile(x, {0.9, 0.3}, s)[1], reduced(third_decile_of, x, s), along, Gives::Float, falls_back),
        ROW(interp, interp(x, y.sort().values, z), EACH(x.shape, broken_line(x[i], ascending(y).values, z.values)),
            "(m,n) (3) (3) | () (2) (2) | (5) (1) (1)", Gives::Float, rounded),

        ROW(unique, unique(x), distinct_values(x), "(m,n) | whole(40) | ()", Gives::Same, counted),
        ROW(unique_all, unique_all(x).indices, first_places(distinct_values(x), x), tied, Gives::Positions, counted),
        ROW(unique_all, unique_all(x).inverse, first_places(x, distinct_values(x)), tied, Gives::Positions, counted),
        ROW(unique_all, unique_all(x).counts, occurrences(distinct_values(x), x), tied, Gives::Positions, counted),
        ROW(bincount, bincount(x, s[0]), weight_by_number(x, 1, s[0]), "below6(k) [0] | below3(4,5) [7] | below3() [0]",
            Gives::Positions, counted),
        ROW(bincount, bincount(x, y), weight_by_number(x, y, 0), "below3(k) (k) | below9(4,5) (4,5)", Gives::Total,
            counted),
        ROW(histogram, histogram(x, 4, -2, 2).counts, counts_between(x, equal_edges(4, -2, 2)),
            "whole(m,k) | (40) | ()", Gives::Positions, falls_back),
        ROW(histogram, histogram(x, 4).counts, counts_between(x, equal_edges(4, min_of(x.values), max_of(x.values))),
            "(5,8)", Gives::Positions, falls_back),

        ROW(cumprod, cumprod(x, s[0]), so_far(product_of, x, s[0]), one_axis, Gives::Total, falls_back),
        ROW(logcumsumexp, logcumsumexp(x, s[0]), so_far(logsumexp_of, x, s[0]), one_axis, Gives::Float, falls_back),
        ROW(cummax, cummax(x, s[0]).values, so_far(max_of, x, s[0]), one_axis, Gives::Same, falls_back),
        ROW(cummin, cummin(x, s[0]).indices, so_far(last_place_of_min, x, s[0]), one_axis, Gives::Positions,
            falls_back),
        ROW(diff, diff(x, s[0]), steps_of(x, s[0]), one_axis, Gives::Arithmetic),
        ROW(diff, diff(x, -1, 2), steps_of(steps_of(x, -1), -1), "positive(m,k) | (2,7)", Gives::Arithmetic),

        ROW(cov, cov(x), covariances(x, 1), "(b,3,5) | (4,19) | (0,3)", Gives::Float),
        ROW(cov, cov(x, 0), reshaped(overall(variance_of, x), {}), "(k) | (1,4) | ()", Gives::Float),
        ROW(corrcoef, corrcoef(x), correlations(x), "(3,19) | (b,2,5)", Gives::Float, many_roundings),
        ROW(cdist, cdist(x, y), distances(norm_of, x, y), points, Gives::Float, falls_back),
        ROW(cdist, cdist(x, y, 1), distances(sum_of, x, y), points, Gives::Float, falls_back),
        ROW(cdist, cdist(x, y, 3), distances(cubic_norm_of, x, y), "(m,k) (n,k)", Gives::Float, falls_back),
        ROW(cdist, cdist(x, y, inf), distances(max_of, x, y), "(m,3) (n,3) | (2,19) (3,19)", Gives::Float, falls_back),
    };
    return {std::begin(rows), std::end(rows)};
}

} // namespace operations
