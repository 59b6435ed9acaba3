// The primitives of max and average pooling over the last two axes. pooling_forms.hpp has the calls that apply them.
#pragma once

#include "../kernels/conv/pooling.hpp"
#include "indexing.hpp"

namespace nabla::detail {

/// The checked sizes of a pooling, which are the attributes of all the primitives in this file. Every window covers
/// some of the input, and none is dilated.
struct Pooling {
    Index planes;
    WindowAxis y;
    WindowAxis x;
    Index divisor; ///< of an average: the size of a window, or else 1

    Shape input_shape(const Tensor& output) const { return shape_of(output).with(-2, y.input).with(-1, x.input); }
    Shape output_shape(const Tensor& input) const { return shape_of(input).with(-2, y.output).with(-1, x.output); }
};

/// Where in its plane each maximum first stands.
struct MaxPoolPositions : Discrete<2> {
    static constexpr const char* name = "max_pool2d_positions";
    using Attributes = Pooling;

    NABLA_LAZY static Spec infer(const Pooling& p, const Tensor&, const Tensor&) {
        return {{p.planes, p.y.output * p.x.output}, DType::I64};
    }

    NABLA_LAZY static void eval(const Pooling& p, const Tensor& x, const Tensor& maxima, const Tensor& positions) {
        search(p, x, maxima, {}, {}, positions);
    }
    NABLA_LAZY static bool eval_on_device(const Pooling& p, const Tensor& x, const Tensor&, const Tensor& positions);

    /// Finds the maxima in `x` again. It either writes their `positions`, or adds `upstream` at those of `gradient`.
    NABLA_LAZY NABLA_NOINLINE static void search(const Pooling& p, const Tensor& x, const Tensor& maxima,
                                                 const Tensor& upstream, const Tensor& gradient,
                                                 const Tensor& positions) {
        const Tensor input = dense(x, body(maxima).dtype);
        with_float_type(body(maxima).dtype, [&](auto type) {
            using T = decltype(type);
            pool_backward<MaxPoolBackwardKernel, T>({elements<T>(input), elements<T>(maxima), or_null<T>(upstream),
                                                     or_null<T>(gradient), or_null<Index>(positions)},
                                                    p.planes, p.y, p.x);
        });
    }
};
NABLA_PRIMITIVE(MaxPoolPositions);

/// Sends each element of `upstream` to where its window's maximum stands. Its own gradient fetches from there.
struct MaxPoolBackward : Linear<3> {
    static constexpr const char* name = "max_pool2d_backward";
    static constexpr int constant_inputs = 2;
    using Attributes = Pooling;

    NABLA_LAZY static Spec infer(const Pooling&, const Tensor&, const Tensor& x, const Tensor& maxima) {
        return {shape_of(x), body(maxima).dtype};
    }

    NABLA_LAZY static void eval(const Pooling& p, const Tensor& upstream, const Tensor& x, const Tensor& maxima,
                                const Tensor& of_x) {
        MaxPoolPositions::search(p, x, maxima, dense(upstream, body(of_x).dtype), of_x, {});
    }
    NABLA_LAZY static bool eval_on_device(const Pooling& p, const Tensor& upstream, const Tensor& x, const Tensor&,
                                          const Tensor& of_x);

    NABLA_LAZY static Var gradient(const Pooling& p, Step& step) {
        const Tensor positions = apply<MaxPoolPositions>(p, step.constant_input(1), step.constant_input(2));
        const Var planes = step.upstream.reshape(p.planes, p.y.input * p.x.input);
        return apply<Gather>({1}, planes, positions).reshape(step.input_shape(0));
    }
};
NABLA_PRIMITIVE(MaxPoolBackward);

struct MaxPool : Nonlinear<1, Keep::Both> {
    static constexpr const char* name = "max_pool2d";
    using Attributes = Pooling;

    NABLA_LAZY static Spec infer(const Pooling& p, const Tensor& x) {
        return {p.output_shape(x), arithmetic_type(body(x).dtype)};
    }

    NABLA_LAZY static void eval(const Pooling& p, const Tensor& x, const Tensor& y) {
        if (p.planes == 0) return;
        const DType dtype = compute_type(body(y).dtype);
        const Tensor input = dense(x, dtype), maxima = dtype == body(y).dtype ? y : uninitialized(shape_of(y), dtype);
        with_compute_type(dtype, [&](auto type) {
            using T = decltype(type);
            pool_planes<MaxReducer>(elements<T>(input), elements<T>(maxima), p.planes, p.y, p.x, T{1});
        });
        if (dtype != body(y).dtype) overwrite(y, maxima);
    }
    NABLA_LAZY static bool eval_on_device(const Pooling& p, const Tensor& x, const Tensor& y);

    NABLA_LAZY static Var gradient(const Pooling& p, Step& step) {
        return apply<MaxPoolBackward>(p, step.upstream, value_of(step.input(0)), step.saved_output(0));
    }
};
NABLA_PRIMITIVE(MaxPool);

/// Padding counts as zeros, as it does by default in PyTorch.
struct AveragePool : Linear<1> {
    static constexpr const char* name = "avg_pool2d";
    using Attributes = Pooling;

    NABLA_LAZY static Spec infer(const Pooling& p, const Tensor& x) {
        return {p.output_shape(x), float_type(body(x).dtype)};
    }

    NABLA_LAZY static void eval(const Pooling& p, const Tensor& x, const Tensor& y) {
        if (p.planes == 0) return;
        const Tensor input = dense(x, body(y).dtype);
        with_float_type(body(y).dtype, [&](auto type) {
            using T = decltype(type);
            pool_planes<SumReducer>(elements<T>(input), elements<T>(y), p.planes, p.y, p.x, static_cast<T>(p.divisor));
        });
    }
    NABLA_LAZY static bool eval_on_device(const Pooling& p, const Tensor& x, const Tensor& y);

    NABLA_LAZY static Var gradient(const Pooling& p, Step& step);
};
NABLA_PRIMITIVE(AveragePool);

/// Shares each element of `upstream` equally among its window. Its own gradient is average pooling.
struct AveragePoolBackward : Linear<1> {
    static constexpr const char* name = "avg_pool2d_backward";
    using Attributes = Pooling;

    NABLA_LAZY static Spec infer(const Pooling& p, const Tensor& upstream) {
        return {p.input_shape(upstream), body(upstream).dtype};
    }

    NABLA_LAZY static void eval(const Pooling& p, const Tensor& upstream, const Tensor& of_x) {
        const Tensor shares = dense(upstream, body(of_x).dtype);
        with_float_type(body(of_x).dtype, [&](auto type) {
            using T = decltype(type);
            pool_backward<AveragePoolBackwardKernel, T>(
                {nullptr, nullptr, elements<T>(shares), elements<T>(of_x), nullptr}, p.planes, p.y, p.x,
                static_cast<T>(p.divisor));
        });
    }
    NABLA_LAZY static bool eval_on_device(const Pooling& p, const Tensor& upstream, const Tensor& of_x);

    NABLA_LAZY static Var gradient(const Pooling& p, Step& step) { return apply<AveragePool>(p, step.upstream); }
};
NABLA_PRIMITIVE(AveragePoolBackward);

template <class>
Var AveragePool::gradient(const Pooling& p, Step& step) {
    return apply<AveragePoolBackward>(p, step.upstream);
}

} // namespace nabla::detail
