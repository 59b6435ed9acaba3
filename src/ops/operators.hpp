// The operators of C++, each of which is another spelling of an elementwise operation.
#pragma once

#include "arithmetic.hpp"
#include "logic.hpp"
#include "remainders.hpp"

namespace nabla {
namespace detail {

template <class Op, class Other>
Tensor& update(Tensor& target, const Other& other) {
    const Operand operands[] = {std::as_const(target), other};
    apply_map_to(target, map_op<Op>(), operands);
    return target;
}

/// Whether the user has another handle to this leaf. Those of compiled functions do not count.
inline bool has_other_handles(const Node& leaf) {
    const int handles = leaf.handles.load();
    const TraceWatch* const watch = TraceWatch::installed.load();
    return handles > 1 && (!watch || handles - watch->handles_to(leaf) > 1);
}

/// Whether `target op= operand` writes a leaf, or else stands for `target = target op operand`. Where either could lose
/// a gradient or an update without a sign, it is an Error. With `Sets`, its advice is for `set`.
template <bool Sets = false>
NABLA_NOINLINE bool writes_leaf(const Var& target, const Operand& operand) {
    if (operand.tensor && !fits_into(shape_of(*operand.tensor), shape_of(target)))
        fail<ShapeError>("a compound assignment keeps the shape of its target; for another, write it as w = w + x");
    const Node* const node = Access::node(target);
    const auto replaces_target = [&] {
        note_assignment(target);
        return false;
    };
    if (!node) return replaces_target();
    // What a rule or a checkpoint's second run gets for a leaf has a value of its own: the one that was saved.
    if (!node->is_leaf() || Access::own_value(target).defined()) {
        if (!is_recording && !is_in_custom_rule && !node->is_spent.load() && !node->is_freed)
            fail<Error>(Sets ? "under NoGrad it would cut its target off from the graph; "
                             : "under NoGrad a compound assignment would cut its target off from the graph; ",
                        Sets ? "leave the NoGrad scope, or detach() the target first"
                             : "leave the NoGrad scope, or write it as w = w.detach() + x");
        return replaces_target();
    }
    const bool is_member = node->is_member.load();
    // The tape stands still in a custom rule, but not because its author wants to write the constants that it captures.
    if (is_in_custom_rule && !node->requires_grad && !is_member && has_other_handles(*node)) return false;
    if (!is_recording) return true;
    if (requires_grad(operand.node) && !node->requires_grad && !is_member)
        return replaces_target(); // a sum that began as a constant
    if (node->requires_grad || requires_grad(operand.node) || (!is_member && has_other_handles(*node)))
        fail<Error>("while the tape runs, this leaf cannot be written; to change it for every handle, put the update ",
                    Sets ? "in a NoGrad scope, and for a new result write to a clone()"
                         : "in a NoGrad scope or call set_value, and for a new result write it as w = w + x");
    return true;
}

template <class Op, class Other>
Var& update(Var& target, const Other& other) {
    Call call(Op::names.name, target);
    call.add(other);
    if (!writes_leaf(target, other)) return target = elementwise<Op, Var>(std::move(target), other);
    Node& leaf = *Access::node(target);
    const AllocateFrom allocator(home_to_write(leaf));
    update<Op>(leaf_to_write(leaf), other);
    return target;
}

} // namespace detail

template <class X>
[[nodiscard]] detail::Joint<X> operator-(X&& x) {
    return std::forward<X>(x).neg();
}

template <class X>
[[nodiscard]] detail::Joint<X> operator+(X&& x) {
    return std::forward<X>(x);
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

/// As in NumPy and PyTorch, it has the sign of the divisor. `fmod` is the remainder of C++.
template <class A, class B>
[[nodiscard]] detail::Mixed<A, B> operator%(A&& a, B&& b) {
    return detail::elementwise<detail::op::Remainder, detail::Mixed<A, B>>(std::forward<A>(a), std::forward<B>(b));
}

#define NABLA_X(symbol, name)                                                                                          \
    template <class X>                                                                                                 \
    [[nodiscard]] detail::For<Tensor, X> operator symbol(const X& x) {                                                 \
        return x.name();                                                                                               \
    }
NABLA_X(~, bitwise_not)
NABLA_X(!, logical_not)
#undef NABLA_X

#define NABLA_X(symbol, Struct)                                                                                        \
    template <class A, class B>                                                                                        \
    [[nodiscard]] detail::For<Tensor, A, B> operator symbol(const A& a, const B& b) {                                  \
        return detail::elementwise<detail::op::Struct, detail::For<Tensor, A, B>>(a, b);                               \
    }
NABLA_X(==, Eq)
NABLA_X(!=, Ne)
NABLA_X(<, Lt)
NABLA_X(<=, Le)
NABLA_X(>, Gt)
NABLA_X(>=, Ge)
NABLA_X(&, BitwiseAnd)
NABLA_X(|, BitwiseOr)
NABLA_X(^, BitwiseXor)
NABLA_X(<<, BitwiseLeftShift)
NABLA_X(>>, BitwiseRightShift)
#undef NABLA_X

#define NABLA_X(assignment, Struct)                                                                                    \
    template <class X, class Other, detail::Require<std::is_same_v<detail::Mixed<X, Other>, X>> = 0>                   \
    X& operator assignment(X& target, const Other& other) {                                                            \
        return detail::update<detail::op::Struct>(target, other);                                                      \
    }
NABLA_X(%=, Remainder)
NABLA_X(&=, BitwiseAnd)
NABLA_X(|=, BitwiseOr)
NABLA_X(^=, BitwiseXor)
NABLA_X(<<=, BitwiseLeftShift)
NABLA_X(>>=, BitwiseRightShift)
#undef NABLA_X

} // namespace nabla
