// What a weight becomes in `Module::quantize`.
//
// Its leaf gives up its value, and holds a QuantizedParameter instead. Every handle to the leaf sees that: tied
// weights, copies of the layer, an optimizer. So the floats are freed at once, and whatever would still read them finds
// an undefined tensor, which is an error. Layers reach the kernels through virtual functions, so a program that never
// quantizes has none of them. quantization.hpp has the other side.
#pragma once

#include "linear.hpp"
#include "quantized_linear.hpp"

namespace nabla {
namespace detail {

struct Member;
struct MemberSlot;
struct MemberVisitor;

class QuantizedParameter : Pinned {
public:
    Quantized weights;

    virtual Var linear(const Var& x, const Var& bias) const = 0;
    /// Only `count` of its outputs, from `first` on.
    virtual Var linear(const Var& x, const Var& bias, Index first, Index count) const = 0;
    /// The ids are what CheckLabels gives.
    virtual Var take(const Tensor& ids) const = 0;

    /// Names the codes, the scales and the layout as members of `whole`.
    virtual void name_parts(const Member& whole, const MemberVisitor& visitor) = 0;
    /// `load_members` for a module that has quantized parameters, such as this one.
    virtual void load(List<MemberSlot>& members, const TensorMap& map, std::string_view prefix) const = 0;
    /// A new leaf, with its own copy of the weights.
    virtual Var cloned() const = 0;

protected:
    QuantizedParameter() = default;
    ~QuantizedParameter() = default;
};

/// Null unless the weight is quantized.
inline QuantizedParameter* quantized_parameter(const Var& weight) {
    Node* const leaf = Access::node(weight);
    if (!leaf || !leaf->closure.defined() || !leaf->is_leaf()) return nullptr;
    value_of_leaf(*leaf, &weight); // it has none, but a trace must hear of the leaf
    return reinterpret_cast<QuantizedParameter*>(body(leaf->closure).data);
}

/// `call.add(weight)` for a weight that may be quantized.
inline void add_weight(Call& call, const Var& weight) {
    if (quantized_parameter(weight)) call.add(Access::node(weight)->shape);
    else call.add(weight);
}

} // namespace detail

inline Quantized Quantized::of(const Var& weight) {
    const detail::QuantizedParameter* const parameter = detail::quantized_parameter(weight);
    return parameter ? parameter->weights : Quantized();
}

namespace nn {

/// The weights of a layer, which may have been quantized since.
template <class X, class Bias = Tensor>
[[nodiscard]] detail::Joint<X, Var, Bias> linear(const X& x, const Var& weights, const Bias& bias = {}) {
    if (const detail::QuantizedParameter* const parameter = detail::quantized_parameter(weights))
        return parameter->linear(x, bias);
    return linear<X, Var, Bias>(x, weights, bias);
}

} // namespace nn
} // namespace nabla
