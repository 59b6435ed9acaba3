// Angles and lengths, elementwise. sin and cos are in math.hpp.
#pragma once

#include "../kernels/simd/trigonometry.hpp"
#include "comparisons.hpp"

namespace nabla::detail {
namespace op {

struct Tan : Elementwise<1, Typing::Float, Keep::Output, 10> {
    static constexpr OpNames names{58, "tan", "Tan", {"Tan"}};
    NABLA_GLSL("divide(shifted_sine(x, 0), shifted_sine(x, 1))");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::tan(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return (s.output.square() + 1) * s.upstream;
    }
};

/// 1 - x^2 for gradients. It keeps its digits near 1, and its own gradient keeps them near 0.
struct OneMinusSquare : Elementwise<1, Typing::Float, Keep::Inputs, 2> {
    static constexpr OpNames names{84, "one_minus_square"};
    NABLA_GLSL("rounded(1 - x) * rounded(1 + x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return (V(1) - x).fenced() * (x + 1).fenced();
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return std::move(s.upstream) * s.x * -2;
    }
};

struct Asin : Elementwise<1, Typing::Float, Keep::Inputs, 8> {
    static constexpr OpNames names{59, "asin", "Asin", {"Asin"}};
    NABLA_GLSL("angle_of(cathetus(x), x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::asin(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return elementwise<OneMinusSquare, X>(s.x).rsqrt() * s.upstream;
    }
};

struct Acos : Elementwise<1, Typing::Float, Keep::Inputs, 8> {
    static constexpr OpNames names{60, "acos", "Acos", {"Acos"}};
    NABLA_GLSL("angle_of(x, cathetus(x))");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::acos(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return -elementwise<OneMinusSquare, X>(s.x).rsqrt() * s.upstream;
    }
};

/// The length of (x, y) as a divisor in gradients, all of which are 0 at the origin.
template <class X>
X nonzero_length(const X& x, const X& y) {
    const X length = x.hypot(y);
    return where(length.eq(0), 1, length);
}

/// x / hypot(x, y). Gradients that are written with it square no coordinate, and so hold at any scale.
struct DirectionCosine : Elementwise<2, Typing::Float, Keep::Both, 6>, SeldomHot {
    static constexpr OpNames names{85, "direction_cosine"};
    NABLA_GLSL("direction_cosine(x, y)");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return vec::direction_cosine(x, y);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        const X sine = elementwise<DirectionCosine, X>(s.y, s.x);
        return sine / nonzero_length(s.x, s.y) * (s.wrt == 0 ? sine : -s.output) * s.upstream;
    }
};

struct Hypot : Elementwise<2, Typing::Float, Keep::Inputs, 4>, SeldomHot {
    static constexpr OpNames names{71, "hypot"};
    NABLA_GLSL("hypotenuse(x, y)");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return vec::hypot(x, y);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        const X x = s.x.dtype(s.upstream.dtype()), y = s.y.dtype(s.upstream.dtype());
        return elementwise<DirectionCosine, X>(s.wrt == 0 ? x : y, s.wrt == 0 ? y : x) * s.upstream;
    }
};

struct Atan : Elementwise<1, Typing::Float, Keep::Inputs, 8> {
    static constexpr OpNames names{61, "atan", "Atan", {"Atan"}};
    NABLA_GLSL("angle_of(1, x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::atan(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        const X length = s.x.hypot(1); // its square could overflow
        return std::move(s.upstream) / length / length;
    }
};

struct Atan2 : Elementwise<2, Typing::Float, Keep::Inputs, 10>, SeldomHot {
    static constexpr OpNames names{62, "atan2", "", {"Atan2"}};
    NABLA_GLSL("angle_of(y, x)");
    template <class V>
    NABLA_INLINE static V forward(const V& rise, const V& run) {
        return vec::atan2(rise, run);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        const X rise = s.x.dtype(s.upstream.dtype()), run = s.y.dtype(s.upstream.dtype());
        X lever = s.wrt == 0 ? elementwise<DirectionCosine, X>(run, rise) : -elementwise<DirectionCosine, X>(rise, run);
        return std::move(lever) / nonzero_length(rise, run) * s.upstream;
    }
};

} // namespace op

inline constexpr double degrees_per_radian = 57.29577951308232;

template <class Self>
Self Operations<Self>::deg2rad() const {
    const Call call("deg2rad", self());
    return mul(1 / degrees_per_radian);
}

template <class Self>
Self Operations<Self>::rad2deg() const {
    const Call call("rad2deg", self());
    return mul(degrees_per_radian);
}

} // namespace nabla::detail
