// A small network learns to tell two spirals apart, which no straight line can.
//
//     decision_boundary [FOLDER]    writes FOLDER/decision_boundary.svg
#include "nablatensor.hpp"
#include "plot.hpp"

#include <iostream>

using namespace nabla;

namespace {

constexpr int per_class = 100;

/// Rows (x, y): one noisy arm, and then the opposite one.
Tensor spirals(Random& random) {
    const Tensor radius = Tensor::linspace(0.2, 1.8, per_class);
    const Tensor arm = stack({radius * (4 * radius).cos(), radius * (4 * radius).sin()}, 1);
    return concat({arm, -arm}) + 0.06 * random.normal({2 * per_class, 2});
}

std::string draw(const std::string& title, const nn::Sequential& model, const Tensor& samples) {
    const NoGrad no_grad;
    const plot::Range range{-2, 2};
    const Tensor belief = model(plot::grid(range, range, 60)).value().softmax();
    const Slice first_arm(0, per_class), second_arm(per_class, {});
    return plot::Panel(title, range, range)
        .shade(0.3 * belief(ellipsis, 0), plot::blue)
        .shade(0.3 * belief(ellipsis, 1), plot::orange)
        .points(samples(first_arm, 0), samples(first_arm, 1), plot::blue)
        .points(samples(second_arm, 0), samples(second_arm, 1), plot::orange)
        .svg();
}

} // namespace

int main(int argc, char** argv) try {
    Random random(0);
    const Tensor points = spirals(random);
    const Tensor labels = tensor({0, 1}).repeat_interleave(per_class);

    const nn::Sequential model{nn::Linear(2, 32, random), nn::ReLU(), nn::Linear(32, 32, random), nn::ReLU(),
                               nn::Linear(32, 2, random)};
    const std::string before = draw("before training", model, points);
    std::vector<double> losses;

    optim::Adam optimizer(model.parameters(), 0.01);
    for (int step = 0; step < 200; ++step) {
        const Var loss = nn::cross_entropy(model(points), labels);
        optimizer.zero_grad();
        loss.backward();
        optimizer.step();
        losses.push_back(loss.item());
    }

    const Tensor unseen = spirals(random);
    const double accuracy = (model(unseen).argmax(1) == labels).mean().item();
    std::cout << 100 * accuracy << "% of new points are classified correctly\n";

    if (argc > 1)
        plot::save(std::string(argv[1]) + "/decision_boundary.svg",
                   {before, draw("after training", model, points), plot::losses(losses, 0.8)});
    if (accuracy < 0.95) throw Error("the network has not learned the spirals");
    return 0;
} catch (const std::exception& error) {
    std::cerr << "decision_boundary: " << error.what() << '\n';
    return 1;
}
