// Reductions, scans, softmax and searches at larger sizes than the table of operations has, and at extreme values.
#include "nablatensor.hpp"

#include "operations/reductions.hpp"

namespace test_reductions {

using namespace operations;

std::vector<Axes> axis_subsets(int rank) {
    std::vector<Axes> subsets;
    for (int set = 1; set < 1 << rank; ++set) {
        subsets.emplace_back();
        for (int axis = rank - 1; axis >= 0; --axis)
            if ((set >> axis) & 1) subsets.back().push_back(axis % 2 == 0 ? axis : axis - rank);
    }
    return subsets;
}

TEST_CASE("every reduction, over every set of axes, in every layout") {
    const struct {
        Tensor (*call)(const Tensor&, const Axes&, Flag);
        Statistic statistic;
        bool is_exact = false;
    } reductions[] = {{sum<Tensor>, sum_of},       {mean<Tensor>, mean_of},       {max<Tensor>, max_of, true},
                      {min<Tensor>, min_of, true}, {product<Tensor>, product_of}, {variance<Tensor>, variance_of},
                      {stddev<Tensor>, stddev_of}, {norm<Tensor>, norm_of},       {logsumexp<Tensor>, logsumexp_of}};
    Inputs inputs;
    for (const Shape& shape : {Shape{1}, Shape{37}, Shape{5, 9}, Shape{3, 1, 17}, Shape{2, 3, 4, 3}}) {
        for (const DType dtype : {F32, F64, F16, I32}) {
            const Tensor x = dtype == I32 ? inputs.whole(shape, I32, -1, 1) : inputs.reals(shape, -2, 2).dtype(dtype);
            const std::vector<Tensor> forms = layouts(x);
            const Array values(x);
            for (const Axes& axes : axis_subsets(shape.rank())) {
                INFO(text(shape, " ", dtype, " over ", axes));
                for (const auto& [call, statistic, is_exact] : reductions) {
                    const Tensor expected = reduced(statistic, values, axes).tensor();
                    for (const Tensor& y : forms)
                        CHECK_CLOSE(call(y, axes, false), expected, is_exact ? 0 : dtype == F64 ? 1e-14 : 2e-6);
                }
                const Tensor maxima = kept(max_of, values, axes).tensor(), minima = kept(min_of, values, axes).tensor();
                for (const Tensor& y : forms) {
                    CHECK_SAME(y.max(axes, true), maxima);
                    CHECK_SAME(y.gt(0).any(axes, true), maxima.gt(0));
                    CHECK_SAME(y.gt(0).all(axes, true), minima.gt(0));
                }
            }
        }
    }
}

TEST_CASE("reductions, scans and searches across blocks, strips and threads") {
    Inputs inputs;
    for (const Shape& shape : {Shape{70001}, Shape{4200, 3}, Shape{3, 2049}, Shape{67, 1030}, Shape{3, 130, 67}}) {
        const Tensor x = inputs.whole(shape, F64, -200, 200);
        for (int axis = 0; axis < shape.rank(); ++axis) {
            INFO(text(shape, " along ", axis));
            const Groups groups{Array(x), axis};
            const Tensor sums = groups.each(sum_of).tensor(), maxima = groups.each(max_of).tensor();
            const Tensor norms = groups.each(norm_of).tensor(), scan = running_totals(Array(x), axis).tensor();
            const Tensor first_max = groups.each(place_of_max).tensor(), first_min = groups.each(place_of_min).tensor();
            for (const Tensor& y : {x.f32(), layouts(x)[1], x.dtype(I32)}) {
                CHECK_SAME(y.sum(axis, true), sums);
                CHECK_SAME(y.max(axis, true), maxima);
                CHECK_CLOSE(y.norm(axis, true), norms, 1e-6);
                CHECK_SAME(argmax(y, axis), first_max.squeeze(axis));
                CHECK_SAME(argmin(y, axis, I64), first_min.squeeze(axis));
                CHECK_SAME(cumsum(y, axis), scan);
            }
        }
    }
}

TEST_CASE("reductions do not wrap around in a narrow dtype, and check their axes") {
    const Tensor x = tensor({{1, 2}, {3, 6}});
    CHECK_SAME(x.variance(), tensor({3.5}));
    CHECK_SAME(variance(x, 1, false, 1), tensor({0.5, 4.5}));
    CHECK_CLOSE(stddev(x, 0, true, 1), tensor({{2, 8}}).sqrt(), 1e-7);
    CHECK_SAME(tensor({5}).variance(0, false, 1), tensor(not_a_number));
    CHECK_SAME(tensor({1, 2}).broadcast_to({5, 2}).sum(0), tensor({5, 10}));
    CHECK_SAME(Tensor::full({300}, 255, U8).sum(), tensor({76500}));
    CHECK_SAME(Tensor::ones({300}, Bool).sum(), tensor({300}));
    CHECK(tensor({Int{1} << 60, 1}, I64).sum().to_vector<Int>()[0] == (Int{1} << 60) + 1);

    CHECK_ERROR(ShapeError, x.sum(2), "sum", "axis 2", "(2, 2)");
    CHECK_ERROR(ShapeError, x.stddev(-3), "stddev", "axis -3", "(2, 2)");
    CHECK_ERROR(ShapeError, x.mean({0, -2}), "mean", "twice");
    CHECK_ERROR(ShapeError, x.cumsum(2), "cumsum", "(2, 2)");
    CHECK_ERROR(ShapeError, x.softmax(2), "softmax", "(2, 2)");
    CHECK_ERROR(ShapeError, x.argmin(2), "argmin", "(2, 2)");
    CHECK_ERROR(ShapeError, x.sort(2), "sort", "(2, 2)");
    CHECK_ERROR(ShapeError, x.topk(3, 0), "topk", "(2, 2)");
    CHECK_ERROR(ShapeError, x.max_axis_backward(tensor({1, 2, 3}), 0), "max_axis_backward", "(2, 2)", "(3)");
    CHECK_ERROR(DTypeError, tensor(1).broadcast_to({(1 << 24) + 2}).argmax(0), "argmax", "I64");
    CHECK_ERROR(Error, Tensor().sum(), "sum", "undefined");
}

TEST_CASE("long F32 sums do not stall") {
    const Tensor ones = Tensor::ones({20000000, 2});
    CHECK_SAME(ones.mean(0), tensor({1, 1}));
    CHECK_SAME(ones.mean(), tensor({1}));
    const Tensor tenths = Tensor::full({1000000}, 0.1);
    CHECK_CLOSE(tenths.sum(), tensor({1e5}), 1e-6);
    CHECK_CLOSE(tenths.cumsum(0)[-1], tensor(1e5), 1e-6);
    CHECK_CLOSE(tenths.softmax()[0] * 1e6, tensor(1), 1e-6);
    CHECK_CLOSE(tensor({0}).scatter_add(Tensor::zeros({1000000}, I64), tenths, 0), tensor({1e5}), 1e-6);
}

TEST_CASE("statistics neither cancel nor overflow") {
    const Tensor x = tensor({40000, 40001, 40002, 40003});
    CHECK_CLOSE((x - x.mean()) / (x.variance() + 1e-5).sqrt(), tensor({-1.342, -0.447, 0.447, 1.342}), 3e-4);
    CHECK_SAME(Tensor::full({1001}, 0.1).variance(), tensor({0}));
    for (const double size : {1e200, 1e-200, 1e30, 1e-30}) {
        const DType dtype = std::abs(std::log10(size)) > 100 ? F64 : F32;
        const Tensor rows = tensor({{size, -size}, {3, 4}}, dtype);
        const Tensor scale = tensor({size, 1}, F64);
        CHECK_CLOSE(rows.norm(1) / scale, tensor({std::sqrt(2), 5}), 1e-6);
        CHECK_CLOSE(rows.stddev(1) / scale, tensor({1, 0.5}), 1e-6);
        CHECK_CLOSE(gradient_at(rows, [](const Var& v) { return v.norm(1); }),
                    tensor({{std::sqrt(0.5), -std::sqrt(0.5)}, {0.6, 0.8}}), 1e-6);
    }
    CHECK_SAME(tensor({{inf, 1}, {not_a_number, 1}, {0, 0}}).norm(1), tensor({inf, not_a_number, 0}));
    CHECK_SAME(tensor({-inf}).logsumexp(), tensor({-inf}));
    CHECK_CLOSE(tensor({{1000, 1000}, {-1000, -inf}, {inf, 1}, {not_a_number, 1}}).logsumexp(1),
                tensor({1000 + std::log(2), -1000, inf, not_a_number}), 1e-7);
}

TEST_CASE("reductions of nothing") {
    const Tensor x = Tensor::zeros({0, 2});
    for (const Tensor& result : {x.mean(0), x.variance(0), x.stddev(0)})
        CHECK_SAME(result, tensor({not_a_number, not_a_number}));
    for (const Tensor& result : {x.sum(0), x.norm(0), x.any(0)}) CHECK_SAME(result, tensor({0, 0}));
    for (const Tensor& result : {x.product(0), x.all(0)}) CHECK_SAME(result, tensor({1, 1}));
    CHECK_SAME(x.logsumexp(0), tensor({-inf, -inf}));
    CHECK_ERROR(ShapeError, x.max(0), "max", "empty", "(0, 2)");
    CHECK_ERROR(ShapeError, x.argmin(0), "argmin", "empty", "(0, 2)");
}

TEST_CASE("NaN is the extreme wherever it stands") {
    for (const DType dtype : {F32, F64}) {
        for (int place = 0; place < 70; ++place) {
            Tensor x = Tensor::arange(0, 140, dtype).reshape(2, 70);
            x.set({0, place}, not_a_number);
            x.set({0, 69}, not_a_number);
            for (const Tensor& y : {x.transpose(), x.transpose().clone()}) {
                CHECK_SAME(y.max(0), tensor({not_a_number, 139}));
                CHECK_SAME(y.min(0), tensor({not_a_number, 70}));
                CHECK_SAME(y.argmax(0), tensor({place, 69}));
                CHECK_SAME(y.argmin(0), tensor({place, 0}));
            }
        }
    }
    CHECK_SAME(tensor({-inf, -inf}).max(), tensor({-inf}));
    CHECK_SAME(tensor({-inf, -inf}).argmax(0), tensor(0));
}

TEST_CASE("softmax along every axis") {
    Inputs inputs;
    for (const Shape& shape : {Shape{1}, Shape{3, 5, 9}, Shape{17, 600}}) {
        for (int axis = 0; axis < shape.rank(); ++axis) {
            const Tensor x = inputs.reals(shape, -9, 9).f32();
            const Tensor logs = log_probabilities(Array(x), axis).tensor();
            for (const Tensor& y : {x, layouts(x.f64())[1]}) {
                CHECK_CLOSE(log_softmax(y, axis), logs, y.dtype() == F32 ? 1e-6 : 1e-14);
                CHECK_CLOSE(softmax(y, axis).f64().log(), logs, y.dtype() == F32 ? 1e-6 : 1e-14);
            }
        }
    }
    CHECK_SAME(tensor({1e30, 1e30, -inf, 0}).softmax(), tensor({0.5, 0.5, 0, 0}));
    CHECK_CLOSE(tensor({1e8, 1e8, -inf}).log_softmax(), tensor({-std::log(2), -std::log(2), -inf}), 1e-7);
}

TEST_CASE("sort and topk are stable, and put NaN at the top") {
    Inputs inputs;
    for (const DType dtype : {F32, F64, I8}) {
        const Tensor x = inputs.whole({3, 100, 4}, dtype, -20, 20);
        for (const int axis : {0, 1, 2}) {
            for (const bool descending : {false, true}) {
                const Array places = sort_order(Array(x), axis, descending);
                const Tensor order = places.tensor(), expected = gathered(Array(x), places, axis).tensor();
                const auto [values, indices] = sort(x, axis, descending);
                CHECK((values.dtype() == dtype && indices.dtype() == I64));
                CHECK_SAME(values, expected);
                CHECK_SAME(indices, order);
                if (descending) CHECK_SAME(topk(x, 3, axis).indices, order.narrow(axis, 0, 3));
            }
        }
    }
    const Tensor x = tensor({2, not_a_number, inf, -1, not_a_number});
    CHECK_SAME(x.sort(0).indices, tensor({3, 0, 2, 1, 4}));
    CHECK_SAME(x.topk(3, 0).values, tensor({not_a_number, not_a_number, inf}));
    CHECK_SAME(x.topk(0, 0).values, tensor({}));
}

TEST_CASE("gradients at ties and zeros") {
    CHECK_DERIVATIVES(x.product(1), tensor({{4, 0, 2}, {0, 0, 3}}));
    const Tensor x = tensor({{1, 3, 3}, {3, 1, 1}});
    CHECK_SAME(gradient_at(x, [](const Var& v) { return v.max(); }), tensor({{0, 1, 0}, {0, 0, 0}}));
    CHECK_SAME(gradient_at(x, [](const Var& v) { return v.min(1); }), tensor({{1, 0, 0}, {0, 1, 0}}));
    CHECK_SAME(x.max_axis_backward(tensor({inf, 7}), 1), tensor({{0, inf, 0}, {7, 0, 0}}));
    CHECK_SAME(gradient_at(tensor({4, 0}), [](const Var& v) { return v.product(); }), tensor({0, 4}));
    CHECK_SAME(gradient_at(tensor({0, 0}), [](const Var& v) { return v.norm(); }), tensor({0, 0}));
    CHECK_SAME(gradient_at(tensor({2, 2}), [](const Var& v) { return v.stddev(); }), tensor({0, 0}));
    CHECK_SAME(gradient_at(tensor({-inf, 0}), [](const Var& v) { return v.logsumexp(); }), tensor({0, 1}));
}

} // namespace test_reductions
