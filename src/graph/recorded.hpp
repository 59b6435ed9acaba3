// A compiled function whose results need a gradient.
#pragma once

#include "plan.hpp"
#include "replay.hpp"
#include "shared.hpp"

namespace nabla::detail {

/// What the cache keeps for a trace of which some output is attached. Threads share it.
template <class = void>
class Recorded : Pinned {
public:
    explicit Recorded(Trace trace) : trace_(std::move(trace)) {}

    /// `inputs` has one Var for each of the trace's. The results are its outputs, and then what it writes.
    static List<Var> call(const Shared<Recorded>& self, const List<Var>& inputs) {
        return replay(self->trace_, inputs);
    }

    /// Shows each plan that it has made so far to `visit`, with a title such as "forward", for printing.
    void for_each_plan(Callback<const char*, const Plan<>&> /*visit*/) const {}

private:
    Trace trace_;
};

} // namespace nabla::detail
