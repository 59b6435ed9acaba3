// Tensors in device memory, and their way there and back.
//
// Elements lie there as they do on the CPU, and shaders take narrow ones out of 32-bit words (shaders/narrow.glsl).
// Only Bool is kept as I32, so that a comparison can write its results without atomic operations.
#pragma once

#include "../tensor/creation.hpp"
#include "../vulkan/space.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail::gpu {

using vulkan::Parameters;
using vulkan::Place;
using vulkan::Shader;
using vulkan::Space;
namespace spirv = vulkan::spirv;

constexpr DType stored_type(DType dtype) { return dtype == DType::Bool ? DType::I32 : dtype; }
constexpr Index stored_size(DType dtype) { return size_of(stored_type(dtype)); }

/// Whether several elements share a word. Only copies, gathers and scatters can write those.
constexpr bool is_narrow(DType dtype) { return stored_size(dtype) < 4; }

/// Of one element: see `Place`.
constexpr Index units_of(DType dtype) { return stored_size(dtype) == 8 ? 2 : 1; }

inline vulkan::Gpu& gpu_of(Device device) { return vulkan::Registry::get().open(Access::index(device)); }

template <class>
Tensor allocate(const Shape& shape, DType dtype, Device device) {
    if (shape.numel() > max_block_bytes) refuse_size(shape);
    Tensor result = new_tensor(shape, dtype, 0);
    Body& header = *Access::body(result);
    header.data = nullptr;
    header.segment = gpu_of(device).allocate(stored_size(dtype) * shape.numel());
    header.on_release = [](Body* body) { body->segment->gpu->segments.give_back(body->segment); };
    return result;
}

/// Where a shader reads `x`, of which `reach` units belong to each point of its loops. An undefined one is unused.
inline Place read(const Tensor& x, Index reach = 1) {
    if (!x.defined()) return {};
    const Index units = units_of(body(x).dtype);
    return {body(x).segment, body(x).offset * units, std::max(reach, units), stored_size(body(x).dtype) / units};
}

inline Place written(const Tensor& x, Index reach = 1) {
    Place place = read(x, reach);
    place.is_written = x.defined();
    return place;
}

/// Whether one point of a shader's loops can take so many words, and leave room in the binding for other points.
inline bool can_reach(Device device, Index words) { return vulkan::fits_binding(gpu_of(device), 2 * words); }

/// `x` as shaders mostly want it. An undefined one stays so.
NABLA_LAZY Tensor packed(const Tensor& x, Device device) {
    return x.defined() ? dense(placed(x, device), DType::F32) : x;
}

inline vulkan::Range bytes_of(const Tensor& contiguous) {
    const Body& x = body(contiguous);
    const Index size = stored_size(x.dtype), begin = x.segment->offset + x.offset * size;
    return {x.segment->buffer, begin, begin + x.shape.numel() * size};
}

/// See `Segment::bound`. Most floats are found out at the first element.
template <class T>
Index bound_of(const T* values, Index count) {
    constexpr double limit = 0x1p30;
    double largest = 0;
    for (Index i = 0; i < count; ++i) {
        const auto value = convert<double>(values[i]);
        if (!(value >= 0 && value < limit) || value != static_cast<double>(static_cast<Index>(value)))
            return vulkan::no_bound;
        largest = std::max(largest, value);
    }
    return static_cast<Index>(largest) + 1;
}

NABLA_LAZY void upload(const Tensor& fresh, const Tensor& x) {
    const Tensor kept = dense(x, stored_type(body(x).dtype));
    vulkan::Segment& segment = *body(fresh).segment;
    segment.gpu->with_queue([&](vulkan::Queue& queue) { queue.upload(bytes_of(fresh), body(kept).data); });
    const Index count = shape_of(x).numel();
    with_type(body(kept).dtype, [&](auto type) { segment.bound = bound_of(elements<decltype(type)>(kept), count); });
}

NABLA_LAZY void download(const Tensor& fresh, const Tensor& x) {
    const DType dtype = body(x).dtype, stored = stored_type(dtype);
    const Tensor kept = stored == dtype ? fresh : uninitialized(shape_of(x), stored);
    const Tensor source = dense(x, dtype);
    body(x).segment->gpu->with_queue([&](vulkan::Queue& queue) { queue.download(bytes_of(source), body(kept).data); });
    if (stored != dtype) detail::overwrite(fresh, kept);
}

/// Fills a tensor that has just been allocated with one of its shape and dtype on another device.
NABLA_LAZY void transfer(const Tensor& fresh, const Tensor& x) {
    if (body(fresh).segment) upload(fresh, on_host(x));
    else download(fresh, x);
}

} // namespace nabla::detail::gpu
#endif
