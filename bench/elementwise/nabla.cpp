#include "nabla.hpp"
#include "cases.hpp"

namespace {

using namespace bench;
using nabla::Tensor;
using nabla::Var;

/// The gradient of `function(x)`.
template <class Function>
Job backward_job(const Tensor& x, const Tensor& upstream, const Function& function) {
    const Var leaf = Var::leaf(x);
    return job_of([=] {
        Var(leaf).zero_grad();
        function(leaf).backward(upstream);
        return leaf.grad();
    });
}

Job prepare(const Case& row) {
    const Tensor a = random_tensor(row.shape, 1, row.is_f64, row.low(), row.high());
    const Tensor b = random_tensor(row.other, 2, row.is_f64);
    const nabla::Axes axes(row.axes);
    const bool whole = row.axes.empty();
    const auto parameter = [&](unsigned seed) { return random_tensor(row.last_axis(), seed, row.is_f64); };
    switch (row.work) {
    case Work::add: return job_of([=] { return a + b; });
    case Work::mul: return job_of([=] { return a * b; });
    case Work::relu: return job_of([=] { return a.relu(); });
    case Work::chain: return job_of([=] { return (a * b + a).relu(); });
    case Work::greater: return job_of([=] { return a.gt(b); });
    case Work::where: return job_of([=, mask = a.gt(b)] { return nabla::where(mask, a, b); });
    case Work::exp: return job_of([=] { return a.exp(); });
    case Work::log: return job_of([=] { return a.log(); });
    case Work::tanh: return job_of([=] { return a.tanh(); });
    case Work::sigmoid: return job_of([=] { return a.sigmoid(); });
    case Work::gelu: return job_of([=] { return a.gelu(); });
    case Work::erf: return job_of([=] { return a.erf(); });
    case Work::sin: return job_of([=] { return a.sin(); });
    case Work::pow: return job_of([=] { return a.pow(b); });
    case Work::sum: return job_of([=] { return whole ? a.sum() : a.sum(axes); });
    case Work::mean: return job_of([=] { return whole ? a.mean() : a.mean(axes); });
    case Work::max: return job_of([=] { return whole ? a.max() : a.max(axes); });
    case Work::argmax: return job_of([=] { return a.argmax(axes[0], nabla::DType::I64); });
    case Work::variance: return job_of([=] { return whole ? a.variance() : a.variance(axes); });
    case Work::softmax: return job_of([=] { return a.softmax(axes[0]); });
    case Work::log_softmax: return job_of([=] { return a.log_softmax(axes[0]); });
    case Work::layer_norm:
        return job_of([=, w = parameter(3), bias = parameter(4)] { return nabla::nn::layer_norm(a, w, bias); });
    case Work::permute: return job_of([=] { return a.permute(axes).contiguous(); });
    case Work::gelu_backward: return backward_job(a, b, [](const Var& x) { return x.gelu(); });
    case Work::softmax_backward: return backward_job(a, b, [](const Var& x) { return x.softmax(); });
    case Work::layer_norm_backward: break;
    }
    return backward_job(a, b, [w = Var::leaf(parameter(3)), bias = Var::leaf(parameter(4))](const Var& x) {
        return nabla::nn::layer_norm(x, w, bias);
    });
}

} // namespace

int main() { return serve_nabla(cases(), prepare); }
