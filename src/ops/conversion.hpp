// The same values in another dtype, layout or place.
#pragma once

#include "define.hpp"

namespace nabla::detail {

/// A contiguous copy, in another dtype or on another device but not both.
struct Copy : Linear<1> {
    static constexpr const char* name = "clone";
    static constexpr bool evals_anywhere = true;
    struct Attributes {
        Attribute<DType> dtype;
        Attribute<Device> device;
    };

    NABLA_LAZY static Spec infer(Attributes a, const Tensor& x) { return {shape_of(x), a.dtype, Device(a.device)}; }
    NABLA_LAZY static void eval(Attributes, const Tensor& x, const Tensor& y) { fill_from(y, x); }
    /// `Step::give` converts it, and moves it back.
    NABLA_LAZY static Var gradient(Attributes, Step& step) { return std::move(step.upstream); }
};
NABLA_PRIMITIVE(Copy);

template <class Self>
Self Inspection<Self>::dtype(DType target) const {
    if (value_of(self()).defined() && body(self()).dtype == target) return self();
    return apply_as<Copy>("dtype", {target, device_of(self())}, self());
}

template <class Self>
Self Inspection<Self>::on(Device target) const {
    const Call call("on", self());
    return device_of(self()) == target ? self() : apply_as<Copy>("on", {body(self()).dtype, target}, self());
}

template <class Self>
Self Inspection<Self>::contiguous() const {
    const Call call("contiguous", self());
    if (body(self()).contiguous) return self();
    return apply_as<Copy>("contiguous", {body(self()).dtype, device_of(self())}, self());
}

template <class Self>
Self Inspection<Self>::clone() const {
    const Call call("clone", self());
    return apply<Copy>({body(self()).dtype, device_of(self())}, self());
}

} // namespace nabla::detail
