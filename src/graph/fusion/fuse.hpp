// The pass that replaces elementwise instructions by chains, which keep their intermediate values in registers or in
// the first-level cache. A chain may end in a sum or a mean, whose terms then never exist all at once.
#pragma once

#include "chain_writer.hpp"
#include "fused_step.hpp"
#include "groups.hpp"

namespace nabla::detail {

/// Drops axes of extent 1, and merges neighbours where all arrays allow it and both or neither are summed over.
NABLA_LAZY void find_loops(FusedLoops& loops, const Shape& shape, const List<Strides>& strides, unsigned summed_axes) {
    int axes[max_rank] = {}; // the innermost of each loop
    for (int axis = shape.rank() - 1; axis >= 0; --axis, summed_axes /= 2) {
        if (shape[axis] == 1) continue;
        const Index last = loops.rank - 1;
        bool merges = last >= 0 && loops.sums_over(last) == (summed_axes % 2 != 0);
        for (const Strides& steps : strides) merges = merges && steps[axis] == steps[axes[last]] * loops.extents[last];
        if (!merges) {
            axes[loops.rank] = axis;
            loops.summed |= Index{summed_axes % 2} << loops.rank;
            loops.extents[loops.rank++] = 1;
        }
        loops.extents[loops.rank - 1] *= shape[axis];
    }
    const Index found = loops.rank;
    while (loops.rank < 2) loops.extents[loops.rank++] = 1;
    for (int i = 0; i < loops.chain.arrays(); ++i)
        for (Index loop = 0; loop < found; ++loop) loops.strides_of(i)[loop] = strides[to_size(i)][axes[loop]];
    loops.elements = shape.numel();
}

/// Where long rows or whole tiles go into one sum each, the accumulator can add up its own vectors, and need not store
/// them.
NABLA_LAZY void fold_if_possible(FusedLoops& loops) {
    Chain& chain = loops.chain;
    const bool is_long = loops.sums_over(1) || loops.extents[1] == 1 || loops.extents[0] > 128;
    loops.folds = loops.sums_over(0) && is_long && has_accumulator(chain.dtypes[chain.inputs]);
    if (!loops.folds) return;
    ChainStep* const add = chain.steps + chain.step_count-- - 3; // a store and an End follow it
    add[0] = add[1];
    add[0].code = ChainStep::Code::Total;
    add[1] = add[2];
}

NABLA_LAZY void cut_into_strips(FusedLoops& loops) {
    const Chain& chain = loops.chain;
    const Index columns = loops.extents[0], rows = loops.extents[1];
    Tile arrays[Chain::max_arrays];
    int repeated_rows = 0;
    for (int i = 0; i < chain.arrays(); ++i) {
        arrays[i] = {nullptr, loops.strides_of(i)[1], columns == 1 && i >= chain.inputs ? 1 : loops.strides_of(i)[0]};
        loops.strides_of(i)[0] = arrays[i].column_stride;
        repeated_rows += arrays[i].row_stride == 0 && arrays[i].column_stride != 0;
    }
    Index most = 8192;
    if (loops.summed && !loops.folds) most = std::min(row_block, total_bytes / size_of(chain.dtypes[chain.inputs]));
    // Without vectors, the kernel takes all rows of a tile into one running total.
    if (loops.summed && !loops.sums_over(0) && !has_accumulator(chain.dtypes[chain.inputs]))
        most = std::min(most, column_block * columns);
    // The accumulator's running total is as short as those in reduce.hpp, and there is room for a total of each row.
    if (loops.folds) most = std::min(32 * accumulator_size(chain.dtypes[chain.inputs]), total_bytes / 8 * columns);
    const ChainTiling tiling = loops.tiling = tiling_for(chain, arrays, rows, columns, most);

    // Going down keeps the pieces of repeated rows in the cache, but each row is a stream for the prefetcher to follow.
    if (!loops.summed) loops.goes_down = repeated_rows > 0 && rows <= 16;
    else loops.goes_down = loops.sums_over(1) && (!loops.sums_over(0) || tiling.columns == columns);
    const Index across = divide_up(columns, tiling.columns), down = divide_up(rows, tiling.rows);
    loops.lines = loops.goes_down ? across : down;
    loops.line_length = loops.goes_down ? down : across;
    // Running totals are no longer than those of the kernels in reduce.hpp.
    const Index longest = loops.sums_over(0) ? std::min<Index>(work_per_task / (tiling.rows * tiling.columns), 32) : 16;
    loops.strip_length = loops.summed ? std::min(loops.line_length, longest) : 1;
    loops.strips = divide_up(loops.line_length, loops.strip_length);
    loops.all_strips = loops.elements / (rows * columns) * loops.lines * loops.strips;
    const bool has_one_total = loops.folds && (rows == 1 || (tiling.joins && loops.sums_over(1)));
    loops.is_one_tile =
        tiling.rows * tiling.columns == loops.elements && !tiling.buffered && (!loops.summed || has_one_total);
    // In a large array, short tasks would keep interrupting the prefetcher. So there the cost is understated.
    const Index cost = std::clamp<Index>(16 * work_per_task / loops.elements, 1, std::max<int>(chain.cost, 1));
    loops.strip_work = loops.elements / loops.all_strips * cost;
}

/// Two operations save only one pass over their result. While that is in the cache, the pass costs less than what a
/// chain must do for a column that is broadcast over short rows: write it out, or call its kernels anew for each row.
NABLA_LAZY bool is_too_little_saved(const FusedLoops& loops) {
    const Index columns = loops.extents[0], bytes = loops.elements * loops.chain.element_size;
    if (columns < 8 || columns >= 1024 || bytes < (32 << 10) || bytes > (1 << 20)) return false;
    if (loops.chain.stays_in_registers() && !loops.tiling.joins) return false;
    bool has_whole = false, has_column = false;
    for (int i = 0; i < loops.chain.inputs; ++i)
        if (loops.strides_of(i)[1] != 0) (loops.strides_of(i)[0] != 0 ? has_whole : has_column) = true;
    return has_whole && has_column;
}

/// One instruction for `count` members of a group, or none if they are too much for one. The only sum among them is
/// `sum`, which may be null. Any other is passed over.
NABLA_LAZY std::optional<Instruction> fused_instruction(const Trace& trace, const List<std::size_t>& uses,
                                                        const std::size_t* members, std::size_t count,
                                                        const Instruction* sum) {
    ChainWriter<> writer(trace, uses);
    Shape shape;
    for (std::size_t i = 0; i < count; ++i) {
        const Instruction& member = trace.instructions[members[i]];
        if (is_sum(member)) continue;
        writer.add(member);
        if (shape_of(trace[member.outputs[0]]).rank() >= shape.rank()) shape = shape_of(trace[member.outputs[0]]);
    }
    if (sum) writer.add_to_total(sum->inputs[0].value), writer.names.push_back(sum->name);
    if (!writer.finish()) return {};

    Instruction fused{sum ? &fused_primitive<true>() : &fused_primitive<false>(), "fused",
                      trace.instructions[members[0]].call};
    List<Strides> strides;
    for (const ValueId input : writer.inputs) {
        const Body* const x = input == no_value ? nullptr : &body(trace[input]);
        strides.push_back(x ? broadcast_strides(x->shape, x->strides, shape) : broadcast_strides({}, {}, shape));
        if (x) fused.inputs.push_back({input});
    }
    for (const ValueId output : writer.outputs) {
        strides.push_back(contiguous_strides(shape));
        fused.outputs.push_back(output == no_value ? sum->outputs[0] : output);
    }
    fused.fused = std::move(writer.names);

    fused.attribute_bytes = sizeof(FusedLoops) + strides.size() * to_size(std::max(shape.rank(), 2)) * sizeof(Index);
    fused.attribute_words = repeated<Index>(fused.attribute_bytes / sizeof(Index), 0);
    FusedLoops& loops = *new (fused.attribute_words.begin()) FusedLoops{};
    loops.chain = writer.chain;
    find_loops(loops, shape, strides, sum ? sum->attributes_as<ReducedAxes>().bits : 0);
    if (sum && !loops.sums_over(0) && !loops.sums_over(1)) return {};
    loops.divisor = sum && sum->is<MeanOver>() ? shape.numel() / shape_of(trace[sum->outputs[0]]).numel() : 1;
    fold_if_possible(loops);
    cut_into_strips(loops);
    if (fused.fused.size() == 2 && is_too_little_saved(loops)) return {};
    return fused;
}

/// Moves the first of these members of a group to `result`, fused as far as they can be, and returns how many that was.
NABLA_LAZY std::size_t fuse_first(Trace& trace, const List<std::size_t>& uses, const std::size_t* members,
                                  std::size_t count, List<Instruction>& result) {
    const auto member = [&](std::size_t i) -> Instruction& { return trace.instructions[members[i]]; };
    for (count = std::min<std::size_t>(count, 48); count > 1 && !is_sum(member(0)); count = count * 3 / 4) {
        // A chain has one sum. If there is another, the steps for that one should go with it.
        std::size_t sum = 0;
        for (std::size_t i = 1; i < count; ++i)
            if (is_sum(member(i)) && sum == 0) sum = i;
            else if (is_sum(member(i))) count = sum + 1;
        bool has_terms = false;
        for (std::size_t i = 0; i < sum; ++i) has_terms |= member(i).outputs[0] == member(sum).inputs[0].value;

        std::optional<Instruction> fused;
        if (has_terms) fused = fused_instruction(trace, uses, members, count, &member(sum));
        const bool is_sum_left = sum > 0 && !fused;
        if (!fused && count > (is_sum_left ? 2U : 1U)) fused = fused_instruction(trace, uses, members, count, nullptr);
        if (!fused) continue;
        result.push_back(std::move(*fused));
        if (is_sum_left) result.push_back(std::move(member(sum)));
        return count;
    }
    result.push_back(std::move(member(0)));
    return 1;
}

NABLA_LAZY void fuse_chains(Trace& trace) {
    drop_unused(trace);
    FusionGroups<> groups(trace);
    const List<std::size_t> order = groups.order(), uses = use_counts(trace);
    List<Instruction> result;
    for (std::size_t first = 0, end = 0; first < order.size();) {
        while (end < order.size() && groups.group_of(order[end]) == groups.group_of(order[first])) ++end;
        first += fuse_first(trace, uses, &order[first], end - first, result);
    }
    trace.instructions = std::move(result);
}

} // namespace nabla::detail
