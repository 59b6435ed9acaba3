// A bitwise operation on rows of Bool, eight elements to a word.
#pragma once

#include "map.hpp"

namespace nabla::detail::NABLA_ISA {

/// A MapKernel. `Op::forward` must treat each bit alone.
template <class Op>
bool mask_kernel(const MapRun& work) {
    constexpr std::uint64_t ones = 0x0101010101010101, low_bits = 0x7F * ones;
    const MapRun run = work; // a copy, which the stores cannot change
    const auto word = [&](int input, Index position, std::size_t count) NABLA_INLINE_LAMBDA {
        const auto* const row = static_cast<const std::uint8_t*>(run.inputs[input]);
        std::uint64_t bytes = 0;
        if (run.masks[input] == 0) bytes = *row * ones;
        else std::memcpy(&bytes, row + position, count);
        // Any byte but 0 is true. The sum carries a byte's lower bits into its highest.
        return Lane<Index>((((bytes & low_bits) + low_bits) | bytes) >> 7 & ones);
    };
    const auto combine = [&](Index position, std::size_t count) NABLA_INLINE_LAMBDA {
        const Index result = Op::forward(word(0, position, count), word(1, position, count)).value;
        std::memcpy(static_cast<char*>(run.output) + position, &result, count);
    };
    Index done = 0;
    for (; done + 8 <= run.count; done += 8) combine(done, 8);
    for (; done < run.count; ++done) combine(done, 1);
    return false;
}

} // namespace nabla::detail::NABLA_ISA
