// Making tensors and views, getting at their elements, and copying them.
#pragma once

#include "../kernels/map/copy.hpp"
#include "device_operations.hpp"

namespace nabla::detail {

inline Tensor adopt(Body* owned) {
    Tensor tensor;
    Access::body(tensor) = owned;
    return tensor;
}

/// A contiguous tensor with room for `bytes` behind its header.
inline Tensor new_tensor(const Shape& shape, DType dtype, Index bytes) {
    Block block(Index{sizeof(Body)} + bytes);
    void* const start = block.data();
    return adopt(new (start) Body(std::move(block), shape, dtype));
}

[[noreturn]] NABLA_COLD inline void refuse_size(const Shape& shape) {
    fail<MemoryError>("cannot allocate a tensor of shape ", shape);
}

NABLA_LAZY NABLA_NOINLINE Tensor uninitialized(const Shape& shape, DType dtype) {
    if (shape.numel() > max_block_bytes) refuse_size(shape);
    return new_tensor(shape, dtype, shape.numel() * size_of(dtype));
}
NABLA_COMPILED_ONCE(Tensor uninitialized(const Shape&, DType));

NABLA_LAZY Tensor uninitialized(const Shape& shape, DType dtype, [[maybe_unused]] Device device) {
#ifdef NABLA_VULKAN
    if (!device.is_cpu()) return gpu::allocate(shape, dtype, device);
#endif
    return uninitialized(shape, dtype);
}

/// `x` on this device, copied only if need be.
NABLA_LAZY Tensor placed(const Tensor& x, [[maybe_unused]] Device device) {
#ifdef NABLA_VULKAN
    if (device_of(x) != device) {
        require_elements(body(x));
        Tensor result = uninitialized(shape_of(x), body(x).dtype, device);
        gpu::fill_from(result, x);
        return result;
    }
#endif
    return x;
}

NABLA_LAZY Tensor on_host(const Tensor& x) { return placed(x, Device::cpu()); }

/// Whether a device tensor is known, without reading it, to hold only whole numbers from 0 to below `limit`.
inline bool is_known_below([[maybe_unused]] const Tensor& x, [[maybe_unused]] Index limit) {
#ifdef NABLA_VULKAN
    const vulkan::Segment* const segment = body(x).segment;
    if (segment && body(x).dtype != DType::Bool) return segment->bound != vulkan::no_bound && segment->bound <= limit;
#endif
    return false;
}

/// Other elements of the same buffer, starting `offset` elements from the first of `source`.
NABLA_LAZY NABLA_NOINLINE Tensor view(const Tensor& source, const Shape& shape, const Strides& strides,
                                      Index offset = 0) {
    Body* const from = Access::body(source);
    Body* const base = from->base ? from->base : from;
    Block block(sizeof(Body));
    void* const start = block.data();
    base->owners.add();
    auto* const header = new (start) Body(std::move(block), shape, strides, *from, base);
    if (shape.numel() == 0) offset = 0;
#ifdef NABLA_VULKAN
    header->segment = from->segment;
    if (from->segment) header->offset = from->offset + std::exchange(offset, 0);
#endif
    header->data += offset * size_of(from->dtype);
    return adopt(header);
}
NABLA_COMPILED_ONCE(Tensor view(const Tensor&, const Shape&, const Strides&, Index));

inline void require_on_cpu(const Tensor& x) {
    if (!device_of(x).is_cpu())
        fail<DeviceError>("the tensor is on ", device_of(x), "; bring it here with on(Device::cpu())");
}

/// The first element. Only a tensor that `is_writable` may be written through it.
template <class T>
T* elements(const Tensor& x) {
    require_on_cpu(x);
    return reinterpret_cast<T*>(body(x).data);
}

/// The same, or null for an operand that is left out.
template <class T>
T* or_null(const Tensor& optional) {
    return optional.defined() ? elements<T>(optional) : nullptr;
}

inline View view_of(const Tensor& x) { return {elements<char>(x), body(x).dtype, body(x).strides.begin()}; }

/// The header that the elements of `x` stand behind.
inline const Body& owner_of(const Tensor& x) { return body(x).base ? *body(x).base : body(x); }

/// From the first element of one view of a buffer to that of another.
inline Index distance_between(const Tensor& from, const Tensor& to) {
    NABLA_ON_DEVICE((from), body(to).offset - body(from).offset);
    return (body(to).data - body(from).data) / size_of(body(from).dtype);
}

/// Whether writing to an element of `x` changes that element and nothing else that anyone can see. Every write
/// in place asks this first, so this is also where a tensor loses its stamp.
NABLA_NOINLINE inline bool is_writable(const Tensor& x) {
    const Body& b = body(x);
    if (b.borrowed || !b.owners.is_one() || (b.base && !b.base->owners.is_one())) return false;
    for (int axis = 0; !b.contiguous && axis < b.shape.rank(); ++axis)
        if (b.strides.begin()[axis] == 0 && b.shape.begin()[axis] > 1) return false;
    if (b.stamp.load() != 0) Access::body(x)->stamp.store(0);
    return true;
}

/// Whether `source` wraps memory of `target`, which the counts of owners cannot show.
inline bool borrows_from(const Tensor& source, const Tensor& target) {
    if (!body(source).borrowed) return false;
    const Body& owner = owner_of(target);
    const auto distance =
        reinterpret_cast<std::uintptr_t>(body(source).data) - reinterpret_cast<std::uintptr_t>(owner.data);
    return distance < to_size(owner.shape.numel() * size_of(owner.dtype));
}

/// Overwrites the elements of `target`, which nobody else may see, with `source`, broadcast and converted.
NABLA_LAZY NABLA_NOINLINE void overwrite(const Tensor& target, const Tensor& source) {
    require_elements(body(source));
    NABLA_ON_DEVICE((target, source), gpu::overwrite(target, source));
    const Body& to = body(target);
    const Body& from = body(source);
    const Strides strides = broadcast_strides(from.shape, from.strides, to.shape);
    copy_array(to.shape, view_of(target), {from.data, from.dtype, strides.begin()});
}
NABLA_COMPILED_ONCE(void overwrite(const Tensor&, const Tensor&));

/// The same for a tensor that has just been allocated, in the shape of `x` and either in its dtype or on its device.
NABLA_LAZY void fill_from(const Tensor& fresh, const Tensor& x) {
#ifdef NABLA_VULKAN
    require_elements(body(x));
#endif
    NABLA_ON_DEVICE((fresh, x), gpu::fill_from(fresh, x));
    overwrite(fresh, x);
}

/// A new contiguous tensor.
NABLA_LAZY NABLA_NOINLINE Tensor copy_of(const Tensor& x, DType dtype) {
    Tensor result = uninitialized(shape_of(x), dtype, device_of(x));
    fill_from(result, x);
    return result;
}
NABLA_COMPILED_ONCE(Tensor copy_of(const Tensor&, DType));

/// `x` in this dtype, copied only if need be.
NABLA_LAZY NABLA_NOINLINE Tensor cast(const Tensor& x, DType dtype) {
    return body(x).dtype == dtype ? x : copy_of(x, dtype);
}
NABLA_COMPILED_ONCE(Tensor cast(const Tensor&, DType));

/// Borrowed memory may hold any byte but 0 for true, as a mask of 0 and 255 does. A copy has only 0 and 1.
inline bool may_hold_other_bytes(const Tensor& x) { return body(x).borrowed && body(x).dtype == DType::Bool; }

/// `x` contiguous and in this dtype, copied only if need be.
NABLA_LAZY NABLA_NOINLINE Tensor dense(const Tensor& x, DType dtype) {
    require_elements(body(x));
    return body(x).dtype == dtype && body(x).contiguous && !may_hold_other_bytes(x) ? x : copy_of(x, dtype);
}
NABLA_COMPILED_ONCE(Tensor dense(const Tensor&, DType));

/// The same on the CPU, for those who read the elements themselves. Bool is always copied, since other bytes than 0
/// and 1 may also have come in through `mutable_data`.
NABLA_LAZY Tensor readable(const Tensor& x, DType dtype) {
    return dtype == DType::Bool ? copy_of(on_host(x), dtype) : dense(on_host(x), dtype);
}

/// The distance in bytes from the first element to the one at `position`.
inline Index byte_offset(const Tensor& x, const Dims& position) {
    const Body& b = body(x);
    if (position.rank() != b.shape.rank()) fail<ShapeError>("position ", position, " needs one index for each axis");
    Index offset = 0;
    for (int axis = 0; axis < position.rank(); ++axis)
        offset += resolve_index(position[axis], b.shape, axis) * b.strides[axis];
    return offset * size_of(b.dtype);
}

inline Tensor element_at(const Tensor& x, const Dims& position) {
    return view(x, {}, {}, byte_offset(x, position) / size_of(body(x).dtype));
}

NABLA_LAZY NABLA_NOINLINE void store_number(char* element, DType dtype, Scalar value) {
    with_type(dtype, [&](auto type) { *reinterpret_cast<decltype(type)*>(element) = value.as<decltype(type)>(); });
}
NABLA_COMPILED_ONCE(void store_number(char*, DType, Scalar));

template <class T>
void require_dtype_of(const Tensor& x) {
    static_assert(is_stored_as_is<T>, "no dtype is stored as this type");
    if (body(x).dtype != dtype_of<T>())
        fail<DTypeError>("the tensor holds ", body(x).dtype, ", not ", dtype_of<T>(), "; convert it with dtype()");
}

} // namespace nabla::detail
