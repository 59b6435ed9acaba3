// The backward pass of a trace, as a trace.
//
// The trace is replayed on the tape, and a backward pass goes through that, all on placeholders. Of the first half,
// only the steps stay that lead from the inputs and residuals to something that the second half reads.
#pragma once

#include "../../autodiff/custom.hpp"
#include "../replay.hpp"
#include "../tracing.hpp"

namespace nabla::detail {

/// The gradients of the `targets`, which are among the `inputs` or undefined, if each output starts with its seed. An
/// undefined seed is no gradient at all, and a target that none reaches gets an undefined one.
NABLA_LAZY List<Var> gradients_from(const List<Var>& outputs, const List<Var>& seeds, const List<Var>& inputs,
                                    const List<Var>& targets, Graph graph) {
    NodeSet stops;
    for (const Var& x : inputs)
        if (x.requires_grad()) stops.add(Access::node(x));
    Schedule pass = backpropagate_from_all(outputs, seeds, targets, graph, &stops);
    List<Var> gradients;
    for (const Var& x : targets) gradients.push_back(gradient_of(pass, x));
    return gradients;
}

/// How an output of a function, or an input, takes part in a backward pass.
enum class GradientRole : std::uint8_t {
    Absent,  ///< it has no gradient, or needs none
    Dense,   ///< its gradient is contiguous
    Uniform, ///< its gradient is one number that is broadcast, as that of a sum is
};

/// The inputs of the result are those of `trace`, and a gradient for each output that has one. Its outputs are a
/// gradient or nothing for each input, and then the `residuals`. There is a role for each output and then each input.
NABLA_LAZY Trace trace_both_passes(Trace trace, const List<ValueId>& residuals, const List<GradientRole>& roles) {
    const Override<LeafObserver*> unobserved(LeafObserver::current, nullptr);
    const Override<bool> recording(is_recording, true);
    Tracing<> tracing("compile", Replayed::Once);
    const std::size_t output_count = trace.outputs.size();
    List<Var> results;
    {
        List<Var> inputs, seeds, kept;
        for (const ValueId id : trace.inputs) {
            const Body& x = body(trace[id]);
            const bool is_wanted = roles[output_count + inputs.size()] != GradientRole::Absent;
            inputs.push_back(tracing.argument(x.shape, x.strides, x.dtype, Access::device(x), is_wanted));
        }
        for (const ValueId id : residuals) trace.outputs.push_back({id});
        List<Var> outputs = replay(trace, inputs);
        for (; outputs.size() > output_count; outputs.pop_back()) kept.push_back(outputs.back());
        for (const Var& y : outputs) {
            const GradientRole role = roles[seeds.size()];
            const Shape& shape = shape_of(y);
            const Strides strides =
                role == GradientRole::Uniform ? broadcast_strides({}, {}, shape) : contiguous_strides(shape);
            seeds.push_back(
                role == GradientRole::Absent
                    ? Var()
                    : tracing.argument(shape, strides, arithmetic_type(body(y).dtype), device_of(y), false));
        }
        results = gradients_from(outputs, seeds, inputs, inputs, Graph::Retain);
        for (; !kept.empty(); kept.pop_back()) results.push_back(kept.back());
    }
    return tracing.finish(std::move(results));
}

/// A backward pass that is ready to be planned.
struct Pullback {
    Trace trace;
    List<std::size_t> sources; ///< for each input: its position among the function's inputs, residuals and gradients
    List<int> targets;         ///< for each output: the input of the function whose gradient it is
};

/// Cuts the forward half off a trace of both passes. What is not kept is computed again, just before it is first read.
template <class = void>
class ForwardCut {
public:
    ForwardCut(Trace both, std::size_t input_count)
        : trace_(std::move(both)), old_(std::move(trace_.instructions)), input_count_(input_count),
          maker_(repeated(trace_.values.size(), no_value)), is_read_(repeated(trace_.values.size(), false)) {}

    Pullback pullback() {
        const ValueId first_gradient = trace_.inputs[input_count_]; // the forward half has the values before it
        List<ValueId> given;
        for (std::size_t i = 0; i < input_count_; ++i) given.push_back(trace_.inputs[i]);
        for (std::size_t i = input_count_; i < trace_.outputs.size(); ++i) given.push_back(trace_.outputs[i].value);
        for (std::size_t i = input_count_; i < trace_.inputs.size(); ++i) given.push_back(trace_.inputs[i]);

        std::size_t position = 0;
        for (; position < old_.size() && first_output(old_[position]) < first_gradient; ++position)
            for (const ValueId id : old_[position].outputs)
                if (id != no_value) maker_[id] = position;
        for (const ValueId id : given) maker_[id] = no_value;
        for (; position < old_.size(); ++position) {
            for (const Use& input : old_[position].inputs) provide(input.value);
            trace_.instructions.push_back(old_[position]);
        }

        Pullback result;
        const List<Use> gradients = std::move(trace_.outputs);
        for (std::size_t i = 0; i < input_count_; ++i) {
            if (gradients[i].value == no_value) continue;
            provide(gradients[i].value);
            trace_.outputs.push_back({gradients[i].value});
            result.targets.push_back(static_cast<int>(i));
        }
        trace_.inputs.clear();
        for (std::size_t i = 0; i < given.size(); ++i) {
            Value& value = trace_.values[given[i]];
            if (value.source == Value::Source::Constant) continue; // the replay has computed it from constants
            value.source = is_read_[given[i]] ? Value::Source::Input : Value::Source::Instruction;
            if (!is_read_[given[i]]) continue;
            trace_.inputs.push_back(given[i]);
            result.sources.push_back(i);
        }
        result.trace = std::move(trace_);
        return result;
    }

private:
    static ValueId first_output(const Instruction& x) { return *std::min_element(x.outputs.begin(), x.outputs.end()); }

    bool is_missing(ValueId id) const { return id != no_value && maker_[id] != no_value; }

    /// Repeats the forward steps that lead to a value.
    void provide(ValueId wanted) {
        for (stack_.push_back(wanted); !stack_.empty();) {
            const ValueId id = stack_.back();
            if (!is_missing(id)) {
                if (id != no_value) is_read_[id] = true;
                stack_.pop_back();
                continue;
            }
            const Instruction& x = old_[maker_[id]];
            const std::size_t depth = stack_.size();
            for (const Use& input : x.inputs) {
                if (is_missing(input.value)) stack_.push_back(input.value);
                else if (input.value != no_value) is_read_[input.value] = true;
            }
            if (stack_.size() == depth) repeat(x);
        }
    }

    /// An output that has been kept, such as the moments of a norm, goes to a value that nobody reads.
    void repeat(Instruction x) {
        for (ValueId& id : x.outputs) {
            if (is_missing(id)) maker_[id] = no_value;
            else if (id != no_value) id = trace_.add_value(trace_[id], Value::Source::Instruction);
        }
        trace_.instructions.push_back(std::move(x));
    }

    Trace trace_;
    const List<Instruction> old_;
    std::size_t input_count_;
    List<std::size_t> maker_; ///< of a forward value that is not there yet: the position of its instruction
    List<bool> is_read_;
    List<ValueId> stack_;
};

} // namespace nabla::detail
