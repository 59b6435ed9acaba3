// Running a trace on Tensors with the very shapes, strides and dtypes that it was made for, so without any check.
#pragma once

#include "trace.hpp"

namespace nabla::detail {

/// Whether an instruction may write over an input, as far as its other inputs go.
inline bool can_give_up(const Instruction& instruction, const Use& input) {
    if (instruction.primitive->reusable_inputs == 0 || &input - instruction.inputs.begin() >= 8) return false;
    for (const Use& other : instruction.inputs)
        if (&other != &input && other.value == input.value) return instruction.primitive->is_elementwise;
    return true;
}

/// Allocates as it goes, as eager code does, on any device. The results are the trace's outputs, and then what it
/// writes. An input that nobody else holds is freed after its last use, or written over.
NABLA_LAZY List<Tensor> run_unplanned(const Trace& trace, List<Tensor> inputs) {
    List<Tensor> values;
    values.reserve(trace.values.size());
    for (ValueId id = 0; id < trace.values.size(); ++id) values.push_back(trace.is_constant(id) ? trace[id] : Tensor());
    for (std::size_t i = 0; i < inputs.size(); ++i) values[trace.inputs[i]] = std::move(inputs[i]);
    const Tensor omitted;
    const auto value = [&](ValueId id) -> const Tensor& { return id == no_value ? omitted : values[id]; };

    const List<std::size_t> last_use = last_uses(trace);
    for (std::size_t position = 0; position < trace.instructions.size(); ++position) {
        const Instruction& instruction = trace.instructions[position];
        const CallSite site(instruction.call);
        List<Operand> operands;
        for (const Use& input : instruction.inputs) {
            operands.push_back(input.is_number ? Operand() : Operand(value(input.value)));
            operands.back().number = input.number;
            operands.back().expiring =
                input.value != no_value && last_use[input.value] == position && can_give_up(instruction, input);
        }
        const Inputs listed{operands.begin(), static_cast<int>(operands.size())};
        List<Tensor> outputs;
        for (const ValueId id : instruction.outputs) {
            const Body* const y = id == no_value ? nullptr : &body(trace[id]);
            const Tensor* const reused =
                y && outputs.empty() && !instruction.is_view
                    ? reusable_input({*instruction.primitive, {}, listed, nullptr}, Spec(y->shape, y->dtype))
                    : nullptr;
            if (!y) outputs.push_back({});
            else if (reused) outputs.push_back(*reused);
            else if (!instruction.is_view) outputs.push_back(uninitialized(y->shape, y->dtype, Access::device(*y)));
            else outputs.push_back(view(*operands[0].tensor, y->shape, y->strides, instruction.view_offset));
        }
        // A view whose elements overlap must never be written, and no other needs to be.
        if (instruction.is_view) Access::body(outputs[0])->borrowed |= !body(outputs[0]).contiguous;
        else evaluate({*instruction.primitive, instruction.attributes(), listed, outputs.begin(), instruction.name});
        for (std::size_t i = 0; i < outputs.size(); ++i)
            if (outputs[i].defined() && last_use[instruction.outputs[i]] > position)
                values[instruction.outputs[i]] = std::move(outputs[i]);
        for (const Use& input : instruction.inputs)
            if (input.value != no_value && last_use[input.value] == position) values[input.value].close();
    }
    List<Tensor> results;
    for (const Use& output : trace.outputs) results.push_back(value(output.value));
    for (const Write& write : trace.writes) results.push_back(value(write.value));
    return results;
}

} // namespace nabla::detail
