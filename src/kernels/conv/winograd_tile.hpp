// The transforms of Winograd's F(2x2, 3x3) (Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", 2016).
// Along one axis, two outputs of a filter g take four multiplications, where the direct way takes six:
//
//     m0 = (x0 - x2) * g0                      y0 = m0 + m1 + m2
//     m1 = (x1 + x2) * (g0 + g1 + g2) / 2      y1 = m1 - m2 - m3
//     m2 = (x2 - x1) * (g0 - g1 + g2) / 2
//     m3 = (x1 - x3) * g2
//
// y0 never meets x3, nor y1 x0, so nothing outside an output's window can reach it, not even as a rounding error. And
// halving is exact, so small whole numbers give exact results. Larger tiles would be faster, but have neither property.
#pragma once

#include "blocks.hpp"

namespace nabla::detail::NABLA_ISA {

struct InputTransform {
    static constexpr int inputs = 4, outputs = 4;

    template <class V>
    NABLA_INLINE static void apply(const V* x, V* out) {
        out[0] = x[0] - x[2];
        out[1] = x[1] + x[2];
        out[2] = x[2] - x[1];
        out[3] = x[1] - x[3];
    }
};

struct FilterTransform {
    static constexpr int inputs = 3, outputs = 4;

    template <class V>
    NABLA_INLINE static void apply(const V* g, V* out) {
        const V ends = V(0.5) * (g[0] + g[2]);
        out[0] = g[0];
        out[1] = V::fma(V(0.5), g[1], ends);
        out[2] = V::fma(V(-0.5), g[1], ends);
        out[3] = g[2];
    }
};

struct OutputTransform {
    static constexpr int inputs = 4, outputs = 2;

    template <class V>
    NABLA_INLINE static void apply(const V* m, V* y) {
        y[0] = m[0] + (m[1] + m[2]);
        y[1] = (m[1] - m[2]) - m[3];
    }
};

/// A grid of square tiles, whose elements are runs of lanes.
struct TileGrid {
    UntypedPointer data;
    Index row, column;  ///< the steps inside a tile
    Index down, across; ///< and from one tile to the next
};

/// Applies a transform along both axes of each tile.
template <class Transform>
struct TransformTiles {
    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(const TileGrid* source, const TileGrid* target, Index rows, Index columns,
                                 Index lanes) {
        if constexpr (V::width > 1) {
            const TileGrid from = *source, to = *target;
            for (Index row = 0; row < rows; ++row)
                for (Index column = 0; column < columns; ++column)
                    for (Index lane = 0; lane < lanes; lane += V::width)
                        transform<V>(from.data.as<T>() + row * from.down + column * from.across + lane, from,
                                     to.data.as<T>() + row * to.down + column * to.across + lane, to);
        }
    }

private:
    template <class V, class T>
    NABLA_INLINE static void transform(const T* source, const TileGrid& from, T* target, const TileGrid& to) {
        constexpr int inputs = Transform::inputs, outputs = Transform::outputs;
        V halfway[to_size(inputs)][to_size(outputs)], in[to_size(inputs)], out[to_size(outputs)];
        NABLA_UNROLL
        for (int j = 0; j < inputs; ++j) {
            const T* element = source = opaque(source + (j > 0 ? from.column : 0));
            NABLA_UNROLL
            for (int i = 0; i < inputs; ++i) {
                in[i] = V::load(element);
                element = opaque(element + (i + 1 < inputs ? from.row : 0));
            }
            Transform::apply(in, halfway[j]);
        }
        NABLA_UNROLL
        for (int i = 0; i < outputs; ++i) {
            T* element = target = opaque(target + (i > 0 ? to.row : 0));
            NABLA_UNROLL
            for (int j = 0; j < inputs; ++j) in[j] = halfway[j][i];
            Transform::apply(in, out);
            NABLA_UNROLL
            for (int j = 0; j < outputs; ++j) {
                out[j].store(element);
                element = opaque(element + (j + 1 < outputs ? to.column : 0));
            }
        }
    }
};

template <class Transform>
void transform_tiles(const TileGrid& from, const TileGrid& to, Index rows, Index columns, Index lanes) {
    call_for_size<TransformTiles<Transform>>(to.data.element_size(), &from, &to, rows, columns, lanes);
}

} // namespace nabla::detail::NABLA_ISA
