// The one door to memory: buffers, tape nodes and kernel workspace are all Blocks.
#pragma once

#include "thread_heaps.hpp"

namespace nabla::detail {

/// The largest block: 1 TiB, or 1 GiB where addresses have 32 bits. More is refused without asking the system.
inline constexpr Index max_block_bytes = Index{1} << (sizeof(void*) == 4 ? 30 : 40);

/// An arena or a heap, in one word. A block returns to where it came from, whichever thread or shared library
/// frees it.
class Origin {
public:
    /// That of the block that this thread has just taken.
    static Origin current() {
        Origin origin;
        origin.address_ = reinterpret_cast<std::uintptr_t>(current_arena);
        if (heap_mark && !current_arena) origin.address_ = reinterpret_cast<std::uintptr_t>(current_heap) + heap_mark;
        return origin;
    }

    static Origin of(Heap* heap) {
        Origin origin;
        origin.address_ = reinterpret_cast<std::uintptr_t>(heap) + heap_mark;
        return origin;
    }

    Arena* arena() const { return address_ & heap_mark ? nullptr : reinterpret_cast<Arena*>(address_); }
    Heap* heap() const { return address_ & heap_mark ? reinterpret_cast<Heap*>(address_ - heap_mark) : nullptr; }

private:
    static constexpr std::uintptr_t heap_mark = std::is_empty_v<Heap> ? 0 : 1; ///< 0 with NABLA_NO_HEAP

    std::uintptr_t address_ = 0;
};

/// Owns uninitialized, 64-byte aligned memory from this thread's arena, or else from the heap.
class Block {
public:
    Block() = default;

    explicit Block(Index count, Index element_size = 1) : Block(take(count, element_size)) {}

    Block(Block&& other) noexcept
        : data_(std::exchange(other.data_, nullptr)), bytes_(other.bytes_), origin_(other.origin_),
          give_back_(other.give_back_) {}

    // No assignment of ours takes its argument by value: in a template, Clang 14 never destroys that of `x = {}`.
    Block& operator=(Block&& source) noexcept {
        Block other(std::move(source));
        std::swap(data_, other.data_);
        std::swap(bytes_, other.bytes_);
        std::swap(origin_, other.origin_);
        std::swap(give_back_, other.give_back_);
        return *this;
    }

    ~Block() {
        if (data_) give_back_(origin_, data_, bytes_);
    }

    void* data() const { return data_; }
    Arena* arena() const { return origin_.arena(); }

private:
    Block(void* data, std::size_t bytes, Origin origin)
        : data_(data), bytes_(bytes), origin_(origin), give_back_(give_back<>) {}

    NABLA_LAZY NABLA_NOINLINE static Block take(Index count, Index element_size);
    NABLA_LAZY NABLA_INLINE static Block take_any(Index count, Index element_size);
    NABLA_LAZY NABLA_COLD static Block take_out_of_line(Index count, Index element_size) {
        return take_any(count, element_size);
    }
    NABLA_LAZY static void give_back(Origin origin, void* data, std::size_t bytes);

    void* data_ = nullptr;
    std::size_t bytes_ = 0;
    Origin origin_;
    void (*give_back_)(Origin, void*, std::size_t) = nullptr; ///< a pointer, for the reason in flags.hpp
};

template <class>
Block Block::take_any(Index count, Index element_size) {
    if (count == 0) return {nullptr, 0, Origin::current()};
    if (count < 0 || count > max_block_bytes || count * element_size > max_block_bytes)
        fail<MemoryError>("cannot allocate ", count, " elements of ", element_size, " bytes");
    const std::size_t bytes = to_size(count * element_size);
    void* const data = current_arena ? current_arena->take(bytes) : take_from_heap(bytes);
    return {data, bytes, Origin::current()};
}

template <class>
Block Block::take(Index count, Index element_size) {
#ifdef NABLA_BEFORE_ALLOCATION // the name of a function, with which tests/soak makes memory run out here
    if (count > 0) NABLA_BEFORE_ALLOCATION();
#endif
#ifdef NABLA_NO_HEAP
    return take_any(count, element_size);
#else
    // Most blocks are small and lie ready in this thread's heap. They are spared what all the other cases need.
    constexpr Index most = Heap::largest_small;
    Heap* const heap = current_heap;
    if (count > 0 && count <= most && count * element_size <= most && heap && !current_arena) {
        const std::size_t bytes = to_size(count * element_size);
        if (void* const data = heap->take_if_ready(bytes)) return {data, bytes, Origin::of(heap)};
    }
    return take_out_of_line(count, element_size);
#endif
}
NABLA_COMPILED_ONCE(Block Block::take(Index, Index));

template <class>
NABLA_NOINLINE void Block::give_back(Origin origin, void* data, std::size_t bytes) {
    if (Heap* const from = origin.heap()) give_back_to_heap(*from, data, bytes);
    else origin.arena()->give_back(data, bytes);
}
NABLA_COMPILED_ONCE(void Block::give_back(Origin, void*, std::size_t));

/// Uninitialized scratch space for a kernel.
template <class T>
class Workspace {
public:
    Workspace() = default;
    explicit Workspace(Index count) : block_(count, sizeof(T)) {}
    T* data() const { return static_cast<T*>(block_.data()); }
    T& operator[](Index position) const { return data()[position]; }

private:
    Block block_;
};

/// Makes an object that owns the memory it stands in, through its member `block`. `extra` bytes follow it.
template <class T>
T* create(Index extra = 0) {
    Block block(Index{sizeof(T)} + extra);
    T* const object = new (block.data()) T;
    object->block = std::move(block);
    return object;
}

template <class T>
void destroy(T* object) {
    const Block block = std::move(object->block);
    object->~T();
}

/// Takes this thread's memory from one allocator (null for the heap) until the end of the scope.
class AllocateFrom {
public:
    explicit AllocateFrom(Arena* arena) : scope_(current_arena, arena) {}

private:
    Override<Arena*> scope_;
};

} // namespace nabla::detail
