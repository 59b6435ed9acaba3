// Turning a linear function into its matrix: its trace is replayed for each unit vector of its first input.
//
// As a rule, the unit vectors are one batch. But if a function takes a few parameters apart, as in
// `p[0] * exp(-p[1] * t) + p[2]`, most of that batch is zeros. Then each direction goes alone, through just the
// instructions that it reaches. The numbers are the same either way.
#pragma once

#include "batching.hpp"
#include "shared.hpp"

namespace nabla::detail {

/// The unit vectors from `first` on, each in the shape, dtype and device of `like`.
NABLA_LAZY Tensor unit_vectors(const Tensor& like, Index first, Index count) {
    const DType dtype = body(like).dtype;
    const Index length = shape_of(like).numel();
    const Tensor rows = Tensor::zeros(shape_of(like).inserted(0, count), dtype);
    for (Index i = 0; i < count; ++i)
        store_number(body(rows).data + (i * length + first + i) * size_of(dtype), dtype, 1);
    return rows.on(device_of(like));
}

/// A bit for each unit vector for which a value may be other than zero.
using Directions = std::uint64_t;
inline constexpr Index max_directions = 64;

/// Which directions reach each value of a linear trace, and whether it pays to know.
template <class = void>
class Sparsity {
public:
    explicit Sparsity(const Trace& trace)
        : trace_(trace), count_(shape_of(trace[trace.inputs[0]]).numel()),
          values_(repeated<Reach>(trace.values.size(), {})) {
        const Directions all = ~Directions{0} >> (max_directions - count_);
        values_[trace.inputs[0]] = {true, all, true, 0};
        for (const Instruction& instruction : trace.instructions) {
            Reach reach;
            for (const Use& input : instruction.inputs) {
                reach.varies |= varies(input);
                if (varies(input)) reach.directions |= values_[input.value].directions;
            }
            // A mask or a check is not linear, so it has something to say about zeros too.
            const ValueId first = instruction.outputs[0];
            if (first == no_value || !is_float(body(trace[first]).dtype)) reach.directions = all;
            else if (instruction.is_view) narrow_to_view(reach, instruction);
            for (const Use& input : instruction.inputs) {
                if (!varies(input)) reach.may_spoil_zeros |= input.is_number || input.value != no_value;
                else if (values_[input.value].directions != reach.directions) clear_if_spoiled(input);
                else reach.may_spoil_zeros |= values_[input.value].may_spoil_zeros;
            }
            for (const ValueId output : instruction.outputs)
                if (output != no_value) values_[output] = reach;
            reaches_.push_back(reach);
            if (reach.varies) add_costs(instruction, reach.directions);
        }
        for (const Use& output : trace.outputs) {
            if (varies(output) && values_[output.value].directions != all) clear_if_spoiled(output);
            alone_ += static_cast<double>(count_) * (call_cost + size(output.value));
        }
    }

    bool pays() const { return alone_ < together_; }

    /// A batch of the directions from `first` on has computed the zeros that `replay` skips, and 0 times an infinite
    /// slope is NaN. This puts the zeros back, before they meet other directions.
    void restore_zeros(ValueId id, Var& batch, Index first) const {
        if (!values_[id].is_cleared) return;
        const Shape& shape = shape_of(batch);
        const Tensor is_reached = generate(Shape().padded(shape.rank()).with(0, shape[0]), DType::Bool, [&](Index i) {
            return static_cast<double>(values_[id].directions >> (first + i) & 1);
        });
        batch = where(is_reached.on(device_of(batch)), batch, 0);
    }

    /// As `replay_batched` for all unit vectors. `others` are the arguments that follow.
    List<Var> replay(List<Var> others) const {
        // A value that varies has a Var for each direction, undefined where it is zero. Any other has one Var.
        List<List<Var>> values = repeated<List<Var>>(trace_.values.size(), {});
        for (const Var& x : trace_.captured) others.push_back(x);
        for (std::size_t i = 0; i < others.size(); ++i) values[trace_.inputs[i + 1]] = {others[i]};
        const Tensor units = unit_vectors(trace_[trace_.inputs[0]], 0, count_);
        for (Index d = 0; d < count_; ++d) values[trace_.inputs[0]].push_back(units.slice_axis0(d));
        const auto used = [&](const Use& use, Index d) -> Var {
            if (use.value == no_value) return {};
            if (trace_.is_constant(use.value)) return trace_[use.value];
            const Var& x = values[use.value][varies(use) ? to_size(d) : 0];
            return use.is_attached ? x : Var(value_of(x));
        };

        const List<std::size_t> last_use = last_uses(trace_);
        for (std::size_t position = 0; position < trace_.instructions.size(); ++position) {
            const Instruction& instruction = trace_.instructions[position];
            const Reach& reach = reaches_[position];
            for (Index d = 0; d < (reach.varies ? count_ : 1); ++d) {
                const bool is_reached = !reach.varies || (reach.directions >> d & 1) != 0;
                List<Var> operands, results;
                for (const Use& input : instruction.inputs)
                    if (is_reached) operands.push_back(used(input, d));
                for (const Use& input : instruction.inputs) // so that the result may take its memory
                    if (varies(input) && last_use[input.value] == position) values[input.value][to_size(d)] = Var();
                if (is_reached) results = apply_with_zeros(instruction, std::move(operands));
                for (std::size_t i = 0; i < instruction.outputs.size(); ++i)
                    if (instruction.outputs[i] != no_value)
                        values[instruction.outputs[i]].push_back(results.empty() ? Var() : std::move(results[i]));
            }
            for (const Use& input : instruction.inputs)
                if (input.value != no_value && last_use[input.value] == position) values[input.value].clear();
        }

        List<Var> results;
        for (const Use& output : trace_.outputs) {
            List<Var> rows;
            for (Index d = 0; d < count_ && output.value != no_value; ++d)
                rows.push_back(or_zeros(used(output, d), output));
            results.push_back(rows.empty() ? Var() : stack(rows));
        }
        return results;
    }

private:
    struct Reach {
        bool varies = false; ///< with the unit vector
        Directions directions = 0;
        bool is_view = false; ///< of the unit vector, from `offset` on
        Index offset = 0;
        bool may_spoil_zeros = false; ///< in a batch: something other than a direction has gone into it
        bool is_cleared = false;      ///< by `restore_zeros`
    };

    static constexpr double call_cost = 256; ///< of an instruction, in elements

    bool varies(const Use& use) const { return use.value != no_value && values_[use.value].varies; }
    double size(ValueId id) const { return id == no_value ? 0 : static_cast<double>(shape_of(trace_[id]).numel()); }

    void clear_if_spoiled(const Use& use) { values_[use.value].is_cleared = values_[use.value].may_spoil_zeros; }

    /// A view of the unit vector is reached only by the directions that it shows.
    void narrow_to_view(Reach& reach, const Instruction& instruction) const {
        const Reach& source = values_[instruction.inputs[0].value];
        const Body& y = body(trace_[instruction.outputs[0]]);
        if (!source.is_view || y.shape.numel() > max_directions) return;
        reach = {true, 0, true, source.offset + instruction.view_offset};
        for (Index i = 0; i < y.shape.numel(); ++i)
            reach.directions |= Directions{1} << (reach.offset + strided_offset(i, y.shape, y.strides));
    }

    void add_costs(const Instruction& instruction, Directions directions) {
        double shared = call_cost, own = size(instruction.outputs[0]);
        for (const Use& input : instruction.inputs) {
            if (varies(input)) own = std::max(own, size(input.value));
            else shared += size(input.value);
            if (varies(input) && instruction.is_op<op::Add>()) directions &= values_[input.value].directions;
        }
        if (instruction.is_view) own = 0;
        together_ += shared + static_cast<double>(count_) * own;
        for (; directions != 0; directions &= directions - 1) alone_ += shared + own;
    }

    Var or_zeros(Var x, const Use& use) const {
        if (x.defined() || !varies(use)) return x;
        const Tensor& like = trace_[use.value];
        return filled({}, 0, body(like).dtype, device_of(like)).broadcast_to(shape_of(like));
    }

    List<Var> apply_with_zeros(const Instruction& instruction, List<Var> operands) const {
        for (std::size_t i = 0; i < operands.size(); ++i) {
            if (!operands[i].defined() && varies(instruction.inputs[i]) && instruction.is_op<op::Add>()) {
                const Body& y = body(trace_[instruction.outputs[0]]);
                const Var& other = operands[1 - i];
                if (other.defined() && shape_of(other) == y.shape && body(other).dtype == y.dtype) return {other};
            }
            operands[i] = or_zeros(std::move(operands[i]), instruction.inputs[i]);
        }
        return apply_again(instruction, instruction.attributes(), std::move(operands));
    }

    const Trace& trace_;
    Index count_;
    List<Reach> values_;
    List<Reach> reaches_;             ///< one for each instruction
    double together_ = 0, alone_ = 0; ///< the cost of one batch, and that of each direction by itself
};

/// The outputs of a trace for each unit vector as its first argument, stacked. `others` are its other arguments. Unless
/// it `is_linear`, zeros may give something else than zeros. `point` is where the derivative is taken.
NABLA_LAZY List<Var> replay_for_unit_vectors(const Trace& trace, const List<Var>& others, bool is_linear,
                                             const Tensor& point) {
    const Tensor& like = trace[trace.inputs[0]];
    const Index count = shape_of(like).numel();
    Shared<Sparsity<>> sparsity;
    if (is_linear && count <= max_directions) sparsity = Shared<Sparsity<>>::make(trace);
    if (sparsity && sparsity->pays()) return sparsity->replay(others);

    // Many directions go in chunks, so that no value on the way is much larger than it is for one of them.
    Index largest = count;
    for (const Instruction& instruction : trace.instructions)
        for (const ValueId output : instruction.outputs)
            if (output != no_value) largest = std::max(largest, shape_of(trace[output]).numel());
    const Index chunk = std::max<Index>((is_compact ? 1 << 10 : 1 << 18) / largest, 1);
    // A trace around ours would keep what it computes from the unit vectors alone, as constants and for all chunks at
    // once. So very many are made to depend on the point, by adding the sum of none of its elements.
    Tensor zero;
    if (count > 8 * chunk && body(point).is_placeholder)
        zero = point.flatten().narrow(0, 0, 0).sum().reshape(Shape()).dtype(body(like).dtype).on(device_of(like));
    List<List<Var>> pieces = repeated<List<Var>>(trace.outputs.size(), {});
    for (Index first = 0; first < count; first += chunk) {
        const Index size = std::min(chunk, count - first);
        List<Batched> arguments{{unit_vectors(like, first, size), true}};
        if (zero.defined()) arguments[0].var = arguments[0].var + zero;
        for (const Var& other : others) arguments.push_back({other});
        const List<Var> results = replay_batched(trace, std::move(arguments), size, [&](ValueId id, Var& batch) {
            if (sparsity) sparsity->restore_zeros(id, batch, first);
        });
        for (std::size_t i = 0; i < pieces.size(); ++i) pieces[i].push_back(results[i]);
    }
    List<Var> results;
    for (const List<Var>& list : pieces)
        results.push_back(list.size() > 1 && list[0].defined() ? concat(list) : list[0]);
    return results;
}

} // namespace nabla::detail
