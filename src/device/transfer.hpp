// Tensors in device memory, and their way there and back.
//
// Shaders are sure to address only 32-bit words. So on a device F16 and BF16 are kept as F32, and I8, U8 and Bool as
// I32.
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

constexpr DType stored_type(DType dtype) {
    if (size_of(dtype) >= 4) return dtype;
    return is_float(dtype) ? DType::F32 : DType::I32;
}

constexpr Index words_of(DType dtype) { return size_of(stored_type(dtype)) / 4; }

inline vulkan::Gpu& gpu_of(Device device) { return vulkan::Registry::get().open(Access::index(device)); }

template <class>
Tensor allocate(const Shape& shape, DType dtype, Device device) {
    if (shape.numel() > max_block_bytes) refuse_size(shape);
    Tensor result = new_tensor(shape, dtype, 0);
    Body& header = *Access::body(result);
    header.data = nullptr;
    header.segment = gpu_of(device).allocate(4 * words_of(dtype) * shape.numel());
    header.on_release = [](Body* body) { body->segment->gpu->segments.give_back(body->segment); };
    return result;
}

/// Where a shader reads `x`, of which `reach` words belong to each point of its loops. An undefined one is unused.
inline Place read(const Tensor& x, Index reach = 1) {
    if (!x.defined()) return {};
    return {body(x).segment, body(x).offset * words_of(body(x).dtype), std::max(reach, words_of(body(x).dtype))};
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
    const Index size = 4 * words_of(x.dtype), begin = x.segment->offset + x.offset * size;
    return {x.segment->buffer, begin, begin + x.shape.numel() * size};
}

/// See `Segment::bound`. Most floats are found out at the first element.
template <class T>
Index bound_of(const T* values, Index count) {
    constexpr Index limit = Index{1} << 30;
    T largest = 0;
    for (Index i = 0; i < count; ++i) {
        if (!(values[i] >= 0 && values[i] < limit) || values[i] != static_cast<T>(static_cast<Index>(values[i])))
            return vulkan::no_bound;
        largest = std::max(largest, values[i]);
    }
    return static_cast<Index>(largest) + 1;
}

NABLA_LAZY void upload(const Tensor& fresh, const Tensor& x) {
    const Tensor words = dense(x, stored_type(body(x).dtype));
    vulkan::Segment& segment = *body(fresh).segment;
    segment.gpu->with_queue([&](vulkan::Queue& queue) { queue.upload(bytes_of(fresh), body(words).data); });
    const Index count = shape_of(x).numel();
    segment.bound = body(words).dtype == DType::I32 ? bound_of(elements<std::int32_t>(words), count)
                                                    : with_compute_type(body(words).dtype, [&](auto type) {
                                                          return bound_of(elements<decltype(type)>(words), count);
                                                      });
}

NABLA_LAZY void download(const Tensor& fresh, const Tensor& x) {
    const DType dtype = body(x).dtype, stored = stored_type(dtype);
    const Tensor words = stored == dtype ? fresh : uninitialized(shape_of(x), stored);
    const Tensor source = dense(x, dtype);
    body(x).segment->gpu->with_queue([&](vulkan::Queue& queue) { queue.download(bytes_of(source), body(words).data); });
    if (stored != dtype) detail::overwrite(fresh, words);
}

/// Fills a tensor that has just been allocated with one of its shape and dtype on another device.
NABLA_LAZY void transfer(const Tensor& fresh, const Tensor& x) {
    if (body(fresh).segment) upload(fresh, on_host(x));
    else download(fresh, x);
}

} // namespace nabla::detail::gpu
#endif
