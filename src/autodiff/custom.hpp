// Operations and gradient rules that the user writes.
#pragma once

#include "backward.hpp"

namespace nabla {
namespace detail {

/// Set by transforms that differentiate a backward pass, for which a rule that leaves the tape would count as zero.
inline NABLA_THREAD_LOCAL bool rules_must_be_recorded = false;

NABLA_LAZY bool is_all_zeros(const Tensor& x) {
    if (body(x).is_placeholder) return false;
    const Tensor wide = readable(x, DType::F64);
    const double* const first = elements<double>(wide);
    return std::all_of(first, first + shape_of(wide).numel(), [](double number) { return number == 0; });
}

/// Any function of a `Step&`. It is what std::function would be, but in library memory: the bytes of a tensor.
struct Closure {
    void (*run)(Closure& self, Step& step);

    template <class Function>
    static Tensor of(Function function) {
        struct Holder : Closure {
            Function function;
        };
        static_assert(alignof(Holder) <= alignment);
        const auto run_function = [](Closure& self, Step& step) { static_cast<Holder&>(self).function(step); };
        Tensor memory = uninitialized(sizeof(Holder), DType::U8);
        new (body(memory).data) Holder{{run_function}, std::move(function)};
        Access::body(memory)->on_release = [](Body* owner) { reinterpret_cast<Holder*>(owner->data)->~Holder(); };
        return memory;
    }

    static void run_rule(Step& step) {
        Closure& closure = *reinterpret_cast<Closure*>(body(step.node.closure).data);
        closure.run(closure, step);
    }
};

/// The primitive whose rule is its node's closure. It has no `infer` or `eval`, since the user computes its output, and
/// its only attribute is its name.
template <Keep Kept>
const Primitive& closure_primitive() {
    static constexpr Primitive primitive = [] {
        Primitive result{"custom_op", nullptr, nullptr};
        result.gradient = Closure::run_rule;
        result.keep = Kept;
        return result;
    }();
    return primitive;
}

/// Puts `value` on the tape, as the output of an operation with this rule.
template <Keep Kept>
Var record_closure(std::string_view name, Tensor value, Tensor rule, const Inputs& inputs) {
    const Tensor text = copy_text(name);
    Var result;
    Application a{closure_primitive<Kept>(), {body(text).data, name.size() + 1}, inputs, &value, body(text).data};
    a.handle = &result;
    a.record = [](const Application& application) {
        Node* const node = add_node(application);
        if (node) node->name = static_cast<const char*>(node->attributes());
        return node;
    };
    announce(a);
    if (a.node) a.node->closure = std::move(rule);
    Access::own_value(result) = std::move(value);
    return result;
}

/// A backward pass in which each of the `roots` starts with its seed, if that is defined. A node behind them all hands
/// the seeds out.
NABLA_LAZY Schedule backpropagate_from_all(const List<Var>& roots, const List<Var>& seeds, const List<Var>& targets,
                                           Graph graph, const NodeSet* stops = nullptr) {
    if (roots.size() == 1) return backpropagate(roots[0], seeds[0], &targets, graph, stops);
    const auto hand_out = [&seeds](Step& step) {
        for (int i = 0; i < step.node.edge_count; ++i)
            if (step.needs(i) && seeds[to_size(i)].defined()) step.give(i, seeds[to_size(i)]);
    };
    List<Operand> operands;
    for (const Var& root : roots) operands.push_back(root);
    const Tensor seed = Tensor::zeros({});
    Var behind;
    {
        const Override<Tracer*> unheard(Tracer::current, nullptr);
        behind = record_closure<Keep::Both>("results", seed, Closure::of(hand_out),
                                            {operands.begin(), static_cast<int>(operands.size())});
    }
    return backpropagate(behind, seed, &targets, graph, stops);
}

/// Input `i` together with its place on the tape, even in a pass that is not recorded: a user's function may
/// differentiate it.
inline Var attached_input(const Step& step, int i) { return handle_to(step.edge(i).value, step.edge(i).target()); }

/// Checks a gradient that a user's rule has returned for input `i`, and gives it.
NABLA_LAZY void give_checked(Step& step, int i, const Var& gradient) {
    if (!step.needs(i) || !gradient.defined()) return;
    const char* const name = step.node.name;
    Dims common;
    if (!broadcast_extents(shape_of(gradient), step.input_shape(i), common) || common != shape_of(gradient))
        fail<ShapeError>("the rule of ", name, " returned shape ", shape_of(gradient), " for input ", i,
                         ", which has shape ", step.input_shape(i));
    const bool is_recorded = step.graph == Graph::Extend;
    if (rules_must_be_recorded && is_recorded && step.upstream.requires_grad() && !gradient.requires_grad() &&
        !is_all_zeros(value_of(gradient)))
        fail<Error>("the rule of ", name, " cannot be differentiated; ",
                    "write it in operations on its Vars, not on their values");
    step.give(i, is_recorded ? gradient : gradient.detach());
}

/// Adapts a function `(upstream, inputs, output)` to a Step.
template <class Function>
Tensor user_rule(Function function) {
    return Closure::of([function = std::move(function)](Step& step) mutable {
        List<int> edges;
        List<Var> inputs;
        for (int i = 0; i < step.node.edge_count; ++i) {
            if (step.edge(i).kind != Edge::Kind::Input) continue;
            edges.push_back(i);
            inputs.push_back(attached_input(step, i));
        }
        List<Var> gradients;
        {
            const Override<const CallSite*> own_errors(CallSite::current, nullptr);
            const Override<bool> own_copies(is_in_custom_rule, true);
            const auto returned =
                function(std::as_const(step.upstream), std::as_const(inputs), handle_to(step.node.value, &step.node));
            if constexpr (is_array<decltype(returned)>) gradients.push_back(returned);
            else
                for (const auto& gradient : returned) gradients.push_back(gradient);
        }
        if (gradients.size() != inputs.size())
            fail<Error>("the rule of ", step.node.name, " returned ", gradients.size(), " gradients for ",
                        inputs.size(), " inputs");
        for (std::size_t i = 0; i < edges.size(); ++i) give_checked(step, edges[i], gradients[i]);
    });
}

} // namespace detail

/// Records a new operation that gave `value`. `rule(upstream, inputs, output)` takes a Var, a List<Var> and a Var, and
/// returns one gradient for each input, in a List or vector; an undefined one counts as zero. A rule that is written
/// in operations on those Vars can be differentiated again.
template <class Function>
[[nodiscard]] Var custom_op(std::string_view name, const List<Var>& inputs, const Tensor& value, Function rule) {
    using namespace detail;
    Call call("custom_op", value);
    List<Operand> operands;
    for (const Var& input : inputs) {
        call.add(input);
        operands.push_back(input);
    }
    const Inputs listed{operands.begin(), static_cast<int>(operands.size())};
    if (!should_record(listed)) return value;
    return record_closure<Keep::Both>(name, value, user_rule(std::move(rule)), listed);
}

template <class Function>
void Var::set_grad_fn(Function rule) const {
    using namespace detail;
    const Call call("set_grad_fn", *this);
    if (is_leaf() || node_->is_freed)
        fail<Error>("the Var is not the result of a recorded operation, so it has no rule to replace");
    if (node_->is_spent.load()) refuse_second_pass(*node_);
    for (const Edge& edge : *node_) {
        if (edge.kind == Edge::Kind::Input && !edge.value.defined())
            fail<Error>("the inputs of ", node_->name, " are no longer kept");
        if (edge.node && !edge.node->is_leaf() && edge.node->primitive->differentiable_outputs > 1)
            fail<Error>("the results of ", node_->name, " share one rule; wrap the one that you need in a custom_op");
    }
    const AllocateFrom allocator(node_->home);
    node_->closure = user_rule(std::move(rule));
    node_->primitive = &closure_primitive<Keep::Both>();
    node_->value = value_;
    for (Edge& edge : *node_) edge.is_read = true;
}

} // namespace nabla
