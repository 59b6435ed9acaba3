// Making, reading, writing and printing tensors.
#include "nablatensor.hpp"

#include "support.hpp"

#include <locale>

using namespace support;

TEST_CASE("tensors from braces") {
    const Tensor x = tensor({{1, 2.5, 3}, {4, 5, 6}});
    CHECK((x.shape() == Shape{2, 3} && x.strides() == Strides{3, 1} && x.dtype() == F32));
    CHECK((x.rank() == 2 && x.numel() == 6 && x.defined()));
    CHECK(x.to_vector2d() == std::vector<std::vector<float>>{{1, 2.5, 3}, {4, 5, 6}});
    CHECK(tensor(2.0).shape() == Shape{});
    CHECK(tensor({2.0}).shape() == Shape{1});
    CHECK(tensor({{1, 2}}).shape() == Shape{1, 2});
    CHECK(tensor({{1}, {2}}).shape() == Shape{2, 1});
    CHECK(tensor({{{1}}}).shape() == Shape{1, 1, 1});
    CHECK(tensor({}).shape() == Shape{0});
    CHECK(tensor({0.1}, F64).item() == 0.1);
    CHECK(tensor({INT64_MAX - 1}, I64).to_vector<Int>()[0] == INT64_MAX - 1);
    CHECK_ERROR(ShapeError, tensor({{1, 2}, {3}}), "tensor", "ragged");
    CHECK_ERROR(ShapeError, tensor({1, {2, 3}}), "ragged");
}

TEST_CASE("filled tensors and ranges") {
    for (const DType dtype : all_dtypes) {
        const double seven = dtype == Bool ? 1 : 7;
        CHECK_SAME(Tensor::full({3, 3001}, 7, dtype), tabulate({3, 3001}, [&](const Dims&) { return seven; }));
        CHECK_SAME(Tensor::eye(2, dtype), tensor({{1, 0}, {0, 1}}));
        CHECK_SAME(Tensor::eye(2, 3, dtype), tensor({{1, 0, 0}, {0, 1, 0}}));
        CHECK_SAME(Tensor::eye(3, 1, dtype), tensor({{1}, {0}, {0}}));
        CHECK(Tensor::eye(2, 3, dtype).at(1, -2) == 1);
        CHECK_SAME(zeros_like(Tensor::ones({2}, dtype)), tensor({0, 0}));
        CHECK_SAME(ones_like(Tensor::zeros({}, dtype)), tensor(1));
        CHECK(Tensor::ones_like(Tensor::zeros({0}, dtype)).dtype() == dtype);
    }
    CHECK_SAME(Tensor::arange(0, 3), tensor({0, 1, 2}));
    CHECK_SAME(Tensor::arange(5, 0, -2, I32), tensor({5, 3, 1}));
    CHECK_SAME(Tensor::arange(0, 1, 0.375), tensor({0, 0.375, 0.75}));
    CHECK_SAME(Tensor::arange(2, 2), tensor({}));
    CHECK(Tensor::arange(INT64_MAX - 2, INT64_MAX, I64).to_vector<Int>() ==
          std::vector<Int>{INT64_MAX - 2, INT64_MAX - 1});
    CHECK_SAME(Tensor::linspace(-1, 1, 5), tensor({-1, -0.5, 0, 0.5, 1}));
    CHECK_SAME(Tensor::linspace(3, 9, 1), tensor({3}));
    CHECK_SAME(Tensor::linspace(-1e308, 1e308, 3, F64), tensor({-1e308, 0, 1e308}, F64));

    CHECK_ERROR(ShapeError, Tensor::arange(0, 3, 0), "arange");
    CHECK_ERROR(ShapeError, Tensor::arange(0, 3, -1), "arange");
    CHECK_ERROR(ShapeError, Tensor::arange(0, inf), "arange");
    CHECK_ERROR(ShapeError, Tensor::linspace(0, 1, -1), "linspace");
    CHECK_ERROR(ShapeError, Tensor::eye(-1), "eye");
    CHECK_ERROR(ShapeError, Tensor::eye(Int{1} << 32), "eye", "overflows");
    CHECK_ERROR(MemoryError, Tensor::zeros({1 << 30, 1 << 30}), "zeros", "(1073741824, 1073741824)");
    CHECK_ERROR(MemoryError, Tensor::ones({Int{1} << 61}, F64), "ones");
}

TEST_CASE("from copies memory, and takes the dtype from the type") {
    std::vector<double> values{1, 2, 3, 4, 5, 6};
    const Tensor x = Tensor::from(values, {2, 3});
    CHECK_SAME(Tensor::from(values.data(), {2, 3}, {1, 2}), tensor({{1, 3, 5}, {2, 4, 6}}));
    CHECK_SAME(Tensor::from(values.data() + 5, {2, 2}, {0, -3}), tensor({{6, 3}, {6, 3}}));
    values[0] = 9;
    CHECK_SAME(x, tensor({{1, 2, 3}, {4, 5, 6}}));
    CHECK(x.dtype() == F64);
    CHECK(Tensor::from(std::vector<int>{1}, {1}).dtype() == I32);
    CHECK(Tensor::from(std::vector<long long>{1}, {1}).dtype() == I64);
    CHECK(Tensor::from(std::vector<std::uint8_t>{1}, {1}).dtype() == U8);
    CHECK_SAME(Tensor::from(std::vector<bool>{true, false}, {2}), tensor({1, 0}));
    CHECK_SAME(Tensor::from(std::vector<std::uint16_t>{65535}, {1}), tensor({65535}));
    CHECK_SAME(Tensor::from(std::vector<unsigned>{4000000000U}, {1}), tensor({4e9}, F64));
    CHECK_SAME(Tensor::from(std::vector<float>{}, {0, 2}), Tensor::zeros({0, 2}));

    CHECK_ERROR(ShapeError, Tensor::from(values, {2, 2}), "from", "6", "(2, 2)");
    CHECK_ERROR(ShapeError, Tensor::from(values.data(), {2, 2}, {1}), "from", "(2, 2)");
    CHECK_ERROR(DTypeError, Tensor::from(std::vector<std::uint64_t>{~0ULL}, {1}), "from", "I64");
    CHECK_ERROR(Error, Tensor::from(static_cast<const float*>(nullptr), {2}), "from", "null");
    CHECK_ERROR(Error, Tensor::wrap(static_cast<const float*>(nullptr), {2}), "wrap", "null");
}

TEST_CASE("wrap borrows memory of any alignment, and never writes it") {
    const std::vector<float> memory(38, 2);
    const float* const first = memory.data() + 1;
    const Tensor borrowed = Tensor::wrap(first, {37});
    CHECK(borrowed.data<float>() == first);
    CHECK_SAME(Tensor::wrap(first, {37}) + 1, Tensor::full({37}, 3));
    Tensor a = Tensor::wrap(first, {37}), b = Tensor::wrap(first, {37}).flip(0), c = Tensor::wrap(first, {37});
    a *= 5;
    b.set({0}, 7);
    c.mutable_data<float>()[0] = 8;
    CHECK((a.at(0) == 10 && b.at(0) == 7 && c.at(0) == 8));
    CHECK(memory == std::vector<float>(38, 2));

    Tensor own = Tensor::arange(0, 100);
    own += Tensor::wrap(own.data<float>(), {100}).flip(0);
    CHECK_SAME(own, Tensor::full({100}, 99));
}

TEST_CASE("reading follows strides and converts") {
    const Tensor x = tensor({{1, 2, 3}, {4, 5.5, 6}}).transpose();
    CHECK((x.at({2, 0}) == 3 && x.at({-2, -1}) == 5.5));
    CHECK(x.to_vector<int>() == std::vector<int>{1, 4, 2, 5, 3, 6});
    CHECK(x.to_vector<short>() == std::vector<short>{1, 4, 2, 5, 3, 6});
    CHECK(tensor({0, 2}).to_vector<bool>() == std::vector<bool>{false, true});
    CHECK(Tensor::zeros({2, 0}).to_vector2d().size() == 2);
    double copied[6] = {};
    x.copy_to(copied);
    CHECK((copied[1] == 4 && copied[3] == 5.5));
    const Tensor packed = x.contiguous();
    const Tensor same = packed.contiguous().eval().block_until_ready();
    const Tensor cloned = packed.clone();
    CHECK(packed.data<float>()[1] == 4);
    CHECK((same.data<float>() == packed.data<float>() && cloned.data<float>() != packed.data<float>()));
    CHECK(reinterpret_cast<std::uintptr_t>(packed.data<float>()) % 64 == 0);

    CHECK_ERROR(ShapeError, x.item(), "item", "(3, 2)");
    CHECK_ERROR(ShapeError, x.at({3, 0}), "at", "index 3", "(3, 2)");
    CHECK_ERROR(ShapeError, x.at({0, -3}), "at", "index -3");
    CHECK_ERROR(ShapeError, x.at({0}), "at", "(3, 2)");
    CHECK_ERROR(ShapeError, x.data<float>(), "data", "contiguous");
    CHECK_ERROR(DTypeError, packed.data<double>(), "data", "F32", "F64");
    CHECK_ERROR(ShapeError, x[0].to_vector2d(), "to_vector2d", "(2)");
}

TEST_CASE("copies of every layout, at sizes around the tiles") {
    Inputs inputs;
    for (const Shape& shape : {Shape{7, 9}, Shape{33, 65}, Shape{3, 40, 17}, Shape{259, 263}})
        for (const DType dtype : {F32, F64, I8}) {
            const Tensor x = inputs.whole(shape, dtype, -100, 100);
            for (const Tensor& layout : layouts(x)) CHECK_SAME(layout.dtype(dtype == F32 ? F16 : F32), x);
        }
}

TEST_CASE("a write never shows through another handle") {
    using Write = void (*)(Tensor&);
    const Write writes[] = {[](Tensor& t) { t += 1; },
                            [](Tensor& t) {
                                t -= tensor({1, 2});
                            },
                            [](Tensor& t) { t *= t; },
                            [](Tensor& t) { t /= 2; },
                            [](Tensor& t) {
                                t.set({-1, 0}, 9);
                            },
                            [](Tensor& t) { t.set_slice(1, -1, tensor({{7}})); },
                            [](Tensor& t) { t.mutable_data<float>()[1] = 5; }};
    const Tensor results[] = {tensor({{1, 2}, {3, 4}}),     tensor({{-1, -1}, {1, 1}}), tensor({{0, 1}, {4, 9}}),
                              tensor({{0, 0.5}, {1, 1.5}}), tensor({{0, 1}, {9, 3}}),   tensor({{0, 7}, {2, 7}}),
                              tensor({{0, 5}, {2, 3}})};
    const Tensor start = tensor({{0, 1}, {2, 3}});
    for (std::size_t i = 0; i < std::size(writes); ++i) {
        CAPTURE(i);
        for (Tensor& x : layouts(start.clone())) {
            Tensor copy = x;
            Tensor view = x.flip(0).flip(0);
            writes[i](copy);
            writes[i](view);
            CHECK_SAME(x, start);
            writes[i](x);
            for (const Tensor& written : {x, copy, view}) CHECK_SAME(written, results[i]);
        }
        Tensor base = start.clone();
        const Tensor row = base[1];
        writes[i](base);
        CHECK_SAME(row, tensor({2, 3}));

        Tensor alone = start.clone();
        const float* const address = alone.data<float>();
        writes[i](alone);
        CHECK(alone.data<float>() == address);
    }
}

TEST_CASE("writes whose source or elements overlap") {
    Tensor a = tensor({{0, 1}, {2, 3}});
    const Tensor earlier = a;
    a += a.transpose();
    CHECK_SAME(a, tensor({{0, 3}, {3, 6}}));
    CHECK_SAME(earlier, tensor({{0, 1}, {2, 3}}));
    a -= a[0];
    CHECK_SAME(a, tensor({{0, 0}, {3, 3}}));

    Tensor repeated = tensor({1}).broadcast_to({3});
    repeated += tensor({1, 2, 3});
    CHECK_SAME(repeated, tensor({2, 3, 4}));
    repeated = tensor({1}).broadcast_to({3});
    repeated.set({1}, 0);
    CHECK_SAME(repeated, tensor({1, 0, 1}));

    Tensor shifted = Tensor::arange(0, 5);
    shifted.set_slice(0, 1, shifted.narrow(0, 0, 4));
    CHECK_SAME(shifted, tensor({0, 0, 1, 2, 3}));
}

TEST_CASE("a write keeps the shape and dtype, and one that fails changes nothing") {
    Tensor half = tensor({1, 2}, F16);
    half += tensor({0.5, 0.25}, F64);
    CHECK(half.dtype() == F16);
    CHECK_SAME(half, tensor({1.5, 2.25}));

    Tensor x = tensor({{1, 2, 3}}, I32);
    CHECK_ERROR(ShapeError, x += Tensor::ones({2, 3}, I32), "add", "(1, 3)", "(2, 3)");
    CHECK_ERROR(ShapeError, x *= Tensor::ones({2}, I32), "mul", "(1, 3)", "(2)");
    CHECK_ERROR(DTypeError, x -= 0.5, "sub", "I32");
    CHECK_ERROR(DTypeError, x /= 2, "div", "I32");
    CHECK_ERROR(ShapeError, x.set({0, 3}, 1), "set", "(1, 3)");
    CHECK_ERROR(ShapeError, x.set_slice(1, 2, tensor({{1, 2}})), "set_slice", "(1, 3)", "(1, 2)");
    CHECK_ERROR(ShapeError, x.set_slice(1, 0, tensor({{1}, {2}})), "set_slice", "(2, 1)");
    CHECK_ERROR(ShapeError, x.set_slice(2, 0, x), "set_slice", "axis 2");
    CHECK_ERROR(DTypeError, x.mutable_data<float>(), "mutable_data", "I32");
    CHECK_SAME(x, tensor({{1, 2, 3}}));
}

TEST_CASE("close drops one handle's share, and any later use is an error") {
    const std::size_t live = memory_stats().live;
    Tensor x = Tensor::ones({1000});
    Tensor view = x.flip(0);
    x.close();
    x.close();
    CHECK((!x.defined() && view.at(0) == 1));
    CHECK(memory_stats().live >= live + 4000);
    CHECK_ERROR(Error, x.shape(), "shape", "closed");
    CHECK_ERROR(Error, x.item(), "item", "closed");
    CHECK_ERROR(Error, x.eval(), "eval", "closed");
    CHECK_ERROR(Error, x.clone(), "clone", "closed");
    CHECK_ERROR(Error, text(x), "closed");
    CHECK_ERROR(Error, view + x, "add", "closed");
    CHECK_ERROR(Error, x += 1, "add", "closed");
    CHECK_ERROR(Error, x.set({0}, 1), "set", "closed");
    CHECK_ERROR(Error, view.set_slice(0, 0, Tensor()), "set_slice", "undefined");
    CHECK_ERROR(Error, x.mutable_data<float>(), "mutable_data", "closed");
    view.close();
    CHECK(memory_stats().live == live);
}

TEST_CASE("tensors print as in NumPy") {
    const std::pair<Tensor, std::string> cases[] = {
        {tensor({{1, 2}, {3, 4}}), "[[1. 2.]\n [3. 4.]]"},
        {tensor({1.5, -2.25, 100}), "[  1.5   -2.25 100.  ]"},
        {tensor({0.1, 1.0 / 3}), "[0.1        0.33333334]"},
        {tensor({0.1, 1.0 / 3}, F64), "[0.1        0.33333333]"},
        {tensor({1e-5, 1}), "[1.e-05 1.e+00]"},
        {tensor({1.5e10, -2}), "[ 1.5e+10 -2.0e+00]"},
        {tensor({1e200, 1.25}, F64), "[1.00e+200 1.25e+000]"},
        {tensor({not_a_number, 1.5, -inf}), "[ nan  1.5 -inf]"},
        {tensor({not_a_number, inf}), "[nan inf]"},
        {tensor({0, -0.0}), "[ 0. -0.]"},
        {tensor({{1, 300}, {-20, 4}}, I64).transpose(), "[[  1 -20]\n [300   4]]"},
        {tensor({1, 0}, Bool), "[ True False]"},
        {tensor({1, 1}, Bool), "[ True  True]"},
        {tensor(2), "2.0"},
        {tensor(1.0 / 3, F64), "0.3333333333333333"},
        {tensor(1e10, F64), "10000000000.0"},
        {tensor(1e20, F64), "1e+20"},
        {tensor(1e7), "1e+07"},
        {tensor(1.5e-5, F64), "1.5e-05"},
        {tensor(0.1 + 0.2, F64), "0.30000000000000004"},
        {tensor(0x1.0000000000001p-13, F64), "0.00012207031250000003"},
        {tensor(5e-324, F64), "5e-324"},
        {tensor(-0x1.fffffep127), "-3.4028235e+38"},
        {tensor(7, I8), "7"},
        {tensor(1, Bool), "True"},
        {Tensor::zeros({0, 3}), "[]"},
        {Tensor::arange(0, 8).reshape(2, 2, 2), "[[[0. 1.]\n  [2. 3.]]\n\n [[4. 5.]\n  [6. 7.]]]"},
        {Tensor::arange(0, 30, I64),
         "[ 0  1  2  3  4  5  6  7  8  9 10 11 12 13 14 15 16 17 18 19 20 21 22 23\n 24 25 26 27 28 29]"},
        {Tensor::arange(0, 5, 0.25),
         "[0.   0.25 0.5  0.75 1.   1.25 1.5  1.75 2.   2.25 2.5  2.75 3.   3.25\n 3.5  3.75 4.   4.25 4.5  4.75]"},
        {Tensor::arange(0, 2000, I64), "[   0    1    2 ... 1997 1998 1999]"},
        {Tensor::arange(0, 1100, I64).reshape(100, 11),
         "[[   0    1    2 ...    8    9   10]\n [  11   12   13 ...   19   20   21]\n"
         " [  22   23   24 ...   30   31   32]\n ...\n [1067 1068 1069 ... 1075 1076 1077]\n"
         " [1078 1079 1080 ... 1086 1087 1088]\n [1089 1090 1091 ... 1097 1098 1099]]"}};
    for (const auto& item : cases) {
        CHECK(item.first.to_string() == item.second);
        std::ostringstream stream;
        stream << Var(item.first);
        CHECK(stream.str() == item.second);
    }
}

TEST_CASE("printing ignores the locale") {
    struct Grouping : std::numpunct<char> {
        char do_decimal_point() const override { return ','; }
        char do_thousands_sep() const override { return '.'; }
        std::string do_grouping() const override { return "\3"; }
    };
    const std::locale previous = std::locale::global(std::locale(std::locale::classic(), new Grouping));
    CHECK(text(Shape{2621, 401}, tensor({1234.5}), tensor({1234}, I32)) == "(2621, 401)[1234.5][1234]");
    std::locale::global(previous);
}

TEST_CASE("arange neither repeats a value nor leaves its dtype") {
    CHECK_ERROR(DTypeError, Tensor::arange(16777216, 16777220), "arange", "F32", "repeat", "I64");
    CHECK_ERROR(DTypeError, Tensor::arange(0, 1000000000), "I64");
    CHECK_ERROR(DTypeError, Tensor::arange(-16777220, 0), "I64");
    CHECK_ERROR(DTypeError, Tensor::arange(1e7, 1e7 + 2, 0.25), "F64");
    CHECK_ERROR(DTypeError, Tensor::arange(Int{1} << 53, (Int{1} << 53) + 4, F64), "I64");
    CHECK_ERROR(DTypeError, Tensor::arange(0, 3000, F16), "F16", "I64");
    CHECK_ERROR(DTypeError, Tensor::arange(0, 300, BF16), "BF16", "I64");
    CHECK_ERROR(DTypeError, Tensor::arange(0, 2, 0.5, I32), "repeat");
    CHECK_ERROR(DTypeError, Tensor::arange(0, 80000, 10000, F16), "cannot hold");
    CHECK_ERROR(DTypeError, Tensor::arange(0, 257, U8), "U8", "I64");
    CHECK_ERROR(DTypeError, Tensor::arange(-129, 0, I8), "I8", "I64");
    CHECK_ERROR(DTypeError, Tensor::arange(0, 3, Bool), "Bool");
    CHECK_SAME(Tensor::arange(16777215, 16777217), tensor({16777215, 16777216}));
    CHECK_SAME(Tensor::arange(16777216, 16777220, 2), tensor({16777216, 16777218}));
    CHECK_SAME(Tensor::arange(16777216, 16777218, I64), tensor({16777216, 16777217}, I64));
    CHECK_SAME(Tensor::arange(0, 256, U8)[-1], tensor(255));
    CHECK_SAME(Tensor::arange(0, 3.0, I8), tensor({0, 1, 2}));
}

TEST_CASE("in Bool memory that the user filled, any byte but 0 is true") {
    std::uint8_t bytes[40] = {};
    const Tensor mask = Tensor::wrap(reinterpret_cast<const bool*>(bytes), {40});
    for (int i = 1; i < 40; i += 2) bytes[i] = i % 4 == 1 ? 255 : 2;
    const Tensor expected = tabulate({40}, [](const Dims& i) { return i[0] % 2; });
    CHECK_SAME(mask.sum(), tensor({20}));
    for (const Tensor& x : {mask, mask.f32(), mask.dtype(U8), mask.dtype(F16), mask * 1, mask.eq(true),
                            where(mask, 1, 0), where(mask, 1.0, 0), where(mask[3], expected, 7)})
        CHECK_SAME(x, expected);
    for (const Tensor& copy : {mask.clone(), mask.take(Tensor::arange(0, 40)), concat({mask}),
                               Tensor::from(reinterpret_cast<const bool*>(bytes), {40})})
        CHECK_SAME(Tensor::from(reinterpret_cast<const std::uint8_t*>(copy.data<bool>()), {40}), expected);
    CHECK(mask.to_vector<bool>() == expected.to_vector<bool>());
    CHECK_SAME(mask.argmax(0), tensor(1));
    CHECK(mask.to_string() == expected.ne(0).to_string());
    const Tensor keys = Tensor::ones({40, 1});
    CHECK_CLOSE(nn::attention(Tensor::ones({1, 1}), keys, Tensor::arange(0, 40).unsqueeze(1), mask), tensor({{20}}),
                1e-6);
}
