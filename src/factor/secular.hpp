// The eigenvalues and eigenvectors of D + z zᵀ, where D is diagonal. The values are the roots of the secular equation
//
//     f(x) = 1 + the sum of z[i]² / (d[i] - x) = 0,
//
// which has one between each two of its poles d[i], and one after the last. The vector of a root has the elements
// z[i] / (d[i] - x) (Bunch, Nielsen and Sorensen, "Rank-one modification of the symmetric eigenproblem", 1978).
#pragma once

#include "columns.hpp"

namespace nabla::detail::NABLA_ISA {

/// A number as its distance from the nearest pole. That way its distances from all the poles have full precision.
template <class T>
struct NearPole {
    T pole;
    T offset;

    template <class V>
    NABLA_INLINE V distance_to(const V& other_pole) const {
        return (other_pole - pole).fenced() - offset;
    }
};

/// The terms of f at one point, added up for the poles on each side of a boundary. So that they stay in range, the
/// values come multiplied by the point's offset, and the slopes by its square.
template <class T>
struct SecularSums {
    T lower, upper, lower_slope, upper_slope;
};

/// Also writes the vector for that point, whose squares add up to the two slopes.
struct SumSecularTerms {
    template <class V, class T>
    NABLA_INLINE static void run(const T* poles, const T* z, Index count, NearPole<T> x, T boundary, T* vector,
                                 SecularSums<T>* sums) {
        V lower = 0, upper = 0, lower_slope = 0, upper_slope = 0;
        for (Index i = 0; i < count; i += V::width) {
            const V pole = V::load(poles + i), z_i = V::load(z + i);
            const V element = z_i * (V(x.offset) / x.distance_to(pole));
            element.store(vector + i);
            const V below = V::select(pole <= boundary, element, 0), above = element - below;
            lower = V::fma(below, z_i, lower);
            upper = V::fma(above, z_i, upper);
            lower_slope = V::fma(below, below, lower_slope);
            upper_slope = V::fma(above, above, upper_slope);
        }
        *sums = {lower.sum(), upper.sum(), lower_slope.sum(), upper_slope.sum()};
    }
};

/// Multiplies each product by (root - its pole) / (`pole_before` - its pole), or by the numerator where that is 0.
struct MultiplyByDistances {
    template <class V, class T>
    NABLA_INLINE static void run(const T* poles, Index count, NearPole<T> root, T pole_before, T* products) {
        for (Index i = 0; i < count; i += V::width) {
            const V pole = V::load(poles + i);
            const V ratio = root.distance_to(pole) / V::select(pole == pole_before, -1, pole - pole_before);
            (V::load(products + i) * ratio).store(products + i);
        }
    }
};

/// The poles are distinct and in any order, and no element of z is zero. All arrays are padded like columns.
template <class T>
struct SecularEquation {
    Index count;
    T* poles;
    T* z;
    Index* ascending;     ///< the places of the poles, from the smallest up
    T *origins, *offsets; ///< the two parts of each root, in ascending order
    T* vector;
    T tolerance; ///< for the offset of a root, relative to itself

    /// Finds the roots. Those have rounding errors, so the vectors of close ones would not be orthogonal. Therefore it
    /// replaces z with the one for which they are exact, by Löwner's formula (Gu and Eisenstat, "A stable and efficient
    /// algorithm for the rank-one modification of the symmetric eigenproblem", 1994).
    NABLA_COLD void solve() const {
        const Index padded = round_up(count, column_padding<T>);
        for (Index i = count; i < padded; ++i) poles[i] = poles[ascending[0]] - 1, z[i] = 0;
        for (Index j = 0; j < count; ++j) {
            const NearPole<T> found = find_root(j);
            origins[j] = found.pole;
            offsets[j] = found.offset;
        }
        std::fill_n(vector, count, T{1});
        for (Index j = 0; j < count; ++j)
            simd_call<MultiplyByDistances, T>(poles, count, root(j), poles[ascending[j]], vector);
        for (Index i = 0; i < count; ++i) z[i] = std::copysign(std::sqrt(vector[i]), z[i]);
    }

    /// Leaves the unit vector of root j in `vector`.
    NABLA_NOINLINE void form_vector(Index j) const {
        const SecularSums<T> sums = sums_at(root(j), 0);
        scale_vector(vector, 1 / std::sqrt(sums.lower_slope + sums.upper_slope), vector, 0, count);
    }

private:
    NearPole<T> root(Index j) const { return {origins[j], offsets[j]}; }

    NABLA_NOINLINE SecularSums<T> sums_at(NearPole<T> x, T boundary) const {
        SecularSums<T> sums;
        simd_call<SumSecularTerms, T>(poles, z, count, x, boundary, vector, &sums);
        return sums;
    }

    /// Each step solves a model of f that has only the two poles next to the root, with weights that give it the slopes
    /// of f (the "middle way" of Li, "Solving secular equations stably and efficiently", 1993). About three steps do. A
    /// step that would leave the interval that is known to hold the root halves it instead.
    NABLA_NOINLINE NearPole<T> find_root(Index j) const {
        const bool is_last = j + 1 == count;
        Index own = ascending[j], other = ascending[is_last ? std::max<Index>(j - 1, 0) : j + 1];
        const T boundary = poles[is_last ? other : own];
        T gap = poles[other] - poles[own];
        NearPole<T> x{poles[own], is_last ? dot(z, z, 0, count) : gap / 2};
        T low = 0, high = 2 * x.offset;
        for (int step = 0; step < 100; ++step) {
            const SecularSums<T> sums = sums_at(x, boundary);
            const T reciprocal = 1 / x.offset, f = 1 + (sums.lower + sums.upper) * reciprocal;
            const T size = 1 + (std::abs(sums.lower) + std::abs(sums.upper)) * std::abs(reciprocal);
            if (std::abs(f) <= std::numeric_limits<T>::epsilon() * size) break;
            if (step == 0 && f < 0 && !is_last) { // the root is nearer to the upper pole
                std::swap(own, other);
                x = {poles[own], -x.offset};
                gap = -gap;
                high = 0;
            }
            (f < 0 ? low : high) = x.offset;

            // The model is constant - weight / offset + other_weight / (gap - offset). The first, which may be far from
            // the root, does better with the true weights of the two poles.
            const T ratio = (gap - x.offset) * reciprocal;
            const T weight = step == 0 ? z[own] * z[own] : gap > 0 ? sums.lower_slope : sums.upper_slope;
            const T other_weight =
                step == 0 ? z[other] * z[other] : (gap > 0 ? sums.upper_slope : sums.lower_slope) * ratio * ratio;
            const T constant = f + weight / x.offset - other_weight / (gap - x.offset);

            // That is a quadratic equation. Of the two formulas for its root, one does not cancel. Far from
            // the root the constant can be 0; the infinite step that results is outside the interval.
            const T part = constant * gap + other_weight, linear = part + weight;
            const T radical = std::sqrt((part - weight) * (part - weight) + 4 * weight * other_weight);
            const T sum = linear + std::copysign(radical, linear);
            const T next = (sum > 0) != is_last ? 2 * weight * gap / sum : sum / (2 * constant);

            const T change = (next - x.offset) * reciprocal; // whose square is about the error that is left
            if (step > 0 && change * change <= tolerance) return {x.pole, next};
            x.offset = low < next && next < high ? next : (low + high) / 2;
        }
        return x;
    }
};

} // namespace nabla::detail::NABLA_ISA
