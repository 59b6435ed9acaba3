// Fits a decay and a peak to noisy measurements, by the method of Levenberg (1944) and Marquardt (1963).
//
//     curve_fit [FOLDER]    writes FOLDER/curve_fit.svg
#include "nablatensor.hpp"
#include "plot.hpp"

#include <iostream>

using namespace nabla;

namespace {

Var curve(const Var& p, const Var& t) { return p[0] * exp(-p[1] * t) + p[2] * exp(-square((t - p[3]) / p[4])); }

/// The parameters at the start and after each step that lowered the error.
std::vector<Tensor> fit(const Tensor& start, const Tensor& t, const Tensor& y) {
    const auto error = compile([&](const Var& p) { return nn::mse_loss(curve(p, t), y); });
    const auto step = compile([&](const Var& p, const Var& damping) {
        const Var slopes = jacfwd(curve)(p, t); // a row for each measurement, and a column for each parameter
        const Var normal = slopes.transpose().matmul(slopes);
        const Var damped = normal * (1 + damping * Tensor::eye(p.size(0), p.dtype()));
        return p + damped.solve((y - curve(p, t)).matmul(slopes));
    });

    std::vector<Tensor> path{start};
    double damping = 1;
    for (int attempt = 0; attempt < 100; ++attempt) {
        const Tensor next = step(path.back(), tensor(damping, DType::F64)).value();
        const double gain = 1 - (error(next) / error(path.back())).item();
        if (std::abs(gain) < 1e-9) break;
        if (gain > 0) path.push_back(next);
        damping *= gain > 0 ? 0.3 : 4; // more of it gives a shorter step, nearer to plain descent
    }
    return path;
}

} // namespace

int main(int argc, char** argv) try {
    Random random(0);
    const Tensor truth = tensor({3.0, 0.5, 1.5, 6.0, 0.8}, DType::F64);
    const Tensor t = Tensor::linspace(0, 10, 200, DType::F64);
    const Tensor y = curve(truth, t).value() + 0.1 * random.normal(t.shape(), DType::F64);

    const std::vector<Tensor> path = fit(tensor({1.0, 1.0, 0.5, 5.0, 2.0}, DType::F64), t, y);
    std::cout << "after " << path.size() - 1 << " steps: " << path.back() << "\nthe truth: " << truth << '\n';

    if (argc > 1) {
        plot::Panel steps("the curve, step by step", {0, 10}, {-0.5, 3.5}), result("the fit", {0, 10}, {-0.5, 3.5});
        for (const Tensor& p : path) steps.line(t, curve(p, t).value(), plot::grey);
        steps.line(t, curve(path.back(), t).value(), plot::orange);
        result.points(t, y, plot::blue).line(t, curve(path.back(), t).value(), plot::orange);
        plot::save(std::string(argv[1]) + "/curve_fit.svg", {steps.svg(), result.svg()});
    }
    if (!allclose(path.back(), truth, 0.1)) throw Error("it did not find the parameters");
    return 0;
} catch (const std::exception& error) {
    std::cerr << "curve_fit: " << error.what() << '\n';
    return 1;
}
