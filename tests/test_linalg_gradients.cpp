// Derivatives of the linear algebra at the matrices where formulas break down.
#include "support.hpp"

using namespace support;

namespace {

/// Of full rank, with singular values far from each other and from zero.
Tensor separated(const Shape& shape) {
    const auto spikes = [](const Dims& at) { return at[-1] == at[-2] ? 1.5 + static_cast<double>(at[-1]) : 0; };
    return Inputs().reals(shape, -0.4, 0.4) + tabulate(shape, spikes);
}

Var symmetric(const Var& x) { return (x + x.transpose()) * 0.5; }

/// A dense orthogonal matrix: a Householder reflection.
Tensor reflection(Int n) {
    const Tensor w = Inputs().reals({n, 1}, 0.5, 2);
    return Tensor::eye(n, F64) - w.matmul(w.transpose()) * 2 / w.square().sum();
}

/// diag(values) in a basis where rounding keeps repeated values slightly apart.
Tensor rotated(const std::vector<double>& values) {
    const Tensor q = reflection(static_cast<Int>(values.size()));
    return q.matmul(diagonal_matrix(values)).matmul(q);
}

Var projector(const Var& columns) { return columns.matmul(columns.transpose()); }

Var joined(std::initializer_list<Var> parts) {
    List<Var> flat;
    for (const Var& part : parts) flat.push_back(part.flatten());
    return concat(flat);
}

Var all_of(const Lu<Var>& f) { return joined({f.l, f.u}); }
Var all_of(const Qr<Var>& f) { return joined({f.q.square(), f.r.square()}); }
Var all_of(const Eigh<Var>& f) { return joined({f.values, f.vectors.square()}); }
Var all_of(const Svd<Var>& f) { return joined({f.u.square(), f.s, f.v.square()}); }
Var product_of(const Svd<Var>& f) { return (f.u * f.s.unsqueeze(-2)).matmul(f.v.transpose()); }
Var product_of(const Eigh<Var>& f) { return (f.vectors * f.values.unsqueeze(-2)).matmul(f.vectors.transpose()); }
Var polar_factor(const Svd<Var>& f) { return f.u.matmul(f.v.transpose()); }

/// The gradient of a weighted sum of `y`, so that checking its derivatives checks the second and third of `y`.
Var slope(const Var& y, const Var& x) { return grad((y * Inputs().reals(y.shape())).sum(), {x}, true)[0]; }

using Function = Var (*)(const Var&);

bool first_derivative_holds(Function function, const Tensor& x) {
    return gradcheck(function, List<Var>{x}, {1e-6, 1e-7, 1e-7});
}

Tensor weighted_gradient(Function function, const Tensor& x) {
    const Var leaf = Var::leaf(x);
    const Var y = function(leaf);
    y.backward(Inputs().reals(y.shape()));
    return leaf.grad();
}

} // namespace

TEST_CASE("linalg gradients: those of cholesky and eigh are symmetric") {
    const Tensor a = tensor({{4, 99}, {2, 5}}, F64);
    // L = [[2, 0], [1, 2]], and L(1, 0) = A(1, 0) / sqrt(A(0, 0)).
    CHECK_CLOSE(gradient_at(a, [](const Var& x) { return x.cholesky()[1][0]; }), tensor({{-0.125, 0.25}, {0.25, 0}}),
                1e-15);
    const Tensor of_top = gradient_at(tensor({{2, 99}, {1, 2}}, F64), [](const Var& x) { return x.eigvalsh()[1]; });
    CHECK_CLOSE(of_top, Tensor::full({2, 2}, 0.5), 1e-15);
}

TEST_CASE("linalg gradients: det at and near singular matrices") {
    const auto determinant = [](const Var& x) { return x.det(); };
    CHECK_CLOSE(gradient_at(tensor({{1, 2}, {2, 4}}), determinant), tensor({{4, -2}, {-2, 1}}), 1e-6);
    const Tensor counting = Tensor::arange(1, 10, F64).reshape(3, 3);
    CHECK_CLOSE(gradient_at(counting, determinant), tensor({{-3, 6, -3}, {6, -12, 6}, {-3, 6, -3}}), 1e-13);
    CHECK_SAME(gradient_at(Tensor::zeros({1, 1}), determinant), tensor({{1}}));

    const Tensor mixed = stack({separated({3, 3}), counting});
    for (const Tensor& a :
         {counting, counting.flip(0), counting + 1e-9 * separated({3, 3}), mixed, Tensor::ones({3, 3}, F64),
          Tensor::zeros({1, 1}, F64), Tensor::zeros({2, 2}, F64), Tensor::zeros({3, 3}, F64), rotated({2, -1, 0, 0})}) {
        INFO(a);
        CHECK_DERIVATIVES(det(x), a);
        CHECK_DERIVATIVES(slope(det(x), x), a);
    }

    // The cofactors of a graded tridiagonal matrix, each to its own precision.
    const Tensor banded = separated({8, 8}).triu(-1).tril(1);
    const Tensor grades = tensor({20, -35, 5, 40, -10, -45, 30, -5}, F64).exp();
    CHECK_CLOSE(gradient_at(banded, [&](const Var& x) { return det(x * grades * grades.unsqueeze(1)); }),
                banded.inv().transpose() * banded.det(), 1e-11);

    // The determinant leaves the range of a double, and the cofactors do not.
    for (const double size : {1e-200, 1e200})
        CHECK_CLOSE(gradient_at(diagonal_matrix({size, 2 * size}), determinant) / size, diagonal_matrix({2, 1}), 1e-14);
    CHECK_ERROR(LinalgError, gradient_at(Tensor::ones({2, 2}), [](const Var& x) { return x.slogdet().logabsdet; }),
                "slogdet has no gradient");
}

TEST_CASE("linalg gradients: det and slogdet of badly scaled matrices") {
    // Scaling rows and columns multiplies det by a constant, here 1, so the derivatives must stay what they were.
    const Tensor rows = Tensor::from(std::vector{0x1p-480, 0x1p30, 0x1p450}, {3, 1});
    const Tensor columns = Tensor::from(std::vector{0x1p40, 0x1p-90, 0x1p50}, {1, 3});
    const Tensor counting = Tensor::arange(1, 10, F64).reshape(3, 3);
    const Tensor dense = separated({3, 3});
    for (const Tensor& scale : {rows, rows.transpose(), columns.transpose(), rows * columns}) {
        INFO(scale);
        for (const Tensor& a : {dense, dense.tril(), dense.triu(), dense.triu(-1).tril(1), counting}) {
            INFO(a);
            CHECK_CLOSE(gradient_at(a, [&](const Var& x) { return det(x * scale); }),
                        gradient_at(a, [](const Var& x) { return det(x); }), 1e-13);
        }
        CHECK_CLOSE(gradient_at(dense, [&](const Var& x) { return (x * scale).slogdet().logabsdet; }),
                    dense.inv().transpose(), 1e-13);
    }
    // Unbalanced, elimination would divide one row by another that is more than the whole range away.
    CHECK_CLOSE(gradient_at(dense, [&](const Var& x) { return det(x * rows.square()); }),
                dense.inv().transpose() * dense.det(), 1e-13);
}

TEST_CASE("linalg gradients: repeated eigenvalues") {
    for (const Tensor& a : {diagonal_matrix({1, 1, 2}), rotated({1, 1, 2}), rotated({0, 0, 2})}) {
        INFO(a);
        CHECK(first_derivative_holds([](const Var& x) { return symmetric(x).eigh().vectors.narrow(1, 2, 1).square(); },
                                     a));
        CHECK(first_derivative_holds(
            [](const Var& x) { return projector(symmetric(x).eigh().vectors.narrow(1, 0, 2)); }, a));
        CHECK(first_derivative_holds([](const Var& x) { return symmetric(x).eigvalsh().exp().sum(); }, a));
        CHECK(first_derivative_holds(
            [](const Var& x) {
                const auto [values, vectors] = symmetric(x).eigh();
                return vectors.narrow(1, 2, 1).square() * values.sum();
            },
            a));
        CHECK_DERIVATIVES(symmetric(x).eigvalsh()[2], a);
    }
}

TEST_CASE("linalg gradients: repeated and zero singular values") {
    const Tensor tall = diagonal_matrix({3, 0, 0}).pad(0, 0, 2);
    for (const Tensor& a : {diagonal_matrix({3, 1, 1}), rotated({3, 1, 1}), tall, tall.transpose(),
                            reflection(5).matmul(tall).matmul(reflection(3)), Tensor::ones({2, 4}, F64)}) {
        INFO(a);
        CHECK(first_derivative_holds(
            [](const Var& x) {
                const auto [u, s, v] = x.svd();
                return u.narrow(1, 0, 1).matmul(v.narrow(1, 0, 1).transpose()) * s[0];
            },
            a));
        CHECK(first_derivative_holds([](const Var& x) { return x.svdvals().square().sum(); }, a));
    }
    for (const Tensor& a : {Tensor::eye(3, F64), reflection(3), reflection(4).narrow(1, 0, 2)}) {
        INFO(a);
        CHECK(first_derivative_holds([](const Var& x) { return polar_factor(x.svd()); }, a));
        CHECK(first_derivative_holds([](const Var& x) { return projector(x.svd().u); }, a));
        CHECK_DERIVATIVES(x.pinv(), a);
        CHECK_DERIVATIVES(x.lstsq(y), a, Inputs().reals({a.shape()[0]}));
    }
}

TEST_CASE("linalg gradients: small values of a graded matrix do not count as repeated") {
    // First-order perturbation theory: vector 0 moves along vector 1 by dA(1, 0) / (value 0 - value 1).
    const Tensor gradient = gradient_at(diagonal_matrix({1e-40, 2e-40, 1}), [](const Var& x) {
        const Var vectors = x.eigh().vectors;
        return vectors[1][0] * vectors[0][0];
    });
    CHECK_CLOSE(gradient * 2e-40, tensor({{0, -1, 0}, {-1, 0, 0}, {0, 0, 0}}), 1e-14);
}

TEST_CASE("linalg gradients: pinv and lstsq at constant rank") {
    Inputs inputs;
    for (const Shape& shape : {Shape(4, 3), Shape(3, 4)}) {
        const Tensor left = separated({shape[0], 2});
        const Tensor right = separated({2, shape[1]});
        CHECK_DERIVATIVES(x.matmul(y).pinv(), left, right);
        CHECK_DERIVATIVES(x.matmul(y).lstsq(z), left, right, inputs.reals({shape[0], 2}));
    }
}

TEST_CASE("linalg gradients: an error names the operation whose gradient failed") {
    const Var a = Var::leaf(diagonal_matrix({1, 2}));
    const Var x = a.solve(tensor({1000, 1}, F64));
    CHECK_ERROR(LinalgError, x.exp().sum().backward(/*retain_graph=*/true), "backward through solve: ", "NaN or Inf");
    CHECK_ERROR(LinalgError, grad(x.exp().sum(), {a}), "grad through solve: ");
}

TEST_CASE("linalg gradients: where there is none, backward says so") {
    const Tensor repeated = stack({diagonal_matrix({1, 2, 3}), diagonal_matrix({1, 1, 2})});
    CHECK_ERROR(LinalgError, weighted_gradient([](const Var& x) { return x.eigh().vectors; }, repeated),
                "matrix (1) of the batch", "repeated eigenvalue");
    CHECK_ERROR(LinalgError, weighted_gradient([](const Var& x) { return x.svd().u; }, repeated), "matrix (1)",
                "singular value");
    // These have a gradient, but the factors' upstream gradients do not determine it.
    for (const Tensor& a : {diagonal_matrix({1, 1, 2}), rotated({1, 1, 2}), diagonal_matrix({0, 0, 2})}) {
        INFO(a);
        CHECK_ERROR(LinalgError, weighted_gradient([](const Var& x) { return product_of(x.eigh()); }, a), "repeated");
        CHECK_ERROR(LinalgError, weighted_gradient([](const Var& x) { return product_of(x.svd()); }, a), "repeated");
        CHECK_ERROR(LinalgError,
                    weighted_gradient([](const Var& x) { return slope(x.eigvalsh().square().sum(), x); }, a),
                    "repeated");
    }
    CHECK_ERROR(LinalgError, weighted_gradient([](const Var& x) { return x.qr(QrMode::Full).q; }, separated({3, 2})),
                "QrMode::Full");
    CHECK_ERROR(LinalgError, weighted_gradient([](const Var& x) { return x.qr().q; }, Tensor::zeros({3, 2})),
                "qr has no gradient");
    CHECK_ERROR(LinalgError, weighted_gradient([](const Var& x) { return x.lu().l; }, Tensor::ones({3, 3})),
                "lu has no gradient");
    CHECK_DERIVATIVES(all_of(x.lu()), tensor({{1, 2}, {2, 4}}, F64)); // nothing is divided by the last pivot
}

TEST_CASE("linalg gradients: a graph lives in an Arena, and dies with its last handle") {
    const Tensor a = separated({2, 3, 3});
    const auto second_derivative = [](const Tensor& value) {
        const Var x = Var::leaf(value.clone());
        const Var y = joined({all_of(x.lu()), all_of(x.qr()), all_of(x.svd()), all_of(symmetric(x).eigh()), x.pinv(),
                              x.lstsq(x.transpose()), symmetric(x).cholesky(), x.inv(), det(x), det(x.tril(-1))});
        return grad(grad(y.square().sum(), {x}, true)[0].sum(), {x})[0].value();
    };
    const Tensor expected = second_derivative(a);
    std::vector<char> buffer(4 << 20);
    Arena arena(buffer.data(), buffer.size());
    {
        const Arena::Use use(arena);
        CHECK_SAME(second_derivative(a), expected);
    }
    CHECK(arena.used() == 0);
}

TEST_CASE("linalg gradients: jvp refuses the repeated values that jacobian refuses") {
    const Function of_eigh = [](const Var& x) { return product_of(x.eigh()).softmax(); };
    const Function of_svd = [](const Var& x) { return product_of(x.svd()).softmax(); };
    const Function of_vectors = [](const Var& x) { return x.eigh().vectors.softmax(0); };
    const Tensor identity = Tensor::eye(2, F64), swap = identity.flip(0);
    for (const Function function : {of_eigh, of_svd, of_vectors}) {
        CHECK_ERROR(LinalgError, jacobian(function, identity), "repeated");
        CHECK_ERROR(LinalgError, jvp(function, identity, swap), "repeated");
    }
    CHECK_ERROR(LinalgError, jvp(of_eigh, identity * 0, swap), "repeated");
    CHECK_ERROR(LinalgError, gradient_at(identity * 0, [](const Var& x) { return product_of(x.eigh()); }), "repeated");
    const Tensor apart = diagonal_matrix({1, 2});
    CHECK_CLOSE(jvp(of_eigh, apart, swap).product, jvp([](const Var& x) { return x.softmax(); }, apart, swap).product,
                1e-14);
    const Tensor turn = tensor({{0, 1}, {-1, 0}}, F64);
    CHECK_CLOSE(jvp([](const Var& x) { return polar_factor(x.svd()); }, identity, turn).product, turn, 1e-14);
}

TEST_CASE("linalg gradients: a recorded second derivative of det needs no determinant that is in range") {
    // By A(0, 0) and then by the others, it is the cofactor matrix of the lower right block.
    for (const double size : {1e150, 1e-150})
        for (const bool create_graph : {false, true}) {
            const Var x = Var::leaf(Tensor::arange(1, 10, F64).reshape(3, 3) * size);
            CHECK_CLOSE(grad(grad(det(x), {x}, true)[0][0][0], {x}, create_graph)[0] / size,
                        tensor({{0, 0, 0}, {0, 9, -8}, {0, -6, 5}}), 1e-13);
        }
}

TEST_CASE("linalg gradients: the fourth and fifth derivatives of det") {
    for (const Tensor& a : {separated({5, 5}), rotated({2, -1, 1.5, 0, 0})}) {
        INFO(a);
        CHECK(
            first_derivative_holds([](const Var& x) { return slope(slope((slope(det(x), x) / 100).sin(), x), x); }, a));
        // On a diagonal, det is the product of the entries, so its derivative by all five is 1.
        const Var x = Var::leaf(a);
        Var derivative = det(x);
        for (Int i = 0; i < 5; ++i) derivative = grad(derivative, {x}, true)[0][i][i];
        CHECK_CLOSE(derivative, tensor(1.0), 1e-12);
    }
}

TEST_CASE("linalg gradients: a factorization is one node, from which each factor is selected") {
    const Var x = Var::leaf(diagonal_matrix({3, 2})).named("x");
    const auto [u, s, v] = x.svd();
    CHECK(s.grad_fn().name() == "svd");
    CHECK(s.grad_fn().parents()[0] == v.grad_fn().parents()[0]);
    CHECK(s.grad_fn().parents()[0].parents()[0] == x.grad_fn());
    CHECK_ERROR(Error, s.set_grad_fn([](const Var& g, const List<Var>&, const Var&) { return g; }), "share one rule");

    const Var loss = (s * tensor({1, 10}, F64)).sum() + v.square().sum();
    loss.backward();
    CHECK_CLOSE(x.grad(), diagonal_matrix({1, 10}), 1e-15);
    CHECK_SAME(s.grad(), tensor({1, 10}));
    CHECK_SAME(v.grad(), v.value() * 2);
    CHECK_FALSE(u.has_grad());
    const std::string drawing = to_dot(loss);
    for (const char* const box : {"\"v2 = svd(x)\"", "v3 = v2[1]\\nshape (2)\\nvalue [3, 2]\\ngrad [1, 10]", "= v2[2]"})
        CHECK_MESSAGE(drawing.find(box) != std::string::npos, drawing);
    CHECK(drawing.find("v2[0]") == std::string::npos);
    CHECK_ERROR(Error, u.sum().backward(), "freed the values that svd saved");
}

TEST_CASE("linalg gradients: a factor outlives its siblings, but not its AutoDiff scope") {
    const Tensor a = separated({3, 3});
    const Var x = Var::leaf(a);
    const Var r = x.qr().r;
    Var vectors;
    {
        const AutoDiff scope;
        vectors = symmetric(x).eigh().vectors;
        CHECK_CLOSE(grad(grad(r.square().sum(), {x}, true)[0].sum(), {x})[0], Tensor::full({3, 3}, 2), 1e-13);
    }
    CHECK_SAME(vectors, symmetric(a).eigh().vectors);
    CHECK_ERROR(Error, vectors.sum().backward(), "AutoDiff scope");
    CHECK(to_dot(vectors).find("eigh(freed)") != std::string::npos);
    r.square().sum().backward(); // Q keeps lengths, so this is the sum of the squares of A
    CHECK_CLOSE(x.grad(), a * 2, 1e-14);
}

TEST_CASE("linalg gradients: checkpoints around factorizations, and between them and their factors") {
    const Tensor a = separated({3, 3});
    CHECK_DERIVATIVES(checkpoint([](const Var& m) { return all_of(m.svd()); }, x), a);
    CHECK_DERIVATIVES(checkpoint([](const Var& m) { return m.lu().u; }, x), a);
    CHECK_DERIVATIVES(checkpoint([f = x.qr()] { return all_of(f); }), a);
    // The rule of the factorization runs inside the checkpoint, and selects the factors anew.
    const Function gradient_inside = [](const Var& x) {
        const Var loss = all_of(x.svd()).sin().sum();
        return checkpoint([x, loss] { return grad(loss, {x}, true)[0]; });
    };
    CHECK(first_derivative_holds(gradient_inside, a));

    const Var x = Var::leaf(a);
    bool takes_u = true;
    const Var factor = checkpoint([&](const Var& m) { return takes_u ? m.svd().u : m.svd().v; }, x);
    takes_u = false;
    CHECK_ERROR(Error, factor.sum().backward(), "did not repeat");
}
