// Gives each thread a heap of its own, so that no thread waits for another to allocate. A heap outlives its thread,
// since its blocks may, and passes with its cache to the next new thread.
#pragma once

#include "heap.hpp"

namespace nabla {

/// Bytes of the library's heap memory, for all threads together. An Arena keeps its own count.
struct MemoryStats {
    std::size_t live = 0;   ///< in use now
    std::size_t cached = 0; ///< freed, and kept for reuse
    std::size_t peak = 0;   ///< the most that was ever live, to within 32 KiB for each further thread
};

namespace detail {

#ifdef NABLA_NO_HEAP

inline constexpr Heap* current_heap = nullptr;

inline void* take_from_heap(std::size_t bytes) {
    fail<MemoryError>("no memory for ", bytes, " bytes: with NABLA_NO_HEAP an Arena::Use must be in scope");
}
inline void give_back_to_heap(Heap&, void*, std::size_t) {}
inline void release_cached_of_all_heaps() {}
inline MemoryStats stats_of_all_heaps() { return {}; }

#else

/// Heaps are never destroyed. The first group is static, so that a plug-in leaves nothing behind when it is unloaded.
struct HeapGroup {
#ifdef NABLA_NO_THREADS
    Heap heaps[1];
#else
    Heap heaps[64];
#endif
    Atomic<HeapGroup*> next{nullptr};
};

inline HeapGroup first_heaps;
inline Atomic<std::ptrdiff_t> shared_live_bytes{0};

/// Null until this thread first allocates.
inline NABLA_THREAD_LOCAL Heap* current_heap = nullptr;

template <class Function>
void for_each_heap(const Function& function) {
    for (HeapGroup* group = &first_heaps; group; group = group->next.load())
        for (Heap& heap : group->heaps) function(heap);
}

NABLA_COLD inline MemoryStats stats_of_all_heaps() {
    MemoryStats stats;
    std::ptrdiff_t live = shared_live_bytes.load();
    for_each_heap([&](const Heap& heap) {
        live += heap.unshared_live();
        stats.cached += heap.cached();
        stats.peak = std::max(stats.peak, heap.peak());
    });
    stats.live = live > 0 ? static_cast<std::size_t>(live) : 0; // other threads may have changed it during the sum
    stats.peak = std::max(stats.peak, stats.live);
    return stats;
}

NABLA_COLD inline void release_cached_of_all_heaps() {
    for_each_heap([](Heap& heap) {
        if (heap.peak() > 0) heap.release_cached();
    });
}

#if !defined(NABLA_NO_THREADS) && (defined(NABLA_FORK) || defined(__WINPTHREADS_VERSION))
struct HeapKey {
    static inline pthread_once_t once = PTHREAD_ONCE_INIT;
    static inline pthread_key_t key{};
    static inline Atomic<bool> exists{false};
};
#endif

/// Sees to it that `current_heap` is free for another thread when this one ends.
inline void disown_heap_at_thread_exit() {
#if defined(NABLA_NO_THREADS)
#elif defined(NABLA_FORK) || defined(__WINPTHREADS_VERSION)
    // The destructor of a thread_local would keep a plug-in loaded for as long as the thread lives. A key does not, but
    // must be deleted before the code of its destructor is unloaded.
    pthread_once(&HeapKey::once, [] {
        HeapKey::exists =
            pthread_key_create(&HeapKey::key, [](void* heap) { static_cast<Heap*>(heap)->disown(); }) == 0;
        [[maybe_unused]] static const struct Deleter {
            ~Deleter() {
                if (HeapKey::exists.exchange(false)) pthread_key_delete(HeapKey::key);
            }
        } at_exit;
    });
    if (HeapKey::exists) pthread_setspecific(HeapKey::key, current_heap);
#else
    [[maybe_unused]] static thread_local const struct Disowner {
        ~Disowner() { current_heap->disown(); }
    } at_exit;
#endif
}

/// Gives this thread the first heap that has no owner, and locks it.
NABLA_COLD inline Heap& adopt_heap() {
    for (HeapGroup* group = &first_heaps;; group = group->next.load()) {
        for (Heap& heap : group->heaps) {
            if (!heap.try_adopt(shared_live_bytes)) continue;
            if (Heap* const previous = std::exchange(current_heap, &heap)) previous->disown();
            disown_heap_at_thread_exit();
            return heap;
        }
        if (group->next.load()) continue;
        auto* const added = new (std::nothrow) HeapGroup;
        if (!added) fail<MemoryError>("out of memory: the system refused ", sizeof(HeapGroup), " bytes");
        HeapGroup* rival = nullptr;
        while (!group->next.compare_exchange_weak(rival, added) && !rival) {
        }
        if (rival) delete added;
    }
}

/// If the lock is taken, another thread is emptying the cache. Then a different heap is just as good, and is free now.
inline Heap& lock_own_heap() { return current_heap && current_heap->try_lock() ? *current_heap : adopt_heap(); }

/// As one heap grows, the others give up what would pile up beside it: the caches of threads that have ended, and the
/// large ones of all threads if together they are excessive. Its own may have been filled by other threads.
NABLA_COLD inline void release_idle_caches() {
    const MemoryStats stats = stats_of_all_heaps();
    const bool is_too_much = is_excessive(stats.cached, stats.peak);
    for_each_heap([&](Heap& heap) {
        if (&heap == current_heap) return heap.release_if_excessive();
        if (heap.cached() == 0) return;
        if (!heap.has_owner() || (is_too_much && heap.cached() > always_kept_bytes)) heap.release_cached();
    });
}

/// Adds memory for such a block to this thread's heap, and leaves that locked. If the system refuses, it is asked once
/// more, for no more than is needed and with all caches emptied.
NABLA_COLD inline Heap& grow_own_heap(std::size_t bytes, int refusals) {
    if (refusals > 0) release_cached_of_all_heaps();
    else if (bytes > Heap::largest_small) release_idle_caches();
    if (refusals > 1)
        fail<MemoryError>("out of memory: the system refused ", bytes, " bytes with ", stats_of_all_heaps().live,
                          " in use");
    Heap& heap = lock_own_heap();
    heap.grow(bytes, refusals == 0);
    return heap;
}

/// Afterwards `current_heap` is the heap that the block came from.
NABLA_INLINE void* take_from_heap(std::size_t bytes) {
    Heap* heap = &lock_own_heap();
    for (int refusals = 0;; ++refusals) {
        void* const block = heap->take(bytes);
        const bool has_grown = heap->note_growth();
        heap->unlock();
        if (has_grown) release_idle_caches();
        if (block) return block;
        heap = &grow_own_heap(bytes, refusals);
    }
}

inline void give_back_to_heap(Heap& origin, void* block, std::size_t bytes) {
    origin.give_back(block, bytes, &origin == current_heap);
}

#endif

} // namespace detail

[[nodiscard]] inline MemoryStats memory_stats() { return detail::stats_of_all_heaps(); }

} // namespace nabla
