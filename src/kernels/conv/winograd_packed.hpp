// Winograd's products for 3x3 filters in F32 that were packed ahead of time, where each weight meets only a few tiles.
//
// Such products wait for memory. Filters that are transformed in advance would be 16 numbers to fetch for 9, and those
// that are transformed on the way pass through the L2 cache once more. So these are packed with only their columns
// transformed, which makes 12 numbers, and each row of 3 becomes one of 4 in registers.
#pragma once

#include "winograd_stage.hpp"

namespace nabla::detail::NABLA_ISA {

/// The weights lie as (row of points, strip of filters, channel, 3, filter). The filters are whole strips.
struct PackedFilters {
    static constexpr Index side = PointMatrices::side, strip = 2 * cache_line<float>;

    float* data;
    Index filters, channels;

    Index strips() const { return divide_up(filters, strip); }
    Index size() const { return side * strips() * channels * 3 * strip; }
    float* at(Index row, Index filter, Index channel) const {
        return data + ((row * strips() + filter / strip) * channels + channel) * 3 * strip;
    }
};

/// The middle tap of each row is halved already. Every number comes out as `FilterTransform` would round it.
NABLA_LAZY void pack_filters(const float* weights, const PackedFilters& to) {
    constexpr Index strip = PackedFilters::strip, side = PackedFilters::side;
    parallel_ranges(to.strips(), to.channels * 9 * strip, [&](Index begin, Index end) {
        const Index row_size = to.size() / side;
        for (Index first = begin * strip; first < end * strip; first += strip) {
            for (Index channel = 0; channel < to.channels; ++channel) {
                float* const place = to.at(0, first, channel);
                for (Index i = 0; i < strip; ++i) {
                    const float* const g = weights + ((first + i) * to.channels + channel) * 9;
                    for (Index column = 0; column < 3; ++column) {
                        const float ends = 0.5F * (g[column] + g[6 + column]), middle = 0.5F * g[3 + column];
                        const float rows[] = {g[column], ends + middle, ends - middle, g[6 + column]};
                        for (Index row = 0; row < side; ++row)
                            place[row * row_size + column * strip + i] = column == 1 ? 0.5F * rows[row] : rows[row];
                    }
                }
            }
        }
    });
}

/// c = a b, or c += a b, at one row of points and for one strip of filters. The matrices start at that place.
struct PointRow {
    PointMatrices a, c;
    const float *b, *upcoming; ///< of the latter, as much is fetched as b has
    Index rows, depth;
    bool accumulate;
};

/// A tile is two points by two vectors, so that each element of `a` serves twice. This needs 32 registers.
class MultiplyPointRow {
public:
    template <class V>
    NABLA_INLINE static void run(const PointRow* work) {
        if constexpr (V::width == line) {
            multiply_pair<V, true>(*work);
            multiply_pair<V, false>(*work);
        }
    }

private:
    static constexpr Index line = cache_line<float>, strip = PackedFilters::strip, streams = 4;

    /// The two inner points of the row, or the two outer ones.
    template <class V, bool Inner>
    NABLA_INLINE static void multiply_pair(const PointRow& work) {
        constexpr int most = MultiplyPoints::wide_rows;
        const Index step = std::min(divide_up(3 * strip / 2, divide_up(work.rows, most)), line);
        Index ahead = Inner ? 0 : work.depth * 3 * strip / 2 / streams;
        for (Index row = 0; row < work.rows; ahead += step * work.depth / streams) {
            if ((work.rows - row) % most == 0) row += multiply_tile<V, Inner, most>(work, row, ahead, step);
            else row += multiply_tile<V, Inner, most - 1>(work, row, ahead, step);
        }
    }

    /// Each term fetches `step` more elements, from one stream after the other: a core gets most from several. Returns
    /// `Rows`.
    template <class V, bool Inner, int Rows>
    NABLA_INLINE static Index multiply_tile(const PointRow& work, Index row, Index ahead, Index step) {
        constexpr Index points[] = {Inner ? 1 : 0, Inner ? 2 : 3};
        const Index size = work.depth * 3 * strip;
        V sums[2][to_size(2 * Rows)];
        NABLA_UNROLL
        for (int i = 0; i < 2 * Rows; ++i) sums[0][i] = sums[1][i] = V(0);
        const float *panel = work.a.data.as<float>() + row * line, *b = work.b, *const upcoming = work.upcoming;
        for (Index left = work.depth; left > 0; left -= line, panel += work.a.panel) {
            const float* a[] = {panel + points[0] * work.a.stride, panel + points[1] * work.a.stride};
            const float* const end = a[0] + std::min(left, line);
            do {
                prefetch_far(upcoming, ahead);
                ahead += size / streams;
                if (ahead >= size) ahead -= size - step;
                V weights[2][2];
                NABLA_UNROLL
                for (int j = 0; j < 2; ++j) {
                    const V first = V::load(b + j * line), last = V::load(b + 2 * strip + j * line);
                    const V middle = V::load(b + strip + j * line), ends = V(0.5F) * (first + last);
                    weights[0][j] = in_register(Inner ? ends + middle : first);
                    weights[1][j] = in_register(Inner ? ends - middle : last);
                }
                NABLA_UNROLL
                for (int point = 0; point < 2; ++point) {
                    NABLA_UNROLL
                    for (int i = 0; i < 2 * Rows; ++i)
                        sums[point][i] = V::fma(V(a[point][i / 2 * line]), weights[point][i % 2], sums[point][i]);
                    ++a[point];
                }
                b += 3 * strip;
            } while (a[0] < end);
        }
        NABLA_UNROLL
        for (int point = 0; point < 2; ++point) {
            float* const c = opaque(work.c.data.as<float>() + points[point] * work.c.stride + row * line);
            const auto place = [&, panel = work.c.panel](int i)
                                   NABLA_INLINE_LAMBDA { return c + i % 2 * panel + i / 2 * line; };
            if (opaque(work.accumulate)) {
                NABLA_UNROLL
                for (int i = 0; i < 2 * Rows; ++i) sums[point][i] = sums[point][i] + V::load(place(i));
            }
            NABLA_UNROLL
            for (int i = 0; i < 2 * Rows; ++i) sums[point][i].store(place(i));
        }
        return Rows;
    }
};

/// Fills `share.out`. The pieces of the weights are taken in such an order that `a` and c stay in the L1 cache.
NABLA_LAZY void multiply_packed_filters(const PackedFilters& weights, const FilterShare& share) {
    constexpr Index side = PointMatrices::side, line = cache_line<float>, strip = PackedFilters::strip;
    const Index chunk = share.in.columns, first = share.filters.first;
    for (Index row = 0; row < side; ++row) {
        for (Index channel = 0; channel < weights.channels; channel += chunk) {
            PointRow work{share.in.at(share.in.data + row * side * share.in.stride, channel / chunk),
                          share.out,
                          nullptr,
                          nullptr,
                          share.tiles,
                          std::min(chunk, weights.channels - channel),
                          channel > 0};
            for (Index j = 0; j < share.filters.count; j += strip) {
                work.c.data = share.out.data + (row * side * share.out.stride + j / line * share.out.panel);
                work.b = weights.at(row, first + j, channel);
                work.upcoming = j + strip < share.filters.count      ? weights.at(row, first + j + strip, channel)
                                : channel + chunk < weights.channels ? weights.at(row, first, channel + chunk)
                                : row + 1 < side                     ? weights.at(row + 1, first, 0)
                                                                     : weights.at(0, first + j + strip, 0);
                if constexpr (has_simd<float>) widest_lanes_call<MultiplyPointRow, float>(&std::as_const(work));
            }
        }
    }
}

} // namespace nabla::detail::NABLA_ISA
