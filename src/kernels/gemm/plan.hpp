// Decides how a matrix product is computed: by which kernel, with which operands packed, and in which tasks. Sizes and
// strides alone decide the order of every sum. The number of threads decides only how c is cut, which changes no bits.
#pragma once

#include "../../core/parallel.hpp"
#include "../../core/shape.hpp"
#include "gemv.hpp"
#include "pack.hpp"
#include "tile.hpp"
#include "tiny.hpp"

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
constexpr Index even_piece(Index count, Index most, Index unit) {
    return count <= most ? count : round_up(divide_up(count, divide_up(count, most)), unit);
}

template <class T>
class ProductPlan {
public:
    Index task_rows = 0, task_columns = 0, tasks = 1; ///< how c is cut
    Index part_depth = 0, most_parts = 1;             ///< how a deep product is cut, for `sum_in_parts`

    /// For `items` products like this one, whose c has contiguous rows. No extent is zero.
    NABLA_NOINLINE ProductPlan(const BlockProduct<T>& product, Index items) : tiling_(widest_call<GetTiling, T>()) {
        const Index rows = product.c.rows, columns = product.c.columns, depth = product.depth();
        if (MultiplyByTiny::suits(product)) {
            plan_tiny(product);
        } else if (product.a.column_stride == 1 && columns <= rows &&
                   suits_dots(columns, depth, tiling_.width * 3 / 4)) {
            plan_dots(product);
        } else if (product.b.row_stride == 1 && (product.b.column_stride != 1 || columns == 1) &&
                   suits_dots(rows, depth, std::max(4, tiling_.width * 3 / 2))) {
            plan_dots(product.transposed());
            turn();
        } else if (is_better_turned(product)) {
            plan_rows_or_tiles(product.transposed());
            turn();
        } else {
            plan_rows_or_tiles(product);
        }
        if (items == 1) cut_depth(rows, columns, depth);
        cut_into_tasks(rows, columns, depth, items);
    }

    /// What a block of c costs, in the unit of `work_per_task`.
    static constexpr Index work(Index rows, Index columns, Index depth) {
        return (rows * columns * (depth + 4) / 4 + (rows + columns) * depth) * Index{sizeof(T) / 4};
    }

    /// The elements of scratch memory that `run` needs.
    Index scratch() const { return b_scratch() + a_scratch() + c_scratch(); }

    /// The block of a product that one task computes.
    BlockProduct<T> task(const BlockProduct<T>& product, Index number) const {
        const Index across = divide_up(product.c.columns, task_columns);
        const Index row = number / across * task_rows, column = number % across * task_columns;
        return product.block(row, column, std::min(task_rows, product.c.rows - row),
                             std::min(task_columns, product.c.columns - column));
    }

    void run(const BlockProduct<T>& task, T* scratch) const {
        if (method_ == Method::tiny) multiply_by_tiny(task);
        else if (turned_) run_turned(task, scratch);
        else run_blocks(task, scratch);
    }

private:
    enum class Method { tiny, tiles, rows, dots };

    static bool is_small(const MatrixView<const T>& matrix) {
        return matrix.rows * std::abs(matrix.row_stride) <= small_operand_bytes / Index{sizeof(T)};
    }

    static bool is_large(const MatrixView<const T>& matrix) {
        return matrix.rows * matrix.columns > large_operand_bytes / Index{sizeof(T)};
    }

    /// Each dot product ends in a sum across lanes, which only a long one repays; and the more vectors, the fuller
    /// a tile would be.
    static bool suits_dots(Index vectors, Index depth, Index most_vectors) {
        return vectors == 1 ? depth > 1 : vectors <= most_vectors && depth >= 4 * vectors * std::max<Index>(vectors, 4);
    }

    /// Tiles have more sums in flight, and win unless they would be mostly empty or wait for memory.
    bool suits_rows(const BlockProduct<T>& product) const {
        const Index rows = product.c.rows, columns = product.c.columns;
        if (product.b.column_stride != 1) return false;
        if (rows == 1) return columns > tiling_.panel_width() && (!has_simd<T> || !is_small(product.b));
        return has_simd<T> && columns >= 32 * tiling_.width && rows <= (is_large(product.b) ? 16 : 3);
    }

    /// The other kernels need the rows of b contiguous. Instead of transposing an operand as it is packed, they can
    /// compute the transpose of c, and transpose that. This is whether that moves far fewer elements.
    bool is_better_turned(const BlockProduct<T>& product) const {
        const Index rows = product.c.rows, columns = product.c.columns, depth = product.depth();
        if (!has_simd<T> || product.accumulate || product.c.row_stride < columns) return false;
        const bool a_is_turned = product.a.row_stride == 1 && product.a.column_stride != 1;
        const bool b_is_turned = product.b.row_stride == 1 && product.b.column_stride != 1;
        const Index of_a = rows * depth, of_b = depth * columns, of_c = rows * columns;
        if (b_is_turned) return a_is_turned ? 2 * of_c <= of_a + of_b : 2 * (of_c + of_a) <= of_b;
        return a_is_turned && columns <= 2 * tiling_.rows && 4 * (of_b + of_c) <= of_a;
    }

    /// After a plan for the transposed product.
    void turn() {
        turned_ = true;
        std::swap(task_rows, task_columns);
    }

    void plan_tiny(const BlockProduct<T>& product) {
        method_ = Method::tiny;
        part_depth = depth_ = product.depth();
        task_rows = product.c.rows;
        task_columns = product.c.columns;
    }

    void plan_dots(const BlockProduct<T>& product) {
        method_ = Method::dots;
        pack_b_ = product.b.row_stride != 1;
        depth_ = even_piece(product.depth(), 256 * tiling_.width, 16);
        part_depth = blocks_per_part * depth_;
        task_rows = even_piece(product.c.rows, 1024, MultiplyDots::rows);
        task_columns = product.c.columns;
    }

    void plan_rows_or_tiles(const BlockProduct<T>& product) {
        if (suits_rows(product)) plan_rows(product);
        else plan_tiles(product);
    }

    void plan_rows(const BlockProduct<T>& product) {
        method_ = Method::rows;
        depth_ = std::min<Index>(product.depth(), 1024);
        part_depth = depth_; // this kernel adds to c every few rows, so a block is long enough
        task_rows = product.c.rows;
        task_columns = even_piece(product.c.columns, 16384 / Index{sizeof(T)}, tiling_.panel_width());
    }

    void plan_tiles(const BlockProduct<T>& product) {
        const MatrixView<const T> a = product.a, b = product.b;
        const bool few_rows = a.rows <= (is_large(b) ? 2 : 4) * tiling_.rows;
        const bool one_panel = b.columns <= tiling_.panel_width();
        const bool b_is_like_packed = one_panel && std::abs(b.row_stride) <= 2 * tiling_.panel_width();
        pack_b_ = b.column_stride != 1 || !(few_rows || b_is_like_packed || is_small(b));
        // A strip whose columns lie far apart takes a cache line for each, again for every panel.
        pack_a_ = tiling_.width > 1 && std::abs(a.column_stride) > 64 && !is_small(a.transposed());

        // With few rows the time goes into reading b, which is fastest along a few whole rows at once.
        const bool streams_b = !pack_b_ && !is_small(b) && std::abs(b.row_stride) > 8 * cache_line<T>;
        depth_ = even_piece(product.depth(), streams_b ? (is_large(b) ? 16 : 32) : tiling_.depth, 16);
        part_depth = blocks_per_part * depth_;
        const Index widest = streams_b ? 4096 / Index{sizeof(T)} : tiling_.block_width();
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
        if (turned_) std::swap(row_unit, column_unit);
        Index down = divide_up(rows, task_rows), across = divide_up(columns, task_columns);
        while (task_work() >= 2 * work_per_task && tasks * products < 4 * workers) {
            // A core may be slow or late, so long tasks are cut even when the shares are equal.
            if (tasks * products % workers == 0 && task_work() < 512 * work_per_task) return;
            // Tasks one above the other would each pack the same part of b.
            const bool prefers_columns = turned_ ? task_columns > 2 * task_rows : 2 * task_columns > task_rows;
            if (task_columns > column_unit && (prefers_columns || task_rows <= row_unit))
                task_columns = round_up(divide_up(columns, ++across), column_unit);
            else if (task_rows > row_unit) task_rows = round_up(divide_up(rows, ++down), row_unit);
            else return;
            count_tasks();
        }
    }

    /// Of a task as the kernels see it.
    Index kernel_rows() const { return turned_ ? task_columns : task_rows; }
    Index kernel_columns() const { return turned_ ? task_rows : task_columns; }

    /// A product narrower than a tile has a narrower panel.
    Index packed_panel_width() const {
        return kernel_columns() < tiling_.panel_width() ? round_up(kernel_columns(), tiling_.width)
                                                        : tiling_.panel_width();
    }

    Index a_scratch() const { return pack_a_ ? kernel_rows() * padded_stride<T>(depth_) : 0; }

    Index b_scratch() const {
        if (!pack_b_) return 0;
        if (method_ == Method::dots) return kernel_columns() * padded_stride<T>(depth_);
        return round_up(depth_ * round_up(std::min(kernel_columns(), block_columns_), packed_panel_width()),
                        cache_line<T>);
    }

    Index c_scratch() const {
        return turned_ && method_ != Method::dots ? kernel_rows() * padded_stride<T>(kernel_columns()) : 0;
    }

    NABLA_NOINLINE void run_turned(const BlockProduct<T>& task, T* scratch) const {
        BlockProduct<T> turned = task.transposed();
        if (!has_simd<T> || method_ == Method::dots) return run_blocks(turned, scratch);
        turned.c = {scratch, turned.c.rows, turned.c.columns, padded_stride<T>(kernel_columns()), 1};
        run_blocks(turned, scratch + c_scratch());
        copy_into_rows(turned.c.transposed().as_const(), task.c, tiling_.width);
    }

    NABLA_NOINLINE void run_blocks(const BlockProduct<T>& task, T* scratch) const {
        if (task.depth() <= depth_) return run_block(task, scratch);
        for (Index first = 0; first < task.depth(); first += depth_)
            run_block(task.terms(first, std::min(depth_, task.depth() - first)), scratch);
    }

    NABLA_NOINLINE void run_block(const BlockProduct<T>& block, T* scratch) const {
        if (method_ == Method::rows) simd_call<CombineRows, T>(&block);
        else if (method_ == Method::dots && pack_b_) run_packed_dots(block, scratch);
        else if (method_ == Method::dots) widest_call<MultiplyDots, T>(&block);
        else if (pack_a_ || pack_b_) run_packed_tiles(block, scratch);
        else multiply_tiles(block, not_packed);
    }

    void run_packed_dots(BlockProduct<T> block, T* scratch) const {
        block.b = pack(block.b.transposed(), padded_stride<T>(depth_), scratch).transposed();
        widest_call<MultiplyDots, T>(&std::as_const(block));
    }

    void run_packed_tiles(BlockProduct<T> task, T* scratch) const {
        if (pack_a_) task.a = pack(task.a, padded_stride<T>(depth_), scratch + b_scratch());
        for (Index column = 0; column < task.c.columns; column += block_columns_) {
            BlockProduct<T> block =
                task.block(0, column, task.c.rows, std::min(block_columns_, task.c.columns - column));
            if (pack_b_) block.b = pack(block.b, packed_panel_width(), scratch);
            multiply_tiles(block, pack_b_ ? tiling_.panel_width() * block.depth() : not_packed);
        }
    }

    Tiling tiling_;
    Index depth_ = 0, block_columns_ = 0; ///< of a block of b
    Method method_ = Method::tiles;
    bool turned_ = false; ///< the kernel computes the transpose of c, from the transposes of b and `a`
    bool pack_a_ = false, pack_b_ = false;
};

} // namespace nabla::detail::NABLA_ISA
