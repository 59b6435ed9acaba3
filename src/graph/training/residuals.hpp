// Choosing the residuals: the values that a compiled function keeps for its backward pass.
//
// The tape keeps whatever a rule reads. Here a value that follows from others at little cost, such as an activation or
// the output of a norm, is computed again instead, if those others are kept anyway or are smaller (Chen et al.,
// "Training deep nets with sublinear memory cost", 2016, section 4.2). Speed comes first, so all of that together may
// only be a small part of the work.
#pragma once

#include "../../nn/attention.hpp"
#include "../../nn/dropout.hpp"
#include "../../nn/linear.hpp"
#include "../../nn/normalization.hpp"
#include "../../ops/convolution.hpp"
#include "../../ops/joining.hpp"
#include "../passes.hpp"
#include "../tiny/limits.hpp"

namespace nabla::detail {

/// Whether the gradient rule of an instruction reads its input `i`.
inline bool rule_reads(const Instruction& instruction, std::size_t i) {
    const Keep keep = instruction.primitive->keep;
    if (i + instruction.primitive->constant_inputs >= instruction.inputs.size()) return true;
    if (keep == Keep::Partner) return i < 2 && instruction.inputs[1 - i].is_attached;
    return keep == Keep::Inputs || keep == Keep::Both || (keep == Keep::First && i == 0);
}

inline bool is_differentiated(const Instruction& instruction) {
    return std::any_of(instruction.inputs.begin(), instruction.inputs.end(),
                       [](const Use& x) { return x.is_attached; });
}

template <class = void>
class ResidualChoice {
public:
    explicit ResidualChoice(const Trace& trace) : trace_(trace), values_(repeated<State>(trace.values.size(), {})) {
        for (const Instruction& instruction : trace.instructions) note(instruction);
        // Whoever called the function holds its results, or passes them to an operation that does.
        for (const Use& output : trace.outputs) values_[owner(output.value)].is_free = true;
    }

    /// Whether a gradient rule reads the value, or a view of it.
    bool is_read(ValueId id) const { return values_[id].is_read; }

    /// It tries ever lower limits on the cost of a value, until all that is computed again fits into the spare work.
    List<ValueId> residuals() {
        for (State& value : values_) value.is_kept = value.is_read && (value.cost == too_costly || value.is_free);
        keep_last_values();
        double spare_work = 0;
        for (const Instruction& instruction : trace_.instructions) spare_work += spare_work_of(instruction);
        const List<State> start = values_;
        for (const int limit : {most_cost, 4, 0}) {
            values_ = start;
            double work = 0;
            for (const Instruction& instruction : trace_.instructions) {
                const ValueId id = instruction.outputs[0];
                if (id == no_value || !values_[id].is_read || values_[id].is_kept) continue;
                // To keep a tiny value would take longer than to compute it.
                if (count(id) <= tiny_elements) keep_or_keep_sources(id, most_cost);
                else work += static_cast<double>(keep_or_keep_sources(id, limit));
            }
            if (work <= spare_work) break;
        }
        List<ValueId> kept;
        for (ValueId id = 0; id < values_.size(); ++id)
            if (values_[id].is_kept && values_[id].maker) kept.push_back(id);
        return kept;
    }

private:
    /// The most that a value may cost to compute again, in additions for each element. It is two or three exponentials.
    static constexpr int most_cost = 16, too_costly = most_cost + 1;

    struct State {
        const Instruction* maker = nullptr;
        ValueId base = no_value; ///< of a view: whose memory it shows
        int cost = too_costly;
        bool is_read = false; ///< by a rule, itself or through a view
        bool is_free = false; ///< keeping it takes no memory
        bool is_kept = false;
    };

    ValueId owner(ValueId id) const { return values_[id].base == no_value ? id : values_[id].base; }
    Index count(ValueId id) const { return shape_of(trace_[id]).numel(); }
    Index bytes(ValueId id) const { return count(id) * size_of(body(trace_[id]).dtype); }

    /// For each element of the first output. On a device, each step that is repeated would be one more dispatch.
    int cost_of(const Instruction& x) const {
        if (x.outputs[0] == no_value || !device_of(trace_[x.outputs[0]]).is_cpu() || checks_values(trace_, x))
            return too_costly;
        if (x.primitive->is_elementwise) return static_cast<const MapOp*>(x.primitive)->cost;
        if (x.is<Copy>() || x.is<Reshape>() || x.is<Join>()) return 2;
        return x.is<LayerNormForward>() || x.is<BatchNormForward>() || x.is<DropElements>() ? 4 : too_costly;
    }

    /// How many additions an instruction allows for computing values again: a twenty-fifth of the time that it and its
    /// gradients take, and what fusing them is likely to save. With its two gradients, a product takes about as long
    /// for each term as one elementwise addition.
    double spare_work_of(const Instruction& x) const {
        if (x.is_view || x.outputs[0] == no_value) return 0;
        const auto input = [&](std::size_t i) -> const Shape& { return shape_of(trace_[x.inputs[i].value]); };
        Index each = 3 * Index{std::min(values_[x.outputs[0]].cost, 6)};
        if (x.is<Matmul>() || x.is<FullyConnected>()) each = input(0)[-1];
        if (x.is<ConvForward>()) each = input(1).numel() / std::max<Index>(input(1)[0], 1);
        if (x.is<Attention>()) each = 2 * input(1)[-2];
        const auto follows_map = [&](const Use& use) {
            return use.value != no_value && values_[use.value].maker &&
                   values_[use.value].maker->primitive->is_elementwise;
        };
        const bool fuses = x.primitive->is_elementwise && std::any_of(x.inputs.begin(), x.inputs.end(), follows_map);
        return static_cast<double>(count(x.outputs[0])) * (static_cast<double>(each) / 25 + (fuses ? 4 : 0));
    }

    /// For a loss, whose backward pass follows at once. Memory is at its peak when that begins, so it gains nothing to
    /// drop a value that is computed again before the pass has freed as many bytes.
    void keep_last_values() {
        for (const Use& output : trace_.outputs)
            if (count(output.value) > 1) return;
        Index later_bytes = 0;
        for (std::size_t position = trace_.instructions.size(); position-- > 0;) {
            const ValueId id = trace_.instructions[position].outputs[0];
            if (id == no_value || !values_[id].is_read) continue;
            values_[id].is_kept |= later_bytes < bytes(id);
            later_bytes += bytes(id);
        }
    }

    void note(const Instruction& x) {
        for (const ValueId output : x.outputs)
            if (output != no_value) values_[output].maker = &x;
        if (x.is_view) values_[x.outputs[0]].base = owner(x.inputs[0].value);
        else if (x.outputs[0] != no_value) values_[x.outputs[0]].cost = std::min(cost_of(x), too_costly);
        if (!is_differentiated(x)) return;

        const Keep keep = x.primitive->keep;
        for (std::size_t i = 0; i < x.inputs.size(); ++i) {
            if (x.inputs[i].value == no_value || !rule_reads(x, i)) continue;
            State& input = values_[owner(x.inputs[i].value)];
            input.is_read = true;
            // Such a rule may look for its output among its inputs, as that of `max` does, so no bit may differ.
            if (keep == Keep::Both && !x.primitive->is_elementwise) input.cost = too_costly;
        }
        for (std::size_t i = keep == Keep::Output || keep == Keep::Both ? 0 : 1; i < x.outputs.size(); ++i)
            if (x.outputs[i] != no_value) values_[owner(x.outputs[i])].is_read = true;
    }

    /// Goes back from a value through cheap steps, and keeps the sources that it ends at, if they are smaller and the
    /// steps cost at most `limit` for each element. Else it keeps the value. Steps that are repeated for another value
    /// count too, or a recurrence would be repeated from its start. Returns the work that it adds to the backward pass.
    Index keep_or_keep_sources(ValueId id, int limit) {
        List<ValueId> met{id}, sources;
        Index work = 0, new_work = 0, new_bytes = 0;
        bool pays = true;
        for (std::size_t next = 0; next < met.size() && pays; ++next) {
            const ValueId at = met[next];
            const State& value = values_[at];
            // The node may hold an input as a contiguous copy, for which steps with other strides would be wrong.
            if (!value.maker && !value.is_kept && !trace_.is_constant(at)) pays = body(trace_[at]).contiguous;
            if (!value.maker || value.is_kept) continue;
            if (value.is_free || value.cost == too_costly) {
                sources.push_back(at);
                if (!value.is_free) new_bytes += bytes(at);
            } else {
                work += value.cost * count(at);
                if (at == id || !value.is_read) new_work += value.cost * count(at);
                for (const Use& input : value.maker->inputs)
                    if (input.value != no_value && met.size() <= most_met &&
                        std::find(met.begin(), met.end(), owner(input.value)) == met.end())
                        met.push_back(owner(input.value));
            }
            pays = work <= limit * count(id) && new_bytes < bytes(id) && met.size() <= most_met;
        }
        if (!pays) sources = {id};
        for (const ValueId source : sources) values_[source].is_kept = true;
        return pays ? new_work : 0;
    }

    static constexpr std::size_t most_met = 24; ///< so that the choice takes linear time

    const Trace& trace_;
    List<State> values_;
};

} // namespace nabla::detail
