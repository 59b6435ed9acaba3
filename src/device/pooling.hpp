// Pooling on a device.
#pragma once

#include "../ops/pooling.hpp"
#include "convolution.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail::gpu {

/// The constants of shaders/pooling.comp.
enum class PoolOperation : std::uint8_t { Maximum, Position, Average, MaximumBackward, AverageBackward };

NABLA_LAZY Tensor over_planes(PoolOperation operation, const Pooling& p, const Tensor& x,
                              const Tensor& positions = {}) {
    const bool is_backward = operation >= PoolOperation::MaximumBackward;
    const Shape shape =
        shape_of(x).with(-2, is_backward ? p.y.input : p.y.output).with(-1, is_backward ? p.x.input : p.x.output);
    const Index to = shape[-2] * shape[-1], from = shape_of(x)[-2] * shape_of(x)[-1];
    Tensor result = allocate(shape, operation == PoolOperation::Position ? DType::I32 : DType::F32, device_of(x));
    const Tensor values = packed(x, device_of(x));
    Space space{{written(result, to), read(values, from), read(positions, from)}, {}};
    space.add({p.planes, {to, from, from}});
    const Index side = is_backward ? divide_up(p.x.kernel, p.x.stride) : p.x.kernel; // of what an invocation reads
    space.for_pieces(0, 1, [&](const Space& piece) {
        Parameters parameters;
        piece.add_offsets(parameters);
        parameters.add(p.x.input, p.y.input, p.x.output, p.y.output, p.x.kernel, p.x.stride, p.x.pad,
                       piece.points() * to);
        piece.dispatch_each(Shader(spirv::pooling, operation), parameters, piece.points() * to, 1 + side * side);
    });
    return result;
}

/// The adjoint of pooling: of an average, or of taking each window's element at `positions`.
template <class X>
X unpool(const X& upstream, const Pooling& p, const Tensor& positions) {
    const auto rule = [p, positions](auto& step) {
        if (!positions.defined()) return step.give(0, gpu::pool(step.upstream, p, false));
        step.give(0, apply<Gather>({positions.rank() - 2}, step.upstream.flatten(-2), positions.flatten(-2))
                         .reshape(shape_of(positions)));
    };
    const auto operation = positions.defined() ? PoolOperation::MaximumBackward : PoolOperation::AverageBackward;
    return record("unpool", Keep::Nothing, over_planes(operation, p, value_of(upstream), positions), rule, upstream);
}

template <class X>
X pool(const X& x, const Pooling& p, bool takes_maximum) {
    const Index input = p.y.input * p.x.input, output = p.y.output * p.x.output;
    if (compute_type(body(x).dtype) != DType::F32 || input == 0 || p.x.kernel > 128 || !is_modest(p.x) ||
        !fits_binding(gpu_of(device_of(x)), std::max(input, output))) {
        return through_cpu([&](const X& a) {
            return takes_maximum ? a.max_pool2d(p.x.kernel, p.x.stride, p.x.pad)
                                 : a.avg_pool2d(p.x.kernel, p.x.stride, p.x.pad);
        })(x);
    }
    const auto rule = [p, takes_maximum](auto& step) {
        const Tensor positions =
            takes_maximum ? over_planes(PoolOperation::Position, p, value_of(step.input(0))) : Tensor();
        step.give(0, unpool(step.upstream, p, positions));
    };
    if (takes_maximum)
        return record("max_pool2d", Keep::Inputs, over_planes(PoolOperation::Maximum, p, value_of(x)), rule, x);
    return record("avg_pool2d", Keep::Nothing, over_planes(PoolOperation::Average, p, value_of(x)), rule, x);
}

} // namespace nabla::detail::gpu
#endif
