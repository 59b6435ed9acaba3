// The calls of the linear algebra: small known results, shapes, dtypes, broadcasting and bad input.
#include "support.hpp"

using namespace support;

namespace {

Tensor matrix2(double a, double b, double c, double d) { return Tensor::from(std::vector{a, b, c, d}, {2, 2}); }

/// Symmetric and diagonally dominant, so positive definite.
Tensor dominant(const Shape& shape) {
    const Tensor noise = Inputs().reals(shape);
    return noise + noise.transpose() + Tensor::eye(shape[-1], F64) * (2 * shape[-1] + 1);
}

bool mentions(const char* message, const char* part) { return std::strstr(message, part) != nullptr; }

} // namespace

TEST_CASE("linalg: small known results") {
    const Tensor a = tensor({{1, 2}, {3, 4}}, F64);
    CHECK(a.det() == doctest::Approx(-2).epsilon(1e-15));
    CHECK_CLOSE(det(a), tensor(-2.0), 1e-15);
    CHECK_CLOSE(inv(a), tensor({{-2, 1}, {1.5, -0.5}}), 1e-15);
    CHECK_CLOSE(solve(a, tensor({5, 11})), tensor({1, 2}), 1e-15);
    CHECK_CLOSE(solve_triangular(a, tensor({1, 11}), Triangle::Lower), tensor({1, 2}), 1e-15);
    CHECK_CLOSE(solve_triangular(a, tensor({5, 8}), Triangle::Upper), tensor({1, 2}), 1e-15);
    const auto [sign, logabsdet] = slogdet(a);
    CHECK_SAME(sign, tensor(-1.0));
    CHECK_CLOSE(logabsdet, tensor(std::log(2.0), F64), 1e-15);

    const auto [l, u, pivots] = lu(a);
    CHECK_CLOSE(l, matrix2(1, 0, 1.0 / 3, 1), 1e-15);
    CHECK_CLOSE(u, matrix2(3, 4, 0, 2.0 / 3), 1e-15);
    CHECK_SAME(pivots, tensor({1, 0}));
    CHECK(pivots.dtype() == I64);

    const Tensor factor = cholesky(tensor({{4, 2}, {2, 10}}));
    CHECK_CLOSE(factor, tensor({{2, 0}, {1, 3}}), 1e-7);
    CHECK_CLOSE(cholesky_solve(factor, tensor({8, 22})), tensor({1, 2}), 1e-6);
    CHECK_CLOSE(qr(tensor({{3, 5}, {4, 0}})).r.abs(), tensor({{5, 3}, {0, 4}}), 1e-6);
    CHECK_CLOSE(eigvalsh(tensor({{2, 1}, {1, 2}})), tensor({1, 3}), 1e-6);
    CHECK_CLOSE(svdvals(tensor({{3, 0}, {4, 5}})).square(), tensor({45, 5}), 1e-6);
    CHECK_CLOSE(cond(tensor({{3, 0}, {4, 5}})), tensor(3.0), 1e-6);
}

TEST_CASE("linalg: result types follow their operands") {
    const Tensor a = tensor({{2, 1}, {1, 2}});
    const Var v = Var::leaf(a);
    const Svd of_tensor = a.svd();
    const Svd of_var = svd(v);
    const Eigh<> spelled_out = eigh(a);
    static_assert(std::is_same_v<decltype(of_tensor.s), Tensor> && std::is_same_v<decltype(of_var.s), Var>);
    static_assert(std::is_same_v<decltype(a.det()), double> && std::is_same_v<decltype(v.det()), Var>);
    static_assert(std::is_same_v<decltype(det(a)), Tensor> && std::is_same_v<decltype(a.solve(v)), Var>);
    static_assert(std::is_same_v<decltype(v.lu().pivots), Tensor>);
    static_assert(std::is_same_v<decltype(matrix_rank(v)), Tensor>);
    CHECK_SAME(of_var.s, of_tensor.s);
    CHECK_SAME(v.eigh().vectors, spelled_out.vectors);
    CHECK(of_var.u.grad_fn().name() == "svd");
    CHECK_FALSE(Var::constant(a).svd().u.requires_grad());
    const NoGrad no_grad;
    CHECK_FALSE(v.qr().q.requires_grad());
}

TEST_CASE("linalg: the layout in memory does not matter") {
    const Tensor a = dominant({2, 3, 3});
    for (const Tensor& x : layouts(a)) {
        CHECK_SAME(x.cholesky(), a.cholesky());
        CHECK_SAME(x.lu().u, a.lu().u);
        CHECK_SAME(x.qr().q, a.qr().q);
        CHECK_SAME(x.eigh().vectors, a.eigh().vectors);
        CHECK_SAME(x.svd().u, a.svd().u);
        CHECK_SAME(x.solve(x.flip(1)), a.solve(a.flip(1).clone()));
        CHECK_SAME(det(x), det(a));
        CHECK_SAME(x.pinv(), a.pinv());
    }
}

TEST_CASE("linalg: the other triangle is not read") {
    for (const Shape& shape : {Shape(3, 3), Shape(20, 3, 3), Shape(70, 70)}) {
        const Tensor a = dominant(shape);
        const Tensor b = Inputs().reals({shape[-1]});
        const Tensor spoiled = a + Tensor::full(shape, not_a_number, F64).triu(1);
        CHECK_SAME(spoiled.cholesky(), a.cholesky());
        CHECK_SAME(spoiled.eigvalsh(), a.eigvalsh());
        CHECK_SAME(spoiled.cholesky_solve(b), a.tril().cholesky_solve(b));
        CHECK_SAME(spoiled.transpose().solve_triangular(b, Triangle::Upper),
                   a.triu().solve_triangular(b, Triangle::Upper));
    }
}

TEST_CASE("linalg: the batch axes of a system broadcast") {
    const std::pair<Shape, Shape> shapes[] = {{{4, 4}, {5, 4, 2}},       {{5, 4, 4}, {4, 2}},
                                              {{3, 1, 4, 4}, {5, 4, 2}}, {{5, 4, 4}, {3, 1, 4, 1}},
                                              {{1, 4, 4}, {4, 3}},       {{2, 1, 3, 4, 4}, {1, 5, 3, 4, 2}},
                                              {{4, 4}, {0, 4, 2}},       {{0, 4, 4}, {1, 4, 2}}};
    for (const auto& [of_a, of_b] : shapes) {
        const Tensor a = dominant(of_a);
        const Tensor b = Inputs().reals(of_b);
        INFO(text(a.shape(), " and ", b.shape()));
        const Tensor wide = b.broadcast_to(a.matmul(b).shape());
        CHECK(a.solve(b).is_contiguous());
        CHECK_CLOSE(a.matmul(a.solve(b)), wide, 1e-14);
        CHECK_CLOSE(a.matmul(a.lstsq(b)), wide, 1e-14);
        CHECK_CLOSE(a.matmul(a.cholesky().cholesky_solve(b)), wide, 1e-14);
        CHECK_CLOSE(a.triu().matmul(a.solve_triangular(b, Triangle::Upper)), wide, 1e-14);
    }
    const Tensor a = dominant({3, 3, 3});
    for (const Tensor& b : {Inputs().reals({3}), Inputs().reals({3, 3})}) { // one vector for all, and one for each
        CHECK_CLOSE(a.matmul(a.solve(b).unsqueeze(-1)).squeeze(-1), b.broadcast_to({3, 3}), 1e-14);
        CHECK_CLOSE(a.lstsq(b), a.solve(b), 1e-14);
    }
    CHECK(a.solve_triangular(Tensor::ones({3, 3}), Triangle::Lower).shape() == Shape(3, 3, 3));
}

TEST_CASE("linalg: sizes 0 and 1") {
    const Tensor none = Tensor::zeros({0, 0});
    CHECK(none.det() == 1);
    CHECK_SAME(det(Tensor::zeros({2, 0, 0})), tensor({1, 1}));
    CHECK_SAME(none.slogdet().logabsdet, tensor(0.0));
    for (const Tensor& result : {none.cholesky(), none.inv(), none.eigh().vectors, none.solve(none)})
        CHECK(result.shape() == Shape(0, 0));
    const Tensor tall = Tensor::zeros({2, 3, 0});
    CHECK_SAME(tall.qr(QrMode::Full).q, Tensor::eye(3).broadcast_to({2, 3, 3}));
    CHECK_SAME(tall.lu().pivots, tensor({{0, 1, 2}, {0, 1, 2}}));
    CHECK(tall.svd().u.shape() == Shape(2, 3, 0));
    CHECK(tall.pinv().shape() == Shape(2, 0, 3));
    CHECK_SAME(tall.transpose().lstsq(Tensor::zeros({0})), Tensor::zeros({2, 3}));
    CHECK_SAME(tall.matrix_rank(), tensor({0, 0}));
    CHECK_SAME(tall.cond(), tensor({0, 0}));
    CHECK(Tensor::zeros({0, 3, 3}).eigh().values.shape() == Shape(0, 3));
    CHECK(Tensor::eye(3).solve(Tensor::zeros({3, 0})).shape() == Shape(3, 0));

    const Tensor one = tensor({{-4}});
    CHECK(one.det() == -4);
    CHECK_SAME(one.abs().cholesky(), tensor({{2}}));
    CHECK_SAME(one.inv(), tensor({{-0.25}}));
    CHECK_SAME(one.pinv(), tensor({{-0.25}}));
    CHECK_SAME(one.eigvalsh(), tensor({-4}));
    CHECK_SAME(one.svdvals(), tensor({4}));
}

TEST_CASE("linalg: determinants do not overflow or underflow on the way") {
    CHECK(diagonal_matrix({1e200, 1e200, 1e-200, -1e-200}).det() == doctest::Approx(-1).epsilon(1e-15));
    CHECK(diagonal_matrix({1e300, 1e300, 0}).det() == 0);
    CHECK(matrix2(1e200, 1e200, 1e-200, 3e-200).det() == doctest::Approx(2).epsilon(1e-15));
    CHECK(matrix2(1e200, 1e-200, 1e200, 3e-200).det() == doctest::Approx(2).epsilon(1e-15));
    CHECK((Tensor::eye(2) * 0x1p100).det() == 0x1p200); // beyond F32, but the method gives a double
    for (const DType dtype : all_dtypes) CHECK(Tensor::eye(2, dtype).det() == 1);
    CHECK(diagonal_matrix({1e200, -1e200}).det() == -inf);

    const Tensor batch = stack({matrix2(1e308, 1e308, -1e308, 1e308), matrix2(0, 1, 1, 0), matrix2(1, 2, 2, 4),
                                matrix2(0x1p-1074, 0, 0, 0x1p-1074)});
    const double two = std::log(2.0);
    CHECK_SAME(batch.slogdet().sign, tensor({1, -1, 0, 1}));
    CHECK_CLOSE(batch.slogdet().logabsdet, Tensor::from(std::vector{two + 2 * std::log(1e308), 0.0, -inf, -2148 * two}),
                1e-15);
    CHECK_CLOSE((Tensor::eye(200) * 8).slogdet().logabsdet, tensor(600 * two), 1e-7);
    // A cycle of n rows has the sign (-1)^(n - 1).
    for (const Int n : {3, 4, 5})
        CHECK(tabulate({n, n}, [&](const Dims& at) { return at[1] == (at[0] + 1) % n; }).det() == (n % 2 ? 1 : -1));
}

TEST_CASE("linalg: rank, pseudo-inverse and the shortest solution") {
    // x y^T has the pseudo-inverse y x^T / (|x|^2 |y|^2).
    const Tensor a = tensor({{1, 2}, {2, 4}, {2, 4}}, F64);
    for (const double scale : {1.0, 0x1p1021, 0x1p-1000}) {
        INFO(scale);
        CHECK_CLOSE(pinv(a * scale) * scale, a.transpose() / 45, 1e-14);
        CHECK_CLOSE(lstsq(a * scale, tensor({5, 5, 0}, F64) * scale), tensor({1, 2}, F64) / 3, 1e-14);
        CHECK_SAME(matrix_rank(a * scale), tensor(1.0));
    }
    CHECK_CLOSE(tensor({{1, 0}, {1, 1}, {1, 2}}, F64).lstsq(tensor({6, 0, 0})), tensor({5, -3}), 1e-14);
    CHECK_CLOSE(tensor({{1, 1}}, F64).lstsq(tensor({2})), tensor({1, 1}), 1e-15);
    CHECK_SAME(Tensor::zeros({2, 3}).pinv(), Tensor::zeros({3, 2}));
    CHECK_SAME(Tensor::zeros({2, 3}).matrix_rank(), tensor(0.0));
    CHECK(Tensor::zeros({2, 3}).cond().item() == inf);
    CHECK(diagonal_matrix({1, 0}).cond().item() == inf);
    CHECK_CLOSE(matrix2(1.5e308, 1.5e308, -1.5e308, 1.5e308).cond(), tensor(1.0), 1e-15);

    // The cut-off of a square matrix is n epsilon times the largest singular value.
    const Tensor near_cutoff = stack({diagonal_matrix({1, 2.5 * 0x1p-23}), diagonal_matrix({1, 1.5 * 0x1p-23})});
    CHECK_SAME(near_cutoff.f32().matrix_rank(), tensor({2, 1}));
    CHECK_SAME(near_cutoff.matrix_rank(), tensor({2, 2}));
    CHECK(near_cutoff.matrix_rank().dtype() == I64);
    CHECK_CLOSE(near_cutoff.f32().pinv()[1], diagonal_matrix({1, 0}), 1e-7);
}

TEST_CASE("linalg: least squares with a right side that dwarfs the matrix") {
    const Tensor column = tensor({{1}, {0}}, F64);
    CHECK_SAME((column * 0x1p-70).f32().lstsq(tensor({0x1p50, 0x1p70}, F32)), tensor({0x1p120}, F32));
    CHECK_SAME((column * 0x1p-600).lstsq(tensor({0x1p400, 0x1p600}, F64)), tensor({0x1p1000}, F64));
    CHECK_SAME((Tensor::eye(2, F64) * 0x1p-1060).lstsq(Tensor::zeros({2}, F64)), Tensor::zeros({2}, F64));
}

TEST_CASE("linalg: wrong shapes") {
    const Tensor wide = Tensor::ones({2, 3});
    const Tensor line = Tensor::ones({3});
    const Tensor square = Tensor::eye(3);
    for (const Tensor& a : {wide, line, tensor(1.0)}) {
        CHECK_ERROR(ShapeError, a.cholesky(), "cholesky: ", "square");
        CHECK_ERROR(ShapeError, a.eigh(), "eigh: ", "square");
        CHECK_ERROR(ShapeError, a.inv(), "inv: ", "square");
        CHECK_ERROR(ShapeError, a.det(), "det: ", "square");
        CHECK_ERROR(ShapeError, a.slogdet(), "slogdet: ", "square");
        CHECK_ERROR(ShapeError, a.solve(line), "solve: ", "square");
        CHECK_ERROR(ShapeError, a.cholesky_solve(line), "cholesky_solve: ", "square");
    }
    CHECK_ERROR(ShapeError, line.lu(), "lu: ", "matrix");
    CHECK_ERROR(ShapeError, line.qr(), "qr: ", "matrix");
    CHECK_ERROR(ShapeError, line.svdvals(), "svdvals: ", "matrix");
    CHECK_ERROR(ShapeError, line.pinv(), "pinv: ", "matrix");
    CHECK_ERROR(ShapeError, line.lstsq(line), "lstsq: ", "matrix");
    CHECK_ERROR(ShapeError, line.cond(), "cond: ", "matrix");
    CHECK_ERROR(ShapeError, square.solve(wide), "3 rows", "(3, 3), (2, 3)");
    CHECK_ERROR(ShapeError, square.solve(tensor(1.0)), "3 rows");
    CHECK_ERROR(ShapeError, wide.lstsq(line), "2 rows");
    CHECK_ERROR(ShapeError, dominant({2, 3, 3}).solve(Tensor::ones({4, 3, 1})), "do not broadcast");
    CHECK_ERROR(ShapeError, dominant({2, 3, 3}).det(), "det(x)");
    CHECK_ERROR(Error, Tensor().svd(), "svd: ", "undefined");
}

TEST_CASE("linalg: an error names the pivot and the first bad matrix") {
    CHECK_ERROR(LinalgError, tensor({{1, 2}, {2, 1}}).cholesky(), "cholesky: the matrix is not positive definite",
                "pivot 1");
    CHECK_ERROR(LinalgError, tensor({{1, 2}, {2, 4}}).inv(), "inv: the matrix is singular", "pivot 1");
    for (const DType dtype : {F32, F64})
        for (const Int n : {3, 20, 70}) {
            INFO(text(dtype, " ", n));
            Tensor a = Tensor::eye(n, dtype).broadcast_to({3, 7, n, n}).clone();
            a.set({2, 5, 0, 0}, 0);
            a.set({1, 4, 2, 2}, 0);
            const Tensor b = Tensor::ones({n}, dtype);
            const char* const place = "matrix (1, 4) of the batch";
            CHECK_ERROR(LinalgError, a.cholesky(), place, "pivot 2");
            CHECK_ERROR(LinalgError, a.inv(), place, "singular", "pivot 2");
            CHECK_ERROR(LinalgError, a.solve(b), place, "singular", "pivot 2");
            CHECK_ERROR(LinalgError, a.solve(Tensor::ones({2, 1, 1, n, 1})), place, "pivot 2");
            CHECK_ERROR(LinalgError, a.solve_triangular(b, Triangle::Upper), place, "singular", "pivot 2");
            CHECK_ERROR(LinalgError, a.cholesky_solve(b), place, "pivot 2");
        }
}

TEST_CASE("linalg: NaN and Inf are refused") {
    for (const DType dtype : {F32, F64})
        for (const Shape& shape : {Shape(1, 2, 2), Shape(19, 3, 3), Shape(2, 40, 40)})
            for (const double bad : {not_a_number, inf, -inf}) {
                INFO(text(dtype, " ", shape, " ", bad));
                const Tensor good = dominant(shape).dtype(dtype);
                Tensor a = good;
                a.set({-1, -1, 0}, bad);
                const std::string name = text("matrix (", shape[0] - 1, ") of the batch");
                const char* const place = name.c_str();
                CHECK_ERROR(LinalgError, a.cholesky(), place, "NaN or Inf");
                CHECK_ERROR(LinalgError, a.lu(), place, "NaN or Inf");
                CHECK_ERROR(LinalgError, a.qr(), place, "NaN or Inf");
                CHECK_ERROR(LinalgError, a.eigh(), place, "NaN or Inf");
                CHECK_ERROR(LinalgError, a.svd(), place, "NaN or Inf");
                CHECK_ERROR(LinalgError, a.inv(), place, "NaN or Inf");
                CHECK_ERROR(LinalgError, det(a), place, "NaN or Inf");
                CHECK_ERROR(LinalgError, a.pinv(), place, "NaN or Inf");
                CHECK_ERROR(LinalgError, a.matrix_rank(), place, "NaN or Inf");
                CHECK_ERROR(LinalgError, a.solve(good), place, "NaN or Inf");
                CHECK_ERROR(LinalgError, good.solve(a), place, "NaN or Inf");
                CHECK_ERROR(LinalgError, good.lstsq(a), place, "NaN or Inf");
                CHECK_ERROR(LinalgError, a.solve_triangular(good, Triangle::Lower), place, "NaN or Inf");
                CHECK_ERROR(LinalgError, good.solve_triangular(a, Triangle::Lower), place, "NaN or Inf");
            }
}

TEST_CASE("linalg: a fault is found in every band and panel of a large matrix") {
    for (const DType dtype : {F32, F64}) {
        const Tensor good = dominant({150, 150}).dtype(dtype);
        for (const Int row : {1, 21, 22, 85, 86, 149}) {
            INFO(text(dtype, " ", row));
            const std::string pivot = text("pivot ", row);
            Tensor a = good;
            a.set({row, row}, -1);
            CHECK_ERROR(LinalgError, a.cholesky(), "not positive definite", pivot.c_str());
            for (const double bad : {not_a_number, inf}) {
                a = good;
                a.set({row, row / 2}, bad);
                CHECK_ERROR(LinalgError, a.cholesky(), "NaN or Inf");
                CHECK_ERROR(LinalgError, a.inv(), "NaN or Inf");
                CHECK_SAME(a.transpose().cholesky(), good.cholesky());
            }
            CHECK_ERROR(LinalgError, (good * Tensor::arange(150).ne(row)).inv(), "singular", pivot.c_str());
        }
    }
}

TEST_CASE("linalg: whole numbers stay exact, though their reciprocals are not") {
    for (const DType dtype : {F32, F64})
        for (const Int n : {18, 101}) {
            INFO(text(dtype, " ", n));
            const Tensor whole = (Inputs().reals({n, n}) * 5).round().dtype(dtype);
            const Tensor l = whole.tril(-1) + Tensor::eye(n, dtype) * (Tensor::arange(n) + 41);
            CHECK_SAME(l.matmul(l.transpose()).cholesky(), l);
            CHECK_SAME(l.solve_triangular(l.matmul(whole), Triangle::Lower), whole);
        }
}

TEST_CASE("linalg: qr of a matrix that is large enough for blocks of reflectors") {
    for (const Shape& shape : {Shape(201, 166), Shape(166, 201)})
        for (const QrMode mode : {QrMode::Reduced, QrMode::Full}) {
            const Tensor a = Inputs().reals(shape);
            const auto [q, r] = a.qr(mode);
            CHECK_CLOSE(q.matmul(r), a, 1e-13);
            CHECK_CLOSE(q.transpose().matmul(q), Tensor::eye(q.shape()[1], F64), 1e-13);
            CHECK_SAME(r, r.triu());
        }
}

TEST_CASE("linalg: a result that does not fit is an error") {
    const Tensor huge = Tensor::full({2, 2}, 3e38);
    const Tensor tiny = Tensor::eye(2) * 1e-40;
    CHECK_ERROR(LinalgError, huge.svd(), "overflows");
    CHECK_ERROR(LinalgError, huge.eigh(), "overflows");
    CHECK_ERROR(LinalgError, huge.qr(), "overflows");
    if (!has_subnormal_floats) return;
    CHECK_ERROR(LinalgError, tiny.inv(), "overflows");
    CHECK_ERROR(LinalgError, tiny.pinv(), "overflows");
    CHECK_ERROR(LinalgError, tiny.solve(huge), "overflows");
    CHECK_ERROR(LinalgError, tiny.lstsq(huge), "overflows");
}

TEST_CASE("linalg: the try_ forms return what the others raise") {
    const Tensor good = tensor({{4, 0}, {0, 16}});
    const Tensor singular = tensor({{1, 2}, {2, 4}});
    CHECK_SAME(try_cholesky(good).value(), tensor({{2, 0}, {0, 4}}));
    CHECK_SAME(try_inv(good).value(), tensor({{0.25, 0}, {0, 0.0625}}));
    CHECK_SAME(try_solve(good, tensor({4, 32})).value(), tensor({1, 2}));
    CHECK(Var::leaf(good).try_cholesky().value().requires_grad());

    const Result<Tensor> refused = singular.try_cholesky();
    CHECK_FALSE(refused);
    CHECK_ERROR(LinalgError, singular.cholesky(), refused.error());
    CHECK_ERROR(LinalgError, refused.value(), "not positive definite");
    CHECK(mentions(Var::leaf(singular).try_inv().error(), "singular"));
    CHECK(mentions(singular.try_solve(Tensor::ones({3, 2, 1})).error(), "singular"));
    CHECK(mentions((good * inf).try_inv().error(), "NaN or Inf"));
    CHECK(mentions(Tensor::ones({2, 3}).try_cholesky().error(), "square"));
    CHECK(mentions(Tensor::ones({3}).try_inv().error(), "square"));
    CHECK(mentions(dominant({3, 2, 2}).try_solve(Tensor::ones({4, 2, 1})).error(), "broadcast"));
    const Result<Tensor> misfit = good.try_solve(Tensor::ones({3}));
    CHECK_ERROR(ShapeError, misfit.value(), "2 rows");
}

TEST_CASE("linalg: all memory comes from an Arena") {
    std::vector<char> buffer(8 << 20);
    for (const Shape& shape : {Shape(4, 4), Shape(20, 3, 3), Shape(100, 100)}) {
        const Tensor a = dominant(shape).f32();
        const auto everything = [&] {
            return a.cholesky().cholesky_solve(a) + a.lu().u + a.qr().q + a.eigh().vectors + a.svd().v + a.inv() +
                   a.lstsq(a) + a.slogdet().logabsdet.sum();
        };
        const Tensor expected = everything();
        release_cached_memory();
        Arena arena(buffer.data(), buffer.size());
        {
            const Arena::Use use(arena);
            CHECK(allclose(everything(), expected));
        }
        CHECK(arena.used() == 0);
        CHECK(memory_stats().cached == 0); // a block from the heap would have been kept there
    }
}

TEST_CASE("linalg: a regression on the year keeps its intercept, and rounding adds no rank") {
    const auto design = [](Int rows, Int columns) {
        return tabulate({rows, columns}, [](const Dims& i) { return std::pow(2000 + i[0] % 26, i[1]); }).f32();
    };
    for (const Int rows : {26, 100000}) {
        const Tensor a = design(rows, 2), b = a.matmul(tensor({-3990, 2}));
        CHECK_CLOSE(a.lstsq(b), tensor({-3990, 2}), 1e-7);
        CHECK_CLOSE(a.pinv().f64().matmul(b), tensor({-3990, 2}), 1e-5);
        CHECK_CLOSE(a.transpose().pinv().f64().transpose().matmul(b), tensor({-3990, 2}), 1e-5);
        CHECK_SAME(a.matrix_rank(), tensor(1)); // as in NumPy and PyTorch
        const Tensor dependent = concat({a, a.narrow(1, 1, 1) * 0.1}, 1);
        CHECK_SAME(dependent.matrix_rank(1e-7), tensor(2));
    }
    const Tensor powers = design(26, 3);
    CHECK_CLOSE(powers.lstsq(Tensor::arange(0, 26).square()), tensor({4e6, -4000, 1}), 1e-6);
    CHECK_CLOSE(diagonal_matrix({1, 1e-10}).f32().lstsq(tensor({1, 1e-10})), tensor({1, 1}), 1e-6);

    Inputs inputs;
    for (const Shape& shape : {Shape(2, 2), Shape(3, 9), Shape(200, 4), Shape(30, 30)}) {
        const Int rank = std::min(shape[0], shape[1]) / 2;
        const Tensor left = inputs.reals({shape[0], rank}).f32(), right = inputs.reals({rank, shape[1]}).f32();
        const Tensor b = inputs.reals({shape[0]}).f32();
        CHECK_CLOSE(left.matmul(right).lstsq(b), right.f64().pinv().matmul(left.f64().lstsq(b)), 1e-4);
    }
}

TEST_CASE("linalg: the rounding errors of centred rows add no rank") {
    for (const Int rows : {1000, 20000}) {
        const Tensor raw = (Tensor::arange(0, 3 * rows).square().sin() + 10).reshape(rows, 3);
        const Tensor z = raw - raw.mean(1, true), exact = raw.f64() - raw.f64().mean(1, true);
        CHECK_SAME(z.matrix_rank(), tensor(2));
        CHECK_SAME(z.transpose().matrix_rank(), tensor(2));
        CHECK(allclose(z.pinv() * rows, exact.pinv(1e-9) * rows, 1e-4, 1e-4));
        CHECK(allclose(z.transpose().pinv() * rows, exact.pinv(1e-9).transpose() * rows, 1e-4, 1e-4));
    }
}

TEST_CASE("linalg: rcond sets the cut-off") {
    const Tensor a = diagonal_matrix({8, 0.5, 0x1p-40}).f32(), b = Tensor::ones({3});
    CHECK_SAME(matrix_rank(a, 0.1), tensor(1));
    CHECK_SAME(a.matrix_rank(0.01), tensor(2));
    CHECK_SAME(a.matrix_rank(0), tensor(3));
    CHECK_CLOSE(pinv(a, 0.1), diagonal_matrix({0.125, 0, 0}), 1e-7);
    CHECK_CLOSE(a.pinv(1e-15), diagonal_matrix({0.125, 2, 0x1p40}), 1e-7);
    CHECK_CLOSE(lstsq(a, b, 0.01), tensor({0.125, 2, 0}), 1e-7);
    CHECK_CLOSE(gradient_at(b, [&](const Var& x) { return a.lstsq(x, 0.1); }), tensor({0.125, 0, 0}), 1e-7);
    CHECK_ERROR(Error, a.pinv(-1), "pinv", "rcond");
    CHECK_ERROR(Error, a.lstsq(b, not_a_number), "lstsq", "rcond");
}
