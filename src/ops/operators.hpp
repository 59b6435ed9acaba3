// + - * / and their assignments.
#pragma once

#include "arithmetic.hpp"

namespace nabla {
namespace detail {

template <class Op, class Other>
Tensor& update(Tensor& target, const Other& other) {
    const Operand operands[] = {std::as_const(target), other};
    Mapping(map_op<Op>(), operands).write_to(target);
    return target;
}

/// `compute(leaf's value)` updates it by the rule for writes to a Tensor, for every handle.
template <class Compute>
void update_leaf(Node& leaf, const Compute& compute) {
    if (is_recording)
        fail<Error>("a leaf that requires a gradient cannot be changed while the tape runs; "
                    "put the update in a NoGrad scope, or call set_value");
    const AllocateFrom allocator(leaf.home);
    compute(leaf.value);
}

template <class Op, class Other>
Var& update(Var& target, const Other& other) {
    if (!target.is_leaf() || !target.requires_grad()) return target = elementwise<Op, Var>(std::move(target), other);
    const Call call(Op::names.name, target);
    Node* const leaf = Access::node(target);
    update_leaf(*leaf, [&](Tensor& value) { update<Op>(value, other); });
    add_handle(leaf);
    return target = Access::var<Var>(Tensor(), leaf); // in case the handle held an earlier value
}

} // namespace detail

template <class X>
[[nodiscard]] detail::Joint<X> operator-(X&& x) {
    return std::forward<X>(x).neg();
}

#define NABLA_X(symbol, assignment, Struct)                                                                            \
    template <class A, class B>                                                                                        \
    [[nodiscard]] detail::Mixed<A, B> operator symbol(A&& a, B&& b) {                                                  \
        return detail::elementwise<detail::op::Struct, detail::Mixed<A, B>>(std::forward<A>(a), std::forward<B>(b));   \
    }                                                                                                                  \
    template <class Other, detail::Require<std::is_same_v<detail::Mixed<Tensor, Other>, Tensor>>>                      \
    Tensor& Tensor::operator assignment(const Other& other)& {                                                         \
        return detail::update<detail::op::Struct>(*this, other);                                                       \
    }                                                                                                                  \
    template <class Other>                                                                                             \
    detail::For<Var&, Var, Other> Var::operator assignment(const Other& other)& {                                      \
        return detail::update<detail::op::Struct>(*this, other);                                                       \
    }
NABLA_X(+, +=, Add)
NABLA_X(-, -=, Sub)
NABLA_X(*, *=, Mul)
NABLA_X(/, /=, Div)
#undef NABLA_X

} // namespace nabla
