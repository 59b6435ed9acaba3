// Loads, uses and unloads a plug-in many times, with and without its shutdown(), and watches threads and memory.
//
//     host PLUGIN unmapped|stays
#ifdef HOST_USES_LIBRARY
#include "nablatensor.hpp"
#endif

#include <cstdio>
#include <cstdlib>
#include <dlfcn.h>
#include <fstream>
#include <future>
#include <malloc.h>
#include <string>
#include <sys/wait.h>
#include <thread>
#include <unistd.h>

namespace {

constexpr int count = 1 << 16; // enough for threads and for a slab

void require(bool holds, const char* what) {
    if (holds) return;
    std::fprintf(stderr, "host: expected that %s\n", what);
    std::abort();
}

template <class Function>
Function* find(void* plugin, const char* name) {
    return reinterpret_cast<Function*>(dlsym(plugin, name));
}

int threads() {
    std::ifstream status("/proc/self/status");
    std::string word;
    while (status >> word && word != "Threads:") {
    }
    status >> word;
    return std::stoi(word);
}

/// The kernel counts a thread for a moment after it has been joined.
bool is_alone() {
    for (int tries = 0; tries < 5000 && threads() > 1; ++tries) usleep(1000);
    return threads() == 1;
}

std::size_t allocated() { return mallinfo2().uordblks + mallinfo2().hblkhd; }

#ifdef HOST_USES_LIBRARY
/// Each side frees what the other has made, and the gradient passes through rules of both.
void exchange_tensors(void* plugin) {
    using namespace nabla;
    set_num_threads(2);
    for (const int size : {4, count}) {
        const Var x = Var::leaf(Tensor::full({size}, 2.0));
        Var y = x.square();
        find<void(Var*)>(plugin, "square_in_place")(&y);
        y.sum().backward();
        require(x.grad().sum().item() == 32.0 * size, "the derivative of x^4 at 2 is 32");
    }
    require(memory_stats().live == 0, "the host counts no live block");
    require(find<std::size_t()>(plugin, "live_bytes")() == 0, "the plug-in counts no live block");
    shutdown();
}
#else
void exchange_tensors(void*) {}
#endif

void use_once(const char* path, bool is_unmapped, bool shuts_down) {
    void* const plugin = dlopen(path, RTLD_NOW);
    require(plugin != nullptr, "the plug-in loads");
    exchange_tensors(plugin);
    require(find<double(int)>(plugin, "compute")(count) == 6.0 * count, "the derivative of x^2 at 3 is 6");
    require(threads() > 1, "the plug-in has started workers");

    // This thread has a heap in the plug-in, and ends only when the plug-in's code is gone.
    std::promise<void> has_computed, is_closed;
    std::thread survivor([&] {
        require(find<double(int)>(plugin, "compute")(count) == 6.0 * count, "another thread gets the same");
        has_computed.set_value();
        is_closed.get_future().wait();
    });
    has_computed.get_future().wait();
    if (shuts_down) find<void()>(plugin, "stop")();
    dlclose(plugin);

    void* const still_there = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    if (still_there) dlclose(still_there);
    is_closed.set_value();
    survivor.join();
    require(!still_there == is_unmapped, is_unmapped ? "the plug-in is unmapped" : "the plug-in stays mapped");
    if (!shuts_down && !is_unmapped) return;
    require(is_alone(), "no worker is left");
    require(allocated() < 1 << 20, "no slab is left");
}

} // namespace

int main(int argc, char** argv) {
    require(argc == 3, "there are two arguments");
    const bool is_unmapped = std::string(argv[2]) == "unmapped";
    for (const bool shuts_down : {true, false}) {
        // The loader keeps a little from the first rounds. After those, one leaked block in each round would show.
        constexpr std::size_t rounds = 20, smallest_block = 32;
        for (std::size_t round = 0; round < 3; ++round) use_once(argv[1], is_unmapped, shuts_down);
        const std::size_t settled = allocated();
        for (std::size_t round = 0; round < rounds; ++round) use_once(argv[1], is_unmapped, shuts_down);
        require(allocated() < settled + rounds * smallest_block, "memory does not grow");
    }

    if (fork() == 0) _exit(0);
    int status = 1;
    require(wait(&status) > 0 && status == 0, "no handler of fork is left behind");
    return 0;
}
