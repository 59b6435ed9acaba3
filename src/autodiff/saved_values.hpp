// Freeing what a node saved for its rule, once `backward` has run that rule.
//
// The node itself and its edges stay, for `to_dot` and `grad_fn`. Threads may run passes over one graph, so the values
// are freed by the last pass to leave the rule.
#pragma once

#include "node.hpp"

namespace nabla::detail {

[[noreturn]] NABLA_COLD inline void refuse_second_pass(const Node& node) {
    fail<Error>("an earlier backward() freed the values that ", node.name,
                " saved; to go through a graph again, call backward(/*retain_graph=*/true) the time before, "
                "and detach() a state that is carried from step to step");
}

/// Keeps the values that a node saved alive until the end of the scope. With `frees`, no later pass gets them.
template <class = void>
class SavedValues : Pinned {
public:
    SavedValues(Node& node, bool frees) : node_(node), frees_(frees) {
        const Locked locked(node.lock);
        if (node.is_spent.load()) refuse_second_pass(node);
        if (frees) node.is_spent.store(true);
        ++node.running_rules;
    }

    NABLA_NOINLINE ~SavedValues() {
        Tensor closure; // it may hold Vars, whose destructors take locks, so it dies after ours is released
        const Locked locked(node_.lock);
        if (--node_.running_rules > 0 || !node_.is_spent.load()) return;
        closure = std::move(node_.closure);
        node_.value.close();
        for (Edge& edge : node_)
            if (!is_constant(edge) || !keeps_shapes_) edge.value.close();
    }

    /// A constant has no node from which `to_dot` could learn its shape. So before it is freed, its edge gets a tensor
    /// of that shape, which has elements only if there are few enough to be drawn. For after the rule has run.
    void keep_shapes_of_constants() {
        bool has_constant = false;
        for (const Edge& edge : node_) has_constant |= is_constant(edge);
        if (frees_ && has_constant) replace_constants();
    }

private:
    static bool is_constant(const Edge& edge) { return !edge.node && edge.kind == Edge::Kind::Input; }

    NABLA_COLD void replace_constants() {
        const AllocateFrom allocator(node_.block.arena());
        const Locked locked(node_.lock);
        if (node_.running_rules > 1) return;
        for (Edge& edge : node_) {
            if (!is_constant(edge) || !edge.value.defined() || body(edge.value).is_placeholder) continue;
            const Body& x = body(edge.value);
            edge.value =
                x.shape.numel() <= Preview::capacity ? copy_of(edge.value, x.dtype) : new_tensor(x.shape, x.dtype, 0);
        }
        keeps_shapes_ = true;
    }

    Node& node_;
    bool frees_;
    bool keeps_shapes_ = false;
};

} // namespace nabla::detail
