// `compile`: a function is traced once, and the trace is run from then on.
#pragma once

#include "recorded.hpp"
#include "tracing.hpp"
#include "transformed.hpp"

namespace nabla {
namespace detail {

/// The trace of `function` for arguments like these.
NABLA_LAZY Trace trace_for_later(ListFunction function, const List<Var>& arguments) {
    Tracing<> tracing("compile", Replayed::Often);
    List<Var> placeholders;
    for (const Var& x : arguments) {
        const Call call("compile", x);
        placeholders.push_back(
            tracing.argument(shape_of(x), body(x).strides, body(x).dtype, device_of(x), x.requires_grad()));
    }
    List<Var> results = results_of_call(function, placeholders);
    placeholders.clear();
    return tracing.finish(std::move(results));
}

/// All that is kept for one kind of arguments. Either `plan` or `recorded` is set.
template <class = void>
struct CacheEntry {
    CacheEntry(Trace traced, std::size_t argument_count) : trace(traced) {
        trace.instructions = {};
        bool is_recorded = false;
        for (const Use& output : trace.outputs) is_recorded |= output.is_attached;
        for (std::size_t i = argument_count; i < trace.inputs.size(); ++i)
            traced.values[trace.inputs[i]].is_steady = !is_recorded;
        if (is_recorded) recorded = Shared<Recorded<>>::make(std::move(traced));
        else plan = Shared<Plan<>>::make(std::move(traced));
    }

    Trace trace; ///< without its instructions: it says what the function captures and writes
    Shared<Plan<>> plan;
    Shared<Recorded<>> recorded;
};

NABLA_LAZY List<Var> call_compiled(ListFunction function, const List<Var>& arguments) {
    // Inside another trace, the function becomes a part of that.
    if (Tracer::current) return results_of_call(function, arguments);
    const CacheEntry<> entry(trace_for_later(function, arguments), arguments.size());
    const Trace& trace = entry.trace;
    List<Var> inputs = arguments;
    for (const Var& captured : trace.captured) inputs.push_back(captured);
    List<Var> results;
    if (entry.recorded) {
        results = Recorded<>::call(entry.recorded, inputs);
    } else {
        List<Tensor> values;
        for (const Var& input : inputs) values.push_back(value_of(input));
        for (const Tensor& result : entry.plan->run(values)) results.push_back(result);
    }
    for (std::size_t i = trace.writes.size(); i-- > 0; results.pop_back()) {
        Node& leaf = *Access::node(trace.captured[trace.writes[i].leaf]);
        assign(leaf.value, storable_in(value_of(results.back()), leaf));
    }
    return results;
}
NABLA_COMPILED_ONCE(List<Var> call_compiled(ListFunction, const List<Var>&));

template <class = void>
struct Compile {
    template <class Returned>
    using Gives = Returned;

    List<Var> operator()(ListFunction function, const List<Var>& arguments) const {
        return call_compiled(function, arguments);
    }
};

} // namespace detail

/// `f`, traced once for each combination of shapes, dtypes and modes, and replayed from then on.
template <class Function>
[[nodiscard]] detail::Transformed<Function, detail::Compile<>> compile(Function f) {
    return {std::move(f), {}};
}

} // namespace nabla
