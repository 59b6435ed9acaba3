// Takes our private macros away, and gives the user's back (core/config.hpp).
#pragma once

#include "core/config.hpp"

#if defined(NABLA_IS_TAGGED) && defined(__clang__)
#pragma clang diagnostic pop
#endif

#undef NABLA_ASAN
#undef NABLA_ASKS_CPU
#undef NABLA_ASK_FOR
#undef NABLA_AVX2_FMA
#undef NABLA_BINARY_OPS
#undef NABLA_COLD
#undef NABLA_COMMA_IF_1
#undef NABLA_COMPARISON_OPS
#undef NABLA_COMPILED_ONCE
#undef NABLA_DECLARATIONS_ONLY
#undef NABLA_DISPATCH
#undef NABLA_DISPATCH_WIDE
#undef NABLA_ELEMENTWISE_OPS
#undef NABLA_EXCEPTIONS
#undef NABLA_EXTENSIONS
#undef NABLA_FLAGS
#undef NABLA_DEFINES_THREADS
#undef NABLA_FORK
#undef NABLA_COUNTS_THREADS
#undef NABLA_GCC_ON_WINDOWS
#undef NABLA_GLSL
#undef NABLA_IF
#undef NABLA_IF_VALUE
#undef NABLA_INLINE
#undef NABLA_INLINE_LAMBDA
#undef NABLA_ISA
#undef NABLA_IS_TAGGED
#undef NABLA_LAZY
#undef NABLA_LETTER
#undef NABLA_LINUX_CORES
#undef NABLA_NAME_IF_MISSING
#undef NABLA_NEEDS_LINK_ORDER
#undef NABLA_NOINLINE
#undef NABLA_ON_DEVICE
#undef NABLA_OR
#undef NABLA_OTHER_OPS
#undef NABLA_POSIX_FILES
#undef NABLA_PRIMITIVE
#undef NABLA_REDUCTION
#undef NABLA_SECOND
#undef NABLA_SECOND_OF
#undef NABLA_STD
#undef NABLA_TAG
#undef NABLA_TAG_AGGREGATE
#undef NABLA_TAG_CONSTRUCTOR
#undef NABLA_TAG_COPIES
#undef NABLA_TAG_DESTRUCTOR
#undef NABLA_TAG_UNLESS_SEPARATE
#undef NABLA_TEST_OPS
#undef NABLA_THREAD_LOCAL
#undef NABLA_UNARY_OPS
#undef NABLA_UNROLL
#undef NABLA_VECTORS
#undef NABLA_XSIMD

#ifdef _MSC_VER
#pragma warning(pop)
#endif

#pragma pop_macro("min")
#pragma pop_macro("max")
#pragma pop_macro("abs")
#pragma pop_macro("round")
#pragma pop_macro("B0")
#pragma pop_macro("B1")
#pragma pop_macro("Bool")
#pragma pop_macro("None")
#pragma pop_macro("Status")
#pragma pop_macro("Complex")
