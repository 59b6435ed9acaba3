// The end of `backward`: adding the gradients that a pass has found to the `grad` of their nodes.
#pragma once

#include "schedule.hpp"

namespace nabla::detail {

/// Makes a gradient one that `node.grad` can be added to.
NABLA_LAZY NABLA_NOINLINE void prepare_to_add(Tensor& gradient, const Node& node) {
    const AllocateFrom allocator(node.home);
    if (!is_writable(gradient)) gradient = copy_of(gradient, node.dtype);
}

/// All that can fail, such as a copy into the node's arena, comes first. So an error leaves every node as it was.
NABLA_LAZY void deposit(Schedule& pass) {
    const auto gradient_for = [&](std::size_t number) {
        Tensor& gradient = Access::own_value(*pass.gradients_of(number));
        return pass.visits.begin()[number].is_target && gradient.defined() ? &gradient : nullptr;
    };
    for (std::size_t number = 0; number < pass.nodes.size(); ++number) {
        Tensor* const gradient = gradient_for(number);
        if (!gradient) continue;
        if (ends_long_tape(*pass.nodes[0])) pass.prefetch_for_deposit(number);
        Node& node = *pass.nodes[number];
        *gradient = storable_in(*gradient, node);
        const Locked locked(node.lock);
        if (node.grad.defined()) prepare_to_add(*gradient, node);
    }
    for (std::size_t number = 0; number < pass.nodes.size(); ++number) {
        Node& node = *pass.nodes[number];
        Tensor* const gradient = gradient_for(number);
        const Preview& preview = pass.visits.begin()[number].preview; // only a node that is no target has one
        if (!gradient && preview.state == Preview::State::Empty) continue;
        const Locked locked(node.lock);
        if (!gradient) {
            node.gradient_preview.add(preview);
            continue;
        }
        if (node.grad.defined()) {
            const AllocateFrom allocator(node.home);
            prepare_to_add(*gradient, node); // in case another thread came in between
            map_into<op::Add>(*gradient, *gradient, node.grad);
        }
        // The last handle may have been one that a rule held.
        if (node.handles.load() > 0) node.grad = std::move(*gradient);
    }
}

} // namespace nabla::detail
