// Reductions, scans, softmax and searches against plain loops.
#include "nablatensor.hpp"

#include "support.hpp"

#include <numeric>

using namespace support;

namespace {

using Row = std::vector<double>;

double total(const Row& row) { return static_cast<double>(std::accumulate(row.begin(), row.end(), 0.0L)); }
double average(const Row& row) { return total(row) / static_cast<double>(row.size()); }
double largest(const Row& row) { return *std::max_element(row.begin(), row.end()); }
double smallest(const Row& row) { return *std::min_element(row.begin(), row.end()); }
double product_of(const Row& row) { return std::accumulate(row.begin(), row.end(), 1.0, std::multiplies<>()); }
double length_of(const Row& row) { return std::sqrt(std::inner_product(row.begin(), row.end(), row.begin(), 0.0)); }

double spread(const Row& row) {
    Row squares = row;
    const double centre = average(row);
    for (double& value : squares) value = (value - centre) * (value - centre);
    return average(squares);
}

double log_of_exp_sum(const Row& row) {
    Row powers = row;
    for (double& value : powers) value = std::exp(value);
    return std::log(total(powers));
}

/// The elements that go into each result, and the shape of the results with the axes kept.
struct Groups {
    Shape shape;
    std::vector<Row> rows;

    Groups(const Tensor& x, const Axes& axes) : shape(x.shape()) {
        for (const Int axis : axes) shape = shape.with(axis, 1);
        rows.resize(static_cast<std::size_t>(shape.numel()));
        for_positions(x.shape(), [&](const Dims& position) { rows[row_of(position)].push_back(x.at(position)); });
    }

    std::size_t row_of(const Dims& position) const {
        Int number = 0;
        for (int axis = 0; axis < shape.rank(); ++axis) number = number * shape[axis] + position[axis] % shape[axis];
        return static_cast<std::size_t>(number);
    }

    Tensor each(double (*function)(const Row&)) const {
        return tabulate(shape, [&](const Dims& position) { return function(rows[row_of(position)]); });
    }
};

std::vector<Axes> axis_subsets(int rank) {
    std::vector<Axes> subsets;
    for (int set = 1; set < 1 << rank; ++set) {
        subsets.emplace_back();
        for (int axis = rank - 1; axis >= 0; --axis)
            if ((set >> axis) & 1) subsets.back().push_back(axis % 2 == 0 ? axis : axis - rank);
    }
    return subsets;
}

} // namespace

TEST_CASE("every reduction, over every set of axes, in every layout") {
    Inputs inputs;
    for (const Shape& shape : {Shape{1}, Shape{37}, Shape{5, 9}, Shape{3, 1, 17}, Shape{2, 3, 4, 3}}) {
        for (const DType dtype : {F32, F64, F16, I32}) {
            const Tensor x = dtype == I32 ? inputs.whole(shape, I32, -1, 1) : inputs.reals(shape, -2, 2).dtype(dtype);
            const double tolerance = dtype == F64 ? 1e-14 : 2e-6;
            for (const Axes& axes : axis_subsets(shape.rank())) {
                INFO(text(shape, " ", dtype, " over ", axes));
                const Groups groups(x, axes);
                Dims dropped;
                for (int axis = 0; axis < shape.rank(); ++axis)
                    if (std::none_of(axes.begin(), axes.end(),
                                     [&](Int a) { return a == axis || a == axis - x.rank(); }))
                        dropped.push_back(shape[axis]);
                for (const Tensor& y : layouts(x)) {
                    CHECK_CLOSE(sum(y, axes), groups.each(total).reshape(dropped), tolerance);
                    CHECK_CLOSE(mean(y, axes, true), groups.each(average), tolerance);
                    CHECK_SAME(max(y, axes, true), groups.each(largest));
                    CHECK_SAME(min(y, axes), groups.each(smallest).reshape(dropped));
                    CHECK_CLOSE(product(y, axes, true), groups.each(product_of), tolerance);
                    CHECK_CLOSE(variance(y, axes, true), groups.each(spread), tolerance);
                    CHECK_CLOSE(stddev(y, axes), groups.each(spread).sqrt().reshape(dropped), tolerance);
                    CHECK_CLOSE(norm(y, axes, true), groups.each(length_of), tolerance);
                    CHECK_CLOSE(logsumexp(y, axes), groups.each(log_of_exp_sum).reshape(dropped), tolerance);
                    CHECK_SAME(y.gt(0).any(axes, true), groups.each(largest).gt(0));
                    CHECK_SAME(all(y.gt(0), axes, true), groups.each(smallest).gt(0));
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
            const Groups groups(x, axis);
            const Tensor sums = groups.each(total), maxima = groups.each(largest), norms = groups.each(length_of);
            const Tensor first_max = groups.each([](const Row& row) {
                return static_cast<double>(std::max_element(row.begin(), row.end()) - row.begin());
            });
            const Tensor first_min = groups.each([](const Row& row) {
                return static_cast<double>(std::min_element(row.begin(), row.end()) - row.begin());
            });
            Row running(groups.rows.size());
            const Tensor scan = tabulate(shape, [&](const Dims& i) { return running[groups.row_of(i)] += x.at(i); });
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

TEST_CASE("the shapes and dtypes of reductions") {
    const Tensor x = tensor({{1, 2}, {3, 6}});
    for (const Tensor& result : {sum(x), mean(x), max(x), min(x), product(x), variance(x), stddev(x), norm(x),
                                 logsumexp(x), x.any(), all(x), tensor(2).sum(), tensor(2).variance()})
        CHECK(result.shape() == Shape{1});
    CHECK_SAME(x.variance(), tensor({3.5}));
    CHECK_SAME(variance(x, 1, false, 1), tensor({0.5, 4.5}));
    CHECK_CLOSE(stddev(x, 0, true, 1), tensor({{2, 8}}).sqrt(), 1e-7);
    CHECK_SAME(tensor({5}).variance(0, false, 1), tensor(not_a_number));
    CHECK_SAME(sum_axis0(x), tensor({4, 8}));
    CHECK_SAME(tensor({1, 2}).broadcast_to({5, 2}).sum(0), tensor({5, 10}));
    CHECK_SAME(Tensor::full({300}, 255, U8).sum(), tensor({76500}));
    CHECK_SAME(Tensor::ones({300}, Bool).sum(), tensor({300}));
    CHECK((x.dtype(I8).sum().dtype() == I64 && x.dtype(I8).max().dtype() == I8 && x.dtype(I8).mean().dtype() == F32));
    CHECK((x.dtype(F16).sum().dtype() == F32 && x.any().dtype() == Bool && x.argmax(0).dtype() == F32));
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
    CHECK_SAME(x.mean(1), tensor({}));
    CHECK_SAME(x.max(1), tensor({}));
    CHECK_SAME(x.argmax(1), tensor({}));
    for (const Tensor& result : {x.mean(0), x.variance(0), x.stddev(0)})
        CHECK_SAME(result, tensor({not_a_number, not_a_number}));
    for (const Tensor& result : {x.sum(0), x.norm(0), x.any(0)}) CHECK_SAME(result, tensor({0, 0}));
    for (const Tensor& result : {x.product(0), x.all(0)}) CHECK_SAME(result, tensor({1, 1}));
    CHECK_SAME(x.logsumexp(0), tensor({-inf, -inf}));
    CHECK_SAME(Tensor::zeros({2, 3, 0}).sum({0, 2}), tensor({0, 0, 0}));
    CHECK_SAME(Tensor::zeros({0, 3, 2}).sum({0, 2}), tensor({0, 0, 0}));
    CHECK_SAME(Tensor::zeros({0, 3, 2}).norm({0, 2}), tensor({0, 0, 0}));
    for (const Tensor& result : {x.cumsum(0), x.softmax(0), x.sort(0).values}) CHECK_SAME(result, x);
    CHECK_SAME(gradient_at(x, [](const Var& v) { return v.product(0) + v.mean(0) + v.max(1).sum(); }), x);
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
            const Tensor totals = Groups(x, axis).each(log_of_exp_sum);
            const Tensor logs = tabulate(shape, [&](const Dims& i) { return x.at(i) - broadcast_at(totals, i); });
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
            const Groups groups(x, axis);
            for (const bool descending : {false, true}) {
                const Tensor order = tabulate(x.shape(), [&](const Dims& i) {
                    const Row& row = groups.rows[groups.row_of(i)];
                    std::vector<std::pair<double, std::size_t>> keys;
                    for (const double value : row) keys.emplace_back(descending ? -value : value, keys.size());
                    const auto wanted = keys.begin() + static_cast<std::ptrdiff_t>(i[axis]);
                    std::nth_element(keys.begin(), wanted, keys.end());
                    return wanted->second;
                });
                const Tensor expected = tabulate(
                    x.shape(), [&](const Dims& i) { return x.at(i.with(axis, static_cast<Int>(order.at(i)))); });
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

TEST_CASE("derivatives of reductions") {
    Inputs inputs;
    const Tensor a = inputs.reals({2, 3, 2}, -2, 2);
#define CHECK_REDUCTION(name) CHECK_DERIVATIVES(x.name() + x.name(1).unsqueeze(1) + x.name({0, -1}, true), a)
    CHECK_REDUCTION(sum);
    CHECK_REDUCTION(mean);
    CHECK_REDUCTION(max);
    CHECK_REDUCTION(min);
    CHECK_REDUCTION(product);
    CHECK_REDUCTION(variance);
    CHECK_REDUCTION(stddev);
    CHECK_REDUCTION(norm);
    CHECK_REDUCTION(logsumexp);
    CHECK_DERIVATIVES(x.variance(1, false, 1) + x.stddev(1, false, 1), a);
    CHECK_DERIVATIVES(x.sum() * x.max() * x.product() + x.norm() + x.logsumexp(), tensor(0.7));
    CHECK_DERIVATIVES(x.product(1), tensor({{4, 0, 2}, {0, 0, 3}}));
    CHECK_DERIVATIVES(x.cumsum(1), a);
    CHECK_DERIVATIVES(x.softmax() + x.softmax(1), a);
    CHECK_DERIVATIVES(x.log_softmax() + x.log_softmax(0), a);
    CHECK_DERIVATIVES(x.sort(1).values + x.topk(1, 0).values, a);
    CHECK_DERIVATIVES(max_axis_backward(x, y, 1), a, inputs.reals({2, 2}));
}

TEST_CASE("gradients at ties and zeros") {
    const Tensor x = tensor({{1, 3, 3}, {3, 1, 1}});
    CHECK_SAME(gradient_at(x, [](const Var& v) { return v.max(); }), tensor({{0, 1, 0}, {0, 0, 0}}));
    CHECK_SAME(gradient_at(x, [](const Var& v) { return v.min(1); }), tensor({{1, 0, 0}, {0, 1, 0}}));
    CHECK_SAME(x.max_axis_backward(tensor({inf, 7}), 1), tensor({{0, inf, 0}, {7, 0, 0}}));
    CHECK_SAME(gradient_at(tensor({4, 0}), [](const Var& v) { return v.product(); }), tensor({0, 4}));
    CHECK_SAME(gradient_at(tensor({0, 0}), [](const Var& v) { return v.norm(); }), tensor({0, 0}));
    CHECK_SAME(gradient_at(tensor({2, 2}), [](const Var& v) { return v.stddev(); }), tensor({0, 0}));
    CHECK_SAME(gradient_at(tensor({-inf, 0}), [](const Var& v) { return v.logsumexp(); }), tensor({0, 1}));
}
