// Winograd's convolution without stride, for filters of 3, 5 or 7 taps a side. Once tiles and filters are transformed
// (winograd_tile.hpp), the sum over the channels is a matrix product at each of a tile's 16 points:
//
//     output[tile][filter] = input[tile][channel] * weights[channel][filter]
//
// It serves the forward pass and the gradient for the input. For the gradient of the weights, the same transforms would
// spread the rounding error of each tap to its neighbours, so that one is always computed directly.
#pragma once

#include "winograd_stage.hpp"

namespace nabla::detail::NABLA_ISA {

/// No extent is zero.
NABLA_LAZY class WinogradConvolution {
public:
    /// Whether this method is faster than the direct one, and safe for these weights. The images have no say in it.
    /// With `reversed`, here and below, the geometry is a `reversed_convolution` and the weights are the original's.
    template <class T>
    static bool suits(const ConvGeometry& g, UntypedPointer weights, bool reversed = false) {
        return is_faster(g, vector_width<T>()) && has_safe_filters<T>(g, weights, reversed);
    }

    WinogradConvolution(const ConvGeometry& geometry, const ElementType& type)
        : g_(geometry), type_(type), channels_(g_.in_channels), filters_(g_.out_channels) {}

    /// Returns whether every output is sure to be finite. One that is not must be computed again directly, because the
    /// transforms turn an infinity into NaN, and can overflow where the result does not.
    NABLA_NOINLINE bool forward(UntypedPointer input, UntypedPointer weights, UntypedPointer bias,
                                UntypedPointer output, const ConvExtras& extras, bool reversed = false) const {
        const Operands operands{input, weights, bias, output, extras, reversed};
        // Transformed weights are kept for all blocks only if they take little more memory than the images do.
        const Index depth = pieces(g_) * channels_, images = g_.batch * (input_size(g_) + output_size(g_));
        const PixelBlocks short_blocks = blocks_of(std::clamp<Index>(4096 / (depth + filters_), 48, 128));
        if (short_blocks.count() > 2 && points * depth * filters_ <= 2 * images)
            return forward_by_blocks(operands, Plan(*this, short_blocks, 128, most_in_share));
        // Otherwise each block transforms them again, which only a long block repays.
        const PixelBlocks long_blocks = blocks_of(std::clamp<Index>(32768 / depth, 64, 128));
        return forward_by_filters(operands, Plan(*this, long_blocks, 64, most_in_share));
    }

    /// Whether this method applies and costs less, counted in multiplications.
    NABLA_NOINLINE static bool is_faster(const ConvGeometry& g, Index width) {
        const auto fits = [](const WindowAxis& axis) {
            return (axis.kernel == 3 || axis.kernel == 5 || axis.kernel == 7) && axis.stride == 1 &&
                   axis.dilation == 1 && axis.input > 0;
        };
        if (g.groups != 1 || !fits(g.y) || !fits(g.x)) return false;
        const auto real = [](Index count) { return static_cast<double>(count); };
        const double channels = real(round_up(g.in_channels, width)), filters = real(round_up(g.out_channels, width));
        const double tiles = real(g.batch * divide_up(g.y.output, Stage::step) * divide_up(g.x.output, Stage::step));
        const double direct = real(g.batch * g.y.output * g.x.output) * real(weight_count(g));
        // Along an axis, the first piece has four points that are not zero, and each further piece three.
        const double products = real((g.y.kernel / 2 * 3 + 1) * (g.x.kernel / 2 * 3 + 1)) * channels * filters;
        const double image_transforms = 100 * (real(pieces(g)) * channels + filters);
        const double filter_transforms = real(pieces(g) * (44 + 4 * g.y.kernel * g.x.kernel)) * channels * filters;
        const double cost = tiles * (1.05 * products + image_transforms) + filter_transforms;
        // A tiny convolution has too little time to gain for the workspace that it would take.
        return width > 1 && direct > (1 << 19) && cost < direct;
    }

    /// Where this method `is_faster`, whether it gains from winograd_packed.hpp. That kernel takes `strip` filters at a
    /// time, and needs vectors as wide as a cache line.
    bool gains_from_packing(Index strip) const {
        const Index tiles = g_.batch * divide_up(g_.y.output, Stage::step) * divide_up(g_.x.output, Stage::step);
        return pieces(g_) == 1 && tiles <= 32 && type_.lanes == type_.line && filters_ % strip == 0 &&
               pitch(filters_, most_in_share) % strip == 0;
    }

private:
    using Stage = WinogradStage<>;
    using Matrices = PointMatrices;
    static constexpr Index points = Matrices::points, most_in_share = 64;

    struct Operands {
        UntypedPointer input, weights, bias, output;
        ConvExtras extras;
        bool reversed;
    };

    /// The tiles are cut into blocks, the filters into shares, and the channels into chunks, once for each piece of a
    /// filter. A product takes one of each.
    struct Plan {
        PixelBlocks blocks;
        Matrices in, out, weights;
        Index chunks, shares, stage_size, work;

        Plan(const WinogradConvolution& c, const PixelBlocks& tiles, Index most_channels, Index most_filters)
            : blocks(tiles),
              in(MultiplyPoints::covered(tiles.largest().size()), c.pitch(c.channels_, most_channels), c.type_),
              out(MultiplyPoints::covered(tiles.largest().size()), c.pitch(c.filters_, most_filters), c.type_),
              weights(in.columns, out.columns, c.type_), chunks(pieces(c.g_) * divide_up(c.channels_, in.columns)),
              shares(divide_up(c.filters_, out.columns)), stage_size(Stage::size_for(c.g_, c.type_, tiles.largest())),
              work(points * product_work(tiles.largest().size(), out.columns, in.columns)) {}
    };

    Index pitch(Index count, Index most) const { return round_up(even_piece(count, most, 1), type_.line); }

    /// How many 3x3 pieces a filter is cut into.
    static Index pieces(const ConvGeometry& g) { return (g.y.kernel / 2) * (g.x.kernel / 2); }

    /// Whether each filter has only zeros, or else weights of both signs and one that is not a whole number. The
    /// transforms subtract, so rounding could give an output the wrong sign where all of its terms have the same one,
    /// as in a count, a blur or a sum of squares. They also make quarters of whole numbers, whose sums stay exact a few
    /// bits further when they are formed directly. For learned filters the search ends within the first channel or two.
    template <class T>
    NABLA_NOINLINE static bool has_safe_filters(const ConvGeometry& g, UntypedPointer weights, bool reversed) {
        const Index taps = g.y.kernel * g.x.kernel;
        const Index filter_stride = (reversed ? 1 : g.in_channels) * taps;
        const Index channel_stride = (reversed ? g.out_channels : 1) * taps;
        for (Index filter = 0; filter < g.out_channels; ++filter) {
            prefetch(weights.as<char>(), (filter + 16) * filter_stride * weights.element_size());
            T least = 0, most = 0;
            bool has_fraction = false, is_safe = false;
            for (Index channel = 0; channel < g.in_channels && !is_safe; ++channel) {
                T widened[7 * 7];
                const T* const plane =
                    read_line(weights + (filter * filter_stride + channel * channel_stride), taps, widened);
                for (Index tap = 0; tap < taps; ++tap) {
                    least = std::min(least, plane[tap]);
                    most = std::max(most, plane[tap]);
                    has_fraction = has_fraction || std::floor(plane[tap]) != plane[tap];
                }
                is_safe = least != 0 && most != 0 && has_fraction;
            }
            if (!is_safe && least != most) return false;
        }
        return true;
    }

    NABLA_NOINLINE FilterPiece chunk(const Plan& plan, Index number) const {
        const Index piece = number % pieces(g_), across = g_.x.kernel / 2;
        return {PlaneRange::nth(number / pieces(g_), plan.in.columns, channels_), piece / across * 2,
                piece % across * 2};
    }

    PlaneRange share(const Plan& plan, Index number) const {
        return PlaneRange::nth(number, plan.out.columns, filters_);
    }

    PixelBlocks blocks_of(Index tiles) const {
        return {g_.batch, divide_up(g_.y.output, Stage::step), divide_up(g_.x.output, Stage::step), tiles};
    }

    /// Transforms all weights first. Then each task does a block.
    bool forward_by_blocks(const Operands& operands, const Plan& plan) const {
        const Index count = plan.shares * plan.chunks;
        const UntypedWorkspace weights(count * plan.weights.size(), type_.size);
        const Team preparers(count, plan.weights.size()), team(plan.blocks.count(), count * plan.work);
        const TeamScratch stages(team.size() < preparers.size() ? preparers : team, type_.size, plan.stage_size);
        const TeamScratch scratch(team, type_.size, plan.chunks * plan.in.size(), plan.out.size());
        preparers.run([&](Index task, int worker) {
            Stage(g_, type_, stages(worker, 0))
                .load_weights(operands.weights, operands.reversed, chunk(plan, task % plan.chunks),
                              share(plan, task / plan.chunks), plan.weights.at(weights.data(), task));
        });
        return run_checked(team, [&](Index task, int worker) {
            const Stage stage(g_, type_, stages(worker, 0));
            const PixelBlock tiles = plan.blocks[task];
            const Matrices sums = plan.out.at(scratch(worker, 1));
            const UntypedPointer in = scratch(worker, 0);
            double total = 0;
            for (Index i = 0; i < plan.chunks; ++i)
                stage.load_input(operands.input, tiles, chunk(plan, i), plan.in.at(in, i));
            for (Index j = 0; j < plan.shares; ++j) {
                for (Index i = 0; i < plan.chunks; ++i) {
                    const FilterPiece piece = chunk(plan, i);
                    PointProducts products =
                        products_of(plan.in.at(in, i), plan.weights.at(weights.data(), j * plan.chunks + i), sums,
                                    tiles.size(), share(plan, j).count, piece, i > 0);
                    if (i + 1 == plan.chunks) products.first = stage.output_of(operands.output, tiles, share(plan, j));
                    if (j + 1 == plan.shares && piece.top + piece.left == 0 && task + 1 < plan.blocks.count())
                        products.second = stage.input_of(operands.input, plan.blocks[task + 1], piece.channels);
                    call_for_size<MultiplyPoints>(type_.size, &products);
                }
                total += stage.store_output(sums, tiles, share(plan, j), operands.bias, operands.output,
                                            operands.extras.epilogue);
            }
            return total;
        });
    }

    /// Transforms a block first. Then each task does a share, and transforms its weights on the way.
    bool forward_by_filters(const Operands& operands, const Plan& plan) const {
        const UntypedWorkspace in(plan.chunks * plan.in.size(), type_.size);
        const Team preparers(plan.chunks, plan.in.size()), team(plan.shares, plan.chunks * plan.work);
        const TeamScratch stages(team.size() < preparers.size() ? preparers : team, type_.size, plan.stage_size);
        const TeamScratch scratch(team, type_.size, plan.weights.size(), plan.out.size());
        bool is_finite = true;
        for (Index block = 0; block < plan.blocks.count(); ++block) {
            const PixelBlock tiles = plan.blocks[block];
            preparers.run([&](Index task, int worker) {
                Stage(g_, type_, stages(worker, 0))
                    .load_input(operands.input, tiles, chunk(plan, task), plan.in.at(in.data(), task));
            });
            is_finite &= run_checked(team, [&](Index task, int worker) {
                const Stage stage(g_, type_, stages(worker, 0));
                const Matrices weights = plan.weights.at(scratch(worker, 0)), sums = plan.out.at(scratch(worker, 1));
                const PlaneRange filters = share(plan, task);
                const auto* const multiply_packed = operands.extras.multiply_packed;
                if (multiply_packed) (*multiply_packed)({plan.in.at(in.data()), sums, tiles.size(), filters});
                for (Index i = 0; !multiply_packed && i < plan.chunks; ++i) {
                    const FilterPiece piece = chunk(plan, i);
                    stage.load_weights(operands.weights, operands.reversed, piece, filters, weights);
                    const auto next = stage.weights_of(operands.weights, operands.reversed,
                                                       chunk(plan, (i + 1) % plan.chunks).channels,
                                                       share(plan, task + (i + 1) / plan.chunks));
                    PointProducts products =
                        products_of(plan.in.at(in.data(), i), weights, sums, tiles.size(), filters.count, piece, i > 0);
                    const Index half = next.rows / 2;
                    products.first = {next.data, half, next.columns, next.row_stride};
                    products.second = {next.data + half * next.row_stride, next.rows - half, next.columns,
                                       next.row_stride};
                    call_for_size<MultiplyPoints>(type_.size, &products);
                }
                return stage.store_output(sums, tiles, filters, operands.bias, operands.output,
                                          operands.extras.epilogue);
            });
        }
        return is_finite;
    }

    /// Runs `task(number, worker)` for all tasks, and returns whether what they return has a finite sum.
    template <class Task>
    static bool run_checked(const Team& team, const Task& task) {
        const Workspace<double> totals(team.size());
        std::fill_n(totals.data(), team.size(), 0.0);
        team.run([&](Index number, int worker) { totals[worker] += task(number, worker); });
        return are_finite(totals.data(), team.size());
    }

    NABLA_NOINLINE static PointProducts products_of(const Matrices& a, const Matrices& b, const Matrices& c, Index rows,
                                                    Index columns, const FilterPiece& piece, bool accumulate) {
        unsigned wanted = 0;
        for (Index point = 0; point < points; ++point)
            if (!piece.is_zero_at(point / Matrices::side, point % Matrices::side)) wanted |= 1U << point;
        return {a, b, c, rows, columns, piece.channels.count, wanted, accumulate, {}, {}};
    }

    const ConvGeometry& g_;
    ElementType type_;
    Index channels_, filters_;
};

} // namespace nabla::detail::NABLA_ISA
