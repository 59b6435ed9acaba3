// Working in the basis of a symmetric matrix's eigenvectors, and the Lyapunov equation, which is trivial there.
//
// The eigenvectors of a repeated value have no derivative, although V f(values) V^T has one. So the primitives that
// build on this file take the matrix itself as their input, and its eigenvalues and eigenvectors only as constants that
// spare `eval` the work of finding them. Their rules are identities between matrices, and divide by no gap.
#pragma once

#include "eigh.hpp"

namespace nabla::detail {

/// (X + X^T) / 2, or with a sign of -1 the skew part, (X - X^T) / 2.
template <class X>
X symmetric_part(const X& x, Index sign = 1) {
    const X half = x * 0.5;
    return sign > 0 ? half + half.transpose() : half - half.transpose();
}

/// V^T X V.
template <class X>
X into_basis(const X& vectors, const X& x) {
    return vectors.transpose().matmul(x).matmul(vectors);
}

/// V X V^T.
template <class X>
X out_of_basis(const X& vectors, const X& x) {
    return vectors.matmul(x).matmul(vectors.transpose());
}

/// V diag(values) V^T, exactly symmetric.
NABLA_LAZY Tensor with_eigenvalues(const Tensor& vectors, const Tensor& values) {
    return symmetric_part((vectors * values.unsqueeze(-2)).matmul(vectors.transpose()));
}

/// The X with R X + X R = G, for a symmetric R with the given eigenvalues and eigenvectors. Only the symmetric part of
/// G counts, or only its skew part, and X is of the same kind.
struct Lyapunov : Nonlinear<4, Keep::Both> {
    static constexpr const char* name = "lyapunov";
    static constexpr int constant_inputs = 2;
    struct Attributes {
        Index sign; ///< -1 for the skew part
    };

    NABLA_LAZY static Spec infer(Attributes, const Tensor& r, const Tensor&, const Tensor&, const Tensor&) {
        return matrix_for_each(r);
    }

    /// A skew matrix has zeros on its diagonal, so there one eigenvalue may be zero.
    NABLA_LAZY static void eval(Attributes a, const Tensor&, const Tensor& g, const Tensor& values,
                                const Tensor& vectors, const Tensor& x) {
        const Tensor sums = values.unsqueeze(-1) + values.unsqueeze(-2);
        const Tensor part = symmetric_part(into_basis(vectors, g), a.sign);
        overwrite(x, out_of_basis(vectors, part / where(sums.eq(0), 1, sums)));
    }

    /// R dX + dX R = dG - dR X - X dR is the same equation again, and that is its own adjoint.
    NABLA_LAZY static void gradient(Attributes a, Step& step) {
        const Var of_g =
            apply<Lyapunov>(a, step.input(0), step.upstream, step.constant_input(2), step.constant_input(3));
        if (step.needs(0)) step.give(0, symmetric_part(of_g.matmul(step.output().transpose())) * -2);
        if (step.needs(1)) step.give(1, of_g);
    }
};
NABLA_PRIMITIVE(Lyapunov);

/// A symmetric matrix on the tape, with its eigenvalues and eigenvectors off it.
struct Diagonalized {
    Var matrix;
    Tensor values;
    Tensor vectors;

    NABLA_LAZY Var solve_lyapunov(const Var& g, Index sign = 1) const {
        return apply<Lyapunov>({sign}, matrix, g, values, vectors);
    }
};

} // namespace nabla::detail
