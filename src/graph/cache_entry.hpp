// A call of a compiled function, and the trace that is kept for all calls of its kind.
#pragma once

#include "recorded.hpp"
#include "tracing.hpp"
#include "transformed.hpp"

namespace nabla::detail {

/// A Tensor or Var that is passed to a compiled function. It is not copied, since counting its owners would be much of
/// the cost of a small call.
struct Passed {
    Passed() = default;
    Passed(const Tensor& x, bool is_rvalue) : value(&x), expiring(is_rvalue) {}
    Passed(const Var& x, bool is_rvalue)
        : value(&Access::own_value(x)), node(Access::node(x)), expiring(is_rvalue && !node) {
        if (node && !value->defined()) value = &node->value;
    }

    NABLA_LAZY Var var() const { return handle_to(node && value == &node->value ? Tensor() : *value, node); }

    const Tensor* value = nullptr; ///< as it is outside any trace
    Node* node = nullptr;
    bool expiring = false; ///< the caller has no more use for it
};

/// One call of a compiled function. Arguments and results are in lists only if the user's are.
struct CompiledCall {
    Passed argument(std::size_t i) const { return passed ? passed[i] : Passed(listed[i], false); }

    NABLA_LAZY List<Var> arguments() const {
        List<Var> vars;
        vars.reserve(argument_count);
        for (std::size_t i = 0; i < argument_count; ++i) vars.push_back(argument(i).var());
        return vars;
    }

    NABLA_LAZY void give(List<Var> results) const {
        const CallSite site("compile");
        for (std::size_t i = 0; !result_list && i < results.size(); ++i) *result_places[i] = std::move(results[i]);
        if (result_list) *result_list = std::move(results);
    }

    ListFunction function;
    std::size_t argument_count;
    const Passed* passed;
    const Var* listed;
    Var* const* result_places;
    List<Var>* result_list;
};

/// All of an argument that a trace can depend on.
struct ArgumentKind {
    NABLA_INLINE bool fits(Passed x) const {
        const Body* const b = Access::body(*x.value);
        if (!b || b->is_placeholder || b->dtype != dtype || Access::device(*b) != device) return false;
        if (detail::requires_grad(x.node) != requires_grad || !are_equal(b->shape, shape)) return false;
        return is_contiguous ? b->contiguous : are_equal(b->strides, strides);
    }

    /// `==` without a call, and for few axes without a loop: beyond its rank, a Dims holds zeros.
    NABLA_INLINE static bool are_equal(const Dims& a, const Dims& b) {
        if (a.rank() != b.rank() || a.begin()[0] != b.begin()[0] || a.begin()[1] != b.begin()[1]) return false;
        for (int axis = 2; axis < a.rank(); ++axis)
            if (a.begin()[axis] != b.begin()[axis]) return false;
        return true;
    }

    DType dtype;
    Device device;
    bool requires_grad;
    bool is_contiguous;
    Shape shape;
    Strides strides;
};

/// All that is kept for one kind of call. Either `plan` or `recorded` is set.
template <class = void>
struct CacheEntry {
    CacheEntry(const CompiledCall& call, const Shared<Commons<>>& commons) {
        Trace traced = trace_of(call);
        trace.captured = traced.captured;
        trace.writes = traced.writes;
        trace.assumptions = traced.assumptions;
        output_count = traced.outputs.size();

        bool is_recorded = false;
        for (const Use& output : traced.outputs) is_recorded |= output.is_attached;
        const List<bool> is_steady = steady_captures(traced);
        for (std::size_t i = 0; !is_recorded && i < is_steady.size(); ++i) {
            Tensor spare;
            traced.values[traced.inputs[kinds.size() + i]].is_steady =
                is_steady[i] && can_be_stamped(captured_value(trace, i, spare));
        }
        traced.assumptions.close(); // they count on `captured`, and a node on the tape may outlive that
        if (is_recorded) recorded = Shared<Recorded<>>::make(std::move(traced), commons);
        else plan = Shared<Plan<>>::make(std::move(traced), commons);
    }

    /// On the way it notes the address of each argument's value.
    NABLA_INLINE bool serves(const CompiledCall& call, const Tensor** values) const {
        if (call.argument_count != kinds.size() || was_recording != is_recording) return false;
        const Passed* passed = call.passed;
        const Var* listed = call.listed;
        for (const ArgumentKind& kind : kinds) {
            const Passed x = passed ? *passed++ : Passed(*listed++, false);
            if (!kind.fits(x)) return false;
            *values++ = x.value;
        }
        return validity(trace) == Validity::Holds;
    }

    void for_each_plan(Callback<const char*, const Plan<>&> visit) const {
        if (plan) visit("", *plan);
        else recorded->for_each_plan(visit);
    }

    List<ArgumentKind> kinds;
    bool was_recording = is_recording;
    std::size_t output_count;
    List<std::size_t> undefined_results; ///< such as a state that is left out; the trace has empty tensors there
    Trace trace;                         ///< only what it captures, writes and assumes
    Shared<Plan<>> plan;
    Shared<Recorded<>> recorded;

private:
    Trace trace_of(const CompiledCall& call) {
        for (std::size_t i = 0; i < call.argument_count; ++i) {
            const Passed argument = call.argument(i);
            const Call checked("compile", *argument.value);
            const Body& x = body(*argument.value);
            kinds.push_back(
                {x.dtype, Access::device(x), requires_grad(argument.node), x.contiguous, x.shape, x.strides});
        }
        Tracing<> tracing("compile", Replayed::Often);
        List<Var> placeholders;
        for (const ArgumentKind& x : kinds)
            placeholders.push_back(tracing.argument(x.shape, x.strides, x.dtype, x.device, x.requires_grad));
        List<Var> results = results_of_call(call.function, placeholders);
        placeholders.clear();
        const CallSite site("compile");
        for (std::size_t i = 0; i < results.size(); ++i) {
            if (results[i].defined()) continue;
            undefined_results.push_back(i);
            results[i] = uninitialized(Shape(0), DType::F32);
        }
        for (std::size_t i = 0; i < kinds.size(); ++i)
            if (!kinds[i].fits(call.argument(i)))
                fail<Error>("compile: the function has replaced the variable that was passed as argument ", i);
        return tracing.finish(std::move(results));
    }
};

} // namespace nabla::detail
