#include "refusal.hpp"

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <new>

namespace {

std::atomic<bool> is_refusing{false};

void* or_throw(void* memory) { return memory ? memory : throw std::bad_alloc(); }

} // namespace

void soak::set_system_refuses(bool refuses) { is_refusing = refuses; }

void* operator new(std::size_t bytes, const std::nothrow_t&) noexcept {
    return is_refusing ? nullptr : std::malloc(bytes);
}
void* operator new(std::size_t bytes, std::align_val_t alignment, const std::nothrow_t&) noexcept {
    return is_refusing ? nullptr : std::aligned_alloc(static_cast<std::size_t>(alignment), bytes);
}
void* operator new(std::size_t bytes) { return or_throw(operator new(bytes, std::nothrow)); }
void* operator new(std::size_t bytes, std::align_val_t alignment) {
    return or_throw(operator new(bytes, alignment, std::nothrow));
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::align_val_t) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t, std::align_val_t) noexcept { std::free(memory); }

extern "C" std::FILE* __real_fopen(const char* path, const char* mode);

extern "C" std::FILE* __wrap_fopen(const char* path, const char* mode) {
    if (!is_refusing) return __real_fopen(path, mode);
    errno = ENOMEM;
    return nullptr;
}
