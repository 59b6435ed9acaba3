// The large blocks of a heap. They are cut from slabs and join again, so that what one layer frees serves the next,
// whatever its size.
#pragma once

#include "arena.hpp"
#include "runs.hpp"

#ifndef NABLA_NO_HEAP

#ifdef __linux__
#include <sys/mman.h>
#endif
#if defined(__GLIBC__) && !defined(__UCLIBC__)
#include <malloc.h>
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

namespace nabla::detail {

/// Null if the system refuses.
inline void* take_from_system(std::size_t bytes) {
    return ::operator new (bytes, std::align_val_t{alignment}, std::nothrow);
}

inline void give_back_to_system(void* block) { ::operator delete (block, std::align_val_t{alignment}); }

/// Tells AddressSanitizer where a block ends, since the cache hides that from it.
inline void mark_usable([[maybe_unused]] void* block, [[maybe_unused]] std::size_t usable,
                        [[maybe_unused]] std::size_t bytes) {
#ifdef NABLA_ASAN
    __asan_poison_memory_region(block, bytes);
    __asan_unpoison_memory_region(block, usable);
#endif
}

/// Hands the pages of freed small blocks to the system. By itself, glibc keeps all that lie below a block in use.
inline void trim_system_heap() {
#if defined(__GLIBC__) && !defined(__UCLIBC__)
    malloc_trim(0);
#endif
}

enum class Advice : std::uint8_t { Discard, UseLargePages, JoinSmallPages };

/// Tells Linux about the whole pages in this memory. Other systems swap out what lies unused.
inline void advise([[maybe_unused]] void* start, [[maybe_unused]] std::size_t bytes, [[maybe_unused]] Advice advice) {
#if defined(__linux__) && defined(MADV_HUGEPAGE)
    constexpr std::size_t page = 1 << 16; // a multiple of every usual size
    const std::size_t skipped = (0 - reinterpret_cast<std::uintptr_t>(start)) % page;
    if (bytes < skipped + page) return;
    constexpr int collapse = 25; // MADV_COLLAPSE. Before Linux 6.1 the kernel joins pages later, in the background.
    constexpr int codes[] = {MADV_DONTNEED, MADV_HUGEPAGE, collapse};
    madvise(static_cast<char*>(start) + skipped, (bytes - skipped) / page * page, codes[static_cast<int>(advice)]);
#endif
}

/// For one thread at a time.
class Slabs {
public:
    /// What a block takes of its slab.
    static std::size_t size_of(const void* block) { return (static_cast<const Run*>(block) - 1)->bytes; }

    /// The free bytes that have been in use, and so take real memory.
    std::size_t cached() const { return cached_.load(); }

    /// Null if no slab has room.
    NABLA_NOINLINE void* take(std::size_t wanted) {
        const std::size_t bytes = run_size(wanted);
        Run* const run = runs_.find(bytes);
        if (!run) return nullptr;
        FreeRuns<Run>::remove(run);
        char* const end = reinterpret_cast<char*>(run) + bytes;
        if (run->small_pages && end - run->small_pages >= large_page) use_large_pages(run->small_pages, end);
        if (run->bytes - bytes > 1024) {
            mark_usable(end, sizeof(Run), sizeof(Run));
            const std::size_t touched = run->touched - std::min(run->touched, bytes);
            runs_.split(run, bytes, new (end) Run{{}, touched, std::exchange(run->small_pages, nullptr)});
        }
        cached_ -= std::min(run->touched, run->bytes);
        mark_usable(run + 1, wanted, run->bytes - sizeof(Run));
        return run + 1;
    }

    NABLA_NOINLINE void give_back(void* block) {
        Run* const run = static_cast<Run*>(block) - 1;
        mark_usable(block, 0, run->bytes - sizeof(Run));
        run->touched = run->bytes;
        cached_ += run->bytes;
        runs_.join_and_add(run, [](Run* first, const Run* next) {
            first->touched += next->touched;
            first->small_pages = next->small_pages;
        });
    }

    /// Adds a slab in which a block of this size fits, unless the system refuses. Room that is never touched costs
    /// nothing, and lets a step settle at once.
    NABLA_COLD void grow(std::size_t wanted, bool with_spare_room) {
        std::size_t size = run_size(wanted);
        if (with_spare_room) size = std::max(size, std::clamp<std::size_t>(slab_bytes_, smallest_slab, 256 << 20));
        void* const slab = take_from_system(size);
        if (!slab) return;
        // A small program is spared large pages, in which the parts of a block that it never writes take memory too.
        std::size_t skipped = slab_bytes_ == 0 ? 8 << 20 : 0;
        skipped += (0 - reinterpret_cast<std::uintptr_t>(slab)) % large_page;
        slab_bytes_ += size;
        runs_.add(new (slab) Run{{size}, 0, skipped < size ? static_cast<char*>(slab) + skipped : nullptr});
    }

    NABLA_COLD void release_cached() {
        runs_.for_each([this](Run* run) {
            run->touched = 0;
            if (!run->is_whole_slab()) return advise(run + 1, run->bytes - sizeof(Run), Advice::Discard);
            FreeRuns<Run>::remove(run);
            slab_bytes_ -= run->bytes;
            give_back_to_system(run);
        });
        cached_.store(0);
    }

private:
    /// Addresses of 32 bits are scarce. All of WebAssembly's memory is 16 MiB by default, and asking for more aborts.
    static constexpr std::size_t smallest_slab = sizeof(void*) == 4 ? 1 << 20 : 32 << 20;

    /// It stands in front of each block, and of each free stretch.
    struct alignas(alignment) Run : SlabRun<Run> {
        std::size_t touched = 0;     ///< of a free run: how much of it has been in use
        char* small_pages = nullptr; ///< of a slab's last run: where the slab's large pages end
    };

    static constexpr std::ptrdiff_t large_page = 2 << 20;

    /// Large pages spare the processor many look-ups, but take all of their memory at the first touch. So a stretch
    /// gets them only once blocks reach to its end. Earlier blocks may have brought small pages into the first of them.
    NABLA_COLD static void use_large_pages(char*& start, const char* end) {
        const std::size_t bytes = to_size((end - start) / large_page * large_page);
        advise(start, bytes, Advice::UseLargePages);
        advise(start, large_page, Advice::JoinSmallPages);
        start += bytes;
    }

    /// Tensors often have twice or half the size of others. If each run had just the room for its headers, two halves
    /// would miss the gap of a whole by a few bytes. So the room for headers grows in proportion, as 1 part in 256.
    static std::size_t run_size(std::size_t wanted) {
        const std::size_t kibibytes = wanted / 1024;
        return (std::max(sizeof(Run) + wanted, kibibytes * 1028) + alignment - 1) / alignment * alignment;
    }

    FreeRuns<Run> runs_;
    std::size_t slab_bytes_ = 0;
    Gauge<std::size_t> cached_{0};
};

} // namespace nabla::detail

#endif
