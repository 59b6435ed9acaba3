// Sums along a row of terms that a fused kernel computes on the way.
#pragma once

#include "reduce.hpp"

namespace nabla::detail::NABLA_ISA {

template <class T>
struct Pair {
    T first;
    T second;
};

/// Enters a fused kernel whose speed is set by its arithmetic. Only F32 is used enough to be worth a copy for AVX-512.
template <class Kernel, class T, class... Arguments>
NABLA_INLINE void costly_call(Arguments... arguments) {
    if constexpr (std::is_same_v<T, float>) widest_call<Kernel, T>(arguments...);
    else simd_call<Kernel, T>(arguments...);
}

/// In a short row each pass waits for the result of the one before. So a kernel takes a pass over several rows, which
/// do not wait for one another, before it starts the next: as many as stay in the first-level cache.
template <class V>
inline constexpr std::size_t most_rows_in_step = V::width == 1 ? 1 : 16;

template <class V>
NABLA_INLINE Index rows_in_step(Index length) {
    return std::clamp<Index>(2048 / length, 1, most_rows_in_step<V>);
}

inline constexpr Index vectors_in_block = 128;

/// Two sums over 0 to `count` of the Pair<V> that `terms(position, span)` gives. Short blocks are added up in double,
/// so the error does not grow with the length. Terms that `AreCostly` are compiled once, and not again for the tail.
template <class V, bool AreCostly = false, class Terms>
NABLA_INLINE Pair<double> sum_pairs(Index count, const Terms& terms) {
    constexpr Index block = vectors_in_block * V::width;
    Pair<double> totals{0, 0};
    for (Index start = 0; start < count; start += block) {
        Pair<V> next{0, 0}, last{0, 0}; // these take turns, so that an addition need not wait for the one before
        const auto add = [&](Index i, auto span) NABLA_INLINE_LAMBDA {
            const Pair<V> term = terms(start + i, span);
            const Pair<V> sum{next.first + span.padded(term.first, 0), next.second + span.padded(term.second, 0)};
            next = last;
            last = sum;
        };
        if constexpr (AreCostly) for_vectors_compactly<V>(std::min(block, count - start), add);
        else for_vectors<V>(std::min(block, count - start), add);
        totals.first += static_cast<double>((next.first + last.first).sum());
        totals.second += static_cast<double>((next.second + last.second).sum());
    }
    return totals;
}

/// The same for one sum.
template <class V, bool AreCostly = false, class Term>
NABLA_INLINE double sum_terms(Index count, const Term& term) {
    return sum_pairs<V, AreCostly>(count,
                                   [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                                       return Pair<V>{term(i, span), 0};
                                   })
        .first;
}

} // namespace nabla::detail::NABLA_ISA
