// Pointers and scratch memory whose element type is known only at run time. Planning, blocking and threading only
// compute addresses, so with these they are compiled once for F32 and F64. The kernels give them their type back.
#pragma once

#include "../../core/dtype.hpp"
#include "../../core/memory.hpp"

namespace nabla::detail {

/// Stands for the element type in `MatrixView<Untyped>` and its like.
struct Untyped;

/// Arithmetic counts elements, as with a `T*`. It does not remember whether they were const. The factors of a product
/// in F32 may also be *narrow*: F16 or BF16.
class UntypedPointer {
public:
    UntypedPointer() = default;
    UntypedPointer(std::nullptr_t) {}
    UntypedPointer(void* address, Index element_size)
        : address_(address), format_(static_cast<std::ptrdiff_t>(element_size)) {}
    UntypedPointer(const void* address, DType dtype)
        : UntypedPointer(const_cast<void*>(address), dtype == DType::BF16 ? bfloat16 : size_of(dtype)) {}

    template <class T, Require<std::is_floating_point_v<T> || is_float16<T>> = 0>
    UntypedPointer(const T* pointer) : UntypedPointer(pointer, dtype_of<T>()) {}

    template <class T>
    T* as() const {
        return static_cast<T*>(address_);
    }

    Index element_size() const { return format_ & 15; }
    bool is_narrow() const { return (format_ & 2) != 0; }
    /// Of floats.
    DType dtype() const {
        if (is_narrow()) return format_ == bfloat16 ? DType::BF16 : DType::F16;
        return format_ == 4 ? DType::F32 : DType::F64;
    }
    explicit operator bool() const { return address_ != nullptr; }

    UntypedPointer operator+(Index count) const { return {as<char>() + count * element_size(), format_}; }
    void operator+=(Index count) { address_ = as<char>() + count * element_size(); }

private:
    static constexpr Index bfloat16 = 16 + 2;

    void* address_ = nullptr;
    std::ptrdiff_t format_ = 0; ///< the size of an element, or `bfloat16`
};

inline void fill_with_zeros(UntypedPointer first, Index count) {
    if (count > 0) std::memset(first.as<void>(), 0, to_size(count * first.element_size()));
}

inline void copy_element(UntypedPointer from, UntypedPointer to) {
    if (from.element_size() == sizeof(float)) *to.as<float>() = *from.as<float>();
    else *to.as<double>() = *from.as<double>();
}

template <class T>
using PointerTo = std::conditional_t<std::is_same_v<const T, const Untyped>, UntypedPointer, T*>;

class UntypedWorkspace {
public:
    NABLA_NOINLINE UntypedWorkspace(Index count, Index element_size)
        : block_(count, element_size), element_size_(element_size) {}

    UntypedPointer data() const { return {block_.data(), element_size_}; }

private:
    Block block_;
    Index element_size_;
};

} // namespace nabla::detail
