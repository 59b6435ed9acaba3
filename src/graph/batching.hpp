// Replaying a trace for a whole batch at once.
#pragma once

#include "../ops/joining.hpp"
#include "replay.hpp"

namespace nabla::detail {

/// A value of a trace, for all samples.
struct Batched {
    Var var;
    bool has_batch = false; ///< as a further axis in front; else all samples share the value
};

/// Serves any primitive, one sample after another.
NABLA_LAZY List<Var> loop_over_batch(const Trace& trace, const Instruction& instruction, const List<Batched>& inputs,
                                     Index size) {
    List<List<Var>> samples = repeated<List<Var>>(instruction.outputs.size(), {});
    for (Index sample = 0; sample < size; ++sample) {
        List<Var> operands;
        for (const Batched& x : inputs) operands.push_back(x.has_batch ? x.var.slice_axis0(sample) : x.var);
        const List<Var> results = apply_again(instruction, instruction.attributes(), std::move(operands));
        for (std::size_t i = 0; i < results.size(); ++i) samples[i].push_back(results[i]);
    }
    List<Var> outputs;
    for (std::size_t i = 0; i < samples.size(); ++i) {
        const Tensor like = instruction.outputs[i] == no_value ? Tensor() : trace[instruction.outputs[i]];
        if (!like.defined()) outputs.push_back({});
        else if (size > 0) outputs.push_back(stack(samples[i]));
        else outputs.push_back(filled(shape_of(like).inserted(0, 0), 0, body(like).dtype, device_of(like)));
    }
    return outputs;
}

/// The outputs of a trace for `size` samples, each with the batch in front. `arguments` are followed by what the trace
/// captures, which all samples share.
NABLA_LAZY List<Var> replay_batched(const Trace& trace, List<Batched> arguments, Index size) {
    for (const Var& captured : trace.captured) arguments.push_back({captured});
    const auto run = [&](const Instruction& instruction, List<Batched> inputs) {
        bool has_batch = false;
        List<Var> vars;
        for (const Batched& x : inputs) {
            has_batch |= x.has_batch;
            vars.push_back(x.var);
        }
        List<Batched> outputs;
        for (Var& y : has_batch ? loop_over_batch(trace, instruction, inputs, size)
                                : apply_again(instruction, instruction.attributes(), std::move(vars)))
            outputs.push_back({std::move(y), has_batch});
        return outputs;
    };
    List<Var> results;
    for (const Batched& y : interpret(trace, arguments, run))
        results.push_back(y.has_batch || !y.var.defined() ? y.var
                                                          : y.var.broadcast_to(shape_of(y.var).inserted(0, size)));
    return results;
}

} // namespace nabla::detail
