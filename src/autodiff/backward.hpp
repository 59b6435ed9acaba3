// Reverse-mode differentiation (Griewank and Walther, "Evaluating Derivatives", 2008).
//
// A pass lists the nodes behind the root so that each comes after its inputs, and then goes through that list
// backwards. By the time it reaches a node, every user of that node has added its share of the gradient, so the
// node's rule runs once. Rules are written in ordinary operations: to get higher derivatives, leave the tape running.
#pragma once

#include "record.hpp"
#include "saved_values.hpp"
#include "visits.hpp"

namespace nabla {
namespace detail {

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

/// What a pass does with the graph that it goes through.
enum class Graph : std::uint8_t {
    Free,   ///< the values that a node saved are freed as soon as its rule has run
    Retain, ///< they stay for another pass
    Extend, ///< they stay, and the rules are recorded, so that the gradients can be differentiated
};

/// One backward pass. Its targets are the given Vars or, if that is null, all that the user still holds.
/// It does not go on behind the nodes in `stops`.
template <class X = Var>
class Pass {
public:
    Pass(const X& root, const X& seed, const List<X>* targets, Graph graph, Visits* stops = nullptr) {
        const Override<bool> recording(is_recording, graph == Graph::Extend);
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
            Node& node = *visit.node;
            if (!visit.leads_on && (graph != Graph::Free || node.is_spent.load())) continue;
            SavedValues<> saved(node, graph == Graph::Free);
            // A custom rule may have sent no gradient.
            if (visit.leads_on && visit.gradient.defined()) run_rule(visit, targets == nullptr);
            if (graph == Graph::Free && node.has_constant()) saved.outline_constants();
        }
    }

    /// Whether the root depends on this target.
    bool reaches(const X& target) { return visits_.find(Access::node(target)) != nullptr; }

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
            // The last handle may have been one that a rule held.
            if (node.handles.load() > 0) node.grad = std::move(gradient);
        });
        for (std::size_t number = 0; number < visits_.size(); ++number) deposit_glimpse(visits_[number]);
    }

private:
    void run_rule(Visit& visit, bool is_drawn) {
        if (is_drawn && !visit.is_target)
            visit.gradient_seen = visit.glimpse.add(value_of(visit.gradient)) ? Seen::Glimpsed : Seen::TooLarge;
        Step step(*visit.node, visit.is_target ? visit.gradient : std::move(visit.gradient), visits_);
        const Override<const char*> naming(CallSite::current->differentiated, visit.node->name);
        visit.node->rule(step);
    }

    static void deposit_glimpse(const Visit& visit) {
        Node& node = *visit.node;
        if (visit.gradient_seen == Seen::Not || node.shape.numel() > Glimpse::capacity) return;
        const Locked locked(node.lock);
        node.gradient_seen = std::max(node.gradient_seen, visit.gradient_seen);
        for (int i = 0; i < Glimpse::capacity; ++i) node.gradient_glimpse.numbers[i] += visit.glimpse.numbers[i];
    }

    /// A depth-first search on a stack of our own, since a graph may be a million nodes deep. It leaves in `order_`
    /// the operations that the pass goes through, inputs first.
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
            Visit& visit = visits_[frame.visit];
            visit.leads_on = may_lead_on && std::any_of(node.begin(), node.end(), [&](const Edge& edge) {
                                 const Visit* const input = visits_.find(edge.target());
                                 return input && input->is_wanted;
                             });
            if (visit.leads_on && node.is_spent.load()) refuse_second_pass(node); // before anything more is freed
            visit.is_target = targets_are_handles ? node.handles.load() > 0 : targets_.find(&node) != nullptr;
            visit.is_wanted = visit.is_target || visit.leads_on;
            if (may_lead_on && node.kind == NodeKind::Operation) order_.push_back(frame.visit);
            stack.pop_back();
        }
    }

    Visits visits_;
    Visits targets_;
    List<std::size_t> order_;
    Index lowest_depth_ = 0; ///< of a target: no node that is no deeper can lead to one
};

/// How often `grad` has given this thread constants while the tape ran. The transforms look at it.
inline NABLA_THREAD_LOCAL std::size_t constant_gradient_count = 0;

NABLA_LAZY Tensor unit_seed(const Var& root) {
    if (shape_of(root).numel() != 1)
        fail<ShapeError>(
            "only a Var with one element has a gradient; reduce it with sum() or mean(), or give backward a seed");
    return filled(shape_of(root), 1, float_type(body(root).dtype), device_of(root));
}

} // namespace detail

template <class>
void Var::backward(const Tensor& seed, Flag retain_graph) const {
    const detail::Call call("backward", *this, seed);
    if (detail::shape_of(seed) != detail::shape_of(*this))
        detail::fail<ShapeError>("the seed must have the Var's shape");
    if (!requires_grad())
        detail::fail<Error>("the Var depends on no leaf that requires a gradient, or was computed under NoGrad");
    detail::Pass<>(*this, seed, nullptr, retain_graph ? detail::Graph::Retain : detail::Graph::Free).deposit();
}

template <class>
void Var::backward(Flag retain_graph) const {
    const detail::Call call("backward", *this);
    backward(detail::unit_seed(*this), retain_graph);
}

/// The gradients of `y`, which has one element, with respect to `inputs`. No `grad()` changes, and the graph stays.
/// With `create_graph` the results can be differentiated in turn. An input that `y` does not depend on is an Error,
/// or with `materialize_grads` gets zeros.
NABLA_LAZY [[nodiscard]] List<Var> grad(const Var& y, const List<Var>& inputs, Flag create_graph = false,
                                        Flag materialize_grads = false) {
    const detail::Call call("grad", y);
    for (std::size_t i = 0; i < inputs.size(); ++i)
        if (!inputs[i].requires_grad())
            detail::fail<Error>("input ", i, " does not require a gradient; make it with Var::leaf");
    detail::Pass<> pass(y, detail::unit_seed(y), &inputs, create_graph ? detail::Graph::Extend : detail::Graph::Retain);
    for (std::size_t i = 0; i < inputs.size() && !materialize_grads; ++i)
        if (!pass.reaches(inputs[i]))
            detail::fail<Error>("y does not depend on input ", i,
                                "; if y comes from a gradient, take that with grad(f, inputs, /*create_graph=*/true), "
                                "and for zeros call grad(y, inputs, create_graph, /*materialize_grads=*/true)");
    if (detail::is_recording && !create_graph) ++detail::constant_gradient_count;
    const detail::Override<bool> recording(detail::is_recording, create_graph);
    List<Var> gradients;
    for (const Var& input : inputs) {
        const Var gradient = pass.gradient_of(input);
        gradients.push_back(gradient.defined() ? gradient.dtype(input.dtype()) : Var(input.zeros_like()));
    }
    return gradients;
}

} // namespace nabla
