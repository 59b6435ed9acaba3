// Kernels that find the true elements of a contiguous mask.
#pragma once

#include "../../core/shape.hpp"
#include "../simd/dispatch.hpp"

namespace nabla::detail::NABLA_ISA {

NABLA_LAZY Index count_true(const std::uint8_t* mask, Index length) {
    constexpr int chunk = 240; // compilers vectorize a loop of known length, and this one's count fits a byte
    Index count = 0, done = 0;
    for (; done + chunk <= length; done += chunk) {
        std::uint8_t found = 0;
        for (int i = 0; i < chunk; ++i) found = static_cast<std::uint8_t>(found + (mask[done + i] != 0 ? 1 : 0));
        count += found;
    }
    for (; done < length; ++done) count += mask[done] != 0 ? 1 : 0;
    return count;
}

/// Writes the positions of the true elements from `begin` to `end`, and returns how many there are. A branch on each
/// element could not be predicted, so every position is written, and a false one is overwritten by the next.
NABLA_LAZY Index list_true(const std::uint8_t* mask, Index begin, Index end, Index* positions) {
    Index count = 0;
    const auto visit = [&](Index i) {
        positions[count] = i;
        count += mask[i] != 0 ? 1 : 0;
    };
    for (; begin + 16 <= end; begin += 16) {
        std::uint64_t words[2];
        std::memcpy(words, mask + begin, sizeof words);
        if ((words[0] | words[1]) == 0) continue;
        NABLA_UNROLL
        for (int i = 0; i < 16; ++i) visit(begin + i);
    }
    for (; begin < end; ++begin) visit(begin);
    return count;
}

/// Writes a row of coordinates for each true element, but no more than `room` rows. Returns how many are true.
NABLA_LAZY Index locate_true(const std::uint8_t* mask, const Shape& shape, Index* rows, Index room) {
    constexpr Index stretch = is_compact ? 16 : 512;
    const int last = shape.rank() - 1;
    const Index* const extents = shape.begin();
    const Index length = shape.numel(), width = shape[last];
    Index count = 0, line_start = 0, line[max_rank] = {}, positions[stretch];
    for (Index begin = 0; begin < length; begin += stretch) {
        const Index found = list_true(mask, begin, std::min(length, begin + stretch), positions);
        if ((count += found) > room) break;
        if (last == 0) rows = std::copy_n(positions, found, rows);
        for (Index i = 0; last > 0 && i < found; ++i) {
            for (; positions[i] >= line_start + width; line_start += width) // count up like an odometer
                for (int axis = last - 1; ++line[axis] == extents[axis]; --axis) line[axis] = 0;
            *rows++ = line[0];
            for (int axis = 1; axis < last; ++axis) *rows++ = line[axis];
            *rows++ = positions[i] - line_start;
        }
    }
    return count;
}

} // namespace nabla::detail::NABLA_ISA
