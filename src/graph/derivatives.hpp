// The derivative of a function, as a function: `grad`, `value_and_grad`, `jacfwd`, `jacrev` and `hessian`.
//
// Each calls its function once, with the tape running, and so the function may read values. The argument gets a node of
// its own, where the derivative stops. So in grad(x => x * grad(y => x + y)(x)) the inner derivative does not take the
// `x` that it captures for its `y` (Siskind and Pearlmutter, "Perturbation confusion and referential transparency",
// 2005), while the outer one, and `backward`, go through both.
#pragma once

#include "jacobians.hpp"
#include "transformed.hpp"

namespace nabla {

/// What the function from `value_and_grad(f)` returns. It also serves as a list of the two.
template <>
struct ValueAndGrad<Var> {
    Var value;
    Var grad;

    static constexpr std::size_t size() { return 2; }
    NABLA_LAZY Var operator[](std::size_t position) const { return List<Var>{value, grad}[position]; }
    operator List<Var>() const { return {value, grad}; }
};

namespace detail {

template <>
struct Results<ValueAndGrad<Var>> {
    NABLA_LAZY static void append(const ValueAndGrad<Var>& returned, List<Var>& list) {
        for (const Var* const x : {&returned.value, &returned.grad}) list.push_back(*x);
    }
    NABLA_LAZY static ValueAndGrad<Var> from(List<Var> list) { return {std::move(list[0]), std::move(list[1])}; }
};

enum class Wanted : std::uint8_t { Gradient, ValueAndGradient, ForwardJacobian, ReverseJacobian, Hessian };

/// Whether the graph behind the outputs has a node, other than `x`, whose gradient somebody could still ask for.
NABLA_LAZY bool is_shared_graph(const List<Var>& outputs, const Var& x) {
    NodeSet behind;
    for (const Var& y : outputs)
        if (y.requires_grad()) behind.add(Access::node(y));
    const std::size_t roots = behind.size();
    for (std::size_t number = 0; number < behind.size(); ++number) {
        Node& node = *behind[number];
        if (&node != Access::node(x)) {
            if (node.handles.load() > (number < roots ? 1 : 0)) return true;
            if (!node.is_leaf() && node.depth < Access::node(x)->depth) return true; // it is not computed from `x`
        }
        for (const Edge& edge : node)
            if (requires_grad(edge.target())) behind.add(edge.target());
    }
    return false;
}

/// The gradient of the only element of `y`.
NABLA_LAZY Var gradient_by(const Var& y, const Var& x, Graph graph) {
    const Override<bool> recording(is_recording, graph == Graph::Extend);
    const Tensor one = filled(shape_of(y), 1, float_type(body(y).dtype), device_of(y));
    // If the result may be differentiated, the seed is on the tape, so that a rule which leaves that is noticed.
    const Var gradient = pulled_back({y}, {graph == Graph::Extend ? Var::leaf(one) : Var(one)}, x, graph);
    return gradient.defined() ? gradient.dtype(x.dtype()) : Var(x.zeros_like());
}

/// One call of a function, with a node of its own for the argument at `position`.
template <class = void>
struct DifferentiatedCall : Pinned {
    DifferentiatedCall(const char* name, ListFunction function, List<Var> arguments, std::size_t position) {
        const bool is_inside_recording = is_recording;
        const Override<bool> recording(is_recording, true);
        {
            Call call(name);
            if (position >= arguments.size())
                fail<Error>("the derivative is by argument ", position, ", and there are only ", arguments.size());
            const Var given = std::move(arguments[position]);
            call.add(given);
            x = aliased("argument", is_inside_recording && given.requires_grad() ? given : Var::leaf(value_of(given)));
            Index& depth = Access::node(x)->depth;
            depth = std::max(depth, argument_depth);
        }
        arguments[position] = x;
        const std::size_t constant_gradients = constant_gradient_count;
        {
            const List<Var> own{x};
            const Arguments running{own, Arguments::current};
            const Override<const Arguments*> scope(Arguments::current, &running);
            outputs = results_of_call(function, arguments);
        }
        const Call call(name);
        bool may_depend = false;
        for (const Var& y : outputs) {
            if (!y.defined()) fail<Error>("the function returned an undefined Var");
            may_depend |= y.requires_grad() && Access::node(y)->depth >= Access::node(x)->depth;
        }
        if (constant_gradient_count != constant_gradients && !may_depend) refuse_constant_gradient();
        arguments.clear();
        if (is_shared_graph(outputs, x)) graph = is_inside_recording ? Graph::Extend : Graph::Retain;
    }

    const Var& only_element() const {
        if (outputs.size() != 1) fail<Error>("the function must return one Var, not ", outputs.size());
        require_one_element(outputs[0]);
        return outputs[0];
    }

    Var x;
    List<Var> outputs;
    Graph graph = Graph::Free; ///< Extend only if something outside may want to differentiate the derivative
};

NABLA_LAZY List<Var> call_gradient(Wanted wanted, ListFunction function, const List<Var>& arguments,
                                   std::size_t position) {
    const char* const name = wanted == Wanted::Gradient ? "grad" : "value_and_grad";
    const DifferentiatedCall<> recorded(name, function, arguments, position);
    const Call call(name);
    const Var& y = recorded.only_element();
    const Var gradient = gradient_by(y, recorded.x, recorded.graph);
    if (wanted == Wanted::Gradient) return {gradient};
    return {recorded.graph == Graph::Extend ? y : y.detach(), gradient};
}
NABLA_COMPILED_ONCE(List<Var> call_gradient(Wanted, ListFunction, const List<Var>&, std::size_t));

NABLA_LAZY List<Var> call_jacobian(Wanted wanted, ListFunction function, const List<Var>& arguments,
                                   std::size_t position) {
    const bool is_forward = wanted == Wanted::ForwardJacobian;
    const char* const name = wanted == Wanted::Hessian ? "hessian" : is_forward ? "jacfwd" : "jacrev";
    DifferentiatedCall<> recorded(name, function, arguments, position);
    const Call call(name);
    if (wanted == Wanted::Hessian) recorded.outputs = {gradient_by(recorded.only_element(), recorded.x, Graph::Extend)};
    return jacobians(name, recorded.outputs, recorded.x, is_forward ? Direction::Forward : Direction::Reverse,
                     recorded.graph == Graph::Extend ? Graph::Extend : Graph::Retain);
}
NABLA_COMPILED_ONCE(List<Var> call_jacobian(Wanted, ListFunction, const List<Var>&, std::size_t));

template <Wanted What>
struct Differentiate {
    template <class Returned>
    using Gives =
        std::conditional_t<What == Wanted::ValueAndGradient, ValueAndGrad<Var>,
                           std::conditional_t<What == Wanted::Gradient || What == Wanted::Hessian, Var, Returned>>;

    List<Var> operator()(ListFunction function, const List<Var>& arguments) const {
        if constexpr (What <= Wanted::ValueAndGradient) return call_gradient(What, function, arguments, position);
        else return call_jacobian(What, function, arguments, position);
    }

    std::size_t position;
};

template <class Function, Wanted What>
using Differentiated = std::enable_if_t<!is_array<Function>, Transformed<Function, Differentiate<What>>>;

} // namespace detail

/// The function that gives the gradient of `f`, which returns one element, by its argument at `Position`.
template <std::size_t Position = 0, class Function>
[[nodiscard]] detail::Differentiated<Function, detail::Wanted::Gradient> grad(Function f) {
    return {std::move(f), {Position}};
}

/// The same together with the value of `f`, as `value` and `grad`.
template <std::size_t Position = 0, class Function>
[[nodiscard]] detail::Differentiated<Function, detail::Wanted::ValueAndGradient> value_and_grad(Function f) {
    return {std::move(f), {Position}};
}

/// The function that gives the Jacobian of each result of `f`: its axes, and then the argument's. Forward mode takes
/// time in proportion to the elements of the argument.
template <std::size_t Position = 0, class Function>
[[nodiscard]] detail::Differentiated<Function, detail::Wanted::ForwardJacobian> jacfwd(Function f) {
    return {std::move(f), {Position}};
}

/// The same in reverse mode, which takes time in proportion to the elements of the results.
template <std::size_t Position = 0, class Function>
[[nodiscard]] detail::Differentiated<Function, detail::Wanted::ReverseJacobian> jacrev(Function f) {
    return {std::move(f), {Position}};
}

/// The function that gives the second derivatives of `f`, which returns one element: the argument's axes, twice.
template <std::size_t Position = 0, class Function>
[[nodiscard]] detail::Differentiated<Function, detail::Wanted::Hessian> hessian(Function f) {
    return {std::move(f), {Position}};
}

} // namespace nabla
