// How kernels share out work. A sum is cut by size and never by the number of threads, and no result depends on
// which thread ran a task, so threads never change an answer.
#pragma once

#include "arena.hpp"
#include "pool.hpp"

namespace nabla {
namespace detail {

/// Work is counted in elements that a simple vector loop passes over. Less than this is not worth a second thread.
inline constexpr Index work_per_task = 1 << 15;

/// The pool needs threads and a heap.
#if defined(NABLA_NO_THREADS) || defined(NABLA_NO_HEAP)
inline constexpr bool has_workers = false;
#else
inline constexpr bool has_workers = true;
#endif

/// A set of tasks and the workers that will run them. Tasks neither allocate nor fail: the caller sets aside
/// scratch memory for `size()` workers beforehand.
class Team {
public:
    Team(Index tasks, Index work_of_each) : tasks_(tasks) {
        if (tasks > 1 && work_of_each >= divide_up(2 * work_per_task, tasks))
            size_ = static_cast<int>(std::min<Index>(tasks, most_workers()));
    }

    /// An arena belongs to one thread.
    static int most_workers() {
        if constexpr (has_workers) return current_arena ? 1 : thread_count();
        else return 1;
    }

    int size() const { return size_; }

    /// Calls `function(task, worker)` once for every task.
    template <class Function>
    void run(const Function& function) const {
        run_job({[](const void* context, Index task, int worker) {
                     (*static_cast<const Function*>(context))(task, worker);
                 },
                 &function, tasks_, size_});
    }

private:
    NABLA_NOINLINE static void run_job(const Job& job) {
        if (job.workers > 1 && run_on_pool(job)) return;
        for (Index task = 0; task < job.tasks; ++task) job.run(job.context, task, 0);
    }

    Index tasks_;
    int size_ = 1;
};

/// Calls `function(begin, end)` on ranges that cover 0 to `count`.
template <class Function>
void parallel_ranges(Index count, Index work_of_each, const Function& function) {
    // Small work is spared the divisions.
    if (!has_workers ||
        (count <= work_per_task && work_of_each <= work_per_task && count * work_of_each < 2 * work_per_task)) {
        if (count > 0) function(Index{0}, count);
        return;
    }
    const Index length = divide_up(work_per_task, std::max<Index>(work_of_each, 1));
    Team(divide_up(count, length), work_per_task).run([&](Index task, int) {
        function(task * length, std::min(count, (task + 1) * length));
    });
}

} // namespace detail

/// The most threads that one operation uses, the caller's included; above 256 counts as 256. The default is the
/// variable NABLA_NUM_THREADS, or else the number of cores that this process may use, within its CPU quota.
inline void set_num_threads(int count) {
    if (count < 1) detail::fail<Error>("set_num_threads: the count must be positive, not ", count);
    detail::set_thread_count(count);
}

[[nodiscard]] inline int num_threads() { return detail::thread_count(); }

} // namespace nabla
