// Softmax, attention and the losses on a device. Most of them need a statistic of each row, and share one shader.
#pragma once

#include "../nn/attention.hpp"
#include "../nn/losses.hpp"
#include "elementwise.hpp"
#include "products.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail {
namespace gpu {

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

/// One workgroup takes a whole row, and some drivers end long loops early.
template <class>
bool has_row_shader(Device device, DType dtype, Index length) {
    return dtype != DType::F64 && length <= Index{1} << 20 && can_reach(device, length);
}

/// Runs the shader along the last axis of `x`. `y` and `z` are in the shape of `x`, or hold one row for all rows, or
/// one number for each, or one number.
NABLA_LAZY void over_rows(RowOperation operation, const Tensor& result, const Tensor& x, const Tensor& y = {},
                          const Tensor& z = {}, RowSettings settings = {}) {
    if (shape_of(result).numel() == 0) return;
    const Device device = device_of(result);
    const Shape& shape = shape_of(x);
    const bool is_loss = operation == RowOperation::CrossEntropy;
    const bool has_labels = is_loss || operation == RowOperation::CrossEntropyBackward;
    const Index length = shape[-1], rows = extent_of(shape, 0, shape.rank() - 1);
    const Tensor xs = packed(x, device), ys = has_labels ? placed(y, device) : packed(y, device),
                 zs = packed(z, device);
    const Index width = is_loss ? 1 : length, y_width = has_labels ? units_of(body(ys).dtype) : length;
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
}

} // namespace gpu

template <class>
bool Softmax::eval_on_device(Attributes a, const Tensor& x, const Tensor& y) {
    using namespace gpu;
    if (!has_row_shader(device_of(y), body(y).dtype, shape_of(y)[a.axis])) return false;
    if (a.axis != -1 && a.axis != shape_of(y).rank() - 1) eval_along_last_axis<Softmax>(a, y, x);
    else over_rows(a.logarithm ? RowOperation::LogSoftmax : RowOperation::Softmax, y, x);
    return true;
}

template <class>
bool SoftmaxBackward::eval_on_device(Attributes a, const Tensor& upstream, const Tensor& y, const Tensor& of_x) {
    using namespace gpu;
    if (!has_row_shader(device_of(y), body(y).dtype, shape_of(y)[a.axis])) return false;
    if (a.axis != -1 && a.axis != shape_of(y).rank() - 1) eval_along_last_axis<SoftmaxBackward>(a, of_x, upstream, y);
    else over_rows(a.logarithm ? RowOperation::LogSoftmaxBackward : RowOperation::SoftmaxBackward, of_x, y, upstream);
    return true;
}

template <class>
bool Attention::eval_on_device(Attributes a, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask,
                               const Tensor& output, const Tensor& weights) {
    if (!saves_weights(k, body(output).dtype)) return false;
    if (shape_of(output).numel() == 0) return true;
    const Tensor scores = masked_scores((q.f32() * double{a.scale}).matmul(k.transpose()), mask);
    gpu::over_rows(gpu::RowOperation::Attention, weights, scores.broadcast_to(shape_of(weights)), {}, {},
                   {a.causal ? shape_of(q)[-2] : 0});
    return gpu::multiply(weights, v, {}, output);
}

template <class>
bool AttentionBackward::eval_on_device(Attributes a, const Tensor& upstream, const Tensor& q, const Tensor& k,
                                       const Tensor& v, const Tensor&, const Tensor& output, const Tensor& weights,
                                       const Tensor& of_q, const Tensor& of_k, const Tensor& of_v) {
    if (!Attention::saves_weights(k, body(output).dtype)) return false;
    if (a.wants[2]) gpu::multiply(weights.transpose(), upstream, {}, of_v);
    if (!a.wants[0] && !a.wants[1]) return true;
    const Tensor of_scores = uninitialized(shape_of(weights), DType::F32, device_of(weights));
    gpu::over_rows(gpu::RowOperation::SoftmaxBackward, of_scores, weights, upstream.matmul(v.transpose()), {}, {true});
    if (a.wants[0]) gpu::multiply(of_scores, k.f32() * double{a.scale}, {}, of_q);
    if (a.wants[1]) gpu::multiply(of_scores.transpose(), q.f32() * double{a.scale}, {}, of_k);
    return true;
}

// The shader finds the largest logit and the sum of a row anew in each pass, so it has no use for the normalizers.

template <class>
bool CrossEntropy::eval_on_device(Attributes, const Tensor& logits, const Tensor& labels, const Tensor& count,
                                  const Tensor& loss, const Tensor&) {
    const Shape& shape = shape_of(logits);
    if (shape.numel() == 0 || !gpu::has_row_shader(device_of(loss), body(loss).dtype, shape[1])) return false;
    const Tensor losses = uninitialized(shape[0], DType::F32, device_of(loss));
    gpu::over_rows(gpu::RowOperation::CrossEntropy, losses, logits, labels);
    const Index samples = shape_of(count).numel();
    if (samples == 1) map_into<op::Div>(loss, losses.sum(), *elements<Index>(count));
    else map_into<op::Div>(loss, losses.reshape(samples, -1).sum(1), count.flatten().f32().on(device_of(loss)));
    return true;
}

template <class>
bool CrossEntropyBackward::eval_on_device(Attributes, const Tensor& upstream, const Tensor& logits,
                                          const Tensor& labels, const Tensor& count, const Tensor&,
                                          const Tensor& of_logits) {
    const Shape& shape = shape_of(logits);
    if (shape.numel() == 0 || !gpu::has_row_shader(device_of(of_logits), body(of_logits).dtype, shape[1])) return false;
    const double share = 1 / static_cast<double>(std::max<Index>(*elements<Index>(count), 1));
    gpu::over_rows(gpu::RowOperation::CrossEntropyBackward, of_logits, logits, labels, upstream, {0, share});
    return true;
}

template <class>
bool MeanSquaredError::eval_on_device(Attributes, const Tensor& x, const Tensor& targets, const Tensor& loss) {
    if (!gpu::are_single(loss)) return false;
    overwrite(loss, (x.f32() - targets.f32()).square().mean());
    return true;
}

} // namespace nabla::detail
#endif
