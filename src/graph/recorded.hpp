// A compiled function whose results need a gradient. Each call is one node of the tape.
//
// The node has an edge to each input, and a hidden one for each residual: a value from within the function that the
// backward pass reads. The node's rule runs a plan for that pass. Only where the pass is itself to be differentiated or
// traced does it go back to ordinary operations.
#pragma once

#include "plan.hpp"
#include "shared.hpp"
#include "training/pooling.hpp"
#include "training/pullback.hpp"
#include "training/residuals.hpp"

namespace nabla::detail {

/// What the cache keeps for a trace of which some output is attached. Threads share it, and so do its nodes.
template <class = void>
class Recorded : Pinned {
public:
    Recorded(Trace trace, Shared<Commons<>> commons)
        : commons_(std::move(commons)), argument_count_(trace.inputs.size() - trace.captured.size()) {
        trace.captured = {}; // a node may outlive the function, and must not keep its leaves in use
        trace.assumptions = {};
        find_outputs_and_inputs(trace);
        if (mark_maxima(trace)) as_written_ = std::exchange(core_, differentiated_part(trace));
        ResidualChoice<> choice(core_);
        residuals_ = choice.residuals();
        for (std::size_t i = 0; i < inputs_.size(); ++i)
            if (inputs_[i].is_needed) inputs_[i].is_read_by_rule = choice.is_read(core_.inputs[i]);
        for (const ValueId id : residuals_) trace.outputs.push_back({id});
        forward_ = Shared<Plan<>>::make(std::move(trace), commons_, PlanKind::OnTape);
    }

    /// `inputs` has one Var for each of the trace's. The results are its outputs, and then what it writes.
    static List<Var> call(const Shared<Recorded>& self, const List<Var>& inputs) {
        List<const Tensor*> values;
        values.reserve(inputs.size());
        for (const Var& x : inputs) values.push_back(&value_of(x));
        List<Tensor> computed = repeated<Tensor>(self->forward_->result_count(), {});
        self->forward_->run(values.begin(), computed.begin());

        const Var operation = self->core_.outputs.empty() ? Var() : record(self, inputs, computed);
        const std::size_t output_count = self->outputs_.size();
        List<Var> results;
        results.reserve(computed.size() - self->residuals_.size());
        for (std::size_t i = 0; i < output_count; ++i) {
            const auto [slot, input] = self->outputs_[i];
            if (input != none) results.push_back(inputs[input]);
            else if (slot == none) results.push_back(std::move(computed[i]));
            else if (self->core_.outputs.size() == 1)
                results.push_back(handle_to(computed[i], Access::node(operation)));
            else results.push_back(select_output(*Access::node(operation), static_cast<int>(slot), computed[i]));
        }
        for (std::size_t i = output_count + self->residuals_.size(); i < computed.size(); ++i)
            results.push_back(std::move(computed[i]));
        return results;
    }

    /// Shows each plan that it has made so far to `visit`, with a title such as "forward", for printing.
    void for_each_plan(Callback<const char*, const Plan<>&> visit) const {
        visit("forward", *forward_);
        List<Shared<Backward>> backwards;
        {
            const Locked locked(lock_);
            backwards = backwards_;
        }
        for (const Shared<Backward>& backward : backwards) visit("backward", backward->plan);
    }

private:
    static constexpr std::size_t none = ~std::size_t{0};
    static constexpr std::size_t most_backward_plans = 8;

    struct Output {
        std::size_t slot = none;  ///< among the node's outputs, if it is one
        std::size_t input = none; ///< which the function returns as it is
    };

    struct Input {
        bool is_needed = false;       ///< the node's outputs depend on it
        bool is_attached = false;     ///< and their gradients reach it
        bool is_read_by_rule = false; ///< so eager code would keep it too
    };

    struct Backward {
        Backward(List<GradientRole> pattern, Pullback pullback, const Shared<Commons<>>& commons)
            : roles(std::move(pattern)), sources(std::move(pullback.sources)), targets(std::move(pullback.targets)),
              plan(std::move(pullback.trace), commons, PlanKind::OnTape) {}

        List<GradientRole> roles;
        List<std::size_t> sources;
        List<int> targets;
        Plan<> plan;
    };

    /// The instructions that lead to the node's outputs.
    Trace differentiated_part(Trace trace) const {
        const List<Use> outputs = std::move(trace.outputs);
        for (std::size_t i = 0; i < outputs.size(); ++i)
            if (outputs_[i].slot != none) trace.outputs.push_back(outputs[i]);
        trace.writes = {};
        drop_unused(trace, false);
        return trace;
    }

    void find_outputs_and_inputs(const Trace& trace) {
        List<std::size_t> input_at = repeated(trace.values.size(), none);
        for (std::size_t i = 0; i < trace.inputs.size(); ++i) input_at[trace.inputs[i]] = i;
        std::size_t slot_count = 0;
        for (const Use& output : trace.outputs) {
            outputs_.push_back({});
            if (!output.is_attached) continue;
            outputs_.back().input = input_at[output.value];
            if (outputs_.back().input == none) outputs_.back().slot = slot_count++;
        }
        core_ = differentiated_part(trace);

        inputs_ = repeated<Input>(trace.inputs.size(), {});
        for (const Instruction& instruction : core_.instructions) {
            has_user_rule_ |= instruction.rule.defined();
            for (const Use& use : instruction.inputs) {
                if (use.value == no_value || input_at[use.value] == none) continue;
                inputs_[input_at[use.value]].is_needed = true;
                inputs_[input_at[use.value]].is_attached |= use.is_attached;
            }
        }
    }

    /// Makes the node. A Primitive says how many outputs there are, which differs from function to function. So the
    /// node has one of its own, in the place of its attributes.
    static Var record(const Shared<Recorded>& self, const List<Var>& inputs, List<Tensor>& computed) {
        std::size_t first = 0;
        while (self->outputs_[first].slot == none) ++first;
        const std::size_t edges = inputs.size() + self->residuals_.size();
        Node& node = *new_node(computed[first], static_cast<Index>(edges * sizeof(Edge) + sizeof(Primitive)));
        Var handle = Access::var<Var>(Tensor(), &node);
        for (std::size_t i = 0; i < inputs.size(); ++i) self->add_input_edge(node, i, inputs[i]);
        for (std::size_t i = 0; i < self->residuals_.size(); ++i)
            add_hidden_edge(node, computed[self->outputs_.size() + i]);

        Primitive& primitive = *new (node.attributes()) Primitive{"compiled", nullptr, nullptr};
        primitive.gradient = gradient;
        primitive.differentiable_outputs = static_cast<int>(self->core_.outputs.size());
        primitive.id = self->has_user_rule_ ? user_rule_id : 0; // so that `jacobian` knows
        node.primitive = &primitive;
        node.name = "compiled";
        node.closure = self.memory();
        node.home = current_arena;
        if (node.shape.numel() <= Preview::capacity) node.value_preview.add(computed[first]);
        if (current_recording) join_recording(&node, current_recording);
        return handle;
    }

    /// What the function captures is shown as a parent only if it gets a gradient.
    void add_input_edge(Node& node, std::size_t i, Operand x) const {
        const Input input = inputs_[i];
        if (LeafObserver::current && x.node && x.node->is_leaf()) LeafObserver::current->used(*x.node);
        if (i >= argument_count_ && !input.is_attached)
            return add_hidden_edge(node, input.is_needed ? *x.tensor : Tensor());
        if (!input.is_attached && requires_grad(x.node)) x.node = nullptr;
        // Eager code would be done with this memory, so the user may fill it again before the backward pass.
        const bool may_change =
            i < argument_count_ && input.is_needed && !input.is_read_by_rule && owner_of(*x.tensor).borrowed;
        const Tensor copy = may_change ? copy_of(*x.tensor, body(*x.tensor).dtype) : Tensor();
        if (may_change) x.tensor = &copy;
        add_edge(node, x, input.is_needed);
    }

    static void gradient(Step& step) {
        const Shared<Recorded> self(step.node.closure);
        List<Var> upstreams;
        upstreams.reserve(self->core_.outputs.size());
        bool is_traced = false;
        for (int i = 0; i < step.node.primitive->differentiable_outputs; ++i) {
            upstreams.push_back(step.take_upstream(i));
            is_traced |= upstreams.back().defined() && body(upstreams.back()).is_placeholder;
        }
        if (is_traced || step.graph == Graph::Extend) self->replay_backward(step, upstreams);
        else self->run_backward(step, std::move(upstreams));
    }

    /// Runs the function again on the tape, and a backward pass through that which stops at its inputs.
    void replay_backward(Step& step, const List<Var>& upstreams) const {
        const Override<bool> recording(is_recording, true);
        List<Var> inputs;
        for (int i = 0; to_size(i) < inputs_.size(); ++i) {
            const Edge& edge = step.edge(i);
            // An input that this pass does not need may be needed by the next one, through the gradients of this.
            Node* const node = step.graph == Graph::Extend ? edge.target() : nullptr;
            if (!edge.is_read || !edge.value.defined()) inputs.push_back({});
            else if (node || !step.needs(i)) inputs.push_back(aliased("argument", handle_to(edge.value, node)));
            else inputs.push_back(aliased("argument", Var::leaf(edge.value)));
        }
        List<Var> targets;
        for (int i = 0; to_size(i) < inputs.size(); ++i) targets.push_back(step.needs(i) ? inputs[to_size(i)] : Var());
        const Graph graph = step.graph == Graph::Extend ? Graph::Extend : Graph::Free;
        const Trace& trace = as_written_.outputs.empty() ? core_ : as_written_;
        List<Var> gradients = gradients_from(replay(trace, inputs), upstreams, inputs, targets, graph);
        const Override<bool> as_before(is_recording, graph == Graph::Extend);
        for (int i = 0; to_size(i) < inputs.size(); ++i)
            if (Var& gradient = gradients[to_size(i)]; gradient.defined()) step.give(i, std::move(gradient));
    }

    /// Runs the plan that is made for the outputs that have a gradient, and the inputs that need one.
    void run_backward(Step& step, List<Var> upstreams) {
        List<Tensor> gradients;
        Shared<Backward> backward;
        {
            const Override<Tracer*> unheard(Tracer::current, nullptr);
            List<GradientRole> roles;
            List<Tensor> seeds;
            roles.reserve(upstreams.size() + inputs_.size());
            for (Var& upstream : upstreams) {
                roles.push_back(role_of(upstream));
                if (roles.back() == GradientRole::Absent) continue;
                const Tensor& x = value_of(upstream);
                seeds.push_back(roles.back() == GradientRole::Uniform ? x : dense(x, arithmetic_type(body(x).dtype)));
                upstream = Var();
            }
            for (int i = 0; to_size(i) < inputs_.size(); ++i)
                roles.push_back(step.needs(i) ? GradientRole::Dense : GradientRole::Absent);
            backward = backward_for(roles);

            List<Tensor> values;
            values.reserve(backward->sources.size());
            const auto edges = to_size(step.node.edge_count);
            for (const std::size_t source : backward->sources)
                values.push_back(source < edges ? step.node.begin()[source].value : std::move(seeds[source - edges]));
            let_go_of_values(step);
            gradients = backward->plan.run(std::move(values));
        }
        for (std::size_t i = 0; i < gradients.size(); ++i) step.give(backward->targets[i], std::move(gradients[i]));
    }

    static GradientRole role_of(const Var& upstream) {
        if (!upstream.defined()) return GradientRole::Absent;
        const Body& x = body(upstream);
        if (x.contiguous || x.dtype != arithmetic_type(x.dtype)) return GradientRole::Dense;
        for (int axis = 0; axis < x.shape.rank(); ++axis)
            if (x.shape[axis] > 1 && x.strides[axis] != 0) return GradientRole::Dense;
        return GradientRole::Uniform;
    }

    /// If the tape is about to free the node's values, it lets go now, so that the plan can free them on the way or
    /// write over them. A constant stays, since it must still tell `to_dot` its shape.
    static void let_go_of_values(Step& step) {
        const Locked locked(step.node.lock);
        if (step.graph != Graph::Free || step.node.running_rules > 1) return;
        for (Edge& edge : step.node)
            if (edge.node || edge.kind == Edge::Kind::Hidden) edge.value.close();
    }

    Shared<Backward> backward_for(const List<GradientRole>& roles) {
        {
            const Locked locked(lock_);
            for (const Shared<Backward>& backward : backwards_)
                if (std::equal(roles.begin(), roles.end(), backward->roles.begin())) return backward;
        }
        const AllocateFrom allocator(home_);
        Shared<Backward> backward = Shared<Backward>::make(
            roles, ForwardCut<>(trace_both_passes(core_, residuals_, roles), inputs_.size()).pullback(), commons_);
        Shared<Backward> oldest; // it dies after the lock is released
        const Locked locked(lock_);
        if (backwards_.size() < most_backward_plans) backwards_.push_back(backward);
        else oldest = std::exchange(backwards_[replaced_++ % most_backward_plans], backward);
        return backward;
    }

    Arena* const home_ = current_arena;
    Shared<Commons<>> commons_;
    std::size_t argument_count_;
    List<Output> outputs_;
    List<Input> inputs_;
    Trace core_;       ///< what leads to the node's outputs
    Trace as_written_; ///< the same, if `core_` has got steps that cannot be differentiated twice
    bool has_user_rule_ = false;
    List<ValueId> residuals_;
    Shared<Plan<>> forward_; ///< it gives the outputs, the residuals, and what is written

    mutable SpinLock lock_;
    List<Shared<Backward>> backwards_; ///< one for each pattern of roles that has occurred
    std::size_t replaced_ = 0;
};

} // namespace nabla::detail
