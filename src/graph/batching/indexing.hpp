// Batching rules for gathering and scattering.
//
// Where all samples read one table, their indices are joined into one long list. If the table were broadcast, its
// gradient would first be formed for each sample.
#pragma once

#include "../../ops/regions.hpp"
#include "arrays.hpp"

namespace nabla::detail {

NABLA_LAZY NABLA_NOINLINE void lift_indices_only(Lifted& op, int axis) {
    op[1] = fold_into(op[1], axis);
    op.apply();
    op.unfold(0, axis);
}

NABLA_LAZY void lift_gather(Lifted& op) {
    if (op.has_batch(0)) lift_along_axis<Gather>(op);
    else lift_indices_only(op, op.attributes<Gather>().axis);
}

/// For `Pick`, `Put` and `AddToRegion`, whose last input is the positions. The region gets the whole of a new first
/// axis.
NABLA_LAZY void lift_region(Lifted& op) {
    Region region = op.attributes<Pick>();
    const int positions = op.count() - 1;
    if (op.instruction.is<Pick>() && !op.has_batch(0)) return lift_indices_only(op, static_cast<int>(region.first));
    if (region.extents.rank() == max_rank) return;
    const int rank = region.shape_for(op.is_tensor(positions) ? op.sample(positions) : Tensor()).rank();
    op.expand(0);
    if (op.instruction.is<Put>()) op.line_up(1, rank);
    else if (op.instruction.is<AddToRegion>()) op.expand(1);
    if (op.is_tensor(positions) && !op.has_batch(positions)) op[positions] = op[positions].unsqueeze(0);

    Axes axes(0);
    for (const Index axis : region.axes) axes.push_back(axis + 1);
    region.axes = axes;
    region.starts = region.starts.inserted(0, 0);
    region.steps = region.steps.inserted(0, 1);
    region.extents = region.extents.inserted(0, op.size);
    ++region.first;
    op.apply_with(region);
}

} // namespace nabla::detail
