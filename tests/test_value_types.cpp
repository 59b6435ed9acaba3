// Shape, DType, Random, List, Device, ConvSpec and Result, and the expressions that must not compile.
#include "nablatensor.hpp"

#include "support.hpp"

using namespace support;

TEST_CASE("Shape holds up to eight extents of any integer type") {
    const Shape shape{std::size_t{2}, 3, std::int16_t{4}};
    CHECK(shape.rank() == 3);
    CHECK(shape.numel() == 24);
    CHECK(shape[0] == 2);
    CHECK(shape[-1] == 4);
    CHECK(shape == Shape(std::vector<Int>{2, 3, 4}));
    CHECK(shape != Shape{2, 3});
    CHECK(std::vector<Int>(shape.begin(), shape.end()) == std::vector<Int>{2, 3, 4});
    CHECK(text(shape, Shape{5}, Shape{}) == "(2, 3, 4)(5)()");
    CHECK(shape.padded(5) == Shape{1, 1, 2, 3, 4});
    CHECK(Shape{}.numel() == 1);
    CHECK(Shape{3, 0}.numel() == 0);
    CHECK(Shape{1 << 30, 1 << 30}.numel() == Int{1} << 60);

    CHECK_ERROR(ShapeError, shape[3], "axis 3", "rank 3");
    CHECK_ERROR(ShapeError, shape[-4], "axis -4");
    CHECK_ERROR(ShapeError, shape[std::size_t(-1)], "out of range");
    CHECK_ERROR(ShapeError, shape.padded(2), "padded", "(2, 3, 4)");
    CHECK_ERROR(ShapeError, Shape(2, -3), "(2, -3)", "negative");
    CHECK_ERROR(ShapeError, Shape(1, 1, 1, 1, 1, 1, 1, 1, 1), "8 axes");
    CHECK_ERROR(ShapeError, Shape(Int{1} << 32, Int{1} << 32), "(4294967296, 4294967296)", "overflows");
    CHECK_ERROR(ShapeError, Shape(0, Int{1} << 32, Int{1} << 31), "overflows");
}

TEST_CASE("shapes broadcast by NumPy's rule") {
    CHECK(broadcast_shape({8, 1, 6, 1}, {7, 1, 5}) == Shape{8, 7, 6, 5});
    CHECK(broadcast_shape({}, {3}) == Shape{3});
    CHECK(broadcast_shape({0, 1}, {1, 2}) == Shape{0, 2});
    CHECK(Tensor::zeros({3, 1}).broadcast_strides({2, 3, 4}) == Strides{0, 1, 0});
    CHECK_ERROR(ShapeError, broadcast_shape({2, 3}, {2}), "broadcast_shape", "(2, 3)", "(2)");
    CHECK_ERROR(ShapeError, broadcast_shape({0}, {2}), "(0)", "(2)");
    CHECK_ERROR(ShapeError, Tensor::zeros({3}).broadcast_strides({3, 2}), "broadcast_strides", "(3)", "(3, 2)");
}

TEST_CASE("dtypes promote as in PyTorch, but arithmetic on 16-bit floats gives F32") {
    // torch.promote_types, with I32 where that gives int16.
    const DType common[9][9] = {
        {F32, F64, F32, F32, F32, F32, F32, F32, F32},  {F64, F64, F64, F64, F64, F64, F64, F64, F64},
        {F32, F64, F16, F32, F16, F16, F16, F16, F16},  {F32, F64, F32, BF16, BF16, BF16, BF16, BF16, BF16},
        {F32, F64, F16, BF16, I8, I32, I32, I64, I8},   {F32, F64, F16, BF16, I32, U8, I32, I64, U8},
        {F32, F64, F16, BF16, I32, I32, I32, I64, I32}, {F32, F64, F16, BF16, I64, I64, I64, I64, I64},
        {F32, F64, F16, BF16, I8, U8, I32, I64, Bool}};
    for (int i = 0; i < 9; ++i) {
        for (int j = 0; j < 9; ++j) {
            const Tensor product = tensor({0, 1}, all_dtypes[i]) * tensor({1, 1}, all_dtypes[j]);
            CHECK(product.dtype() == (common[i][j] == F16 || common[i][j] == BF16 ? F32 : common[i][j]));
            CHECK_SAME(product, tensor({0, 1}));
        }
    }
    CHECK((tensor({1}) * 0.1).dtype() == F32);
    CHECK((tensor({1}) * tensor(0.1, F64)).dtype() == F32);
    CHECK((tensor({1}, I8) * 2).dtype() == I8);
    CHECK((tensor({1}, I8) * tensor(2, I64)).dtype() == I8);
    CHECK((tensor({1}, I64) * 0.5).dtype() == F32);
    CHECK((tensor({1}, I64) * tensor(0.5, F64)).dtype() == F64);
    CHECK((tensor({1}, Bool) * 2).dtype() == I64);
    CHECK((tensor({1}, F64) * 0.1).item() == 0.1);
    CHECK(text(F32, BF16, U8, DType::Boolean) == "F32BF16U8Bool");
}

TEST_CASE("F16 and BF16 keep each of their values, and round to nearest with ties to even") {
    for (const DType dtype : {F16, BF16}) {
        const int fraction = dtype == F16 ? 10 : 7;
        const int bias = dtype == F16 ? 15 : 127;
        const int infinity = (2 * bias + 1) << fraction;
        const auto decode = [&](int bits) {
            const int exponent = bits >> fraction;
            return std::ldexp(bits % (1 << fraction) + (exponent > 0 ? 1 << fraction : 0),
                              std::max(exponent, 1) - bias - fraction);
        };
        for (const DType source : {F32, F64}) {
            const auto nudged = [&](double x, double towards) {
                return source == F64 ? std::nextafter(x, towards)
                                     : double{std::nextafter(static_cast<float>(x), static_cast<float>(towards))};
            };
            std::vector<double> given, rounded;
            for (int bits = 0; bits < infinity; ++bits) {
                const double sign = bits % 3 == 0 ? -1 : 1;
                const double low = sign * decode(bits);
                const double tie = (low + sign * decode(bits + 1)) / 2;
                const double high = sign * (bits + 1 == infinity ? inf : decode(bits + 1));
                given.insert(given.end(), {low, nudged(tie, 0), tie, nudged(tie, sign * inf)});
                rounded.insert(rounded.end(), {low, low, bits % 2 == 0 ? low : high, high});
            }
            CHECK_SAME(Tensor::from(given).dtype(source).dtype(dtype), Tensor::from(rounded));
        }
        CHECK_SAME(tensor({not_a_number, -inf, 1e300, 1e-300}, dtype), tensor({not_a_number, -inf, inf, 0}));
        CHECK(std::signbit(tensor(-1e-300, dtype).item()));
    }
}

TEST_CASE("every conversion is defined") {
    for (const DType from : all_dtypes)
        for (const DType to : all_dtypes) {
            const Tensor converted = tensor({0, 1, 100}, from).dtype(to);
            CHECK(converted.dtype() == to);
            CHECK_SAME(converted, tensor({0, 1, from == Bool || to == Bool ? 1 : 100}));
        }
    using Limits = std::numeric_limits<Int>;
    for (const DType from : {F32, F64, BF16}) {
        const Tensor x = tensor({not_a_number, inf, -inf, 1e30, -2.75}, from);
        CHECK(x.dtype(I64).to_vector<Int>() == std::vector<Int>{0, Limits::max(), Limits::min(), Limits::max(), -2});
        CHECK_SAME(x.dtype(I32), tensor({0, INT32_MAX, INT32_MIN, INT32_MAX, -2}, F64));
        CHECK_SAME(x.dtype(U8), tensor({0, 255, 0, 255, 0}));
        CHECK_SAME(x.dtype(Bool), Tensor::ones({5}));
    }
    CHECK_SAME(tensor({200, -129, 256}, I64).dtype(I8), tensor({-56, 127, 0}));
    CHECK_SAME(tensor({0.5, 256}).dtype(Bool), tensor({1, 1}));
}

TEST_CASE("Random is Philox4x32-10") {
    // The known answers of Random123; each pair of 32-bit words is written high word first.
    using Words = std::pair<std::uint64_t, std::uint64_t>;
    const auto words = [](detail::RandomBits bits) { return Words{bits.first, bits.second}; };
    CHECK(words(detail::philox(0, 0, 0)) == Words{0xe169c58d6627e8d5, 0x9b00dbd8bc57ac4c});
    CHECK(words(detail::philox(~0ULL, ~0ULL, ~0ULL)) == Words{0x41c83b0e408f276d, 0x6d5451fda20bc7c6});
    CHECK(words(detail::philox(0x299f31d0a4093822, 0x85a308d3243f6a88, 0x0370734413198a2e)) ==
          Words{0x94fdccebd16cfe09, 0x24126ea15001e420});
    CHECK_SAME(Random(0).uniform({2}), tensor({0xe169c5 * 0x1p-24, 0x9b00db * 0x1p-24}));
}

TEST_CASE("a seed gives one stream, and each draw advances it") {
    Random a(7), b(7);
    const Tensor first = a.normal({5});
    CHECK_SAME(b.normal({5}), first);
    CHECK(mismatch(a.normal({5}), first, 0) != "");
    CHECK(mismatch(Random(8).normal({5}), first, 0) != "");

    Random failed(7);
    CHECK_ERROR(Error, failed.categorical(tensor({{0, 0}, {0, not_a_number}})), "categorical", "row 1");
    CHECK_ERROR(ShapeError, failed.categorical(Tensor::zeros({2, 0})), "categorical", "(2, 0)");
    CHECK_ERROR(DTypeError, failed.uniform({2}, I32), "uniform", "I32");
    CHECK_ERROR(DTypeError, failed.randint(0, 300, {2}, U8), "randint", "U8");
    CHECK_ERROR(Error, failed.randint(3, 3, {2}), "randint");
    CHECK_ERROR(Error, failed.bernoulli(1.5, {2}), "bernoulli");
    CHECK_ERROR(Error, failed.bernoulli(tensor({0.5, not_a_number})), "bernoulli");
    CHECK_ERROR(ShapeError, failed.permutation(-1), "permutation");
    CHECK_SAME(failed.normal({5}), first);
}

TEST_CASE("draws have the right distributions") {
    constexpr int count = 20001;
    Random random(1);
    // Within five standard deviations.
    const auto check_share_below = [](const Tensor& x, double bound, double p) {
        const std::vector<double> values = x.to_vector<double>();
        const auto below = std::count_if(values.begin(), values.end(), [&](double value) { return value < bound; });
        CHECK(std::abs(static_cast<double>(below) / count - p) <= 5 * std::sqrt(p * (1 - p) / count));
    };
    for (const DType dtype : {F32, F64, F16, BF16}) {
        const Tensor uniform = random.uniform({count}, dtype);
        const Tensor normal = random.normal({count}, dtype);
        CHECK((uniform.dtype() == dtype && normal.dtype() == dtype));
        for (const double bound : {0.0, 0.25, 0.75, 1.0}) check_share_below(uniform, bound, bound);
        for (const double bound : {-2.0, 0.0, 1.0})
            check_share_below(normal, bound, std::erfc(-bound / std::sqrt(2.0)) / 2);
    }
    const Tensor dice = random.randint(-2, 4, {count});
    for (const double bound : {-2, -1, 3, 4}) check_share_below(dice, bound, (bound + 2) / 6);
    // A plain remainder would put half of these in the lowest third.
    check_share_below(random.randint(INT64_MIN, Int{1} << 62, {count}), -0x1p62, 1.0 / 3);
    check_share_below(random.bernoulli(0.3, {count}, Bool), 0.5, 0.7);
    check_share_below(random.bernoulli(Tensor::full({count}, 0.9)), 0.5, 0.1);
    const Tensor classes = random.categorical(tensor({1000, -inf, 1000 + std::log(3)}, F64).broadcast_to({count, 3}));
    for (const double bound : {1, 2}) check_share_below(classes, bound, 0.25);

    const std::vector<Int> order = random.permutation(100).to_vector<Int>();
    const std::vector<Int> sorted = Tensor::arange(0, 100).to_vector<Int>();
    CHECK(order != sorted);
    CHECK(std::is_permutation(order.begin(), order.end(), sorted.begin()));
    check_share_below(tabulate({count}, [&](const Dims&) { return random.permutation(3).at(2); }), 2, 2.0 / 3);
}

TEST_CASE("List converts to and from vectors, and owns its items") {
    const std::size_t live = memory_stats().live;
    {
        List<Tensor> list = std::vector<Tensor>{tensor(0), tensor(1)};
        for (int i = 2; i < 40; ++i) list.push_back(i % 2 == 0 ? list[0] : tensor(i));
        const List<Tensor> copy = list;
        list.pop_back();
        const std::vector<Tensor> vector = copy;
        CHECK((list.size() == 39 && vector.size() == 40));
        CHECK((vector[38].item() == 0 && copy.back().item() == 39));
        const Tensor& last = List<Tensor>(copy).back(); // outlives the list
        CHECK(last.item() == 39);
        CHECK_ERROR(ShapeError, list[39], "39");
        list.clear();
        CHECK_ERROR(ShapeError, list.pop_back(), "size 0");
    }
    CHECK(memory_stats().live == live);
}

TEST_CASE("Device") {
    CHECK(Device::parse("cpu") == Device::cpu());
    CHECK(devices()[0] == Device::cpu());
    CHECK(Device::best() == Device::cpu());
    CHECK(text(tensor(1).on(Device::cpu()).device()) == "cpu");
    CHECK_ERROR(DeviceError, Device::parse("vulkan:3"), "vulkan:3", "NABLA_VULKAN");
    for (const char* const name : {"", "gpu", "vulkan:", "vulkan:-1", "vulkan:-0", "vulkan:1x", "vulkan:99999999999"})
        CHECK_ERROR(DeviceError, Device::parse(name), "Device::parse", name);
}

TEST_CASE("ConvSpec and ConvOptions") {
    const ConvSpec spec{3, 7, 10, 4, 3, 2, 1};
    CHECK((spec.out_height() == 4 && spec.out_width() == 5));
    CHECK((spec.input_size() == 210 && spec.output_size() == 80));
    CHECK(spec.weight_shape() == Shape{4, 27});
    CHECK(ConvSpec{1, 8, 8, 1, 3}.out_width() == 6);
    CHECK_ERROR(ShapeError, ConvSpec(1, 2, 2, 1, 3).out_height(), "ConvSpec", "does not fit");
    CHECK_ERROR(ShapeError, ConvSpec(1, 4, 4, 1, 3, 0).out_height(), "ConvSpec", "stride 0");
    const ConvOptions options = ConvOptions().stride(2, 3).padding(1).groups(4);
    CHECK((options.stride().height == 2 && options.stride().width == 3 && options.padding().width == 1));
    CHECK((options.dilation().height == 1 && options.groups() == 4));
}

TEST_CASE("Result holds a value or the error that was not raised") {
    const Result<int> good = 3;
    const Result<int> bad = detail::Failure::of<IoError>("no file number ", 7);
    CHECK((good && good.value() == 3 && !bad));
    CHECK(text(good.error(), bad.error()) == "no file number 7");
    CHECK_ERROR(IoError, bad.value(), "no file number 7");
}

#define COMPILES(X, ...) compiles<X>([](auto&& x) -> decltype(static_cast<void>(__VA_ARGS__)) {})

namespace {

template <class X, class Function>
constexpr bool compiles(Function) {
    return std::is_invocable_v<Function, X&>;
}

} // namespace

TEST_CASE_TEMPLATE("mistakes do not compile, though their near misses do", X, Tensor, Var) {
    static_assert(std::is_base_of_v<std::runtime_error, Error> && std::is_base_of_v<Error, MemoryError>);
    static_assert(!std::is_convertible_v<double, X> && !std::is_convertible_v<int, X>);
    static_assert(!std::is_convertible_v<Var, Tensor> && !std::is_default_constructible_v<ConvSpec>);
    static_assert(!std::is_constructible_v<Shape, double> && !std::is_constructible_v<Shape, int, bool>);
    static_assert(std::is_same_v<decltype(Tensor() + Var()), Var> && std::is_same_v<decltype(Var().gt(0)), Tensor>);
    const std::pair<bool, bool> right_and_wrong[] = {
        {COMPILES(X, max(x, 0)), COMPILES(X, max(x, 0.5))},
        {COMPILES(X, x.variance(0, true)), COMPILES(X, x.variance(0, 1))},
        {COMPILES(X, x.sum(1)), COMPILES(X, x.sum(true))},
        {COMPILES(X, x.narrow(0, 1, 2)), COMPILES(X, x.narrow(0, 0.5, 2))},
        {COMPILES(X, x.reshape(2, 1, 3)), COMPILES(X, x.reshape(2, 1, 1.5))},
        {COMPILES(X, reshape(x, 2, 1, 3)), COMPILES(X, reshape(x, 2, 1, 1.5))},
        {COMPILES(X, x.matmul(x)), COMPILES(X, x.matmul(2.0))},
        {COMPILES(X, x + 1), COMPILES(X, x + "1")},
        {COMPILES(X, x = x[0]), COMPILES(X, x[0] = x)},
        {COMPILES(X, x += 1), COMPILES(X, x[0] += 1)},
        {COMPILES(Var, x += Tensor()), COMPILES(Tensor, x += Var())},
        {COMPILES(X, x.template data<float>()), COMPILES(X, x.clone().template data<float>())},
        {COMPILES(Tensor, x.set({0}, 1)), COMPILES(Tensor, x.transpose().set({0}, 1))},
        {COMPILES(Tensor, x.template mutable_data<float>()), COMPILES(const Tensor, x.template mutable_data<float>())}};
    for (std::size_t row = 0; row < std::size(right_and_wrong); ++row) {
        CAPTURE(row);
        CHECK(right_and_wrong[row].first);
        CHECK(!right_and_wrong[row].second);
    }
}

namespace {

// The library has private functions of these names, which fit the arguments better.
int multiply(const Var&, const Var&) { return 1; }
int body(const Var&) { return 2; }
int destroy(const Arena*) { return 3; }

} // namespace

TEST_CASE("a user's functions do not compete with the library's private ones") {
    const Tensor x = Tensor::eye(2);
    Arena arena(nullptr, 0);
    CHECK(multiply(x, x) == 1);
    CHECK(body(x) == 2);
    CHECK(destroy(&arena) == 3);
    using namespace nn;
    CHECK_SAME(linear(x, x, x[0]), tensor({{2, 0}, {1, 1}}));
}

TEST_CASE_TEMPLATE("assigning empty braces frees what was held, in a template too", Items, List<Tensor>) {
    const std::size_t before = memory_stats().live;
    Items items{Tensor::ones({100})};
    items = {};
    CHECK(memory_stats().live == before);
}
