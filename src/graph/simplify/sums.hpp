// Sums that add next to nothing: over axes of extent 1, and of the gradients of slices to a tensor of zeros.
//
// The rule of a slice adds its gradient to a part of a total, which starts as zeros. For `x.chunk(2)` that is
//
//     add_to_part(add_to_part(zeros, a), b)        and it becomes        concat(a + 0, b + 0)
//
// The `+ 0` stays because such a sum turns -0 into 0. It costs nothing once it is fused into the step that makes `a`.
#pragma once

#include "../../ops/joining.hpp"
#include "../../ops/sums.hpp"
#include "facts.hpp"

namespace nabla::detail {

template <class = void>
class TrivialSums {
public:
    explicit TrivialSums(Trace& trace)
        : trace_(trace), uses_(use_counts(trace)), old_(std::move(trace.instructions)),
          maker_(repeated(trace.values.size(), no_value)), reshaped_(maker_),
          is_carried_on_(repeated(trace.values.size(), false)), additions_(repeated<Addition>(old_.size(), {})) {}

    void rewrite() {
        for (std::size_t position = 0; position < old_.size(); ++position) {
            if (const Instruction& x = old_[position]; x.is<Reshape>() && !x.is_view && uses_[x.outputs[0]] == 1)
                reshaped_[x.outputs[0]] = x.inputs[0].value;
            if (!adds_to_part(old_[position])) continue;
            maker_[old_[position].outputs[0]] = position;
            const ValueId total = old_[position].inputs[0].value;
            is_carried_on_[total] = maker_[total] != no_value && uses_[total] == 1;
        }
        for (const Instruction& x : old_)
            if (adds_to_part(x) && !is_carried_on_[x.outputs[0]]) find_chain(x.outputs[0]);
        for (std::size_t position = 0; position < old_.size(); ++position) {
            const Instruction& x = old_[position];
            if (additions_[position].is_joined) write_addition(additions_[position], x);
            else if (sums_single_terms(x)) finish_as(x, plus(x.inputs[0], zero(), x));
            else trace_.instructions.push_back(x);
        }
    }

private:
    /// The instruction at `position` adds to `count` places along `axis`.
    struct Piece {
        std::size_t position;
        int axis = 0;
        Index start = 0, count = 0;
    };

    /// One of a chain, in which each adds to the total that the one before has made.
    struct Addition {
        bool is_joined = false;         ///< its chain becomes a concatenation
        std::size_t earlier = no_value; ///< the position of the one before it that adds to the same slice
        ValueId sum = no_value;         ///< of that slice, so far
        List<Piece> slices;             ///< for the last of a chain: the last piece of each slice, in their order
    };

    static Use zero() { return number_use(0.0); }

    static bool adds_to_part(const Instruction& x) {
        return x.is<AddToPart>() || (x.is<AddToRegion>() && x.inputs[2].value == no_value);
    }

    bool sums_single_terms(const Instruction& instruction) const {
        if (!instruction.is<SumOver>() && !instruction.is<MeanOver>()) return false;
        const Body &x = body(trace_[instruction.inputs[0].value]), &y = body(trace_[instruction.outputs[0]]);
        return is_float(x.dtype) && x.dtype == y.dtype && x.shape.numel() == y.shape.numel() && y.shape.numel() > 0;
    }

    ValueId add_instruction(Instruction instruction, const Instruction& original) {
        instruction.call = original.call;
        trace_.instructions.push_back(std::move(instruction));
        return trace_.instructions.back().outputs[0];
    }

    ValueId plus(const Use& a, const Use& b, const Instruction& original) {
        return add_instruction(new_instruction(trace_, map_op<op::Add>(), {}, {a, b}), original);
    }

    /// For a contiguous value.
    ValueId in_shape(ValueId id, const Shape& shape, const Instruction& original) {
        if (shape_of(trace_[id]) == shape) return id;
        return add_instruction(new_view(trace_, id, {shape, contiguous_strides(shape), 0}), original);
    }

    /// Lets the value that was emitted last, or a view of it, be the output of `original`.
    void finish_as(const Instruction& original, ValueId id) {
        in_shape(id, Shape(shape_of(trace_[original.outputs[0]])), original);
        trace_.instructions.back().outputs[0] = original.outputs[0];
    }

    /// Whether the instruction at `piece.position` adds to a run of positions along one axis. It fills in which.
    bool find_slice(Piece& piece) const {
        const Instruction& instruction = old_[piece.position];
        const Tensor& whole = trace_[instruction.outputs[0]];
        const Spec part = instruction.is<AddToPart>() ? instruction.attributes_as<Part>().spec_in(whole)
                                                      : instruction.attributes_as<Region>().spec_in(whole);
        const Body &x = body(trace_[instruction.inputs[1].value]), &y = body(whole);
        if (x.dtype != y.dtype || x.shape != part.shape || x.shape.numel() == 0) return false;
        const auto moving = [](const Shape& shape, const Dims& dims) {
            Dims result;
            for (int axis = 0; axis < shape.rank(); ++axis)
                if (shape[axis] > 1) result.push_back(dims[axis]);
            return result;
        };
        for (piece.axis = 0; piece.axis < y.shape.rank(); ++piece.axis) {
            const Index extent = y.shape[piece.axis], stride = y.strides[piece.axis];
            piece.start = part.offset / stride;
            piece.count = x.shape.numel() / (y.shape.numel() / extent);
            const Shape shape = y.shape.with(piece.axis, piece.count);
            if (piece.count > 0 && part.offset % stride == 0 && piece.start + piece.count <= extent &&
                moving(shape, shape) == moving(x.shape, x.shape) &&
                moving(shape, y.strides) == moving(x.shape, part.strides))
                return true;
        }
        return false;
    }

    /// The additions that give `whole` become a concatenation, if they start from zeros and any two of their slices
    /// are the same or apart.
    void find_chain(ValueId whole) {
        List<Piece> pieces;
        ValueId total = whole;
        do {
            pieces.push_back({maker_[total]});
            if (!find_slice(pieces.back()) || pieces.back().axis != pieces[0].axis) return;
            total = old_[maker_[total]].inputs[0].value;
        } while (is_carried_on_[total]);
        if (!is_uniform_constant(trace_, total) || bits_of_number(uniform_element(trace_[total])) != 0) return;

        const auto precedes = [](const Piece& a, const Piece& b) {
            return a.start != b.start ? a.start < b.start : a.position < b.position;
        };
        std::make_heap(pieces.begin(), pieces.end(), precedes); // a fraction of the code of std::sort
        std::sort_heap(pieces.begin(), pieces.end(), precedes);
        for (std::size_t i = 1; i < pieces.size(); ++i) {
            const Piece &a = pieces[i - 1], &b = pieces[i];
            if (a.start == b.start ? a.count != b.count : a.start + a.count > b.start) return;
        }
        List<Piece>& slices = additions_[maker_[whole]].slices;
        for (const Piece& piece : pieces) {
            additions_[piece.position].is_joined = true;
            if (slices.empty() || slices.back().start != piece.start) slices.push_back(piece);
            else additions_[piece.position].earlier = std::exchange(slices.back().position, piece.position);
        }
    }

    void write_addition(Addition& addition, const Instruction& x) {
        const ValueId piece = x.inputs[1].value;
        const Use term{reshaped_[piece] == no_value ? piece : reshaped_[piece]}; // the addition makes it contiguous
        const Shape shape = shape_of(trace_[term.value]);
        const Use sum =
            addition.earlier == no_value ? zero() : Use{in_shape(additions_[addition.earlier].sum, shape, x)};
        addition.sum = plus(sum, term, x);
        if (!addition.slices.empty()) write_join(addition.slices, x);
    }

    void write_join(const List<Piece>& pieces, const Instruction& last) {
        const Tensor whole = trace_[last.outputs[0]];
        const int axis = pieces[0].axis;
        List<Index> attributes{axis, 0};
        List<Use> inputs;
        Index done = 0;
        const auto slice_shape = [&](Index count) { return shape_of(whole).with(axis, count); };
        const auto append = [&](ValueId id, Index count) {
            inputs.push_back({id});
            attributes.push_back(count);
            done += count;
        };
        const auto zeros_up_to = [&](Index end) {
            if (done < end)
                append(add_uniform_constant(trace_, slice_shape(end - done), 0, body(whole).dtype), end - done);
        };
        for (const Piece& piece : pieces) {
            zeros_up_to(piece.start);
            append(in_shape(additions_[piece.position].sum, slice_shape(piece.count), last), piece.count);
        }
        zeros_up_to(shape_of(whole)[axis]);
        const Bytes bytes{attributes.begin(), attributes.size() * sizeof(Index)};
        finish_as(last,
                  inputs.size() == 1
                      ? inputs[0].value
                      : add_instruction(new_instruction(trace_, primitive_of<Join, Tensor>(), bytes, inputs), last));
    }

    Trace& trace_;
    const List<std::size_t> uses_;
    const List<Instruction> old_;
    List<std::size_t> maker_;  ///< of a total: the position of the addition that makes it
    List<ValueId> reshaped_;   ///< of a reshape that copies: its input
    List<bool> is_carried_on_; ///< it is a total that only the next addition reads
    List<Addition> additions_; ///< one for each instruction
};

} // namespace nabla::detail
