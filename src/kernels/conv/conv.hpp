// Convolution and its two gradients: the choice of a method. Every function writes the whole of its result, which need
// not be initialized. Without SIMD, only the direct and the depthwise method are worth their code and their memory.
//
// Whatever the method, a result depends on nothing outside its own window, not even through rounding. So a window of
// zeros gives exactly the bias. Small whole numbers sum exactly, and non-negative operands give no negative result.
#pragma once

#include "compact.hpp"
#include "depthwise.hpp"
#include "direct.hpp"
#include "planar.hpp"
#include "pointwise.hpp"
#include "reversed.hpp"
#include "winograd.hpp"

namespace nabla::detail::NABLA_ISA {

/// Whether any weight meets any output.
NABLA_NOINLINE inline bool has_products(const ConvGeometry& g) {
    return g.batch > 0 && g.in_channels > 0 && g.out_channels > 0 && g.y.output * g.x.output > 0 &&
           g.y.kernel * g.x.kernel > 0;
}

/// To a filter of one pixel, a plane is one long row.
NABLA_NOINLINE inline ConvGeometry with_long_rows(ConvGeometry g) {
    if (is_pointwise(g)) {
        g.x.input = g.x.output *= g.y.input;
        g.y.input = g.y.output = 1;
    }
    return g;
}

/// Replaces those results that are not finite, and leaves the bits of the others alone. `compute(one, image, to)` gives
/// the `size` results of one image directly, where `one` is the geometry with a batch of one.
template <class T, class Compute>
void redo_non_finite(ConvGeometry g, T* results, Index size, const Compute& compute) {
    const Index batch = std::exchange(g.batch, 1);
    for (Index image = 0; image < batch; ++image, results += size) {
        if (are_finite(results, size)) continue;
        const Workspace<T> direct(size);
        compute(g, image, direct.data());
        for (Index i = 0; i < size; ++i)
            if (!is_finite_number(results[i])) results[i] = direct[i];
    }
}

/// `bias` has one element for each output channel, or is null. Here and below, F32 may have narrow weights, which are
/// widened a block at a time. Only a convolution that `has_products` takes extras, and none does on a microcontroller.
template <class T>
void conv_forward(const ConvGeometry& g, const T* input, UntypedPointer weights, const T* bias, T* output,
                  ConvExtras* extras = nullptr) {
    if (!has_products(g)) {
        const Index pixels = g.y.output * g.x.output;
        for (Index plane = 0; pixels > 0 && plane < g.batch * g.out_channels; ++plane)
            std::fill_n(output + plane * pixels, pixels, bias ? bias[plane % g.out_channels] : T{0});
        return;
    }
    if constexpr (is_compact) return convolve_compactly(g, input, weights, bias, output);
    const ElementType type = ElementType::of<T>();
    const BlockEpilogue* const epilogue = extras ? extras->epilogue : nullptr;
    if constexpr (has_planar_method<T>)
        if (PlanarConvolution<T>::suits(g, type.lanes))
            return PlanarConvolution<T>(g, type.lanes).forward(input, weights, bias, output, epilogue);
    if (DepthwiseConvolution<>::suits(g))
        return DepthwiseConvolution<>(g, type).forward(input, weights, bias, output, epilogue);
    if constexpr (has_vectors) {
        if (PointwiseConvolution<>::suits(g, g.in_channels, type))
            return PointwiseConvolution<>(g, product_kernels<T>()).forward(input, weights, bias, output, epilogue);
        if (WinogradConvolution<>::suits<T>(g, weights)) {
            if (WinogradConvolution<>(g, type).forward(input, weights, bias, output, extras ? *extras : ConvExtras()))
                return;
            if (extras) {
                extras->has_failed = true;
                return;
            }
            return redo_non_finite(g, output, output_size(g), [&](const ConvGeometry& one, Index image, T* to) {
                DirectConvolution<>(one, type).forward(input + image * input_size(g), weights, bias, to);
            });
        }
    }
    DirectConvolution<>(with_long_rows(g), type).forward(input, weights, bias, output, epilogue);
}

/// The gradient for the input, which is also the transposed convolution of `upstream`.
template <class T>
void conv_backward_input(const ConvGeometry& g, const T* upstream, UntypedPointer weights, T* gradient) {
    const Index size = g.batch * g.in_channels * g.y.input * g.x.input;
    if (size == 0 || !has_products(g)) {
        std::fill_n(gradient, size, T{0});
        return;
    }
    const ElementType type = ElementType::of<T>();
    if constexpr (has_planar_method<T>)
        if (PlanarConvolution<T>::suits_reversed(g, type.lanes) && has_finite_weights<T>(g, weights))
            return PlanarConvolution<T>(reversed_convolution(g), type.lanes, &g)
                .forward(upstream, weights, nullptr, gradient);
    if (DepthwiseConvolution<>::suits(g) && has_finite_weights<T>(g, weights))
        return DepthwiseConvolution<>::backward_input(g, type, upstream, weights, gradient);
    if constexpr (has_vectors) {
        if (PointwiseConvolution<>::suits(g, g.out_channels, type))
            return PointwiseConvolution<>(g, product_kernels<T>())
                .backward_input(upstream, weights, gradient, may_copy_weights(g, weights));
        const ConvGeometry reversed = reversed_convolution(g);
        if (g.y.stride == 1 && g.x.stride == 1 && WinogradConvolution<>::suits<T>(reversed, weights, true)) {
            if (WinogradConvolution<>(reversed, type).forward(upstream, weights, nullptr, gradient, {}, true)) return;
            return redo_non_finite(g, gradient, input_size(g), [&](const ConvGeometry& one, Index image, T* to) {
                DirectConvolution<>(one, type).backward_input(upstream + image * output_size(g), weights, to);
            });
        }
        if (backward_input_in_reverse(g, upstream, weights, gradient)) return;
    }
    DirectConvolution<>(with_long_rows(g), type).backward_input(upstream, weights, gradient);
}

template <class T>
void conv_backward_weights(const ConvGeometry& g, const T* input, const T* upstream, T* gradient) {
    if (!has_products(g)) {
        std::fill_n(gradient, weight_count(g), T{0});
        return;
    }
    const ElementType type = ElementType::of<T>();
    if constexpr (has_vectors)
        if (PointwiseConvolution<>::suits(g) &&
            PointwiseConvolution<>(g, product_kernels<T>()).backward_weights(input, upstream, gradient))
            return;
    if constexpr (has_planar_method<T>)
        if (PlanarConvolution<T>::suits(g, type.lanes, true) &&
            PlanarConvolution<T>(g, type.lanes).backward_weights(input, upstream, gradient))
            return;
    if (DepthwiseConvolution<>::suits(g))
        return DepthwiseConvolution<>(g, type).backward_weights(input, upstream, gradient);
    if constexpr (has_vectors)
        if (backward_weights_in_reverse(g, input, upstream, gradient)) return;
    DirectConvolution<>(with_long_rows(g), type).backward_weights(input, upstream, gradient);
}

} // namespace nabla::detail::NABLA_ISA
