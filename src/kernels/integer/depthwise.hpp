// Integer convolutions in which each filter reads one plane.
//
// A vector that is loaded from a run of planes.hpp has in lane i the bytes 4i to 4i + 3: up to four neighbouring taps
// of the window that starts at 4i. So one dot product takes a whole row of a small filter, and four loads, each a byte
// further on, cover all starts. Nothing is packed.
#pragma once

#include "planes.hpp"
#include "product.hpp"

namespace nabla::detail::NABLA_ISA {

/// The taps of a filter, gathered into words.
class TapWords {
public:
    NABLA_LAZY TapWords(const PhasedPlanes& planes, Index taps) : offsets_(taps), places_(taps), ones_(4 * taps) {
        std::fill_n(ones_.data(), 4 * taps, std::uint8_t{0});
        const Index width = planes.x.window.kernel;
        for (Index row = 0; row < planes.y.window.kernel; ++row)
            for (Index phase = 0; phase < planes.x.phases; ++phase)
                for (Index column = phase; column < width; column += planes.x.phases) {
                    const Index offset = planes.offset_of(row, column);
                    if (column == phase || offset >= offsets_[count_ - 1] + 4) offsets_[count_++] = offset;
                    const Index place = 4 * (count_ - 1) + offset - offsets_[count_ - 1];
                    places_[row * width + column] = place;
                    ones_[place] = 1;
                }
    }

    Index count() const { return count_; }
    const Index* offsets() const { return offsets_.data(); }
    /// The words of a filter of ones.
    const std::uint8_t* ones() const { return ones_.data(); }

    /// Writes a filter as signed bytes, and returns their sum. The bytes that hold no tap must be 0 already.
    std::int32_t spread(const ByteFactor& weights, Index filter, std::uint8_t* words) const {
        const std::uint8_t *const from = &weights.bytes(filter, 0), flip = weights.flip_for(0);
        const Index* const places = places_.data();
        std::uint32_t sum = 0;
        for (Index tap = 0, taps = weights.bytes.columns; tap < taps; ++tap) {
            const std::uint8_t byte = from[tap] ^ flip;
            words[places[tap]] = byte;
            sum += static_cast<std::uint32_t>(static_cast<std::int8_t>(byte));
        }
        return static_cast<std::int32_t>(sum);
    }

private:
    Workspace<Index> offsets_, places_;
    Workspace<std::uint8_t> ones_;
    Index count_ = 0;
};

/// The sums of one filter for `count` starts, and for up to a strip more.
struct SlideWords {
    template <class B>
    NABLA_INLINE static void run(const TapWords* taps, const std::uint8_t* words, const std::uint8_t* plane,
                                 Index count, std::int32_t* sums) {
        const Index *const offsets = taps->offsets(), length = taps->count();
        for (Index start = 0; start < count; start += 4 * B::width) {
            B totals[4] = {B(0), B(0), B(0), B(0)};
            Index i = 0;
            do {
                const B word = B::broadcast(words + 4 * i);
                const std::uint8_t* const from = plane + start + offsets[i];
                NABLA_UNROLL
                for (int j = 0; j < 4; ++j) totals[j] = B::dot(totals[j], B::load(from + j), word);
            } while (++i < length);
            zip_four(totals);
            NABLA_UNROLL
            for (int j = 0; j < 4; ++j) totals[j].store(sums + start + j * B::width);
        }
    }
};

NABLA_LAZY void convolve_bytes_depthwise(ByteSet set, const IntegerConvolution& problem) {
    constexpr Index run_length = 2048, run_pitch = run_length + 16;
    const ConvGeometry& g = problem.geometry;
    const PhasedPlanes planes(g);
    const Index depth = problem.weights.bytes.columns, multiplier = g.out_channels / g.groups;
    const TapWords taps(planes, depth);
    const std::uint8_t flip = problem.input.flip_for(byte_call_as<ByteTraits>(set).offset);

    // A task copies as many planes as stay in the first-level cache.
    const Index count = g.batch * g.groups, size = planes.plane_size(), starts = planes.starts();
    const Index together = std::clamp<Index>(8192 / size, 1, count);
    const Team team(divide_up(count, together), together * multiplier * starts * (taps.count() + 2) / 2);
    const Index pitch = std::min(round_up(starts, 64), run_length), most_rows = run_length / pitch;
    const Index filter_bytes = 4 * taps.count(), filter_words = most_rows * taps.count();
    const Index plane_bytes = together * size + PhasedPlanes::slack;
    const Index words_of_a_worker = round_up(2 * run_pitch + filter_words + divide_up(plane_bytes, 4), 16);
    const Workspace<std::int32_t> memory(team.size() * words_of_a_worker);
    for (int worker = 0; worker < team.size(); ++worker) {
        std::int32_t* const words = memory.data() + worker * words_of_a_worker + 2 * run_pitch;
        std::fill_n(words, filter_words, 0);
        std::memset(words + filter_words, *problem.input.zero_points ^ flip, to_size(plane_bytes));
    }

    team.run([&](Index task, int worker) {
        std::int32_t *const sums = memory.data() + worker * words_of_a_worker, *const window_sums = sums + run_pitch;
        std::uint8_t *const words = reinterpret_cast<std::uint8_t*>(window_sums + run_pitch), *const copies =
                                                                                                  words +
                                                                                                  4 * filter_words;
        const Index first = task * together, length = std::min(together, count - first);
        planes.copy(&problem.input.bytes(first, 0), length, flip, copies);
        // Small planes are finished several at a time, as long as they belong to one image.
        for (Index done = 0; done < length * multiplier;) {
            const Index image = (first * multiplier + done) / g.out_channels,
                        filter = (first * multiplier + done) % g.out_channels;
            const Index rows = std::min({most_rows, length * multiplier - done, g.out_channels - filter});
            const IntegerProduct product{problem.weights, problem.input, problem.output_of(image)};
            std::int32_t filter_sums[to_size(run_length / 64)];
            for (Index i = 0; i < rows; ++i)
                filter_sums[i] = taps.spread(problem.weights, filter + i, words + i * filter_bytes);
            for (Index start = 0; start < starts; start += run_length) {
                const ColumnRange run =
                    ColumnRange::in_lines(start, std::min(starts, start + run_length), planes.pitch(), g.x.output);
                for (Index i = 0; i < rows; ++i) {
                    const std::uint8_t* const plane =
                        copies + (multiplier == 1 ? done + i : (done + i) / multiplier) * size + start;
                    const auto slide = [&](const std::uint8_t* weights, std::int32_t* to) {
                        byte_call_as<SlideWords>(set, &taps, weights, plane, run.count, to + i * pitch);
                    };
                    slide(words + i * filter_bytes, sums);
                    if (problem.weights.zero_point(filter + i, 0) != 0) slide(taps.ones(), window_sums);
                }
                const RawSums raw{filter, rows, sums, pitch, filter_sums, window_sums, pitch, nullptr};
                byte_call_as<FinishSums>(set, &product, &run, &raw);
            }
            done += rows;
        }
    });
}

} // namespace nabla::detail::NABLA_ISA
