// What an elementwise operation is, and how one is applied.
//
// An operation is one struct. It derives from `Elementwise`, and has
//   names     its number, which is never reused, our name, ONNX's and TensorFlow's;
//   forward   the value, for a vector of any width (kernels/simd/lane.hpp);
//   NABLA_GLSL  the same for a GPU, in floats x, y and z and the functions of vulkan/shaders/math.glsl;
//   gradient  the gradient for operand `s.wrt`, in public operations.
#pragma once

#include "../kernels/map/masks.hpp"
#include "../kernels/simd/transcendental.hpp"
#include "../tensor/elementwise.hpp"
#include "define.hpp"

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

    /// An operation may have a function of this name, to refuse integer operands that have no meaningful result.
    static constexpr void (*check)(const Operand* operands, DType result) = nullptr;

    /// An operation that differs from another only in its gradient names that one here, and shares its kernels.
    using SameValuesAs = void;

    /// That of a step function.
    template <class X>
    static X gradient(Saved<X>& s) {
        return s.upstream.zeros_like();
    }
};

/// The rule of every elementwise node. It asks the operation for the gradient of each operand that needs one.
NABLA_LAZY void map_gradient(Step& step) {
    const auto& op = static_cast<const MapOp&>(*step.node.primitive);
    Saved<Var> s;
    s.output = step.output();
    Var* const operands[] = {&s.x, &s.y, &s.z};
    bool is_needed[max_arity] = {};
    int last_needed = 0;
    for (int i = 0; i < op.arity; ++i) {
        const Edge& edge = step.edge(i);
        s.has_number |= edge.kind == Edge::Kind::Number;
        if (edge.kind != Edge::Kind::Number) *operands[i] = step.input(i);
        else if (op.keep > Keep::First) *operands[i] = Tensor::full({}, edge.number, float_type(step.output_dtype()));
        is_needed[i] = step.needs(i);
        if (is_needed[i]) last_needed = i;
    }
    for (s.wrt = 0; s.wrt <= last_needed; ++s.wrt) {
        if (!is_needed[s.wrt]) continue;
        // At its last use the upstream gradient is handed over, so that its buffer can take the result.
        s.upstream = s.wrt < last_needed ? step.upstream : std::move(step.upstream);
        step.give(s.wrt, op.gradient_by_operand(s));
    }
}

/// A base of the bitwise operations that combine masks. Those get a kernel of their own, and are not widened to 64
/// bits.
struct OftenOnMasks {};

template <class Op>
void eval_on_masks(const Application& a) {
    const MapTypes types = map_types(a);
    if (types.result != DType::Bool) return eval_any_map(a, types);
    MapOp on_bytes = map_op_of(a);
    on_bytes.i64 = mask_kernel<Op>;
    eval_any_map({on_bytes, {}, a.inputs, a.outputs}, {DType::Bool, DType::Bool});
}

template <class Op, class X>
constexpr MapOp make_map_op() {
    using Kernel = std::conditional_t<std::is_void_v<typename Op::SameValuesAs>, Op, typename Op::SameValuesAs>;
    MapOp op{{Op::names.name, infer_map<>, eval_map<>},
             Op::arity,
             Op::cost,
             Op::typing,
             std::is_base_of_v<OftenBroadcast, Op>,
             {},
             {},
             {},
             Op::check,
             {}};
    op.keep = Op::keep;
    op.is_elementwise = true;
    op.id = Op::names.number;
    op.reusable_inputs = (1 << Op::arity) - 1;
    if constexpr (Op::typing != Typing::Bits) {
        op.f32 = map_kernel<Kernel, Op::arity, float>;
        op.f64 = map_kernel<Kernel, Op::arity, double>;
    }
    if constexpr (Op::typing != Typing::Float) op.i64 = map_kernel<Kernel, Op::arity, Index>;
    if constexpr (std::is_base_of_v<OftenOnMasks, Op>) op.eval = eval_on_masks<Op>;
    if constexpr (is_var<X>) {
        op.gradient = map_gradient<>;
        op.gradient_by_operand = Op::template gradient<Var>;
    }
#ifdef NABLA_VULKAN
    op.eval_on_device = gpu::eval_map<>;
    if constexpr (Op::has_glsl) op.shader_case = Op::names.number;
#endif
    return op;
}

/// The table of an elementwise operation, for Tensors or for Vars.
template <class Op, class X = Tensor>
const MapOp& map_op() {
    static constexpr MapOp op = make_map_op<Op, X>();
    return op;
}

template <class X>
NABLA_NOINLINE X apply_map(const MapOp& op, const Operand* operands) {
    return results_here<X>(op, {}, {operands, op.arity}, op.name);
}
NABLA_COMPILED_ONCE(Tensor apply_map<Tensor>(const MapOp&, const Operand*));
NABLA_COMPILED_ONCE(Var apply_map<Var>(const MapOp&, const Operand*));

template <class Op, class Result, class... Operands>
Result elementwise(Operands&&... operands) {
    static_assert(sizeof...(Operands) == Op::arity);
    const Operand list[] = {std::forward<Operands>(operands)...};
    return apply_map<Result>(map_op<Op, Result>(), list);
}

/// For an `eval`: writes the result of an elementwise operation to `output`, on any device and in any dtype.
template <class Op, class... Operands>
void map_into(Tensor output, const Operands&... operands) {
    static_assert(sizeof...(Operands) == Op::arity);
    const Operand list[] = {operands...};
    evaluate({map_op<Op>(), {}, {list, Op::arity}, &output});
}

} // namespace nabla::detail
