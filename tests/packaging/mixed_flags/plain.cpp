// Passes a Var through the layers that this processor can run, checks the value and the gradient against plain loops,
// and prints how many layers that were.
#include "layers.hpp"

#include <cmath>
#include <cstdio>
#include <vector>

namespace {

using namespace nabla;
using Numbers = std::vector<double>;

constexpr std::size_t rows = 37, size = 53;

double reference(Numbers x, const Numbers& weights, int layers) {
    for (int layer = 0; layer < layers; ++layer) {
        Numbers y(x.size());
        for (std::size_t i = 0; i < y.size(); ++i) {
            for (std::size_t k = 0; k < size; ++k) y[i] += x[i / size * size + k] * weights[k * size + i % size];
            const double t = std::tanh(y[i]);
            y[i] = layer == 0 ? t : layer == 1 ? std::exp(t) : t * t;
        }
        x = y;
    }
    double sum = 0;
    for (const double value : x) sum += value;
    return sum;
}

Numbers waves(std::size_t count, double frequency) {
    Numbers numbers(count);
    for (std::size_t i = 0; i < count; ++i) numbers[i] = 0.3 * std::sin(frequency * static_cast<double>(i * i));
    return numbers;
}

} // namespace

int main() {
    const int layers = __builtin_cpu_supports("avx512vl") ? 3 : __builtin_cpu_supports("avx2") ? 2 : 1;
    const Numbers input = waves(rows * size, 0.7), weights = waves(size * size, 1.3);
    const Tensor w = Tensor::from(weights, {size, size});
    const Var x = Var::leaf(Tensor::from(input, {rows, size}));
    Var y = plain_layer(x, w);
    if (layers > 1) y = haswell_layer(y, w);
    if (layers > 2) y = skylake_layer(y, w);
    const Var sum = y.sum();
    sum.backward();

    const Numbers gradient = x.grad().to_vector<double>(), direction = waves(input.size(), 2.1);
    constexpr double step = 1e-5;
    Numbers ahead = input, behind = input;
    double slope = 0;
    for (std::size_t i = 0; i < input.size(); ++i) {
        ahead[i] += step * direction[i];
        behind[i] -= step * direction[i];
        slope += gradient[i] * direction[i];
    }
    const double expected_slope = (reference(ahead, weights, layers) - reference(behind, weights, layers)) / (2 * step);
    std::printf("%d\n", layers);
    return std::abs(sum.item() - reference(input, weights, layers)) < 1e-9 && std::abs(slope - expected_slope) < 1e-5
               ? 0
               : 1;
}
