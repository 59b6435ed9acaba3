// concat and stack.
#pragma once

#include "pieces.hpp"

namespace nabla {
namespace detail {

struct Join : Linear<any_number> {
    static constexpr const char* name = "concat";
    static constexpr bool evals_anywhere = true;

    /// They are followed in memory by the extent of each piece along the axis. The gradient needs those of the constant
    /// pieces too, which the tape does not keep.
    struct Attributes {
        Index axis;
        Index stacks; ///< 1 if each piece gets a new axis first

        /// Where piece `i` lies in the whole, if those before it are `start` long. -1 marks one without the axis.
        Part part(int i, Index start) const {
            const Index extent = reinterpret_cast<const Index*>(this + 1)[i];
            return extent < 0 ? Part{Part::Kind::Position, axis, start} : slice_part(axis, start, extent);
        }
    };

    NABLA_LAZY static Spec infer(const Attributes& a, const Inputs& pieces) {
        const auto piece_shape = [&](int i) -> Shape {
            const Shape& shape = shape_of(pieces[i]);
            if (a.stacks && shape != shape_of(pieces[0]))
                fail<ShapeError>("tensor ", i, " has shape ", shape, ", unlike the first");
            return a.stacks ? shape.inserted(a.axis, 1) : shape.padded(std::max(shape.rank(), 1));
        };
        const Shape first = piece_shape(0);
        const int along = resolve_axis(a.axis, first.rank());
        DType dtype = DType::Bool;
        Index length = 0;
        for (int i = 0; i < pieces.count; ++i) {
            const Shape shape = piece_shape(i);
            if (shape.rank() != first.rank() || shape.without(along) != first.without(along))
                fail<ShapeError>("tensor ", i, " has shape ", shape, ", but may differ from the first only along axis ",
                                 along);
            if (shape[along] > max_index - length) fail<ShapeError>("the joined extent overflows 64 bits");
            length += shape[along];
            dtype = promote(dtype, body(pieces[i]).dtype);
        }
        return {first.with(along, length), dtype};
    }

    NABLA_LAZY static void eval(const Attributes& a, const Inputs& pieces, const Tensor& whole) {
        Index start = 0;
        for (int i = 0; i < pieces.count; ++i) {
            const Part part = a.part(i, start);
            overwrite(part.view_in(whole), pieces[i]);
            start += part.count;
        }
    }

    NABLA_LAZY static void gradient(const Attributes& a, Step& step) {
        Index start = 0;
        for (int i = 0; i < step.node.edge_count; ++i) {
            const Part part = a.part(i, start);
            if (step.needs(i)) step.give(i, apply<Extract>(part, step.upstream));
            start += part.count;
        }
    }
};
NABLA_PRIMITIVE(Join);

template <class Pieces, class X = typename Pieces::value_type>
X join(const char* name, const Pieces& pieces, Axis axis, bool stacks) {
    Call call(name);
    if (pieces.size() == 0) fail<ShapeError>("there are no tensors to join");
    List<Operand> operands;
    List<Index> attributes;
    operands.reserve(pieces.size());
    attributes.reserve(pieces.size() + 2);
    attributes.push_back(axis);
    attributes.push_back(stacks ? 1 : 0);
    for (const X& piece : pieces) {
        call.add(piece);
        operands.push_back(piece);
        const int rank = shape_of(piece).rank();
        attributes.push_back(!stacks && axis >= -rank && axis < rank ? shape_of(piece)[axis] : -1);
    }
    return results_of<X>(primitive_of<Join, X>(), {attributes.begin(), attributes.size() * sizeof(Index)},
                         {operands.begin(), static_cast<int>(operands.size())}, name);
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
