// What an elementwise operation is, and how one is applied.
//
// An operation is one struct. It derives from `Elementwise`, and has
//   names     its number, which is never reused, our name, ONNX's and TensorFlow's;
//   forward   the value, for a vector of any width (kernels/simd/lane.hpp);
//   NABLA_GLSL  the same for a GPU, in floats x, y and z and the functions of vulkan/shaders/math.glsl;
//   gradient  the gradient for operand `s.wrt`, in public operations.
#pragma once

#include "../autodiff/backward.hpp"
#include "../kernels/simd/transcendental.hpp"

// tools/shaders.sh reads the expression from the source.
#define NABLA_GLSL(expression) static constexpr bool has_glsl = true

namespace nabla::detail {

struct OpNames {
    int number;
    const char* name;
    const char* onnx = "";
    const char* tensorflow[2] = {};
};

/// The operands `x`, `y`, `z` and the `output`, as far as the operation asked to Keep them.
template <class X>
struct Saved {
    X upstream;
    X x, y, z;
    X output;
    int wrt = 0;
    bool has_number = false; ///< an operand was a C++ number, and stands here as a tensor of rank 0
};

template <int Arity, Typing TypingRule, Keep Kept = Keep::Nothing, int Cost = 1>
struct Elementwise {
    static constexpr int arity = Arity;
    static constexpr Typing typing = TypingRule;
    static constexpr Keep keep = Kept;
    static constexpr int cost = Cost;
    static constexpr bool has_glsl = false;

    /// How many of the last operands are settings rather than inputs, and what `Op` takes for them by default.
    static constexpr int settings = 0;
    static double default_setting(int) { return 0; }

    /// Refuses operands that have no meaningful result.
    static void check(const Operand*, DType) {}

    /// That of a step function.
    template <class X>
    static X gradient(Saved<X>& s) {
        return s.upstream.zeros_like();
    }
};

template <class Op>
constexpr MapOp make_map_op() {
    MapOp op{Op::names.name,
             Op::arity,
             Op::cost,
             Op::typing,
             map_kernel<Op, Op::arity, float>,
             map_kernel<Op, Op::arity, double>,
             nullptr,
             Op::check};
    if constexpr (Op::typing != Typing::Float) op.i64 = map_kernel<Op, Op::arity, Index>;
    if constexpr (Op::has_glsl) op.shader_case = Op::names.number;
    return op;
}

template <class Op>
const MapOp& map_op() {
    static constexpr MapOp op = make_map_op<Op>();
    return op;
}

/// The differentiable side of an operation, with its type erased. Programs without Vars never mention it.
struct MapGradient {
    Keep keep;
    Var (*function)(Saved<Var>&);
};

template <class Op>
const MapGradient& map_gradient() {
    static constexpr MapGradient gradient = {Op::keep, Op::template gradient<Var>};
    return gradient;
}

/// The rule of any elementwise node.
class MapRule {
public:
    MapRule(const MapGradient& gradient, const Operand* operands, int arity) : gradient_(gradient), arity_(arity) {
        for (int i = 0, edge = 0; i < arity; ++i) {
            edges_[i] = operands[i].tensor ? edge++ : -1;
            numbers_[i] = operands[i].number;
        }
    }

    template <class S>
    void operator()(S& step) const {
        Saved<Var> s;
        s.output = step.output();
        Var* const operands[] = {&s.x, &s.y, &s.z};
        bool is_needed[max_arity] = {};
        int last_needed = 0;
        for (int i = 0; i < arity_; ++i) {
            s.has_number |= edges_[i] < 0;
            if (edges_[i] >= 0) *operands[i] = step.input(edges_[i]);
            else if (gradient_.keep > Keep::First)
                *operands[i] = Tensor::full({}, numbers_[i], float_type(step.output_dtype()));
            is_needed[i] = edges_[i] >= 0 && step.needs(edges_[i]);
            if (is_needed[i]) last_needed = i;
        }
        for (s.wrt = 0; s.wrt <= last_needed; ++s.wrt) {
            if (!is_needed[s.wrt]) continue;
            // At its last use the upstream gradient is handed over, so that its buffer can take the result.
            s.upstream = s.wrt < last_needed ? step.upstream : std::move(step.upstream);
            step.give(edges_[s.wrt], gradient_.function(s));
        }
    }

private:
    MapGradient gradient_;
    int arity_;
    int edges_[max_arity] = {};
    Scalar numbers_[max_arity];
};

NABLA_LAZY NABLA_NOINLINE Tensor apply_map(const MapOp& op, const Operand* operands) {
    return Mapping(op, operands).result(true);
}

NABLA_LAZY NABLA_NOINLINE Var apply_map(const MapOp& op, const MapGradient& gradient, const Operand* operands) {
    const Mapping mapping(op, operands);
    if (!should_record(operands, to_size(op.arity))) return mapping.result(true);
    return add_node(op.name, gradient.keep, mapping.result(false), Rule::of(MapRule(gradient, operands, op.arity)),
                    operands, to_size(op.arity));
}

template <class Op, class Result, class... Operands>
Result elementwise(Operands&&... operands) {
    static_assert(sizeof...(Operands) == Op::arity);
    const Operand list[] = {std::forward<Operands>(operands)...};
    if constexpr (is_var<Result>) return apply_map(map_op<Op>(), map_gradient<Op>(), list);
    else return apply_map(map_op<Op>(), list);
}

} // namespace nabla::detail
