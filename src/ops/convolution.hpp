// Convolution (strictly, cross-correlation).
//
// sum(upstream * conv(input, weights)) is linear in each of its three tensors. The forward pass and the two backward
// passes are its three partial derivatives, so the gradients of each are the other two.
#pragma once

#include "../kernels/conv/conv.hpp"
#include "matmul.hpp"

namespace nabla::detail {

/// The three tensors. A pass computes one of them from the others, which it takes in this order.
enum class ConvRole : std::uint8_t { Input, Weights, Output };

NABLA_NOINLINE inline Shape conv_shape(const ConvGeometry& g, ConvRole role) {
    if (role == ConvRole::Input) return {g.batch, g.in_channels, g.y.input, g.x.input};
    if (role == ConvRole::Weights) return {g.out_channels, g.in_channels / g.groups, g.y.kernel, g.x.kernel};
    return {g.batch, g.out_channels, g.y.output, g.x.output};
}

/// The operands may have any shapes with the right elements; the result has `shape`. `bias` may be undefined.
template <ConvRole Computed>
NABLA_NOINLINE Tensor run_conv_kernel(const ConvGeometry& g, const Shape& shape, const Tensor& first,
                                      const Tensor& second, const Tensor& bias) {
    NABLA_ON_DEVICE((first, second, bias), gpu::convolve<Computed>(g, shape, first, second, bias));
    DType dtype = promote(body(first).dtype, body(second).dtype);
    dtype = float_type(bias.defined() ? promote(dtype, body(bias).dtype) : dtype);
    Tensor result = uninitialized(shape, dtype);
    if (shape.numel() == 0) return result;
    const Tensor a = dense(first, dtype);
    const Tensor b = dense(second, dtype);
    const Tensor c = bias.defined() ? dense(bias, dtype) : Tensor();
    with_float_type(dtype, [&](auto type) {
        using T = decltype(type);
        T* const out = elements<T>(result);
        if constexpr (Computed == ConvRole::Input) conv_backward_input<T>(g, elements<T>(b), elements<T>(a), out);
        else if constexpr (Computed == ConvRole::Weights)
            conv_backward_weights<T>(g, elements<T>(a), elements<T>(b), out);
        else conv_forward<T>(g, elements<T>(a), elements<T>(b), c.defined() ? elements<T>(c) : nullptr, out);
    });
    return result;
}

template <ConvRole Computed, class A, class B, class Bias = Tensor>
Joint<A, B, Bias> conv_pass(const ConvGeometry& g, const Shape& shape, const A& first, const B& second,
                            const Bias& bias = {}) {
    Tensor result = run_conv_kernel<Computed>(g, shape, value_of(first), value_of(second), value_of(bias));
    const auto rule = [g](auto& step) {
        constexpr ConvRole first_role = Computed == ConvRole::Input ? ConvRole::Weights : ConvRole::Input;
        constexpr ConvRole second_role = Computed == ConvRole::Output ? ConvRole::Weights : ConvRole::Output;
        // The upstream gradient takes the place of what this pass computed.
        const auto give = [&](int i, auto wanted, bool upstream_comes_first) {
            if (!step.needs(i)) return;
            const Var partner = step.input(1 - i);
            step.give(i, conv_pass<decltype(wanted)::value>(g, step.input_shape(i),
                                                            upstream_comes_first ? step.upstream : partner,
                                                            upstream_comes_first ? partner : step.upstream));
        };
        give(0, std::integral_constant<ConvRole, first_role>{}, Computed < second_role);
        give(1, std::integral_constant<ConvRole, second_role>{}, Computed < first_role);
        if (step.node.edge_count > 2 && step.needs(2))
            step.give(2, step.upstream.reshape(conv_shape(g, ConvRole::Output)).sum({0, 2, 3}));
    };
    constexpr const char* names[] = {"conv2d_grad_input", "conv2d_grad_weight", "conv2d"};
    const char* const name = names[static_cast<int>(Computed)];
    if (value_of(bias).defined()) return record(name, Keep::Partner, std::move(result), rule, first, second, bias);
    return record(name, Keep::Partner, std::move(result), rule, first, second);
}

/// How the input of a convolution with one or two spatial axes, batched or not, relates to NCHW.
struct ConvLayout {
    int spatial_rank;
    bool is_batched;

    ConvLayout(const Shape& input, const Shape& weights, int spatial)
        : spatial_rank(spatial), is_batched(input.rank() == spatial + 2) {
        if ((!is_batched && input.rank() != spatial + 1) || weights.rank() != spatial + 2)
            fail<ShapeError>("the input and the weights must have rank ", spatial + 2,
                             spatial == 2 ? "; images that are stored one to a row need a ConvSpec" : "");
    }

    Shape to_nchw(const Shape& shape) const {
        return Shape(spatial_rank == 1 ? shape.inserted(-2, 1) : Dims(shape)).padded(4);
    }

    Shape from_nchw(const Shape& shape) const {
        const Dims batched = spatial_rank == 1 ? shape.without(2) : Dims(shape);
        return is_batched ? batched : batched.without(0);
    }
};

inline ConvGeometry conv_geometry(const Shape& input, const Shape& weights, const ConvOptions& options) {
    const Index groups = options.groups();
    if (groups < 1 || input[1] % groups != 0 || weights[0] % groups != 0)
        fail<ShapeError>("the groups, ", groups, ", must divide the ", input[1], " input and ", weights[0],
                         " output channels");
    if (input[1] / groups != weights[1])
        fail<ShapeError>("the input has ", input[1] / groups, " channels in each group, and the weights expect ",
                         weights[1]);
    return {
        input[0],
        input[1],
        weights[0],
        groups,
        fit_window(input[2], weights[2], options.stride().height, options.padding().height, options.dilation().height),
        fit_window(input[3], weights[3], options.stride().width, options.padding().width, options.dilation().width)};
}

template <class X, class W, class Bias>
Joint<X, W, Bias> convolve(const X& x, const W& weights, const Bias& bias, ConvOptions options, int spatial_rank) {
    const ConvLayout layout(shape_of(x), shape_of(weights), spatial_rank);
    if (spatial_rank == 1)
        options = options.stride(1, options.stride().width)
                      .padding(0, options.padding().width)
                      .dilation(1, options.dilation().width);
    const ConvGeometry g = conv_geometry(layout.to_nchw(shape_of(x)), layout.to_nchw(shape_of(weights)), options);
    require_bias(value_of(bias), g.out_channels);
    return conv_pass<ConvRole::Output>(g, layout.from_nchw(conv_shape(g, ConvRole::Output)), x, weights, bias);
}

template <class Self>
template <class W>
Joint<Self, W> Operations<Self>::conv2d(const W& weights, const ConvOptions& options) const {
    const Call call("conv2d", self(), weights, options);
    return convolve(self(), weights, Tensor(), options, 2);
}

template <class Self>
template <class W, class Bias>
Joint<Self, W, Bias> Operations<Self>::conv2d(const W& weights, const Bias& bias, const ConvOptions& options) const {
    const Call call("conv2d", self(), weights, bias, options);
    return convolve(self(), weights, bias, options, 2);
}

template <class Self>
template <class W>
Joint<Self, W> Operations<Self>::conv1d(const W& weights, const ConvOptions& options) const {
    const Call call("conv1d", self(), weights, options);
    return convolve(self(), weights, Tensor(), options, 1);
}

template <class Self>
template <class W, class Bias>
Joint<Self, W, Bias> Operations<Self>::conv1d(const W& weights, const Bias& bias, const ConvOptions& options) const {
    const Call call("conv1d", self(), weights, bias, options);
    return convolve(self(), weights, bias, options, 1);
}

/// The smallest input that gives `output` positions.
inline Index transposed_extent(Index output, Index kernel, Index stride, Index pad, Index dilation) {
    fit_window(max_index / 2, kernel, stride, pad, dilation); // checks the options
    if (output < 1 || output > max_index / 4 / stride) fail<ShapeError>("an image cannot have an extent of ", output);
    const Index extent = (output - 1) * stride + (kernel - 1) * dilation + 1 - 2 * pad;
    if (extent < 1) fail<ShapeError>("padding ", pad, " leaves nothing of the output");
    return extent;
}

/// The backward pass of the convolution whose output has the shape of this tensor.
template <class Self>
template <class W>
Joint<Self, W> Operations<Self>::conv_transpose2d(const W& weights, const ConvOptions& options) const {
    const Call call("conv_transpose2d", self(), weights, options);
    const Shape& w = shape_of(weights);
    const ConvLayout layout(shape_of(self()), w, 2);
    const Shape x = layout.to_nchw(shape_of(self()));
    if (x[1] != w[0]) fail<ShapeError>("the input has ", x[1], " channels, and the weights expect ", w[0]);
    const Shape result(
        x[0], Shape(w[1], std::max<Index>(options.groups(), 1)).numel(),
        transposed_extent(x[2], w[2], options.stride().height, options.padding().height, options.dilation().height),
        transposed_extent(x[3], w[3], options.stride().width, options.padding().width, options.dilation().width));
    return conv_pass<ConvRole::Input>(conv_geometry(result, w, options), layout.from_nchw(result), weights, self());
}

template <class Self>
template <class W, class Bias>
Joint<Self, W, Bias> Operations<Self>::conv_transpose2d(const W& weights, const Bias& bias,
                                                        const ConvOptions& options) const {
    const Call call("conv_transpose2d", self(), weights, bias, options);
    Joint<Self, W> result = conv_transpose2d(weights, options);
    const Index channels = shape_of(result)[-3];
    require_bias(value_of(bias), channels);
    return std::move(result).add(bias.reshape(channels, 1, 1));
}

/// A pass on matrices with one image, or one filter, to a row. `images` is the operand that has a batch.
template <ConvRole Computed, class A, class B>
Joint<A, B> conv_pass_on_rows(const ConvSpec& spec, const A& first, const B& second, const Shape& images) {
    const Index batch = images.rank() == 2 ? images[0] : 0;
    const ConvGeometry g = conv_geometry({batch, spec.in_channels, spec.in_height, spec.in_width},
                                         {spec.out_channels, spec.in_channels, spec.kernel, spec.kernel},
                                         ConvOptions().stride(spec.stride).padding(spec.pad));
    const Shape shapes[] = {{batch, spec.input_size()}, spec.weight_shape(), {batch, spec.output_size()}};
    if (shape_of(first) != shapes[Computed == ConvRole::Input ? 1 : 0] ||
        shape_of(second) != shapes[Computed == ConvRole::Output ? 1 : 2])
        fail<ShapeError>("the ConvSpec describes an input of (N, ", spec.input_size(), "), weights of ", shapes[1],
                         " and an output of (N, ", spec.output_size(), ")");
    return conv_pass<Computed>(g, shapes[static_cast<int>(Computed)], first, second);
}

template <class Self>
template <class W>
Joint<Self, W> Operations<Self>::conv2d(const W& weights, const ConvSpec& spec) const {
    const Call call("conv2d", self(), weights, spec);
    return conv_pass_on_rows<ConvRole::Output>(spec, self(), weights, shape_of(self()));
}

template <class Self>
template <class W>
Joint<Self, W> Operations<Self>::conv2d_grad_input(const W& weights, const ConvSpec& spec) const {
    const Call call("conv2d_grad_input", self(), weights, spec);
    return conv_pass_on_rows<ConvRole::Input>(spec, weights, self(), shape_of(self()));
}

template <class Self>
template <class Upstream>
Joint<Self, Upstream> Operations<Self>::conv2d_grad_weight(const Upstream& upstream, const ConvSpec& spec) const {
    const Call call("conv2d_grad_weight", self(), upstream, spec);
    return conv_pass_on_rows<ConvRole::Weights>(spec, self(), upstream, shape_of(self()));
}

} // namespace nabla::detail
