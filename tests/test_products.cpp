// Matmul, einsum, convolution and pooling at extreme values, and their errors. The table of operations has the rest.
#include "nablatensor.hpp"

#include "support.hpp"

using namespace support;

TEST_CASE("matmul multiplies a zero by an infinity, and refuses shapes that do not fit") {
    const Tensor a = Tensor::ones({2, 3, 4}), b = Tensor::ones({2, 4, 5});
    CHECK_SAME(tensor({{0, 1}}).matmul(tensor({{inf, 1}, {1, 1}})), tensor({{not_a_number, 1}}));

    CHECK_ERROR(ShapeError, a.matmul(a), "matmul", "(2, 3, 4), (2, 3, 4)");
    CHECK_ERROR(ShapeError, a.matmul(Tensor::ones({3, 4, 1})), "matmul", "(2, 3, 4)", "(3, 4, 1)");
    CHECK_ERROR(ShapeError, a.matmul(tensor(1)), "matmul", "()");
    CHECK_ERROR(ShapeError, a.batched_matmul(b[0]), "batched_matmul", "(2, 3, 4)", "(4, 5)");
    CHECK_ERROR(ShapeError, a.batched_matmul(b.narrow(0, 0, 1)), "batched_matmul", "(1, 4, 5)");
    CHECK_ERROR(Error, a.matmul(Tensor()), "matmul", "undefined");
}

TEST_CASE("a product does not read what its buffer last held") {
    for (const DType dtype : {F32, F64})
        for (const int size : {1, 5, 17, 67})
            for (const int depth : {0, 1, 35}) {
                const Tensor a = Tensor::ones({size, depth}, dtype), b = Tensor::ones({depth, size + 2}, dtype);
                const Tensor expected = Tensor::full({size, size + 2}, depth);
                Tensor stale = Tensor::full(expected.shape(), not_a_number, dtype);
                stale.close(); // the cache hands this block out next
                CHECK_SAME(a.matmul(b), expected);
            }
}

namespace integer_products {

/// Checks two batches of matrices against sums that wrap around in 64 bits, and then in the result's dtype.
void check_product(const Tensor& a, const Tensor& b) {
    const Tensor c = a.matmul(b);
    const Int items = c.shape()[0], rows = c.shape()[1], columns = c.shape()[2], depth = a.shape()[2];
    const auto left = a.broadcast_to({items, rows, depth}).to_vector<Int>();
    const auto right = b.broadcast_to({items, depth, columns}).to_vector<Int>();
    std::vector<Int> expected;
    for (Int row = 0; row < items * rows; ++row)
        for (Int column = 0; column < columns; ++column) {
            const Int* const across = left.data() + row * depth;
            const Int* const down = right.data() + row / rows * depth * columns + column;
            std::uint64_t sum = 0;
            for (Int k = 0; k < depth; ++k)
                sum += static_cast<std::uint64_t>(across[k]) * static_cast<std::uint64_t>(down[k * columns]);
            expected.push_back(static_cast<Int>(sum));
        }
    INFO(a.dtype(), " ", a.shape(), " times ", b.dtype(), " ", b.shape());
    CHECK(c.to_vector<Int>() == Tensor::from(expected).dtype(c.dtype()).to_vector<Int>());
}

/// From -2^bits to below 2^bits. Near the ends, where the sums of a row are largest, unless `is_spread`.
Tensor draw(const Shape& shape, int bits, DType dtype, bool is_spread, std::mt19937_64& random) {
    std::vector<Int> values;
    const std::uint64_t largest = (std::uint64_t{1} << bits) - 1;
    for (Int i = 0; i < shape.numel(); ++i) {
        const auto magnitude = static_cast<Int>(is_spread ? random() & largest : largest - random() % 2);
        values.push_back((is_spread ? random() % 2 == 0 : i < shape.numel() / 3) ? ~magnitude : magnitude);
    }
    return Tensor::from(values, shape).dtype(dtype);
}

TEST_CASE("integer products are exact on both sides of what F32 and F64 can sum") {
    std::mt19937_64 random(1);
    // 128 terms take 7 bits, which leaves 17 in F32 and 46 in F64.
    const int widths[][2] = {{8, 9}, {9, 9}, {23, 23}, {23, 24}, {31, 31}, {2, 63}, {63, 1}, {46, 47}, {63, 63}};
    for (const auto& bits : widths)
        for (const bool is_spread : {false, true}) {
            const DType dtype = is_spread && bits[0] <= 31 && bits[1] <= 31 ? I32 : I64;
            check_product(draw({1, 90, 128}, bits[0], dtype, is_spread, random),
                          draw({1, 91, 128}, bits[1], dtype, is_spread, random).transpose());
        }
}

TEST_CASE("integer products wrap around in every dtype") {
    std::mt19937_64 random(2);
    for (const DType left : {I8, U8, Bool, I32})
        for (const DType right : {I8, U8, Bool})
            for (const Int depth : {256, 1100})
                check_product(draw({2, 12, depth}, left == I8 ? 7 : 8, left, false, random),
                              draw({1, depth, 11}, right == I8 ? 7 : 8, right, false, random));
    const Tensor sparse = draw({1, 40, 40}, 3, I64, true, random) == 0, wide = draw({1, 40, 40}, 20, I64, true, random);
    check_product(sparse, sparse);
    check_product(wide.broadcast_to({3, 40, 40}), wide);
    const Tensor bytes = Tensor::full({70, 70}, 3, U8);
    CHECK_SAME(bytes.matmul(bytes[0]), Tensor::full({70}, 70 * 9 % 256, U8));
    CHECK_SAME(bytes[0].matmul(bytes), Tensor::full({70}, 70 * 9 % 256, U8));
}

} // namespace integer_products

TEST_CASE("einsum widens its sums, and refuses equations that do not fit") {
    const Tensor a = Tensor::ones({2, 3, 4}), v = Tensor::ones({3});
    CHECK_SAME(einsum("i,i", tensor({100, 100}, I8), tensor({2, 1})), tensor(300));
    CHECK_SAME(einsum("i->", tensor({100, 100}, I8)), tensor(200));
    CHECK_SAME(einsum("i->", tensor({1, 1}, Bool)), tensor(2));

    CHECK_ERROR(ShapeError, einsum("bij,bjk", a, a), "einsum", "(2, 3, 4)", "extents");
    CHECK_ERROR(ShapeError, einsum("ij", a), "einsum", "rank 3");
    CHECK_ERROR(ShapeError, einsum("ijkl...", a), "einsum", "rank 3");
    CHECK_ERROR(ShapeError, einsum("iij", a), "einsum", "(2, 3, 4)");
    CHECK_ERROR(ShapeError, einsum("i,i", v), "einsum", "1 operands");
    for (const char* const equation : {"i->j", "i->ii", "1", "i..", "...i...", "i->i->i", "i-"})
        CHECK_ERROR(ShapeError, einsum(equation, v), "einsum", "(3)");
}

TEST_CASE("einsum chooses its order") {
    // From left to right, each of these would need a product of 2^40 elements, which is more than a tensor may take.
    const Tensor v = Tensor::ones({1}, F64).broadcast_to({1 << 20}), column = v.unsqueeze(1);
    CHECK_SAME(einsum("i,j,i,j", v, v, v, v), tensor(0x1p40, F64));
    CHECK_SAME(einsum("ia,ja,j->i", column, column, v)[0], tensor(0x1p20, F64));
    CHECK_SAME(einsum("i,j,k,l,i,j,k,l", v, v, v, v, v, v, v, v), tensor(0x1p80, F64));
    // And this one a product with ten axes.
    const Tensor five = Tensor::ones({1, 2, 1, 2, 1});
    CHECK_SAME(einsum("abcde,fghij,abcde,fghij", five, five, five, five), tensor(16));

    // A chain of 50 matrices, in a shuffled order, under 2,000 further factors.
    const std::string letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXY";
    const Tensor links = Inputs().whole({50, 2, 2}, I64);
    Tensor expected = Tensor::eye(2, I64);
    std::vector<Tensor> operands;
    std::string equation;
    for (std::size_t i = 0; i < 50; ++i) {
        const std::size_t link = i / 10 * 10 + i * 3 % 10;
        expected = expected.matmul(links[i]);
        operands.push_back(links[link]);
        equation += (i == 0 ? "" : ",") + letters.substr(link, 2);
    }
    for (int i = 0; i < 2000; ++i) {
        operands.push_back(tensor({-1, 1}, I64));
        equation += ",a";
    }
    CHECK(einsum(equation + "->aY", operands).to_vector<Int>() == expected.to_vector<Int>());
    CHECK_ERROR(ShapeError, einsum("", List<Var>()), "einsum", "0 operands");
}

TEST_CASE("dot, outer, cross and kron refuse shapes that do not fit") {
    const Tensor v = Tensor::ones({3}), a = Tensor::ones({2, 3}), endless = v[0].broadcast_to({Int{1} << 32});
    CHECK_ERROR(ShapeError, dot(a, v), "dot: ", "vectors", "(2, 3), (3)");
    CHECK_ERROR(ShapeError, dot(v, v.narrow(0, 0, 1)), "dot: ", "one length");
    CHECK_ERROR(ShapeError, outer(v, a), "outer: ", "vectors");
    CHECK_ERROR(ShapeError, cross(a, v, 0), "cross: ", "extent 3");
    CHECK_ERROR(ShapeError, cross(a, v, 2), "cross: ", "axis 2");
    CHECK_ERROR(ShapeError, cross(a, Tensor::ones({4, 3})), "cross: ", "(2, 3), (4, 3)");
    CHECK_ERROR(ShapeError, kron(endless, endless), "kron: ", "overflows");
}

TEST_CASE("images in rows that do not fit their ConvSpec") {
    const ConvSpec spec{2, 4, 5, 3, 3, 2, 1};
    const Tensor filters = Tensor::ones({3, 2, 3, 3}), w = filters.flatten(1);
    const Tensor a = Tensor::ones({2, 40}), u = Tensor::ones({2, 18});
    CHECK_ERROR(ShapeError, u.conv2d(w, spec), "conv2d", "(2, 18)", "(N, 40)");
    CHECK_ERROR(ShapeError, a.conv2d(filters, spec), "conv2d", "(3, 2, 3, 3)", "(3, 18)");
    CHECK_ERROR(ShapeError, a.conv2d_grad_input(w, spec), "conv2d_grad_input", "(2, 40)");
    CHECK_ERROR(ShapeError, a.conv2d_grad_weight(u.narrow(0, 0, 1), spec), "conv2d_grad_weight", "(1, 18)");
}

TEST_CASE("convolutions and poolings that do not fit") {
    const Tensor x = Tensor::ones({1, 2, 3, 3}), w = Tensor::ones({4, 2, 2, 2});
    CHECK_ERROR(ShapeError, x.conv2d(Tensor::ones({4, 2, 4, 1})), "conv2d", "(1, 2, 3, 3)", "(4, 2, 4, 1)");
    CHECK_ERROR(ShapeError, x.conv2d(Tensor::ones({4, 3, 2, 2})), "conv2d", "channels", "(4, 3, 2, 2)");
    CHECK_ERROR(ShapeError, x.conv2d(w, tensor({1, 2})), "conv2d", "bias", "(2)");
    CHECK_ERROR(ShapeError, x.flatten(1).conv2d(w), "conv2d", "ConvSpec");
    CHECK_ERROR(ShapeError, x.conv1d(w), "conv1d", "rank 3");
    const ConvOptions none;
    for (const ConvOptions& options : {none.stride(0), none.padding(-1), none.dilation(0), none.dilation(3),
                                       none.groups(0), none.groups(3), none.padding(INT64_MAX)})
        CHECK_ERROR(ShapeError, x.conv2d(w, options), "conv2d", "(1, 2, 3, 3)", "(4, 2, 2, 2)");
    CHECK_ERROR(MemoryError, x.conv2d(w, none.padding(1 << 24)), "conv2d");
    CHECK_ERROR(ShapeError, x.conv_transpose2d(w), "conv_transpose2d", "channels");
    CHECK_ERROR(ShapeError, x.conv_transpose2d(w.transpose(0, 1), none.padding(2)), "conv_transpose2d", "padding 2");
    CHECK_ERROR(ShapeError, x.max_pool2d(4, 1), "max_pool2d", "(1, 2, 3, 3)");
    CHECK_ERROR(ShapeError, x.max_pool2d(2, 1, 2), "max_pool2d", "padding 2");
    CHECK_ERROR(ShapeError, x.avg_pool2d(2, 0), "avg_pool2d", "stride 0");
    CHECK_ERROR(ShapeError, x[0][0].avg_pool2d(2, 1), "avg_pool2d", "(3, 3)");
}

TEST_CASE("max pooling over NaN, -inf and ties") {
    const Tensor x = tensor({{{1, not_a_number}, {5, 6}}, {{-inf, -inf}, {-inf, -inf}}, {{0, 2}, {2, 2}}});
    CHECK_SAME(x.max_pool2d(2, 2).flatten(), tensor({not_a_number, -inf, 2}));
    CHECK_SAME(gradient_at(x, [](const Var& v) { return v.max_pool2d(2, 2); }),
               tensor({{{0, 1}, {0, 0}}, {{1, 0}, {0, 0}}, {{0, 1}, {0, 0}}}));
    CHECK_SAME(gradient_at(x, [](const Var& v) { return v.max_pool2d(2, 2, 1); }), x.ones_like());
}

TEST_CASE("pooling costs nothing for padding that dwarfs the image") {
    const Tensor image = tensor({{{1, 7}, {3, 4}}});
    CHECK_SAME(image.max_pool2d(1 << 30, 2, 1 << 29), Tensor::full({1, 2, 2}, 7));
    CHECK_SAME(image.avg_pool2d(8, 2, 4), Tensor::full({1, 2, 2}, 15.0 / 64));
}
