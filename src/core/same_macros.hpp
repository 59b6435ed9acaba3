// With NABLA_SEPARATE, an implementation that was compiled under other macros would link, and then crash. So each file
// calls a function whose name holds its macros, and the linker's complaint tells what to do.
#pragma once

#if defined(NABLA_SEPARATE) || defined(NABLA_IMPLEMENTATION)
namespace nabla::detail {

template <char... Initials>
struct Macros {};

using MacrosInForce = Macros<
#ifdef NABLA_NO_HEAP
    'H',
#endif
#ifdef NABLA_NO_IO
    'I',
#endif
#ifdef NABLA_NO_THREADS
    'T',
#endif
#ifdef NABLA_VULKAN
    'V',
#endif
    '.'>;

bool one_file_must_define_NABLA_IMPLEMENTATION_with_the_same(MacrosInForce);

#ifdef NABLA_IMPLEMENTATION
// NOLINTNEXTLINE(misc-definitions-in-headers)
bool one_file_must_define_NABLA_IMPLEMENTATION_with_the_same(MacrosInForce) { return true; }
#else
// A static constructor, since --gc-sections would drop any other reference.
[[maybe_unused]] static const bool has_implementation = one_file_must_define_NABLA_IMPLEMENTATION_with_the_same({});
#endif

} // namespace nabla::detail
#endif
