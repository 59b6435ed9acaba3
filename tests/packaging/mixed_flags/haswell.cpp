#include "layers.hpp"

nabla::Var haswell_layer(const nabla::Var& x, const nabla::Tensor& weights) { return plain_layer(x, weights).exp(); }
