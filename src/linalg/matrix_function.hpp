// Any function of a symmetric matrix, f(A) = V f(values) V^T.
//
// Its gradient for the upstream G is V (K * V^T G V) V^T, where K holds the divided differences (f(x) - f(y)) / (x - y)
// of each two eigenvalues (Daleckii and Krein, "Integration and differentiation of functions of Hermitian operators",
// 1965). On the diagonal that is f'(x), which the tape gives anyway, along with the gradients of what f captures. Where
// x and y are close the quotient cancels, so there it is taken as the mean of f' between them.
//
// f itself is not kept, since what it refers to may be gone by then. Its derivatives come from the graph that it left.
#pragma once

#include "../autodiff/custom.hpp"
#include "lyapunov.hpp"

namespace nabla::detail {

/// A point x with f(x), f'(x) and f''(x), as numbers or as Vars.
template <class X>
struct Jet {
    X x, value, slope, curvature;
};

/// The mean of f' between two points, by the trapezoidal rule with Euler and Maclaurin's first correction. Its error
/// goes with the fourth power of their distance.
template <class X>
X mean_slope(const Jet<X>& a, const Jet<X>& b) {
    return (a.slope + b.slope) * 0.5 + (b.x - a.x) * (a.curvature - b.curvature) / 12;
}

/// For each two eigenvalues, whether `mean_slope` is better than the quotient. The inputs are the members of a Jet.
struct ClosePairs : Discrete<4> {
    static constexpr const char* name = "close_pairs";
    static constexpr bool checks_values = true;

    NABLA_LAZY static Spec infer(Attributes, const Tensor& x, const Tensor&, const Tensor&, const Tensor&) {
        return {shape_of(x).inserted(-1, shape_of(x)[-1]), DType::Bool};
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& x, const Tensor& value, const Tensor& slope,
                                const Tensor& curvature, const Tensor& is_close) {
        const Tensor members[] = {dense(x, DType::F64), dense(value, DType::F64), dense(slope, DType::F64),
                                  dense(curvature, DType::F64)};
        const auto jet = [&](Index at) {
            return Jet<double>{elements<double>(members[0])[at], elements<double>(members[1])[at],
                               elements<double>(members[2])[at], elements<double>(members[3])[at]};
        };
        const Index n = shape_of(x)[-1];
        const double epsilon = epsilon_of(float_type(body(value).dtype));
        for (Index row = 0; row < shape_of(x).numel(); ++row) {
            for (Index j = 0; j < n; ++j) {
                const Jet<double> a = jet(row), b = jet(row - row % n + j);
                if (a.x == b.x && std::abs(a.value - b.value) > 0)
                    refuse_matrix(shape_of(is_close), row / n,
                                  " has a repeated eigenvalue at which f gives different values");
                elements<bool>(is_close)[row * n + j] = a.x == b.x || prefers_mean(a, b, epsilon);
            }
        }
    }

private:
    /// What counts as close depends on f, so the test is how well the mean slope predicts the rise from a to b.
    static bool prefers_mean(const Jet<double>& a, const Jet<double>& b, double epsilon) {
        const double gap = b.x - a.x, miss = std::abs(b.value - a.value - gap * mean_slope(a, b));
        const double size = std::abs(a.value) + std::abs(b.value) + std::abs(a.x * a.slope) + std::abs(b.x * b.slope);
        if (!is_finite_number(miss)) return false;
        if (miss <= 2 * epsilon * size) return true;
        // f may lose digits inside, as log(1 + x) does near 0. That shows as a tiny miss which the rule cannot explain.
        const double rule_error = std::abs(b.slope - a.slope - gap * (a.curvature + b.curvature) / 2) +
                                  std::abs(gap * (a.curvature - b.curvature));
        // But where f is flat at both ends, it may have a tiny step between them.
        if (rule_error >= std::abs(a.slope) + std::abs(b.slope)) return false;
        return miss <= 1024 * epsilon * (1 + size) && miss > 8 * rule_error * std::abs(gap);
    }
};
NABLA_PRIMITIVE(ClosePairs);

/// Passes eigenvectors on unchanged. Higher derivatives of f(A) go through theirs, and each order divides rounding
/// errors by the gaps once more. So this refuses the derivative that would lose more than six digits.
struct RequireGaps : Linear<2> {
    static constexpr const char* name = "require_gaps";
    static constexpr int constant_inputs = 1; ///< the relative gaps, in a column for each matrix
    struct Attributes {
        Index divisions;
    };

    NABLA_LAZY static Spec infer(Attributes, const Tensor& x, const Tensor&) {
        return {x, shape_of(x), body(x).strides};
    }

    NABLA_LAZY static Var gradient(Attributes a, Step& step) {
        const Tensor& gaps = step.constant_input(1);
        refuse_any(gaps.le(std::pow(1e-6, 1 / static_cast<double>(a.divisions))),
                   " has repeated or close eigenvalues, where matrix_function has only its first derivative; "
                   "matrix_exp, matrix_sqrt, matrix_rsqrt and matrix_log have all");
        return apply_as<RequireGaps>(step.node.name, {a.divisions + 1}, step.upstream, gaps);
    }
};
NABLA_PRIMITIVE(RequireGaps);

/// f(A), given A in F64, f of its eigenvalues, those values themselves, and its eigenvectors.
struct MatrixFunction : Nonlinear<4, Keep::Inputs> {
    static constexpr const char* name = "matrix_function";

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a, const Tensor& mapped, const Tensor& values,
                                 const Tensor&) {
        if (shape_of(mapped) != shape_of(values))
            fail<ShapeError>("f must keep the shape of the eigenvalues, ", shape_of(values), ", but gives ",
                             shape_of(mapped));
        return matrix_for_each(a);
    }

    NABLA_LAZY static void eval(Attributes, const Tensor&, const Tensor& mapped, const Tensor&, const Tensor& vectors,
                                const Tensor& y) {
        overwrite(y, with_eigenvalues(vectors, mapped));
    }

    NABLA_LAZY static void gradient(Attributes, Step& step) {
        const Shape& shape = shape_of(step.upstream);
        if (shape.numel() == 0) {
            if (step.needs(0)) step.give(0, empty_gradient(step));
            if (step.needs(1)) step.give(1, Tensor::zeros(step.input_shape(1)));
            return;
        }
        const Jet<Var> f = jet_of(attached_input(step, 2), attached_input(step, 1), step.graph);
        const Var vectors = apply_as<RequireGaps>(name, {1}, step.input(3), relative_gaps(f));
        const Var middle = symmetric_part(into_basis(vectors, step.upstream));
        if (step.needs(1)) step.give(1, middle.diagonal());
        if (!step.needs(0)) return;

        const Tensor is_close = apply<ClosePairs>({}, f.x, f.value, f.slope, f.curvature);
        const Jet<Var> a = along(f, -1), b = along(f, -2);
        const Var quotients = (b.value - a.value) / where(is_close, 1, b.x - a.x);
        const Var below = (where(is_close, mean_slope(a, b), quotients) * middle).tril(-1);
        step.give(0, out_of_basis(vectors, below + below.transpose()));
    }

private:
    /// A backward pass of its own, from `y` to `x`. It leaves the graph between them for the pass that is under way.
    NABLA_LAZY static Var pulled_back(const Var& y, const Var& x, const Tensor& seed, Graph graph) {
        if (!x.requires_grad()) return x.zeros_like();
        const List<Var> targets{x};
        Schedule pass = backpropagate(y, seed, &targets, graph);
        const Var gradient = gradient_of(pass, x);
        return gradient.defined() ? gradient : Var(x.zeros_like());
    }

    /// An elementwise function has a diagonal Jacobian, so a seed of ones gives all its slopes. Then changing the sign
    /// of a seed changes that of one slope and nothing else, which is the test.
    NABLA_LAZY static Jet<Var> jet_of(const Var& x, const Var& y, Graph graph) {
        const Tensor ones = x.ones_like(), positions = Tensor::arange(0, shape_of(x)[-1], DType::F64);
        const Tensor signs = ones * (1 - 2 * positions + 4 * (positions / 2).floor()).on(device_of(x));
        const Var slope = pulled_back(y, x, ones, Graph::Extend);
        const Tensor difference = value_of(pulled_back(y, x, signs, Graph::Extend)) - value_of(slope) * signs;
        refuse_any(difference.abs().gt(value_of(slope).abs() * 1e-6).unsqueeze(-1),
                   " has no gradient, because f does not work elementwise: it mixes the eigenvalues");
        const Var curvature = pulled_back(slope, x, ones, graph == Graph::Extend ? graph : Graph::Retain);
        return {x, y, slope, where(curvature.isfinite(), curvature, 0)};
    }

    NABLA_LAZY static Jet<Var> along(const Jet<Var>& f, int axis) {
        return {f.x.unsqueeze(axis), f.value.f64().unsqueeze(axis), f.slope.unsqueeze(axis),
                f.curvature.unsqueeze(axis)};
    }

    /// The gaps between neighbouring eigenvalues, over the largest plus the distance in which f bends, up to 1.
    NABLA_LAZY static Tensor relative_gaps(const Jet<Var>& f) {
        const Tensor &x = value_of(f.x), slope = value_of(f.slope).abs(), curvature = value_of(f.curvature).abs();
        const Tensor lengths = x.abs().max(-1, true) + where(slope.lt(curvature), slope / curvature, 1);
        const Index count = shape_of(x)[-1] - 1;
        const Tensor gaps = x.narrow(-1, 1, count) - x.narrow(-1, 0, count);
        return where(gaps.gt(0), gaps / lengths.narrow(-1, 0, count), 0).unsqueeze(-1);
    }
};
NABLA_PRIMITIVE(MatrixFunction);

template <class Self>
template <class Function>
JointWithResult<Self, Function> LinearAlgebra<Self>::matrix_function(Function f) const {
    const Call call("matrix_function", self());
    const Self wide = self().f64();
    const Eigh<Self> factors = wide.eigh();
    return apply<MatrixFunction>({}, wide, f(factors.values), factors.values, factors.vectors)
        .dtype(float_type(body(self()).dtype));
}

} // namespace nabla::detail
