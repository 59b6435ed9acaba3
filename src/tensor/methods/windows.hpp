// The convolutions and poolings that Tensor and Var share. This file declares; ops/ defines each one once, for both.
#pragma once

#include "../conv_options.hpp"
#include "signals.hpp"

namespace nabla::detail {
namespace bases {

template <class Self>
class WindowMethods : public SignalMethods<Self> {
public:
    // Convolution.

    template <class W>
    [[nodiscard]] Joint<Self, W> conv2d(const W& weights, const ConvSpec& spec) const;
    template <class W>
    [[nodiscard]] Joint<Self, W> conv2d(const W& weights, const ConvOptions& options = {}) const;
    template <class W, class Bias>
    [[nodiscard]] Joint<Self, W, Bias> conv2d(const W& weights, const Bias& bias,
                                              const ConvOptions& options = {}) const;
    template <class W>
    [[nodiscard]] Joint<Self, W> conv1d(const W& weights, const ConvOptions& options = {}) const;
    template <class W, class Bias>
    [[nodiscard]] Joint<Self, W, Bias> conv1d(const W& weights, const Bias& bias,
                                              const ConvOptions& options = {}) const;
    template <class W>
    [[nodiscard]] Joint<Self, W> conv_transpose2d(const W& weights, const ConvOptions& options = {}) const;
    template <class W, class Bias>
    [[nodiscard]] Joint<Self, W, Bias> conv_transpose2d(const W& weights, const Bias& bias,
                                                        const ConvOptions& options = {}) const;
    template <class W>
    [[nodiscard]] Joint<Self, W> conv_transpose1d(const W& weights, const ConvOptions& options = {}) const;
    template <class W, class Bias>
    [[nodiscard]] Joint<Self, W, Bias> conv_transpose1d(const W& weights, const Bias& bias,
                                                        const ConvOptions& options = {}) const;

    // Pooling. Where a kernel or a size is a Dims, it is one number or `{height, width}`.

    [[nodiscard]] Self max_pool2d(Integer kernel) const { return max_pool2d(kernel, kernel); }
    [[nodiscard]] Self max_pool2d(Integer kernel, Integer stride, Integer padding = 0) const;
    template <std::size_t N, Require<N == 2> = 0>
    [[nodiscard]] Self max_pool2d(const Integer (&kernel)[N]) const {
        return max_pool2d({kernel[0].value, kernel[1].value}, {});
    }
    [[nodiscard]] Self max_pool2d(const Dims& kernel, const PoolOptions& options) const;
    [[nodiscard]] Self max_pool1d(Integer kernel) const { return max_pool1d(kernel, kernel); }
    [[nodiscard]] Self max_pool1d(Integer kernel, Integer stride, Integer padding = 0) const;
    [[nodiscard]] Self max_pool1d(Integer kernel, const PoolOptions& options) const;
    [[nodiscard]] Self avg_pool2d(Integer kernel) const { return avg_pool2d(kernel, kernel); }
    [[nodiscard]] Self avg_pool2d(Integer kernel, Integer stride, Integer padding = 0) const;
    template <std::size_t N, Require<N == 2> = 0>
    [[nodiscard]] Self avg_pool2d(const Integer (&kernel)[N]) const {
        return avg_pool2d({kernel[0].value, kernel[1].value}, {});
    }
    [[nodiscard]] Self avg_pool2d(const Dims& kernel, const PoolOptions& options) const;
    [[nodiscard]] Self avg_pool1d(Integer kernel) const { return avg_pool1d(kernel, kernel); }
    [[nodiscard]] Self avg_pool1d(Integer kernel, Integer stride, Integer padding = 0) const;
    [[nodiscard]] Self avg_pool1d(Integer kernel, const PoolOptions& options) const;
    [[nodiscard]] Self adaptive_avg_pool2d(const Dims& size) const;
    [[nodiscard]] Self adaptive_avg_pool1d(Integer size) const;

    // Backward kernels, for those who write a backward pass by hand.

    template <class W>
    [[nodiscard]] Joint<Self, W> conv2d_grad_input(const W& weights, const ConvSpec& spec) const;
    template <class Upstream>
    [[nodiscard]] Joint<Self, Upstream> conv2d_grad_weight(const Upstream& upstream, const ConvSpec& spec) const;

protected:
    using Inspection<Self>::self;
};

} // namespace bases

using bases::WindowMethods;

} // namespace nabla::detail
