// det and slogdet on the tape.
//
// The gradient of det A is the matrix of cofactors, det(A) A^-T (Jacobi's formula). That product is accurate however
// ill-conditioned A is, if both its factors come from one LU (Stewart, "On the adjugate matrix", 1998). But at a
// singular matrix it is 0 times infinity, and near one its own derivatives cancel, although a determinant is a
// polynomial and has every derivative everywhere. There A = U diag(s) V^T leads to a diagonal matrix instead, whose
// cofactors are products of the other values.
#pragma once

#include "determinant.hpp"
#include "svd.hpp"

namespace nabla::detail {

/// One number for each matrix, lined up with the matrices.
template <class X>
X per_matrix(const X& numbers) {
    return numbers.unsqueeze(-1).unsqueeze(-1);
}

/// At (i, j), the product of all the values but s[i] and s[j]; on the diagonal, of all but s[i]. To keep them in range
/// they are divided by a power of two, whose exponent is returned.
template <class T>
Index products_of_the_rest(const T* s, Index n, T* products) {
    const Index nonzero = std::find(s, s + n, T{0}) - s; // they descend
    Unbounded all;
    Index exponent = 0;
    for (Index i = 0; i < nonzero; ++i) {
        all = all * Unbounded::of(s[i]);
        if (i < n - 1) exponent = all.exponent;
    }
    all.exponent -= exponent;
    for (Index i = 0; i < n; ++i)
        for (Index j = 0; j < n; ++j) {
            Unbounded product = all;
            Index zeros = n - nonzero;
            const auto leave_out = [&](Index k) {
                if (k < nonzero) product = product / Unbounded::of(s[k]);
                else --zeros;
            };
            leave_out(i);
            if (j != i) leave_out(j);
            products[i * n + j] = zeros > 0 ? T{0} : static_cast<T>(product.value());
        }
    return exponent;
}

/// The determinant without a division, so that the tape can take any derivative anywhere. It costs n matrix products
/// (Bird, "A simple division-free algorithm for computing determinants", 2011).
template <class X>
X polynomial_determinant(const X& a) {
    const Index n = a.shape()[-1];
    X x = a;
    for (Index round = 1; round < n; ++round) {
        const X sums_below = x.diagonal().pad(-1, -1, 1).flip(-1).cumsum(-1).flip(-1);
        x = (sums_below.diag_embed() - x.triu(1)).matmul(a);
    }
    return x.diagonal().narrow(-1, 0, 1);
}

/// The diagonal matrix B = U^T balanced(A) V. While U and V are held still, det A is a fixed multiple of det B.
template <class T = Tensor>
class DiagonalForm {
public:
    explicit DiagonalForm(const T& a)
        : exponents_(balancing(a)), factors_(shifted(a, exponents_).svd()),
          gained_(exponents_.diagonal().sum(-1, true)),
          sign_((factors_.u.slogdet().sign * factors_.v.slogdet().sign).unsqueeze(-1)),
          products_(uninitialized(a.shape(), factors_.s.dtype())),
          left_out_(uninitialized(gained_.shape(), DType::I64)) {
        const Index n = a.shape()[-1];
        with_float_type(products_.dtype(), [&](auto type) {
            using Real = decltype(type);
            for (Index item = 0; item < left_out_.numel(); ++item)
                elements<Index>(left_out_)[item] = products_of_the_rest(elements<Real>(factors_.s) + item * n, n,
                                                                        elements<Real>(products_) + item * n * n);
        });
    }

    T cofactors() const { return gradient_of_a(products_.diagonal().diag_embed()); }

    /// How the cofactors change along `direction`. At a diagonal B, det has only these second derivatives: the
    /// product without s[i] and s[j] for B(i, i) with B(j, j), and its negative for B(i, j) with B(j, i).
    T second_derivative(const T& direction) const {
        const T h = to_b(direction);
        const T pairs = where(T::eye(h.shape()[-1], DType::Bool), 0, products_);
        return gradient_of_a((pairs * h.diagonal().unsqueeze(-2)).sum(-1).diag_embed() - pairs * h.transpose());
    }

    /// The same on the tape, for third and higher derivatives.
    template <class X>
    X recorded_second_derivative(const X& a, const X& direction) const {
        // All of it happens at B, whose determinant is in range even where that of A is not.
        const X b = to_b(a);
        const X first = grad((polynomial_determinant(b) * sign_).sum(), {b}, true, true)[0];
        const X second = grad((first * to_b(direction)).sum(), {b}, true, true)[0];
        return shifted(factors_.u.matmul(second).matmul(factors_.v.transpose()), exponents_ - gained_.unsqueeze(-1));
    }

private:
    template <class X>
    X to_b(const X& a) const {
        return factors_.u.transpose().matmul(shifted(a, exponents_)).matmul(factors_.v);
    }

    /// From the gradient of B, in the units of `products_`.
    T gradient_of_a(const T& of_b) const {
        return shifted(factors_.u.matmul(of_b * sign_.unsqueeze(-1)).matmul(factors_.v.transpose()),
                       exponents_ + (left_out_ - gained_).unsqueeze(-1));
    }

    T exponents_;
    Svd<T> factors_;
    T gained_; ///< the exponent that balancing adds to the determinant
    T sign_;   ///< det U det V
    T products_;
    T left_out_; ///< the exponent that `products_` lack
};

/// det(A) A^-T from one LU. Undefined if a pivot is zero, or so small that the inverse overflows.
NABLA_LAZY Tensor cofactors_by_lu(const Tensor& a) {
    const Tensor exponents = balancing(a);
    const Tensor balanced = shifted(a, exponents);
    const auto [l, u, pivots] = balanced.lu();
    const Tensor permutation = pivots.one_hot(a.shape()[-1], l.dtype());
    Failure failure;
    const Tensor halfway = substituted(l, permutation, true, false, &failure);
    const Tensor inverted = halfway.defined() ? substituted(u, halfway, false, false, &failure) : Tensor();
    if (!inverted.defined()) return {};

    const List<Unbounded> of_u = determinants(u);
    const Tensor fractions = tensor_of(of_u, u, [](Unbounded x) { return x.fraction; }) * permutation.slogdet().sign;
    const Tensor powers = tensor_of(of_u, u, [](Unbounded x) { return x.exponent; }).dtype(DType::I64);
    return shifted(inverted.transpose() * per_matrix(fractions), exponents + per_matrix(powers - exponents.trace()));
}

/// How the cofactors change along `direction`. Undefined unless A is well-conditioned once balanced, so that the
/// formula loses only a few digits to cancellation.
template <class X>
X second_derivative_by_inverse(const X& a, const X& cofactors, const X& direction) {
    const Tensor exponents = balancing(value_of(a));
    const X balanced = shifted(a, exponents);
    Failure failure;
    const X inverted = inverse(balanced, &failure);
    if (!inverted.defined()) return {};
    const Tensor condition = value_of(balanced).abs().max({-2, -1}) * value_of(inverted).abs().max({-2, -1});
    if (any_of(condition.gt(std::pow(epsilon_of(condition.dtype()), -0.25)))) return {};

    // With C = det(A) A^-T, dC = sum(C * dA) A^-T - C dA^T A^-T.
    const X transposed = shifted(inverted.transpose(), exponents);
    return per_matrix((cofactors * direction).sum({-2, -1})) * transposed -
           cofactors.matmul(direction.transpose()).matmul(transposed);
}

template <class X>
X cofactors(const X& a) {
    if (a.numel() == 0) return a.zeros_like();
    Tensor result = cofactors_by_lu(value_of(a));
    if (!result.defined()) result = DiagonalForm<>(value_of(a)).cofactors();
    const auto rule = [](auto& step) {
        const X matrix = step.input(0);
        const X by_inverse = second_derivative_by_inverse(matrix, step.output(), step.upstream);
        if (by_inverse.defined()) return step.give(0, by_inverse);
        const DiagonalForm<> form(value_of(matrix));
        if (is_recording) step.give(0, form.recorded_second_derivative(matrix, step.upstream));
        else step.give(0, X(form.second_derivative(value_of(step.upstream))));
    };
    return record("cofactors", Keep::Both, std::move(result), rule, a);
}

template <class X>
X batched_det(const X& a) {
    const Call call("det", a);
    NABLA_THROUGH_CPU((a), [](const X& x) { return batched_det(x); });
    const auto rule = [](auto& step) { step.give(0, per_matrix(step.upstream) * cofactors(step.input(0))); };
    Tensor result = tensor_of(determinants(value_of(a)), value_of(a), [](Unbounded x) { return x.value(); });
    return record("det", Keep::Inputs, std::move(result), rule, a);
}

template <class Self>
std::conditional_t<is_var<Self>, Self, double> LinearAlgebra<Self>::det() const {
    if constexpr (is_var<Self>) {
        return batched_det(self());
    } else {
        const Call call("det", self());
        NABLA_THROUGH_CPU((self()), [](const Self& a) { return a.det(); });
        if (shape_of(self()).rank() > 2) fail<ShapeError>("the method takes one matrix; the free det(x) takes a batch");
        return determinants(self())[0].value();
    }
}

/// The gradient of log |det A| is A^-T, by Jacobi's formula.
template <class Self>
Slogdet<Self> LinearAlgebra<Self>::slogdet() const {
    const Call call("slogdet", self());
    NABLA_THROUGH_CPU((self()), [](const Self& a) { return a.slogdet(); });
    const Tensor& a = value_of(self());
    const List<Unbounded> numbers = determinants(a);
    const Tensor sign = tensor_of(numbers, a, [](Unbounded x) { return x.sign(); });
    const auto rule = [sign](auto& step) {
        refuse_any(per_matrix(sign).eq(0), " is singular, where slogdet has no gradient");
        const Tensor exponents = balancing(step.input(0).value());
        const auto inverted = shifted(step.input(0), exponents).inv();
        step.give(0, shifted(per_matrix(step.upstream) * inverted.transpose(), exponents));
    };
    Tensor logarithm = tensor_of(numbers, a, [](Unbounded x) { return x.log_magnitude(); });
    return {sign, record("slogdet", Keep::Inputs, std::move(logarithm), rule, self())};
}

} // namespace nabla::detail
