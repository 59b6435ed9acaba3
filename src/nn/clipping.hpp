// Gradient clipping (Pascanu, Mikolov and Bengio, "On the difficulty of training recurrent neural networks", 2013).
#pragma once

#include "../ops/spread.hpp"
#include "optimizer.hpp"

namespace nabla::optim {

/// Scales the gradients so that, taken as one vector, their norm is at most `max_norm`, and gives the norm that they
/// had. If that is not finite they stay as they are, and the step is best skipped.
NABLA_LAZY double clip_grad_norm(const List<Var>& parameters, double max_norm) {
    using namespace detail;
    const Call call("clip_grad_norm");
    refuse_in_trace("clip_grad_norm");
    if (!(max_norm >= 0)) fail<Error>("max_norm must not be negative");
    require_distinct(parameters);
    const auto for_gradients = [&](const auto& function) {
        for (const Var& parameter : parameters)
            if (parameter.has_grad()) function(*Access::node(parameter));
    };
    double norm = 0;
    for_gradients([&](const Node& node) {
        const double part = node.grad.norm().item();
        norm = std::hypot(norm, is_finite_number(part) ? part : node.grad.f64().norm().item());
    });
    const double factor = max_norm / (norm + 1e-6);
    if (!is_finite_number(norm) || factor >= 1) return norm;

    // All that can fail comes first. Gradients that can be scaled in place need no memory.
    List<Tensor> copies;
    for_gradients([&](const Node& node) {
        const bool in_place = is_writable(node.grad) && node.dtype == float_type(node.dtype);
        copies.push_back(in_place ? Tensor() : storable_in(node.grad * factor, node));
    });
    Tensor* copy = copies.begin();
    for_gradients([&](Node& node) {
        if (copy->defined()) node.grad = std::move(*copy);
        else node.grad *= factor;
        ++copy;
    });
    return norm;
}
NABLA_COMPILED_ONCE(double clip_grad_norm(const List<Var>&, double));

} // namespace nabla::optim
