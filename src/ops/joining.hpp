// concat and stack.
#pragma once

#include "pieces.hpp"

namespace nabla {
namespace detail {

/// With `stacking`, each piece gets a new axis first.
template <class Pieces, class X = typename Pieces::value_type>
X join(const char* name, const Pieces& pieces, Axis axis, bool stacking) {
    Call call(name);
    const std::size_t count = pieces.size();
    const auto piece = [&](std::size_t i) -> const X& { return pieces.begin()[static_cast<std::ptrdiff_t>(i)]; };
    if (count == 0) fail<ShapeError>("there are no tensors to join");
    for (std::size_t i = 0; i < count; ++i) call.add(piece(i));
    const auto piece_shape = [&](std::size_t i) -> Shape {
        const Shape& shape = shape_of(piece(i));
        if (stacking && shape != shape_of(piece(0)))
            fail<ShapeError>("tensor ", i, " has shape ", shape, ", unlike the first");
        return stacking ? shape.inserted(axis, 1) : shape.padded(std::max(shape.rank(), 1));
    };

    const Shape first = piece_shape(0);
    const int along = resolve_axis(axis, first.rank());
    DType dtype = DType::Bool;
    Device device;
    List<SlicePart> parts;
    Index length = 0;
    for (std::size_t i = 0; i < count; ++i) {
        const Shape shape = piece_shape(i);
        if (shape.rank() != first.rank() || shape.without(along) != first.without(along))
            fail<ShapeError>("tensor ", i, " has shape ", shape, ", but may differ from the first only along axis ",
                             along);
        if (shape[along] > max_index - length) fail<ShapeError>("the joined extent overflows 64 bits");
        parts.push_back({along, length, shape[along], 1, stacking || shape_of(piece(i)).rank() == 0});
        length += shape[along];
        dtype = promote(dtype, body(piece(i)).dtype);
        if (device.is_cpu()) device = device_of(piece(i));
    }

    Tensor whole = uninitialized(first.with(along, length), dtype, device);
    for (std::size_t i = 0; i < count; ++i) overwrite(parts[i](whole), value_of(piece(i)));
    if constexpr (is_var<X>) {
        if (current_witness) current_witness->saw_setting(&axis, sizeof axis);
        List<Operand> operands;
        for (std::size_t i = 0; i < count; ++i) operands.push_back(piece(i));
        auto rule = [parts = std::move(parts)](auto& step) {
            for (int i = 0; i < step.input_count(); ++i)
                if (step.needs(i)) step.give(i, extract("extract", step.upstream, parts[to_size(i)]));
        };
        if (should_record(operands.begin(), count))
            return add_node(name, Keep::Nothing, std::move(whole), Rule::of(std::move(rule)), operands.begin(), count);
    }
    return whole;
}

/// Tensor or Var, for a List, vector, array or deque of them.
template <class Pieces>
using PieceOf = Joint<typename Pieces::value_type>;

} // namespace detail

/// Joins along an existing axis. A tensor of rank 0 counts as one of shape (1).
template <class Pieces>
[[nodiscard]] detail::PieceOf<Pieces> concat(const Pieces& pieces, Axis axis = 0) {
    return detail::join("concat", pieces, axis, false);
}

/// Joins tensors of one shape along a new axis.
template <class Pieces>
[[nodiscard]] detail::PieceOf<Pieces> stack(const Pieces& pieces, Axis axis = 0) {
    return detail::join("stack", pieces, axis, true);
}

template <class Pieces>
[[nodiscard]] detail::PieceOf<Pieces> stack_axis0(const Pieces& pieces) {
    return stack(pieces, 0);
}

// The same for braces, which may mix Tensors and Vars.

NABLA_LAZY [[nodiscard]] Tensor concat(std::initializer_list<Tensor> pieces, Axis axis = 0) {
    return detail::join("concat", pieces, axis, false);
}
NABLA_LAZY [[nodiscard]] Var concat(std::initializer_list<Var> pieces, Axis axis = 0) {
    return detail::join("concat", pieces, axis, false);
}
NABLA_LAZY [[nodiscard]] Tensor stack(std::initializer_list<Tensor> pieces, Axis axis = 0) {
    return detail::join("stack", pieces, axis, true);
}
NABLA_LAZY [[nodiscard]] Var stack(std::initializer_list<Var> pieces, Axis axis = 0) {
    return detail::join("stack", pieces, axis, true);
}
NABLA_LAZY [[nodiscard]] Tensor stack_axis0(std::initializer_list<Tensor> pieces) { return stack(pieces, 0); }
NABLA_LAZY [[nodiscard]] Var stack_axis0(std::initializer_list<Var> pieces) { return stack(pieces, 0); }

} // namespace nabla
