// Where each value of a trace lies while the trace runs.
//
// What a step writes is a buffer. A view lies in the buffer that it shows, and keeps that alive. A step that can work
// in place takes over the buffer of an input that nothing reads after it. A buffer that the caller gets is allocated
// for each call, and all others share one block. Where a result is an input with a part changed, as a key-value cache
// is, the step works in place in the result, which begins as that input or as a copy of it.
#pragma once

#include "../../ops/regions.hpp"
#include "../passes.hpp"
#include "offsets.hpp"

namespace nabla::detail {

struct Location {
    enum class Home : std::uint8_t { Constant, Input, Result, Block };

    Home home;
    std::size_t number; ///< the constant's ValueId, or the position among the inputs or the results
    Index offset = 0;   ///< of the first element, in bytes
    ValueId overwrites = no_value;
};

/// An output of the trace, or a value that it writes.
struct PlannedResult {
    ValueId value;
    ValueId allocated = no_value; ///< the first result in a buffer allocates that, in the shape of this value
    std::size_t input = no_value; ///< or else it begins as the input at this position
};

struct Layout {
    List<Location> places; ///< one for each value
    List<PlannedResult> results;
    Index block_bytes = 0;
};

template <class = void>
class LayoutPlanner {
public:
    explicit LayoutPlanner(const Trace& trace) : trace_(trace), last_use_(last_uses(trace, true)) {}

    Layout plan() {
        for (ValueId id = 0; id < trace_.values.size(); ++id) places_.push_back({Home::Constant, id});
        for (std::size_t i = 0; i < trace_.inputs.size(); ++i) places_[trace_.inputs[i]] = {Home::Input, i};
        for (std::size_t step = 0; step < trace_.instructions.size(); ++step) place_outputs(step);
        for (const Use& output : trace_.outputs) add_result(output.value);
        for (const Write& write : trace_.writes) add_result(write.value);
        start_results_from_inputs();
        lend_largest_result();

        List<Lifetime> lives;
        for (const Buffer& buffer : buffers_) {
            lives.push_back(buffer.life);
            lives.back().bytes = buffer.result == none ? round_up(buffer.life.bytes, alignment) : 0;
            lives.back().last = std::min(buffer.life.last, trace_.instructions.size() - 1);
        }
        const Offsets offsets = assign_offsets(lives, trace_.instructions.size());
        for (Location& place : places_) {
            if (place.home != Home::Block) continue;
            const std::size_t result = buffers_[place.number].result;
            place.offset += offsets.of_buffer[place.number];
            place.home = result == none ? Home::Block : Home::Result;
            place.number = result == none ? 0 : result;
        }
        return {std::move(places_), std::move(results_), offsets.block_bytes};
    }

private:
    using Home = Location::Home;
    static constexpr std::size_t none = ~std::size_t{0};

    struct Buffer {
        Lifetime life;
        ValueId value;             ///< the first that it holds
        std::size_t result = none; ///< in whose memory it lies
    };

    /// Until the end, the `number` of a place in the block is that of its buffer.
    void place_outputs(std::size_t step) {
        const Instruction& instruction = trace_.instructions[step];
        for (const ValueId& id : instruction.outputs) {
            if (id == no_value) continue;
            const Body& y = body(trace_[id]);
            if (instruction.is_view) {
                const Location& base = places_[instruction.inputs[0].value];
                const Index skipped = y.shape.numel() > 0 ? instruction.view_offset * size_of(y.dtype) : 0;
                places_[id] = {base.home, base.number, base.offset + skipped};
                continue;
            }
            const ValueId dying = &id == instruction.outputs.begin() ? input_to_overwrite(step) : no_value;
            if (dying == no_value) buffers_.push_back({{step, step, byte_count_of(trace_[id])}, id});
            places_[id] = {Home::Block, dying == no_value ? buffers_.size() - 1 : places_[dying].number, 0, dying};
            buffers_[places_[id].number].life.last = last_use_[id];
        }
    }

    std::size_t buffer_of(ValueId id) const {
        return id != no_value && places_[id].home == Home::Block ? places_[id].number : none;
    }

    bool fills_its_buffer(ValueId id) const {
        return body(trace_[id]).contiguous && byte_count_of(trace_[id]) == buffers_[buffer_of(id)].life.bytes;
    }

    /// Every input that lies in the same buffer must be reusable too, as both are in `x * x`.
    ValueId input_to_overwrite(std::size_t step) const {
        const Instruction& instruction = trace_.instructions[step];
        const Body& y = body(trace_[instruction.outputs[0]]);
        const auto is_reusable = [&](std::size_t i) {
            const ValueId id = instruction.inputs[i].value;
            return i < 8 && (instruction.primitive->reusable_inputs >> i & 1) != 0 && fills_its_buffer(id) &&
                   body(trace_[id]).dtype == y.dtype && shape_of(trace_[id]) == y.shape;
        };
        for (std::size_t i = 0; i < instruction.inputs.size() && i < 8; ++i) {
            const std::size_t buffer = buffer_of(instruction.inputs[i].value);
            bool is_free = buffer != none && buffers_[buffer].life.last == step;
            for (std::size_t j = 0; is_free && j < instruction.inputs.size(); ++j)
                is_free = buffer_of(instruction.inputs[j].value) != buffer || is_reusable(j);
            if (is_free) return instruction.inputs[i].value;
        }
        return no_value;
    }

    void add_result(ValueId id) {
        results_.push_back({id});
        if (buffer_of(id) == none || buffers_[buffer_of(id)].result != none) return;
        Buffer& buffer = buffers_[buffer_of(id)];
        buffer.result = results_.size() - 1;
        results_.back().allocated = fills_its_buffer(id) ? id : buffer.value;
    }

    /// Only where a bad index cannot end the call afterwards: each later check must be one that this step has passed.
    void start_results_from_inputs() {
        const Instruction* later_check = nullptr;
        for (std::size_t step = trace_.instructions.size(); step-- > 0;) {
            const Instruction& x = trace_.instructions[step];
            if (x.is<Put>() && (!later_check || have_same_positions(x, *later_check))) start_from_input(step);
            if (!checks_values(trace_, x) || (x.is<Put>() && x.inputs[2].value == no_value)) continue;
            if (!x.is<Put>() || (later_check && !have_same_positions(x, *later_check))) return;
            later_check = &x;
        }
    }

    static bool have_same_positions(const Instruction& a, const Instruction& b) {
        const Region &here = a.attributes_as<Region>(), &there = b.attributes_as<Region>();
        return a.inputs[2].value == b.inputs[2].value && here.picked == there.picked &&
               here.extents[here.first] == there.extents[there.first];
    }

    void start_from_input(std::size_t step) {
        const Instruction& put = trace_.instructions[step];
        const ValueId x = put.inputs[0].value, y = put.outputs[0];
        const std::size_t input = places_[x].number;
        Buffer& buffer = buffers_[buffer_of(y)];
        if (trace_.values[x].source != Value::Source::Input || last_use_[x] != step || !body(trace_[x]).contiguous ||
            buffer.result == none || shape_of(trace_[results_[buffer.result].allocated]) != shape_of(trace_[x]))
            return;
        for (const std::size_t other : {1U, 2U})
            if (const ValueId id = put.inputs[other].value;
                id != no_value && places_[id].home == Home::Input && places_[id].number == input)
                return;
        results_[buffer.result].input = input;
        buffer.life.first = 0;
        places_[x] = places_[y];
        places_[y].overwrites = x;
    }

    /// A result exists from the start of a call, so until it is written, its memory can hold other buffers.
    void lend_largest_result() {
        const Buffer* lender = nullptr;
        for (const Buffer& buffer : buffers_)
            if (buffer.result != none && (!lender || buffer.life.bytes > lender->life.bytes)) lender = &buffer;
        if (!lender) return;
        std::size_t taken_from = lender->life.first;
        for (std::size_t i = buffers_.size(); i-- > 0;) {
            const Lifetime& life = buffers_[i].life;
            if (life.last >= taken_from || life.bytes > lender->life.bytes || 2 * life.bytes <= lender->life.bytes)
                continue;
            buffers_[i].result = lender->result;
            taken_from = life.first;
        }
    }

    const Trace& trace_;
    List<std::size_t> last_use_;
    List<Location> places_;
    List<Buffer> buffers_;
    List<PlannedResult> results_;
};

} // namespace nabla::detail
