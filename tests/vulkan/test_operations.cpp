// Every row of the table of operations on a device against the CPU, where the other tests check it against references.
#include "../operations/table.hpp"
#include "exact_bindings.hpp"

namespace device_operations {

using namespace operations;

/// The value and the derivatives up to `order`, for inputs in one of the four `layouts`.
List<Var> results_on(Device device, const Function& function, const List<Var>& inputs, std::size_t layout, int order) {
    List<Var> moved;
    for (const Var& input : inputs) {
        Tensor x = input.value().on(device);
        if (layout > 0 && x.rank() > 0 && x.numel() > 0) x = layouts(x)[layout];
        moved.push_back(input.requires_grad() ? Var::leaf(x) : Var(x));
    }
    return results_of(function, moved, order);
}

/// Throws unless the device gives the CPU's results. It returns whether that took no fallback to the CPU.
bool compare(const Function& function, const List<Var>& inputs, std::size_t layout = 0, int order = 1) {
    const List<Var> expected = results_on(Device::cpu(), function, inputs, layout, order);
    const Counted counted;
    const List<Var> actual = results_on(gpu(), function, inputs, layout, order);
    const bool has_shaders = counted(&DeviceStats::fallbacks) == 0;
    if (actual.size() != expected.size()) require("only one has a gradient", "on the device");
    for (std::size_t i = 0; i < actual.size(); ++i) {
        double scale = 0; // a gradient is a sum of terms that may be as large as its largest element
        if (i > 0 && expected[i].defined())
            for (const double value : values_of(expected[i].value()))
                if (std::isfinite(value)) scale = std::max(scale, std::abs(value));
        const std::string problem = device_mismatch(actual[i], expected[i], (order > 1 ? 1e-4 : 1e-5) * (1 + scale));
        if (!problem.empty()) require(problem, text("result ", i, " in ", inputs[0].dtype(), ", layout ", layout));
    }
    return has_shaders;
}

bool compare(const Case& test, std::size_t layout = 0, int order = 1, DType dtype = F32) {
    return compare(function_of(test), vars_of(test, draw(test, dtype)), layout, order);
}

/// Other cases for the row that has this call.
struct Resized {
    const char* call;
    const char* cases;
};

std::vector<Row> resized_rows(std::initializer_list<Resized> list) {
    const std::vector<Row> table = all_rows();
    std::vector<Row> rows;
    for (const Resized& resized : list) {
        const auto row = std::find_if(table.begin(), table.end(),
                                      [&](const Row& one) { return std::strcmp(one.call, resized.call) == 0; });
        if (row == table.end()) FAIL("no row has the call ", std::string(resized.call));
        rows.push_back(*row);
        rows.back().cases = resized.cases;
    }
    return rows;
}

/// Shapes that take several tiles, workgroups or passes, or that select another shader.
std::vector<Row> large_rows() {
    return resized_rows({
        {"mul(x, y)", "(3,5,8) (5,1) | (4,2,3,3,2,2) (2)"},
        {"div(x, y)", "(1031) (1031) | (1031) ()"},
        {"maximum(x, y)", "(600) (600)"},
        {"where(x, y, z)", "mask(9,70) (9,70) (70)"},
        {"sum(x)", "small(9001)"},
        {"sum(x, s)", "small(300,33) [0] | small(300,33) [1]"},
        {"mean(x, s)", "(37,3,20) [0,2]"},
        {"max(x, s)", "(2,300,17) [1] | (3,1100) [-1]"},
        {"min(x, s)", "(2,300,17) [1]"},
        {"argmin(x, s[0], I64)", "whole(700,20) [0]"},
        {"norm(x, s)", "(5,40) [1]"},
        {"variance(x, s)", "(5,40) [1]"},
        {"stddev(x, s, true, 1)", "(5,40) [1]"},
        {"logsumexp(x, s)", "(5,40) [1]"},
        {"softmax(x, s[0])", "(70,10) [1] | (2,1500) [1]"},
        {"log_softmax(x, s[0])", "(70,10) [0] | (2,1500) [1]"},
        {"take(x, y, s[0])", "(90,12) below90(4,50) [0] | (3,700) below700(30) [1] | (2) below2(9000) [0]"},
        {"gather(x, y, s[0])", "(4,6,3) below6(3,9,3) [1]"},
        {"scatter_add(x, y, z, s[0])", "(50,20) below50(70,20) (70,20) [0]"},
        {"matmul(x, y)", "small(36,20) small(20,68) | small(67,35) small(35,5) | small(3,1,5,7) small(2,7,9) | "
                         "small(13) small(2,13,6) | small(3,1100) small(1100,2) | small(2,1,17,15) small(3,15,34) | "
                         "small(9,1100) small(1100,21) | small(70,260) small(260) | small(301) small(301,45) | "
                         "small(2,3,1,50,3,3) small(2,1,2,50,3,3)"},
        {"nn::linear(x, y, z)",
         "small(1,300) small(37,300) (37) | small(2,9001) small(2,9001) (2) | small(2,9,12) small(20,12) (20)"},
        {"conv2d(x, y, z, options_of(s))", "small(5,3,6,7) small(5,3,3,3) (5) [1,1,1,1,1,1,1] | "
                                           "small(4,8,6,5) small(16,4,3,2) (16) [2,1,1,2,1,2,2] | "
                                           "small(3,5,7,9) small(5,1,3,3) (5) [1,1,1,1,1,1,5] | "
                                           "small(2,3,9,11) small(6,1,2,3) (6) [2,2,2,1,1,2,3]"},
        {"conv2d(x, y, options_of(s))", "small(3,4,7,9) small(6,2,3,2) [2,3,2,0,2,1,2] | "
                                        "small(9,2,13,13) small(2,1,2,2) [1,1,0,0,1,1,2] | "
                                        "small(3,2,60,61) small(2,1,2,2) [1,1,0,0,1,1,2]"},
        {"conv1d(x, y, z, options_of(s))", "small(2,3,11) small(20,3,4) (20) [1,1,0,0,1,1,1]"},
        {"conv_transpose2d(x, y, z, options_of(s))", "small(2,3,4,3) small(3,2,3,3) (2) [2,2,0,0,1,1,1]"},
        {"max_pool2d(x, s[0], s[1], s[2])", "(4,3,9,8) [3,2,1]"},
        {"avg_pool2d(x, s[0], s[1], s[2])", "(4,3,9,8) [3,2,1]"},
        {"nn::cross_entropy(x, y)", "(50,19) below19(50) | (2,4,5) label4(2,5)"},
        {"nn::layer_norm(x, y, z)", "(30,4,10) (4,10) (4,10) | (9,150) (150) (150)"},
        {"nn::batch_norm(x, {}, {}, y, z, true)", "(4,3,5,2) (3) (3) | (300,17) (17) (17)"},
        {"nn::attention(x, y, z, true)", "small(2,3,9,8) small(2,1,12,8) (2,1,12,5)"},
        {"dropped(x)", "(3,333)"},
    });
}

/// What a row cannot express: special values, mixed dtypes, writes, and views of views.
struct Special {
    const char* text;
    Var (*call)(OPERANDS(Var));
    bool has_shaders; ///< for it and its gradient
    List<Tensor> inputs;
};

#define SPECIAL(has_shaders, expression, ...)                                                                          \
    Special {                                                                                                          \
        (#expression), [](OPERANDS(Var)) -> Var { return expression; }, has_shaders, { __VA_ARGS__ }                   \
    }
#define SHADERS(...) SPECIAL(true, __VA_ARGS__)
#define FALLBACK(...) SPECIAL(false, __VA_ARGS__)

bool compare(const Special& test, std::size_t layout = 0, int order = 1) {
    INFO(std::string(test.text));
    List<Var> inputs;
    for (const Tensor& x : test.inputs) inputs.push_back(x.dtype() == F32 || x.dtype() == F64 ? Var::leaf(x) : Var(x));
    return compare([&](const List<Var>& xs) { return call_with(test.call, xs, {}); }, inputs, layout, order);
}

Tensor written(Tensor x, const Tensor& y) {
    x += y;
    x.set({1, 2}, 7);
    x.set_slice(0, 2, y.narrow(0, 0, 1));
    x *= x.flip(1);
    return x;
}

std::vector<Special> specials() {
    Inputs in;
    const auto f = [&](const Shape& shape) { return in.reals(shape).f32(); };
    const auto below = [&](Int end, const Shape& shape, DType dtype) { return in.whole(shape, dtype, 0, end - 1); };
    const Tensor holed = tensor({{1, not_a_number, 5, 6}, {-inf, -inf, -inf, -inf}, {3, 3, inf, -0.0}});
    return {
        SHADERS(x.permute({5, 3, 1, 4, 2, 0}) * y, f({2, 3, 2, 3, 2, 4}), f({2})),
        SHADERS(x * y, f({4, 6}), in.whole({4, 6}, I64)),
        SHADERS(x.eq(y), below(3, {40}, I64), below(3, {40}, I32)),
        SHADERS(written(x.value(), y.value()), f({4, 8}), f({4, 8})),
        FALLBACK(x * y + 1, in.whole({4, 6}, I32), in.whole({6}, I64)),
        FALLBACK((x * y).exp().sum(0), in.reals({4, 6}), f({6})),
        FALLBACK(x.dtype(F16) + y, f({4, 6}), f({6}).dtype(BF16)),

        SHADERS(x.nan_to_num(2, 3, -4) + x.isclose(3), holed),
        SHADERS(x.mish() + x.log_sigmoid() + x.asinh() + x.atan(), tensor({-1e4, -30, -5, 0, 5, 30, 1e4})),
        SHADERS(x.hypot(y) + x.atan2(y), tensor({0, 0, -3}), tensor({0, -2, 0})),
        SHADERS(x.detach().max(1), holed),
        SHADERS(x.detach().min(1), holed),
        SHADERS(x.argmax(1) + x.argmin(1) * 4, holed),
        SHADERS(x.detach().softmax(), holed),
        SHADERS(x.product({0, 2}), f({30, 2, 40}) * 0.01 + 1),
        SHADERS(x.detach().norm(), tensor({3e30, 4e30})),
        SHADERS(x.gt(0.9).any(1) + x.lt(0.9).all(1), f({20, 10})),
        FALLBACK(x.sum(0), in.whole({4, 6}, I32)),
        FALLBACK(x.sum(0) + x.mean(1).sum(), f({0, 3})),

        SHADERS(concat({x, y.flip(0), x.slice(1, 1, 6, 2)}, 1).pad(0, 1, 2, 0.5), f({30, 20}), f({30, 3})),
        SHADERS(x.transpose().contiguous() + x.flip(0).transpose().clone(), f({45, 70})),
        SHADERS(x.permute({2, 3, 0, 4, 1}).clone(), f({2, 33, 3, 2, 9})),
        SHADERS(concat({x.transpose(), y}, 1), in.whole({35, 40}, I64), in.whole({40, 2}, I64)),
        SHADERS(x.take(y, 1), f({3, 700}), below(700, {30}, F32)),
        SHADERS(x.take(y, 0), f({9}), below(9, {30}, I32)),
        SHADERS(x.take(y, 0), in.whole({9, 2}, I64), in.whole({7}, I64)),

        SHADERS(x.matmul(y), f({3, 0}), f({0, 2})),
        FALLBACK(x.matmul(y), in.whole({3, 4}, I32), in.whole({4, 2}, I32)),
        FALLBACK(x.conv2d(y), in.reals({1, 2, 4, 4}), in.reals({3, 2, 2, 2})),
        SHADERS(x.max_pool2d(2, 3), in.whole({2, 7, 9}, F32)),
        SHADERS(x.detach().max_pool2d(2, 2), holed.reshape(3, 2, 2)),
        FALLBACK(x.max_pool2d(2, 2), in.reals({2, 4, 4})),

        FALLBACK(x.softmax(0), in.reals({3, 4})),
        SHADERS(nn::layer_norm(x.detach(), y.detach(), z.detach()), f({9, 150}), f({150}), f({150})),
        SHADERS(nn::layer_norm(x.detach()), tensor({40000, 40001, 40002, 40003})),
        FALLBACK(nn::layer_norm(x, y), in.reals({3, 5}), f({5})),
        FALLBACK(nn::batch_norm(x, Var(), Var(), y, z, true), in.reals({4, 3, 2}), f({3}), f({3})),
        SHADERS(checkpoint([](const Var& a) { return dropped(a.sin()); }, x), f({20})),
    };
}

void check_shaders(const Case& test) {
    if (!test.is_as_written()) return;
    const bool has_shaders = compare(test);
    const List<Tensor> inputs = draw(test, F32);
    // A sum of nothing has no shader, and the loss of an empty result is such a sum.
    bool is_empty = call_with(test.row.on_tensors, inputs, test.settings).numel() == 0;
    for (const Tensor& input : inputs) is_empty = is_empty || input.numel() == 0;
    if (has_shaders == test.has(falls_back) && !is_empty)
        require(has_shaders ? "it did not" : "it did", "falling back to the CPU");
}

TEST_CASE("every operation and its gradient agree with the CPU's, by shaders where promised") {
    for_each_case(check_shaders);
    for_each_case(check_shaders, large_rows());
    for (const Special& test : specials()) {
        INFO(std::string(test.text));
        CHECK(compare(test) == test.has_shaders);
    }
}

/// Compares the first case of each row, and all the large and special ones.
template <std::size_t Layout, int Order>
void compare_all() {
    for_each_case([](const Case& test) {
        if (test.kind == Kind::First) compare(test, Layout, Order);
    });
    for_each_case([](const Case& test) { compare(test, Layout, Order); }, large_rows());
    for (const Special& test : specials()) compare(test, Layout, Order);
}

TEST_CASE("second derivatives agree with the CPU's") { compare_all<0, 2>(); }

TEST_CASE("operations take any strides") {
    compare_all<1, 1>();
    compare_all<2, 1>();
    compare_all<3, 1>();
}

TEST_CASE("operations take tensors that are larger than a binding") {
    const TinyLimits limits;
    compare_all<0, 1>();
    compare_all<2, 1>();
}

TEST_CASE("operations take other dtypes") {
    for_each_case([](const Case& test) {
        if (test.kind != Kind::First) return;
        for (const DType dtype : {F64, I32}) compare(test, 0, 1, dtype);
    });
}

// CI runs it alone, with a check of each access. Such shaders take lavapipe seconds to compile, so the cases are few:
// each shader, in shapes that end inside its tiles, whole and cut into pieces.
TEST_CASE_FIXTURE(ExactBindings, "every shader keeps within its bindings") {
    Inputs in;
    const auto f = [&](const Shape& shape) { return in.reals(shape).f32(); };
    const Special ragged[] = {
        SHADERS(dropped(x.transpose().clone().flip(0) * y), f({45, 33}), f({45})),
        SHADERS(x.transpose().clone(), in.whole({35, 9}, I64)),
        SHADERS(x.sum({0, 2}) + x.detach().product({0, 2}) + x.argmax(0).sum(1), f({259, 2, 9}) * 0.01 + 1),
        SHADERS(x.take(y, 0), f({90, 7}), in.whole({101}, I64, 0, 89)),
        SHADERS(x.detach().matmul(y.detach()), f({13, 19}), f({19, 67})),
        SHADERS(x.detach().matmul(y.detach()), f({12, 20}), f({20, 68})),
        SHADERS(nn::linear(x, y, z), f({1, 68}), f({37, 68}), f({37})),
        SHADERS(x.conv2d(y, z, ConvOptions().stride(2, 1).padding(1, 2)), f({3, 7, 6, 5}), f({7, 7, 3, 2}), f({7})),
        SHADERS(x.conv2d(y, z, ConvOptions().stride(2).padding(1).groups(3)), f({3, 3, 9, 11}), f({3, 1, 3, 3}),
                f({3})),
        SHADERS(x.max_pool2d(3, 2, 1) + x.avg_pool2d(3, 2, 1), f({4, 3, 9, 8})),
        SHADERS(nn::cross_entropy(nn::layer_norm(x).softmax(), y), f({37, 19}), in.whole({37}, I64, 0, 18)),
    };
    const auto run = [&] {
        for (const Special& test : ragged) compare(test);
        const Var w = Var::leaf(Tensor::ones({1001}).on(gpu()));
        w.sum().backward();
        optim::Adam({w}, 0.5).step();
        CHECK_ON_DEVICE(w, Tensor::full({1001}, 0.5), 1e-6);
    };
    const Counted counted;
    run();
    const TinyLimits limits;
    run();
    CHECK(counted(&DeviceStats::fallbacks) == 0);
}

TEST_CASE("operations take empty tensors, and those of rank 0") {
    for_each_case([](const Case& test) {
        const auto is_scalar = [](const Input& input) { return input.shape.rank() == 0; };
        if (test.kind == Kind::Empty) compare(test);
        if (test.kind == Kind::Empty || std::any_of(test.inputs.begin(), test.inputs.end(), is_scalar))
            compare(test, 0, 2);
    });
    const Special all_skipped = SHADERS(nn::cross_entropy(x, y), Tensor::ones({2, 3}), tensor({-100, -100}, I64));
    for (const int order : {1, 2}) compare(all_skipped, 0, order);
}

TEST_CASE("an image or a plane that only just misses a binding goes through the CPU") {
    const TinyLimits limits;
    Inputs in;
    for (const Int width : {384, 385}) {
        const Tensor image = in.reals({1, 1, 1, width}).f32();
        compare(FALLBACK(x.conv2d(y), image, image.narrow(3, 0, 2)));
        compare(FALLBACK(x.max_pool2d(1, 2), image));
    }
}

/// The same specials, the same signs, and within `ulps` of the value in F64, or `slack` of it.
std::string inaccuracy(const std::vector<float>& actual, const Tensor& exact, const Tensor& x, double ulps,
                       double slack) {
    const std::vector<double> expected = exact.to_vector<double>();
    for (std::size_t i = 0; i < actual.size(); ++i) {
        const double a = actual[i], b = expected[i], rounded = static_cast<float>(b);
        const bool is_near = std::abs(a - b) <= ulps * 0x1p-23 * std::abs(b) + slack;
        if (std::isnan(b) ? !std::isnan(a) : a != rounded && !(std::isfinite(b) && is_near))
            return text(a, ", not ", b, ", at ", x.flatten().at({i}));
    }
    return "";
}

TEST_CASE("every elementwise operation has a shader that is accurate over the whole range") {
    Inputs in;
    std::vector<double> values{0, -0.0, inf,  -inf, not_a_number, 1,      -1,  2,   -2,
                               3, 0.5,  -0.5, 2.5,  3e38,         -13.24, 100, 0.63};
    const Tensor hard = Tensor::from(values).f32();
    for (int i = 0; i < 3000; ++i)
        values.push_back(in.real(-1, 1) * std::pow(2, i % 2 == 0 ? in.real(-100, 127) : in.real(-3, 7)));
    const Tensor sweep = Tensor::from(values).f32();
    constexpr double flushed = 1.2e-38; // a device may flush subnormal numbers
    for (const Op& op : Op::all()) {
        const std::string_view name = op.name();
        INFO(name);
        if (op.arity() > 2 || name.substr(0, 7) == "bitwise") continue; // these are in the table
        const Tensor x = op.arity() == 1 ? sweep : hard.unsqueeze(1).broadcast_to({hard.numel(), hard.numel()});
        const auto apply = [&](const Tensor& a, const Tensor& b) { return op.arity() == 1 ? op(a) : op(a, b); };
        const Counted counted;
        const std::vector<float> actual = apply(x.on(gpu()), hard.on(gpu())).to_vector();
        CHECK(counted(&DeviceStats::fallbacks) == 0);
        // These two exponentiate a number that was already rounded, and gelu's tail has only an absolute bound.
        const double ulps = name == "pow" || name == "gelu_tanh" ? 128 : 4;
        const bool is_gated = name == "silu" || name == "gelu_tanh" || name == "mish";
        // The two terms of logaddexp may cancel.
        const double slack = name == "gelu" || name == "logaddexp" ? 3e-7 : is_gated ? 128 * flushed : flushed;
        CHECK(inaccuracy(actual, apply(x.f64(), hard.f64()), x, ulps, slack) == "");
        if (op.arity() == 1 || name == "pow") continue;
        const Tensor y = sweep.flip(0), exact = op(sweep.f64(), y.f64());
        CHECK(inaccuracy(op(sweep.on(gpu()), y.on(gpu())).to_vector(), exact, sweep, ulps, slack) == "");
    }
}

/// Each element is within `tolerance` of the expected one, relatively, however small that is.
#define CHECK_RELATIVE(actual, expected, tolerance)                                                                    \
    CHECK_CLOSE((actual).on(Device::cpu()).f64() / (expected), (expected).ones_like(), tolerance)

Var leaf_there(const Tensor& x) { return Var::leaf(x.f32().on(gpu())); }

TEST_CASE("a product overflows or underflows only if its result does") {
    CHECK(Tensor::arange(0, 50, 0.5).on(gpu()).product().item() == 0);
    const Tensor rows = tensor({{0x1p100, 0x1p100, -0x1p-120, 0x3p-60},
                                {1e30, 1e30, 0, 1e30},
                                {1e30, 1e30, -1, 1},
                                {1e-30, 1e-30, 1, 1},
                                {0, 1, inf, 1},
                                {1, not_a_number, 0, 1},
                                {0x1p-140, 0x1p127, 1, 3}});
    CHECK_ON_DEVICE(rows.on(gpu()).product(1), tensor({-0x3p20, 0, -inf, 0, not_a_number, not_a_number, 0x3p-13}), 0);
    const Var factors = leaf_there(tensor({0x1p100, 0x1p100, 0, 0x1p-100, 0x1p-99}));
    CHECK_ON_DEVICE(grad(factors.product(), {factors})[0], tensor({0, 0, 2, 0, 0}), 0);
    // Several passes, whose partial products are far out of range.
    const Tensor halves = concat({Tensor::full({30000}, 0x1p90), tensor({7}), Tensor::full({30000}, 0x1p-90)});
    CHECK(halves.on(gpu()).product().item() == 7);
    const TinyLimits limits;
    CHECK_ON_DEVICE(halves.reshape(-1, 1).broadcast_to({60001, 2}).on(gpu()).product(0), tensor({7, 7}), 0);
}

TEST_CASE("sums, means and spreads overflow only if their results do") {
    const Tensor huge = tensor({2e38, 3e38}).on(gpu());
    CHECK_RELATIVE(huge.mean(), tensor({2.5e38}, F64), 1e-6);
    CHECK_RELATIVE(huge.stddev(), tensor({5e37}, F64), 1e-6);
    CHECK(huge.sum().item() == inf);
    // Two runs of axes, of which the first takes two passes.
    const Tensor opposed = tensor({0x1p127, -0x1p127, 0x1p113}).reshape(3, 1, 1).broadcast_to({3, 2, 9000}).on(gpu());
    CHECK_ON_DEVICE(opposed.sum({0, 2}), Tensor::full({2}, 0x1p113 * 9000), 0);
    CHECK_RELATIVE(Tensor::full({9000}, 1e-37).on(gpu()).mean(), tensor({1e-37}, F64), 1e-5);
}

TEST_CASE("any byte but 0 is true") {
    static const unsigned char bytes[] = {0, 255, 2, 1};
    const Tensor flags = Tensor::wrap(reinterpret_cast<const bool*>(bytes), {4}).on(gpu());
    CHECK(flags.sum().item() == 3);
    CHECK_ON_DEVICE(flags.f32(), tensor({0, 1, 1, 1}), 0);
}

TEST_CASE("normalization and both passes of its gradient hold at any scale") {
    const Tensor x = tensor({{1, -2, 4, 0}}, F64), upstream = tensor({{0.5, 2, -1, 3}}, F64);
    using Norm = Var (*)(const Var&);
    const Norm norms[] = {
        [](const Var& a) { return nn::layer_norm(a, Var(), Var(), 0); },
        [](const Var& a) { return nn::rms_norm(a + a.detach().max(), Var(), 0); },
        [](const Var& a) { return nn::batch_norm(a.transpose(), Var(), Var(), Var(), Var(), true, 0).transpose(); },
    };
    for (const Norm norm : norms) {
        const Var unscaled = Var::leaf(x), expected = norm(unscaled);
        const Tensor slope = grad((expected * upstream).sum(), {unscaled})[0].value();
        for (const double scale : {1e-30, 1e20, 1e35}) {
            for (const bool create_graph : {false, true}) {
                INFO(text(scale, " ", create_graph));
                const Var a = leaf_there(x * scale), y = norm(a);
                CHECK_RELATIVE(y, expected, 1e-5);
                CHECK_RELATIVE(grad((y * upstream.f32().on(gpu())).sum(), {a}, create_graph)[0], slope / scale, 1e-5);
            }
        }
    }
    CHECK_ON_DEVICE(nn::layer_norm(tensor({2e38, 3e38}).on(gpu())), tensor({-1, 1}), 1e-6);

    // A constant row has only eps to divide by.
    const Tensor slope = (upstream - upstream.mean()) / std::sqrt(1e-5);
    for (const bool create_graph : {false, true}) {
        const Var a = leaf_there(Tensor::full({1, 4}, 1e30)), y = nn::layer_norm(a);
        CHECK_ON_DEVICE(y, Tensor::zeros({1, 4}), 0);
        CHECK_RELATIVE(grad((y * upstream.f32().on(gpu())).sum(), {a}, create_graph)[0], slope, 1e-5);
    }
}

TEST_CASE("a confident prediction keeps its small loss and gradient") {
    const double small = std::exp(-20.0);
    const Tensor label = tensor({0}, I64).on(gpu());
    for (const bool create_graph : {false, true}) {
        const Var logits = leaf_there(tensor({{20, 0, 0}})), loss = nn::cross_entropy(logits, label);
        CHECK_RELATIVE(loss, tensor({2 * small}, F64), 1e-6);
        CHECK_RELATIVE(grad(loss, {logits}, create_graph)[0], tensor({{-2 * small, small, small}}, F64), 1e-6);
        for (const Var& first : {logits.softmax()[0][0], logits.log_softmax()[0][0]})
            CHECK_RELATIVE(grad(first, {logits}, create_graph)[0], tensor({{2 * small, -small, -small}}, F64), 1e-6);

        const Var logit = leaf_there(tensor({18})), binary = nn::bce_with_logits(logit, logit.value().ones_like());
        CHECK_RELATIVE(binary, tensor({std::exp(-18.0)}, F64), 1e-6);
        CHECK_RELATIVE(grad(binary, {logit}, create_graph)[0], tensor({-std::exp(-18.0)}, F64), 1e-6);
    }
    CHECK_RELATIVE(tensor({0, 20, -1}).on(gpu()).log_softmax(), tensor({-20, -small * (1 + std::exp(-1.0)), -21}, F64),
                   1e-6);
    CHECK_ON_DEVICE(tensor({3e38, -3e38, 3e38, -inf}).on(gpu()).softmax(), tensor({0.5, 0, 0.5, 0}), 0);
}

TEST_CASE("what is impossible or hidden adds nothing to a loss or a gradient") {
    for (const bool create_graph : {false, true}) {
        const Var logits = leaf_there(tensor({{0, -inf, 0}}));
        const Var loss = nn::cross_entropy(logits, tensor({{1, 0, 0}}).on(gpu()));
        CHECK_ON_DEVICE(loss, tensor({std::log(2.0)}), 1e-6);
        CHECK_ON_DEVICE(grad(loss, {logits}, create_graph)[0], tensor({{-0.5, 0, 0.5}}), 1e-6);

        const Var q = leaf_there(tensor({{1}}));
        const Tensor k = tensor({{0}, {0}, {5}}).on(gpu()), v = tensor({{1}, {1}, {3e38}}).on(gpu());
        const Var seen = nn::attention(q, k, v, tensor({1, 1, 0}, Bool).on(gpu()));
        CHECK_ON_DEVICE(grad((seen * 4).sum(), {q}, create_graph)[0], tensor({{0}}), 0);
    }
    const auto binary = [](double logit, double target) {
        return nn::bce_with_logits(tensor({logit}).on(gpu()), tensor({target}).on(gpu())).item();
    };
    CHECK((binary(inf, 1) == 0 && binary(-inf, 0) == 0 && binary(inf, 0.5) == inf && binary(-inf, 1) == inf));
}

TEST_CASE("every dtype travels whole, and converts as on the CPU") {
    const Tensor reals =
        tensor({0, -0.0, 1, -1.5, 127.9, -129, 256, 3e9, -3e9, 1e15, -1e15, 1e19, -1e19, inf, not_a_number}, F64);
    const Tensor wholes = tensor({0, -1, 200, -200, (1LL << 40) + (1LL << 16) + 1, -(1LL << 53) - 1, 1LL << 31,
                                  1LL << 32, std::numeric_limits<Int>::min(), std::numeric_limits<Int>::max()},
                                 I64);
    for (const Tensor& values : {reals, wholes}) {
        for (const DType from : all_dtypes) {
            for (const DType to : all_dtypes) {
                INFO(text(values.dtype(), " as ", from, " to ", to));
                const Tensor x = values.dtype(from), converted = x.on(gpu()).dtype(to);
                CHECK_ON_DEVICE(converted, x.dtype(to), 0);
                CHECK(converted.to_vector<Int>() == x.dtype(to).to_vector<Int>());
            }
        }
    }
}

TEST_CASE("a device draws the CPU's random numbers") {
    const TinyLimits limits;
    Random here(7), there(7);
    CHECK_ON_DEVICE(there.uniform({33, 31}, gpu()), here.uniform({33, 31}), 0);
    CHECK_ON_DEVICE(there.normal({3001}, gpu()), here.normal({3001}), 1e-6);
    for (const double p : {0.0, 0.3, 1.0})
        CHECK_ON_DEVICE(there.bernoulli(p, {999}, gpu()), here.bernoulli(p, {999}), 0);
    const Tensor logits = Inputs().reals({5, 4});
    CHECK_ON_DEVICE(there.categorical(logits.on(gpu())), here.categorical(logits), 0);
}

TEST_CASE("transforms, reads and text work on a device") {
    const Tensor x = Inputs().reals({2, 3}).f32(), there = x.on(gpu());
    const auto f = [](const Var& a) { return a.matmul(a.transpose()).tanh(); };
    const auto g = [&](const Var& a) { return f(a).sum(); };
    CHECK_ON_DEVICE(jacobian(f, there), jacobian(f, x), 1e-5);
    CHECK_ON_DEVICE(hessian(g, there), hessian(g, x), 1e-5);
    CHECK_ON_DEVICE(jvp(f, there, there).product, jvp(f, x, x).product, 1e-5);
    CHECK(static_cast<bool>(gradcheck([&](const List<Var>& xs) { return g(xs[0]); }, {Var::leaf(there.f64())})));
    CHECK(there.transpose().to_string() == x.transpose().to_string());
    CHECK(there.at({1, -1}) == x.at({1, 2}));
    CHECK(allclose(there * 2, there + there));
    CHECK(to_dot(g(Var::leaf(there))).find("tanh") != std::string::npos);

    const Var leaf = Var::leaf(x);
    (leaf.on(gpu()) * there).on(Device::cpu()).sum().backward();
    CHECK(leaf.grad().device() == Device::cpu());
    CHECK_SAME(leaf.grad(), x);
}

TEST_CASE("operations take more groups than an axis holds, and tensors beyond 128 MiB") {
    constexpr Int rows = 20000000;
    const Tensor ones = tensor({1}).on(gpu()).broadcast_to({rows, 2}) * 1;
    CHECK_SAME(ones.mean(0), tensor({1, 1}));
    CHECK_SAME(ones.narrow(1, 1, 1).sign().min(), tensor({1}));
    Tensor table = ones.reshape(-1, 1000) * 2;
    table.set({-1, -1}, 5);
    CHECK_SAME(table.take(tensor({0, 39999}).on(gpu()), 0).sum(1), tensor({2000, 2003}));
    CHECK(table.flatten().argmax(0, I64).item() == 2 * rows - 1);
}

TEST_CASE("large tiles and deep products") {
    Inputs in;
    const Tensor a = in.whole({1030, 40}, F32), b = in.whole({40, 1028}, F32), deep = in.whole({1000003}, F32, 0, 2);
    CHECK(a.on(gpu()).matmul(b.on(gpu())).to_vector() == a.matmul(b).to_vector());
    CHECK(deep.on(gpu()).matmul(deep.on(gpu())).item() == deep.matmul(deep).item());
    const Tensor image = in.whole({1, 32768, 1, 1}, F32), row = in.reals({1 << 20}).f32();
    CHECK(image.on(gpu()).conv2d(image.on(gpu())).item() == image.conv2d(image).item());
    CHECK(allclose(nn::layer_norm(row.on(gpu())).on(Device::cpu()), nn::layer_norm(row), 1e-4, 1e-5));
}

} // namespace device_operations
