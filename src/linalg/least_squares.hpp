// What is built on the singular values: rank, condition number, pseudo-inverse and least squares.
#pragma once

#include "../ops/conversion.hpp"
#include "../ops/search.hpp"
#include "solve.hpp"
#include "values.hpp"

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
    /// The entries of matrices of this shape are trusted to the precision of `dtype`.
    RankRule(const Shape& shape, DType dtype, std::optional<double> rcond)
        : sides_(shape), dtype_(dtype), has_rcond_(rcond.has_value()), rcond_(rcond ? *rcond : 0) {
        if (rcond && (is_not_a_number(*rcond) || *rcond < 0)) fail<Error>("rcond must be a number that is not below 0");
    }

    /// The dtype to factor the matrices in.
    DType precision() const { return sides_.rows == sides_.columns && !has_rcond_ ? DType(dtype_) : DType::F64; }

    NABLA_LAZY Tensor keeps(const Tensor& s) const {
        return exceeds(s, has_rcond_ ? double(rcond_) : longer() * epsilon_of(dtype_));
    }

    /// Rounding the entries moves a value by less than min(m, n) epsilon times the largest, however many rows there
    /// are. It also moves it by at most epsilon |u|^T |A| |v|, which is far less for a value that is small only because
    /// the columns or rows differ in size, as the powers of a year do.
    NABLA_LAZY Tensor keeps_in_inverse(const Tensor& a, const Svd<>& factors, bool is_fit) const {
        const Tensor& s = factors.s;
        if (has_rcond_ || dtype_ == s.dtype()) return keeps(s);
        const Tensor is_resolved = exceeds(s, longer() * epsilon_of(s.dtype()));
        const Tensor is_above_rounding = exceeds(s, static_cast<double>(sides_.shorter()) * epsilon_of(dtype_));
        const Tensor reach = (factors.u.abs() * a.abs().matmul(factors.v.abs())).sum(-2) * epsilon_of(dtype_);
        // A fit keeps all that it can, as NumPy's does. A pseudo-inverse would be swamped by one value that is noise,
        // so it allows for entries that have lost up to ten bits, as centred data have.
        if (is_fit) return is_resolved * (is_above_rounding + s.gt(reach * 4));
        return keeps(s) + is_resolved * is_above_rounding * s.gt(reach * std::min(longer(), 1024.0));
    }

private:
    double longer() const { return static_cast<double>(sides_.longer()); }

    NABLA_LAZY static Tensor exceeds(const Tensor& s, double share_of_largest) {
        return s.numel() == 0 ? s.gt(0) : s.gt(s.narrow(-1, 0, 1) * share_of_largest);
    }

    Sides sides_;
    Attribute<DType> dtype_;
    Attribute<bool> has_rcond_;
    Attribute<double> rcond_;
};

/// `x` as a result of this dtype, in which it must be finite.
template <class X>
X finite_result(const X& x, DType dtype) {
    X result = x.dtype(dtype);
    refuse_any(result.isfinite().eq(0), " gives a result that overflows");
    return result;
}

/// Room for the two factors of a pseudo-inverse, A^+ = V diag(s)^+ U^T. They are U and V diag(s)^+.
inline std::array<Spec, 2> inverse_factor_specs(const Tensor& a) {
    const Sides sides(shape_of(a));
    return {matrix_for_each(a, sides.rows, sides.shorter()), matrix_for_each(a, sides.columns, sides.shorter())};
}

/// Computes those factors, for A that has been divided by its `binary_scale`.
NABLA_LAZY void factor_inverse(const Tensor& a, const RankRule& rule, bool is_fit, const Tensor& u,
                               const Tensor& v_over_s) {
    const Svd<> factors{u, temporary(array_for_each(a, {shape_of(u)[-1]})), v_over_s};
    SingularValueDecomposition::eval({}, a, factors.u, factors.s, factors.v);
    const Tensor is_kept = rule.keeps_in_inverse(a, factors, is_fit).unsqueeze(-2);
    map_into<op::Div>(v_over_s, where(is_kept, factors.v, 0), where(is_kept, factors.s.unsqueeze(-2), 1));
}

/// With X = A^+, at constant rank, dX = -X dA X + X X^T dA^T (I - A X) + (I - X A) dA^T X^T X (Golub and Pereyra, "The
/// differentiation of pseudo-inverses and nonlinear least squares problems whose variables separate", 1973).
NABLA_LAZY Var pinv_gradient(const Var& a, const Var& x, const Var& upstream) {
    // The products below are grouped so that none has the longer side twice.
    if (a.shape()[-2] < a.shape()[-1])
        return pinv_gradient(a.transpose(), x.transpose(), upstream.transpose()).transpose();
    const Var x_transposed = x.transpose();
    const Var inner = upstream.matmul(x_transposed);
    const Var left = upstream.transpose().matmul(x.matmul(x_transposed));
    const Var right = x_transposed.matmul(inner.transpose());
    return (left - a.matmul(x.matmul(left))) + (right - right.matmul(x.matmul(a))) - x_transposed.matmul(inner);
}

/// The pseudo-inverse of A, which is F32 or F64. The constant inputs are its factors if LeastSquares has found them
/// already, and are otherwise undefined.
struct PseudoInverse : Nonlinear<3, Keep::Both> {
    static constexpr const char* name = "pinv";
    static constexpr int constant_inputs = 2;
    static constexpr bool checks_values = true;
    using Attributes = RankRule;

    NABLA_LAZY static Spec infer(const RankRule&, const Tensor& a, const Tensor&, const Tensor&) {
        return matrix_for_each(a, shape_of(a)[-1], shape_of(a)[-2]);
    }

    NABLA_LAZY static void eval(const RankRule& rule, const Tensor& a, Tensor u, Tensor v_over_s, const Tensor& y) {
        const Tensor scale = binary_scale(a, {-2, -1});
        if (!u.defined()) {
            const std::array<Spec, 2> specs = inverse_factor_specs(a);
            u = temporary(specs[0]);
            v_over_s = temporary(specs[1]);
            factor_inverse(a / scale, rule, false, u, v_over_s);
        }
        multiply(v_over_s, u.transpose(), {}, y);
        map_into<op::Div>(y, y, scale);
        finite_result(y, body(y).dtype);
    }

    NABLA_LAZY static Var gradient(const RankRule&, Step& step) {
        return pinv_gradient(step.input(0), step.output(), step.upstream);
    }
};
NABLA_PRIMITIVE(PseudoInverse);

template <class Self>
Self LinearAlgebra<Self>::pinv(std::optional<double> rcond) const {
    const Call call("pinv", self());
    const DType dtype = float_type(body(self()).dtype);
    const RankRule rule(shape_of(self()), dtype, rcond);
    return finite_result(apply<PseudoInverse>(rule, self().dtype(rule.precision()), Tensor(), Tensor()), dtype);
}

/// x = A^+ b, for matrices in F64. The constant outputs are the factors of A^+, which the gradient needs again.
struct LeastSquares : Nonlinear<2, Keep::Both> {
    static constexpr const char* name = "lstsq";
    static constexpr int outputs = 3;
    static constexpr int constant_outputs = 2;
    static constexpr bool checks_values = true;
    using Attributes = RankRule;

    NABLA_LAZY static std::array<Spec, 3> infer(const RankRule&, const Tensor& a, const Tensor& b) {
        const std::array<Spec, 2> factors = inverse_factor_specs(a);
        return {Spec(System{shape_of(a), shape_of(b), false}.solution(), DType::F64), factors[0], factors[1]};
    }

    /// Applying the factors one by one keeps the residual small, which their product would not.
    NABLA_LAZY static void eval(const RankRule& rule, const Tensor& a, const Tensor& b, const Tensor& x,
                                const Tensor& u, const Tensor& v_over_s) {
        const Tensor a_scale = binary_scale(a, {-2, -1}), b_scale = binary_scale(b, {-2});
        factor_inverse(a / a_scale, rule, true, u, v_over_s);
        refuse_any(b.isfinite().eq(0), " has a right side that holds NaN or Inf");
        // The ratio of the scales can overflow although the result does not. Then its two parts come in turn.
        const Tensor ratio = b_scale / a_scale;
        const Tensor fits = ratio.isfinite();
        map_into<op::Div>(x, v_over_s.matmul(u.transpose().matmul(b / b_scale)) * where(fits, ratio, b_scale),
                          where(fits, 1, a_scale));
    }

    /// The gradients are those of A^+ b, with each term of `pinv_gradient` as a product of thin matrices.
    NABLA_LAZY static void gradient(const RankRule& rule, Step& step) {
        const Var a = step.input(0), x = step.output();
        const Var pseudo_inverse = apply<PseudoInverse>(rule, a, step.saved_output(1), step.saved_output(2));
        const Var of_b = pseudo_inverse.transpose().matmul(step.upstream);
        if (step.needs(1)) step.give(1, of_b);
        if (!step.needs(0)) return;
        const Var residual = step.input(1) - a.matmul(x);
        const Var in_null_space = step.upstream - a.transpose().matmul(of_b);
        step.give(0, outer_products(residual, pseudo_inverse.matmul(of_b), shape_of(a)) +
                         outer_products(pseudo_inverse.transpose().matmul(x), in_null_space, shape_of(a)) -
                         outer_products(of_b, x, shape_of(a)));
    }
};
NABLA_PRIMITIVE(LeastSquares);

/// As in NumPy, the fit is done in F64: its error can grow with the square of the condition number.
template <class X>
X least_squares(const X& a, const X& b, std::optional<double> rcond) {
    const Call call("lstsq", a, b);
    const DType dtype = float_type(promote(body(a).dtype, body(b).dtype));
    const RankRule rule(shape_of(a), is_float(body(a).dtype) ? dtype : DType::F64, rcond);
    const System system = System::of(shape_of(a), shape_of(b));
    system.check();
    const X x = apply<LeastSquares>(rule, a.f64(), as_columns(b, system.is_vector).f64())[0];
    return from_columns(finite_result(x, dtype), system.is_vector);
}
NABLA_COMPILED_ONCE(Tensor least_squares(const Tensor&, const Tensor&, std::optional<double>));
NABLA_COMPILED_ONCE(Var least_squares(const Var&, const Var&, std::optional<double>));

template <class Self>
template <class B>
Joint<Self, B> LinearAlgebra<Self>::lstsq(const B& b, std::optional<double> rcond) const {
    return least_squares<Joint<Self, B>>(self(), b, rcond);
}

/// The `binary_scale` of each matrix.
struct MatrixScale : Discrete<1> {
    static constexpr const char* name = "matrix_scale";
    NABLA_LAZY static Spec infer(Attributes, const Tensor& a) { return matrix_for_each(a, 1, 1); }
    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& y) {
        overwrite(y, binary_scale(a, {-2, -1}));
    }
};
NABLA_PRIMITIVE(MatrixScale);

/// The singular values of each matrix, up to a factor that keeps them in range.
template <class X>
X relative_singular_values(const X& a) {
    require_matrices(shape_of(a));
    const X real = a.dtype(float_type(body(a).dtype));
    return (real / apply<MatrixScale>({}, real)).svdvals();
}

struct MatrixRank : Discrete<1> {
    static constexpr const char* name = "matrix_rank";
    static constexpr bool checks_values = true;
    using Attributes = RankRule;

    NABLA_LAZY static Spec infer(const RankRule&, const Tensor& a) { return {batch_shape(shape_of(a)), DType::I64}; }

    NABLA_LAZY static void eval(const RankRule& rule, const Tensor& a, const Tensor& y) {
        overwrite(y, rule.keeps(relative_singular_values(cast(a, rule.precision()))).sum(-1));
    }
};
NABLA_PRIMITIVE(MatrixRank);

template <class Self>
Tensor LinearAlgebra<Self>::matrix_rank(std::optional<double> rcond) const {
    const Call call("matrix_rank", self());
    return apply<MatrixRank>({shape_of(self()), float_type(body(self()).dtype), rcond}, self());
}

template <class Self>
Self LinearAlgebra<Self>::cond() const {
    const Call call("cond", self());
    const Self s = relative_singular_values(self());
    if (s.shape()[-1] == 0) return s.sum(-1); // zeros, as in PyTorch
    const Self largest = s.narrow(-1, 0, 1);
    const Self smallest = s.narrow(-1, -1, 1);
    const Tensor is_singular = smallest.eq(0);
    return where(is_singular, positive_infinity<double>(), largest / where(is_singular, 1, smallest)).squeeze(-1);
}

} // namespace nabla::detail
