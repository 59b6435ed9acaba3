// The fully connected layer.
#pragma once

#include "../kernels/reduce/reduce.hpp"
#include "../ops/matmul.hpp"

namespace nabla {
namespace detail {

/// The three products of a linear layer, straight on the kernels: in a small layer, the views and checks of `matmul`
/// and `sum` would take longer than the arithmetic.
template <class>
struct PlainLinear {
    /// Whether `x` can be read in place as a matrix with all but its last axis for rows. It may be undefined.
    static bool suits(const Tensor& x, DType dtype) {
        if (!x.defined()) return true;
        const Body& b = body(x);
        return b.dtype == dtype && dtype == float_type(dtype) && b.shape.numel() > 0 &&
               (b.contiguous || b.shape.rank() == 2) && device_of(x).is_cpu();
    }

    static Tensor forward(const Tensor& x, const Tensor& weights, const Tensor& bias) {
        return product(x, false, weights, true, shape_of(x).with(-1, shape_of(weights)[0]), bias);
    }

    /// Gives false, and nothing else, unless all operands suit.
    template <class S>
    static bool backward(S& step) {
        const Tensor& upstream = value_of(step.upstream);
        const Tensor x = value_of(step.input(0)), weights = value_of(step.input(1));
        const DType dtype = body(upstream).dtype;
        if (is_recording || !body(upstream).contiguous || !suits(upstream, dtype) || !suits(x, dtype) ||
            !suits(weights, dtype))
            return false;
        // First, while `upstream` is still in the cache.
        if (step.input_count() > 2 && step.needs(2)) step.give(2, Var(column_sums(upstream)));
        if (step.needs(1)) step.give(1, Var(product(upstream, true, x, false, step.input_shape(1))));
        if (step.needs(0)) step.give(0, Var(product(upstream, false, weights, false, step.input_shape(0))));
        return true;
    }

private:
    template <class T>
    static MatrixView<T> as_matrix(const Tensor& x, bool transposed = false) {
        const Index columns = shape_of(x)[-1];
        const MatrixView<T> matrix =
            shape_of(x).rank() == 2 ? matrix_of<T>(x)
                                    : MatrixView<T>{elements<T>(x), shape_of(x).numel() / columns, columns, columns, 1};
        return transposed ? matrix.transposed() : matrix;
    }

    NABLA_NOINLINE static Tensor product(const Tensor& a, bool transpose_a, const Tensor& b, bool transpose_b,
                                         const Shape& shape, const Tensor& bias = {}) {
        Tensor c = uninitialized(shape, body(a).dtype);
        with_float_type(body(a).dtype, [&](auto type) {
            using T = decltype(type);
            gemm<T>({as_matrix<const T>(a, transpose_a), as_matrix<const T>(b, transpose_b), as_matrix<T>(c), 1, false,
                     or_null<T>(bias)});
        });
        return c;
    }

    static Tensor column_sums(const Tensor& x) {
        const Index columns = shape_of(x)[-1];
        Tensor sums = uninitialized(columns, body(x).dtype);
        with_float_type(body(x).dtype, [&](auto type) {
            using T = decltype(type);
            reduce_axis<SumReducer>(elements<T>(x), elements<T>(sums), {1, shape_of(x).numel() / columns, columns});
        });
        return sums;
    }
};

/// `bias` may be undefined.
template <class X, class W, class Bias>
Joint<X, W, Bias> linear(const X& x, const W& weights, const Bias& bias) {
    const Shape& w = shape_of(weights);
    if (w.rank() != 2 || shape_of(x).rank() == 0 || shape_of(x)[-1] != w[1])
        fail<ShapeError>("the input must be (..., in) and the weights (out, in)");
    require_bias(value_of(bias), w[0]);
    using Plain = PlainLinear<For<void, X>>;
    const auto rule = [](auto& step) {
        if (Plain::backward(step)) return;
        const auto as_matrix = [](const auto& rows) {
            return rows.rank() == 2 ? rows : rows.rank() == 1 ? rows.unsqueeze(0) : rows.flatten(0, -2);
        };
        if (step.needs(0)) step.give(0, step.upstream.matmul(step.input(1)));
        if (step.needs(1)) step.give(1, as_matrix(step.upstream).transpose().matmul(as_matrix(step.input(0))));
        if (step.input_count() > 2 && step.needs(2)) step.give(2, step.upstream);
    };
    const auto suits = [&](const auto& operand) { return Plain::suits(value_of(operand), body(x).dtype); };
    Tensor y = suits(x) && suits(weights) && suits(bias)
                   ? Plain::forward(value_of(x), value_of(weights), value_of(bias))
                   : multiply(value_of(x), value_of(weights).transpose(), value_of(bias));
    if (value_of(bias).defined()) return record("linear", Keep::Partner, std::move(y), rule, x, weights, bias);
    return record("linear", Keep::Partner, std::move(y), rule, x, weights);
}

} // namespace detail

namespace nn {

/// x weightsᵀ + bias, where the weights are (out, in). The bias may be left out, or undefined.
template <class X, class W, class Bias = Tensor>
[[nodiscard]] detail::Joint<X, W, Bias> linear(const X& x, const W& weights, const Bias& bias = {}) {
    detail::Call call("linear", x, weights);
    if (bias.defined()) call.add(bias);
    return detail::linear(x, weights, bias);
}

} // namespace nn
} // namespace nabla
