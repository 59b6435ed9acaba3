// What all passes over a trace share: adding an instruction, and finding what is steady or not needed.
#pragma once

#include "placeholder.hpp"
#include "trace.hpp"

namespace nabla::detail {

/// The inputs of an instruction as `infer` and `eval` take them. They point into the trace, until it gets a new value.
template <class = void>
class TracedOperands : Pinned {
public:
    TracedOperands(const Trace& trace, const List<Use>& inputs) {
        for (const Use& use : inputs) {
            list_.push_back(use.is_number ? Operand() : Operand(use.value == no_value ? omitted_ : trace[use.value]));
            list_.back().number = use.number;
        }
    }

    Inputs listed() const { return {list_.begin(), static_cast<int>(list_.size())}; }

private:
    const Tensor omitted_ = {};
    List<Operand> list_;
};

/// An application of `primitive` to values of the trace. Its outputs are new values, as the primitive's `infer`
/// describes them. The caller puts it among the instructions.
NABLA_LAZY Instruction new_instruction(Trace& trace, const Primitive& primitive, Bytes attributes, List<Use> inputs) {
    const TracedOperands<> operands(trace, inputs);
    const Inputs listed = operands.listed();
    alignas(Spec) char room[max_outputs * sizeof(Spec)];
    Spec* const specs = reinterpret_cast<Spec*>(room);
    primitive.infer({primitive, attributes, listed, nullptr}, specs);
    const Device device = device_of_inputs(listed);

    Instruction instruction{&primitive, primitive.name, primitive.name, std::move(inputs)};
    instruction.set_attributes(attributes);
    instruction.is_view = specs[0].memory > Spec::Memory::New;
    instruction.view_offset = specs[0].offset;
    const Placeholders<> placeholders("compile");
    for (int i = 0; i < primitive.outputs; ++i) {
        const Tensor output = placeholders.make(specs[i], device);
        instruction.outputs.push_back(output.defined() ? trace.add_value(output, Value::Source::Instruction)
                                                       : no_value);
    }
    return instruction;
}

/// For each value, how often instructions read it and the trace returns or writes it.
NABLA_LAZY List<std::size_t> use_counts(const Trace& trace) {
    List<std::size_t> counts = repeated<std::size_t>(trace.values.size(), 0);
    for (const Instruction& instruction : trace.instructions)
        for (const Use& input : instruction.inputs)
            if (input.value != no_value) ++counts[input.value];
    for (const Use& output : trace.outputs)
        if (output.value != no_value) ++counts[output.value];
    for (const Write& write : trace.writes) ++counts[write.value];
    return counts;
}

/// For each value, whether it is computed ahead of the calls: it depends only on constants and steady inputs, and is
/// not far larger than those, as a broadcast sum or an outer product can be.
NABLA_LAZY List<bool> steady_values(const Trace& trace, bool with_inputs = true) {
    List<bool> is_steady;
    List<Index> stored; // elements; a view has no more than its base
    for (const Value& value : trace.values) {
        const bool is_constant = value.source == Value::Source::Constant && value.tensor.defined();
        is_steady.push_back((with_inputs && value.is_steady) || value.source == Value::Source::Constant);
        stored.push_back(value.tensor.defined() ? std::min(shape_of(value.tensor).numel(), max_block_bytes) : 0);
        if (is_constant) stored.back() = std::min(stored.back(), owner_of(value.tensor).shape.numel());
    }
    for (const Instruction& instruction : trace.instructions) {
        bool all = true, broadcasts = instruction.primitive->is_elementwise;
        Index read = 0;
        for (const Use& input : instruction.inputs) {
            if (input.value == no_value) continue;
            all &= is_steady[input.value];
            read += stored[input.value];
            broadcasts |= stored[input.value] < shape_of(trace[input.value]).numel();
        }
        const Index most = 4096 + read * (broadcasts ? 1 : 32); // packing pads, and narrow weights widen
        for (const ValueId output : instruction.outputs) {
            if (instruction.is_view) stored[output] = std::min(stored[output], read);
            all &= output == no_value || stored[output] <= most;
        }
        for (const ValueId output : instruction.outputs)
            if (output != no_value) is_steady[output] = all;
    }
    return is_steady;
}

/// Whether the instruction can raise an error that depends on values, such as for a bad index or a singular matrix.
NABLA_LAZY bool checks_values(const Trace& trace, const Instruction& instruction) {
    if (!instruction.primitive->is_elementwise) return instruction.primitive->checks_values;
    return static_cast<const MapOp*>(instruction.primitive)->check &&
           !is_float(body(trace[instruction.outputs[0]]).dtype);
}

/// Drops the instructions and constants that nothing needs, and detaches the uses that no gradient can reach. Values
/// keep their numbers.
NABLA_LAZY void drop_unused(Trace& trace, bool keeps_checks = true) {
    List<bool> is_needed = repeated(trace.values.size(), false), gets_gradient = is_needed;
    const auto need = [&](const Use& use) {
        if (use.value == no_value) return;
        is_needed[use.value] = true;
        gets_gradient[use.value] |= use.is_attached;
    };
    for (const Use& output : trace.outputs) need(output);
    for (const Write& write : trace.writes) need({write.value});

    List<Instruction> kept; // backwards
    for (; !trace.instructions.empty(); trace.instructions.pop_back()) {
        Instruction& instruction = trace.instructions.back();
        bool stays = keeps_checks && checks_values(trace, instruction), is_differentiated = false;
        for (const ValueId output : instruction.outputs) {
            stays |= output != no_value && is_needed[output];
            is_differentiated |= output != no_value && gets_gradient[output];
        }
        if (!stays) continue;
        for (Use& input : instruction.inputs) {
            input.is_attached &= is_differentiated;
            need(input);
        }
        kept.push_back(std::move(instruction));
    }
    for (; !kept.empty(); kept.pop_back()) trace.instructions.push_back(std::move(kept.back()));
    for (ValueId id = 0; id < trace.values.size(); ++id)
        if (!is_needed[id] && trace.is_constant(id)) trace.values[id].tensor.close();
}

} // namespace nabla::detail
