// One update of RMSprop (Tieleman and Hinton, 2012), in a single pass. The centered form is that of Graves,
// "Generating sequences with recurrent neural networks", 2013.
#pragma once

#include "../../core/parallel.hpp"
#include "lookahead.hpp"

namespace nabla::detail {

struct RmspropRates {
    double lr;
    double alpha;
    double eps;
    double weight_decay;
    double momentum;
    bool centered; ///< the step is divided by the gradient's deviation, and not by its root mean square
};

/// Contiguous arrays of one length. The last two are null if the settings do not need them.
template <class T>
struct RmspropArrays {
    T* parameters;
    const T* gradients;
    T* mean_squares;
    T* velocities;
    T* means;
};

namespace NABLA_ISA {

struct RmspropKernel {
    template <class V, class T>
    NABLA_INLINE static void run(RmspropArrays<T> arrays, RmspropRates rates, Index begin, Index end) {
        const V rate = -rates.lr, alpha = rates.alpha, rest = 1 - rates.alpha, eps = rates.eps;
        const V decay = rates.weight_decay, momentum = rates.momentum;
        // Averages are kept from decaying to subnormal numbers, as in adam.hpp.
        const V smallest = std::numeric_limits<T>::min() * 1024, smallest_square = rates.eps >= 1e-9 ? smallest : 0;
        const Lookahead<V> ahead(end - begin);
        for_vectors<V>(end - begin, [&](Index position, auto span) NABLA_INLINE_LAMBDA {
            const Index i = begin + position;
            ahead.fetch(arrays.parameters + i, arrays.gradients + i, arrays.mean_squares + i);
            const V parameter = span.load(arrays.parameters + i);
            V gradient = span.load(arrays.gradients + i);
            if (rates.weight_decay != 0) gradient = V::fma(decay, parameter, gradient);
            V spread = V::fma(alpha, span.load(arrays.mean_squares + i), rest * gradient * gradient);
            span.store(arrays.mean_squares + i, V::select(spread < smallest_square, 0, spread));
            if (arrays.means) {
                const V mean = V::fma(alpha, span.load(arrays.means + i), rest * gradient);
                span.store(arrays.means + i, V::select(mean.abs() < smallest, 0, mean));
                spread = V::fma(-mean, mean, spread);
                spread = V::select(spread < 0, 0, spread); // only rounding can make a variance negative
            }
            V direction = gradient / (spread.sqrt() + eps);
            if (arrays.velocities) {
                direction = V::fma(momentum, span.load(arrays.velocities + i), direction);
                span.store(arrays.velocities + i, V::select(direction.abs() < smallest, 0, direction));
            }
            span.store(arrays.parameters + i, V::fma(rate, direction, parameter));
        });
    }
};

template <class T>
void rmsprop_update(const RmspropArrays<T>& arrays, Index count, const RmspropRates& rates) {
    parallel_ranges(count, 4, [&](Index begin, Index end) { simd_call<RmspropKernel, T>(arrays, rates, begin, end); });
}

} // namespace NABLA_ISA
} // namespace nabla::detail
