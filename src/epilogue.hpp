// Takes our private macros away, and gives the user's back (core/config.hpp).
#pragma once

#include "core/config.hpp"

#undef NABLA_ASAN
#undef NABLA_AVX2_FMA
#undef NABLA_BINARY_OPS
#undef NABLA_COLD
#undef NABLA_COMPARISON_OPS
#undef NABLA_DISPATCH
#undef NABLA_DISPATCH_WIDE
#undef NABLA_ELEMENTWISE_OPS
#undef NABLA_EXCEPTIONS
#undef NABLA_FORK
#undef NABLA_GLSL
#undef NABLA_HAS_TRANSPOSE
#undef NABLA_INLINE
#undef NABLA_INLINE_LAMBDA
#undef NABLA_ISA
#undef NABLA_LAZY
#undef NABLA_LINUX_CORES
#undef NABLA_NOINLINE
#undef NABLA_ON_DEVICE
#undef NABLA_OTHER_OPS
#undef NABLA_POSIX_FILES
#undef NABLA_REDUCTION
#undef NABLA_SIMD
#undef NABLA_TEST_OPS
#undef NABLA_THREAD_LOCAL
#undef NABLA_THROUGH_CPU
#undef NABLA_UNARY_OPS
#undef NABLA_UNROLL
#undef NABLA_WANTS_SIMD
#undef NABLA_WIDE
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
