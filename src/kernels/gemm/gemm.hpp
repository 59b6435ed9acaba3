// Matrix products, single and in batches. plan.hpp decides how; this file hands out the tasks.
#pragma once

#include "../../core/shape.hpp"
#include "compact.hpp"
#include "partial_sums.hpp"
#include "plan.hpp"

namespace nabla::detail::NABLA_ISA {

/// For `gemm`. `a` and b have any strides; c has a unit stride along its rows or its columns, overlaps neither, and is
/// not read unless `accumulate` is set.
template <class T>
using Product = BlockProduct<T>;

/// Products of one shape, whose c matrices follow each other; or, with `parts`, the parts of one deep product.
struct ProductBatch {
    UntypedProduct first;
    Index items = 1;
    int rank = 0;
    const Index *extents = nullptr, *a_strides = nullptr, *b_strides = nullptr;
    const PartialSums* parts = nullptr;
    const BlockEpilogue* epilogue = nullptr; ///< only for products that have terms

    NABLA_NOINLINE UntypedProduct operator[](Index item) const {
        if (parts) {
            UntypedProduct part = first.terms(parts->first_term(item), parts->terms(item));
            part.c = parts->sum(item);
            part.accumulate = first.accumulate && parts->first_term(item) == 0;
            return part;
        }
        UntypedProduct product = first;
        product.c.data += item * first.c.rows * first.c.columns;
        for (int axis = rank - 1; axis >= 0; --axis) {
            const Index position = axis > 0 ? item % extents[axis] : item;
            product.a.data += position * a_strides[axis];
            product.b.data += position * b_strides[axis];
            if (axis > 0) item /= extents[axis];
        }
        return product;
    }

    /// How many items, from this one on, `advance` can reach.
    Index items_in_line(Index item) const { return rank == 0 ? 1 : extents[rank - 1] - item % extents[rank - 1]; }

    /// To the next item along the last axis, for far less than `operator[]` costs.
    void advance(UntypedProduct& product) const {
        product.a.data += a_strides[rank - 1];
        product.b.data += b_strides[rank - 1];
        product.c.data += first.c.rows * first.c.columns;
    }

    /// Items that share b, and whose rows continue each other, become one taller product.
    NABLA_NOINLINE void join_items() {
        for (; items > 0 && rank > 0; --rank) {
            const Index extent = extents[rank - 1], a_stride = a_strides[rank - 1];
            if (extent == 1) continue;
            if (b_strides[rank - 1] != 0 || first.c.column_stride != 1) break;
            if (first.a.rows == 1) first.a.row_stride = a_stride;
            if (a_stride != first.a.rows * first.a.row_stride) break;
            first.c.row_stride = first.c.columns;
            first.a.rows = first.c.rows *= extent;
            items /= extent;
        }
    }

    /// Transposes the products if that gives c contiguous rows, or makes a row of a lone column.
    void orient() {
        const MatrixView<Untyped>& c = first.c;
        if (c.columns == 1 ? c.rows > 1 && c.row_stride == 1 : c.column_stride != 1) {
            first = first.transposed();
            std::swap(a_strides, b_strides);
        }
        if (c.columns == 1) first.b.column_stride = first.c.column_stride = 1;
    }
};

NABLA_LAZY NABLA_NOINLINE void run_products(const ProductPlan& plan, const ProductBatch& batch) {
    const Index depth = std::min(batch.first.depth(), plan.part_depth);
    const Index work = plan.work(plan.task_rows, plan.task_columns, depth) + 256;
    // A unit is one task of one product. Small ones go to the team in runs.
    const Index units = batch.items * plan.tasks, run_length = divide_up(work_per_task, work);
    const Team team(divide_up(units, run_length), work * run_length);
    const UntypedWorkspace scratch(team.size() * plan.scratch, batch.first.c.data.element_size());
    team.run([&](Index run, int worker) {
        const UntypedPointer own = scratch.data() + worker * plan.scratch;
        const Index end = std::min(units, (run + 1) * run_length);
        for (Index unit = run * run_length; unit < end;) {
            UntypedProduct task =
                plan.tasks == 1 ? batch[unit] : plan.task(batch[unit / plan.tasks], unit % plan.tasks);
            const Index last = std::min(end, unit + (plan.tasks == 1 ? batch.items_in_line(unit) : 1));
            while (true) {
                plan.run(task, own);
                if (batch.epilogue) (*batch.epilogue)(task.c);
                if (++unit == last) break;
                batch.advance(task);
            }
        }
    });
}

NABLA_LAZY NABLA_NOINLINE void multiply_batch(const ProductKernels& kernels, ProductBatch& batch) {
    UntypedProduct& first = batch.first;
    if (batch.items == 0 || first.c.rows == 0 || first.c.columns == 0) return;
    batch.orient();
    if (first.depth() == 0) {
        // The operands may be null, so c stands in for them, unread. Alpha has nothing to scale.
        first.a = first.b = {first.c.data, 0, 0, 0, 0};
        first.alpha = 0;
        for (Index item = 0; item < batch.items; ++item, first.c.data += first.c.rows * first.c.columns)
            multiply_tiles(kernels.tiles, first, not_packed);
        return;
    }
    if (const Index stray = batch.items == 1 ? stray_columns(kernels, first) : 0) {
        first.b.columns = first.c.columns -= stray;
        ProductBatch last{first.block(0, first.c.columns, first.c.rows, stray)};
        last.epilogue = batch.epilogue;
        multiply_batch(kernels, last);
    }
    const ProductPlan plan(kernels, first, batch.items);
    if (first.depth() > plan.part_depth) {
        for (Index item = 0; item < batch.items; ++item) {
            ProductBatch deep{batch[item]};
            sum_in_parts(0, first.depth(), plan.part_depth, plan.most_parts, deep.first.c,
                         [&](const PartialSums& parts) {
                             deep.items = parts.count;
                             deep.parts = &parts;
                             run_products(plan, deep);
                         });
            if (batch.epilogue) (*batch.epilogue)(deep.first.c);
        }
    } else if (batch.items * plan.tasks > 1 || batch.epilogue) {
        run_products(plan, batch);
    } else {
        plan.run(first, UntypedWorkspace(plan.scratch, kernels.element_size).data());
    }
}

/// For a small b whose rows are not contiguous.
NABLA_LAZY void pack_and_multiply(const ProductKernels& kernels, UntypedProduct& product) {
    const Index lanes = kernels.tiles.tiling.width, stride = (product.b.columns + lanes - 1) & -lanes;
    const UntypedWorkspace rows(product.depth() * stride, kernels.element_size);
    product.b = kernels.pack(product.b, stride, rows.data());
    multiply_tiles(kernels.tiles, product, not_packed);
}

/// Planning would cost a small product more than it could save, so that goes straight to a kernel.
NABLA_LAZY NABLA_NOINLINE void multiply_single(const ProductKernels& kernels, const UntypedProduct& product) {
    const MatrixView<const Untyped>&a = product.a, &b = product.b;
    const Index rows = a.rows, depth = a.columns, columns = b.columns;
    const auto is_at_most = [](Index extent, Index most) { return extent > 0 && extent <= most; };
    bool packs = false;
    if (product.c.column_stride == 1 && rows <= 128 && is_at_most(depth, 256) && is_at_most(columns, 256) &&
        !has_narrow_factor(product)) {
        // Long sums for a few columns are better off as dot products, which the plan knows about.
        const bool is_small =
            columns >= (depth <= 64 ? 2 : 16) && std::max<Index>(rows, 64) * depth * columns <= 64 * 64 * 64;
        if (is_small && b.column_stride == 1) return multiply_tiles(kernels.tiles, product, not_packed);
        if (kernels.dots && a.column_stride == 1 && b.row_stride == 1) {
            if (columns == 1) return kernels.dots(&product);
            if (rows == 1) {
                const UntypedProduct transposed = product.transposed();
                return kernels.dots(&transposed);
            }
            packs = is_small && std::min(rows, columns) >= 8;
        }
    }
    ProductBatch single{product};
    if (packs) pack_and_multiply(kernels, single.first);
    else multiply_batch(kernels, single);
}

/// The kernel for tiny products has AVX2 at most. Where that needs two passes, tiles of AVX-512 need one.
template <class T>
NABLA_INLINE bool fits_one_wide_vector([[maybe_unused]] const UntypedProduct& tiny) {
#ifdef NABLA_DISPATCH_WIDE
    if constexpr (std::is_same_v<T, double>)
        return tiny.c.columns > 4 && tiny.c.rows > 4 && tiny.c.rows <= 64 && tiny.b.column_stride == 1 &&
               cpu_vector_bits() == 512;
#endif
    return false;
}

/// Finds the kernels for T. A tiny product takes so few cycles that it would notice even that, and skips the table.
/// With F32, `a` and b may be narrow.
template <class T>
NABLA_NOINLINE void multiply_as(const UntypedProduct& product) {
    if constexpr (has_simd<T>) {
        const bool has_few_rows = product.c.rows > 0 && product.c.rows <= 128 && product.c.column_stride == 1;
        if (has_few_rows && MultiplyByTiny::suits(product) && uses_vectors<T>() && !fits_one_wide_vector<T>(product))
            return vector_call<MultiplyByTiny, T>(&product);
    }
    if constexpr (is_compact) multiply_compactly<T>(product);
    else multiply_single(product_kernels<T>(), product);
}

/// In F32 or F64, whichever c has.
NABLA_LAZY NABLA_INLINE void multiply_floats(const UntypedProduct& product) {
    if (product.c.data.element_size() == sizeof(float)) multiply_as<float>(product);
    else multiply_as<double>(product);
}

template <class T>
NABLA_INLINE void gemm(const Product<T>& product) {
    multiply_as<T>(untyped(product));
}

/// A product for each position in `batch`. The strides lead from one `a` or b to the next and may be zero or
/// negative; the c matrices are contiguous and follow each other.
template <class T>
void multiply_batched_as(const UntypedProduct& first, const Shape& batch, const Strides& a_strides,
                         const Strides& b_strides) {
    if constexpr (is_compact) {
        multiply_compactly(first, batch, a_strides, b_strides);
    } else {
        ProductBatch products{first, batch.numel(), batch.rank(), batch.begin(), a_strides.begin(), b_strides.begin()};
        products.join_items();
        multiply_batch(product_kernels<T>(), products);
    }
}

} // namespace nabla::detail::NABLA_ISA
