// Elementwise arithmetic. Except for division, it keeps integers integers, and they wrap around.
#pragma once

#include "../kernels/simd/power.hpp"
#include "comparisons.hpp"

namespace nabla::detail::op {

struct Add : Elementwise<2, Typing::Arithmetic>, OftenBroadcast {
    static constexpr OpNames names{1, "add", "Add", {"Add", "AddV2"}};
    NABLA_GLSL("x + y");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return x + y;
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return std::move(s.upstream);
    }
};

struct Sub : Elementwise<2, Typing::Signed>, OftenBroadcast {
    static constexpr OpNames names{2, "sub", "Sub", {"Sub"}};
    NABLA_GLSL("x - y");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return x - y;
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return s.wrt == 0 ? std::move(s.upstream) : -std::move(s.upstream);
    }
};

struct Mul : Elementwise<2, Typing::Arithmetic, Keep::Partner>, OftenBroadcast {
    static constexpr OpNames names{3, "mul", "Mul", {"Mul"}};
    NABLA_GLSL("x * y");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return x * y;
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return std::move(s.upstream) * (s.wrt == 0 ? s.y : s.x);
    }
};

struct Div : Elementwise<2, Typing::Float, Keep::Inputs, 2>, OftenBroadcast {
    static constexpr OpNames names{4, "div", "Div", {"RealDiv", "Div"}};
    NABLA_GLSL("divide(x, y)");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return x / y;
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        if (s.wrt == 0) return std::move(s.upstream) / s.y;
        const X y = s.y.dtype(s.upstream.dtype()); // so that integers in x are not divided in F32
        return -(s.x / y / y) * s.upstream;
    }
};

struct Pow : Elementwise<2, Typing::Arithmetic, Keep::Both, 16> {
    static constexpr OpNames names{5, "pow", "Pow", {"Pow"}};
    NABLA_GLSL("power(x, y)");

    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        using T = typename V::Element;
        if constexpr (is_integer<T>) {
            // By repeated squaring. A negative power rounds towards zero, which leaves something only of 1 and -1.
            if (y < 0 && x.abs() != 1) return 0;
            V power = 1;
            V base = x;
            for (auto rest = static_cast<std::uint64_t>(y.value); rest != 0; rest /= 2, base = base * base)
                if (rest % 2 != 0) power = power * base;
            return power;
        } else {
            if (V::all(y == 2)) return x * x;
            const auto is_root = y.abs() == 0.5, is_simple = y == 2 || y == 3 || y.abs() == 1 || is_root;
            const V power = V::all(is_simple) ? x : vec::pow(x, y);
            if (!V::any(is_simple)) return power;
            V base = V::select(y >= 2, x * x * V::select(y == 3, x, 1), x);
            if (V::any(is_root)) // unlike sqrt, pow drops the signs of -0 and -inf
                base = V::select(is_root, V::select(x == -positive_infinity<T>(), -x, x).sqrt().abs(), base);
            if (V::any(y < 0)) base = V::select(y < 0, V(1) / base, base);
            return V::select(is_simple, base, power);
        }
    }

    static void check(const Operand* operands, DType result) {
        if (!is_float(result) && !operands[1].tensor && operands[1].number.as<Index>() < 0)
            fail<DTypeError>("integers have no negative powers; convert them with f32()");
    }

    // At x = 0 both formulas would multiply zero by infinity, where the gradient is 0.
    template <class X>
    static X gradient(Saved<X>& s) {
        const X x = s.x.dtype(s.upstream.dtype());
        const X y = s.y.dtype(s.upstream.dtype());
        if (s.wrt == 1) return where(x.eq(0) * y.ge(0), 1, x).log() * s.output * s.upstream;
        const Tensor is_constant = y.requires_grad() ? y.eq(0) * x.eq(0) : y.eq(0);
        return x.pow(where(is_constant, 0, y - 1)) * y * s.upstream;
    }
};

/// Two tensors share the gradient where they tie, as in PyTorch. Against a number, the tensor gets all of it.
template <class X>
X winner_gradient(Saved<X>& s, const Tensor& lost) {
    return where(lost, 0, s.has_number ? s.upstream : where(s.x.eq(s.y), s.upstream * 0.5, s.upstream));
}

struct Maximum : Elementwise<2, Typing::Arithmetic, Keep::Inputs> {
    static constexpr OpNames names{6, "maximum", "Max", {"Maximum"}};
    NABLA_GLSL("maximum(x, y)");
    static void check(const Operand* operands, DType result) {
        for (const int i : {0, 1}) require_pickable(operands[i], result, true, false);
    }
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return vec::maximum(x, y);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return winner_gradient(s, s.wrt == 0 ? s.x.lt(s.y) : s.y.lt(s.x));
    }
};

struct Minimum : Elementwise<2, Typing::Arithmetic, Keep::Inputs> {
    static constexpr OpNames names{7, "minimum", "Min", {"Minimum"}};
    NABLA_GLSL("minimum(x, y)");
    static void check(const Operand* operands, DType result) {
        for (const int i : {0, 1}) require_pickable(operands[i], result, false, true);
    }
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return vec::minimum(x, y);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return winner_gradient(s, s.wrt == 0 ? s.y.lt(s.x) : s.x.lt(s.y));
    }
};

struct Clamp : Elementwise<3, Typing::Arithmetic, Keep::Inputs> {
    static constexpr OpNames names{42, "clamp", "Clip", {"ClipByValue"}};
    NABLA_GLSL("minimum(maximum(x, y), z)");
    static void check(const Operand* operands, DType result) {
        require_pickable(operands[1], result, true, false);
        require_pickable(operands[2], result, false, true);
    }
    static constexpr int settings = 2;
    static double default_setting(int i) { return i == 0 ? -positive_infinity<double>() : positive_infinity<double>(); }
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& lo, const V& hi) {
        return vec::minimum(vec::maximum(x, lo), hi);
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return where(s.y.le(s.x), where(s.x.le(s.z), s.upstream, 0), 0);
    }
};

struct Neg : Elementwise<1, Typing::Signed> {
    static constexpr OpNames names{8, "neg", "Neg", {"Neg"}};
    NABLA_GLSL("negated(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return -x;
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return -std::move(s.upstream);
    }
};

struct Abs : Elementwise<1, Typing::Arithmetic, Keep::Inputs> {
    static constexpr OpNames names{9, "abs", "Abs", {"Abs"}};
    NABLA_GLSL("with_sign(x, 1)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return x.abs();
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return s.x.detach().sign() * s.upstream;
    }
};

struct Square : Elementwise<1, Typing::Arithmetic, Keep::Inputs> {
    static constexpr OpNames names{14, "square", "", {"Square"}};
    NABLA_GLSL("x * x");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return x * x;
    }
    template <class X>
    static X gradient(Saved<X>& s) {
        return std::move(s.upstream) * s.x * 2;
    }
};

struct Sign : Elementwise<1, Typing::Arithmetic> {
    static constexpr OpNames names{10, "sign", "Sign", {"Sign"}};
    NABLA_GLSL("float(is_less(0, x)) - float(is_less(x, 0))");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return V::select(x > 0, 1, V::select(x < 0, -1, 0));
    }
};

struct Floor : Elementwise<1, Typing::Arithmetic> {
    static constexpr OpNames names{11, "floor", "Floor", {"Floor"}};
    NABLA_GLSL("floor(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return x.floor();
    }
};

struct Ceil : Elementwise<1, Typing::Arithmetic> {
    static constexpr OpNames names{12, "ceil", "Ceil", {"Ceil"}};
    NABLA_GLSL("ceil(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return x.ceil();
    }
};

struct Round : Elementwise<1, Typing::Arithmetic> {
    static constexpr OpNames names{13, "round", "Round", {"Round", "Rint"}};
    NABLA_GLSL("roundEven(x)");
    template <class V>
    NABLA_INLINE static V forward(const V& x) {
        return x.round();
    }
};

} // namespace nabla::detail::op
