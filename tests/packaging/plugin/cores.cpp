// The default number of threads when the main thread is pinned before the library is initialized. With PLUGIN, a
// plug-in. With HOST, a program that pins itself and then loads it. Otherwise a program, which OpenMP may pin.
#ifdef HOST

#include <cstdio>
#include <dlfcn.h>
#include <future>
#include <sched.h>

int main(int, char** argv) {
    std::promise<void> is_pinned;
    std::future<void*> plugin = std::async(std::launch::async, [&] {
        is_pinned.get_future().wait();
        return dlopen(argv[1], RTLD_NOW);
    });
    cpu_set_t one{};
    CPU_SET(static_cast<std::size_t>(sched_getcpu()), &one);
    sched_setaffinity(0, sizeof one, &one);
    is_pinned.set_value();
    std::printf("%d\n", reinterpret_cast<int (*)()>(dlsym(plugin.get(), "threads"))());
}

#else

#include "nablatensor.hpp"

extern "C" int threads() { return nabla::num_threads(); }

#ifndef PLUGIN
int main() { std::printf("%d\n", threads()); }
#endif

#endif
