// The statistics at larger sizes than the table of operations has, at extreme values, and with bad arguments.
#include "nablatensor.hpp"

#include "operations/statistics.hpp"

#include <numeric>

namespace test_statistics {

using namespace operations;

Tensor stable_order(const Tensor& x, bool descending) {
    const std::vector<double> values = values_of(x);
    std::vector<std::size_t> order(values.size());
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](std::size_t i, std::size_t j) {
        const double a = values[descending ? j : i], b = values[descending ? i : j];
        const bool is_tie = a == b || (std::isnan(a) && std::isnan(b));
        return is_tie ? i < j : a < b || std::isnan(b);
    });
    return Tensor::from(order);
}

TEST_CASE("long rows sort and select as a stable sort by comparisons does, however their values are spread") {
    Inputs random;
    for (const Int length : {25, 300, 5001}) {
        const Tensor even = random.reals({length}), tied = random.whole({length});
        const Tensor special =
            tensor({not_a_number, -not_a_number, inf, -inf, 0.0, -0.0, 1e-30, -1e30, 1.0}).take(tied + 4);
        for (const Tensor& x : {even, even.f32(), even.dtype(F16), tied.dtype(I8), (even * 1e15).dtype(I64), special,
                                special.f64(), (even * 700).exp(), 1 + even * 1e-13, even.cumsum(0).abs().cumsum(0)}) {
            for (const bool descending : {false, true}) {
                const Tensor order = stable_order(x, descending);
                CHECK_SAME(x.argsort(0, descending), order);
                for (const Int k : {Int{1}, Int{5}, length / 5, length / 2})
                    CHECK_SAME(x.topk(k, 0, descending).indices, order.narrow(0, 0, k));
            }
        }
        for (const Tensor& x : {even, tied})
            for (const double q : {0.0, 0.01, 0.2, 0.5, 0.77, 1.0})
                CHECK_CLOSE(x.quantile(q), tensor({quantile_in(values_of(x), q)}, F64), 1e-15);
    }
    const Int most = std::numeric_limits<Int>::max();
    const Tensor ends = Tensor::from(std::vector<Int>{most, most - 1, -most - 1, 0}).broadcast_to({8, 4}).flatten();
    CHECK_SAME(ends.argsort().slice(0, 0, 32, 8), tensor({2, 3, 1, 0}));
}

TEST_CASE("threads change no statistic") {
    Inputs random;
    const Tensor x = random.reals({700, 100}).f32();
    const auto results = [&](int count) {
        const Threads threads(count);
        return std::vector<Tensor>{x.argsort(),  x.topk(3, 0).indices, x.sort().values.searchsorted(x),
                                   x.cumprod(1), x.logcumsumexp(0),    x.cdist(x.narrow(0, 0, 50))};
    };
    const std::vector<Tensor> alone = results(1), shared = results(3);
    for (std::size_t i = 0; i < alone.size(); ++i) CHECK_SAME(shared[i], alone[i]);
}

TEST_CASE("quantiles of NaN, infinities and huge values") {
    const Tensor rows =
        tensor({{1.0, 2.0, 3.0, not_a_number}, {1.0, inf, inf, inf}, {-inf, -inf, 1.0, 2.0}, {-inf, 1.0, 2.0, inf}});
    CHECK_SAME(rows.median(1), tensor({not_a_number, inf, -inf, 1.5}));
    CHECK_SAME(rows.quantile(0.75, 1), tensor({not_a_number, inf, 1.25, inf}));
    CHECK_SAME(rows.quantile(0, 1), tensor({not_a_number, 1.0, -inf, -inf}));
    CHECK_SAME(tensor({0x1p1023, 0x1.8p1023}, F64).median(), tensor({0x1.4p1023}, F64));
    CHECK_SAME(tensor({-0x1p1023, 0x1p1023}, F64).quantile(0.25), tensor({-0x1p1022}, F64));
    CHECK_SAME(tensor({0.1, 0.1}, F64).quantile(0.3), tensor({0.1}, F64));
    CHECK_SAME(tensor({100, 120}, I8).median(), tensor({110}));
}

TEST_CASE("several quantiles stand along a new first axis, and have a gradient by q") {
    const Tensor x = tensor({{8, 0, 2}, {1, 5, 3}});
    CHECK_SAME(x.quantile({0, 0.5, 1}), tensor({0.0, 2.5, 8.0}));
    CHECK_SAME(quantile(x, std::vector<double>{1, 0.25}, 1, true), tensor({{{8}, {5}}, {{1}, {2}}}));
    CHECK_SAME(x.quantile(tensor(0.75), -1), tensor({5, 4}));
    CHECK_SAME(gradient_at(tensor({0.25, 0.75}), [&](const Var& q) { return x.quantile(q, 1); }), tensor({8, 16}));
    CHECK_SAME(tensor({{1.0, inf}, {1.0, not_a_number}}).quantile({0, 0.5}, 1),
               tensor({{1.0, not_a_number}, {inf, not_a_number}}));
    CHECK_ERROR(Error, x.quantile({25, 75}), "quantile", "0 to 1");
    CHECK_ERROR(ShapeError, x.quantile(x), "quantile", "vector");
}

TEST_CASE("searching and counting at the edges") {
    const Tensor sorted = tensor({-inf, 0.0, 0.1, 0.1, inf, not_a_number}),
                 sought = tensor({-inf, -0.0, inf, not_a_number});
    CHECK_SAME(sorted.searchsorted(sought), tensor({0, 1, 4, 5}));
    CHECK_SAME(sorted.searchsorted(sought, true), tensor({1, 2, 5, 6}));
    CHECK_SAME(searchsorted(sorted, 0.1, true), tensor(4));
    CHECK_SAME(tensor({1, 2, 3}, U8).searchsorted(2.5), tensor(2));
    CHECK_SAME(tensor({1, 2, 3}, U8).searchsorted(257), tensor(3));

    CHECK_SAME(tensor({not_a_number, 2.0, -0.0, 0.0, not_a_number}).unique(),
               tensor({0.0, 2.0, not_a_number, not_a_number}));
    CHECK_SAME(gradient_at(tensor({3, 1, 3}), [](const Var& x) { return x.unique(); }), tensor({1, 1, 0}));
    CHECK_SAME(tensor({1, 0, 1}, Bool).bincount(), tensor({1, 2}));
    CHECK(tensor({0, 0, 0}).bincount(tensor({0x1p24, 1, 1}), 9).at({0}) == 0x1p24 + 2);

    // The expected counts are NumPy's. Its fourth edge is a little above 0.3 in F64.
    const Tensor tenths = tensor({0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, not_a_number, -inf}, F64);
    CHECK_SAME(tenths.histogram(10, 0, 1).counts, tensor({1, 1, 2, 0, 1, 2, 1, 0, 1, 2}));
    CHECK_SAME(tenths.f32().histogram(10, 0, 1).counts, tensor({1, 1, 1, 1, 1, 1, 1, 1, 1, 2}));
    const auto [counts, edges] = histogram(tensor({3, 3}, I32), 2);
    CHECK_SAME(counts, tensor({0, 2}));
    CHECK_SAME(edges, tensor({2.5, 3.0, 3.5}));
    CHECK_SAME(Tensor::zeros({0}).histogram(2).edges, tensor({0.0, 0.5, 1.0}));
    CHECK_SAME(tensor({-0x1p127, 0x1p127}).histogram(2).edges, tensor({-0x1p127, 0.0, 0x1p127}));
}

TEST_CASE("scans with zeros, infinities and a wide range") {
    CHECK_SAME(gradient_at(tensor({2, 0, 3, 0, 5}), [](const Var& x) { return x.cumprod(0); }),
               tensor({1, 8, 0, 0, 0}));
    CHECK_DERIVATIVES(x.cumprod(0), tensor({2, 0, 3, 0, 5}, F64));
    CHECK_SAME(tensor({0x1p600, 0x1p600, 0x1p-900, 0x1p-900, 0x1p-900, 0x1p900}, F64).cumprod(0),
               tensor({0x1p600, inf, 0x1p300, 0x1p-600, 0.0, 0x1p-600}, F64));

    const auto running = [](const Var& x) { return x.logcumsumexp(0); };
    CHECK_SAME(running(tensor({-inf, -inf, 1.0, -inf, inf, 2.0, inf, not_a_number, 1.0})),
               tensor({-inf, -inf, 1.0, 1.0, inf, inf, inf, not_a_number, not_a_number}));
    CHECK_CLOSE(running(tensor({0, -50}, F64)) * std::exp(50), tensor({0, 1}), 1e-14);
    CHECK_SAME(gradient_at(tensor({-inf, 1e30, -inf, 1e30}), running), tensor({0.0, 2.5, 0.0, 0.5}));
    CHECK_DERIVATIVES((x + tensor({-inf, 0.0, -inf, 900.0, 900.0})).logcumsumexp(0).narrow(0, 1, 4) -
                          x.narrow(0, 1, 1) - tensor({0, 0, 900, 900}),
                      tensor({1, 2, 3, 1, 1}, F64));
    const Tensor ramp = Tensor::linspace(0, 1, 100000);
    CHECK_CLOSE(ramp.logcumsumexp(0).narrow(0, 99999, 1), ramp.f64().logsumexp(), 1e-7);

    CHECK_SAME(tensor({1.0, 3.0, 3.0, not_a_number, 5.0}).cummax(0).indices, tensor({0, 1, 2, 3, 3}));
    for (const Tensor& y : {tensor(2).cumprod(0), tensor(2).logcumsumexp(-1), tensor(2).cummin(0).values})
        CHECK_SAME(y, tensor(2));
    CHECK(tensor({1, 2}).diff(0, std::numeric_limits<Int>::max()).shape() == Shape(0));
}

TEST_CASE("covariances neither cancel nor overflow") {
    const Tensor x = tensor({{0, 1, 2, 5}, {3, 1, 0, 0}}), moments = tensor({{14, -7}, {-7, 6}}, F64) / 3;
    const Tensor correlation = tensor({{1.0, -7 / std::sqrt(84)}, {-7 / std::sqrt(84), 1.0}}, F64);
    CHECK_CLOSE((x + 16000000).cov(), moments, 1e-6);
    CHECK_CLOSE((x.dtype(I32) + 2000000000).cov(), moments, 1e-6);
    CHECK_CLOSE((x * 0x1p62).cov() * 0x1p-124, moments, 1e-6);
    CHECK_CLOSE((x * tensor({{1e37}, {1e-30}})).corrcoef(), correlation, 1e-6);
    CHECK_CLOSE((x.f64() * 1e300).corrcoef(), correlation, 1e-15);
    CHECK_SAME(tensor({{0.1, 0.1, 0.1}, {1.0, 2.0, 3.0}}).corrcoef()[0], tensor({not_a_number, not_a_number}));
    for (const Int count : {0, 1}) CHECK_SAME(Tensor::ones({count}).cov(), tensor(not_a_number));
}

TEST_CASE("cdist keeps the digits of near points, far from the origin and at any scale") {
    Inputs random;
    for (const Int width : {1, 3, 8, 45}) {
        // Two distant clusters, so that no origin is near to all points. The first point of each set is the same.
        const Tensor sides = tabulate({21, 1}, [](const Dims& i) { return i[0] % 2 * 3000 + 1000; });
        const Tensor a = (random.reals({21, width}) + sides).f32(), upstream = random.reals({21, 19}).f32();
        const Tensor b = concat({a.narrow(0, 0, 1), (random.reals({21, width}) + sides).f32().narrow(0, 1, 18)});
        const Var wide_a = Var::leaf(a.f64()), wide_b = Var::leaf(b.f64());
        const Var expected = (wide_a.unsqueeze(1) - wide_b).norm(-1);
        expected.backward(upstream.f64());
        for (const double scale : {1.0, 0x1p100, 0x1p-100}) {
            const Var x = Var::leaf(a * scale), y = Var::leaf(b * scale), found = cdist(x, y);
            found.backward(upstream);
            CHECK_CLOSE(found / scale, expected, 1e-6);
            CHECK(found.at({0, 0}) == 0);
            CHECK_CLOSE(x.grad(), wide_a.grad(), 1e-5);
            CHECK_CLOSE(y.grad(), wide_b.grad(), 1e-5);
        }
        Tensor spoiled = b;
        spoiled.set({17, 0}, not_a_number);
        spoiled.set({18, 0}, inf);
        for (const double p : {1.0, 2.0, 2.5, inf}) {
            const Tensor found = a.cdist(spoiled, p);
            CHECK_CLOSE(found.narrow(1, 0, 17), a.cdist(b, p).narrow(1, 0, 17), 1e-6);
            CHECK_SAME(found.narrow(1, 17, 2), tensor({not_a_number, inf}).broadcast_to({21, 2}));
        }
    }
    CHECK_SAME(tensor({{2000000000}}, I32).cdist(tensor({{2000000003}}, I32)), Tensor::full({1, 1}, 3));
}

TEST_CASE("cdist and its gradient never hold the differences of all pairs") {
    const Tensor points = Inputs().reals({60, 60}).f32(); // those would take 864,000 bytes
    std::vector<char> buffer(500 << 10);
    for (const double p : {1.0, 2.0}) {
        Arena arena(buffer.data(), buffer.size());
        const Arena::Use use(arena);
        const Var x = Var::leaf(points);
        x.cdist(x, p).mean().backward();
        CHECK_CLOSE(x.grad().sum(0), Tensor::zeros({60}), 1e-6); // moving all points together changes nothing
    }
}

TEST_CASE("interp at knots, outside them and at special values") {
    const Tensor knots = tensor({0, 1, 1, 3}), x = tensor({-inf, 0.0, 0.5, 1.0, 2.0, 3.0, inf, not_a_number});
    CHECK_SAME(interp(x, knots, tensor({2, 4, 8, 0})), tensor({2.0, 2.0, 3.0, 8.0, 4.0, 0.0, 0.0, not_a_number}));
    CHECK_SAME(interp(x, knots, tensor({2.0, inf, inf, inf})),
               tensor({2.0, 2.0, inf, inf, inf, inf, inf, not_a_number}));
    CHECK_SAME(gradient_at(x.narrow(0, 0, 7),
                           [&](const Var& at) {
                               return interp(at, knots, tensor({2, 4, 8, 0}));
                           }),
               tensor({0, 2, 2, -4, -4, 0, 0}));
    const Tensor ends = tensor({-0x1p1023, 0x1p1023}, F64);
    CHECK_SAME(interp(ends / 2, ends, ends), ends / 2);
}

TEST_CASE("errors of the statistics name the call and the cause") {
    const Tensor x = tensor({{1, 2}, {3, 4}}), row = tensor({1, 2, 3});
    CHECK_ERROR(ShapeError, Tensor::zeros({0, 2}).argmax(), "argmax", "empty", "(0, 2)");
    CHECK_ERROR(ShapeError, x.argsort(2), "argsort", "axis 2");
    CHECK_ERROR(ShapeError, x.median(2), "median", "axis 2");
    CHECK_ERROR(Error, x.quantile(not_a_number), "quantile", "0 to 1");
    CHECK_ERROR(ShapeError, x.searchsorted(row), "searchsorted", "(2, 2), (3)");
    CHECK_ERROR(ShapeError, (-row).bincount(), "bincount", "negative");
    CHECK_ERROR(DTypeError, (row / 2).bincount(), "bincount", "whole");
    CHECK_ERROR(MemoryError, (row * 1e30).bincount(), "bincount");
    CHECK_ERROR(ShapeError, row.bincount(x), "bincount", "weights");
    CHECK_ERROR(ShapeError, x.histogram(0), "histogram", "0 bins");
    CHECK_ERROR(Error, x.histogram(2, 1, 0), "histogram", "range");
    CHECK_ERROR(Error, (x / 0).histogram(), "histogram", "not finite");
    CHECK_ERROR(ShapeError, x.cumprod(2), "cumprod", "axis 2");
    CHECK_ERROR(ShapeError, x.diff(0, -1), "diff", "negative");
    CHECK_ERROR(ShapeError, x.cdist(row), "cdist", "matrices");
    CHECK_ERROR(ShapeError, x.cdist(row.unsqueeze(0)), "cdist", "2 and 3");
    CHECK_ERROR(Error, x.cdist(x, 0), "cdist", "positive");
    CHECK_ERROR(ShapeError, x.interp(row, x), "interp", "one length");
}

} // namespace test_statistics
