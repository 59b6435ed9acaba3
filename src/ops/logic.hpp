// Logic on truth values, and on the bits of integers.
#pragma once

#include "comparisons.hpp"

namespace nabla::detail {
namespace op {

/// An unsigned number beyond I64 counts as a float, which would make for a puzzling error.
NABLA_LAZY void refuse_huge_numbers(const Operand* operands) {
    for (int i = 0; operands && i < 2; ++i)
        if (!operands[i].tensor && operands[i].number.as<double>() >= 0x1p63)
            fail<DTypeError>("the number does not fit I64; cast it to std::int64_t, which keeps its bits");
}

struct Bitwise : Elementwise<2, Typing::Bits>, OftenOnMasks {
    static void check(const Operand* operands, DType result) {
        if (!is_float(result)) return;
        refuse_huge_numbers(operands);
        fail<DTypeError>("it takes Bool and integers, not floats; compare first, in parentheses: (a > 0) & (b > 0)");
    }
};

struct BitwiseAnd : Bitwise {
    static constexpr OpNames names{53, "bitwise_and", "BitwiseAnd", {"BitwiseAnd", "LogicalAnd"}};
    NABLA_GLSL("float(int(x) & int(y))");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return x.value & y.value;
    }
};

struct BitwiseOr : Bitwise {
    static constexpr OpNames names{54, "bitwise_or", "BitwiseOr", {"BitwiseOr", "LogicalOr"}};
    NABLA_GLSL("float(int(x) | int(y))");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return x.value | y.value;
    }
};

struct BitwiseXor : Bitwise {
    static constexpr OpNames names{55, "bitwise_xor", "BitwiseXor", {"BitwiseXor"}};
    NABLA_GLSL("float(int(x) ^ int(y))");
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& y) {
        return x.value ^ y.value;
    }
};

/// As in PyTorch, a count that is negative or too large shifts every bit out.
struct Shift : Elementwise<2, Typing::Bits> {
    static void check(const Operand* operands, DType result) {
        if (is_float(result)) refuse_huge_numbers(operands);
        if (category(result) != 1) fail<DTypeError>("it takes integers, not ", is_float(result) ? "floats" : "Bool");
    }
};

struct BitwiseLeftShift : Shift {
    static constexpr OpNames names{56, "bitwise_left_shift", "", {"LeftShift"}};
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& count) {
        return count < 0 || count > 63 ? 0 : static_cast<std::uint64_t>(x.value) << count.value;
    }
};

struct BitwiseRightShift : Shift {
    static constexpr OpNames names{57, "bitwise_right_shift", "", {"RightShift"}};
    template <class V>
    NABLA_INLINE static V forward(const V& x, const V& count) {
        return x.value >> (count < 0 || count > 63 ? 63 : count.value);
    }
};

} // namespace op

/// Whether a Tensor, a Var or a number is other than 0.
template <class X>
auto truth_of(const X& x) {
    if constexpr (is_number<X>) return Scalar(x).as<bool>();
    else return body(x).dtype == DType::Bool ? value_of(x) : x.ne(0);
}

template <class Op, class A, class B>
Tensor logical(const char* name, const A& a, const B& b) {
    const Call call(name, a, b);
    return elementwise<Op, Tensor>(truth_of(a), truth_of(b));
}

template <class Self>
Tensor Operations<Self>::bitwise_not() const {
    const Call call("bitwise_not", self());
    return bitwise_xor(body(self()).dtype == DType::Bool ? Scalar(true) : Scalar(-1));
}

template <class Self>
Tensor Operations<Self>::logical_not() const {
    const Call call("logical_not", self());
    return body(self()).dtype == DType::Bool ? bitwise_xor(true) : eq(0);
}

#define NABLA_X(name, Struct)                                                                                          \
    template <class Self>                                                                                              \
    template <class Other>                                                                                             \
    For<Tensor, Self, Other> Operations<Self>::name(const Other& other) const {                                        \
        return logical<op::Struct>(#name, self(), other);                                                              \
    }
NABLA_X(logical_and, BitwiseAnd)
NABLA_X(logical_or, BitwiseOr)
NABLA_X(logical_xor, BitwiseXor)
#undef NABLA_X

} // namespace nabla::detail
