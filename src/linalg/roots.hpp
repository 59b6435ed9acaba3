// The square root, inverse square root and logarithm of a positive definite matrix. Their derivatives of every order
// come down to Lyapunov equations (Higham, "Functions of Matrices", 2008, chapters 6 and 11).
#pragma once

#include "lyapunov.hpp"

namespace nabla::detail {

enum class DefiniteFunction : std::uint8_t { Sqrt, Rsqrt, Log };

/// One of those, of a matrix in F64 with the given eigenvalues and eigenvectors.
struct FunctionOfDefinite : Nonlinear<3, Keep::Both> {
    static constexpr const char* name = "function_of_definite";
    static constexpr int constant_inputs = 2;
    static constexpr bool checks_values = true;
    struct Attributes {
        Attribute<DefiniteFunction> function;
    };

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a, const Tensor&, const Tensor&) {
        return matrix_for_each(a);
    }

    NABLA_LAZY static void eval(Attributes given, const Tensor&, const Tensor& values, const Tensor& vectors,
                                const Tensor& y) {
        const DefiniteFunction f = given.function;
        overwrite(y, with_eigenvalues(vectors, f == DefiniteFunction::Log    ? values.log()
                                               : f == DefiniteFunction::Sqrt ? values.sqrt()
                                                                             : values.rsqrt()));
    }

    NABLA_LAZY static Var gradient(Attributes given, Step& step);
};
NABLA_PRIMITIVE(FunctionOfDefinite);

NABLA_LAZY Var function_of(DefiniteFunction function, const Diagonalized& a) {
    return apply<FunctionOfDefinite>({function}, a.matrix, a.values, a.vectors);
}

NABLA_LAZY Diagonalized root_of(const Diagonalized& a) {
    return {function_of(DefiniteFunction::Sqrt, a), a.values.sqrt(), a.vectors};
}

/// The derivative of log A in the direction G, which is also the gradient for the upstream G.
struct LogarithmDerivative : Fused<4> {
    static constexpr const char* name = "matrix_log_backward";

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a, const Tensor&, const Tensor&, const Tensor&) {
        return matrix_for_each(a);
    }

    /// In the basis of the eigenvectors, G is multiplied by the divided differences (log x - log y) / (x - y). With the
    /// smaller of x and y taken out of the logarithm, nothing cancels.
    NABLA_LAZY static void eval(Attributes, const Tensor&, const Tensor& g, const Tensor& values, const Tensor& vectors,
                                const Tensor& y) {
        const Tensor rows = values.unsqueeze(-1), columns = values.unsqueeze(-2), logs = values.log();
        const Tensor gaps = (rows - columns).abs(), smaller = rows.minimum(columns), ratios = gaps / smaller;
        const Tensor rises = where(ratios.isfinite(), ratios.log1p(), (logs.unsqueeze(-1) - logs.unsqueeze(-2)).abs());
        const Tensor slopes = where(gaps.eq(0), smaller.reciprocal(), rises / gaps);
        overwrite(y, out_of_basis(vectors, symmetric_part(into_basis(vectors, g)) * slopes));
    }

    /// log A = 2 log sqrt(A), and 16 roots bring any matrix close to the identity (Kenney and Laub, "Condition
    /// estimates for matrix functions", 1989). There the divided difference is 2/3 (1 / sqrt(x y) + 1 / (x + y)), but
    /// for a relative error of log(x / y)^4 / 320.
    NABLA_LAZY static Var formula(Attributes, const Var& a, const Var& g, const Var& values, const Var& vectors) {
        Diagonalized root{a, value_of(values), value_of(vectors)};
        Var direction = g;
        for (int i = 0; i < 16; ++i) {
            root = root_of(root);
            direction = root.solve_lyapunov(direction) * 2;
        }
        const Var weight = function_of(DefiniteFunction::Rsqrt, root);
        return (out_of_basis(weight, direction) + root.solve_lyapunov(direction)) * (2.0 / 3);
    }
};
NABLA_PRIMITIVE(LogarithmDerivative);

/// For R = sqrt(A), R dR + dR R = dA. For Y = R^-1, dY = -Y dR Y.
template <class>
Var FunctionOfDefinite::gradient(Attributes given, Step& step) {
    const Diagonalized a{step.input(0), step.constant_input(1), step.constant_input(2)};
    const Var y = step.output();
    if (given.function == DefiniteFunction::Log)
        return apply<LogarithmDerivative>({}, a.matrix, step.upstream, a.values, a.vectors);
    if (given.function == DefiniteFunction::Rsqrt) return -root_of(a).solve_lyapunov(out_of_basis(y, step.upstream));
    refuse_any(a.values.eq(0).unsqueeze(-1),
               " is singular, where matrix_sqrt has no gradient; add a small multiple of the identity");
    return Diagonalized{y, a.values.sqrt(), a.vectors}.solve_lyapunov(step.upstream);
}

/// Factors matrices whose entries were rounded to `dtype`. Eigenvalues that rounding could have made of a zero come out
/// as zero, and any that is more negative is an error.
NABLA_LAZY Eigh<> eigh_of_semidefinite(const Tensor& a, DType dtype) {
    Eigh<> factors = a.eigh();
    Tensor& values = factors.values;
    if (values.numel() == 0) return factors;
    const auto n = static_cast<double>(shape_of(a)[-1]);
    // A matrix is usually the result of a computation, so a negative value gets the benefit of many rounding errors.
    refuse_any(values.lt(values.narrow(-1, -1, 1) * (-16 * std::sqrt(n) * epsilon_of(dtype))).unsqueeze(-1),
               " is not positive semidefinite: it has a negative eigenvalue");
    // A positive one is judged by the diagonal entries that its vector touches, so a graded matrix keeps its smallest.
    const Tensor touched = (factors.vectors.square() * a.diagonal().abs().unsqueeze(-1)).sum(-2);
    values = where(values.gt(touched * (2 * epsilon_of(dtype) + 4 * n * epsilon_of(DType::F64))), values, 0);
    return factors;
}

/// This works in F64. In F32 the eigenvalues of a covariance would err by as much as the small number that is added to
/// make it definite.
template <class X>
X function_of_definite(const char* name, DefiniteFunction function, const X& a) {
    const Call call(name, a);
    const DType dtype = float_type(body(a).dtype);
    const X wide = a.f64();
    const auto [values, vectors] = eigh_of_semidefinite(value_of(wide), is_float(body(a).dtype) ? dtype : DType::F64);
    if (function != DefiniteFunction::Sqrt)
        refuse_any(values.eq(0).unsqueeze(-1),
                   " is singular: an eigenvalue is zero to within rounding; add a multiple of the identity");
    return apply_as<FunctionOfDefinite>(name, {function}, wide, values, vectors).dtype(dtype);
}

template <class Self>
Self LinearAlgebra<Self>::matrix_sqrt() const {
    return function_of_definite("matrix_sqrt", DefiniteFunction::Sqrt, self());
}

template <class Self>
Self LinearAlgebra<Self>::matrix_rsqrt() const {
    return function_of_definite("matrix_rsqrt", DefiniteFunction::Rsqrt, self());
}

template <class Self>
Self LinearAlgebra<Self>::matrix_log() const {
    return function_of_definite("matrix_log", DefiniteFunction::Log, self());
}

} // namespace nabla::detail
