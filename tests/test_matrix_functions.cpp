// Functions of matrices and the polar decomposition where values are tied, close or extreme, and their errors. The
// table of operations has the rest.
#include "support.hpp"

#include <complex>

namespace matrix_functions {

using namespace support;
using Function = Var (*)(const Var&);

Var symmetric(const Var& x) { return (x + x.transpose()) * 0.5; }

/// A dense orthogonal matrix: a Householder reflection.
Tensor reflection(Int n) {
    const Tensor w = Inputs().reals({n, 1}, 0.5, 2);
    return Tensor::eye(n, F64) - w.matmul(w.transpose()) * 2 / w.square().sum();
}

Tensor rotated(const Tensor& a) { return reflection(a.shape()[0]).matmul(a).matmul(reflection(a.shape()[1])); }

Tensor gradient_for(Function function, const Tensor& x, const Tensor& upstream) {
    return vjp(function, x, upstream).product;
}

/// The gradient of a weighted sum of `y`, so that checking its derivatives checks the second and third of `y`.
Var slope(const Var& y, const Var& x) { return grad((y * Inputs().reals(y.shape())).sum(), {x}, true)[0]; }

template <class X>
X exponential(const X& w) {
    return w.exp();
}

TEST_CASE("matrix functions: gradients are the divided differences, at any gap") {
    struct Known {
        Function function;
        double (*difference)(double x, double gap); ///< in a form that does not cancel
    };
    const auto of_log = [](double x, double gap) { return gap == 0 ? 1 / x : std::log1p(gap / x) / gap; };
    const auto of_exp = [](double x, double gap) { return std::exp(x) * (gap == 0 ? 1 : std::expm1(gap) / gap); };
    const Known knowns[] = {
        {[](const Var& a) { return a.matrix_sqrt(); },
         [](double x, double gap) { return 1 / (std::sqrt(x) + std::sqrt(x + gap)); }},
        {[](const Var& a) { return a.matrix_rsqrt(); },
         [](double x, double gap) { return -1 / (x * std::sqrt(x + gap) + (x + gap) * std::sqrt(x)); }},
        {[](const Var& a) { return a.matrix_log(); }, of_log},
        {[](const Var& a) { return symmetric(a).matrix_exp(); }, of_exp},
        {[](const Var& a) { return a.matrix_function(exponential<Var>); }, of_exp},
        {[](const Var& a) { return a.matrix_function([](const Var& w) { return w.log(); }); }, of_log},
        // This f loses digits inside, and is 0 at the tie.
        {[](const Var& a) { return (a - Tensor::eye(4)).matrix_function([](const Var& w) { return (1 + w).log(); }); },
         of_log},
    };
    const Tensor upstream = symmetric(Inputs().reals({4, 4})).value();
    for (const Known& known : knowns) {
        for (const double gap : {0.0, 1e-15, 1e-12, 1e-10, 1e-8, 1e-6, 1e-4, 1e-3, 3e-3, 1e-2, 0.3}) {
            INFO(text("function ", &known - knowns, ", gap ", gap));
            const std::vector<double> values{1, 1 + gap, 1 + 2 * gap, 2.5};
            const Tensor differences = tabulate({4, 4}, [&](const Dims& at) {
                const double x = values[static_cast<std::size_t>(at[0])];
                return known.difference(x, values[static_cast<std::size_t>(at[1])] - x);
            });
            const Tensor a = rotated(diagonal_matrix(values)), expected = rotated(rotated(upstream) * differences);
            CHECK_CLOSE(gradient_for(known.function, a, upstream), expected, 2e-12);
            CHECK_CLOSE(gradient_for(known.function, a.f32(), upstream.f32()), expected, 3e-6);
        }
    }
}

TEST_CASE("matrix functions: what counts as close follows the function") {
    const Tensor swap = tensor({{0, 1}, {1, 0}}, F64);
    const Function log = [](const Var& a) { return a.matrix_function([](const Var& w) { return w.log(); }); };
    for (const double scale : {1e-100, 1e-12, 1e12})
        for (const double gap : {1e-9, 1e-3, 0.1, 1.0})
            CHECK_CLOSE(gradient_for(log, diagonal_matrix({1, 1 + gap}) * scale, swap) * scale,
                        swap * (std::log1p(gap) / gap), 2e-11);
    // Both ends are flat, and all of the rise is between them.
    for (const double width : {1e-6, 1e-30}) {
        const auto clamp = [&](const Var& w) { return w.clamp(0, width); };
        const auto step = [&](const Var& w) { return (w * (40 / width)).tanh() * width; };
        const Var a = Var::leaf(diagonal_matrix({-1, 3}) * width);
        CHECK_CLOSE(grad((a.matrix_function(clamp) * swap).sum(), {a})[0], swap * 0.25, 1e-15);
        CHECK_CLOSE(grad((a.matrix_function(step) * swap).sum(), {a})[0], swap * 0.5, 1e-15);
    }
    const Function matrix_log = [](const Var& a) { return a.matrix_log(); };
    CHECK_CLOSE(gradient_for(matrix_log, diagonal_matrix({1e-100, 1e100}), swap) * 1e100, swap * std::log(1e200),
                1e-14);
}

TEST_CASE("matrix functions: higher derivatives at ties") {
    for (const Tensor& a : {Tensor::eye(3, F64), rotated(diagonal_matrix({1, 1 + 1e-9, 2}))}) {
        CHECK_DERIVATIVES(slope(symmetric(x).matrix_sqrt(), x), a);
        CHECK_DERIVATIVES(slope(symmetric(x).matrix_rsqrt(), x), a);
        CHECK_DERIVATIVES(symmetric(x).matrix_log(), a);
        CHECK_DERIVATIVES(x.matrix_exp(), a);
        CHECK_DERIVATIVES(slope(x.polar().u, x), a);
        CHECK_DERIVATIVES(x.polar().p, a.pad(0, 0, 1));
        CHECK_DERIVATIVES(x.polar().u, a.pad(1, 0, 1));

        const Function of_exp = [](const Var& x) { return symmetric(x).matrix_function(exponential<Var>); };
        const Tensor direction = Inputs().reals({3, 3});
        CHECK_CLOSE(jvp(of_exp, a, direction).product,
                    jvp([](const Var& x) { return symmetric(x).matrix_exp(); }, a, direction).product, 1e-13);
        CHECK_ERROR(LinalgError, hessian([&](const Var& x) { return of_exp(x).sum(); }, a), "matrix_function",
                    "only its first derivative");
    }
    const Var x = Var::leaf(rotated(diagonal_matrix({1, 1.0001, 2})));
    const Var second = slope(slope(symmetric(x).matrix_function(exponential<Var>), x), x);
    CHECK_CLOSE(second, slope(slope(symmetric(x).matrix_exp(), x), x), 1e-10);
    CHECK_ERROR(LinalgError, slope(second, x), "close eigenvalues");
}

TEST_CASE("matrix functions: f may capture Vars, which need not outlive the call") {
    const Tensor a = rotated(diagonal_matrix({1, 1, 2})), weights = Inputs().reals({3, 3});
    const auto heat = [](const auto& matrix, const Var& time) {
        const Var rate = -time;
        return matrix_function(matrix, [&](const auto& w) { return (w * rate).exp(); });
    };
    const Var x = Var::leaf(a), t = Var::leaf(tensor(0.7, F64));
    const List<Var> expected = grad(((-t * symmetric(x)).matrix_exp() * weights).sum(), {x, t});
    (heat(x, t) * weights).sum().backward();
    CHECK_CLOSE(x.grad(), expected[0], 1e-14);
    CHECK_CLOSE(t.grad(), expected[1], 1e-14);
    CHECK_CLOSE(grad((heat(a, t) * weights).sum(), {t})[0], expected[1], 1e-14);
    CHECK_CLOSE(a.matrix_function([](const Tensor& w) { return w.gt(1.5); }), rotated(diagonal_matrix({0, 0, 1})),
                1e-14);

    CHECK_ERROR(ShapeError, a.matrix_function([](const Tensor& w) { return w.sum(); }), "matrix_function", "(3)",
                "(1)");
    CHECK_ERROR(LinalgError, x.matrix_function([](const Var& w) { return w.softmax(); }).sum().backward(),
                "matrix_function", "elementwise");
    const Var one = Var::leaf(Tensor::eye(2));
    CHECK_ERROR(LinalgError,
                one.matrix_function([](const Var& w) {
                       return w * tensor({1, 2});
                   })
                    .sum()
                    .backward(),
                "different values");
}

TEST_CASE("matrix functions: whitening a batch that is smaller than its feature count") {
    // X (X^T X + e I)^-1/2 is also (X X^T + e I)^-1/2 X, where no eigenvalue repeats and eigh has its gradient.
    const Function whitened = [](const Var& x) {
        return x.matmul((x.transpose().matmul(x) / 6 + Tensor::eye(40, x.dtype()) * 1e-4).matrix_rsqrt());
    };
    const Function from_the_left = [](const Var& x) {
        const auto [values, vectors] = (x.matmul(x.transpose()) / 6).eigh();
        return (vectors * (values + 1e-4).rsqrt()).matmul(vectors.transpose()).matmul(x);
    };
    Inputs inputs;
    const Tensor x = inputs.reals({6, 40}), upstream = inputs.reals({6, 40});
    const ValueAndProduct expected = vjp(from_the_left, x, upstream);
    for (const DType dtype : {F32, F64}) {
        const ValueAndProduct actual = vjp(whitened, x.dtype(dtype), upstream.dtype(dtype));
        CHECK_CLOSE(actual.value, expected.value, dtype == F32 ? 1e-4 : 1e-12);
        CHECK_CLOSE(actual.product, expected.product, dtype == F32 ? 2e-3 : 1e-10);
    }
}

TEST_CASE("matrix functions: semidefinite, indefinite and graded matrices") {
    for (const DType dtype : {F32, F64}) {
        const Tensor root = rotated(diagonal_matrix({0, 0, 0, 1, 2})).dtype(dtype), a = root.matmul(root);
        CHECK_CLOSE(a.matrix_sqrt(), root, dtype == F32 ? 1e-6 : 1e-14);
        CHECK_SAME(a.matrix_sqrt(), a.tril().matrix_sqrt().transpose());
        CHECK_ERROR(LinalgError, Var::leaf(a).matrix_sqrt().sum().backward(), "through matrix_sqrt", "singular");
        CHECK_ERROR(LinalgError, a.matrix_rsqrt(), "matrix_rsqrt: ", "singular", "(5, 5)");
        CHECK_ERROR(LinalgError, a.matrix_log(), "matrix_log: ", "singular");
    }
    CHECK_CLOSE(diagonal_matrix({1e-30, 1}).f32().matrix_log(), diagonal_matrix({std::log(1e-30), 0}), 1e-7);
    CHECK_SAME(Tensor::zeros({2, 2}).matrix_sqrt(), Tensor::zeros({2, 2}));
    CHECK_ERROR(LinalgError, stack({Tensor::eye(2), tensor({{1, 2}, {2, 1}})}).matrix_sqrt(),
                "matrix_sqrt: ", "matrix (1) of the batch", "negative eigenvalue");
    CHECK_ERROR(LinalgError, tensor({{not_a_number}}).matrix_log(), "matrix_log: ", "NaN or Inf");
    CHECK_ERROR(ShapeError, Tensor::ones({2, 3}).matrix_rsqrt(), "matrix_rsqrt: ", "square");
}

TEST_CASE("matrix functions: eigh and svd point to them at a tie") {
    const Var a = Var::leaf(Tensor::eye(2));
    CHECK_ERROR(LinalgError, a.eigh().vectors[0][1].backward(), "eigh has no", "matrix_function", "matrix_rsqrt");
    CHECK_ERROR(LinalgError, a.svd().u[0][1].backward(), "svd has no", "polar", "matrix_function");
}

TEST_CASE("polar: matrices of low rank") {
    const Tensor flat = rotated(diagonal_matrix({2, 2, 0})), line = rotated(diagonal_matrix({2, 0, 0}));
    for (const Tensor& a : {flat, line, line * 0}) {
        using std::polar; // as `using namespace std` does
        const auto [u, p] = polar(a);
        CHECK_CLOSE(u.transpose().matmul(u), Tensor::eye(3), 1e-14);
        CHECK_CLOSE(p, a, 1e-14);
    }
    // With one singular value of zero, U is a rotation on one side and a reflection on the other. Each has a gradient.
    const Function factor = [](const Var& x) { return x.polar().u; };
    const Tensor upstream = Inputs().reals({3, 3}), nearby = flat + flat.polar().u * 1e-9;
    CHECK_CLOSE(gradient_for(factor, flat, upstream), gradient_for(factor, nearby, upstream), 1e-8);
    CHECK_ERROR(LinalgError, gradient_for(factor, line, upstream), "through polar", "rank");
    CHECK_ERROR(LinalgError, gradient_at(flat.pad(0, 0, 1), factor), "through polar", "rank");
    CHECK_ERROR(ShapeError, Tensor::ones({3}).polar(), "polar: ", "(3)");
}

TEST_CASE("matrix_exp scales each matrix of a batch by itself") {
    const Tensor angles = tensor({0, 1e-8, 1, 30, 1000}, F64).reshape(-1, 1, 1), turn = tensor({{0, -1}, {1, 0}});
    const Tensor rotations = angles.cos() * Tensor::eye(2) + angles.sin() * turn;
    CHECK_CLOSE((angles * turn).matrix_exp(), rotations, 3e-13);
    CHECK_CLOSE((angles * turn).f32().matrix_exp().narrow(0, 0, 4), rotations.narrow(0, 0, 4), 3e-6);
    // Its norm would call for 26 squarings, and each doubles the error.
    CHECK_CLOSE(tensor({{1.0, 1e8}, {0.0, -1.0}}, F64).matrix_exp(),
                tensor({{std::exp(1.0), 1e8 * std::sinh(1.0)}, {0.0, std::exp(-1.0)}}, F64), 3e-14);
    CHECK_SAME(diagonal_matrix({-1e300, 0}).matrix_exp(), diagonal_matrix({0, 1}));

    const Function function = [](const Var& x) { return x.matrix_exp(); };
    const Tensor a = Inputs().reals({3, 3});
    CHECK_CLOSE(gradient_for(function, a, a * 1e200) / 1e200, gradient_for(function, a, a), 1e-14);
    CHECK_ERROR(LinalgError, tensor({{100}}).matrix_exp(), "matrix_exp: ", "overflows");
    CHECK_ERROR(LinalgError, tensor({{{1.0}}, {{inf}}}).matrix_exp(), "matrix_exp: ", "matrix (1)", "NaN or Inf");
    CHECK_ERROR(ShapeError, Tensor::ones({2, 3}).matrix_exp(), "matrix_exp: ", "square");
}

TEST_CASE("matrix_exp keeps slow rates beside fast ones, and is indifferent to the units of each row") {
    const Function function = [](const Var& x) { return x.matrix_exp(); };
    for (const DType dtype : {F32, F64}) {
        const double tolerance = dtype == F32 ? 1e-6 : 2e-15, e = std::exp(1.0);
        const Tensor stiff = diagonal_matrix({-1e30, 1}).dtype(dtype), slow = diagonal_matrix({0, 1}).dtype(dtype);
        CHECK_CLOSE(stiff.matrix_exp(), diagonal_matrix({0, e}), tolerance);
        CHECK_CLOSE(gradient_for(function, stiff, slow), diagonal_matrix({0, e}), tolerance);
        CHECK_CLOSE(diagonal_matrix({-40}).dtype(dtype).matrix_exp() / std::exp(-40.0), tensor({{1}}), 10 * tolerance);

        const Tensor a = tensor({{1, 0, 0}, {1, 1, 0}, {1, 1, 1}}), units = tensor({1, 0x1p20, 0x1p40}, dtype);
        const Tensor expected = tensor({{1, 0, 0}, {1, 1, 0}, {1.5, 1, 1}}, F64) * e;
        const Tensor ratios = units.unsqueeze(1) / units;
        CHECK_CLOSE((a * ratios).matrix_exp() / ratios, expected, tolerance);
    }
}

TEST_CASE("matrix_power takes any exponent") {
    CHECK_SAME(tensor({{1, 1}, {1, 0}}, I64).matrix_power(70)[0][1], tensor(190392490709135, I64));
    CHECK_SAME(tensor({{0, 1}, {1, 0}}).matrix_power(INT64_MIN), Tensor::eye(2));
    CHECK_SAME(Tensor::full({2, 2}, not_a_number).matrix_power(0), Tensor::eye(2));
    CHECK_ERROR(LinalgError, Tensor::ones({2, 2}).matrix_power(-1), "matrix_power: ", "singular");
    CHECK_ERROR(ShapeError, Tensor::ones({2, 3}).matrix_power(0), "matrix_power: ", "square");
}

TEST_CASE("eigvalsh and svdvals of large matrices, without the vectors") {
    for (const DType dtype : {F32, F64}) {
        const double tolerance = dtype == F32 ? 1e-6 : 3e-15, huge = dtype == F32 ? 0x1p120 : 0x1p1000;
        const Tensor values = (Tensor::arange(-20, 50, F64) / 3).floor() / 16; // each repeats, and so does 0
        const Tensor a = rotated(values.diag_embed()).dtype(dtype), sizes = values.abs().sort(0, true).values;
        const Tensor tall = rotated(values.diag_embed().pad(0, 0, 33)).dtype(dtype);
        for (const double scale : {1.0, huge}) {
            CHECK_CLOSE((a.tril() * scale).eigvalsh() / scale, values, tolerance);
            for (const Tensor& b : {a, tall, tall.transpose()})
                CHECK_CLOSE((b * scale).svdvals() / scale, sizes, tolerance);
        }
        CHECK_SAME(Var::leaf(a).eigvalsh(), a.eigh().values); // the tape needs the vectors, and factors only once
        CHECK_SAME(Var::leaf(tall).svdvals(), tall.svd().s);
        CHECK_SAME(values.flip(0).diag_embed().dtype(dtype).eigvalsh(), values);
        CHECK_SAME(tall.matrix_rank(), tensor(67));
        CHECK_ERROR(LinalgError, (a * inf).eigvalsh(), "eigvalsh: ", "NaN or Inf");
        CHECK_ERROR(LinalgError, (a.ones_like() * huge * (dtype == F32 ? 64 : 0x1p20)).svdvals(),
                    "svdvals: ", "overflows");
    }
}

} // namespace matrix_functions
