// The convolution of compact builds. It copies one window at a time, and takes its dot product with each filter.
#pragma once

#include "../../core/memory.hpp"
#include "../gemm/compact.hpp"
#include "geometry.hpp"

namespace nabla::detail::NABLA_ISA {

/// Writes what the window with this top left corner covers in each of `count` planes, with zeros for the padding.
template <class T>
void copy_window(const ConvGeometry& g, const T* planes, std::size_t count, Index top, Index left, T* window) {
    const std::size_t area = to_size(g.y.input * g.x.input), taps = to_size(g.y.kernel * g.x.kernel);
    const Index bottom = top + g.y.kernel * g.y.dilation, right = left + g.x.kernel * g.x.dilation;
    for (Index row = top; row < bottom; row += g.y.dilation) {
        const Index width = row >= 0 && row < g.y.input ? g.x.input : 0;
        for (Index column = left; column < right; column += g.x.dilation, ++window) {
            if (column >= 0 && column < width) {
                const T* const source = planes + row * width + column;
                for (std::size_t plane = 0; plane < count; ++plane) window[plane * taps] = source[plane * area];
            } else {
                for (std::size_t plane = 0; plane < count; ++plane) window[plane * taps] = 0;
            }
        }
    }
}

template <class T>
void convolve_compactly(const ConvGeometry& g, const T* input, UntypedPointer weights, const T* bias, T* output) {
    const std::size_t filters = to_size(g.out_channels), filters_of_group = to_size(g.out_channels / g.groups);
    const std::size_t pixels = to_size(g.y.output * g.x.output);
    const Index depth = g.in_channels / g.groups * g.y.kernel * g.x.kernel;
    const Workspace<T> window(g.groups * depth);
    for (Index image = 0; image < g.batch; ++image) {
        T* pixel = output + to_size(image) * filters * pixels;
        for (Index row = 0; row < g.y.output; ++row)
            for (Index column = 0; column < g.x.output; ++column, ++pixel) {
                copy_window(g, input + image * g.in_channels * g.y.input * g.x.input, to_size(g.in_channels),
                            row * g.y.stride - g.y.pad, column * g.x.stride - g.x.pad, window.data());
                UntypedPointer filter = weights;
                for (std::size_t i = 0; i < filters; ++i, filter += depth) {
                    const T* const group = window.data() + i / filters_of_group * to_size(depth);
                    pixel[i * pixels] = untyped_dot<T>(filter, 1, group, 1, depth) + (bias ? bias[i] : 0);
                }
            }
    }
}

} // namespace nabla::detail::NABLA_ISA
