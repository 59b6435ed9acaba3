// F16 and BF16 as element types, and as operands that products and convolutions read in place. Whole numbers make
// every order of summation exact, and F64 takes other kernels.
#include "support.hpp"

namespace half_floats {

using namespace nabla;
using namespace support;

TEST_CASE_TEMPLATE("half: the element types", T, Half, BFloat16) {
    const DType dtype = std::is_same_v<T, Half> ? F16 : BF16;
    const T values[] = {1.5F, -2, 0.25, T::from_bits(0)};
    CHECK(values[0] + values[1] == -0.5F);
    CHECK(T(1).bits == (dtype == F16 ? 0x3C00 : 0x3F80));
    const Tensor expected = tensor({{1.5, -2}, {0.25, 0}}, dtype), wrapped = Tensor::wrap(values, {2, 2});
    CHECK((wrapped.dtype() == dtype && Tensor::from(values, {4}).dtype() == dtype));
    CHECK_CLOSE(wrapped, expected, 0);
    CHECK(wrapped.data<T>() == &values[0]);
    CHECK_CLOSE(Tensor::from(values, {2, 2}), expected, 0);
    CHECK_CLOSE(Tensor::from(expected.dtype(F64).to_vector<T>(), {2, 2}), expected, 0);
    CHECK_CLOSE(tensor(expected.to_vector2d<T>(), dtype), expected, 0);
    CHECK_CLOSE(tensor({2, 4}) * values[0], tensor({3, 6}), 0);
    Tensor changed = Tensor::full({2}, values[2], dtype);
    changed.mutable_data<T>()[1] = 3;
    T copied[2];
    changed.copy_to(copied);
    CHECK((copied[0] == 0.25F && copied[1] == 3.0F));
    CHECK_ERROR(DTypeError, changed.data<float>(), "not F32");
}

TEST_CASE_TEMPLATE("half: casts of every value, and of all that lies around a tie", T, Half, BFloat16) {
    constexpr int fraction_bits = std::is_same_v<T, Half> ? 10 : 7, bias = (1 << (14 - fraction_bits)) - 1;
    constexpr int infinity = (2 * bias + 1) << fraction_bits;
    const auto value_of_bits = [](int bits) {
        const int exponent = bits >> fraction_bits, fraction = bits % (1 << fraction_bits);
        return std::ldexp(fraction + (exponent > 0 ? 1 << fraction_bits : 0),
                          std::max(exponent, 1) - bias - fraction_bits);
    };
    std::vector<T> patterns, nearest;
    std::vector<float> exact, between;
    for (int bits = 0; bits < infinity; ++bits) {
        const float sign = bits % 3 == 0 ? -1 : 1;
        const auto with_sign = [&](int x) {
            return T::from_bits(static_cast<std::uint16_t>(sign < 0 ? x | 0x8000 : x));
        };
        patterns.push_back(with_sign(bits));
        exact.push_back(sign * static_cast<float>(value_of_bits(bits)));
        const float tie = sign * static_cast<float>((value_of_bits(bits) + value_of_bits(bits + 1)) / 2);
        for (const float x : {std::nextafter(tie, 0.0F), tie, std::nextafter(tie, 2 * tie)}) between.push_back(x);
        for (const int x : {bits, bits + bits % 2, bits + 1}) nearest.push_back(with_sign(x));
    }
    const Tensor narrow = Tensor::from(patterns);
    CHECK(narrow.to_vector<float>() == exact);
    const std::vector<T> rounded = Tensor::from(between).to_vector<T>();
    CHECK(std::equal(rounded.begin(), rounded.end(), nearest.begin(), [](T a, T b) { return a.bits == b.bits; }));
    // The second NaN has no bit set among those that remain.
    for (const std::uint32_t bits : {0x7FFFFFFFU, 0xFF800001U, 0x7F800000U, 0xFF800000U}) {
        const Tensor special = Tensor::from(std::vector<float>(19, detail::bit_cast<float>(bits)));
        CHECK_CLOSE(special.dtype(narrow.dtype()).dtype(F32), special, 0);
    }
}

/// `function(x, weights)` and its gradient by x, against those in F64.
template <class Function>
void check_against_wide(const Tensor& x, const Tensor& weights, const Function& function) {
    const Var input = Var::leaf(x), wide_input = Var::leaf(x.dtype(F64));
    const Var y = function(input, weights), wide = function(wide_input, weights.dtype(F64));
    INFO(text(x.shape(), x.dtype(), weights.shape(), weights.dtype()));
    CHECK(y.dtype() == F32);
    CHECK_CLOSE(y, wide.dtype(F32), 0);
    const Tensor upstream = Inputs().whole(y.shape(), F32);
    (y * upstream).sum().backward();
    (wide * upstream).sum().backward();
    CHECK_CLOSE(input.grad(), wide_input.grad().dtype(F32), 0);
}

TEST_CASE("half: products") {
    Inputs inputs;
    for (const auto& dtypes : {std::pair{F32, BF16}, {F32, F16}, {BF16, F32}, {F16, BF16}, {BF16, BF16}}) {
        const Tensor bias = inputs.whole({21}, dtypes.second);
        for (const Shape& shape : {Shape(37), Shape(3, 37), Shape(2, 1, 20, 37), Shape(0, 37)})
            for (const Tensor& w : layouts(inputs.whole({21, 37}, dtypes.second))) {
                const Tensor x = inputs.whole(shape, dtypes.first);
                check_against_wide(x, w, [&](const Var& a, const Tensor& b) { return nn::linear(a, b, bias); });
                check_against_wide(x, w, [](const Var& a, const Tensor& b) { return einsum("...k,nk->n...", a, b); });
                check_against_wide(x, stack({w, w.flip(0), w}, 0),
                                   [](const Var& a, const Tensor& b) { return a.matmul(b.transpose()); });
            }
    }
}

TEST_CASE("half: the weights of every method of convolution") {
    struct Case {
        Shape x, weights;
        Int groups = 1, stride = 1;
    };
    const Case cases[] = {{{2, 29, 7, 6}, {11, 29, 3, 3}, 1, 2}, {{1, 10, 17, 17}, {9, 10, 2, 2}},
                          {{2, 20, 5, 5}, {37, 20, 1, 1}},       {{1, 19, 5, 5}, {19, 1, 3, 3}, 19},
                          {{2, 6, 16, 32}, {6, 1, 3, 3}, 6},     {{1, 4, 8, 32}, {4, 2, 3, 3}, 2},
                          {{1, 47, 14, 14}, {45, 47, 3, 3}},     {{1, 30, 12, 12}, {31, 30, 5, 5}}};
    Inputs inputs;
    for (const Case& c : cases)
        for (const DType dtype : {F16, BF16}) {
            const auto options = ConvOptions().groups(c.groups).stride(c.stride).padding(c.weights[2] / 2);
            // Winograd's method refuses weights that are all whole.
            check_against_wide(inputs.whole(c.x, F32), (inputs.whole(c.weights) / 2).dtype(dtype),
                               [&](const Var& x, const Tensor& w) { return x.conv2d(w, options); });
        }
}

TEST_CASE("half: threads do not change a product") {
    const Threads restore(1);
    Inputs inputs;
    const Tensor w = inputs.reals({515, 517}).dtype(BF16);
    for (const Int rows : {1, 3, 30})
        for (const Tensor& b : {w, w.transpose()}) {
            const Tensor x = inputs.reals({rows, b.size(0)}).dtype(F32);
            set_num_threads(1);
            const Tensor alone = x.matmul(b);
            set_num_threads(3);
            CHECK_CLOSE(x.matmul(b), alone, 0);
        }
}

TEST_CASE("half: low-rank fine-tuning makes no copy of a frozen weight") {
    const Threads one(1); // each thread has scratch memory of its own
    const Tensor w = Tensor::full({1024, 1024}, 0.5, BF16), filters = w.reshape(512, 512, 2, 2);
    const std::size_t weight_bytes = 2 << 20;
    const auto peak_of = [](const auto& step) {
        std::vector<char> buffer(16 << 20);
        Arena arena(buffer.data(), buffer.size());
        const Arena::Use use(arena);
        step();
        return arena.peak();
    };
    for (const Int tokens : {1, 8}) {
        CHECK(peak_of([&] {
                  const Var down = Var::leaf(Tensor::ones({4, 1024})), up = Var::leaf(Tensor::ones({1024, 4}));
                  Var x = Tensor::ones({tokens, 1024});
                  x = nn::linear(x, w) + nn::linear(nn::linear(x, down), up);
                  einsum("tk,nk->tn", nn::linear(x, w).matmul(w), w).sum().backward();
              }) < weight_bytes / 2);
    }
    const auto peak_of_convolution = [&](const Shape& images, const Tensor& weights) {
        return peak_of([&] { Var::leaf(Tensor::ones(images)).conv2d(weights).sum().backward(); });
    };
    CHECK(peak_of_convolution({1, 512, 3, 3}, filters) < weight_bytes / 2);
    // With F32 weights, these two gradients would rearrange all of them first.
    CHECK(peak_of_convolution({2, 1024, 4, 4}, w.reshape(1024, 1024, 1, 1)) < weight_bytes);
    CHECK(peak_of_convolution({1, 128, 16, 16}, w.reshape(128, 128, 8, 8)) < weight_bytes);
    const std::size_t before = memory_stats().live;
    const Var y = nn::linear(Var::leaf(Tensor::ones({8, 1024})), w);
    CHECK(memory_stats().live - before < weight_bytes / 16);
}

TEST_CASE("half: recurrent layers") {
    Random random(0);
    nn::GRU layer(9, 20, random);
    const Tensor x = random.normal({5, 2, 9});
    const NoGrad no_grad;
    layer.dtype(BF16);
    const Var narrow = layer.forward(x).output;
    layer.dtype(F32);
    CHECK_CLOSE(narrow, layer.forward(x).output, 1e-6);
}

} // namespace half_floats
