// The mean and the spread of groups of elements, as every kind of normalization needs them.
#pragma once

#include "../reduce/row_sums.hpp"

namespace nabla::detail {

/// A contiguous (runs, count, length) array. What shares a position along the middle axis is normalized together.
struct Groups {
    Index runs;
    Index count;
    Index length;

    Index size() const { return runs * length; }
    Index start(Index group, Index run) const { return (run * count + group) * length; }
};

namespace NABLA_ISA {

/// The mean is in two pieces, since rounding it would swamp a spread that is small beside it. All three numbers are
/// those of the elements times `scale`, a power of two that is 1 unless they are huge or tiny.
template <class T>
struct Moments {
    T centre;
    T residue;
    T inverse_deviation;
    T scale;

    template <class V>
    NABLA_INLINE V standardize(const V& x) const {
        return (V::fma(x, scale, -centre).fenced() - residue) * inverse_deviation;
    }

    /// How much `standardize` stretches its argument.
    NABLA_INLINE T slope() const { return inverse_deviation * scale; }
    NABLA_INLINE T mean() const { return (centre + residue) / scale; }
};

/// Two sums over a group, of the Pair<V> that `terms(position in the array, span)` gives.
template <class V, class Terms>
NABLA_INLINE Pair<double> sum_group(const Groups& groups, Index group, const Terms& terms) {
    Pair<double> totals{0, 0};
    for (Index run = 0; run < groups.runs; ++run) {
        const Index start = groups.start(group, run);
        const Pair<double> sums =
            sum_pairs<V>(groups.length, [&](Index i, auto span) NABLA_INLINE_LAMBDA { return terms(start + i, span); });
        totals = {totals.first + sums.first, totals.second + sums.second};
    }
    return totals;
}

template <class T>
struct Measurement {
    Moments<T> moments;
    double variance;
};

/// The result of `measure` for elements that had to be scaled.
template <class T>
NABLA_COLD Measurement<T> scaled_measurement(T centre, double residue, double variance, double scale, double eps) {
    // A constant group has only eps to divide by, which is best left unscaled.
    const double kept = variance == 0 ? 1 : scale, undone = scale / kept;
    return {{static_cast<T>(static_cast<double>(centre) / undone), static_cast<T>(residue / undone),
             static_cast<T>(1 / std::hypot(std::sqrt(variance), std::sqrt(eps) * kept)), static_cast<T>(kept)},
            (Lane<double>(variance) / scale / scale).value};
}

/// What follows from the sums of a group's offsets from some centre, and of their squares.
template <class T>
struct GroupSpread {
    double residue; ///< how far the mean is from that centre
    double variance;

    NABLA_INLINE GroupSpread(const Pair<double>& sums, double size, bool is_centred)
        : residue(is_centred ? sums.first / size : 0), variance(std::max(sums.second / size - residue * residue, 0.0)) {
    }

    /// Otherwise the variance has lost digits, and needs a better centre.
    NABLA_INLINE bool is_well_centred() const { return 2 * residue * residue <= variance; }
    /// Whether the squares may have been rounded to 0.
    NABLA_INLINE bool is_tiny(double eps) const {
        return variance + eps < static_cast<double>(std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon());
    }
    NABLA_INLINE Moments<T> moments(T centre, double eps) const {
        return {centre, static_cast<T>(residue), static_cast<T>(1 / std::sqrt(variance + eps)), 1};
    }
};

/// The corrected two-pass algorithm (Chan, Golub and LeVeque, "Algorithms for computing the sample variance", 1983).
/// Its first pass needs only come near the mean, so it reads one run of several, and a lone run is taken to centre on
/// 0, unless that is known or proves to be far off. If the squares overflow or vanish, all runs again on elements
/// scaled by a power of two.
template <class V, class T>
NABLA_INLINE Measurement<T> measure(const T* x, const Groups& groups, Index group, bool is_centred, double eps,
                                    bool is_far_off = false) {
    constexpr double rescue = sizeof(T) == 4 ? 0x1p80 : 0x1p600;
    const auto size = static_cast<double>(groups.size());
    Groups sample{groups.runs > 1 || is_far_off ? 1 : 0, groups.count, groups.length};
    for (double scale = 1;;) {
        const V factor = scale;
        const auto scaled = [&](Index at, auto span) NABLA_INLINE_LAMBDA {
            return Pair<V>{span.load(x + at) * factor, 0};
        };
        const auto centre = static_cast<T>(is_centred && sample.runs > 0 ? sum_group<V>(sample, group, scaled).first /
                                                                               static_cast<double>(sample.size())
                                                                         : 0);
        const Pair<double> sums = sum_group<V>(groups, group, [&](Index at, auto span) NABLA_INLINE_LAMBDA {
            const V offset = V::fma(span.load(x + at), factor, -centre).fenced();
            return Pair<V>{offset, offset * offset};
        });
        const GroupSpread<T> spread(sums, size, is_centred);
        if (sample.runs < groups.runs && !spread.is_well_centred()) {
            sample = groups;
        } else if (scale != 1) {
            return scaled_measurement(centre, spread.residue, spread.variance, scale, eps);
        } else if (!is_finite_number(sums.second)) {
            scale = 1 / rescue;
        } else if (spread.is_tiny(eps) && std::abs(centre) < 1) { // larger elements are all equal, and might overflow
            scale = rescue;
        } else {
            return {spread.moments(centre, eps), spread.variance};
        }
    }
}

} // namespace NABLA_ISA
} // namespace nabla::detail
