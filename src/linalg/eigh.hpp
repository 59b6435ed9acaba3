// Eigenvalues and eigenvectors of symmetric matrices.
#pragma once

#include "../factor/eigh.hpp"
#include "gaps.hpp"

namespace nabla::detail {

struct Eigendecomposition : Nonlinear<1, Keep::Output> {
    static constexpr const char* name = "eigh";
    static constexpr int outputs = 2;
    static constexpr bool checks_values = true;

    NABLA_LAZY static std::array<Spec, 2> infer(Attributes, const Tensor& a) {
        check_square(shape_of(a));
        return {array_for_each(a, {shape_of(a).end()[-1]}), matrix_for_each(a)};
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& values, const Tensor& vectors) {
        Matrices<>(a).factor([](auto... arguments) { return eigh_batch(arguments...); }, values, vectors);
    }

    /// The gradient is V M V^T, where M has the gradient of the values on its diagonal, and elsewhere half of the
    /// vectors' `rotation_gradient` over the gap between their values. This is the symmetric part of the formula in
    /// Giles, "An extended collection of matrix derivative results for forward and reverse mode algorithmic
    /// differentiation", 2008.
    NABLA_LAZY static Var gradient(Attributes, Step& step) {
        if (step.input_shape(0).numel() == 0) return empty_gradient(step);
        const auto [values, vectors] = step.outputs<2>();
        const auto [of_values, of_vectors] = step.upstreams<2>();
        if (!of_vectors.defined()) return (vectors * of_values.unsqueeze(-2)).matmul(vectors.transpose());
        const Spectrum spectrum{values, of_values,
                                " has a repeated eigenvalue, for whose vectors eigh has no gradient; "
                                "matrix_function, matrix_sqrt, matrix_rsqrt and matrix_log have one there"};
        const Basis basis{vectors, of_vectors};
        Var middle = spectrum.divide(basis.rotation_gradient(), Divisor::Difference, basis) * 0.5;
        if (of_values.defined()) middle += of_values.diag_embed();
        return vectors.matmul(middle).matmul(vectors.transpose());
    }
};
NABLA_PRIMITIVE(Eigendecomposition);

template <class Self>
Eigh<Self> LinearAlgebra<Self>::eigh() const {
    auto [values, vectors] = apply<Eigendecomposition>({}, self());
    return {std::move(values), std::move(vectors)};
}

} // namespace nabla::detail
