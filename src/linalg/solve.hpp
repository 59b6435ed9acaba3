// Square systems, general and triangular, and the inverse.
#pragma once

#include "../factor/solve.hpp"
#include "../factor/triangular.hpp"
#include "matrices.hpp"

namespace nabla::detail {

/// How the right side `b` of A x = b is read, and what shape x has. A is (m, n).
struct System {
    bool is_vector = false; ///< `b` has no axis of columns
    bool is_paired = false; ///< A and `b` have the same batch axes
    Dims batch;             ///< what they broadcast to, if not

    /// PyTorch's rule for `solve` and `lstsq`: a vector, or one vector for each matrix.
    static bool holds_vectors(const Shape& a, const Shape& b) {
        return b.rank() == 1 || (b.rank() == a.rank() - 1 && std::equal(b.begin(), b.end(), a.begin()));
    }

    bool check(const Shape& a, const Shape& b, Failure* kept) {
        const int own_axes = is_vector ? 1 : 2;
        if (b.rank() < own_axes || b.end()[-own_axes] != a.end()[-2])
            return report(
                Failure::of<ShapeError>("the right side must be a vector or matrix with ", a.end()[-2], " rows"), kept);
        is_paired = std::equal(a.begin(), a.end() - 2, b.begin(), b.end() - own_axes);
        if (is_paired || broadcast_extents(batch_shape(a), is_vector ? b.without(-1) : batch_shape(b), batch))
            return true;
        return report(Failure::of<ShapeError>("the batch axes, all but the last two, do not broadcast"), kept);
    }
};

/// Solves for one right side, or one matrix of them, for each matrix.
template <class Kernel>
Tensor solve_paired(const Kernel& kernel, const Matrices<>& a, const Tensor& b, Index columns, Failure* kept) {
    const Matrices<> sides(b, a.dtype());
    Tensor x = uninitialized(shape_of(b), a.dtype());
    if (sides.empty()) return x;
    const Outcome outcome = a.run([&](MatrixBatch batch, const auto* entries) {
        using T = Plain<decltype(*entries)>;
        return kernel(batch, entries, sides.data<T>(), elements<T>(x), columns);
    });
    if (!outcome.failed()) return x;
    report(failure_of(outcome, a.shape(), true), kept);
    return {};
}

/// A matrix that several right sides share is factored once: the batch axes along which it repeats are moved behind
/// the rows of `b`, where they count as further columns.
template <class Kernel>
Tensor solve_broadcast(const Kernel& kernel, const Matrices<>& a, const Tensor& b, const System& system,
                       Failure* kept) {
    const int rank = system.batch.rank();
    const Shape extents = a.shape().padded(rank + 2);
    Dims shape = system.batch;
    shape.push_back(a.rows());
    if (!system.is_vector) shape.push_back(shape_of(b)[-1]);

    Axes order;
    for (int axis = 0; axis <= rank; ++axis)
        if (extents[axis] == shape[axis]) order.push_back(axis);
    const int first_column_axis = order.rank();
    for (int axis = 0; axis < shape.rank(); ++axis)
        if (axis > rank || extents[axis] != shape[axis]) order.push_back(axis);

    const Tensor sides = permuted(b.broadcast_to(shape), order);
    const Tensor x = solve_paired(kernel, a, sides, extent_of(shape_of(sides), first_column_axis, shape.rank()), kept);
    return x.defined() ? dense(permuted(x, inverse_order(order)), a.dtype()) : x;
}

template <class Kernel>
Tensor solution(const Kernel& kernel, const Tensor& a, const Tensor& b, bool is_vector, Failure* kept) {
    System system;
    system.is_vector = is_vector;
    if (!check_square(shape_of(a), kept) || !system.check(shape_of(a), shape_of(b), kept)) return {};
    const Matrices<> matrices(a, float_type(promote(body(a).dtype, body(b).dtype)));
    if (!system.is_paired) return solve_broadcast(kernel, matrices, b, system, kept);
    return solve_paired(kernel, matrices, b, is_vector ? 1 : shape_of(b).end()[-1], kept);
}

// Rules work on matrices, so they give a vector its axis of columns, and take it away again.

template <class X>
X as_columns(const X& x, bool is_vector) {
    return is_vector ? x.unsqueeze(-1) : x;
}

template <class X>
X from_columns(const X& x, bool is_vector) {
    return is_vector ? x.squeeze(-1) : x;
}

/// x y^T, as a gradient for matrices of this shape. For a single matrix the product itself sums over the batch.
template <class X>
X outer_products(const X& x, const X& y, const Shape& shape) {
    if (shape.rank() > 2 || x.rank() == 2) return x.matmul(y.transpose());
    return x.transpose().flatten(0, -2).transpose().matmul(y.transpose().flatten(0, -2));
}

/// For x = A^-1 b, the gradient of b is A^-T upstream, and that of A is minus this times x^T (Giles, "An extended
/// collection of matrix derivative results for forward and reverse mode algorithmic differentiation", 2008).
template <class A, class B>
Joint<A, B> solved(const A& a, const B& b, bool is_vector, Failure* kept = nullptr) {
    const auto kernel = [](auto... arguments) { return solve_batch(arguments...); };
    Tensor x = solution(kernel, value_of(a), value_of(b), is_vector, kept);
    if (!x.defined()) return {};
    const auto rule = [is_vector](auto& step) {
        const auto of_b = solved(step.input(0).transpose(), as_columns(step.upstream, is_vector), false);
        if (step.needs(0))
            step.give(0, outer_products(-of_b, as_columns(step.output(), is_vector), step.input_shape(0)));
        if (step.needs(1)) step.give(1, from_columns(of_b, is_vector));
    };
    return record("solve", Keep::Both, std::move(x), rule, a, b);
}

/// The gradients are those of `solved`, but for the triangle that is not read.
template <class A, class B>
Joint<A, B> substituted(const A& a, const B& b, bool lower, bool is_vector, Failure* kept = nullptr) {
    const auto kernel = [lower](MatrixBatch batch, const auto* entries, auto... rest) {
        return solve_triangular_batch(batch, entries, lower, rest...);
    };
    Tensor x = solution(kernel, value_of(a), value_of(b), is_vector, kept);
    if (!x.defined()) return {};
    const auto rule = [lower, is_vector](auto& step) {
        const auto of_b = substituted(step.input(0).transpose(), as_columns(step.upstream, is_vector), !lower, false);
        if (step.needs(0)) {
            const auto of_a = outer_products(-of_b, as_columns(step.output(), is_vector), step.input_shape(0));
            step.give(0, lower ? of_a.tril() : of_a.triu());
        }
        if (step.needs(1)) step.give(1, from_columns(of_b, is_vector));
    };
    return record("solve_triangular", Keep::Both, std::move(x), rule, a, b);
}

/// b U^-T, for an upper triangular U.
template <class X>
X over_transposed(const X& b, const X& u) {
    return u.solve_triangular(b.transpose(), Triangle::Upper).transpose();
}

/// d(A^-1) = -A^-1 dA A^-1 (Giles, 2008).
template <class X>
X inverse(const X& a, Failure* kept = nullptr) {
    if (!check_square(shape_of(a), kept)) return {};
    const Matrices<> matrices(value_of(a));
    const Tensor identity = identities(matrices.shape(), matrices.dtype());
    Tensor result = uninitialized(matrices.shape(), matrices.dtype());
    const auto kernel = [&](MatrixBatch batch, const auto* entries) {
        return solve_batch(batch, entries, elements_like(entries, identity), elements_like(entries, result),
                           batch.rows);
    };
    if (!matrices.factor(kernel, kept)) return {};
    const auto rule = [](auto& step) {
        const auto transposed = step.output().transpose();
        step.give(0, -transposed.matmul(step.upstream).matmul(transposed));
    };
    return record("inv", Keep::Output, std::move(result), rule, a);
}

template <class Self>
template <class B>
Joint<Self, B> LinearAlgebra<Self>::solve(const B& b) const {
    const Call call("solve", self(), b);
    NABLA_THROUGH_CPU((self(), b), [](const Self& a, const B& c) { return a.solve(c); });
    return solved(self(), b, System::holds_vectors(shape_of(self()), shape_of(b)));
}

template <class Self>
template <class B>
Result<Joint<Self, B>> LinearAlgebra<Self>::try_solve(const B& b) const {
    const Call call("solve", self(), b);
    NABLA_THROUGH_CPU((self(), b), [](const Self& a, const B& c) { return a.try_solve(c); });
    const bool is_vector = System::holds_vectors(shape_of(self()), shape_of(b));
    return result_of([&](Failure* kept) { return solved(self(), b, is_vector, kept); });
}

template <class Self>
template <class B>
Joint<Self, B> LinearAlgebra<Self>::solve_triangular(const B& b, Triangle triangle) const {
    const Call call("solve_triangular", self(), b, triangle);
    NABLA_THROUGH_CPU((self(), b), [&](const Self& a, const B& c) { return a.solve_triangular(c, triangle); });
    return substituted(self(), b, triangle == Triangle::Lower, shape_of(b).rank() == 1);
}

template <class Self>
Self LinearAlgebra<Self>::inv() const {
    const Call call("inv", self());
    NABLA_THROUGH_CPU((self()), [](const Self& a) { return a.inv(); });
    return inverse(self());
}

template <class Self>
Result<Self> LinearAlgebra<Self>::try_inv() const {
    const Call call("inv", self());
    NABLA_THROUGH_CPU((self()), [](const Self& a) { return a.try_inv(); });
    return result_of([&](Failure* kept) { return inverse(self(), kept); });
}

} // namespace nabla::detail
