// The kin of `scatter_add`: values that overwrite the elements that their indices name, or join them in another way.
#pragma once

#include "masks.hpp"
#include "operators.hpp"
#include "search.hpp"

namespace nabla::detail {

template <class Self>
template <class Indices, class Values>
For<Mixed<Self, Values>, Indices> IndexMethods<Self>::scatter(const Indices& indices, const Values& values,
                                                              Axis axis) const {
    const Call call("scatter", self(), indices, values);
    if (is_scalar_along(self(), axis)) return this->unsqueeze(0).scatter(indices, values, 0).squeeze(0);
    const auto& given = as_filling(values, body(self()).dtype);
    const Scattering<Plain<decltype(given)>> s(value_of(self()), value_of(indices), given, axis);
    const Region region = Region::corner(shape_of(s.indices).with(s.axis, shape_of(self())[s.axis]), s.axis);
    return apply_as<Put>("scatter", region, this->dtype(promote(body(self()).dtype, body(given).dtype)), s.values,
                         s.indices);
}

template <class Self>
template <class Indices, class Values>
For<Joint<Self, Values>, Indices> IndexMethods<Self>::index_add(const Indices& indices, const Values& values,
                                                                Axis axis) const {
    const Call call("index_add", self(), indices, values);
    if (is_scalar_along(self(), axis)) return this->unsqueeze(0).index_add(indices, values, 0).squeeze(0);
    if (shape_of(indices).rank() > 1) fail<ShapeError>("the indices must be a vector; scatter_add takes others");
    const int along = resolve_axis(axis, shape_of(self()).rank());
    const Shape shape = shape_of(self()).with(along, shape_of(indices).numel());
    const Tensor lined_up =
        along_axis(resolve_indices(value_of(indices), value_of(self()), along), along, shape.rank());
    return apply_as<ScatterAdd>("index_add", {along}, self(), values.broadcast_to(shape), lined_up.broadcast_to(shape));
}

/// For each value, the product of the others that have its index. A division would fail at zeros. Instead the values
/// are sorted by index, and the products before and after each one are found by doubling (Hillis and Steele, "Data
/// parallel algorithms", 1986). That is a polynomial, so all of its derivatives are right too.
NABLA_LAZY Var products_of_others(const Var& values, const Tensor& indices, int axis) {
    const Index length = shape_of(indices)[axis];
    if (length == 0) return values;
    const Sorted<Tensor> order = indices.sort(axis);
    const auto neighbours = [&](const Var& factors, Index distance) {
        const Tensor is_alike = order.values.pad(axis, distance, -distance, -1).eq(order.values);
        return where(is_alike, factors.pad(axis, distance, -distance), 1);
    };
    const Var factors = values.gather(order.indices, axis);
    Var before = neighbours(factors, 1), after = neighbours(factors, -1);
    for (Index distance = 1; distance < length - 1; distance *= 2) {
        before = before * neighbours(before, distance);
        after = after * neighbours(after, -distance);
    }
    return values.zeros_like().scatter_add(order.indices, before * after, axis);
}

/// `base`, with each element replaced by its product, maximum or minimum with the values that land on it. Both have
/// the dtype of the output.
struct ScatterReduce : Nonlinear<3, Keep::Both> {
    static constexpr const char* name = "scatter_reduce";
    static constexpr int constant_inputs = 1;
    static constexpr bool checks_values = true;
    struct Attributes {
        Index axis;
        Attribute<ScatterMode> mode;
        Attribute<bool> include_self; ///< if not, an element that values land on only holds a place, and wins no tie
    };

    NABLA_LAZY static Spec infer(Attributes, const Tensor& base, const Tensor&, const Tensor&) {
        return {shape_of(base), body(base).dtype};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& base, const Tensor& values, const Tensor& indices,
                                const Tensor& y) {
        const DType dtype = compute_type(body(y).dtype);
        const Tensor total = dtype == body(y).dtype ? y : uninitialized(shape_of(y), dtype);
        overwrite(total, base);
        const IndexedKernel kernel = with_compute_type(dtype, [&](auto type) {
            using T = decltype(type);
            if (a.mode == ScatterMode::Product) return &scatter_reduce_elements<Multiplier, T>;
            if (a.mode == ScatterMode::Max) return &scatter_reduce_elements<MaxReducer, T>;
            return &scatter_reduce_elements<MinReducer, T>;
        });
        run_indexed(kernel, cast(values, dtype), indices, total, static_cast<int>(a.axis));
        if (dtype != body(y).dtype) overwrite(y, total);
    }

    NABLA_LAZY static void gradient(Attributes a, Step& step) {
        const Var base = step.input(0), values = step.input(1);
        const Tensor& indices = step.constant_input(2);
        const int axis = static_cast<int>(a.axis);
        if (a.mode == ScatterMode::Product) {
            if (step.needs(0)) step.give(0, step.upstream * apply<ScatterReduce>(a, base.ones_like(), values, indices));
            if (step.needs(1))
                step.give(1, (step.upstream * base).gather(indices, axis) * products_of_others(values, indices, axis));
            return;
        }
        // As in PyTorch, those that tie share the gradient equally. A NaN is the extreme wherever it lands.
        const Tensor y = value_of(step.output());
        const Tensor value_wins = values.eq(y.gather(indices, axis)) | values.isnan();
        Tensor base_wins = base.eq(y) | base.isnan();
        if (!a.include_self) base_wins = base_wins.scatter(indices, false, axis);
        const Var share = step.upstream / base_wins.dtype(body(y).dtype).scatter_add(indices, value_wins, axis);
        if (step.needs(0)) step.give(0, where(base_wins, share, 0));
        if (step.needs(1)) step.give(1, where(value_wins, share.gather(indices, axis), 0));
    }
};
NABLA_PRIMITIVE(ScatterReduce);

template <class Self>
template <class Indices, class Values>
For<Joint<Self, Values>, Indices> IndexMethods<Self>::scatter_reduce(const Indices& indices, const Values& values,
                                                                     Axis axis, ScatterMode mode,
                                                                     Flag include_self) const {
    const Call call("scatter_reduce", self(), indices, values);
    if (is_scalar_along(self(), axis))
        return this->unsqueeze(0).scatter_reduce(indices, values, 0, mode, include_self).squeeze(0);
    const Scattering<Values> s(value_of(self()), value_of(indices), values, axis);
    const DType common = promote(body(self()).dtype, body(values).dtype);
    const DType dtype = mode == ScatterMode::Mean ? float_type(common) : arithmetic_type(common);
    const Values source = s.values.dtype(dtype);
    Joint<Self, Values> base = this->dtype(dtype);
    if (!include_self) { // an element that values land on starts as one that changes nothing
        if (mode == ScatterMode::Max || mode == ScatterMode::Min) base = base.scatter(s.indices, source, s.axis);
        else base = base.scatter(s.indices, mode == ScatterMode::Product ? 1 : 0, s.axis);
    }
    if (mode == ScatterMode::Sum) return base.scatter_add(s.indices, source, s.axis);
    if (mode == ScatterMode::Mean) {
        const Tensor one = filled({}, 1, dtype, device_of(base));
        const Tensor counts = base.zeros_like().scatter_add(s.indices, one, s.axis);
        return base.scatter_add(s.indices, source, s.axis) / (include_self ? counts + 1 : counts.maximum(1));
    }
    // The gradient of a product sorts the indices, so one that counts from the end must be told from its twin.
    const Tensor positions = resolve_indices(s.indices, value_of(base), s.axis);
    return apply<ScatterReduce>({s.axis, mode, include_self.value}, base, source, positions);
}

} // namespace nabla::detail
