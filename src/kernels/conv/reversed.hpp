// Without strides, input and output can change roles (`reversed_convolution`). The gradients then unfold upstream and
// not the input, which is less work where there are few filters, and nothing has to be folded back.
//
// Upstream is padded with zeros on the way, which an infinity would turn into NaN. Each function returns false if that
// might have happened, or if it would gain nothing; the gradient must then be computed in the usual direction.
#pragma once

#include "direct.hpp"

namespace nabla::detail::NABLA_ISA {

/// Every output must read some pixel of the input, and there must be enough of them to repay a copy of the weights.
NABLA_NOINLINE inline bool is_reversible(const ConvGeometry& g) {
    const auto suits = [](const WindowAxis& axis) {
        return axis.stride == 1 && axis.pad <= (axis.kernel - 1) * axis.dilation &&
               axis.output <= axis.pad + axis.input && axis.input >= axis.dilation;
    };
    return suits(g.y) && suits(g.x) && g.y.kernel * g.x.kernel > 1 && g.batch * g.y.input * g.x.input >= 256;
}

/// Makes the weights of the reversed convolution from those of `g`. Returns false, with nothing done, unless they
/// are all finite.
template <class T>
NABLA_NOINLINE bool reverse_weights(const ConvGeometry& g, UntypedPointer weights, T* to) {
    const Index channels = g.in_channels / g.groups, filters = g.out_channels / g.groups,
                taps = g.y.kernel * g.x.kernel;
    if (!has_finite_weights<T>(g, weights)) return false;
    const Workspace<T> widened(weights.is_narrow() ? channels * taps : 0);
    for (Index group = 0; group < g.groups; ++group, to += channels * filters * taps)
        for (Index filter = 0; filter < filters; ++filter, weights += channels * taps) {
            const T* from = read_line(weights, channels * taps, widened.data());
            for (Index channel = 0; channel < channels; ++channel, from += taps)
                std::reverse_copy(from, from + taps, to + (channel * filters + filter) * taps);
        }
    return true;
}

template <class T>
bool backward_input_in_reverse(const ConvGeometry& g, const T* upstream, UntypedPointer weights, T* gradient) {
    // The channels become the rows of the product's tiles, so a few of them and many filters would waste rows.
    if (!is_reversible(g) || (g.in_channels / g.groups < 8 && g.in_channels < g.out_channels)) return false;
    if (!may_copy_weights(g, weights)) return false;
    const Workspace<T> reversed(weight_count(g));
    if (!reverse_weights(g, weights, reversed.data())) return false;
    DirectConvolution<>(reversed_convolution(g), ElementType::of<T>())
        .forward(upstream, reversed.data(), nullptr, gradient);
    return true;
}

/// The filters lie across the lanes, and two vectors of them keep the multipliers busy.
inline bool weights_gain_in_reverse(const ConvGeometry& g, Index lanes) {
    return is_reversible(g) && g.out_channels <= lanes * g.groups && g.in_channels > g.out_channels;
}

template <class T>
bool backward_weights_in_reverse(const ConvGeometry& g, const T* input, const T* upstream, T* gradient) {
    if (!weights_gain_in_reverse(g, vector_width<T>())) return false;
    const Workspace<T> reversed(weight_count(g));
    DirectConvolution<>(reversed_convolution(g), ElementType::of<T>())
        .backward_weights(upstream, input, reversed.data());
    return reverse_weights<T>(reversed_convolution(g), reversed.data(), gradient);
}

} // namespace nabla::detail::NABLA_ISA
