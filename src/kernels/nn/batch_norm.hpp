// Batch normalization and its gradient. Each channel is a group, with one weight and one bias.
#pragma once

#include "moments.hpp"

namespace nabla::detail::NABLA_ISA {

template <class T>
struct Channels {
    Groups groups;
    bool is_frozen; ///< the moments are given, and do not depend on x
    const T* x;
    const T* weights; ///< may be null
    Moments<T>* moments;
};

struct BatchNormKernel {
    /// `biases` may be null. Unless the moments are frozen, `statistics` gets each channel's mean and variance.
    template <class V, class T>
    NABLA_INLINE static void run(Channels<T> in, const T* biases, double eps, T* y, Pair<T>* statistics, Index begin,
                                 Index end) {
        for (Index channel = begin; channel < end; ++channel) {
            if (!in.is_frozen) {
                const Measurement<T> found = measure<V>(in.x, in.groups, channel, true, eps);
                in.moments[channel] = found.moments;
                statistics[channel] = {found.moments.mean(), static_cast<T>(found.variance)};
            }
            const Moments<T> moments = in.moments[channel];
            const V weight = in.weights ? in.weights[channel] : 1, bias = biases ? biases[channel] : 0;
            for (Index run = 0; run < in.groups.runs; ++run) {
                const T* const from = in.x + in.groups.start(channel, run);
                T* const to = y + in.groups.start(channel, run);
                for_vectors<V>(in.groups.length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                    span.store(to + i, V::fma(moments.standardize(span.load(from + i)), weight, bias));
                });
            }
        }
    }
};

template <class T>
void normalize_channels(const Channels<T>& in, const T* biases, double eps, T* y, Pair<T>* statistics) {
    parallel_ranges(in.groups.count, in.groups.size() * 2, [&](Index begin, Index end) {
        costly_call<BatchNormKernel, T>(in, biases, eps, y, statistics, begin, end);
    });
}

/// Null for those that nobody wants.
template <class T>
struct ChannelGradients {
    T* x; ///< may be the upstream gradient
    T* weights;
    T* biases;
};

struct BatchNormBackwardKernel {
    template <class V, class T>
    NABLA_INLINE static void run(Channels<T> in, const T* upstream, ChannelGradients<T> out, Index begin, Index end) {
        const Groups groups = in.groups;
        for (Index channel = begin; channel < end; ++channel) {
            const Moments<T> moments = in.moments[channel];
            const Pair<double> sums = sum_group<V>(groups, channel, [&](Index at, auto span) NABLA_INLINE_LAMBDA {
                const V gradient = span.load(upstream + at);
                return Pair<V>{gradient, gradient * moments.standardize(span.load(in.x + at))};
            });
            if (out.biases) out.biases[channel] = static_cast<T>(sums.first);
            if (out.weights) out.weights[channel] = static_cast<T>(sums.second);

            // What would only shift or stretch the whole channel is taken out, since normalizing undoes it.
            const auto size = static_cast<double>(groups.size());
            const V shift = sums.first / size, stretch = sums.second / size;
            const V factor = moments.slope() * (in.weights ? in.weights[channel] : 1);
            for (Index run = 0; out.x && run < groups.runs; ++run) {
                const Index at = groups.start(channel, run);
                const T *const x = in.x + at, *const from = upstream + at;
                T* const to = out.x + at;
                for_vectors<V>(groups.length, [&, is_frozen = in.is_frozen](Index i, auto span) NABLA_INLINE_LAMBDA {
                    const V undone = is_frozen ? V(0) : V::fma(moments.standardize(span.load(x + i)), stretch, shift);
                    span.store(to + i, (span.load(from + i) - undone) * factor);
                });
            }
        }
    }
};

template <class T>
void normalize_channels_backward(const Channels<T>& in, const T* upstream, const ChannelGradients<T>& out) {
    parallel_ranges(in.groups.count, in.groups.size() * 3, [&](Index begin, Index end) {
        costly_call<BatchNormBackwardKernel, T>(in, upstream, out, begin, end);
    });
}

} // namespace nabla::detail::NABLA_ISA
