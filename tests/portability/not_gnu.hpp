// Hides the compiler's name from the library, which then takes the branches that are written for MSVC. The system's
// headers still need it, so they come first.
#pragma once

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cfenv>
#include <charconv>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <cstring>
#include <mutex>
#include <sys/mman.h>
#include <sys/stat.h>
#include <thread>
#include <vector>
#include <xsimd/xsimd.hpp>

#undef __GNUC__
#undef __clang__
