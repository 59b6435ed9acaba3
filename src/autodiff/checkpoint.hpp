// Trading time for memory (Chen, Xu, Zhang and Guestrin, "Training deep nets with sublinear memory cost", 2016).
//
// The function runs on the tape, which shows what it captures. Then its graph gives way to one node, with an edge to
// each input and captured Var. That node's rule runs the function again, and a pass of its own that stops at those
// edges. The second run repeats the random draws of the first, and a fingerprint shows whether all else was the same.
#pragma once

#include "gradcheck.hpp"

namespace nabla {
namespace detail {

/// A 64-bit hash. It guards against accidents, not against malice.
template <class = void>
class Fingerprint {
public:
    std::uint64_t bits() const { return bits_; }

    void add_number(std::uint64_t number) { bits_ = mixed(bits_, number); }

    void add_bytes(const void* start, std::size_t count) {
        const auto* bytes = static_cast<const char*>(start);
        std::uint64_t lanes[4] = {1, 2, 3, 4}; // several chains, so that the multiplications overlap
        const auto add_words = [&](std::size_t length) {
            std::uint64_t words[4] = {};
            std::memcpy(words, bytes, length);
            for (int i = 0; i < 4; ++i) lanes[i] = mixed(lanes[i], words[i]);
        };
        for (; count >= sizeof lanes; count -= sizeof lanes, bytes += sizeof lanes) add_words(sizeof lanes);
        if (count > 0) add_words(count);
        for (const std::uint64_t lane : lanes) add_number(lane);
    }

    void add_dims(const Dims& dims) { add_bytes(dims.begin(), dims.size() * sizeof(Index)); }

    void add_tensor(const Tensor& x) {
        const Body& b = body(x);
        Dims distinct = b.shape;
        for (int axis = 0; axis < distinct.rank(); ++axis)
            if (b.strides[axis] == 0 && distinct[axis] > 1) distinct = distinct.with(axis, 1);
        const Tensor packed = readable(b.contiguous ? x : view(x, distinct, b.strides), b.dtype);
        add_dims(b.shape);
        add_bytes(body(packed).data, to_size(shape_of(packed).numel() * size_of(b.dtype)));
    }

private:
    static std::uint64_t mixed(std::uint64_t state, std::uint64_t word) {
        state = (state ^ word) * 0x9E3779B97F4A7C15ULL;
        state = (state ^ (state >> 32)) * 0xD6E8FEB86659FD93ULL;
        return state ^ (state >> 29);
    }

    std::uint64_t bits_ = 1;
};

template <class = void>
[[noreturn]] void fail_to_repeat() {
    fail<Error>("the function of a checkpoint did not repeat its first run: a parameter or something else that it "
                "captures has changed since; pass what changes as an input");
}

/// One run of a checkpoint's function.
template <class X = Var>
class NABLA_TAG Run final : public Witness {
public:
    /// With `draws_to_repeat` it is the second run.
    template <class Function>
    Run(Function& function, const List<X>& inputs, const List<StreamPosition>* draws_to_repeat)
        : outer_(static_cast<Run*>(current_witness)), draws_to_repeat_(draws_to_repeat) {
        repeats = draws_to_repeat || is_repeated_run();
        {
            const Override<Witness*> witness(current_witness, this);
            const Override<bool> recording(is_recording, true);
            const Override<const CallSite*> own_errors(CallSite::current, nullptr);
            output = function(inputs);
        }
        if (!output.defined()) fail<Error>("the function of a checkpoint returned an undefined Var");
        values.add_tensor(value_of(output));
        find_sources();
    }

    bool made(const Node* node) { return made_.find(node) && node->kind == NodeKind::Operation && !node->is_freed; }

    X output;
    Visits sources; ///< the older nodes that get a gradient from the output
    List<StreamPosition> draws;
    Fingerprint<> values; ///< of the operations, of all that came to them from outside, and of the output
    Fingerprint<> wiring; ///< of the edges behind the output

private:
    void saw_constant(const Tensor& x) override { values.add_tensor(x); }
    void saw_setting(const void* bytes, std::size_t count) override { values.add_bytes(bytes, count); }

    void saw_operation(Node& node, const Tensor& result, const Operand* inputs, std::size_t count) override {
        for (Run* run = this; run; run = run->outer_) run->note_made(node);
        values.add_bytes(node.name, std::strlen(node.name));
        values.add_dims(node.shape);
        values.add_number(static_cast<std::uint64_t>(node.dtype));
        for (const Operand* input = inputs; input != inputs + count; ++input) {
            if (!input->tensor) {
                const auto number = input->number.as<double>();
                values.add_bytes(&number, sizeof number);
            } else if (input->tensor->defined()) {
                if (made(input->node)) values.add_number(birth_of(input->node));
                else values.add_tensor(*input->tensor);
                if (&owner_of(result) != &owner_of(*input->tensor)) continue;
                // Two views may hold equal numbers, and yet send their gradients to different places.
                values.add_number(static_cast<std::uint64_t>(distance_between(*input->tensor, result)));
                values.add_dims(body(result).strides);
            }
        }
    }

    void note_made(Node& node) {
        if (!made_.find(&node)) { // it may stand where a dead one did
            made_.add(&node);
            births_.push_back(0);
        }
        birth_of(&node) = ++made_count_;
    }

    std::size_t& birth_of(const Node* node) { return births_[to_size(made_.find(node) - &made_[0])]; }

    bool saw_draw(StreamPosition& position) override {
        if (!draws_to_repeat_) {
            const bool is_repeated = outer_ && outer_->saw_draw(position);
            draws.push_back(position);
            return is_repeated;
        }
        if (draws_repeated_ == draws_to_repeat_->size()) fail_to_repeat();
        position = (*draws_to_repeat_)[draws_repeated_++];
        return true;
    }

    void find_sources() {
        Visits inside;
        const auto reach = [&](Node* node) {
            // Nobody can ask for the gradient of a leaf without a handle, such as one that the function made.
            if (!requires_grad(node) || (node->kind == NodeKind::Leaf && node->handles.load() == 0))
                return wiring.add_number(0);
            Visits& list = made(node) ? inside : sources;
            if (!list.find(node)) list.add(node);
            wiring.add_number(made(node) ? to_size(inside.find(node) - &inside[0]) + 1
                                         : reinterpret_cast<std::uintptr_t>(node));
        };
        reach(Access::node(output));
        for (std::size_t number = 0; number < inside.size(); ++number)
            for (const Edge& edge : *inside[number].node) reach(edge.target());
    }

    Run* outer_;
    const List<StreamPosition>* draws_to_repeat_;
    std::size_t draws_repeated_ = 0;
    Visits made_;
    List<std::size_t> births_; ///< for each of `made_`, which operation of this run made it
    std::size_t made_count_ = 0;
};

/// The rule of a checkpoint, without its function. The node's edges are the inputs, and then the captured Vars.
template <class X = Var>
struct Recomputation {
    int input_count;
    std::uint64_t values;
    std::uint64_t wiring;
    List<StreamPosition> draws;
    List<const Node*> captured_handles;

    template <class Function>
    void run(Function& function, Step& step) const {
        for (const Node* const node : captured_handles)
            if (node->handles.load() == 0)
                fail<Error>("a Var that the function of a checkpoint captures was destroyed or assigned to; ",
                            "capture it by value, or pass it as an input");
        List<X> inputs;
        for (int i = 0; i < input_count; ++i) inputs.push_back(step.input(i, true));
        Run<X> second(function, inputs, &draws);
        if (second.values.bits() != values || second.wiring.bits() != wiring) fail_to_repeat();

        Visits distinct;
        List<int> edges;
        List<X> targets;
        for (int i = 0; i < step.input_count(); ++i) {
            if (!step.needs(i)) continue;
            X target = step.input(i, true);
            if (distinct.find(Access::node(target))) continue;
            distinct.add(Access::node(target));
            edges.push_back(i);
            targets.push_back(std::move(target));
        }
        Pass<X> pass(second.output, step.upstream, &targets, is_recording ? Graph::Extend : Graph::Free,
                     &second.sources);
        for (std::size_t i = 0; i < edges.size(); ++i)
            if (X gradient = pass.gradient_of(targets[i]); gradient.defined()) step.give(edges[i], std::move(gradient));
    }
};

/// `function` takes a List<Var>.
template <class Function, class X>
X record_checkpoint(Function function, const List<X>& inputs) {
    for (const X& input : inputs) const Call call("checkpoint", input);
    if (!is_recording) return function(inputs);
    Run<X> first(function, inputs, nullptr);
    if (current_witness) { // a checkpoint around this one depends on the same things
        const std::uint64_t bits = first.values.bits();
        current_witness->saw_constant(Tensor::wrap(reinterpret_cast<const std::uint8_t*>(&bits), {sizeof bits}));
    }
    if (!first.made(Access::node(first.output))) return first.output;
    if (first.sources.size() == 0) return value_of(first.output);

    Recomputation<X> recomputation{
        static_cast<int>(inputs.size()), first.values.bits(), first.wiring.bits(), std::move(first.draws), {}};
    List<Operand> operands;
    for (const X& input : inputs) {
        operands.push_back(input);
        if (Visit* const source = first.sources.find(Access::node(input))) source->is_target = true;
    }
    const Tensor no_value;
    for (std::size_t number = 0; number < first.sources.size(); ++number) {
        const Visit& source = first.sources[number];
        if (source.is_target) continue;
        operands.push_back(no_value);
        operands.back().node = source.node;
        if (source.node->handles.load() > 0) recomputation.captured_handles.push_back(source.node);
    }
    auto rule = [function = std::move(function), recomputation = std::move(recomputation)](Step& step) mutable {
        recomputation.run(function, step);
    };
    return add_node("checkpoint", Keep::Inputs, value_of(first.output), Rule::of(std::move(rule)), operands.begin(),
                    operands.size());
}

} // namespace detail

/// `f(inputs...)`, keeping only the inputs: the backward pass calls `f` again, so all that it refers to must live until
/// then. Gradients also reach the Vars that `f` captures, and draws from a Random are repeated. If the second call
/// differs in any other way, that is an Error.
template <class Function, class... Inputs, detail::Require<(detail::is_array<Inputs> && ...)> = 0>
[[nodiscard]] Var checkpoint(Function f, const Inputs&... inputs) {
    auto unpacked = [f = std::move(f)](const List<Var>& xs) mutable {
        return detail::call_unpacked(f, xs, std::index_sequence_for<Inputs...>{});
    };
    return detail::record_checkpoint(std::move(unpacked), List<Var>{inputs...});
}

/// The same, where `f` takes a List<Var>, or up to three Vars.
template <class Function>
[[nodiscard]] Var checkpoint(Function f, const List<Var>& inputs) {
    auto listed = [f = std::move(f)](const List<Var>& xs) mutable { return detail::call_with("checkpoint", f, xs); };
    return detail::record_checkpoint(std::move(listed), inputs);
}

} // namespace nabla
