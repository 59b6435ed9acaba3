// Replaying a trace for a whole batch at once. batching/ has the rules.
#pragma once

#include "batching/rules.hpp"
#include "tracing.hpp"

namespace nabla::detail {

/// An output for no samples. It is tied to the inputs on the tape, so that those get a gradient of zeros.
NABLA_LAZY NABLA_COLD Var empty_batch(const Lifted& op, int output) {
    const Tensor& like = op.result(output);
    const DType dtype = body(like).dtype;
    Var nothing = filled(Shape(0), 0, dtype, device_of(like));
    for (const Batched& x : op.inputs)
        if (is_float(dtype) && x.var.defined() && x.var.requires_grad())
            nothing = concat({nothing, x.var.flatten().narrow(0, 0, 0).on(device_of(like))});
    return nothing.dtype(dtype);
}

/// The last resort, which serves any primitive: one sample after another.
NABLA_LAZY NABLA_COLD void loop_over_batch(Lifted& op) {
    const Instruction& instruction = op.instruction;
    List<List<Var>> samples = repeated<List<Var>>(instruction.outputs.size(), {});
    for (Index sample = 0; sample < op.size; ++sample) {
        List<Var> operands;
        for (int i = 0; i < op.count(); ++i)
            operands.push_back(op.has_batch(i) ? in_shape(op[i].slice_axis0(sample), op.shape(i)) : op[i]);
        const List<Var> results = apply_again(instruction, instruction.attributes(), std::move(operands));
        for (std::size_t i = 0; i < results.size(); ++i)
            if (instruction.outputs[i] != no_value) samples[i].push_back(results[i].flatten());
    }
    for (std::size_t i = 0; i < samples.size(); ++i) {
        if (instruction.outputs[i] == no_value) op.outputs.push_back({});
        else op.outputs.push_back({op.size > 0 ? concat(samples[i]) : empty_batch(op, static_cast<int>(i)), true});
    }
}

/// Whether the batch can be a further axis of all the inputs and outputs.
NABLA_LAZY bool has_room_for_batch(const Lifted& op) {
    const auto has_room = [&](ValueId id) { return id == no_value || shape_of(op.trace[id]).rank() < max_rank; };
    for (const Use& input : op.instruction.inputs)
        if (!has_room(input.value)) return false;
    return std::all_of(op.instruction.outputs.begin(), op.instruction.outputs.end(), has_room);
}

NABLA_LAZY List<Batched> run_batched(Lifted op) {
    if (std::none_of(op.inputs.begin(), op.inputs.end(), [](const Batched& x) { return x.has_batch; })) {
        op.apply();
        for (Batched& y : op.outputs) y.has_batch = false;
        return std::move(op.outputs);
    }
    if (op.size > 0 && has_room_for_batch(op)) lift_instruction(op);
    if (op.outputs.empty()) loop_over_batch(op);
    for (int i = 0; to_size(i) < op.outputs.size(); ++i) {
        Batched& y = op.outputs[to_size(i)];
        if (op.instruction.outputs[to_size(i)] == no_value) continue;
        const Shape& sample = shape_of(op.result(i));
        y.var = in_shape(std::move(y.var), y.has_batch ? batch_of(sample, op.size) : sample);
    }
    return std::move(op.outputs);
}

/// The outputs of a trace for `size` samples, each with the batch in front. `arguments` are followed by what the trace
/// captures, which all samples share. `amend` may change each batch that an instruction has made.
NABLA_LAZY List<Var> replay_batched(const Trace& trace, List<Batched> arguments, Index size,
                                    Callback<ValueId, Var&> amend) {
    for (const Use& output : trace.outputs)
        if (output.value != no_value && shape_of(trace[output.value]).rank() == max_rank)
            fail<ShapeError>("vmap: a result has shape ", shape_of(trace[output.value]),
                             ", which leaves no axis for the batch; a tensor has at most 8");
    for (const Var& captured : trace.captured) arguments.push_back({captured});
    const auto run = [&](const Instruction& instruction, List<Batched> inputs) {
        List<Batched> outputs = run_batched({trace, instruction, size, std::move(inputs)});
        for (std::size_t i = 0; i < instruction.outputs.size(); ++i)
            if (instruction.outputs[i] != no_value && outputs[i].has_batch)
                amend(instruction.outputs[i], outputs[i].var);
        return outputs;
    };
    List<Var> results;
    for (const Batched& y : interpret(trace, arguments, run))
        results.push_back(y.has_batch || !y.var.defined() ? y.var
                                                          : y.var.broadcast_to(shape_of(y.var).inserted(0, size)));
    return results;
}

template <class>
List<Var> map_over_batch(ListFunction function, const List<Batched>& arguments, Index size) {
    Trace trace;
    List<Batched> batches;
    {
        Tracing<> tracing("vmap", Replayed::ForEachSample);
        List<Var> samples;
        for (const Batched& x : arguments) {
            if (!x.has_batch) {
                samples.push_back(x.var);
                continue;
            }
            const Shape shape = sample_shape(x);
            samples.push_back(tracing.argument(shape, contiguous_strides(shape), body(x.var).dtype, device_of(x.var),
                                               x.var.requires_grad()));
            batches.push_back(x);
        }
        List<Var> results = results_of_call(function, samples);
        samples.clear();
        trace = tracing.finish(std::move(results));
        for (const Tensor& starts : tracing.starts_of_samples(size)) batches.push_back({starts, true});
    }
    return replay_batched(trace, std::move(batches), size, [](ValueId, Var&) {});
}

} // namespace nabla::detail
