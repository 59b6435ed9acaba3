// The few things that threads need to share data. With NABLA_NO_THREADS they are plain variables.
#pragma once

#include "config.hpp"

#ifndef NABLA_NO_THREADS
#if defined(__GLIBCXX__) && !defined(_GLIBCXX_HAS_GTHREADS)
#error "nablatensor: this toolchain has no threads; define NABLA_NO_THREADS"
#endif
#include <atomic>
// The standard headers for threads are slow to read, and with NABLA_SEPARATE only the implementation needs them.
#ifndef NABLA_DECLARATIONS_ONLY
#define NABLA_DEFINES_THREADS
#include <chrono>
#include <thread>
#endif
#if defined(__unix__) || defined(__APPLE__)
#include <pthread.h>
#define NABLA_FORK
#endif
#if defined(__GLIBC__) && __has_include(<sys/single_threaded.h>)
#include <sys/single_threaded.h>
#define NABLA_COUNTS_THREADS
#endif
#endif

namespace nabla::detail {

#ifdef NABLA_NO_THREADS

/// The part of std::atomic that we use.
template <class T>
class Atomic {
public:
    constexpr Atomic(T value) : value_(value) {}
    T load() const { return value_; }
    void store(T value) { value_ = value; }
    T exchange(T value) { return std::exchange(value_, value); }
    T operator+=(T step) { return value_ += step; }
    T operator-=(T step) { return value_ -= step; }
    bool compare_exchange_weak(T& expected, T value) {
        if (std::exchange(expected, value_) != value_) return false;
        value_ = value;
        return true;
    }

private:
    T value_;
};

template <class T>
using Gauge = Atomic<T>;

struct SpinLock {
    static bool try_lock() { return true; }
    void lock() {}
    void unlock() {}
};

#else

template <class T>
using Atomic = std::atomic<T>;

/// A number that one thread at a time changes, and any thread may read. It costs no more than a plain variable.
template <class T>
class Gauge {
public:
    constexpr Gauge(T value) : value_(value) {}
    T load() const { return value_.load(std::memory_order_relaxed); }
    void store(T value) { value_.store(value, std::memory_order_relaxed); }
    void operator+=(T step) { store(load() + step); }
    void operator-=(T step) { store(load() - step); }

private:
    std::atomic<T> value_;
};

/// Whether the process is known to have no other thread. Then locks and counts need no atomic instructions, which take
/// a quarter of the time of small operations. Only this thread could start another, so the answer cannot go stale.
inline bool is_only_thread() {
#ifdef NABLA_COUNTS_THREADS
    return __libc_single_threaded != 0;
#else
    return false;
#endif
}

/// Lets other threads run: for so long, or with 0 only those that are ready.
NABLA_LAZY void pause_thread(int microseconds);

#ifdef NABLA_DEFINES_THREADS
template <class>
void pause_thread(int microseconds) {
    if (microseconds == 0) std::this_thread::yield();
    else std::this_thread::sleep_for(std::chrono::microseconds(microseconds));
}
#endif
NABLA_COMPILED_ONCE(void pause_thread(int));

/// Waits for another thread to make the condition true. After a few tries it sleeps between them, because yielding is
/// not enough: a real-time thread never yields to an ordinary one, which may be the very thread that it waits for.
template <class Condition>
NABLA_COLD void wait_until(Condition condition) {
    for (int tries = 0; tries < 32; ++tries) {
        if (condition()) return;
        pause_thread(0);
    }
    for (int nap = 20; !condition(); nap = std::min(nap + nap / 8, 1000)) pause_thread(nap);
}

/// For short critical sections that are seldom contended. Unlike a mutex it is one byte and needs no constructor.
/// It spins only for a moment, and then sleeps.
class SpinLock {
public:
    bool try_lock() {
        if (!is_only_thread()) return !held_.exchange(true, std::memory_order_acquire);
        if (held_.load(std::memory_order_relaxed)) return false;
        held_.store(true, std::memory_order_relaxed);
        return true;
    }
    NABLA_NOINLINE void lock() {
        if (!try_lock()) wait_until([this] { return try_lock(); });
    }
    void unlock() { held_.store(false, std::memory_order_release); }

private:
    std::atomic<bool> held_{false};
};

#endif

/// Adds to a count that threads may share, and gives the sum.
inline int add_to_count(Atomic<int>& count, int step) {
#ifndef NABLA_NO_THREADS
    if (is_only_thread()) {
        const int sum = count.load(std::memory_order_relaxed) + step;
        count.store(sum, std::memory_order_relaxed);
        return sum;
    }
#endif
    return count += step;
}

class Locked : Pinned {
public:
    explicit Locked(SpinLock& lock) : lock_(lock) { lock_.lock(); }
    ~Locked() { lock_.unlock(); }

private:
    SpinLock& lock_;
};

/// How many owners an object has, starting from one.
class Owners {
public:
#ifdef NABLA_COUNTS_THREADS
    NABLA_NOINLINE // every copy of a tensor would otherwise hold both ways to count
#endif
        void
        add() {
        add_to_count(count_, 1);
    }
    int count() const { return count_.load(); }
    /// For a sole owner, who has nobody to race with.
    void add_second() {
#ifdef NABLA_NO_THREADS
        count_.store(2);
#else
        count_.store(2, std::memory_order_relaxed);
#endif
    }
    bool is_one() const { return count_.load() == 1; }

    /// True for the last owner. A sole owner has nobody to race with, and is spared the atomic write.
    bool remove() { return is_one() || add_to_count(count_, -1) == 0; }

private:
    Atomic<int> count_{1};
};

} // namespace nabla::detail
