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
        SHADERS(x.dtype(F16) + y, f({4, 6}), f({6}).dtype(BF16)),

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
        SHADERS(x.flip(0).dtype(F16).take(y, 0), in.whole({90, 7}, I8), in.whole({101}, I64, 0, 89)),
        SHADERS(nn::linear(x, y), f({1, 68}), f({37, 68}).dtype(BF16)),
        // The CPU loses nothing when it rounds these inputs to 8 bits.
        SHADERS(nn::linear(x, quantized_grid(37, 103, 4, x.device())), f({1, 103}).sign()),
        SHADERS(quantized_grid(37, 103, 8, x.device()).take(x), in.whole({9}, I64, 0, 36)),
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

} // namespace device_operations
