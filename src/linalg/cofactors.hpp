// `det`, and its derivatives of every order.
//
// The gradient of det A is the matrix of cofactors, det(A) A^-T (Jacobi's formula). That product is accurate however
// ill-conditioned A is, if both its factors come from one LU (Stewart, "On the adjugate matrix", 1998). But at a
// singular matrix it is 0 times infinity, and near one its own derivatives cancel, although a determinant is a
// polynomial and has every derivative everywhere. There A = U diag(s) V^T leads to a diagonal matrix instead, whose
// cofactors are products of the other values.
#pragma once

#include "../ops/search.hpp"
#include "determinant.hpp"
#include "svd.hpp"

namespace nabla::detail {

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
NABLA_LAZY Var polynomial_determinant(const Var& a) {
    const Index n = a.shape()[-1];
    Var x = a;
    for (Index round = 1; round < n; ++round) {
        const Var sums_below = x.diagonal().pad(-1, -1, 1).flip(-1).cumsum(-1).flip(-1);
        x = (sums_below.diag_embed() - x.triu(1)).matmul(a);
    }
    return x.diagonal().narrow(-1, 0, 1);
}

/// The diagonal matrix B = U^T balanced(A) V. While U and V are held still, det A is a fixed multiple of det B.
template <class T = Tensor>
class DiagonalForm {
public:
    explicit DiagonalForm(const T& a)
        : exponents_(apply<BalancingExponents>({}, a)), factors_(shifted(a, exponents_).svd()),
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

    /// The derivative of the cofactors along each of the `directions` in turn.
    T derivative(const List<T>& directions) const {
        if (directions.size() > 1) return higher_derivative(directions);
        // At a diagonal B, det has only these second derivatives: the product without s[i] and s[j] for B(i, i) with
        // B(j, j), and its negative for B(i, j) with B(j, i).
        const T h = to_b(directions[0]);
        const T pairs = where(T::eye(h.shape()[-1], DType::Bool), 0, products_);
        return gradient_of_a((pairs * h.diagonal().unsqueeze(-2)).sum(-1).diag_embed() - pairs * h.transpose());
    }

private:
    /// Differentiates the polynomial, on a graph of its own that is gone by the end of the call. All of it happens at
    /// B, whose determinant is in range even where that of A is not.
    T higher_derivative(const List<T>& directions) const {
        const Override<bool> recording(is_recording, true);
        const Override<LeafObserver*> unobserved(LeafObserver::current, nullptr);
        const Var b = Var::leaf(factors_.s.diag_embed());
        Var slope = grad((polynomial_determinant(b) * sign_).sum(), {b}, true, true)[0];
        for (const T& direction : directions) slope = grad((slope * to_b(direction)).sum(), {b}, true, true)[0];
        return shifted(factors_.u.matmul(slope.value()).matmul(factors_.v.transpose()),
                       exponents_ - gained_.unsqueeze(-1));
    }

    T to_b(const T& a) const { return factors_.u.transpose().matmul(shifted(a, exponents_)).matmul(factors_.v); }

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
    const Tensor exponents = apply<BalancingExponents>({}, a);
    const Tensor balanced = shifted(a, exponents);
    const auto [l, u, pivots] = balanced.lu();
    const Tensor permutation = pivots.one_hot(a.shape()[-1], l.dtype());
    Tensor inverted;
    {
        Attempt attempt;
        inverted = u.solve_triangular(l.solve_triangular(permutation, Triangle::Lower), Triangle::Upper);
        if (attempt.failed()) return {};
    }
    const Tensor fractions = temporary(array_for_each(a, {}));
    const Tensor powers = uninitialized(shape_of(fractions), DType::I64);
    for_each_determinant(u, [&](Index item, Unbounded determinant) {
        store_at(fractions, item, determinant.fraction);
        elements<Index>(powers)[item] = determinant.exponent;
    });
    return shifted(inverted.transpose() * per_matrix(fractions * permutation.slogdet().sign),
                   exponents + per_matrix(powers - exponents.trace()));
}

/// The derivative of the cofactors along each of the `directions` in turn. Undefined unless A is well-conditioned once
/// balanced, so that the formula loses only a few digits to cancellation.
NABLA_LAZY Tensor derivative_by_inverse(const Tensor& a, const Tensor& cofactors, const List<Tensor>& directions) {
    const Tensor exponents = apply<BalancingExponents>({}, a);
    const Tensor balanced = shifted(a, exponents);
    const Result<Tensor> inverted = balanced.try_inv();
    if (!inverted) return {};
    const Tensor condition = balanced.abs().max({-2, -1}) * inverted.value().abs().max({-2, -1});
    if (condition.max().item() > std::pow(epsilon_of(condition.dtype()), -0.25)) return {};
    const Tensor transposed = shifted(inverted.value().transpose(), exponents);

    // The cofactors satisfy C A^T = det(A) I. Differentiating that along H gives dC = (sum(C * H) I - C H^T) A^-T.
    // Along a set of directions the last term comes once for each H of the set, where C is the derivative along the
    // others.
    List<Tensor> along{cofactors}; // for each set of directions, whose bits are its position
    for (std::size_t set = 1; set < std::size_t{1} << directions.size(); ++set) {
        Tensor derivative;
        for (std::size_t i = 0; i < directions.size(); ++i) {
            if ((set >> i & 1) == 0) continue;
            const Tensor& c = along[set ^ std::size_t{1} << i];
            if (!derivative.defined()) derivative = per_matrix((c * directions[i]).sum({-2, -1})) * transposed;
            derivative -= c.matmul(directions[i].transpose()).matmul(transposed);
        }
        along.push_back(derivative);
    }
    return along.back();
}

/// The derivative of the cofactors of A along some directions in turn. The inputs are A, the directions, and as a
/// constant the cofactors themselves. Its gradients are of the same kind, so it serves every order.
struct CofactorDerivative : Nonlinear<any_number, Keep::Inputs> {
    static constexpr const char* name = "cofactor_derivative";
    static constexpr int constant_inputs = 1;

    NABLA_LAZY static Spec infer(Attributes, const Inputs& inputs) { return matrix_for_each(inputs[0]); }

    NABLA_LAZY static void eval(Attributes, const Inputs& inputs, const Tensor& y) {
        List<Tensor> directions;
        for (int i = 1; i < inputs.count - 1; ++i) directions.push_back(inputs[i]);
        const Tensor by_inverse = derivative_by_inverse(inputs[0], inputs[inputs.count - 1], directions);
        overwrite(y, by_inverse.defined() ? by_inverse : DiagonalForm<>(inputs[0]).derivative(directions));
    }

    NABLA_LAZY static void gradient(Attributes, Step& step);
};
NABLA_PRIMITIVE(CofactorDerivative);

NABLA_LAZY Var cofactor_derivative(const Inputs& inputs) {
    const CofactorDerivative::Attributes none{};
    return results_of<Var>(primitive_of<CofactorDerivative, Var>(), {&none, 0}, inputs, CofactorDerivative::name);
}

/// The order of derivatives does not matter. So for A the upstream gradient is one more direction, and for a direction
/// it takes that direction's place.
template <class>
void CofactorDerivative::gradient(Attributes, Step& step) {
    const int count = step.node.edge_count - 1;
    List<Var> inputs;
    for (int i = 0; i < count; ++i) inputs.push_back(step.input(i));
    for (int wanted = 0; wanted < count; ++wanted) {
        if (!step.needs(wanted)) continue;
        List<Operand> operands;
        for (int i = 0; i < count; ++i)
            if (i == 0 || i != wanted) operands.push_back(inputs[to_size(i)]);
        operands.push_back(step.upstream);
        operands.push_back(step.constant_input(count));
        step.give(wanted, cofactor_derivative({operands.begin(), static_cast<int>(operands.size())}));
    }
}

struct Cofactors : Nonlinear<1, Keep::Both> {
    static constexpr const char* name = "cofactors";

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a) { return matrix_for_each(a); }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& y) {
        const Tensor by_lu = cofactors_by_lu(a);
        overwrite(y, by_lu.defined() ? by_lu : DiagonalForm<>(a).cofactors());
    }

    /// Second derivatives are symmetric, so the gradient is the derivative along the upstream gradient.
    NABLA_LAZY static Var gradient(Attributes, Step& step) {
        const Var a = step.input(0);
        const Operand operands[] = {a, step.upstream, step.saved_output(0)};
        return cofactor_derivative({operands, 3});
    }
};
NABLA_PRIMITIVE(Cofactors);

struct Determinant : Nonlinear<1, Keep::Inputs> {
    static constexpr const char* name = "det";
    struct Attributes {
        Attribute<bool> is_double; ///< for `Tensor::det`, which has the range of a double whatever the dtype
    };

    NABLA_LAZY static Spec infer(Attributes result, const Tensor& a) {
        check_square(shape_of(a));
        return {batch_shape(shape_of(a)), result.is_double ? DType::F64 : float_type(body(a).dtype)};
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& y) {
        for_each_determinant(a, [&](Index item, Unbounded determinant) { store_at(y, item, determinant.value()); });
    }

    NABLA_LAZY static Var gradient(Attributes, Step& step) {
        if (step.input_shape(0).numel() == 0) return empty_gradient(step);
        return per_matrix(step.upstream) * apply<Cofactors>({}, step.input(0));
    }
};
NABLA_PRIMITIVE(Determinant);

template <class Self>
std::conditional_t<is_var<Self>, Self, double> LinearAlgebra<Self>::det() const {
    if constexpr (is_var<Self>) {
        return apply<Determinant>({false}, self());
    } else {
        const Call call("det", self());
        if (shape_of(self()).rank() > 2) fail<ShapeError>("the method takes one matrix; the free det(x) takes a batch");
        return apply<Determinant>({true}, self()).item();
    }
}

} // namespace nabla::detail
