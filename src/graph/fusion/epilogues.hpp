// Finds the elementwise operations that follow a value, such as a product, so that whatever makes the value can run
// them on each part of it while that is still in the cache (`run_chain_in_place` in kernels/map/chain_tiles.hpp).
//
//     Epilogues<> epilogues(trace);                               // once for a pass
//     const auto epilogue = epilogues.take(product.outputs[0], accepts);
//     if (epilogue) trace.instructions[epilogue->position] = the product and the chain, giving epilogue->result;
//
// The new instruction stands where the chain ended, since the chain's operands may have been made after the product.
// Nothing uses the old product or the rest of the chain any more, so `drop_unused` removes them.
#pragma once

#include "chain_writer.hpp"

namespace nabla::detail {

struct Epilogue {
    Chain chain;             ///< its first input is the value, and its only output the result
    List<ValueId> operands;  ///< its other inputs. They broadcast to the result, and may have any dtype and strides.
    List<const char*> names; ///< for `Instruction::fused`
    ValueId result;          ///< contiguous, with the dtype and the elements of the value, and maybe more axes of 1
    std::size_t position;    ///< of the instruction that has made the result so far
};

/// While it is in use, instructions must keep their positions. Those that are added behind them are not seen.
template <class = void>
class Epilogues {
public:
    explicit Epilogues(const Trace& trace)
        : trace_(trace), uses_(use_counts(trace)), readers_(repeated<List<std::size_t>>(trace.values.size(), {})),
          is_taken_(repeated(trace.instructions.size(), false)) {
        for (std::size_t position = 0; position < trace.instructions.size(); ++position)
            for (const Use& input : trace.instructions[position].inputs)
                if (input.value != no_value) readers_[input.value].push_back(position);
    }

    /// The longest chain after `value` of which only the result is needed elsewhere, if there is one. `value` must be
    /// contiguous, and `accepts(tensor)` is asked about each further operand.
    template <class Accepts>
    std::optional<Epilogue> take(ValueId value, const Accepts& accepts) {
        return take_chain(value, [&](const Tensor& operand, bool& answer) { answer = accepts(operand); });
    }

private:
    /// Even if all its operations are ternary, the operands of such a chain mostly fit.
    static constexpr std::size_t longest = 16;

    std::optional<Epilogue> take_chain(ValueId value, Callback<const Tensor&, bool&> accepts) {
        if (value >= readers_.size()) return {};
        List<ValueId> inside = {value};
        List<std::size_t> members;
        std::size_t unread = uses_[value], length = 0; // `unread` counts the uses of `inside` by all but the members
        for (std::size_t position = 0; members.size() < longest; ++position) {
            position = next_reader(inside, position);
            if (position == is_taken_.size() || is_taken_[position]) break;
            const Instruction& instruction = trace_.instructions[position];
            if (!is_chainable(trace_, instruction)) break;
            const ValueId output = instruction.outputs[0];
            bool fits = output < readers_.size() && shape_of(trace_[output]).numel() == shape_of(trace_[value]).numel();
            for (const Use& input : instruction.inputs) {
                if (std::find(inside.begin(), inside.end(), input.value) != inside.end()) --unread;
                else if (fits && !input.is_number) accepts(trace_[input.value], fits);
            }
            if (!fits) break;
            members.push_back(position);
            inside.push_back(output);
            if (unread == 0 && body(trace_[output]).dtype == body(trace_[value]).dtype) length = members.size();
            unread += uses_[output];
        }
        if (length == 0) return {};

        ChainWriter<> writer(trace_, uses_);
        writer.add_input(value);
        for (std::size_t i = 0; i < length; ++i) writer.add(trace_.instructions[members[i]], length == 1);
        if (!writer.finish()) return {};
        Epilogue epilogue{writer.chain, {}, std::move(writer.names), inside[length], members[length - 1]};
        for (std::size_t i = 1; i < writer.inputs.size(); ++i) epilogue.operands.push_back(writer.inputs[i]);
        for (std::size_t i = 0; i < length; ++i) is_taken_[members[i]] = true;
        return epilogue;
    }

    /// The first instruction from `position` on that reads one of these, or else the number of instructions.
    std::size_t next_reader(const List<ValueId>& values, std::size_t position) const {
        std::size_t next = is_taken_.size();
        for (const ValueId value : values) {
            const std::size_t* const found = std::lower_bound(readers_[value].begin(), readers_[value].end(), position);
            if (found != readers_[value].end()) next = std::min(next, *found);
        }
        return next;
    }

    const Trace& trace_;
    List<std::size_t> uses_;
    List<List<std::size_t>> readers_; ///< of each value, in order
    List<bool> is_taken_;
};

} // namespace nabla::detail
