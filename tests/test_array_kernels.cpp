// Each path of the elementwise, copying and reducing kernels, at the sizes where it begins and ends.
#include "nablatensor.hpp"

#include "support.hpp"

namespace array_kernel_tests {

using namespace support;

/// Quicker than CHECK_SAME, for large tensors.
bool holds(const Tensor& actual, const std::vector<double>& expected) {
    return same_values(actual.to_vector<double>(), expected);
}

TEST_CASE("rows of every short length, with a row or a column repeated") {
    Inputs inputs;
    for (const Int columns : {1, 2, 3, 5, 7, 8, 9, 15, 17, 31, 33, 49, 64, 100, 131, 523}) {
        for (const Int rows : {Int{1}, Int{2}, Int{9}, 4500 / columns}) {
            const DType dtype = (rows + columns) % 3 == 0 ? F64 : F32;
            const Tensor x = inputs.whole({rows, columns}, dtype);
            const std::vector<double> xs = x.to_vector<double>();
            for (const Shape& shape : {Shape{rows, 1}, Shape{1, columns}, Shape{rows, columns}}) {
                INFO(text(x.shape(), " with ", shape));
                const Tensor y = inputs.whole(shape, dtype), mask = y.gt(0);
                const std::vector<double> ys = y.to_vector<double>();
                std::vector<double> differences, below, chosen, magnitudes;
                for (Int i = 0; i < x.numel(); ++i) {
                    const double a = xs[static_cast<std::size_t>(i)];
                    const double b = ys[static_cast<std::size_t>(i / columns % shape[0] * shape[1] + i % shape[1])];
                    differences.push_back(a - b);
                    below.push_back(a < b);
                    chosen.push_back(b > 0 ? a : 7);
                    magnitudes.push_back(std::abs(b));
                }
                Tensor narrow = Tensor::zeros(x.shape(), I8);
                CHECK((holds(x - y, differences) && holds(x.clone() - y, differences) && holds(x.lt(y), below) &&
                       holds(Op::lt().into(x, y, narrow), below) && holds(where(mask, x, 7), chosen) &&
                       holds(y.broadcast_to(x.shape()).abs(), magnitudes)));
            }
        }
    }
    CHECK_SAME(where(tensor(1, Bool), Tensor::ones({70}), 2), Tensor::ones({70}));
}

TEST_CASE("an output too large for the caches") {
    const Int count = (Int{25} << 18) + 5;
    const Tensor x = Tensor::arange(0, count, F32), y = x * 2;
    const float* const values = y.data<float>();
    Int wrong = 0;
    for (Int i = 0; i < count; ++i) wrong += values[i] != static_cast<float>(2 * i);
    CHECK(wrong == 0);
}

TEST_CASE("transposed and permuted copies of narrow and odd shapes") {
    Inputs inputs;
    for (const Shape& shape : {Shape{2, 3, 701}, Shape{2, 701, 3}, Shape{3, 9, 11}, Shape{1, 67, 39}, Shape{5, 4, 150}})
        for (const DType dtype : {F32, F64, I8}) {
            const Tensor x = inputs.whole(shape, dtype, -100, 100);
            for (const Axes& order : {Axes{0, 2, 1}, Axes{1, 0, 2}, Axes{2, 0, 1}})
                CHECK_SAME(x.permute(order).contiguous(), x.permute(order));
        }
}

TEST_CASE("every dtype converts to every other, in long rows and in short ones") {
    Inputs inputs;
    const DType dtypes[] = {F32, F64, F16, BF16, I8, U8, I32, I64, Bool};
    for (const Shape& shape : {Shape{2, 270}, Shape{100, 4}})
        for (const DType from : dtypes) {
            const Tensor x = inputs.whole(shape, F32, 0, 9).dtype(from).narrow(1, 1, shape[1] - 1);
            for (const DType to : dtypes) {
                INFO(text(from, " to ", to));
                const Tensor y = x.dtype(to);
                Int wrong = 0;
                for (Int i = 0; i < x.numel(); ++i) {
                    const Dims position{i % shape[0], i / shape[0]};
                    wrong += y.at(position) != (to == Bool ? std::min(x.at(position), 1.0) : x.at(position));
                }
                CHECK(wrong == 0);
            }
        }
}

TEST_CASE("a conversion in steps saturates floats, wraps integers and rounds once") {
    CHECK_SAME(tensor({300, -300}, F16).dtype(I8), tensor({127, -128}, I8));
    CHECK_SAME(tensor({300, -300}, I32).dtype(I8), tensor({44, -44}, I8));
    // F32 would lose the last 1, and leave a tie that rounds down.
    CHECK(tensor({(1 << 25) + (1 << 17) + 1}, I32).dtype(BF16).item() == (1 << 25) + (1 << 18));
}

TEST_CASE("a float rounds to 16 bits as the same double does") {
    std::vector<float> values;
    for (int twos = -149; twos <= 127; ++twos)
        for (const float fraction : {0.0F, 0x1p-11F, 0x1.004p-11F, 0x3p-11F, 0x1p-8F, 0x3p-8F, 0x1.ffcp-1F})
            values.push_back(std::ldexp(twos % 2 == 0 ? 1 + fraction : -1 - fraction, twos));
    const Tensor x = Tensor::from(values);
    for (const DType dtype : {F16, BF16}) CHECK_SAME(x.dtype(dtype), x.f64().dtype(dtype));
}

TEST_CASE("reductions and softmax down columns of every short width") {
    Inputs inputs;
    for (const Int width : {1, 2, 3, 8, 15, 16, 21, 270}) {
        for (const Int length : {1, 3, 7, 8, 9, 31, 32, 39, 100, width < 4 ? 2100 : 2}) {
            Tensor x = inputs.whole({2, length, width}, length % 2 == 0 ? F32 : F64, -9, 9);
            x.set({1, length / 2, width - 1}, not_a_number);
            x.set({0, length - 1, 0}, 40);
            INFO(text(x.shape()));
            const std::vector<double> xs = x.to_vector<double>();
            const auto at = [&](const Dims& i, Int row) {
                return xs[static_cast<std::size_t>((i[0] * length + row) * width + i[2])];
            };
            const auto sum_of = [&](const auto& term) {
                return tabulate({2, 1, width}, [&](const Dims& i) {
                    double total = 0;
                    for (Int row = 0; row < length; ++row) total += term(at(i, row));
                    return total;
                });
            };
            const Tensor first_max = tabulate({2, 1, width}, [&](const Dims& i) {
                Int best = 0;
                for (Int row = 0; row < length; ++row)
                    if (at(i, row) > at(i, best) || std::isnan(at(i, row))) best = row;
                return best;
            });
            const Tensor sums = sum_of([](double v) { return v; }), squares = sum_of([](double v) { return v * v; });
            CHECK_SAME(x.sum(1, true), sums);
            const Tensor rows = x.transpose().contiguous();
            CHECK_SAME(rows.sum(2), sums.squeeze(1));
            CHECK_SAME(rows.argmax(2), first_max.squeeze(1));
            CHECK_SAME(x.argmax(1), first_max.squeeze(1));
            CHECK_SAME(x.max(1, true), x.gather(first_max, 1));
            const Tensor variances = squares / length - (sums / length).square();
            CHECK_CLOSE(x.variance(1, true), variances, 1e-6);
            CHECK_CLOSE(x[0].variance(0, true), variances[0], 1e-6); // no NaN, so no second attempt
            const Tensor logs = x - sum_of([](double v) { return std::exp(v); }).log();
            CHECK_CLOSE(x.log_softmax(1), logs, 1e-6);
            CHECK_CLOSE(x.softmax(1), logs.exp(), 1e-6);
        }
    }
}

TEST_CASE("many rows of every length about those at which the kernels change") {
    Inputs inputs;
    for (const Int length : {1, 2, 3, 7, 8, 9, 15, 16, 17, 23, 24, 25, 32, 33, 63, 64, 65, 131, 1024, 2049})
        for (const Int rows : {7, 8, 16, 17, 35}) {
            if (length > 1000 && rows > 7) continue;
            Tensor x = inputs.whole({rows, length}, F32, -9, 9);
            x.set({1, length - 1}, 30);
            x.set({2, 0}, 30);
            INFO(text(x.shape()));
            const Tensor exact = x.f64(), weight = inputs.whole({length}, F32), bias = inputs.whole({length}, F32);
            const Tensor logs = exact - exact.exp().sum(1, true).log(), deviations = exact - exact.mean(1, true);
            CHECK_CLOSE(x.log_softmax(1), logs, 1e-6);
            CHECK_CLOSE(x.softmax(1), logs.exp(), 1e-6);
            CHECK_CLOSE(nn::layer_norm(x, weight, bias),
                        deviations / (deviations.square().mean(1, true) + 1e-5).sqrt() * weight + bias, 1e-6);
            // A row's results do not depend on where it stands.
            CHECK_SAME(x.flip(0).softmax(1).flip(0), x.softmax(1));
            CHECK_SAME(nn::layer_norm(x.flip(0), weight, bias).flip(0), nn::layer_norm(x, weight, bias));

            for (Int row = 3; row < 7; ++row) x.set({row, (length - 1) * (row - 3) / 3}, not_a_number);
            const std::vector<double> xs = x.to_vector<double>();
            const Tensor first_max = tabulate({rows, 1}, [&](const Dims& i) {
                const double* const row = xs.data() + i[0] * length;
                Int best = 0;
                for (Int k = 0; k < length; ++k)
                    if (row[k] > row[best] || std::isnan(row[k])) best = k;
                return best;
            });
            CHECK_SAME(x.argmax(1), first_max.squeeze(1));
            CHECK_SAME((-x).argmin(1), first_max.squeeze(1));
            CHECK_SAME(x.max(1, true), x.gather(first_max, 1));
            CHECK_SAME(-(-x).min(1, true), x.gather(first_max, 1));
            CHECK_SAME(x.softmax(1).sum(1).isnan(), x.sum(1).isnan());
        }
}

TEST_CASE("a lone thread gives the same results in both of its directions") {
    const int threads = num_threads();
    set_num_threads(1);
    const Tensor x = Tensor::arange(0, 70001, F32);
    const Tensor sums[] = {x + x, x + x};
    set_num_threads(threads);
    for (const Tensor& sum : sums) CHECK(holds(sum, Tensor::arange(0, 140002, 2, F32).to_vector<double>()));
}

TEST_CASE("infinities and zeros are not taken for NaN by max") {
    Tensor x = Tensor::zeros({100});
    x.set({3}, -inf);
    x.set({40}, inf);
    CHECK_SAME(concat({x.max(), x.min()}), tensor({inf, -inf}));
}

TEST_CASE("variance and layer norm keep their digits at every ratio of mean to spread") {
    Inputs inputs;
    for (const double centre : {0.0, 0.3, 0.5, 2.0, 50.0, 150.0, 1e4}) {
        const Tensor x = (inputs.reals({19, 203}) + centre).f32();
        Tensor deviations = x.f64() - x.f64().mean(1, true);
        const Tensor variances = deviations.square().mean(1, true);
        CHECK_CLOSE(x.variance(1, true), variances, 2e-7);
        CHECK_CLOSE(nn::layer_norm(x), deviations / (variances + 1e-5).sqrt(), 3e-7);
    }
}

} // namespace array_kernel_tests
