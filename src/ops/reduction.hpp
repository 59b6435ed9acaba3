// What all reductions share: which axes go, and how any tensor is brought to the kernel.
#pragma once

#include "../kernels/reduce/reduce.hpp"
#include "shapes.hpp"

namespace nabla::detail {

inline AxisSplit split_at(const Shape& shape, int first, int last) {
    return {extent_of(shape, 0, first), extent_of(shape, first, last), extent_of(shape, last, shape.rank())};
}

/// The attributes of a reduction: which axes go, and what stands in their place.
struct ReducedAxes {
    enum class Form : unsigned {
        Single,  ///< all go, and the result has shape (1)
        Kept,    ///< each stays with extent 1
        Dropped, ///< nothing
    };

    unsigned bits = ~0U; ///< bit 0 stands for the last axis
    Form form = Form::Single;

    ReducedAxes keeping() const { return {bits, Form::Kept}; }
};

NABLA_LAZY NABLA_NOINLINE ReducedAxes reduced_axes(int rank, const Axes& axes, bool keep_dims) {
    const unsigned from_front = axis_set(axes, rank);
    ReducedAxes result{0, keep_dims ? ReducedAxes::Form::Kept : ReducedAxes::Form::Dropped};
    for (int axis = 0; axis < rank; ++axis) result.bits = 2 * result.bits + ((from_front >> axis) & 1U);
    return result;
}

/// Those axes, in an input of a certain shape.
class Reduction {
    using Form = ReducedAxes::Form;

public:
    explicit Reduction(const Shape& input, ReducedAxes axes = {}) : input_(input), axes_(axes) {}
    Reduction(const Shape& input, const Axes& axes, bool keep_dims)
        : Reduction(input, reduced_axes(input.rank(), axes, keep_dims)) {}

    const Shape& input() const { return input_; }
    ReducedAxes axes() const { return axes_; }
    bool reduces(Index axis) const { return (axes_.bits >> (input_.rank() - 1 - axis)) & 1U; }

    /// Makes this the reduction of a part of the input. `whole_size` still counts the elements of all of it.
    NABLA_NOINLINE void set_extent(int axis, Index extent) { input_ = input_.with(axis, extent); }
    Index whole_size() const { return whole_size_; }

    /// The same, with the reduced axes kept as extents of 1, so that its result broadcasts against the input.
    Reduction keeping() const {
        Reduction result = *this;
        result.axes_ = axes_.keeping();
        return result;
    }

    NABLA_NOINLINE Shape output() const {
        if (axes_.form == Form::Single) return 1;
        Dims extents;
        for (int axis = 0; axis < input_.rank(); ++axis)
            if (!reduces(axis) || axes_.form == Form::Kept) extents.push_back(reduces(axis) ? 1 : input_.begin()[axis]);
        return extents;
    }

    /// How many elements go into each result.
    Index count() const {
        Index product = 1;
        for (int axis = 0; axis < input_.rank(); ++axis) product *= reduces(axis) ? input_[axis] : 1;
        return product;
    }

    /// A result, in a shape that broadcasts against the input.
    template <class X>
    X lined_up(const X& result) const {
        return axes_.form == Form::Kept ? result : result.reshape(keeping().output());
    }

    /// The input as a matrix, with one row for each result.
    template <class X>
    X as_rows(const X& x) const {
        return x.permute(reduced_last()).reshape(Shape(output().numel(), count()));
    }

    template <class X>
    X from_rows(const X& rows) const {
        const Axes order = reduced_last();
        Dims extents;
        for (const Index axis : order) extents.push_back(input_[axis]);
        return rows.reshape(extents).permute(inverse_order(order));
    }

private:
    Axes reduced_last() const {
        Axes order;
        for (const bool reduced : {false, true})
            for (int axis = 0; axis < input_.rank(); ++axis)
                if (reduces(axis) == reduced) order.push_back(axis);
        return order;
    }

    Shape input_;
    Index whole_size_ = input_.numel();
    ReducedAxes axes_;
};

/// What the primitives that reduce have in common. Their `eval`s hand device tensors over where they call a kernel.
template <class Kind>
struct Reducing : Kind {
    using Attributes = ReducedAxes;
    static constexpr bool evals_anywhere = true;
};

NABLA_LAZY NABLA_NOINLINE Spec reduced_spec(const Tensor& x, ReducedAxes axes, DType dtype) {
    return {Reduction(shape_of(x), axes).output(), dtype};
}

/// Defines both forms of a method that applies a reducing primitive.
#define NABLA_REDUCTION(Result, name, P)                                                                               \
    template <class Self>                                                                                              \
    Result ReductionMethods<Self>::name() const {                                                                      \
        return apply<P>({}, self());                                                                                   \
    }                                                                                                                  \
    template <class Self>                                                                                              \
    Result ReductionMethods<Self>::name(const Axes& axes, Flag keep_dims) const {                                      \
        const Call call(#name, self());                                                                                \
        return apply<P>(reduced_axes(shape_of(self()).rank(), axes, keep_dims), self());                               \
    }

/// The axes in the order in which they lie in memory, if that makes `x` contiguous. Else there are none.
NABLA_LAZY NABLA_COLD Axes memory_order(const Body& x) {
    Axes order;
    for (int axis = 0; axis < x.shape.rank(); ++axis) {
        int place = axis;
        while (place > 0 && x.strides.begin()[order.begin()[place - 1]] < x.strides.begin()[axis]) --place;
        order = order.inserted(place, axis);
    }
    return strides_are_contiguous(reordered(x.shape, order), reordered(x.strides, order)) ? order : Axes();
}

using ReduceKernel = void (*)(const Tensor& x, const Tensor& result, const AxisSplit& split, const Tensor& centres);

/// Fills `y` from results whose axes are all kept, and stand in this order.
NABLA_LAZY NABLA_COLD void store_permuted(const Tensor& y, const Reduction& reduction, const Axes& order,
                                          const Tensor& results) {
    overwrite(permuted(reshaped(y, reduction.keeping().output()), order), results);
}

/// Fills `y`, which is contiguous and has the dtype to compute in. Each run of neighbouring reduced axes is one pass of
/// a kernel: of `first`, which is given the `centres`, and then of `next`.
NABLA_LAZY NABLA_NOINLINE void reduce_with(ReduceKernel first, ReduceKernel next, const Tensor& x,
                                           const Reduction& reduction, const Tensor& y, const Tensor& centres = {}) {
    const DType dtype = body(y).dtype;
    // A transposed input is read as it lies in memory, with no copy.
    const Axes order = body(x).contiguous ? Axes() : memory_order(body(x));
    const bool is_permuted = order.rank() > 0;
    const auto reduces = [&](int axis) { return reduction.reduces(is_permuted ? order.begin()[axis] : axis); };
    const auto skip_kept = [&](int end) {
        while (end > 0 && !reduces(end - 1)) --end;
        return end;
    };
    Tensor partial; // the input of the next pass, unless that is `x` as it is
    if (!body(x).contiguous || body(x).dtype != dtype) partial = dense(is_permuted ? permuted(x, order) : x, dtype);
    for (int end = skip_kept(shape_of(x).rank());; first = next) {
        const Tensor& input = partial.defined() ? partial : x;
        const Shape& shape = shape_of(input);
        int begin = end;
        while (begin > 0 && (reduces(begin - 1) || shape.begin()[begin - 1] == 1)) --begin;
        const AxisSplit split = split_at(shape, begin, end);
        const bool is_last = skip_kept(begin) == 0;
        Tensor result;
        if (!is_last || is_permuted) {
            Dims remaining = shape;
            for (int axis = begin; axis < end; ++axis) remaining = remaining.with(axis, 1);
            result = uninitialized(remaining, dtype);
        }
        if (split.outer * split.inner > 0) first(input, result.defined() ? result : y, split, centres);
        partial = std::move(result);
        if (is_last) break;
        end = skip_kept(begin);
    }
    if (is_permuted) store_permuted(y, reduction, order, partial);
}

template <class Reducer>
void reduce_kernel(const Tensor& x, const Tensor& result, const AxisSplit& split, const Tensor&) {
    with_compute_type(body(x).dtype, [&](auto type) {
        reduce_axis<Reducer>(elements<decltype(type)>(x), elements<decltype(type)>(result), split);
    });
}

} // namespace nabla::detail
