// Library memory from the system, with a cache of freed blocks, so that a repeated step calls malloc zero times.
// Small blocks are kept by size. Large ones are cut from slabs and join again, so that what one layer frees serves the
// next, whatever its size.
#pragma once

#include "arena.hpp"
#include "runs.hpp"

#if defined(__linux__) && !defined(NABLA_NO_HEAP)
#include <sys/mman.h>
#endif

#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#define NABLA_ASAN
#endif
#elif defined(__SANITIZE_ADDRESS__)
#define NABLA_ASAN
#endif
#ifdef NABLA_ASAN
#include <sanitizer/asan_interface.h>
#endif

namespace nabla {

/// Bytes of the library's heap memory. An Arena keeps its own count.
struct MemoryStats {
    std::size_t live = 0;   ///< in use now
    std::size_t cached = 0; ///< freed, and kept for reuse
    std::size_t peak = 0;   ///< the most that was ever live
};

namespace detail {

#ifdef NABLA_NO_HEAP

struct Heap {
    static void* take(std::size_t bytes) {
        fail<MemoryError>("no memory for ", bytes, " bytes: with NABLA_NO_HEAP an Arena::Use must be in scope");
    }
    static void give_back(void*, std::size_t) {}
    static void release_cached() {}
    static MemoryStats stats() { return {}; }
};

#else

enum class Advice : std::uint8_t { Discard, UseLargePages };

/// Tells Linux about the whole pages in this memory. Other systems swap out what lies unused.
inline void advise([[maybe_unused]] void* start, [[maybe_unused]] std::size_t bytes, [[maybe_unused]] Advice advice) {
#if defined(__linux__) && defined(MADV_HUGEPAGE)
    constexpr std::size_t page = 1 << 16; // a multiple of every usual size
    const std::size_t skipped = (0 - reinterpret_cast<std::uintptr_t>(start)) % page;
    if (bytes < skipped + page) return;
    madvise(static_cast<char*>(start) + skipped, (bytes - skipped) / page * page,
            advice == Advice::Discard ? MADV_DONTNEED : MADV_HUGEPAGE);
#endif
}

class Heap {
public:
    void* take(std::size_t bytes) {
        if (bytes > largest_small) return take_large(bytes);
        const SizeClass size = size_class(bytes);
        void* block = nullptr;
        {
            const Locked locked(lock_);
            if (Cached* const cached = cache_[size.number]) {
                cache_[size.number] = cached->next;
                stats_.cached -= size.bytes;
                count_live(size.bytes);
                block = cached;
            }
        }
        if (!block) block = take_new_small(size.bytes);
        mark_usable(block, bytes, size.bytes);
        return block;
    }

    void give_back(void* block, std::size_t bytes) {
        if (bytes > largest_small) return give_back_large(block);
        const SizeClass size = size_class(bytes);
        mark_usable(block, sizeof(Cached), size.bytes);
        bool over_limit = false;
        {
            const Locked locked(lock_);
            cache_[size.number] = new (block) Cached{cache_[size.number]};
            over_limit = count_cached(size.bytes);
        }
        if (over_limit) release_cached();
    }

    NABLA_COLD void release_cached() {
        const Locked locked(lock_);
        for (Cached*& list : cache_)
            while (list) ::operator delete (std::exchange(list, list->next), std::align_val_t{alignment});
        runs_.for_each([this](Large* run) {
            run->touched = 0;
            if (!run->is_whole_slab()) return advise(run + 1, run->bytes - sizeof(Large), Advice::Discard);
            FreeRuns<Large>::remove(run);
            slab_bytes_ -= run->bytes;
            ::operator delete (run, std::align_val_t{alignment});
        });
        stats_.cached = 0;
    }

    MemoryStats stats() {
        const Locked locked(lock_);
        return stats_;
    }

private:
    static constexpr std::size_t largest_small = 1 << 15;
#ifdef __wasm__
    static constexpr std::size_t smallest_slab = 1 << 20; // all memory is 16 MiB by default, and asking for more aborts
#else
    static constexpr std::size_t smallest_slab = 32 << 20;
#endif

    struct Cached {
        Cached* next;
    };
    struct SizeClass {
        std::size_t number;
        std::size_t bytes;
    };

    /// It stands in front of a large block.
    struct alignas(alignment) Large : SlabRun<Large> {
        std::size_t touched = 0; ///< of a free run: how much of it has been in use, and so takes real memory
    };

    /// Every multiple of 64 up to 1 KiB, then eight sizes for each doubling: at most an eighth is wasted.
    static SizeClass size_class(std::size_t bytes) {
        const std::size_t last_line = (bytes - 1) / alignment;
        std::size_t shift = 0;
        while ((last_line >> shift) >= 16) ++shift;
        return {8 * shift + (last_line >> shift), (((last_line >> shift) + 1) << shift) * alignment};
    }

    void count_live(std::size_t bytes) {
        stats_.live += bytes;
        stats_.peak = std::max(stats_.peak, stats_.live);
    }

    /// True if the cache is now too large. A repeated step needs about its own peak; far more is left from other work.
    bool count_cached(std::size_t bytes) {
        stats_.live -= bytes;
        stats_.cached += bytes;
        return stats_.cached > 16 << 20 && stats_.cached / 2 > std::min<std::size_t>(stats_.peak, 512 << 20);
    }

    NABLA_NOINLINE void* take_new_small(std::size_t bytes) {
        void* const block = from_system(bytes, bytes).first;
        const Locked locked(lock_);
        count_live(bytes);
        return block;
    }

    NABLA_NOINLINE void* take_large(std::size_t wanted) {
        const std::size_t bytes = sizeof(Large) + (wanted + alignment - 1) / alignment * alignment;
        std::size_t slab_size = 0;
        {
            const Locked locked(lock_);
            if (Large* const run = runs_.find(bytes)) {
                FreeRuns<Large>::remove(run);
                return cut(run, bytes, wanted);
            }
            // What is never touched costs nothing, and the room to spare lets a step settle at once.
            slab_size = std::max(bytes, std::clamp<std::size_t>(slab_bytes_, smallest_slab, 256 << 20));
        }
        const auto [slab, size] = from_system(bytes, slab_size);
        // Large pages spare the processor many look-ups, but would more than double the memory of a small program.
        const Locked locked(lock_);
        const std::size_t in_small_pages = slab_bytes_ == 0 ? std::min<std::size_t>(size, 8 << 20) : 0;
        advise(static_cast<char*>(slab) + in_small_pages, size - in_small_pages, Advice::UseLargePages);
        slab_bytes_ += size;
        return cut(new (slab) Large{{size}}, bytes, wanted);
    }

    /// Hands out the start of a run that is in no list.
    void* cut(Large* run, std::size_t bytes, std::size_t wanted) {
        if (run->bytes - bytes > 1024) {
            char* const end = reinterpret_cast<char*>(run) + bytes;
            mark_usable(end, sizeof(Large), sizeof(Large));
            runs_.split(run, bytes, new (end) Large{{}, run->touched - std::min(run->touched, bytes)});
        }
        stats_.cached -= std::min(run->touched, run->bytes);
        count_live(run->bytes);
        mark_usable(run + 1, wanted, run->bytes - sizeof(Large));
        return run + 1;
    }

    NABLA_NOINLINE void give_back_large(void* block) {
        Large* const run = static_cast<Large*>(block) - 1;
        bool over_limit = false;
        {
            const Locked locked(lock_);
            mark_usable(block, 0, run->bytes - sizeof(Large));
            run->touched = run->bytes;
            over_limit = count_cached(run->bytes);
            runs_.join_and_add(run, [](Large* first, const Large* next) { first->touched += next->touched; });
        }
        if (over_limit) release_cached();
    }

    /// `wanted` bytes if the system has them, and else those that are `needed`.
    std::pair<void*, std::size_t> from_system(std::size_t needed, std::size_t wanted);

    /// Tells AddressSanitizer where a block ends, since the cache hides that from it.
    static void mark_usable([[maybe_unused]] void* block, [[maybe_unused]] std::size_t usable,
                            [[maybe_unused]] std::size_t bytes) {
#ifdef NABLA_ASAN
        __asan_poison_memory_region(block, bytes);
        __asan_unpoison_memory_region(block, usable);
#endif
    }

    SpinLock lock_;
    MemoryStats stats_;
    Cached* cache_[56] = {}; ///< by size class, up to that of `largest_small`
    FreeRuns<Large> runs_;
    std::size_t slab_bytes_ = 0;
};

#endif

inline Heap heap;

#ifndef NABLA_NO_HEAP
inline std::pair<void*, std::size_t> Heap::from_system(std::size_t needed, std::size_t wanted) {
#ifdef NABLA_FORK
    // A child must not inherit the lock from a thread that it does not inherit.
    constexpr auto unlock = [] { heap.lock_.unlock(); };
    [[maybe_unused]] static const int registered = pthread_atfork([] { heap.lock_.lock(); }, unlock, unlock);
#endif
    if (void* const block = ::operator new (wanted, std::align_val_t{alignment}, std::nothrow)) return {block, wanted};
    release_cached();
    if (void* const block = ::operator new (needed, std::align_val_t{alignment}, std::nothrow)) return {block, needed};
    fail<MemoryError>("out of memory: the system refused ", needed, " bytes with ", stats().live, " in use");
}
#endif

} // namespace detail

[[nodiscard]] inline MemoryStats memory_stats() { return detail::heap.stats(); }

} // namespace nabla
