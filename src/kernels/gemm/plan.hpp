// Decides how a matrix product is computed: by which kernel, with which operands packed, and in which tasks. Sizes and
// strides alone decide the order of every sum. The number of threads decides only how c is cut, which changes no bits.
#pragma once

#include "../../core/parallel.hpp"
#include "../../core/shape.hpp"
#include "kernel_table.hpp"

namespace nabla::detail::NABLA_ISA {

/// A matrix of at most this many bytes stays in the L1 cache wherever it lies, so packing it gains nothing.
inline constexpr Index small_operand_bytes = 16 << 10;
/// A matrix of more bytes than this comes from beyond the L2 cache.
inline constexpr Index large_operand_bytes = 384 << 10;
/// A sum has at most this many blocks one after the other; a longer one is cut into parts.
inline constexpr Index blocks_per_part = 64;
/// Where each further task costs a partial sum, work is cut while there are fewer tasks than this and each has more
/// than `least_task_work`.
inline constexpr Index enough_tasks = 4;
inline constexpr Index least_task_work = 4 * work_per_task;

/// In the unit of `work_per_task`: multiplications go faster than a plain loop, but the operands must be read.
constexpr Index product_work(Index rows, Index columns, Index depth) {
    return rows * columns * depth / 16 + (rows + columns) * depth;
}

/// The length, a multiple of `unit`, that cuts `count` into the fewest even pieces of about `most` or less.
NABLA_NOINLINE inline Index even_piece(Index count, Index most, Index unit) {
    return count <= most ? count : round_up(divide_up(count, divide_up(count, most)), unit);
}

/// A few columns past the last whole panel would cost the tiles a whole vector. This is how many are better off in a
/// product of their own, for which the plan takes dot products. Those read `a` once more, so it must not be large. The
/// product of a matrix with its transpose has none, and so stays exactly symmetric.
inline Index stray_columns(const ProductKernels& kernels, const UntypedProduct& product) {
    const Tiling& tiling = kernels.tiles.tiling;
    const Index columns = product.c.columns, stray = columns & (tiling.panel_width() - 1);
    const Index of_a = product.a.rows * product.depth();
    const bool are_few = 4 * stray <= tiling.width && stray < columns && columns < 6 * tiling.panel_width();
    const bool are_long = product.a.rows >= 16 && product.depth() >= 16 * (stray + 1) && of_a >= 2048;
    const bool is_by_rows = product.a.column_stride == 1 && product.b.column_stride == 1;
    return are_few && are_long && is_by_rows && of_a * kernels.element_size <= large_operand_bytes ? stray : 0;
}

class ProductPlan {
public:
    Index task_rows = 0, task_columns = 0, tasks = 1; ///< how c is cut
    Index part_depth = 0, most_parts = 1;             ///< how a deep product is cut, for `sum_in_parts`
    Index scratch = 0;                                ///< the elements of memory that `run` needs

    /// For `items` products like this one, whose c has contiguous rows. No extent is zero.
    NABLA_NOINLINE ProductPlan(const ProductKernels& kernels, const UntypedProduct& product, Index items)
        : kernels_(kernels), tiling_(kernels.tiles.tiling) {
        const Index rows = product.c.rows, columns = product.c.columns, depth = product.depth();
        if (kernels.tiny && MultiplyByTiny::suits(product)) {
            method_ = Method::tiny;
        } else if (product.a.column_stride == 1 && columns <= rows &&
                   suits_dots(product.a, columns, tiling_.width * 3 / 4)) {
            method_ = Method::dots;
        } else if (product.b.row_stride == 1 && (product.b.column_stride != 1 || columns == 1) &&
                   suits_dots(product.b.transposed(), rows, std::max(4, tiling_.width * 3 / 2))) {
            method_ = Method::dots;
            transposed_ = true;
        } else {
            transposed_ = is_better_transposed(product);
        }
        if (transposed_) plan_blocks(product.b.transposed(), product.a.transposed());
        else plan_blocks(product.a, product.b);
        if (transposed_) std::swap(task_rows, task_columns);
        if (items == 1) cut_depth(rows, columns, depth);
        cut_into_tasks(rows, columns, depth, items);
        lay_out_scratch();
        is_one_call_ = method_ == Method::tiles && scratch == 0 && depth <= depth_;
    }

    /// What a block of c costs, in the unit of `work_per_task`.
    Index work(Index rows, Index columns, Index depth) const {
        return (rows * columns * (depth + 4) / 4 + (rows + columns) * depth) * (kernels_.element_size / 4);
    }

    /// The block of a product that one task computes.
    UntypedProduct task(const UntypedProduct& product, Index number) const {
        const Index across = divide_up(product.c.columns, task_columns);
        const Index row = number / across * task_rows, column = number % across * task_columns;
        return product.block(row, column, std::min(task_rows, product.c.rows - row),
                             std::min(task_columns, product.c.columns - column));
    }

    void run(const UntypedProduct& task, UntypedPointer memory) const {
        if (method_ == Method::tiny) kernels_.tiny(&task);
        else if (transposed_) run_transposed(task, memory);
        else if (is_one_call_) multiply_tiles(kernels_.tiles, task, not_packed);
        else run_blocks(task, memory);
    }

private:
    enum class Method { tiny, tiles, rows, dots };

    Index elements_in(Index bytes) const { return bytes / 64 * kernels_.cache_line; }
    Index padded(Index columns) const { return padded_stride(columns, kernels_.cache_line); }

    bool is_small(const MatrixView<const Untyped>& matrix) const {
        return matrix.rows * std::abs(matrix.row_stride) <= elements_in(small_operand_bytes);
    }

    /// With AVX-512, a tile uses all of each cache line of b that it reads.
    bool reads_whole_lines() const { return tiling_.width == kernels_.cache_line; }

    /// Its address may not decide anything, or the bits of a sum would depend on it.
    bool has_aligned_rows(const MatrixView<const Untyped>& matrix) const {
        return (matrix.row_stride & (kernels_.cache_line - 1)) == 0;
    }

    /// Up to how many rows of `a` tiles read b where it lies, since packing would cost more than it saves. What slows
    /// those of AVX-512 most is a vector that straddles two cache lines.
    Index most_rows_in_place(const MatrixView<const Untyped>& b) const {
        if (!reads_whole_lines()) return (is_large(b) ? 2 : 4) * tiling_.rows;
        if (has_aligned_rows(b)) return is_large(b) ? 128 : 256;
        if (b.rows * std::abs(b.row_stride) <= elements_in(32 << 10)) return 128;
        return (b.columns > elements_in(long_row_bytes) ? 6 : 3) * tiling_.rows;
    }

    bool is_large(const MatrixView<const Untyped>& matrix) const {
        return matrix.rows * matrix.columns > elements_in(large_operand_bytes);
    }

    /// Whether dot products beat tiles for this many vectors. Each ends in a sum across the lanes, which only a long
    /// one repays, and the more vectors there are, the fuller a tile would be.
    NABLA_NOINLINE bool suits_dots(const MatrixView<const Untyped>& matrix, Index vectors, Index most_vectors) const {
        if (!kernels_.dots) return false;
        const Index depth = matrix.columns;
        // Tiles would have to widen the matrix first, and to wait for memory meanwhile.
        if (matrix.data.is_narrow() && vectors <= std::min(4 * tiling_.width, 28) && depth >= 12 * vectors) return true;
        return vectors == 1 ? depth > 1 : vectors <= most_vectors && depth >= 4 * vectors * std::max<Index>(vectors, 4);
    }

    /// Streams cost more to set up than the other dot products of F32. They pay where the matrix comes from far away,
    /// unless those too read a page of their own for each row, and only once.
    bool suits_streams(const MatrixView<const Untyped>& matrix, Index vectors) const {
        return kernels_.stream_dots && matrix.rows >= 64 && matrix.columns >= 256 &&
               matrix.rows * matrix.columns > elements_in(1 << 20) && (vectors > 1 || matrix.columns < 1024);
    }

    /// Whether combining the rows of b beats tiles, which it does where they would be mostly empty or wait for memory.
    bool suits_rows(Index rows, const MatrixView<const Untyped>& b) const {
        if (!kernels_.combine_rows || b.column_stride != 1) return false;
        if (b.data.is_narrow())
            return rows <= (is_large(b) ? 3 : 1) && b.columns >= 8 * rows; // tiles would need it packed
        if (reads_whole_lines()) {
            // Tiles have the wider vectors, which count as long as b comes from a near cache and in whole lines.
            const bool is_near = has_aligned_rows(b) ? b.rows * b.columns <= elements_in(1 << 20)
                                                     : b.columns <= TileKernels::row_vectors * tiling_.width;
            if (rows > 1 || is_near) return false;
        }
        if (rows == 1) return b.columns > tiling_.panel_width() && (tiling_.width == 1 || !is_small(b));
        return tiling_.width > 1 && b.columns >= 32 * tiling_.width && rows <= (is_large(b) ? 16 : 3);
    }

    /// Tiles need the rows of b contiguous. Instead of transposing an operand as it is packed, they can compute the
    /// transpose of c, and transpose that. This is whether that moves far fewer elements.
    bool is_better_transposed(const UntypedProduct& product) const {
        const Index rows = product.c.rows, columns = product.c.columns, depth = product.depth();
        if (tiling_.width == 1 || product.accumulate || product.c.row_stride < columns) return false;
        const bool a_by_columns = product.a.row_stride == 1 && product.a.column_stride != 1;
        const bool b_by_columns = product.b.row_stride == 1 && product.b.column_stride != 1;
        const Index of_a = rows * depth, of_b = depth * columns, of_c = rows * columns;
        if (b_by_columns) return a_by_columns ? 2 * of_c <= of_a + of_b : 2 * (of_c + of_a) <= of_b;
        return a_by_columns && columns <= 2 * tiling_.rows && 4 * (of_b + of_c) <= of_a;
    }

    /// Sets the largest blocks that suit the caches, for the operands as the kernel will see them.
    NABLA_NOINLINE void plan_blocks(const MatrixView<const Untyped>& a, const MatrixView<const Untyped>& b) {
        task_rows = a.rows;
        task_columns = b.columns;
        depth_ = a.columns;
        if (method_ == Method::dots) {
            pack_b_ = b.row_stride != 1 || b.data.is_narrow();
            is_streamed_ = a.data.is_narrow() || suits_streams(a, b.columns);
            depth_ = even_piece(depth_, 256 * tiling_.width, 16);
            task_rows = even_piece(a.rows, 1024, MultiplyDots::rows);
        } else if (method_ == Method::tiles && suits_rows(a.rows, b)) {
            method_ = Method::rows;
            pack_a_ = a.data.is_narrow();
            is_streamed_ = b.data.is_narrow();
            depth_ = std::min<Index>(depth_, 1024);
            task_columns = even_piece(b.columns, elements_in(16384), tiling_.panel_width());
        } else if (method_ == Method::tiles) {
            plan_tiles(a, b);
        }
        // Combining rows adds to c every few terms, so one block already has as many additions as a part should.
        part_depth = method_ == Method::rows ? depth_ : blocks_per_part * depth_;
    }

    void plan_tiles(const MatrixView<const Untyped>& a, const MatrixView<const Untyped>& b) {
        const Index b_stride = std::abs(b.row_stride);
        const bool b_is_like_packed = b.columns <= tiling_.panel_width() && b_stride <= 2 * tiling_.panel_width();
        pack_b_ = b.column_stride != 1 || b.data.is_narrow() ||
                  !(a.rows <= most_rows_in_place(b) || b_is_like_packed || is_small(b));
        // A strip whose columns lie far apart takes a cache line for each, again for every panel.
        pack_a_ = tiling_.width > 1 && std::abs(a.column_stride) > 64 && !is_small(a.transposed());
        // Contiguous rows of 16-bit floats are widened just before their tiles, so few that they stay in the L1 cache.
        if (a.data.is_narrow() && a.column_stride == 1) strip_rows_ = 2 * tiling_.rows;
        else if (a.data.is_narrow()) pack_a_ = true;

        // A b that is not packed comes fastest along a few whole rows at once, which the hardware sees as streams.
        Index deepest = tiling_.depth;
        if (!pack_b_ && !is_small(b) && b_stride > 8 * kernels_.cache_line) {
            if (!reads_whole_lines()) deepest = is_large(b) ? 16 : 32;
            else if (is_large(b) && a.rows <= 2 * tiling_.rows) deepest = 32;
            else deepest = std::max<Index>(64, elements_in(256 << 10) / b_stride);
        }
        if (b.data.is_narrow() && b.column_stride == 1 && a.rows <= 64) deepest = 64; // and so does one that is widened
        // Longer rows are fetched and widened faster, and a b of few columns leaves room for them.
        else if (strip_rows_ > 0 && pack_b_)
            deepest = std::clamp<Index>(deepest * tiling_.block_width() / b.columns, deepest, 768);
        depth_ = even_piece(a.columns, deepest, 16);
        // A shallow block may be wider, so that c too is written in long rows.
        Index widest = tiling_.block_width();
        for (Index depth = 2 * depth_; depth <= tiling_.depth && widest < elements_in(4096); depth *= 2) widest *= 2;
        block_columns_ = even_piece(b.columns, widest, tiling_.panel_width());
        // Transposing `a` costs more than copying b, so a task uses it for several blocks of b. If there is little of b
        // to copy, fewer rows keep it in the L2 cache.
        task_rows = even_piece(a.rows, pack_a_ ? std::clamp<Index>(2 * b.columns, 256, 768) : 1024, tiling_.rows);
        task_columns = pack_a_ ? even_piece(b.columns, 8 * block_columns_, block_columns_) : block_columns_;
    }

    /// Where c is small, threads can only share the depth. The parts stay so deep that adding them up costs little.
    void cut_depth(Index rows, Index columns, Index depth) {
        const Index shortest = method_ == Method::rows ? 128 : std::max(2 * std::max(rows, columns), depth_);
        while (most_parts < 64 && depth >= 2 * most_parts * shortest && rows * columns * most_parts <= 1 << 14 &&
               work(rows, columns, depth) >= 16 * most_parts * work_per_task)
            most_parts *= 2;
        if (most_parts > 1) part_depth = std::min(part_depth, round_up(divide_up(depth, most_parts), 16));
    }

    /// The caches have set the largest task. This cuts further, until the threads have equal shares, or so many tasks
    /// that one more does not matter.
    void cut_into_tasks(Index rows, Index columns, Index depth, Index items) {
        const auto count_tasks = [&] { tasks = divide_up(rows, task_rows) * divide_up(columns, task_columns); };
        if (task_rows < rows || task_columns < columns) count_tasks();
        const auto task_work = [&] { return work(task_rows, task_columns, std::min(depth, part_depth)); };
        if (task_work() < 2 * work_per_task) return;
        const Index workers = Team::most_workers();
        if (workers == 1) return;
        const Index products = depth > part_depth ? std::min(most_parts, divide_up(depth, part_depth)) : items;
        Index row_unit = method_ == Method::dots ? MultiplyDots::rows : method_ == Method::rows ? rows : tiling_.rows;
        Index column_unit = method_ == Method::dots ? max_index : tiling_.panel_width();
        if (transposed_) std::swap(row_unit, column_unit);
        Index down = divide_up(rows, task_rows), across = divide_up(columns, task_columns);
        while (task_work() >= 2 * work_per_task && tasks * products < 4 * workers) {
            // A core may be slow or late, so long tasks are cut even when the shares are equal.
            if (tasks * products % workers == 0 && task_work() < 512 * work_per_task) return;
            // Tasks one above the other would each pack the same part of b, and those side by side that of `a`.
            const bool prefers_columns =
                transposed_ || pack_a_ ? task_columns > 2 * task_rows : 2 * task_columns > task_rows;
            if (task_columns > column_unit && (prefers_columns || task_rows <= row_unit))
                task_columns = round_up(divide_up(columns, ++across), column_unit);
            else if (task_rows > row_unit) task_rows = round_up(divide_up(rows, ++down), row_unit);
            else return;
            count_tasks();
        }
    }

    /// A task's scratch memory holds the packed b, then the packed `a`, then the transpose of c, as far as it has them.
    void lay_out_scratch() {
        const Index rows = transposed_ ? task_columns : task_rows, columns = transposed_ ? task_rows : task_columns;
        if (pack_b_ && method_ == Method::dots) {
            scratch = columns * padded(depth_);
        } else if (pack_b_) {
            // A product narrower than a tile has a narrower panel.
            packed_width_ = std::min(round_up(columns, tiling_.width), tiling_.panel_width());
            scratch =
                round_up(depth_ * round_up(std::min(columns, block_columns_), packed_width_), kernels_.cache_line);
        }
        packed_a_at_ = scratch;
        scratch += (pack_a_ ? rows : strip_rows_) * padded(depth_);
        transposed_c_at_ = scratch;
        if (transposed_ && method_ != Method::dots) scratch += rows * padded(columns);
    }

    NABLA_NOINLINE void run_transposed(const UntypedProduct& task, UntypedPointer memory) const {
        UntypedProduct transposed = task.transposed();
        if (method_ == Method::dots) return run_blocks(transposed, memory); // this kernel stores with any strides
        const Index rows = task.c.rows, columns = task.c.columns, stride = padded(rows);
        transposed.c = {memory + transposed_c_at_, columns, rows, stride, 1};
        run_blocks(transposed, memory);
        kernels_.transpose(transposed.c.data, stride, task.c);
    }

    NABLA_NOINLINE void run_blocks(const UntypedProduct& task, UntypedPointer memory) const {
        for (Index first = 0; first < task.depth(); first += depth_) {
            UntypedProduct block = task.terms(first, std::min(depth_, task.depth() - first));
            if (pack_a_) block.a = kernels_.pack(block.a, padded(depth_), memory + packed_a_at_);
            if (method_ == Method::tiles) {
                run_tiles(block, memory);
            } else if (method_ == Method::rows) {
                const Index left_over = is_streamed_ ? 0 : block.depth() % CombineRows::terms;
                multiply_tiles(kernels_.tiles, block.terms(0, left_over), not_packed);
                (is_streamed_ ? kernels_.stream_rows : kernels_.combine_rows)(&block);
            } else {
                if (pack_b_) block.b = kernels_.pack(block.b.transposed(), padded(depth_), memory).transposed();
                (is_streamed_ ? kernels_.stream_dots : kernels_.dots)(&block);
            }
        }
    }

    void run_tiles(const UntypedProduct& task, UntypedPointer memory) const {
        const Index rows = task.c.rows, panel_stride = pack_b_ ? tiling_.panel_width() * task.depth() : not_packed;
        for (Index column = 0; column < task.c.columns; column += block_columns_) {
            UntypedProduct block = task.block(0, column, rows, std::min(block_columns_, task.c.columns - column));
            if (pack_b_) block.b = kernels_.pack(block.b, packed_width_, memory);
            if (strip_rows_ == 0) multiply_tiles(kernels_.tiles, block, panel_stride);
            for (Index row = 0; strip_rows_ > 0 && row < rows; row += strip_rows_) {
                UntypedProduct strip = block.block(row, 0, std::min(strip_rows_, rows - row), block.c.columns);
                strip.a = kernels_.pack(strip.a, padded(depth_), memory + packed_a_at_);
                multiply_tiles(kernels_.tiles, strip, panel_stride);
            }
        }
    }

    const ProductKernels& kernels_;
    Tiling tiling_;
    Index depth_ = 0, block_columns_ = 0; ///< of a block of b
    Index packed_width_ = 0;              ///< of a panel of the packed b
    Index strip_rows_ = 0;                ///< of a narrow `a` that are widened at a time, if it is not packed whole
    Index packed_a_at_ = 0, transposed_c_at_ = 0; ///< in the scratch memory
    Method method_ = Method::tiles;
    bool transposed_ = false; ///< the kernel computes the transpose of c, from the transposes of b and `a`
    bool pack_a_ = false, pack_b_ = false;
    bool is_streamed_ = false; ///< rows and dots take the kernels of streamed.hpp
    bool is_one_call_ = false; ///< the tiles can take a whole task as it lies
};

} // namespace nabla::detail::NABLA_ISA
