// What `compile` does for products and convolutions: folded batch norms, packed weights and chains in the stores. The
// eager operations are the reference, and the shapes are chosen to reach each method.
#include "support.hpp"

#include <functional>

namespace compiled_products_test {

using namespace support;

using Function = std::function<Var(const Var&)>;

/// Makes weights, and can change all that it has made.
class Weights {
public:
    explicit Weights(DType dtype = DType::F32) : dtype_(dtype) {}

    Tensor input(const Shape& shape) { return random_.uniform(shape, dtype_) * 2 - 1; }

    Var operator()(const Shape& shape, double scale = 1, double middle = 0) {
        return kept(input(shape) * scale + middle);
    }

    Var kept(const Tensor& value) {
        all_.push_back(Var::leaf(value));
        return all_.back();
    }

    Function batch_norm(Int channels) {
        const Var mean = (*this)(channels), variance = (*this)(channels, 0.5, 1);
        const Var weight = (*this)(channels), bias = (*this)(channels);
        return [=](const Var& x) { return nn::batch_norm(x, mean, variance, weight, bias); };
    }

    /// Compares `f` with its compiled form, before and after all weights have changed. Returns the steps as text.
    std::string check(const Function& f, const Tensor& x) {
        const NoGrad inference;
        const auto compiled = compile(f);
        for (int round = 0; round < 2; ++round) {
            const Tensor expected = f(x).value(), actual = compiled(x).value();
            const bool agree = actual.dtype() == expected.dtype() && actual.shape() == expected.shape() &&
                               ((actual - expected).abs() - tolerance() * (1 + expected.abs())).le(0).all().item() != 0;
            if (!agree) CHECK_CLOSE(actual, expected, tolerance()); // which is slower, and says where
            CHECK(actual.dtype() == expected.dtype());
            for (Var& weights : all_) weights *= 0.75;
        }
        all_.clear();
        return text(compiled);
    }

private:
    double tolerance() const { return dtype_ == DType::F32 ? 1e-5 : 1e-13; }

    DType dtype_;
    Random random_{1};
    std::vector<Var> all_;
};

/// How many lines of `steps` hold `part`.
int count(const std::string& steps, const char* part) {
    std::istringstream lines(steps);
    int found = 0;
    for (std::string line; std::getline(lines, line);) found += line.find(part) != std::string::npos;
    return found;
}

struct Convolution {
    const char* method;
    Shape input;
    Int filters, size, stride = 1, groups = 1, dilation = 1;
};

const Convolution convolutions[] = {
    {"planar", {2, 3, 40, 37}, 3, 3, 1, 3},
    {"planar, several blocks", {1, 2, 150, 70}, 4, 5, 2, 2},
    {"planar, one row", {2, 4, 1, 700}, 4, 3, 1, 4},
    {"depthwise", {3, 37, 5, 4}, 37, 3, 1, 37},
    {"depthwise, several blocks", {1, 17, 50, 47}, 17, 3, 3, 17},
    {"pointwise", {3, 20, 9, 7}, 45, 1},
    {"pointwise, a stray column", {1, 70, 5, 13}, 40, 1},
    {"pointwise, several blocks", {1, 6, 50, 47}, 9, 1},
    {"one pixel", {1, 40, 1, 1}, 300, 1},
    {"direct", {2, 6, 45, 51}, 22, 3, 2, 2},
    {"direct, images together", {5, 30, 6, 7}, 20, 3, 2},
    {"direct, pieces of a row", {1, 2, 2, 2500}, 17, 3},
    {"few pixels", {1, 330, 7, 7}, 400, 1},
    {"few pixels, in patches", {3, 70, 6, 5}, 211, 3, 2},
    {"few pixels, in several blocks", {3, 60, 9, 11}, 250, 3, 1, 1, 2},
    {"Winograd by blocks", {2, 32, 23, 25}, 30, 3},
    {"Winograd, pieces of a row", {1, 32, 3, 301}, 32, 3},
    {"Winograd, 5x5", {1, 32, 14, 15}, 32, 5},
    {"Winograd by filters", {2, 40, 7, 9}, 80, 3},
    {"Winograd, packed", {2, 70, 5, 7}, 160, 3},
    {"Winograd, packed but not folded", {1, 230, 7, 9}, 32, 3},
};

void check_convolution(const Convolution& c, DType dtype) {
    INFO(std::string(c.method));
    Weights make(dtype);
    const Int channels = c.input[1] / c.groups;
    const Var weights = make({c.filters, channels, c.size, c.size}, 1 / std::sqrt(double(channels * c.size * c.size)));
    const ConvOptions options =
        ConvOptions().stride(c.stride).padding(c.size / 2).groups(c.groups).dilation(c.dilation);
    const Var bias = c.filters % 2 == 0 ? make(c.filters) : Var();
    const auto convolve = [&](const Var& image) {
        return bias.defined() ? image.conv2d(weights, bias, options) : image.conv2d(weights, options);
    };
    const Function normalize = make.batch_norm(c.filters);
    const Tensor x = make.input(c.input);
    const Var residual = make(x.conv2d(weights.value(), options).shape()), slopes = make({c.filters, 1, 1});
    const std::string steps =
        make.check([&](const Var& image) { return (normalize(convolve(image)) + residual).clamp(0, 1) * slopes; }, x);
    if (c.input[-1] == 1) return; // a lone pixel is left to the chains
    CHECK(count(steps, "= batch_norm(") == 0);
    CHECK(count(steps, "fuses conv2d") == 1);
    CHECK(count(steps, "fuses") == 1);
}

TEST_CASE("compiled products: every method of convolution, with a batch norm and a chain") {
    for (const Convolution& c : convolutions)
        for (const DType dtype : {DType::F32, DType::F64}) check_convolution(c, dtype);
}

TEST_CASE("compiled products: Winograd's method leaves infinities and whole numbers to the direct one") {
    Weights make;
    Tensor x = make.input({1, 64, 10, 10});
    x.set({0, 3, 4, 5}, inf);
    const Var weights = make({64, 64, 3, 3}, 0.1), counts = Var::ones({64, 64, 3, 3});
    make.check([&](const Var& image) { return image.conv2d(weights).tanh() + 1; }, x);
    const NoGrad inference;
    const auto blur = compile([&](const Var& image) { return image.conv2d(counts) + 1; });
    CHECK_SAME(blur(Tensor::ones({1, 64, 10, 10})), Tensor::full({1, 64, 8, 8}, 577.0));
}

struct Product {
    Int rows, depth, columns;
};

const Product products[] = {{2, 70, 300},   {5, 33, 129},    {7, 530, 200}, {8, 1100, 130},
                            {13, 400, 257}, {151, 90, 1100}, {1, 20, 9000}, {3, 40, 3000},
                            {3000, 30, 3},  {2000, 5, 5},    {140, 80, 65}, {300, 40, 1}};

TEST_CASE("compiled products: every method of multiplying, with packed weights and a chain") {
    for (const Product& p : products) {
        INFO(text(p.rows, " x ", p.depth, " x ", p.columns));
        for (const DType dtype : {DType::F32, DType::F64}) {
            Weights make(dtype);
            const double scale = 1 / std::sqrt(double(p.depth));
            const Var weights = make({p.columns, p.depth}, scale), right = make({p.depth, p.columns}, scale);
            const Var bias = make(p.columns), of_rows = make({p.rows, 1});
            make.check(
                [&](const Var& x) {
                    return (nn::linear(x, weights, bias) * of_rows).gelu() + (x.matmul(right) + bias).relu();
                },
                make.input({p.rows, p.depth}));
        }
    }
}

TEST_CASE("compiled products: weights that are used twice are folded and packed once") {
    Weights make;
    const Var weights = make({100, 100}, 0.1);
    const Function normalize = make.batch_norm(100);
    const auto layer = [&](const Var& x) { return normalize(nn::linear(x, weights)).tanh(); };
    const std::string steps = make.check([&](const Var& x) { return layer(layer(x)); }, make.input({90, 100}));
    CHECK(count(steps, "fuses linear batch_norm tanh") == 2);
    CHECK(count(steps, "fold_batch_norm(") == 1);
    CHECK(count(steps, "pack_weights(") <= 1); // without vectors nothing is packed
}

TEST_CASE(
    "compiled products: packed weights give the same bits on any number of threads, and keep a NaN in its place") {
    Weights make;
    const Var weights = make({330, 400}, 0.05), filters = make({340, 400, 1, 1}, 0.05);
    const std::pair<Function, Shape> layers[] = {
        {[&](const Var& x) { return nn::linear(x, weights).relu(); }, {40, 400}},
        {[&](const Var& x) { return x.conv2d(filters).square(); }, {2, 400, 3, 5}}};
    const NoGrad inference;
    for (const auto& [layer, shape] : layers) {
        Tensor x = make.input(shape);
        x.set(origin_of(shape), std::nan(""));
        const auto compiled = compile(layer);
        const Threads one(1);
        const Tensor first = compiled(x).value();
        CHECK_CLOSE(first, layer(x).value(), 1e-5);
        const Threads five(5);
        CHECK_SAME(compiled(x).value(), first);
    }
}

TEST_CASE("compiled products: batches, deep sums, views and 16-bit weights") {
    Weights make;
    const Var weights = make({96, 40}, 0.2), positions = make({50, 96}), of_items = make({3, 1, 1});
    make.check([&](const Var& x) { return (nn::linear(x, weights) + positions) * of_items; }, make.input({3, 50, 40}));
    make.check([&](const Var& x) { return nn::linear(x, weights).mul(of_items[0]); }, make.input({150, 1, 40}));
    make.check([&](const Var& x) { return nn::linear(x.transpose(), weights).relu(); }, make.input({40, 100}));
    make.check([&](const Var& x) { return nn::linear(x.narrow(1, 1, 40), weights.flip(0)).relu(); },
               make.input({9, 45}));

    const Tensor mask = make.input({2, 1, 50, 50}).gt(0), causal = make.input({50, 50}).gt(0);
    make.check([&](const Var& x) { return where(mask, where(causal, x.matmul(x.transpose()) * 0.5, -9), 3); },
               make.input({2, 3, 50, 12}));
    make.check([&](const Var& x) { return (x.matmul(x.transpose()) * 0.001).tanh(); }, make.input({96, 1500}));

    const Function normalize = make.batch_norm(96);
    const Var halves = make.kept(weights.value().dtype(DType::BF16));
    const Var filters = make.kept(make.input({96, 2, 3, 3}).dtype(DType::F16));
    make.check([&](const Var& x) { return normalize(nn::linear(x, halves)).relu(); }, make.input({100, 40}));
    make.check([&](const Var& x) { return normalize(x.conv2d(filters)).relu(); }, make.input({2, 2, 6, 7}));
}

TEST_CASE("compiled products: a batch norm is folded only into what it normalizes, and only if that has no other use") {
    for (int form = 0; form < 9; ++form) {
        INFO(form);
        Weights make;
        const Function normalize = make.batch_norm(6);
        const Var square = make({6, 6}), bias = make(6), filters = make({6, 3, 2}), wide = make({6, 6, 1});
        const ConvOptions groups = ConvOptions().groups(2);
        const Function forms[] = {
            [&](const Var& x) { return normalize(nn::linear(x[0], square, bias)); },
            [&](const Var& x) { return normalize(bias + x[0].matmul(square)); },
            [&](const Var& x) { return normalize(x.conv_transpose1d(filters, bias, groups.stride(2))); },
            [&](const Var& x) { return normalize(x.conv1d(filters, groups)); },
            // From here on it cannot be folded.
            [&](const Var& x) { return normalize(nn::linear(x, square, bias)); },
            [&](const Var& x) { return normalize(x[0].conv1d(wide)); },
            [&](const Var& x) { return normalize(x.conv1d(wide) + bias); },
            [&](const Var& x) { return normalize(x.conv1d(x)); },
            [&](const Var& x) {
                const Var y = x.conv1d(wide);
                return normalize(y) * y;
            }};
        const std::string steps = make.check(forms[form], make.input({6, 6, 6}));
        CHECK(count(steps, "fold_batch_norm(v") == (form < 4 ? 1 : 0));
    }
}

TEST_CASE("compiled products: a batch norm that is spelled out subtracts its mean first") {
    const Tensor mean = tensor({40001.5F}), variance = tensor({1.25F});
    const auto f = compile([&](const Var& x) { return nn::batch_norm(x, mean, variance).abs(); });
    CHECK_CLOSE(f(tensor({{40000.0F}, {40001.0F}})), tensor({{1.341635}, {0.447212}}), 1e-6);
}

} // namespace compiled_products_test
