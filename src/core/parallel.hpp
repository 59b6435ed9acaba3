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
    Team(Index tasks, Index work_of_each)
        : tasks_(tasks), size_(has_workers && tasks > 1 ? workers_for(tasks, work_of_each) : 1) {}

    /// Under an arena it is 1, since an arena belongs to one thread.
    static int most_workers() {
        if constexpr (has_workers) return current_arena ? 1 : thread_count();
        else return 1;
    }

    int size() const { return size_; }

    /// Calls `function(task, worker)` once for every task.
    NABLA_NOINLINE void run(Callback<Index, int> function) const {
        if (size_ > 1 && run_on_pool({function, tasks_, size_})) return;
        for (Index task = 0; task < tasks_; ++task) function(task, 0);
    }

private:
    NABLA_NOINLINE static int workers_for(Index tasks, Index work_of_each) {
        if (work_of_each < divide_up(2 * work_per_task, tasks)) return 1;
        return static_cast<int>(std::min<Index>(tasks, most_workers()));
    }

    Index tasks_;
    int size_;
};

/// What one pass over memory touched last is still in the cache, so a lone thread starts the next pass at that end.
inline NABLA_THREAD_LOCAL bool last_pass_went_back = false;

/// Cuts 0 to `count` into ranges that are each worth a task, and shares them out.
NABLA_NOINLINE inline void run_ranges(Index count, Index work_of_each, Callback<Index, Index> function) {
    const Index length = divide_up(work_per_task, std::max<Index>(work_of_each, 1));
    const Index tasks = divide_up(count, length);
    const Team team(tasks, work_per_task);
    last_pass_went_back = !last_pass_went_back && team.size() == 1;
    team.run([&, last = last_pass_went_back ? tasks - 1 : 0](Index task, int) {
        const Index begin = std::abs(last - task) * length;
        function(begin, std::min(count, begin + length));
    });
}

/// Small work is done at once, without the divisions of `run_ranges`.
NABLA_NOINLINE inline void run_ranges_if_large(Index count, Index work_of_each, Callback<Index, Index> function) {
    if (count > work_per_task || work_of_each > work_per_task || count * work_of_each >= 2 * work_per_task)
        run_ranges(count, work_of_each, function);
    else if (count > 0) function(0, count);
}

/// Calls `function(begin, end)` on ranges that cover 0 to `count`.
template <class Function>
void parallel_ranges(Index count, [[maybe_unused]] Index work_of_each, const Function& function) {
    if constexpr (has_workers) run_ranges_if_large(count, work_of_each, function);
    else if (count > 0) function(Index{0}, count);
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
