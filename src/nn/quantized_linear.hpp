// The fully connected layer with quantized weights.
#pragma once

#include "../ops/quantized.hpp"

namespace nabla::nn {

/// x weightsᵀ + bias, where the weights are (out, in). The CPU rounds x to 8 bits, by groups of 32 as the weights are,
/// unless x or the bias is F64. Gradients go to x and the bias, and are those of the product without that rounding.
template <class X, class Bias = Tensor>
[[nodiscard]] detail::Joint<X, Bias> linear(const X& x, const Quantized& weights, const Bias& bias = {}) {
    using namespace detail;
    const Shape& w = QuantizedAccess::shape(weights, "linear");
    const Call call("linear", x, w);
    if (w.rank() != 2 || shape_of(x).rank() == 0 || shape_of(x)[-1] != w[1])
        fail<ShapeError>("the input must be (..., in) and the weights (out, in)");
    const Tensor& codes = QuantizedAccess::codes(weights);
    require_one_device(x, codes, bias);
    return apply_as<QuantizedProduct>("linear", {{w[0], w[1], weights.bits()}, QuantizedProduct::Form::Layer}, x, bias,
                                      codes, QuantizedAccess::scales(weights));
}

} // namespace nabla::nn
