// Operations that take a statistic of each row: softmax, cross-entropy and attention on a device.
#pragma once

#include "../nn/attention.hpp"
#include "../nn/losses.hpp"
#include "reduction.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail::gpu {

/// The constants of shaders/rows.comp, which also says what its operands are.
enum class RowOperation : std::uint8_t {
    Softmax,
    LogSoftmax,
    Attention,
    CrossEntropy,
    CrossEntropyBackward,
    SoftmaxBackward,
    LogSoftmaxBackward,
    Normalize,
    NormalizeBackward,
};

struct RowSettings {
    Index setting = 0;
    double number = 0;
};

/// Whether the shader takes the last axis of `x`. One group has a whole row, and some drivers end long loops early.
template <class X>
bool has_row_shader(const X& x) {
    const Index length = shape_of(x)[-1];
    return are_single(x) && length <= Index{1} << 20 && can_reach(device_of(x), length);
}

/// `y` and `z` are in the shape of `x`, or hold one row for all rows, or one number for each, or one number.
NABLA_LAZY Tensor over_rows(RowOperation operation, const Tensor& x, const Tensor& y = {}, const Tensor& z = {},
                            RowSettings settings = {}) {
    const Device device = device_of(x);
    const Shape& shape = shape_of(x);
    const bool is_loss = operation == RowOperation::CrossEntropy;
    const bool has_labels = is_loss || operation == RowOperation::CrossEntropyBackward;
    const Index length = shape[-1], rows = extent_of(shape, 0, shape.rank() - 1);
    Tensor result = allocate(is_loss ? Shape(rows) : shape, DType::F32, device);
    if (shape_of(result).numel() == 0) return result;

    const Tensor xs = packed(x, device), ys = has_labels ? placed(y, device) : packed(y, device),
                 zs = packed(z, device);
    const Index width = is_loss ? 1 : length, y_width = has_labels ? words_of(body(ys).dtype) : length;
    Space space{{written(result, width), read(xs, length), read(ys, y_width), read(zs, has_labels ? 1 : length)}, {}};
    space.add({rows, {width, length, operation == RowOperation::Normalize ? 0 : y_width, 0}});
    const Index lanes = lanes_for(length);
    space.for_pieces(0, 1, [&](const Space& piece) {
        Parameters parameters;
        piece.add_offsets(parameters);
        piece.add_strides(parameters, 0);
        parameters.add(piece.points(), piece.loops[0].origin % std::max<Index>(settings.setting, 1), length);
        parameters.add(y.defined(), z.defined(), settings.setting, settings.number);
        piece.dispatch_each(lanes_shader(piece, spirv::rows, spirv::rows_by_subgroups, operation, lanes), parameters,
                            piece.points() * lanes, 4 * divide_up(length, lanes));
    });
    return result;
}

/// The shader's Softmax, LogSoftmax or Attention.
template <class X>
X softmax_of_rows(const X& x, RowOperation operation, Index causal_queries = 0) {
    const bool logarithm = operation == RowOperation::LogSoftmax;
    // What attention hides gets no gradient, however large its value.
    const auto rule = [logarithm, hides = operation == RowOperation::Attention](auto& step) {
        const auto y = step.output(), upstream = step.upstream;
        if (is_recording)
            return step.give(
                0, softmax_gradient(y, hides ? where(value_of(y).eq(0), 0, upstream) : upstream, -1, logarithm));
        const auto backward = logarithm ? RowOperation::LogSoftmaxBackward : RowOperation::SoftmaxBackward;
        step.give(0, Var(over_rows(backward, value_of(y), value_of(upstream), {}, {hides})));
    };
    return record(logarithm ? "log_softmax" : "softmax", Keep::Output,
                  over_rows(operation, value_of(x), {}, {}, {causal_queries}), rule, x);
}

template <class X>
X softmax(const X& x, Axis axis, bool logarithm) {
    const int rank = shape_of(x).rank();
    if (resolve_axis(axis, rank) != rank - 1)
        return gpu::softmax(x.transpose(axis, -1), -1, logarithm).transpose(axis, -1).contiguous();
    if (has_row_shader(x)) return softmax_of_rows(x, logarithm ? RowOperation::LogSoftmax : RowOperation::Softmax);
    return through_cpu([&](const X& a) { return logarithm ? a.log_softmax() : a.softmax(); })(x);
}

/// Unlike the CPU's, it holds all the scores at once.
template <class Q, class K, class V, class Mask>
Joint<Q, K, V, Mask> attention(const Q& q, const K& k, const V& v, const Mask& mask, bool causal) {
    const Device device = require_one_device(q, k, v, mask);
    const Index keys = shape_of(k)[-2];
    if (!are_single(q, k, v) || keys > Index{1} << 20 || !can_reach(device, keys)) {
        const auto on_cpu = [&](const Q& a, const K& b, const V& c, const Mask& d) {
            return nn::attention(a, b, c, d, causal);
        };
        return through_cpu(on_cpu)(q, k, v, mask);
    }
    const double scale = 1 / std::sqrt(static_cast<double>(shape_of(q)[-1]));
    Joint<Q, K, Mask> scores = (q.f32() * scale).matmul(k.f32().transpose());
    if (mask.defined() && is_float(body(mask).dtype)) scores = std::move(scores) + mask.f32();
    else if (mask.defined()) scores = where(mask, std::move(scores), -positive_infinity<double>());
    return softmax_of_rows(scores, RowOperation::Attention, causal ? shape_of(q)[-2] : 0).matmul(v.f32());
}

/// As `labelled_cross_entropy`.
template <class X>
X cross_entropy(const X& logits, const Tensor& labels, Index counted) {
    if (!has_row_shader(logits) || shape_of(logits).numel() == 0) {
        const auto on_cpu = [&](const X& x, const Tensor& y) {
            return labelled_cross_entropy(x, cast(y, DType::I64), counted);
        };
        return through_cpu(on_cpu)(logits, labels);
    }
    const Tensor classes = placed(labels, device_of(logits));
    const auto rule = [classes, share = 1 / static_cast<double>(std::max<Index>(counted, 1))](auto& step) {
        const auto x = step.input(0);
        if (!is_recording)
            return step.give(0, Var(over_rows(RowOperation::CrossEntropyBackward, value_of(x), classes,
                                              value_of(step.upstream), {0, share})));
        const Tensor column = reshaped(classes.f32(), {shape_of(x)[0], 1});
        step.give(0, cross_entropy_gradient(x, column.eq(Tensor::arange(0, shape_of(x)[1])), column.ge(0),
                                            step.upstream * share));
    };
    Tensor loss = over_rows(RowOperation::CrossEntropy, value_of(logits), classes).sum() / counted;
    return record("cross_entropy", Keep::Inputs, std::move(loss), rule, logits);
}

} // namespace nabla::detail::gpu
#endif
