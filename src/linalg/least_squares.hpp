// What is built on the singular values: rank, condition number, pseudo-inverse and least squares.
#pragma once

#include "solve.hpp"
#include "svd.hpp"

namespace nabla::detail {

/// A power of two near the largest magnitude along `axes`, or 1 where that is 0 or not finite. Dividing by it is
/// exact, and keeps what follows away from overflow and underflow.
NABLA_LAZY Tensor binary_scale(const Tensor& x, const Axes& axes) {
    if (x.numel() == 0) return Tensor::ones({}, x.dtype());
    Tensor scale = x.abs().max(axes, true);
    with_float_type(scale.dtype(), [&](auto type) {
        using T = decltype(type);
        T* const first = scale.mutable_data<T>();
        std::transform(first, first + scale.numel(), first, [](T largest) {
            return largest > 0 && is_finite_number(largest) ? std::ldexp(T{1}, std::ilogb(largest)) : T{1};
        });
    });
    return scale;
}

/// Which singular values of (m, n) matrices count as nonzero: as in PyTorch, those above max(m, n) epsilon times the
/// largest.
NABLA_LAZY Tensor is_significant(const Tensor& s, const Shape& shape) {
    if (s.numel() == 0) return s.gt(0);
    return s.gt(s.narrow(-1, 0, 1) * (static_cast<double>(std::max(shape[-2], shape[-1])) * epsilon_of(s.dtype())));
}

/// A^+ = V diag(s)^+ U^T, in factors. Applying them one by one keeps a residual small; their product would not.
template <class T = Tensor>
struct PseudoInverse {
    T scale;
    T u_transposed;
    T v_over_s; ///< of A / scale

    explicit PseudoInverse(const T& a) : scale(binary_scale(a, {-2, -1})) {
        const Svd<T> factors = (a / scale).svd();
        const T s = factors.s.unsqueeze(-2);
        const T is_kept = is_significant(factors.s, a.shape()).unsqueeze(-2);
        u_transposed = factors.u.transpose();
        v_over_s = where(is_kept, factors.v, 0) / where(is_kept, s, 1);
    }

    T matrix() const { return checked(v_over_s.matmul(u_transposed) / scale); }

    T times(const T& b) const {
        const T b_scale = binary_scale(b, {-2});
        const T x = v_over_s.matmul(u_transposed.matmul(b / b_scale));
        // The ratio can overflow although the result does not. Then its two parts come in turn.
        const T ratio = b_scale / scale;
        const T fits = ratio.isfinite();
        return checked(x * where(fits, ratio, b_scale) / where(fits, 1, scale));
    }

    static T checked(T result) {
        refuse_any(result.isfinite().eq(0), " gives a result that overflows");
        return result;
    }
};

/// With X = A^+, at constant rank, dX = -X dA X + X X^T dA^T (I - A X) + (I - X A) dA^T X^T X (Golub and Pereyra, "The
/// differentiation of pseudo-inverses and nonlinear least squares problems whose variables separate", 1973).
template <class X>
X pinv_gradient(const X& a, const X& x, const X& upstream) {
    // The products below are grouped so that none has the longer side twice.
    if (a.shape()[-2] < a.shape()[-1])
        return pinv_gradient(a.transpose(), x.transpose(), upstream.transpose()).transpose();
    const X x_transposed = x.transpose();
    const X inner = upstream.matmul(x_transposed);
    const X left = upstream.transpose().matmul(x.matmul(x_transposed));
    const X right = x_transposed.matmul(inner.transpose());
    return (left - a.matmul(x.matmul(left))) + (right - right.matmul(x.matmul(a))) - x_transposed.matmul(inner);
}

template <class X>
X record_pinv(const X& a, Tensor pseudo_inverse) {
    const auto rule = [](auto& step) { step.give(0, pinv_gradient(step.input(0), step.output(), step.upstream)); };
    return record("pinv", Keep::Both, std::move(pseudo_inverse), rule, a);
}

template <class Self>
Self LinearAlgebra<Self>::pinv() const {
    const Call call("pinv", self());
    NABLA_THROUGH_CPU((self()), [](const Self& a) { return a.pinv(); });
    require_matrices(shape_of(self()));
    const PseudoInverse<> factors(cast(value_of(self()), float_type(body(self()).dtype)));
    return record_pinv(self(), factors.matrix());
}

/// The gradients are those of A^+ b, with each term of `pinv_gradient` as a product of thin matrices.
template <class A, class B>
Joint<A, B> least_squares(const A& a, const B& b) {
    const DType dtype = float_type(promote(body(a).dtype, body(b).dtype));
    const PseudoInverse<> factors(cast(value_of(a), dtype));
    refuse_any(b.isfinite().eq(0), " has a right side that holds NaN or Inf");
    const auto rule = [factors](auto& step) {
        const auto matrix = step.input(0);
        const auto x = step.output();
        const auto pseudo_inverse = record_pinv(matrix, factors.matrix());
        const auto of_b = pseudo_inverse.transpose().matmul(step.upstream);
        if (step.needs(1)) step.give(1, of_b);
        if (!step.needs(0)) return;
        const Shape& shape = step.input_shape(0);
        const auto residual = step.input(1) - matrix.matmul(x);
        const auto in_null_space = step.upstream - matrix.transpose().matmul(of_b);
        step.give(0, outer_products(residual, pseudo_inverse.matmul(of_b), shape) +
                         outer_products(pseudo_inverse.transpose().matmul(x), in_null_space, shape) -
                         outer_products(of_b, x, shape));
    };
    return record("lstsq", Keep::Both, factors.times(cast(value_of(b), dtype)), rule, a, b);
}

template <class Self>
template <class B>
Joint<Self, B> LinearAlgebra<Self>::lstsq(const B& b) const {
    const Call call("lstsq", self(), b);
    NABLA_THROUGH_CPU((self(), b), [](const Self& a, const B& c) { return a.lstsq(c); });
    require_matrices(shape_of(self()));
    System system;
    system.is_vector = System::holds_vectors(shape_of(self()), shape_of(b));
    system.check(shape_of(self()), shape_of(b), nullptr);
    return from_columns(least_squares(self(), as_columns(b, system.is_vector)), system.is_vector);
}

/// The singular values of each matrix, up to a factor that keeps them in range.
template <class X>
X relative_singular_values(const X& a) {
    require_matrices(shape_of(a));
    const X real = a.dtype(float_type(body(a).dtype));
    return (real / binary_scale(value_of(real), {-2, -1})).svdvals();
}

template <class Self>
Tensor LinearAlgebra<Self>::matrix_rank() const {
    const Call call("matrix_rank", self());
    NABLA_THROUGH_CPU((self()), [](const Self& a) { return a.matrix_rank(); });
    return is_significant(relative_singular_values(value_of(self())), shape_of(self())).sum(-1);
}

template <class Self>
Self LinearAlgebra<Self>::cond() const {
    const Call call("cond", self());
    NABLA_THROUGH_CPU((self()), [](const Self& a) { return a.cond(); });
    const Self s = relative_singular_values(self());
    if (s.shape()[-1] == 0) return s.sum(-1); // zeros, as in PyTorch
    const Self largest = s.narrow(-1, 0, 1);
    const Self smallest = s.narrow(-1, -1, 1);
    const Tensor is_singular = smallest.eq(0);
    return where(is_singular, positive_infinity<double>(), largest / where(is_singular, 1, smallest)).squeeze(-1);
}

} // namespace nabla::detail
