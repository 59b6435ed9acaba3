// Reductions of any dtype. Kernels exist only for F32, F64 and I64, and a copy of a whole U8 tensor in I64 would take
// eight times its memory. So a large tensor is converted and reduced a chunk at a time.
#pragma once

#include "reduction.hpp"

namespace nabla::detail {

/// A view of `count` positions along an axis.
NABLA_LAZY NABLA_NOINLINE Tensor narrowed(const Tensor& x, int axis, Index first, Index count) {
    return view(x, shape_of(x).with(axis, count), body(x).strides, first * body(x).strides[axis]);
}

/// A box inside the input of a reduction.
struct Chunk {
    Reduction reduction;        ///< of the box alone
    Index start[max_rank] = {}; ///< where the box begins along each axis

    /// The box's share of the input, or of a tensor that has the shape of the results with their axes kept.
    NABLA_LAZY Tensor of(Tensor whole) const {
        const Shape& extents = reduction.input();
        for (int axis = 0; axis < extents.rank(); ++axis)
            if (shape_of(whole)[axis] > std::max<Index>(extents[axis], 1))
                whole = narrowed(whole, axis, start[axis], extents[axis]);
        return whole;
    }
};

/// The most elements in a chunk: a small share of the input, but enough to be worth a call, and in a large input enough
/// for several threads.
inline Index chunk_size(const Reduction& reduction) {
    return std::clamp<Index>(reduction.whole_size() / 128, is_compact ? 256 : 1 << 14, 1 << 19);
}

/// F32 and F64 are read where they are, and a device has its own way.
inline bool needs_chunks(const Tensor& x, const Reduction& reduction) {
    const DType dtype = body(x).dtype;
    return dtype != float_type(dtype) && shape_of(x).numel() > chunk_size(reduction) && device_of(x).is_cpu();
}

/// Halves the input until the chunks are small. So partial sums are added in pairs, as in the kernels. This takes no
/// time beside the chunks, and is built to be small.
template <class = void>
struct Halving {
    const Tensor& x;
    ReduceKernel merge;
    const void* context;
    Tensor (*reduce_chunk)(const void* context, const Tensor& values, const Chunk& chunk);

    NABLA_COLD void run_whole(const Tensor& y, const Reduction& reduction) const {
        if (!needs_chunks(x, reduction)) return overwrite(y, reduce_chunk(context, x, {reduction}));
        run(reshaped(y, reduction.keeping().output()), {reduction.keeping()});
    }

    /// Writes the results of `chunk`, which keep their axes.
    NABLA_COLD void run(const Tensor& results, const Chunk& chunk) const {
        const int axis = axis_to_halve(chunk.reduction, shape_of(results).numel());
        if (axis < 0) return overwrite(results, reduce_chunk(context, chunk.of(x), chunk));
        const bool merges = chunk.reduction.reduces(axis);
        const Tensor halves = merges ? room_for_two(results, axis) : results;
        const Index extent = chunk.reduction.input()[axis];
        for (const Index side : {0, 1}) {
            const Index first = side * (extent / 2), count = (extent + side) / 2;
            Chunk half = chunk;
            half.reduction.set_extent(axis, count);
            half.start[axis] += first;
            run(narrowed(halves, axis, merges ? side : first, merges ? 1 : count), half);
        }
        if (merges) merge_into(results, halves, axis);
    }

private:
    /// The axis with the longest stride, so that a chunk lies together in memory; or -1. Cutting a reduced axis takes
    /// room for more results, so it has to wait until those are few.
    NABLA_COLD int axis_to_halve(const Reduction& reduction, Index results) const {
        const Index *const extents = reduction.input().begin(), *const strides = body(x).strides.begin();
        if (reduction.input().numel() <= chunk_size(reduction)) return -1;
        int best = -1;
        for (int axis = 0; axis < reduction.input().rank(); ++axis) {
            if (extents[axis] == 1 || (reduction.reduces(axis) && results > chunk_size(reduction) / 16)) continue;
            if (best < 0 || std::abs(strides[axis]) > std::abs(strides[best])) best = axis;
        }
        return reduction.reduces(best) && !merge ? -1 : best;
    }

    NABLA_COLD static Tensor room_for_two(const Tensor& results, int axis) {
        return uninitialized(shape_of(results).with(axis, 2), compute_type(body(results).dtype));
    }

    NABLA_COLD void merge_into(const Tensor& results, const Tensor& halves, int axis) const {
        const Reduction pairs(shape_of(halves), axis, true);
        const Tensor merged = uninitialized(shape_of(results), body(halves).dtype);
        reduce_with(merge, merge, halves, pairs, merged);
        overwrite(results, merged);
    }
};

/// Fills `y`. `function(values, chunk)` reduces one chunk of `x`, and `merge` joins the results of two. If `merge` is
/// null, the chunks hold all the elements of their results, and may be large.
template <class Function>
void by_chunks(const Tensor& x, const Reduction& reduction, const Tensor& y, ReduceKernel merge,
               const Function& function) {
    const auto call = [](const void* context, const Tensor& values, const Chunk& chunk) -> Tensor {
        return (*static_cast<const Function*>(context))(values, chunk);
    };
    Halving<>{x, merge, &function, call}.run_whole(y, reduction);
}

/// The same, with a new tensor of this dtype for `y`.
template <class Function>
Tensor by_chunks(const Tensor& x, const Reduction& reduction, DType dtype, ReduceKernel merge,
                 const Function& function) {
    if (!needs_chunks(x, reduction)) return cast(function(x, Chunk{reduction}), dtype);
    Tensor y = uninitialized(reduction.output(), dtype);
    by_chunks(x, reduction, y, merge, function);
    return y;
}

NABLA_LAZY NABLA_NOINLINE void reduce_converting(ReduceKernel first, ReduceKernel next, const Tensor& x,
                                                 const Reduction& reduction, DType compute, const Tensor& y) {
    if (body(x).dtype == compute && body(y).dtype == compute) return reduce_with(first, next, x, reduction, y);
    by_chunks(x, reduction, y, next, [&](const Tensor& values, const Chunk& chunk) {
        Tensor part = uninitialized(chunk.reduction.output(), compute);
        reduce_with(first, next, values, chunk.reduction, part);
        return part;
    });
}

/// Fills the contiguous `y`, computing in `compute`, which is F32, F64 or I64.
template <class Reducer>
void reduce_into(const Tensor& y, const Tensor& x, const Reduction& reduction, DType compute) {
    NABLA_ON_DEVICE((x), gpu::reduce_into<Reducer>(y, x, reduction, compute));
    reduce_converting(reduce_kernel<Reducer>, reduce_kernel<typename Reducer::Next>, x, reduction, compute, y);
}

/// The same, with a new tensor of this `dtype` for `y`.
template <class Reducer>
NABLA_NOINLINE Tensor reduce_as(const Tensor& x, const Reduction& reduction, DType compute, DType dtype) {
    Tensor y = uninitialized(reduction.output(), dtype, device_of(x));
    reduce_into<Reducer>(y, x, reduction, compute);
    return y;
}

/// The result is in the compute type of `x`.
template <class Reducer>
Tensor reduce(const Tensor& x, const Reduction& reduction) {
    return reduce_as<Reducer>(x, reduction, compute_type(body(x).dtype), compute_type(body(x).dtype));
}

/// Reduces `map(values, chunk)`, where the values are those of `x` in the float `dtype`.
template <class Reducer, class Map>
Tensor reduce_mapped(const Tensor& x, const Reduction& reduction, DType dtype, const Map& map) {
    const auto reduce_chunk = [&](const Tensor& values, const Chunk& chunk) {
        return reduce<Reducer>(map(cast(values, dtype), chunk), chunk.reduction);
    };
    return by_chunks(x, reduction, dtype, reduce_kernel<typename Reducer::Next>, reduce_chunk);
}

} // namespace nabla::detail
