// One update of Adam (Kingma and Ba, "Adam: a method for stochastic optimization", 2015), in a single pass.
#pragma once

#include "../../core/parallel.hpp"
#include "../reduce/row_sums.hpp"
#include "lookahead.hpp"

namespace nabla::detail {

struct AdamRates {
    double lr;
    double beta1;
    double beta2;
    double eps;
    double weight_decay;
    bool decoupled; ///< the decay shrinks the parameter, and stays out of the averages
};

/// Contiguous arrays of one length.
template <class T>
struct AdamArrays {
    T* parameters;
    const T* gradients;
    T* means;
    T* mean_squares;
};

/// Both averages start at zero, which biases the early steps. These factors undo that.
struct AdamCorrections {
    Index step = 0; ///< counts from 1
    double of_mean = 1;
    double of_root = 1;

    /// Most parameters are at the same step as the one before them.
    void move_to(Index next, const AdamRates& rates) {
        if (std::exchange(step, next) == next) return;
        of_mean = 1 / (1 - power(rates.beta1, step));
        of_root = 1 / std::sqrt(1 - power(rates.beta2, step));
    }

private:
    /// By repeated squaring, which spares a microcontroller the 3 KiB of std::pow.
    static double power(double base, Index exponent) {
        double result = 1;
        for (; exponent > 0; exponent /= 2, base *= base)
            if (exponent % 2 == 1) result *= base;
        return result;
    }
};

namespace NABLA_ISA {

struct AdamKernel {
    template <class V, class T>
    NABLA_INLINE static void run(AdamArrays<T> arrays, AdamRates rates, AdamCorrections corrections, Index begin,
                                 Index end) {
        const V step_size = rates.lr * corrections.of_mean, root_correction = corrections.of_root;
        // Where the gradient stays zero the averages decay to subnormal numbers, on which processors crawl. A mean
        // square may be dropped only if eps hides its root.
        const V smallest = std::numeric_limits<T>::min() * 1024, smallest_square = rates.eps >= 1e-9 ? smallest : 0;
        const V beta1 = rates.beta1, beta2 = rates.beta2, rest1 = 1 - rates.beta1, rest2 = 1 - rates.beta2;
        const V eps = rates.eps, decay = rates.weight_decay;
        const V kept = rates.decoupled ? 1 - rates.lr * rates.weight_decay : 1;
        const bool adds_decay = !rates.decoupled && rates.weight_decay != 0;
        const Lookahead<V> ahead(end - begin);
        for_vectors<V>(end - begin, [&](Index position, auto span) NABLA_INLINE_LAMBDA {
            const Index i = begin + position;
            ahead.fetch(arrays.parameters + i, arrays.gradients + i, arrays.means + i, arrays.mean_squares + i);
            const V parameter = span.load(arrays.parameters + i);
            V gradient = span.load(arrays.gradients + i);
            if (adds_decay) gradient = V::fma(decay, parameter, gradient);
            const V mean = V::fma(beta1, span.load(arrays.means + i), rest1 * gradient);
            const V mean_square = V::fma(beta2, span.load(arrays.mean_squares + i), rest2 * gradient * gradient);
            span.store(arrays.means + i, V::select(mean.abs() < smallest, 0, mean));
            span.store(arrays.mean_squares + i, V::select(mean_square < smallest_square, 0, mean_square));
            span.store(arrays.parameters + i,
                       V::fma(-step_size, mean / V::fma(mean_square.sqrt(), root_correction, eps), parameter * kept));
        });
    }
};

template <class T>
void adam_update(const AdamArrays<T>& arrays, Index count, const AdamRates& rates, const AdamCorrections& corrections) {
    parallel_ranges(
        count, 4, [&](Index begin, Index end) { costly_call<AdamKernel, T>(arrays, rates, corrections, begin, end); });
}

} // namespace NABLA_ISA
} // namespace nabla::detail
