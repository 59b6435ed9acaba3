// Max pooling over 2x2 windows, for a backward pass that need not keep the input.
//
// The forward pass marks the corner in which each maximum stands, in a byte. A `relu` just before the pooling moves
// behind it, where it has a quarter of the work and gives the same values and gradients.
#pragma once

#include "../../ops/activations.hpp"
#include "../../ops/pooling.hpp"
#include "../passes.hpp"

namespace nabla::detail {

/// Runs `Kernel` on ranges of planes of F32. `large` is on the input's side of the pooling, the others on its output's.
template <class Kernel>
void for_marked_planes(const Pooling& p, const Tensor& large, const Tensor& values, const Tensor& marks) {
    const Index inputs = p.y.input * p.x.input, outputs = p.y.output * p.x.output;
    if constexpr (has_simd<float>)
        parallel_ranges(p.planes, 2 * inputs, [&](Index begin, Index end) {
            vector_call<Kernel, float>(elements<float>(large) + begin * inputs,
                                       elements<float>(values) + begin * outputs,
                                       elements<float>(marks) + begin * outputs, end - begin, &p.y, &p.x);
        });
}

/// Derivatives of this are taken from the trace as it was, so it needs no rule.
struct MarkedPoolBackward : Discrete<2> {
    static constexpr const char* name = "max_pool2d_backward";
    using Attributes = Pooling;

    NABLA_LAZY static Spec infer(const Pooling& p, const Tensor& upstream, const Tensor&) {
        return {p.input_shape(upstream), DType::F32};
    }
    NABLA_LAZY static void eval(const Pooling& p, const Tensor& upstream, const Tensor& marks, const Tensor& of_x) {
        for_marked_planes<RouteByMarksKernel>(p, of_x, dense(upstream, DType::F32), copy_of(marks, DType::F32));
    }
};
template <>
inline constexpr std::uint32_t primitive_id<MarkedPoolBackward> = id_of_name("MarkedPoolBackward");

struct MarkedPool : Nonlinear<1, Keep::Nothing> {
    static constexpr const char* name = "max_pool2d";
    static constexpr int outputs = 2;
    static constexpr int constant_outputs = 1;
    using Attributes = Pooling;

    NABLA_LAZY static std::array<Spec, 2> infer(const Pooling& p, const Tensor& x) {
        return {Spec(p.output_shape(x), DType::F32), Spec(p.output_shape(x), DType::U8)};
    }
    NABLA_LAZY static void eval(const Pooling& p, const Tensor& x, const Tensor& y, const Tensor& marks) {
        const Tensor wide_marks = uninitialized(shape_of(y), DType::F32);
        for_marked_planes<MarkMaximaKernel>(p, dense(x, DType::F32), y, wide_marks);
        overwrite(marks, wide_marks);
    }
    NABLA_LAZY static Var gradient(const Pooling& p, Step& step) {
        return apply<MarkedPoolBackward>(p, step.upstream, step.saved_output(1));
    }
};
template <>
inline constexpr std::uint32_t primitive_id<MarkedPool> = id_of_name("MarkedPool");

NABLA_LAZY bool can_mark_maxima(const Trace& trace, const Instruction& instruction) {
    if (!has_simd<float> || !instruction.is<MaxPool>() || !instruction.inputs[0].is_attached) return false;
    const Tensor& x = trace[instruction.inputs[0].value];
    const auto& p = instruction.attributes_as<Pooling>();
    return body(x).dtype == DType::F32 && device_of(x).is_cpu() && p.planes > 0 && can_pool_halves<float>(p.y, p.x);
}

/// Returns whether there was a pooling to change.
NABLA_LAZY bool mark_maxima(Trace& trace) {
    const auto can_mark = [&](const Instruction& x) { return can_mark_maxima(trace, x); };
    if (std::none_of(trace.instructions.begin(), trace.instructions.end(), can_mark)) return false;
    const List<std::size_t> uses = use_counts(trace);
    List<const Instruction*> relu_of = repeated<const Instruction*>(trace.values.size(), nullptr);
    const List<Instruction> old = std::move(trace.instructions);
    for (const Instruction& x : old) {
        if (x.is_op<op::Relu>() && uses[x.outputs[0]] == 1 && body(trace[x.inputs[0].value]).dtype == DType::F32)
            relu_of[x.outputs[0]] = &x;
        if (!can_mark(x)) {
            trace.instructions.push_back(x);
            continue;
        }
        const Instruction* const relu = relu_of[x.inputs[0].value];
        Instruction marked =
            new_instruction(trace, primitive_of<MarkedPool, Var>(), x.attributes(), relu ? relu->inputs : x.inputs);
        marked.call = x.call;
        trace.instructions.push_back(marked);
        if (relu) {
            trace.instructions.push_back(*relu);
            trace.instructions.back().inputs[0].value = marked.outputs[0];
        }
        trace.instructions.back().outputs[0] = x.outputs[0];
    }
    drop_unused(trace);
    return true;
}

} // namespace nabla::detail
