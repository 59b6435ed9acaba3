// Batching rules for elementwise operations, views, reductions and what else works along axes.
#pragma once

#include "../../ops/joining.hpp"
#include "../../ops/sorting.hpp"
#include "../../ops/spread.hpp"
#include "lifted.hpp"

namespace nabla::detail {

/// The dtypes that an elementwise operation works in: for one sample, or for its operands as they now are.
NABLA_LAZY NABLA_NOINLINE MapTypes types_of_map(Lifted& op, bool is_for_sample) {
    const Typing typing = static_cast<const MapOp*>(op.instruction.primitive)->typing;
    Promotion promotion;
    for (int i = typing == Typing::Selection ? 1 : 0; i < op.count(); ++i) {
        if (!op.is_tensor(i)) promotion.add_number(op.instruction.inputs[to_size(i)].number);
        else promotion.add_tensor(body(op[i]).dtype, op.rank(i) > 0 || (op.has_batch(i) && !is_for_sample));
    }
    return promotion.types(typing);
}

/// A sample of rank 0 has less of a say in the dtype than a tensor with axes, but its batch has an axis. Where that
/// makes a difference, such operands are converted as the kernel would have, and the result afterwards.
NABLA_LAZY void lift_map(Lifted& op) {
    const int rank = shape_of(op.result()).rank();
    bool gains_axis = false;
    for (int i = 0; i < op.count(); ++i) gains_axis |= op.has_batch(i) && op.rank(i) == 0;
    if (gains_axis) {
        const MapTypes wanted = types_of_map(op, true), found = types_of_map(op, false);
        const bool has_mask = static_cast<const MapOp*>(op.instruction.primitive)->typing == Typing::Selection;
        if (wanted.compute != found.compute || wanted.result != found.result)
            for (int i = has_mask ? 1 : 0; i < op.count(); ++i)
                if (op.is_tensor(i) && op.rank(i) == 0) op[i] = op[i].dtype(wanted.compute);
    }
    for (int i = 0; i < op.count(); ++i) op.line_up(i, rank);
    op.apply();
    if (gains_axis) op.output() = op.output().dtype(body(op.result()).dtype);
}

/// For a primitive whose attributes name an `axis`. Along that, a sample of rank 0 mostly counts as one of shape (1).
template <class P>
void lift_along_axis(Lifted& op, int least_rank = 1) {
    typename P::Attributes a = op.attributes<P>();
    a.axis = static_cast<decltype(a.axis)>(behind_batch(a.axis));
    op.expand_all(least_rank);
    op.apply_with(a);
}

NABLA_LAZY void lift_transpose(Lifted& op) {
    const Transpose::Attributes a = op.attributes<Transpose>();
    op.expand_all(1);
    op.apply_with(Transpose::Attributes{behind_batch(a.first), behind_batch(a.second)});
}

NABLA_LAZY void lift_permute(Lifted& op) {
    Axes order(0);
    for (const Index axis : op.attributes<Permute>()) order.push_back(behind_batch(axis));
    op.apply_with(order);
}

NABLA_LAZY void lift_broadcast(Lifted& op) {
    op.line_up(0, shape_of(op.result()).rank());
    op.apply_with(batch_of(shape_of(op.result()), op.size));
}

NABLA_LAZY void lift_embed(Lifted& op) {
    if (!op.only_has_batch(0)) return;
    Embed::Attributes a = op.attributes<Embed>();
    a.part.axis = behind_batch(a.part.axis);
    a.shape = batch_of(a.shape, op.size);
    op.apply_with(a);
}

NABLA_LAZY void lift_join(Lifted& op) {
    List<Index> words = op.instruction.attribute_words; // the axis, whether it stacks, and the extents
    const bool stacks = words[1] != 0;
    words[0] = behind_batch(words[0]);
    op.expand_all(stacks ? 0 : 1);
    for (int i = 0; i < op.count() && !stacks; ++i) words[to_size(i + 2)] = shape_of(op[i])[words[0]];
    op.apply({words.begin(), words.size() * sizeof(Index)});
}

/// The axes of a reduction count from the last, so only "all of them" must be spelled out. The reduced axes are kept
/// for the inputs in `reduced_inputs`, a bit for each, which have the shape of a result.
NABLA_LAZY NABLA_NOINLINE ReducedAxes lifted_axes(Lifted& op, ReducedAxes axes, unsigned reduced_inputs) {
    const int rank = op.rank(0);
    const Shape kept = Reduction(op.shape(0), axes.keeping()).output();
    for (int i = 0; i < op.count(); ++i)
        if ((reduced_inputs >> i & 1U) != 0) op.reshape(i, kept);
    op.expand_all(1);
    axes.bits = rank == 0 ? 1 : axes.bits & ((1U << rank) - 1);
    return reduced_inputs != 0 || axes.form == ReducedAxes::Form::Single ? axes.keeping() : axes;
}

NABLA_LAZY void lift_reduction(Lifted& op, unsigned reduced_inputs = 0) {
    op.apply_with(lifted_axes(op, op.attributes<SumOver>(), reduced_inputs));
}

NABLA_LAZY void lift_spread(Lifted& op, bool is_backward) {
    SpreadForm form = op.attributes<SpreadOver>();
    form.axes = lifted_axes(op, form.axes, is_backward ? 0b110 : 0);
    if (is_backward) op.pack(1);
    op.apply_with(form);
}

/// For a primitive that takes a matrix, and works on each row.
NABLA_LAZY void lift_rows(Lifted& op) {
    op[0] = fold_into(op[0], 0);
    op.apply();
}

/// For a primitive whose other inputs are broadcast to the first, but for its last `own_axes`.
NABLA_LAZY void lift_with_first(Lifted& op, int own_axes) {
    op.expand(0);
    for (int i = 1; i < op.count(); ++i) op.line_up(i, op.rank(0) - own_axes);
    op.apply();
}

NABLA_LAZY void lift_search(Lifted& op) {
    const int last = op.rank(0) - 1;
    if (op.has_batch(0)) {
        if (last == 0) op.reshape(1, op.shape(1).numel());
        op.expand(1);
    } else if (last > 0) {
        op[1] = fold_into(op[1], last);
    }
    op.apply();
    if (!op.has_batch(0) && last > 0) op.unfold(0, last);
}

} // namespace nabla::detail
