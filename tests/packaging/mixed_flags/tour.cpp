// flags: -DTOUR=plain
// A tour of the library, compiled once for each set of flags, with -DTOUR=name. It instantiates no template of the
// standard library itself but for those that hold our types, so whatever its objects share is our doing.
#include "tour.hpp"

#include <cstdio>
#include <iostream>

#define EXPECT(...) ((__VA_ARGS__) || std::printf("tour.cpp:%d: failed\n", __LINE__) + failures++)

namespace {

using namespace nabla;

int failures = 0;

bool near(const Tensor& a, const Tensor& b) { return (a - b).abs().max().item() < 1e-3; }

void visit_tensors(Random& random) {
    const Tensor x = random.normal({6, 6}), identity = Tensor::eye(6);
    EXPECT(near(x.exp().log(), x) && near(x.sin().square() + x.cos().square(), tensor(1)));
    EXPECT(near(x.abs().pow(0.5), x.abs().sqrt()) && near(x.softmax(1).sum(1), tensor(1)));
    EXPECT(near(x.sort(1).values.slice(1, 0, 1).flatten(), x.min(1)) && x.argmax(0).max().item() < 6);
    EXPECT(near(x.cumsum(0).slice(0, 5, 6).flatten(), x.sum(0)) && near(x.stddev().square(), x.variance()));
    EXPECT(near(concat({x, x}, 0).mean(), x.mean()) && near(einsum("ij,jk->ik", x, identity), x));
    EXPECT(near(x.take(random.permutation(6), 0).product(), x.product()));
    EXPECT((Tensor::ones({400000}) + 1).sum().item() == 800000);
    EXPECT(tensor({0.5, -2.5}).to_string() == "[ 0.5 -2.5]");
    EXPECT(identity.to_vector<float>()[7] > 0 && identity.to_vector2d<double>().size() == 6);
    std::cout << Tensor::arange(0, 3) << '\n';

    const Tensor a = x.matmul(x.transpose()) + identity;
    const auto [u, s, v] = a.svd();
    EXPECT(near(s.flip(0), a.eigvalsh()) && near(a.qr().r.diagonal().abs().log().sum(), s.log().sum()));
    EXPECT(near(a.matmul(a.try_solve(x).value()), x) && near(a.lstsq(x), a.inv().matmul(x)));
    EXPECT(near(a.cholesky().cholesky_solve(identity), a.pinv()));
    try {
        EXPECT(!x.reshape({5}).defined());
    } catch (const ShapeError&) {
    }
}

void visit_tape(Random& random) {
    const Var x = Var::leaf(random.normal({5}));
    const auto cube = [](const Var& y) { return y * y * y; };
    checkpoint(cube, x).sum().backward();
    EXPECT(near(x.grad(), 3 * x.value().square()));
    EXPECT(near(jacobian(cube, x.value()).diagonal(), x.grad()));
    EXPECT(static_cast<bool>(gradcheck([](const Var& y) { return y.tanh().norm(); }, x.value())));
}

void visit_transforms(Random& random) {
    const Var x = Var::leaf(random.normal({5}));
    const auto slopes = compile(vmap(grad([](const Var& y) { return y * y * y; })));
    slopes(x).sum().backward();
    EXPECT(near(slopes(x.value()).value(), 3 * x.value().square()) && near(x.grad(), 6 * x.value()));
}

void visit_layers(Random& random) {
    nn::Sequential model{nn::Conv2d(1, 2, 3, random),
                         nn::BatchNorm2d(2),
                         nn::ReLU(),
                         nn::MaxPool2d(2),
                         nn::Flatten(),
                         nn::LayerNorm(8),
                         nn::Dropout(0.1, random),
                         &twice,
                         nn::Linear(8, 3, random)};
    optim::AdamW optimizer(model.parameters());
    const Tensor images = random.normal({4, 1, 6, 6}), labels = tensor({0, 1, 2, 0}, DType::I64);
    nn::cross_entropy(model(images), labels).backward();
    optimizer.step();

    save_safetensors("tour.safetensors", model.state_dict());
    nn::Sequential copy = nn::clone(model);
    copy.load_state_dict(load_safetensors("tour.safetensors"));
    model.eval();
    copy.eval();
    EXPECT(near(copy(images).value(), model(images).value()) && copy.named_parameters().size() == 8);
    save_npy("tour.npy", images);
    EXPECT(near(load_npy("tour.npy"), images) && !try_load_npz("tour.npy"));

    const Var steps = random.normal({3, 2, 4});
    const nn::GRU recurrent(4, 4, random);
    const nn::MultiheadAttention attention(4, 2, random);
    EXPECT(recurrent.parameters().size() == 4 && attention(steps, steps, steps).shape() == steps.shape());
}

} // namespace

namespace TOUR {

bool tour() {
    Random random(1);
    visit_tensors(random);
    visit_tape(random);
    visit_transforms(random);
    visit_layers(random);
    return failures == 0;
}

nn::Sequential make_model(Random& random) { return {nn::Linear(3, 3, random), nn::Tanh()}; }

Var apply(const nn::Sequential& model, const Tensor& x) { return model.at<nn::Linear>(0)(x); }

std::size_t count_parameters(const nn::Module& module) { return module.parameters().size(); }

State state() { return {memory_stats().live, num_threads(), (Var::ones({}) * 2).requires_grad()}; }

} // namespace TOUR
