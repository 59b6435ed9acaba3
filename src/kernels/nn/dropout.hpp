// Dropout whose mask is never stored: it is a function of a key, and cheaper to compute again than to read back.
#pragma once

#include "../simd/dispatch.hpp"

namespace nabla::detail {

/// So many elements share one draw from the generator.
inline constexpr int dropout_run = 256;

namespace NABLA_ISA {

/// Stretches 64 random bits over a run: each element scrambles its term of an arithmetic sequence, as in Steele, Lea
/// and Flood, "Fast splittable pseudorandom number generators" (2014), here with the 32-bit mixer of Appleby's
/// MurmurHash3.
struct DropoutKernel {
    /// `kept` is the probability of keeping an element, times 2^31.
    template <class V, class T>
    NABLA_INLINE static void run(const T* x, T* y, Index count, std::uint64_t seed, std::uint32_t kept, T scale) {
        constexpr int group = V::width == 1 ? 1 : dropout_run; // a loop of fixed length, which compilers vectorize
        const auto step = static_cast<std::uint32_t>(seed >> 32) | 1U;
        auto term = static_cast<std::uint32_t>(seed);
        for (Index first = 0; first < count; first += group) {
            T is_kept[to_size(group)];
            for (int i = 0; i < group; ++i, term += step) {
                std::uint32_t bits = (term ^ (term >> 16)) * 0x85EBCA6BU;
                bits = (bits ^ (bits >> 13)) * 0xC2B2AE35U;
                is_kept[i] = static_cast<T>(static_cast<std::int32_t>(((bits >> 1) - kept) >> 31));
            }
            for_vectors<V>(std::min<Index>(group, count - first), [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                span.store(y + first + i, span.load(x + first + i) * (V::load(is_kept + i) * scale).fenced());
            });
        }
    }
};

} // namespace NABLA_ISA
} // namespace nabla::detail
