// Carries images and filters from their planes to the points of Winograd's method, and back. On the way they pass
// through a small stage, where a vector holds one pixel of several planes (lanes.hpp).
#pragma once

#include "extras.hpp"
#include "lanes.hpp"
#include "winograd_product.hpp"

namespace nabla::detail::NABLA_ISA {

/// Some of the channels, or of the filters.
struct PlaneRange {
    Index first, count;

    /// The `number`th of the ranges of `length` into which `total` is cut. Past the last they are empty.
    static PlaneRange nth(Index number, Index length, Index total) {
        const Index first = std::min(number * length, total);
        return {first, std::min(length, total - first)};
    }
};

/// What one product sums over: some of the channels, and the 3x3 piece of each filter that starts at the tap (top,
/// left). A larger filter is cut into pieces that overlap by a tap, which counts as zero in the later piece: five taps
/// are (g0, g1, g2) and (0, g3, g4). No piece reaches past the filter, so no output meets anything outside its window.
/// Compare Huang et al., "DWM: A Decomposable Winograd Method for Convolution Acceleration" (2020).
struct FilterPiece {
    PlaneRange channels;
    Index top, left;

    /// Whether this row and column of the piece are zero. If so, they stay zero when it is transformed.
    bool is_zero_at(Index row, Index column) const { return (top > 0 && row == 0) || (left > 0 && column == 0); }
};

/// The products of a block of tiles with some of the filters. `in` is the first of a matrix for each chunk of channels.
struct FilterShare {
    PointMatrices in, out;
    Index tiles;
    PlaneRange filters;
};

/// Images become matrices with a row for each tile and a column for each plane, and weights matrices with a row for
/// each channel and a column for each filter.
NABLA_LAZY class WinogradStage {
public:
    using Matrices = PointMatrices;

    /// The outputs along a side of a tile.
    static constexpr Index step = OutputTransform::outputs;

    WinogradStage(const ConvGeometry& geometry, const ElementType& type, UntypedPointer memory)
        : g_(geometry), taps_(g_.y.kernel * g_.x.kernel), line_(type.line), memory_(memory) {}

    /// The elements of memory that a stage needs.
    static Index size_for(const ConvGeometry& g, const ElementType& type, const PixelBlock& tiles) {
        const WinogradStage stage(g, type, nullptr);
        const LaneWindow window = stage.window_of(tiles, Matrices::side);
        // Narrow weights are widened into a second piece before they are staged.
        return std::max(window.rows * window.row_stride, 2 * staged_channels * stage.taps_ * type.line);
    }

    NABLA_NOINLINE void load_input(UntypedPointer input, const PixelBlock& tiles, const FilterPiece& piece,
                                   const Matrices& to) const {
        const LaneWindow window = window_of(tiles, Matrices::side, g_.y.pad - piece.top, g_.x.pad - piece.left);
        for_planes(input, g_.in_channels, g_.y.input, g_.x.input, tiles, piece.channels, to,
                   [&](const Planes& planes, Index /* first */, const TileGrid& target) {
                       gather_lanes(planes, window);
                       transform_tiles<InputTransform>(tiles_of(window), target, tiles.rows, tiles.columns,
                                                       planes.count);
                   });
        // The product may read a few more rows, where a stale subnormal number would slow it.
        const Index extra = (MultiplyPoints::covered(tiles.size()) - tiles.size()) * line_;
        for (Index point = 0; extra > 0 && point < Matrices::points; ++point)
            for (Index panel = 0; panel < to.columns / line_; ++panel)
                fill_with_zeros(to.tiles(tiles.size(), panel).data + point * to.stride, extra);
    }

    /// Returns a sum of the outputs before the epilogue, which is finite only if they all are.
    NABLA_NOINLINE double store_output(const Matrices& from, const PixelBlock& tiles, PlaneRange filters,
                                       UntypedPointer bias, UntypedPointer output,
                                       const BlockEpilogue* epilogue) const {
        const LaneWindow window = window_of(tiles, step);
        double total = 0;
        for_planes(output, g_.out_channels, g_.y.output, g_.x.output, tiles, filters, from,
                   [&](const Planes& planes, Index first, const TileGrid& source) {
                       transform_tiles<OutputTransform>(source, tiles_of(window), tiles.rows, tiles.columns,
                                                        planes.count);
                       total += scatter_lanes(window, planes, bias ? bias + first : nullptr);
                       if (epilogue) finish(*epilogue, window, planes);
                   });
        return total;
    }

    /// With `reversed`, the geometry is a `reversed_convolution` and the weights are those of the original.
    void load_weights(UntypedPointer weights, bool reversed, const FilterPiece& piece, PlaneRange filters,
                      const Matrices& to) const {
        const MatrixView<const Untyped> block = weights_of(weights, reversed, piece.channels, filters);
        const Index filter_size = taps_ * line_, order = reversed ? -line_ : line_;
        const UntypedPointer first_tap = reversed ? memory_ + (filter_size - line_) : memory_;
        const TileGrid staged{first_tap + (piece.top * g_.x.kernel + piece.left) * order, g_.x.kernel * order, order, 0,
                              filter_size};
        for (Index j = 0; j < filters.count; j += line_) {
            for (Index i = 0; i < piece.channels.count; i += staged_channels) {
                const Index channels = std::min(staged_channels, piece.channels.count - i);
                const Index lanes = std::min(line_, filters.count - j);
                const MatrixView<const Untyped> own =
                    read_block(reversed ? block.block(i, j * taps_, channels, lanes * taps_)
                                        : block.block(j, i * taps_, lanes, channels * taps_),
                               filter_size, memory_ + staged_channels * filter_size);
                if (reversed)
                    gather_lanes({own.data, lanes, taps_, channels, own.row_stride},
                                 {memory_, 0, channels, 0, taps_, line_, filter_size});
                else gather_runs(own.data, lanes, own.row_stride, channels * taps_, memory_, line_);
                clear_shared_taps(piece, staged, channels);
                transform_tiles<FilterTransform>(staged, to.tiles(i, j / line_), 1, channels, lanes);
            }
        }
    }

    /// Where some of the weights lie. If a range is empty, so is the result.
    MatrixView<const Untyped> weights_of(UntypedPointer weights, bool reversed, PlaneRange channels,
                                         PlaneRange filters) const {
        if (channels.count == 0 || filters.count == 0) return {};
        const PlaneRange rows = reversed ? channels : filters, columns = reversed ? filters : channels;
        const Index pitch = (reversed ? g_.out_channels : g_.in_channels) * taps_;
        return {weights + rows.first * pitch + columns.first * taps_, rows.count, columns.count * taps_, pitch, 1};
    }

    NABLA_NOINLINE Upcoming input_of(UntypedPointer input, const PixelBlock& tiles, PlaneRange channels) const {
        const Index extent = g_.y.kernel + step - 1;
        return part_of(input, g_.in_channels, g_.y.input, g_.x.input, tiles, channels,
                       window_of(tiles, extent, g_.y.pad, g_.x.pad));
    }

    Upcoming output_of(UntypedPointer output, const PixelBlock& tiles, PlaneRange filters) const {
        return part_of(output, g_.out_channels, g_.y.output, g_.x.output, tiles, filters, window_of(tiles, step));
    }

private:
    /// The stage holds the planes or filters that fill a cache line, and this many channels of those filters.
    static constexpr Index staged_channels = 16;

    /// The pixels under tiles that have `extent` of them to a side.
    LaneWindow window_of(const PixelBlock& tiles, Index extent, Index pad_y = 0, Index pad_x = 0) const {
        const Index rows = (tiles.rows - 1) * step + extent, columns = (tiles.columns - 1) * step + extent;
        return {memory_, tiles.top * step - pad_y, rows, tiles.left * step - pad_x, columns, line_, columns * line_};
    }

    TileGrid tiles_of(const LaneWindow& window) const {
        return {window.data, window.row_stride, line_, step * window.row_stride, step * line_};
    }

    /// The memory under a window. A piece of a long row is left to the processor, which sees that it is a stream.
    static Upcoming part_of(UntypedPointer images, Index planes, Index height, Index width, const PixelBlock& tiles,
                            PlaneRange range, const LaneWindow& window) {
        if (window.columns < width - 2) return {};
        return rows_of_planes(images + (tiles.image * planes + range.first) * height * width, tiles.images, planes,
                              range.count, height, width, window.top, window.rows);
    }

    /// Whole rows follow each other. A block that has less has only one row of tiles.
    static void finish(const BlockEpilogue& epilogue, const LaneWindow& window, const Planes& planes) {
        const Index rows = std::min(window.rows, planes.height - window.top);
        const Index columns = std::min(window.columns, planes.width - window.left);
        const Index joined = columns == planes.width ? rows : 1;
        for (Index row = 0; row < rows; row += joined)
            finish_runs(&epilogue, planes.data + ((window.top + row) * planes.width + window.left), planes.count,
                        joined * columns, planes.stride);
    }

    static void clear_shared_taps(const FilterPiece& piece, const TileGrid& staged, Index channels) {
        for (Index row = 0; row < FilterTransform::inputs; ++row)
            for (Index column = 0; column < FilterTransform::inputs; ++column)
                for (Index i = 0; piece.is_zero_at(row, column) && i < channels; ++i)
                    std::memset(
                        (staged.data + (i * staged.across + row * staged.row + column * staged.column)).as<void>(), 0,
                        64);
    }

    /// Calls `body(planes, the number of the first, their tiles in the matrices)` for as many as the stage holds.
    template <class Body>
    void for_planes(UntypedPointer images, Index planes, Index height, Index width, const PixelBlock& tiles,
                    PlaneRange range, const Matrices& matrices, const Body& body) const {
        for (Index i = 0; i < tiles.images; ++i)
            for (Index j = 0; j < range.count; j += line_)
                body(Planes{images + ((tiles.image + i) * planes + range.first + j) * height * width,
                            std::min(line_, range.count - j), height * width, height, width},
                     range.first + j, matrices.tiles(i * tiles.rows * tiles.columns, j / line_, tiles.columns));
    }

    const ConvGeometry& g_;
    Index taps_; ///< of a filter
    Index line_; ///< the elements in a cache line
    UntypedPointer memory_;
};

} // namespace nabla::detail::NABLA_ISA
