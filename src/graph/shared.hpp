// An object with several owners, in library memory.
#pragma once

#include "../tensor/storage.hpp"

namespace nabla::detail {

/// What std::shared_ptr is elsewhere. The object stands where a tensor's elements would, so an edge of the tape can
/// hold it too.
template <class T>
class Shared {
public:
    Shared() = default;

    /// `memory` is that of another Shared<T>.
    explicit Shared(Tensor memory) : memory_(std::move(memory)) {}

    template <class... Arguments>
    static Shared make(Arguments&&... arguments) {
        static_assert(alignof(T) <= alignment);
        Tensor memory = uninitialized(sizeof(T), DType::U8);
        new (body(memory).data) T(std::forward<Arguments>(arguments)...);
        Access::body(memory)->on_release = [](Body* owner) { reinterpret_cast<T*>(owner->data)->~T(); };
        return Shared(std::move(memory));
    }

    explicit operator bool() const { return memory_.defined(); }
    T& operator*() const { return *reinterpret_cast<T*>(Access::body(memory_) + 1); }
    T* operator->() const { return &**this; }
    const Tensor& memory() const { return memory_; }

private:
    Tensor memory_;
};

} // namespace nabla::detail
