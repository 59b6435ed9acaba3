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

    /// Whether each row has two entries, as when a linear mode shrinks.
    bool has_pairs() const {
        for (Index i = 0; i <= rows; ++i)
            if (starts[i] != 2 * i) return false;
        return true;
    }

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
                        for (Index entry = begin; entry < end; ++entry) {
                            const T* const source = from + (entries[entry].column - band.first_column) * length;
                            const V weight = entries[entry].weight;
                            sums[0] = V::fma(weight, span.load(source + left), sums[0]);
                            sums[1] = V::fma(weight, span.load(source + right), sums[1]);
                        }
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

/// Adds the share of `Count` rows of a plane to one row of the result. Two at a time read `across` half as often.
template <int Count, class T, class Entry>
void add_resampled_rows(const T* plane, const Entry* rows, const SparseMatrix<T>& across, bool has_pairs, T* to,
                        bool is_first) {
    const T* const upper = plane + rows[0].column * across.columns;
    const T* const lower = plane + rows[Count - 1].column * across.columns;
    const T upper_weight = rows[0].weight, lower_weight = rows[Count - 1].weight;
    const auto term = [&](const Entry& entry) {
        const T value = upper_weight * upper[entry.column];
        return entry.weight * (Count == 1 ? value : value + lower_weight * lower[entry.column]);
    };
    const Entry* entry = across.row(0);
    if (has_pairs && is_first) {
        for (T* const end = to + across.rows; to != end; ++to, entry += 2) *to = term(entry[0]) + term(entry[1]);
        return;
    }
    for (Index i = 0; i < across.rows; ++i) {
        T sum = is_first ? 0 : to[i];
        const Entry* const end = across.row(i + 1);
        if (end == entry + 2) sum += term(entry[0]) + term(entry[1]); // most rows of a linear mode
        else
            for (; entry != end; ++entry) sum += term(*entry);
        entry = end;
        to[i] = sum;
    }
}

template <class T>
void resample_by_elements(const T* input, T* output, Index planes, const SparseMatrix<T>& down,
                          const SparseMatrix<T>& across) {
    const bool has_pairs = across.has_pairs();
    parallel_ranges(planes * down.rows, 8 * across.size(), [&](Index begin, Index end) {
        const T* plane = input + begin / down.rows * down.columns * across.columns;
        for (Index line = begin, row = begin % down.rows; line < end; ++line) {
            const auto *const first = down.row(row), *const last = down.row(row + 1);
            T* const to = output + line * across.rows;
            if (first == last) fill_with_zeros(to, across.rows);
            const auto* rows = first;
            for (; last - rows >= 2; rows += 2)
                add_resampled_rows<2>(plane, rows, across, has_pairs, to, rows == first);
            if (rows != last) add_resampled_rows<1>(plane, rows, across, has_pairs, to, rows == first);
            if (++row == down.rows) {
                row = 0;
                plane += down.columns * across.columns;
            }
        }
    });
}

/// The planes are contiguous, and no extent is zero. A 1 x 1 matrix holds 1.
template <class T>
void resample_planes(const T* input, T* output, Index planes, const SparseMatrix<T>& down,
                     const SparseMatrix<T>& across) {
    if constexpr (has_vectors) {
        // Transposing moves every column, also those that no entry reads.
        const bool reads_few = across.columns > (across.has_pairs() ? 2 : 6) * across.size();
        if (uses_vectors<T>() && planes * std::min(down.rows, down.columns) >= 4 && !reads_few)
            return resample_in_vectors(input, output, planes, down, across);
    }
    resample_by_elements(input, output, planes, down, across);
}

/// The same for images of shape (height, width, channels). A pixel is a run of elements, so nothing is transposed: the
/// pixels of an image are the rows that one matrix multiplies, the Kronecker product of the two.
template <class T>
void resample_pixels(const T* input, T* output, Index images, Index channels, const SparseMatrix<T>& down,
                     const SparseMatrix<T>& across) {
    SparseMatrix<T> both(down.rows * across.rows, down.columns * across.columns, down.size() * across.size());
    Index size = both.starts[0] = 0;
    for (Index row = 0, pixel = 0; row < down.rows; ++row)
        for (Index column = 0; column < across.rows; ++column, both.starts[++pixel] = size)
            for (const auto *y = down.row(row), *const y_end = down.row(row + 1); y != y_end; ++y)
                for (const auto *x = across.row(column), *const x_end = across.row(column + 1); x != x_end; ++x)
                    both.entries[size++] = {static_cast<std::int32_t>(y->column * across.columns + x->column),
                                            y->weight * x->weight};
    parallel_ranges(images * both.rows, channels * divide_up(size, 2 * both.rows), [&](Index begin, Index end) {
        while (begin < end) {
            const Index first = begin % both.rows, count = std::min(end - begin, both.rows - first);
            multiply_band(both, {first, count, 0, both.columns}, input + begin / both.rows * both.columns * channels,
                          output + begin * channels, channels, 1);
            begin += count;
        }
    });
}

/// The input element that each output along an axis copies.
struct Picks {
    Index inputs, outputs;
    Workspace<std::int32_t> sources;
};

/// The same where each output is a copy of one input, for elements or pixels of `size` bytes. `Size` is that too,
/// or 0 if it is not known to the compiler.
template <std::size_t Size>
void pick_from_planes(const char* input, char* output, Index planes, Index size, const Picks& down,
                      const Picks& across) {
    parallel_ranges(planes * down.outputs, (2 + size / 16) * across.outputs, [&](Index begin, Index end) {
        const std::size_t step = Size != 0 ? Size : to_size(size), count = to_size(across.outputs),
                          bytes = count * step;
        const std::int32_t* const sources = across.sources.data();
        const char* previous = nullptr;
        char* to = output + to_size(begin) * bytes;
        for (Index plane = begin / down.outputs, row = begin % down.outputs; begin < end; ++begin, to += bytes) {
            const char* const from = input + to_size((plane * down.inputs + down.sources[row]) * across.inputs) * step;
            if (std::exchange(previous, from) == from) {
                std::memcpy(to, to - bytes, bytes);
            } else {
                const auto copy = [&](std::size_t i) {
                    std::memcpy(to + i * step, from + static_cast<std::size_t>(sources[i]) * step, step);
                };
                std::size_t i = 0;
                for (; i + 4 <= count; i += 4) {
                    NABLA_UNROLL
                    for (std::size_t j = 0; j < 4; ++j) copy(i + j);
                }
                for (; i < count; ++i) copy(i);
            }
            if (++row == down.outputs) {
                row = 0;
                ++plane;
            }
        }
    });
}

} // namespace nabla::detail::NABLA_ISA
