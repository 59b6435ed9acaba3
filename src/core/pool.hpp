// The worker threads. Kernels reach them through parallel.hpp.
#pragma once

#include "callback.hpp"
#include "cores.hpp"
#include "error.hpp"
#include "sync.hpp"

#ifdef NABLA_DEFINES_THREADS
#include <cfenv>
#include <condition_variable>
#include <mutex>
#endif

namespace nabla::detail {

inline constexpr int max_threads = 256;

/// Tasks 0 to `tasks - 1`, for workers 0 to `workers - 1`. The caller is worker 0.
struct Job {
    Callback<Index, int> run; ///< takes the task and the worker
    Index tasks;
    int workers;
};

#ifdef NABLA_NO_THREADS

inline int thread_count() { return 1; }
inline void set_thread_count(int) {}
inline bool run_on_pool(const Job&) { return false; }
inline void stop_pool() {}

#else

/// It is 0 until the program chooses one, or someone asks for the default.
inline std::atomic<int> chosen_thread_count{0};

NABLA_LAZY NABLA_NOINLINE int thread_count();
NABLA_LAZY void set_thread_count(int count);
/// False if the pool is at work for another caller, or for this one further up the stack.
NABLA_LAZY bool run_on_pool(const Job& job);
NABLA_LAZY void stop_pool();

#ifdef NABLA_DEFINES_THREADS

/// How a thread rounds, and whether it flushes subnormal numbers.
class FloatMode {
public:
#if defined(__GNUC__) && defined(__x86_64__) && defined(__SSE2_MATH__)
    // <cfenv> would also move the state of the x87 unit, which is slow, and which no kernel uses.
    void save() { state_ = __builtin_ia32_stmxcsr(); }
    void restore() const { __builtin_ia32_ldmxcsr(state_); }

private:
    unsigned state_ = 0;
#else
    void save() { std::fegetenv(&state_); }
    void restore() const { std::fesetenv(&state_); }

private:
    std::fenv_t state_{};
#endif
};

/// Where threads wait for an atomic variable to change. They spin for a moment, and then sleep.
class Event {
public:
    /// The spinning bridges the gaps between the operations of a step: waking a sleeper takes longer.
    NABLA_NOINLINE void wait_while(const std::atomic<int>& variable, int value) {
        using Clock = std::chrono::steady_clock;
        Clock::time_point deadline;
        for (int turn = 1; variable == value; ++turn) {
            relax();
            if (turn == 32) deadline = Clock::now() + std::chrono::microseconds(200);
            else if (turn % 32 == 0 && Clock::now() > deadline) break;
        }
        if (variable != value) return;
        std::unique_lock<std::mutex> guard(sleep_.mutex);
        ++sleepers_;
        while (variable == value) wake_.wait(guard);
        --sleepers_;
    }

    /// To be called after the variable has changed.
    void notify() {
        if (sleepers_ > 0) wake_sleepers();
    }

private:
    NABLA_COLD void wake_sleepers() {
        const std::lock_guard<std::mutex> guard(sleep_.mutex);
        wake_.notify_all();
    }

    /// Leaves the core to its other hardware thread for a moment.
    static void relax() {
#if defined(__GNUC__) && (defined(__x86_64__) || defined(__i386__))
        __builtin_ia32_pause();
#elif defined(__GNUC__) && defined(__aarch64__)
        __asm__ __volatile__("yield");
#endif
    }

    std::atomic<int> sleepers_{0};
    /// Inside an aggregate, GCC makes the mutex without a call to its constructor, which all files share (flags.hpp).
    struct {
        std::mutex mutex;
    } sleep_{};
    std::condition_variable wake_;
};

/// Threads that take tasks from one job at a time. Each has a share of the tasks, the same from job to job, so it finds
/// their data in its own cache. Then it helps with the others' shares, so nobody waits for a worker that is not awake.
class Pool : Pinned {
public:
    ~Pool() {
        stopping_ = true;
        announce();
        for (int i = 0; i < started_; ++i) threads_[i].join();
    }

    void run(const Job& job) {
        if (started_ < job.workers - 1) start_threads(job.workers - 1);
        job_ = job;
        float_mode_.save();
        for (int worker = 0; worker < job.workers; ++worker) taken_[worker].count.store(0, std::memory_order_relaxed);
        inside_.store(0, std::memory_order_release);
        announce();
        take_tasks(0);
        for (int inside = inside_ += closed; inside != closed; inside = inside_) finished_.wait_while(inside_, inside);
    }

private:
    /// Added to `inside_` when the job has no tasks left, to keep latecomers out.
    static constexpr int closed = 1 << 30;

    NABLA_COLD void start_threads(int count) {
#ifdef NABLA_EXCEPTIONS
        try {
#endif
            for (; started_ < count; ++started_) {
                threads_[started_] = std::thread([this, worker = started_ + 1] { work(worker); });
                reset_scheduling(threads_[started_]);
            }
#ifdef NABLA_EXCEPTIONS
        } catch (const std::exception&) { // The system has no more threads to give: fewer do the same work.
        }
#endif
    }

    void announce() {
        ++announcements_;
        news_.notify();
    }

    NABLA_NOINLINE void take_tasks(int worker) {
        const Job job = job_;
        for (int turn = 0; turn < job.workers; ++turn) {
            const int owner = (worker + turn) % job.workers;
            const Index first = job.tasks * owner / job.workers, count = job.tasks * (owner + 1) / job.workers - first;
            std::atomic<Index>& taken = taken_[owner].count;
            if (turn > 0 && taken.load(std::memory_order_relaxed) >= count) continue;
            for (Index task = taken++; task < count; task = taken++) job.run(first + task, worker);
        }
    }

    NABLA_COLD void work(int worker) {
        int seen = 0;
        while (!stopping_) {
            news_.wait_while(announcements_, seen);
            seen = announcements_;
            int inside = inside_;
            while (inside < closed && !inside_.compare_exchange_weak(inside, inside + 1)) {
            }
            if (inside >= closed) continue;
            if (worker < job_.workers) {
                float_mode_.restore();
                take_tasks(worker);
            }
            if (--inside_ == closed) finished_.notify();
        }
    }

    /// Of one share. It has a cache line to itself.
    struct alignas(64) Taken {
        std::atomic<Index> count{0};
    };

    Taken taken_[max_threads];
    // All that a worker needs to start stands together, so that one transfer between caches brings it.
    Job job_{};
    std::atomic<int> inside_{closed};
    std::atomic<int> announcements_{0}; ///< it may wrap around
    std::atomic<bool> stopping_{false};
    FloatMode float_mode_;
    Event news_;     ///< of a job, or of the end of the pool
    Event finished_; ///< the last worker has left a closed job
    int started_ = 0;
    std::thread threads_[max_threads];
};

/// Not destroyed at exit, when other static destructors may still compute. `pool_busy` guards it.
inline Pool* pool = nullptr;
inline std::atomic<bool> pool_busy{false};

NABLA_COLD inline void start_pool() { pool = new (std::nothrow) Pool; }

NABLA_COLD inline int default_thread_count() {
    const char* const text = std::getenv("NABLA_NUM_THREADS");
    if (text && *text) {
        const char* const end = text + std::strlen(text);
        int count = 0;
        if (std::from_chars(text, end, count).ptr != end || count < 1)
            fail<Error>("NABLA_NUM_THREADS must be a positive integer, not \"", text, "\"");
        return count;
    }
    return usable_cores();
}

template <class>
void set_thread_count(int count) {
    chosen_thread_count = std::clamp(count, 1, max_threads);
}

template <class>
int thread_count() {
    // Another thread may choose a count meanwhile, and the default must not replace that.
    if (int none = 0; chosen_thread_count == none)
        chosen_thread_count.compare_exchange_strong(none, std::clamp(default_thread_count(), 1, max_threads));
    return chosen_thread_count;
}

template <class>
bool run_on_pool(const Job& job) {
#ifdef NABLA_FORK
    // A child has none of the threads, so it abandons the pool and starts its own.
    [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] {
        pool = nullptr;
        pool_busy = false;
    });
#endif
    if (pool_busy.exchange(true)) return false;
    if (!pool) start_pool();
    const bool ran = pool != nullptr;
    if (ran) pool->run(job);
    pool_busy = false;
    return ran;
}

template <class>
void stop_pool() {
    wait_until([] { return !pool_busy.exchange(true); });
    delete std::exchange(pool, nullptr);
    pool_busy = false;
}

#endif

NABLA_COMPILED_ONCE(int thread_count());
NABLA_COMPILED_ONCE(void set_thread_count(int));
NABLA_COMPILED_ONCE(bool run_on_pool(const Job&));
NABLA_COMPILED_ONCE(void stop_pool());

#endif

} // namespace nabla::detail
