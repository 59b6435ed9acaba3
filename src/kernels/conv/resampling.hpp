// Resizes planes: result = down * plane * across', where `down` and `across` are sparse matrices.
//
// Multiplying by `down` adds up whole rows, which suits vectors. Multiplying by `across` does too, once a strip of rows
// has been transposed (lanes.hpp). Where that would move far more elements than are read, plain loops do better.
#pragma once

#include "lanes.hpp"

namespace nabla::detail::NABLA_ISA {

/// Only the entries that are not zero, row by row, so an infinity reaches only the results that depend on it.
template <class T>
struct SparseMatrix {
    struct Entry {
        std::int32_t column;
        T weight;
    };

    Index rows, columns;
    Workspace<Index> starts; ///< of each row in `entries`, and then where the last ends
    Workspace<Entry> entries;

    SparseMatrix(Index height, Index width, Index most_entries)
        : rows(height), columns(width), starts(height + 1), entries(most_entries) {}

    Index size() const { return starts[rows]; }
    const Entry* row(Index number) const { return entries.data() + starts[number]; }

    /// A counting sort by column.
    SparseMatrix transposed() const {
        SparseMatrix result(columns, rows, size());
        for (Index i = 0; i <= columns; ++i) result.starts[i] = 0;
        for (Index i = 0; i < size(); ++i) ++result.starts[entries[i].column];
        for (Index i = 0; i < columns; ++i) result.starts[i + 1] += result.starts[i];
        for (Index number = rows - 1; number >= 0; --number)
            for (const Entry* entry = row(number); entry != row(number + 1); ++entry)
                result.entries[--result.starts[entry->column]] = {static_cast<std::int32_t>(number), entry->weight};
        return result;
    }
};

/// Some rows of a sparse matrix, and the columns in which they have entries.
struct SparseBand {
    Index first_row, rows, first_column, columns;
};

/// Cuts a matrix into bands of `height` rows.
struct SparseBands {
    Index count, widest = 0;
    Workspace<SparseBand> all;

    template <class T>
    SparseBands(const SparseMatrix<T>& matrix, Index height) : count(divide_up(matrix.rows, height)), all(count) {
        for (Index i = 0, first = 0; i < count; ++i, first += height) {
            const Index rows = std::min(height, matrix.rows - first);
            Index low = matrix.columns - 1, high = 0;
            for (const auto* entry = matrix.row(first); entry != matrix.row(first + rows); ++entry) {
                low = std::min<Index>(low, entry->column);
                high = std::max<Index>(high, entry->column);
            }
            all[i] = {first, rows, std::min(low, high), high + 1 - std::min(low, high)};
            widest = std::max(widest, all[i].columns);
        }
    }
};

/// Multiplies a band by the rows of `length` elements that start at `from`, one for each of its columns. It does so for
/// several planes, which follow each other.
struct MultiplyBand {
    template <class V, class T>
    NABLA_INLINE static void run(const SparseMatrix<T>* matrix, const SparseBand* rows, const T* from, T* to,
                                 Index length, Index planes) {
        const SparseBand band = *rows;
        const auto* const entries = matrix->entries.data();
        const Index* const starts = &matrix->starts[band.first_row];
        // Two vectors at a time. The last step back to stay in the row, since partial stores are slow.
        const auto multiply = [&](auto span, Index last) NABLA_INLINE_LAMBDA {
            for (Index plane = 0; plane < planes; ++plane, from += matrix->columns * length) {
                for (Index row = 0; row < band.rows; ++row, to += length) {
                    const Index begin = starts[row], end = starts[row + 1];
                    for (Index i = 0; i < length; i += 2 * V::width) {
                        const Index left = std::min(i, last), right = std::min(i + V::width, last);
                        V sums[] = {V(0), V(0)};
                        const auto add = [&](Index entry, bool is_first) NABLA_INLINE_LAMBDA {
                            const T* const source = from + (entries[entry].column - band.first_column) * length;
                            const V weight = entries[entry].weight;
                            const V a = span.load(source + left), b = span.load(source + right);
                            sums[0] = is_first ? weight * a : V::fma(weight, a, sums[0]);
                            sums[1] = is_first ? weight * b : V::fma(weight, b, sums[1]);
                        };
                        if (begin < end) add(begin, true); // adding to 0 would lose the sign of -0
                        for (Index entry = begin + 1; entry < end; ++entry) add(entry, false);
                        span.store(to + left, sums[0]);
                        if (right != left) span.store(to + right, sums[1]);
                    }
                }
            }
        };
        if (length >= V::width) multiply(WholeSpan<V>{}, length - V::width);
        else multiply(PartialSpan<V>{length}, 0);
    }
};

template <class T>
void multiply_band(const SparseMatrix<T>& matrix, const SparseBand& band, const T* from, T* to, Index length,
                   Index planes) {
    if constexpr (std::is_same_v<T, float>) widest_call<MultiplyBand, T>(&matrix, &band, from, to, length, planes);
    else simd_call<MultiplyBand, T>(&matrix, &band, from, to, length, planes);
}

template <class T>
void resample_in_vectors(const T* input, T* output, Index planes, const SparseMatrix<T>& down,
                         const SparseMatrix<T>& across) {
    // The pass across costs more, so it goes where there are fewer rows. A task's rows between the passes stay in the
    // L2 cache, and with the four that they may share with the next task they fill a strip.
    constexpr Index strip = 32;
    const bool across_first = down.rows > down.columns, only_across = down.rows == 1 && down.columns == 1;
    const Index length = across_first ? across.rows : across.columns, lanes = vector_width<T>();
    const Index between = round_up(divide_up(8192, length), strip);
    const PixelBlocks blocks(planes, down.rows, 1, across_first ? (between - 4) * down.rows / down.columns : between);
    const PixelBlock most = blocks.largest();
    const SparseBands bands(down, most.rows), pieces(across, 64);
    const Index most_rows =
        (most.images - 1) * std::min(down.rows, down.columns) + (across_first ? bands.widest : most.rows);
    const Index most_lanes = std::min(strip, round_up(most_rows, lanes));

    const Team team(blocks.count(), most.size() * std::max(across.rows, across.columns));
    const TeamScratch scratch(team, sizeof(T), only_across ? 0 : most_rows * length, pieces.widest * most_lanes,
                              pieces.all[0].rows * most_lanes);
    team.run([&](Index task, int worker) {
        const auto pass_across = [&](const T* from, T* to, Index rows) {
            const UntypedPointer before = scratch(worker, 1), after = scratch(worker, 2);
            for (Index row = 0; row < rows; row += strip) {
                const Index count = std::min(strip, rows - row), pitch = round_up(count, lanes);
                for (Index i = 0; i < pieces.count; ++i) {
                    const SparseBand& piece = pieces.all[i];
                    gather_runs(from + row * across.columns + piece.first_column, count, across.columns, piece.columns,
                                before, pitch);
                    multiply_band(across, piece, before.as<T>(), after.as<T>(), pitch, 1);
                    scatter_runs(after, pitch, to + row * across.rows + piece.first_row, count, across.rows,
                                 piece.rows);
                }
            }
        };
        const PixelBlock block = blocks[task];
        const SparseBand& band = bands.all[block.top / most.rows];
        const T* const from = input + (block.image * down.columns + band.first_column) * across.columns;
        T* const to = output + (block.image * down.rows + block.top) * across.rows;
        T* const middle = scratch(worker, 0).as<T>();
        if (only_across) {
            pass_across(from, to, block.size());
        } else if (across_first) {
            pass_across(from, middle, (block.images - 1) * down.columns + band.columns);
            multiply_band(down, band, middle, to, length, block.images);
        } else {
            multiply_band(down, band, from, middle, length, block.images);
            pass_across(middle, to, block.size());
        }
    });
}

template <class T>
void resample_by_elements(const T* input, T* output, Index planes, const SparseMatrix<T>& down,
                          const SparseMatrix<T>& across) {
    parallel_ranges(planes * down.rows, 8 * across.size(), [&](Index begin, Index end) {
        for (Index line = begin; line < end; ++line) {
            const Index plane = line / down.rows, row = line % down.rows;
            T* const to = output + line * across.rows;
            if (down.row(row) == down.row(row + 1)) fill_with_zeros(to, across.rows);
            for (const auto* above = down.row(row); above != down.row(row + 1); ++above) {
                const T* const from = input + (plane * down.columns + above->column) * across.columns;
                const T weight = above->weight;
                const bool is_first = above == down.row(row);
                const auto* entry = across.row(0);
                for (Index i = 0; i < across.rows; ++i) {
                    const auto* const stop = across.row(i + 1);
                    T sum = 0;
                    if (entry != stop)
                        for (sum = entry->weight * from[entry->column]; ++entry != stop;)
                            sum += entry->weight * from[entry->column];
                    to[i] = is_first ? weight * sum : to[i] + weight * sum;
                }
            }
        }
    });
}

/// The planes are contiguous, and no extent is zero. A 1 x 1 matrix holds 1.
template <class T>
void resample_planes(const T* input, T* output, Index planes, const SparseMatrix<T>& down,
                     const SparseMatrix<T>& across) {
    if constexpr (has_vectors)
        if (uses_vectors<T>() && planes * std::min(down.rows, down.columns) >= 4 && across.columns <= 6 * across.size())
            return resample_in_vectors(input, output, planes, down, across);
    resample_by_elements(input, output, planes, down, across);
}

} // namespace nabla::detail::NABLA_ISA
