// Moves a window of several planes into scratch memory with the planes side by side, so that a vector holds one pixel
// of each, and back. In that order every pixel is as easy to reach as any other, whatever the stride or the padding.
#pragma once

#include "blocks.hpp"

namespace nabla::detail::NABLA_ISA {

struct Planes {
    UntypedPointer data;
    Index count, stride, height, width;
};

/// Pixels whose first has the place (top, left) in the planes. Each has room for whole vectors.
struct LaneWindow {
    UntypedPointer data;
    Index top, rows, left, columns;
    Index pixel_stride, row_stride;
};

/// Calls `body(column)` for vectors that cover `count` columns. The last steps back to stay in range, if it can.
template <class V, class Body>
NABLA_INLINE void for_overlapping_vectors(Index count, const Body& body) {
    const Index last = std::max<Index>(count - V::width, 0);
    for (Index column = 0; column < count; column += V::width) body(std::min(column, last));
}

/// Fills a window, with zeros where it leaves the planes. Lanes past the last plane repeat it. The planes' rows and
/// columns are first moved `spread_y` and `spread_x` apart, with zeros between them.
struct GatherLanes {
    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(const Planes* source, const LaneWindow* target, Index spread_y, Index spread_x) {
        const Planes planes = *source;
        const LaneWindow window = *target;
        const Inside down(-window.top, spread_y, planes.height, window.rows);
        const Inside across(-window.left, spread_x, planes.width, window.columns);
        const Index top = down.begin * spread_y - window.top, left = across.begin * spread_x - window.left;
        const bool is_dense = spread_y * spread_x == 1 && across.size() > 0;
        for (Index plane = 0; plane < planes.count; plane += V::width) {
            for (Index row = 0; row < window.rows; ++row) {
                T* const to = window.data.as<T>() + row * window.row_stride + plane;
                const bool is_filled = is_dense && row >= top && row < top + down.size();
                const Index gap = is_filled ? left : 0, gap_end = is_filled ? left + across.size() : 0;
                for (Index i = 0; i < gap; ++i) V(0).store(to + i * window.pixel_stride);
                for (Index i = gap_end; i < window.columns; ++i) V(0).store(to + i * window.pixel_stride);
            }
            if (across.size() == 0) continue;
            for (Index row = 0; row < down.size(); ++row) {
                const T* const from = planes.data.as<T>() + plane * planes.stride + (down.begin + row) * planes.width;
                T* const to =
                    window.data.as<T>() + (top + row * spread_y) * window.row_stride + left * window.pixel_stride;
                gather_row<V>(from + across.begin, planes.stride, planes.count - plane, across.size(), to + plane,
                              spread_x * window.pixel_stride);
            }
        }
    }

private:
    template <class V, class T>
    NABLA_INLINE static void gather_row(const T* from, Index stride, Index planes, Index count, T* to, Index step) {
        const auto transpose = [&](Index column, auto span, Index lanes, Index pixels) NABLA_INLINE_LAMBDA {
            V square[V::width];
            const T* source = from + column;
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i) {
                square[i] = span.load(source);
                source = opaque(source + (i + 1 < lanes ? stride : 0));
            }
            V::transpose(square);
            T* target = to + column * step;
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i) {
                square[i].store(target);
                if (i + 1 == pixels) break;
                target = opaque(target + step);
            }
        };
        const Index pixels = std::min<Index>(count, V::width);
        if (has_cheap_masks<V> && planes >= V::width)
            for_overlapping_vectors<V>(count, [&](Index column) NABLA_INLINE_LAMBDA {
                transpose(column, PartialSpan<V>{pixels}, V::width, opaque(pixels));
            });
        else if (V::width == 1 || (!has_cheap_masks<V> && count >= V::width && planes >= V::width))
            for_overlapping_vectors<V>(count, [&](Index column) NABLA_INLINE_LAMBDA {
                transpose(column, WholeSpan<V>{}, V::width, V::width);
            });
        else
            for_overlapping_vectors<V>(count, [&](Index column) NABLA_INLINE_LAMBDA {
                transpose(column, PartialSpan<V>{pixels}, planes, pixels);
            });
    }
};

/// Writes the part of a window that lies in the planes, each plus its bias, if any. The window starts inside them.
/// `checksum` gets the sum of the window's values, some of them several times, which tells whether all are finite.
struct ScatterLanes {
    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(const LaneWindow* source, const void* bias, const Planes* target, double* checksum) {
        const LaneWindow window = *source;
        const Planes planes = *target;
        const Index rows = std::min(window.rows, planes.height - window.top);
        const Index count = std::min(window.columns, planes.width - window.left);
        V total(0);
        for (Index plane = 0; plane < planes.count; plane += V::width) {
            const Index lanes = std::min<Index>(V::width, planes.count - plane);
            const V shift = bias ? V::load(static_cast<const T*>(bias) + plane, lanes) : V(0);
            for (Index row = 0; row < rows; ++row) {
                const T* const from = window.data.as<T>() + row * window.row_stride + plane;
                T* const to =
                    planes.data.as<T>() + plane * planes.stride + (window.top + row) * planes.width + window.left;
                const auto transpose = [&](Index column, auto span, Index outputs, Index pixels) NABLA_INLINE_LAMBDA {
                    V square[V::width];
                    const T* pixel = from + column * window.pixel_stride;
                    NABLA_UNROLL
                    for (int i = 0; i < V::width; ++i) {
                        square[i] = V::load(pixel) + shift;
                        pixel = opaque(pixel + (i + 1 < pixels ? window.pixel_stride : 0));
                    }
                    V sum = square[0];
                    NABLA_UNROLL
                    for (int i = 1; i < V::width; ++i) sum = sum + square[i];
                    total = total + sum;
                    V::transpose(square);
                    T* place = to + column;
                    NABLA_UNROLL
                    for (int i = 0; i < V::width; ++i) {
                        if (!has_cheap_masks<V> && pixels == V::width) square[i].store(place);
                        else span.store(place, square[i]);
                        if (i + 1 == outputs) break;
                        place = opaque(place + planes.stride);
                    }
                };
                const Index pixels = std::min<Index>(count, V::width);
                if (V::width == 1 || (count >= V::width && lanes == V::width))
                    for_overlapping_vectors<V>(count, [&](Index column) NABLA_INLINE_LAMBDA {
                        transpose(column, WholeSpan<V>{}, V::width, V::width);
                    });
                else
                    for_overlapping_vectors<V>(count, [&](Index column) NABLA_INLINE_LAMBDA {
                        transpose(column, PartialSpan<V>{pixels}, lanes, pixels);
                    });
            }
        }
        *checksum = total.sum();
    }
};

NABLA_LAZY void gather_lanes(const Planes& planes, const LaneWindow& window, Index spread_y = 1, Index spread_x = 1) {
    call_for_size<GatherLanes>(window.data.element_size(), &planes, &window, spread_y, spread_x);
}

/// Returns the checksum.
NABLA_LAZY double scatter_lanes(const LaneWindow& window, const Planes& planes, UntypedPointer bias) {
    double checksum = 0;
    call_for_size<ScatterLanes>(window.data.element_size(), &window, bias.as<const void>(), &planes, &checksum);
    return checksum;
}

/// The same for `count` runs of `length` contiguous elements.
NABLA_LAZY NABLA_NOINLINE void gather_runs(UntypedPointer from, Index count, Index stride, Index length,
                                           UntypedPointer to, Index pixel_stride) {
    gather_lanes({from, count, stride, 1, length}, {to, 0, 1, 0, length, pixel_stride, 0});
}

NABLA_LAZY NABLA_NOINLINE void scatter_runs(UntypedPointer from, Index pixel_stride, UntypedPointer to, Index count,
                                            Index stride, Index length, UntypedPointer bias = nullptr) {
    scatter_lanes({from, 0, 1, 0, length, pixel_stride, 0}, {to, count, stride, 1, length}, bias);
}

} // namespace nabla::detail::NABLA_ISA
