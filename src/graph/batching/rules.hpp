// Which batching rule serves which primitive.
#pragma once

#include "../../linalg/balance.hpp"
#include "../../linalg/cholesky.hpp"
#include "../../linalg/cofactors.hpp"
#include "../../linalg/determinant.hpp"
#include "../../linalg/least_squares.hpp"
#include "../../linalg/lu.hpp"
#include "../../linalg/matrix_function.hpp"
#include "../../linalg/polar.hpp"
#include "../../linalg/powers.hpp"
#include "../../linalg/qr.hpp"
#include "../../linalg/roots.hpp"
#include "../../linalg/values.hpp"
#include "../../nn/interpolation.hpp"
#include "../../nn/recurrent_sweep.hpp"
#include "../../nn/rope.hpp"
#include "../../ops/cumsum.hpp"
#include "../../ops/distances.hpp"
#include "../../ops/fourier.hpp"
#include "../../ops/logsumexp.hpp"
#include "../../ops/quantiles.hpp"
#include "../../ops/quantized_primitives.hpp"
#include "../../ops/scans.hpp"
#include "../../ops/scatter.hpp"
#include "../../ops/search.hpp"
#include "../../ops/unfold.hpp"
#include "../state/draws.hpp"
#include "indexing.hpp"
#include "layers.hpp"

namespace nabla::detail {

/// The rules of layers divide by extents, and leave empty samples to the loop.
NABLA_LAZY bool has_empty_input(const Lifted& op) {
    for (int i = 0; i < op.count(); ++i)
        if (op.is_tensor(i) && op.shape(i).numel() == 0) return true;
    return false;
}

/// A device takes one key at a time, from the CPU.
NABLA_LAZY void lift_dropout(Lifted& op) {
    if (!device_of(op.sample(0)).is_cpu()) return;
    op.expand_all();
    op.apply();
}

NABLA_LAZY void lift_layer(Lifted& op) {
    if (has_empty_input(op)) return;
    switch (op.instruction.primitive->id) {
    case primitive_id<ConvForward>: return lift_convolution(op, ConvRole::Output);
    case primitive_id<ConvInputGradient>: return lift_convolution(op, ConvRole::Input);
    case primitive_id<ConvWeightGradient>: return lift_convolution(op, ConvRole::Weights);
    case primitive_id<LayerNormForward>: return lift_layer_norm(op);
    case primitive_id<LayerNormBackward>: return lift_layer_norm_backward(op);
    case primitive_id<BatchNormForward>: return lift_batch_norm(op, 1);
    case primitive_id<BatchNormBackward>: return lift_batch_norm(op, 2);
    case primitive_id<RecurrentSweep>: return lift_recurrent_sweep(op);
    default: return;
    }
}

/// The gradient of a `custom_op` for a batch is its rule under `vmap`.
NABLA_LAZY void lift_user_rule(Lifted& op) {
    Tensor rule = op.instruction.rule;
    if (!rule.defined()) return op.outputs.push_back({value_of(op[0]), op.has_batch(0)});
    List<Var> inputs;
    List<bool> has_batch;
    for (const Batched& x : all_but_first(op.inputs)) {
        inputs.push_back(x.var);
        has_batch.push_back(x.has_batch);
    }
    const auto batched = [rule, has_batch, size = op.size](const Var& upstream, const List<Var>& xs, const Var& y) {
        List<Batched> arguments{{y, true}, {upstream, true}};
        for (std::size_t i = 0; i < xs.size(); ++i) arguments.push_back({xs[i], has_batch[i]});
        const auto for_sample = [&](const List<Var>& one, List<Var>& gradients) {
            UserRule& own = UserRule::in(rule);
            gradients = own.call(own, one[1], all_but_first(all_but_first(one)), one[0]);
        };
        return map_over_batch(for_sample, arguments, size);
    };
    if (UserRule::in(rule).call) rule = user_rule(batched);
    const Tensor value = value_of(op[0]).broadcast_to(batch_of(op.shape(0), op.size));
    const auto* const name = static_cast<const char*>(op.instruction.attributes().data);
    op.outputs.push_back({with_user_rule(name, value, inputs, std::move(rule)), true});
}

/// Runs the rule of the instruction. Where there is none, or it does not serve these inputs, `op` stays as it was.
NABLA_LAZY void lift_instruction(Lifted& op) {
    if (op.instruction.primitive->is_elementwise) return lift_map(op);
    switch (op.instruction.primitive->id) {
    // These work on each element or on the last axes, and so take a batch as they are.
    case primitive_id<Copy>:
    case primitive_id<ResolveIndices>:
    case primitive_id<OneHot>:
    case primitive_id<QuantilePositions>:
    case primitive_id<Recurrence>:
    case primitive_id<Cumprod>:
    case primitive_id<RunningExtremes>:
    case primitive_id<Fourier>:
    case primitive_id<Resize>:
    case primitive_id<CdistBackward>:
    case primitive_id<Inverse>:
    case primitive_id<Cholesky>:
    case primitive_id<LuFactorization>:
    case primitive_id<QrFactorization>:
    case primitive_id<Eigendecomposition>:
    case primitive_id<Eigenvalues>:
    case primitive_id<SingularValueDecomposition>:
    case primitive_id<SingularValues>:
    case primitive_id<Determinant>:
    case primitive_id<LogDeterminant>:
    case primitive_id<Cofactors>:
    case primitive_id<CofactorDerivative>:
    case primitive_id<BalancingExponents>:
    case primitive_id<PseudoInverse>:
    case primitive_id<MatrixRank>:
    case primitive_id<MatrixScale>:
    case primitive_id<MatrixExponential>:
    case primitive_id<MatrixFunction>:
    case primitive_id<FunctionOfDefinite>:
    case primitive_id<LogarithmDerivative>:
    case primitive_id<PolarFactor>:
    case primitive_id<ClosePairs>:
    case primitive_id<DroppedTerms>:
    case primitive_id<RequireGaps>:
    case primitive_id<RandomDraw>:
    case primitive_id<RefuseAny>: op.expand_all(); return op.apply();
    case primitive_id<Lyapunov>: op.expand(1, op.rank(0)), op.expand_all(); return op.apply();
    case primitive_id<DropElements>: return lift_dropout(op);
    case primitive_id<Ldexp>: return lift_with_first(op, 0);
    case primitive_id<Rope>: return lift_with_first(op, 1);
    case primitive_id<LevellingExponents>: return lift_rows(op);

    case user_rule_id: return lift_user_rule(op);
    case primitive_id<Reshape>: return op.apply_with(Dims(batch_of(shape_of(op.result()), op.size)));
    case primitive_id<Transpose>: return lift_transpose(op);
    case primitive_id<Permute>: return lift_permute(op);
    case primitive_id<BroadcastTo>: return lift_broadcast(op);
    case primitive_id<Embed>: return lift_embed(op);
    case primitive_id<Join>: return lift_join(op);

    case primitive_id<Flip>: return lift_along_axis<Flip>(op);
    case primitive_id<Cumsum>: return lift_along_axis<Cumsum>(op);
    case primitive_id<Argmax>: return lift_along_axis<Argmax>(op);
    case primitive_id<Argmin>: return lift_along_axis<Argmin>(op);
    case primitive_id<SortPositions>: return lift_along_axis<SortPositions>(op);
    case primitive_id<Softmax>:
    case primitive_id<SoftmaxBackward>: return lift_along_axis<Softmax>(op);
    case primitive_id<Unfold>:
    case primitive_id<OverlapAdd>: return lift_along_axis<Unfold>(op);
    case primitive_id<Extract>:
    case primitive_id<AddToPart>: return lift_along_axis<Extract>(op, 0);
    case primitive_id<ScatterAdd>: return lift_along_axis<ScatterAdd>(op);
    case primitive_id<ScatterReduce>: return lift_along_axis<ScatterReduce>(op);

    case primitive_id<Gather>: return lift_gather(op);
    case primitive_id<Pick>:
    case primitive_id<Put>:
    case primitive_id<AddToRegion>: return lift_region(op);
    case primitive_id<SearchSorted>: return lift_search(op);

    case primitive_id<SumOver>:
    case primitive_id<MeanOver>:
    case primitive_id<AnyOver>:
    case primitive_id<AllOver>:
    case primitive_id<MaxOver>:
    case primitive_id<MinOver>:
    case primitive_id<ProductOver>:
    case primitive_id<LogSumExp>:
    case primitive_id<ExponentShift>: return lift_reduction(op);
    case primitive_id<MaxAxisBackward>:
    case primitive_id<ProductBackward>: return lift_reduction(op, 0b10);
    case primitive_id<UndefinedAtCorners>: return lift_reduction(op, 0b100);
    case primitive_id<NormOver>:
    case primitive_id<SpreadOver>:
    case primitive_id<Rescaling>: return lift_spread(op, false);
    case primitive_id<SpreadBackward>: return lift_spread(op, true);

    case primitive_id<Matmul>: return op.outputs.push_back(batched_product(op.inputs[0], op.inputs[1]));
    case primitive_id<FullyConnected>: return lift_linear(op);
    case primitive_id<FullyConnectedBackward>: return lift_linear_backward(op);
    case primitive_id<QuantizedProduct>: return lift_quantized_product(op);
    case primitive_id<Dequantize>: return lift_dequantize(op);
    case primitive_id<IntegerMatmul>: return lift_integer_product(op);
    case primitive_id<IntegerConv>: return lift_integer_convolution(op);
    case primitive_id<Cdist>: return lift_distances(op);
    case primitive_id<Solve>: return lift_solve(op);
    case primitive_id<SolveTriangular>: return lift_solve_triangular(op);
    case primitive_id<LeastSquares>: return lift_least_squares(op);

    case primitive_id<MaxPool>:
    case primitive_id<MaxPoolPositions>:
    case primitive_id<MaxPoolBackward>:
    case primitive_id<AveragePool>:
    case primitive_id<AveragePoolBackward>: return lift_pooling(op);
    case primitive_id<Attention>: return lift_attention(op);
    case primitive_id<AttentionBackward>: return lift_attention_backward(op);
    case primitive_id<CheckLabels>: return lift_label_check(op);
    case primitive_id<CrossEntropy>: return lift_cross_entropy(op, 0);
    case primitive_id<CrossEntropyBackward>: return lift_cross_entropy(op, 1);
    case primitive_id<MeanSquaredError>: return lift_squared_error(op);
    default: return lift_layer(op);
    }
}

} // namespace nabla::detail
