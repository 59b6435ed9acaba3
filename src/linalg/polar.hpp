// The polar decomposition A = U P: a rotation or reflection, after a stretch along perpendicular axes.
#pragma once

#include "lyapunov.hpp"
#include "svd.hpp"

namespace nabla::detail {

/// The U of a matrix that is not wide, given the three factors of its SVD.
struct PolarFactor : Nonlinear<4, Keep::Both> {
    static constexpr const char* name = "polar";
    static constexpr int constant_inputs = 3;
    static constexpr bool checks_values = true;

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a, const Tensor&, const Tensor&, const Tensor&) {
        return matrix_for_each(a);
    }

    NABLA_LAZY static void eval(Attributes, const Tensor&, const Tensor& left, const Tensor&, const Tensor& right,
                                const Tensor& u) {
        multiply(left, right.transpose(), {}, u);
    }

    /// dU = U W + (I - U U^T) dA P^-1, where the skew W has P W + W P = U^T dA - dA^T U (Gawlik and Leok, "Iterative
    /// computation of the Fréchet derivative of the polar decomposition", 2017). That divides by sums of two singular
    /// values, and if A is tall by each value itself.
    NABLA_LAZY static Var gradient(Attributes, Step& step) {
        if (step.input_shape(0).numel() == 0) return empty_gradient(step);
        const Var u = step.output();
        const Tensor& s = step.constant_input(2);
        const Index m = shape_of(u)[-2], n = shape_of(u)[-1];
        const Tensor noise = s.narrow(-1, 0, 1) * (2 * std::sqrt(static_cast<double>(n)) * epsilon_of(s.dtype()));
        refuse_any(s.narrow(-1, 0, m > n ? n : n - 1).le(noise).unsqueeze(-1),
                   " has too low a rank to determine its polar factor, which so has no gradient");

        const Diagonalized p{symmetric_part(u.transpose().matmul(step.input(0))), s, step.constant_input(3)};
        const Var within = u.transpose().matmul(step.upstream);
        Var of_rotation = u.matmul(p.solve_lyapunov(within, -1) * 2);
        if (m == n) return of_rotation;
        const Tensor twice_identity = (Tensor::eye(n, s.dtype()) * 2).on(device_of(s));
        return of_rotation + (step.upstream - u.matmul(within)).matmul(p.solve_lyapunov(twice_identity));
    }
};
NABLA_PRIMITIVE(PolarFactor);

template <class Self>
Polar<Self> LinearAlgebra<Self>::polar() const {
    const Call call("polar", self());
    const Sides sides(shape_of(self()));
    const bool is_wide = sides.rows < sides.columns;
    const Self a = self().dtype(float_type(body(self()).dtype)), tall = is_wide ? a.transpose() : a;
    const auto [left, s, right] = value_of(tall).svd();
    const Self factor = apply<PolarFactor>({}, tall, left, s, right), u = is_wide ? factor.transpose() : factor;
    return {u, symmetric_part(u.transpose().matmul(a))};
}

} // namespace nabla::detail
