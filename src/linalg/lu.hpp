// P A = L U, with partial pivoting.
#pragma once

#include "../factor/lu.hpp"
#include "../ops/indexing.hpp"
#include "../ops/joining.hpp"
#include "solve.hpp"

namespace nabla::detail {

/// Fills `pivots`, and returns L below the diagonal and U on and above it, as the kernel leaves them.
NABLA_LAZY Tensor packed_lu(const Matrices<>& a, Index* pivots) {
    Tensor packed = uninitialized(a.shape(), a.dtype());
    if (a.shape().numel() == 0)
        for (Index i = 0; i < a.count() * a.rows(); ++i) pivots[i] = i % a.rows();
    a.factor([&](auto... arguments) { return lu_batch(arguments..., pivots); }, packed);
    return packed;
}

template <class T>
Outcome unpack_lu(MatrixBatch batch, const T* packed, T* l, T* u) {
    const Index k = std::min(batch.rows, batch.columns);
    for (Index item = 0; item < batch.count; ++item)
        for (Index i = 0; i < batch.rows; ++i, packed += batch.columns) {
            const Index below = std::min(i, k);
            l = std::copy_n(packed, below, l);
            if (i >= k) continue;
            *l = 1;
            l = std::fill_n(l + 1, k - i - 1, T{0});
            u = std::copy(packed + i, packed + batch.columns, std::fill_n(u, i, T{0}));
        }
    return {};
}

/// The gradient of a square L U is L^-T (of_u + tril(L^T of_l - of_u U^T, -1) U^-T). It follows from
/// L^-1 d(L U) U^-1 = L^-1 dL + dU U^-1, of which the first term is strictly lower and the second upper (de Hoog,
/// Anderssen and Lukas, "Differentiation of matrix functionals using triangular factorization", 2011).
NABLA_LAZY Var square_lu_gradient(const Var& l, const Var& u, const Var& of_l, const Var& of_u) {
    const Var lower =
        minus(of_l.defined() ? l.transpose().matmul(of_l) : Var(), of_u.defined() ? of_u.matmul(u.transpose()) : Var())
            .tril(-1);
    // Only zeros are divided by the last pivot, so it may be zero itself.
    const Index n = u.shape()[-1];
    const Tensor is_last_pivot = filled({1, 1}, true, DType::Bool, device_of(u)).pad(0, n - 1, 0).pad(1, n - 1, 0);
    const Var divisor = where(is_last_pivot, 1, u);
    return l.transpose().solve_triangular(plus(of_u, over_transposed(lower, divisor)), Triangle::Upper);
}

/// The gradient of L U. Beyond its leading square, a wide matrix is L U2 and a tall one L2 U.
NABLA_LAZY Var lu_gradient(const Var& l, const Var& u, const Var& of_l, const Var& of_u) {
    const Index k = l.shape()[-1];
    const Index more_rows = l.shape()[-2] - k;
    const Index more_columns = u.shape()[-1] - k;
    const Var l1 = l.narrow(-2, 0, k);
    const Var u1 = u.narrow(-1, 0, k);
    const bool divides_by_all = more_rows > 0 && of_l.defined();
    refuse_any(value_of(u).diagonal().narrow(-1, 0, divides_by_all ? k : k - 1).unsqueeze(-1).eq(0),
               " has a zero pivot, where lu has no gradient");

    const Var of_l1 = of_l.defined() ? of_l.narrow(-2, 0, k) : Var();
    const Var of_u1 = of_u.defined() ? of_u.narrow(-1, 0, k) : Var();
    if (divides_by_all) {
        const Var rest = over_transposed(of_l.narrow(-2, k, more_rows), u1);
        const Var through_rest = l.narrow(-2, k, more_rows).transpose().matmul(rest);
        return concat({square_lu_gradient(l1, u1, of_l1, minus(of_u1, through_rest)), rest}, -2);
    }
    if (more_columns > 0 && of_u.defined()) {
        const Var rest = l1.transpose().solve_triangular(of_u.narrow(-1, k, more_columns), Triangle::Upper);
        const Var through_rest = rest.matmul(u.narrow(-1, k, more_columns).transpose());
        return concat({square_lu_gradient(l1, u1, minus(of_l1, through_rest), of_u1), rest}, -1);
    }
    return square_lu_gradient(l1, u1, of_l1, of_u1).pad(-2, 0, more_rows).pad(-1, 0, more_columns);
}

struct LuFactorization : Nonlinear<1, Keep::Output> {
    static constexpr const char* name = "lu";
    static constexpr int outputs = 3;
    static constexpr int constant_outputs = 1;
    static constexpr bool checks_values = true;

    NABLA_LAZY static std::array<Spec, 3> infer(Attributes, const Tensor& a) {
        const Sides sides(shape_of(a));
        return {matrix_for_each(a, sides.rows, sides.shorter()), matrix_for_each(a, sides.shorter(), sides.columns),
                Spec(shape_of(a).without(-1), DType::I64)};
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& l, const Tensor& u, const Tensor& pivots) {
        const Tensor packed = packed_lu(Matrices<>(a), elements<Index>(pivots));
        Matrices<>(packed).run([](auto... arguments) { return unpack_lu(arguments...); }, l, u);
    }

    NABLA_LAZY static Var gradient(Attributes, Step& step) {
        if (step.input_shape(0).numel() == 0) return empty_gradient(step);
        const auto [l, u] = step.outputs<2>();
        const auto [of_l, of_u] = step.upstreams<2>();
        const Var permuted_rows = lu_gradient(l, u, of_l, of_u);
        const Tensor rows = step.saved_output(2).unsqueeze(-1).broadcast_to(permuted_rows.shape());
        return permuted_rows.zeros_like().scatter_add(rows, permuted_rows, -2);
    }
};
NABLA_PRIMITIVE(LuFactorization);

template <class Self>
Lu<Self> LinearAlgebra<Self>::lu() const {
    auto [l, u, pivots] = apply<LuFactorization>({}, self());
    return {std::move(l), std::move(u), value_of(pivots)};
}

} // namespace nabla::detail
