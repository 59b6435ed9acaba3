// Tidies up after a shared library that is unloaded without `shutdown()`: its workers would run code that is gone.
#pragma once

#include "pool.hpp"
#include "thread_heaps.hpp"

// Executables need none of this, and on Windows a library that joins threads while it is unloaded deadlocks.
#if defined(__ELF__) && defined(__PIC__) && !defined(__PIE__) && !defined(NABLA_NO_HEAP)
namespace nabla::detail {

/// The priority puts it after the destructors of static objects, which may still compute. It also runs at `exit`, which
/// may come in the middle of a job, so it does not wait for the pool.
__attribute__((destructor(101))) static void tidy_up_on_unloading() {
#ifdef NABLA_DEFINES_THREADS
    if (!pool_busy.exchange(true)) {
        delete std::exchange(pool, nullptr);
        pool_busy = false;
    }
#endif
    release_cached_of_all_heaps();
}

} // namespace nabla::detail
#endif
