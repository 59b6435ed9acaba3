// The first values of parameters, drawn as PyTorch draws them.
#pragma once

#include "../autodiff/var.hpp"
#include "../tensor/random.hpp"

namespace nabla {
namespace detail {

/// What stands for a parameter under NoInit: one element, repeated.
NABLA_LAZY Var unset_parameter(const Shape& shape) {
    const Tensor element = Tensor::full({}, quiet_nan<double>());
    return Var::leaf(view(element, shape, broadcast_strides({}, {}, shape)));
}

/// From -bound to bound.
NABLA_LAZY Var uniform_parameter(const Shape& shape, double bound, Random& random) {
    if (!is_initializing) return unset_parameter(shape);
    Tensor values = random.uniform(shape);
    require_elements(body(values));
    float* const first = elements<float>(values);
    for (float* x = first; x != first + shape.numel(); ++x) *x = (2 * *x - 1) * static_cast<float>(bound);
    return Var::leaf(std::move(values));
}
NABLA_COMPILED_ONCE(Var uniform_parameter(const Shape&, double, Random&));

/// Within 1 / sqrt(fan_in), as `kaiming_uniform_` gives with the a = sqrt(5) of PyTorch's layers.
NABLA_LAZY Var fan_in_parameter(const Shape& shape, Index fan_in, Random& random) {
    return uniform_parameter(shape, 1 / std::sqrt(static_cast<double>(fan_in)), random);
}

NABLA_LAZY Dims listed_extents(std::initializer_list<Integer> extents) {
    Dims dims;
    for (const Integer extent : extents) dims.push_back(extent);
    return dims;
}

inline void require_positive(const char* what, Index size) {
    if (size < 1) fail<ShapeError>(what, " must be positive, not ", size);
}

} // namespace detail

namespace nn {

/// While it lives, the layers that this thread makes draw no weights, and take no memory for them. It is for a model
/// that `load_state_dict` will fill. Until then the weights are NaN. Only such layers keep weights that are loaded from
/// borrowed memory, such as flash, where they are.
class NoInit {
public:
    NoInit() : initializing_(detail::is_initializing, false) {}

private:
    detail::Override<bool> initializing_;
};

} // namespace nn
} // namespace nabla
