#include "nabla.hpp"
#include "task.hpp"

namespace {

using namespace bench;
using nabla::Tensor;

Tensor tensor(const Task& task, const Values& values, std::int64_t columns) {
    const nabla::Shape shape =
        task.count == 1 ? nabla::Shape{task.rows, columns} : nabla::Shape{task.count, task.rows, columns};
    return task.is_f64 ? Tensor::from(values, shape)
                       : Tensor::from(std::vector<float>(values.begin(), values.end()), shape);
}

Values transposed(const Tensor& x) { return values_of(x.transpose(-2, -1)); }

template <class Compute, class Convert>
Job job(const Task& task, const Compute& compute, const Convert& convert) {
    return checked_job(
        task, [=] { static_cast<void>(compute()); }, [=] { return convert(compute()); });
}

Job prepare(const Case& row) {
    const Task task = make_task(row);
    const Tensor a = tensor(task, task.a, task.columns), b = tensor(task, task.b, 1);
    switch (task.call) {
    case Call::solve:
        return job(
            task, [=] { return a.solve(b); },
            [](const Tensor& x) {
                return Factors{{}, values_of(x), {}};
            });
    case Call::cholesky:
        return job(
            task, [=] { return a.cholesky(); },
            [](const Tensor& l) {
                return Factors{values_of(l), {}, transposed(l)};
            });
    case Call::qr:
        return job(
            task, [=] { return a.qr(); },
            [](const auto& qr) {
                return Factors{values_of(qr.q), {}, values_of(qr.r)};
            });
    case Call::eigh:
        return job(
            task, [=] { return a.eigh(); },
            [](const auto& eigh) {
                return Factors{values_of(eigh.vectors), values_of(eigh.values), transposed(eigh.vectors)};
            });
    case Call::svd:
        return job(
            task, [=] { return a.svd(); },
            [](const auto& svd) {
                return Factors{values_of(svd.u), values_of(svd.s), transposed(svd.v)};
            });
    }
    return {};
}

} // namespace

int main() { return serve_nabla(cases(), prepare); }
