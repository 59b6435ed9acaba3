// Every elementwise operation at hard values, the class Op, and the machinery that brings operands to the kernels.
#include "nablatensor.hpp"

#include "operations/cases.hpp"
#include "operations/elementwise.hpp"

#include <set>

using namespace support;

namespace {

/// What `applied` should give, by the formula in the table of operations.
Tensor reference_for(const Op& op, const Tensor& x, const Tensor& y) {
    using operations::Array;
    if (op == Op::clamp()) return x.f64(); // without settings it has no bounds
    const std::vector<operations::Row> rows = operations::elementwise_rows();
    const auto row = std::find_if(rows.begin(), rows.end(), [&](const auto& one) { return one.name == op.name(); });
    REQUIRE(row != rows.end());
    const Array a(x), b(y);
    return (op.arity() == 3 ? row->reference(a, a, b, {}, {}, {}) : row->reference(a, b, {}, {}, {}, {})).tensor();
}

/// Those that take no floats. test_mathematics.cpp has their edges.
bool is_on_bits(const Op& op) { return op.name().substr(0, 7) == "bitwise"; }

template <class X>
X applied(const Op& op, const X& x, const X& y) {
    return op.arity() == 1 ? op(x) : op.arity() == 2 ? op(x, y) : op(x.gt(0), x, y);
}

/// Every pair of special values, then moderate values, then values of every magnitude.
template <class T>
std::pair<Tensor, Tensor> hard_operands() {
    using Limits = std::numeric_limits<T>;
    std::vector<double> special = {not_a_number};
    for (const double value : {0.0,
                               0.5,
                               1.0,
                               1.5,
                               2.0,
                               2.5,
                               3.0,
                               13.24,
                               20.0,
                               88.5,
                               100.0,
                               709.5,
                               8388609.0,
                               1e10,
                               0x1p120,
                               1e100,
                               inf,
                               double{Limits::max()},
                               double{Limits::min()},
                               double{Limits::denorm_min()}})
        special.insert(special.end(), {value, -value});
    std::vector<double> xs, ys;
    for (const double x : special) {
        xs.insert(xs.end(), special.size(), x);
        ys.insert(ys.end(), special.begin(), special.end());
    }
    Inputs inputs;
    for (int i = 0; i < 4000; ++i) {
        const int reach = i < 1000 ? 2 : i < 3000 ? 20 : Limits::max_exponent - 1;
        xs.push_back(std::ldexp(inputs.real(-2, 2), static_cast<int>(inputs.integer(-reach, reach))));
        ys.push_back(inputs.real(-4, 4));
    }
    if (sizeof(T) == 4 && !has_subnormal_floats)
        for (std::vector<double>* values : {&xs, &ys})
            for (double& value : *values) value *= std::abs(value) < Limits::min() ? 0 : 1;
    const DType dtype = sizeof(T) == 4 ? F32 : F64;
    return {Tensor::from(xs).dtype(dtype), Tensor::from(ys).dtype(dtype)};
}

} // namespace

TEST_CASE_TEMPLATE("every operation is within a few rounding errors of <cmath>", T, float, double) {
    using Limits = std::numeric_limits<T>;
    const auto [x, y] = hard_operands<T>();
    const std::vector<double> xs = values_of(x), ys = values_of(y);
    for (const Op& op : Op::all()) {
        if (is_on_bits(op)) continue;
        const Tensor result = applied(op, x, y);
        CHECK(result.dtype() == (op.type() == OpType::Comparison ? Bool : x.dtype()));
        const std::vector<double> actuals = values_of(result), references = values_of(reference_for(op, x, y));
        // As in PyTorch, these are x times a gate whose error is absolute.
        const bool is_gated = op == Op::gelu() || op == Op::gelu_tanh();
        std::string problems;
        for (std::size_t i = 0; i < xs.size() && problems.size() < 500; ++i) {
            const double a = xs[i], b = ys[i], actual = actuals[i], expected = static_cast<T>(references[i]);
            const double scale = is_gated ? std::abs(a) : std::abs(expected) + (op == Op::logaddexp() ? 1 : 0);
            // A gate below the normal range may be rounded coarsely, or flushed.
            const double floor = double{Limits::min()} * (op == Op::silu() || op == Op::mish() ? std::abs(a) + 1 : 1);
            const bool is_near =
                std::isfinite(expected) && std::abs(actual - expected) <= scale * 4 * Limits::epsilon();
            if (actual == expected || is_near || std::abs(actual - expected) <= floor) continue;
            if (!std::isnan(actual) || !std::isnan(expected))
                problems += text(op, "(", a, ", ", b, ") is ", actual, ", not ", expected, "\n");
        }
        CHECK(problems == "");
    }
}

TEST_CASE_TEMPLATE("a value does not depend on its position or its neighbours", T, float, double) {
    const auto [x, y] = hard_operands<T>();
    for (const Op& op : Op::all()) {
        if (is_on_bits(op)) continue;
        INFO(text(op));
        const Tensor whole = applied(op, x, y);
        CHECK_SAME(applied(op, x.flip(0), y.flip(0)).flip(0), whole);
        for (Int length = 1, start = 0; start + length <= x.numel(); start += 101, length = length % 19 + 1)
            CHECK_SAME(applied(op, x.narrow(0, start, length), y.narrow(0, start, length)),
                       whole.narrow(0, start, length));
    }
}

TEST_CASE("every operation takes every dtype that it says it takes") {
    for (const Op& op : Op::all()) {
        for (const DType dtype : all_dtypes) {
            INFO(text(op, " ", dtype));
            const Tensor x = tensor({0, 1, 2, 5, dtype == U8 ? 3 : -3}, dtype);
            const bool divides_whole = op == Op::fmod() || op == Op::remainder() || op == Op::floor_divide();
            const Tensor y = tensor({1, 1, 3, divides_whole ? 4 : 0, 2}, dtype);
            const List<DType> dtypes = op.arity() == 1   ? List<DType>{dtype}
                                       : op.arity() == 2 ? List<DType>{dtype, dtype}
                                                         : List<DType>{Bool, dtype, dtype};
            if (dtype == Bool && (op == Op::neg() || op == Op::sub())) {
                CHECK_ERROR(DTypeError, applied(op, x, y), op.name().data(), "Bool");
                CHECK_ERROR(DTypeError, op.output_dtype(dtypes), op.name().data(), "Bool");
                continue;
            }
            const bool shifts = op == Op::bitwise_left_shift() || op == Op::bitwise_right_shift();
            if ((is_on_bits(op) && operations::is_floating(dtype)) || (shifts && dtype == Bool)) {
                CHECK_ERROR(DTypeError, applied(op, x, y), op.name().data(), "integers");
                CHECK_ERROR(DTypeError, op.output_dtype(dtypes), op.name().data(), "integers");
                continue;
            }
            const Tensor result = applied(op, x, y);
            CHECK(result.dtype() == op.output_dtype(dtypes));
            const Tensor expected = reference_for(op, x, y);
            CHECK_CLOSE(result,
                        result.dtype() == F32 || dtype == F64 ? expected : expected.dtype(I64).dtype(result.dtype()),
                        1e-6);
        }
    }
}

TEST_CASE("integers are exact, wrap around, and never raise a signal") {
    const Int big = (Int{1} << 53) + 1;
    CHECK((tensor({big}, I64) + 2).to_vector<Int>()[0] == big + 2);
    CHECK(tensor({3}, I64).pow(39).to_vector<Int>()[0] == 4052555153018976267);
    CHECK_SAME(tensor({big, big - 1}, I64).eq(big), tensor({1, 0}));
    CHECK_SAME(tensor({16777217}, I32).gt(16777216.0), tensor({1}));
    CHECK_ERROR(DTypeError, tensor({1}, U8).maximum(300), "maximum", "300");
    CHECK_ERROR(DTypeError, tensor({1}, U8).clamp(-9, -1), "clamp", "-1");
    CHECK_ERROR(DTypeError, where(tensor({1}, Bool), 128, tensor({1}, I8)), "where", "128");
    CHECK_SAME(tensor({1}, U8).clamp(-5, 300).minimum(999), tensor({1}));
    CHECK_SAME(tensor({0.1}, F16).eq(0.1), tensor({1}));
    CHECK_SAME(tensor({0.1}, BF16).gt(0.1), tensor({0}));
    CHECK_SAME(tensor({200}, U8).lt(300), tensor({1}));
    CHECK_SAME(tensor({127, -128}, I8) + 1, tensor({-128, -127}));
    const Tensor lowest = tensor({INT64_MIN}, I64);
    for (const Tensor& result : {-lowest, lowest.abs(), lowest * -1, tensor({INT64_MAX}, I64) + 1})
        CHECK(result.to_vector<Int>()[0] == INT64_MIN);
    CHECK_SAME(tensor({INT32_MIN, 1, -1, 0, 7}, I32) / tensor({-1, 0, 0, 0, 2}, I32),
               tensor({0x1p31, inf, -inf, not_a_number, 3.5}));
    CHECK_SAME(tensor({2, 1, -1, -1, 0}, I32).pow(tensor({-1, -5, -3, -2, -1}, I32)), tensor({0, 1, -1, 1, 0}));
    CHECK_ERROR(DTypeError, tensor({2}, I32).pow(-1), "pow", "negative");
}

TEST_CASE("broadcasting, strides and mixed dtypes against plain loops") {
    const std::pair<Shape, Shape> shapes[] = {
        {{}, {5}},           {{3, 1}, {1, 4}},     {{2, 0}, {1}},       {{5, 31}, {31}},
        {{5, 33}, {5, 1}},   {{700, 3}, {3}},      {{3, 700}, {700}},   {{70, 65}, {70, 65}},
        {{4, 1, 9}, {6, 1}}, {{9, 1, 70}, {9, 1}}, {{2, 9001}, {2, 1}}, {{2, 1, 2, 1, 2, 1, 2}, {3, 1, 3, 1, 3, 1}}};
    const std::pair<DType, DType> dtypes[] = {{F32, F32}, {F64, F64}, {F32, F64}, {I8, F16}, {I32, I64}};
    Inputs inputs;
    const auto check = [&](const std::pair<Shape, Shape>& shape, std::pair<DType, DType> dtype) {
        INFO(text(shape.first, dtype.first, " ", shape.second, dtype.second));
        const Tensor a = inputs.whole(shape.first, dtype.first, -50, 50);
        const Tensor b = inputs.whole(shape.second, dtype.second, -50, 50);
        const operations::Array first(a), second(b);
        const Tensor expected = (first - second).tensor();
        const Tensor least = mapped([](auto x, auto y, auto) { return std::min(x, y); }, first, second).tensor();
        const Shape common = expected.shape();
        const std::vector<Tensor> as = layouts(a), bs = layouts(b);
        for (std::size_t i = 0; i < 4; ++i) {
            const Tensor &left = as[i % as.size()], &right = bs[i];
            CHECK_SAME(a - right, expected);
            CHECK_SAME(where(left.lt(b), left, right), least);
            Tensor target = std::move(layouts(Tensor::zeros(common, dtype.second))[i]);
            CHECK_SAME(Op::sub().into(left, b, target), expected);
        }
    };
    for (const auto& shape : shapes)
        for (const auto& dtype : dtypes) check(shape, dtype);
    check({{263, 259}, {263, 259}}, {F32, F32}); // enough for threads
    check({{263, 259}, {259}}, {I8, F64});
}

TEST_CASE("methods, free functions and operators name the right operation") {
    const Tensor x = tensor({-1.5, 0.25, 2, not_a_number, inf});
    const Tensor y = tensor({2, 0.25, -1, 1, 3});
#define BINARY(name)                                                                                                   \
    CHECK_SAME(x.name(y), Op::find(#name)(x, y));                                                                      \
    CHECK_SAME(name(2, Var::leaf(y)), Op::find(#name)(tensor(2), y));
    // clang-format off
    BINARY(add) BINARY(sub) BINARY(mul) BINARY(div) BINARY(pow) BINARY(maximum) BINARY(minimum)
    BINARY(eq) BINARY(ne) BINARY(lt) BINARY(le) BINARY(gt) BINARY(ge)
    CHECK_SAME(1 - y * 2 + 4 / -y, tensor({-5, -15.5, 7, -5, -5 - 4.0F / 3}));
    // clang-format on
#undef BINARY
    CHECK_SAME(scaled(y, 4), tensor({8, 1, -4, 4, 12}));
    CHECK_SAME(clamp(x, -1, 1), tensor({-1, 0.25, 1, not_a_number, 1}));
    CHECK_SAME(y.clamp(2, 1), Tensor::ones({5}));
    CHECK_SAME(leaky_relu(x, 0.5), tensor({-0.75, 0.25, 2, not_a_number, inf}));
    CHECK_CLOSE(elu(tensor({-1, 1}), 2), tensor({2 * std::expm1(-1), 1}), 1e-6);
    CHECK_SAME(where(y.gt(1), 5, -0.5), tensor({5, -0.5, -0.5, -0.5, 5}));
    CHECK_SAME(relu_backward(tensor({inf, 2, 3}), tensor({-1, 0, 1})), tensor({0, 0, 3}));

    CHECK_ERROR(ShapeError, x + Tensor::ones({2, 3}), "add", "(5)", "(2, 3)");
    CHECK_ERROR(ShapeError, x.lt(tensor({1, 2})), "lt", "(5)", "(2)");
    CHECK_ERROR(ShapeError, where(y.gt(0), x, tensor({1, 2})), "where", "(5)", "(2)");
    CHECK_ERROR(DTypeError, where(y, x, x), "where", "Bool");
    CHECK_ERROR(Error, Var().tanh(), "tanh", "undefined");
    const Tensor column = tensor(1).broadcast_to({Int{1} << 32, 1});
    CHECK_ERROR(ShapeError, column + column.transpose(), "add", "overflows");
    CHECK_ERROR(MemoryError, column + Tensor::ones({1000}), "add", "(4294967296, 1)");
}

TEST_CASE("allclose") {
    CHECK(allclose(tensor({1, inf}), tensor({1.000001, inf})));
    CHECK(allclose(tensor({1, 1}), tensor(2), 0.5, 0));
    CHECK(!allclose(tensor(2), tensor({1, 1}), 0.5, 0));
    CHECK(!allclose(tensor({1, 2}), tensor({1, 2.001})));
    CHECK(!allclose(tensor({not_a_number}), tensor({not_a_number})));
    CHECK(!allclose(tensor({1}), tensor({inf})));
    CHECK_ERROR(ShapeError, allclose(tensor({1, 2}), tensor({1, 2, 3})), "allclose", "(2)", "(3)");
}

TEST_CASE("a temporary gives its buffer to the result, unless someone else can see it") {
    const Tensor b = Tensor::full({100}, 3);
    Tensor a = Tensor::full({100}, 2);
    const float* const address = a.data<float>();
    const Tensor result = (b + std::move(a) * b).relu();
    CHECK(result.data<float>() == address);
    CHECK_SAME(result, Tensor::full({100}, 9));

    CHECK_SAME(Tensor(b).neg() + b.reshape(100).neg() + Var(b).neg(), Tensor::full({100}, -9));
    const Var leaf = Var::leaf(b.clone());
    const Var twice = leaf * 2;
    {
        const NoGrad no_grad;
        CHECK_SAME(Var(leaf).neg() + Var(twice).neg(), Tensor::full({100}, -9));
    }
    CHECK_SAME(b + leaf + twice, Tensor::full({100}, 12));
}

TEST_CASE("operations are found by any of their names") {
    std::set<int> numbers;
    for (const Op& op : Op::all()) {
        CHECK(numbers.insert(op.number()).second);
        CHECK(Op::find(op.name()) == op);
        if (!op.onnx_name().empty()) CHECK(Op::find(op.onnx_name()) == op);
        for (const std::string_view name : op.tensorflow_names()) CHECK(Op::find(name) == op);
    }
    const Op op = Op::find("Inv");
    CHECK((op == Op::reciprocal() && op != Op::neg() && op.arity() == 1 && op.type() == OpType::Unary));
    CHECK(text(op, " ", op.onnx_name(), " ", op.tensorflow_name()) == "reciprocal Reciprocal Reciprocal");
    CHECK((Op::pow().type() == OpType::Binary && Op::where().type() == OpType::Selection));
    CHECK_ERROR(Error, Op::find("RELU"), "Op::find", "RELU");
    CHECK_ERROR(Error, Op::find(""), "Op::find");
}

TEST_CASE("an Op takes settings, predicts its result, and writes by the rule for writes") {
    const Op leaky = Op::leaky_relu().with_args(0.5);
    CHECK((leaky != Op::leaky_relu() && leaky == Op::find("LeakyRelu").with_args({0.5})));
    CHECK(text(leaky) == "leaky_relu(0.5)");
    CHECK_SAME(Op::clamp().with_args(0, 1)(tensor({-2, 2})), tensor({0, 1}));
    CHECK(Op::add().output_shape({2, 1}, {3}) == Shape{2, 3});
    CHECK(Op::exp().output_shape(Shape{2, 3}) == Shape{2, 3});
    CHECK(Op::exp().output_shape({2, 3}) == Shape{2, 3});
    CHECK(Op::add().output_shape({{1}, {3}}) == Shape{3});
    CHECK((Op::div().output_dtype(I32, I64) == F32 && Op::lt().output_dtype(F64, I8) == Bool));

    Tensor x = tensor({-2, 2});
    const float* const address = x.data<float>();
    CHECK_SAME(leaky.in_place(x), tensor({-1, 2}));
    CHECK_SAME(Op::mul().in_place(x, 3), tensor({-3, 6}));
    CHECK_SAME(Op::abs().into(tensor({-4, 5}, I8), x), tensor({4, 5}));
    CHECK(x.data<float>() == address);
    const Tensor shared = x;
    CHECK_SAME(Op::neg().into(x, x), tensor({-4, -5}));
    CHECK_SAME(shared, tensor({4, 5}));
    // As with PyTorch's `out`, a result wraps around in its own dtype, however wide the target is.
    for (const DType wide : {F16, F32, I64}) {
        Tensor target = Tensor::zeros({1}, wide);
        CHECK_SAME(Op::add().into(tensor({1}, Bool), tensor({1}, Bool), target), tensor({1}));
        CHECK_SAME(Op::add().into(tensor({100}, I8), 100, target), tensor({-56}));
        CHECK_SAME(Op::neg().into(tensor({3}, U8), target), tensor({253}));
        CHECK_SAME(Op::square().into(tensor({65536}, I32), target), tensor({0}));
    }

    Tensor undefined, integers = tensor({1, 2}, I32);
    CHECK_ERROR(Error, Op::relu().with_args(1), "relu", "0 settings");
    CHECK_ERROR(Error, Op::add()(x), "add", "2 inputs");
    CHECK_ERROR(Error, Op::exp()(x, x), "exp", "1 input");
    CHECK_ERROR(Error, Op::exp().into(x, undefined), "exp", "undefined");
    CHECK_ERROR(ShapeError, Op::add().output_shape({2}, {3}), "add", "(2)", "(3)");
    CHECK_ERROR(ShapeError, Op::exp().into(tensor({1, 2, 3}), x), "exp", "(3)", "(2)");
    CHECK_ERROR(DTypeError, Op::exp().in_place(integers), "exp", "I32");
    CHECK_ERROR(DTypeError, Op::where().output_dtype(F32, F32, F32), "where", "Bool");
    CHECK_ERROR(ShapeError, Op::exp().diff({x}, tensor({1, 2, 3})), "exp", "(3)", "(2)");
}

TEST_CASE("diff gives the gradients of the tape, and can be differentiated") {
    const std::set<std::string_view> needs_positive = {"sqrt", "rsqrt", "log", "log1p", "log2", "log10", "pow"};
    Inputs inputs;
    for (const Op& op : Op::all()) {
        if (op.type() == OpType::Comparison || is_on_bits(op)) continue;
        INFO(text(op));
        const Tensor signs = tensor({1, needs_positive.count(op.name()) ? 1 : -1, 1});
        const bool is_bounded = op == Op::asin() || op == Op::acos() || op == Op::atanh();
        const Tensor a = op == Op::acosh() ? inputs.reals({2, 1, 3}, 1.2, 3)
                                           : inputs.reals({2, 1, 3}, 0.2, is_bounded ? 0.9 : 3) * signs;
        const Tensor b = inputs.reals({2, 1}, 0.5, 2) * tensor({{1}, {-1}});
        const Var x = Var::leaf(a), y = Var::leaf(b);
        const Var output = applied(op, x, y);
        const Tensor upstream = inputs.reals(output.shape());
        output.backward(upstream);
        const List<Tensor> gradients = op.arity() == 1   ? op.diff({a}, upstream)
                                       : op.arity() == 2 ? op.diff({a, b}, upstream)
                                                         : op.diff({a.gt(0), a, b}, upstream);
        CHECK_CLOSE(gradients[op.arity() == 3 ? 1 : 0], x.grad(), 1e-14);
        if (op.arity() > 1) CHECK_CLOSE(gradients.back(), y.grad(), 1e-14);
    }
    const Tensor a = inputs.reals({6}, -2, 2), b = inputs.reals({6});
    CHECK_DERIVATIVES(Op::tanh().diff({x}, y)[0], a, b);
}

TEST_CASE("gradients at corners and far out are PyTorch's") {
    const Tensor x = tensor({-1, 0, 1});
    CHECK_SAME(gradient_at(x, [](const Var& v) { return v.relu(); }), tensor({0, 0, 1}));
    CHECK_SAME(gradient_at(x, [](const Var& v) { return v.abs(); }), tensor({-1, 0, 1}));
    CHECK_SAME(gradient_at(x, [](const Var& v) { return v.clamp(0, 1); }), tensor({0, 1, 1}));
    CHECK_SAME(gradient_at(x, [](const Var& v) { return v.maximum(tensor(0)); }), tensor({0, 0.5, 1}));
    CHECK_SAME(gradient_at(x, [](const Var& v) { return v.minimum(v); }), tensor({1, 1, 1}));
    CHECK_SAME(gradient_at(x, [](const Var& v) { return v.pow(0); }), tensor({0, 0, 0}));
    CHECK_SAME(gradient_at(x, [](const Var& v) { return v.pow(2); }), tensor({-2, 0, 2}));
    CHECK_SAME(gradient_at(tensor({0, 2}), [](const Var& v) { return pow(0, v); }), tensor({0, 0}));
    const Tensor distant = tensor({-1e30, -200, 200, 1e30});
    for (const Op& op :
         {Op::silu(), Op::softplus(), Op::gelu(), Op::gelu_tanh(), Op::elu(), Op::mish(), Op::hardswish()})
        CHECK_CLOSE(gradient_at(distant, op), tensor({0, 0, 1, 1}), 1e-7);
    for (const Op& op : {Op::tanh(), Op::sigmoid(), Op::erf(), Op::hardsigmoid()})
        CHECK_CLOSE(gradient_at(distant, op), distant * 0, 1e-7);
}
