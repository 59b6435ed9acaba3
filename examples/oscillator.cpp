// A physics-informed network (Raissi, Perdikaris and Karniadakis, 2019). It learns the motion of a damped spring from
// the equation x'' + 2 damping x' + frequency² x = 0 and the start x(0) = 1, x'(0) = 0, and sees no measurement.
//
//     oscillator [FOLDER]    writes FOLDER/oscillator.svg
#include "nablatensor.hpp"
#include "plot.hpp"

#include <iostream>

using namespace nabla;

namespace {

constexpr double damping = 0.4, frequency = 3, duration = 4;

Tensor exact_position(const Tensor& t) {
    const double turning = std::sqrt(frequency * frequency - damping * damping);
    return exp(-damping * t) * (cos(turning * t) + damping / turning * sin(turning * t));
}

} // namespace

int main(int argc, char** argv) try {
    Random random(0);
    const nn::Sequential network{nn::Linear(1, 16, random), nn::Tanh(), nn::Linear(16, 16, random), nn::Tanh(),
                                 nn::Linear(16, 1, random)};

    // These are functions of one moment.
    const auto position = [&](const Var& t) { return network(2 * t - duration); };
    const auto velocity = grad(position);
    const auto acceleration = grad(velocity);
    const auto imbalance = [&](const Var& t) {
        return (acceleration(t) + 2 * damping * velocity(t)) / (frequency * frequency) + position(t);
    };
    const auto loss = compile([&](const Var& times) {
        const Var start = times[0];
        return vmap(imbalance)(times).square().mean() +
               0.1 * (square(position(start) - 1) + square(velocity(start) / frequency));
    });

    const Tensor times = Tensor::linspace(0, duration, 40).unsqueeze(1);
    const Tensor t = Tensor::linspace(0, duration, 200);
    const auto learned = [&] { return vmap(position)(t.unsqueeze(1)).value().flatten(); };
    plot::Panel progress("while it learns", {0, duration}, {-1, 1});

    optim::LBFGS optimizer(network.parameters(), 1, 50);
    for (int round = 0; round < 8; ++round) {
        progress.line(t, learned(), plot::grey);
        std::cout << "loss " << optimizer.step([&] { return loss(times); }) << '\n';
    }
    const double error = (learned() - exact_position(t)).abs().max().item();
    std::cout << "the largest error is " << error << '\n';

    if (argc > 1) {
        plot::Panel result("the network, and the exact motion", {0, duration}, {-1, 1});
        result.points(times, exact_position(times), plot::blue).line(t, learned(), plot::orange);
        plot::save(std::string(argv[1]) + "/oscillator.svg",
                   {progress.line(t, learned(), plot::orange).svg(), result.svg()});
    }
    if (!(error < 0.05)) throw Error("it did not learn the motion");
    return 0;
} catch (const std::exception& error) {
    std::cerr << "oscillator: " << error.what() << '\n';
    return 1;
}
