// Ways to use std::vector that give its functions our tag, so that files with different flags do not share them
// (flags.hpp).
#pragma once

#include "config.hpp"

namespace nabla::detail {

template <class T>
struct NABLA_TAG OwnAllocator {
    using value_type = T;

    OwnAllocator() = default;
    template <class Other>
    OwnAllocator(const OwnAllocator<Other>&) {}

    T* allocate(std::size_t count) { return std::allocator<T>().allocate(count); }
    void deallocate(T* items, std::size_t count) { std::allocator<T>().deallocate(items, count); }
    template <class Item, class... Arguments>
    void construct(Item* place, Arguments&&... arguments) {
        new (place) Item(std::forward<Arguments>(arguments)...);
    }
    bool operator==(const OwnAllocator&) const { return true; }
    bool operator!=(const OwnAllocator&) const { return false; }
};

/// For a vector that stays in one file.
template <class T>
using OwnVector = std::vector<T, OwnAllocator<T>>;

/// An iterator over zeros, from which to make a plain vector for the user.
template <class T>
struct NABLA_TAG Zeros {
    using iterator_category = std::forward_iterator_tag;
    using value_type = T;
    using difference_type = std::ptrdiff_t;
    using pointer = const T*;
    using reference = T;

    T operator*() const { return T(); }
    Zeros& operator++() {
        ++position;
        return *this;
    }
    bool operator==(const Zeros& other) const { return position == other.position; }
    bool operator!=(const Zeros& other) const { return position != other.position; }

    Index position;
};

} // namespace nabla::detail
