// Pooling as layers. They give a Tensor for a Tensor, and a Var for a Var.
#pragma once

#include "../ops/pooling_forms.hpp"
#include "initialization.hpp"
#include "module.hpp"

namespace nabla {
namespace detail::bases {

/// Max or average pooling over `Rank` axes.
template <int Rank, bool IsMax>
class PoolLayer : public Layer<PoolLayer<Rank, IsMax>> {
public:
    explicit PoolLayer(Integer kernel) : PoolLayer(kernel, kernel) {}
    PoolLayer(Integer kernel, Integer stride, Integer pad = 0) : kernel_(kernel), stride_(stride), pad_(pad) {}

    /// `{height, width}`. Without this, those braces would be read as a kernel and a stride.
    template <std::size_t N, Require<N == 2> = 0>
    explicit PoolLayer(const Index (&kernel)[N]) : PoolLayer({kernel[0], kernel[1]}, PoolOptions()) {}

    /// `kernel` is a number, or `{height, width}`.
    PoolLayer(const Dims& kernel, const PoolOptions& options) : PoolLayer(0) {
        const Call call(name);
        if (kernel.rank() != 1 && kernel.rank() != Rank) fail<ShapeError>("the kernel cannot be ", kernel);
        sides_ = kernel;
        options_ = options;
        of_tensor_ = with_options<Tensor>;
        of_var_ = with_options<Var>;
    }

    template <class X>
    [[nodiscard]] Joint<X> forward(const X& x) const {
        note_module(*this);
        if constexpr (is_var<X>) {
            if (of_var_) return of_var_(*this, x);
        } else {
            if (of_tensor_) return of_tensor_(*this, x);
        }
        if constexpr (IsMax && Rank == 1) return x.max_pool1d(kernel_, stride_, pad_);
        else if constexpr (IsMax) return x.max_pool2d(kernel_, stride_, pad_);
        else if constexpr (Rank == 1) return x.avg_pool1d(kernel_, stride_, pad_);
        else return x.avg_pool2d(kernel_, stride_, pad_);
    }

private:
    static constexpr const char* name =
        IsMax ? (Rank == 1 ? "MaxPool1d" : "MaxPool2d") : (Rank == 1 ? "AvgPool1d" : "AvgPool2d");

    template <class X>
    static X with_options(const PoolLayer& layer, const X& x) {
        const Call call(name, x);
        using P = std::conditional_t<IsMax, MaxPool, AveragePool>;
        return pool_with_options<P>(x, Rank, layer.sides_, layer.options_);
    }

    Integer kernel_, stride_, pad_;

    // The code for options is reached through pointers, so it is only in programs that give some.
    Dims sides_;
    PoolOptions options_;
    Tensor (*of_tensor_)(const PoolLayer&, const Tensor&) = nullptr;
    Var (*of_var_)(const PoolLayer&, const Var&) = nullptr;
};

/// Averages the last `Rank` axes, of any size, down or up to one size.
template <int Rank>
class AdaptivePoolLayer : public Layer<AdaptivePoolLayer<Rank>> {
public:
    /// `size` is a number, or `{height, width}`.
    explicit AdaptivePoolLayer(const Dims& size) : size_(size) {
        const Call call(name);
        if (size.rank() != 1 && size.rank() != Rank) fail<ShapeError>("the size cannot be ", size);
        for (const Index extent : size) require_positive("the size", extent);
    }
    // Without this, `({8})` could also mean a copy of the layer that `(8)` makes.
    explicit AdaptivePoolLayer(std::initializer_list<Integer> size) : AdaptivePoolLayer(listed_extents(size)) {}

    template <class X>
    [[nodiscard]] Joint<X> forward(const X& x) const {
        note_module(*this);
        const Call call(name, x);
        if constexpr (Rank == 1) return x.adaptive_avg_pool1d(size_[0]);
        else return x.adaptive_avg_pool2d(size_);
    }

private:
    static constexpr const char* name = Rank == 1 ? "AdaptiveAvgPool1d" : "AdaptiveAvgPool2d";
    Dims size_;
};

} // namespace detail::bases

namespace nn {

using MaxPool1d = detail::bases::PoolLayer<1, true>;
using MaxPool2d = detail::bases::PoolLayer<2, true>;
using AvgPool1d = detail::bases::PoolLayer<1, false>;
using AvgPool2d = detail::bases::PoolLayer<2, false>;
using AdaptiveAvgPool1d = detail::bases::AdaptivePoolLayer<1>;
using AdaptiveAvgPool2d = detail::bases::AdaptivePoolLayer<2>;

} // namespace nn
} // namespace nabla
