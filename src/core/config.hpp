// What every part needs first: the standard headers and the private macros, which epilogue.hpp takes away again.
#pragma once

#include "flags.hpp"

// <windows.h>, Arduino, X11 and <termios.h> define these as macros. They are set aside until the epilogue.
#pragma push_macro("min")
#pragma push_macro("max")
#pragma push_macro("abs")
#pragma push_macro("round")
#pragma push_macro("B0")
#pragma push_macro("B1")
#pragma push_macro("Bool")
#pragma push_macro("None")
#pragma push_macro("Status")
#pragma push_macro("Complex")
#undef min
#undef max
#undef abs
#undef round
#undef B0
#undef B1
#undef Bool
#undef None
#undef Status
#undef Complex

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#ifndef NABLA_NO_IO
#include <cstdio>
#include <ostream>
#endif

#ifdef _MSC_VER
#pragma warning(push)
#pragma warning(disable : 4146 4996) // /sdl makes errors of these: minus on an unsigned number; fopen and getenv
#endif

#define NABLA_VERSION "0.1.0"

#if defined(__GNUC__) || defined(__clang__)
#define NABLA_INLINE __attribute__((always_inline)) inline
#define NABLA_INLINE_LAMBDA __attribute__((always_inline))
#define NABLA_NOINLINE __attribute__((noinline))
#define NABLA_COLD __attribute__((noinline, cold))
// At -O2 GCC keeps an array of accumulators in registers only if the loops over it are unrolled.
#define NABLA_UNROLL _Pragma("GCC unroll 32")
#else
#define NABLA_INLINE __forceinline
#define NABLA_INLINE_LAMBDA
#define NABLA_NOINLINE __declspec(noinline)
#define NABLA_COLD __declspec(noinline)
#define NABLA_UNROLL
#endif

// A plain inline function instantiates every kernel that it mentions, in every file, even if nobody calls it.
// A template costs nothing until it is called.
#define NABLA_LAZY template <class = void>

// Follows a template that NABLA_SEPARATE files leave to the one file with NABLA_IMPLEMENTATION. Every way to a kernel
// must lead through such a template. Forgetting one is a compile error in those files, since they have no kernels. A
// member that is defined in its class must also be NABLA_NOINLINE, or else the compiler may inline it.
#if defined(NABLA_IMPLEMENTATION)
#define NABLA_COMPILED_ONCE(...) template __VA_ARGS__
#elif defined(NABLA_SEPARATE)
#define NABLA_COMPILED_ONCE(...) extern template __VA_ARGS__
#define NABLA_DECLARATIONS_ONLY // the generated header then skips all that such a file cannot reach
#else
#define NABLA_COMPILED_ONCE(...) static_assert(true)
#endif

#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
#define NABLA_EXCEPTIONS
#endif

// Without -pthread, Emscripten has std::thread, but starting one ends the program.
#if defined(__EMSCRIPTEN__) && !defined(__EMSCRIPTEN_PTHREADS__) && !defined(NABLA_NO_THREADS)
#define NABLA_NO_THREADS
#endif

#ifdef NABLA_NO_THREADS
#define NABLA_THREAD_LOCAL
#else
#define NABLA_THREAD_LOCAL thread_local
#endif

namespace nabla::detail {

/// Extents, strides and positions.
using Index = std::int64_t;

template <bool Condition>
using Require = std::enable_if_t<Condition, int>;

template <class T>
inline constexpr bool is_integer = std::is_integral_v<T> && !std::is_same_v<T, bool>;

constexpr Index divide_up(Index count, Index unit) { return count / unit + (count % unit > 0 ? 1 : 0); }

constexpr Index round_up(Index count, Index unit) { return divide_up(count, unit) * unit; }

/// Where addresses have 32 bits, a count that is too large stays too large instead of wrapping around.
constexpr std::size_t to_size(Index count) {
    return sizeof(std::size_t) == 4 && count > Index{UINT32_MAX} ? UINT32_MAX : static_cast<std::size_t>(count);
}

template <class To, class From>
To bit_cast(const From& from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

/// The bases of public types stand apart. Were they in `detail`, argument-dependent lookup would offer its functions to
/// every call that passes a Tensor, and ours could be taken for the user's own `linear` or `multiply`.
namespace bases {

/// A base for scopes and for owners of a resource that has no use for copies or moves.
struct Pinned {
    Pinned() = default;
    Pinned(const Pinned&) = delete;
    Pinned& operator=(const Pinned&) = delete;
};

} // namespace bases

using bases::Pinned;

/// Gives a variable another value until the end of the scope.
template <class T>
class Override : Pinned {
public:
    Override(T& variable, T value) : variable_(variable), previous_(std::exchange(variable, value)) {}
    ~Override() { variable_ = previous_; }

private:
    T& variable_;
    T previous_;
};

} // namespace nabla::detail
