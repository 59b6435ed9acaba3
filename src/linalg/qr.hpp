// A = Q R.
#pragma once

#include "../factor/qr.hpp"
#include "../ops/joining.hpp"
#include "solve.hpp"

namespace nabla::detail {

/// For a square R the gradient is (of_q + Q M) R^-T, where M is the symmetric matrix with the upper triangle of
/// of_r R^T - Q^T of_q (Seeger and others, "Auto-differentiating linear algebra", 2017).
NABLA_LAZY Var square_r_gradient(const Var& q, const Var& r, const Var& of_q, const Var& of_r) {
    refuse_any(value_of(r).diagonal().unsqueeze(-1).eq(0), " has dependent columns, where qr has no gradient");
    const Var m = minus(of_r.defined() ? of_r.triu().matmul(r.transpose()) : Var(),
                        of_q.defined() ? q.transpose().matmul(of_q) : Var());
    return over_transposed(plus(of_q, q.matmul(mirror_lower(m.transpose()))), r);
}

NABLA_LAZY Var qr_gradient(const Var& q, const Var& r, const Var& of_q, const Var& of_r) {
    const Index k = r.shape()[-2];
    const Index n = r.shape()[-1];
    if (k == n) return square_r_gradient(q, r, of_q, of_r);

    if (k > n) { // the full factors of a tall matrix: any basis of the remaining space would do for the last columns
        if (of_q.defined())
            refuse_any(value_of(of_q).narrow(-1, n, k - n).ne(0),
                       " is tall, so the columns that QrMode::Full adds to q have no gradient; use QrMode::Reduced");
        return square_r_gradient(q.narrow(-1, 0, n), r.narrow(-2, 0, n), of_q.defined() ? of_q.narrow(-1, 0, n) : Var(),
                                 of_r.defined() ? of_r.narrow(-2, 0, n) : Var());
    }

    // The leading square of a wide matrix decides Q, and the rest Y gives R2 = Q^T Y (Liao, Liu, Wang and Xiang,
    // "Differentiable programming tensor networks", 2019).
    const Var r1 = r.narrow(-1, 0, k);
    if (!of_r.defined()) return square_r_gradient(q, r1, of_q, of_r).pad(-1, 0, n - k);
    const Var of_r2 = of_r.narrow(-1, k, n - k);
    const Var through_r2 = q.matmul(r.narrow(-1, k, n - k).matmul(of_r2.transpose()));
    return concat({square_r_gradient(q, r1, plus(of_q, through_r2), of_r.narrow(-1, 0, k)), q.matmul(of_r2)}, -1);
}

struct QrFactorization : Nonlinear<1, Keep::Output> {
    static constexpr const char* name = "qr";
    static constexpr int outputs = 2;
    static constexpr bool checks_values = true;
    struct Attributes {
        Attribute<bool> is_full;
    };

    NABLA_LAZY static std::array<Spec, 2> infer(Attributes mode, const Tensor& a) {
        const Sides sides(shape_of(a));
        const Index k = mode.is_full ? sides.rows : sides.shorter();
        return {matrix_for_each(a, sides.rows, k), matrix_for_each(a, k, sides.columns)};
    }

    NABLA_LAZY static void eval(Attributes mode, const Tensor& a, const Tensor& q, const Tensor& r) {
        if (shape_of(a).numel() == 0) fill_with_identities(q); // the full Q of a matrix without columns
        Matrices<>(a).factor([&](auto... arguments) { return qr_batch(arguments..., mode.is_full); }, q, r);
    }

    NABLA_LAZY static Var gradient(Attributes, Step& step) {
        if (step.input_shape(0).numel() == 0) return empty_gradient(step);
        const auto [q, r] = step.outputs<2>();
        const auto [of_q, of_r] = step.upstreams<2>();
        return qr_gradient(q, r, of_q, of_r);
    }
};
NABLA_PRIMITIVE(QrFactorization);

template <class Self>
Qr<Self> LinearAlgebra<Self>::qr(QrMode mode) const {
    auto [q, r] = apply<QrFactorization>({mode == QrMode::Full}, self());
    return {std::move(q), std::move(r)};
}

} // namespace nabla::detail
