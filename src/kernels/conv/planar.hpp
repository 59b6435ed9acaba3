// Convolutions with so few filters in a group that a patch matrix would cost more to build than to use, depthwise ones
// above all. Each plane is convolved as it lies, from one padded copy. This method is for F32 on vectors only.
#pragma once

#include "depthwise.hpp"
#include "planar_tile.hpp"
#include "reversed.hpp"

namespace nabla::detail::NABLA_ISA {

template <class T>
inline constexpr bool has_planar_method = has_simd<T>&& std::is_same_v<T, float>;

/// A plane of the output is cut into blocks of whole rows; a lone row is folded into rows of one vector first. Groups
/// with small planes are done in bundles. No extent is zero.
template <class T>
class PlanarConvolution {
public:
    /// Whether this method applies, and is the fastest. With `for_weights`, the question is about their gradient.
    NABLA_NOINLINE static bool suits(const ConvGeometry& g, Index lanes, bool for_weights = false) {
        const Index filters = g.out_channels / g.groups, depth = g.in_channels / g.groups * g.y.kernel * g.x.kernel;
        if (lanes == 1 || g.x.stride > 2 || g.y.stride > 2 || depth > 256 || reach_of(g.y) > 64 ||
            reach_of(g.x) > 1024 || g.y.input * g.x.input == 0 || (g.y.output > 1 && g.x.output > 2048))
            return false;
        // Filters of one tap share no loads, so they do not repay the copy. In reverse, many channels fill the lanes.
        if (for_weights ? 2 * g.in_channels > 3 * lanes * g.groups && weights_gain_in_reverse(g, lanes)
                        : g.y.kernel * g.x.kernel == 1 && g.groups == 1)
            return false;
        // Rough costs of a vector of outputs, in tenths of a cycle. Taps that share their loads are cheap.
        const Index run = std::min(divide_up(g.y.kernel, g.y.stride), longest_run(g));
        const Index term = run == 1 ? 22 : 4 + 12 / run;
        const Index own = for_weights ? 80 + depth * term * 3 / 2 : 100 + depth * term;
        // The other methods waste lanes or rows of their tiles where there are too few groups or filters.
        Index other = depth * (5 * round_up(filters, lanes / 2) + 30) / filters;
        if (DepthwiseConvolution<>::suits(g))
            other = (220 + depth * 13) * round_up(g.groups, lanes) / g.groups * (for_weights ? 7 : 10) / 10;
        else if (for_weights) other = (140 + depth * (filters > lanes ? 7 : 13)) * round_up(filters, lanes) / filters;
        const Index covered = g.y.output == 1 ? round_up(g.x.output, rows * lanes)
                                              : round_up(g.y.output, rows) * round_up(g.x.output, lanes);
        return own * covered < other * g.y.output * g.x.output;
    }

    /// The same for the gradient of the input, whose geometry is the reverse of `g`.
    static bool suits_reversed(const ConvGeometry& g, Index lanes) {
        // Most products with a spread upstream are with zeros, which only one or two filters can afford.
        const bool may_spread = g.out_channels <= 2 * g.groups;
        return std::max(g.y.stride, g.x.stride) <= (may_spread ? 2 : 1) && suits(reversed_convolution(g), lanes);
    }

    /// With `original`, the geometry is its `reversed_convolution` and the weights are its own. They must be finite,
    /// since an infinite one would make NaN of the zeros by which upstream is spread and padded.
    NABLA_NOINLINE PlanarConvolution(const ConvGeometry& g, Index lanes, const ConvGeometry* original = nullptr)
        : g_(g), lanes_(lanes), channels_(g.in_channels / g.groups), filters_(g.out_channels / g.groups),
          taps_(g.y.kernel * g.x.kernel), pixels_(g.y.output * g.x.output), plane_(g.y.input * g.x.input),
          row_length_(is_folded() ? lanes : g.x.output), block_rows_(rows_of_block()),
          blocks_(divide_up(pixels_, block_size())), across_(divide_up(row_length_, lanes)), runs_(channels_ * taps_),
          tiles_(block_rows_ / rows * across_) {
        const Index phase_size =
            round_up((is_folded() ? block_size() : g.x.output) + (reach_of(g.x) - 1) / g.x.stride, lanes);
        window_ = {g.y.input,
                   g.x.input,
                   original ? original->y.stride : 1,
                   original ? original->x.stride : 1,
                   g.x.stride,
                   (is_folded() ? 0 : block_rows_ - 1) * g.y.stride + reach_of(g.y),
                   phase_size,
                   g.x.stride * phase_size};
        bundle_ = blocks_ > 1 ? 1 : even_piece(g.groups, std::max<Index>(window_budget / group_size(), 1), 1);
        bundles_ = divide_up(g.groups, bundle_);

        shared_.filters = filters_;
        shared_.row_length = row_length_;
        shared_.row_step = is_folded() ? lanes : g.y.stride * window_.pitch;
        shared_.plane_step = pixels_;
        shared_.window_step = group_size();
        shared_.group_step = filters_ * channels_ * taps_;
        shared_.filter_step = (original ? 1 : channels_) * taps_;
        shared_.tap_step = (original ? -1 : 1) * g.y.stride * g.x.kernel;
        write_tiles();
        write_runs(original != nullptr);
    }

    NABLA_NOINLINE void forward(const T* input, UntypedPointer weights, const T* bias, T* output,
                                const BlockEpilogue* epilogue = nullptr) const {
        const Index units = g_.batch * bundles_ * blocks_, run = divide_up(2 * work_per_task, block_work());
        const Team team(divide_up(units, run), run * block_work());
        const TeamScratch scratch(team, sizeof(T), window_size(),
                                  weights.is_narrow() ? bundle_ * shared_.group_step : 0);
        team.run([&](Index task, int worker) {
            T* const window = scratch(worker, 0).template as<T>();
            const T* filters = nullptr;
            for (Index unit = task * run; unit < std::min(units, (task + 1) * run); ++unit) {
                const Index number = unit % blocks_, group = unit / blocks_ % bundles_ * bundle_;
                const Index slice = unit / blocks_ / bundles_ * g_.groups + group;
                const PlanarBlock block = prepare(input, slice, number, window, unit == task * run);
                if (number == 0 || unit == task * run)
                    filters = read_line(weights + group * block.group_step, block.groups * block.group_step,
                                        scratch(worker, 1).template as<T>());
                T* const planes = output + output_at(slice, number);
                widest_lanes_call<ConvolvePlanes, T>(&block, window, filters, bias ? bias + group * filters_ : nullptr,
                                                     planes);
                finish_runs(epilogue, planes, block.groups * filters_, block.size, pixels_);
            }
        });
    }

    /// Returns whether the gradient is finite. If not, it must be computed again by another method.
    NABLA_NOINLINE bool backward_weights(const T* input, const T* upstream, T* gradient) const {
        const Index totals_size = round_up(bundle_ * shared_.group_step, lanes_) * lanes_, count = weight_count(g_);
        // So many channels at a time stay in the L1 cache for all filters.
        const Index chunk = shared_.run_count / channels_ *
                            even_piece(channels_, std::max<Index>(window_budget * 3 / 2 / window_.plane_size(), 1), 1);
        const auto sum_parts = [&](const PartialSums& parts) {
            const Team team(parts.count * bundles_, parts.terms(0) * block_work());
            const TeamScratch scratch(team, sizeof(T), window_size(), totals_size);
            team.run([&](Index task, int worker) {
                T* const window = scratch(worker, 0).template as<T>();
                T* const totals = scratch(worker, 1).template as<T>();
                const Index part = task / bundles_, group = task % bundles_ * bundle_;
                fill_with_zeros(totals, totals_size);
                for (Index i = 0, term = parts.first_term(part); i < parts.terms(part); ++i, ++term) {
                    const Index number = term % blocks_, slice = term / blocks_ * g_.groups + group;
                    PlanarBlock block = prepare(input, slice, number, window, i == 0);
                    if (blocks_ == 1 && i + 1 < parts.terms(part))
                        block.next_input = input + (slice + g_.groups) * channels_ * plane_;
                    for (Index run = 0; run < shared_.run_count; run += chunk, block.next_lines = 0) {
                        block.runs = shared_.runs + run;
                        block.run_count = std::min(chunk, shared_.run_count - run);
                        widest_lanes_call<CorrelatePlanes, T>(&block, window, upstream + output_at(slice, number),
                                                              totals);
                    }
                }
                widest_lanes_call<SumLanes, T>(totals, std::min(bundle_, g_.groups - group) * shared_.group_step,
                                               parts.sum(part).data.template as<T>() + group * shared_.group_step);
            });
        };
        sum_blocks(g_.batch * blocks_, block_rows_ / rows * across_, bundles_, block_work(),
                   {gradient, 1, count, count, 1}, sum_parts);
        return are_finite(gradient, count);
    }

private:
    static constexpr Index rows = planar_rows;
    /// The elements of a window that should stay in the L1 cache.
    static constexpr Index window_budget = 4096;

    static Index longest_run(const ConvGeometry& g) { return g.y.output > 1 && g.y.dilation == 1 ? 7 : 1; }
    bool is_folded() const { return g_.y.output == 1; }
    Index block_size() const { return block_rows_ * row_length_; }
    Index group_size() const { return channels_ * window_.plane_size(); }
    /// Lanes past the end of the last row read one more vector.
    Index window_size() const { return bundle_ * group_size() + lanes_; }
    Index block_work() const { return bundle_ * block_size() * filters_ * (channels_ * taps_ / 16 + 1); }
    Index output_at(Index slice, Index block) const { return slice * filters_ * pixels_ + block * block_size(); }

    NABLA_NOINLINE Index rows_of_block() const {
        const Index row_size =
            std::min<Index>(channels_, 4) * round_up(row_length_, lanes_) * g_.y.stride * g_.x.stride;
        const Index most = std::max<Index>(window_budget / (row_size * rows), 1);
        return rows * even_piece(divide_up(pixels_, rows * row_length_), most, 1);
    }

    /// Fills the window for a block of the bundle that starts at `slice`, which counts the groups of all images.
    NABLA_NOINLINE PlanarBlock prepare(const T* input, Index slice, Index number, T* window, bool is_first) const {
        PlanarBlock block = shared_;
        block.groups = std::min(bundle_, g_.groups - slice % g_.groups);
        block.size = std::min(block_size(), pixels_ - number * block_size());
        block.tile_count = divide_up(block.size, rows * row_length_) * across_;

        const Index down = is_folded() ? 0 : block_rows_ * g_.y.stride, top = number * down - g_.y.pad;
        const Index right = is_folded() ? block_size() * g_.x.stride : 0, planes = block.groups * channels_;
        const bool has_padding = top < 0 || top + window_.rows > g_.y.input * window_.spread_y;
        // Rows of zeros stay from the block before, unless its padding lay elsewhere.
        if (is_first || (down > 0 && blocks_ > 1 && has_padding)) fill_with_zeros(window, window_size());
        input += slice * channels_ * plane_;
        widest_lanes_call<CopyWindow, T>(&window_, input, planes, top, number * right - g_.x.pad, window);

        const Index read = blocks_ == 1 ? planes * plane_ : plane_ / blocks_;
        block.next_input = input + (number + 1) * read;
        block.next_lines = std::min<Index>(read / (cache_line<T> * block.groups * filters_ * block.tile_count), 32);
        return block;
    }

    void write_tiles() {
        PlanarTile* tile = tiles_.data();
        shared_.tiles = tile;
        for (Index row = 0; row < block_rows_; row += rows)
            for (Index column = (across_ - 1) * lanes_; column >= 0; column -= lanes_)
                *tile++ = {row * shared_.row_step + column, row * row_length_ + column,
                           std::min(lanes_, row_length_ - column)};
    }

    /// Cuts each column of a filter into runs of about equal length.
    void write_runs(bool reversed) {
        const WindowAxis &y = g_.y, &x = g_.x;
        Index count = 0;
        for (Index phase = 0; phase < std::min(y.stride, y.kernel); ++phase) {
            for (Index row = phase, taps = 0; row < y.kernel; row += taps * y.stride) {
                taps = even_piece(divide_up(y.kernel - row, y.stride), longest_run(g_), 1);
                if (taps == 4 || taps == 6) taps /= 2;
                for (Index column = 0; column < x.kernel; ++column) {
                    const Index right = column * x.dilation, tap = row * x.kernel + column;
                    const Index in_row = right % x.stride * window_.phase_size + right / x.stride;
                    runs_[count++] = {row * y.dilation * window_.pitch + in_row, reversed ? taps_ - 1 - tap : tap,
                                      taps};
                }
            }
        }
        shared_.runs = runs_.data();
        shared_.run_count = channels_ * count;
        for (Index i = count; i < shared_.run_count; ++i) {
            const TapRun& other = runs_[i - count];
            runs_[i] = {other.place + window_.plane_size(), other.weight + (reversed ? filters_ : 1) * taps_,
                        other.taps};
        }
    }

    ConvGeometry g_;
    Index lanes_, channels_, filters_, taps_, pixels_, plane_; ///< of a group
    Index row_length_, block_rows_, blocks_, across_;          ///< the last counts the tiles of a band
    Index bundle_ = 0, bundles_ = 0;
    Workspace<TapRun> runs_;
    Workspace<PlanarTile> tiles_;
    PaddedWindow window_{};
    PlanarBlock shared_{}; ///< what all blocks have in common
};

} // namespace nabla::detail::NABLA_ISA
