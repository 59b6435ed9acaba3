// Products whose b was packed ahead of time, as `compile` does with weights. Such a b usually comes from far away, and
// the tiles have only a few rows to repay that. So they fetch the next piece of b while they multiply by this one.
#pragma once

#include "plan.hpp"

namespace nabla::detail::NABLA_ISA {

/// Longer sums are better cut into parts, for threads and for accuracy.
constexpr Index most_packed_terms(const Tiling& tiling) { return 24 * Index{tiling.depth}; }

/// Cuts b into panels as wide as a tile, each with all of its rows. The last is filled up with zeros. The weights of a
/// convolution have a row for each channel and each of its `taps`, and these are sorted by tap; a product has one tap.
NABLA_LAZY void pack_whole(const ProductKernels& kernels, const MatrixView<const Untyped>& b, Index taps,
                           UntypedPointer to) {
    const Index width = kernels.tiles.tiling.panel_width(), rows = b.rows / taps;
    parallel_ranges(divide_up(b.columns, width), b.rows * width, [&](Index begin, Index end) {
        for (Index first = begin * width; first < end * width; first += width) {
            const UntypedPointer panel = to + first * b.rows;
            if (first + width > b.columns) fill_with_zeros(panel, b.rows * width);
            for (Index tap = 0; tap < taps; ++tap) {
                MatrixView<const Untyped> own = b.block(tap, first, rows, std::min(width, b.columns - first));
                own.row_stride *= taps;
                kernels.pack(own, width, panel + tap * rows * width);
            }
        }
    });
}

/// A product in F32 with one whole panel, whose rows follow each other. The rows of `a` are contiguous, and there is no
/// alpha and no row bias. As much memory as the panel takes is fetched from `upcoming` on.
class MultiplyPanel {
public:
    template <class V>
    NABLA_INLINE static void run(const UntypedProduct* product, const char* upcoming) {
        constexpr Tiling tiling = tiling_of<V>();
        constexpr int low = tiling.rows - 2;
        const Index rows = product->c.rows;
        // Few tiles wait for memory, and a core fetches most when it follows several streams.
        const Index tiles = divide_up(rows, tiling.rows), streams = tiles < 4 ? 4 : 1;
        const Index bytes = tiling.panel_width() * Index{sizeof(float)} / streams;
        const Index step = divide_up(bytes, tiles), apart = streams > 1 ? bytes * product->depth() : 0;
        for (Index row = 0; row < rows; upcoming = advanced(upcoming, step * product->depth())) {
            const Index left = rows - row;
            // The last two tiles share what would leave one of them half empty.
            if (left <= 2) row += multiply_tile<V, 2>(*product, row, upcoming, step, apart);
            else if (left <= low || (left > tiling.rows && left - low <= low))
                row += multiply_tile<V, low>(*product, row, upcoming, step, apart);
            else row += multiply_tile<V, tiling.rows>(*product, row, upcoming, step, apart);
        }
    }

private:
    /// The address need not exist.
    NABLA_INLINE static const char* advanced(const char* address, Index bytes) {
        return reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(address) + to_size(bytes));
    }

    /// Each term fetches `step` bytes of one stream, or of four that lie `apart`. The last row of c stands in for those
    /// that are missing. Returns `Rows`.
    template <class V, int Rows>
    NABLA_INLINE static Index multiply_tile(const UntypedProduct& product, Index row, const char* upcoming, Index step,
                                            Index apart) {
        constexpr int vectors = tiling_of<V>().vectors;
        constexpr Index width = vectors * V::width, lines = divide_up(width, cache_line<float>);
        const Index height = std::min<Index>(Rows, product.c.rows - row), depth = product.depth();
        const float *a[to_size(Rows)], *b = product.b.data.as<float>();
        float* c = &typed<float>(product.c)(row, 0);
        V sums[to_size(Rows * vectors)];
        NABLA_UNROLL
        for (int i = 0; i < Rows; ++i) {
            const Index own = std::min<Index>(i, height - 1);
            a[i] = opaque(&typed<const float>(product.a)(row + own, 0));
            NABLA_UNROLL
            for (int j = 0; j < vectors; ++j) sums[i * vectors + j] = V(0);
            NABLA_UNROLL
            for (int j = 0; j < lines; ++j) prefetch(c, own * product.c.row_stride + j * cache_line<float>);
        }
        const auto add_term = [&](Index k) NABLA_INLINE_LAMBDA {
            V b_row[to_size(vectors)];
            NABLA_UNROLL
            for (int j = 0; j < vectors; ++j) b_row[j] = in_register(V::load(b + j * V::width));
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) {
                split_loads<V, Rows, vectors>(i);
                const V factor(a[i][k]);
                NABLA_UNROLL
                for (int j = 0; j < vectors; ++j)
                    sums[i * vectors + j] = V::fma(factor, b_row[j], sums[i * vectors + j]);
            }
            b += width;
        };
        Index k = 0;
        // With 16 registers a term is so short that counting and fetching would show.
        constexpr int terms = V::registers == 16 && Rows > 2 ? 4 : 1;
        for (; k + terms <= depth; k += terms) {
            prefetch_far(upcoming, 0);
            if (apart > 0) {
                NABLA_UNROLL
                for (int j = 1; j < 4; ++j) prefetch_far(upcoming, j * apart);
            }
            upcoming = advanced(upcoming, terms * step);
            NABLA_UNROLL
            for (int i = 0; i < terms; ++i) add_term(k + i);
        }
        if constexpr (terms > 1)
            for (; k < depth; ++k) add_term(k);

        const float* const bias = product.column_bias.as<float>();
        NABLA_UNROLL
        for (int i = 0; i < Rows; ++i, c += product.c.row_stride) {
            const float* const start = product.accumulate ? c : bias;
            V* const own = sums + i * vectors;
            if (start) {
                NABLA_UNROLL
                for (int j = 0; j < vectors; ++j) own[j] = own[j] + V::load(start + j * V::width);
            }
            NABLA_UNROLL
            for (int j = 0; j < vectors; ++j) own[j].store(c + j * V::width);
            if (i + 1 == height) break;
        }
        return Rows;
    }
};

/// Computes some columns of c, starting at a panel of b. `next` is the panel that is likely to be needed afterwards.
NABLA_LAZY void multiply_packed_block(const ProductKernels& kernels, const UntypedProduct& task, UntypedPointer next) {
    const Index width = kernels.tiles.tiling.panel_width(), depth = task.depth(), columns = task.c.columns;
    const Index piece = even_piece(depth, kernels.tiles.tiling.depth, 16);
    for (Index first = 0; first < depth; first += piece) {
        const UntypedProduct terms = task.terms(first, std::min(piece, depth - first));
        for (Index column = 0; column < columns; column += width) {
            UntypedProduct panel = terms.block(0, column, task.c.rows, std::min(width, columns - column));
            panel.b.data = terms.b.data + column * depth;
            if constexpr (has_simd<float>) {
                if (panel.c.columns == width && kernels.element_size == sizeof(float) && uses_vectors<float>()) {
                    const UntypedPointer upcoming = column + width < columns ? panel.b.data + width * depth
                                                    : first + piece < depth  ? terms.b.data + piece * width
                                                                             : next;
                    widest_lanes_call<MultiplyPanel, float>(&std::as_const(panel), upcoming.as<const char>());
                    continue;
                }
            }
            multiply_tiles(kernels.tiles, panel, not_packed);
        }
    }
}

/// Of b only the address counts, which is that of `pack_whole` for panels as wide as a tile. The rows of `a` and of c
/// are contiguous, no extent is zero, and there is no alpha, row bias or `accumulate`. The order of a sum depends only
/// on its length.
NABLA_LAZY void multiply_packed(const ProductKernels& kernels, UntypedProduct product, const BlockEpilogue* epilogue) {
    const Tiling& tiling = kernels.tiles.tiling;
    const Index rows = product.c.rows, columns = product.c.columns, depth = product.depth();
    const Index width = tiling.panel_width();
    product.b = {product.b.data, depth, columns, width, 1};
    const Index tiles = divide_up(rows, tiling.rows), panels = divide_up(columns, width);
    // A task's piece of `a` and its block of c stay in the L2 cache.
    Index down = divide_up(rows, 144), across = divide_up(columns, 512);
    const auto work = [&] { return (rows / down + 4) * (columns / across) * depth / 16 * kernels.element_size; };
    // Threads get equal shares. Tasks one above the other would each fetch the same part of b, so rows are cut last.
    for (const Index workers = Team::most_workers(); workers > 1 && work() >= 2 * work_per_task;) {
        const bool are_equal = down * across % workers == 0 && work() < 512 * work_per_task;
        if (are_equal || down * across >= 4 * workers) break;
        const bool divides_evenly = panels % workers == 0 || panels >= 4 * workers;
        if (across < panels && (divides_evenly || tiles < 2 * (down + 1))) ++across;
        else if (tiles >= 2 * (down + 1)) ++down;
        else break;
    }
    const auto row_at = [&](Index i) { return std::min(rows, tiles * i / down * tiling.rows); };
    const auto column_at = [&](Index j) { return std::min(columns, panels * j / across * width); };
    Team(down * across, work()).run([&](Index number, int) {
        const Index i = number / across, j = number % across, row = row_at(i), column = column_at(j);
        UntypedProduct task = product.block(row, column, row_at(i + 1) - row, column_at(j + 1) - column);
        task.b.data = product.b.data + column * depth;
        multiply_packed_block(kernels, task, product.b.data + column_at((j + 1) % across) * depth);
        if (epilogue) (*epilogue)(task.c);
    });
}

} // namespace nabla::detail::NABLA_ISA
