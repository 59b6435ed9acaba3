// Matrix products, single and in batches. plan.hpp decides how; this file hands out the tasks.
#pragma once

#include "../../core/shape.hpp"
#include "../reduce/partial_sums.hpp"
#include "compact.hpp"
#include "plan.hpp"

namespace nabla::detail::NABLA_ISA {

/// For `gemm`. `a` and b have any strides; c has a unit stride along its rows or its columns, overlaps neither, and is
/// not read unless `accumulate` is set.
template <class T>
using Product = BlockProduct<T>;

/// Products of one shape, whose c matrices follow each other; or, with `parts`, the parts of one deep product.
template <class T>
struct ProductBatch {
    BlockProduct<T> first;
    Index items = 1;
    int rank = 0;
    const Index *extents = nullptr, *a_strides = nullptr, *b_strides = nullptr;
    const PartialSums<T>* parts = nullptr;

    NABLA_NOINLINE BlockProduct<T> operator[](Index item) const {
        if (parts) {
            BlockProduct<T> part = first.terms(parts->first_term(item), parts->terms(item));
            part.c = parts->sum(item);
            part.accumulate = first.accumulate && parts->first_term(item) == 0;
            return part;
        }
        BlockProduct<T> product = first;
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
    void advance(BlockProduct<T>& product) const {
        product.a.data += a_strides[rank - 1];
        product.b.data += b_strides[rank - 1];
        product.c.data += first.c.rows * first.c.columns;
    }

    /// Turns the products so that c has contiguous rows, and a lone column into a row.
    void orient() {
        const MatrixView<T>& c = first.c;
        if (c.columns == 1 ? c.rows > 1 && c.row_stride == 1 : c.column_stride != 1) {
            first = first.transposed();
            std::swap(a_strides, b_strides);
        }
        if (c.columns == 1) first.b.column_stride = first.c.column_stride = 1;
    }
};

template <class T>
NABLA_NOINLINE void run_products(const ProductPlan<T>& plan, const ProductBatch<T>& batch) {
    const Index depth = std::min(batch.first.depth(), plan.part_depth);
    const Index work = plan.work(plan.task_rows, plan.task_columns, depth) + 256;
    // A unit is one task of one product. Small ones go to the team in runs.
    const Index units = batch.items * plan.tasks, run_length = divide_up(work_per_task, work);
    const Team team(divide_up(units, run_length), work * run_length);
    const Index scratch_of_each = plan.scratch();
    const Workspace<T> scratch(team.size() * scratch_of_each);
    team.run([&](Index run, int worker) {
        T* const own = scratch.data() + worker * scratch_of_each;
        const Index end = std::min(units, (run + 1) * run_length);
        for (Index unit = run * run_length; unit < end;) {
            BlockProduct<T> task =
                plan.tasks == 1 ? batch[unit] : plan.task(batch[unit / plan.tasks], unit % plan.tasks);
            const Index last = std::min(end, unit + (plan.tasks == 1 ? batch.items_in_line(unit) : 1));
            for (plan.run(task, own); ++unit < last; plan.run(task, own)) batch.advance(task);
        }
    });
}

template <class T>
void multiply_in_parts(const ProductPlan<T>& plan, const BlockProduct<T>& product) {
    sum_in_parts(0, product.depth(), plan.part_depth, plan.most_parts, product.c, [&](const PartialSums<T>& parts) {
        ProductBatch<T> batch{product, parts.count};
        batch.parts = &parts;
        run_products(plan, batch);
    });
}

template <class T>
NABLA_NOINLINE void multiply_batch(ProductBatch<T>& batch) {
    const BlockProduct<T>& first = batch.first;
    if (batch.items == 0 || first.c.rows == 0 || first.c.columns == 0) return;
    batch.orient();
    if (first.depth() == 0) {
        // The operands may be null, and alpha has nothing to scale.
        BlockProduct<T> empty = first;
        empty.a = empty.b = {};
        empty.alpha = 0;
        for (Index item = 0; item < batch.items; ++item) {
            empty.c.data = first.c.data + item * first.c.rows * first.c.columns;
            multiply_tiles(empty, 0);
        }
        return;
    }
    const ProductPlan<T> plan(first, batch.items);
    if (first.depth() > plan.part_depth) {
        for (Index item = 0; item < batch.items; ++item) multiply_in_parts(plan, batch[item]);
    } else if (batch.items * plan.tasks > 1) {
        run_products(plan, batch);
    } else {
        plan.run(first, Workspace<T>(plan.scratch()).data());
    }
}

template <class T>
NABLA_NOINLINE void gemm(const Product<T>& product) {
    if constexpr (is_compact) return multiply_compactly(product);
    // Planning would cost a small product more than it could save.
    const MatrixView<const T>&a = product.a, &b = product.b;
    const Index rows = a.rows, depth = a.columns, columns = b.columns;
    if (product.c.column_stride == 1 && std::min(depth, columns) > 0 && rows <= 128) {
        if (MultiplyByTiny::suits(product)) return multiply_by_tiny(product);
        const bool a_has_rows = a.column_stride == 1, is_shallow = depth <= 256;
        if (columns == 1 && a_has_rows && b.row_stride == 1 && is_shallow)
            return widest_call<MultiplyDots, T>(&product);
        if (rows == 1 && a_has_rows && b.row_stride == 1 && is_shallow && columns <= 128) {
            const BlockProduct<T> turned = product.transposed();
            return widest_call<MultiplyDots, T>(&turned);
        }
        if (columns > 1 && b.column_stride == 1 && rows <= 64 && std::max(depth, columns) <= 64)
            return multiply_tiles(product, not_packed);
    }
    ProductBatch<T> single{product};
    multiply_batch(single);
}

/// A product for each position in `batch`. The strides lead from one `a` or b to the next and may be zero or
/// negative; the c matrices are contiguous and follow each other.
template <class T>
void gemm_batched(const Product<T>& first, const Shape& batch, const Strides& a_strides, const Strides& b_strides) {
    if constexpr (is_compact) return multiply_compactly(first, batch, a_strides, b_strides);
    ProductBatch<T> products{first, batch.numel(), batch.rank(), batch.begin(), a_strides.begin(), b_strides.begin()};
    // Items that share b, and whose rows continue each other, are one taller product.
    BlockProduct<T>& product = products.first;
    for (; products.items > 0 && products.rank > 0; --products.rank) {
        const int axis = products.rank - 1;
        const Index extent = products.extents[axis], a_stride = products.a_strides[axis];
        if (extent == 1) continue;
        if (products.b_strides[axis] != 0 || product.c.column_stride != 1) break;
        if (product.a.rows == 1) product.a.row_stride = a_stride;
        if (a_stride != product.a.rows * product.a.row_stride) break;
        product.c.row_stride = product.c.columns;
        product.a.rows = product.c.rows *= extent;
        products.items /= extent;
    }
    multiply_batch(products);
}

} // namespace nabla::detail::NABLA_ISA
