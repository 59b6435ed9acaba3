// Square systems, general and triangular, and the inverse.
#pragma once

#include "../factor/solve.hpp"
#include "../factor/triangular.hpp"
#include "matrices.hpp"

namespace nabla::detail {

/// The shapes of a system A x = b, where A is (m, n).
struct System {
    const Shape& a;
    const Shape& b;
    bool is_vector; ///< `b` and x have no axis of columns

    /// PyTorch's rule for `solve` and `lstsq`: `b` is a vector, or one vector for each matrix, if its shape allows.
    static System of(const Shape& a, const Shape& b) {
        return {a, b, b.rank() == 1 || (b.rank() == a.rank() - 1 && std::equal(b.begin(), b.end(), a.begin()))};
    }

    /// How many of the axes of `b` are not batch axes.
    int own_axes() const { return is_vector ? 1 : 2; }

    /// Whether A and `b` have the same batch axes, so that nothing is broadcast.
    bool is_paired() const { return std::equal(a.begin(), a.end() - 2, b.begin(), b.end() - own_axes()); }

    bool check() const {
        if (b.rank() < own_axes() || b.end()[-own_axes()] != a.end()[-2])
            return report<ShapeError>("the right side must be a vector or matrix with ", a.end()[-2], " rows");
        if (is_paired()) return true;
        Dims batch;
        return broadcast_batch(batch) || report<ShapeError>("the batch axes, all but the last two, do not broadcast");
    }

    /// The shape of x, for a system that has been checked.
    NABLA_NOINLINE Shape solution() const {
        Dims extents;
        broadcast_batch(extents);
        extents.push_back(a.end()[-1]);
        if (!is_vector) extents.push_back(b.end()[-1]);
        return extents;
    }

    NABLA_NOINLINE bool broadcast_batch(Dims& batch) const {
        return broadcast_extents(batch_shape(a), is_vector ? b.without(-1) : batch_shape(b), batch);
    }
};

/// Checks a square system, and describes its solution.
inline Spec square_solution(const System& system, const Tensor& a, const Tensor& b) {
    check_square(system.a);
    system.check();
    const DType dtype = float_type(promote(body(a).dtype, body(b).dtype));
    if (system.is_paired()) return {system.b, dtype};
    return {system.solution(), dtype};
}

/// Solves for so many right sides for each matrix, with `kernel(batch, a, b, x, columns)`. `x` is contiguous.
template <class Kernel>
NABLA_NOINLINE void solve_paired(const Kernel& kernel, const Tensor& a, const Tensor& b, const Tensor& x,
                                 Index columns) {
    if (shape_of(x).numel() == 0) return;
    const Matrices<> sides(b, body(x).dtype);
    const auto with_sides = [&](MatrixBatch batch, const auto* entries, auto* solution) {
        return kernel(batch, entries, sides.data<Plain<decltype(*entries)>>(), solution, columns);
    };
    const Outcome outcome = Matrices<>(a, body(x).dtype).run(with_sides, x);
    if (outcome.failed()) report_fault(outcome, shape_of(a), x, true);
}

/// The same for any system. A matrix that several right sides share is factored once: the batch axes along which it
/// repeats are moved behind the rows of `b`, where they count as further columns.
template <class Kernel>
void solve_system(const Kernel& kernel, const System& system, const Tensor& a, const Tensor& b, const Tensor& x) {
    if (system.is_paired()) return solve_paired(kernel, a, b, x, system.is_vector ? 1 : system.b.end()[-1]);
    const Shape& shape = shape_of(x);
    const int row_axis = shape.rank() - system.own_axes();
    const Shape extents = system.a.padded(row_axis + 2);
    Axes order;
    for (int axis = 0; axis <= row_axis; ++axis)
        if (extents[axis] == shape[axis]) order.push_back(axis);
    const int first_column_axis = order.rank();
    for (int axis = 0; axis < shape.rank(); ++axis)
        if (axis > row_axis || extents[axis] != shape[axis]) order.push_back(axis);

    const Tensor target = permuted(x, order);
    const Tensor solution = body(target).contiguous ? target : uninitialized(shape_of(target), body(x).dtype);
    solve_paired(kernel, a, permuted(b.broadcast_to(shape), order), solution,
                 extent_of(shape_of(target), first_column_axis, shape.rank()));
    if (!body(target).contiguous) overwrite(target, solution);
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
NABLA_LAZY Var outer_products(const Var& x, const Var& y, const Shape& shape) {
    if (shape.rank() > 2 || x.rank() == 2) return x.matmul(y.transpose());
    return x.transpose().flatten(0, -2).transpose().matmul(y.transpose().flatten(0, -2));
}

/// b U^-T, for an upper triangular U.
NABLA_LAZY Var over_transposed(const Var& b, const Var& u) {
    return u.solve_triangular(b.transpose(), Triangle::Upper).transpose();
}

struct Solve : Nonlinear<2, Keep::Both> {
    static constexpr const char* name = "solve";
    static constexpr bool checks_values = true;

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a, const Tensor& b) {
        return square_solution(System::of(shape_of(a), shape_of(b)), a, b);
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& b, const Tensor& x) {
        const auto kernel = [](auto... arguments) { return solve_batch(arguments...); };
        solve_system(kernel, System::of(shape_of(a), shape_of(b)), a, b, x);
    }

    /// For x = A^-1 b, the gradient of b is A^-T upstream, and that of A is minus this times x^T (Giles, "An extended
    /// collection of matrix derivative results for forward and reverse mode algorithmic differentiation", 2008).
    NABLA_LAZY static void gradient(Attributes, Step& step) {
        const Var a = step.input(0);
        const bool is_vector = System::of(shape_of(a), shape_of(step.input(1))).is_vector;
        const Var of_b = a.transpose().solve(as_columns(step.upstream, is_vector));
        if (step.needs(0)) step.give(0, outer_products(-of_b, as_columns(step.output(), is_vector), shape_of(a)));
        if (step.needs(1)) step.give(1, from_columns(of_b, is_vector));
    }
};
NABLA_PRIMITIVE(Solve);

struct SolveTriangular : Nonlinear<2, Keep::Both> {
    static constexpr const char* name = "solve_triangular";
    static constexpr bool checks_values = true;
    struct Attributes {
        Attribute<Triangle> triangle;
        Attribute<bool> is_vector;
    };

    NABLA_LAZY static Spec infer(Attributes given, const Tensor& a, const Tensor& b) {
        return square_solution({shape_of(a), shape_of(b), given.is_vector}, a, b);
    }

    NABLA_LAZY static void eval(Attributes given, const Tensor& a, const Tensor& b, const Tensor& x) {
        const auto kernel = [&](MatrixBatch batch, const auto* entries, auto... rest) {
            return solve_triangular_batch(batch, entries, given.triangle == Triangle::Lower, rest...);
        };
        solve_system(kernel, {shape_of(a), shape_of(b), given.is_vector}, a, b, x);
    }

    /// The gradients are those of Solve, with zeros in the triangle that is not read.
    NABLA_LAZY static void gradient(Attributes given, Step& step) {
        const bool is_lower = given.triangle == Triangle::Lower;
        const Var a = step.input(0);
        const Var of_b = a.transpose().solve_triangular(as_columns(step.upstream, given.is_vector),
                                                        is_lower ? Triangle::Upper : Triangle::Lower);
        if (step.needs(0)) {
            const Var of_a = outer_products(-of_b, as_columns(step.output(), given.is_vector), shape_of(a));
            step.give(0, is_lower ? of_a.tril() : of_a.triu());
        }
        if (step.needs(1)) step.give(1, from_columns(of_b, given.is_vector));
    }
};
NABLA_PRIMITIVE(SolveTriangular);

struct Inverse : Nonlinear<1, Keep::Output> {
    static constexpr const char* name = "inv";
    static constexpr bool checks_values = true;

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a) {
        check_square(shape_of(a));
        return matrix_for_each(a);
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& y) {
        const Tensor identities = uninitialized(shape_of(y), body(y).dtype);
        fill_with_identities(identities);
        const auto kernel = [](MatrixBatch batch, const auto* entries, auto* x, const auto* b) {
            return solve_batch(batch, entries, b, x, batch.rows);
        };
        Matrices<>(a).factor(kernel, y, identities);
    }

    /// d(A^-1) = -A^-1 dA A^-1 (Giles, 2008).
    NABLA_LAZY static Var gradient(Attributes, Step& step) {
        const Var transposed = step.output().transpose();
        return -transposed.matmul(step.upstream).matmul(transposed);
    }
};
NABLA_PRIMITIVE(Inverse);

template <class Self>
template <class B>
Joint<Self, B> LinearAlgebra<Self>::solve(const B& b) const {
    return apply<Solve>({}, self(), b);
}

template <class Self>
template <class B>
Result<Joint<Self, B>> LinearAlgebra<Self>::try_solve(const B& b) const {
    const Call call("solve", self(), b);
    Attempt attempt;
    const bool fits = check_square(shape_of(self())) && System::of(shape_of(self()), shape_of(b)).check();
    return attempt.result("try_solve", fits ? solve(b) : Joint<Self, B>());
}

template <class Self>
template <class B>
Joint<Self, B> LinearAlgebra<Self>::solve_triangular(const B& b, Triangle triangle) const {
    return apply<SolveTriangular>({triangle, b.defined() && shape_of(b).rank() == 1}, self(), b);
}

template <class Self>
Self LinearAlgebra<Self>::inv() const {
    return apply<Inverse>({}, self());
}

template <class Self>
Result<Self> LinearAlgebra<Self>::try_inv() const {
    const Call call("inv", self());
    Attempt attempt;
    return attempt.result("try_inv", check_square(shape_of(self())) ? inv() : Self());
}

} // namespace nabla::detail
