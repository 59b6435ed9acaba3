// A trace that has been made ready to run, again and again, on Tensors.
#pragma once

#include "optimize.hpp"
#include "run.hpp"

namespace nabla::detail {

/// Any number of threads may run a plan at once. It keeps its memory in the allocator in which it was made, and takes
/// the results from the caller's.
template <class = void>
class Plan : Pinned {
public:
    /// Work that depends only on constants and on inputs that are marked `is_steady` is done ahead of the calls.
    explicit Plan(Trace trace) : trace_(std::move(trace)) { optimize(trace_); }

    /// The trace's outputs, and then what it writes.
    std::size_t result_count() const { return trace_.outputs.size() + trace_.writes.size(); }

    /// Each input must have the shape, dtype and device that was traced, and the strides too, on the axes that are
    /// longer than 1. Each result has them in turn, so it can be the input of another plan. `results` are undefined.
    void run(const Tensor* const* inputs, Tensor* results) const {
        List<Tensor> values;
        for (std::size_t i = 0; i < trace_.inputs.size(); ++i) values.push_back(*inputs[i]);
        for (Tensor& result : run_unplanned(trace_, values)) *results++ = std::move(result);
    }

    List<Tensor> run(const List<Tensor>& inputs) const {
        List<const Tensor*> addresses;
        for (const Tensor& input : inputs) addresses.push_back(&input);
        List<Tensor> results = repeated<Tensor>(result_count(), {});
        run(addresses.begin(), results.begin());
        return results;
    }

private:
    Trace trace_;
};

} // namespace nabla::detail
