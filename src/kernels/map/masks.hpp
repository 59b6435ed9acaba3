// A bitwise operation on rows of Bool, a byte to an element.
#pragma once

#include "map.hpp"

namespace nabla::detail::NABLA_ISA {

/// A MapKernel. It fills local blocks of a fixed size, since compilers turn such loops into vector code even at -O2.
template <class Op>
bool mask_kernel(const MapRun& work) {
    using Byte = Lane<std::uint8_t>;
    constexpr int block = 16;
    const MapRun run = work; // a copy, which the stores cannot change
    std::uint8_t repeated[2][block];
    const std::uint8_t* rows[2];
    for (int i = 0; i < 2; ++i) {
        rows[i] = static_cast<const std::uint8_t*>(run.inputs[i]);
        if (run.masks[i] == 0) rows[i] = static_cast<std::uint8_t*>(std::memset(repeated[i], *rows[i], block));
    }
    const auto combine = [&](Index position, std::size_t count) NABLA_INLINE_LAMBDA {
        const std::uint8_t *x = rows[0] + (position & run.masks[0]), *y = rows[1] + (position & run.masks[1]);
        std::uint8_t results[block];
        for (std::size_t i = 0; i < count; ++i) results[i] = Op::forward(Byte(x[i] != 0), Byte(y[i] != 0)).value;
        std::memcpy(static_cast<char*>(run.output) + position, results, count);
    };
    Index done = 0;
    for (; done + block <= run.count; done += block) combine(done, block);
    for (; done < run.count; ++done) combine(done, 1);
    return false;
}

} // namespace nabla::detail::NABLA_ISA
