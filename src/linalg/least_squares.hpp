// What is built on the singular values: rank, condition number, pseudo-inverse and least squares.
#pragma once

#include "../ops/conversion.hpp"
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

/// Tells which singular values of (m, n) matrices count as nonzero.
///
/// The usual cut-off is max(m, n) epsilon times the largest. In F32 that would hide the intercept of a regression on
/// the year, so rectangular matrices are factored in F64, and `pinv` and `lstsq` take a closer look at the values below
/// it.
class RankRule {
public:
    /// The entries of `a` are trusted to the precision of `dtype`.
    RankRule(const Tensor& a, DType dtype, std::optional<double> rcond) : rcond_(rcond), dtype_(dtype) {
        require_matrices(shape_of(a));
        if (rcond && (is_not_a_number(*rcond) || *rcond < 0)) fail<Error>("rcond must be a number that is not below 0");
        shorter_ = static_cast<double>(std::min(shape_of(a)[-2], shape_of(a)[-1]));
        longer_ = static_cast<double>(std::max(shape_of(a)[-2], shape_of(a)[-1]));
    }

    /// The dtype to factor the matrices in.
    DType precision() const { return shorter_ == longer_ && !rcond_ ? dtype_ : DType::F64; }

    template <class T>
    T keeps(const T& s) const {
        return exceeds(s, rcond_ ? *rcond_ : longer_ * epsilon_of(dtype_));
    }

    /// Rounding the entries moves a value by less than min(m, n) epsilon times the largest, however many rows there
    /// are. It also moves it by at most epsilon |u|^T |A| |v|, which is far less for a value that is small only because
    /// the columns or rows differ in size, as the powers of a year do.
    template <class T>
    T keeps_in_inverse(const T& a, const Svd<T>& factors, bool is_fit) const {
        const T& s = factors.s;
        if (rcond_ || dtype_ == s.dtype()) return keeps(s);
        const T is_resolved = exceeds(s, longer_ * epsilon_of(s.dtype()));
        const T is_above_rounding = exceeds(s, shorter_ * epsilon_of(dtype_));
        const T reach = (factors.u.abs() * a.abs().matmul(factors.v.abs())).sum(-2) * epsilon_of(dtype_);
        // A fit keeps all that it can, as NumPy's does. A pseudo-inverse would be swamped by one value that is noise,
        // so it allows for entries that have lost up to ten bits, as centred data have.
        if (is_fit) return is_resolved * (is_above_rounding + s.gt(reach * 4));
        return keeps(s) + is_resolved * is_above_rounding * s.gt(reach * std::min(longer_, 1024.0));
    }

private:
    template <class T>
    static T exceeds(const T& s, double share_of_largest) {
        return s.numel() == 0 ? s.gt(0) : s.gt(s.narrow(-1, 0, 1) * share_of_largest);
    }

    std::optional<double> rcond_;
    DType dtype_;
    double shorter_, longer_;
};

/// `x` as a result of this dtype, in which it must be finite.
template <class X>
X finite_result(const X& x, DType dtype) {
    X result = x.dtype(dtype);
    refuse_any(result.isfinite().eq(0), " gives a result that overflows");
    return result;
}

/// A^+ = V diag(s)^+ U^T, in factors. Applying them one by one keeps a residual small; their product would not.
template <class T = Tensor>
struct PseudoInverse {
    T scale;
    T u_transposed;
    T v_over_s; ///< of A / scale

    PseudoInverse(const T& a, const RankRule& rule, bool is_fit) : scale(binary_scale(a, {-2, -1})) {
        const T scaled = a / scale;
        const Svd<T> factors = scaled.svd();
        const T s = factors.s.unsqueeze(-2);
        const T is_kept = rule.keeps_in_inverse(scaled, factors, is_fit).unsqueeze(-2);
        u_transposed = factors.u.transpose();
        v_over_s = where(is_kept, factors.v, 0) / where(is_kept, s, 1);
    }

    T matrix() const { return finite_result(v_over_s.matmul(u_transposed) / scale, scale.dtype()); }

    T times(const T& b) const {
        const T b_scale = binary_scale(b, {-2});
        const T x = v_over_s.matmul(u_transposed.matmul(b / b_scale));
        // The ratio can overflow although the result does not. Then its two parts come in turn.
        const T ratio = b_scale / scale;
        const T fits = ratio.isfinite();
        return x * where(fits, ratio, b_scale) / where(fits, 1, scale);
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
Self LinearAlgebra<Self>::pinv(std::optional<double> rcond) const {
    const Call call("pinv", self(), rcond ? *rcond : -1);
    NABLA_THROUGH_CPU((self()), [&](const Self& a) { return a.pinv(rcond); });
    const DType dtype = float_type(body(self()).dtype);
    const RankRule rule(value_of(self()), dtype, rcond);
    const Self a = self().dtype(rule.precision());
    const PseudoInverse<> factors(value_of(a), rule, false);
    return finite_result(record_pinv(a, factors.matrix()), dtype);
}

/// Both operands are F64. The gradients are those of A^+ b, with each term of `pinv_gradient` as a product of thin
/// matrices.
template <class A, class B>
Joint<A, B> least_squares(const A& a, const B& b, const RankRule& rank_rule) {
    const PseudoInverse<> factors(value_of(a), rank_rule, true);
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
    return record("lstsq", Keep::Both, factors.times(value_of(b)), rule, a, b);
}

template <class Self>
template <class B>
Joint<Self, B> LinearAlgebra<Self>::lstsq(const B& b, std::optional<double> rcond) const {
    const Call call("lstsq", self(), b, rcond ? *rcond : -1);
    NABLA_THROUGH_CPU((self(), b), [&](const Self& a, const B& c) { return a.lstsq(c, rcond); });
    const DType dtype = float_type(promote(body(self()).dtype, body(b).dtype));
    const RankRule rule(value_of(self()), is_float(body(self()).dtype) ? dtype : DType::F64, rcond);
    System system;
    system.is_vector = System::holds_vectors(shape_of(self()), shape_of(b));
    system.check(shape_of(self()), shape_of(b), nullptr);
    // As in NumPy, the fit is done in F64: its error can grow with the square of the condition number.
    const auto x = least_squares(self().f64(), as_columns(b, system.is_vector).f64(), rule);
    return from_columns(finite_result(x, dtype), system.is_vector);
}

/// The singular values of each matrix, up to a factor that keeps them in range.
template <class X>
X relative_singular_values(const X& a) {
    require_matrices(shape_of(a));
    const X real = a.dtype(float_type(body(a).dtype));
    return (real / binary_scale(value_of(real), {-2, -1})).svdvals();
}

template <class Self>
Tensor LinearAlgebra<Self>::matrix_rank(std::optional<double> rcond) const {
    const Call call("matrix_rank", self());
    NABLA_THROUGH_CPU((self()), [&](const Self& a) { return a.matrix_rank(rcond); });
    const RankRule rule(value_of(self()), float_type(body(self()).dtype), rcond);
    return rule.keeps(relative_singular_values(cast(value_of(self()), rule.precision()))).sum(-1);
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
