// The linear algebra as free functions: `inv(x)` is `x.inv()`. tensor/methods/linear_algebra.hpp has the methods.
#pragma once

#include "cholesky.hpp"
#include "cofactors.hpp"
#include "eigh.hpp"
#include "least_squares.hpp"
#include "matrix_function.hpp"
#include "polar.hpp"
#include "powers.hpp"
#include "qr.hpp"
#include "roots.hpp"

namespace nabla {

template <class X>
[[nodiscard]] detail::Joint<X> cholesky(const X& a) {
    return a.cholesky();
}

template <class X>
[[nodiscard]] Lu<detail::Joint<X>> lu(const X& a) {
    return a.lu();
}

template <class X>
[[nodiscard]] Qr<detail::Joint<X>> qr(const X& a, QrMode mode = QrMode::Reduced) {
    return a.qr(mode);
}

template <class X>
[[nodiscard]] Eigh<detail::Joint<X>> eigh(const X& a) {
    return a.eigh();
}

template <class X>
[[nodiscard]] detail::Joint<X> eigvalsh(const X& a) {
    return a.eigvalsh();
}

template <class X>
[[nodiscard]] Svd<detail::Joint<X>> svd(const X& a) {
    return a.svd();
}

template <class X>
[[nodiscard]] detail::Joint<X> svdvals(const X& a) {
    return a.svdvals();
}

// One template for both would be ambiguous beside std::polar.
NABLA_LAZY [[nodiscard]] Polar<Tensor> polar(const Tensor& a) { return a.polar(); }
NABLA_LAZY [[nodiscard]] Polar<Var> polar(const Var& a) { return a.polar(); }

template <class X>
[[nodiscard]] detail::Joint<X> matrix_power(const X& a, Integer exponent) {
    return a.matrix_power(exponent);
}

template <class X>
[[nodiscard]] detail::Joint<X> matrix_exp(const X& a) {
    return a.matrix_exp();
}

template <class X>
[[nodiscard]] detail::Joint<X> matrix_sqrt(const X& a) {
    return a.matrix_sqrt();
}

template <class X>
[[nodiscard]] detail::Joint<X> matrix_rsqrt(const X& a) {
    return a.matrix_rsqrt();
}

template <class X>
[[nodiscard]] detail::Joint<X> matrix_log(const X& a) {
    return a.matrix_log();
}

template <class X, class Function>
[[nodiscard]] detail::JointWithResult<X, Function> matrix_function(const X& a, Function f) {
    return a.matrix_function(std::move(f));
}

template <class X, class B>
[[nodiscard]] detail::Joint<X, B> solve(const X& a, const B& b) {
    return a.solve(b);
}

template <class X, class B>
[[nodiscard]] detail::Joint<X, B> solve_triangular(const X& a, const B& b, Triangle triangle) {
    return a.solve_triangular(b, triangle);
}

/// The factor comes first, as in the method; PyTorch has it second.
template <class X, class B>
[[nodiscard]] detail::Joint<X, B> cholesky_solve(const X& l, const B& b) {
    return l.cholesky_solve(b);
}

template <class X, class B>
[[nodiscard]] detail::Joint<X, B> lstsq(const X& a, const B& b, std::optional<double> rcond = {}) {
    return a.lstsq(b, rcond);
}

template <class X>
[[nodiscard]] detail::Joint<X> inv(const X& a) {
    return a.inv();
}

template <class X>
[[nodiscard]] detail::Joint<X> pinv(const X& a, std::optional<double> rcond = {}) {
    return a.pinv(rcond);
}

/// One determinant for each matrix. Unlike the method, it gives a Tensor for a Tensor.
template <class X>
[[nodiscard]] detail::Joint<X> det(const X& a) {
    return detail::apply<detail::Determinant>({false}, a);
}

template <class X>
[[nodiscard]] Slogdet<detail::Joint<X>> slogdet(const X& a) {
    return a.slogdet();
}

template <class X>
[[nodiscard]] detail::For<Tensor, X> matrix_rank(const X& a, std::optional<double> rcond = {}) {
    return a.matrix_rank(rcond);
}

template <class X>
[[nodiscard]] detail::Joint<X> cond(const X& a) {
    return a.cond();
}

template <class X>
Result<detail::Joint<X>> try_cholesky(const X& a) {
    return a.try_cholesky();
}

template <class X, class B>
Result<detail::Joint<X, B>> try_solve(const X& a, const B& b) {
    return a.try_solve(b);
}

template <class X>
Result<detail::Joint<X>> try_inv(const X& a) {
    return a.try_inv();
}

} // namespace nabla
