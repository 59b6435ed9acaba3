// A copy of the input of a convolution in which each tap reads one contiguous run, for all its outputs.
//
// The padding is written out, and under a stride the positions are sorted into phases by their remainder. The windows
// of a line of outputs then start at neighbouring bytes, and those of the next line one `pitch` further. The few starts
// in between belong to no output: they are computed with the others, and dropped.
#pragma once

#include "problem.hpp"

namespace nabla::detail::NABLA_ISA {

/// Position i of phase p holds the input that tap p reads for output i. Tap p + `phases` reads the same phase, `shift`
/// positions further on.
struct PhasedAxis {
    WindowAxis window;
    Index phases = 1, shift, extent;

    explicit PhasedAxis(const WindowAxis& axis) : window(axis) {
        while (phases < axis.kernel && phases * axis.dilation % axis.stride != 0) ++phases;
        shift = phases * axis.dilation / axis.stride;
        if (shift > axis.output) phases = axis.kernel; // the taps share nothing
        extent = axis.output + (axis.kernel - 1) / phases * shift;
    }

    /// The positions of a phase that are not padding, and the input at the first of them.
    struct Inside {
        Index first, count, input;
    };
    Inside inside(Index phase) const {
        const Index start = phase * window.dilation - window.pad;
        const auto below = [&](Index input) {
            return std::min(extent, divide_up(std::max<Index>(input - start, 0), window.stride));
        };
        return {below(0), below(window.input) - below(0), start + below(0) * window.stride};
    }
};

/// Rows of bytes in several planes, and where they are copied to.
struct RowCopy {
    const std::uint8_t* from;
    std::uint8_t* to;
    Index planes, from_plane, to_plane;
    Index rows, from_row, to_row;
    Index count, stride;
    std::uint8_t flip;

    /// Loops of a fixed length become vector code. An element of two bytes stands for a stride of 2, and then the last
    /// byte is copied alone, since nothing may follow it.
    template <class Element, int Length>
    NABLA_NOINLINE static void in_pieces(const RowCopy c) {
        constexpr bool skips = sizeof(Element) == 2;
        const Index last = c.count - Length - skips, step = Length == 1 ? c.stride : Index{sizeof(Element)};
        for (Index plane = 0; plane < c.planes; ++plane)
            for (Index row = 0; row < c.rows; ++row) {
                const std::uint8_t* const source = c.from + plane * c.from_plane + row * c.from_row;
                std::uint8_t* const target = c.to + plane * c.to_plane + row * c.to_row;
                for (Index i = 0; i < last; i += Length)
                    copy_piece<Element, Length>(source + i * step, target + i, c.flip);
                copy_piece<Element, Length>(source + last * step, target + last, c.flip);
                if constexpr (skips) target[c.count - 1] = source[2 * c.count - 2] ^ c.flip;
            }
    }

    template <class Element, int Length>
    NABLA_INLINE static void copy_piece(const std::uint8_t* source, std::uint8_t* target, std::uint8_t bits) {
        Element elements[to_size(Length)];
        std::uint8_t bytes[to_size(Length)];
        std::memcpy(elements, source, sizeof elements);
        const Element one = 1;
        const int shift = *reinterpret_cast<const std::uint8_t*>(&one) == 1 ? 0 : 8; // to the first byte in memory
        for (int i = 0; i < Length; ++i) bytes[i] = static_cast<std::uint8_t>((elements[i] >> shift) ^ bits);
        std::memcpy(target, bytes, sizeof bytes);
    }

    NABLA_LAZY void run() const {
        if (stride == 1 && count >= 16) in_pieces<std::uint8_t, 16>(*this);
        else if (stride == 1 && count >= 8) in_pieces<std::uint8_t, 8>(*this);
        else if (stride == 1 && count >= 4) in_pieces<std::uint8_t, 4>(*this);
        else if (stride == 2 && count > 16) in_pieces<std::uint16_t, 16>(*this);
        else if (stride == 2 && count > 8) in_pieces<std::uint16_t, 8>(*this);
        else in_pieces<std::uint8_t, 1>(*this);
    }
};

struct PhasedPlanes {
    /// Kernels read up to this many bytes beyond the last plane.
    static constexpr Index slack = 128;

    PhasedAxis y, x;

    explicit PhasedPlanes(const ConvGeometry& g) : y(g.y), x(g.x) {}

    Index pitch() const { return x.extent; }
    Index plane_size() const { return y.phases * x.phases * y.extent * x.extent; }
    /// From the first window's start to the last one's.
    Index starts() const { return (y.window.output - 1) * pitch() + x.window.output; }

    /// Where a tap's run begins in a plane.
    Index offset_of(Index row, Index column) const {
        const Index phase = row % y.phases * x.phases + column % x.phases;
        return (phase * y.extent + row / y.phases * y.shift) * pitch() + column / x.phases * x.shift;
    }

    /// Copies `count` planes, each byte `^ flip`. It leaves the padding as it is.
    NABLA_LAZY void copy(const std::uint8_t* from, Index count, std::uint8_t flip, std::uint8_t* to) const {
        const Index width = x.window.input;
        for (Index i = 0; i < y.phases; ++i)
            for (Index j = 0; j < x.phases; ++j) {
                const PhasedAxis::Inside rows = y.inside(i), columns = x.inside(j);
                if (rows.count == 0 || columns.count == 0) continue;
                RowCopy{from + rows.input * width + columns.input,
                        to + offset_of(i, j) + rows.first * pitch() + columns.first,
                        count,
                        y.window.input * width,
                        plane_size(),
                        rows.count,
                        y.window.stride * width,
                        pitch(),
                        columns.count,
                        x.window.stride,
                        flip}
                    .run();
            }
    }
};

} // namespace nabla::detail::NABLA_ISA
