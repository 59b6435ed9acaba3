// `compile` joins elementwise operations into chains. The reference is the same function run as it is, whose bits a
// chain must keep; sums are compared with exact ones.
#include "support.hpp"

#include <functional>

namespace test_fusion {

using namespace support;
using Vars = List<Var>;
using Function = std::function<Vars(const Vars&)>;

/// Unlike CHECK_SAME it tells -0 from 0, and is quick on large tensors. Any NaN equals any other.
bool same_bits(const Tensor& a, const Tensor& b) {
    if (a.shape() != b.shape() || a.dtype() != b.dtype()) return false;
    const Tensor x = a.f64().contiguous(), y = b.f64().contiguous();
    const double *p = x.data<double>(), *q = y.data<double>();
    for (Int i = 0, count = x.numel(); i < count; ++i)
        if (std::isnan(p[i]) ? !std::isnan(q[i]) : p[i] != q[i] || std::signbit(p[i]) != std::signbit(q[i]))
            return false;
    return true;
}

void check_bits(const Function& f, const Vars& xs, const std::string& what) {
    const Vars expected = f(xs), actual = compile(f)(xs);
    for (std::size_t i = 0; i < expected.size(); ++i)
        if (!same_bits(actual[i].value(), expected[i].value()))
            report(text(what, ": result ", i, " of shape ", expected[i].shape(), " differs"), __FILE__, __LINE__);
}

/// An operand that broadcasts to `shape`, in one of many layouts.
Var random_operand(Inputs& inputs, Shape shape, DType dtype) {
    for (int axis = 0; axis < shape.rank(); ++axis)
        if (inputs.integer(0, 3) == 0) shape = shape.with(axis, 1);
    const Int columns = shape[-1], kind = inputs.integer(0, 7);
    if (kind == 0) return inputs.reals(shape.with(-1, 3 * columns)).dtype(dtype).narrow(-1, columns, columns);
    const Tensor x = inputs.reals(shape, -2, 2).dtype(dtype);
    return kind < 5 ? layouts(x)[static_cast<std::size_t>(kind - 1)] : x;
}

/// The same steps for the same seed. Most read a recent value, and some an old one, which keeps many alive.
Vars random_program(Vars values, unsigned seed, int steps) {
    std::mt19937 bits(seed);
    const auto pick = [&] {
        const std::size_t reach = bits() % 3 == 0 ? values.size() : 2;
        return values[values.size() - 1 - bits() % reach];
    };
    Vars results;
    for (int step = 0; step < steps; ++step) {
        const Var x = pick(), y = pick(), z = pick();
        const double number = static_cast<double>(bits() % 64) / 20 - 1;
        const auto next = [&]() -> Var {
            switch (bits() % 24) {
            case 0: return x + y;
            case 1: return x - y;
            case 2: return x * y;
            case 3: return x / y;
            case 4: return x * y + z;
            case 5: return x * number + y;
            case 6: return number - x;
            case 7: return number / x;
            case 8: return x.maximum(y);
            case 9: return x.minimum(number);
            case 10: return x.relu() - y.square();
            case 11: return -x.abs().sqrt();
            case 12: return x.relu_backward(y);
            case 13: return x.tanh();
            case 14: return x.sigmoid() * (number * y);
            case 15: return where(x > y, z, number);
            case 16: return where((x > 0) & !(y < number), y, z);
            case 17: return x.ge(y) * z.lt(0) * x;
            case 18: return x.dtype(x.dtype() == F32 ? F64 : F32);
            case 19: return x.dtype(F16).clamp(-1, number) + y;
            case 20: return x.dtype(I32) * 3 + y;
            case 21: return x.flip(-1) + x;
            case 22: return x - x.max(-1, true);
            default: return x.broadcast_to(broadcast_shape(x.shape(), y.shape())).exp();
            }
        };
        values.push_back(next());
        if (bits() % 8 == 0 || step == steps - 1) results.push_back(values.back());
    }
    return results;
}

TEST_CASE("fused chains keep the bits of their operations") {
    const Shape shapes[] = {{257}, {1111}, {130, 3}, {21, 24}, {17, 70}, {3, 1100}, {3, 5, 33}, {2, 3, 2, 65}};
    Inputs inputs;
    for (unsigned seed = 0; seed < 48; ++seed) {
        const Shape& shape = shapes[seed % std::size(shapes)];
        const DType dtype = seed % 3 == 0 ? F64 : F32;
        Vars xs;
        for (int i = 0; i < 4; ++i) xs.push_back(random_operand(inputs, shape, dtype));
        xs.push_back(inputs.reals(shape).dtype(dtype));
        const int steps = seed % 5 == 0 ? 80 : 10;
        check_bits([&](const Vars& ys) { return random_program(ys, seed, steps); }, xs, text("seed ", seed));
    }
}

TEST_CASE("the accumulator takes rows of any length, in place and in sums") {
    const auto f = [](const Vars& xs) {
        const Var y = xs[0].cumsum(0) - xs[1];
        return Vars{(y * xs[2] + y * 3).cumsum(0), (xs[0] * xs[1] + xs[2]).sum(1), (xs[0] * xs[2] - xs[1]).sum()};
    };
    Inputs inputs;
    for (const Int columns : {25, 33, 49, 64, 97, 129, 193, 256, 257, 384, 385})
        for (const DType dtype : {F32, F64}) {
            const Tensor x = inputs.whole({17, columns}, dtype);
            check_bits(f, {x, inputs.whole({17, 1}, dtype), x[0]}, text(columns, " columns"));
        }
}

TEST_CASE("a chain with too many inputs, outputs, numbers or live values is split") {
    Inputs inputs;
    Vars xs;
    for (int i = 0; i < 40; ++i) xs.push_back(inputs.reals(300).f32());
    const auto wide = [](const Vars& ys) {
        Vars alive, results = {ys[0]};
        for (int i = 0; i < 30; ++i) alive.push_back(ys[1] * (i + 0.5));
        for (const Var& x : alive) results[0] = results[0] * x - 1;
        for (const Var& y : ys) results[0] = results[0] + y;
        for (int i = 0; i < 20; ++i) results.push_back(results.back() * 0.75);
        return results;
    };
    check_bits(wide, xs, "wide");
}

TEST_CASE("a printed function shows one step for a chain with its sum") {
    const auto f = compile([](const Var& a, const Var& b) { return (a - b).square().sum(); });
    CHECK_SAME(f(Tensor::full(1000, 3), Tensor::ones(1000)), Tensor::full(1, 4000));
    CHECK(text(f).find("fuses sub square sum") != std::string::npos);
}

TEST_CASE("a chain may write over an intermediate value that it reads") {
    const auto f = [](const Vars& xs) {
        const Var y = xs[0].flip(0).cumsum(0), early = y.tanh() * 2;
        return Vars{early, (early + 1) * y, early > 0};
    };
    check_bits(f, {Inputs().reals(3000).f32()}, "in place");
}

TEST_CASE("operations that check their integers still raise among fused ones") {
    const Tensor x = Tensor::ones(500), n = Tensor::full(500, 4, I8);
    CHECK_ERROR(DTypeError, compile([](const Var& y) { return (y + 1).pow(-1) * 0.5; })(n), "negative powers");
    CHECK_ERROR(DTypeError, compile([](const Var& y) { return (y + 1).maximum(300) * 0.5; })(n), "300");
    CHECK_ERROR(DTypeError, compile([](const Var& y) { return ((y + 1) & y) * 0.5; })(x), "not floats");
}

TEST_CASE("chains fuse into sums and means over any axes") {
    const std::pair<Shape, Axes> cases[] = {
        {{1000}, {0}},       {{40000}, {0}},       {{700, 3}, {0}},     {{700, 3}, {1}},   {{700, 3}, {0, 1}},
        {{70, 100}, {0}},    {{70, 100}, {1}},     {{70, 100}, {0, 1}}, {{3, 2049}, {0}},  {{3, 2049}, {1}},
        {{2, 2100}, {0, 1}}, {{4, 5, 30}, {0, 2}}, {{4, 5, 30}, {1}},   {{4, 5, 30}, {0}}, {{400, 1}, {1}}};
    Inputs inputs;
    for (const auto& [shape, over] : cases) {
        const Axes axes = over;
        const auto f = [&](const Vars& xs) {
            const Var difference = xs[0] - xs[1];
            return Vars{difference.square().sum(axes), (difference * xs[0]).mean(axes, true), difference + 1};
        };
        // Sums of whole numbers are exact in any order.
        const Shape other = shape.with(inputs.integer(0, shape.rank() - 1), 1);
        check_bits(f, {inputs.whole(shape, F32), inputs.whole(other, F32)}, text(shape, " over ", axes));
        if (shape.numel() < 5000) check_bits(f, {inputs.whole(shape), inputs.whole(shape)}, text("F64 ", shape));
    }
}

TEST_CASE("a fused sum keeps its digits, and survives an overflow on the way") {
    const auto mean = compile([](const Var& x) { return (x * 0.1).mean(0); });
    CHECK_CLOSE(mean(Tensor::ones(1).broadcast_to({200000, 2})), Tensor::full(2, 0.1), 1e-7);

    const Tensor huge = Tensor::full({300, 2}, 1e38);
    CHECK_CLOSE(compile([](const Var& x) { return (x * 2).mean(0); })(huge), Tensor::full(2, 2e38), 1e-6);
    const Tensor signs = (Tensor::arange(300).unsqueeze(1) < 150) * 2 - 1;
    CHECK_SAME(
        compile([](const Var& x, const Var& s) { return (x * s).sum(); })(Tensor::full({300, 2}, 0x1p126), signs),
        Tensor::zeros(1));
}

TEST_CASE("threads do not change what a chain gives") {
    const auto f = compile([](const Var& x, const Var& row) {
        const Var y = x * row + 0.3;
        return Vars{y, (y * y).sum(), (x * y).sum(0), (x - row).sum(1)};
    });
    Inputs inputs;
    const Tensor row = inputs.reals(900).f32(), x = inputs.reals({80, 1}).f32() - row;
    const int threads = num_threads();
    set_num_threads(1);
    const Vars alone = f(x, row);
    set_num_threads(3);
    const Vars shared = f(x, row);
    set_num_threads(threads);
    for (std::size_t i = 0; i < alone.size(); ++i) CHECK(same_bits(alone[i].value(), shared[i].value()));
    CHECK(same_bits(shared[0].value(), x * row + 0.3));
}

} // namespace test_fusion
