// Where the extremes along the middle axis of a contiguous (outer, length, inner) array stand.
#pragma once

#include "reduce.hpp"

namespace nabla::detail::NABLA_ISA {

/// Finds where each of `extremes`, or a NaN, first stands along the axis. Lanes hold positions as numbers of type T, so
/// these count from the start of a short stretch.
struct FirstHitKernel {
    template <class V, class T>
    NABLA_INLINE static void run(const T* x, const T* extremes, Index* positions, AxisSplit split, Index begin,
                                 Index end) {
        for (Index outer = begin; outer < end; ++outer) {
            const Index at = outer * split.inner;
            if (split.inner == 1) positions[at] = in_run<V>(x + at * split.length, split.length, extremes[at]);
            else in_columns<V>(x + at * split.length, split, extremes + at, positions + at);
        }
    }

private:
    template <class V>
    NABLA_INLINE static typename V::Mask hits(const V& values, const V& extreme) {
        return values == extreme || values.is_nan();
    }

    template <class V, class T>
    NABLA_INLINE static Index in_run(const T* x, Index length, T extreme) {
        constexpr Index stretch = 4 * V::width;
        Index first = 0;
        for (; first + stretch < length; first += stretch) {
            const auto hit = [&](int i)
                                 NABLA_INLINE_LAMBDA { return hits<V>(V::load(x + first + i * V::width), extreme); };
            if (V::any((hit(0) || hit(1)) || (hit(2) || hit(3)))) break;
        }
        // No branch depends on the data from here on, since it would be mispredicted in every short row.
        const Index count = std::min(stretch, length - first);
        V found = static_cast<int>(count - 1), here = V::lane_numbers();
        for_vectors<V>(count, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
            found = V::select(hits<V>(span.load(x + first + i), extreme), found.at_most(here), found);
            here = here + V::width;
        });
        return first + static_cast<Index>(found.smallest());
    }

    /// Goes backwards, so that the first hit is written last.
    template <class V, class T>
    NABLA_INLINE static void in_columns(const T* x, const AxisSplit& split, const T* extremes, Index* positions) {
        constexpr Index stretch = 32;
        std::fill_n(positions, split.inner, 0);
        for (Index first = (split.length - 1) / stretch * stretch; first >= 0; first -= stretch) {
            const Index rows = std::min(stretch, split.length - first);
            for_vectors<V>(split.inner, [&](Index column, auto span) NABLA_INLINE_LAMBDA {
                const V extreme = span.load(extremes + column);
                V found = -1, here = static_cast<int>(rows - 1);
                for (Index row = first + rows - 1; row >= first; --row, here = here - 1)
                    found = V::select(hits(span.load(x + row * split.inner + column), extreme), here, found);
                T offsets[to_size(V::width)];
                found.store(offsets);
                for (Index lane = 0; lane < std::min<Index>(V::width, split.inner - column); ++lane) {
                    const auto offset = static_cast<Index>(offsets[lane]);
                    Index& position = positions[column + lane];
                    position += offset < 0 ? 0 : first + offset - position;
                }
            });
        }
    }
};

/// Whether a later element takes the place of the extreme so far. Nothing takes that of a NaN.
template <class Reducer, class T>
NABLA_INLINE bool is_more_extreme(T later, T so_far) {
    const Lane<T> extreme = so_far;
    return !extreme.is_nan() && Reducer::combine(extreme, Lane<T>(later)) != extreme;
}

/// In one pass.
template <class Reducer, class T>
void locate_compactly(const T* x, Index* positions, const AxisSplit& split) {
    const std::size_t length = to_size(split.length), inner = to_size(split.inner);
    for (std::size_t i = 0; i < to_size(split.outer) * inner; ++i) {
        const T* const line = x + i / inner * length * inner + i % inner;
        std::size_t best = 0;
        for (std::size_t next = 1; next < length; ++next)
            if (is_more_extreme<Reducer>(line[next * inner], line[best * inner])) best = next;
        positions[i] = static_cast<Index>(best);
    }
}

template <class Reducer, class T>
void locate_extremes(const T* x, Index* positions, const AxisSplit& split) {
    if constexpr (is_compact) return locate_compactly<Reducer>(x, positions, split);
    const Workspace<T> extremes(split.outer * split.inner);
    reduce_axis<Reducer>(x, extremes.data(), split);
    parallel_ranges(split.outer, split.length * split.inner, [&](Index begin, Index end) {
        simd_call<FirstHitKernel, T>(x, extremes.data(), positions, split, begin, end);
    });
}

} // namespace nabla::detail::NABLA_ISA
