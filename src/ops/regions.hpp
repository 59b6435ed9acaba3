// The primitives behind `x(...)` and `x.set(...)`. `Pick` reads a region of a tensor, `Put` overwrites one, and
// `AddToRegion` adds to one. Each may take positions, which choose among the region's elements along some of its axes.
#pragma once

#include "comparisons.hpp"
#include "conversion.hpp"
#include "indexing.hpp"
#include "pieces.hpp"

namespace nabla::detail {

/// A view, described without strides, so that it means the same elements in a tensor and in its gradient.
///
/// Index tensors and masks choose along `picked` neighbouring axes of the view, from `first` on. These axes count as
/// one, last fastest, and the positions are numbers along it. They are I64, and have extent 1 along any other axis
/// where they do not vary. Along a single picked axis they are what `kernel_indices` gives, and else in range.
struct Region {
    Dims starts; ///< along each axis of the tensor
    Dims axes;   ///< for each axis of the view: the tensor's axis that it runs along,
    Dims steps;  ///< how far it goes there with each element, which is 0 for a new axis,
    Dims extents;
    Index first = 0;
    Index picked = 0;

    /// The corner of a tensor that has these extents, with positions along one axis.
    NABLA_LAZY static Region corner(const Dims& shape, int axis) {
        Region region{{}, all_axes(shape.rank()), {}, shape, axis, 1};
        for (int i = 0; i < shape.rank(); ++i) {
            region.starts.push_back(0);
            region.steps.push_back(1);
        }
        return region;
    }

    NABLA_LAZY NABLA_NOINLINE Spec spec_in(const Tensor& whole) const {
        const Index* const own = body(whole).strides.begin();
        Index offset = 0;
        for (int axis = 0; axis < starts.rank(); ++axis) offset += starts.begin()[axis] * own[axis];
        Strides strides;
        for (int i = 0; i < axes.rank(); ++i) strides.push_back(steps.begin()[i] * own[axes.begin()[i]]);
        return {whole, extents, strides, offset};
    }

    NABLA_LAZY Tensor view_in(const Tensor& whole) const { return view(whole, spec_in(whole)); }

    /// `dims`, which belong to the axes of the view, with `others` in the place of the picked ones.
    NABLA_LAZY NABLA_NOINLINE Dims replacing(const Dims& dims, const Dims& others) const {
        Dims result;
        for (Index i = 0; i < first; ++i) result.push_back(dims[i]);
        for (const Index other : others) result.push_back(other);
        for (Index i = first + picked; i < dims.rank(); ++i) result.push_back(dims[i]);
        return result;
    }

    /// The shape of what the positions choose. Without any, that is the whole view.
    NABLA_LAZY Shape shape_for(const Tensor& positions) const {
        return positions.defined() ? replacing(extents, shape_of(positions)[first]) : extents;
    }
};

/// A region and its positions as the kernels take them: a tensor with one indexed axis, and an index for each element.
template <class = void>
struct Lines {
    Tensor part;
    Tensor lines;
    Tensor indices;
    int axis;
    bool is_copy = false;

    NABLA_NOINLINE Lines(const Region& region, const Tensor& whole, const Tensor& positions)
        : part(region.view_in(whole)), indices(positions), axis(static_cast<int>(region.first)) {
        const Index span = extent_of(shape_of(part), axis, axis + static_cast<int>(region.picked));
        const Shape merged = region.replacing(region.extents, span), chosen = region.shape_for(positions);
        Strides strides;
        is_copy = !find_strides(body(part), merged, strides);
        if (is_copy && chosen[axis] < span && device_of(whole).is_cpu()) index_by_offsets(region);
        else lines = reshaped(part, merged);
        indices = view(indices, chosen, broadcast_strides(shape_of(indices), body(indices).strides, chosen));
    }

    /// After `lines` has been written.
    void write_back() const {
        if (is_copy) overwrite(part, reshaped(lines, shape_of(part)));
    }

private:
    /// No one stride goes through the picked axes, and too few elements are chosen for a copy to pay. So the indexed
    /// axis is the stretch of memory that those axes reach, and each position becomes an offset in it.
    void index_by_offsets(const Region& region) {
        const Index* const extents = shape_of(part).begin() + axis;
        const Index* const strides = body(part).strides.begin() + axis;
        Index lowest = 0, highest = 0;
        for (Index i = 0; i < region.picked; ++i) (strides[i] < 0 ? lowest : highest) += (extents[i] - 1) * strides[i];
        indices = copy_of(indices, DType::I64);
        Index* const first = elements<Index>(indices);
        for (Index *index = first, *end = first + shape_of(indices).numel(); index != end; ++index) {
            Index rest = *index, offset = -lowest;
            for (Index i = region.picked - 1; i > 0; rest /= extents[i--]) offset += rest % extents[i] * strides[i];
            *index = offset + rest * strides[0];
        }
        lines = view(part, region.replacing(region.extents, highest - lowest + 1),
                     region.replacing(body(part).strides, 1), lowest);
        is_copy = false;
    }
};

/// Without positions, the output is a view.
struct Pick : Linear<2> {
    static constexpr const char* name = "pick";
    static constexpr int constant_inputs = 1;
    static constexpr bool evals_anywhere = true;
    static constexpr bool checks_values = true;
    using Attributes = Region;

    NABLA_LAZY static Spec infer(const Region& region, const Tensor& x, const Tensor& positions) {
        return positions.defined() ? Spec(region.shape_for(positions), body(x).dtype) : region.spec_in(x);
    }

    NABLA_LAZY static void eval(const Region& region, const Tensor& x, const Tensor& positions, const Tensor& y) {
        const Lines<> source(region, x, positions);
        NABLA_ON_DEVICE((y), fill_from(y, apply<Gather>({source.axis}, source.lines, source.indices)));
        Gather::eval({source.axis}, source.lines, source.indices, y);
    }

    NABLA_LAZY static Var gradient(const Region& region, Step& step);
};
NABLA_PRIMITIVE(Pick);

/// Gives `base` with a region changed by `values`, which broadcast to what is chosen.
struct Writing : Linear<3> {
    static constexpr int constant_inputs = 1;
    static constexpr int reusable_inputs = 1;
    static constexpr bool evals_anywhere = true;
    static constexpr bool checks_values = true;
    using Attributes = Region;

    NABLA_LAZY static Spec infer(const Region&, const Tensor& base, const Tensor&, const Tensor&) {
        return {shape_of(base), body(base).dtype};
    }
};

/// Only gradients need it, so `base` is F32 or F64, and `values` need no broadcasting.
struct AddToRegion : Writing {
    static constexpr const char* name = "add_to_region";

    NABLA_LAZY static void eval(const Region& region, const Tensor& base, const Tensor& values, const Tensor& positions,
                                const Tensor& y) {
        if (&body(y) != &body(base)) overwrite(y, base);
        if (!positions.defined()) {
            const Tensor place = region.view_in(y);
            return map_into<op::Add>(place, place, values);
        }
        const Lines<> target(region, y, positions);
        scatter_into(target.lines, target.indices, values, target.axis);
        target.write_back();
    }

    NABLA_LAZY static void gradient(const Region& region, Step& step) {
        if (step.needs(1)) step.give(1, apply<Pick>(region, step.upstream, step.constant_input(2)));
        if (step.needs(0)) step.give(0, std::move(step.upstream));
    }
};
NABLA_PRIMITIVE(AddToRegion);

template <class>
Var Pick::gradient(const Region& region, Step& step) {
    return apply_in_place<AddToRegion>(AddToRegion::name, region, step.take_total(0), step.upstream,
                                       step.constant_input(1));
}

/// Of the values that land on one element, the last stays.
struct Put : Writing {
    static constexpr const char* name = "put";

    NABLA_LAZY static void eval(const Region& region, const Tensor& base, const Tensor& values, const Tensor& positions,
                                const Tensor& y) {
        const bool is_in_place = &body(y) == &body(base);
        if (!is_in_place) overwrite(y, base);
        if (!positions.defined()) return overwrite(region.view_in(y), values);
        const Lines<> target(region, y, positions);
        // The kernel would find a bad index only after it had written the values before it.
        if (is_in_place && region.picked == 1 && common_device(y, positions).is_cpu())
            require_in_range(positions, shape_of(target.lines), target.axis);
        const Tensor own = may_hold_other_bytes(values) ? copy_of(values, body(y).dtype) : cast(values, body(y).dtype);
        scatter_over(target.lines, target.indices, own.broadcast_to(shape_of(target.indices)), target.axis);
        target.write_back();
    }

    NABLA_LAZY static void gradient(const Region& region, Step& step);
};
NABLA_PRIMITIVE(Put);

/// Whether each of the positions is the last to name its element. Each writes its own number there, and reads it back.
NABLA_LAZY Tensor last_writers(const Region& region, const Tensor& positions) {
    const int axis = static_cast<int>(region.first);
    const Shape& shape = shape_of(positions);
    const Shape board = shape.with(axis, extent_of(region.extents, axis, axis + static_cast<int>(region.picked)));
    const DType dtype = holds_whole_numbers(DType::F32, 0, shape[axis]) ? DType::F32 : DType::I64;
    const Device device = device_of(positions);
    const Tensor numbers = along_axis(Tensor::arange(shape[axis], dtype).on(device), axis, shape.rank());
    const Region all = Region::corner(board, axis);
    return apply<Pick>(all, apply<Put>(all, filled(board, 0, dtype, device), numbers, positions), positions)
        .eq(numbers);
}

template <class>
void Put::gradient(const Region& region, Step& step) {
    const Tensor& positions = step.constant_input(2);
    if (step.needs(1)) {
        // A view of the upstream gradient would keep it from being overwritten below.
        Var chosen = apply<Pick>(region, step.upstream, positions);
        step.give(1, positions.defined() ? where(last_writers(region, positions), std::move(chosen), 0)
                                         : std::exchange(chosen, Var()).clone());
    }
    if (step.needs(0)) step.give(0, apply<Put>(region, std::move(step.upstream), Tensor::zeros({}), positions));
}

} // namespace nabla::detail
