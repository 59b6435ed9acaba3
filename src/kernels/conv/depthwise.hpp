// Convolutions in which every channel has one filter of its own. Nothing is shared between channels, so a patch matrix
// would cost more to build than to use. Instead each lane of a vector does one channel (lanes.hpp). That fills
// the vectors however small the planes are; large ones in F32 go to planar.hpp.
#pragma once

#include "extras.hpp"
#include "lanes.hpp"

namespace nabla::detail::NABLA_ISA {

/// sums[i] = the sum over j of factors[j] * window[starts[i] + offsets[j]], all of them vectors. With pixels for i and
/// taps for j this is the convolution, and the other way round it is the gradient of the weights.
struct WindowSums {
    /// Enough sums to keep the multipliers busy, and just those of a 3x3 filter.
    static constexpr int group = 9;
    /// A sum is formed in blocks of this many terms.
    static constexpr Index depth = 256;

    UntypedPointer window, factors;
    const Index *starts, *offsets; ///< `starts` and `sums` have whole groups
    Index count, terms;
    UntypedPointer sums;
    bool accumulate;
};

struct SumWindows {
    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(const WindowSums* pointer) {
        const WindowSums work = *pointer;
        constexpr int group = WindowSums::group;
        for (Index begin = 0; begin < work.terms; begin += WindowSums::depth) {
            const Index end = std::min(work.terms, begin + WindowSums::depth);
            for (Index first = 0; first < work.count; first += group) {
                const T* from[to_size(group)];
                V sums[to_size(group)];
                NABLA_UNROLL
                for (int i = 0; i < group; ++i) {
                    from[i] = work.window.as<T>() + work.starts[first + i];
                    sums[i] = V(0);
                }
                for (Index term = begin; term < end; ++term) {
                    const V factor = V::load(work.factors.as<T>() + term * V::width);
                    const Index offset = work.offsets[term];
                    NABLA_UNROLL
                    for (int i = 0; i < group; ++i) sums[i] = V::fma(factor, V::load(from[i] + offset), sums[i]);
                }
                T* const to = work.sums.as<T>() + first * V::width;
                if (work.accumulate || begin > 0) {
                    NABLA_UNROLL
                    for (int i = 0; i < group; ++i) sums[i] = sums[i] + V::load(to + i * V::width);
                }
                NABLA_UNROLL
                for (int i = 0; i < group; ++i) sums[i].store(to + i * V::width);
            }
        }
    }
};

/// No extent is zero.
NABLA_LAZY class DepthwiseConvolution {
public:
    /// A window includes its padding and the pixels that a stride skips, so those must be modest.
    NABLA_NOINLINE static bool suits(const ConvGeometry& g) {
        const Index reach_y = reach_of(g.y), reach_x = reach_of(g.x);
        return g.groups > 1 && g.in_channels == g.groups && g.out_channels == g.groups && g.y.stride <= 4 &&
               g.x.stride <= 4 && reach_y <= 64 && reach_x <= 1024 && g.y.input * g.x.input > 0;
    }

    /// The input is read as if its rows and columns were `spread_y` and `spread_x` apart.
    NABLA_NOINLINE DepthwiseConvolution(const ConvGeometry& geometry, const ElementType& type, Index spread_y = 1,
                                        Index spread_x = 1)
        : g_(geometry), spread_y_(spread_y), spread_x_(spread_x), width_(type.lanes), taps_(g_.y.kernel * g_.x.kernel),
          pixels_(g_.y.output * g_.x.output), vectors_(divide_up(g_.groups, width_)),
          blocks_(1, g_.y.output, g_.x.output, block_pixels()), block_size_(blocks_.largest().size()),
          pitch_(extent(g_.x, blocks_.largest().columns) * width_),
          window_size_(extent(g_.y, blocks_.largest().rows) * pitch_),
          places_(in_groups(taps_) + in_groups(block_size_)) {
        write_places(g_.y.kernel, g_.x.kernel, g_.y.dilation, g_.x.dilation, tap_places());
        write_places(blocks_.largest().rows, blocks_.largest().columns, g_.y.stride, g_.x.stride, pixel_places());
    }

    /// With `reversed`, every filter is read backwards.
    NABLA_NOINLINE void forward(UntypedPointer input, UntypedPointer weights, UntypedPointer bias,
                                UntypedPointer output, const BlockEpilogue* epilogue, bool reversed = false) const {
        if (reversed) std::reverse(tap_places(), tap_places() + taps_);
        const Index size = vectors_ * taps_ * width_;
        const UntypedWorkspace filters(size + (weights.is_narrow() ? taps_ * width_ : 0), output.element_size());
        for (Index channel = 0; channel < g_.groups; channel += width_) {
            UntypedPointer own = weights + channel * taps_;
            if (own.is_narrow()) own = read_line(own, lanes(channel) * taps_, filters.data().as<float>() + size);
            gather_runs(own, lanes(channel), taps_, taps_, filters.data() + channel * taps_, width_);
        }

        const Index units = g_.batch * vectors_ * blocks_.count(), run = divide_up(work_per_task, block_work());
        const Team team(divide_up(units, run), run * block_work());
        const TeamScratch scratch(team, output.element_size(), window_size_, in_groups(block_size_) * width_);
        team.run([&](Index task, int worker) {
            const UntypedPointer window = scratch(worker, 0), sums = scratch(worker, 1);
            for (Index unit = task * run; unit < std::min(units, (task + 1) * run); ++unit) {
                const PixelBlock block = blocks_[unit % blocks_.count()];
                const Index channel = unit / blocks_.count() % vectors_ * width_;
                const Index plane = unit / blocks_.count() / vectors_ * g_.groups + channel;
                gather_window(input, plane, lanes(channel), block, window);
                sum({window, filters.data() + channel * taps_, pixel_places(), tap_places(), block.size(), taps_, sums,
                     false});
                const UntypedPointer planes = output + output_at(plane, block);
                scatter_runs(sums, width_, planes, lanes(channel), pixels_, block.size(),
                             bias ? bias + channel : nullptr);
                finish_runs(epilogue, planes, lanes(channel), block.size(), pixels_);
            }
        });
    }

    /// The gradient is a convolution of upstream, spread and padded with zeros, with the reversed filter. The weights
    /// must be finite, since an infinite one would turn those zeros into NaN.
    NABLA_NOINLINE static void backward_input(const ConvGeometry& g, const ElementType& type, UntypedPointer upstream,
                                              UntypedPointer weights, UntypedPointer gradient) {
        DepthwiseConvolution(reversed_convolution(g), type, g.y.stride, g.x.stride)
            .forward(upstream, weights, nullptr, gradient, nullptr, true);
    }

    NABLA_NOINLINE void backward_weights(UntypedPointer input, UntypedPointer upstream, UntypedPointer gradient) const {
        const auto sum_parts = [&](const PartialSums& parts) {
            const Team team(parts.count * vectors_, parts.terms(0) * block_work());
            const TeamScratch scratch(team, gradient.element_size(), window_size_, block_size_ * width_,
                                      in_groups(taps_) * width_);
            team.run([&](Index task, int worker) {
                const UntypedPointer window = scratch(worker, 0), factors = scratch(worker, 1),
                                     sums = scratch(worker, 2);
                const Index part = task / vectors_, channel = task % vectors_ * width_;
                for (Index i = 0, term = parts.first_term(part); i < parts.terms(part); ++i, ++term) {
                    const PixelBlock block = blocks_[term % blocks_.count()];
                    const Index plane = term / blocks_.count() * g_.groups + channel;
                    gather_window(input, plane, lanes(channel), block, window);
                    gather_runs(upstream + output_at(plane, block), lanes(channel), pixels_, block.size(), factors,
                                width_);
                    sum({window, factors, tap_places(), pixel_places(), taps_, block.size(), sums, i > 0});
                }
                scatter_runs(sums, width_, parts.sum(part).data + channel * taps_, lanes(channel), taps_, taps_);
            });
        };
        sum_blocks(g_.batch * blocks_.count(), divide_up(block_size_, WindowSums::depth), vectors_, block_work(),
                   {gradient, g_.groups, taps_, taps_, 1}, sum_parts);
    }

private:
    static Index extent(const WindowAxis& axis, Index outputs) { return (outputs - 1) * axis.stride + reach_of(axis); }
    static Index in_groups(Index count) { return round_up(count, WindowSums::group); }
    static void sum(const WindowSums& work) { call_for_size<SumWindows>(work.sums.element_size(), &work); }

    /// A window should stay in the L1 cache, unless it would then be mostly the rows that it shares with the next.
    Index block_pixels() const {
        const Index shared_rows = (reach_of(g_.y) - 1) / g_.y.stride;
        return std::clamp<Index>(2 * shared_rows * g_.x.output, 400 / (g_.y.stride * g_.x.stride), 4096);
    }

    Index block_work() const { return block_size_ * width_ * (taps_ / 4 + 2); }
    Index lanes(Index channel) const { return std::min(width_, g_.groups - channel); }
    Index* tap_places() const { return places_.data(); }
    Index* pixel_places() const { return places_.data() + in_groups(taps_); }

    /// The places in a window of a grid of points, and then of enough others to fill a group.
    NABLA_NOINLINE void write_places(Index rows, Index columns, Index row_step, Index column_step, Index* to) const {
        for (Index row = 0; row < rows; ++row)
            for (Index column = 0; column < columns; ++column)
                to[row * columns + column] = row * row_step * pitch_ + column * column_step * width_;
        std::fill(to + rows * columns, to + in_groups(rows * columns), 0);
    }

    Index output_at(Index plane, const PixelBlock& block) const {
        return plane * pixels_ + block.top * g_.x.output + block.left;
    }

    NABLA_NOINLINE void gather_window(UntypedPointer input, Index plane, Index planes, const PixelBlock& block,
                                      UntypedPointer window) const {
        const WindowAxis &y = g_.y, &x = g_.x;
        gather_lanes({input + plane * y.input * x.input, planes, y.input * x.input, y.input, x.input},
                     {window, block.top * y.stride - y.pad, extent(y, block.rows), block.left * x.stride - x.pad,
                      extent(x, block.columns), width_, pitch_},
                     spread_y_, spread_x_);
    }

    ConvGeometry g_;
    Index spread_y_, spread_x_, width_, taps_, pixels_;
    Index vectors_;      ///< that hold all channels
    PixelBlocks blocks_; ///< of one image
    Index block_size_, pitch_, window_size_;
    Workspace<Index> places_;
};

} // namespace nabla::detail::NABLA_ISA
