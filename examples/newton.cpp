// Newton's method against gradient descent, in Rosenbrock's curved valley, whose lowest point is (1, 1).
//
//     newton [FOLDER]    writes FOLDER/newton.svg
#include "nablatensor.hpp"
#include "plot.hpp"

#include <iostream>

using namespace nabla;

namespace {

Var valley(const Var& p) { return (1 - p[0]).square() + 5 * (p[1] - p[0].square()).square(); }

/// Jumps to the bottom of the parabola that has the same slope and curvature.
Tensor newton_step(const Tensor& p) {
    const auto [height, slope] = value_and_grad(valley, p);
    return p - hessian(valley, p).solve(slope);
}

Tensor descent_step(const Tensor& p) { return p - 0.02 * value_and_grad(valley, p).grad; }

/// Every point on the way to the bottom, one in each row.
Tensor walk(Tensor (*step)(const Tensor&)) {
    std::vector<Tensor> points{tensor({-1.2, 1.0}, DType::F64)};
    while (points.size() < 10000 && (points.back() - 1).norm() > 1e-6) points.push_back(step(points.back()));
    return stack(points);
}

std::string draw(const std::string& method, const Tensor& points) {
    const plot::Range x{-1.5, 1.5}, y{-1, 2};
    const Tensor heights = valley(plot::grid(x, y, 60).movedim(-1, 0)).value();
    const Tensor xs = points(Slice(), 0), ys = points(Slice(), 1);
    return plot::Panel(method + ": " + std::to_string(points.size(0) - 1) + " steps", x, y)
        .shade(heights.log1p() / 8, plot::blue)
        .line(xs, ys, plot::orange)
        .points(xs, ys, plot::orange)
        .svg();
}

} // namespace

int main(int argc, char** argv) try {
    const Tensor newton = walk(newton_step);
    const Tensor descent = walk(descent_step);
    std::cout << "Newton's method:\n" << newton << "\ngradient descent takes " << descent.size(0) - 1 << " steps\n";

    if (argc > 1)
        plot::save(std::string(argv[1]) + "/newton.svg", {draw("gradient descent", descent), draw("Newton", newton)});
    if (newton.size(0) > 10 || !allclose(newton[-1], newton[-1].ones_like())) throw Error("it did not converge");
    return 0;
} catch (const std::exception& error) {
    std::cerr << "newton: " << error.what() << '\n';
    return 1;
}
