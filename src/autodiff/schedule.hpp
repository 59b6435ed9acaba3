// The first half of a backward pass: finding the nodes behind the root, and an order for them.
#pragma once

#include "node_set.hpp"
#include "saved_values.hpp"
#include "var.hpp"

namespace nabla::detail {

/// What one pass knows of one node.
struct Visit {
    std::size_t first_gradient = 0; ///< where the gradients of its outputs stand in the pass's list
    int next_edge = 0;              ///< how far the search has come
    bool is_target = false;         ///< its gradient was asked for
    bool leads_to_target = false;   ///< one of its inputs is a target or leads to one, so its rule must run
    Preview preview = {};           ///< of a gradient that was handed on and not kept
};

class Schedule {
public:
    NodeSet nodes;
    List<Visit> visits;      ///< one for each of `nodes`
    List<std::size_t> order; ///< the numbers of the operations, each after its inputs (a topological order)
    List<Var> gradients;     ///< for each output of each node, the sum of what has reached it so far

    /// The targets are the given Vars or, if that is null, all that the user still holds. The search does not go on
    /// behind the nodes in `stops`.
    NABLA_LAZY NABLA_NOINLINE void search_from(Node* root, const List<Var>* targets, const NodeSet* stops) {
        NodeSet target_nodes;
        Index lowest_depth = targets ? max_index : 0; // no node that is as shallow as this can lead to a target
        for (std::size_t i = 0; targets && i < targets->size(); ++i) {
            const Node* const node = Access::node(targets->begin()[i]);
            if (requires_grad(node) && target_nodes.add(node)) lowest_depth = std::min(lowest_depth, node->depth);
        }

        // A depth-first search. The stack is our own, since a graph may be a million nodes deep.
        List<std::size_t> stack;
        const bool is_long = ends_long_tape(*root);
        const auto enter = [&](Node* node) {
            if (!requires_grad(node) || !nodes.add(node)) return;
            if (is_long) prefetch_node(earlier_node(*node));
            stack.push_back(visits.size());
            visits.push_back({gradients.size()});
            for (int i = node->is_leaf() ? 1 : node->primitive->differentiable_outputs; i > 0; --i)
                gradients.push_back({});
        };
        for (List<std::size_t>* const list : {&stack, &order}) list->reserve(usual_size);
        visits.reserve(usual_size);
        gradients.reserve(usual_size);
        for (enter(root); !stack.empty();) {
            const std::size_t number = stack.end()[-1];
            Node& node = *nodes[number];
            Visit& visit = visits.begin()[number];
            const bool goes_on = node.depth > lowest_depth && !(stops && stops->contains(&node));
            if (goes_on && node.is_freed) refuse_freed_graph(node);
            if (goes_on && visit.next_edge < node.edge_count) {
                enter(node.begin()[visit.next_edge++].target());
                continue;
            }
            visit.is_target = targets ? target_nodes.contains(&node) : node.handles.load() > 0;
            for (int i = 0; i < visit.next_edge; ++i) visit.leads_to_target |= wants(node.begin()[i].target());
            if (visit.leads_to_target && node.is_spent.load()) refuse_second_pass(node); // before more is freed
            if (goes_on && !node.is_leaf()) order.push_back(number);
            if (is_long && !node.is_leaf()) prefetch_nodes(stack);
            stack.pop_back();
        }
    }

    /// Whether the gradient of this node is asked for, or needed for one that is.
    bool wants(const Node* node) const {
        const std::size_t number = nodes.number_of(node);
        return number != NodeSet::absent &&
               (visits.begin()[number].is_target || visits.begin()[number].leads_to_target);
    }

    /// The gradients of a node that the search has reached.
    Var* gradients_of(std::size_t number) { return gradients.begin() + visits.begin()[number].first_gradient; }
    Var* gradients_of(const Node* node) { return gradients_of(nodes.number_of(node)); }

    /// Fetches what the next rules will read. It takes three stages, since each tells where the next one is: the node,
    /// the headers of its values, and their elements.
    NABLA_COLD void prefetch_for_rules() const {
        prefetch_nodes(order);
        for (std::size_t distance = 2; distance <= 4; distance += 2) {
            Node* const node = coming(order, distance);
            if (!node || !node->lock.try_lock()) return; // another thread may be freeing the values
            const bool has_headers = distance == 2;
            prefetch_value(node->value, has_headers);
            for (const Edge& edge : *node) prefetch_value(edge.value, has_headers);
            node->lock.unlock();
        }
    }

    /// Fetches what `deposit` will read of a node a little after this one.
    void prefetch_for_deposit(std::size_t number) {
        number += 8;
        if (number >= nodes.size() || !visits.begin()[number].is_target) return;
        prefetch_outline(*nodes[number]);
        prefetch_value(Access::own_value(*gradients_of(number)), false);
    }

private:
    /// A node near the end of a list; and of a nearer one, the inputs and the entries that hold their numbers.
    NABLA_COLD void prefetch_nodes(const List<std::size_t>& numbers) const {
        prefetch_node(coming(numbers, 8));
        Node* const node = coming(numbers, 4);
        if (!node || node->edge_count > 8) return; // the search comes back to a node once for each of its edges
        for (const Edge& edge : *node) {
            if (!edge.node) continue;
            prefetch_outline(*edge.node);
            prefetch_line(nodes.first_slot(edge.node));
        }
    }

    /// The node that stands so far from the end of a list, if any.
    Node* coming(const List<std::size_t>& numbers, std::size_t distance) const {
        return distance <= numbers.size() ? nodes[*(numbers.end() - distance)] : nullptr;
    }

    static constexpr std::size_t usual_size =
        is_compact ? 0 : 16; ///< a small graph would spend much of its time growing the lists

    [[noreturn]] NABLA_COLD static void refuse_freed_graph(const Node& node) {
        fail<Error>("the graph behind ", node.name, " was freed at the end of its AutoDiff scope; ",
                    "differentiate inside the scope, or detach() the Var");
    }
};

} // namespace nabla::detail
