// Eigenvalues and singular values alone. Only their gradients need the vectors, so only the tape pays for those.
#pragma once

#include "../factor/values.hpp"
#include "eigh.hpp"
#include "svd.hpp"

namespace nabla::detail {

/// The first input, with the derivatives of the second, which is the same but for rounding. So a result has the same
/// bits on the tape and off it.
struct WithDerivativesOf : Linear<2> {
    static constexpr const char* name = "with_derivatives_of";
    NABLA_LAZY static Spec infer(Attributes, const Tensor& x, const Tensor&) {
        return {x, shape_of(x), body(x).strides};
    }
    NABLA_LAZY static void gradient(Attributes, Step& step) { step.give(1, std::move(step.upstream)); }
};
NABLA_PRIMITIVE(WithDerivativesOf);

struct Eigenvalues : Fused<1> {
    static constexpr const char* name = "eigvalsh";

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a) { return Eigendecomposition::infer({}, a)[0]; }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& values) {
        Matrices<>(a).factor([](auto... arguments) { return eigenvalues_batch(arguments...); }, values);
    }

    NABLA_LAZY static Var formula(Attributes, const Var& a) {
        const Call call(name, a);
        return apply_as<WithDerivativesOf>(name, {}, value_of(a).eigvalsh(), a.eigh().values);
    }
};
NABLA_PRIMITIVE(Eigenvalues);

struct SingularValues : Fused<1> {
    static constexpr const char* name = "svdvals";

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a) {
        return array_for_each(a, {Sides(shape_of(a)).shorter()});
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& s) {
        Matrices<>(a).factor([](auto... arguments) { return singular_values_batch(arguments...); }, s);
    }

    NABLA_LAZY static Var formula(Attributes, const Var& a) {
        const Call call(name, a);
        return apply_as<WithDerivativesOf>(name, {}, value_of(a).svdvals(), a.svd().s);
    }
};
NABLA_PRIMITIVE(SingularValues);

template <class Self>
Self LinearAlgebra<Self>::eigvalsh() const {
    return apply<Eigenvalues>({}, self());
}

template <class Self>
Self LinearAlgebra<Self>::svdvals() const {
    return apply<SingularValues>({}, self());
}

} // namespace nabla::detail
