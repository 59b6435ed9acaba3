// Changing a part of a tensor in place while the tape runs.
//
// `apply` reuses no input of a recorded operation, since the tape may want its value. But n changes to small parts
// would then copy the whole n times, and the rules of such changes read no value.
#pragma once

#include "define.hpp"

namespace nabla::detail {

/// Makes the node first and runs the operation off the tape. So an error leaves the first input as it was.
NABLA_LAZY NABLA_NOINLINE Var record_then_apply(const Primitive& primitive, Bytes attributes, Inputs inputs,
                                                const char* name) {
    // A tracer must hear of the node together with the operation, and the node of a small value notes its elements.
    if (Tracer::current || shape_of(inputs[0]).numel() <= Preview::capacity || !should_record(inputs))
        return results_of<Var>(primitive, attributes, inputs, name);
    Var result;
    Tensor output = inputs[0]; // for now, it only tells the node its shape, dtype and device
    Application a{primitive, attributes, inputs, &output, name};
    a.handle = &result;
    if (Node* const node = add_node(a)) node->begin()->value.close();
    output.close();
    apply(a);
    Access::own_value(result) = std::move(output);
    return result;
}
NABLA_COMPILED_ONCE(Var record_then_apply(const Primitive&, Bytes, Inputs, const char*));

/// `apply_as` for a linear primitive whose output is `whole` with a part changed. If nobody else sees the memory of
/// `whole`, the output takes it over.
template <class P, class X, class... Others>
Joint<X> apply_in_place(const char* name, const typename P::Attributes& attributes, X&& whole,
                        const Others&... others) {
    static_assert(P::keep == Keep::Nothing && P::reusable_inputs == 1 && sizeof...(Others) + 1 == P::inputs);
    if constexpr (is_var<X>) {
        const Operand operands[] = {std::forward<X>(whole), others...};
        return record_then_apply(primitive_of<P, Var>(), {&attributes, sizeof attributes}, {operands, P::inputs}, name);
    } else {
        return apply_as<P>(name, attributes, std::forward<X>(whole), others...);
    }
}

} // namespace nabla::detail
