// The fully connected layer.
#pragma once

#include "../kernels/reduce/reduce.hpp"
#include "../ops/matmul.hpp"

namespace nabla {
namespace detail {

/// Whether `x`, which may be undefined, can be a factor of a product in `dtype` as it lies, as a matrix with all but
/// its last axis for rows.
inline bool is_plain_factor(const Tensor& x, DType dtype) {
    if (!x.defined()) return true;
    const Body& b = body(x);
    return is_read_as(x, dtype) && is_float(dtype) && b.shape.numel() > 0 && (b.contiguous || b.shape.rank() == 2) &&
           device_of(x).is_cpu();
}

/// The same, and it has that very dtype.
inline bool is_plain_matrix(const Tensor& x, DType dtype) {
    return !x.defined() || (body(x).dtype == dtype && is_plain_factor(x, dtype));
}

template <class Element>
NABLA_INLINE MatrixView<Element> plain_matrix(const Tensor& x, bool transposed) {
    const Index columns = shape_of(x).end()[-1], *const strides = body(x).strides.begin();
    const MatrixView<Element> matrix =
        shape_of(x).rank() == 2
            ? MatrixView<Element>{pointer_to(x), *shape_of(x).begin(), columns, strides[0], strides[1]}
            : MatrixView<Element>{pointer_to(x), shape_of(x).numel() / columns, columns, columns, 1};
    return transposed ? matrix.transposed() : matrix;
}

/// c = a b + bias for such matrices, of which a and b may be read transposed. It goes straight to the kernel: in a
/// small layer, the views and checks of `matmul` would take longer than the arithmetic.
NABLA_LAZY NABLA_NOINLINE void multiply_plain(const Tensor& a, bool transpose_a, const Tensor& b, bool transpose_b,
                                              const Tensor& c, const Tensor& bias = {}) {
    multiply_floats({plain_matrix<const Untyped>(a, transpose_a), plain_matrix<const Untyped>(b, transpose_b),
                     plain_matrix<Untyped>(c, false), 1, false, bias.defined() ? pointer_to(bias) : nullptr});
}

/// The gradients of a fully connected layer's input, weights and bias, as far as they are wanted.
struct FullyConnectedBackward : Fused<3> {
    static constexpr const char* name = "linear_backward";
    static constexpr int optional_inputs = 2;
    static constexpr int reusable_inputs = 1 << 1; ///< `x` has been read when its gradient is written
    static constexpr int outputs = 3;
    struct Attributes {
        bool of_x, of_weights, of_bias;
    };

    NABLA_LAZY static bool has_kernel(Attributes, const Tensor& upstream, const Tensor& x, const Tensor& weights) {
        const DType dtype = body(upstream).dtype;
        return body(upstream).contiguous && is_plain_matrix(upstream, dtype) && is_plain_factor(x, dtype) &&
               is_plain_factor(weights, dtype);
    }

    NABLA_LAZY static std::array<Spec, 3> infer(Attributes wants, const Tensor& upstream, const Tensor& x,
                                                const Tensor& weights) {
        const Shape& y = shape_of(upstream);
        const DType dtype = body(upstream).dtype;
        return {wants.of_x ? Spec(y.with(-1, shape_of(weights)[1]), dtype) : Spec(),
                wants.of_weights ? Spec({y[-1], shape_of(x)[-1]}, dtype) : Spec(),
                wants.of_bias ? Spec(y[-1], dtype) : Spec()};
    }

    NABLA_LAZY static void eval(Attributes wants, const Tensor& upstream, const Tensor& x, const Tensor& weights,
                                const Tensor& of_x, const Tensor& of_weights, const Tensor& of_bias) {
        if (wants.of_bias) // first, while `upstream` is still in the cache
            with_float_type(body(upstream).dtype, [&](auto type) {
                using T = decltype(type);
                const Index columns = shape_of(of_bias).numel();
                reduce_axis<SumReducer>(elements<T>(upstream), elements<T>(of_bias),
                                        {1, shape_of(upstream).numel() / columns, columns});
            });
        if (wants.of_weights) multiply_plain(upstream, true, x, false, of_weights);
        if (wants.of_x) multiply_plain(upstream, false, weights, false, of_x);
    }

    NABLA_LAZY static std::array<Var, 3> formula(Attributes wants, const Var& upstream, const Var& x,
                                                 const Var& weights) {
        return {wants.of_x ? upstream.matmul(weights) : Var(),
                wants.of_weights ? stacked_rows(upstream).transpose().matmul(stacked_rows(x)) : Var(),
                wants.of_bias ? sum_to(upstream, shape_of(upstream)[-1]) : Var()};
    }
};
NABLA_PRIMITIVE(FullyConnectedBackward);

struct FullyConnected : Bilinear<3> {
    static constexpr const char* name = "linear";
    static constexpr int optional_inputs = 1;

    NABLA_LAZY static Spec infer(Attributes, const Tensor& x, const Tensor& weights, const Tensor& bias) {
        const Shape& w = shape_of(weights);
        if (w.rank() != 2 || shape_of(x).rank() == 0 || shape_of(x)[-1] != w[1])
            fail<ShapeError>("the input must be (..., in) and the weights (out, in)");
        require_bias(bias, w[0]);
        const DType dtype = arithmetic_type(promote(body(x).dtype, body(weights).dtype));
        return {shape_of(x).with(-1, w[0]), bias.defined() ? float_type(promote(dtype, body(bias).dtype)) : dtype};
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& x, const Tensor& weights, const Tensor& bias,
                                const Tensor& y) {
        const DType dtype = body(y).dtype;
        if (is_plain_factor(x, dtype) && is_plain_factor(weights, dtype) && is_plain_matrix(bias, dtype))
            multiply_plain(x, false, weights, true, y, bias);
        else multiply(x, weights.transpose(), bias, y);
    }
    NABLA_LAZY static bool eval_on_device(Attributes, const Tensor& x, const Tensor& weights, const Tensor& bias,
                                          const Tensor& y);

    NABLA_LAZY static void gradient(Attributes, Step& step) {
        step.give_each(apply<FullyConnectedBackward>({step.needs(0), step.needs(1), step.needs(2)}, step.upstream,
                                                     step.take_input(0), step.input(1)));
    }
};
NABLA_PRIMITIVE(FullyConnected);

} // namespace detail

namespace nn {

/// x weightsᵀ + bias, where the weights are (out, in). The bias may be left out, or undefined.
template <class X, class W, class Bias = Tensor>
[[nodiscard]] detail::Joint<X, W, Bias> linear(const X& x, const W& weights, const Bias& bias = {}) {
    return detail::apply<detail::FullyConnected>({}, x, weights, bias);
}

} // namespace nn
} // namespace nabla
