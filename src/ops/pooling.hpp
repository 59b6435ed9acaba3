// Max and average pooling over the last two axes.
#pragma once

#include "../kernels/conv/pooling.hpp"
#include "indexing.hpp"

namespace nabla::detail {

/// The checked sizes of a pooling, which are the attributes of all the primitives in this file.
struct Pooling {
    Index planes;
    WindowAxis y;
    WindowAxis x;

    Pooling(const Shape& input, Index kernel, Index stride, Index pad) {
        if (input.rank() != 3 && input.rank() != 4) fail<ShapeError>("the input must be (N, C, H, W) or (C, H, W)");
        planes = extent_of(input, 0, input.rank() - 2);
        y = fit_window(input[-2], kernel, stride, pad, 1);
        x = fit_window(input[-1], kernel, stride, pad, 1);
        if (pad > kernel / 2) fail<ShapeError>("padding ", pad, " is more than half of kernel ", kernel);
    }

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
            const auto window_size = static_cast<T>(p.y.kernel * p.x.kernel);
            pool_planes<SumReducer>(elements<T>(input), elements<T>(y), p.planes, p.y, p.x, window_size);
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
                {nullptr, nullptr, elements<T>(shares), elements<T>(of_x), nullptr}, p.planes, p.y, p.x);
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

template <class Self>
Self WindowMethods<Self>::max_pool2d(Integer kernel, Integer stride, Integer padding) const {
    const Call call("max_pool2d", self());
    return apply<MaxPool>({shape_of(self()), kernel, stride, padding}, self());
}

template <class Self>
Self WindowMethods<Self>::avg_pool2d(Integer kernel, Integer stride, Integer padding) const {
    const Call call("avg_pool2d", self());
    return apply<AveragePool>({shape_of(self()), kernel, stride, padding}, self());
}

} // namespace nabla::detail
