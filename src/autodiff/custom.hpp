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

/// An object in the bytes of a tensor, which destroys it in the end.
template <class Object>
Tensor boxed(Object object) {
    static_assert(alignof(Object) <= alignment);
    Tensor memory = uninitialized(sizeof(Object), DType::U8);
    new (body(memory).data) Object(std::move(object));
    Access::body(memory)->on_release = [](Body* owner) { reinterpret_cast<Object*>(owner->data)->~Object(); };
    return memory;
}

/// Any function of a `Step&`. It is what std::function would be, but in library memory: the bytes of a tensor.
struct Closure {
    void (*run)(Closure& self, Step& step);

    template <class Function>
    static Tensor of(Function function) {
        struct Holder : Closure {
            Function function;
        };
        const auto run_function = [](Closure& self, Step& step) { static_cast<Holder&>(self).function(step); };
        return boxed(Holder{{run_function}, std::move(function)});
    }

    static void run_rule(Step& step) {
        Closure& closure = *reinterpret_cast<Closure*>(body(step.node.closure).data);
        closure.run(closure, step);
    }
};

/// The primitive whose rule is its node's closure. It has no `infer` or `eval`, since its output is computed
/// beforehand, and its only attribute is its name.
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

/// A closure that a user has written. Since it is a function of Vars, a transform can trace it (graph/user_rules.hpp).
struct UserRule : Closure {
    List<Var> (*call)(UserRule& self, const Var& upstream, const List<Var>& inputs, const Var& output);
    const char* complaint; ///< of a rule that has no `call`, and is there to refuse a derivative

    static UserRule& in(const Tensor& box) { return *reinterpret_cast<UserRule*>(body(box).data); }
};

inline constexpr std::uint32_t user_rule_id = 0x80000000U;

/// The primitive of `custom_op` and `set_grad_fn`. It passes its first input on, and the others are the rule's inputs.
/// Its only attribute is its name.
NABLA_LAZY const Primitive& user_primitive() {
    static constexpr Primitive primitive = [] {
        const auto infer = [](const Application& a, Spec* specs) {
            new (specs) Spec(a.inputs[0], shape_of(a.inputs[0]), body(a.inputs[0]).strides);
        };
        Primitive result{"custom_op", infer, nullptr};
        result.gradient = Closure::run_rule;
        result.keep = Keep::Both;
        result.id = user_rule_id;
        return result;
    }();
    return primitive;
}

inline bool has_user_rule(const Node& node) { return node.primitive && node.primitive->id == user_rule_id; }

/// `value`, as the output of an operation on `inputs` with this rule.
NABLA_LAZY Var with_user_rule(std::string_view name, const Tensor& value, const List<Var>& inputs, Tensor rule) {
    const Tensor text = copy_text(name);
    List<Operand> operands{value};
    for (const Var& input : inputs) operands.push_back(input);
    Tensor output;
    Var result;
    Application a{user_primitive(),
                  {body(text).data, name.size() + 1},
                  {operands.begin(), static_cast<int>(operands.size())},
                  &output};
    apply_to_vars(a, &result);
    if (!a.node) return result;
    a.node->name = static_cast<const char*>(a.node->attributes());
    a.node->begin()->kind = Edge::Kind::Hidden;
    if (Tracer::current) Tracer::current->gives_rule(result, rule);
    a.node->closure = std::move(rule);
    return result;
}
NABLA_COMPILED_ONCE(Var with_user_rule(std::string_view, const Tensor&, const List<Var>&, Tensor));

/// One gradient for each input.
NABLA_LAZY List<Var> call_rule(UserRule& rule, const char* name, const Var& upstream, const List<Var>& inputs,
                               const Var& output) {
    if (!rule.call) fail<Error>("the rule of ", name, rule.complaint);
    List<Var> gradients;
    {
        const Override<const CallSite*> own_errors(CallSite::current, nullptr);
        const Override<bool> own_copies(is_in_custom_rule, true);
        gradients = rule.call(rule, upstream, inputs, output);
    }
    if (gradients.size() != inputs.size())
        fail<Error>("the rule of ", name, " returned ", gradients.size(), " gradients for ", inputs.size(), " inputs");
    return gradients;
}

NABLA_LAZY void require_gradient_shape(const char* name, const Var& gradient, std::size_t i, const Var& input) {
    Dims common;
    if (!broadcast_extents(shape_of(gradient), shape_of(input), common) || common != shape_of(gradient))
        fail<ShapeError>("the rule of ", name, " returned shape ", shape_of(gradient), " for input ", i,
                         ", which has shape ", shape_of(input));
}

NABLA_LAZY void run_user_rule(Closure& closure, Step& step);

NABLA_LAZY Tensor refusing_rule(const char* complaint) {
    return boxed(UserRule{{run_user_rule<>}, nullptr, complaint});
}

template <class>
void run_user_rule(Closure& closure, Step& step) {
    const char* const name = step.node.name;
    List<int> edges;
    List<Var> inputs;
    for (int i = 0; i < step.node.edge_count; ++i) {
        if (step.edge(i).kind != Edge::Kind::Input) continue;
        edges.push_back(i);
        inputs.push_back(attached_input(step, i));
    }
    const List<Var> gradients =
        call_rule(static_cast<UserRule&>(closure), name, step.upstream, inputs, handle_to(step.node.value, &step.node));
    for (std::size_t i = 0; i < edges.size(); ++i) {
        if (!step.needs(edges[i]) || !gradients[i].defined()) continue;
        require_gradient_shape(name, gradients[i], i, inputs[i]);
        Var gradient = step.graph == Graph::Extend ? gradients[i] : gradients[i].detach();
        // A gradient that has left the tape is right, so the error waits until somebody differentiates it.
        if (rules_must_be_recorded && step.graph == Graph::Extend && step.upstream.requires_grad() &&
            !gradient.requires_grad() && !is_all_zeros(value_of(gradient))) {
            List<Var> sources = inputs;
            sources.push_back(step.upstream);
            gradient = with_user_rule(
                name, value_of(gradient).dtype(float_type(inputs[i].dtype())), sources,
                refusing_rule(" cannot be differentiated; write it in operations on its Vars, not on their values"));
        }
        step.give(edges[i], std::move(gradient));
    }
}
NABLA_COMPILED_ONCE(void run_user_rule(Closure&, Step&));

/// Boxes a function `(upstream, inputs, output)`.
template <class Function>
Tensor user_rule(Function function) {
    struct Holder : UserRule {
        Function function;
    };
    const auto call = [](UserRule& self, const Var& upstream, const List<Var>& inputs, const Var& output) {
        List<Var> gradients;
        const auto returned = static_cast<Holder&>(self).function(upstream, inputs, output);
        if constexpr (is_array<decltype(returned)>) gradients.push_back(returned);
        else
            for (const auto& gradient : returned) gradients.push_back(gradient);
        return gradients;
    };
    return boxed(Holder{{{run_user_rule<>}, call, nullptr}, std::move(function)});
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
    return with_user_rule(name, value, inputs, user_rule(std::move(rule)));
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
    Tensor box = user_rule(std::move(rule));
    if (Tracer::current) Tracer::current->gives_rule(*this, box);
    node_->closure = std::move(box);
    node_->primitive = &user_primitive();
    node_->value = value_;
    for (Edge& edge : *node_) edge.is_read = true;
}

} // namespace nabla
