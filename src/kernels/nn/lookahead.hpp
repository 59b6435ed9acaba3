// Fetching the arrays of an optimizer before its kernel reaches them.
#pragma once

#include "../simd/hints.hpp"

namespace nabla::detail::NABLA_ISA {

/// An update runs along several arrays at once, and those of a large model come from far away. The processor's own
/// prefetcher stops at the end of every page.
template <class V>
class Lookahead {
public:
    using T = typename V::Element;

    /// Short arrays would end before the distance is covered.
    NABLA_INLINE explicit Lookahead(Index count) : distance_(count >= 4 * usual_distance ? usual_distance : 0) {}

    /// Each array is given at the element that the kernel has reached.
    template <class... Pointers>
    NABLA_INLINE void fetch([[maybe_unused]] Pointers... arrays) const {
        if constexpr (V::width > 1) (prefetch(arrays, distance_), ...);
    }

private:
    static constexpr Index usual_distance = 2048 / sizeof(T);
    Index distance_;
};

} // namespace nabla::detail::NABLA_ISA
