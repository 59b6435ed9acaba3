// What all reductions share: which axes go, and how any tensor is brought to the kernel.
#pragma once

#include "../kernels/reduce/reduce.hpp"
#include "shapes.hpp"

namespace nabla::detail {

inline AxisSplit split_at(const Shape& shape, int first, int last) {
    return {extent_of(shape, 0, first), extent_of(shape, first, last), extent_of(shape, last, shape.rank())};
}

class Reduction {
public:
    /// Over everything, to shape (1).
    explicit Reduction(const Shape& input) : input_(input), axes_((1U << input.rank()) - 1), form_(Form::Single) {}

    Reduction(const Shape& input, const Axes& axes, bool keep_dims)
        : input_(input), axes_(axis_set(axes, input.rank())), form_(keep_dims ? Form::Kept : Form::Dropped) {}

    const Shape& input() const { return input_; }
    bool reduces(Index axis) const { return (axes_ >> axis) & 1U; }

    /// Makes this the reduction of a part of the input. `whole_size` still counts the elements of all of it.
    NABLA_NOINLINE void set_extent(int axis, Index extent) { input_ = input_.with(axis, extent); }
    Index whole_size() const { return whole_size_; }

    /// The same, with the reduced axes kept as extents of 1, so that its result broadcasts against the input.
    Reduction keeping() const {
        Reduction result = *this;
        result.form_ = Form::Kept;
        return result;
    }

    NABLA_NOINLINE Shape output() const {
        if (form_ == Form::Single) return 1;
        Dims extents;
        for (int axis = 0; axis < input_.rank(); ++axis)
            if (!reduces(axis) || form_ == Form::Kept) extents.push_back(reduces(axis) ? 1 : input_[axis]);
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
        return form_ == Form::Kept ? result : result.reshape(keeping().output());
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
    enum class Form : std::uint8_t { Single, Kept, Dropped };

    Axes reduced_last() const {
        Axes order;
        for (const bool reduced : {false, true})
            for (int axis = 0; axis < input_.rank(); ++axis)
                if (reduces(axis) == reduced) order.push_back(axis);
        return order;
    }

    Shape input_;
    Index whole_size_ = input_.numel();
    unsigned axes_;
    Form form_;
};

/// The axes in the order in which they lie in memory, if that makes `x` contiguous. So a transpose needs no copy.
inline Axes memory_order(const Body& x) {
    Axes order;
    Dims extents;
    Strides strides;
    for (int axis = 0; axis < x.shape.rank() && !x.contiguous; ++axis) {
        int place = axis;
        while (place > 0 && strides[place - 1] < x.strides[axis]) --place;
        order = order.inserted(place, axis);
        extents = extents.inserted(place, x.shape[axis]);
        strides = strides.inserted(place, x.strides[axis]);
    }
    return !x.contiguous && strides_are_contiguous(extents, strides) ? order : all_axes(x.shape.rank());
}

using ReduceKernel = void (*)(const Tensor& x, const Tensor& result, const AxisSplit& split, const Tensor& centres);

/// Each run of neighbouring reduced axes is one pass of the kernel. `centres` are for the first.
NABLA_LAZY NABLA_NOINLINE Tensor reduce_with(ReduceKernel first, ReduceKernel next, const Tensor& x,
                                             const Reduction& reduction, DType dtype, const Tensor& centres = {}) {
    const Axes order = memory_order(body(x));
    const bool is_permuted = order != all_axes(order.rank());
    Tensor partial = dense(is_permuted ? permuted(x, order) : x, dtype);
    const auto skip_kept = [&](int end) {
        while (end > 0 && !reduction.reduces(order[end - 1])) --end;
        return end;
    };
    ReduceKernel kernel = first;
    int end = skip_kept(order.rank());
    do {
        Dims remaining = shape_of(partial);
        int begin = end;
        while (begin > 0 && (reduction.reduces(order[begin - 1]) || remaining[begin - 1] == 1))
            remaining = remaining.with(--begin, 1);
        const AxisSplit split = split_at(shape_of(partial), begin, end);
        end = skip_kept(begin);
        Tensor result = uninitialized(end > 0 || is_permuted ? Shape(remaining) : reduction.output(), dtype);
        if (shape_of(result).numel() > 0) std::exchange(kernel, next)(partial, result, split, centres);
        partial = std::move(result);
    } while (end > 0);
    return is_permuted ? dense(reshaped(permuted(partial, inverse_order(order)), reduction.output()), dtype) : partial;
}

template <class Reducer>
void reduce_kernel(const Tensor& x, const Tensor& result, const AxisSplit& split, const Tensor&) {
    with_compute_type(body(x).dtype, [&](auto type) {
        reduce_axis<Reducer>(elements<decltype(type)>(x), elements<decltype(type)>(result), split);
    });
}

} // namespace nabla::detail
