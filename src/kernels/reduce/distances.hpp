// The distances from each point of one set to each of another, and their gradients.
//
// |a - b|^2 = |a|^2 + |b|^2 - 2 a.b turns Euclidean distances into a matrix product, which is fast, but cancels the
// digits of points that are much nearer to each other than to the origin. So the origin is moved to the middle of the
// points, and the pairs that would still lose digits are computed again from their differences.
#pragma once

#include "reduce.hpp"

namespace nabla::detail {

/// Contiguous batches of points, one in each row: `a` is (batch, n, width) and `b` is (batch, m, width).
template <class T>
struct PointSets {
    const T *a, *b;
    Index n, m, width;
    double p;
    const T *a_squares, *b_squares; ///< the squared lengths of the centred points, or null if no product is taken
    const T* b_columns;             ///< `b` as (batch, width, m), or null
};

namespace NABLA_ISA {

/// What underflowed on the way to a smaller sum of squares may have mattered.
template <class T>
inline constexpr T least_safe_sum = std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon();

/// The distance of one pair in any norm and at any scale.
template <class T>
NABLA_NOINLINE double careful_distance(const T* a, const T* b, Index width, double p) {
    const auto gap = [&](Index k) { return std::abs(double{a[k]} - double{b[k]}); };
    double largest = 0, sum = 0;
    for (Index k = 0; k < width; ++k) largest = gap(k) > largest || is_not_a_number(gap(k)) ? gap(k) : largest;
    if (largest == 0 || !is_finite_number(largest) || !is_finite_number(p)) return largest;
    for (Index k = 0; k < width; ++k) {
        const double ratio = (Lane<double>(gap(k)) / largest).value;
        sum += p == 2 ? ratio * ratio : std::pow(ratio, p);
    }
    return largest * (p == 2 ? std::sqrt(sum) : std::pow(sum, 1 / p));
}

/// Fills the rows from `begin` to `end`, counted through all batches. With `a_squares`, they hold the products a.b.
struct DistanceKernel {
    template <class V, class T>
    NABLA_INLINE static void run(const PointSets<T>* given, T* distances, Index begin, Index end) {
        const PointSets<T> s = *given;
        const Norm norm = !is_finite_number(s.p) ? Norm::Largest
                          : s.p == 2             ? Norm::Euclidean
                          : s.p == 1             ? Norm::Manhattan
                                                 : Norm::Other;
        for (Index row = begin; row < end; ++row) {
            const Index first = row / s.n * s.m; // of this batch's points in b
            const T *const a = s.a + row * s.width, *const b = s.b + first * s.width;
            T* const y = distances + row * s.m;
            // The quick ways leave -1 where they are in doubt.
            V lowest = 0;
            const auto finish = [&](Index j, auto span, const V& total, const V& least) NABLA_INLINE_LAMBDA {
                const V root = norm == Norm::Euclidean ? total.abs().sqrt() : total;
                const V result = V::select(total.is_finite() && total > least, root, -1);
                span.store(y + j, result);
                lowest = lowest.at_most(span.padded(result, 0));
            };
            if (s.a_squares) {
                const V own = s.a_squares[row];
                for_vectors<V>(s.m, [&](Index j, auto span) NABLA_INLINE_LAMBDA {
                    const V squares = own + span.load(s.b_squares + first + j); // at most 3 of its bits may cancel
                    finish(j, span, V::fma(span.load(y + j), -2, squares), V::fma(squares, 0.125, least_safe_sum<T>));
                });
            } else if (s.b_columns && norm != Norm::Other) {
                for_vectors<V>(s.m, [&](Index j, auto span) NABLA_INLINE_LAMBDA {
                    const T* const column = s.b_columns + first * s.width + j;
                    V total = 0;
                    for (Index k = 0; k < s.width; ++k)
                        total = with_gap(total, span.load(column + k * s.m) - a[k], norm);
                    finish(j, span, total, least_safe_sum<T>);
                });
            } else {
                lowest = -1;
                for (Index j = 0; j < s.m; ++j) y[j] = -1;
            }
            if (lowest.smallest() == 0) continue;
            for (Index j = 0; j < s.m; ++j) {
                while (j + V::width < s.m && !V::any(V::load(y + j) < 0)) j += V::width;
                if (y[j] < 0) y[j] = of_pair<V>(a, b + j * s.width, s, norm);
            }
        }
    }

private:
    enum class Norm : std::uint8_t { Euclidean, Manhattan, Largest, Other };

    template <class V>
    NABLA_INLINE static V with_gap(const V& total, const V& gap, Norm norm) {
        if (norm == Norm::Euclidean) return V::fma(gap, gap, total);
        return norm == Norm::Manhattan ? total + gap.abs() : vec::maximum(total, gap.abs());
    }

    template <class V, class T>
    NABLA_INLINE static T of_pair(const T* a, const T* b, const PointSets<T>& s, Norm norm) {
        const auto joined = [&](const V& x, const V& y)
                                NABLA_INLINE_LAMBDA { return norm == Norm::Largest ? vec::maximum(x, y) : x + y; };
        V total = 0;
        for (Index k = 0; norm != Norm::Other && k < s.width;) { // in blocks, which keep rounding errors small
            const Index end = std::min(s.width, k + row_block);
            V even = 0, odd = 0;
            for (; k + 2 * V::width <= end; k += 2 * V::width) {
                even = with_gap(even, V::load(a + k) - V::load(b + k), norm);
                odd = with_gap(odd, V::load(a + k + V::width) - V::load(b + k + V::width), norm);
            }
            const auto rest = [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                even = with_gap(even, span.load(a + i) - span.load(b + i), norm);
            };
            for_vectors<V>(end, rest, std::exchange(k, end));
            total = joined(total, joined(even, odd));
        }
        const T sum = total.folded(joined).first_lane();
        if (is_finite_number(sum) && sum > least_safe_sum<T>) return norm == Norm::Euclidean ? std::sqrt(sum) : sum;
        return static_cast<T>(careful_distance(a, b, s.width, s.p));
    }
};

/// Adds `weight` times the gradient of one pair's distance to the totals of both points. It is 0 at a distance of 0.
template <class T>
void add_pair_gradient(const T* a, const T* b, const PointSets<T>& s, double distance, double weight, double* by_a,
                       double* by_b) {
    const bool is_largest = !is_finite_number(s.p);
    if (is_largest || !is_finite_number(distance) || distance < least_safe_sum<T>)
        distance = careful_distance(a, b, s.width, s.p);
    for (Index k = 0; distance != 0 && k < s.width; ++k) {
        const double gap = double{a[k]} - double{b[k]};
        double slope = 0;
        if (s.p == 2 || is_not_a_number(distance)) slope = (Lane<double>(gap) / distance).value;
        else if (s.p == 1 || (is_largest && std::abs(gap) == distance)) slope = int{gap > 0} - int{gap < 0};
        else if (!is_largest && gap != 0) slope = std::copysign(std::pow(std::abs(gap) / distance, s.p - 1), gap);
        by_a[k] += weight * slope;
        by_b[k] -= weight * slope;
        if (is_largest && std::abs(slope) == 1) return; // as in `max`, the first of a tie takes it all
    }
}

/// The gradient by a point is the sum of its differences from the others, each times upstream / distance. With
/// `a_squares`, this leaves those `ratios` to a matrix product. The pairs for which that would lose digits get a ratio
/// of 0, and are added to `by_a` and `by_b` instead.
template <class T>
void split_distance_gradient(const PointSets<T>& s, Index rows, const T* distances, const T* upstream, T* ratios,
                             double* by_a, double* by_b) {
    constexpr T least = least_safe_sum<T>;
    for (Index row = 0, i = 0; row < rows; ++row) {
        for (Index other = row / s.n * s.m, end = other + s.m; other < end; ++other, ++i) {
            const T distance = distances[i], weight = upstream[i];
            if (s.a_squares) {
                const T ratio = weight / distance;
                const bool is_safe = distance * distance > (s.a_squares[row] + s.b_squares[other]) / 64 + least &&
                                     std::abs(ratio) > least && std::abs(ratio) < 1 / least;
                ratios[i] = is_safe ? ratio : 0;
                if (is_safe) continue;
            }
            if (weight == 0) continue;
            const Index in_a = row * s.width, in_b = other * s.width;
            add_pair_gradient(s.a + in_a, s.b + in_b, s, distance, weight, by_a + in_a, by_b + in_b);
        }
    }
}

} // namespace NABLA_ISA
} // namespace nabla::detail
