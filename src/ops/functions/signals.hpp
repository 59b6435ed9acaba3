// The methods of tensor/methods/signals.hpp as free functions.
#pragma once

#include "../elementwise.hpp"

namespace nabla {} // namespace nabla
