// Three files, each built with flags of its own, have a layer each. They use the same operations but for the last,
// so the linker has both copies to choose from and functions that only one file has.
#pragma once

#include "nablatensor.hpp"

nabla::Var haswell_layer(const nabla::Var& x, const nabla::Tensor& weights);
nabla::Var skylake_layer(const nabla::Var& x, const nabla::Tensor& weights);

static nabla::Var plain_layer(const nabla::Var& x, const nabla::Tensor& weights) { return x.matmul(weights).tanh(); }
