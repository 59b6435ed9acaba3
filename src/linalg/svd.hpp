// The singular value decomposition.
#pragma once

#include "../factor/svd.hpp"
#include "gaps.hpp"

namespace nabla::detail {

/// (I - B B^T) G diag(s)^-1, for the longer of U and V: the term for that basis leaving the space that it spans. It is
/// undefined if there is none.
NABLA_LAZY Var leaving_span(const Spectrum& spectrum, const Basis& basis) {
    const auto& [b, g] = basis;
    if (!g.defined() || shape_of(b)[-2] == shape_of(b)[-1]) return {};
    return spectrum.divide(g - b.matmul(b.transpose().matmul(g)), Divisor::Value, basis);
}

struct SingularValueDecomposition : Nonlinear<1, Keep::Output> {
    static constexpr const char* name = "svd";
    static constexpr int outputs = 3;
    static constexpr bool checks_values = true;

    NABLA_LAZY static std::array<Spec, 3> infer(Attributes, const Tensor& a) {
        const Sides sides(shape_of(a));
        const Index k = sides.shorter();
        return {matrix_for_each(a, sides.rows, k), array_for_each(a, {k}), matrix_for_each(a, sides.columns, k)};
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& u, const Tensor& s, const Tensor& v) {
        Matrices<>(a).factor([](auto... arguments) { return svd_batch(arguments...); }, u, s, v);
    }

    /// Townsend, "Differentiating the singular value decomposition", 2016. His 1 / (s[j]^2 - s[i]^2) is split into
    /// partial fractions here: rotating U and V together is divided by s[j] - s[i], and rotating them against each
    /// other by s[j] + s[i]. So nothing is squared, and U V^T has its gradient even where values repeat.
    NABLA_LAZY static Var gradient(Attributes, Step& step) {
        if (step.input_shape(0).numel() == 0) return empty_gradient(step);
        const auto [u, s, v] = step.outputs<3>();
        const auto [of_u, of_s, of_v] = step.upstreams<3>();
        if (!of_u.defined() && !of_v.defined()) return (u * of_s.unsqueeze(-2)).matmul(v.transpose());

        const Spectrum spectrum{
            s, of_s,
            " has a repeated or zero singular value, for whose vectors svd has no gradient; "
            "polar, matrix_function, matrix_sqrt, matrix_rsqrt and matrix_log have one at repeated values"};
        const Basis left{u, of_u}, right{v, of_v};
        const Var of_left = left.rotation_gradient(), of_right = right.rotation_gradient();
        const Var together = spectrum.divide(plus(of_left, of_right), Divisor::Difference, left, right);
        const Var against = spectrum.divide(minus(of_left, of_right), Divisor::Sum, left, right);
        Var middle = (together + against) * 0.5;
        if (of_s.defined()) middle += of_s.diag_embed();

        if (shape_of(u)[-2] >= shape_of(v)[-2])
            return plus(u.matmul(middle), leaving_span(spectrum, left)).matmul(v.transpose());
        return u.matmul(plus(v.matmul(middle.transpose()), leaving_span(spectrum, right)).transpose());
    }
};
NABLA_PRIMITIVE(SingularValueDecomposition);

template <class Self>
Svd<Self> LinearAlgebra<Self>::svd() const {
    auto [u, s, v] = apply<SingularValueDecomposition>({}, self());
    return {std::move(u), std::move(s), std::move(v)};
}

} // namespace nabla::detail
