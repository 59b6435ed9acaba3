// Exact products and convolutions of bytes, as a user calls them. test_integer_kernel.cpp has the edges of the kernels.
#include "support.hpp"

namespace integer_products {

using namespace support;

Tensor numbers(const std::vector<int>& values, const Shape& shape, DType dtype) {
    return Tensor::from(values, shape).dtype(dtype);
}

Tensor random_bytes(Inputs& random, const Shape& shape, DType dtype) {
    return dtype == I8 ? random.whole(shape, I8, -128, 127) : random.whole(shape, U8, 0, 255);
}

/// Rounds halves to the even neighbour.
Tensor rescaled_by_steps(const Tensor& sums, const Tensor& scale, int zero_point, int lowest, int highest) {
    const Tensor scaled = sums.f32() * scale;
    std::vector<double> values = values_of(scaled);
    for (double& value : values) value = std::clamp<double>(std::nearbyint(value) + zero_point, lowest, highest);
    return Tensor::from(values, scaled.shape());
}

TEST_CASE("integer_matmul: vectors, batches, broadcasting and strides, for each pair of dtypes") {
    Inputs random;
    const std::pair<Shape, Shape> shapes[] = {{{70}, {70}},
                                              {{300}, {300}},
                                              {{70}, {3, 70, 21}},
                                              {{2, 9, 70}, {70}},
                                              {{2, 3, 5, 33}, {33, 18}},
                                              {{4, 1, 70}, {70, 18}},
                                              {{2, 1, 7, 9}, {3, 9, 20}},
                                              {{2, 3, 2, 9}, {2, 1, 9, 20}},
                                              {{5, 2, 3}, {5, 3, 2}},
                                              {{2, 4, 0}, {2, 0, 3}},
                                              {{0, 4, 5}, {5, 3}},
                                              {{4, 5}, {5, 0}}};
    int turn = 0;
    for (const auto& [left, right] : shapes)
        for (const DType a_type : {I8, U8})
            for (const DType b_type : {I8, U8}) {
                const Tensor a = random_bytes(random, left, a_type), b = random_bytes(random, right, b_type);
                const Tensor c = integer_matmul(layouts(a)[static_cast<std::size_t>(turn % 4)],
                                                layouts(b)[static_cast<std::size_t>(turn / 3 % 4)]);
                ++turn;
                CHECK(c.dtype() == I32);
                CHECK_SAME(c, a.f64().matmul(b.f64()));
            }
    const Tensor row = random_bytes(random, {1, 70}, U8), column = random_bytes(random, {70, 1}, I8);
    CHECK_SAME(integer_matmul(row.broadcast_to({2, 8, 70}), Var(column.broadcast_to({70, 9}))),
               row.f64().matmul(column.f64()).broadcast_to({2, 8, 9}));
}

TEST_CASE("integer_matmul: zero points, biases and scales broadcast, over batches too") {
    Inputs random;
    const Tensor a = random_bytes(random, {2, 3, 5, 40}, U8);
    const Shape rows[] = {{}, {5}, {3, 5, 1}, {2, 3, 5, 1}, {2, 1, 1, 1}};
    const Shape results[] = {{}, {19}, {5, 1}, {2, 3, 5, 19}, {3, 1, 1}};
    for (const bool is_batched : {false, true})
        for (std::size_t i = 0; i < 25; ++i) {
            const Tensor b = random_bytes(random, is_batched ? Shape(2, 1, 40, 19) : Shape(40, 19), I8);
            const Tensor a_zero = random_bytes(random, rows[i % 5], U8);
            const Tensor b_zero = random.whole(is_batched ? Shape(2, 1, 1, 19) : Shape(19), I64, -128, 127);
            const Tensor bias = random.whole(results[i / 5], I32, -9999, 9999);
            const Tensor scale = random.reals(results[(i + i / 5) % 5], 1e-4, 1e-3).f32();
            const Tensor sums = (a.f64() - (i % 5 == 1 ? a_zero.unsqueeze(1) : a_zero)).matmul(b.f64() - b_zero) + bias;
            const IntegerOptions options = IntegerOptions().zero_points(a_zero, b_zero).bias(bias);
            CHECK_SAME(integer_matmul(a, b, options), sums);
            CHECK_SAME(integer_matmul(a, b, options.rescale(scale, -3, I8)),
                       rescaled_by_steps(sums, scale, -3, -128, 127));
        }

    // The options follow the shape of the result, which lacks an axis for each vector.
    const Tensor vector = random_bytes(random, {40}, I8), bias = random.whole({3, 5}, I32, -99, 99);
    const Tensor sums = (a.f64() - 9).matmul(vector.f64() + 4) + bias;
    CHECK_SAME(integer_matmul(a, vector, IntegerOptions().zero_points(9, -4).bias(bias)), sums);
    CHECK_SAME(integer_matmul(vector, a.transpose(), IntegerOptions().zero_points(-4, 9).bias(bias)), sums);
    CHECK_SAME(integer_matmul(Tensor::zeros({3, 0}, U8), Tensor::zeros({0, 5}, I8), IntegerOptions().bias(bias)), bias);
}

TEST_CASE("integer products: nothing saturates, and a sum beyond I32 wraps around") {
    for (const Int depth : {65793, 65794}) { // the last that fits, and the first that does not
        const Tensor a = Tensor::full({7, depth}, 255, U8), b = Tensor::full({depth, 2}, -128, I8);
        const Int expected = -255 * 128 * depth + (depth == 65793 ? 0 : Int{1} << 32);
        CHECK_SAME(integer_matmul(a, b), Tensor::full({7, 2}, expected, I64));
        CHECK_SAME(integer_matmul(a[0], a[1].dtype(I8).full_like(-128)), Tensor::full({}, expected, I64));
        CHECK_SAME(integer_conv1d(a.narrow(0, 0, 1), b.transpose().unsqueeze(1)), Tensor::full({2, 1}, expected, I64));
    }
    // The raw products leave I32, and the zero points bring the sum back.
    const Tensor high = Tensor::full({2, 140000}, 255, U8);
    CHECK_SAME(integer_matmul(high, high.transpose(), IntegerOptions().zero_points(254, 253)),
               Tensor::full({2, 2}, 280000, I64));
}

TEST_CASE("integer products: halves go to the even neighbour before the zero point is added") {
    for (const Int copies : {1, 40}) { // the plain loop, and the vectors
        const Tensor a = Tensor::ones({copies, 1}, U8), b = numbers({-128, -5, -3, -1, 1, 3, 5, 127}, {1, 8}, I8);
        const auto check = [&](const IntegerOptions& options, DType dtype, const std::vector<int>& expected) {
            const Tensor c = integer_matmul(a, b, options);
            CHECK(c.dtype() == dtype);
            CHECK_SAME(c, numbers(expected, {8}, dtype).broadcast_to({copies, 8}));
        };
        check(IntegerOptions().rescale(0.5, 1, I8), I8, {-63, -1, -1, 1, 1, 3, 3, 65});
        check(IntegerOptions().rescale(0.5, Tensor::full({1}, 201, U8), U8), U8,
              {137, 199, 199, 201, 201, 203, 203, 255});
        check(IntegerOptions().clamp(10, 999).rescale(2, 10, U8), U8, {10, 10, 10, 10, 12, 16, 20, 255});
        check(IntegerOptions().rescale(1e38, 0, I8), I8, {-128, -128, -128, -128, 127, 127, 127, 127});
        check(IntegerOptions().rescale(1e-12, 7, I8), I8, {7, 7, 7, 7, 7, 7, 7, 7});
    }
}

TEST_CASE("integer convolutions: those of floats, with the zero point as padding") {
    Inputs random;
    const ConvOptions windows[] = {ConvOptions(), ConvOptions().same().stride(2).groups(2),
                                   ConvOptions().padding(1).groups(6),
                                   ConvOptions().padding_before(2, 0).padding_after(1, 3).dilation(2, 3).stride(1, 2)};
    for (const ConvOptions& window : windows)
        for (const DType dtype : {I8, U8}) {
            const Tensor x = random_bytes(random, {2, 6, 7, 11}, dtype),
                         w = random_bytes(random, {12, 6 / window.groups(), 3, 2}, I8);
            const Tensor w_zero = random_bytes(random, {12}, I8), bias = random.whole({12}, I32, -9999, 9999);
            const Tensor scale = random.reals({12}, 1e-4, 3e-3).f32(), filters = w.f64() - w_zero.reshape(12, 1, 1, 1);
            const IntegerOptions options = IntegerOptions().zero_points(100, w_zero).bias(bias);
            const Tensor sums = conv2d(x.f64() - 100, filters, bias.f64(), window).round();
            CHECK_SAME(integer_conv2d(layouts(x)[1], layouts(w)[2], window, options), sums);
            CHECK_SAME(integer_conv2d(x, w, window, options.rescale(scale, 90, U8).clamp(20, 200)),
                       rescaled_by_steps(sums, scale.reshape(12, 1, 1), 90, 20, 200));
            const Tensor signal = x[0].select(1, 0);
            CHECK_SAME(integer_conv1d(signal, w.select(2, 0), window, options),
                       conv1d(signal.f64() - 100, filters.select(2, 0), bias.f64(), window).round());
        }
    const Tensor bias = numbers({4, -5}, {2}, I32);
    CHECK_SAME(integer_conv1d(Tensor::zeros({0, 3}, U8), Tensor::zeros({2, 0, 3}, I8), {}, IntegerOptions().bias(bias)),
               bias.reshape(2, 1));
    // Memory does not grow with the padding that no window reads.
    const ConvOptions sparse = ConvOptions().dilation(1 << 30).padding(1 << 30);
    CHECK_SAME(integer_conv2d(Tensor::ones({2, 2, 2}, U8), Tensor::ones({1, 2, 3, 3}, I8), sparse),
               Tensor::full({1, 2, 2}, 2));
}

TEST_CASE("integer products: errors name the call and the cause") {
    const Tensor a = Tensor::ones({2, 3}, U8), b = Tensor::ones({3, 4}, I8), three = Tensor::ones({3}, I32);
    const Tensor filters = Tensor::ones({4, 2, 1}, I8);
    const IntegerOptions none;
    CHECK_ERROR(DTypeError, integer_matmul(a.f32(), b), "integer_matmul", "I8 or U8", "F32");
    CHECK_ERROR(ShapeError, integer_matmul(a, a), "integer_matmul", "inner extents");
    CHECK_ERROR(Error, integer_matmul(a, b, none.zero_points(-1, 0)), "-1", "U8");
    CHECK_ERROR(Error, integer_matmul(a, b, none.zero_points(0, Tensor::full({4}, 128, U8))), "128", "I8");
    CHECK_ERROR(DTypeError, integer_matmul(a, b, none.zero_points(Tensor::ones({}), 0)), "zero point", "F32");
    CHECK_ERROR(ShapeError, integer_matmul(a, b, none.zero_points(three, 0)), "each row");
    CHECK_ERROR(ShapeError, integer_matmul(a, b, none.zero_points(0, three)), "each column");
    CHECK_ERROR(ShapeError, integer_matmul(a, b, none.bias(three)), "bias", "(2, 4)");
    CHECK_ERROR(DTypeError, integer_matmul(a, b, none.bias(Tensor::ones({4}))), "bias", "I32");
    CHECK_ERROR(DTypeError, none.rescale(1, 0, F32), "rescale", "F32");
    CHECK_ERROR(Error, integer_matmul(a, b, none.rescale(not_a_number, 0, I8)), "finite");
    CHECK_ERROR(Error, integer_matmul(a, b, none.rescale(Tensor(), 0, I8)), "rescale", "undefined");
    CHECK_ERROR(Error, integer_matmul(a, b, none.rescale(1, 128, I8)), "128", "I8");
    CHECK_ERROR(Error, integer_matmul(a, b, none.clamp(0, 6)), "integer_matmul", "no rescale");
    CHECK_ERROR(Error, integer_matmul(a, b, none.rescale(1, 0, I8).clamp(128, 200)), "clamp", "I8");
    CHECK_ERROR(ShapeError, integer_conv1d(a, filters, {}, none.zero_points(three, 0)), "integer_conv1d",
                "one zero point");
    CHECK_ERROR(ShapeError, integer_conv1d(a, filters, {}, none.rescale(three, 0, U8)), "scale", "(4)");
    CHECK_ERROR(ShapeError, integer_conv2d(a, filters), "integer_conv2d", "rank 4");
}

} // namespace integer_products
