// Keeps our code from crossing between files that were compiled with different flags.
//
// Of each inline function the linker keeps one copy, which may hold instructions that only its own file may use. So in
// a file with flags beyond the plain ones, the name of every function gets a tag that spells them out. Types and global
// variables keep their names, and are shared. tools/amalgamate_tags.awk writes the marks below into the one header.
//
// Five things follow for the rest of the source, and tests/packaging/mixed_flags.sh checks them:
//   - A static local variable exists once for each set of flags. State that must be unique stands outside of functions.
//   - A vtable is shared. A class that stays in one file is declared `class NABLA_TAG`; for layers see nn/module.hpp.
//   - The standard library's templates are shared, and destroy our objects. So a Block, a Body and a Node each point to
//     the function that frees them, in the file that made them: that file's code is known to run on this processor.
//   - A constructor that is inherited, or that std::optional's `emplace` calls, is reached through shared code.
//   - What needs more of the standard library than own_standard.hpp replaces says NABLA_NEEDS_LINK_ORDER.
#pragma once

// clang-format off

// The extensions that a compiler may use unasked, each with its letter in the tag.
#if defined(__x86_64__) || defined(__i386__)
#define NABLA_EXTENSIONS(X) \
    X(__SSE3__, "a") X(__SSSE3__, "b") X(__SSE4_1__, "c") X(__SSE4_2__, "d") X(__SSE4A__, "e") X(__POPCNT__, "f") \
    X(__LZCNT__, "g") X(__MOVBE__, "h") X(__BMI__, "i") X(__BMI2__, "j") X(__TBM__, "k") X(__AVX__, "l") \
    X(__AVX2__, "m") X(__F16C__, "n") X(__FMA__, "o") X(__FMA4__, "p") X(__XOP__, "q") X(__GFNI__, "r") \
    X(__AVXVNNI__, "s") X(__AVXIFMA__, "t") X(__APX_F__, "u") X(__AVX10_2__, "v") \
    X(__AVX512F__, "A") X(__AVX512VL__, "B") X(__AVX512BW__, "C") X(__AVX512DQ__, "D") X(__AVX512CD__, "E") \
    X(__AVX512VBMI__, "F") X(__AVX512VBMI2__, "G") X(__AVX512VNNI__, "H") X(__AVX512IFMA__, "I") \
    X(__AVX512BITALG__, "J") X(__AVX512VPOPCNTDQ__, "K") X(__AVX512BF16__, "L") X(__AVX512FP16__, "M")
#elif defined(__aarch64__)
#define NABLA_EXTENSIONS(X) \
    X(__ARM_FEATURE_ATOMICS, "a") X(__ARM_FEATURE_RCPC, "b") X(__ARM_FEATURE_DOTPROD, "c") \
    X(__ARM_FEATURE_FP16_VECTOR_ARITHMETIC, "d") X(__ARM_FEATURE_COMPLEX, "e") X(__ARM_FEATURE_SHA3, "f") \
    X(__ARM_FEATURE_MATMUL_INT8, "g") X(__ARM_FEATURE_MOPS, "h") X(__ARM_FEATURE_SVE, "i") X(__ARM_FEATURE_SVE2, "j")
#else
#define NABLA_EXTENSIONS(X) X(__ARM_NEON, "a") X(__riscv_vector, "b")
#endif

// These change what a function does.
#if defined(__cpp_exceptions)
#define NABLA_FLAGS(X) NABLA_EXTENSIONS(X) X(__FAST_MATH__, "X") X(__FINITE_MATH_ONLY__, "Y")
#else
#define NABLA_FLAGS(X) NABLA_EXTENSIONS(X) X(__FAST_MATH__, "X") X(__FINITE_MATH_ONLY__, "Y") X(1, "Z")
#endif

// `yes` if `macro` is defined as 1. Only then does the pasting give a comma, which moves `yes` to the second place.
#define NABLA_IF(macro, yes, no) NABLA_IF_VALUE(macro, yes, no)
#define NABLA_IF_VALUE(value, yes, no) NABLA_SECOND_OF(NABLA_COMMA_IF_##value yes, no, ~)
#define NABLA_COMMA_IF_1 ~,
#define NABLA_SECOND_OF(...) NABLA_SECOND(__VA_ARGS__)
#define NABLA_SECOND(first, second, ...) second

#define NABLA_LETTER(macro, letter) NABLA_IF(macro, letter, "")
#define NABLA_OR(macro, letter) || NABLA_IF(macro, 1, 0)

#ifdef __GNUC__
#if 0 NABLA_FLAGS(NABLA_OR)
#define NABLA_IS_TAGGED
#endif
#endif

// A plain file needs no tag, since all the others have one.
#ifdef NABLA_IS_TAGGED
#define NABLA_TAG __attribute__((abi_tag("flags_" NABLA_FLAGS(NABLA_LETTER))))
#define NABLA_TAG_CONSTRUCTOR(X) public: NABLA_TAG X() = default;
#define NABLA_TAG_DESTRUCTOR(X) public: NABLA_TAG ~X() = default;
#define NABLA_TAG_COPIES(X) public: \
    NABLA_TAG X(const X&) = default; NABLA_TAG X& operator=(const X&) = default; \
    NABLA_TAG X(X&&) = default; NABLA_TAG X& operator=(X&&) = default;
#define NABLA_STD ::nabla::detail::own
#ifdef __clang__
#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wdefaulted-function-deleted"
#endif
#else
#define NABLA_TAG
#define NABLA_TAG_CONSTRUCTOR(X)
#define NABLA_TAG_DESTRUCTOR(X)
#define NABLA_TAG_COPIES(X)
#define NABLA_STD std
#endif

// From C++20 on, an aggregate may not declare its constructors.
#if __cplusplus > 201703L
#define NABLA_TAG_AGGREGATE(members)
#else
#define NABLA_TAG_AGGREGATE(members) members
#endif

// What the file with NABLA_IMPLEMENTATION compiles for all the others must have one name.
#if defined(NABLA_SEPARATE) || defined(NABLA_IMPLEMENTATION)
#define NABLA_TAG_UNLESS_SEPARATE
#else
#define NABLA_TAG_UNLESS_SEPARATE NABLA_TAG
#endif

// Stops the link if a file with more extensions has used `part` before this one. Each file offers a section with a
// symbol for every extension that it does without, and asks for those symbols. The linker keeps the first such section.
#if defined(__x86_64__) && defined(__ELF__) && !defined(NABLA_ANY_LINK_ORDER)
#define NABLA_NAME_IF_MISSING(macro, letter) NABLA_IF(macro, "", "," #macro)
#define NABLA_NEEDS_LINK_ORDER(part) NABLA_ASK_FOR(part, "nabla_link_this_file_before_any_that_uses_" part "_with\\flag")
#define NABLA_ASK_FOR(part, symbol) \
    __asm__ volatile(".irp flag" NABLA_EXTENSIONS(NABLA_NAME_IF_MISSING) "\n" \
                     ".ifndef " symbol "\n" \
                     ".pushsection .rodata.nabla_" part ", \"aG\", @progbits, nabla_first_user_of_" part ", comdat\n" \
                     ".globl " symbol "\n.hidden " symbol "\n" symbol ": .byte 0\n" \
                     ".popsection\n.endif\n" \
                     "{lea " symbol "(%%rip), %%rax|lea rax, [rip + " symbol "]}\n.endr" ::: "rax")
#else
#define NABLA_NEEDS_LINK_ORDER(part) static_cast<void>(0)
#endif

// clang-format on
