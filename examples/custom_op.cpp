// An operation of our own, and how gradcheck catches a mistake in its gradient.
//
//     custom_op
#include "nablatensor.hpp"

#include <iostream>

using namespace nabla;

namespace {

/// The arctangent of each element, computed outside the library, as if that had no `atan`.
Tensor arctangents(const Tensor& x) {
    std::vector<double> values = x.to_vector<double>();
    for (double& value : values) value = std::atan(value);
    return Tensor::from(values, x.shape()).dtype(x.dtype());
}

Var arctan(const Var& x) {
    const auto rule = [](const Var& upstream, const List<Var>& inputs, const Var& /*output*/) {
        return List<Var>{upstream / (1 + inputs[0].square())};
    };
    return custom_op("arctan", {x}, arctangents(x.value()), rule);
}

/// The same, but the rule forgets the square.
Var mistaken_arctan(const Var& x) {
    const auto rule = [](const Var& upstream, const List<Var>& inputs, const Var& /*output*/) {
        return List<Var>{upstream / (1 + inputs[0])};
    };
    return custom_op("arctan", {x}, arctangents(x.value()), rule);
}

} // namespace

int main() try {
    const Tensor x = tensor({0.0, 1.0, 2.0});
    const GradCheck right = gradcheck(arctan, x);
    const GradCheck wrong = gradcheck(mistaken_arctan, x);
    std::cout << "the right rule " << (right ? "passes" : "fails") << '\n'
              << "at element " << wrong.input_element << " the wrong rule gives " << wrong.analytic
              << ", but the slope is " << wrong.numeric << '\n';

    // The rule is written in operations, so it has a derivative too: -2x / (1 + x²)², which is -0.5 at 1.
    const double curvature = hessian(arctan, tensor(1.0)).item();
    std::cout << "the second derivative at 1 is " << curvature << '\n';
    if (!right || wrong || curvature != -0.5) throw Error("the checks came out wrong");
    return 0;
} catch (const std::exception& error) {
    std::cerr << "custom_op: " << error.what() << '\n';
    return 1;
}
