// Exact products and convolutions of I8 and U8. With their options they are ONNX's MatMulInteger, ConvInteger,
// QLinearMatMul and QLinearConv.
#pragma once

#include "integer_primitives.hpp"

namespace nabla {
namespace detail {

/// An argument that takes a number, a Tensor or a Var. As a zero point, an undefined tensor counts as 0.
template <class Number>
struct NumberOrTensor {
    Number number = 0;
    Tensor tensor;
    bool is_tensor;

    template <class X, Require<is_array<X> || is_integer<X> ||
                               (std::is_floating_point_v<Number> && std::is_floating_point_v<X>)> = 0>
    NumberOrTensor(const X& x) : is_tensor(is_array<X>) {
        if constexpr (is_array<X>) tensor = value_of(x);
        else if constexpr (is_integer<Number>) number = to_index(x);
        else number = static_cast<Number>(x);
    }
};

struct IntegerAccess;

} // namespace detail

/// `IntegerOptions().zero_points(128, 0).bias(b).rescale(scales, -5, I8)`.
class IntegerOptions {
public:
    /// They are subtracted from the two factors, and lie in the range of their dtypes. Each is one integer or a tensor:
    /// for a product one for each row on the left and each column on the right, and for a convolution one for its input
    /// and one for each filter.
    NABLA_LAZY [[nodiscard]] IntegerOptions zero_points(const detail::NumberOrTensor<std::int64_t>& left,
                                                        const detail::NumberOrTensor<std::int64_t>& right) const {
        IntegerOptions result = *this;
        result.numbers_.left_zero = left.number;
        result.left_zero_ = left.tensor;
        result.numbers_.right_zero = right.number;
        result.right_zero_ = right.tensor;
        return result;
    }

    /// I32, added to the sums. It broadcasts to the result of a product, and has an element for each filter.
    template <class X>
    [[nodiscard]] detail::For<IntegerOptions, X> bias(const X& values) const {
        IntegerOptions result = *this;
        result.bias_ = detail::value_of(values);
        return result;
    }

    /// The result is `round(sum * scale) + zero_point`, limited to `dtype`, which is I8 or U8. The product is formed in
    /// F32, and halves go to the even neighbour. `scale` is one number, or is shaped as a bias is.
    NABLA_LAZY [[nodiscard]] IntegerOptions rescale(const detail::NumberOrTensor<float>& scale,
                                                    const detail::NumberOrTensor<std::int64_t>& zero_point,
                                                    DType dtype) const {
        if (!detail::is_byte(dtype)) detail::fail<DTypeError>("rescale: the dtype must be I8 or U8, not ", dtype);
        if (scale.is_tensor && !scale.tensor.defined()) detail::fail<Error>("rescale: the scale is undefined");
        IntegerOptions result = *this;
        result.numbers_.scale = scale.number;
        result.scale_ = scale.tensor;
        result.numbers_.output_zero = zero_point.number;
        result.output_zero_ = zero_point.tensor;
        result.numbers_.dtype = dtype;
        return result;
    }

    /// Limits a rescaled result further. From the zero point upwards, that is a ReLU.
    NABLA_LAZY [[nodiscard]] IntegerOptions clamp(Integer lowest, Integer highest) const {
        IntegerOptions result = *this;
        result.numbers_.lowest = lowest;
        result.numbers_.highest = highest;
        result.has_clamp_ = true;
        return result;
    }

private:
    friend struct detail::IntegerAccess;

    detail::IntegerNumbers numbers_;
    Tensor left_zero_, right_zero_, bias_, scale_, output_zero_;
    bool has_clamp_ = false;
};

namespace detail {

struct IntegerAccess {
    NABLA_LAZY static const IntegerNumbers& numbers(const IntegerOptions& options) {
        const IntegerNumbers& given = options.numbers_;
        if (!options.has_clamp_) return given;
        const DType dtype = given.dtype;
        if (dtype == DType::I32) fail<Error>("clamp limits a rescaled result, and the options have no rescale");
        if (std::max<Index>(given.lowest, lowest_byte(dtype)) >
            std::min<Index>(given.highest, lowest_byte(dtype) + 255))
            fail<Error>("no ", dtype, " lies in the clamp from ", given.lowest, " to ", given.highest);
        return given;
    }

    template <class P>
    static Tensor apply_with(const typename P::Attributes& attributes, const Tensor& left, const Tensor& right,
                             const IntegerOptions& options) {
        return apply<P>(attributes, left, right, options.left_zero_, options.right_zero_, options.bias_, options.scale_,
                        options.output_zero_);
    }
};

NABLA_LAZY Tensor convolve_integers(const Tensor& x, const Tensor& weights, const ConvOptions& window,
                                    const IntegerOptions& options, int rank) {
    return IntegerAccess::apply_with<IntegerConv>(
        {conv_attributes(shape_of(x), shape_of(weights), window, rank), IntegerAccess::numbers(options)}, x, weights,
        options);
}

} // namespace detail

/// I8 or U8 by I8 or U8, as I32, with the shapes of `matmul`. Nothing saturates: a sum that fits in I32 is exact, as
/// any of up to 33,025 terms does, and any other wraps around. No gradient passes through it.
template <class A, class B>
[[nodiscard]] detail::For<Tensor, A, B> integer_matmul(const A& a, const B& b, const IntegerOptions& options = {}) {
    using namespace detail;
    const Call call("integer_matmul", a, b);
    return IntegerAccess::apply_with<IntegerMatmul>(IntegerAccess::numbers(options), value_of(a), value_of(b), options);
}

/// The same for `conv2d`. The padding counts as the input's zero point.
template <class X, class W>
[[nodiscard]] detail::For<Tensor, X, W> integer_conv2d(const X& x, const W& weights, const ConvOptions& window = {},
                                                       const IntegerOptions& options = {}) {
    const detail::Call call("integer_conv2d", x, weights);
    return detail::convolve_integers(detail::value_of(x), detail::value_of(weights), window, options, 2);
}

template <class X, class W>
[[nodiscard]] detail::For<Tensor, X, W> integer_conv1d(const X& x, const W& weights, const ConvOptions& window = {},
                                                       const IntegerOptions& options = {}) {
    const detail::Call call("integer_conv1d", x, weights);
    return detail::convolve_integers(detail::value_of(x), detail::value_of(weights), window, options, 1);
}

} // namespace nabla
