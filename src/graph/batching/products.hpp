// Batching rules for products, convolutions and the linear algebra that has two operands.
#pragma once

#include "../../linalg/solve.hpp"
#include "../../nn/linear.hpp"
#include "../../ops/integer_primitives.hpp"
#include "arrays.hpp"

namespace nabla::detail {

/// The shape of one sample of `x`.
NABLA_LAZY NABLA_NOINLINE Shape sample_shape(const Batched& x) {
    return x.has_batch ? Shape(shape_of(x.var).without(0)) : shape_of(x.var);
}

NABLA_LAZY NABLA_NOINLINE Batched with_sample_shape(const Batched& x, const Shape& shape) {
    return {in_shape(x.var, x.has_batch ? batch_of(shape, shape_of(x.var)[0]) : shape), x.has_batch};
}

/// The products of the samples. A vector may leave an axis of 1 behind.
NABLA_LAZY NABLA_NOINLINE Batched batched_product(const Batched& a, const Batched& b) {
    Shape left = sample_shape(a), right = sample_shape(b);
    // With one factor for all, the samples of the other are more rows of a single product.
    if (!b.has_batch && right.rank() <= 2) return {a.var.matmul(b.var), a.has_batch};
    if (!a.has_batch && left.rank() <= 2) {
        const Var transposed = left.rank() == 2 ? a.var.transpose() : a.var;
        if (right.rank() == 1) return {b.var.matmul(transposed), true};
        // Columns must be copied to become rows, which pays if they are few beside the shared matrix.
        if (left.rank() == 1) return {in_shape(a.var, left.padded(2)).matmul(b.var), true};
        if (right[-1] == 1 || right[-1] <= std::min(left[0], left[1]) / 4)
            return {b.var.transpose().contiguous().matmul(transposed).transpose(), true};
    }
    if (left.rank() == 1) left = left.padded(2);
    if (right.rank() == 1) right = Shape(right[0], 1);
    const int rank = std::max(left.rank(), right.rank());
    return {with_sample_shape(a, a.has_batch ? left.padded(rank) : left)
                .var.matmul(with_sample_shape(b, b.has_batch ? right.padded(rank) : right).var),
            true};
}

/// Adds a bias along `axis` to the output, whose samples get this shape.
NABLA_LAZY NABLA_NOINLINE void add_bias(Lifted& op, const Batched& bias, const Shape& shape, int axis) {
    const Shape lined_up = Shape().padded(shape.rank()).with(axis, shape[axis]);
    op.output() = with_sample_shape(op.outputs[0], shape).var + with_sample_shape(bias, lined_up).var;
    op.outputs[0].has_batch = true;
}

/// For a layer that takes any number of rows, and whose bias is input `i`.
NABLA_LAZY NABLA_NOINLINE void lift_with_bias(Lifted& op, int i) {
    if (!op.has_batch(i)) return op.apply();
    const Batched bias = std::exchange(op.inputs[to_size(i)], {});
    const bool has_rows = op.has_batch(0);
    op[0] = op[0].dtype(body(op.result()).dtype); // which the bias may have widened
    op.apply();
    op.outputs[0].has_batch = has_rows;
    add_bias(op, bias, shape_of(op.result()), -1);
}

NABLA_LAZY void lift_linear(Lifted& op) {
    if (!op.has_batch(1)) return lift_with_bias(op, 2);
    op[0] = op[0].dtype(body(op.result()).dtype);
    op.outputs.push_back(batched_product(op.inputs[0], {op[1].transpose(), true}));
    if (op.is_tensor(2)) add_bias(op, op.inputs[2], shape_of(op.result()), -1);
}

/// Each sample has a gradient of its own for the weights and the bias. With one row, that is an outer product.
NABLA_LAZY void lift_linear_backward(Lifted& op) {
    const FullyConnectedBackward::Attributes wants = op.attributes<FullyConnectedBackward>();
    const Index rows = extent_of(op.shape(0), 0, op.rank(0) - 1);
    const Batched upstream = with_sample_shape(op.inputs[0], {rows, op.shape(0)[-1]});
    op.outputs = repeated<Batched>(3, {});
    if (wants.of_x) op.outputs[0] = batched_product(op.inputs[0], op.inputs[2]);
    if (wants.of_weights)
        op.outputs[1] = batched_product({upstream.var.transpose(), upstream.has_batch},
                                        with_sample_shape(op.inputs[1], {rows, op.shape(1)[-1]}));
    if (wants.of_bias) op.outputs[2] = {rows == 1 ? op[0] : upstream.var.sum(-2), upstream.has_batch};
}

/// The input of a convolution is (images, groups, inputs, ...), its weights are (groups, outputs, inputs, ...), and its
/// output is (images, groups, outputs, ...). Each of these four axes belongs to other tensors. So whichever two or
/// three have a batch, there is one axis that the batch can become part of.
NABLA_LAZY void lift_convolution(Lifted& op, ConvRole computed) {
    constexpr std::size_t input = 0, weights = 1, output = 2;
    const auto made = static_cast<std::size_t>(computed);
    const std::size_t roles[] = {made == input ? weights : input, made == output ? weights : output};
    bool varies[3] = {true, true, true};
    for (const int i : {0, 1}) varies[roles[i]] = op.has_batch(i);

    const ConvGeometry sample = op.attributes<ConvForward>().geometry;
    ConvGeometry g = sample;
    Index outer[3] = {1, 1, 1}; // for each tensor, the product of the extents before that axis
    const bool has_batch = op.has_batch(0) || op.has_batch(1);
    const Index size = has_batch ? op.size : 1;
    if (!varies[weights]) {
        g.batch *= size;
    } else if (!varies[input]) {
        g.out_channels *= size;
        outer[weights] = g.groups, outer[output] = g.batch * g.groups;
    } else if (!varies[output]) {
        g.in_channels *= size;
        outer[input] = g.batch * g.groups, outer[weights] = g.out_channels;
    } else {
        g.groups *= size, g.in_channels *= size, g.out_channels *= size;
        outer[input] = outer[output] = g.batch;
    }
    const auto halves = [&](std::size_t role) {
        return Shape(outer[role], conv_shape(sample, static_cast<ConvRole>(role)).numel() / outer[role]);
    };
    for (const int i : {0, 1}) {
        if (op.has_batch(i) && outer[roles[i]] > 1) {
            op.reshape(i, halves(roles[i]));
            op[i] = op[i].transpose(0, 1);
        }
        op[i] = in_shape(std::move(op[i]), conv_shape(g, static_cast<ConvRole>(roles[i])));
    }

    const bool adds_bias = op.is_tensor(2) && (op.has_batch(2) || varies[weights]);
    const Batched bias = adds_bias ? std::exchange(op.inputs[2], {}) : Batched();
    if (adds_bias) op[0] = op[0].dtype(body(op.result()).dtype);
    op.apply_with(ConvAttributes{g, conv_shape(g, computed)});
    op.outputs[0].has_batch = has_batch;
    if (has_batch && outer[made] > 1) op.output() = unfold_from(op.output(), 1, halves(made), size);
    else if (has_batch) op.output() = op.output().reshape(batch_of(halves(made), size));
    if (adds_bias) add_bias(op, bias, conv_shape(sample, computed), 1);
}

NABLA_LAZY void lift_quantized_product(Lifted& op) {
    if (!op.has_batch(2) && !op.has_batch(3)) lift_with_bias(op, 1);
}

NABLA_LAZY void lift_dequantize(Lifted& op) {
    if (!op.only_has_batch(2)) return;
    op.pack(2);
    op.apply();
}

/// The zero points of each factor broadcast to it, and the bias and the scale to the result.
NABLA_LAZY void lift_integer_product(Lifted& op) {
    constexpr int left = 0, right = 1, left_zero = 2, right_zero = 3, output_zero = 6;
    if (op.only_has_batch(left) && op.rank(right) <= 2) return op.apply();
    if (op.rank(left) < 2 || op.rank(right) < 2 || op.has_batch(output_zero)) return;
    const int rank = shape_of(op.result()).rank();
    op.expand(left, rank);
    if (op.has_batch(right_zero)) op.expand(right, rank);
    for (int i = right; i < output_zero; ++i) {
        if (!op.has_batch(i)) continue;
        if (i != right && is_single(op.sample(i))) op.reshape(i, {});
        else if (i == left_zero && op.rank(i) == 1) op.reshape(i, {op.shape(i)[0], 1}); // one for each row
        op.line_up(i, rank);
    }
    op.apply();
}

NABLA_LAZY void lift_integer_convolution(Lifted& op) {
    if (!op.only_has_batch(0)) return;
    IntegerConv::Attributes a = op.attributes<IntegerConv>();
    a.convolution.geometry.batch *= op.size;
    a.convolution.shape = batch_of(a.convolution.shape, op.size);
    op.apply_with(a);
}

/// The points of all samples are compared with a shared set as one set.
NABLA_LAZY void lift_distances(Lifted& op) {
    if (op.has_batch(0) && op.has_batch(1)) return op.apply();
    const int i = op.has_batch(0) ? 0 : 1, axis = op.rank(i) - 2;
    op[i] = fold_into(op[i], axis);
    op.apply();
    op.unfold(0, axis + i);
}

/// Prepares A x = b, whose `eval` factors a shared A only once. The right side becomes a matrix with all the axes, or
/// else its shape might pass for that of one vector for each A.
NABLA_LAZY NABLA_NOINLINE void line_up_system(Lifted& op, bool is_vector) {
    const Shape sides = is_vector ? Shape(op.shape(1).inserted(-1, 1)) : op.shape(1);
    const int rank = std::max(op.rank(0), sides.rank());
    op.line_up(0, rank);
    op.reshape(1, sides.padded(op.has_batch(1) ? rank : rank + 1));
}

NABLA_LAZY void lift_solve(Lifted& op) {
    line_up_system(op, System::of(op.shape(0), op.shape(1)).is_vector);
    op.apply();
}

NABLA_LAZY void lift_solve_triangular(Lifted& op) {
    SolveTriangular::Attributes a = op.attributes<SolveTriangular>();
    line_up_system(op, std::exchange(a.is_vector, false));
    op.apply_with(a);
}

NABLA_LAZY void lift_least_squares(Lifted& op) {
    line_up_system(op, false);
    op.apply();
    for (const std::size_t factor : {1U, 2U}) op.outputs[factor].has_batch = op.has_batch(0);
}

} // namespace nabla::detail
