// `custom_op` and `set_grad_fn` in a trace.
//
// The instruction passes its value on, and holds the rule. A closure may have captured placeholders, such as a mask, so
// when the trace ends, the rule gives way to a trace of its own, and what it captured becomes further inputs. A rule
// that no gradient can reach is dropped without being called.
#pragma once

#include "replay.hpp"

namespace nabla::detail {

/// Rules that use custom operations have rules in turn, without end if one uses its own. So many levels are traced.
inline constexpr int max_rule_depth = 4;
inline NABLA_THREAD_LOCAL int rule_depth = 0;

/// `node`, which has made the value `y`, is about to get this rule.
NABLA_LAZY void note_user_rule(Trace& trace, ValueId y, Node& node, const Tensor& rule) {
    if (node.primitive->id == primitive_id<SelectOutput>)
        fail<Error>("the Var is an argument of a transformed function, so it has no rule to replace; use custom_op");
    std::size_t position = trace.instructions.size() - 1;
    while (trace.instructions[position].outputs[0] != y) --position;
    if (trace.instructions[position].primitive->id != user_rule_id) {
        // The operation now makes a value from which no gradient goes back, and a new instruction passes that on.
        const ValueId plain = trace.add_value(trace[y], Value::Source::Instruction);
        Instruction& operation = trace.instructions[position++];
        operation.outputs[0] = plain;
        Instruction passing{&user_primitive(), "custom_op", "set_grad_fn", {Use{plain}}, {y}, true};
        passing.set_attributes({node.name, std::strlen(node.name) + 1});
        for (int i = 0; i < node.edge_count; ++i)
            if (node.begin()[i].kind == Edge::Kind::Input) passing.inputs.push_back(operation.inputs[to_size(i)]);
        trace.instructions.push_back(std::move(passing));
        for (std::size_t i = trace.instructions.size() - 1; i > position; --i)
            std::swap(trace.instructions[i], trace.instructions[i - 1]);
    }
    trace.instructions[position].rule = rule;
}

/// The trace from the upstream gradient, the output and the inputs of `instruction` to the gradients of those inputs.
template <class Tracing>
Trace trace_of_rule(Tracing&& tracing, const Trace& outer, const Instruction& instruction) {
    const Override<bool> recording(is_recording, true);
    const auto* const name = static_cast<const char*>(instruction.attributes().data);
    const auto argument = [&](ValueId id, bool is_gradient, bool requires_grad) {
        const Body& x = body(outer[id]);
        return tracing.argument(x.shape, contiguous_strides(x.shape), is_gradient ? arithmetic_type(x.dtype) : x.dtype,
                                Access::device(x), requires_grad);
    };
    List<Var> gradients;
    {
        const Var upstream = argument(instruction.outputs[0], true, true);
        const Var output = argument(instruction.outputs[0], false, true);
        List<Var> inputs;
        for (const Use& use : all_but_first(instruction.inputs))
            inputs.push_back(argument(use.value, false, use.is_attached));
        gradients = call_rule(UserRule::in(instruction.rule), name, upstream, inputs, output);
        for (std::size_t i = 0; i < inputs.size(); ++i) {
            if (!inputs[i].requires_grad()) gradients[i] = Var();
            if (!gradients[i].defined()) continue;
            require_gradient_shape(name, gradients[i], i, inputs[i]);
            gradients[i] = sum_to(gradients[i], shape_of(inputs[i]));
        }
    }
    return tracing.finish(std::move(gradients));
}

/// The rule that replays such a trace. What that has captured follows among its inputs, and gets no gradient.
NABLA_LAZY Tensor replaying_rule(Trace trace) {
    trace.captured.clear();
    return user_rule([trace = std::move(trace)](const Var& upstream, const List<Var>& inputs, const Var& output) {
        List<Var> arguments{upstream, output};
        for (const Var& input : inputs) arguments.push_back(input);
        List<Var> gradients = replay(trace, arguments);
        while (gradients.size() < inputs.size()) gradients.push_back({});
        return gradients;
    });
}

/// Traces the rules that a gradient can reach, while `trace` is still open. `start(name)` begins a trace inside it, and
/// `use_of(x)` tells what a Var is in it.
template <class Start, class UseOf>
void trace_user_rules(Trace& trace, const Start& start, const UseOf& use_of) {
    struct Facts {
        int depth; ///< of the rule that has made the value
        bool gets_gradient = false;
        bool is_later = false; ///< than the instruction at hand
    };
    List<Facts> facts = repeated<Facts>(trace.values.size(), {rule_depth});
    const auto note = [&](const Use& use, bool is_reached) {
        if (use.value == no_value) return;
        if (facts[use.value].is_later)
            fail<Error>("a custom rule captures a value that is computed after its operation");
        facts[use.value].gets_gradient |= is_reached && use.is_attached;
    };
    for (const Use& output : trace.outputs) note(output, true);

    // Going backwards leaves the end of the trace just before the instruction at hand, which is the place for what a
    // rule computes from captured values alone.
    List<Instruction> done;
    while (!trace.instructions.empty()) {
        Instruction instruction = std::move(trace.instructions.back());
        trace.instructions.pop_back();
        bool is_reached = false;
        for (const ValueId output : instruction.outputs) {
            if (output == no_value) continue;
            is_reached |= facts[output].gets_gradient;
            facts[output].is_later = true;
        }
        if (instruction.rule.defined() && !is_reached) {
            instruction.rule.close();
            instruction.inputs = {instruction.inputs[0]};
        } else if (instruction.rule.defined() && UserRule::in(instruction.rule).call) {
            const ValueId y = instruction.outputs[0];
            const Override<int> deeper(rule_depth, facts[y].depth + 1);
            if (rule_depth > max_rule_depth) {
                instruction.rule = refusing_rule(" lies too deep in other rules to be traced by vmap or compile");
            } else {
                const std::size_t first_new = trace.instructions.size();
                Trace rule = trace_of_rule(start("a transform, which traces a custom rule too,"), trace, instruction);
                for (const Var& captured : rule.captured) instruction.inputs.push_back(use_of(captured));
                instruction.rule = replaying_rule(std::move(rule));
                while (facts.size() < trace.values.size()) facts.push_back({rule_depth});
                // The rule may have captured the value of its own output.
                const auto redirect = [&](Instruction& reader) {
                    for (Use& use : reader.inputs)
                        if (use.value == y) use = instruction.inputs[0];
                };
                for (std::size_t i = first_new; i < trace.instructions.size(); ++i) redirect(trace.instructions[i]);
                redirect(instruction);
            }
        }
        for (const Use& input : instruction.inputs) note(input, is_reached);
        done.push_back(std::move(instruction));
    }
    for (; !done.empty(); done.pop_back()) trace.instructions.push_back(std::move(done.back()));
}

} // namespace nabla::detail
