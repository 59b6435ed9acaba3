// One update of stochastic gradient descent, in a single pass. The momentum is that of Sutskever et al., "On the
// importance of initialization and momentum in deep learning" (2013), with the learning rate outside it.
#pragma once

#include "../../core/parallel.hpp"
#include "lookahead.hpp"

namespace nabla::detail {

struct SgdRates {
    double lr;
    double momentum;
    double dampening;
    double weight_decay;
    bool nesterov;
};

namespace NABLA_ISA {

struct SgdKernel {
    template <class V, class T>
    NABLA_INLINE static void run(T* parameters, const T* gradients, T* velocities, SgdRates rates, Index count) {
        const V rate = -rates.lr, momentum = rates.momentum, share = 1 - rates.dampening, decay = rates.weight_decay;
        // Where the gradient stays zero the velocity decays to subnormal numbers, on which processors crawl.
        const V smallest = std::numeric_limits<T>::min() * 1024;
        const Lookahead<V> ahead(count);
        for_vectors<V>(count, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
            ahead.fetch(parameters + i, gradients + i);
            const V parameter = span.load(parameters + i);
            V direction = span.load(gradients + i);
            if (rates.weight_decay != 0) direction = V::fma(decay, parameter, direction);
            if (velocities) {
                ahead.fetch(velocities + i);
                const V velocity = V::fma(momentum, span.load(velocities + i), share * direction);
                span.store(velocities + i, V::select(velocity.abs() < smallest, 0, velocity));
                direction = rates.nesterov ? V::fma(momentum, velocity, direction) : velocity;
            }
            span.store(parameters + i, V::fma(rate, direction, parameter));
        });
    }
};

/// Contiguous arrays. Without momentum `velocities` is null.
template <class T>
void sgd_update(T* parameters, const T* gradients, T* velocities, Index count, const SgdRates& rates) {
    parallel_ranges(count, 2, [&](Index begin, Index end) {
        simd_call<SgdKernel, T>(parameters + begin, gradients + begin, velocities ? velocities + begin : nullptr, rates,
                                end - begin);
    });
}

} // namespace NABLA_ISA
} // namespace nabla::detail
