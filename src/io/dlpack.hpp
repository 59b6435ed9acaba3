// Sharing tensors with other libraries through DLPack, if the program included dlpack.h first.
#pragma once

#include "../tensor/storage.hpp"

#ifdef DLPACK_DLPACK_H_

namespace nabla {
namespace detail {

inline DLDataType dlpack_type(DType dtype) {
    constexpr std::uint8_t boolean = 6; // kDLBool, which headers before 0.8 lack
    constexpr std::uint8_t codes[] = {kDLFloat, kDLFloat, kDLFloat, kDLBfloat, kDLInt,
                                      kDLUInt,  kDLInt,   kDLInt,   boolean};
    return {codes[static_cast<int>(dtype)], static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

/// Its handle keeps the buffer alive, and makes a write through any other handle go to a private copy.
template <class Managed>
struct DlpackExport {
    Block block;
    Tensor tensor;
    std::int64_t shape[max_rank] = {}, strides[max_rank] = {};
    Managed managed = {};
};

template <class Managed>
Managed* export_dlpack(const Tensor& x) {
    require_elements(body(x));
    require_on_cpu(x);
    auto* const exported = create<DlpackExport<Managed>>();
    exported->tensor = x;
    const Body& source = body(x);
    std::copy(source.shape.begin(), source.shape.end(), exported->shape);
    std::copy(source.strides.begin(), source.strides.end(), exported->strides);
    DLTensor& target = exported->managed.dl_tensor;
    target.data = source.shape.numel() > 0 ? source.data : nullptr;
    target.device = {kDLCPU, 0};
    target.ndim = source.shape.rank();
    target.dtype = dlpack_type(source.dtype);
    target.shape = exported->shape;
    target.strides = exported->strides;
    exported->managed.manager_ctx = exported;
    exported->managed.deleter = [](Managed* self) {
        if (self) destroy(static_cast<DlpackExport<Managed>*>(self->manager_ctx));
    };
    return &exported->managed;
}

NABLA_LAZY DType dtype_from_dlpack(DLDataType type) {
    for (int number = 0; number <= static_cast<int>(DType::Bool); ++number) {
        const DLDataType ours = dlpack_type(static_cast<DType>(number));
        if (type.code == ours.code && type.bits == ours.bits && type.lanes == 1) return static_cast<DType>(number);
    }
    static constexpr const char* names[] = {"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
    fail<DTypeError>("no dtype is ", type.code < 7 ? names[type.code] : "this kind of float", type.bits, " with ",
                     type.lanes, type.lanes == 1 ? " lane" : " lanes", "; convert it before it is exported");
}

/// A borrowed tensor with room for a pointer behind its header.
NABLA_LAZY Tensor borrow_dlpack(const DLTensor& source) {
    const int device = source.device.device_type;
    if (device != kDLCPU && device != 3 && device != 11) // the last two are the CPU's memory, pinned by CUDA or ROCm
        fail<DeviceError>("the tensor is on DLPack device type ", device, "; move it to the CPU first");
    const DType dtype = dtype_from_dlpack(source.dtype);
    if (source.ndim < 0 || (source.ndim > 0 && !source.shape)) fail<ShapeError>("the tensor has no valid shape");
    Dims extents, strides;
    for (int axis = 0; axis < source.ndim; ++axis) {
        extents.push_back(source.shape[axis]);
        if (source.strides) strides.push_back(source.strides[axis]);
    }
    Tensor result = new_tensor(extents, dtype, sizeof(void*));
    Body& target = *Access::body(result);
    target.borrowed = true;
    if (target.shape.numel() == 0) return result;
    if (!source.data) fail<Error>("the data pointer is null");
    target.data = static_cast<char*>(source.data) + source.byte_offset;
    if (reinterpret_cast<std::uintptr_t>(target.data) % to_size(size_of(dtype)) != 0)
        fail<Error>("the data is not aligned to ", size_of(dtype), " bytes");
    // The stride of an axis with one position means nothing, and producers leave anything there.
    for (int axis = 0; axis < strides.rank(); ++axis)
        if (extents[axis] > 1) target.strides = target.strides.with(axis, strides[axis]);
    target.contiguous = strides_are_contiguous(target.shape, target.strides);
    return result;
}

/// Calls the producer's deleter, unless a tensor has taken that duty over.
template <class Managed>
class DlpackImport : Pinned {
public:
    explicit DlpackImport(Managed* managed) : managed_(managed) {
        if (!managed) fail<Error>("the pointer is null");
    }
    ~DlpackImport() {
        if (managed_ && managed_->deleter) managed_->deleter(managed_);
    }

    Tensor tensor() {
        Tensor result = borrow_dlpack(managed_->dl_tensor);
        Body* const owner = Access::body(result);
        new (owner + 1) Managed*(std::exchange(managed_, nullptr));
        owner->on_release = [](Body* dying) { const DlpackImport last(*reinterpret_cast<Managed**>(dying + 1)); };
        return result;
    }

private:
    Managed* managed_;
};

} // namespace detail

/// Shares the elements of a Tensor or Var, which the consumer must not write. It calls the deleter when it is done.
template <class X>
[[nodiscard]] detail::For<DLManagedTensor*, X> to_dlpack(const X& x) {
    const detail::Call call("to_dlpack", x);
    return detail::export_dlpack<DLManagedTensor>(detail::value_of(x));
}

/// Takes the tensor over, and never writes it. Its deleter is called once: when the last handle or view is gone, or
/// at once if it is refused.
NABLA_LAZY [[nodiscard]] Tensor from_dlpack(DLManagedTensor* managed) {
    const detail::CallSite call("from_dlpack");
    return detail::DlpackImport<DLManagedTensor>(managed).tensor();
}

#ifdef DLPACK_MAJOR_VERSION

/// The same in the structure of DLPack 1, which can say that the tensor is read-only.
template <class X>
[[nodiscard]] detail::For<DLManagedTensorVersioned*, X> to_dlpack_versioned(const X& x) {
    const detail::Call call("to_dlpack_versioned", x);
    auto* const managed = detail::export_dlpack<DLManagedTensorVersioned>(detail::value_of(x));
    managed->version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed->flags = DLPACK_FLAG_BITMASK_READ_ONLY;
    return managed;
}

NABLA_LAZY [[nodiscard]] Tensor from_dlpack(DLManagedTensorVersioned* managed) {
    const detail::CallSite call("from_dlpack");
    detail::DlpackImport<DLManagedTensorVersioned> taken(managed);
    const std::uint32_t version = managed->version.major;
    if (version != DLPACK_MAJOR_VERSION) detail::fail<Error>("DLPack version ", version, " is not that of dlpack.h");
    return taken.tensor();
}

#endif

} // namespace nabla

#endif
