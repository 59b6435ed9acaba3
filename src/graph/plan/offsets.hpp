// Fitting buffers into one block, so that no two overlap while both are alive.
//
// The best answer is NP-hard. Each buffer in turn takes the lowest place that is free for all of its life, and the
// largest go first (Pisarchyk and Lee, "Efficient memory management for deep neural net inference", 2020).
#pragma once

#include "../../factor/scaling.hpp"
#include "../trace.hpp"

namespace nabla::detail {

struct Lifetime {
    std::size_t first, last; ///< the step that writes a buffer first, and the last that needs it
    Index bytes;
};

/// A few ranges of bytes, in order. When there would be more, the closest two become one, which only wastes the gap.
class ByteRanges {
public:
    NABLA_NOINLINE void add(Index begin, Index end) {
        int at = count_++;
        for (; at > 0 && ranges_[at - 1].begin > begin; --at) ranges_[at] = ranges_[at - 1];
        ranges_[at] = {begin, end};
        while (count_ > 1) {
            int closest = 0;
            for (int i = 1; i + 1 < count_; ++i)
                if (gap_after(i) < gap_after(closest)) closest = i;
            if (gap_after(closest) > 0 && count_ <= most) return;
            ranges_[closest].end = std::max(ranges_[closest].end, ranges_[closest + 1].end);
            --count_;
            for (int i = closest + 1; i < count_; ++i) ranges_[i] = ranges_[i + 1];
        }
    }

    /// The lowest offset, from `offset` on, at which so many bytes touch no range.
    Index first_free(Index offset, Index bytes) const {
        for (int i = 0; i < count_ && ranges_[i].begin < offset + bytes; ++i) offset = std::max(offset, ranges_[i].end);
        return offset;
    }

private:
    static constexpr int most = 4;

    struct Range {
        Index begin, end;
    };

    Index gap_after(int i) const { return ranges_[i + 1].begin - ranges_[i].end; }

    Range ranges_[most + 1] = {};
    int count_ = 0;
};

/// Which bytes are taken at which steps. It is a segment tree over the steps, so a buffer costs log n, however many
/// others live at the same time.
template <class = void>
class Occupancy {
public:
    explicit Occupancy(std::size_t steps) : steps_(steps), spans_(repeated<Span>(2 * steps, {})) {}

    /// Gives the offset.
    Index place(const Lifetime& buffer) {
        // The life is cut into whole spans. Any larger span that it touches holds its first or its last step.
        within_.clear();
        around_.clear();
        const std::size_t first = steps_ + buffer.first, last = steps_ + buffer.last;
        for (std::size_t left = first, right = last + 1; left < right; left /= 2, right /= 2) {
            if (left % 2 == 1) within_.push_back(&spans_[left++]);
            if (right % 2 == 1) within_.push_back(&spans_[--right]);
        }
        for (std::size_t left = first, right = last; right > 0; left /= 2, right /= 2) {
            if (left > 0 && left != right) around_.push_back(&spans_[left]);
            around_.push_back(&spans_[right]);
        }

        Index offset = 0;
        for (Index before = -1; offset != before;) {
            before = offset;
            for (const Span* span : within_) offset = span->sometimes.first_free(offset, buffer.bytes);
            for (const Span* span : around_) offset = span->always.first_free(offset, buffer.bytes);
        }
        for (Span* span : within_) {
            span->always.add(offset, offset + buffer.bytes);
            span->sometimes.add(offset, offset + buffer.bytes);
        }
        for (Span* span : around_) span->sometimes.add(offset, offset + buffer.bytes);
        return offset;
    }

private:
    /// Span i is the steps of spans 2i and 2i + 1, and span `steps_ + i` is step i.
    struct Span {
        ByteRanges always;
        ByteRanges sometimes;
    };

    std::size_t steps_;
    List<Span> spans_;
    List<Span*> within_, around_;
};

struct Offsets {
    List<Index> of_buffer;
    Index block_bytes = 0;
};

/// `buffers` are in the order of their first steps. Going by that order is tried too, since it often suits a chain.
NABLA_LAZY Offsets assign_offsets(const List<Lifetime>& buffers, std::size_t steps) {
    List<Index> sizes;
    for (const Lifetime& buffer : buffers) sizes.push_back(buffer.bytes);
    const Workspace<Index> by_size = order_by(sizes.begin(), static_cast<Index>(sizes.size()));
    Offsets best;
    for (const bool is_by_size : {true, false}) {
        Occupancy<> occupancy(steps);
        Offsets offsets{repeated<Index>(buffers.size(), 0)};
        for (std::size_t turn = 0; turn < buffers.size(); ++turn) {
            const std::size_t i = is_by_size ? to_size(by_size.data()[turn]) : turn;
            if (sizes[i] == 0) continue;
            offsets.of_buffer[i] = occupancy.place(buffers[i]);
            offsets.block_bytes = std::max(offsets.block_bytes, offsets.of_buffer[i] + sizes[i]);
        }
        if (is_by_size || offsets.block_bytes < best.block_bytes) best = std::move(offsets);
    }
    return best;
}

} // namespace nabla::detail
