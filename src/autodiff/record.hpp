// Putting an operation on the tape.
#pragma once

#include "../tensor/elementwise.hpp"
#include "var.hpp"

namespace nabla::detail {

inline bool requires_grad(const Node* node) { return node && node->requires_grad; }

inline bool should_record(const Operand* inputs, std::size_t count) {
    if (LeafObserver* const observer = LeafObserver::current)
        for (const Operand* x = inputs; x != inputs + count; ++x)
            if (x->node && x->node->kind == NodeKind::Leaf) observer->used(*x->node);
    return is_recording && std::any_of(inputs, inputs + count, [](const Operand& x) { return requires_grad(x.node); });
}

/// `output` with a new node. Numbers among the inputs get no edge.
NABLA_LAZY NABLA_NOINLINE Var add_node(const char* name, Keep keep, Tensor output, Rule rule, const Operand* inputs,
                                       std::size_t count) {
    if (!is_float(body(output).dtype)) return output;
    Node* const node = create<Node>(static_cast<Index>(count * sizeof(Edge)));
    node->kind = NodeKind::Operation;
    node->name = name;
    node->dtype = body(output).dtype;
    node->device = device_of(output);
    node->shape = shape_of(output);
    node->home = current_arena;
    node->rule = std::move(rule);
    node->output_is_read = keep == Keep::Output || keep == Keep::Both;
    if (node->output_is_read) node->value = output;
    node->value_is_glimpsed = node->shape.numel() <= Glimpse::capacity && node->value_glimpse.add(output);
    for (std::size_t i = 0, number_count = 0; i < count; ++i) {
        if (!inputs[i].tensor) {
            if (number_count == std::size(node->numbers) || i >= 8) continue;
            node->numbers[number_count++] = inputs[i].number.as<double>();
            node->number_places |= static_cast<std::uint8_t>(1U << i);
            continue;
        }
        const bool is_read = keep == Keep::Inputs || keep == Keep::Both || (keep == Keep::First && i == 0) ||
                             (keep == Keep::Partner && i < 2 && requires_grad(inputs[1 - i].node));
        Edge* const edge = new (node->end()) Edge{inputs[i].node, *inputs[i].tensor, is_read};
        ++node->input_count;
        if (Node* const parent = inputs[i].node) {
            parent->references += 1;
            edge->was_frozen = !parent->requires_grad;
            node->depth = std::max(node->depth, parent->depth + 1);
        } else if (!edge->value.defined()) {
            edge->is_omitted = true;
        } else if (Glimpse glimpse; shape_of(edge->value).numel() == 1 && glimpse.add(edge->value)) {
            edge->has_number = true;
            edge->number = glimpse.numbers[0];
        }
    }
    if (current_recording) join_recording(node, current_recording);
    Var result = Access::var<Var>(std::move(output), node);
    if (current_witness) current_witness->saw_operation(*node, value_of(result), inputs, count);
    return result;
}

/// How every differentiable operation ends. For Tensors it returns `output`, and the rule, a generic lambda that takes
/// a Step, is never even compiled. For Vars it adds a node, if some input requires a gradient.
///
/// A rule is one step of the chain rule: from the loss's gradient by the output, it gives that by each input. For
/// y = x * x it would be `[](auto& step) { step.give(0, step.upstream * 2 * step.input(0)); }`, with Keep::Inputs.
template <class Function, class... Inputs>
Joint<Inputs...> record([[maybe_unused]] const char* name, [[maybe_unused]] Keep keep, Tensor output,
                        [[maybe_unused]] const Function& rule, [[maybe_unused]] const Inputs&... inputs) {
    if constexpr ((is_var<Inputs> || ...)) {
        const Operand operands[] = {inputs...};
        if (should_record(operands, sizeof...(Inputs)))
            return add_node(name, keep, std::move(output), Rule::of(rule), operands, sizeof...(Inputs));
    }
    return output;
}

} // namespace nabla::detail
