// One thread's memory from the system, with a cache of freed blocks, so that a repeated step calls malloc zero times.
// Small blocks are kept by size, and large ones in slabs. Nothing here ever waits for another thread: a block that
// another thread frees is stacked up for the owner, as in Leijen et al., "Mimalloc: free list sharding in action",
// 2019.
#pragma once

#include "slabs.hpp"

namespace nabla::detail {

#ifdef NABLA_NO_HEAP

struct Heap {};

inline void prefetch_block(const void*, std::size_t) {}

#else

/// Asks the processor to fetch a block that will be needed soon. It reads nothing, so the block need not exist any
/// more. Beyond the first lines, the processor sees the pattern by itself.
NABLA_NOINLINE inline void prefetch_block([[maybe_unused]] const void* block, [[maybe_unused]] std::size_t bytes) {
#ifdef __GNUC__
    const auto start = reinterpret_cast<std::uintptr_t>(block);
    for (std::size_t offset = 0; block && offset < std::min<std::size_t>(bytes, 2048); offset += alignment) {
        __builtin_prefetch(reinterpret_cast<const void*>(start + offset), 0, 2); // into the second cache
        __asm__ volatile(""); // or GCC drops the call, as having no effect
    }
#endif
}

/// A cache up to this size is emptied only on request, or when memory runs out.
inline constexpr std::size_t always_kept_bytes = 16 << 20;

/// Whether a cache is too large to keep. A repeated step needs about its own peak; far more is left from other work.
constexpr bool is_excessive(std::size_t cached, std::size_t peak) {
    return cached > always_kept_bytes && cached / 2 > peak;
}

class alignas(alignment) Heap {
public:
    static constexpr std::size_t largest_small = 1 << 15;

    /// Makes this the calling thread's heap and locks it, unless it has an owner or is locked. `shared_live` is where
    /// all heaps count their live bytes.
    bool try_adopt(Atomic<std::ptrdiff_t>& shared_live) {
        if (has_owner() || has_owner_.exchange(true)) return false;
        if (!try_lock()) {
            disown();
            return false;
        }
        if (!shared_live_) shared_live_ = &shared_live;
        return true;
    }
    void disown() { has_owner_.store(false); }
    bool has_owner() const { return has_owner_.load(); }

    /// Besides the owner, only a thread that empties the cache takes the lock.
    bool try_lock() { return lock_.try_lock(); }
    void unlock() { lock_.unlock(); }

    /// With the lock held. Null if the cache has no such block.
    NABLA_INLINE void* take(std::size_t bytes) {
        if (returned_.load()) collect_returned();
        return bytes > largest_small ? take_large(bytes) : take_small(bytes);
    }

    /// The quick way to most blocks, for the owner and without the lock. Null if `take` is needed.
    NABLA_INLINE void* take_if_ready(std::size_t bytes) {
        if (!try_lock()) return nullptr;
        void* const block = take_small(bytes);
        unlock();
        return block;
    }

    /// With the lock held. Puts memory for such a block into the cache, unless the system refuses.
    void grow(std::size_t bytes, bool with_spare_room) {
        if (bytes > largest_small) return slabs_.grow(bytes, with_spare_room);
        const SizeClass size = size_class(bytes);
        void* const block = take_from_system(size.bytes);
        if (!block) return;
        keep_small(block, size);
        fresh_bytes_ += size.bytes;
        ++small_blocks_;
    }

    /// With the lock held. True once for every few MiB that did not come from the cache, so never in a warmed-up step.
    bool note_growth() {
        if (fresh_bytes_ < 4 << 20) return false;
        fresh_bytes_ = 0;
        return true;
    }

    /// Any thread may call this, without the lock. Only the owner goes on to empty the cache, since another thread may
    /// be a real-time one.
    NABLA_INLINE void give_back(void* block, std::size_t bytes, bool is_owner) {
        if (!is_owner || !try_lock()) return stack_up(block, bytes);
        if (bytes > largest_small) return give_back_large(block);
        const SizeClass size = size_class(bytes);
        const std::size_t unused = cached();
        keep_small(block, size);
        finish_giving_back(size.bytes, unused);
    }

    void release_if_excessive() {
        if (is_excessive(cached(), peak())) release_cached();
    }

    /// Any thread may call this, without the lock. A heap that is in use at this very moment is left as it is.
    NABLA_COLD void release_cached() {
        if (!try_lock()) return;
        empty_cache();
        idle_releases_ = 0;
        unlock();
    }

    std::size_t cached() const { return small_cached_.load() + slabs_.cached() + returned_bytes_.load(); }

    /// The change in live bytes that the shared count has not been told of.
    std::ptrdiff_t unshared_live() const { return unshared_live_.load(); }

    /// The most live bytes of all heaps together that this one has seen.
    std::size_t peak() const { return static_cast<std::size_t>(peak_.load()); }

private:
    struct Freed {
        Freed* next;
        std::size_t bytes; ///< of a block that another thread has freed, as they were asked for
    };
    struct SizeClass {
        std::size_t number;
        std::size_t bytes;
    };

    /// Every multiple of 64 up to 1 KiB, then eight sizes for each doubling: at most an eighth is wasted.
    static SizeClass size_class(std::size_t bytes) {
        const std::size_t last_line = (bytes - 1) / alignment;
        if (last_line < 16) return {last_line, (last_line + 1) * alignment};
        const std::size_t shift = floor_log2(last_line) - 3;
        return {8 * shift + (last_line >> shift), (((last_line >> shift) + 1) << shift) * alignment};
    }

    /// A large block has a size, but no class.
    static SizeClass size_of(const void* block, std::size_t bytes) {
        return bytes > largest_small ? SizeClass{0, Slabs::size_of(block)} : size_class(bytes);
    }

    /// Small changes are gathered first, or all threads would compete for the shared count at every block.
    void count_live(std::ptrdiff_t change) {
        std::ptrdiff_t unshared = unshared_live() + change;
        if (static_cast<std::size_t>(unshared) + largest_small > 2 * largest_small) // beyond it, in either direction
            *shared_live_ += std::exchange(unshared, 0);
        unshared_live_.store(unshared);
    }

    void count_taken(std::size_t size) {
        count_live(static_cast<std::ptrdiff_t>(size));
        peak_.store(std::max(peak_.load(), shared_live_->load() + unshared_live()));
    }

    NABLA_INLINE void* take_small(std::size_t bytes) {
        const SizeClass size = size_class(bytes);
        Freed* const block = small_[size.number];
        if (!block) return nullptr;
        small_[size.number] = block->next;
        const std::size_t unused = small_cached_.load() - size.bytes;
        small_cached_.store(unused);
        count_taken(size.bytes);
        if (unused > 1 << 20) prefetch_block(block->next, size.bytes); // it may have lain there for long
        mark_usable(block, bytes, size.bytes);
        return block;
    }

    NABLA_NOINLINE void* take_large(std::size_t bytes) {
        const std::size_t cached_before = slabs_.cached();
        void* const block = slabs_.take(bytes);
        if (!block) return nullptr;
        fresh_bytes_ += Slabs::size_of(block) - (cached_before - slabs_.cached());
        count_taken(Slabs::size_of(block));
        if (!is_idle(cached())) idle_frees_ = 0; // the owner may not be the one that frees this block
        return block;
    }

    NABLA_NOINLINE void give_back_large(void* block) {
        const std::size_t size = Slabs::size_of(block), unused = cached();
        slabs_.give_back(block);
        finish_giving_back(size, unused);
    }

    /// Counts the block and unlocks. `unused` is what the cache held without it.
    NABLA_INLINE void finish_giving_back(std::size_t size, std::size_t unused) {
        count_live(-static_cast<std::ptrdiff_t>(size));
        if (unused + size > always_kept_bytes) return review_cache_and_unlock(unused);
        idle_frees_ = 0;
        unlock();
    }

    void keep_small(void* block, SizeClass size) {
        mark_usable(block, sizeof(Freed), size.bytes);
        small_[size.number] = new (block) Freed{small_[size.number], size.bytes};
        small_cached_ += size.bytes;
    }

    /// Whether a large cache holds more than is live. At the height of a repeated step, it does not.
    bool is_idle(std::size_t unused) const {
        return unused > always_kept_bytes && static_cast<std::ptrdiff_t>(unused) > shared_live_->load();
    }

    /// Empties a cache that is excessive, or that has been idle for long. Freed blocks are the clock. Dropping a tape
    /// and building the next frees a few for each small block, so those are allowed on top. A step may also have a long
    /// stretch of small work, so the wait grows each time that it runs out.
    NABLA_COLD void review_cache_and_unlock(std::size_t unused) {
        idle_frees_ = is_idle(unused) ? idle_frees_ + 1 : 0;
        const bool has_waited = idle_frees_ > (std::size_t{10'000} << (2 * idle_releases_)) + 4 * small_blocks_;
        if (has_waited && idle_releases_ < 5) ++idle_releases_;
        if (has_waited || is_excessive(cached(), peak())) empty_cache();
        unlock();
    }

    NABLA_COLD void empty_cache() {
        collect_returned();
        for (Freed*& list : small_)
            for (; list; --small_blocks_) give_back_to_system(std::exchange(list, list->next));
        slabs_.release_cached();
        if (small_cached_.load() > always_kept_bytes / 4) trim_system_heap();
        small_cached_.store(0);
    }

    NABLA_NOINLINE void stack_up(void* block, std::size_t bytes) {
        const std::size_t size = size_of(block, bytes).bytes;
        *shared_live_ -= static_cast<std::ptrdiff_t>(size);
        returned_bytes_ += size;
        mark_usable(block, sizeof(Freed), std::max(bytes, sizeof(Freed)));
        auto* const freed = new (block) Freed{returned_.load(), bytes};
        while (!returned_.compare_exchange_weak(freed->next, freed)) {
        }
    }

    NABLA_COLD void collect_returned() {
        for (Freed* next = returned_.exchange(nullptr); next;) {
            Freed* const block = std::exchange(next, next->next);
            const SizeClass size = size_of(block, block->bytes);
            returned_bytes_ -= size.bytes;
            if (size.bytes > largest_small) slabs_.give_back(block);
            else keep_small(block, size);
        }
    }

    SpinLock lock_;
    Atomic<bool> has_owner_{false};
    Atomic<Freed*> returned_{nullptr}; ///< by other threads
    Atomic<std::size_t> returned_bytes_{0};
    Atomic<std::ptrdiff_t>* shared_live_ = nullptr; ///< a pointer, since a shared library may have a count of its own
    Gauge<std::ptrdiff_t> unshared_live_{0};
    Gauge<std::ptrdiff_t> peak_{0};
    Gauge<std::size_t> small_cached_{0};
    std::size_t fresh_bytes_ = 0;  ///< new small blocks, and pages of slabs that were not in memory
    std::size_t small_blocks_ = 0; ///< live and cached
    std::size_t idle_frees_ = 0;   ///< since the cache was last seen not to be idle
    int idle_releases_ = 0;        ///< how often the wait has run out
    Freed* small_[56] = {};        ///< by size class, up to that of `largest_small`
    Slabs slabs_;
};

#endif

} // namespace nabla::detail
