// flags: -O0 -DNABLA_NO_SIMD
// Threads do not wait for each other's memory, nobody spins for long, and workers get the cores of the process. It is a
// program of its own because it pins, stops and counts threads.
#include "nablatensor.hpp"

#if defined(__linux__) && !defined(NABLA_NO_THREADS)

#include <csignal>
#include <filesystem>
#include <fstream>
#include <future>
#include <sys/syscall.h>
#include <unistd.h>

extern "C" [[gnu::weak]] void __asan_init();

#define EXPECT(...) expect(__VA_ARGS__, __LINE__)

using namespace nabla;
namespace fs = std::filesystem;

namespace {

thread_local long system_allocations = 0, system_frees = 0;
std::atomic<int> failures{0};

void expect(bool holds, int line) {
    if (holds) return;
    ++failures;
    std::printf("real_time.cpp:%d: failed\n", line);
}

template <class Condition>
void await(const Condition& condition) {
    while (!condition()) usleep(100);
}

pid_t thread_id() { return static_cast<pid_t>(syscall(SYS_gettid)); }

bool is_asleep(pid_t thread) {
    std::string line;
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), line);
    return line.find(") S ") != std::string::npos;
}

cpu_set_t cores_of(pid_t thread) {
    cpu_set_t cores{};
    sched_getaffinity(thread, sizeof cores, &cores);
    return cores;
}

void pin_this_thread() {
    cpu_set_t one{};
    CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one);
    EXPECT(sched_setaffinity(0, sizeof one, &one) == 0);
}

/// It must come first, since the number of threads is chosen once.
void check_workers_of_pinned_thread() {
    const cpu_set_t all = cores_of(0);
    const int quota = detail::CpuQuota::in_cores("/proc/self/cgroup", "/sys/fs/cgroup");
    unsetenv("NABLA_NUM_THREADS");
    pin_this_thread();
    std::thread([&] {
        const sched_param priority{1};
        if (pthread_setschedparam(pthread_self(), SCHED_FIFO, &priority) != 0)
            std::puts("real_time.cpp: SCHED_FIFO is not permitted here, so an ordinary thread starts the workers");
        EXPECT(num_threads() == std::min({CPU_COUNT(&all), quota, 256}));
        set_num_threads(3);
        EXPECT((Tensor::ones({1 << 18}) + 1).at(-1) == 2);
        int workers = 0;
        for (const auto& task : fs::directory_iterator("/proc/self/task")) {
            const pid_t thread = std::stoi(task.path().filename());
            const cpu_set_t cores = cores_of(thread);
            if (thread == getpid() || thread == thread_id()) EXPECT(CPU_COUNT(&cores) == 1);
            else workers += CPU_EQUAL(&cores, &all) && sched_getscheduler(thread) != SCHED_FIFO;
        }
        EXPECT(workers == 2);
    }).join();
    EXPECT(sched_setaffinity(0, sizeof all, &all) == 0);
}

int quota_of(const char* list, std::initializer_list<std::pair<const char*, const char*>> files) {
    std::string name = fs::temp_directory_path() / "nabla-quota-XXXXXX";
    const fs::path root = mkdtemp(name.data());
    std::ofstream(root / "list") << list;
    for (const auto& [path, text] : files) {
        fs::create_directories((root / "fs" / path).parent_path());
        std::ofstream(root / "fs" / path) << text << '\n';
    }
    const int cores = detail::CpuQuota::in_cores((root / "list").native(), (root / "fs").native());
    fs::remove_all(root);
    return cores;
}

void check_quotas() {
    constexpr int none = detail::CpuQuota::unlimited;
    EXPECT(quota_of("0::/\n", {{"cpu.max", "400000 100000"}}) == 4);
    EXPECT(quota_of("0::/\n", {{"cpu.max", "125000 50000"}}) == 2);
    EXPECT(quota_of("0::/\n", {{"cpu.max", "20000 100000"}}) == 1);
    for (const char* const text : {"max 100000", "", "100000", "100000 0", "1e99 x", "17592186044415 1000"})
        EXPECT(quota_of("0::/\n", {{"cpu.max", text}}) == none);
    EXPECT(quota_of("", {}) == none);
    EXPECT(quota_of("0::/a/b:c\n", {{"a/b:c/cpu.max", "max 100000"}, {"a/cpu.max", "300000 100000"}}) == 3);
    EXPECT(quota_of("0::/a/b", {{"a/b/cpu.max", "200000 100000"}, {"a/cpu.max", "300000 100000"}}) == 2);
    EXPECT(quota_of("0::/a\n", {{"a/cpu.max", "max 100000"}, {"other/cpu.max", "100000 100000"}}) == none);

    const char* const docker = "5:cpuset:/x\n4:cpu,cpuacct:/docker/1f/job\n0::/\n";
    EXPECT(quota_of(docker, {{"cpu/cpu.cfs_quota_us", "600000"}, {"cpu/cpu.cfs_period_us", "100000"}}) == 6);
    EXPECT(quota_of(docker, {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "100000"}}) == none);
    EXPECT(quota_of(docker, {{"cpu,cpuacct/job/cpu.cfs_quota_us", "500000"},
                             {"cpu,cpuacct/job/cpu.cfs_period_us", "100000"}}) == 5);
}

/// Each holder goes on only when it sees the waiter asleep, which a thread that spins or yields never is.
void check_waiters_sleep() {
    const pid_t waiter = thread_id();
    std::atomic<bool> is_held{false};
    detail::SpinLock lock;
    std::thread holder([&] {
        const detail::Locked locked(lock);
        is_held = true;
        await([&] { return !is_held; });
        await([&] { return is_asleep(waiter); });
    });
    await([&] { return is_held.exchange(false); });
    lock.lock();
    holder.join();

    set_num_threads(2);
    std::atomic<bool> worker_has_begun{false}, caller_has_ended{false};
    detail::Team(2, detail::work_per_task).run([&](std::int64_t, int worker) {
        if (worker == 0) {
            await([&] { return worker_has_begun.load(); });
            caller_has_ended = true;
        } else if (!worker_has_begun.exchange(true)) {
            await([&] { return caller_has_ended && is_asleep(waiter); });
        }
    });
    set_num_threads(1);
}

std::atomic<bool> is_stopped{false};

void stay_stopped(int) {
    is_stopped = true;
    await([] { return !is_stopped; });
}

/// A thread is never stopped inside the system's allocator, whose locks are not the library's to avoid.
struct Unstoppable {
    sigset_t previous{};
    Unstoppable() {
        sigset_t stop{};
        sigaddset(&stop, SIGUSR1);
        pthread_sigmask(SIG_BLOCK, &stop, &previous);
    }
    ~Unstoppable() { pthread_sigmask(SIG_SETMASK, &previous, nullptr); }
};

/// A signal stops the other thread wherever it happens to be, as a real-time thread on its core would.
void check_stopped_thread_delays_nobody(bool empties_caches) {
    constexpr int rounds = 300;
    const auto callback = [] {
        for (const int size : {8, 20000}) EXPECT((Tensor::zeros({size}) + 1).at(-1) == 1);
    };
    std::vector<Tensor> gifts;
    std::atomic<bool> is_ready{false}, is_over{false};
    callback();
    std::signal(SIGUSR1, stay_stopped);
    std::thread other([&] {
        for (int i = 0; i < rounds; ++i) gifts.push_back(Tensor::zeros({i % 2 == 0 ? 8 : 10000}));
        for (is_ready = true; !is_over;) {
            const detail::Block small(100), large(100000);
            if (empties_caches) release_cached_memory();
        }
    });
    await([&] { return is_ready.load(); });
    const long allocations = system_allocations;
    for (Tensor& gift : gifts) {
        pthread_kill(other.native_handle(), SIGUSR1);
        await([] { return is_stopped.load(); });
        callback();
        gift.close();
        is_stopped = false;
        usleep(300);
    }
    EXPECT(empties_caches || system_allocations == allocations);
    is_over = true;
    other.join();
}

constexpr std::size_t mebibyte = 1 << 20;

std::vector<detail::Block> small_blocks(std::size_t total, std::size_t each) {
    std::vector<detail::Block> blocks(total / each);
    for (detail::Block& block : blocks) block = detail::Block(static_cast<std::int64_t>(each));
    return blocks;
}

/// Each size fills another part of the maker's cache. It must come while the peak is low, so that this is too much.
void check_only_maker_empties_its_cache() {
    for (std::size_t each = 16 << 10; each <= 32 << 10; each += 2 << 10) {
        std::vector<detail::Block> gifts = std::async(std::launch::async, small_blocks, 8 * mebibyte, each).get();
        const long frees = system_frees;
        gifts.clear();
        EXPECT(system_frees == frees && memory_stats().cached < 32 * mebibyte);
    }
}

/// Six threads, all alive, take two turns each. `turn` needs 20 MiB for a moment, and gives a block that is kept.
void check_caches_do_not_pile_up(detail::Block (*turn)()) {
    constexpr std::size_t count = 6;
    release_cached_memory();
    std::atomic<std::size_t> turns{0};
    std::vector<std::thread> threads;
    for (std::size_t i = 0; i < count; ++i)
        threads.emplace_back([&, i] {
            detail::Block kept;
            for (const std::size_t own : {i, count + i}) {
                await([&] { return turns == own; });
                kept = turn();
                EXPECT(memory_stats().cached <= 3 * memory_stats().peak && memory_stats().peak < 24 * mebibyte);
                ++turns;
            }
            await([&] { return turns == 2 * count; });
        });
    for (std::thread& thread : threads) thread.join();
}

void check_memory_of_threads() {
    const auto mebibytes = [](std::size_t count) { return detail::Block(static_cast<std::int64_t>(count), mebibyte); };
    const auto on_new_thread = [](auto task) { return std::async(std::launch::async, task).get(); };
    release_cached_memory();
    EXPECT(memory_stats().live == 0 && memory_stats().cached == 0);

    // A new thread finds the cache of one that has ended, and the block that was freed for it meanwhile.
    for (int round = 0; round < 100; ++round) {
        const detail::Block block = on_new_thread([&] {
            detail::Block made = mebibytes(20);
            EXPECT(round == 0 || system_allocations == 0);
            return made;
        });
        EXPECT(memory_stats().live / mebibyte == 20);
    }
    EXPECT(memory_stats().live == 0 && memory_stats().cached / mebibyte == 20);

    // That cache does not stay beside the memory of another thread, and the two do not add up in the peak.
    mebibytes(40);
    EXPECT(memory_stats().cached / mebibyte == 40 && memory_stats().peak / mebibyte == 40);

    // More threads than a group has heaps, all alive, take turns at needing much memory.
    std::promise<void> end;
    std::vector<std::thread> threads;
    std::atomic<std::size_t> finished{0};
    for (const std::shared_future<void> ended = end.get_future(); threads.size() < 80;) {
        threads.emplace_back([&, ended] {
            mebibytes(40);
            ++finished;
            ended.wait();
        });
        await([&] { return finished == threads.size(); });
        EXPECT(memory_stats().cached / mebibyte <= 120);
    }
    release_cached_memory();
    EXPECT(memory_stats().live == 0 && memory_stats().cached == 0);
    end.set_value();
    for (std::thread& thread : threads) thread.join();
}

std::size_t resident_bytes() {
    std::ifstream totals("/proc/self/smaps_rollup");
    std::size_t kibibytes = 0;
    for (std::string word; totals >> word;)
        if (word == "Anonymous:") totals >> kibibytes;
    return 1024 * kibibytes;
}

/// Freed memory serves blocks of other sizes, and what no block has reached is not resident.
void check_little_is_wasted() {
    constexpr std::int64_t quarter_mebibyte = 1 << 16; // in F32
    std::vector<Tensor> kept(49);
    for (Tensor& x : kept) x = Tensor::ones({quarter_mebibyte});
    kept.assign(kept.size(), Tensor());
    release_cached_memory();

    // AddressSanitizer takes memory of its own, and so does a kernel that gives large pages unasked.
    std::string large_pages;
    std::getline(std::ifstream("/sys/kernel/mm/transparent_hugepage/enabled"), large_pages);
    const bool is_exact = !__asan_init && large_pages.find("[always]") == std::string::npos;
    const std::size_t before = resident_bytes();
    for (std::size_t i = 0; i < kept.size(); ++i) {
        kept[i] = Tensor::ones({quarter_mebibyte});
        EXPECT(!is_exact || resident_bytes() < before + memory_stats().live + (256 << 10));
    }
    Tensor whole = Tensor::ones({4 * quarter_mebibyte});
    const Tensor behind = Tensor::ones({quarter_mebibyte});
    const std::size_t held = memory_stats().live + memory_stats().cached;
    whole.close();
    const Tensor parts[] = {Tensor::ones({2 * quarter_mebibyte}), Tensor::ones({quarter_mebibyte}),
                            Tensor::ones({quarter_mebibyte})};
    EXPECT(memory_stats().live + memory_stats().cached == held);
}

/// Frees this many blocks.
void work_on_little(std::size_t frees) {
    while (frees-- > 0) static_cast<void>(detail::Block(100));
}

/// `pieces` tensors take 64 MiB together. A small one that is made after them stays, as the result of such work would.
void check_dropped_memory_goes_back(std::int64_t pieces) {
    const auto resident = [] {
        std::size_t pages = 0;
        std::ifstream("/proc/self/statm") >> pages >> pages;
        return pages * static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
    };
    release_cached_memory();
    const std::size_t before = resident();
    std::vector<Tensor> dropped(static_cast<std::size_t>(pieces));
    for (Tensor& x : dropped) x = Tensor::zeros({(16 << 20) / pieces});
    const Tensor kept = Tensor::ones({4000});
    dropped.clear();
    work_on_little(5'000);
    EXPECT(memory_stats().cached >= 64 * mebibyte);
    work_on_little(5'100 + 4 * static_cast<std::size_t>(pieces));
    EXPECT(memory_stats().cached < mebibyte);
#ifdef __GLIBC__
    EXPECT(__asan_init || resident() < before + 16 * mebibyte);
#else
    static_cast<void>(before);
#endif
}

/// After `warm_ups`, the step asks the system for nothing, and all of its memory stays in the cache.
template <class Step>
void check_loop_keeps_its_cache(int warm_ups, int repeats, const Step& step) {
    release_cached_memory();
    for (int i = 0; i < warm_ups; ++i) step();
    const auto state = [] { return std::tuple(system_allocations, system_frees, memory_stats().cached); };
    const auto warm = state();
    EXPECT(memory_stats().cached > 16 * mebibyte);
    for (int i = 0; i < repeats; ++i) {
        step();
        EXPECT(state() == warm);
    }
}

void check_loops_keep_their_caches() {
    if (sizeof(void*) == 8) check_loop_keeps_its_cache(1, 2, [] { const detail::Block untouched(1100, mebibyte); });

    // The waits are 10,000, 40,000 and 160,000 frees.
    check_loop_keeps_its_cache(3, 4, [] {
        static_cast<void>(detail::Block(20, mebibyte));
        work_on_little(50'000);
    });

    // The owner sees its cache only when it is full again.
    check_loop_keeps_its_cache(1, 30, [] {
        std::thread([gift = detail::Block(20, mebibyte)]() mutable { gift = {}; }).join();
        work_on_little(1'000);
    });

    const Var w = Var::ones({4});
    check_loop_keeps_its_cache(2, 2, [&] {
        Var y = w;
        for (int i = 0; i < 40'000; ++i) y = y * w;
        y.sum().backward();
    });
}

} // namespace

void* operator new(std::size_t bytes, std::align_val_t alignment, const std::nothrow_t&) noexcept {
    const Unstoppable unstoppable;
    ++system_allocations;
    void* block = nullptr;
    return posix_memalign(&block, static_cast<std::size_t>(alignment), bytes) == 0 ? block : nullptr;
}
void operator delete(void* block, std::align_val_t) noexcept {
    const Unstoppable unstoppable;
    ++system_frees;
    std::free(block);
}
void operator delete(void* block, std::size_t, std::align_val_t alignment) noexcept {
    operator delete(block, alignment);
}

int main() {
    alarm(300); // turns a wait without end into a failure
    check_workers_of_pinned_thread();
    check_quotas();
    check_waiters_sleep();
    check_stopped_thread_delays_nobody(false);
    check_stopped_thread_delays_nobody(true);
    check_only_maker_empties_its_cache();
    check_caches_do_not_pile_up([] { return std::move(small_blocks(20 * mebibyte, 32000)[0]); });
    check_caches_do_not_pile_up([] {
        const detail::Block large(20, mebibyte);
        return detail::Block(40000); // keeps the slab from going back to the system
    });
    check_memory_of_threads();
    check_little_is_wasted();
    for (const std::int64_t pieces : {2, 4096}) check_dropped_memory_goes_back(pieces);
    check_loops_keep_their_caches();
    return failures == 0 ? 0 : 1;
}

#else
int main() { return 0; }
#endif
