// Turns elementwise instructions of a trace into a Chain (kernels/map/chain.hpp).
#pragma once

#include "chainable.hpp"

namespace nabla::detail {

/// Takes the instructions in their order, and then writes the steps. It looks through all that it has for each
/// operand, which is quick since a chain is short.
template <class = void>
class ChainWriter {
public:
    Chain chain = {};
    List<ValueId> inputs, outputs; ///< the chain's arrays
    List<const char*> names;       ///< of the operations

    /// `uses` are the trace's `use_counts`.
    ChainWriter(const Trace& trace, const List<std::size_t>& uses) : trace_(trace), uses_(uses) {}

    /// Makes `value` the next input, unless the chain already knows it.
    std::size_t add_input(ValueId value) {
        for (std::size_t i = 0; i < terms_.size(); ++i)
            if (terms_[i].value == value) return i;
        return add_array(value, body(trace_[value]).dtype);
    }

    /// The instruction `is_chainable`, and has as many elements as the others. One that `is_alone` in its chain has
    /// nothing to keep in the accumulator, and is faster in its own kernel.
    void add(const Instruction& instruction, bool is_alone = false) {
        names.push_back(instruction.name);
        const ValueId output = instruction.outputs[0];
        const DType result = body(trace_[output]).dtype;
        if (instruction.is<Copy>()) add_conversion(read(instruction.inputs[0].value), result);
        else converted(add_operation(instruction, is_alone), result);
        terms_.back().value = output;
    }

    /// Adds `value` to a further input, which is listed as `no_value`. So is the sum, which is the first output.
    void add_to_total(ValueId value) {
        const DType dtype = body(trace_[value]).dtype;
        add_step(step_of(map_op<op::Add>(), dtype), {read(value), add_array(no_value, dtype), absent}, 1);
    }

    /// The outputs are the last result, and then the others that are needed elsewhere. So the first output is written
    /// when all inputs have been read. Returns false if there is too much for one chain.
    bool finish() {
        for (std::size_t i = terms_.size(); i-- > 0;) {
            Term& term = terms_[i];
            const bool is_needed = term.value != no_value && term.reads < uses_[term.value];
            if (!term.is_computed || (!is_needed && !outputs.empty())) continue;
            if (outputs.size() == Chain::max_outputs || inputs.size() > Chain::max_inputs) return false;
            term.slot = static_cast<std::uint8_t>(inputs.size() + outputs.size());
            chain.dtypes[term.slot] = term.step.result;
            outputs.push_back(term.value);
        }
        chain.inputs = static_cast<std::uint8_t>(inputs.size());
        chain.outputs = static_cast<std::uint8_t>(outputs.size());
        for (std::size_t i = 0; i < terms_.size(); ++i) {
            const auto size = static_cast<std::uint8_t>(size_of(terms_[i].step.result));
            chain.element_size = std::max(chain.element_size, size);
            if (terms_[i].is_computed) write_step(i);
        }
        end_run();
        chain.cost = static_cast<std::uint8_t>(std::min(255, (quarter_costs_ + 2 * chain.arrays()) / 4));
        return fits_;
    }

private:
    using Code = ChainStep::Code;
    static constexpr std::size_t absent = ~std::size_t{0};
    static constexpr std::uint8_t no_slot = Chain::no_slot;

    /// An input, a number or the result of a step.
    struct Term {
        ChainStep step;
        std::size_t operands[max_arity] = {absent, absent, absent};
        ValueId value = no_value;
        bool is_computed = false;
        std::uint8_t slot = no_slot;
        std::size_t reads = 0;   ///< by the instructions in the chain
        std::size_t pending = 0; ///< reads by steps that are yet to be written
    };

    static ChainStep plain_step(Code code, DType dtype, std::uint8_t slot = no_slot, std::uint8_t factor = no_slot) {
        return {nullptr, code, 0, dtype, dtype, no_slot, {slot, factor, no_slot}};
    }

    /// The code for when the accumulator holds the second operand, or End if there is none.
    static Code reversed(Code code) {
        if (code == Code::Add || code == Code::Mul) return code;
        return code == Code::Sub ? Code::SubFrom : code == Code::Div ? Code::DivInto : Code::End;
    }

    static ChainStep step_of(const MapOp& op, DType dtype) {
        ChainStep step = plain_step(chain_code_of(op.id, dtype), dtype);
        step.kernel = dtype == DType::F32 ? op.f32 : dtype == DType::F64 ? op.f64 : op.i64;
        step.operation = static_cast<std::uint8_t>(op.id);
        if (op.typing == Typing::Comparison) step.result = DType::Bool;
        return step;
    }

    std::size_t add_leaf(DType dtype, std::size_t slot) {
        terms_.push_back({plain_step(Code::Load, dtype)});
        terms_.back().slot = static_cast<std::uint8_t>(slot);
        return terms_.size() - 1;
    }

    std::size_t add_array(ValueId value, DType dtype) {
        if (inputs.size() < Chain::max_inputs) chain.dtypes[inputs.size()] = dtype;
        const std::size_t term = add_leaf(dtype, inputs.size());
        terms_[term].value = value;
        inputs.push_back(value);
        return term;
    }

    std::size_t add_number(Scalar number, DType dtype) {
        alignas(8) char bytes[8] = {};
        store_number(bytes, dtype, number);
        std::size_t found = 0;
        while (found < chain.numbers && std::memcmp(chain.number_bytes[found], bytes, sizeof bytes) != 0) ++found;
        if (found == Chain::max_numbers) fits_ = false;
        else if (found == chain.numbers) std::memcpy(chain.number_bytes[chain.numbers++], bytes, sizeof bytes);
        return add_leaf(dtype, Chain::first_number + found);
    }

    std::size_t read(ValueId value) {
        const std::size_t term = add_input(value);
        ++terms_[term].reads;
        return term;
    }

    std::size_t add_step(const ChainStep& step, const std::size_t (&operands)[max_arity], int cost) {
        Term term{step, {operands[0], operands[1], operands[2]}, no_value, true};
        if (step.code == Code::Mul && operands[0] == operands[1])
            term.step.code = Code::Square, term.operands[1] = absent;
        for (const std::size_t operand : term.operands)
            if (operand != absent) ++terms_[operand].pending;
        if (term.step.code == Code::Add || term.step.code == Code::Mul) absorb_scaling(term);
        quarter_costs_ += step.code < Code::Call && cost == 1 ? 1 : 4 * cost;
        terms_.push_back(term);
        return terms_.size() - 1;
    }

    bool is_number(std::size_t term) const {
        return terms_[term].slot >= Chain::first_number && terms_[term].slot < Chain::first_temporary;
    }

    /// In `x + y * 0.5` with x in the accumulator, one of the two terms would have to wait in a temporary. Instead the
    /// sum becomes a step that scales y as it reads it. So does a product.
    void absorb_scaling(Term& term) {
        for (const int side : {1, 0}) {
            const std::size_t held = term.operands[1 - side];
            Term& scaled = terms_[term.operands[side]];
            if (scaled.step.code != Code::Mul || scaled.value == no_value || uses_[scaled.value] != 1) continue;
            const auto is_in_the_way = [&](const Term& other) { return other.is_computed && &other != &scaled; };
            if (!terms_[held].is_computed || std::any_of(&terms_[held] + 1, terms_.end(), is_in_the_way)) continue;
            std::size_t y = scaled.operands[0], factor = scaled.operands[1];
            if (is_number(y)) std::swap(y, factor);
            if (!is_number(factor)) continue;
            term.step.code = term.step.code == Code::Add ? Code::AddScaled : Code::MulScaled;
            term.operands[0] = held, term.operands[1] = y, term.operands[2] = factor;
            scaled.is_computed = false;
            return;
        }
    }

    std::size_t add_conversion(std::size_t term, DType dtype) {
        ChainStep step = plain_step(Code::Convert, terms_[term].step.result);
        step.result = dtype;
        return add_step(step, {term, absent, absent}, 1);
    }

    std::size_t converted(std::size_t term, DType dtype) {
        return terms_[term].step.result == dtype ? term : add_conversion(term, dtype);
    }

    /// Operands and numbers reach the kernel just as in `eval_any_map`.
    std::size_t add_operation(const Instruction& instruction, bool is_alone) {
        const auto& op = *static_cast<const MapOp*>(instruction.primitive);
        Operand operands[max_arity];
        for (std::size_t i = 0; i < instruction.inputs.size(); ++i) {
            if (!instruction.inputs[i].is_number) operands[i] = trace_[instruction.inputs[i].value];
            operands[i].number = instruction.inputs[i].number;
        }
        const MapKernel on_masks = kernel_on_masks(trace_, instruction);
        const MapTypes types =
            on_masks ? MapTypes{DType::Bool, DType::Bool} : map_types({op, {}, {operands, op.arity}, nullptr});
        ChainStep step = step_of(op, types.compute);
        if (on_masks) step.kernel = on_masks;
        if (is_alone) step.code = Code::Call;
        std::size_t terms[max_arity] = {absent, absent, absent};
        for (std::size_t i = 0; i < instruction.inputs.size(); ++i) {
            const Use& use = instruction.inputs[i];
            const DType dtype = i == 0 && op.typing == Typing::Selection ? DType::Bool : types.compute;
            const bool is_rounded = types.numbers != types.compute && dtype == types.compute;
            if (!use.is_number) terms[i] = converted(read(use.value), dtype);
            else terms[i] = add_number(is_rounded ? rounded_to(types.numbers, use.number) : use.number, dtype);
        }
        if (!instruction.is_op<op::Clamp>() || !has_accumulator(types.compute)) return add_step(step, terms, op.cost);
        const std::size_t raised = add_step(plain_step(Code::Maximum, types.compute), {terms[0], terms[1], absent}, 1);
        return add_step(plain_step(Code::Minimum, types.compute), {raised, terms[2], absent}, 1);
    }

    void write(const ChainStep& step) {
        if (chain.step_count == Chain::max_steps) fits_ = false;
        else chain.steps[chain.step_count++] = step;
    }

    void end_run() {
        if (held_ != absent) write(plain_step(Code::End, terms_[held_].step.dtype));
        held_ = absent;
    }

    /// Gives the term a temporary, unless it is an output.
    std::uint8_t slot_for(Term& term) {
        if (term.slot != no_slot) return term.slot;
        std::uint8_t free = 0;
        while (free < Chain::max_temporaries && (taken_ >> free & 1U) != 0) ++free;
        fits_ &= free < Chain::max_temporaries;
        taken_ |= 1U << free;
        chain.temporaries = std::max(chain.temporaries, static_cast<std::uint8_t>(free + 1));
        return term.slot = static_cast<std::uint8_t>(Chain::first_temporary + free);
    }

    /// Notes that a step has read those of its operands whose elements are, or are not, as wide as its result's.
    void release_operands(const Term& term, bool as_wide) {
        for (const std::size_t operand : term.operands) {
            if (operand == absent) continue;
            Term& x = terms_[operand];
            if ((size_of(x.step.result) == size_of(term.step.result)) != as_wide) continue;
            if (--x.pending == 0 && x.slot >= Chain::first_temporary && x.slot < no_slot)
                taken_ &= ~(1U << (x.slot - Chain::first_temporary));
        }
    }

    /// Whether the next step takes this term from the accumulator, and nothing else needs it.
    bool stays_in_accumulator(std::size_t term) const {
        if (terms_[term].slot != no_slot || terms_[term].pending != 1) return false;
        const Term* next = &terms_[term] + 1;
        while (!next->is_computed) ++next;
        if (next->step.code >= Code::Call) return false;
        return next->operands[0] == term || (next->operands[1] == term && reversed(next->step.code) != Code::End);
    }

    void write_step(std::size_t number) {
        Term& term = terms_[number];
        ChainStep step = term.step;
        const auto slot_of = [&](int i) {
            return term.operands[i] == absent ? no_slot : terms_[term.operands[i]].slot;
        };
        if (step.code >= Code::Call || (held_ != absent && terms_[held_].step.dtype != step.dtype)) end_run();
        if (held_ == absent) ++chain.passes;
        // A result may take the place of an operand only if their elements lie exactly on each other.
        release_operands(term, true);
        if (step.code >= Code::Call) {
            for (int i = 0; i < max_arity; ++i) step.inputs[i] = slot_of(i);
            step.output = slot_for(term);
            release_operands(term, false);
            return write(step);
        }
        const bool holds_first = held_ == term.operands[0];
        if (!holds_first && held_ != absent && held_ == term.operands[1] && reversed(step.code) != Code::End) {
            write(plain_step(reversed(step.code), step.dtype, slot_of(0)));
        } else {
            if (!holds_first) write(plain_step(Code::Load, step.dtype, slot_of(0)));
            write(plain_step(step.code, step.dtype, slot_of(1), slot_of(2)));
        }
        held_ = number;
        if (stays_in_accumulator(number)) return;
        write(plain_step(term.pending == 0 ? Code::StoreLast : Code::Store, step.dtype, slot_for(term)));
    }

    const Trace& trace_;
    const List<std::size_t>& uses_;
    List<Term> terms_;
    std::size_t held_ = absent; ///< the term in the accumulator
    unsigned taken_ = 0;        ///< a bit for each temporary that is in use
    int quarter_costs_ = 0;     ///< a cheap step on the accumulator counts as a quarter of an addition in memory
    bool fits_ = true;
};

} // namespace nabla::detail
