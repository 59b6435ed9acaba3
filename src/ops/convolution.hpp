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

struct ConvAttributes {
    ConvGeometry geometry;
    Shape shape; ///< of the result. It and the inputs may have any shapes that hold the geometry's elements.
};

/// By these `compile` hands extras to the forward pass. It cannot name that pass's kernels, or every compiled function
/// would have them.
struct ExtendedConvAttributes : ConvAttributes {
    ConvExtras* extras;
};

struct ConvInputGradient;
struct ConvWeightGradient;
struct ConvForward;

/// The primitive that computes this tensor.
template <ConvRole Computed>
using ConvPass =
    std::conditional_t<Computed == ConvRole::Output, ConvForward,
                       std::conditional_t<Computed == ConvRole::Input, ConvInputGradient, ConvWeightGradient>>;

/// Computes one of the three tensors from the other two. Only the forward pass takes a bias.
template <ConvRole Computed>
struct Convolving : Bilinear<3> {
    static constexpr int optional_inputs = 1;
    static constexpr bool is_extensible = Computed == ConvRole::Output && !is_compact;
    using Attributes = ConvAttributes;

    static Spec infer(const Attributes& a, const Tensor& first, const Tensor& second, const Tensor& bias) {
        require_bias(bias, a.geometry.out_channels);
        const DType dtype = promote(body(first).dtype, body(second).dtype);
        return {a.shape, float_type(bias.defined() ? promote(dtype, body(bias).dtype) : dtype)};
    }

    /// Only a pass that `is_extensible` gets the last argument.
    template <class... Optional>
    static void eval(const Attributes& a, const Tensor& first, const Tensor& second, const Tensor& bias,
                     const Tensor& result, [[maybe_unused]] Optional... is_extended) {
        if (a.shape.numel() == 0) return;
        const DType dtype = body(result).dtype;
        const auto operand = [&](const Tensor& x, bool is_weights) {
            return dense(x, is_weights && is_read_as(x, dtype) ? body(x).dtype : dtype);
        };
        const Tensor left = operand(first, Computed == ConvRole::Input),
                     right = operand(second, Computed == ConvRole::Output);
        const Tensor biases = bias.defined() ? dense(bias, dtype) : bias;
        with_float_type(dtype, [&](auto type) {
            using T = decltype(type);
            const ConvGeometry& g = a.geometry;
            T* const out = elements<T>(result);
            if constexpr (Computed == ConvRole::Input)
                conv_backward_input<T>(g, elements<T>(right), pointer_to(left), out);
            else if constexpr (Computed == ConvRole::Weights)
                conv_backward_weights<T>(g, elements<T>(left), elements<T>(right), out);
            else
                conv_forward<T>(g, elements<T>(left), pointer_to(right), or_null<T>(biases), out,
                                (false || ... || is_extended) ? static_cast<const ExtendedConvAttributes&>(a).extras
                                                              : nullptr);
        });
    }
    static bool eval_on_device(const Attributes& a, const Tensor& first, const Tensor& second, const Tensor& bias,
                               const Tensor& result);

    static void gradient(const Attributes& a, Step& step) {
        constexpr ConvRole first = Computed == ConvRole::Input ? ConvRole::Weights : ConvRole::Input;
        constexpr ConvRole second = Computed == ConvRole::Output ? ConvRole::Weights : ConvRole::Output;
        if (step.needs(0)) step.give(0, gradient_of<first, second>(a, step, 0));
        if (step.needs(1)) step.give(1, gradient_of<second, first>(a, step, 1));
        if (Computed == ConvRole::Output && step.needs(2))
            step.give(2, step.upstream.reshape(conv_shape(a.geometry, ConvRole::Output)).sum({0, 2, 3}));
    }

private:
    /// The gradient of input `i` is the pass that computes that input's role. It takes the other input, and the
    /// upstream gradient in the role that this pass computed.
    template <ConvRole Wanted, ConvRole Other>
    static Var gradient_of(const Attributes& a, const Step& step, int i) {
        const Var other = step.input(1 - i);
        return apply<ConvPass<Wanted>>({a.geometry, step.input_shape(i)}, Computed < Other ? step.upstream : other,
                                       Computed < Other ? other : step.upstream, Tensor());
    }
};

struct ConvInputGradient : Convolving<ConvRole::Input> {
    static constexpr const char* name = "conv2d_grad_input";
};
NABLA_PRIMITIVE(ConvInputGradient);

struct ConvWeightGradient : Convolving<ConvRole::Weights> {
    static constexpr const char* name = "conv2d_grad_weight";
};
NABLA_PRIMITIVE(ConvWeightGradient);

struct ConvForward : Convolving<ConvRole::Output> {
    static constexpr const char* name = "conv2d";
};
NABLA_PRIMITIVE(ConvForward);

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

/// The shapes are NCHW. With one spatial axis their height is 1, and the options' height does not count.
inline ConvGeometry conv_geometry(const Shape& input, const Shape& weights, const ConvOptions& options,
                                  int spatial_rank = 2) {
    const Index groups = options.groups(), *const x = input.begin(), *const w = weights.begin();
    if (groups < 1 || x[1] % groups != 0 || w[0] % groups != 0)
        fail<ShapeError>("the groups, ", groups, ", must divide the ", x[1], " input and ", w[0], " output channels");
    if (x[1] / groups != w[1])
        fail<ShapeError>("the input has ", x[1] / groups, " channels in each group, and the weights expect ", w[1]);
    return {x[0],
            x[1],
            w[0],
            groups,
            fit_window(x[2], w[2], spatial_rank == 1 ? Sliding() : sliding_of(options, -2), options.is_same()),
            fit_window(x[3], w[3], sliding_of(options, -1), options.is_same())};
}

/// Checks a convolution over one or two spatial axes.
NABLA_LAZY NABLA_NOINLINE ConvAttributes conv_attributes(const Shape& x, const Shape& weights,
                                                         const ConvOptions& options, int spatial_rank) {
    const ConvLayout layout(x, weights, spatial_rank);
    const ConvGeometry g = conv_geometry(layout.to_nchw(x), layout.to_nchw(weights), options, spatial_rank);
    return {g, layout.from_nchw(conv_shape(g, ConvRole::Output))};
}
NABLA_COMPILED_ONCE(ConvAttributes conv_attributes(const Shape&, const Shape&, const ConvOptions&, int));

template <class X, class W, class Bias>
Joint<X, W, Bias> convolve(const X& x, const W& weights, const Bias& bias, const ConvOptions& options, int rank) {
    return apply<ConvForward>(conv_attributes(shape_of(x), shape_of(weights), options, rank), x, weights, bias);
}

template <class Self>
template <class W>
Joint<Self, W> WindowMethods<Self>::conv2d(const W& weights, const ConvOptions& options) const {
    const Call call("conv2d", self(), weights);
    return convolve(self(), weights, Tensor(), options, 2);
}

template <class Self>
template <class W, class Bias>
Joint<Self, W, Bias> WindowMethods<Self>::conv2d(const W& weights, const Bias& bias, const ConvOptions& options) const {
    const Call call("conv2d", self(), weights, bias);
    return convolve(self(), weights, bias, options, 2);
}

template <class Self>
template <class W>
Joint<Self, W> WindowMethods<Self>::conv1d(const W& weights, const ConvOptions& options) const {
    const Call call("conv1d", self(), weights);
    return convolve(self(), weights, Tensor(), options, 1);
}

template <class Self>
template <class W, class Bias>
Joint<Self, W, Bias> WindowMethods<Self>::conv1d(const W& weights, const Bias& bias, const ConvOptions& options) const {
    const Call call("conv1d", self(), weights, bias);
    return convolve(self(), weights, bias, options, 1);
}

/// The smallest input that gives `output` positions along `axis`, plus the output padding. With `same` it is the
/// largest.
NABLA_LAZY Index transposed_extent(Index output, Index kernel, const ConvOptions& options, int axis) {
    const Sliding& s = sliding_of(options, axis);
    fit_window(max_index / 2, kernel, s); // checks the options
    if (output < 1 || output > max_index / 4 / s.stride) fail<ShapeError>("an image cannot have an extent of ", output);
    const Index extra = axis == -2 ? options.output_padding().height : options.output_padding().width;
    if (extra < 0 || extra >= (options.is_same() ? 1 : std::max(s.stride, s.dilation)))
        fail<ShapeError>("output_padding ", extra, " must be below the stride or the dilation, and 0 with same()");
    if (options.is_same()) return output * s.stride;
    const Index extent = (output - 1) * s.stride + (kernel - 1) * s.dilation + 1 - s.before - s.after + extra;
    if (extent < 1) fail<ShapeError>("padding ", std::max(s.before, s.after), " leaves nothing of the output");
    return extent;
}

/// A transposed convolution is the backward pass of the convolution whose output has the shape of its input.
NABLA_LAZY ConvAttributes transposed_conv_attributes(const Shape& input, const Shape& weights,
                                                     const ConvOptions& options, int spatial_rank) {
    const ConvLayout layout(input, weights, spatial_rank);
    const Shape x = layout.to_nchw(input), w = layout.to_nchw(weights);
    if (x[1] != w[0]) fail<ShapeError>("the input has ", x[1], " channels, and the weights expect ", w[0]);
    const Shape result(x[0], Shape(w[1], std::max<Index>(options.groups(), 1)).numel(),
                       spatial_rank == 1 ? 1 : transposed_extent(x[2], w[2], options, -2),
                       transposed_extent(x[3], w[3], options, -1));
    ConvGeometry g = conv_geometry(result, w, options, spatial_rank);
    // Output padding of a stride or more makes room for windows that the input has no element for.
    g.y.output = x[2];
    g.x.output = x[3];
    return {g, layout.from_nchw(result)};
}

template <class X, class W>
Joint<X, W> convolve_transposed(const X& x, const W& weights, const ConvOptions& options, int rank) {
    return apply<ConvInputGradient>(transposed_conv_attributes(shape_of(x), shape_of(weights), options, rank), weights,
                                    x, Tensor());
}

/// Adds a bias to each channel of a result with `rank` spatial axes.
template <class Y, class Bias>
Joint<Y, Bias> with_channel_bias(Y y, const Bias& bias, int rank) {
    const Index channels = shape_of(y)[-1 - rank];
    require_bias(value_of(bias), channels);
    return std::move(y).add(bias.reshape(rank == 1 ? Dims(channels, 1) : Dims(channels, 1, 1)));
}

template <class Self>
template <class W>
Joint<Self, W> WindowMethods<Self>::conv_transpose2d(const W& weights, const ConvOptions& options) const {
    const Call call("conv_transpose2d", self(), weights);
    return convolve_transposed(self(), weights, options, 2);
}

template <class Self>
template <class W, class Bias>
Joint<Self, W, Bias> WindowMethods<Self>::conv_transpose2d(const W& weights, const Bias& bias,
                                                           const ConvOptions& options) const {
    const Call call("conv_transpose2d", self(), weights, bias);
    return with_channel_bias(convolve_transposed(self(), weights, options, 2), bias, 2);
}

template <class Self>
template <class W>
Joint<Self, W> WindowMethods<Self>::conv_transpose1d(const W& weights, const ConvOptions& options) const {
    const Call call("conv_transpose1d", self(), weights);
    return convolve_transposed(self(), weights, options, 1);
}

template <class Self>
template <class W, class Bias>
Joint<Self, W, Bias> WindowMethods<Self>::conv_transpose1d(const W& weights, const Bias& bias,
                                                           const ConvOptions& options) const {
    const Call call("conv_transpose1d", self(), weights, bias);
    return with_channel_bias(convolve_transposed(self(), weights, options, 1), bias, 1);
}

/// Checks a pass on matrices with one image, or one filter, to a row.
NABLA_LAZY ConvAttributes conv_attributes(const ConvSpec& spec, ConvRole computed, const Shape& first,
                                          const Shape& second) {
    const Shape& images = computed == ConvRole::Input ? second : first;
    const Index batch = images.rank() == 2 ? images[0] : 0;
    const ConvGeometry g = conv_geometry({batch, spec.in_channels, spec.in_height, spec.in_width},
                                         {spec.out_channels, spec.in_channels, spec.kernel, spec.kernel},
                                         ConvOptions().stride(spec.stride).padding(spec.pad));
    const Shape shapes[] = {{batch, spec.input_size()}, spec.weight_shape(), {batch, spec.output_size()}};
    if (first != shapes[computed == ConvRole::Input ? 1 : 0] || second != shapes[computed == ConvRole::Output ? 1 : 2])
        fail<ShapeError>("the ConvSpec describes an input of (N, ", spec.input_size(), "), weights of ", shapes[1],
                         " and an output of (N, ", spec.output_size(), ")");
    return {g, shapes[static_cast<int>(computed)]};
}

template <ConvRole Computed, class A, class B>
Joint<A, B> conv_pass_on_rows(const ConvSpec& spec, const A& first, const B& second) {
    return apply<ConvPass<Computed>>(conv_attributes(spec, Computed, shape_of(first), shape_of(second)), first, second,
                                     Tensor());
}

template <class Self>
template <class W>
Joint<Self, W> WindowMethods<Self>::conv2d(const W& weights, const ConvSpec& spec) const {
    const Call call("conv2d", self(), weights);
    return conv_pass_on_rows<ConvRole::Output>(spec, self(), weights);
}

template <class Self>
template <class W>
Joint<Self, W> WindowMethods<Self>::conv2d_grad_input(const W& weights, const ConvSpec& spec) const {
    const Call call("conv2d_grad_input", self(), weights);
    return conv_pass_on_rows<ConvRole::Input>(spec, weights, self());
}

template <class Self>
template <class Upstream>
Joint<Self, Upstream> WindowMethods<Self>::conv2d_grad_weight(const Upstream& upstream, const ConvSpec& spec) const {
    const Call call("conv2d_grad_weight", self(), upstream);
    return conv_pass_on_rows<ConvRole::Weights>(spec, self(), upstream);
}

} // namespace nabla::detail
