// Further activation functions: x times a gate, and the gates themselves.
#pragma once

#include "../kernels/simd/exponentials.hpp"
#include "activations.hpp"

namespace nabla::detail {
namespace op {

struct LogSigmoid : Elementwise<1, Typing::Float, Keep::Inputs, 12> {
    static constexpr OpNames names{81, "log_sigmoid"};
    NABLA_GLSL("minimum(x, 0) - soft_margin(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return x.at_most(0) - vec::soft_margin(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return (-s.x).sigmoid() * s.upstream;
    }
};

/// ONNX's HardSigmoid has another slope by default.
struct Hardsigmoid : Elementwise<1, Typing::Float, Keep::Inputs, 2> {
    static constexpr OpNames names{78, "hardsigmoid"};
    NABLA_GLSL("hard_sigmoid(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return ((x + 3).at_least(0).at_most(6) * (1.0 / 6)).fenced();
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return where(s.x.abs().lt(3), std::move(s.upstream) / 6, 0);
    }
};

struct HardswishBackward : Elementwise<2, Typing::Float, Keep::Inputs, 2> {
    static constexpr OpNames names{86, "hardswish_backward"};
    NABLA_GLSL("is_at_most(y, -3) ? 0 : is_at_most(3, y) ? x : x * ((y + 1.5) / 3)");
    template <class V>
    NABLA_INLINE static V forward(const V& upstream, const V& x) {
        return V::select(x <= -3, 0, upstream * V::select(x >= 3, 1, (x + 1.5) * (1.0 / 3)));
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        if (s.wrt == 0) return elementwise<HardswishBackward, X>(s.upstream, s.y);
        return where(s.y.abs().lt(3), s.x * s.upstream / 3, 0);
    }
};

/// Howard et al., "Searching for MobileNetV3", 2019.
struct Hardswish : Elementwise<1, Typing::Float, Keep::Inputs, 2> {
    static constexpr OpNames names{79, "hardswish", "HardSwish"};
    NABLA_GLSL("x * hard_sigmoid(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return x * Hardsigmoid::forward(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return elementwise<HardswishBackward, X>(std::move(s.upstream), s.x);
    }
};

/// tanh(softplus(x)) as a ratio of polynomials in e^x, which is written as p / q so that neither is above 1.
template <class V>
struct MishGate {
    V p, q;
    V numerator, denominator;

    NABLA_INLINE explicit MishGate(const V& x) {
        const V decay = vec::exp_of_negative(-x.abs());
        p = V::select(x > 0, 1, decay);
        q = V::select(x > 0, decay, 1);
        numerator = p * V::fma(q, 2, p);
        denominator = V::fma(q + q, q, numerator);
    }
};

/// The slope of mish is exactly 0 or 1 beyond this, where a product with x could overflow.
inline constexpr double mish_reach = 1000;

struct MishBackward : Elementwise<2, Typing::Float, Keep::Inputs, 12> {
    static constexpr OpNames names{87, "mish_backward"};
    NABLA_GLSL("x * mish_slope(minimum(maximum(y, -1000), 1000))");
    template <class V>
    NABLA_INLINE static V forward(const V& upstream, const V& unbounded) {
        const V x = unbounded.at_least(-mish_reach).at_most(mish_reach);
        const MishGate<V> gate(x);
        const V rise = x * 4 * gate.q * gate.q * gate.p * (gate.p + gate.q);
        return upstream * (V::fma(gate.numerator, gate.denominator, rise) / (gate.denominator * gate.denominator));
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        if (s.wrt == 0) return elementwise<MishBackward, X>(s.upstream, s.y);
        const X x = s.y.clamp(-mish_reach, mish_reach), soft = -(-x).log_sigmoid(), gate = soft.tanh(),
                slope = x.sigmoid();
        const X bend = (((-x).sigmoid() - gate * slope * 2) * x + 2) * slope;
        return elementwise<TanhBackward, X>(bend, soft, value_of(gate)) * s.x * s.upstream;
    }
};

/// Misra, "Mish: a self regularized non-monotonic activation function", 2019.
struct Mish : Elementwise<1, Typing::Float, Keep::Inputs, 8> {
    static constexpr OpNames names{80, "mish", "Mish"};
    NABLA_GLSL("x * mish_gate(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        const MishGate<V> gate(x);
        return x * (gate.numerator / gate.denominator).fenced();
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return elementwise<MishBackward, X>(std::move(s.upstream), s.x);
    }
};

/// leaky_relu with slopes that are learned (He et al., "Delving deep into rectifiers", 2015).
struct Prelu : Elementwise<2, Typing::Float, Keep::Inputs> {
    static constexpr OpNames names{88, "prelu", "PRelu"};
    NABLA_GLSL("is_less(0, x) ? x : x * y");
    using SameValuesAs = LeakyRelu;
    template <class X>
    static X gradient(Saved<X>& s) {
        return s.wrt == 0 ? LeakyRelu::gradient(s) : where(s.x.gt(0), 0, s.x * s.upstream);
    }
};

} // namespace op

template <class Self>
template <class Slopes>
Joint<Self, Slopes> Operations<Self>::prelu(const Slopes& slopes) const {
    const Call call("prelu", self(), slopes);
    const Shape& shape = shape_of(self());
    const Index channels = shape.rank() > 1 ? shape[1] : 1, count = shape_of(slopes).numel();
    if (shape_of(slopes).rank() > 1 || (count != 1 && count != channels))
        fail<ShapeError>("it takes one slope, or a vector with one for each channel along axis 1");
    Dims along_channels;
    for (int axis = 0; axis < shape.rank(); ++axis) along_channels.push_back(axis == 1 ? count : 1);
    return elementwise<op::Prelu, Joint<Self, Slopes>>(self(), slopes.reshape(along_channels));
}

} // namespace nabla::detail
