// A growing array in library memory.
#pragma once

#include "memory.hpp"

namespace nabla {

/// What `grad`, `split` and `parameters()` return. It converts to and from `std::vector`, but lives in library
/// memory, so it works inside an Arena and without a heap.
template <class T>
class List {
public:
    using value_type = T;

    List() = default;
    List(std::initializer_list<T> items) : List() { append(items); }
    List(const std::vector<T>& items) : List() { append(items); }
    List(const List& other) : List() { append(other); }
    List(List&& other) noexcept { swap(other); }

    List& operator=(const List& other) { return *this = List(other); } // NOLINT(*-assign*)
    List& operator=(List&& source) noexcept {
        List other(std::move(source));
        swap(other);
        return *this;
    }

    ~List() { clear(); }

    operator std::vector<T>() const { return std::vector<T>(begin(), end()); }

    std::size_t size() const { return size_; }
    bool empty() const { return size_ == 0; }
    T* begin() { return static_cast<T*>(block_.data()); }
    T* end() { return begin() + size_; }
    const T* begin() const { return static_cast<const T*>(block_.data()); }
    const T* end() const { return begin() + size_; }
    T& operator[](std::size_t position) & { return begin()[checked(position)]; }
    const T& operator[](std::size_t position) const& { return begin()[checked(position)]; }
    T operator[](std::size_t position) && { return std::move(begin()[checked(position)]); }
    T& back() & { return (*this)[size_ - 1]; }
    const T& back() const& { return (*this)[size_ - 1]; }
    T back() && { return std::move(back()); }

    NABLA_NOINLINE void reserve(std::size_t capacity) {
        if (capacity <= capacity_) return;
        detail::Block larger(static_cast<detail::Index>(capacity), sizeof(T)); // NOLINT(bugprone-sizeof-expression)
        for (std::size_t i = 0; i < size_; ++i) {
            new (static_cast<void*>(static_cast<T*>(larger.data()) + i)) T(std::move(begin()[i]));
            begin()[i].~T();
        }
        block_ = std::move(larger);
        capacity_ = capacity;
    }

    void push_back(T item) { // NOLINT(performance-unnecessary-value-param): it may be one of ours, which reserve moves
        if (size_ == capacity_) reserve(std::max<std::size_t>(2 * capacity_, 4));
        new (static_cast<void*>(end())) T(std::move(item));
        ++size_;
    }

    void pop_back() {
        back().~T();
        --size_;
    }

    void clear() {
        for (T* item = begin(); size_ > 0; --size_, ++item) item->~T();
    }

private:
    template <class Items>
    void append(const Items& items) {
        reserve(items.size());
        for (const T& item : items) push_back(item);
    }

    void swap(List& other) noexcept {
        std::swap(block_, other.block_);
        std::swap(size_, other.size_);
        std::swap(capacity_, other.capacity_);
    }

    std::size_t checked(std::size_t position) const {
        if (position >= size_) detail::fail<ShapeError>("List: index ", position, " is out of range for size ", size_);
        return position;
    }

    detail::Block block_;
    std::size_t size_ = 0;
    std::size_t capacity_ = 0;
};

} // namespace nabla
