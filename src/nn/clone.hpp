// A copy of a model that shares nothing with it.
#pragma once

#include "dropout.hpp"
#include "module.hpp"

namespace nabla {
namespace detail {

/// The stream for one more clone of a dropout. It depends only on where the original stands and on how many clones were
/// made there, so a run can be repeated or resumed. The original's own masks stay as they would have been.
NABLA_LAZY Tensor forked_stream(Node& original) {
    const Locked locked(original.lock);
    const auto [seed, counter] = position_in(original.value);
    return stream_tensor({philox(seed, counter, std::uint64_t{original.clones++} + 1).first, 0});
}

/// It is copied at once, since a buffer that was shared would make the original move at its next update.
NABLA_LAZY Tensor own_value(const MemberSlot& member) {
    const Tensor& value = member.value();
    const Body& x = body(value);
    if (member.role == Role::RandomState && x.dtype == DType::I64 && x.shape == Shape(2) && x.contiguous)
        return forked_stream(*member.node());
    return is_unset(value) ? value : copy_of(value, x.dtype);
}

} // namespace detail

namespace nn {

/// A copy with parameters, buffers and dropout streams of its own, tied as in the original, and no gradients.
template <class Model>
Model clone(const Model& model) {
    using namespace detail;
    const Call call("clone");
    Model copy = model;
    const List<MemberSlot> from = static_cast<const Module&>(model).state_members();
    const List<MemberSlot> to = static_cast<const Module&>(copy).state_members();
    NodeSet originals;
    List<Var> leaves; // one for each of the originals
    for (std::size_t i = 0; i < to.size(); ++i) {
        if (to[i].var == from[i].var && to[i].tensor == from[i].tensor)
            fail<Error>(to[i].name.c_str(), " is held through a pointer, so the copy would share it");
        if (!to[i].var) {
            *to[i].tensor = own_value(from[i]);
            continue;
        }
        if (originals.add(from[i].node())) {
            const QuantizedParameter* const parameter = quantized_parameter(*from[i].var);
            leaves.push_back(parameter ? parameter->cloned()
                                       : Var::leaf(own_value(from[i]), from[i].var->requires_grad()));
            Access::node(leaves.back())->is_member.store(true);
        }
        *to[i].var = leaves[originals.number_of(from[i].node())];
    }
    return copy;
}

} // namespace nn
} // namespace nabla
