// Extremes, and where they stand. NaN counts as the extreme in both directions.
#pragma once

#include "../kernels/reduce/locate.hpp"
#include "conversion.hpp"
#include "indexing.hpp"
#include "sums.hpp"

namespace nabla::detail {

inline void require_elements(Index count) {
    if (count == 0) fail<ShapeError>("an empty axis has no largest or smallest element");
}

/// Finds the first extremes in a dtype that has no kernel. F64 holds all of its values, so a short stretch of the axis
/// is converted at a time, and no widened copy of the tensor is made.
template <class Reducer>
void locate_in_stretches(const Tensor& x, int axis, const Tensor& positions) {
    constexpr Index capacity = is_compact ? 16 : 256;
    const Body& from = body(x);
    const Index length = from.shape[axis], stride = from.strides[axis], size = size_of(from.dtype);
    const TileCopy read = tile_reader(DType::F64, from.dtype);
    const Body& to = body(positions);
    parallel_ranges(shape_of(positions).numel(), length, [&](Index begin, Index end) {
        for (Index i = begin; i < end; ++i) {
            char* const line = from.data + strided_offset(i, shape_of(positions), from.strides) * size;
            double values[capacity], best = 0;
            Index position = 0;
            for (Index first = 0; first < length; first += capacity) {
                const Index count = std::min(capacity, length - first);
                read({reinterpret_cast<char*>(values), 0, 1}, {line + first * stride * size, 0, stride}, 1, count);
                for (Index k = 0; k < count; ++k) {
                    if (first + k > 0 && !is_more_extreme<Reducer>(values[k], best)) continue;
                    best = values[k];
                    position = first + k;
                }
            }
            store_number(to.data + i * size_of(to.dtype), to.dtype, position);
        }
    });
}

/// The position of the first extreme along an axis, which goes.
template <class Reducer>
struct Locating : Discrete<1> {
    struct Attributes {
        Index axis;
        Attribute<DType> dtype;
    };

    static Spec infer(Attributes a, const Tensor& x) {
        if (is_scalar_along(x, a.axis)) return {Shape(), a.dtype};
        const Index length = shape_of(x)[a.axis];
        if (!holds_whole_numbers(a.dtype, 0, length - 1))
            fail<DTypeError>(DType(a.dtype), " cannot hold every position of an axis of ", length,
                             "; ask for DType::I64");
        require_elements(length);
        return {shape_of(x).without(a.axis), a.dtype};
    }

    static void eval(Attributes a, const Tensor& x, const Tensor& y) {
        const Shape& shape = shape_of(x);
        if (shape.rank() == 0) return store_number(elements<char>(y), a.dtype, 0);
        if (shape.numel() == 0) return;
        const int axis = resolve_axis(a.axis, shape.rank());
        const DType stored = body(x).dtype;
        if (stored != compute_type(stored))
            return locate_in_stretches<Reducer>(x, axis, reshaped(y, shape.with(axis, 1)));
        const Tensor positions = a.dtype == DType::I64 ? y : uninitialized(shape_of(y), DType::I64);
        with_compute_type(stored, [&](auto type) {
            locate_extremes<Reducer>(elements<decltype(type)>(dense(x, stored)), elements<Index>(positions),
                                     split_at(shape, axis, axis + 1));
        });
        if (a.dtype != DType::I64) overwrite(y, positions);
    }
    static bool eval_on_device(Attributes a, const Tensor& x, const Tensor& y);
};

struct Argmax : Locating<MaxReducer> {
    static constexpr const char* name = "argmax";
};
NABLA_PRIMITIVE(Argmax);

struct Argmin : Locating<MinReducer> {
    static constexpr const char* name = "argmin";
};
NABLA_PRIMITIVE(Argmin);

template <class Self>
Tensor ReductionMethods<Self>::argmax(Axis axis, DType dtype) const {
    return apply<Argmax>({axis, dtype}, self());
}

template <class Self>
Tensor ReductionMethods<Self>::argmax(Axis axis, Flag keep_dims, DType dtype) const {
    const Tensor positions = argmax(axis, dtype);
    return keep_dims && shape_of(self()).rank() > 0 ? positions.unsqueeze(axis) : positions;
}

template <class Self>
Tensor ReductionMethods<Self>::argmin(Axis axis, DType dtype) const {
    return apply<Argmin>({axis, dtype}, self());
}

template <class Self>
Tensor ReductionMethods<Self>::argmin(Axis axis, Flag keep_dims, DType dtype) const {
    const Tensor positions = argmin(axis, dtype);
    return keep_dims && shape_of(self()).rank() > 0 ? positions.unsqueeze(axis) : positions;
}

template <class Self>
Tensor ReductionMethods<Self>::argmax(DType dtype) const {
    const Call call("argmax", self());
    return value_of(self()).reshape(1, -1).argmax(1, dtype);
}

template <class Self>
Tensor ReductionMethods<Self>::argmin(DType dtype) const {
    const Call call("argmin", self());
    return value_of(self()).reshape(1, -1).argmin(1, dtype);
}

/// A column that tells where the first extreme of each row is. `Locate` is Argmax or Argmin.
template <class Locate>
Tensor extreme_columns(const Tensor& rows) {
    return apply<Locate>({1, DType::I64}, rows).unsqueeze(1);
}

/// Zeros in the shape of `x`, but for `upstream` at the first extreme of each reduction.
template <class Locate, class X>
X at_extremes(const Tensor& x, const X& upstream, const Reduction& reduction) {
    const Tensor rows = reduction.as_rows(x), columns = extreme_columns<Locate>(rows);
    return reduction.from_rows(apply<ScatterAdd>({1}, filled(shape_of(rows), 0, body(upstream).dtype, device_of(x)),
                                                 upstream.reshape(shape_of(columns)), columns));
}

template <class Reducer, class Locate>
struct Extreme : Reducing<Nonlinear<1, Keep::Inputs>> {
    static Spec infer(ReducedAxes axes, const Tensor& x) {
        require_elements(Reduction(shape_of(x), axes).count());
        return reduced_spec(x, axes, arithmetic_type(body(x).dtype));
    }

    static void eval(ReducedAxes axes, const Tensor& x, const Tensor& y) {
        reduce_into<Reducer>(y, x, Reduction(shape_of(x), axes), compute_type(body(x).dtype));
    }

    static Var gradient(ReducedAxes axes, Step& step) {
        return at_extremes<Locate>(value_of(step.input(0)), step.upstream, Reduction(step.input_shape(0), axes));
    }
};

struct MaxOver : Extreme<MaxReducer, Argmax> {
    static constexpr const char* name = "max";
};
NABLA_PRIMITIVE(MaxOver);
NABLA_REDUCTION(Self, max, MaxOver)

struct MinOver : Extreme<MinReducer, Argmin> {
    static constexpr const char* name = "min";
};
NABLA_PRIMITIVE(MinOver);
NABLA_REDUCTION(Self, min, MinOver)

struct MaxAxisBackward : Reducing<Nonlinear<2, Keep::First>> {
    static constexpr const char* name = "max_axis_backward";

    NABLA_LAZY static Spec infer(ReducedAxes axes, const Tensor& x, const Tensor& upstream) {
        const Reduction reduction(shape_of(x), axes);
        if (shape_of(upstream) != reduction.output() && shape_of(upstream) != reduction.keeping().output())
            fail<ShapeError>("the upstream gradient must have the shape of the maxima, ", reduction.output());
        return {shape_of(x), arithmetic_type(body(upstream).dtype)};
    }

    NABLA_LAZY static void eval(ReducedAxes axes, const Tensor& x, const Tensor& upstream, const Tensor& y) {
        overwrite(y, at_extremes<Argmax>(x, upstream, Reduction(shape_of(x), axes)));
    }

    NABLA_LAZY static void gradient(ReducedAxes axes, Step& step) {
        if (step.needs(0)) step.give(0, step.upstream.zeros_like()); // it is a step function of x
        if (!step.needs(1)) return;
        const Reduction reduction(shape_of(step.upstream), axes);
        const Tensor columns = extreme_columns<Argmax>(reduction.as_rows(value_of(step.input(0))));
        step.give(1, apply<Gather>({1}, reduction.as_rows(step.upstream), columns).reshape(step.input_shape(1)));
    }
};
NABLA_PRIMITIVE(MaxAxisBackward);

template <class Self>
template <class Upstream>
Joint<Self, Upstream> ReductionMethods<Self>::max_axis_backward(const Upstream& upstream, Axis axis) const {
    const Call call("max_axis_backward", self(), upstream);
    return apply<MaxAxisBackward>(reduced_axes(shape_of(self()).rank(), axis.value, false), self(), upstream);
}

} // namespace nabla::detail
