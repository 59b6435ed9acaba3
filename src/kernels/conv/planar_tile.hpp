// The kernels of planar.hpp. A vector holds neighbouring pixels of a row, and a tile is a stack of such vectors.
#pragma once

#include "patches.hpp"

namespace nabla::detail::NABLA_ISA {

/// Taps of one column of a filter, each a stride below the one before. A vector of the image that one of them needs for
/// a row of a tile, the next needs for the row above, so it is loaded once for all of them.
struct TapRun {
    Index place;  ///< of the first tap, in the window
    Index weight; ///< and in the filter
    Index taps;   ///< 1, 2, 3, 5 or 7
};

/// The vectors of a tile.
inline constexpr int planar_rows = 8;

/// A copy of a rectangle of some planes, with the padding written out. With a stride of 2, each of its rows has the
/// even columns and then the odd ones.
struct PaddedWindow {
    Index height, width;      ///< of the planes
    Index spread_y, spread_x; ///< they are read as if their rows and columns were this far apart, with zeros between
    Index stride, rows, phase_size, pitch;

    NABLA_INLINE Index plane_size() const { return rows * pitch; }
};

/// Fills a window, except for the rows that are all zeros.
struct CopyWindow {
    template <class V, class T>
    NABLA_INLINE static void run(const PaddedWindow* pointer, const T* planes, Index count, Index top, Index left,
                                 T* copies) {
        const PaddedWindow window = *pointer;
        const Index width = window.width, step = window.spread_y * window.pitch;
        const Inside inside(-top, window.spread_y, window.height, window.rows);
        if (inside.size() == 0) return;
        planes += inside.begin * width;
        copies += (inside.begin * window.spread_y - top) * window.pitch;
        for (Index column = 0; column < window.phase_size; column += V::width) {
            const auto each_row = [&](const auto& copy) NABLA_INLINE_LAMBDA {
                for (Index plane = 0; plane < count; ++plane) {
                    const T* const from = planes + plane * window.height * width;
                    T* const to = copies + plane * window.plane_size() + column;
                    for (Index i = 0; i < inside.size(); ++i) copy(from + i * width, to + i * step);
                }
            };
            if (window.stride == 2) {
                const ClippedVector<V> low(left + 2 * column, width), high(left + 2 * column + V::width, width);
                each_row([&](const T* from, T* to) NABLA_INLINE_LAMBDA {
                    V evens = low.load(from), odds = high.load(from);
                    V::unzip(evens, odds);
                    evens.store(to);
                    odds.store(to + window.phase_size);
                });
            } else if (window.spread_x == 2) {
                const Index odd = (left + column) & 1;
                const ClippedVector<V> source((left + column + odd) / 2, width);
                each_row([&](const T* from, T* to) NABLA_INLINE_LAMBDA {
                    V evens = odd ? V(0) : source.load(from), odds = odd ? source.load(from) : V(0);
                    V::zip(evens, odds);
                    evens.store(to);
                });
            } else {
                const ClippedVector<V> source(left + column, width);
                each_row([&](const T* from, T* to) NABLA_INLINE_LAMBDA { source.load(from).store(to); });
            }
        }
    }
};

/// Calls `body(taps)` with the length of the run as a constant.
template <class Body>
NABLA_INLINE void with_taps_of(const TapRun& run, const Body& body) {
    if (run.taps == 3) body(std::integral_constant<int, 3>());
    else if (run.taps == 1) body(std::integral_constant<int, 1>());
    else if (run.taps == 2) body(std::integral_constant<int, 2>());
    else if (run.taps == 5) body(std::integral_constant<int, 5>());
    else body(std::integral_constant<int, 7>());
}

/// Calls `body(row, tap, pixels)` for each row of a tile and each of `Taps` taps, with the pixels that they meet in.
template <class V, int Taps, class T, class Body>
NABLA_INLINE void for_rows_and_taps(const T* window, Index row_step, const Body& body) {
    NABLA_UNROLL
    for (int i = 0; i < planar_rows + Taps - 1; ++i) {
        const V pixels = in_register(V::load(window));
        if (i + 2 < planar_rows + Taps) window = opaque(window + row_step);
        NABLA_UNROLL
        for (int tap = 0; tap < Taps; ++tap)
            if (i >= tap && i - tap < planar_rows) body(i - tap, tap, pixels);
    }
}

/// Where a tile starts in the window and in the output's block, and the lanes that lie in the output's rows.
struct PlanarTile {
    Index in, out, lanes;
};

/// One block of the output, in each of some planes that follow each other.
struct PlanarBlock {
    const PlanarTile* tiles;
    const TapRun* runs;
    Index tile_count, run_count;
    Index groups, filters;      ///< the planes are these filters of each of these groups
    Index size;                 ///< the block's pixels
    Index row_length, row_step; ///< from one row of a tile to the next, in the output and in the window
    Index plane_step, window_step, group_step, filter_step, tap_step; ///< the last three are in the weights
    const float* next_input;                                          ///< memory fetches this while the tiles work,
    Index next_lines;                                                 ///< so many cache lines for each

    /// Calls `body(plane, place in the window, place in the weights, tile)`.
    template <class Body>
    NABLA_INLINE void for_tiles(const Body& body) const {
        constexpr Index line = cache_line<float>;
        for (Index group = 0, plane = 0, ahead = 0; group < groups; ++group)
            for (Index filter = 0; filter < filters; ++filter, ++plane)
                for (const PlanarTile* tile = tiles; tile < tiles + tile_count; ++tile) {
                    for (const Index end = ahead + next_lines * line; ahead < end; ahead += 2 * line) {
                        prefetch(next_input, ahead);
                        prefetch(next_input, ahead + line);
                    }
                    body(plane, group * window_step + tile->in, group * group_step + filter * filter_step, *tile);
                }
    }
};

/// Stores are whole vectors wherever what they spoil is written later: the tiles of a band go from right to left, and
/// bands and planes in order.
struct ConvolvePlanes {
    template <class V, class T>
    NABLA_INLINE static void run(const PlanarBlock* block, const T* window, const T* weights, const T* bias,
                                 T* output) {
        const Index last = block->size == block->plane_step ? block->groups * block->filters - 1 : 0;
        block->for_tiles([&](Index plane, Index in, Index filter, const PlanarTile& tile) NABLA_INLINE_LAMBDA {
            V sums[planar_rows];
            const V start = bias ? bias[plane] : 0;
            NABLA_UNROLL
            for (int i = 0; i < planar_rows; ++i) sums[i] = start;
            add_products(*block, window + in, weights + filter, sums);

            const Index room = (std::max<Index>(last - plane, 0) + 1) * block->size - tile.out,
                        step = block->row_length;
            T* to = output + plane * block->plane_step + tile.out;
            if ((planar_rows - 1) * step + V::width <= room) {
                NABLA_UNROLL
                for (int i = 0; i < planar_rows; ++i) sums[i].store(to = opaque(to + (i > 0 ? step : 0)));
                return;
            }
            T rows[planar_rows][to_size(V::width)];
            NABLA_UNROLL
            for (int i = 0; i < planar_rows; ++i) sums[i].store(rows[i]);
            for (Index i = 0; i < planar_rows && i * step < room; ++i)
                AnySpan<V>{room - i * step}.store(to + i * step, V::load(rows[i]));
        });
    }

private:
    template <class V, class T>
    NABLA_INLINE static void add_products(const PlanarBlock& block, const T* window, const T* weights, V* sums) {
        const Index tap_step = block.tap_step, row_step = block.row_step;
        for (const TapRun *run = block.runs, *const end = run + block.run_count; run < end; ++run) {
            with_taps_of(*run, [&](auto count) NABLA_INLINE_LAMBDA {
                constexpr int taps = decltype(count)::value;
                const T* const first = opaque(weights + run->weight);
                V factors[to_size(taps)];
                NABLA_UNROLL
                for (int tap = 0; tap < taps; ++tap) factors[tap] = first[tap * tap_step];
                for_rows_and_taps<V, taps>(window + run->place, row_step,
                                           [&](int row, int tap, const V& pixels) NABLA_INLINE_LAMBDA {
                                               sums[row] = V::fma(factors[tap], pixels, sums[row]);
                                           });
            });
        }
    }
};

/// Adds to the gradient of the weights, which has a vector for each. Lanes and rows past the end of upstream count as
/// zeros, so an infinite pixel may make NaN of weights that it never meets.
struct CorrelatePlanes {
    template <class V, class T>
    NABLA_INLINE static void run(const PlanarBlock* block, const T* window, const T* upstream, T* totals) {
        block->for_tiles([&](Index plane, Index in, Index filter, const PlanarTile& tile) NABLA_INLINE_LAMBDA {
            const T* const from = upstream + plane * block->plane_step;
            const Index step = block->row_length, size = block->size, lanes = tile.lanes;
            V factors[planar_rows];
            Index at = tile.out;
            NABLA_UNROLL
            for (int i = 0; i < planar_rows; ++i) {
                prefetch(from, at + block->plane_step);
                if (at <= size - lanes) factors[i] = V::load(from + at, lanes);
                else factors[i] = at < size ? V::load(from + at, size - at) : V(0);
                at = opaque(at + step);
            }
            add_products(*block, window + in, factors, totals + filter * V::width);
        });
    }

private:
    template <class V, class T>
    NABLA_INLINE static void add_products(const PlanarBlock& block, const T* window, const V* factors, T* totals) {
        const Index tap_step = block.tap_step * V::width, row_step = block.row_step;
        for (const TapRun *run = block.runs, *const end = run + block.run_count; run < end; ++run) {
            with_taps_of(*run, [&](auto count) NABLA_INLINE_LAMBDA {
                constexpr int taps = decltype(count)::value;
                T* const first = opaque(totals + run->weight * V::width);
                V sums[to_size(taps)];
                NABLA_UNROLL
                for (int tap = 0; tap < taps; ++tap) sums[tap] = V(0);
                for_rows_and_taps<V, taps>(window + run->place, row_step,
                                           [&](int row, int tap, const V& pixels) NABLA_INLINE_LAMBDA {
                                               sums[tap] = V::fma(factors[row], pixels, sums[tap]);
                                           });
                NABLA_UNROLL
                for (int tap = 0; tap < taps; ++tap)
                    (V::load(first + tap * tap_step) + sums[tap]).store(first + tap * tap_step);
            });
        }
    }
};

/// Sums across each of `count` vectors. They are read in whole squares.
struct SumLanes {
    template <class V, class T>
    NABLA_INLINE static void run(const T* vectors, Index count, T* sums) {
        for_vectors_compactly<V>(count, [&](Index first, auto span) NABLA_INLINE_LAMBDA {
            V square[V::width];
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i) square[i] = V::load(vectors + (first + i) * V::width);
            span.store(sums + first, V::sums(square));
        });
    }
};

} // namespace nabla::detail::NABLA_ISA
