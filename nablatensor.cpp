// The library, compiled once. Build this file with -O2, and define NABLA_SEPARATE in every file that uses the library.
#define NABLA_IMPLEMENTATION
#include "nablatensor.hpp"
