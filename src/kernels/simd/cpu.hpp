// Asks the processor which vectors it has. On x86-64, `__builtin_cpu_supports` would link in 4.5 KB to do the same.
#pragma once

#include "isa.hpp"

#ifdef NABLA_ASKS_CPU
namespace nabla::detail::NABLA_ISA {

#ifdef __x86_64__

/// The bits of the CPU's widest vector that we use, or 0 until someone asks. It is smaller than a static with a guard.
inline int known_vector_bits = 0;

struct CpuidLeaf {
    unsigned eax, ebx, ecx, edx;
};

NABLA_INLINE CpuidLeaf read_cpuid(unsigned number, unsigned part = 0) {
    CpuidLeaf leaf;
    __asm__ volatile("cpuid" : "=a"(leaf.eax), "=b"(leaf.ebx), "=c"(leaf.ecx), "=d"(leaf.edx) : "a"(number), "c"(part));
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

/// The sum of the widths in bits that have a dot product of bytes: 256 for AVX-VNNI, and 512 for AVX-512 VNNI. It is
/// only asked of a processor with AVX2.
NABLA_LAZY NABLA_COLD int find_byte_dots() {
    constexpr unsigned avx512_vnni = 1U << 11, avx_vnni = 1U << 4;
    const CpuidLeaf features = read_cpuid(7);
    const bool has_narrow = features.eax >= 1 && (read_cpuid(7, 1).eax & avx_vnni) != 0;
    return (has_narrow ? 256 : 0) + ((features.ecx & avx512_vnni) != 0 ? 512 : 0);
}

#else

/// This is `getauxval`. Its header would bring in all the macros of <elf.h>.
unsigned long read_auxiliary_vector(unsigned long entry) noexcept __asm__("getauxval");

/// The numbers are in Linux's Documentation/arch/arm64/elf_hwcaps.rst and its <asm/hwcap.h>.
NABLA_LAZY NABLA_COLD int find_byte_dots() {
    constexpr unsigned long capabilities = 16, dot_product = 1UL << 20;
    return (read_auxiliary_vector(capabilities) & dot_product) != 0 ? 128 : 0;
}

#endif

/// It is -1 until someone asks.
inline int known_byte_dots = -1;

NABLA_LAZY NABLA_INLINE bool cpu_has_byte_dot(int vector_bits) {
    int widths = __atomic_load_n(&known_byte_dots, __ATOMIC_RELAXED);
    if (widths < 0) {
        widths = find_byte_dots();
        __atomic_store_n(&known_byte_dots, widths, __ATOMIC_RELAXED);
    }
    return (widths & vector_bits) != 0;
}

} // namespace nabla::detail::NABLA_ISA
#endif
