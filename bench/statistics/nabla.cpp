#include "nabla.hpp"
#include "cases.hpp"

namespace {

using namespace bench;
using nabla::Tensor;

Job prepare(const Case& row) {
    const Tensor x = random_tensor(row.sizes, 1);
    if (row.task == Task::Sort) return job_of([=] { return x.sort(row.axis).values; });
    if (row.task == Task::Topk) return job_of([=] { return x.topk(row.count, row.axis).values; });
    const Tensor y = random_tensor(row.other_points(), 2);
    return job_of([=] { return x.cdist(y); });
}

} // namespace

int main() { return serve_nabla(cases(), prepare); }
