// Finding, reading and filling the elements that a mask chooses.
#pragma once

#include "../kernels/map/nonzero.hpp"
#include "regions.hpp"
#include "sums.hpp"

namespace nabla::detail {

/// The count is on the CPU, where it is about to become an extent.
struct CountTrue : Discrete<1> {
    static constexpr const char* name = "count_true";

    NABLA_LAZY static Spec infer(Attributes, const Tensor&) { return {Shape(), DType::I64, Device::cpu()}; }

    NABLA_LAZY static void eval(Attributes, const Tensor& mask, const Tensor& y) {
        *elements<Index>(y) = count_true(elements<std::uint8_t>(dense(mask, DType::Bool)), shape_of(mask).numel());
    }
};
NABLA_PRIMITIVE(CountTrue);

struct Nonzero : Discrete<1> {
    static constexpr const char* name = "nonzero";
    static constexpr bool checks_values = true;
    struct Attributes {
        Index count;
    };

    NABLA_LAZY static Spec infer(Attributes a, const Tensor& mask) {
        return {Shape(a.count, shape_of(mask).rank()), DType::I64};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& mask, const Tensor& y) {
        if (shape_of(mask).rank() == 0) return;
        const Tensor bytes = dense(mask, DType::Bool);
        if (locate_true(elements<std::uint8_t>(bytes), shape_of(mask), elements<Index>(y), a.count) != a.count)
            fail<ShapeError>("the mask no longer has ", a.count, " true elements");
    }
};
NABLA_PRIMITIVE(Nonzero);

template <class Self>
Tensor IndexMethods<Self>::nonzero() const {
    const Call call("nonzero", self());
    const Tensor& x = value_of(self());
    const Tensor mask = (body(x).dtype == DType::Bool ? x : x.ne(0)).contiguous();
    return apply<Nonzero>({static_cast<Index>(apply<CountTrue>({}, mask).item())}, mask);
}

/// The positions of the true elements, with the last axis fastest.
NABLA_LAZY Tensor flat_nonzero(const Tensor& mask) { return mask.reshape(-1).nonzero().reshape(-1); }

template <class Self>
Tensor IndexMethods<Self>::count_nonzero() const {
    const Call call("count_nonzero", self());
    return value_of(self()).ne(0).sum();
}

template <class Self>
Tensor IndexMethods<Self>::count_nonzero(const Axes& axes, Flag keep_dims) const {
    const Call call("count_nonzero", self());
    return value_of(self()).ne(0).sum(axes, keep_dims);
}

template <class Self>
template <class Mask>
For<Self, Mask> IndexMethods<Self>::masked_select(const Mask& mask) const {
    const Call call("masked_select", self(), mask);
    require_mask(body(mask).dtype);
    const Shape shape = broadcast_shape(shape_of(self()), shape_of(mask));
    Region all = Region::corner(shape, 0);
    all.picked = shape.rank();
    return apply_as<Pick>("masked_select", all, this->broadcast_to(shape),
                          flat_nonzero(value_of(mask).on(device_of(self())).broadcast_to(shape)));
}

/// A number that is to fill elements of this dtype. A tensor stands for itself.
template <class Value>
decltype(auto) as_filling(const Value& value, [[maybe_unused]] DType dtype) {
    if constexpr (is_array<Value>) {
        return value;
    } else {
        if (dtype != DType::Bool) op::require_pickable(value, dtype, true, true);
        return Tensor::full({}, value, dtype);
    }
}

template <class Self>
template <class Mask, class Value>
For<Mixed<Self, Value>, Mask> IndexMethods<Self>::masked_fill(const Mask& mask, const Value& value) const {
    const Call call("masked_fill", self(), mask, value);
    return where(value_of(mask), as_filling(value, body(self()).dtype), self());
}

} // namespace nabla::detail
