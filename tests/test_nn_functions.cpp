// The fused functions of nn, against their definitions in plain operations, at sizes that take several tiles.
#include "nablatensor.hpp"

#include "support.hpp"

namespace test_nn_functions {

using namespace support;
using Function = Var (*)(const List<Var>&);

#define OF(...) +[]([[maybe_unused]] const List<Var>& x) -> Var { return __VA_ARGS__; }

/// The value, and the gradient of each float input under an upstream gradient that is not constant.
std::vector<Var> results(Function function, const List<Tensor>& inputs, DType dtype, bool create_graph = false) {
    List<Var> operands, leaves;
    for (const Tensor& input : inputs) {
        operands.push_back(input.dtype() == F64 ? Var::leaf(input.dtype(dtype)) : Var(input));
        if (input.dtype() == F64) leaves.push_back(operands.back());
    }
    const Var y = function(operands);
    const Tensor upstream = Tensor::arange(1, y.numel() + 1, F64).sin().reshape(y.shape());
    std::vector<Var> all = grad((y * upstream).sum(), leaves, create_graph, /*materialize_grads=*/true);
    all.push_back(y);
    return all;
}

/// Both float types, by the kernels and by the formulas that higher derivatives use.
void check_against(Function fused, Function definition, const List<Tensor>& inputs) {
    INFO(text(inputs[0].shape(), " ", inputs.back().shape()));
    const std::vector<Var> expected = results(definition, inputs, F64);
    for (const int variant : {0, 1, 2}) {
        const std::vector<Var> actual = results(fused, inputs, variant == 0 ? F32 : F64, variant == 2);
        CHECK(actual.back().dtype() == (variant == 0 ? F32 : F64));
        for (std::size_t i = 0; i < actual.size(); ++i)
            CHECK_CLOSE(actual[i], expected[i], variant == 0 ? 5e-5 : 1e-11);
    }
}

Var standard(const Var& x, const Axes& axes, double eps = 1e-5) {
    return (x - x.mean(axes, true)) / (x.variance(axes, true) + eps).sqrt();
}

/// For (N, C, L).
Var channels(const Var& x) { return x.unsqueeze(-1); }

/// `added` is finite, and leaves each query a key.
Var plain_attention(const List<Var>& x, const Var& added) {
    const Var scores = x[0].matmul(x[1].transpose()) / std::sqrt(x[0].shape()[-1]) + added;
    return (scores - scores.logsumexp(-1, true)).exp().matmul(x[2]);
}

Tensor future(const List<Var>& x) {
    const Int queries = x[0].shape()[-2], keys = x[1].shape()[-2];
    return tabulate({queries, keys}, [&](const Dims& at) { return keys - at[1] < queries - at[0] ? -1e4 : 0; });
}

TEST_CASE("the gradients of softmax and cross_entropy") {
    Inputs inputs;
    for (const Shape& shape : {Shape{3, 1}, Shape{5, 19}, Shape{2, 1100}, Shape{2, 5, 3}}) {
        const Tensor logits = inputs.reals(shape, -4, 4);
        check_against(OF(x[0].softmax()), OF(x[0].exp() / x[0].exp().sum(-1, true)), {logits});
        check_against(OF(x[0].log_softmax()), OF(x[0] - x[0].logsumexp(-1, true)), {layouts(logits)[1]});
        check_against(OF(nn::cross_entropy(x[0], x[1])),
                      OF((x[0].logsumexp(1, true) - x[0].gather(x[1].unsqueeze(1), 1)).mean()),
                      {logits, inputs.whole(shape.without(1), I64, 0, shape[1] - 1)});
    }
    const auto skipping = [](const Var& x) { return nn::cross_entropy(x, tensor({-100, 0})); };
    CHECK_SAME(gradient_at(tensor({{not_a_number, 1}, {3, 3}}), skipping), tensor({{0, 0}, {-0.5, 0.5}}));
    CHECK_SAME(nn::cross_entropy(Tensor::ones({0, 3}), Tensor::ones({0})), tensor({not_a_number}));
    CHECK_CLOSE(nn::cross_entropy(tensor({1e8, 1e8}), tensor(0)), tensor({0.6931472}), 1e-7);
}

TEST_CASE("layer_norm and rms_norm") {
    Inputs inputs;
    for (const Shape& shape : {Shape{5}, Shape{3, 3, 19}, Shape{270, 8}, Shape{2, 1100}}) {
        const Tensor rows = inputs.reals(shape), w = inputs.reals(shape[-1]), b = inputs.reals(shape[-1]);
        check_against(OF(nn::layer_norm(x[0], x[1], x[2])), OF(standard(x[0], -1) * x[1] + x[2]), {rows, w, b});
        check_against(OF(nn::rms_norm(x[0], x[1], 0.1)), OF(x[0] / (x[0].square().mean(-1, true) + 0.1).sqrt() * x[1]),
                      {layouts(rows)[1], layouts(w)[3]});
    }
    const Tensor cube = inputs.reals({2, 2, 3}), plane = inputs.reals({2, 3});

    const Tensor steps = tensor({-3, -1, 1, 3}, F64) / std::sqrt(5);
    for (const DType dtype : {F32, I32})
        CHECK_CLOSE(nn::layer_norm(tensor({40000, 40001, 40002, 40003}, dtype)), steps, 1e-5);
    CHECK_CLOSE(nn::layer_norm(tensor({16777212, 16777213, 16777214, 16777215})), steps, 1e-5);
    for (const Tensor& x : {steps.f32() * 1e30, steps.f32() * 1e-30, steps * 1e200, steps * 1e-200}) {
        CHECK_CLOSE(nn::layer_norm(x, {}, {}, 0), steps, 1e-6);
        CHECK_CLOSE(nn::rms_norm(x, {}, 0), steps, 1e-6);
    }
    CHECK_SAME(nn::layer_norm(tensor({{3e38, 3e38}, {1, not_a_number}})),
               tensor({{0, 0}, {not_a_number, not_a_number}}));
    CHECK_CLOSE(nn::rms_norm(tensor({0x1p-12})), tensor({0.57735027}), 1e-6);
    CHECK_SAME(gradient_at(tensor({1, 2}),
                           [](const Var& w) {
                               return nn::layer_norm(Tensor::ones({0, 2}), w);
                           }),
               tensor({0, 0}));
    CHECK_ERROR(ShapeError, nn::layer_norm(cube, tensor({1, 2})), "layer_norm", "weight must have shape (3), not (2)");
    CHECK_ERROR(ShapeError, nn::layer_norm(cube, plane, plane[0]), "bias must have shape (2, 3), not (3)");
    CHECK_ERROR(ShapeError, nn::rms_norm(plane, cube), "rms_norm", "fewer axes");
    CHECK_ERROR(Error, nn::rms_norm(plane, {}, -1), "rms_norm", "eps");
}

TEST_CASE("batch_norm") {
    Inputs inputs;
    const Tensor w = inputs.reals(3), b = inputs.reals(3), mean = inputs.reals(3), variance = inputs.reals(3, 1, 2);
    const Function frozen =
        OF((x[0] - channels(x[3])) / channels(x[4].f64() + 0.1).sqrt() * channels(x[1]) + channels(x[2]));
    for (const Shape& shape : {Shape{20, 3, 1}, Shape{1, 3, 5}, Shape{4, 3, 2}, Shape{3, 3, 19}}) {
        const Tensor batch = inputs.reals(shape);
        check_against(OF(nn::batch_norm(x[0], {}, {}, x[1], x[2], true)),
                      OF(standard(x[0], {0, 2}) * channels(x[1]) + channels(x[2])), {batch, w, b});
        const Function fused = OF(nn::batch_norm(x[0], x[3], x[4], x[1], x[2], false, 0.1));
        check_against(fused, frozen, {batch, w, b, mean, variance});
        check_against(fused, frozen, {batch, w, b, inputs.whole(3, I32), inputs.whole(3, I32, 1, 4)});
    }
    const Tensor images = inputs.reals({2, 3, 1, 2});
    CHECK_CLOSE(nn::batch_norm(tensor({{40000}, {40001}}), {}, {}, {}, {}, true, 0), tensor({{-1}, {1}}), 1e-6);
    // The first image, from which the mean is guessed, lies far from it.
    const Tensor lopsided = (inputs.reals({200, 1, 9}) + Tensor::arange(0, 200).eq(0).reshape(200, 1, 1) * 1e4).f32();
    for (const double scale : {1.0, 0x1p-90, 0x1p90})
        CHECK_CLOSE(nn::batch_norm(lopsided * scale, {}, {}, {}, {}, true, 0), standard(lopsided.f64(), {0, 2}, 0),
                    1e-6);
    CHECK_ERROR(ShapeError, nn::batch_norm(w, mean, variance), "batch_norm", "(N, C, ...)");
    CHECK_ERROR(ShapeError, nn::batch_norm(images, mean, tensor({1})), "variance must have shape (3), not (1)");
    CHECK_ERROR(ShapeError, nn::batch_norm(w.unsqueeze(0), {}, {}, w, b, true), "more than one value");
    CHECK_ERROR(Error, nn::batch_norm(images, {}, {}), "batch_norm", "mean and variance");
}

TEST_CASE("attention across tiles, layouts, masks and broadcast batches") {
    Inputs inputs;
    const Function causal = OF(nn::attention(x[0], x[1], x[2], true)), plain_causal = OF(plain_attention(x, future(x)));
    const Shape shapes[][3] = {{{1, 9}, {2, 600, 9}, {600, 3}},
                               {{2, 3, 3, 5}, {2, 1, 7, 5}, {3, 7, 70}},
                               {{4, 2}, {6, 2}, {2, 6, 1}},
                               {{3, 37, 9}, {3, 37, 9}, {3, 37, 17}},
                               {{110, 3}, {270, 3}, {270, 2}}};
    for (const auto& [q, k, v] : shapes) {
        const List<Tensor> x{inputs.reals(q, -3, 3), inputs.reals(k, -3, 3), inputs.reals(v)};
        check_against(causal, plain_causal, x);
        check_against(causal, plain_causal, {x[0] * 3, layouts(x[1])[1], x[2]}); // many queries rest on one key
    }
    const Tensor q = inputs.reals({2, 14, 3}), k = inputs.reals({2, 15, 3}), v = inputs.reals({2, 15, 4});
    for (std::size_t i = 1; i < 4; ++i)
        for (const Int queries : {1, 14})
            check_against(OF(nn::attention(x[0], x[1], x[2])), OF(plain_attention(x, tensor(0))),
                          {layouts(q.narrow(1, 0, queries))[i], layouts(k)[i], layouts(v)[i]});
    const Tensor late = Tensor::arange(0, 300).ge(280); // so the first tile is hidden
    check_against(OF(nn::attention(x[0], x[1], x[2], x[3], true)), OF(plain_attention(x, where(x[3], future(x), -1e4))),
                  {q, inputs.reals({300, 3}), inputs.reals({300, 2}), late});
    check_against(OF(nn::attention(x[0], x[1], x[2], x[3])), OF(plain_attention(x, where(x[3], future(x), -1e4))),
                  {q.narrow(1, 0, 1), inputs.reals({300, 3}), inputs.reals({300, 2}), late});
    const Tensor added = inputs.reals({3, 1, 14, 15});
    check_against(OF(nn::attention(x[0], x[1], x[2], x[3])), OF(plain_attention(x, x[3])), {q, k, v, added});
    check_against(OF(nn::attention(x[0], x[1], x[2], x[3].detach())), OF(plain_attention(x, x[3].detach())),
                  {q, k, v, added});

    CHECK_ERROR(ShapeError, nn::attention(q, v, v), "attention", "depth", "(2, 14, 3)", "(2, 15, 4)");
    CHECK_ERROR(ShapeError, nn::attention(q, k, q), "attention", "keys");
    CHECK_ERROR(ShapeError, nn::attention(q, k, Tensor::ones({3, 15, 1})), "attention", "batch axes");
    CHECK_ERROR(ShapeError, nn::attention(q, k, v, late), "mask, (300)", "(2, 14, 15)");
    CHECK_ERROR(DTypeError, nn::attention(q, k, v, added.dtype(I32)), "attention", "Bool", "I32");
}

TEST_CASE("attention under masks of every layout") {
    Inputs inputs;
    const Function masked = OF(nn::attention(x[0], x[1], x[2], x[3]));
    for (const Int queries : {1, 35}) {
        const Int keys = 103;
        const Tensor q = inputs.reals({2, queries, 2}), k = inputs.reals({keys, 2}), v = inputs.reals({keys, 1});
        const Tensor numbers = inputs.reals({2, queries, keys}).f32(), flags = numbers.gt(-0.3);
        for (const Tensor& mask : {numbers, flags}) {
            const Function plain =
                mask.dtype() == Bool ? OF(plain_attention(x, where(x[3], 0, -1e4))) : OF(plain_attention(x, x[3]));
            for (const Tensor& layout :
                 {mask, mask.narrow(1, 0, 1), mask.transpose().clone().transpose(), mask.flip(1), mask.flip(2)})
                check_against(masked, plain, {q, k, v, layout});
        }
        // A hidden key may hold anything, and a hidden query gives zeros.
        const Tensor is_real = Tensor::arange(0, keys).ne(97), asks = Tensor::arange(0, queries).ne(33).unsqueeze(1);
        const Tensor spoiled = where(is_real.unsqueeze(1), k, not_a_number), y = nn::attention(q, k, v, is_real);
        CHECK_SAME(nn::attention(q, spoiled, v, is_real), y);
        CHECK_SAME(nn::attention(q, spoiled, v, where(asks, is_real, false)), where(asks, y, 0));
        CHECK_SAME(nn::attention(q, k, v, asks), where(asks, nn::attention(q, k, v), 0));
    }
}

TEST_CASE("a query that sees no key gives zeros, and gets and sends no gradient") {
    const Tensor q = tensor({{1}, {2}}, F64), k = tensor({{3}}, F64), v = tensor({{4, 5}}, F64);
    for (const Function function :
         {OF(nn::attention(x[0], x[1], x[2], true)), OF(nn::attention(x[0], x[1], x[2], tensor({{0}, {1}}, Bool))),
          OF(nn::attention(x[0], x[1], x[2], tensor({{-inf}, {0}})))})
        check_against(function, OF(tensor({{0}, {1}}, F64) * x[2]), {q, k, v});
    check_against(OF(nn::attention(x[0], x[1], x[2])), OF(Tensor::zeros({2, 2})),
                  {q, k.narrow(0, 0, 0), v.narrow(0, 0, 0)});
    check_against(OF(nn::attention(x[0], x[1], x[2])), OF(Tensor::zeros({0, 2})), {q.narrow(0, 0, 0), k, v});
    CHECK_SAME(nn::attention(tensor({{not_a_number}, {1e30}}), k, v), tensor({{not_a_number, not_a_number}, {4, 5}}));
    CHECK_SAME(nn::attention(q.narrow(0, 0, 1), k, v, tensor({-inf})), tensor({{0, 0}}));
    CHECK_SAME(nn::attention(tensor({{not_a_number}}), k, v), tensor({{not_a_number, not_a_number}}));
    // A finite mask hides nothing if it is the same for all keys, however large.
    const auto uniform = [](const Var& x) { return nn::attention(tensor({{0}}), x, x, tensor(-1e30)); };
    CHECK_SAME(gradient_at(tensor({{1}, {2}}), uniform), tensor({{0.5}, {0.5}}));
    const auto twice = [](const Var& x) { return nn::attention(tensor({{0}, {0}}), x, x, tensor(-1e30)); };
    CHECK_SAME(gradient_at(tensor({{1}, {2}}), twice), tensor({{1}, {1}}));
}

TEST_CASE("attention's memory is not quadratic, forward or backward") {
    constexpr Int length = 1024; // the scores would take 4 MiB
    std::vector<char> buffer(512 << 10);
    Arena arena(buffer.data(), buffer.size());
    const Arena::Use use(arena);
    const Var q = Var::zeros({length, 2}), v = Var::ones({length, 2});
    const Var y = nn::attention(q, q, v, true);
    y.sum().backward();
    CHECK_CLOSE(y, v, 1e-6);
    CHECK_CLOSE(v.grad()[-1] * length, tensor({1, 1}), 1e-6);
}

TEST_CASE("attention of lone queries, for every size of a group of heads and across runs of keys") {
    Inputs inputs;
    for (const auto& [sharers, keys, depth, width] : {std::array<Int, 4>{1, 1, 16, 16},
                                                      {1, 203, 32, 80},
                                                      {2, 7, 16, 48},
                                                      {3, 130, 64, 64},
                                                      {5, 4500, 16, 16},
                                                      {17, 9, 16, 32}}) {
        const Tensor q = inputs.reals({2, sharers, 1, depth}, -3, 3), k = inputs.reals({2, 1, keys, depth}, -3, 3);
        const Tensor v = inputs.reals({2, 1, keys, width}), bias = inputs.reals({sharers, 1, keys}).f32();
        const Tensor late = Tensor::arange(0, keys).ge(keys * 2 / 3); // so whole runs are hidden
        const Tensor narrow_q = q.f32(), narrow_k = k.f32(), narrow_v = v.f32();
        const auto plain = [&](const Tensor& mask) { return plain_attention({q, k, v}, mask); };
        CHECK_CLOSE(nn::attention(narrow_q, narrow_k, narrow_v, true), plain(tensor(0)), 1e-5);
        CHECK_CLOSE(nn::attention(layouts(narrow_q)[1], narrow_k.flip(2), narrow_v.flip(2)), plain(tensor(0)), 1e-5);
        CHECK_CLOSE(nn::attention(narrow_q, narrow_k, narrow_v, bias), plain(bias), 1e-5);
        CHECK_CLOSE(nn::attention(narrow_q, where(late.unsqueeze(1), narrow_k, not_a_number), narrow_v, late),
                    plain(where(late, 0, -1e4)), 1e-5);
        const Tensor zeros = Tensor::zeros({2, sharers, 1, width});
        CHECK_SAME(nn::attention(narrow_q, narrow_k, narrow_v, tensor(-inf)), zeros);
        CHECK_SAME(nn::attention(narrow_q, where(late.unsqueeze(1), not_a_number, narrow_k), narrow_v),
                   zeros + not_a_number);
    }
}

TEST_CASE("attention on 16-bit floats gives what it gives on their widened copies, and so do its gradients") {
    Inputs inputs;
    const auto all = [](const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask) {
        const List<Var> leaves{Var::leaf(q), Var::leaf(k), Var::leaf(v)};
        const Var y = nn::attention(leaves[0], leaves[1], leaves[2], mask, true);
        std::vector<Var> found = grad((y * y).sum(), leaves);
        found.push_back(y);
        return found;
    };
    for (const auto& [queries, depth, width] : {std::array<Int, 3>{1, 32, 16}, {1, 5, 19}, {35, 16, 32}, {3, 19, 5}})
        for (const std::size_t layout : {0U, 1U, 3U}) {
            const DType of_k = layout == 1 ? BF16 : F16, of_v = layout == 0 ? BF16 : F16;
            const auto input = [&](const Shape& shape, DType dtype) {
                return layouts(inputs.reals(shape, -4, 4).dtype(dtype))[layout]; // many queries rest on one key
            };
            const Tensor q = input({6, queries, depth}, depth == 16 ? F32 : of_v), mask = inputs.reals({110}).gt(-0.8);
            const Tensor k = input({2, 120, depth}, of_k).narrow(1, 0, 110), v = input({2, 110, width}, of_v);
            const std::vector<Var> actual = all(q, k, v, mask), expected = all(q.f32(), k.f32(), v.f32(), mask);
            for (std::size_t i = 0; i < 4; ++i)
                CHECK_CLOSE(actual[i].f32(), expected[i], actual[i].dtype() == F32 ? 1e-4 : 1e-2);
            CHECK_CLOSE(nn::attention(q, v.narrow(2, 0, 1).broadcast_to(k.shape()), k),
                        nn::attention(q.f64(), v.f64().narrow(2, 0, 1).broadcast_to(k.shape()), k), 1e-5);
        }
}

/// The most bytes that `work` holds at once. The peak of `memory_stats` would be that of an earlier test.
template <class Work>
std::size_t peak_bytes(const Work& work) {
    std::vector<char> buffer(8 << 20);
    Arena arena(buffer.data(), buffer.size());
    const Arena::Use use(arena);
    work();
    return arena.peak();
}

TEST_CASE("attention and take make no widened copy of 16-bit floats, forward or backward") {
    for (const DType dtype : {F16, BF16}) {
        const Tensor table = Tensor::ones({8192, 64}, dtype), heads = table.reshape(2, 4096, 64); // 1 MiB
        nn::KVCache cache(5000);
        const nn::KeysAndValues held = cache.append(heads, heads);
        for (const Int queries : {1, 3}) {
            const auto attend = [&] {
                return nn::attention(Var::zeros({4, queries, 64}), held.keys, held.values, true);
            };
            CHECK(peak_bytes(attend) < 1U << 17);
            CHECK(peak_bytes([&] { attend().sum().backward(); }) < 1U << 20);
            const std::size_t before = memory_stats().live;
            const Var y = attend();
            CHECK(memory_stats().live - before < 1U << 14);
            CHECK_CLOSE(y, Tensor::ones(y.shape()), 1e-6);
        }
        Random random(1);
        nn::Embedding embedding(1, 1, random);
        embedding.weight = table;
        const Tensor ids = tensor({5, 8000, 5});
        CHECK(peak_bytes([&] {
                  const Var w = Var::ones({64});
                  ((embedding(ids) + table.take(ids, 0)) * w).sum().backward();
                  CHECK_SAME(w.grad(), Tensor::full({64}, 6));
              }) < 1U << 14);
    }
}

TEST_CASE("threads change no bit of the fused functions") {
    const Tensor input = Random(1).normal({300, 240}, F64), row = input[0];
    const auto compute = [&](int count) {
        const Threads threads(count);
        std::vector<std::vector<float>> all;
        for (const Function function :
             {OF(nn::layer_norm(x[0], x[1], x[1]).softmax()), OF(nn::batch_norm(x[0], {}, {}, x[1], x[1], true)),
              OF(nn::cross_entropy(x[0], Tensor::ones({300}))),
              OF(nn::attention(x[0].narrow(0, 0, 3).unsqueeze(1), x[0], x[0])),
              OF(nn::attention(x[0].narrow(1, 0, 4), x[0].narrow(1, 4, 4), x[0].narrow(1, 8, 4), true))})
            for (const Var& result : results(function, {input, row}, F32)) all.push_back(result.to_vector());
        return all;
    };
    CHECK(compute(1) == compute(3));
}

TEST_CASE("dropout") {
    Random random(1), same(1);
    const Var x = Var::ones({4000});
    CHECK_SAME(nn::dropout(x, 0.5, random, false), x);
    CHECK_SAME(nn::dropout(x, 0, random), x);
    const Var y = nn::dropout(x, 0.75, random);
    CHECK_SAME(y, nn::dropout(x.value(), 0.75, same));
    CHECK_SAME(y, y.ne(0) * 4);
    CHECK_CLOSE(y.mean(), tensor({1}), 0.05);
    y.sum().backward();
    CHECK_SAME(x.grad(), y);
    CHECK(nn::dropout(x, 0.75, random).ne(y).any().item() == 1);
    CHECK_SAME(nn::dropout(x, 1, random), x.zeros_like());
    CHECK_ERROR(Error, nn::dropout(x, 1.5, random), "dropout", "[0, 1]");
}

TEST_CASE("dropout's choices are independent, and follow positions whatever the dtype or layout") {
    const auto dropped = [](const auto& x) {
        Random random(2);
        return nn::dropout(x, 0.5, random);
    };
    const Tensor signs = dropped(Tensor::ones({1 << 16})) - 1;
    CHECK_CLOSE(signs.mean(), tensor({0}), 0.016); // four standard deviations
    for (const Int lag : {1, 2, 3, 8, 64, 256, 4096})
        CHECK_CLOSE((signs.slice(0, 0, -lag) * signs.slice(0, lag, 1 << 16)).mean(), tensor({0}), 0.016);
    CHECK_CLOSE(signs.reshape(256, 256).sum(1).square().mean() / 256, tensor({1}), 0.18);
    const Tensor values = Inputs().whole({3, 101});
    for (const Tensor& x : {values, values.dtype(I8), layouts(values)[1]})
        CHECK_SAME(dropped(x), values * (signs.narrow(0, 0, 303).reshape(3, 101) + 1));
}

TEST_CASE("mse_loss and bce_with_logits") {
    const Tensor logits = tensor({0, -2, 3}, F64), targets = tensor({1, 0.25, 0}, F64);
    CHECK_SAME(nn::mse_loss(tensor({0, 200}, U8), tensor({4, 0}, U8)), tensor({20008}));
    CHECK_SAME(nn::mse_loss(tensor({1, 3}), tensor(0)), tensor({5}));
    CHECK_SAME(nn::bce_with_logits(tensor({1000, -1000, 1000, -1000}), tensor({0, 0, 1, 1}, Bool)), tensor({500}));
    CHECK_ERROR(ShapeError, nn::mse_loss(logits.unsqueeze(1), targets), "mse_loss", "(3, 1)", "(3)");
    CHECK_ERROR(ShapeError, nn::bce_with_logits(logits, tensor({1, 0})), "bce_with_logits", "(3)", "(2)");
}

#undef OF

} // namespace test_nn_functions
