// Pooling on a device.
#pragma once

#include "../ops/pooling.hpp"
#include "convolution.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail {
namespace gpu {

/// The constants of shaders/pooling.comp.
enum class PoolOperation : std::uint8_t { Maximum, Position, Average, MaximumBackward, AverageBackward };

/// Runs the shader on each plane of `x`. False, with nothing done, for a dtype or a size that it cannot take.
NABLA_LAZY bool over_planes(PoolOperation operation, const Pooling& p, const Tensor& result, const Tensor& x,
                            const Tensor& positions = {}) {
    const Index input = p.y.input * p.x.input, output = p.y.output * p.x.output;
    if (compute_type(body(x).dtype) != DType::F32 || p.y.kernel * p.x.kernel > 128 * 128 ||
        !fits_shader_integers(p.x) || !fits_shader_integers(p.y) ||
        !fits_binding(gpu_of(device_of(x)), std::max(input, output)))
        return false;
    const bool is_backward = operation >= PoolOperation::MaximumBackward;
    const Index to = is_backward ? input : output, from = is_backward ? output : input;
    const Tensor values = packed(x, device_of(x));
    Space space{{written(result, to), read(values, from), read(positions, from)}, {}};
    space.add({p.planes, {to, from, from}});
    const auto reads = [&](const WindowAxis& axis) { return divide_up(axis.kernel, is_backward ? axis.stride : 1); };
    space.for_pieces(0, 1, [&](const Space& piece) {
        Parameters parameters;
        piece.add_offsets(parameters);
        parameters.add(p.x.input, p.y.input, p.x.output, p.y.output);
        parameters.add(p.x.kernel, p.y.kernel, p.x.stride, p.y.stride, p.x.pad, p.y.pad, p.divisor,
                       piece.points() * to);
        piece.dispatch_each(Shader(spirv::pooling, operation), parameters, piece.points() * to,
                            1 + reads(p.y) * reads(p.x));
    });
    return true;
}

/// As I32. They are undefined if there is no shader for them.
NABLA_LAZY Tensor positions_of_maxima(const Pooling& p, const Tensor& x) {
    const Tensor positions = allocate({p.planes, p.y.output * p.x.output}, DType::I32, device_of(x));
    return over_planes(PoolOperation::Position, p, positions, x) ? positions : Tensor();
}

} // namespace gpu

template <class>
bool MaxPool::eval_on_device(const Pooling& p, const Tensor& x, const Tensor& y) {
    return gpu::over_planes(gpu::PoolOperation::Maximum, p, y, x);
}

template <class>
bool MaxPoolPositions::eval_on_device(const Pooling& p, const Tensor& x, const Tensor&, const Tensor& positions) {
    const Tensor found = gpu::positions_of_maxima(p, x);
    if (found.defined()) overwrite(positions, found);
    return found.defined();
}

template <class>
bool MaxPoolBackward::eval_on_device(const Pooling& p, const Tensor& upstream, const Tensor& x, const Tensor&,
                                     const Tensor& of_x) {
    const Tensor positions = gpu::positions_of_maxima(p, x);
    return positions.defined() && gpu::over_planes(gpu::PoolOperation::MaximumBackward, p, of_x, upstream, positions);
}

template <class>
bool AveragePool::eval_on_device(const Pooling& p, const Tensor& x, const Tensor& y) {
    return gpu::over_planes(gpu::PoolOperation::Average, p, y, x);
}

template <class>
bool AveragePoolBackward::eval_on_device(const Pooling& p, const Tensor& upstream, const Tensor& of_x) {
    return gpu::over_planes(gpu::PoolOperation::AverageBackward, p, of_x, upstream);
}

} // namespace nabla::detail
#endif
