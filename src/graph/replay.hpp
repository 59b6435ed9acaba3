// Running a trace again, as ordinary operations on Vars. They go on the tape, or into another trace, as the function's
// own would.
#pragma once

#include "../autodiff/custom.hpp"
#include "../ops/regions.hpp"
#include "trace.hpp"

namespace nabla::detail {

template <class T>
List<T> all_but_first(const List<T>& items) {
    List<T> rest;
    for (std::size_t i = 1; i < items.size(); ++i) rest.push_back(items[i]);
    return rest;
}

/// Applies the primitive of `instruction` to other inputs, and with other attributes. Where the instruction has a
/// number, its place in `inputs` is not looked at.
NABLA_LAZY List<Var> apply_again(const Instruction& instruction, Bytes attributes, List<Var> inputs) {
    const Primitive& primitive = *instruction.primitive;
    if (primitive.id == user_rule_id) {
        Tensor value = value_of(inputs[0]);
        if (!instruction.rule.defined()) return {std::move(value)};
        return {
            with_user_rule(static_cast<const char*>(attributes.data), value, all_but_first(inputs), instruction.rule)};
    }
    List<Operand> operands;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
        const bool is_number = i < instruction.inputs.size() && instruction.inputs[i].is_number;
        operands.push_back(is_number ? Operand() : Operand(std::move(inputs[i])));
        if (is_number) operands.back().number = instruction.inputs[i].number;
    }
    // Changes to small parts must not each copy the whole, even on the tape.
    if (primitive.gradient && (instruction.is<AddToPart>() || instruction.is<AddToRegion>() || instruction.is<Put>()))
        return {record_then_apply(primitive, attributes, {operands.begin(), static_cast<int>(operands.size())},
                                  instruction.name)};
    Tensor values[max_outputs];
    Application a{
        primitive, attributes, {operands.begin(), static_cast<int>(operands.size())}, values, instruction.name};
    List<Var> results = repeated<Var>(primitive.outputs, {});
    if (!primitive.gradient && !primitive.formula) {
        apply(a);
        for (int i = 0; i < primitive.outputs; ++i) results[to_size(i)] = std::move(values[i]);
        return results;
    }
    apply_to_vars(a, results.begin());
    if (!a.node || primitive.differentiable_outputs == 1) return results;
    const Var operation = results[0]; // holds the node while its outputs get nodes of their own
    for (int i = 0; i < primitive.differentiable_outputs; ++i)
        results[to_size(i)] = select_output(*a.node, i, value_of(results[to_size(i)]));
    return results;
}

/// Goes through a trace with an `X` for each value: a Var, or something that can be made from one and has it as `var`.
/// `run(instruction, inputs)` gives the outputs of each instruction. The results are the trace's outputs, and then the
/// values that it writes.
template <class X, class Run>
List<X> interpret(const Trace& trace, const List<X>& inputs, const Run& run) {
    List<X> values;
    for (ValueId id = 0; id < trace.values.size(); ++id)
        values.push_back(trace.is_constant(id) ? X{Var(trace[id])} : X{});
    for (std::size_t i = 0; i < inputs.size(); ++i) {
        const CallSite site("replay"); // outside any call, an assignment may count as the user's (state/watch.hpp)
        values[trace.inputs[i]] = inputs[i];
    }
    const auto used = [&](const Use& use) {
        X x = use.value == no_value ? X{} : values[use.value];
        if (use.is_attached) return x;
        if constexpr (is_var<X>) return Var(value_of(x));
        else x.var = Var(value_of(x.var));
        return x;
    };

    const List<std::size_t> last_use = last_uses(trace);
    for (std::size_t position = 0; position < trace.instructions.size(); ++position) {
        const Instruction& instruction = trace.instructions[position];
        const CallSite site(instruction.call);
        List<X> operands;
        for (const Use& input : instruction.inputs) operands.push_back(used(input));
        for (const Use& input : instruction.inputs)
            if (input.value != no_value && last_use[input.value] == position) values[input.value] = X{};
        List<X> results = run(instruction, std::move(operands));
        for (std::size_t i = 0; i < instruction.outputs.size(); ++i) {
            const ValueId output = instruction.outputs[i];
            if (output != no_value && last_use[output] > position) values[output] = std::move(results[i]);
        }
    }
    const CallSite site("replay");
    List<X> results;
    for (const Use& output : trace.outputs) results.push_back(used(output));
    for (const Write& write : trace.writes) results.push_back(used({write.value}));
    return results;
}

/// `inputs` has one Var for each of the trace's: the arguments, and then what it captures.
NABLA_LAZY List<Var> replay(const Trace& trace, const List<Var>& inputs) {
    return interpret(trace, inputs, [](const Instruction& instruction, List<Var> operands) {
        return apply_again(instruction, instruction.attributes(), std::move(operands));
    });
}

} // namespace nabla::detail
