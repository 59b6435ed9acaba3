// Giving a module's members the values of a map: all of them, or none.
#pragma once

#include "../autodiff/node_set.hpp"
#include "../tensor/tensor_map.hpp"
#include "members.hpp"

namespace nabla::detail {

/// Whether it is one element repeated, as a parameter is that was made under NoInit.
inline bool is_unset(const Tensor& x) {
    return !body(x).borrowed && shape_of(x).numel() > 1 && owner_of(x).shape.numel() == 1;
}

/// "weight" for "weight.codes", and any other name as it is.
inline std::string_view owner_of_codes(const Text& name) {
    return {name.data(), name.size() - (name.ends_with(".codes") ? 6 : 0)};
}

/// A parameter or buffer that outlives the visit which found it, and what it is about to become.
struct MemberSlot {
    Text name;
    Role role;
    Var* var;
    Tensor* tensor;
    Tensor next = {};

    Node* node() const { return var ? Access::node(*var) : nullptr; }
    Tensor& value() const { return tensor ? *tensor : node()->value; }
    Arena* home() const { return var ? node()->home : owner_of(*tensor).block.arena(); }

    /// Comes before a new value. A trace reads a leaf afresh, but has taken a Tensor for a constant.
    void note_change() const {
        if (tensor) detail::note_change(&body(*tensor));
    }

    /// `source` in this dtype and in the member's memory. A buffer that is both already is shared, which no write can
    /// show. One that is borrowed may change or vanish, so it is shared only with a layer that was made under NoInit.
    NABLA_LAZY Tensor converted(const Tensor& source, DType dtype) const {
        const bool may_borrow = var && node()->may_borrow && role != Role::RandomState;
        const bool is_in_place = body(source).block.arena() == home() && owner_of(source).block.arena() == home() &&
                                 (may_borrow || !body(source).borrowed);
        const AllocateFrom allocator(home());
        if (device_of(source) != device_of(value())) return placed(cast(source, dtype), device_of(value()));
        return is_in_place ? dense(source, dtype) : copy_of(source, dtype);
    }
};

/// What is wrong with a map. An error's text is short, so each kind of fault gets its count and a share of the room.
class Mismatches {
public:
    enum Kind { Missing, Unexpected, Misshapen };

    template <class... Parts>
    void add(Kind kind, std::string_view name, const Parts&... parts) {
        if (name.size() > most_room) name.remove_prefix(name.size() - most_room - 1);
        faults_[kind].push_back(Message().add(name, parts...).c_str());
    }

    NABLA_LAZY void raise_if_any() const {
        const auto kinds = std::count_if(faults_, faults_ + 3, [](const List<Text>& list) { return !list.empty(); });
        if (kinds == 0) return;
        constexpr std::size_t headings = 36;
        const char* const titles[] = {" missing: ", " unexpected: ", " misshapen: "};
        Message message;
        for (const Kind kind : {Missing, Unexpected, Misshapen}) {
            if (faults_[kind].empty()) continue;
            message.add(*message.c_str() ? "; " : "", faults_[kind].size(), titles[kind]);
            list(message, faults_[kind], std::min(most_room, 360 / to_size(kinds) - headings));
        }
        if (faults_[Misshapen].empty()) fail<Error>(message.c_str());
        fail<ShapeError>(message.c_str());
    }

private:
    static constexpr std::size_t most_room = 240; ///< for the names of one kind, or for one name

    NABLA_LAZY static void list(Message& message, const List<Text>& faults, std::size_t room) {
        // Of a name that is too long, the end says most.
        const std::string_view first = faults[0];
        if (first.size() > room) message.add("...", faults[0].end() + 3 - room);
        else message.add(first);
        std::size_t used = first.size(), shown = 1;
        for (; shown < faults.size() && (used += 2 + faults[shown].size()) <= room; ++shown)
            message.add(", ", faults[shown].c_str());
        if (shown < faults.size()) message.add(" and ", faults.size() - shown, " more");
    }

    List<Text> faults_[3];
};

NABLA_LAZY void require_match(const List<MemberSlot>& members, const TensorMap& map, std::string_view prefix) {
    NodeSet given;
    for (const MemberSlot& slot : members)
        if (slot.var && map.contains(slot.name)) given.add(slot.node());

    Mismatches mismatches;
    TensorMap expected;
    for (const MemberSlot& slot : members) {
        expected.emplace(slot.name, {});
        const auto found = map.find(slot.name);
        const char* const name = slot.name.c_str();
        if (found == map.end()) {
            // Old checkpoints do not count batches, and safetensors files hold a tied weight under one of its names.
            if (!slot.name.ends_with("num_batches_tracked") && !given.contains(slot.node()))
                mismatches.add(Mismatches::Missing, name);
        } else if (!found->second.defined()) {
            mismatches.add(Mismatches::Missing, name, " (undefined)");
        } else if (const Shape& shape = shape_of(found->second); shape != shape_of(slot.value())) {
            mismatches.add(Mismatches::Misshapen, name, " is ", shape, " for ", shape_of(slot.value()));
        }
    }
    for (const auto& entry : map) {
        if (!entry.first.starts_with(prefix) || expected.contains(entry.first)) continue;
        const char* const name = entry.first.c_str();
        if (expected.contains(owner_of_codes(entry.first)))
            fail<Error>(name, " is quantized; call quantize(bits) first");
        mismatches.add(Mismatches::Unexpected, name);
    }
    mismatches.raise_if_any();
}

NABLA_LAZY void assign_members(List<MemberSlot>& members, const TensorMap& map, std::string_view prefix) {
    require_match(members, map, prefix);
    for (MemberSlot& slot : members) {
        const auto found = map.find(slot.name);
        if (found == map.end()) continue;
        const DType given = body(found->second).dtype, wanted = body(slot.value()).dtype;
        // Quantized weights mean nothing without their scales, and a rounded seed is another seed.
        if ((slot.role == Role::Parameter && is_float(wanted) && !is_float(given)) ||
            (slot.role == Role::RandomState && given != wanted))
            fail<DTypeError>(slot.name.c_str(), " is ", given, ", and the module's is ", wanted);
        require_elements(body(found->second));
        slot.next = slot.converted(found->second, wanted);
    }
    for (MemberSlot& slot : members) {
        if (!slot.next.defined()) continue;
        slot.note_change();
        if (body(slot.next).borrowed) slot.value() = std::move(slot.next);
        else assign(slot.value(), std::move(slot.next));
        if (slot.var) slot.node()->clones = 0;
    }
}

NABLA_LAZY void load_members(List<MemberSlot> members, const TensorMap& map, std::string_view prefix) {
    for (const MemberSlot& slot : members)
        if (slot.role == Role::Quantized) return quantized_parameter(*slot.var)->load(members, map, prefix);
    assign_members(members, map, prefix);
}

} // namespace nabla::detail
