// How a fuzz target says that a property does not hold.
#pragma once

#include "nablatensor.hpp"

#include <cstdio>
#include <cstdlib>
#include <string>

namespace fuzz {

using namespace nabla;
using Int = std::int64_t;

/// libFuzzer keeps the input on which a program aborts. An exception that no target expects ends the same way.
inline void require(bool holds, const char* property, std::string_view detail = "") {
    if (holds) return;
    std::fprintf(stderr, "broken property: %s\n%s\n", property, std::string(detail).c_str());
    std::abort();
}

inline bool starts_with(std::string_view text, std::string_view start) { return text.substr(0, start.size()) == start; }
inline bool contains(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

} // namespace fuzz
