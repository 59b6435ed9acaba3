// flags: -fno-exceptions -fno-rtti -DNABLA_NO_HEAP -DNABLA_NO_THREADS -DNABLA_NO_IO -DNABLA_NO_SIMD -Wsign-conversion
// Learns exclusive or in a static buffer, and then hears of an error through the handler.
#include "nablatensor.hpp"

using namespace nabla;

namespace {

char buffer[64 << 10];

bool learns() {
    Random random(1);
    const Tensor inputs = tensor({{0, 0}, {0, 1}, {1, 0}, {1, 1}});
    const Tensor labels = tensor({0, 1, 1, 0});
    const Var first = Var::leaf(random.normal({8, 2})), bias = Var::zeros({8});
    const Var second = Var::leaf(random.normal({2, 8}));
    optim::Adam adam({first, bias, second}, 0.05);
    double last = 1;
    for (int step = 0; step < 200; ++step) {
        adam.zero_grad();
        const Var loss = nn::cross_entropy(nn::linear(nn::linear(inputs, first, bias).tanh(), second), labels);
        loss.backward();
        adam.step();
        last = loss.item();
    }
    return last < 0.01;
}

bool layers_load_and_run() {
    Random random(2);
    nn::Sequential model{nn::Linear(2, 1, random), nn::Dropout(0.5, random), nn::Tanh()};
    model.load_state_dict({{"0.weight", tensor({{2, -1}})}, {"0.bias", tensor({0})}});
    model.eval();
    return model(tensor({1, 2})).item() == 0;
}

/// A microcontroller takes a Jacobian row by row.
bool differentiates() {
    const Tensor x = tensor({1, 2, 3}), weights = tensor({{1}, {10}});
    const Tensor slopes = jacobian([&](const Var& y) { return weights * y.square(); }, x);
    return slopes.shape() == Shape(2, 3, 3) && allclose(slopes, weights.unsqueeze(-1) * (2 * x).diag()) &&
           allclose(hessian([](const Var& y) { return (y * y * y).sum(); }, x), (6 * x).diag());
}

} // namespace

int main() {
    {
        Arena arena(buffer, sizeof buffer);
        const Arena::Use use(arena);
        if (!learns() || !layers_load_and_run() || !differentiates()) return 1;
        if (arena.used() != 0 || build_info().instruction_set != "scalar") return 2;
    }
    set_error_handler([](const char* message) {
        const bool explains =
            std::strstr(message, "zeros") && std::strstr(message, "(2, 3)") && std::strstr(message, "Arena");
        std::_Exit(explains ? 0 : 3);
    });
    static_cast<void>(Tensor::zeros({2, 3}));
    return 4;
}
