#include "nabla.hpp"
#include "cases.hpp"

namespace {

using namespace bench;
using nabla::Tensor;
using nabla::Var;

Job prepare(const Case& row) {
    const Layer& layer = row.layer;
    const Tensor x = random_tensor(layer.input(), 1), w = random_tensor(layer.weights(), 2);
    const auto options = nabla::ConvOptions().stride(layer.stride).padding(layer.pad()).groups(layer.groups);
    if (!row.is_backward) {
        const Tensor bias = random_tensor({layer.out}, 3);
        return job_of([=] { return x.conv2d(w, bias, options); });
    }
    const Tensor upstream = random_tensor(layer.output(), 4);
    const Var input = Var::leaf(x), weights = Var::leaf(w), output = input.conv2d(weights, options);
    const auto gradients = [=] {
        input.zero_grad();
        weights.zero_grad();
        output.zero_grad(); // a Var that is held gets a gradient too, and the peers add to none
        output.backward(upstream, /*retain_graph=*/true);
    };
    return {gradients, [=] {
                gradients();
                return joined(values_of(input.grad()), values_of(weights.grad()));
            }};
}

} // namespace

int main() { return serve_nabla(cases(), prepare); }
