// Gradient descent, written out: a line through noisy points.
//
//     fit_line [FOLDER]    writes FOLDER/fit_line.svg
#include "nablatensor.hpp"
#include "plot.hpp"

#include <iostream>

using namespace nabla;

int main(int argc, char** argv) try {
    const Tensor x = Tensor::linspace(-1, 1, 40);
    const Tensor y = 2 * x + 1 + 0.3 * Random(0).normal({40});

    plot::Panel picture("the line, every fifth step", {-1, 1}, {-2, 4});
    std::vector<double> losses;

    Var slope = Var::leaf(tensor(0.0));
    Var intercept = Var::leaf(tensor(0.0));
    for (int step = 0; step < 60; ++step) {
        const Var prediction = slope * x + intercept;
        const Var loss = (prediction - y).square().mean();
        losses.push_back(loss.item());
        if (step % 5 == 0) picture.line(x, prediction.value(), plot::grey);

        slope.zero_grad(); // backward adds to what is there
        intercept.zero_grad();
        loss.backward();

        const NoGrad no_grad; // the update is not part of the function
        slope -= 0.2 * slope.grad();
        intercept -= 0.2 * intercept.grad();
    }
    std::cout << "y = " << slope << " x + " << intercept << '\n';

    picture.points(x, y, plot::blue).line(x, (slope * x + intercept).value(), plot::orange);
    if (argc > 1) plot::save(std::string(argv[1]) + "/fit_line.svg", {picture.svg(), plot::losses(losses, 3)});

    // The best line has a formula, which is short because x has mean 0.
    const double best_slope = (dot(x, y) / dot(x, x)).item();
    if (!(std::abs(slope.item() - best_slope) + std::abs(intercept.item() - y.mean().item()) < 1e-3))
        throw Error("the line is not the best one");
    return 0;
} catch (const std::exception& error) {
    std::cerr << "fit_line: " << error.what() << '\n';
    return 1;
}
