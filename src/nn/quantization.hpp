// `Module::quantize`, and all that only a model with quantized weights needs. quantized_parameter.hpp has the idea.
#pragma once

#include "../ops/pieces.hpp"
#include "module.hpp"

namespace nabla {
namespace detail {

/// `element` in every position, as in the placeholders of NoInit.
NABLA_LAZY Tensor repeated_element(const Shape& shape, double element, DType dtype) {
    return view(Tensor::full({}, element, dtype), shape, broadcast_strides({}, {}, shape));
}

/// A placeholder of NoInit stays one: it takes no memory, and gives NaN until weights are loaded.
NABLA_LAZY Quantized quantize_parameter(const Tensor& value, Index bits) {
    if (!is_unset(value) || is_finite_number(view(value, {}, {}).item())) return nabla::quantize(value, bits);
    const QuantizedLayout layout = QuantizedExtents::of(shape_of(value), bits).layout();
    const Tensor codes = repeated_element(layout.code_bytes(), 0, DType::U8);
    const Tensor scales = repeated_element(layout.scale_count(), quiet_nan<double>(), DType::BF16);
    return QuantizedAccess::make(shape_of(value), bits, codes, scales).on(device_of(value));
}

/// Leaves in `map` checked codes, scales and layout for the parameter `name`, if it has that in any form. Floats are
/// quantized, unless the parameter `is_given` under another name already. Returns whether the map had it.
NABLA_LAZY bool prepare_entries(TensorMap& map, const Text& name, const Node& leaf, int bits, bool is_given) {
    const Text prefix = entry_name(name, ".");
    const auto require_shape = [&](const Shape& shape) {
        if (shape != leaf.shape) fail<ShapeError>(name.c_str(), " is ", shape, " for ", leaf.shape);
    };
    for (const char* const part : {"layout", "scales", "codes"}) {
        if (!map.contains(entry_name(prefix, part))) continue;
        const Quantized given = Quantized::from_state_dict(map, prefix);
        require_shape(given.shape());
        if (given.bits() != bits)
            fail<DTypeError>(name.c_str(), " has ", given.bits(), " bits, and the module's has ", bits);
        return true;
    }
    const auto found = map.find(name);
    if (found == map.end() || !found->second.defined()) return false;
    const Tensor floats = found->second;
    require_shape(shape_of(floats));
    if (!is_float(body(floats).dtype)) fail<DTypeError>(name.c_str(), " is ", body(floats).dtype, ", not a float");
    map.erase(found);
    if (is_given) return true;
    Quantized rounded;
    {
        const AllocateFrom allocator(leaf.home);
        rounded = quantize_parameter(floats, bits);
    }
    map.merge(rounded.state_dict(prefix));
    return true;
}

template <class = void>
class NABLA_TAG QuantizedLeaf final : public QuantizedParameter {
public:
    /// As the bytes of a tensor, for the `closure` of `leaf`.
    static Tensor make(const Node& leaf, Quantized given) {
        Tensor layout = layout_entry(leaf.shape, given.bits());
        Tensor memory = uninitialized(sizeof(QuantizedLeaf), DType::U8);
        new (body(memory).data) QuantizedLeaf(leaf, std::move(given), std::move(layout));
        Access::body(memory)->on_release = [](Body* owner) {
            reinterpret_cast<QuantizedLeaf*>(owner->data)->~QuantizedLeaf();
        };
        return memory;
    }

    /// Puts what `make` gave in the place of the floats. It cannot fail.
    static void install(Node& leaf, Tensor made) {
        leaf.closure = std::move(made);
        leaf.value.close();
        leaf.grad.close();
        leaf.dtype = DType::U8;
        leaf.requires_grad = false;
    }

    Var linear(const Var& x, const Var& bias) const override { return nn::linear(x, used(), bias); }

    /// Whole panels are a matrix of their own, so few outputs are computed in vain.
    Var linear(const Var& x, const Var& bias, Index first, Index count) const override {
        const Shape& shape = leaf_.shape;
        const QuantizedLayout all = QuantizedExtents::of(shape, weights.bits()).layout();
        const Index begin = first - first % QuantizedLayout::panel_rows;
        const Index end = std::min(round_up(first + count, QuantizedLayout::panel_rows), all.rows);
        const QuantizedLayout part{end - begin, all.columns, all.bits};
        const Quantized panels = QuantizedAccess::make(
            shape.with(0, part.rows), all.bits,
            QuantizedAccess::codes(used()).narrow(0, all.codes_at(begin, 0), part.code_bytes()),
            QuantizedAccess::scales(weights).narrow(0, all.scales_at(begin, 0), part.scale_count()));
        const Var y = nn::linear(x, panels, bias.defined() ? bias.narrow(0, begin, part.rows) : Var());
        return part.rows == count ? y : y.narrow(-1, first - begin, count);
    }

    Var take(const Tensor& ids) const override {
        const Tensor& codes = QuantizedAccess::codes(used());
        const Device device = require_one_device(ids, codes);
        return apply<Dequantize>({leaf_.shape, weights.bits()}, codes, QuantizedAccess::scales(weights),
                                 ids.on(device));
    }

    void name_parts(const Member& whole, const MemberVisitor& visitor) override {
        visitor({&whole, "layout", Role::Quantized, nullptr, whole.var, &layout_});
        visitor({&whole, "scales", Role::Quantized, nullptr, whole.var, &QuantizedAccess::scales(weights)});
        visitor({&whole, "codes", Role::Quantized, nullptr, whole.var, &QuantizedAccess::codes(weights)});
    }

    /// It goes backwards because, of the names of a tied weight, the last one counts.
    void load(List<MemberSlot>& members, const TensorMap& map, std::string_view prefix) const override {
        TensorMap prepared = map;
        NodeSet given;
        for (std::size_t i = members.size(); i-- > 0;) {
            const MemberSlot& slot = members[i];
            if (slot.role != Role::Quantized || !slot.name.ends_with(".codes")) continue;
            const int bits = quantized_parameter(*slot.var)->weights.bits();
            if (prepare_entries(prepared, owner_of_codes(slot.name), *slot.node(), bits, given.contains(slot.node())))
                given.add(slot.node());
        }
        assign_members(members, prepared, prefix);
    }

    Var cloned() const override {
        Quantized copy = weights;
        for (Tensor* const part : {&QuantizedAccess::codes(copy), &QuantizedAccess::scales(copy)})
            if (!is_unset(*part)) *part = copy_of(*part, body(*part).dtype);
        Var result = Var::constant(repeated_element(leaf_.shape, 0, DType::U8));
        Node& leaf = *Access::node(result);
        leaf.device = leaf_.device;
        install(leaf, make(leaf, std::move(copy)));
        return result;
    }

private:
    QuantizedLeaf(const Node& leaf, Quantized given, Tensor layout) : leaf_(leaf), layout_(std::move(layout)) {
        weights = std::move(given);
    }

    const Quantized& used() const {
        if (LeafObserver::current) LeafObserver::current->used(leaf_);
        return weights;
    }

    const Node& leaf_; ///< which owns this object
    Tensor layout_;
};

} // namespace detail

/// All that can fail comes first.
template <class>
void nn::Module::quantize(Integer bits) {
    using namespace detail;
    const Call call("quantize");
    refuse_in_trace("quantize");
    require_bits(bits);
    NodeSet leaves;
    int earlier_bits = 0;
    visit([&](const Member& member) {
        if (member.is_quantizable && member.var->rank() > 1) leaves.add(Access::node(*member.var));
        if (member.role == Role::Quantized && earlier_bits != bits)
            earlier_bits = quantized_parameter(*member.var)->weights.bits();
    });
    if (leaves.size() == 0 && earlier_bits != 0 && earlier_bits != bits)
        fail<Error>("the weights have ", earlier_bits, " bits already; for ", bits.value, ", start from the floats");
    List<Tensor> made;
    made.reserve(leaves.size());
    for (std::size_t i = 0; i < leaves.size(); ++i) {
        const AllocateFrom allocator(leaves[i]->home);
        made.push_back(QuantizedLeaf<>::make(*leaves[i], quantize_parameter(leaves[i]->value, bits)));
    }
    for (std::size_t i = 0; i < leaves.size(); ++i) QuantizedLeaf<>::install(*leaves[i], std::move(made[i]));
}

} // namespace nabla
