// Work that is done ahead of the calls: on constants once, and on weights again whenever one has changed.
#pragma once

#include "../passes.hpp"
#include "../run.hpp"
#include "../shared.hpp"
#include "layout.hpp"
#include "per_caller.hpp"

namespace nabla::detail {

/// For each value, whether an instruction or the caller reads it.
NABLA_LAZY List<bool> read_values(const Trace& trace) {
    List<bool> is_read = repeated(trace.values.size(), false);
    for (const Instruction& instruction : trace.instructions)
        for (const Use& input : instruction.inputs)
            if (input.value != no_value) is_read[input.value] = true;
    for (const Use& output : trace.outputs) is_read[output.value] = true;
    for (const Write& write : trace.writes) is_read[write.value] = true;
    return is_read;
}

/// Takes the instructions whose values are all early out of `trace`, and returns them as a trace of their own. Its
/// inputs are those of `trace` that it reads, and its outputs are the values that `trace` lacks from now on.
///
/// Views stay in both. They cost nothing, and to keep one of a weight would make an optimizer copy that weight.
NABLA_LAZY Trace split_off(Trace& trace, const List<bool>& is_early) {
    Trace early;
    List<Instruction> late;
    List<bool> is_missing = repeated(trace.values.size(), false);
    for (Instruction& instruction : trace.instructions) {
        bool moves = true;
        for (const Use& input : instruction.inputs) moves &= input.value == no_value || is_early[input.value];
        for (const ValueId output : instruction.outputs) moves &= output == no_value || is_early[output];
        for (const ValueId output : instruction.outputs)
            if (output != no_value) is_missing[output] = moves && !instruction.is_view;
        if (moves) early.instructions.push_back(instruction);
        if (!moves || instruction.is_view) late.push_back(std::move(instruction));
    }
    early.values = trace.values;
    trace.instructions = std::move(late);
    drop_unused(trace);

    const List<bool> is_read_late = read_values(trace);
    for (ValueId id = 0; id < trace.values.size(); ++id)
        if (is_missing[id] && is_read_late[id]) early.outputs.push_back({id});
    drop_unused(early);
    const List<bool> is_read_early = read_values(early);
    for (const ValueId id : trace.inputs)
        if (is_read_early[id]) early.inputs.push_back(id);
    return early;
}

inline Atomic<std::size_t> latest_stamp{0};

/// No tensor ever has this one.
inline constexpr std::size_t no_stamp = ~std::size_t{0};

/// Borrowed memory can have no stamp, since its owner may change it unseen.
inline bool can_be_stamped([[maybe_unused]] const Tensor& x) {
#ifdef NABLA_NO_HEAP
    return false;
#else
    return !owner_of(x).borrowed;
#endif
}

/// A number that `x` keeps until it is written, and that no other tensor gets. By it a plan knows a weight again
/// without holding it.
inline std::size_t stamp_of(const Tensor& x) {
    if (!can_be_stamped(x)) return no_stamp;
    Atomic<std::size_t>& stamp = Access::body(x)->stamp;
    for (std::size_t seen = 0; stamp.load() == 0; seen = 0) stamp.compare_exchange_weak(seen, latest_stamp += 1);
    return stamp.load();
}

/// What was computed from one state of the weights.
struct AheadValues {
    List<std::size_t> stamps;
    List<Tensor> values;
    bool is_computed = false;
    Gauge<int> calls{0}; ///< roughly how many have seen this state, up to a few
};

/// What the plans of one function share, so that another shape of input takes little more memory.
template <class = void>
class Commons : Pinned {
public:
    /// Each grows to the largest block that a plan has asked for.
    PerCaller<Tensor> blocks;

    /// Runs a trace that was split off. An output that another plan holds already, such as a packed weight, is shared.
    List<Tensor> compute(const Trace& early, const List<Tensor>& inputs) {
        const Locked locked(lock_);
        List<Tensor> in_use;
        for (const Tensor& x : large_values_)
            if (!body(x).owners.is_one()) in_use.push_back(x);
        large_values_ = std::move(in_use);

        List<Tensor> values = run_unplanned(early, inputs);
        const std::size_t known = large_values_.size();
        for (Tensor& x : values) {
            if (byte_count_of(x) < 4096 || !device_of(x).is_cpu()) continue;
            std::size_t i = 0;
            while (i < known && !have_same_bytes(large_values_[i], x)) ++i;
            if (i < known) x = large_values_[i];
            else large_values_.push_back(x);
        }
        return values;
    }

private:
    static bool have_same_bytes(const Tensor& a, const Tensor& b) {
        return body(a).dtype == body(b).dtype && shape_of(a) == shape_of(b) &&
               std::memcmp(body(a).data, body(b).data, to_size(byte_count_of(a))) == 0;
    }

    SpinLock lock_;
    List<Tensor> large_values_;
};

} // namespace nabla::detail
