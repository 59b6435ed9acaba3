// How a primitive is written. It is a struct that derives from one of the kinds below:
//
//     struct Cumsum : Linear<1> {
//         static constexpr const char* name = "cumsum";
//         struct Attributes { Index axis; };
//         NABLA_LAZY static Spec infer(Attributes a, const Tensor& x);
//         NABLA_LAZY static void eval(Attributes a, const Tensor& x, const Tensor& y);
//         NABLA_LAZY static Var gradient(Attributes a, Step& step);
//     };
//     NABLA_PRIMITIVE(Cumsum);
//
// `infer` checks shapes, dtypes and attributes, and describes the output. It reads no element.
// `eval` computes the output, on the CPU, into memory that exists. It checks what depends on values.
// `gradient` is the rule (autodiff/step.hpp). It returns the gradient of the first input, or calls `step.give` itself.
//
// Then `apply<Cumsum>({axis}, x)` is the operation, for a Tensor or a Var.
#pragma once

#include "../autodiff/backward.hpp"

namespace nabla::detail {

/// As a count of inputs. `infer` and `eval` then take them as one `Inputs`.
inline constexpr int any_number = 0;

enum class Derivative : std::uint8_t { Rule, Formula, Absent };

/// The defaults, which a primitive may hide with members of its own.
template <int InputCount, Derivative How, Keep Kept = Keep::Nothing>
struct Definition {
    struct Attributes {};

    static constexpr int inputs = InputCount;
    static constexpr Derivative derivative = How;
    static constexpr Keep keep = Kept;

    /// The last inputs may be constants, such as indices. They get no gradient, and `grad_fn` does not show them.
    static constexpr int constant_inputs = 0;
    /// So many inputs before the constants may be undefined, such as a bias.
    static constexpr int optional_inputs = 0;
    /// A bit for each input that may be the same memory as the first output.
    static constexpr int reusable_inputs = 0;

    /// With several outputs, `infer` and `apply` return a std::array. The last may be constants, such as pivots.
    static constexpr int outputs = 1;
    static constexpr int constant_outputs = 0;

    /// Its `eval` raises an error for some values, so `compile` keeps it even if nothing uses its outputs.
    static constexpr bool checks_values = false;

    /// `compile` may give it a struct that derives from its attributes. A last argument tells `eval` whether it did.
    static constexpr bool is_extensible = false;

    /// A view has nothing to compute.
    template <class... Arguments>
    static void eval(const Arguments&...) {}

    /// Takes the place of `eval` if an input or the output is on a device, and is defined in device/. If it returns
    /// false, `eval` runs on copies on the CPU. An `eval` that is made only of operations and copies works anywhere.
    template <class... Arguments>
    static bool eval_on_device(const Arguments&...) {
        return false;
    }
    static constexpr bool evals_anywhere = false;
};

// The kinds of primitive.

/// Linear in its inputs together, so its gradient depends on none of them.
template <int InputCount>
struct Linear : Definition<InputCount, Derivative::Rule> {};

/// Linear in each of its first two inputs, as a product is. A third input is added.
template <int InputCount>
struct Bilinear : Definition<InputCount, Derivative::Rule, Keep::Partner> {};

template <int InputCount, Keep Kept>
struct Nonlinear : Definition<InputCount, Derivative::Rule, Kept> {};

/// A kernel that does in one sweep what simpler operations would do in many, such as a backward kernel. In place of
/// `gradient` it has `formula(attributes, Vars...)`: those operations, which stand in for it on the tape.
template <int InputCount>
struct Fused : Definition<InputCount, Derivative::Formula> {
    /// The formula also serves the inputs for which this is false: layouts, dtypes or devices that have no kernel.
    template <class... Arguments>
    static bool has_kernel(const Arguments&...) {
        return true;
    }
};

/// It has no derivative, as `argmax` has none, and gives Tensors even for Vars.
template <int InputCount>
struct Discrete : Definition<InputCount, Derivative::Absent> {};

/// One X, or an array of several.
template <class X, int Count>
using Several = std::conditional_t<Count == 1, X, std::array<X, std::size_t{Count}>>;

template <class X>
X* first_of(X& only) {
    return &only;
}

template <class X, std::size_t Count>
X* first_of(std::array<X, Count>& several) {
    return several.data();
}

/// The functions of P in the form that a Primitive points to: each unpacks an Application into their arguments.
template <class P, class = std::make_integer_sequence<int, P::inputs>,
          class = std::make_integer_sequence<int, P::outputs>>
struct Unpacking;

template <class P, int... I, int... O>
struct Unpacking<P, std::integer_sequence<int, I...>, std::integer_sequence<int, O...>> {
    using Attributes = typename P::Attributes;
    static const Attributes& attributes_at(const void* bytes) { return *static_cast<const Attributes*>(bytes); }

    static void infer(const Application& a, Spec* specs) {
        using Specs = Several<Spec, P::outputs>;
        if constexpr (P::inputs == any_number) new (specs) Specs(P::infer(attributes_at(a.attributes.data), a.inputs));
        else new (specs) Specs(P::infer(attributes_at(a.attributes.data), a.inputs[I]...));
    }

    static void eval(const Application& a) {
        if constexpr (P::inputs == any_number) P::eval(attributes_at(a.attributes.data), a.inputs, a.outputs[O]...);
        else if constexpr (P::is_extensible)
            P::eval(attributes_at(a.attributes.data), a.inputs[I]..., a.outputs[O]...,
                    a.attributes.size > sizeof(Attributes));
        else P::eval(attributes_at(a.attributes.data), a.inputs[I]..., a.outputs[O]...);
    }

    static bool eval_on_device(const Application& a) {
        if constexpr (!P::evals_anywhere) {
            return P::eval_on_device(attributes_at(a.attributes.data), a.inputs[I]..., a.outputs[O]...);
        } else {
            eval(a);
            return true;
        }
    }

    static void gradient(Step& step) {
        const Attributes& attributes = attributes_at(step.node.attributes());
        if constexpr (std::is_void_v<decltype(P::gradient(attributes, step))>) P::gradient(attributes, step);
        else step.give(0, P::gradient(attributes, step));
    }

    /// Returns false, having done nothing, where the kernel is to run.
    static bool formula(const Application& a, bool is_recorded, Var* results) {
        if (!is_recorded && P::has_kernel(attributes_at(a.attributes.data), a.inputs[I]...)) return false;
        Several<Var, P::outputs> values =
            P::formula(attributes_at(a.attributes.data), handle_to(a.inputs[I], a.inputs.operands[I].node)...);
        ((results[O] = std::move(first_of(values)[O])), ...);
        return true;
    }
};

/// The FNV-1a hash of a name, above the numbers of the elementwise operations.
constexpr std::uint32_t id_of_name(const char* name) {
    std::uint32_t hash = 2166136261U;
    for (; *name != '\0'; ++name) hash = (hash ^ static_cast<std::uint8_t>(*name)) * 16777619U;
    return hash | 0x80000000U;
}

/// By this a transform tells P from other primitives. Unlike P's table, it makes the compiler emit nothing.
template <class P>
inline constexpr std::uint32_t primitive_id = 0;

template <class P, class X>
constexpr Primitive make_primitive() {
    using Attributes = typename P::Attributes;
    static_assert(std::is_empty_v<Attributes> || std::has_unique_object_representations_v<Attributes>,
                  "attributes are compared as bytes: make each an Index, a Dims or an Attribute<T>");
    static_assert(P::outputs <= max_outputs);
    Primitive primitive{P::name, Unpacking<P>::infer, Unpacking<P>::eval};
#ifdef NABLA_VULKAN
    primitive.eval_on_device = Unpacking<P>::eval_on_device;
#endif
    if constexpr (is_var<X> && P::derivative == Derivative::Rule) primitive.gradient = Unpacking<P>::gradient;
    if constexpr (is_var<X> && P::derivative == Derivative::Formula) primitive.formula = Unpacking<P>::formula;
    primitive.keep = P::keep;
    primitive.optional_inputs = P::optional_inputs + P::constant_inputs;
    primitive.constant_inputs = P::constant_inputs;
    primitive.reusable_inputs = P::reusable_inputs;
    primitive.outputs = P::outputs;
    primitive.differentiable_outputs = P::outputs - P::constant_outputs;
    primitive.checks_values = P::checks_values;
    primitive.id = primitive_id<P>;
    return primitive;
}

/// The table of P, for Tensors or for Vars. Nothing else mentions P's functions, so they are compiled only if it is
/// used.
template <class P, class X>
const Primitive& primitive_of() {
    static constexpr Primitive primitive = make_primitive<P, X>();
    return primitive;
}

/// Follows each primitive's struct. It lets NABLA_SEPARATE compile the primitive once, and `apply` insists on it.
#define NABLA_PRIMITIVE(P)                                                                                             \
    template <>                                                                                                        \
    inline constexpr std::uint32_t primitive_id<P> = id_of_name(#P);                                                   \
    NABLA_COMPILED_ONCE(const Primitive& primitive_of<P, Tensor>());                                                   \
    NABLA_COMPILED_ONCE(const Primitive& primitive_of<P, Var>())

/// Runs a primitive, and returns its outputs as Tensors or as Vars.
template <class X, int Count = 1>
NABLA_INLINE Several<X, Count> results_here(const Primitive& primitive, Bytes attributes, Inputs inputs,
                                            const char* name) {
    Several<X, Count> results;
    if constexpr (is_var<X>) {
        Several<Tensor, Count> values;
        Application a{primitive, attributes, inputs, first_of(values), name};
        apply_to_vars(a, first_of(results));
        if constexpr (Count > 1) {
            if (!a.node || primitive.differentiable_outputs == 1) return results;
            const Var operation = results[0]; // holds the node while its outputs get nodes of their own
            for (int i = 0; i < primitive.differentiable_outputs; ++i)
                results[to_size(i)] = select_output(*a.node, i, value_of(results[to_size(i)]));
        }
    } else {
        Application a{primitive, attributes, inputs, first_of(results), name};
        apply(a);
    }
    return results;
}

/// The same out of line, so that each call is short.
template <class X, int Count = 1>
NABLA_NOINLINE Several<X, Count> results_of(const Primitive& primitive, Bytes attributes, Inputs inputs,
                                            const char* name) {
    return results_here<X, Count>(primitive, attributes, inputs, name);
}

/// What applying P to these Tensors and Vars gives.
template <class P, class... Xs>
using OutputOf = std::conditional_t<P::derivative == Derivative::Absent, Tensor, Joint<Xs...>>;

/// Applies P under the name of the public call that it serves. An input that is passed as an rvalue may be reused.
template <class P, class... Xs>
Several<OutputOf<P, Xs...>, P::outputs> apply_as(const char* name, const typename P::Attributes& attributes,
                                                 Xs&&... inputs) {
    static_assert(primitive_id<P> != 0, "the struct must be followed by NABLA_PRIMITIVE");
    static_assert(sizeof...(Xs) == P::inputs);
    using X = OutputOf<P, Xs...>;
    const Operand operands[] = {std::forward<Xs>(inputs)...};
    const Bytes bytes{&attributes, std::is_empty_v<typename P::Attributes> ? 0 : sizeof attributes};
    return results_of<X, P::outputs>(primitive_of<P, X>(), bytes, {operands, P::inputs}, name);
}

template <class P, class... Xs>
Several<OutputOf<P, Xs...>, P::outputs> apply(const typename P::Attributes& attributes, Xs&&... inputs) {
    return apply_as<P>(P::name, attributes, std::forward<Xs>(inputs)...);
}

/// A Var points to a node with one value and one gradient. So where an operation has several outputs, each gets a small
/// node of this primitive, whose input is the operation's node. The operation's rule then runs once, for all of them.
struct SelectOutput : Linear<1> {
    static constexpr const char* name = "select_output";
    struct Attributes {
        Index index;
    };
    NABLA_LAZY static Spec infer(Attributes, const Tensor& y) { return {y, shape_of(y), body(y).strides}; }
    NABLA_LAZY static void gradient(Attributes a, Step& step) {
        step.give_to_output(0, a.index, std::move(step.upstream));
    }
};
NABLA_PRIMITIVE(SelectOutput);

template <class>
Var select_output(Node& operation, int index, const Tensor& value) {
    return apply_as<SelectOutput>(operation.name, {index}, handle_to(value, &operation));
}

} // namespace nabla::detail
