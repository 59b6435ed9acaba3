#include "layers.hpp"

nabla::Var skylake_layer(const nabla::Var& x, const nabla::Tensor& weights) { return plain_layer(x, weights).square(); }
