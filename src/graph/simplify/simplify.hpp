// The pass that leaves less to do: it drops repeated work, folds small constants, and applies identities.
//
// Only exact identities are used. `x * 1` is `x`, but `x + 0` is not, for it turns -0 into 0, and `x * 0` may be NaN.
#pragma once

#include "memo.hpp"
#include "sums.hpp"

namespace nabla::detail {

/// Goes through the instructions once. Each is first pointed at the simplest values that will do, and is then dropped
/// if an earlier value can stand for its output.
template <class = void>
class Simplifier {
public:
    explicit Simplifier(Trace& trace) : trace_(trace), memo_(2 * trace.values.size()) {
        for (ValueId id = 0; id < trace.values.size(); ++id) add_facts(id);
    }

    void run() {
        find_returned();
        for (ValueId id = 0; id < facts_.size(); ++id) merge_constant(id);
        for (Instruction& instruction : List<Instruction>(std::move(trace_.instructions))) {
            for (Use& input : instruction.inputs) replace(input.value);
            if (!is_needless(instruction)) trace_.instructions.push_back(std::move(instruction));
        }
        for (Use& output : trace_.outputs) replace(output.value);
        for (Write& write : trace_.writes) replace(write.value);
    }

private:
    /// Larger constants are neither compared nor computed here. The plan computes them once.
    static constexpr Index small_count = 64;

    enum Key : std::uint64_t { OfConstant, OfView, OfInstruction };

    struct Facts {
        ValueId replacement;      ///< what stands for it from now on
        ValueId narrowest;        ///< a value that gives the same elements if it is broadcast, though in another layout
        ValueId root;             ///< whose memory it shows,
        Index offset;             ///< from this element on
        bool is_uniform;          ///< a constant whose elements are all the same
        bool is_returned = false; ///< it or a view of it leaves the trace
        bool may_be_borrowed = true; ///< for a root: it is not new memory that an instruction has made
        ValueId negated = no_value;  ///< what it is the negative of
    };

    void add_facts(ValueId id) { facts_.push_back({id, id, id, 0, is_uniform_constant(trace_, id)}); }

    const Body& at(ValueId id) const { return body(trace_[id]); }

    void replace(ValueId& id) const {
        if (id != no_value) id = facts_[id].replacement;
    }

    void find_returned() {
        for (const Use& output : trace_.outputs)
            if (output.value != no_value) facts_[output.value].is_returned = true;
        for (const Write& write : trace_.writes) facts_[write.value].is_returned = true;
        for (std::size_t position = trace_.instructions.size(); position-- > 0;) {
            const Instruction& x = trace_.instructions[position];
            if (x.is_view) facts_[x.inputs[0].value].is_returned |= facts_[x.outputs[0]].is_returned;
        }
    }

    void merge_constant(ValueId id) {
        if (!is_plain_constant(trace_, id) || !at(id).contiguous || at(id).shape.numel() > small_count) return;
        memo_.add(OfConstant);
        memo_.add(static_cast<std::uint64_t>(at(id).dtype));
        memo_.add(at(id).shape);
        memo_.add(Bytes{at(id).data, to_size(at(id).shape.numel() * size_of(at(id).dtype))});
        facts_[id].replacement = memo_.find_or_keep(id);
    }

    bool is_needless(Instruction& instruction) {
        if (folds(instruction)) return true;
        if (is_plain_view(instruction)) return is_known_view(instruction);
        for (const ValueId output : instruction.outputs)
            if (output != no_value) facts_[output].may_be_borrowed = instruction.is_view;
        if (instruction.primitive->is_elementwise) simplify_operands(instruction);
        if (instruction.is<AddToPart>() || instruction.is<AddToRegion>()) shrink_constant(instruction.inputs[0]);
        const ValueId source = unchanged_input(instruction);
        if (source != no_value && can_stand_for(instruction.outputs[0], source)) return true;
        if (is_repeated(instruction)) return true;
        if (instruction.is<Join>()) note_pieces(instruction);
        return false;
    }

    /// Notes that `y` has the elements of `x`, and returns whether `x` replaces it altogether. A result that was new
    /// memory does not become an input's, which may be borrowed from the user.
    bool can_stand_for(ValueId y, ValueId x) {
        if (at(y).dtype != at(x).dtype || device_of(trace_[y]) != device_of(trace_[x])) return false;
        facts_[y].narrowest = facts_[x].narrowest;
        const ValueId root = facts_[x].root;
        const bool lends = facts_[y].is_returned && facts_[root].may_be_borrowed && facts_[y].root != root;
        if (lends || !have_same_layout(at(y), at(x))) return false;
        facts_[y].replacement = x;
        return true;
    }

    // Constants.

    /// Computes an instruction whose inputs are constants and whose one output is small, or a view.
    bool folds(const Instruction& instruction) {
        if (instruction.outputs.size() != 1 || instruction.outputs[0] == no_value) return false;
        const ValueId y = instruction.outputs[0];
        const bool is_cheap = instruction.is_view ? is_plain_view(instruction) : at(y).shape.numel() <= small_count;
        if (!is_cheap || !device_of(trace_[y]).is_cpu() || checks_values(trace_, instruction)) return false;
        for (const Use& input : instruction.inputs)
            if (input.value != no_value && !is_plain_constant(trace_, input.value)) return false;

        const TracedOperands<> operands(trace_, instruction.inputs);
        Tensor result = instruction.is_view
                            ? view(operands.listed()[0], at(y).shape, at(y).strides, instruction.view_offset)
                            : uninitialized(at(y).shape, at(y).dtype);
        const CallSite site(instruction.call);
        if (!instruction.is_view)
            evaluate({*instruction.primitive, instruction.attributes(), operands.listed(), &result, instruction.name});
        trace_.values[y] = {std::move(result), Value::Source::Constant};
        facts_[y].is_uniform = instruction.is_view
                                   ? facts_[instruction.inputs[0].value].is_uniform && at(y).shape.numel() > 0
                                   : is_uniform_constant(trace_, y);
        merge_constant(y);
        return true;
    }

    /// For an input that may have any strides: the trace then need not keep a large tensor of zeros.
    void shrink_constant(Use& use) {
        const Body& x = at(use.value);
        if (!facts_[use.value].is_uniform || !x.contiguous || x.shape.numel() <= small_count) return;
        use.value = add_uniform_constant(trace_, Shape(x.shape), uniform_element(trace_[use.value]), x.dtype);
        add_facts(use.value);
    }

    // Views.

    /// The value that shows these elements of `root`. If there is none yet, it is `id`.
    ValueId view_of_root(ValueId root, const Spec& layout, ValueId id) {
        memo_.add(OfView);
        memo_.add(root);
        memo_.add(static_cast<std::uint64_t>(layout.offset));
        memo_.add(layout.shape);
        for (int axis = 0; axis < layout.shape.rank(); ++axis)
            if (layout.shape[axis] > 1) memo_.add(static_cast<std::uint64_t>(layout.strides[axis]));
        return memo_.find_or_keep(id);
    }

    /// Whether an earlier value shows the same elements. If none does, a view of a view becomes one of the root.
    bool is_known_view(Instruction& instruction) {
        const ValueId x = instruction.inputs[0].value, y = instruction.outputs[0], root = facts_[x].root;
        if (at(y).shape.numel() == 0) return false;
        const Index offset = facts_[x].offset + instruction.view_offset;
        facts_[y].root = root;
        facts_[y].offset = offset;
        if (instruction.is<BroadcastTo>()) facts_[y].narrowest = facts_[x].narrowest;
        const bool is_root = offset == 0 && have_same_layout(at(y), at(root));
        const ValueId same = is_root ? root : view_of_root(root, {trace_[y], at(y).shape, at(y).strides, offset}, y);
        if (same != y && can_stand_for(y, same)) return true;
        if (x == root) return false;
        const StridedView::Attributes layout{at(y).shape, at(y).strides, offset};
        instruction.primitive = &primitive_of<StridedView, Tensor>();
        instruction.name = StridedView::name;
        instruction.set_attributes({&layout, sizeof layout});
        instruction.inputs = {Use{root}};
        instruction.view_offset = offset;
        return false;
    }

    /// A slice of a concatenation that is one of its pieces needs no concatenation.
    void note_pieces(const Instruction& join) {
        const ValueId whole = join.outputs[0];
        Index start = 0;
        for (std::size_t i = 0; i < join.inputs.size(); ++i) {
            const Part part = join.attributes_as<Join::Attributes>().part(static_cast<int>(i), start);
            const ValueId piece = join.inputs[i].value;
            if (at(piece).dtype != DType::Bool) view_of_root(whole, part.spec_in(trace_[whole]), piece);
            start += part.count;
        }
    }

    // Elementwise operations.

    /// The types in which an elementwise instruction works, if its inputs still give the shape of its output.
    bool find_types(const Instruction& instruction, MapTypes& types) const {
        const TracedOperands<> operands(trace_, instruction.inputs);
        const Application a{*instruction.primitive, {}, operands.listed(), nullptr};
        if (std::none_of(a.inputs.begin(), a.inputs.end(), [](const Operand& x) { return x.tensor; })) return false;
        Spec output;
        infer_map(a, &output);
        types = map_types(a);
        const Tensor& y = trace_[instruction.outputs[0]];
        return output.shape == shape_of(y) && device_of_inputs(a.inputs) == device_of(y);
    }

    /// An operand that was broadcast gives way to its source, and a uniform constant to a number, unless that changes
    /// the types in which the operation works.
    void simplify_operands(Instruction& instruction) {
        MapTypes before{}, after{};
        for (Use& input : instruction.inputs) {
            const auto try_use = [&](const Use& simpler) {
                if (!find_types(instruction, before) || before.numbers != before.compute) return;
                const Use original = std::exchange(input, simpler);
                if (!find_types(instruction, after) || after.compute != before.compute ||
                    after.result != before.result || after.numbers != before.numbers)
                    input = original;
            };
            if (input.is_number) continue;
            if (facts_[input.value].narrowest != input.value) try_use({facts_[input.value].narrowest});
            if (facts_[input.value].is_uniform) try_use(number_use(uniform_element(trace_[input.value])));
        }
        if (instruction.is_op<op::Pow>() && is_number(instruction, 1, 2) && !instruction.inputs[0].is_number &&
            at(instruction.inputs[0].value).dtype == at(instruction.outputs[0]).dtype &&
            instruction.inputs[1].is_number) {
            instruction.primitive = &map_op<op::Mul>(); // which is how `pow` computes it
            instruction.inputs[1] = instruction.inputs[0];
        }
    }

    /// Whether an operand of an instruction that gives floats has this number in all its elements.
    bool is_number(const Instruction& instruction, std::size_t i, double number) const {
        const Use& input = instruction.inputs[i];
        if (!is_float(at(instruction.outputs[0]).dtype)) return false;
        if (input.is_number) return bits_of_number(input.number.as<double>()) == bits_of_number(number);
        return facts_[input.value].is_uniform &&
               bits_of_number(uniform_element(trace_[input.value])) == bits_of_number(number);
    }

    /// An input whose elements the instruction only copies, if its dtype is the output's.
    ValueId unchanged_input(const Instruction& x) const {
        if (x.is_op<op::Mul>() && is_number(x, 0, 1)) return x.inputs[1].value;
        if ((x.is_op<op::Mul>() || x.is_op<op::Div>() || x.is_op<op::Pow>()) && is_number(x, 1, 1))
            return x.inputs[0].value;
        if (x.is_op<op::Sub>() && is_number(x, 1, 0)) return x.inputs[0].value;
        if (x.is_op<op::Neg>()) return facts_[x.inputs[0].value].negated;
        // A copy of a Bool turns any byte but 0 into 1, and one of a strided tensor may be there to read it only once.
        if (!x.is<Copy>() || at(x.outputs[0]).dtype == DType::Bool) return no_value;
        const ValueId source = x.inputs[0].value;
        return at(facts_[source].narrowest).contiguous ? source : no_value;
    }

    // Repeats.

    bool is_repeated(const Instruction& instruction) {
        memo_.add(OfInstruction);
        memo_.add(instruction.primitive->id);
        memo_.add(instruction.attributes());
        for (const Use& input : instruction.inputs) {
            memo_.add(input.value);
            if (input.value != no_value) continue;
            const bool is_real = is_float(input.number.dtype());
            memo_.add(static_cast<std::uint64_t>(input.number.dtype()));
            memo_.add(is_real ? bits_of_number(input.number.as<double>())
                              : static_cast<std::uint64_t>(input.number.as<Index>()));
        }
        const std::size_t position = memo_.find_or_keep(trace_.instructions.size());
        if (position == trace_.instructions.size()) {
            if (instruction.is_op<op::Neg>()) facts_[instruction.outputs[0]].negated = instruction.inputs[0].value;
            return false;
        }
        for (std::size_t i = 0; i < instruction.outputs.size(); ++i)
            if (instruction.outputs[i] != no_value)
                facts_[instruction.outputs[i]].replacement = trace_.instructions[position].outputs[i];
        return true;
    }

    Trace& trace_;
    Memo<> memo_;
    List<Facts> facts_;
};

NABLA_LAZY void simplify(Trace& trace) {
    TrivialSums<>(trace).rewrite();
    Simplifier<>(trace).run();
    drop_unused(trace);
}

} // namespace nabla::detail
