// Pointers and scratch memory whose element type is known only at run time. Planning, blocking and threading only
// compute addresses, so with these they are compiled once for F32 and F64. The kernels give them their type back.
#pragma once

#include "../../core/memory.hpp"

namespace nabla::detail {

/// Stands for the element type in `MatrixView<Untyped>` and its like.
struct Untyped;

/// Arithmetic counts elements, as with a `T*`. It does not remember whether they were const.
class UntypedPointer {
public:
    UntypedPointer() = default;
    UntypedPointer(std::nullptr_t) {}
    UntypedPointer(void* address, Index element_size) : address_(address), element_size_(element_size) {}

    template <class T, Require<std::is_floating_point_v<T>> = 0>
    UntypedPointer(const T* pointer) : UntypedPointer(const_cast<T*>(pointer), sizeof(T)) {}

    template <class T>
    T* as() const {
        return static_cast<T*>(address_);
    }

    Index element_size() const { return element_size_; }
    explicit operator bool() const { return address_ != nullptr; }

    UntypedPointer operator+(Index count) const { return {as<char>() + count * element_size_, element_size_}; }
    void operator+=(Index count) { address_ = as<char>() + count * element_size_; }

private:
    void* address_ = nullptr;
    Index element_size_ = 0;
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
