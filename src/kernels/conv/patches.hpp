// A convolution is a matrix product with the image's patch matrix, which has a row for each channel and tap and a
// column for each output pixel (Chellapilla, Puri and Simard, "High Performance Convolutional Neural Networks for
// Document Processing", 2006). That matrix never exists whole: these kernels move one block of it at a time.
//
// Taps that are one stride below each other read the same values, one output row later. So they share one copy of the
// image, in which their rows overlap (Cho and Brand, "MEC: Memory-efficient Convolution for Deep Neural Network",
// 2017).
#pragma once

#include "blocks.hpp"

namespace nabla::detail::NABLA_ISA {

/// Where the patches of a block of output pixels lie in scratch memory. The pixels go by row, then image, then column.
struct PatchLayout {
    const ConvGeometry& geometry;
    PixelBlock block;
    Index phases;    ///< the rows of taps that have copies of their own
    Index copy_rows; ///< the block's, and those below it that the lower taps read
    Index pitch, copy_size, channel_size;

    NABLA_NOINLINE PatchLayout(const ConvGeometry& g, const PixelBlock& pixels, const ElementType& type)
        : geometry(g), block(pixels), phases(phases_of(g.y)), copy_rows(block.rows + (g.y.kernel - 1) / phases),
          pitch(block.images * block.columns), copy_size(with_room(copy_rows * pitch, type)),
          channel_size(phases * g.x.kernel * copy_size) {}

    static Index phases_of(const WindowAxis& y) { return y.dilation == 1 ? std::min(y.stride, y.kernel) : y.kernel; }

    /// Where each row of the patch matrix starts.
    NABLA_NOINLINE void write_offsets(Index channels, Index* offsets) const {
        const Index across = geometry.x.kernel, taps = geometry.y.kernel * across;
        for (Index y = 0; y < geometry.y.kernel; ++y)
            for (Index x = 0, first = y % phases * across * copy_size + y / phases * pitch; x < across; ++x)
                offsets[y * across + x] = first + x * copy_size;
        for (Index i = taps; i < channels * taps; ++i) offsets[i] = offsets[i - taps] + channel_size;
    }

    /// The image row that the first row of a phase's copies stands for.
    Index top(Index phase) const {
        return block.top * geometry.y.stride + phase * geometry.y.dilation - geometry.y.pad;
    }
    Index left(Index tap) const { return block.left * geometry.x.stride + tap * geometry.x.dilation - geometry.x.pad; }

    /// After each copy there is room for a vector.
    static Index with_room(Index size, const ElementType& type) {
        return type.lanes == 1 ? size : type.padded(size + 2 * type.lanes);
    }
};

/// A vector that starts at element `start` of a row, with zeros where it leaves the row.
template <class V>
struct ClippedVector {
    Inside lanes;
    Index first;

    NABLA_INLINE ClippedVector(Index start, Index extent)
        : lanes(start, 1, V::width, extent), first(lanes.size() > 0 ? start + lanes.begin : 0) {}

    NABLA_INLINE V load(const typename V::Element* row) const {
        return V::load_into(row + first, lanes.begin, lanes.size());
    }
};

/// Fills the copies of some channels (im2col). `image` is the first of them, in the block's first image.
struct UnfoldPatches {
    template <class V, class T>
    NABLA_INLINE static void run(const PatchLayout* pointer, const T* image, Index channels, T* copies) {
        const PatchLayout layout = *pointer;
        const WindowAxis y = layout.geometry.y, x = layout.geometry.x;
        const Index plane = y.input * x.input;
        for (Index phase = 0; phase < layout.phases; ++phase) {
            const Inside inside(layout.top(phase), y.stride, layout.copy_rows, y.input);
            for (Index tap = 0; tap < x.kernel; ++tap) {
                T* const copy = copies + (phase * x.kernel + tap) * layout.copy_size;
                const auto clear = [&](Index begin, Index end) NABLA_INLINE_LAMBDA {
                    for (Index i = begin; i < end; i += V::width)
                        for (Index j = 0; j < channels; ++j) V(0).store(copy + j * layout.channel_size + i);
                };
                clear(0, inside.begin * layout.pitch);
                if (inside.size() > 0)
                    unfold_rows<V, T>({image + (layout.top(phase) + inside.begin * y.stride) * x.input,
                                       copy + inside.begin * layout.pitch, channels, plane, layout.channel_size,
                                       inside.size(), y.stride * x.input, layout.block.images,
                                       layout.geometry.in_channels * plane, layout.block.columns},
                                      layout.left(tap), x.stride, x.input);
                // Products read a little past the end, where a stale subnormal number would slow them.
                clear(inside.end * layout.pitch, layout.copy_rows * layout.pitch + V::width - 1);
            }
        }
    }

private:
    /// The rows that one tap copies.
    template <class T>
    struct Rows {
        const T* from;
        T* to;
        Index channels, plane, channel_size, rows, row_step, images, image_size, columns;

        template <class Copy>
        NABLA_INLINE void each(const Copy& copy) const {
            // The copies go by row, then image. With one image the rows become the inner loop, to keep that long.
            const Index outer = images == 1 ? 1 : rows, inner = images == 1 ? rows : images;
            const Index inner_step = images == 1 ? row_step : image_size;
            for (Index channel = 0; channel < channels; ++channel) {
                T* target = to + channel * channel_size;
                for (Index i = 0; i < outer; ++i)
                    for (Index j = 0; j < inner; ++j, target += columns)
                        copy(from + channel * plane + i * row_step + j * inner_step, target);
            }
        }
    };

    template <class V, class T>
    NABLA_INLINE static void unfold_rows(const Rows<T>& rows, Index left, Index stride, Index width) {
        if (V::width > 1 && stride == 1) return unfold_vectors<V, 1>(rows, left, width);
        if (V::width > 1 && stride == 2) return unfold_vectors<V, 2>(rows, left, width);
        const Inside inside(left, stride, rows.columns, width);
        rows.each([&](const T* row, T* to) NABLA_INLINE_LAMBDA {
            for (Index i = 0; i < rows.columns; ++i)
                to[i] = i >= inside.begin && i < inside.end ? row[left + i * stride] : T{0};
        });
    }

    template <class V>
    NABLA_INLINE static V evens(const V& first, const V& second) {
        V even = first, odd = second;
        V::unzip(even, odd);
        return even;
    }

    /// A row's last vector spills into the next row, so this goes from right to left.
    template <class V, int Stride, class T>
    NABLA_INLINE static void unfold_vectors(const Rows<T>& rows, Index left, Index width) {
        constexpr Index reach = Stride * V::width;
        const Index vectors = divide_up(rows.columns, V::width);
        const Inside whole(left, reach, vectors, std::max<Index>(width - reach + 1, 0)); // those that need no mask
        for (Index vector = vectors - 1; vector >= 0; --vector) {
            if (vector >= whole.begin && vector < whole.end) {
                const Index begin = whole.begin * V::width, end = whole.end * V::width;
                rows.each([&](const T* row, T* to) NABLA_INLINE_LAMBDA {
                    for (Index i = begin; i < end; i += V::width) {
                        const T* const from = row + (left + i * Stride);
                        V value = V::load(from);
                        if constexpr (Stride == 2) value = evens(value, V::load(from + V::width));
                        value.store(to + i);
                    }
                });
                vector = whole.begin;
            } else {
                const ClippedVector<V> low(left + vector * reach, width), high(left + vector * reach + V::width, width);
                rows.each([&](const T* row, T* to) NABLA_INLINE_LAMBDA {
                    V value = low.load(row);
                    if constexpr (Stride == 2) value = evens(value, high.load(row));
                    value.store(to + vector * V::width);
                });
            }
        }
    }
};

/// Adds each element of the copies to the place in the image that it stands for (col2im).
struct FoldPatches {
    template <class V, class T>
    NABLA_INLINE static void run(const PatchLayout* pointer, const T* copies, Index channels, T* image) {
        const PatchLayout layout = *pointer;
        const WindowAxis y = layout.geometry.y, x = layout.geometry.x;
        const Index plane = y.input * x.input, image_size = layout.geometry.in_channels * plane;
        for (Index channel = 0; channel < channels; ++channel) {
            for (Index phase = 0; phase < layout.phases; ++phase) {
                const Inside rows(layout.top(phase), y.stride, layout.copy_rows, y.input);
                if (rows.size() == 0) continue;
                const T* const from = copies + channel * layout.channel_size + phase * x.kernel * layout.copy_size +
                                      rows.begin * layout.pitch;
                T* const to = image + channel * plane + (layout.top(phase) + rows.begin * y.stride) * x.input;
                for (Index i = 0; i < layout.block.images; ++i) {
                    const T* const source = from + i * layout.block.columns;
                    if constexpr (V::width > 1) {
                        // Vectors would mostly be empty between taps that are far apart.
                        if (x.stride <= 2 && x.dilation <= layout.block.columns) {
                            if (x.stride == 1) fold_vectors<V, 1>(layout, source, rows.size(), to + i * image_size);
                            else fold_vectors<V, 2>(layout, source, rows.size(), to + i * image_size);
                            continue;
                        }
                    }
                    fold_elements(layout, source, rows.size(), to + i * image_size);
                }
            }
        }
    }

private:
    template <class T>
    NABLA_INLINE static void fold_elements(const PatchLayout& layout, const T* from, Index rows, T* to) {
        const WindowAxis y = layout.geometry.y, x = layout.geometry.x;
        for (Index tap = 0; tap < x.kernel; ++tap, from += layout.copy_size) {
            const Index left = layout.left(tap);
            const Inside columns(left, x.stride, layout.block.columns, x.input);
            for (Index row = 0; row < rows; ++row)
                for (Index i = columns.begin; i < columns.end; ++i)
                    to[row * y.stride * x.input + left + i * x.stride] += from[row * layout.pitch + i];
        }
    }

    /// Sums all that a piece of the image gets, and then adds it once: stores that overlap would wait for each other.
    template <class V, int Stride, class T>
    NABLA_INLINE static void fold_vectors(const PatchLayout& layout, const T* from, Index rows, T* to) {
        const WindowAxis y = layout.geometry.y, x = layout.geometry.x;
        const Index columns = layout.block.columns;
        const Index end = std::min(x.input, layout.left(x.kernel - 1) + (columns - 1) * Stride + 1);
        constexpr int band = 4; // rows that share the work of clipping
        for (Index row = 0; row < rows; row += band) {
            for (Index column = std::max<Index>(layout.left(0), 0); column < end; column += Stride * V::width) {
                V sums[to_size(Stride)][to_size(band)];
                NABLA_UNROLL
                for (int parity = 0; parity < Stride; ++parity) {
                    NABLA_UNROLL
                    for (int i = 0; i < band; ++i) sums[parity][i] = V(0);
                    for (Index tap = 0; tap < x.kernel; ++tap) {
                        const Index distance = column + parity - layout.left(tap);
                        if (distance % Stride != 0) continue;
                        const ClippedVector<V> source(distance / Stride, columns);
                        const T* const copy = from + tap * layout.copy_size;
                        NABLA_UNROLL
                        for (int i = 0; i < band; ++i)
                            sums[parity][i] =
                                sums[parity][i] + source.load(copy + std::min(row + i, rows - 1) * layout.pitch);
                    }
                }
                T pieces[band][to_size(Stride * V::width)];
                NABLA_UNROLL
                for (int i = 0; i < band; ++i) {
                    if constexpr (Stride == 2) V::zip(sums[0][i], sums[1][i]);
                    NABLA_UNROLL
                    for (int half = 0; half < Stride; ++half) sums[half][i].store(pieces[i] + half * V::width);
                }
                for (Index i = 0; i < std::min<Index>(band, rows - row); ++i) {
                    T* const place = to + (row + i) * y.stride * x.input + column;
                    for_vectors<V>(std::min<Index>(Stride * V::width, x.input - column),
                                   [&](Index j, auto span) NABLA_INLINE_LAMBDA {
                                       span.store(place + j, span.load(place + j) + V::load(pieces[i] + j));
                                   });
                }
            }
        }
    }
};

// Moving patches is the smaller part of a convolution's time, but a large part of its code. So F64 moves one element at
// a time, and folding, which only the gradient of a strided convolution needs much, does without AVX-512.
// The dtypes are template parameters only so that a program that calls neither function compiles none of their kernels.

template <class F32 = float, class F64 = double>
NABLA_NOINLINE void unfold_patches(const PatchLayout& layout, UntypedPointer image, Index channels,
                                   UntypedPointer copies) {
    if (copies.element_size() == sizeof(F32))
        widest_call<UnfoldPatches, F32>(&layout, image.as<const F32>(), channels, copies.as<F32>());
    else enter<UnfoldPatches, Lane<F64>>(&layout, image.as<const F64>(), channels, copies.as<F64>());
}

template <class F32 = float, class F64 = double>
void fold_patches(const PatchLayout& layout, UntypedPointer copies, Index channels, UntypedPointer image) {
    if (copies.element_size() == sizeof(F32))
        simd_call<FoldPatches, F32>(&layout, copies.as<const F32>(), channels, image.as<F32>());
    else enter_with<FoldPatches, Lane<F64>>(&layout, copies.as<const F64>(), channels, image.as<F64>());
}

} // namespace nabla::detail::NABLA_ISA
