// The few things that threads need to share data. With NABLA_NO_THREADS they are plain variables.
#pragma once

#include "config.hpp"

#ifndef NABLA_NO_THREADS
#if defined(__GLIBCXX__) && !defined(_GLIBCXX_HAS_GTHREADS)
#error "nablatensor: this toolchain has no threads; define NABLA_NO_THREADS"
#endif
#include <atomic>
#include <thread>
#if defined(__unix__) || defined(__APPLE__)
#include <pthread.h>
#define NABLA_FORK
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

struct SpinLock {
    void lock() {}
    void unlock() {}
};

#else

template <class T>
using Atomic = std::atomic<T>;

/// For short critical sections that are seldom contended. Unlike a mutex it is one byte and needs no constructor.
class SpinLock {
public:
    void lock() {
        if (held_.exchange(true, std::memory_order_acquire)) wait_and_lock();
    }
    void unlock() { held_.store(false, std::memory_order_release); }

private:
    NABLA_COLD void wait_and_lock() {
        while (held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
    }

    std::atomic<bool> held_{false};
};

#endif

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
    void add() { count_ += 1; }
    bool is_one() const { return count_.load() == 1; }

    /// True for the last owner. A sole owner has nobody to race with, and is spared the atomic write.
    bool remove() { return is_one() || (count_ -= 1) == 0; }

private:
    Atomic<int> count_{1};
};

} // namespace nabla::detail
