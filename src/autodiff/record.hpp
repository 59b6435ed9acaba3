// Putting an operation on the tape.
#pragma once

#include "../tensor/apply.hpp"
#include "var.hpp"

namespace nabla::detail {

/// An operation goes on the tape if that is running, and some input requires a gradient.
NABLA_LAZY bool should_record(const Inputs& inputs) {
    bool is_wanted = false;
    for (const Operand& x : inputs) {
        if (LeafObserver::current && x.node && x.node->is_leaf()) LeafObserver::current->used(*x.node);
        is_wanted |= requires_grad(x.node);
    }
    return is_recording && is_wanted;
}

/// Whether the gradient rule will read input `i`.
inline bool rule_reads(const Application& a, int i) {
    const Keep keep = a.primitive.keep;
    if (keep == Keep::Partner) return i < 2 && requires_grad(a.inputs.operands[1 - i].node);
    return keep == Keep::Inputs || keep == Keep::Both || (keep == Keep::First && i == 0);
}

inline void add_hidden_edge(Node& node, const Tensor& value) {
    new (node.end()) Edge{nullptr, value, 0, Edge::Kind::Hidden, true, false, false};
    ++node.edge_count;
}

NABLA_LAZY void add_edge(Node& node, const Operand& input, bool is_read) {
    Edge& edge = *new (node.end()) Edge{input.node, {}, 0, Edge::Kind::Input, is_read, false, false};
    ++node.edge_count;
    if (input.tensor) edge.value = *input.tensor;
    if (input.node) {
        add_to_count(input.node->references, 1);
        edge.was_frozen = !input.node->requires_grad;
        node.depth = std::max(node.depth, input.node->depth + 1);
    } else if (!input.tensor) {
        edge.kind = Edge::Kind::Number;
        edge.number = input.number.as<double>();
    } else if (!edge.value.defined()) {
        edge.kind = Edge::Kind::Omitted;
    } else if (shape_of(edge.value).numel() == 1) {
        Preview preview;
        preview.add(edge.value);
        edge.has_number = preview.is_known();
        edge.number = preview.numbers[0];
    }
}

/// Makes the node of an application whose outputs have been computed. Only floats have gradients, so others get none.
NABLA_LAZY NABLA_NOINLINE Node* add_node(const Application& a) {
    const Primitive& primitive = a.primitive;
    const Tensor& output = a.outputs[0];
    if (!is_float(body(output).dtype)) return nullptr;

    const int edges = a.inputs.count + primitive.outputs - 1;
    Node& node = *new_node(output, edges * Index{sizeof(Edge)} + static_cast<Index>(a.attributes.size));
    *a.handle = Access::var<Var>(Tensor(), &node);
    node.primitive = &primitive;
    node.name = a.name;
    node.home = current_arena;

    int shown = a.inputs.count - primitive.constant_inputs;
    const auto is_omitted = [](const Operand& x) { return x.tensor && !x.node && !x.tensor->defined(); };
    while (is_omitted(a.inputs.operands[shown - 1])) --shown;
    for (int i = 0; i < shown; ++i) add_edge(node, a.inputs.operands[i], rule_reads(a, i));
    for (int i = shown; i < edges; ++i)
        add_hidden_edge(node, i < a.inputs.count ? a.inputs[i] : a.outputs[i - a.inputs.count + 1]);
    if (a.attributes.size > 0) std::memcpy(node.attributes(), a.attributes.data, a.attributes.size);

    if (primitive.keep == Keep::Output || primitive.keep == Keep::Both) node.value = output;
    if (node.shape.numel() <= Preview::capacity) node.value_preview.add(output);
    if (current_recording) join_recording(&node, current_recording);
    return &node;
}

/// `apply` for Vars. The first of the `results` holds the node, if there is one.
NABLA_LAZY NABLA_NOINLINE void apply_to_vars(Application& a, Var* results) {
    const bool is_recorded = should_record(a.inputs);
    // A fused kernel has no gradient of its own. The same formula in simpler operations goes on the tape instead.
    if (a.primitive.formula && a.primitive.formula(a, is_recorded, results)) return;
    if (is_recorded) a.record = add_node<>;
    a.handle = results;
    apply(a);
    for (int i = 0; i < a.primitive.outputs; ++i) Access::own_value(results[i]) = std::move(a.outputs[i]);
}
NABLA_COMPILED_ONCE(void apply_to_vars(Application&, Var*));

/// A new Var for a value and the node that made it, which may be null.
inline Var handle_to(const Tensor& value, Node* node) {
    if (node) add_handle(node);
    return Access::var<Var>(value, node);
}

} // namespace nabla::detail
