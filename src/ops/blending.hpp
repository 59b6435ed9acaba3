// Operations that make each element from parts of others: between two values, within bounds, or with another's sign.
#pragma once

#include "arithmetic.hpp"

namespace nabla::detail {
namespace op {

/// It steps from the nearer end, so weights of 0 and 1 give the ends exactly. If the span overflows, it weighs both.
struct Lerp : Elementwise<3, Typing::Float, Keep::Inputs, 2> {
    static constexpr OpNames names{82, "lerp"};
    NABLA_GLSL("interpolated(x, y, z)");
    template <class V>
    NABLA_INLINE static V forward(const V& start, const V& end, const V& weight) {
        const V span = (end - start).fenced(), complement = (V(1) - weight).fenced();
        const auto is_early = weight < 0.5;
        const V result = V::fma(V::select(is_early, weight, -complement), span, V::select(is_early, start, end));
        return V::select(span.is_finite(), result, V::fma(start, complement, (end * weight).fenced()));
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        if (s.wrt == 0) return (1 - s.z.dtype(s.upstream.dtype())) * s.upstream;
        return (s.wrt == 1 ? s.z : s.y.dtype(s.upstream.dtype()) - s.x) * s.upstream;
    }
};

struct Copysign : Elementwise<2, Typing::Float, Keep::Both, 2> {
    static constexpr OpNames names{83, "copysign"};
    NABLA_GLSL("with_sign(x, y)");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return x.with_sign_of(y);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return s.wrt == 0 ? s.x.detach().sign() * s.output.detach().sign() * s.upstream : s.upstream.zeros_like();
    }
};

/// The operands are x, what stands for NaN, and what for infinity. That takes a minus along.
struct NanToNum : Elementwise<3, Typing::Float, Keep::Inputs, 2> {
    static constexpr OpNames names{89, "nan_to_num"};
    NABLA_GLSL("is_finite(x) ? x : is_nan(x) ? y : is_less(0, x) ? z : -z");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& nan, const V& posinf) {
        return V::select(x.is_finite(), x, V::select(x.is_infinite(), V::select(x > 0, posinf, -posinf), nan));
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return where(s.x.isfinite(), std::move(s.upstream), 0);
    }
};

/// Bounds that are tensors get the gradient where they are picked.
struct ClampByTensors : Clamp {
    using SameValuesAs = Clamp;
    template <class X>
    static X gradient(Saved<X>& s) {
        if (s.wrt == 0) return Clamp::gradient(s);
        return where(s.wrt == 1 ? s.x.lt(s.y) * s.y.le(s.z) : s.z.lt(s.x) + s.z.lt(s.y), s.upstream, 0);
    }
};

} // namespace op

template <class Self>
template <class Bound>
Mixed<Self, Bound> Operations<Self>::clamp_min(const Bound& lo) const {
    const Call call("clamp_min", self(), lo);
    return maximum(lo);
}

template <class Self>
template <class Bound>
Mixed<Self, Bound> Operations<Self>::clamp_max(const Bound& hi) const {
    const Call call("clamp_max", self(), hi);
    return minimum(hi);
}

template <class Self>
Self Operations<Self>::nan_to_num(Scalar nan, std::optional<Scalar> posinf, std::optional<Scalar> neginf) const {
    const Call call("nan_to_num", self());
    const DType dtype = body(self()).dtype;
    if (!is_float(dtype)) return self();
    const double largest = dtype == DType::F64   ? 0x1.fffffffffffffp1023
                           : dtype == DType::F32 ? 0x1.fffffep127
                           : dtype == DType::F16 ? 65504
                                                 : 0x1.fep127;
    Self result = elementwise<op::NanToNum, Self>(self(), nan, posinf ? *posinf : largest).dtype(dtype);
    if (!posinf && !neginf) return result;
    return where(eq(-positive_infinity<double>()), neginf ? *neginf : -largest, std::move(result));
}

} // namespace nabla::detail
