// Trading time for memory (Chen, Xu, Zhang and Guestrin, "Training deep nets with sublinear memory cost", 2016).
//
// The function runs on the tape, which shows what it captures. Then its graph gives way to one node, with an edge to
// each input and captured Var. That node's rule runs the function again, and a pass of its own that stops at those
// edges. The second run repeats the random draws of the first, and a fingerprint shows whether all else was the same.
#pragma once

#include "custom.hpp"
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

/// What one run of a checkpoint's function did. Two runs did the same if their fingerprints are equal.
template <class = void>
struct RunLog {
    Var output;
    NodeSet sources; ///< the nodes from before the run that get a gradient from the output
    List<StreamPosition> draws;
    Fingerprint<> operations; ///< of their attributes, of all values that came to them from outside, and of the output
    Fingerprint<> wiring;     ///< of the edges behind the output
    bool made_output = false; ///< false if the function returned a constant, or a Var that it was given
    bool has_user_rule = false;
};

/// Fills a RunLog while the function runs.
template <class = void>
class NABLA_TAG RunTracer final : public Tracer {
public:
    /// With `draws_to_repeat` it is the second run.
    RunTracer(RunLog<>& log, const List<StreamPosition>* draws_to_repeat)
        : log_(log), draws_to_repeat_(draws_to_repeat) {
        is_repeating |= draws_to_repeat != nullptr;
    }

    /// Only operations on the tape count. What the others compute matters where it enters one of those.
    void applied(const Application& a) override {
        if (!a.node) return;
        Fingerprint<>& hash = log_.operations;
        hash.add_bytes(a.name, std::strlen(a.name));
        hash.add_bytes(a.attributes.data, a.attributes.size);
        hash.add_dims(a.node->shape);
        hash.add_number(static_cast<std::uint64_t>(a.node->dtype));
        for (const Operand& input : a.inputs) {
            if (!input.tensor) hash.add_number(bit_cast<std::uint64_t>(input.number.as<double>()));
            else if (made(input.node)) hash.add_number(serials_[made_.number_of(input.node)]);
            else if (input.tensor->defined()) hash.add_tensor(*input.tensor);
        }
        if (made_.add(a.node)) serials_.push_back(0); // else it has the address of a node that has died
        serials_[made_.number_of(a.node)] = ++operation_count_;
    }

    bool repeats_draw(StreamPosition& position) override {
        if (!draws_to_repeat_) {
            const bool is_repeated = outer && outer->repeats_draw(position);
            log_.draws.push_back(position);
            return is_repeated;
        }
        if (draws_repeated_ == draws_to_repeat_->size()) fail_to_repeat();
        position = (*draws_to_repeat_)[draws_repeated_++];
        return true;
    }

    /// Walks back from the output through the nodes of this run, to those that were there before.
    void find_sources() {
        NodeSet inside;
        const auto reach = [&](Node* node) {
            // Nobody can ask for the gradient of a leaf without a handle, such as one that the function made.
            if (!requires_grad(node) || (node->is_leaf() && node->handles.load() == 0))
                return log_.wiring.add_number(0);
            (made(node) ? inside : log_.sources).add(node);
            log_.wiring.add_number(made(node) ? inside.number_of(node) + 1 : reinterpret_cast<std::uintptr_t>(node));
        };
        log_.made_output = made(Access::node(log_.output));
        reach(Access::node(log_.output));
        for (std::size_t number = 0; number < inside.size(); ++number) {
            log_.has_user_rule |= has_user_rule(*inside[number]);
            for (const Edge& edge : *inside[number]) reach(edge.target());
        }
    }

private:
    bool made(const Node* node) const { return made_.contains(node) && !node->is_leaf() && !node->is_freed; }

    RunLog<>& log_;
    const List<StreamPosition>* draws_to_repeat_;
    std::size_t draws_repeated_ = 0;
    NodeSet made_;
    List<std::size_t> serials_; ///< for each of `made_`, which operation of this run made it
    std::size_t operation_count_ = 0;
};

template <class Function>
RunLog<> logged_run(Function& function, const List<Var>& inputs, const List<StreamPosition>* draws_to_repeat) {
    RunLog<> log;
    RunTracer<> tracer(log, draws_to_repeat);
    {
        const Override<bool> recording(is_recording, true);
        const Override<const CallSite*> own_errors(CallSite::current, nullptr);
        log.output = function(inputs);
    }
    if (!log.output.defined()) fail<Error>("the function of a checkpoint returned an undefined Var");
    log.operations.add_tensor(value_of(log.output));
    tracer.find_sources();
    return log;
}

/// The rule of a checkpoint, without its function. The node's edges are the inputs, and then the captured Vars.
template <class = void>
struct Recomputation {
    int input_count;
    std::uint64_t operations;
    std::uint64_t wiring;
    List<StreamPosition> draws;
    List<const Node*> captured_handles;

    template <class Function>
    void run(Function& function, Step& step) const {
        for (const Node* const node : captured_handles)
            if (node->handles.load() == 0)
                fail<Error>("a Var that the function of a checkpoint captures was destroyed or assigned to; ",
                            "capture it by value, or pass it as an input");
        List<Var> inputs;
        for (int i = 0; i < input_count; ++i) inputs.push_back(attached_input(step, i));
        const RunLog<> second = logged_run(function, inputs, &draws);
        if (second.operations.bits() != operations || second.wiring.bits() != wiring) fail_to_repeat();

        NodeSet distinct;
        List<int> edges;
        List<Var> targets;
        for (int i = 0; i < step.node.edge_count; ++i) {
            if (!step.needs(i) || !distinct.add(step.edge(i).node)) continue;
            edges.push_back(i);
            targets.push_back(attached_input(step, i));
        }
        // The graph of the second run is ours alone, so there is no reason to retain it.
        const Graph graph = step.graph == Graph::Retain ? Graph::Free : step.graph;
        Schedule pass = backpropagate(second.output, step.upstream, &targets, graph, &second.sources);
        for (std::size_t i = 0; i < edges.size(); ++i) {
            // A source has several outputs if it is a factorization whose rule ran inside the function.
            const Node* const source = Access::node(targets[i]);
            const int outputs = source->is_leaf() ? 1 : source->primitive->differentiable_outputs;
            for (int output = 0; output < outputs && pass.nodes.contains(source); ++output)
                if (Var& gradient = pass.gradients_of(source)[output]; gradient.defined())
                    step.give_to_output(edges[i], output, std::move(gradient));
        }
    }
};

/// `function` takes a List<Var>.
template <class Function>
Var record_checkpoint(Function function, const List<Var>& inputs) {
    for (const Var& input : inputs) const Call call("checkpoint", input);
    // A trace has no values to keep or to compare, so there the function is simply a part of it.
    if (!is_recording || (Tracer::current && Tracer::current->makes_trace)) return function(inputs);
    RunLog<> first = logged_run(function, inputs, nullptr);
    if (!first.made_output) return first.output;
    if (first.sources.size() == 0) return value_of(first.output);

    Recomputation<> recomputation{
        static_cast<int>(inputs.size()), first.operations.bits(), first.wiring.bits(), std::move(first.draws), {}};
    List<Operand> operands;
    NodeSet passed;
    for (const Var& input : inputs) {
        operands.push_back(input);
        if (Access::node(input)) passed.add(Access::node(input));
    }
    const Tensor no_value;
    for (std::size_t number = 0; number < first.sources.size(); ++number) {
        Node* const source = first.sources[number];
        if (passed.contains(source)) continue;
        operands.push_back(no_value);
        operands.back().node = source;
        if (source->handles.load() > 0) recomputation.captured_handles.push_back(source);
    }
    auto rule = [function = std::move(function), recomputation = std::move(recomputation)](Step& step) mutable {
        recomputation.run(function, step);
    };
    Var result = record_closure<Keep::Inputs>("checkpoint", value_of(first.output), Closure::of(std::move(rule)),
                                              {operands.begin(), static_cast<int>(operands.size())});
    if (first.has_user_rule) Access::node(result)->primitive = &user_primitive(); // so that `jacobian` knows
    return result;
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
