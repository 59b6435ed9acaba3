// The pass that takes a large batch through a stretch of steps in a few parts, one after another. A wide intermediate
// value, such as the hidden layer of a transformer block, then never exists for the whole batch.
//
//     h = relu(linear(x, a))                 y0 = linear(relu(linear(first half of x, a)), b)
//     y = linear(h, b)           becomes     y1 = linear(relu(linear(second half of x, a)), b)
//                                            y = concat(y0, y1)
//
// The batch is whichever axis all these steps treat position by position.
#pragma once

#include "../nn/attention.hpp"
#include "../nn/linear.hpp"
#include "../nn/normalization.hpp"
#include "../ops/convolution.hpp"
#include "../ops/joining.hpp"
#include "../ops/pooling.hpp"
#include "../ops/softmax.hpp"
#include "simplify/facts.hpp"

namespace nabla::detail {

/// It follows `simplify`, after which no view shows another view.
template <class = void>
class BatchCutter {
public:
    /// A smaller part of the widest value would be too little work to share among threads.
    static constexpr Index least_part_bytes = Index{512} * 1024;

    explicit BatchCutter(Trace& trace)
        : trace_(trace), is_steady_(steady_values(trace)), last_use_(last_uses(trace, true)),
          cuts_(repeated<Cut>(trace.values.size(), {})), old_(std::move(trace.instructions)) {
        for (ValueId id = 0; id < cuts_.size(); ++id) base_.push_back(id);
        for (const Instruction& x : old_)
            if (x.is_view) base_[x.outputs[0]] = base_[x.inputs[0].value];
    }

    void run() {
        for (std::size_t begin = 0; begin < old_.size();) {
            Stretch best{begin, begin, 0, 0};
            std::size_t tried = begin + 1;
            for (const Index parts : {4, 3, 2}) {
                for (const int axis : {0, 1}) {
                    Stretch stretch{begin, old_.size(), axis, parts};
                    tried = std::max(tried, mark(stretch));
                    if (stretch.end > best.end) best = stretch;
                }
            }
            if (best.end > begin) cut(best);
            else std::for_each(old_.begin() + begin, old_.begin() + tried, [&](Instruction& x) { add(std::move(x)); });
            begin = best.end > begin ? best.end : tried;
        }
    }

private:
    static constexpr int no_cut = -1;

    struct Stretch {
        std::size_t begin, end;
        int axis; ///< of the first instruction's output
        Index parts;
    };

    /// What becomes of a value in the stretch at hand.
    struct Cut {
        int axis = no_cut;
        bool is_inner = false; ///< the stretch makes it, so it exists only in parts
        Index live_bytes = 0;
        ValueId parts[4] = {};
    };

    const Body& at(ValueId id) const { return body(trace_[id]); }
    bool is_inner(ValueId id) const { return id != no_value && cuts_[id].is_inner; }
    void add(Instruction x) { trace_.instructions.push_back(std::move(x)); }

    /// Whether each position along this axis of the output depends only on the same position of the inputs.
    bool keeps_apart(const Instruction& x, int axis) const {
        const Shape& y = at(x.outputs[0]).shape;
        if (x.primitive->is_elementwise) return true;
        const auto input = [&](std::size_t i) -> const Shape& { return at(x.inputs[i].value).shape; };
        switch (x.primitive->id) {
        case primitive_id<Copy>: return true;
        case primitive_id<Reshape>:
            return axis < input(0).rank() && std::equal(y.begin(), y.begin() + axis + 1, input(0).begin());
        case primitive_id<FullyConnected>: return axis < y.rank() - 1;
        case primitive_id<Matmul>: return axis < y.rank() - 1 && input(0).rank() > 1 && input(1).rank() > 1;
        case primitive_id<Softmax>: return axis != resolve_axis(x.attributes_as<SoftmaxAttributes>().axis, y.rank());
        case primitive_id<LayerNormForward>: return axis < x.attributes_as<NormSettings>().first_axis;
        case primitive_id<BatchNormForward>: return axis == 0 && x.attributes_as<NormSettings>().is_frozen();
        case primitive_id<Attention>:
        case primitive_id<MaxPool>:
        case primitive_id<AveragePool>: return axis < y.rank() - 2;
        case primitive_id<ConvForward>:
            return axis == 0 && y[0] == x.attributes_as<ConvAttributes>().geometry.batch && input(0)[0] == y[0];
        default: return false;
        }
    }

    /// Where input `i` is cut if the output is cut along `axis`. A weight is not, nor is what broadcasts there.
    int input_axis(const Instruction& x, std::size_t i, int axis) const {
        if (x.inputs[i].value == no_value) return no_cut;
        const Shape &input = at(x.inputs[i].value).shape, &y = at(x.outputs[0]).shape;
        if (!x.primitive->is_elementwise && !x.is<Attention>() && !x.is<Matmul>()) return i == 0 ? axis : no_cut;
        if (x.is<Matmul>() && i == 1 && axis == y.rank() - 2) return no_cut;
        const int own = axis - y.rank() + input.rank();
        return own >= 0 && input[own] > 1 ? own : no_cut;
    }

    /// The elements of a value along the axis of its cut and all later axes. Each part gets an equal share of each
    /// span.
    Index span_of(ValueId id) const { return at(id).shape[cuts_[id].axis] * at(id).strides[cuts_[id].axis]; }

    /// A view can be cut along an axis that goes through a span of its base. Each other axis must step over whole
    /// spans, or stay within one step of that axis.
    bool can_cut_view(const Instruction& x, int axis) const {
        const ValueId base = x.inputs[0].value;
        if (!is_inner(base) || base != base_[base] || !is_plain_view(x)) return false;
        const Body& y = at(x.outputs[0]);
        const Index span = span_of(base);
        Index reach = x.view_offset % span;
        for (int other = 0; other < y.shape.rank(); ++other)
            if (other != axis && y.strides[other] % span != 0)
                reach += (y.shape[other] - 1) * (y.strides[other] > 0 ? y.strides[other] : span);
        return y.shape[axis] * y.strides[axis] == span && reach < y.strides[axis];
    }

    bool can_cut(std::size_t position, int axis, const Stretch& stretch) const {
        const Instruction& x = old_[position];
        const ValueId y = x.outputs[0];
        if (y == no_value || is_steady_[y] || !device_of(trace_[y]).is_cpu() || axis >= at(y).shape.rank() ||
            at(y).shape.numel() == 0 || at(y).shape[axis] % stretch.parts != 0)
            return false;
        if (x.is_view) return can_cut_view(x, axis);
        for (std::size_t i = 1; i < x.outputs.size(); ++i)
            if (x.outputs[i] != no_value && last_use_[x.outputs[i]] > position) return false;
        if (!keeps_apart(x, axis)) return false;

        bool continues = position == stretch.begin && axis == stretch.axis;
        Index in_parts = at(y).shape.numel(), whole = 0;
        for (std::size_t i = 0; i < x.inputs.size(); ++i) {
            const ValueId id = x.inputs[i].value;
            if (id == no_value) continue;
            const int own = input_axis(x, i, axis), known = cuts_[id].axis;
            if (known != no_cut && known != own) return false;
            continues |= known != no_cut;
            (own == no_cut ? whole : in_parts) += at(id).shape.numel();
        }
        // Each part reads all the weights again, which must not become most of its work.
        return continues && whole <= in_parts / stretch.parts;
    }

    /// Notes the cuts as far as they go, and returns how far that is. It ends the stretch at the last place where
    /// cutting pays: what is whole at its two ends is small beside the widest value within.
    std::size_t mark(Stretch& stretch) {
        for (; !marked_.empty(); marked_.pop_back()) cuts_[marked_.back()] = {};
        const std::size_t limit = std::exchange(stretch.end, stretch.begin);
        Index at_ends = 0, widest = 0;
        for (std::size_t position = stretch.begin; position < limit; ++position) {
            const Instruction& x = old_[position];
            int axis = 0;
            while (axis < max_rank && !can_cut(position, axis, stretch)) ++axis;
            if (axis == max_rank) {
                // Views of other values, and work on weights, can go first.
                const bool is_aside =
                    x.is_view ? !is_inner(x.inputs[0].value) : x.outputs[0] != no_value && is_steady_[x.outputs[0]];
                if (!is_aside || position == stretch.begin) return position;
                continue;
            }
            for (std::size_t i = 0; i < x.inputs.size() && !x.is_view; ++i) {
                const ValueId id = x.inputs[i].value;
                if (input_axis(x, i, axis) == no_cut) continue;
                if (cuts_[id].axis == no_cut) {
                    note(id, {input_axis(x, i, axis)});
                    const bool is_made = trace_.values[base_[id]].source == Value::Source::Instruction;
                    at_ends += is_made && !is_steady_[id] ? byte_count_of(trace_[base_[id]]) : 0;
                }
                // What only elementwise steps read will be fused away.
                if (!x.primitive->is_elementwise && !x.is<Copy>())
                    widest = std::max(widest, cuts_[base_[id]].live_bytes);
                if (last_use_[base_[id]] == position) at_ends -= std::exchange(cuts_[base_[id]].live_bytes, 0);
            }
            const Index bytes = x.is_view ? 0 : byte_count_of(trace_[x.outputs[0]]);
            note(x.outputs[0], {axis, true, bytes});
            at_ends += bytes;
            if (widest >= stretch.parts * least_part_bytes && 2 * at_ends <= widest) stretch.end = position + 1;
        }
        return limit;
    }

    void note(ValueId id, const Cut& how) {
        cuts_[id] = how;
        marked_.push_back(id);
    }

    /// Every inner value is put together again, and `drop_unused` then keeps those that something reads.
    void cut(Stretch stretch) {
        mark(stretch);
        const Instruction *const first = old_.begin() + stretch.begin, *const last = old_.begin() + stretch.end;
        for (const Instruction* x = first; x != last; ++x)
            if (!is_inner(x->outputs[0])) add(*x);
        for (Index part = 0; part < stretch.parts; ++part)
            for (const Instruction* x = first; x != last; ++x)
                if (is_inner(x->outputs[0])) add_part(*x, part, stretch.parts);
        for (const Instruction* x = first; x != last; ++x)
            if (is_inner(x->outputs[0])) add(x->is_view ? *x : joined(*x, stretch.parts));
    }

    Shape shape_of_part(ValueId id, Index parts) const {
        return at(id).shape.with(cuts_[id].axis, at(id).shape[cuts_[id].axis] / parts);
    }

    void add_part(const Instruction& x, Index part, Index parts) {
        const ValueId y = x.outputs[0];
        Instruction piece = x.is_view ? view_of_part(x, part, parts) : step_on_part(x, part, parts);
        piece.name = x.name;
        piece.call = x.call;
        piece.fused = x.fused;
        cuts_[y].parts[part] = piece.outputs[0];
        add(std::move(piece));
    }

    Instruction view_of_part(const Instruction& x, Index part, Index parts) {
        const ValueId base = x.inputs[0].value, y = x.outputs[0];
        const Index span = span_of(base);
        const auto shrunk = [&](Index distance) { return distance / span * (span / parts) + distance % span; };
        Strides strides;
        for (const Index stride : at(y).strides) strides.push_back(shrunk(stride));
        return new_view(trace_, cuts_[base].parts[part], {shape_of_part(y, parts), strides, shrunk(x.view_offset)});
    }

    Instruction step_on_part(Instruction x, Index part, Index parts) {
        List<Use> inputs = x.inputs;
        for (std::size_t i = 0; i < inputs.size(); ++i) {
            const ValueId id = inputs[i].value;
            if (input_axis(x, i, cuts_[x.outputs[0]].axis) == no_cut) continue;
            if (!is_inner(id)) {
                add(new_view(trace_, id, {shape_of_part(id, parts), at(id).strides, part * span_of(id) / parts}));
                cuts_[id].parts[part] = trace_.instructions.back().outputs[0];
            }
            inputs[i].value = cuts_[id].parts[part];
        }
        const Shape shape = shape_of_part(x.outputs[0], parts);
        if (x.is<Reshape>()) {
            const Dims extents = shape;
            x.set_attributes({&extents, sizeof extents});
        } else if (x.is<ConvForward>()) {
            ConvAttributes a{x.attributes_as<ConvAttributes>().geometry, shape};
            a.geometry.batch /= parts;
            x.set_attributes({&a, sizeof a});
        } else if (x.is<MaxPool>() || x.is<AveragePool>()) {
            Pooling pooling = x.attributes_as<Pooling>();
            pooling.planes /= parts;
            x.set_attributes({&pooling, sizeof pooling});
        }
        return new_instruction(trace_, *x.primitive, x.attributes(), std::move(inputs));
    }

    Instruction joined(const Instruction& x, Index parts) const {
        const ValueId y = x.outputs[0];
        const Index extent = at(y).shape[cuts_[y].axis] / parts;
        const Index attributes[] = {cuts_[y].axis, 0, extent, extent, extent, extent}; // see Join::Attributes
        Instruction join{&primitive_of<Join, Tensor>(), Join::name, x.call, {}, {y}};
        join.set_attributes({attributes, to_size(2 + parts) * sizeof(Index)});
        for (Index part = 0; part < parts; ++part) join.inputs.push_back({cuts_[y].parts[part]});
        return join;
    }

    Trace& trace_;
    List<bool> is_steady_;
    List<std::size_t> last_use_;
    List<Cut> cuts_;
    List<Instruction> old_;
    List<ValueId> base_;   ///< for a view, the value that it shows; for any other value, itself
    List<ValueId> marked_; ///< those that have a cut
};

NABLA_LAZY void cut_batches(Trace& trace) {
    // A microcontroller has no such batches.
    if constexpr (!is_compact) {
        const auto is_wide = [](const Value& value) {
            return value.source == Value::Source::Instruction && value.tensor.defined() &&
                   byte_count_of(value.tensor) >= 2 * BatchCutter<>::least_part_bytes;
        };
        if (std::none_of(trace.values.begin(), trace.values.end(), is_wide)) return;
        BatchCutter<>(trace).run();
        drop_unused(trace);
    }
}

} // namespace nabla::detail
