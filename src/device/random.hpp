// Random numbers and dropout on a device, from the same streams as on the CPU.
#pragma once

#include "../nn/dropout.hpp"
#include "fallback.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail {
namespace gpu {

/// Fills `result`. Dropout multiplies `x` by its mask and by `scale`.
inline void run_random(Distribution distribution, const Tensor& result, StreamPosition position,
                       std::uint64_t threshold, const Tensor& x = {}, double scale = 0) {
    const Index count = shape_of(result).numel();
    Space space{{written(result, 2), read(x, 2)}, {}};
    space.add({divide_up(count, 2), {2, 2}});
    space.for_pieces(0, 1, [&](const Space& piece) {
        const vulkan::Loop& pairs = piece.loops[0];
        Parameters parameters;
        piece.add_offsets(parameters);
        for (const std::uint64_t wide :
             {position.seed, position.counter + static_cast<std::uint64_t>(pairs.origin), threshold})
            parameters.add(wide, wide >> 32);
        parameters.add(std::min(2 * pairs.extent, count - 2 * pairs.origin), scale);
        piece.dispatch_each(Shader(spirv::random, distribution), parameters, pairs.extent, 4);
    });
}

template <class>
Tensor draw(Distribution distribution, const Shape& shape, Device device, StreamPosition position, double p) {
    Tensor result = allocate(shape, DType::F32, device);
    run_random(distribution, result, position, static_cast<std::uint64_t>(std::ceil(p * 0x1p53)));
    return result;
}

} // namespace gpu

template <class>
bool DropElements::eval_on_device(Attributes a, const Tensor& x, const Tensor& key, const Tensor& y) {
    if (!gpu::are_single(x)) return false;
    gpu::run_random(gpu::Distribution::Dropout, y, {*elements<std::uint64_t>(key), 0}, a.threshold(),
                    gpu::packed(x, device_of(x)), a.scale());
    return true;
}

} // namespace nabla::detail
#endif
