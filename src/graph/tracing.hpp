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
#include "assumptions.hpp"
#include "passes.hpp"
#include "placeholder.hpp"
#include "user_rules.hpp"

namespace nabla::detail {

/// The same value under a node of its own.
NABLA_LAZY Var aliased(const char* name, const Var& x) { return apply_as<SelectOutput>(name, {0}, x); }

/// Whether a trace is used at once, as by `vmap`, or kept for later calls, as by `compile`. One that is kept cannot
/// take the present value of a leaf for granted.
enum class Replayed : std::uint8_t { Once, Often };

template <class = void>
class NABLA_TAG Tracing final : public Tracer {
public:
    Tracing(const char* transform, Replayed replayed)
        : transform_(transform), replayed_(replayed), placeholders_(transform) {
        makes_trace = true;
        if (replayed == Replayed::Often) trace_.assumptions = Assumptions<>::make();
    }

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
        for (const Capture& capture : captures_) {
            const Tensor& now = value_of(capture.stand_in);
            const ValueId last = now.defined() ? use_of(now, false).value : capture.value;
            if (last != capture.value) trace_.writes.push_back({trace_.captured.size(), last});
            trace_.inputs.push_back(capture.value);
            trace_.captured.push_back(capture.var);
        }
        captures_.clear();
        refuse_survivors();
        drop_unused(trace_);
        return std::move(trace_);
    }

    bool takes_over(Application& a) override {
        bool is_ours = false;
        for (const Operand& x : a.inputs) is_ours |= x.tensor && placeholders_.made(*x.tensor);
        // A node that was made now would be spent by the first call's backward pass.
        const bool is_alias = a.primitive.id == primitive_id<SelectOutput>;
        if (!is_ours && (replayed_ == Replayed::Once || !a.record || is_alias)) return Tracer::takes_over(a);
        if (is_alias) add_alias(a);
        else add_instruction(a);
        if (a.target) a.outputs[0] = a.outputs[0].dtype(a.target->dtype).on(Access::device(*a.target));
        return true;
    }

    Tensor* stand_in_for(Node& leaf) override {
        if (replayed_ == Replayed::Once) return Tracer::stand_in_for(leaf);
        if (!leaf.is_leaf() || !leaf.value.defined() || own_leaves_.contains(&leaf)) return nullptr;
        if (!captured_leaves_.contains(&leaf)) {
            const Tensor x = placeholders_.like(leaf.value);
            Capture capture{handle_to({}, &leaf), add_value(x, Value::Source::Input, &leaf), Var::constant(x)};
            Assumptions<>::of(trace_).assume_layout(capture.var, trace_[capture.value]);
            stand_ins_.push_back(&Access::node(capture.stand_in)->value);
            captures_.push_back(std::move(capture));
            captured_leaves_.add(&leaf);
        }
        return stand_ins_[captured_leaves_.number_of(&leaf)];
    }

    void made_leaf(Node& leaf) override {
        own_leaves_.add(&leaf);
        Tracer::made_leaf(leaf);
    }

    void gives_rule(const Var& result, const Tensor& rule) override {
        if (!placeholders_.made(value_of(result))) return Tracer::gives_rule(result, rule);
        note_user_rule(trace_, use_of(result, true).value, *Access::node(result), rule);
        has_user_rules_ = true;
    }

    /// What we have not taken over has been computed as usual, but for an operation whose rule is a closure.
    void applied(const Application& a) override {
        if (a.primitive.infer) return;
        for (const Operand& x : a.inputs)
            if (placeholders_.made(*x.tensor)) fail<Error>("it cannot be traced by ", transform_);
    }

    bool repeats_draw(StreamPosition&) override { fail<Error>("it cannot be traced by ", transform_); }

private:
    /// One of our placeholders, whose `serial` is its position in `symbols_` plus one.
    struct Symbol {
        Tensor placeholder;
        ValueId value;
        GradFn origin;    ///< keeps `node` alive, so that no other gets its address
        const Node* node; ///< through which a Var with this value passes its gradient on to what made the value
    };

    struct Capture {
        Var var;
        ValueId value;
        Var stand_in; ///< for a leaf: holds what its handles read and write meanwhile
    };

    void add_symbol(const Tensor& placeholder, ValueId value, Node* node) {
        symbols_.push_back({placeholder, value, handle_to({}, node).grad_fn(), node});
        Access::body(placeholder)->serial = static_cast<Index>(symbols_.size());
    }

    ValueId add_value(const Tensor& placeholder, Value::Source source, Node* node) {
        const ValueId id = trace_.add_value(placeholders_.like(placeholder), source);
        add_symbol(placeholder, id, node);
        return id;
    }

    Use use_of(const Operand& x, bool is_recorded) {
        if (!x.tensor) return {no_value, false, true, x.number};
        if (!x.tensor->defined()) return {};
        const bool wants_gradient = is_recorded && requires_grad(x.node);
        if (placeholders_.made(*x.tensor)) {
            if (body(*x.tensor).serial == 0) require_elements(body(*x.tensor)); // a view that bypassed `apply`
            const Symbol& symbol = symbols_[to_size(body(*x.tensor).serial - 1)];
            return {symbol.value, wants_gradient && x.node == symbol.node};
        }
        if (body(*x.tensor).is_placeholder && !outer) require_elements(body(*x.tensor));
        const bool is_attached = wants_gradient && !(replayed_ == Replayed::Often && own_leaves_.contains(x.node));
        return {outside_value(*x.tensor, is_attached ? x.node : nullptr), is_attached};
    }

    /// A tensor that is not ours is a constant, unless it needs a gradient or belongs to a trace around ours.
    ValueId outside_value(const Tensor& x, Node* node) {
        const Node* const key = node ? node : reinterpret_cast<const Node*>(&body(x));
        const std::size_t number = outsiders_.number_of(key);
        if (number != NodeSet::absent && &body(value_of(outside_values_[number].var)) == &body(x))
            return outside_values_[number].value;
        Capture capture{handle_to(x, node), no_value, {}};
        if (node || body(x).is_placeholder) {
            capture.value = trace_.add_value(placeholders_.like(x), Value::Source::Input);
            captures_.push_back(capture);
        } else {
            // Borrowed memory may be a local array of the function.
            const bool is_borrowed = owner_of(x).borrowed;
            capture.value = trace_.add_value(is_borrowed ? copy_of(x, body(x).dtype) : x, Value::Source::Constant);
        }
        if (outsiders_.add(key)) outside_values_.push_back(capture);
        return capture.value;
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

    /// A placeholder that the function has stored somewhere would never get elements.
    void refuse_survivors() {
        for (Symbol& symbol : symbols_) symbol.origin = {};
        for (const Symbol& symbol : symbols_) {
            if (body(symbol.placeholder).owners.is_one()) continue;
            const char* name = "an argument or a leaf";
            for (const Instruction& instruction : trace_.instructions)
                for (const ValueId output : instruction.outputs)
                    if (output == symbol.value) name = instruction.call;
            fail<Error>("the function stores a traced value, from ", name, ", in a variable that outlives it; ",
                        "return the value, and pass a state in as an argument");
        }
    }

    const char* transform_;
    Replayed replayed_;
    Placeholders<> placeholders_;
    Trace trace_;
    bool has_user_rules_ = false;
    List<Symbol> symbols_;
    List<Capture> captures_;
    NodeSet own_leaves_; ///< those that the function has made
    NodeSet captured_leaves_;
    List<Tensor*> stand_ins_; ///< one for each of `captured_leaves_`
    NodeSet outsiders_;
    List<Capture> outside_values_; ///< one for each of `outsiders_`
};

} // namespace nabla::detail
