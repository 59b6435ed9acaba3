// Starts a Cortex-M4, runs main and reports how much stack it took. Text and the exit status go to the debugger or
// emulator by Arm's semihosting calls.
#include "board.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdlib>

using Routine = void (*)();

extern "C" {
// From mps2.ld.
extern char data_in_flash[], data_begin[], data_end[], bss_begin[], bss_end[];
extern volatile std::uint32_t stack_begin[], stack_end[];
extern const Routine constructors_begin[], constructors_end[];

// C++ does not let us call main by its name.
int run_main() asm("main");
}

namespace {

enum class Request : std::uint32_t { WriteText = 0x04, Exit = 0x20 };

/// The host wants the request and its argument in r0 and r1, where a call puts them.
[[gnu::naked]] void ask_host(Request, const void*) { asm("bkpt 0xAB; bx lr"); }

[[noreturn]] void stop(int status) {
    constexpr std::uint32_t application_exit = 0x20026;
    const std::uint32_t reason[] = {application_exit, static_cast<std::uint32_t>(status)};
    for (;;) ask_host(Request::Exit, reason);
}

void enable_floating_point() {
    auto* const coprocessor_access = reinterpret_cast<volatile std::uint32_t*>(0xE000ED88);
    *coprocessor_access = *coprocessor_access | 0xFU << 20; // NOLINT(*FixedAddress*): a register of the processor
    asm volatile("dsb; isb" : : : "memory");
}

constexpr std::uint32_t paint = 0xC0DEFACE;

void paint_free_stack() {
    const std::uint32_t* in_use = nullptr;
    asm volatile("mov %0, sp" : "=r"(in_use));
    for (volatile std::uint32_t* word = stack_begin; word < in_use; ++word) *word = paint;
}

std::size_t bytes_of_stack_touched() {
    const volatile std::uint32_t* word = stack_begin;
    while (*word == paint) ++word;
    return reinterpret_cast<std::uintptr_t>(stack_end) - reinterpret_cast<std::uintptr_t>(word);
}

[[noreturn]] void fault() {
    board::print("the processor faulted");
    stop(EXIT_FAILURE);
}

} // namespace

void board::write(const char* text) { ask_host(Request::WriteText, text); }

void board::write(std::size_t number) {
    if (number >= 10) write(number / 10);
    const char digit[] = {static_cast<char>('0' + number % 10), '\0'};
    write(digit);
}

extern "C" {

[[noreturn]] void reset() {
    enable_floating_point();
    std::copy_n(data_in_flash, data_end - data_begin, data_begin);
    std::fill(bss_begin, bss_end, 0);
    paint_free_stack();
    std::for_each(constructors_begin, constructors_end, [](Routine construct) { construct(); });
    const int status = run_main();
    board::print("stack: ", bytes_of_stack_touched(), " bytes");
    stop(stack_begin[0] == paint ? status : EXIT_FAILURE);
}

// Newlib's own would raise a signal, and so link malloc.
void abort() { stop(EXIT_FAILURE); }

// Firmware never destroys its static objects, so it need not list them.
void* __dso_handle;
int __aeabi_atexit(void*, void (*)(void*), void*) { return 0; }
}

// After the stack's address, which mps2.ld puts first. Every fault ends up as a hard fault, the third of these.
[[gnu::used, gnu::section(".vectors")]] static const Routine vectors[] = {reset, fault, fault};
