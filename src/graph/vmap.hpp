// `vmap`: a function of one sample is traced, and the trace is replayed for all samples at once.
#pragma once

#include "batching.hpp"
#include "tracing.hpp"
#include "transformed.hpp"

namespace nabla {

/// In the axes of `vmap`, for an argument that all samples share.
inline constexpr std::int64_t no_axis = -detail::max_index;

namespace detail {

/// Without `axes`, the batch is the first axis of each argument.
NABLA_LAZY List<Var> call_batched(ListFunction function, const List<Var>& arguments, const List<Index>& axes) {
    const CallSite site("vmap");
    if (!axes.empty() && axes.size() != arguments.size())
        fail<Error>("there are ", axes.size(), " axes for ", arguments.size(), " arguments");
    List<Batched> batches;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
        const Index axis = axes.empty() ? 0 : axes[i];
        if (axis == no_axis) continue;
        const Call call("vmap", arguments[i]);
        const int rank = shape_of(arguments[i]).rank();
        if (axis < -rank || axis >= rank)
            fail<ShapeError>("argument ", i, " has shape ", shape_of(arguments[i]), ", and no axis ", axis,
                             "; give no_axis for one that all samples share");
        batches.push_back({axis == 0 ? arguments[i] : arguments[i].movedim(axis, 0), true});
        if (shape_of(batches.back().var)[0] != shape_of(batches[0].var)[0])
            fail<ShapeError>("argument ", i, " has ", shape_of(batches.back().var)[0], " samples, and an earlier one ",
                             shape_of(batches[0].var)[0]);
    }
    if (batches.empty()) fail<Error>("at least one argument must have an axis to go over");

    Trace trace;
    {
        Tracing<> tracing("vmap", Replayed::Once);
        List<Var> samples;
        for (std::size_t i = 0, batch = 0; i < arguments.size(); ++i) {
            if (!axes.empty() && axes[i] == no_axis) {
                samples.push_back(arguments[i]);
                continue;
            }
            const Var& x = batches[batch++].var;
            const Shape shape = shape_of(x).without(0);
            samples.push_back(
                tracing.argument(shape, contiguous_strides(shape), body(x).dtype, device_of(x), x.requires_grad()));
        }
        List<Var> results = results_of_call(function, samples);
        samples.clear();
        trace = tracing.finish(std::move(results));
    }
    const Index size = shape_of(batches[0].var)[0];
    const Override<const CallSite*> own_errors(CallSite::current, nullptr);
    return replay_batched(trace, std::move(batches), size);
}
NABLA_COMPILED_ONCE(List<Var> call_batched(ListFunction, const List<Var>&, const List<Index>&));

template <class = void>
struct Vmap {
    template <class Returned>
    using Gives = Returned;

    List<Var> operator()(ListFunction function, const List<Var>& arguments) const {
        return call_batched(function, arguments, axes);
    }

    List<Index> axes;
};

} // namespace detail

/// The function that applies `f` to each position along the given axis of each argument, by default the first, and
/// stacks the results along a new first axis.
template <class Function>
[[nodiscard]] detail::Transformed<Function, detail::Vmap<>> vmap(Function f, std::initializer_list<Axis> axes = {}) {
    List<detail::Index> list;
    for (const Axis axis : axes) list.push_back(axis);
    return {std::move(f), {std::move(list)}};
}

} // namespace nabla
