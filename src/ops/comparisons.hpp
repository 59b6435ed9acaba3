// Comparisons, and choosing by their result.
#pragma once

#include "elementwise.hpp"

namespace nabla {
namespace detail::op {

struct Eq : Elementwise<2, Typing::Comparison> {
    static constexpr OpNames names{32, "eq", "Equal", {"Equal"}};
    NABLA_GLSL("float(is_equal(x, y))");
    template <class V>
    NABLA_INLINE static typename V::Mask forward(const V& x, const V& y) {
        return x == y;
    }
};

struct Ne : Elementwise<2, Typing::Comparison> {
    static constexpr OpNames names{33, "ne", "", {"NotEqual"}};
    NABLA_GLSL("float(!is_equal(x, y))");
    template <class V>
    NABLA_INLINE static typename V::Mask forward(const V& x, const V& y) {
        return !(x == y);
    }
};

struct Lt : Elementwise<2, Typing::Comparison> {
    static constexpr OpNames names{34, "lt", "Less", {"Less"}};
    NABLA_GLSL("float(is_less(x, y))");
    template <class V>
    NABLA_INLINE static typename V::Mask forward(const V& x, const V& y) {
        return x < y;
    }
};

struct Le : Elementwise<2, Typing::Comparison> {
    static constexpr OpNames names{35, "le", "LessOrEqual", {"LessEqual"}};
    NABLA_GLSL("float(is_at_most(x, y))");
    template <class V>
    NABLA_INLINE static typename V::Mask forward(const V& x, const V& y) {
        return x <= y;
    }
};

struct Gt : Elementwise<2, Typing::Comparison> {
    static constexpr OpNames names{36, "gt", "Greater", {"Greater"}};
    NABLA_GLSL("float(is_less(y, x))");
    template <class V>
    NABLA_INLINE static typename V::Mask forward(const V& x, const V& y) {
        return x > y;
    }
};

struct Ge : Elementwise<2, Typing::Comparison> {
    static constexpr OpNames names{37, "ge", "GreaterOrEqual", {"GreaterEqual"}};
    NABLA_GLSL("float(is_at_most(y, x))");
    template <class V>
    NABLA_INLINE static typename V::Mask forward(const V& x, const V& y) {
        return x >= y;
    }
};

struct IsNan : Elementwise<1, Typing::Comparison> {
    static constexpr OpNames names{38, "isnan", "IsNaN", {"IsNan"}};
    NABLA_GLSL("float(is_nan(x))");
    template <class V>
    NABLA_INLINE static typename V::Mask forward(const V& x) {
        return x.is_nan();
    }
};

struct IsFinite : Elementwise<1, Typing::Comparison> {
    static constexpr OpNames names{39, "isfinite", "", {"IsFinite"}};
    NABLA_GLSL("float(is_finite(x))");
    template <class V>
    NABLA_INLINE static typename V::Mask forward(const V& x) {
        return x.is_finite();
    }
};

struct IsInf : Elementwise<1, Typing::Comparison> {
    static constexpr OpNames names{77, "isinf", "IsInf", {"IsInf"}};
    NABLA_GLSL("float(is_infinite(x))");
    template <class V>
    NABLA_INLINE static typename V::Mask forward(const V& x) {
        return x.is_infinite();
    }
};

/// Arithmetic wraps around, but a number that is only picked must not turn into another.
inline void require_pickable(const Operand& operand, DType result, bool if_positive, bool if_negative) {
    const auto number = operand.number.as<Index>();
    if (operand.tensor || is_float(result) || !(number > 0 ? if_positive : if_negative)) return;
    if (!holds_whole_numbers(result, number, number)) fail<DTypeError>(number, " does not fit ", result);
}

struct Where : Elementwise<3, Typing::Selection, Keep::First> {
    static constexpr OpNames names{43, "where", "Where", {"SelectV2"}};
    NABLA_GLSL("is_zero(x) ? z : y");
    static void check(const Operand* operands, DType result) {
        for (const int i : {1, 2}) require_pickable(operands[i], result, true, true);
    }
    template <class V>
    NABLA_INLINE static V forward(const typename V::Mask& mask, const V& a, const V& b) {
        return V::select(mask, a, b);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        if (s.wrt == 1) return elementwise<Where, X>(s.x, std::move(s.upstream), 0);
        return elementwise<Where, X>(s.x, 0, std::move(s.upstream));
    }
};

} // namespace detail::op

/// `a` where the Bool `mask` is true, and else `b`. Each of those may be a number.
template <class Mask, class A, class B, detail::Require<detail::is_array<Mask>> = 0>
[[nodiscard]] detail::Mixed<Mask, A, B> where(const Mask& mask, A&& a, B&& b) {
    return detail::elementwise<detail::op::Where, detail::Mixed<Mask, A, B>>(mask, std::forward<A>(a),
                                                                             std::forward<B>(b));
}

/// Whether `isclose` holds everywhere, computed in F64.
template <class A, class B>
[[nodiscard]] detail::For<bool, detail::Joint<A, B>> allclose(const A& a, const B& b, double rtol = 1e-5,
                                                              double atol = 1e-8) {
    const detail::Call call("allclose", a, b);
    NABLA_ON_DEVICE((a, b), allclose(detail::gpu::fall_back(detail::value_of(a)), detail::on_host(detail::value_of(b)),
                                     rtol, atol));
    return detail::value_of(a).f64().isclose(detail::value_of(b).f64(), rtol, atol).all().item() != 0;
}

template <class Self>
template <class Other>
detail::For<Tensor, Self, Other> detail::Operations<Self>::isclose(const Other& other, double rtol, double atol,
                                                                   Flag equal_nan) const {
    const Call call("isclose", self(), other);
    const auto as_floats = [](const Tensor& x) { return is_float(body(x).dtype) ? x : x.f64(); };
    const Tensor x = as_floats(value_of(self()));
    Tensor y;
    if constexpr (is_number<Other>) y = Tensor::full({}, other, body(x).dtype);
    else y = as_floats(value_of(other));
    const Tensor distance = x.sub(y).abs();
    const Tensor is_close = where(distance.isfinite(), distance.le(y.abs().mul(rtol).add(atol)), x.eq(y));
    return equal_nan ? where(x.isnan(), y.isnan(), is_close) : is_close;
}

} // namespace nabla
