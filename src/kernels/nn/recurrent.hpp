// The gates of the LSTM and the GRU. Each product is rounded by itself, as it is in the formulas of
// nn/recurrent_sweep.hpp.
#pragma once

#include "../simd/dispatch.hpp"
#include "../simd/transcendental.hpp"

namespace nabla::detail::NABLA_ISA {

/// One step of a batch. All are contiguous, with a row for each item.
template <class T>
struct GateRows {
    Index size;                        ///< of a row of the state
    const T *from_input, *from_hidden; ///< the projections, with `size` columns for each gate
    const T* carried;                  ///< the last `c` of an LSTM, or the last `h` of a GRU
    T *h, *c;                          ///< the next state; `c` may be `carried`
};

struct LstmGatesKernel {
    template <class V, class T>
    NABLA_INLINE static void run(const GateRows<T>* step, Index begin, Index end) {
        const GateRows<T> s = *step;
        for (Index row = begin; row < end; ++row) {
            for_vectors_compactly<V>(s.size, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                const auto gate = [&](Index number) NABLA_INLINE_LAMBDA {
                    const Index at = (4 * row + number) * s.size + i;
                    return (span.load(s.from_hidden + at) + span.load(s.from_input + at)).fenced();
                };
                const Index at = row * s.size + i;
                const V kept = vec::sigmoid(gate(1)).fenced() * span.load(s.carried + at);
                const V added = vec::sigmoid(gate(0)).fenced() * vec::tanh(gate(2)).fenced();
                const V c = (kept.fenced() + added.fenced()).fenced();
                span.store(s.c + at, c);
                span.store(s.h + at, vec::sigmoid(gate(3)).fenced() * vec::tanh(c).fenced());
            });
        }
    }
};

struct GruGatesKernel {
    template <class V, class T>
    NABLA_INLINE static void run(const GateRows<T>* step, Index begin, Index end) {
        const GateRows<T> s = *step;
        for (Index row = begin; row < end; ++row) {
            for_vectors_compactly<V>(s.size, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                const auto gate = [&](const T* projection, Index number) NABLA_INLINE_LAMBDA {
                    return span.load(projection + (3 * row + number) * s.size + i);
                };
                const V reset = vec::sigmoid((gate(s.from_input, 0) + gate(s.from_hidden, 0)).fenced()).fenced();
                const V update = vec::sigmoid((gate(s.from_input, 1) + gate(s.from_hidden, 1)).fenced()).fenced();
                const V recalled = (reset * gate(s.from_hidden, 2)).fenced();
                const V candidate = vec::tanh((gate(s.from_input, 2) + recalled).fenced()).fenced();
                const Index at = row * s.size + i;
                const V added = (V(1) - update).fenced() * candidate, kept = update * span.load(s.carried + at);
                span.store(s.h + at, added.fenced() + kept.fenced());
            });
        }
    }
};

} // namespace nabla::detail::NABLA_ISA
