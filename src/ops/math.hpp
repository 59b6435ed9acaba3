// Roots, exponentials, logarithms and trigonometry, elementwise.
#pragma once

#include "../kernels/simd/error_function.hpp"
#include "elementwise.hpp"

namespace nabla::detail::op {

struct Reciprocal : Elementwise<1, Typing::Float, Keep::Output, 2> {
    static constexpr OpNames names{15, "reciprocal", "Reciprocal", {"Reciprocal", "Inv"}};
    NABLA_GLSL("divide(1, x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return V(1) / x;
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return -std::move(s.upstream) * s.output * s.output;
    }
};

struct Sqrt : Elementwise<1, Typing::Float, Keep::Output, 2> {
    static constexpr OpNames names{16, "sqrt", "Sqrt", {"Sqrt"}};
    NABLA_GLSL("square_root(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return x.sqrt();
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return std::move(s.upstream) * 0.5 / s.output;
    }
};

struct Rsqrt : Elementwise<1, Typing::Float, Keep::Output, 4> {
    static constexpr OpNames names{17, "rsqrt", "", {"Rsqrt"}};
    NABLA_GLSL("divide(1, square_root(x))");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return V(1) / x.sqrt();
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return s.output.square() * s.output * -0.5 * s.upstream;
    }
};

struct Exp : Elementwise<1, Typing::Float, Keep::Output, 4>, OftenHot {
    static constexpr OpNames names{18, "exp", "Exp", {"Exp"}};
    NABLA_GLSL("exponential(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::exp(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return std::move(s.upstream) * s.output;
    }
};

struct Expm1 : Elementwise<1, Typing::Float, Keep::Inputs, 4> {
    static constexpr OpNames names{19, "expm1", "", {"Expm1"}};
    NABLA_GLSL("expm1(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::expm1(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return s.x.exp() * s.upstream;
    }
};

struct Log : Elementwise<1, Typing::Float, Keep::Inputs, 6>, OftenHot {
    static constexpr OpNames names{20, "log", "Log", {"Log"}};
    NABLA_GLSL("logarithm(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::log(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return std::move(s.upstream) / s.x;
    }
};

struct Log1p : Elementwise<1, Typing::Float, Keep::Inputs, 8> {
    static constexpr OpNames names{21, "log1p", "", {"Log1p"}};
    NABLA_GLSL("log1p(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::log1p(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return s.upstream / (s.x + 1);
    }
};

struct Sin : Elementwise<1, Typing::Float, Keep::Inputs, 8>, OftenHot {
    static constexpr OpNames names{22, "sin", "Sin", {"Sin"}};
    NABLA_GLSL("shifted_sine(x, 0)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::shifted_sin<0>(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return s.x.cos() * s.upstream;
    }
};

struct Cos : Elementwise<1, Typing::Float, Keep::Inputs, 8>, OftenHot {
    static constexpr OpNames names{23, "cos", "Cos", {"Cos"}};
    NABLA_GLSL("shifted_sine(x, 1)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::shifted_sin<1>(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return -s.x.sin() * s.upstream;
    }
};

struct Erf : Elementwise<1, Typing::Float, Keep::Inputs, 8> {
    static constexpr OpNames names{24, "erf", "Erf", {"Erf"}};
    NABLA_GLSL("erf(x)");
    static constexpr double two_over_root_pi = 1.1283791670955126;
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return vec::erf(x);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return (-s.x.square()).exp() * two_over_root_pi * s.upstream;
    }
};

} // namespace nabla::detail::op
