// A short row leaves most of a vector idle, and folding the lanes costs more than the row itself. So several rows are
// transposed: each gets a lane, and is then treated as if it were a column.
#pragma once

#include "../simd/dispatch.hpp"

namespace nabla::detail::NABLA_ISA {

inline constexpr Index longest_short_row = 24;

/// Whether that pays. A kernel that rounds asks this of the whole array, so that equal rows give equal results.
template <class T>
NABLA_INLINE bool are_short_rows(Index rows, Index length) {
    return uses_vectors<T>() && rows >= 8 && length <= longest_short_row;
}

/// Calls `body(row, count, columns)` for `count` rows at a time. Lane i of `columns[j]` is element j of row `row + i`.
/// If `Writes`, what the body leaves in the columns goes to `y`, which must not overlap `x`.
template <class V, bool Writes, class T, class Body>
NABLA_INLINE void for_rows_in_lanes(const T* x, [[maybe_unused]] T* y, Index rows, Index length, const Body& body) {
    V columns[to_size(longest_short_row + V::width)], square[to_size(V::width)];
    T padded[to_size((longest_short_row + 1) * V::width)];
    const Index last_square = (length - 1) & -V::width;
    for (Index row = 0; row < rows; row += V::width) {
        // Whole vectors are moved, which reach into the rows that follow. Where none do, a padded copy stands in.
        const Index count = std::min<Index>(V::width, rows - row);
        const bool is_near_end = (rows - row - V::width) * length < V::width - 1;
        if (is_near_end)
            std::fill_n(std::copy_n(x + row * length, count * length, padded), (V::width - count) * length + V::width,
                        T{0});
        const T* const from = is_near_end ? padded : x + row * length;
        for (Index first = 0; first <= last_square; first += V::width) {
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i) square[i] = V::load(from + i * length + first);
            V::transpose(square);
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i) columns[first + i] = square[i];
        }
        body(row, count, columns);
        if constexpr (Writes) {
            // The ends of the rows go first, so that what spills into the next row is overwritten.
            T* const to = is_near_end ? padded : y + row * length;
            for (Index first = last_square; first >= 0; first -= V::width) {
                NABLA_UNROLL
                for (int i = 0; i < V::width; ++i) square[i] = columns[first + i];
                V::transpose(square);
                NABLA_UNROLL
                for (int i = 0; i < V::width; ++i) square[i].store(to + i * length + first);
            }
            if (is_near_end) std::copy_n(padded, count * length, y + row * length);
        }
    }
}

} // namespace nabla::detail::NABLA_ISA
