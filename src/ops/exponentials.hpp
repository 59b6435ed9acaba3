// The relatives of exp and log, elementwise: other bases, and the hyperbolic functions. tanh is in activations.hpp.
#pragma once

#include "../kernels/simd/exponentials.hpp"
#include "trigonometry.hpp"

namespace nabla::detail::op {

struct Exp2 : Elementwise<1, Typing::Float, Keep::Output, 4> {
    static constexpr OpNames names{70, "exp2"};
    NABLA_GLSL("binary_exponential(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::exp2(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return std::move(s.upstream) * vec::ln_2 * s.output;
    }
};

struct Log2 : Elementwise<1, Typing::Float, Keep::Inputs, 6>, SeldomHot {
    static constexpr OpNames names{68, "log2"};
    NABLA_GLSL("binary_logarithm(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::log2(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return std::move(s.upstream) * vec::log2_e / s.x;
    }
};

struct Log10 : Elementwise<1, Typing::Float, Keep::Inputs, 6>, SeldomHot {
    static constexpr OpNames names{69, "log10"};
    NABLA_GLSL("decimal_logarithm(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::log10(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return std::move(s.upstream) * vec::log10_e / s.x;
    }
};

struct Logaddexp : Elementwise<2, Typing::Float, Keep::Inputs, 14> {
    static constexpr OpNames names{72, "logaddexp"};
    NABLA_GLSL("maximum(x, y) + soft_margin(is_equal(x, y) ? 0 : x - y)");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return vec::maximum(x, y) + vec::soft_margin(V::select(x == y, 0, x - y));
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        const X own = (s.wrt == 0 ? s.x : s.y).dtype(s.upstream.dtype()), &other = s.wrt == 0 ? s.y : s.x;
        // Equal infinities have no difference, and share the gradient.
        return where(own.isinf() * own.eq(other), 0, own - other).sigmoid() * s.upstream;
    }
};

struct Sinh : Elementwise<1, Typing::Float, Keep::Inputs, 8>, SeldomHot {
    static constexpr OpNames names{63, "sinh", "Sinh", {"Sinh"}};
    NABLA_GLSL("hyperbolic_sine(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::sinh(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return s.x.cosh() * s.upstream;
    }
};

struct Cosh : Elementwise<1, Typing::Float, Keep::Inputs, 6>, SeldomHot {
    static constexpr OpNames names{64, "cosh", "Cosh", {"Cosh"}};
    NABLA_GLSL("hyperbolic_cosine(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::cosh(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return s.x.sinh() * s.upstream;
    }
};

struct Asinh : Elementwise<1, Typing::Float, Keep::Inputs, 14>, SeldomHot {
    static constexpr OpNames names{65, "asinh", "Asinh", {"Asinh"}};
    NABLA_GLSL("area_sine(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::asinh(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return std::move(s.upstream) / s.x.hypot(1);
    }
};

struct Acosh : Elementwise<1, Typing::Float, Keep::Inputs, 12>, SeldomHot {
    static constexpr OpNames names{66, "acosh", "Acosh", {"Acosh"}};
    NABLA_GLSL("area_cosine(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::acosh(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return (s.x - 1).rsqrt() * (s.x + 1).rsqrt() * s.upstream;
    }
};

struct Atanh : Elementwise<1, Typing::Float, Keep::Inputs, 10>, SeldomHot {
    static constexpr OpNames names{67, "atanh", "Atanh", {"Atanh"}};
    NABLA_GLSL("with_sign(0.5 * log1p(divide(2 * abs(x), 1 - abs(x))), x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::atanh(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return std::move(s.upstream) / elementwise<OneMinusSquare, X>(s.x);
    }
};

} // namespace nabla::detail::op
