// Activation functions. The commonest have a fused backward kernel, which is an operation with a gradient of its own.
#pragma once

#include "../kernels/simd/error_function.hpp"
#include "comparisons.hpp"

namespace nabla::detail {
namespace op {

struct ReluBackward : Elementwise<2, Typing::Arithmetic, Keep::Inputs> {
    static constexpr OpNames names{44, "relu_backward"};
    NABLA_GLSL("is_at_most(y, 0) ? 0 : x");
    template <class V>
    NABLA_INLINE static V forward(const V& upstream, const V& x) {
        return V::select(x <= 0, 0, upstream);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return s.wrt == 0 ? s.upstream.relu_backward(s.y) : s.upstream.zeros_like();
    }
};

struct Relu : Elementwise<1, Typing::Arithmetic, Keep::Output> {
    static constexpr OpNames names{27, "relu", "Relu", {"Relu"}};
    NABLA_GLSL("is_at_most(x, 0) ? 0 : x");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return V::select(x <= 0, 0, x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return elementwise<ReluBackward, X>(std::move(s.upstream), s.output);
    }
};

/// The slopes of tanh and sigmoid come cheaply from their outputs, until those are this close to 1 and have lost too
/// many digits. There they are computed from the input. So the two operations for their gradients take the upstream
/// gradient, the input and the output, but the output is only a constant that saves work.
inline constexpr double saturation_gap = 1.0 / 32;

struct TanhBackward : Elementwise<3, Typing::Float, Keep::Inputs, 2> {
    static constexpr OpNames names{45, "tanh_backward"};
    NABLA_GLSL("x * (4 * sigmoid(2 * y) * sigmoid(-2 * y))");
    template <class V>
    NABLA_INLINE static V forward(const V& upstream, const V& x, const V& y) {
        V slope = V::fma(-y, y, 1);
        const auto is_saturated = slope < saturation_gap;
        if (V::any(is_saturated)) slope = V::select(is_saturated, vec::sigmoid_slope(x + x) * 4, slope);
        return upstream * slope;
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return elementwise<TanhBackward, X>(s.wrt == 0 ? s.upstream : s.y.tanh() * -2 * s.x * s.upstream, s.y, s.z);
    }
};

struct Tanh : Elementwise<1, Typing::Float, Keep::Both, 6>, OftenHot {
    static constexpr OpNames names{25, "tanh", "Tanh", {"Tanh"}};
    NABLA_GLSL("hyperbolic_tangent(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::tanh(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return elementwise<TanhBackward, X>(std::move(s.upstream), s.x, value_of(s.output));
    }
};

struct SigmoidBackward : Elementwise<3, Typing::Float, Keep::Inputs, 2> {
    static constexpr OpNames names{46, "sigmoid_backward"};
    NABLA_GLSL("x * (z * sigmoid(-y))");
    template <class V>
    NABLA_INLINE static V forward(const V& upstream, const V& x, const V& y) {
        const V gap = (V(1) - y).fenced();
        V slope = y * gap;
        if (V::any(gap < saturation_gap)) slope = V::select(gap < saturation_gap, vec::sigmoid_slope(x), slope);
        return upstream * slope;
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return elementwise<SigmoidBackward, X>(s.wrt == 0 ? s.upstream : (s.y.sigmoid() * -2 + 1) * s.x * s.upstream,
                                               s.y, s.z);
    }
};

struct Sigmoid : Elementwise<1, Typing::Float, Keep::Both, 6>, OftenHot {
    static constexpr OpNames names{26, "sigmoid", "Sigmoid", {"Sigmoid"}};
    NABLA_GLSL("sigmoid(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::sigmoid(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return elementwise<SigmoidBackward, X>(std::move(s.upstream), s.x, value_of(s.output));
    }
};

struct SiluBackward : Elementwise<2, Typing::Float, Keep::Inputs, 8> {
    static constexpr OpNames names{47, "silu_backward"};
    NABLA_GLSL("x * gated_slope(y, y)");
    template <class V>
    NABLA_INLINE static V forward(const V& upstream, const V& x) {
        const V gate = vec::sigmoid(x);
        return upstream * V::fma(x * gate, V(1) - gate, gate);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        if (s.wrt == 0) return elementwise<SiluBackward, X>(s.upstream, s.y);
        const X gate = s.y.sigmoid();
        return elementwise<SigmoidBackward, X>((gate * -2 + 1) * s.y + 2, s.y, value_of(gate)) * s.x * s.upstream;
    }
};

struct Silu : Elementwise<1, Typing::Float, Keep::Inputs, 6> {
    static constexpr OpNames names{28, "silu", "Swish"};
    NABLA_GLSL("x * sigmoid(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return x * vec::sigmoid(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return elementwise<SiluBackward, X>(std::move(s.upstream), s.x);
    }
};

struct Softplus : Elementwise<1, Typing::Float, Keep::Inputs, 12> {
    static constexpr OpNames names{29, "softplus", "Softplus", {"Softplus"}};
    NABLA_GLSL("is_less(20, x) ? x : log1p(exponential(x))");
    static constexpr double linear_above = 20; // as in PyTorch
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return V::select(x > linear_above, x, vec::log1p(vec::exp(x)));
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return where(s.x.gt(linear_above), 1, s.x.sigmoid()) * s.upstream;
    }
};

struct GeluBackward : Elementwise<2, Typing::Float, Keep::Inputs, 14> {
    static constexpr OpNames names{48, "gelu_backward"};
    NABLA_GLSL("x * (y * 0.39894228 * exponential(-0.5 * y * y) + normal_distribution(y))");
    template <class V>
    NABLA_INLINE static V forward(const V& upstream, const V& x) {
        return upstream * V::fma(x, vec::normal_density(x), vec::normal_distribution(x));
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        if (s.wrt == 0) return elementwise<GeluBackward, X>(s.upstream, s.y);
        const X square = s.y.clamp(-40, 40).square(); // the density is 0 beyond, and the square could overflow
        return (square * -0.5).exp() * vec::density_at_zero * (square * -1 + 2) * s.x * s.upstream;
    }
};

/// x times the normal distribution function (Hendrycks and Gimpel, "Gaussian error linear units", 2016).
struct Gelu : Elementwise<1, Typing::Float, Keep::Inputs, 8> {
    static constexpr OpNames names{30, "gelu", "Gelu"};
    NABLA_GLSL("x * normal_distribution(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return x * vec::normal_distribution(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return elementwise<GeluBackward, X>(std::move(s.upstream), s.x);
    }
};

/// That paper's x/2 (1 + tanh(u)) is x sigmoid(linear x + cubic x^3), which does not cancel for negative x.
struct GeluGate {
    static constexpr double linear = 1.5957691216057308; // 2 sqrt(2 / pi)
    static constexpr double cubic = 0.044715 * linear;
    static constexpr double reach = 30; ///< the gate is exactly 0 or 1 beyond, and the cube could overflow
    template <class V>
    NABLA_INLINE static V at(const V& x) {
        return vec::sigmoid(x * V::fma(x * x, cubic, linear));
    }
};

struct GeluTanhBackward : Elementwise<2, Typing::Float, Keep::Inputs, 10>, GeluGate {
    static constexpr OpNames names{49, "gelu_tanh_backward"};
    NABLA_GLSL("x * gelu_tanh_slope(minimum(maximum(y, -30), 30))");
    template <class V>
    NABLA_INLINE static V forward(const V& upstream, const V& unbounded) {
        const V x = unbounded.at_least(-reach).at_most(reach), gate = at(x);
        return upstream * V::fma(x * V::fma(x * x, 3 * cubic, linear) * gate, V(1) - gate, gate);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        if (s.wrt == 0) return elementwise<GeluTanhBackward, X>(s.upstream, s.y);
        const X x = s.y.clamp(-reach, reach), square = x.square();
        const X logit = (square * cubic + linear) * x, gate = logit.sigmoid(), slope = square * (3 * cubic) + linear;
        const X bend = slope * 2 + square * (6 * cubic) + (gate * -2 + 1) * slope.square() * x;
        return elementwise<SigmoidBackward, X>(bend, logit, value_of(gate)) * s.x * s.upstream;
    }
};

struct GeluTanh : Elementwise<1, Typing::Float, Keep::Inputs, 8> {
    static constexpr OpNames names{31, "gelu_tanh"};
    NABLA_GLSL("x * sigmoid(x * (gelu_linear + gelu_cubic * x * x))");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return x * GeluGate::at(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return elementwise<GeluTanhBackward, X>(std::move(s.upstream), s.x);
    }
};

struct Elu : Elementwise<2, Typing::Float, Keep::Inputs, 6> {
    static constexpr OpNames names{40, "elu", "Elu", {"Elu"}};
    NABLA_GLSL("is_less(0, x) ? x : y * expm1(x)");
    static constexpr int settings = 1;
    static double default_setting(int) { return 1; }
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& alpha) {
        return V::select(x > 0, x, alpha * vec::expm1(x));
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        const Tensor is_positive = s.x.gt(0);
        return where(is_positive, 1, where(is_positive, 0, s.x).exp() * s.y) * s.upstream;
    }
};

struct LeakyRelu : Elementwise<2, Typing::Float, Keep::Inputs> {
    static constexpr OpNames names{41, "leaky_relu", "LeakyRelu", {"LeakyRelu"}};
    NABLA_GLSL("is_less(0, x) ? x : x * y");
    static constexpr int settings = 1;
    static double default_setting(int) { return 0.01; }
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& slope) {
        return V::select(x > 0, x, x * slope);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return where(s.x.gt(0), s.upstream, s.upstream * s.y);
    }
};

} // namespace op

template <class Self>
template <class X>
Joint<Self, X> Operations<Self>::relu_backward(const X& x) const {
    return elementwise<op::ReluBackward, Joint<Self, X>>(self(), x);
}

} // namespace nabla::detail
