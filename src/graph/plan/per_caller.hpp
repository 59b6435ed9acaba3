// Scratch space for a function that several threads may be inside at once.
#pragma once

#include "../../core/memory.hpp"

namespace nabla::detail {

/// Lends each caller a T that nobody else has meanwhile, and keeps it as it is for the next. So there are as many as
/// there have ever been callers at once. Nobody waits.
template <class T>
class PerCaller : Pinned {
    struct Slot {
        bool try_take() { return lock.try_lock() && !std::exchange(is_taken, true); }

        SpinLock lock;
        bool is_taken = false; ///< without threads a lock is always free, yet one call may still run inside another
        T item = {};
        Atomic<Slot*> next{nullptr};
        Block block;
    };

public:
    class Lease : Pinned {
    public:
        explicit Lease(PerCaller& all) : slot_(all.first_.try_take() ? all.first_ : all.take_another()) {}
        ~Lease() {
            slot_.is_taken = false;
            slot_.lock.unlock();
        }

        T& operator*() const { return slot_.item; }
        T* operator->() const { return &slot_.item; }

    private:
        Slot& slot_;
    };

    ~PerCaller() {
        for (Slot* slot = first_.next.load(); slot;) destroy(std::exchange(slot, slot->next.load()));
    }

private:
    NABLA_NOINLINE Slot& take_another() {
        for (Slot* slot = first_.next.load(); slot; slot = slot->next.load())
            if (slot->try_take()) return *slot;
        const AllocateFrom allocator(home_);
        Slot* const slot = create<Slot>();
        slot->try_take();
        const Locked locked(growing_);
        slot->next.store(first_.next.load());
        first_.next.store(slot);
        return *slot;
    }

    Slot first_;
    SpinLock growing_;
    Arena* home_ = current_arena;
};

} // namespace nabla::detail
