// The rows of the Fourier transforms.
#pragma once

#include "shapes.hpp"

namespace operations {

inline std::vector<Row> signal_rows() { return {}; }

} // namespace operations
