// Elements of 16 and 8 bits on a device, where several share a word, and quantized weights.
#include "../../examples/chat/decoder.hpp"
#include "device.hpp"

namespace device_narrow {

using namespace support;

/// Runs a check with the device's own limits, and with bindings that are smaller than most of its tensors.
template <class Check>
void whole_and_cut(const Check& check) {
    const Counted counted;
    check();
    const TinyLimits limits;
    INFO("cut into pieces");
    check();
    CHECK(counted(&DeviceStats::fallbacks) == 0);
}

template <class T>
bool have_same_bits(const Tensor& on_device, const Tensor& expected) {
    const Tensor actual = on_device.on(Device::cpu());
    return std::memcmp(actual.data<T>(), expected.data<T>(), sizeof(T) * static_cast<std::size_t>(expected.numel())) ==
           0;
}

TEST_CASE("narrow weights take their own size on a device") {
    const auto size_of_copy = [](const auto& weights) {
        const std::size_t before = device_stats(gpu()).memory.live;
        const auto copy = weights.on(gpu());
        return static_cast<Int>(device_stats(gpu()).memory.live - before);
    };
    const Tensor weights = Inputs().reals({64, 256});
    for (const DType dtype : {F16, BF16}) CHECK(size_of_copy(weights.dtype(dtype)) == 2 * 64 * 256);
    for (const DType dtype : {I8, U8}) CHECK(size_of_copy(weights.dtype(dtype)) == 64 * 256);
    for (const int bits : {8, 4}) CHECK(size_of_copy(quantize(weights, bits)) == quantize(weights, bits).bytes());
}

template <class T>
void check_casts(DType dtype) {
    std::vector<T> patterns;
    for (unsigned bits = 0; bits < 65536; ++bits) patterns.push_back(T::from_bits(static_cast<std::uint16_t>(bits)));
    const Tensor all = Tensor::from(patterns.data(), patterns.size());
    // Each value, the tie between it and the next, and the floats on both sides of that tie.
    std::vector<float> floats = {1e-45F, 1e-39F, 1e-20F, 65519.99F, 65520, 65536, 1e10F, 3.4e38F};
    for (const T value : patterns) {
        const float low = value, high = T::from_bits(static_cast<std::uint16_t>(value.bits + 1));
        const auto tie = static_cast<float>((double{low} + double{high}) / 2);
        floats.insert(floats.end(), {low, tie, std::nextafter(tie, low), std::nextafter(tie, high)});
    }
    const Tensor wide = Tensor::from(floats.data(), floats.size());
    const Counted counted;
    CHECK(have_same_bits<T>(all.on(gpu()).flip(0).clone(), all.flip(0).clone()));
    CHECK(have_same_bits<T>(wide.on(gpu()).dtype(dtype), wide.dtype(dtype)));
    for (const DType to : {F32, F16, BF16, I8, U8, I64, Bool})
        CHECK_ON_DEVICE(all.on(gpu()).dtype(to), all.dtype(to), 0);
    CHECK_ON_DEVICE(all.on(gpu()).gt(0), all.gt(0), 0);
    CHECK(counted(&DeviceStats::fallbacks) == 0);
}

TEST_CASE("a device converts every 16-bit float as the CPU does") {
    check_casts<Half>(F16);
    check_casts<BFloat16>(BF16);
    // Through F32 this would become a tie, and be rounded down.
    CHECK_ON_DEVICE(tensor({(1 << 30) + (1 << 22) + 1}, I32).on(gpu()).dtype(BF16), tensor({0x1.02p30}, BF16), 0);
}

TEST_CASE("narrow elements are moved without harm to the others of their words") {
    Inputs in;
    const auto moved = [](Tensor x, const Tensor& indices) -> List<Tensor> {
        const Tensor odd = x.narrow(0, 1, 33).narrow(1, 3, 61), row = x.narrow(0, 3, 1).narrow(1, 2, 5);
        List<Tensor> results{row,
                             odd.transpose().clone(),
                             concat({odd.flip(1), x.narrow(0, 0, 33).slice(1, 1, 8, 3)}, 1).pad(1, 1, 2, 7),
                             odd.take(indices, 0),
                             odd.take(indices, 1),
                             odd.scatter(indices.unsqueeze(0), x.narrow(0, 0, 1).narrow(1, 1, 7), 1),
                             odd * 0.5,
                             odd.lt(row.narrow(1, 1, 1))};
        x.set({1, 2}, 7);
        results.push_back(x);
        return results;
    };
    for (const DType dtype : {F16, BF16, I8, U8}) {
        INFO(dtype);
        const Tensor x = in.whole({35, 67}, I32, -100, 100).dtype(dtype), indices = tensor({5, 0, 32, 1, 2, 31, 8}, U8);
        const List<Tensor> expected = moved(x, indices);
        whole_and_cut([&] {
            const List<Tensor> actual = moved(x.on(gpu()), indices.on(gpu()));
            for (std::size_t i = 0; i < actual.size(); ++i) CHECK_ON_DEVICE(actual[i], expected[i], 0);
        });
    }
}

TEST_CASE("products read 16-bit factors in place") {
    Inputs in;
    // Tiles and dot products, aligned and not. The weights of the last are the left factor of its shader.
    for (const Shape& sizes : {Shape(12, 20, 68), Shape(1, 68, 37), Shape(1, 301, 45), Shape(67, 35, 5)}) {
        INFO(sizes);
        const Tensor x = in.whole({sizes[0], sizes[1]}, F32), w = in.whole({sizes[2], sizes[1]}, BF16);
        const Tensor bias = in.whole({sizes[2]}, F16), expected = nn::linear(x, w.f32(), bias.f32());
        whole_and_cut([&] { CHECK_ON_DEVICE(nn::linear(x.on(gpu()), w.on(gpu()), bias.on(gpu())), expected, 0); });
    }
    const Tensor left = in.whole({13, 20}, F16), right = in.whole({19, 67}, BF16);
    whole_and_cut([&] {
        const Tensor at_odd_offset = left.on(gpu()).narrow(1, 1, 19);
        CHECK_ON_DEVICE(at_odd_offset.matmul(right.on(gpu())), left.f32().narrow(1, 1, 19).matmul(right.f32()), 0);
        const Var input = Var::leaf(Tensor::ones({1, 67}).on(gpu()));
        nn::linear(input, right.on(gpu())).sum().backward();
        CHECK_ON_DEVICE(input.grad(), right.f32().sum(0, true), 0);
    });
    const Tensor image = in.whole({2, 8, 5, 7}, F32);
    for (const Int groups : {1, 8}) {
        const Tensor filters = in.whole({8, 8 / groups, 3, 3}, F16);
        const ConvOptions options = ConvOptions().groups(groups);
        const Tensor x = image.on(gpu()), w = filters.on(gpu());
        const Counted counted;
        CHECK_ON_DEVICE(x.conv2d(w, options), image.conv2d(filters.f32(), options), 0);
        CHECK(counted(&DeviceStats::dispatches) == 1);
    }
    const Tensor x = Tensor::ones({12, 20}).on(gpu()), w = Tensor::ones({68, 20}, BF16).on(gpu());
    const Counted counted;
    nn::linear(x, w).eval();
    CHECK(counted(&DeviceStats::dispatches) == 1);
}

TEST_CASE("quantized weights have shaders") {
    Inputs in;
    // As tokens, inputs and outputs. Panels and groups are whole and short, and one panel exceeds a tiny binding.
    for (const Shape& sizes : {Shape(1, 64, 32), Shape(1, 1101, 19), Shape(5, 37, 131), Shape(37, 203, 21),
                               Shape(3, 7, 1), Shape(2, 5, 1100), Shape(0, 5, 3), Shape(2, 0, 3), Shape(2, 3, 0)})
        for (const int bits : {8, 4}) {
            INFO(sizes, " with ", bits, " bits");
            const Quantized weights = quantize(in.reals({sizes[2], sizes[1]}) / 32, bits);
            const Tensor w = weights.dequantize(), x = in.reals({sizes[0], sizes[1]}).f32();
            const Tensor bias = in.reals({sizes[2]}).dtype(BF16), upstream = in.reals({sizes[0], sizes[2]}).f32();
            whole_and_cut([&] {
                const Quantized q = weights.on(gpu());
                CHECK_ON_DEVICE(q.dequantize(), w, 0);
                const Var input = Var::leaf(x.on(gpu())), y = nn::linear(input, q, bias.on(gpu()));
                CHECK_ON_DEVICE(y, nn::linear(x.f64(), w, bias).f32(), 1e-5);
                if (y.numel() == 0) return;
                (y * upstream.on(gpu())).sum().backward();
                CHECK_ON_DEVICE(input.grad(), upstream.f64().matmul(w).f32(), 1e-5);
                const Tensor ids = tensor({{-1, 0}, {0, -1}});
                CHECK_ON_DEVICE(q.take(ids.on(gpu())), w.take(ids, 0), 0);
            });
        }
}

TEST_CASE("quantized weights on a device may have any rank, offset and scale") {
    Tensor values = Inputs().reals({7, 5, 75}).f32() * tensor({1e-12, 0, 1, 1e12, 1}).unsqueeze(-1);
    values.set({2, 4, 70}, not_a_number);
    const Tensor ids = tensor({6, 2, 0, 2});
    for (const int bits : {8, 4}) {
        const Quantized weights = quantize(values, bits);
        TensorMap map = weights.state_dict();
        for (const char* name : {"codes", "scales"})
            map.at(name) = map.at(name).pad(0, 1, 0).on(gpu()).narrow(0, 1, map.at(name).numel());
        whole_and_cut([&] {
            const Quantized q = Quantized::from_state_dict(map);
            CHECK_ON_DEVICE(q.dequantize(), weights.dequantize(), 0);
            CHECK_ON_DEVICE(q.take(ids.on(gpu())), weights.take(ids), 0);
        });
    }
}

TEST_CASE("a decoder with narrow weights gives the CPU's logits") {
    const chat::Config config{50, 40, 72, 2, 4, 2, 10, 64};
    for (const int bits : {16, 8, 4}) {
        INFO(bits);
        Random random(1);
        chat::Decoder decoder(config, random);
        if (bits == 16) decoder.dtype(BF16);
        else decoder.quantize(bits);
        const auto logits_on = [&](Device device) {
            decoder.on(device);
            chat::Cache cache = decoder.new_cache(8);
            const Tensor prompt = decoder.forward(tensor({3, 49, 0, 7, 7}).on(device), cache, 5);
            return concat({prompt, decoder.forward(tensor({11}).on(device), cache)}, 0);
        };
        const Tensor expected = logits_on(Device::cpu());
        const Counted counted;
        // Only the CPU rounds the inputs of a quantized layer, by up to 1 / 254 of a group's largest. Without that,
        // a key or a value near a tie may still be rounded to the other F16.
        const double tolerance = (bits == 16 ? 1e-3 : 1e-2) * expected.abs().max().item();
        const Tensor actual = logits_on(gpu());
        CHECK(counted(&DeviceStats::fallbacks) == 0);
        CHECK((actual.on(Device::cpu()) - expected).abs().max().item() < tolerance);
    }
}

} // namespace device_narrow
