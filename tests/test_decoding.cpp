// What a language model decodes with: the cache of keys and values, rotary positions, and shared key heads.
#include "support.hpp"

namespace test_decoding {

using namespace support;

TEST_CASE("decoding through a cache gives what causal attention over the whole sequence gives") {
    Inputs inputs;
    const Tensor q = inputs.reals({2, 6, 45, 4}), k = inputs.reals({2, 2, 45, 4}), v = inputs.reals({2, 2, 45, 3});
    const Tensor heads = tensor({0, 0, 0, 1, 1, 1});
    const Tensor whole = nn::attention(nn::rope(q) * 1.4, nn::rope(k).take(heads, 1), v.take(heads, 1), true);
    nn::KVCache cache(45);
    for (const int count : {3, 1, 0, 40, 1}) {
        const Int at = cache.length();
        const auto [keys, values] = cache.append(nn::rope(k.narrow(2, at, count), at), v.narrow(2, at, count));
        CHECK_CLOSE(nn::attention(nn::rope(q.narrow(2, at, count), at), keys, values, true, 0.7),
                    whole.narrow(2, at, count), 1e-13);
    }
}

TEST_CASE("a cache never moves what it holds, and its views keep their values") {
    const auto token = [](double value) { return Tensor::full({1, 2}, value); };
    nn::KVCache cache(3);
    const Tensor first = cache.append(token(1), token(-1)).keys;
    const Tensor second = cache.append(token(2), token(-2)).keys;
    CHECK(first.data() == second.data());

    nn::KVCache copy = cache;
    const Tensor third = cache.append(token(3), token(-3)).keys;
    CHECK_SAME(copy.append(token(4), token(-4)).values, tensor({{-1, -1}, {-2, -2}, {-4, -4}}));
    Tensor written = cache.values();
    written += 1;
    cache.truncate(1);
    CHECK_SAME(cache.append(token(5), token(-5)).values, tensor({{-1, -1}, {-5, -5}}));
    CHECK_SAME(third, tensor({{1, 1}, {2, 2}, {3, 3}}));

    const auto start_of = [](const Tensor& keys) { return keys.data(); };
    const float* const start = start_of(cache.keys());
    cache.truncate(1);
    CHECK(start_of(cache.keys()) == start);

    const Tensor three = Tensor::ones({3, 2});
    CHECK_ERROR(ShapeError, cache.append(three, three), "KVCache::append", "full", "1 of 3");
    CHECK_ERROR(ShapeError, cache.append(token(0), three), "(..., tokens, width)");
    CHECK_ERROR(ShapeError, cache.append(token(0), Tensor::ones({1, 1})), "(1, 1) does not continue");
    CHECK_ERROR(DTypeError, cache.append(token(0), token(0).f64()), "F32, not F64");
    CHECK_ERROR(Error, cache.append(Var::leaf(token(0)), token(0)), "NoGrad");
    CHECK_ERROR(ShapeError, cache.truncate(2), "2 of 1");
    CHECK_SAME(cache.keys(), token(1));
    cache.clear();
    CHECK_SAME(cache.append(three.f64(), three).keys, three);
    const NoGrad scope;
    CHECK_SAME(nn::KVCache(3).append(three, Var::leaf(three)).values, three);
}

TEST_CASE("rope keeps its digits in F32 at a late position") {
    const Tensor expected = tabulate({1, 16}, [](const Dims& i) {
        const double angle = 100000 / std::pow(10000, static_cast<double>(i[1] % 8) / 8);
        return std::cos(angle) + (i[1] < 8 ? -1 : 1) * std::sin(angle);
    });
    CHECK_CLOSE(nn::rope(Tensor::ones({1, 16}), 100000), expected, 1e-7);
}

TEST_CASE("rope turns whole and partial vectors of pairs, in both arrangements, and its gradient turns them back") {
    for (const Int pairs : {1, 6, 8, 19})
        for (const bool is_interleaved : {false, true}) {
            const Tensor x = Inputs().reals({700, 3, 2 * pairs}).transpose(0, 1);
            const Tensor angles = tabulate({700, pairs}, [&](const Dims& i) {
                return static_cast<double>(i[0] + 5) /
                       std::pow(50, static_cast<double>(i[1]) / static_cast<double>(pairs));
            });
            const int side = is_interleaved ? 3 : 2;
            const Tensor split = is_interleaved ? x.reshape(3, 700, pairs, 2) : x.reshape(3, 700, 2, pairs);
            const Tensor a = split.narrow(side, 0, 1).squeeze(side), b = split.narrow(side, 1, 1).squeeze(side);
            const Tensor expected =
                stack({a * angles.cos() - b * angles.sin(), a * angles.sin() + b * angles.cos()}, side)
                    .reshape(x.shape());
            const auto turned = [&](const Var& input) {
                return nn::rope(input, 5, nn::RopeOptions().base(50).interleaved(is_interleaved));
            };
            CHECK_CLOSE(turned(x), expected, 1e-12);
            CHECK_CLOSE(turned(x.f32()), expected, 1e-6);
            CHECK_CLOSE(gradient_at(x, [&](const Var& input) { return turned(input) * expected; }), x, 1e-12);
        }
}

TEST_CASE("rope takes positions for each sample, and refuses those that could mean the heads") {
    const Tensor x = Inputs().reals({2, 2, 3, 4}), positions = tensor({{0, 1, 2}, {7, 8, 9}});
    CHECK_SAME(nn::rope(x, positions.unsqueeze(1))[1], nn::rope(x[1], 7));
    CHECK_ERROR(ShapeError, nn::rope(x, positions), "rope", "positions must be (3), or (2, 2, 3)");
    CHECK_ERROR(ShapeError, nn::rope(x, tensor({5})), "rope", "not (1)");
    CHECK_ERROR(Error, nn::rope(x, Tensor()), "rope", "undefined");
    CHECK_ERROR(ShapeError, nn::rope(x.transpose()), "rope", "even");
    CHECK_ERROR(Error, nn::rope(x, nn::RopeOptions().base(0)), "rope", "base");
}

TEST_CASE("attention with shared key heads reports the shapes that it was given") {
    const Tensor q = Tensor::ones({6, 1, 2}), k = Tensor::ones({2, 5, 2}), four = Tensor::ones({4, 5, 2});
    CHECK_ERROR(ShapeError, nn::attention(q, four, four), "attention", "(6) and (4)");
    CHECK_ERROR(ShapeError, nn::attention(q, k, k, Tensor::ones({2, 1, 5})), "(6) and the mask's (2)");
    CHECK_ERROR(ShapeError, nn::attention(q, k, k, Tensor::ones({4})), "the scores, (6, 1, 5)");
    CHECK_ERROR(Error, nn::attention(q, k, k, false, inf), "attention", "scale");
}

} // namespace test_decoding
