// Whole quotients and what they leave. For integers, a division by 0 gives 0 and leaves 0, as in NumPy.
#pragma once

#include "../kernels/simd/remainder.hpp"
#include "elementwise.hpp"

namespace nabla::detail::op {

struct Trunc : Elementwise<1, Typing::Arithmetic, Keep::Nothing, 2> {
    static constexpr OpNames names{73, "trunc"};
    NABLA_GLSL("with_sign(floor(abs(x)), x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        if constexpr (is_integer<typename V::Element>) return x;
        else return x.abs().floor().with_sign_of(x);
    }
};

struct FloorDivide : Elementwise<2, Typing::Arithmetic, Keep::Nothing, 8>, SeldomHot {
    static constexpr OpNames names{76, "floor_divide", "", {"FloorDiv"}};
    NABLA_GLSL("floored_quotient(x, y)");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return vec::floor_divide(x, y);
    }
};

/// With the sign of x, as in C.
struct Fmod : Elementwise<2, Typing::Arithmetic, Keep::Both, 4>, SeldomHot {
    static constexpr OpNames names{74, "fmod", "", {"TruncateMod"}};
    NABLA_GLSL("truncated_remainder(x, y)");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return vec::fmod(x, y);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        if (s.wrt == 0) return std::move(s.upstream);
        return ((s.output.detach() - s.x.detach()) / s.y.detach()).round() * s.upstream;
    }
};

/// With the sign of y, as in Python.
struct Remainder : Elementwise<2, Typing::Arithmetic, Keep::Inputs, 6>, SeldomHot {
    static constexpr OpNames names{75, "remainder", "Mod", {"FloorMod"}};
    NABLA_GLSL("floored_remainder(x, y)");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return vec::remainder(x, y);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        if (s.wrt == 0) return std::move(s.upstream);
        return -s.x.detach().dtype(s.upstream.dtype()).floor_divide(s.y.detach()) * s.upstream;
    }
};

} // namespace nabla::detail::op
