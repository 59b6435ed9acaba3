// Asks an x86-64 processor which vectors it has. `__builtin_cpu_supports` would link in 4.5 KB to do the same.
#pragma once

#include "isa.hpp"

#ifdef NABLA_DISPATCH_WIDE
namespace nabla::detail::NABLA_ISA {

/// The bits of the CPU's widest vector that we use, or 0 until someone asks. It is smaller than a static with a guard.
inline int known_vector_bits = 0;

struct CpuidLeaf {
    unsigned eax, ebx, ecx, edx;
};

NABLA_INLINE CpuidLeaf read_cpuid(unsigned number) {
    CpuidLeaf leaf;
    __asm__ volatile("cpuid" : "=a"(leaf.eax), "=b"(leaf.ebx), "=c"(leaf.ecx), "=d"(leaf.edx) : "a"(number), "c"(0));
    return leaf;
}

/// An instruction set is usable if the processor has it, and the operating system saves its registers when it switches
/// threads (Intel 64 and IA-32 Architectures Software Developer's Manual, volume 1, chapters 14 and 15).
NABLA_COLD inline int find_vector_bits() {
    constexpr unsigned fma_xgetbv_avx_f16c = 1U << 12 | 1U << 27 | 1U << 28 | 1U << 29, avx2 = 1U << 5,
                       avx512f = 1U << 16;
    constexpr unsigned avx_registers = 0x06, avx512_registers = 0xe6;
    int bits = 128;
    if (read_cpuid(0).eax >= 7 && (read_cpuid(1).ecx & fma_xgetbv_avx_f16c) == fma_xgetbv_avx_f16c) {
        const unsigned features = read_cpuid(7).ebx;
        unsigned saved = 0;
        __asm__ volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
        if ((features & avx2) != 0 && (saved & avx_registers) == avx_registers)
            bits = (features & avx512f) != 0 && (saved & avx512_registers) == avx512_registers ? 512 : 256;
    }
    __atomic_store_n(&known_vector_bits, bits, __ATOMIC_RELAXED);
    return bits;
}

NABLA_INLINE int cpu_vector_bits() {
    const int bits = __atomic_load_n(&known_vector_bits, __ATOMIC_RELAXED);
    return bits != 0 ? bits : find_vector_bits();
}

} // namespace nabla::detail::NABLA_ISA
#endif
