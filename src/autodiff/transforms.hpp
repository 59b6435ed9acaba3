// Derivatives of functions. Each transform calls its function once, on new leaves and with the tape running, and
// returns plain Tensors: the caller's Vars, and those that the function captures, stay as they were. `jacobian` and
// `hessian` are in graph/jacobians.hpp, and the transforms that nest in graph/derivatives.hpp.
#pragma once

#include "../tensor/random.hpp"
#include "custom.hpp"
#include "gradcheck.hpp"

namespace nabla {

/// What `value_and_grad` returns. `Gradient` is Tensor or List<Tensor>.
template <class Gradient>
struct ValueAndGrad {
    Tensor value;
    Gradient grad;
};

/// What `jvp` and `vjp` return.
struct ValueAndProduct {
    Tensor value;
    Tensor product;
};

namespace detail {

/// The arguments of the transforms whose functions are running on this thread, innermost first.
struct Arguments {
    const List<Var>& leaves;
    const Arguments* outer;

    static inline NABLA_THREAD_LOCAL const Arguments* current = nullptr;
};

/// An argument starts at a huge depth, which every node that is computed from it inherits. A backward pass skips nodes
/// that are shallower than its targets, so it wastes no time in the graphs of captured Vars.
inline constexpr Index argument_depth = Index{1} << 40;

NABLA_LAZY [[noreturn]] void refuse_constant_gradient() {
    fail<Error>("the function's result does not depend on its argument, and it took a gradient as a constant; ",
                "take that with grad(y, inputs, /*create_graph=*/true), or under NoGrad if zeros are meant");
}

NABLA_LAZY void require_one_element(const Var& output) {
    if (shape_of(output).numel() != 1)
        fail<ShapeError>("the function must return one element, not shape ", shape_of(output),
                         "; reduce it with sum() or mean()");
}

/// A seed for a pass whose result is not used. A rule that refuses a degenerate point looks at its upstream gradient to
/// decide. Ones could cancel on the way there, as they do in a softmax; random numbers do not.
NABLA_LAZY Tensor generic_numbers(const Tensor& like) {
    const auto number = [](Index i) { return 0.5 + unit_interval(philox(0, static_cast<std::uint64_t>(i)).first); };
    return generate(shape_of(like), body(like).dtype, number).on(device_of(like));
}

/// A function's output, and the graph that leads to it from copies of its arguments.
template <class X = Var>
class RecordedCall : Pinned {
public:
    template <class Function>
    RecordedCall(const char* name, const List<X>& arguments, const Function& function)
        : is_inside_recording_(is_recording), recording_(is_recording, true) {
        for (const X& argument : arguments) {
            const Call call(name, argument);
            leaves.push_back(new_leaf(value_of(argument)));
        }
        const std::size_t constant_gradients = constant_gradient_count;
        {
            const Arguments running{leaves, Arguments::current};
            const Override<const Arguments*> scope(Arguments::current, &running);
            output = function(std::as_const(leaves));
        }
        const Call call(name);
        if (!output.defined()) fail<Error>("the function returned an undefined Var");
        const Node* const root = Access::node(output);
        if (constant_gradient_count != constant_gradients && (!root || root->depth < argument_depth))
            refuse_constant_gradient();
        refuse_nesting(arguments);
        refuse_bypass(arguments);
    }

    static X new_leaf(const Tensor& value) {
        X leaf = X::leaf(value);
        Access::node(leaf)->depth = argument_depth;
        return leaf;
    }

    /// The gradient of `sum(root * seed)` for each of `targets`, in its dtype.
    static List<X> pull_back(const X& root, const X& seed, const List<X>& targets, bool create_graph = false) {
        const Override<bool> strict(rules_must_be_recorded, create_graph);
        Schedule pass = backpropagate(root, seed, &targets, create_graph ? Graph::Extend : Graph::Retain);
        const Override<bool> recording(is_recording, create_graph);
        List<X> gradients;
        for (const X& target : targets) {
            const X gradient = gradient_of(pass, target);
            gradients.push_back(gradient.defined() ? gradient.dtype(target.dtype()) : X(target.zeros_like()));
        }
        return gradients;
    }

    Tensor unit_seed() const {
        require_one_element(output);
        return Tensor::ones(shape_of(output), float_type(output.dtype()));
    }

    /// Our result is a constant, so an outer transform would silently take its derivative to be zero.
    void refuse_nesting(const List<X>& arguments) const {
        if (!Arguments::current || !is_inside_recording_) return;
        NodeSet behind = behind_output(argument_depth, arguments);
        for (const Arguments* outer = Arguments::current; outer; outer = outer->outer)
            for (const X& leaf : outer->leaves)
                if (behind.contains(Access::node(leaf)))
                    fail<Error>("its result is a constant, which the transform around it cannot differentiate; ",
                                "use grad(y, {x}, true), or NoGrad if a constant is meant");
    }

    List<X> leaves;
    X output;

private:
    /// The nodes that lead to the output or to one of `others`, down to a depth.
    NodeSet behind_output(Index lowest_depth, const List<X>& others = {}) const {
        NodeSet behind;
        const auto reach = [&](Node* node) {
            if (node && node->depth >= lowest_depth) behind.add(node);
        };
        reach(Access::node(output));
        for (const X& other : others) reach(Access::node(other));
        for (std::size_t number = 0; number < behind.size(); ++number)
            for (const Edge& edge : *behind[number]) reach(edge.target());
        return behind;
    }

    /// A function that calls a model reads its parameters and not our copies, whose gradients would silently be zero.
    void refuse_bypass(const List<X>& arguments) const {
        NodeSet copies, all; // each is filled once it is needed
        for (std::size_t i = 0; i < arguments.size() && output.requires_grad(); ++i) {
            if (!arguments[i].requires_grad() || !arguments[i].is_leaf()) continue;
            if (copies.size() == 0) copies = behind_output(argument_depth);
            if (copies.contains(Access::node(leaves[i]))) continue;
            if (all.size() == 0) all = behind_output(0);
            if (all.contains(Access::node(arguments[i])))
                fail<Error>("the function ignores its argument ", i, " and uses the leaf that it was copied from; ",
                            "for a model's parameters call grad(loss, parameters), and for a constant pass value()");
        }
    }

    bool is_inside_recording_;
    Override<bool> recording_;
};

/// RecordedCall<Var>, named so that it is compiled only with a transform that is called.
template <class Function>
using RecordedCallOf = RecordedCall<std::conditional_t<std::is_void_v<Function>, void, Var>>;

template <class Function>
auto of_first(Function& function) {
    return [&function](const List<Var>& xs) -> Var { return function(xs[0]); };
}

template <class Function>
ValueAndGrad<List<Tensor>> value_and_grads(const Function& function, const List<Var>& parameters) {
    const RecordedCallOf<Function> recorded("value_and_grad", parameters, function);
    const Call call("value_and_grad");
    ValueAndGrad<List<Tensor>> result{value_of(recorded.output), {}};
    for (const Var& gradient : recorded.pull_back(recorded.output, recorded.unit_seed(), recorded.leaves))
        result.grad.push_back(value_of(gradient));
    return result;
}

} // namespace detail

/// `f(x)`, which has one element, and its gradient, in the shape and dtype of `x`.
template <class Function>
[[nodiscard]] ValueAndGrad<Tensor> value_and_grad(Function f, const Var& x) {
    auto [value, gradients] = detail::value_and_grads(detail::of_first(f), {x});
    return {value, gradients[0]};
}

/// The same for a List, vector or array of Tensors or Vars. `f` takes a List<Var>, or up to three Vars.
template <class Function, class Parameters, class = detail::Joint<typename Parameters::value_type>>
[[nodiscard]] ValueAndGrad<List<Tensor>> value_and_grad(Function f, const Parameters& parameters) {
    List<Var> list;
    for (const auto& parameter : parameters) list.push_back(parameter);
    return detail::value_and_grads([&](const List<Var>& xs) { return detail::call_with("value_and_grad", f, xs); },
                                   list);
}

template <class Function>
[[nodiscard]] ValueAndGrad<List<Tensor>> value_and_grad(Function f, std::initializer_list<Var> parameters) {
    return value_and_grad(std::move(f), List<Var>(parameters));
}

/// `f(x)`, and `u` times its Jacobian. `u` has the shape of the output, and the product that of `x`.
template <class Function>
[[nodiscard]] ValueAndProduct vjp(Function f, const Var& x, const Var& u) {
    using namespace detail;
    const RecordedCallOf<Function> recorded("vjp", {x}, of_first(f));
    const Call call("vjp", recorded.output, u);
    if (shape_of(u) != shape_of(recorded.output)) fail<ShapeError>("u must have the shape of the function's output");
    recorded.refuse_nesting({u});
    return {value_of(recorded.output), value_of(recorded.pull_back(recorded.output, value_of(u), recorded.leaves)[0])};
}

/// `f(x)`, and its Jacobian times `v`. `v` has the shape of `x`, and the product that of the output.
/// A backward pass is linear in its seed, so a pass back through that pass goes forwards (Townsend, "A new trick for
/// calculating Jacobian vector products", 2017).
template <class Function>
[[nodiscard]] ValueAndProduct jvp(Function f, const Var& x, const Var& v) {
    using namespace detail;
    const RecordedCallOf<Function> recorded("jvp", {x}, of_first(f));
    const Call call("jvp", x, v);
    if (shape_of(v) != shape_of(x)) fail<ShapeError>("v must have the shape of x");
    recorded.refuse_nesting({v});
    const Tensor& value = value_of(recorded.output);
    if (!recorded.output.requires_grad()) return {value, value.zeros_like()};
    const Var seed = recorded.new_leaf(generic_numbers(value));
    const Var pulled = recorded.pull_back(recorded.output, seed, recorded.leaves, true)[0];
    return {value, value_of(recorded.pull_back(pulled, value_of(v), {seed})[0])};
}

} // namespace nabla
