// Which cores the workers run on, and how many of them the process can keep busy.
#pragma once

#include "sync.hpp"

#if defined(__linux__) && !defined(NABLA_NO_THREADS)
#include <cstdio>
#include <sched.h>
#if defined(CPU_COUNT) && !defined(NABLA_NO_HEAP)
#define NABLA_LINUX_CORES
#if defined(_OPENMP) && !defined(__clang__)
#include <omp.h>
#define NABLA_GNU_OPENMP
#endif
#endif
#endif

#ifndef NABLA_NO_THREADS
namespace nabla::detail {

#ifdef NABLA_LINUX_CORES

/// The CPU time that the control groups of a process allow it, as `docker run --cpus` sets. Versions 1 and 2 are
/// described in the kernel's Documentation/scheduler/sched-bwc.rst and admin-guide/cgroup-v2.rst.
class CpuQuota {
public:
    static constexpr int unlimited = std::numeric_limits<int>::max();

    /// In whole cores, and at least 1. `list` is a file like /proc/self/cgroup, and `mounts` a folder like
    /// /sys/fs/cgroup.
    NABLA_COLD static int in_cores(std::string_view list, std::string_view mounts) {
        char buffer[4096];
        int cores = unlimited;
        for (std::string_view lines = read_file({list}, buffer); !lines.empty();) {
            std::string_view line = cut_at('\n', lines); // "4:cpu,cpuacct:/a/b" in version 1, and "0::/a/b" in 2
            cut_at(':', line);
            const std::string_view controllers = cut_at(':', line);
            if (controllers.empty()) cores = std::min(cores, of_group_and_parents(mounts, "", line));
            for (std::string_view rest = controllers; !rest.empty();)
                if (cut_at(',', rest) == "cpu") // either name may be a link to the other, or be missing
                    for (const std::string_view name : {controllers, std::string_view("cpu")})
                        cores = std::min(cores, of_group_and_parents(mounts, name, line));
        }
        return cores;
    }

private:
    using PathParts = std::initializer_list<std::string_view>;

    static int of_group_and_parents(std::string_view mounts, std::string_view name, std::string_view group) {
        // A container may be told the path of its group on the host, though only the end of that path is mounted.
        while (!group.empty() && !exists({mounts, "/", name, group}))
            group.remove_prefix(std::min(group.find('/', 1), group.size()));
        for (int cores = unlimited;;) {
            char first[64], second[64];
            std::string_view period = read_file({mounts, "/", name, group, "/cpu.max"}, first);
            std::string_view quota = cut_at(' ', period);
            if (quota.empty()) {
                quota = read_file({mounts, "/", name, group, "/cpu.cfs_quota_us"}, first);
                period = read_file({mounts, "/", name, group, "/cpu.cfs_period_us"}, second);
            }
            if (number_in(quota) > 0 && number_in(period) > 0) // no limit is written "max" or "-1"
                cores = static_cast<int>(std::clamp<Index>(number_in(quota) / number_in(period), 1, cores));
            const std::size_t slash = group.rfind('/');
            if (slash == std::string_view::npos) return cores;
            group.remove_suffix(group.size() - slash);
        }
    }

    /// Gives the text before the separator, and leaves in `text` what follows it.
    static std::string_view cut_at(char separator, std::string_view& text) {
        const std::size_t length = std::min(text.find(separator), text.size());
        const std::string_view start = text.substr(0, length);
        text.remove_prefix(std::min(length + 1, text.size()));
        return start;
    }

    NABLA_COLD static Index number_in(std::string_view text) {
        Index number = 0;
        std::from_chars(text.data(), text.data() + text.size(), number);
        return number;
    }

    NABLA_COLD static std::FILE* open_file(PathParts parts) {
        char path[1024] = {};
        std::size_t length = 0;
        for (const std::string_view part : parts) {
            if (length + part.size() >= sizeof path) return nullptr;
            length += part.copy(path + length, part.size());
        }
        return std::fopen(path, "re");
    }

    static bool exists(PathParts path) {
        std::FILE* const file = open_file(path);
        return file && std::fclose(file) == 0;
    }

    /// Empty if it cannot be read.
    template <std::size_t Capacity>
    static std::string_view read_file(PathParts path, char (&buffer)[Capacity]) {
        std::FILE* const file = open_file(path);
        if (!file) return "";
        const std::size_t length = std::fread(buffer, 1, Capacity, file);
        std::fclose(file);
        return {buffer, length};
    }
};

#endif

#ifdef NABLA_DEFINES_THREADS
#ifdef NABLA_LINUX_CORES

/// This is `getpid`. Its header, <unistd.h>, would take names such as `read` and `link` from every program.
pid_t process_id() noexcept __asm__("getpid");

/// Linux keeps a set of cores for each thread, and none for the process. So those of the main thread and of the one
/// that loads the library are noted at once, before they can pin themselves. A set that the system does not tell is
/// empty.
inline cpu_set_t main_cores_at_start, loader_cores;
inline const int noted_main = sched_getaffinity(process_id(), sizeof(cpu_set_t), &main_cores_at_start);
inline const int noted_loader = sched_getaffinity(0, sizeof(cpu_set_t), &loader_cores);

/// Those, and the present ones of the main and the calling thread. Other threads do not count, since a
/// library may have moved its own outside of what `taskset` allowed.
NABLA_COLD inline cpu_set_t process_cores() {
    cpu_set_t cores{};
    CPU_OR(&cores, &main_cores_at_start, &loader_cores);
    for (const pid_t thread : {process_id(), 0})
        if (cpu_set_t own{}; sched_getaffinity(thread, sizeof own, &own) == 0) CPU_OR(&cores, &cores, &own);
#ifdef NABLA_GNU_OPENMP
    // With OMP_PROC_BIND it pins the main thread before we can look. Its places lie within the cores that it found.
    for (int place = 0; place < omp_get_num_places(); ++place) {
        int numbers[CPU_SETSIZE];
        const int count = omp_get_place_num_procs(place);
        if (count > CPU_SETSIZE) continue;
        omp_get_place_proc_ids(place, numbers);
        for (int i = 0; i < count; ++i) CPU_SET(static_cast<std::size_t>(numbers[i]), &cores);
    }
#endif
    return cores;
}

#endif

/// How many threads the process can run at full speed, even if the caller is pinned; 0 if that is not known.
inline int usable_cores() {
#ifdef NABLA_LINUX_CORES
    const cpu_set_t cores = process_cores();
    const int count = CPU_COUNT(&cores) > 0 ? CPU_COUNT(&cores) : static_cast<int>(std::thread::hardware_concurrency());
    return std::min(count, CpuQuota::in_cores("/proc/self/cgroup", "/sys/fs/cgroup"));
#else
    return static_cast<int>(std::thread::hardware_concurrency());
#endif
}

/// A new thread inherits the cores and the real-time priority of the thread that starts it, but a worker serves the
/// whole process. It cannot see to this itself, since it might never get to run on a real-time thread's core.
inline void reset_scheduling([[maybe_unused]] std::thread& worker) {
#if defined(NABLA_FORK) && !defined(__EMSCRIPTEN__)
    int policy = SCHED_OTHER;
    sched_param priority{};
    pthread_getschedparam(worker.native_handle(), &policy, &priority);
#ifdef __linux__
    policy = sched_getscheduler(0); // the C library's record misses a change that was made from outside
#endif
    if (policy == SCHED_FIFO || policy == SCHED_RR) {
        priority.sched_priority = (sched_get_priority_min(SCHED_OTHER) + sched_get_priority_max(SCHED_OTHER)) / 2;
        pthread_setschedparam(worker.native_handle(), SCHED_OTHER, &priority);
    }
#endif
#ifdef NABLA_LINUX_CORES
    const cpu_set_t cores = process_cores();
#ifdef __ANDROID__
    sched_setaffinity(pthread_gettid_np(worker.native_handle()), sizeof cores, &cores);
#else
    pthread_setaffinity_np(worker.native_handle(), sizeof cores, &cores);
#endif
#endif
}

#endif

} // namespace nabla::detail
#endif
