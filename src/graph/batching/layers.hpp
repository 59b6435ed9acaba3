// Batching rules for pooling, normalization, attention, recurrent layers and losses.
#pragma once

#include "../../nn/attention.hpp"
#include "../../nn/losses.hpp"
#include "../../nn/normalization.hpp"
#include "../../ops/pooling.hpp"
#include "../transformed.hpp"
#include "products.hpp"

namespace nabla::detail {

/// Traces a function of one sample, and replays it for the batch. ../batching.hpp defines it.
NABLA_LAZY List<Var> map_over_batch(ListFunction function, const List<Batched>& arguments, Index size);

/// For a fused kernel that cannot take the batch: the operations of its formula can.
NABLA_LAZY NABLA_NOINLINE void lift_formula(Lifted& op) {
    const Primitive& primitive = *op.instruction.primitive;
    if (!primitive.formula) return;
    const auto formula = [&](const List<Var>& inputs, List<Var>& results) {
        List<Operand> operands;
        for (const Var& x : inputs) operands.push_back(x);
        results = repeated<Var>(primitive.outputs, {});
        const CallSite site(op.instruction.call);
        primitive.formula({primitive, op.instruction.attributes(), {operands.begin(), op.count()}, nullptr}, true,
                          results.begin());
    };
    for (Var& y : map_over_batch(formula, op.inputs, op.size)) op.outputs.push_back({std::move(y), true});
}

/// The maxima are the last of several inputs.
NABLA_LAZY void lift_pooling(Lifted& op) {
    Pooling pooling = op.attributes<MaxPool>();
    pooling.planes *= op.size;
    op.expand_all();
    if (op.count() > 1) op.pack(op.count() - 1);
    op.apply_with(pooling);
}

/// The kernel takes more rows, but only one weight and one bias.
NABLA_LAZY void lift_layer_norm(Lifted& op) {
    NormSettings a = op.attributes<LayerNormForward>();
    a.needs_moments = op.instruction.outputs[1] != no_value; // a device decides by the number of rows
    const bool has_rows = op.has_batch(0);
    if (has_rows) ++a.first_axis;
    Var parameters[2];
    if (!op.only_has_batch(0))
        for (const int i : {1, 2}) {
            op.line_up(i, op.rank(0));
            parameters[i - 1] = std::exchange(op[i], Var());
        }
    op.apply_with(a);
    op.outputs[0].has_batch = true;
    op.outputs[1].has_batch = has_rows;
    if (parameters[0].defined()) op.output() = std::move(op.output()) * parameters[0];
    if (parameters[1].defined()) op.output() = std::move(op.output()) + parameters[1];
}

/// The kernel would add up the gradients of the weight and the bias over all samples, so it finds only that of x. That
/// of the weight takes the moments for constants, which is right only as long as it is not differentiated.
NABLA_LAZY void lift_layer_norm_backward(Lifted& op) {
    constexpr int upstream = 0, x = 1, weight = 2, moments = 5;
    if (!op.is_tensor(moments) || op[x].requires_grad()) return lift_formula(op);
    LayerNormBackward::Attributes a = op.attributes<LayerNormBackward>();
    const Index groups = a.group_count(op.shape(x));
    const Shape rows(op.size, groups, op.shape(x).numel() / groups);
    for (const int i : {upstream, x, moments}) op.expand(i);

    Var of_weight, of_bias;
    if (a.of_weight) {
        const auto moment = [&](Index i) { return op[moments].narrow(-1, i, 1); };
        Var standard = (op[x].reshape(rows) * moment(3) - moment(0) - moment(1)) * moment(2);
        of_weight = (std::move(standard) * op[upstream].reshape(rows)).sum(1);
    }
    if (a.of_bias) of_bias = op[upstream].reshape(rows).sum(1);
    if (a.of_x) {
        op.line_up(weight, op.rank(x));
        if (op.has_batch(weight)) op[upstream] = std::move(op[upstream]) * std::exchange(op[weight], Var());
        op[moments] = fold_into(op[moments], 0);
        op.pack(moments);
        ++a.first_axis;
        a.of_weight = a.of_bias = false;
        op.apply_with(a);
    } else {
        op.outputs = repeated<Batched>(3, {});
    }
    op.outputs[1] = {std::move(of_weight), true};
    op.outputs[2] = {std::move(of_bias), true};
}

/// Each sample has statistics of its own, so its channels become further channels. The first inputs are `images`, as
/// the first output is, and everything else begins with an axis of channels.
NABLA_LAZY void lift_batch_norm(Lifted& op, int images) {
    if (images == 1 && op.only_has_batch(0) && op.attributes<BatchNormForward>().is_frozen()) return lift_rows(op);
    op.expand_all();
    for (int i = 0; i < op.count(); ++i)
        if (op.is_tensor(i)) op[i] = fold_into(op[i], i < images ? 1 : 0);
    if (images > 1) op.pack(op.count() - 1); // the moments
    op.apply();
    op.unfold(0, 1);
}

/// Where all samples have the same keys and values, and a query's position does not matter, they are more queries.
NABLA_LAZY void lift_attention(Lifted& op) {
    constexpr int mask = 3;
    const bool masks_queries = op.is_tensor(mask) && op.rank(mask) > 1 && op.shape(mask)[-2] > 1;
    if (op.only_has_batch(0) && !masks_queries && !op.attributes<Attention>().causal) {
        op[0] = fold_into(op[0], op.rank(0) - 2);
        op.apply();
        for (const int i : {0, 1}) op.unfold(i, shape_of(op.result()).rank() - 2);
        return;
    }
    for (int i = 0; i < op.count(); ++i) op.line_up(i, shape_of(op.result()).rank());
    op.apply();
}

NABLA_LAZY void lift_attention_backward(Lifted& op) {
    constexpr int upstream = 0, queries = 1, output = 5, saved = 6;
    for (const int i : {upstream, queries, output, saved}) op.expand(i, op.rank(output));
    for (int i = queries; i < output; ++i) op.line_up(i, op.rank(output));
    op.pack(output);
    op.pack(saved);
    op.apply();
}

/// With shared weights, the samples are more sequences. Those come after the axis of time, if there is one.
NABLA_LAZY void lift_recurrent_sweep(Lifted& op) {
    constexpr int x = 0, h = 3, c = 4;
    for (int i = 0; i < op.count(); ++i)
        if (op.has_batch(i) && i != x && i != h && i != c) return lift_formula(op);
    const bool has_time = op.instruction.outputs[2] != no_value;
    for (const int i : {x, h, c}) {
        op.expand(i);
        if (has_time && op.is_tensor(i)) op[i] = op[i].transpose(0, 1);
        op.pack(i);
    }
    op.apply();
    for (Batched& y : op.outputs)
        if (has_time && y.var.defined()) y.var = y.var.transpose(0, 1);
}

NABLA_LAZY void lift_label_check(Lifted& op) {
    CheckLabels::Attributes a = op.attributes<CheckLabels>();
    ++a.batch_axes;
    op.apply_with(a);
}

/// The kernels take the rows of all samples, with a count of labels for each. The logits are input `first`, and the
/// labels and their count come next.
NABLA_LAZY void lift_cross_entropy(Lifted& op, int first) {
    for (int i = 0; i < op.count(); ++i) {
        if (i != first + 2) op.expand(i, 1);
        else if (!op.has_batch(i)) op[i] = op[i].broadcast_to(batch_of(op.shape(i), op.size)); // it stays on the CPU
        if (i != first + 2) op[i] = fold_into(op[i], 0);
        if (i > first) op.pack(i);
    }
    op.apply();
}

/// Each square is scaled by a power of two as it is formed, so that nothing overflows unless the mean does.
NABLA_LAZY void lift_squared_error(Lifted& op) {
    const Shape shape = broadcast_shape(op.shape(0), op.shape(1));
    for (const int i : {0, 1}) {
        op[i] = op[i].dtype(body(op.result()).dtype);
        op.line_up(i, shape.rank());
    }
    const Var errors = (op[0] - op[1]).reshape(op.size, shape.numel());
    const double scale = std::ldexp(1.0, -bit_length(static_cast<std::uint64_t>(shape.numel())));
    op.outputs.push_back({(errors * scale * errors).sum(1, true) / (static_cast<double>(shape.numel()) * scale), true});
}

} // namespace nabla::detail
