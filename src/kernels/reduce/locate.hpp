// Where the extremes along the middle axis of a contiguous (outer, length, inner) array stand.
#pragma once

#include "row_sums.hpp"

namespace nabla::detail::NABLA_ISA {

template <class V>
NABLA_INLINE typename V::Mask hits(const V& values, const V& extreme) {
    return values == extreme || values.is_nan();
}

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
    template <class V, class T>
    NABLA_INLINE static Index in_run(const T* x, Index length, T extreme) {
        constexpr Index stretch = 4 * V::width;
        Index first = 0;
        // Only a row whose extreme is NaN holds any.
        const bool has_nan = Lane<T>(extreme).is_nan();
        for (; first + stretch < length; first += stretch) {
            const auto any_of_four = [&](const auto& test) NABLA_INLINE_LAMBDA {
                const auto hit = [&](int i) NABLA_INLINE_LAMBDA { return test(V::load(x + first + i * V::width)); };
                return V::any((hit(0) || hit(1)) || (hit(2) || hit(3)));
            };
            if (has_nan ? any_of_four([](const V& values) NABLA_INLINE_LAMBDA { return values.is_nan(); })
                        : any_of_four([&](const V& values) NABLA_INLINE_LAMBDA { return values == extreme; }))
                break;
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
        constexpr Index stretch = 1024, strip = V::width == 1 ? 16 : 512;
        const Index rows_at_once = split.inner <= V::width ? stretch : 8; // as many streams as a prefetcher follows
        alignas(V) T found[to_size(strip)];
        std::fill_n(positions, split.inner, 0);
        for (Index column = 0; column < split.inner; column += strip) {
            const Index width = std::min(strip, split.inner - column);
            for (Index first = (split.length - 1) / stretch * stretch; first >= 0; first -= stretch) {
                for (Index i = 0; i < width; i += V::width) V(-1).store(found + i);
                for (Index last = std::min(stretch, split.length - first) - 1; last >= 0; last -= rows_at_once)
                    for_vectors<V>(width, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                        const V extreme = span.load(extremes + column + i);
                        V offset = V::load(found + i), here = static_cast<int>(last);
                        const T* const top = x + first * split.inner + column + i;
                        for (Index row = last; row > std::max<Index>(last - rows_at_once, -1); --row, here = here - 1)
                            offset = V::select(hits(span.load(top + row * split.inner), extreme), here, offset);
                        offset.store(found + i);
                    });
                for (Index i = 0; i < width; ++i)
                    if (found[i] >= 0) positions[column + i] = first + static_cast<Index>(found[i]);
            }
        }
    }
};

/// Finds the extremes of short rows, and where they stand.
template <class Reducer>
struct ShortLocateKernel {
    template <class V, class T>
    NABLA_INLINE static void run(const T* x, Index* positions, Index rows, Index length) {
        const auto locate = [&](Index row, Index count, const V* columns) NABLA_INLINE_LAMBDA {
            V extreme = columns[0], offset = 0, here = static_cast<int>(length - 1);
            for (Index i = 1; i < length; ++i) extreme = Reducer::combine(extreme, columns[i]);
            for (Index i = length - 1; i >= 0; --i, here = here - 1)
                offset = V::select(hits(columns[i], extreme), here, offset);
            T found[to_size(V::width)];
            offset.store(found);
            for (Index i = 0; i < count; ++i) positions[row + i] = static_cast<Index>(found[i]);
        };
        for_rows_in_lanes<V, false, T>(x, nullptr, rows, length, locate);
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
    if constexpr (has_vectors && std::is_same_v<T, float>)
        if (split.inner == 1 && are_short_rows<T>(split.outer, split.length))
            return parallel_ranges(split.outer, split.length * 2, [&](Index begin, Index end) {
                vector_call<ShortLocateKernel<Reducer>, T>(x + begin * split.length, positions + begin, end - begin,
                                                           split.length);
            });
    const Workspace<T> extremes(split.outer * split.inner);
    reduce_axis<Reducer>(x, extremes.data(), split);
    parallel_ranges(split.outer, split.length * split.inner, [&](Index begin, Index end) {
        costly_call<FirstHitKernel, T>(x, extremes.data(), positions, split, begin, end);
    });
}

} // namespace nabla::detail::NABLA_ISA
