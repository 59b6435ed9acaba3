// A = L L^T, and systems with such a matrix.
#pragma once

#include "../factor/cholesky.hpp"
#include "solve.hpp"

namespace nabla::detail {

struct Cholesky : Nonlinear<1, Keep::Output> {
    static constexpr const char* name = "cholesky";
    static constexpr bool checks_values = true;

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a) {
        check_square(shape_of(a));
        return matrix_for_each(a);
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& l) {
        Matrices<>(a).factor([](auto... arguments) { return cholesky_batch(arguments...); }, l);
    }

    /// The gradient is L^-T M L^-1 / 2, where M is the symmetric matrix with the lower triangle of L^T upstream
    /// (Murray, "Differentiation of the Cholesky decomposition", 2016).
    NABLA_LAZY static Var gradient(Attributes, Step& step) {
        const Var upper = step.output().transpose().contiguous();
        const Var middle = mirror_lower(upper.matmul(step.upstream.tril())) * 0.5;
        return upper.solve_triangular(over_transposed(middle, upper), Triangle::Upper);
    }
};
NABLA_PRIMITIVE(Cholesky);

template <class Self>
Self LinearAlgebra<Self>::cholesky() const {
    return apply<Cholesky>({}, self());
}

template <class Self>
Result<Self> LinearAlgebra<Self>::try_cholesky() const {
    const Call call("cholesky", self());
    Attempt attempt;
    return attempt.result("try_cholesky", check_square(shape_of(self())) ? cholesky() : Self());
}

template <class Self>
template <class B>
Joint<Self, B> LinearAlgebra<Self>::cholesky_solve(const B& b) const {
    const Call call("cholesky_solve", self(), b);
    const auto halfway = solve_triangular(b, Triangle::Lower);
    return apply<SolveTriangular>({Triangle::Upper, shape_of(b).rank() == 1}, self().transpose(), halfway);
}

} // namespace nabla::detail
