// vmap: its axes and errors, and what the table of operations does not reach.
#include "support.hpp"

#include <functional>

namespace vmap_test {

using namespace support;

/// One type for most functions, which keeps the compile time down.
using Function = std::function<Var(const List<Var>&)>;

Var mapped(const Function& f, const List<Var>& xs, std::initializer_list<Axis> axes = {}) { return vmap(f, axes)(xs); }

Var looped(const Function& f, const List<Var>& xs) {
    List<Var> results;
    for (Int at = 0; at < xs[0].shape()[0]; ++at) {
        List<Var> sample;
        for (const Var& x : xs) sample.push_back(x[at]);
        results.push_back(f(sample));
    }
    return stack(results);
}

#define OF_X(expression) [&](const List<Var>& x) -> Var { return expression; }

/// What the operations that are carried out amount to.
struct Work final : detail::Tracer {
    int operations = 0;
    Int largest = 0; ///< the most elements in a buffer that one of them made or showed

    void applied(const detail::Application& a) override {
        ++operations;
        for (int i = 0; i < a.primitive.outputs; ++i)
            if (a.outputs[i].defined()) largest = std::max(largest, detail::owner_of(a.outputs[i]).shape.numel());
    }
    bool repeats_draw(detail::StreamPosition&) override { return false; }
};

int operations_in(const Function& f, const List<Var>& xs, Int samples) {
    List<Var> fewer;
    for (const Var& x : xs) fewer.push_back(x.narrow(0, 0, samples));
    Work work; // NOLINT(misc-const-correctness)
    static_cast<void>(mapped(f, fewer));
    return work.operations;
}

/// It gives what a loop does, and takes no more operations for more samples.
void check_one_batch(const Function& f, const List<Var>& xs) {
    CHECK_CLOSE(mapped(f, xs), looped(f, xs), 1e-5);
    CHECK(operations_in(f, xs, 3) == operations_in(f, xs, 2));
}

Var joined(const List<Var>& pieces) {
    List<Var> flat;
    for (const Var& piece : pieces) flat.push_back(piece.flatten());
    return concat(flat);
}

TEST_CASE("vmap: axes, shared arguments and several results") {
    const Tensor a = Tensor::arange(0, 6, F32).reshape(2, 3), row = tensor({1, 10, 100}), column = tensor({1, 10});
    CHECK_SAME(mapped(OF_X(x[0].matmul(x[1])), {a, row}, {0, no_axis}), tensor({210, 543}));
    CHECK_SAME(mapped(OF_X(x[0].matmul(x[1])), {column, a}, {no_axis, 1}), tensor({30, 41, 52}));
    CHECK_SAME(mapped(OF_X(x[0] * x[1]), {a, row}, {-1, 0}), tensor({{0, 3}, {10, 40}, {200, 500}}));

    const List<Var> results = vmap([&](const Var& x) { return List<Var>{x.sum(), x, column}; })(a);
    CHECK_SAME(results[0], tensor({3, 12}).reshape(2, 1));
    CHECK_SAME(results[1], a);
    CHECK_SAME(results[2], tensor({{1, 10}, {1, 10}}));
}

TEST_CASE("vmap: nested, over one argument or over one each") {
    Random random(1);
    const Tensor a = random.normal({3, 5}), b = random.normal({4, 5}), logits = random.normal({2, 3, 4, 5});
    const Function distance = OF_X((x[0] - x[1]).norm(0));
    CHECK_CLOSE(mapped(OF_X(mapped(distance, x, {no_axis, 0})), {a, b}, {0, no_axis}), a.cdist(b), 1e-6);
    const Function loss = OF_X(nn::cross_entropy(x[0], x[1]));
    const List<Var> inputs{logits, random.randint(0, 5, {2, 3, 4})};
    CHECK_CLOSE(mapped(OF_X(mapped(loss, x)), inputs), looped(OF_X(looped(loss, x)), inputs), 1e-6);
}

TEST_CASE("vmap: a sample of rank 0 has as little say in the dtype as it has alone") {
    const Tensor bytes = tensor({100, -100}).dtype(I8), halves = tensor({0.1, 2049.0}).dtype(F16);
    const Tensor wide = Tensor::from(std::vector<double>{0.1, 1000.5}), whole = tensor({1000, 3}).dtype(I64);
    for (const Function& f : std::initializer_list<Function>{
             OF_X(x[0] * halves.f32()), OF_X(x[0].eq(halves.f32())), OF_X(where(bytes.gt(0), x[0], halves)),
             OF_X(x[1].minimum(bytes)), OF_X(x[1] + bytes), OF_X(x[0].f32() + wide[0]), OF_X(x[0] * bytes)}) {
        const Var actual = mapped(f, {wide, whole}), expected = looped(f, {wide, whole});
        CHECK(actual.dtype() == expected.dtype());
        CHECK_SAME(actual, expected);
    }
}

TEST_CASE("vmap: no samples, and samples with eight axes") {
    const Var w = Var::leaf(Tensor::ones({3, 2}));
    const Var none = mapped(OF_X(x[0].matmul(w).softmax()), {Tensor::ones({0, 3})});
    CHECK(none.shape() == Shape(0, 2));
    CHECK_SAME(grad(none.sum(), {w})[0], Tensor::zeros({3, 2}));

    const Tensor a = Tensor::arange(0, 12, F32).reshape(3, 4);
    const Function deep = OF_X(x[0].reshape(2, 1, 1, 1, 1, 1, 1, 2).transpose(0, 7).square().flatten());
    CHECK_SAME(mapped(deep, {a}), a.reshape(3, 2, 2).transpose().square().reshape(3, 4));
    CHECK_ERROR(ShapeError, mapped(OF_X(x[0].reshape(2, 1, 1, 1, 1, 1, 1, 2)), {a}), "vmap", "no axis for the batch");
}

TEST_CASE("vmap: errors name the call, and what one sample has") {
    const Tensor a = Tensor::ones({2, 3}), indices = tensor({0, 7}).dtype(I64);
    CHECK_ERROR(Error, mapped(OF_X(x[0]), {a}, {0, 0}), "vmap", "2 axes for 1 arguments");
    CHECK_ERROR(Error, mapped(OF_X(x[0]), {a}, {no_axis}), "vmap", "at least one argument");
    CHECK_ERROR(Error, mapped(OF_X(x[0]), {Tensor()}), "vmap", "undefined");
    CHECK_ERROR(ShapeError, mapped(OF_X(x[0]), {a}, {2}), "vmap", "no axis 2");
    CHECK_ERROR(ShapeError, mapped(OF_X(x[0]), {a, a}, {0, 1}), "vmap", "3 samples", "an earlier one 2");
    CHECK_ERROR(ShapeError, mapped(OF_X(x[0].matmul(a)), {a}), "matmul", "[shapes (3), (2, 3)]");
    CHECK_ERROR(ShapeError, mapped(OF_X(x[0].take(indices)), {a}), "take", "index 7", "axis 0 of extent 3");
    CHECK_ERROR(ShapeError, mapped(OF_X(x[0].take(x[1])), {a, indices}), "take", "index 7", "axis 0 of extent 3");
    CHECK_ERROR(ShapeError, mapped(OF_X(nn::cross_entropy(x[0], x[1])), {a, indices}), "cross_entropy", "label 7");
    CHECK_ERROR(LinalgError, mapped(OF_X(x[0].diag_embed().inv()), {tensor({{1, 2}, {1, 0}})}), "inv", "matrix (1)");
}

TEST_CASE("vmap: the loss of one sample does not disturb that of another") {
    const Tensor logits = tensor({3e38, 0.0, 3e38, 0.0, 0.0, 70.0, 0.0, 70.0, 1.0, 2.0, 3.0, 4.0}).f32();
    const Var losses = mapped(OF_X(nn::cross_entropy(x[0], x[1])),
                              {logits.reshape(3, 2, 2), tensor({{1, 1}, {1, -100}, {-100, -100}}).dtype(I64)});
    CHECK_CLOSE(losses.flatten() / tensor({3e38, std::exp(-70.0), 1.0}), tensor({1.0, 1.0, not_a_number}), 1e-5);
    const Tensor errors = tensor({{2e19, 0.0}, {1e-15, 1e-15}}).f32();
    CHECK_CLOSE(mapped(OF_X(nn::mse_loss(x[0], Tensor::zeros(2))), {errors}).flatten() / tensor({2e38, 1e-30}),
                tensor({1, 1}), 1e-6);
}

TEST_CASE("vmap: per-sample gradients of layers are one batch") {
    Random random(2);
    const nn::Conv2d convolution(2, 4, 3, random);
    const nn::Embedding embedding(6, 4, random);
    const nn::LayerNorm norm(4);
    const nn::MultiheadAttention attention(4, 2, random);
    const nn::Linear head(4, 3, random);
    List<Var> parameters;
    for (const List<Var>& own : {convolution.parameters(), embedding.parameters(), norm.parameters(),
                                 attention.parameters(), head.parameters()})
        for (const Var& parameter : own) parameters.push_back(parameter);
    const auto gradients = [&](const List<Var>& x) {
        const Var image = nn::batch_norm(convolution(x[0]), {}, {}, {}, {}, true).relu().max_pool2d(2);
        const Var tokens = concat({image.reshape(4, 4).transpose(), embedding(x[1])});
        return joined(grad(nn::cross_entropy(head(attention(norm(tokens)).mean(0)), x[2]), parameters));
    };
    check_one_batch(gradients, {random.normal({3, 1, 2, 6, 6}), random.randint(0, 6, {3, 2}), random.randint(0, 3, 3)});
}

TEST_CASE("vmap: recurrent layers, with shared weights and with those of an ensemble") {
    Random random(3);
    const nn::LSTM lstm(2, 3, random);
    nn::GRUCell cell(2, 3, random);
    const NoGrad no_grad;
    check_one_batch(OF_X(lstm(x[0]).output), {random.normal({3, 4, 2})});
    check_one_batch(OF_X(lstm(x[0]).output), {random.normal({3, 4, 5, 2})});
    const Tensor input = random.normal(2);
    check_one_batch(OF_X(cell(input, x[0])), {random.normal({3, 3})});
    const auto with_weights = [&](const List<Var>& x) {
        nn::GRUCell member = cell;
        member.weight_hh = x[1];
        return member(input, x[0]);
    };
    check_one_batch(with_weights, {random.normal({3, 3}), random.normal({3, 9, 3})});
}

TEST_CASE("vmap: a shared operand is not copied for each sample, nor is its gradient") {
    Random random(4);
    const Var w = Var::leaf(random.normal({16, 16}) + Tensor::eye(16) * 8);
    const List<Var> inputs{random.normal({4, 16}), random.randint(0, 16, 4)};
    for (const Function& f : std::initializer_list<Function>{
             OF_X(w.matmul(x[0])), OF_X(x[0].matmul(w)), OF_X(w.matmul(x[0].unsqueeze(1))), OF_X(nn::linear(x[0], w)),
             OF_X(w.take(x[1])), OF_X(w(x[1])), OF_X(w.solve(x[0])), OF_X(x[0].unsqueeze(0).cdist(w)),
             OF_X(nn::attention(x[0].unsqueeze(0), w, w))}) {
        const Var expected = grad(looped(f, inputs).square().sum(), {w})[0];
        Work work; // NOLINT(misc-const-correctness)
        CHECK_CLOSE(grad(mapped(f, inputs).square().sum(), {w})[0], expected, 1e-4);
        CHECK(work.largest == w.numel());
    }
}

#undef OF_X

} // namespace vmap_test
