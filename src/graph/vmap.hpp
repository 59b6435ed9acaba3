// `vmap`: a function of one sample is traced, and the trace is replayed for all samples at once.
#pragma once

#include "batching.hpp"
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
    Index size = -1;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
        const Index axis = axes.empty() ? 0 : axes[i];
        batches.push_back({arguments[i], axis != no_axis});
        if (axis == no_axis) continue;
        const Call call("vmap", arguments[i]);
        const Shape& shape = shape_of(arguments[i]);
        if (axis < -shape.rank() || axis >= shape.rank())
            fail<ShapeError>("argument ", i, " has shape ", shape, ", and no axis ", axis,
                             "; give no_axis for one that all samples share");
        if (size >= 0 && shape[axis] != size)
            fail<ShapeError>("argument ", i, " has ", shape[axis], " samples, and an earlier one ", size);
        size = shape[axis];
        if (axis != 0) batches.back().var = arguments[i].movedim(axis, 0);
    }
    if (size < 0) fail<Error>("at least one argument must have an axis to go over");
    const Override<const CallSite*> own_errors(CallSite::current, nullptr);
    return map_over_batch(function, batches, size);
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
