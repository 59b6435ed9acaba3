// Reverse-mode differentiation (Griewank and Walther, "Evaluating Derivatives", 2008).
//
// A pass lists the nodes behind the root so that each comes after its inputs, and then goes through that list
// backwards. By the time it reaches a node, every user of that node has added its share of the gradient, so the
// node's rule runs once. Rules are written in ordinary operations: to get higher derivatives, leave the tape running.
#pragma once

#include "record.hpp"

namespace nabla {
namespace detail {

/// What one pass knows of one node. Passes write nothing to the graph, so threads can share it.
struct Visit {
    Node* node;
    Var gradient;
    bool is_target; ///< its gradient was asked for
    bool is_wanted; ///< it is a target, or leads to one
    Seen gradient_seen = Seen::Not;
    Glimpse glimpse = {}; ///< of a gradient that was handed on
};

/// Finds a node's Visit: a hash table with linear probing.
class Visits {
public:
    Visit& operator[](std::size_t number) { return visits_[number]; }
    std::size_t size() const { return visits_.size(); }

    NABLA_NOINLINE Visit* find(const Node* node) {
        const std::size_t entry = node && !table_.empty() ? slot(node) : 0;
        return entry == 0 ? nullptr : &visits_[entry - 1];
    }

    /// Returns its number.
    std::size_t add(Node* node) {
        if (2 * size() >= table_.size()) grow();
        visits_.push_back({node, {}, false, false});
        return (slot(node) = size()) - 1;
    }

private:
    /// One more than the number of the node's Visit, or the 0 where that belongs.
    std::size_t& slot(const Node* node) {
        auto at = static_cast<std::size_t>((reinterpret_cast<std::uintptr_t>(node) * 0x9E3779B97F4A7C15ULL) >> 32);
        for (;; ++at) {
            std::size_t& entry = table_.begin()[at & (table_.size() - 1)];
            if (entry == 0 || visits_.begin()[entry - 1].node == node) return entry;
        }
    }

    NABLA_NOINLINE void grow() {
        const std::size_t capacity = std::max<std::size_t>(4 * size(), 32);
        List<std::size_t> larger;
        larger.reserve(capacity);
        while (larger.size() < capacity) larger.push_back(0);
        table_ = std::move(larger);
        for (std::size_t number = 0; number < size(); ++number) slot(visits_[number].node) = number + 1;
    }

    List<Visit> visits_;
    List<std::size_t> table_;
};

/// The one rule of broadcasting: what was repeated on the way forward is summed on the way back.
template <class X>
X sum_to(const X& gradient, const Shape& shape) {
    const Shape& wide = shape_of(gradient);
    if (wide == shape) return gradient;
    const Shape padded = shape.padded(wide.rank());
    Axes repeated;
    for (int axis = 0; axis < wide.rank(); ++axis)
        if (padded[axis] != wide[axis]) repeated.push_back(axis);
    if (repeated.rank() == 0) return gradient.reshape(shape);
    const X total = gradient.sum(repeated, shape.rank() == wide.rank());
    return shape_of(total) == shape ? total : total.reshape(shape);
}

/// What a rule is given: one node of one pass.
class Step {
public:
    /// The gradient of the root with respect to this node's output. The rule may move from it.
    Var upstream;

    Step(Node& node, Var gradient, Visits& visits) : upstream(std::move(gradient)), node_(node), visits_(visits) {}

    int input_count() const { return node_.input_count; }

    /// Whether anyone wants the gradient of input `i`. If there is only one input, someone does.
    bool needs(int i) const {
        const Visit* const visit = visits_.find(edge(i).target());
        return visit && visit->is_wanted;
    }

    /// These two are undefined unless the operation asked to Keep them. They are part of the graph if the pass is
    /// being recorded, or if `attached`.
    Var input(int i, bool attached = is_recording) const {
        return edge(i).is_read ? handle(edge(i).value, attached ? edge(i).target() : nullptr) : Var();
    }
    Var output(bool attached = is_recording) const {
        return node_.output_is_read ? handle(node_.value, attached ? &node_ : nullptr) : Var();
    }

    /// For an input that is needed.
    const Shape& input_shape(int i) const { return edge(i).node->shape; }
    DType output_dtype() const { return node_.dtype; }

    /// Adds to the gradient of input `i`, which is needed. It may come in the shape that the input was broadcast to.
    template <class X>
    NABLA_NOINLINE void give(int i, X gradient) {
        static_assert(is_var<X>);
        const Node& target = *edge(i).node;
        if (shape_of(gradient) != target.shape) gradient = sum_to(gradient, target.shape);
        if (body(gradient).dtype != arithmetic_type(target.dtype))
            gradient = gradient.dtype(arithmetic_type(target.dtype));
        if (device_of(gradient) != target.device) gradient = gradient.on(target.device);
        X& total = visits_.find(&target)->gradient;
        total = total.defined() ? std::move(total).add(std::move(gradient)) : std::move(gradient);
    }

    /// The gradient of input `i` so far, for the rule to add to in place. With it, taking n small pieces of a tensor
    /// does not cost n tensors of zeros. Only for a pass that is not being recorded.
    NABLA_LAZY const Tensor& total_so_far(int i) {
        const Node& target = *edge(i).node;
        Var& total = visits_.find(&target)->gradient;
        if (!total.defined()) total = filled(target.shape, 0, arithmetic_type(target.dtype), target.device);
        else if (!is_writable(value_of(total))) total = copy_of(value_of(total), body(total).dtype);
        return value_of(total);
    }

private:
    const Edge& edge(int i) const { return node_.begin()[i]; }

    static Var handle(const Tensor& value, Node* node) {
        if (node) add_handle(node);
        return Access::var<Var>(value, node);
    }

    Node& node_;
    Visits& visits_;
};

/// One backward pass. Its targets are the given Vars or, if that is null, all that the user still holds.
/// It does not go on behind the nodes in `stops`.
template <class X = Var>
class Pass {
public:
    Pass(const X& root, const X& seed, const List<X>* targets, bool create_graph, Visits* stops = nullptr) {
        const Override<bool> recording(is_recording, create_graph);
        Node* const start = Access::node(root);
        if (targets) {
            lowest_depth_ = max_index;
            for (const X& target : *targets) {
                Node* const node = Access::node(target);
                if (!requires_grad(node) || targets_.find(node)) continue;
                targets_.add(node);
                lowest_depth_ = std::min(lowest_depth_, node->depth);
            }
        }
        if (!requires_grad(start)) return;
        sort_from(start, targets == nullptr, stops);
        visits_[0].gradient = seed.dtype(arithmetic_type(start->dtype)).on(start->device);
        const CallSite site("backward"); // counts only if there is no outer one
        for (; !order_.empty(); order_.pop_back()) {
            Visit& visit = visits_[order_.back()];
            if (!visit.gradient.defined()) continue; // a custom rule sent nothing
            if (!targets && !visit.is_target)
                visit.gradient_seen = visit.glimpse.add(value_of(visit.gradient)) ? Seen::Glimpsed : Seen::TooLarge;
            Step step(*visit.node, visit.is_target ? visit.gradient : std::move(visit.gradient), visits_);
            const Override<const char*> naming(CallSite::current->differentiated, visit.node->name);
            visit.node->rule(step);
        }
    }

    /// Undefined if the pass did not reach it.
    X gradient_of(const X& target) {
        const Visit* const visit = visits_.find(Access::node(target));
        return visit ? visit->gradient : X();
    }

    /// Adds the gradients to their nodes. All that can fail comes first, so an error leaves every node as it was.
    void deposit() {
        const auto for_targets = [&](const auto& function) {
            for (std::size_t number = 0; number < visits_.size(); ++number)
                if (Visit& visit = visits_[number]; visit.is_target && visit.gradient.defined())
                    function(*visit.node, const_cast<Tensor&>(value_of(visit.gradient)));
        };
        for_targets([](Node& node, Tensor& gradient) {
            gradient = at_home(gradient, node);
            const Locked locked(node.lock);
            const AllocateFrom allocator(node.home);
            if (node.grad.defined() && !is_writable(gradient)) gradient = copy_of(gradient, node.dtype);
        });
        for_targets([](Node& node, For<Tensor&, X> gradient) {
            const Locked locked(node.lock);
            const AllocateFrom allocator(node.home);
            if (node.grad.defined()) gradient += node.grad;
            node.grad = std::move(gradient);
        });
        for (std::size_t number = 0; number < visits_.size(); ++number) deposit_glimpse(visits_[number]);
    }

private:
    static void deposit_glimpse(const Visit& visit) {
        Node& node = *visit.node;
        if (visit.gradient_seen == Seen::Not || node.shape.numel() > Glimpse::capacity) return;
        const Locked locked(node.lock);
        node.gradient_seen = std::max(node.gradient_seen, visit.gradient_seen);
        for (int i = 0; i < Glimpse::capacity; ++i) node.gradient_glimpse.numbers[i] += visit.glimpse.numbers[i];
    }

    /// A depth-first search on a stack of our own, since a graph may be a million nodes deep. It leaves in `order_`
    /// the nodes whose rules must run, inputs first.
    void sort_from(Node* root, bool targets_are_handles, Visits* stops) {
        struct Frame {
            std::size_t visit;
            int next_input;
        };
        List<Frame> stack{{visits_.add(root), 0}};
        while (!stack.empty()) {
            Frame& frame = stack.back();
            Node& node = *visits_[frame.visit].node;
            const bool may_lead_on = node.depth > lowest_depth_ && !(stops && stops->find(&node));
            if (may_lead_on && node.is_freed)
                fail<Error>("the graph behind ", node.name, " was freed at the end of its AutoDiff scope; ",
                            "differentiate inside the scope, or detach() the Var");
            if (may_lead_on && frame.next_input < node.input_count) {
                Node* const input = node.begin()[frame.next_input++].target();
                if (requires_grad(input) && !visits_.find(input)) stack.push_back({visits_.add(input), 0});
                continue;
            }
            const bool leads_on = may_lead_on && std::any_of(node.begin(), node.end(), [&](const Edge& edge) {
                                      const Visit* const input = visits_.find(edge.target());
                                      return input && input->is_wanted;
                                  });
            Visit& visit = visits_[frame.visit];
            visit.is_target = targets_are_handles ? node.handles.load() > 0 : targets_.find(&node) != nullptr;
            visit.is_wanted = visit.is_target || leads_on;
            if (leads_on) order_.push_back(frame.visit);
            stack.pop_back();
        }
    }

    Visits visits_;
    Visits targets_;
    List<std::size_t> order_;
    Index lowest_depth_ = 0; ///< of a target: no node that is no deeper can lead to one
};

NABLA_LAZY Tensor unit_seed(const Var& root) {
    if (shape_of(root).numel() != 1)
        fail<ShapeError>(
            "only a Var with one element has a gradient; reduce it with sum() or mean(), or give backward a seed");
    return filled(shape_of(root), 1, float_type(body(root).dtype), device_of(root));
}

} // namespace detail

template <class>
void Var::backward(const Tensor& seed) const {
    const detail::Call call("backward", *this, seed);
    if (detail::shape_of(seed) != detail::shape_of(*this))
        detail::fail<ShapeError>("the seed must have the Var's shape");
    if (!requires_grad())
        detail::fail<Error>("the Var depends on no leaf that requires a gradient, or was computed under NoGrad");
    detail::Pass<>(*this, seed, nullptr, false).deposit();
}

template <class>
void Var::backward() const {
    const detail::Call call("backward", *this);
    backward(detail::unit_seed(*this));
}

/// The gradients of `y`, which has one element, with respect to `inputs`: zeros for those it does not depend on.
/// No `grad()` changes. With `create_graph` the results can be differentiated in turn.
NABLA_LAZY [[nodiscard]] List<Var> grad(const Var& y, const List<Var>& inputs, Flag create_graph = false) {
    const detail::Call call("grad", y);
    for (std::size_t i = 0; i < inputs.size(); ++i)
        if (!inputs[i].requires_grad())
            detail::fail<Error>("input ", i, " does not require a gradient; make it with Var::leaf");
    detail::Pass<> pass(y, detail::unit_seed(y), &inputs, create_graph);
    const detail::Override<bool> recording(detail::is_recording, create_graph);
    List<Var> gradients;
    for (const Var& input : inputs) {
        const Var gradient = pass.gradient_of(input);
        gradients.push_back(gradient.defined() ? gradient.dtype(input.dtype()) : Var(input.zeros_like()));
    }
    return gradients;
}

} // namespace nabla
