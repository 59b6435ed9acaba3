// Reverse-mode differentiation (Griewank and Walther, "Evaluating Derivatives", 2008).
//
// A pass lists the nodes behind the root so that each comes after its inputs (schedule.hpp), and then goes through that
// list backwards. By the time it reaches a node, every user of that node has added its share of the gradient, so the
// node's rule runs once (step.hpp). Rules are written in ordinary operations: for higher derivatives, the tape simply
// keeps running during the pass.
#pragma once

#include "deposit.hpp"
#include "step.hpp"

namespace nabla {
namespace detail {

/// One backward pass, in which `seed` is the gradient of `root`. Its targets are the given Vars or, if that is null,
/// all that the user still holds. It does not go on behind the nodes in `stops`.
NABLA_LAZY NABLA_NOINLINE Schedule backpropagate(const Var& root, const Var& seed, const List<Var>* targets,
                                                 Graph graph, const NodeSet* stops = nullptr) {
    const Override<bool> recording(is_recording, graph == Graph::Extend);
    const CallSite site("backward"); // counts only if there is no outer one
    Schedule pass;
    Node* const start = Access::node(root);
    if (!requires_grad(start)) return pass;
    pass.search_from(start, targets, stops);
    *pass.gradients.begin() = seed.dtype(arithmetic_type(start->dtype)).on(start->device);

    for (; !pass.order.empty(); pass.order.pop_back()) {
        if (ends_long_tape(*start)) pass.prefetch_for_rules();
        const std::size_t number = pass.order.end()[-1];
        Node& node = *pass.nodes[number];
        Visit& visit = pass.visits.begin()[number];
        if (!visit.leads_to_target && (graph != Graph::Free || node.is_spent.load())) continue;
        SavedValues<> saved(node, graph == Graph::Free);

        // A rule that the user wrote may have sent no gradient this way.
        Var* const gradient = pass.gradients_of(number);
        bool has_gradient = false;
        for (int i = 0; i < node.primitive->differentiable_outputs; ++i) has_gradient |= gradient[i].defined();
        if (visit.leads_to_target && has_gradient) {
            if (!targets && !visit.is_target && node.shape.numel() <= Preview::capacity && gradient->defined())
                visit.preview.add(value_of(*gradient));
            Step step(node, graph, visit.is_target ? *gradient : std::move(*gradient), pass);
            const Override<const char*> naming(CallSite::current->differentiated, node.name);
            node.primitive->gradient(step);
        }
        saved.keep_shapes_of_constants();
    }
    return pass;
}
NABLA_COMPILED_ONCE(Schedule backpropagate(const Var&, const Var&, const List<Var>*, Graph, const NodeSet*));

/// What a pass has found for one of its targets. It is undefined if the pass did not reach that.
NABLA_LAZY Var gradient_of(Schedule& pass, const Var& target) {
    const Node* const node = Access::node(target);
    return pass.nodes.contains(node) ? *pass.gradients_of(node) : Var();
}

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
    detail::refuse_in_trace("backward", detail::body(seed).is_placeholder ? &seed : &current());
    if (detail::shape_of(seed) != detail::shape_of(*this))
        detail::fail<ShapeError>("the seed must have the Var's shape");
    if (!requires_grad())
        detail::fail<Error>("the Var depends on no leaf that requires a gradient, or was computed under NoGrad");
    using detail::Graph;
    detail::Schedule pass = detail::backpropagate(*this, seed, nullptr, retain_graph ? Graph::Retain : Graph::Free);
    detail::deposit(pass);
}
NABLA_COMPILED_ONCE(void Var::backward(const Tensor&, Flag) const);

template <class>
void Var::backward(Flag retain_graph) const {
    const detail::Call call("backward", *this);
    backward(detail::unit_seed(*this), retain_graph);
}
NABLA_COMPILED_ONCE(void Var::backward(Flag) const);

/// The gradients of `y`, which has one element, with respect to `inputs`. No `grad()` changes, and the graph stays.
/// With `create_graph` the results can be differentiated in turn. An input that `y` does not depend on is an Error,
/// or with `materialize_grads` gets zeros.
NABLA_LAZY [[nodiscard]] List<Var> grad(const Var& y, const List<Var>& inputs, Flag create_graph = false,
                                        Flag materialize_grads = false) {
    const detail::Call call("grad", y);
    for (std::size_t i = 0; i < inputs.size(); ++i)
        if (!inputs[i].requires_grad())
            detail::fail<Error>("input ", i, " does not require a gradient; make it with Var::leaf");
    using detail::Graph;
    detail::Schedule pass =
        detail::backpropagate(y, detail::unit_seed(y), &inputs, create_graph ? Graph::Extend : Graph::Retain);
    for (std::size_t i = 0; i < inputs.size() && !materialize_grads; ++i)
        if (!pass.nodes.contains(detail::Access::node(inputs[i])))
            detail::fail<Error>("y does not depend on input ", i,
                                "; if y comes from a gradient, take that with grad(f, inputs, /*create_graph=*/true), "
                                "and for zeros call grad(y, inputs, create_graph, /*materialize_grads=*/true)");
    if (detail::is_recording && !create_graph) ++detail::constant_gradient_count;
    const detail::Override<bool> recording(detail::is_recording, create_graph);
    List<Var> gradients;
    for (const Var& input : inputs) {
        const Var gradient = detail::gradient_of(pass, input);
        gradients.push_back(gradient.defined() ? gradient.dtype(input.dtype()) : Var(input.zeros_like()));
    }
    return gradients;
}
NABLA_COMPILED_ONCE(List<Var> grad(const Var&, const List<Var>&, Flag, Flag));

} // namespace nabla
