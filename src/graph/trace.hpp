// A function as data: the flat list of the primitives that it applies.
//
//     [&](const Var& x) { return (x * w).relu(); }        inputs   %0 (x), %1 (w, captured)
//                                                         %2 = mul(%0, %1)
//                                                         %3 = relu(%2)
//                                                         outputs  %3
//
// tracing.hpp makes a trace, replay.hpp runs one again, and the passes of `compile` turn one into a faster one.
#pragma once

#include "../ops/elementwise.hpp"

namespace nabla::detail {

/// A position in `Trace::values`.
using ValueId = std::size_t;
inline constexpr ValueId no_value = ~ValueId{0};

struct Value {
    enum class Source : std::uint8_t { Input, Constant, Instruction };

    /// A constant's elements. For any other value it is a placeholder, which has a shape, strides, a dtype and a
    /// device, but no elements.
    Tensor tensor;
    Source source;
    bool is_steady = false; ///< of an input: it is expected to be the same in the next call, as a trained weight is
};

/// An input of an instruction, or an output of a trace.
struct Use {
    ValueId value = no_value; ///< `no_value` for a number, and for an optional input that was left out
    bool is_attached = false; ///< gradients flow back this way: there was no `detach`, `value` or NoGrad in between
    bool is_number = false;
    Scalar number = {};
};

/// One application of a primitive.
struct Instruction {
    const Primitive* primitive;
    const char* name; ///< as in `Application`
    const char* call; ///< the outermost public call that it served, for errors
    List<Use> inputs = {};
    List<ValueId> outputs = {}; ///< `no_value` for one that the primitive omits
    bool is_view = false;       ///< its output shows elements of its first input, from `view_offset` on
    Index view_offset = 0;

    template <class P>
    bool is() const {
        return primitive->id == primitive_id<P>;
    }

    /// For an elementwise operation, such as `op::Add`.
    template <class Op>
    bool is_op() const {
        return primitive->is_elementwise && primitive->id == Op::names.number;
    }

    /// Even empty attributes have an address, since a reference is bound to them.
    Bytes attributes() const {
        return {attribute_bytes > 0 ? static_cast<const void*>(attribute_words.begin()) : this, attribute_bytes};
    }

    template <class Attributes>
    const Attributes& attributes_as() const {
        return *static_cast<const Attributes*>(attributes().data);
    }

    NABLA_LAZY void set_attributes(Bytes bytes) {
        List<Index> words;
        for (std::size_t done = 0; done < bytes.size; done += sizeof(Index)) words.push_back(0);
        if (bytes.size > 0) std::memcpy(words.begin(), bytes.data, bytes.size);
        attribute_words = std::move(words);
        attribute_bytes = bytes.size;
    }

    /// For a step that a pass has made of several: what they were, such as "mul add relu". It is only shown.
    List<const char*> fused = {};

    Tensor rule = {}; ///< the UserRule of a `custom_op` that a gradient can reach

    List<Index> attribute_words = {};
    std::size_t attribute_bytes = 0;
};

/// The function gave a leaf that it captures a new value.
struct Write {
    std::size_t leaf; ///< its position in `Trace::captured`
    ValueId value;
};

struct Trace {
    List<Value> values;
    List<Instruction> instructions; ///< each after those that make its inputs
    List<ValueId> inputs;           ///< the arguments, and then one for each of `captured`
    List<Var> captured;             ///< the Vars from outside the function that are no constants
    List<Use> outputs;
    List<Write> writes;
    Tensor assumptions; ///< of a trace that is kept; see assumptions.hpp

    const Tensor& operator[](ValueId id) const { return values[id].tensor; }
    bool is_constant(ValueId id) const { return values[id].source == Value::Source::Constant; }

    NABLA_LAZY ValueId add_value(Tensor tensor, Value::Source source) {
        values.push_back({std::move(tensor), source});
        return values.size() - 1;
    }
};

inline Index byte_count_of(const Tensor& x) {
    if (shape_of(x).numel() > max_block_bytes) refuse_size(shape_of(x));
    return shape_of(x).numel() * size_of(body(x).dtype);
}

/// A list of `count` copies.
template <class T>
List<T> repeated(std::size_t count, const T& item) {
    List<T> list;
    list.reserve(count);
    for (std::size_t i = 0; i < count; ++i) list.push_back(item);
    return list;
}

/// For each value, the position of the last instruction that reads it, or else of the one that makes it. It is the
/// number of instructions for what the trace returns or writes. With `through_views`, reading a view counts as reading
/// the value that it shows.
NABLA_LAZY List<std::size_t> last_uses(const Trace& trace, bool through_views = false) {
    List<std::size_t> last = repeated<std::size_t>(trace.values.size(), 0);
    const auto note = [&](ValueId id, std::size_t position) {
        if (id != no_value) last[id] = position;
    };
    for (std::size_t position = 0; position < trace.instructions.size(); ++position) {
        for (const Use& input : trace.instructions[position].inputs) note(input.value, position);
        for (const ValueId output : trace.instructions[position].outputs) note(output, position);
    }
    for (const Use& output : trace.outputs) note(output.value, trace.instructions.size());
    for (const Write& write : trace.writes) note(write.value, trace.instructions.size());
    for (std::size_t position = trace.instructions.size(); through_views && position-- > 0;) {
        const Instruction& x = trace.instructions[position];
        if (x.is_view) last[x.inputs[0].value] = std::max(last[x.inputs[0].value], last[x.outputs[0]]);
    }
    return last;
}

} // namespace nabla::detail
