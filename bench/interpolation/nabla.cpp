#include "nabla.hpp"
#include "cases.hpp"

namespace {

using namespace bench;
using nabla::Interpolation;
using nabla::Tensor;
using nabla::Var;

Interpolation mode_of(const Case& row) {
    if (row.mode == Mode::Nearest) return Interpolation::Nearest;
    if (row.mode == Mode::Cubic) return Interpolation::Bicubic;
    return row.size.size() == 1 ? Interpolation::Linear : Interpolation::Bilinear;
}

Job prepare(const Case& row) {
    const Tensor x = random_tensor(row.input, 1);
    const nabla::Dims size = row.size;
    const Interpolation mode = mode_of(row);
    if (!row.is_backward) return job_of([=] { return nabla::nn::interpolate(x, size, mode); });
    const Tensor upstream = random_tensor(row.output(), 2);
    const Var input = Var::leaf(x), output = nabla::nn::interpolate(input, size, mode);
    return job_of([=] {
        input.zero_grad();
        output.zero_grad(); // a result that is held would add up its gradients too
        output.backward(upstream, /*retain_graph=*/true);
        return input.grad();
    });
}

} // namespace

int main() { return serve_nabla(cases(), prepare); }
