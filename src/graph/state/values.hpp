// What each Tensor and Var that a traced function uses is in its trace: a value that the trace has made, an input that
// it captures, or a constant.
#pragma once

#include "../passes.hpp"
#include "surroundings.hpp"

namespace nabla::detail {

/// The first input, as the value that a function has given to the leaf that is the second. That gets the gradient.
struct AsLeaf : Nonlinear<2, Keep::Nothing> {
    static constexpr const char* name = "set_value";
    NABLA_LAZY static Spec infer(Attributes, const Tensor& x, const Tensor&) {
        return {x, shape_of(x), body(x).strides};
    }
    NABLA_LAZY static void gradient(Attributes, Step& step) { step.give(1, std::move(step.upstream)); }
};

// No public operation applies it, but only a trace.
template <>
inline constexpr std::uint32_t primitive_id<AsLeaf> = id_of_name("AsLeaf");

template <class = void>
class NABLA_TAG TracedValues : public TracedSurroundings<> {
protected:
    TracedValues(const char* transform, Replayed replayed)
        : TracedSurroundings(transform, replayed), placeholders_(transform) {
        if (is_kept()) trace_.assumptions = Assumptions<>::make();
    }

    /// After an error, a tensor from outside to which the function has written gets its value back.
    ~TracedValues() {
        for (const Symbol& symbol : symbols_)
            if (symbol.before.defined()) Placeholders<>::fill_in(symbol.placeholder, symbol.before);
    }

    Tensor* stand_in_for(Node& leaf) override {
        if (!is_kept()) return Tracer::stand_in_for(leaf);
        if (!leaf.is_leaf() || is_own(&leaf)) return nullptr;
        if (!captured_leaves_.contains(&leaf)) {
            if (!leaf.value.defined()) { // it is quantized
                Assumptions<>::of(trace_).assume_leaf(handle_to({}, &leaf), {});
                return nullptr;
            }
            const Tensor x = placeholders_.like(leaf.value);
            captures_.push_back(
                {add_value(x, Value::Source::Input, &leaf), leaf.value, &leaf, holder_of(&leaf), private_leaf(x)});
            leaf_captures_.push_back(captures_.size() - 1);
            captured_leaves_.add(&leaf);
        }
        return &Access::node(capture_of(&leaf).stand_in)->value;
    }

    /// One of our placeholders.
    struct Symbol {
        Tensor placeholder;
        ValueId value;
        GradFn origin;      ///< keeps `node` alive, so that no other gets its address
        const Node* node;   ///< through which a Var with this value passes its gradient on to what made the value
        Tensor before = {}; ///< what stood in its place, if `+=`, `set` or the like put it there
    };

    /// It holds no handle to the node, since how many there are tells the function who else can see that.
    struct Capture {
        ValueId value;
        Tensor tensor;
        Node* node;
        GradFn holder;
        Var stand_in = {}; ///< for a leaf: holds what its handles read and write meanwhile
    };

    static GradFn holder_of(Node* node) { return Access::grad_fn<GradFn>(node); }
    Capture& capture_of(const Node* leaf) { return captures_[leaf_captures_[captured_leaves_.number_of(leaf)]]; }
    bool has_symbol(const Body& placeholder) const { return symbol_numbers_.contains(address_key(&placeholder)); }
    Symbol& symbol_of(const Body& placeholder) {
        return symbols_[symbol_numbers_.number_of(address_key(&placeholder))];
    }

    void replaced(const Body& old, const Tensor& fresh) override {
        if (!placeholders_.made(fresh) || shape_of(fresh) != old.shape) return;
        Tensor& before = symbol_of(body(fresh)).before;
        if (!old.is_placeholder) {
            Body& shared = const_cast<Body&>(old);
            shared.owners.add();
            before = adopt(&shared);
        } else if (old.base == body(fresh).base) {
            before = symbol_of(old).before;
        }
    }

    void add_symbol(const Tensor& placeholder, ValueId value, Node* node) {
        symbols_.push_back({placeholder, value, holder_of(node), node});
        symbol_numbers_.add(address_key(&body(placeholder)));
    }

    ValueId add_value(const Tensor& placeholder, Value::Source source, Node* node) {
        const ValueId id = trace_.add_value(placeholders_.like(placeholder), source);
        add_symbol(placeholder, id, node);
        return id;
    }

    Use use_of(const Operand& x, bool is_recorded) {
        if (!x.tensor) return {no_value, false, true, x.number};
        if (!x.tensor->defined()) {
            if (is_kept()) uses_.add_object(address_key(x.tensor, handle_tag));
            return {};
        }
        Node* node = is_recorded && requires_grad(x.node) ? x.node : nullptr;
        Use use;
        if (placeholders_.made(*x.tensor)) {
            if (!has_symbol(body(*x.tensor))) require_elements(body(*x.tensor)); // a view that bypassed `apply`
            const Symbol& symbol = symbol_of(body(*x.tensor));
            use = {symbol.value, node && node == symbol.node};
        } else {
            if (body(*x.tensor).is_placeholder && !outer) require_elements(body(*x.tensor));
            while (is_own_alias(node)) node = node->begin()->node;
            const bool is_attached = node && !captured_leaves_.contains(node);
            use = {outside_value(*x.tensor, is_attached ? node : nullptr), is_attached};
        }
        if (use.is_attached || !captured_leaves_.contains(node)) return use;
        // It is not the value that the leaf has at the start of a call.
        trace_.instructions.push_back(
            new_instruction(trace_, primitive_of<AsLeaf, Var>(), {}, {use, {capture_of(node).value, true}}));
        return {trace_.instructions.back().outputs[0], true};
    }

    /// The node that a transform has given to a constant. It would be spent by the first call's backward pass.
    bool is_own_alias(Node* node) const {
        if (!own_aliases_.contains(node) || node->is_leaf() || node->edge_count == 0) return false;
        const Node* const source = node->begin()->node;
        return node->primitive->id == primitive_id<SelectOutput> &&
               (source->is_leaf() || source->primitive->differentiable_outputs == 1);
    }

    bool is_written(const Capture& capture) {
        const Node* const stand_in = Access::node(capture.stand_in);
        if (!stand_in) return false;
        const Body& now = body(stand_in->value);
        return !placeholders_.made(stand_in->value) || symbol_of(now).value != capture.value;
    }

    /// A tensor that is not ours is a constant, unless it needs a gradient or belongs to a trace around ours.
    ValueId outside_value(const Tensor& x, Node* node) {
        const Node* const key = node ? node : address_key(&body(x));
        const std::size_t number = outsiders_.number_of(key);
        if (number != NodeSet::absent && &body(outside_values_[number].tensor) == &body(x))
            return outside_values_[number].value;
        Capture capture{no_value, x, node, holder_of(node)};
        const bool is_input = node || body(x).is_placeholder;
        // Borrowed memory may be a local array of the function.
        const bool is_copied = !body(x).is_placeholder && owner_of(x).borrowed && (!node || is_own(node));
        const Tensor kept = is_copied ? copy_of(x, body(x).dtype) : x;
        capture.value = is_input ? trace_.add_value(placeholders_.like(kept), Value::Source::Input)
                                 : trace_.add_value(kept, Value::Source::Constant);
        if (is_input) captures_.push_back({capture.value, kept, node, capture.holder});
        if (outsiders_.add(key)) outside_values_.push_back(capture);
        return capture.value;
    }

    /// A leaf that the function has made and kept is one from outside next time, so the trace serves only this call.
    void finish_own_leaves() {
        for (OwnLeaf& own : own_leaves_) {
            Node& leaf = *own.node;
            if (leaf.handles.load() == 0) {
                if (placeholders_.made(leaf.value)) leaf.value.close(); // a trace around ours may hold the node
                own = {};
                continue;
            }
            if (!is_kept()) continue;
            Assumptions<>::of(trace_).expire();
            if (!own.before.defined() || leaf.requires_grad || !placeholders_.made(leaf.value)) continue;
            const ValueId id = trace_.add_value(placeholders_.like(own.before), Value::Source::Input);
            captures_.push_back({id, own.before, &leaf, own.holder, private_leaf(leaf.value)});
            leaf.value = own.before;
        }
    }

    void finish_captures() {
        bool has_constants = false;
        for (std::size_t i = 0; i < captures_.size(); ++i) {
            const Capture capture = captures_[i];
            const bool has_stand_in = Access::node(capture.stand_in) != nullptr;
            if (is_kept() && capture.node && capture.node->is_leaf() && capture.node->handles.load() == 0) {
                // Nobody can change this leaf any more, or ask for its gradient.
                if (has_stand_in) Assumptions<>::of(trace_).expire();
                trace_.values[capture.value] = {capture.tensor, Value::Source::Constant};
                has_constants = true;
                continue;
            }
            const std::size_t position = trace_.captured.size();
            if (is_written(capture)) {
                trace_.writes.push_back({position, use_of(Access::node(capture.stand_in)->value, false).value});
                Assumptions<>::of(trace_).note_write(capture.node);
            }
            trace_.inputs.push_back(capture.value);
            trace_.captured.push_back(handle_to(has_stand_in ? Tensor() : capture.tensor, capture.node));
            if (StreamPosition* const generator = generator_behind(capture.node))
                Assumptions<>::of(trace_).assume_generator(position, *generator);
            else if (has_stand_in) Assumptions<>::of(trace_).assume_leaf(trace_.captured.back(), trace_[capture.value]);
        }
        captures_.clear();
        outside_values_.clear();
        if (!has_constants) return;
        const auto detach_constants = [&](List<Use>& uses) {
            for (Use& use : uses) use.is_attached &= use.value != no_value && !trace_.is_constant(use.value);
        };
        for (Instruction& instruction : trace_.instructions) detach_constants(instruction.inputs);
        detach_constants(trace_.outputs);
    }

    /// A placeholder that the function has stored somewhere would never get elements.
    void refuse_survivors() {
        for (std::size_t i = symbols_.size(); i-- > 0;) { // backwards, since the graph behind one keeps others alive
            const Symbol& symbol = symbols_[i];
            if (body(symbol.placeholder).owners.is_one()) continue;
            const char* name = "an argument or a leaf";
            for (const Instruction& instruction : trace_.instructions)
                for (const ValueId output : instruction.outputs)
                    if (output == symbol.value) name = instruction.call;
            fail<Error>("the function stores a traced value, from ", name, ", in a variable that outlives it; ",
                        "return the value, and pass a state in as an argument");
        }
        symbols_.clear();
    }

    Placeholders<> placeholders_;
    Trace trace_;
    List<Symbol> symbols_;
    NodeSet symbol_numbers_; ///< by the address of each one's placeholder
    List<Capture> captures_;
    NodeSet captured_leaves_;
    List<std::size_t> leaf_captures_; ///< for each of `captured_leaves_`, its place in `captures_`
    NodeSet own_aliases_;
    NodeSet outsiders_;
    List<Capture> outside_values_; ///< one for each of `outsiders_`
};

} // namespace nabla::detail
