// Making a trace, by calling a function on placeholders.
//
// An operation that has one of our placeholders among its inputs is written down, and gives placeholders in turn. Any
// other runs as usual, or goes to the trace around ours. That is all that nesting takes (Frostig, Johnson and Leary,
// "Compiling machine learning programs via high-level tracing", 2018).
//
// The tape runs meanwhile, on placeholders too. So a function may take gradients, whose rules are traced like any other
// operations, and each use of a value can be marked as attached or not.
#pragma once

#include "../ops/conversion.hpp"
#include "state/values.hpp"
#include "user_rules.hpp"

namespace nabla::detail {

/// The same value under a node of its own.
NABLA_LAZY Var aliased(const char* name, const Var& x) { return apply_as<SelectOutput>(name, {0}, x); }

template <class = void>
class NABLA_TAG Tracing final : public TracedValues<> {
public:
    Tracing(const char* transform, Replayed replayed) : TracedValues(transform, replayed) { makes_trace = true; }

    /// What the function gets for its next argument.
    Var argument(const Shape& shape, const Strides& strides, DType dtype, Device device, bool requires_grad) {
        const Tensor x = placeholders_.make(shape, strides, dtype, device);
        const Override<bool> recording(is_recording, true);
        const Var start = requires_grad ? Var::leaf(x) : Var(x);
        trace_.inputs.push_back(add_value(x, Value::Source::Input, Access::node(start)));
        return requires_grad ? aliased("argument", start) : start; // `x += 1` must not take it for the user's leaf
    }

    /// Ends the trace. It takes the outputs, since no placeholder may be left in the hands of the function.
    Trace finish(List<Var> outputs) {
        const CallSite site(transform_);
        for (const Var& output : outputs) trace_.outputs.push_back(use_of(output, true));
        outputs.clear();
        if (has_user_rules_)
            trace_user_rules(
                trace_, [](const char* name) { return Tracing(name, Replayed::Once); },
                [this](const Var& x) { return use_of(x, true); });
        for (Symbol& symbol : symbols_) symbol.origin = {};
        finish_generators(trace_);
        finish_own_leaves();
        finish_captures();
        refuse_survivors();
        drop_unused(trace_);
        if (is_kept()) assume_all(trace_);
        is_finished_ = true;
        return std::move(trace_);
    }

    bool takes_over(Application& a) override {
        bool is_ours = false;
        for (const Operand& x : a.inputs) {
            is_ours |= x.tensor && placeholders_.made(*x.tensor);
            if (is_kept() && x.tensor) reads(*x.tensor);
        }
        // A node that was made now would be spent by the first call's backward pass.
        const bool is_alias = a.primitive.id == primitive_id<SelectOutput>;
        if (!is_ours && (!is_kept() || !a.record || is_alias)) return Tracer::takes_over(a);
        if (is_alias) add_alias(a);
        else add_instruction(a);
        if (a.target) a.outputs[0] = a.outputs[0].dtype(a.target->dtype).on(Access::device(*a.target));
        const Body* const first = a.inputs.begin()->tensor ? Access::body(a.inputs[0]) : nullptr;
        if (a.target) replaced(*a.target, a.outputs[0]);
        else if (first && (first == updated_ || std::string_view(a.name) == "set")) replaced(*first, a.outputs[0]);
        updated_ = nullptr;
        return true;
    }

    void gives_rule(const Var& result, const Tensor& rule) override {
        if (!placeholders_.made(value_of(result))) return Tracer::gives_rule(result, rule);
        note_user_rule(trace_, use_of(result, true).value, *Access::node(result), rule);
        has_user_rules_ = true;
    }

    /// What we have not taken over has been computed as usual, but for an operation whose rule is a closure.
    void applied(const Application& a) override {
        for (int i = 0; i < a.primitive.outputs && is_kept(); ++i)
            if (a.outputs[i].defined()) uses_.add_computed(a.outputs[i]);
        if (is_kept() && a.node && a.primitive.id == primitive_id<SelectOutput>) own_aliases_.add(a.node);
        if (a.primitive.infer) return;
        for (const Operand& x : a.inputs)
            if (placeholders_.made(*x.tensor)) fail<Error>("it cannot be traced by ", transform_);
    }

private:
    Tensor start_of_sample() override { return value_of(argument(Shape(2), {1}, DType::I64, {}, false)); }

    void updates(const Tensor& x) override {
        updated_ = Access::body(x);
        if (!is_kept() || !placeholders_.made(x) || !has_symbol(*updated_)) return;
        if (trace_.values[symbol_of(*updated_).value].source == Value::Source::Input)
            Assumptions<>::of(trace_).note_write(nullptr);
    }

    void add_instruction(Application& a) {
        alignas(Spec) char room[max_outputs * sizeof(Spec)];
        Spec* const specs = reinterpret_cast<Spec*>(room);
        a.primitive.infer(a, specs);
        for (int i = 0; i < a.primitive.outputs; ++i)
            a.outputs[i] = placeholders_.make(specs[i], device_of_inputs(a.inputs));
        if (a.record) a.node = a.record(a);

        Instruction instruction{&a.primitive, a.name, CallSite::current->name()};
        instruction.set_attributes(a.attributes);
        instruction.is_view = specs[0].memory > Spec::Memory::New;
        instruction.view_offset = specs[0].offset;
        const Operand* const constants = a.inputs.end() - a.primitive.constant_inputs;
        for (const Operand& x : a.inputs) instruction.inputs.push_back(use_of(x, a.node && &x < constants));
        for (int i = 0; i < a.primitive.outputs; ++i) {
            Node* const node = i < a.primitive.differentiable_outputs ? a.node : nullptr;
            const bool is_omitted = !a.outputs[i].defined();
            instruction.outputs.push_back(is_omitted ? no_value
                                                     : add_value(a.outputs[i], Value::Source::Instruction, node));
        }
        trace_.instructions.push_back(std::move(instruction));
    }

    /// It computes nothing, so it needs no instruction: only another name for the same value.
    void add_alias(Application& a) {
        a.outputs[0] = placeholders_.like(a.inputs[0]);
        if (a.record) a.node = a.record(a);
        const Use use = use_of(*a.inputs.begin(), a.node != nullptr);
        add_symbol(a.outputs[0], use.value, use.is_attached ? a.node : nullptr);
    }

    const Body* updated_ = nullptr; ///< see `updates`
    bool has_user_rules_ = false;
};

} // namespace nabla::detail
