// Operations and gradient rules that the user writes.
#pragma once

#include "backward.hpp"

namespace nabla {
namespace detail {

/// Set by transforms that differentiate a backward pass, for which a rule that leaves the tape would count as zero.
inline NABLA_THREAD_LOCAL bool rules_must_be_recorded = false;

NABLA_LAZY bool is_all_zeros(const Tensor& x) {
    const Tensor wide = readable(x, DType::F64);
    const double* const first = elements<double>(wide);
    return std::all_of(first, first + shape_of(wide).numel(), [](double number) { return number == 0; });
}

/// Adapts a function `(upstream, inputs, output)` to a Step, and checks what it returns.
template <class Function>
Rule user_rule(const char* name, Function function) {
    return Rule::of([name, function = std::move(function)](Step& step) mutable {
        List<Var> inputs;
        for (int i = 0; i < step.input_count(); ++i) inputs.push_back(step.input(i, true));
        const List<Var> gradients = [&] {
            const Override<const CallSite*> own_errors(CallSite::current, nullptr);
            const Override<bool> own_copies(is_in_custom_rule, true);
            const auto returned = function(std::as_const(step.upstream), std::as_const(inputs), step.output(true));
            List<Var> list;
            if constexpr (is_array<decltype(returned)>) list.push_back(returned);
            else
                for (const auto& gradient : returned) list.push_back(gradient);
            return list;
        }();
        if (gradients.size() != inputs.size())
            fail<Error>("the rule of ", name, " returned ", gradients.size(), " gradients for ", inputs.size(),
                        " inputs");
        for (int i = 0; i < step.input_count(); ++i) {
            const Var& gradient = gradients[to_size(i)];
            if (!step.needs(i) || !gradient.defined()) continue;
            Dims common;
            if (!broadcast_extents(shape_of(gradient), step.input_shape(i), common) || common != shape_of(gradient))
                fail<ShapeError>("the rule of ", name, " returned shape ", shape_of(gradient), " for input ", i,
                                 ", which has shape ", step.input_shape(i));
            if (rules_must_be_recorded && is_recording && step.upstream.requires_grad() && !gradient.requires_grad() &&
                !is_all_zeros(value_of(gradient)))
                fail<Error>("the rule of ", name, " cannot be differentiated; ",
                            "write it in operations on its Vars, not on their values");
            step.give(i, is_recording ? gradient : gradient.detach());
        }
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
    if (!should_record(operands.begin(), operands.size())) return value;
    Tensor text = copy_text(name);
    const char* const own_name = elements<char>(text);
    Var result =
        add_node(own_name, Keep::Both, value, user_rule(own_name, std::move(rule)), operands.begin(), operands.size());
    if (Node* const node = Access::node(result)) node->name_text = std::move(text);
    return result;
}

template <class Function>
void Var::set_grad_fn(Function rule) const {
    const detail::Call call("set_grad_fn", *this);
    if (!node_ || node_->kind != detail::NodeKind::Operation || node_->is_freed)
        detail::fail<Error>("the Var is not the result of a recorded operation, so it has no rule to replace");
    if (node_->is_spent.load()) detail::refuse_second_pass(*node_);
    for (const detail::Edge& edge : *node_)
        if (!edge.value.defined()) detail::fail<Error>("the inputs of ", node_->name, " are no longer kept");
    const detail::AllocateFrom allocator(node_->home);
    node_->rule = detail::user_rule(node_->name, std::move(rule));
    node_->value = value_;
    node_->output_is_read = true;
    for (detail::Edge& edge : *node_) edge.is_read = true;
}

} // namespace nabla
