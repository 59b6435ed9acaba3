// Any convolution and its two gradients, as products with blocks of the patch matrix (patches.hpp). For one group:
//
//     output = weights * patches      patch gradient = weights' * upstream      weight gradient' = patches * upstream'
#pragma once

#include "extras.hpp"
#include "lanes.hpp"
#include "patches.hpp"
#include "product.hpp"

namespace nabla::detail::NABLA_ISA {

/// Copies `runs` runs of `length` elements from each of `planes` planes. Runs go in order, and each may spill into the
/// next, but nothing is written past `room` elements from the start of a plane.
struct CopyRuns {
    struct Steps {
        Index plane, run;
    };

    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(const void* from, Steps from_steps, void* to, Steps to_steps, Index planes, Index runs,
                                 Index length, Index room) {
        for (Index plane = 0; plane < planes; ++plane) {
            for (Index i = 0; i < runs; ++i) {
                const T* const source = static_cast<const T*>(from) + plane * from_steps.plane + i * from_steps.run;
                T* const target = static_cast<T*>(to) + plane * to_steps.plane + i * to_steps.run;
                for_vectors<V>(length, [&](Index j, auto span) NABLA_INLINE_LAMBDA {
                    if (i * to_steps.run + j + V::width <= room) span.load(source + j).store(target + j);
                    else span.store(target + j, span.load(source + j));
                });
            }
        }
    }
};

/// No extent is zero, except perhaps those of the input's planes.
NABLA_LAZY class DirectConvolution {
public:
    NABLA_NOINLINE DirectConvolution(const ConvGeometry& geometry, const ElementType& type)
        : g_(geometry), type_(type), filters_(g_.out_channels / g_.groups), channels_(g_.in_channels / g_.groups),
          taps_(g_.y.kernel * g_.x.kernel), depth_(channels_ * taps_), pixels_(g_.y.output * g_.x.output),
          plane_(g_.y.input * g_.x.input), chunk_(even_piece(channels_, std::max<Index>(chunk_rows / taps_, 1), 1)),
          blocks_(g_.batch, g_.y.output, g_.x.output, block_pixels()), block_size_(blocks_.largest().size()),
          channel_size_(PatchLayout(g_, blocks_.largest(), type_).channel_size) {}

    NABLA_NOINLINE void forward(UntypedPointer input, UntypedPointer weights, UntypedPointer bias,
                                UntypedPointer output, const BlockEpilogue* epilogue = nullptr) const {
        // Each share of the filters unfolds the image again, so they are cut finely only when there is one block.
        const Index slices = blocks_.count() * g_.groups;
        const Index share =
            even_piece(filters_, slices > 1 ? most_filters : std::clamp<Index>(filters_ / 2, 64, 128), 8);
        const Index shares = divide_up(filters_, share), pitch = type_.padded(block_size_);
        // Sums grow in scratch memory if they are not in the output's order, or if many chunks would add to rows that
        // end within a vector.
        const bool is_staged =
            blocks_.largest().images > 1 || (channels_ > 3 * chunk_ && block_size_ % type_.lanes != 0);
        const Team team(slices * shares, product_work(share, block_size_, depth_));
        const Index widened_pitch = weights.is_narrow() ? type_.padded(chunk_ * taps_) : 0;
        const TeamScratch scratch(team, type_.size, chunk_ * channel_size_, is_staged ? share * pitch : 0,
                                  share * widened_pitch);
        const TeamScratch tables(team, sizeof(Index), chunk_ * taps_);
        team.run([&](Index task, int worker) {
            Index* const offsets = tables(worker, 0).as<Index>();
            const Index number = task / shares / g_.groups;
            const PatchLayout layout(g_, blocks_[number], type_);
            const PixelBlock& block = layout.block;
            const Index group = task / shares % g_.groups, first = task % shares * share;
            const Index filter = group * filters_ + first, filters = std::min(share, filters_ - first);
            const UntypedPointer result = output + output_at(block, filter);
            const UntypedPointer stage = scratch(worker, 1);
            const RowStarts patches{scratch(worker, 0), 0, offsets};
            const RowStarts sums = is_staged ? RowStarts{stage, pitch} : RowStarts{result, pixels_};
            const Index columns = is_staged ? round_up(block.size(), type_.lanes) : block.size();
            const UntypedPointer own_bias = bias ? bias + filter : nullptr;
            layout.write_offsets(chunk_, offsets);
            for (Index channel = 0; channel < channels_; channel += chunk_) {
                const Index count = std::min(chunk_, channels_ - channel);
                unfold_patches(layout, input + input_at(block, group, channel), count, scratch(worker, 0));
                const UntypedPointer own_weights = weights + (filter * depth_ + channel * taps_);
                const auto read =
                    read_block({own_weights, filters, count * taps_, depth_, 1}, widened_pitch, scratch(worker, 2));
                const RowStarts a{read.data, read.row_stride};
                // Of the next chunk, fetch the weights or the image, whichever is larger.
                const Index next = std::min(chunk_, channels_ - channel - count);
                const bool has_more_weights = next > 0 && filters * taps_ > block.size() * g_.y.stride * g_.x.stride;
                const Upcoming upcoming =
                    has_more_weights
                        ? Upcoming(own_weights + count * taps_, filters, next * taps_, depth_)
                        : input_of(input, number + (next > 0 ? 0 : 1), group, (channel + count) % channels_);
                multiply_rows<true>({filters, columns, count * taps_, a, 1, patches, sums, channel > 0, own_bias},
                                    upcoming);
            }
            const Index runs = block.images > 1 ? block.rows : 1, length = block.size() / block.images / runs;
            for (Index i = 0; i < block.images; ++i) {
                const UntypedPointer planes = result + i * g_.out_channels * pixels_;
                if (is_staged)
                    copy_runs(stage + i * block.columns, {pitch, layout.pitch}, planes, {pixels_, length}, filters,
                              runs, length, runs * length);
                finish_runs(epilogue, planes, filters, runs * length, pixels_);
            }
        });
    }

    NABLA_NOINLINE void backward_input(UntypedPointer upstream, UntypedPointer weights, UntypedPointer gradient) const {
        // Patches overlap, so a task owns whole planes.
        const Index slices = blocks_.count() / blocks_.per_image() * g_.groups;
        const Index share = round_up(divide_up(channels_, divide_up(enough_tasks, slices)), chunk_);
        const Index shares = divide_up(channels_, share), pitch = type_.padded(block_size_);
        const Index band = even_piece(filters_, conv_depth, 1), band_pitch = type_.padded(chunk_ * taps_);
        const Team team(slices * shares, blocks_.per_image() * product_work(share * taps_, block_size_, filters_));
        const TeamScratch scratch(team, type_.size, chunk_ * channel_size_, filters_ * pitch, band * band_pitch);
        const TeamScratch tables(team, sizeof(Index), chunk_ * taps_);
        team.run([&](Index task, int worker) {
            Index* const offsets = tables(worker, 0).as<Index>();
            const Index group = task / shares % g_.groups, begin = task % shares * share;
            const Index end = std::min(channels_, begin + share);
            const Index first_block = task / shares / g_.groups * blocks_.per_image();
            const UntypedPointer copies = scratch(worker, 0), packed = scratch(worker, 1),
                                 band_weights = scratch(worker, 2);
            for (Index number = 0; number < blocks_.per_image(); ++number) {
                const PatchLayout layout(g_, blocks_[first_block + number], type_);
                const PixelBlock& block = layout.block;
                layout.write_offsets(chunk_, offsets);
                pack_upstream(upstream + output_at(block, group * filters_), block, packed, pitch);
                for (Index channel = begin; channel < end; channel += chunk_) {
                    const Index count = std::min(chunk_, end - channel), rows = count * taps_;
                    fill_with_zeros(copies, count * layout.channel_size);
                    for (Index filter = 0; filter < filters_; filter += band) {
                        // The product walks down these weights, whose rows would otherwise compete for a cache set.
                        const Index filters = std::min(band, filters_ - filter);
                        const UntypedPointer own_weights =
                            weights + (group * filters_ + filter) * depth_ + channel * taps_;
                        if (weights.is_narrow())
                            widen_rows({own_weights, filters, rows, depth_, 1}, band_pitch, band_weights.as<float>());
                        else
                            copy_runs(own_weights, {depth_, 0}, band_weights, {band_pitch, 0}, filters, 1, rows,
                                      band_pitch);
                        const RowStarts a{band_weights, 1}, b{packed + filter * pitch, pitch};
                        const RowStarts patches{copies, 0, offsets};
                        // Next come the weights of another band or chunk, or else another block of upstream.
                        const bool is_last = filter + filters == filters_;
                        const Index next = is_last ? count * taps_ - filter * depth_ : filters * depth_;
                        multiply_rows({rows, block.size(), filters, a, band_pitch, b, patches, true},
                                      is_last && channel + count == end
                                          ? upstream_of(upstream, first_block + number + 1, group * filters_, filters_)
                                          : Upcoming(own_weights + next, filters, rows, depth_));
                    }
                    const UntypedPointer planes = gradient + input_at(block, group, channel);
                    for (Index i = 0; number == 0 && i < block.images; ++i)
                        fill_with_zeros(planes + i * g_.in_channels * plane_, count * plane_);
                    fold_patches(layout, copies, count, planes);
                }
            }
        });
    }

    /// A sum with a term for each block of pixels.
    NABLA_NOINLINE void backward_weights(UntypedPointer input, UntypedPointer upstream, UntypedPointer gradient) const {
        const Index chunk = even_piece(channels_, std::max<Index>(2 * conv_depth / taps_, 1), 1);
        const Index share = even_piece(filters_, most_filters / 2, type_.line);
        const Index lanes = round_up(share, type_.lanes), pitch = lanes <= 64 ? lanes : type_.padded(share);
        const Index chunks = divide_up(channels_, chunk), shares = divide_up(filters_, share);
        const Index tasks = g_.groups * chunks * shares, work = product_work(chunk * taps_, share, block_size_);
        const auto sum = [&](const PartialSums& parts) {
            const Team team(parts.count * tasks, work * parts.terms(0));
            const TeamScratch scratch(team, type_.size, chunk * channel_size_, block_size_ * pitch,
                                      chunk * taps_ * pitch);
            const TeamScratch tables(team, sizeof(Index), chunk * taps_);
            team.run([&](Index task, int worker) {
                Index* const offsets = tables(worker, 0).as<Index>();
                const Index part = task / tasks, group = task % tasks / (chunks * shares);
                const Index channel = task / shares % chunks * chunk, count = std::min(chunk, channels_ - channel);
                const Index first = task % shares * share, filter = group * filters_ + first;
                const Index filters = std::min(share, filters_ - first);
                const Index columns = round_up(filters, type_.lanes);
                const UntypedPointer copies = scratch(worker, 0), transposed = scratch(worker, 1);
                const UntypedPointer sums = scratch(worker, 2);
                const UntypedPointer result = parts.sum(part).data + (filter * depth_ + channel * taps_);
                for (Index term = 0; term < parts.terms(part); ++term) {
                    const PatchLayout layout(g_, blocks_[parts.first_term(part) + term], type_);
                    layout.write_offsets(count, offsets);
                    unfold_patches(layout, input + input_at(layout.block, group, channel), count, copies);
                    pack_upstream_transposed(upstream + output_at(layout.block, filter), layout.block, filters,
                                             transposed, pitch);
                    const RowStarts patches{copies, 0, offsets}, b{transposed, pitch};
                    multiply_rows({count * taps_, columns, layout.block.size(), patches, 1, b, {sums, pitch}, term > 0},
                                  term + 1 < parts.terms(part)
                                      ? upstream_of(upstream, parts.first_term(part) + term + 1, filter, filters)
                                      : Upcoming(result, filters, count * taps_, depth_));
                }
                scatter_runs(sums, pitch, result, filters, depth_, count * taps_);
            });
        };
        const Index additions = divide_up(block_size_, conv_depth);
        sum_blocks(blocks_.count(), additions, tasks, work, {gradient, g_.out_channels, depth_, depth_, 1}, sum);
    }

private:
    static constexpr Index most_filters = 256;
    static constexpr Index chunk_rows = 112; ///< of the patch matrix, at most, unless one channel has more

    /// A block of the output and the copies of a chunk should stay in the L2 cache. Without SIMD, memory is dearer.
    Index block_pixels() const {
        const Index copies = chunk_ * PatchLayout::phases_of(g_.y) * g_.x.kernel;
        const Index budget = (type_.lanes > 1 ? 320 << 10 : 16 << 10) / type_.size;
        const Index most = std::clamp<Index>(budget / (copies + std::min(filters_, most_filters)), 16, 1024);
        // Images are worth mixing only when they would leave vectors or tiles half empty.
        return pixels_ > 128 ? std::min(most, pixels_) : std::min<Index>(most, 256);
    }

    Index input_at(const PixelBlock& block, Index group, Index channel) const {
        return (block.image * g_.in_channels + group * channels_ + channel) * plane_;
    }

    Index output_at(const PixelBlock& block, Index filter) const {
        return (block.image * g_.out_channels + filter) * pixels_ + block.top * g_.x.output + block.left;
    }

    /// Where a block reads a chunk, if there is such a block and it has whole rows.
    NABLA_NOINLINE Upcoming input_of(UntypedPointer input, Index number, Index group, Index channel) const {
        if (!has_vectors || number >= blocks_.count() || blocks_.largest().columns < g_.x.output) return {};
        const PixelBlock block = blocks_[number];
        const Index top = block.top * g_.y.stride - g_.y.pad;
        return rows_of_planes(input + input_at(block, group, channel), block.images, g_.in_channels,
                              std::min(chunk_, channels_ - channel), g_.y.input, g_.x.input, top,
                              (block.rows - 1) * g_.y.stride + reach_of(g_.y));
    }

    /// Where some planes of a block lie, if there is such a block.
    NABLA_NOINLINE Upcoming upstream_of(UntypedPointer upstream, Index number, Index filter, Index filters) const {
        if (!has_vectors || number >= blocks_.count()) return {};
        const PixelBlock block = blocks_[number];
        const UntypedPointer first = upstream + output_at(block, filter);
        if (block.images == 1) return {first, filters, block.size(), pixels_};
        return {first, block.images, filters * pixels_, output_size(g_)};
    }

    static void copy_runs(UntypedPointer from, CopyRuns::Steps from_steps, UntypedPointer to, CopyRuns::Steps to_steps,
                          Index planes, Index runs, Index length, Index room) {
        call_for_size<CopyRuns>(to.element_size(), from.as<const void>(), from_steps, to.as<void>(), to_steps, planes,
                                runs, length, room);
    }

    /// A row for each filter, with the pixels in the order of the patches.
    void pack_upstream(UntypedPointer from, const PixelBlock& block, UntypedPointer to, Index pitch) const {
        if (block.images == 1) return copy_runs(from, {pixels_, 0}, to, {pitch, 0}, filters_, 1, block.size(), pitch);
        const Index row_size = block.images * block.columns;
        for (Index row = 0; row < block.rows; ++row)
            copy_runs(from + row * block.columns, {pixels_, g_.out_channels * pixels_}, to + row * row_size,
                      {pitch, block.columns}, filters_, block.images, block.columns, pitch - row * row_size);
    }

    /// A row for each pixel, in the same order.
    void pack_upstream_transposed(UntypedPointer from, const PixelBlock& block, Index filters, UntypedPointer to,
                                  Index pitch) const {
        if (block.images == 1) return gather_runs(from, filters, pixels_, block.size(), to, pitch);
        const Index step = block.columns * pitch;
        for (Index i = 0; i < block.images; ++i)
            gather_lanes({from + i * g_.out_channels * pixels_, filters, pixels_, block.rows, block.columns},
                         {to + i * step, 0, block.rows, 0, block.columns, pitch, block.images * step});
    }

    ConvGeometry g_;
    ElementType type_;
    Index filters_, channels_, taps_, depth_, pixels_, plane_; ///< of a group
    Index chunk_;                                              ///< the channels that are unfolded at a time
    PixelBlocks blocks_;
    Index block_size_, channel_size_; ///< of the largest block
};

} // namespace nabla::detail::NABLA_ISA
