// Exact convolutions of bytes.
#pragma once

#include "product.hpp"

namespace nabla::detail::NABLA_ISA {

/// It has at least one result.
NABLA_LAZY void convolve_bytes(const IntegerConvolution& problem) { convolve_bytes_compactly(problem); }

} // namespace nabla::detail::NABLA_ISA
