// Eigenvalues and singular values alone. Only their gradients need the vectors, so only the tape pays for those.
#pragma once

#include "../factor/values.hpp"
#include "eigh.hpp"
#include "svd.hpp"

namespace nabla::detail {

struct Eigenvalues : Fused<1> {
    static constexpr const char* name = "eigvalsh";
    static constexpr bool checks_values = true;

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a) { return Eigendecomposition::infer({}, a)[0]; }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& values) {
        Matrices<>(a).factor([](auto... arguments) { return eigenvalues_batch(arguments...); }, values);
    }

    NABLA_LAZY static Var formula(Attributes, const Var& a) {
        const Call call(name, a);
        return a.eigh().values;
    }
};
NABLA_PRIMITIVE(Eigenvalues);

struct SingularValues : Fused<1> {
    static constexpr const char* name = "svdvals";
    static constexpr bool checks_values = true;

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a) {
        return array_for_each(a, {Sides(shape_of(a)).shorter()});
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& s) {
        Matrices<>(a).factor([](auto... arguments) { return singular_values_batch(arguments...); }, s);
    }

    NABLA_LAZY static Var formula(Attributes, const Var& a) {
        const Call call(name, a);
        return a.svd().s;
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
