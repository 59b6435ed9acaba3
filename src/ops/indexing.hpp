// Elements picked by a tensor of indices. Gathering and scattering are each other's gradients.
#pragma once

#include "../kernels/map/indexing.hpp"
#include "conversion.hpp"
#include "shapes.hpp"

namespace nabla::detail {

/// The same numbers as contiguous I64 on the CPU, which nobody can change behind our back.
NABLA_LAZY Tensor whole_numbers(const Tensor& indices) {
    NABLA_ON_DEVICE((indices), whole_numbers(on_host(indices)));
    const Body& given = body(indices);
    if (given.dtype == DType::Bool) fail<DTypeError>("indices cannot be Bool; where() selects by a mask");
    if (is_float(given.dtype)) {
        const Tensor wide = dense(indices, DType::F64);
        for (Index i = 0; i < given.shape.numel(); ++i)
            if (const double value = elements<double>(wide)[i]; value != std::floor(value))
                fail<DTypeError>("indices must be whole numbers, and the one at position ", i, " is not");
    }
    return given.borrowed ? copy_of(indices, DType::I64) : dense(indices, DType::I64);
}
NABLA_COMPILED_ONCE(Tensor whole_numbers(const Tensor&));

/// Checks indices along an axis, and gives them as I64, counted from the front, on the device where they are needed.
struct ResolveIndices : Discrete<1> {
    static constexpr const char* name = "resolve_indices";
    static constexpr bool evals_anywhere = true;
    static constexpr bool checks_values = true;
    struct Attributes {
        Shape shape;
        Index axis;
        Attribute<Device> device;
    };

    NABLA_LAZY static Spec infer(const Attributes& a, const Tensor& indices) {
        return {shape_of(indices), DType::I64, Device(a.device)};
    }

    NABLA_LAZY static void eval(const Attributes& a, const Tensor& indices, const Tensor& y) {
        if (is_known_below(indices, a.shape[a.axis]) && device_of(indices) == device_of(y))
            return fill_from(y, indices);
        const Tensor given = whole_numbers(indices);
        const Tensor resolved = device_of(y).is_cpu() ? y : uninitialized(shape_of(y), DType::I64);
        const Index* const from = elements<Index>(given);
        Index* const to = elements<Index>(resolved);
        const Index count = shape_of(y).numel(), extent = a.shape[a.axis];
        for (Index i = 0; i < count; ++i)
            to[i] =
                from[i] >= 0 && from[i] < extent ? from[i] : resolve_index(from[i], a.shape, static_cast<int>(a.axis));
        if (!device_of(y).is_cpu()) fill_from(y, resolved);
    }
};
NABLA_PRIMITIVE(ResolveIndices);

NABLA_LAZY Tensor resolve_indices(const Tensor& indices, const Tensor& indexed, int axis) {
    return apply<ResolveIndices>({shape_of(indexed), axis, device_of(indexed)}, indices);
}

/// Indices as the kernels take them. Those check I64 on the CPU by themselves, unless there is nothing to do. For a
/// traced tensor they would name the axis of a batch in the error.
NABLA_LAZY Tensor kernel_indices(const Tensor& indices, const Tensor& indexed, int axis) {
    const bool is_ready = body(indices).dtype == DType::I64 && !body(indices).borrowed &&
                          !body(indexed).is_placeholder && common_device(indices, indexed).is_cpu() &&
                          shape_of(indexed).numel() > 0;
    return is_ready ? indices : resolve_indices(indices, indexed, axis);
}

/// The elements of `x` along one axis of so many.
NABLA_LAZY Tensor along_axis(const Tensor& x, int axis, int rank) {
    const Shape shape = Shape().padded(rank).with(axis, shape_of(x).numel());
    return shape == shape_of(x) ? x : x.reshape(shape);
}

/// Raises the error for the first of these I64 indices that is out of range.
NABLA_LAZY NABLA_NOINLINE void require_in_range(const Tensor& indices, const Shape& shape, int axis) {
    const Body& given = body(indices);
    Shape distinct = given.shape;
    for (int i = 0; i < distinct.rank(); ++i)
        if (given.strides[i] == 0 && distinct[i] > 1) distinct = distinct.with(i, 1);
    const Index* const first = elements<Index>(indices);
    const Index extent = shape[axis], count = distinct.numel();
    const bool is_dense = given.contiguous;
    for (Index i = 0; i < count; ++i) {
        const Index index = first[is_dense ? i : strided_offset(i, distinct, given.strides)];
        if (index < -extent || index >= extent) resolve_index(index, shape, axis);
    }
}

/// Runs a kernel of kernels/map/indexing.hpp.
NABLA_LAZY void run_indexed(IndexedKernel kernel, const Tensor& plain, const Tensor& indices, const Tensor& indexed,
                            int axis) {
    if (shape_of(indices).numel() == 0) return;
    const Body& x = body(indexed);
    const Strides others = x.strides.with(axis, 0);
    if (!kernel({shape_of(indices),
                 {view_of(plain), view_of(indices), {x.data, x.dtype, others.begin()}},
                 {x.shape[axis], x.strides[axis]}}))
        require_in_range(indices, x.shape, axis);
}

#ifdef NABLA_VULKAN
namespace gpu {
NABLA_LAZY void scatter_over(const Tensor& target, const Tensor& indices, const Tensor& values, int axis);
} // namespace gpu
#endif

/// Writes to `target`, which nobody else may see, values of its dtype.
NABLA_LAZY void scatter_over(const Tensor& target, const Tensor& indices, const Tensor& values, int axis) {
    NABLA_ON_DEVICE((target), gpu::scatter_over(target, indices, values, axis));
    run_indexed(scatter_elements<>, values, indices, target, axis);
}

/// Adds to `total`, which nobody else may see, and is F32, F64 or I64.
NABLA_LAZY void scatter_into(const Tensor& total, const Tensor& indices, const Tensor& values, int axis) {
    NABLA_ON_DEVICE((total, indices, values), gpu::scatter_into(total, indices, values, axis));
    const DType dtype = body(total).dtype;
    // Many values may land on one element, and cannot be summed in blocks.
    if (dtype == DType::F32 && shape_of(indices)[axis] > 4096 && shape_of(indices).numel() >= shape_of(total).numel()) {
        const Tensor wide = copy_of(total, DType::F64);
        scatter_into(wide, indices, values, axis);
        return overwrite(total, wide);
    }
    run_indexed(with_compute_type(dtype, [](auto type) { return &scatter_add_elements<decltype(type)>; }),
                cast(values, dtype), indices, total, axis);
}

/// y[i, j] = x[indices[i, j], j] along axis 0, and so on. The indices are what `kernel_indices` gives.
struct Gather : Linear<2> {
    static constexpr const char* name = "gather";
    static constexpr int constant_inputs = 1;
    static constexpr bool checks_values = true;
    struct Attributes {
        int axis;
    };

    NABLA_LAZY static Spec infer(Attributes, const Tensor& x, const Tensor& indices) {
        return {shape_of(indices), body(x).dtype};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& x, const Tensor& indices, const Tensor& y) {
        run_indexed(gather_elements<>, y, indices, x, a.axis);
        if (may_hold_other_bytes(x)) overwrite(y, copy_of(y, DType::Bool));
    }
    NABLA_LAZY static bool eval_on_device(Attributes a, const Tensor& x, const Tensor& indices, const Tensor& y);

    NABLA_LAZY static Var gradient(Attributes a, Step& step);
};
NABLA_PRIMITIVE(Gather);

/// `base`, with each of `values` added where Gather would have read it.
struct ScatterAdd : Linear<3> {
    static constexpr const char* name = "scatter_add";
    static constexpr int constant_inputs = 1;
    static constexpr int reusable_inputs = 1;
    static constexpr bool evals_anywhere = true;
    static constexpr bool checks_values = true;
    using Attributes = Gather::Attributes;

    NABLA_LAZY static Spec infer(Attributes, const Tensor& base, const Tensor& values, const Tensor&) {
        return {shape_of(base), arithmetic_type(promote(body(base).dtype, body(values).dtype))};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& base, const Tensor& values, const Tensor& indices,
                                const Tensor& y) {
        const DType dtype = compute_type(body(y).dtype);
        const Tensor total = dtype == body(y).dtype ? y : uninitialized(shape_of(y), dtype, device_of(y));
        if (&body(total) != &body(base)) overwrite(total, base);
        scatter_into(total, indices, values, a.axis);
        if (dtype != body(y).dtype) overwrite(y, total);
    }

    NABLA_LAZY static void gradient(Attributes a, Step& step) {
        if (step.needs(0)) step.give(0, step.upstream);
        if (step.needs(1)) step.give(1, apply<Gather>(a, step.upstream, step.constant_input(2)));
    }
};
NABLA_PRIMITIVE(ScatterAdd);

template <class>
Var Gather::gradient(Attributes a, Step& step) {
    return apply<ScatterAdd>(a, step.take_total(0), step.upstream, step.constant_input(1));
}

/// PyTorch's rule for gather and scatter. `except` is the indexed axis, or -1.
inline void require_within(const Shape& indices, const Shape& shape, int except) {
    if (indices.rank() != shape.rank())
        fail<ShapeError>("the indices must have rank ", shape.rank(), "; take() needs no such match");
    for (int axis = 0; axis < shape.rank(); ++axis)
        if (axis != except && indices[axis] > shape[axis])
            fail<ShapeError>("the indices are longer than ", shape, " along axis ", axis);
}

template <class Self>
template <class Indices>
For<Self, Indices> IndexMethods<Self>::gather(const Indices& indices, Axis axis) const {
    const Call call("gather", self(), indices);
    if (is_scalar_along(self(), axis)) return this->unsqueeze(0).gather(indices, 0);
    if (shape_of(indices).rank() == 0 && shape_of(self()).rank() == 1) return take(indices, axis);
    const Shape& shape = shape_of(self());
    const int along = resolve_axis(axis, shape.rank());
    require_within(shape_of(indices), shape, along);
    return apply<Gather>({along}, self(), kernel_indices(value_of(indices), value_of(self()), along));
}

/// `take` for indices that the kernels can use. It is a gather whose indices repeat along every other axis.
template <class X>
X take_in_range(const X& x, const Tensor& indices, int axis) {
    const Shape &shape = shape_of(x), &picks = shape_of(indices);
    Dims target = shape.without(axis);
    for (int i = 0; i < picks.rank(); ++i) target = target.inserted(axis + i, picks[i]);
    const Tensor lined_up = along_axis(indices, axis, shape.rank());
    X taken = apply_as<Gather>("take", {axis}, x, lined_up.broadcast_to(shape.with(axis, picks.numel())));
    return picks.rank() == 1 ? taken : taken.reshape(target);
}

template <class Self>
template <class Indices>
For<Self, Indices> IndexMethods<Self>::take(const Indices& indices, Axis axis) const {
    const Call call("take", self(), indices);
    if (is_scalar_along(self(), axis)) return this->unsqueeze(0).take(indices, 0);
    const int along = resolve_axis(axis, shape_of(self()).rank());
    return take_in_range(self(), kernel_indices(value_of(indices), value_of(self()), along), along);
}

/// The checked operands of a scatter, both in one shape. As in PyTorch, values beyond that of the indices are left out.
/// A value of rank 0 serves every index.
template <class Values>
struct Scattering {
    int axis;
    Tensor indices;
    Values values;

    Scattering(const Tensor& x, const Tensor& given, const Values& all, Axis along)
        : axis(resolve_axis(along, shape_of(x).rank())), indices(given), values(all) {
        if (shape_of(x).rank() == 1 && shape_of(given).rank() == 0) indices = given.unsqueeze(0);
        const Shape picks = shape_of(indices);
        require_within(picks, shape_of(x), axis);
        if (shape_of(all).rank() == 0) values = all.on(device_of(x)).broadcast_to(picks);
        if (shape_of(values).rank() != picks.rank()) fail<ShapeError>("the values must have the rank of the indices");
        require_within(picks, shape_of(values), -1);
        for (int i = 0; i < picks.rank(); ++i)
            if (picks[i] < shape_of(values)[i]) values = values.narrow(i, 0, picks[i]);
        indices = kernel_indices(indices, x, axis);
    }
};

template <class Self>
template <class Indices, class Values>
For<Joint<Self, Values>, Indices> IndexMethods<Self>::scatter_add(const Indices& indices, const Values& values,
                                                                  Axis axis) const {
    const Call call("scatter_add", self(), indices, values);
    if (is_scalar_along(self(), axis)) return this->unsqueeze(0).scatter_add(indices, values, 0).squeeze(0);
    const Scattering<Values> s(value_of(self()), value_of(indices), values, axis);
    return apply<ScatterAdd>({s.axis}, self(), s.values, s.indices);
}

struct OneHot : Discrete<1> {
    static constexpr const char* name = "one_hot";
    static constexpr bool checks_values = true;
    struct Attributes {
        Index classes;
        Attribute<DType> dtype;
    };

    NABLA_LAZY static Spec infer(Attributes a, const Tensor& labels) {
        return {shape_of(labels).inserted(-1, a.classes), a.dtype};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& labels, const Tensor& y) {
        const Tensor numbers = whole_numbers(labels);
        const Index size = size_of(a.dtype);
        std::memset(elements<char>(y), 0, to_size(shape_of(y).numel() * size));
        for (Index i = 0; i < shape_of(labels).numel(); ++i) {
            const Index label = elements<Index>(numbers)[i];
            if (label < 0 || label >= a.classes)
                fail<ShapeError>("class ", label, " is out of range for ", a.classes, " classes");
            store_number(elements<char>(y) + (i * a.classes + label) * size, a.dtype, 1);
        }
    }
    NABLA_LAZY static bool eval_on_device(Attributes a, const Tensor& labels, const Tensor& y);
};
NABLA_PRIMITIVE(OneHot);

template <class Self>
Tensor IndexMethods<Self>::one_hot(Integer classes, DType dtype) const {
    return apply<OneHot>({classes, dtype}, self());
}

} // namespace nabla::detail
