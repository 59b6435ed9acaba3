// Max and average pooling over the last two axes.
#pragma once

#include "../kernels/conv/pooling.hpp"
#include "indexing.hpp"

namespace nabla::detail {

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

    Index window_size() const { return y.kernel * x.kernel; }

    /// The result is in the compute type of `input`.
    template <class Reducer>
    Tensor pool(const Tensor& input, Index divisor) const {
        const Tensor values = dense(input, compute_type(body(input).dtype));
        Tensor result = uninitialized(shape_of(input).with(-2, y.output).with(-1, x.output), body(values).dtype);
        if (planes > 0)
            with_compute_type(body(values).dtype, [&](auto type) {
                using T = decltype(type);
                pool_planes<Reducer>(elements<T>(values), elements<T>(result), planes, y, x, static_cast<T>(divisor));
            });
        return result;
    }
};

template <class Self>
Self Operations<Self>::max_pool2d(Integer kernel, Integer stride, Integer padding) const {
    const Call call("max_pool2d", self(), kernel, stride, padding);
    const Pooling p(shape_of(self()), kernel, stride, padding);
    NABLA_ON_DEVICE((self()), gpu::pool(self(), p, true));
    const auto rule = [p](auto& step) {
        const Tensor maxima = step.output().value();
        const DType dtype = body(maxima).dtype;
        const Tensor input = dense(step.input(0).value(), dtype), upstream = dense(value_of(step.upstream), dtype);
        // To be differentiated again, the gradient is a scatter to the positions of the maxima.
        const Tensor positions =
            is_recording ? uninitialized({p.planes, p.y.output * p.x.output}, DType::I64) : Tensor();
        Tensor gradient = is_recording ? Tensor() : uninitialized(shape_of(input), dtype);
        with_float_type(dtype, [&](auto type) {
            using T = decltype(type);
            pool_backward<MaxPoolBackwardKernel, T>({elements<T>(input), elements<T>(maxima), elements<T>(upstream),
                                                     or_null<T>(gradient), or_null<Index>(positions)},
                                                    p.planes, p.y, p.x);
        });
        if (!is_recording) return step.give(0, Var(std::move(gradient)));
        const Tensor zeros = Tensor::zeros({}, dtype).broadcast_to({p.planes, p.y.input * p.x.input});
        step.give(0, apply<ScatterAdd>({1}, zeros, step.upstream.reshape(shape_of(positions)), positions)
                         .reshape(shape_of(input)));
    };
    Tensor maxima = cast(p.pool<MaxReducer>(value_of(self()), 1), arithmetic_type(body(self()).dtype));
    return record("max_pool2d", Keep::Both, std::move(maxima), rule, self());
}

/// The adjoint of average pooling, whose own gradient is average pooling.
template <class X>
X avg_pool_backward(const X& upstream, const Pooling& p) {
    const Tensor shares = dense(value_of(upstream), body(upstream).dtype);
    Tensor total = uninitialized(shape_of(shares).with(-2, p.y.input).with(-1, p.x.input), body(shares).dtype);
    with_float_type(body(shares).dtype, [&](auto type) {
        using T = decltype(type);
        pool_backward<AveragePoolBackwardKernel, T>(
            {nullptr, nullptr, elements<T>(shares), elements<T>(total), nullptr}, p.planes, p.y, p.x);
    });
    const auto rule = [p](auto& step) { step.give(0, step.upstream.avg_pool2d(p.x.kernel, p.x.stride, p.x.pad)); };
    return record("avg_pool2d_backward", Keep::Nothing, std::move(total), rule, upstream);
}

/// Padding counts as zeros, as it does by default in PyTorch.
template <class Self>
Self Operations<Self>::avg_pool2d(Integer kernel, Integer stride, Integer padding) const {
    const Call call("avg_pool2d", self(), kernel, stride, padding);
    const Pooling p(shape_of(self()), kernel, stride, padding);
    NABLA_ON_DEVICE((self()), gpu::pool(self(), p, false));
    const Tensor input = cast(value_of(self()), float_type(body(self()).dtype));
    const auto rule = [p](auto& step) { step.give(0, avg_pool_backward(step.upstream, p)); };
    return record("avg_pool2d", Keep::Nothing, p.pool<SumReducer>(input, p.window_size()), rule, self());
}

} // namespace nabla::detail
