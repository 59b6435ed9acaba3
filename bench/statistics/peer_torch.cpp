#include "peer_torch.hpp"
#include "cases.hpp"

#include <ATen/ops/cdist.h>
#include <ATen/ops/sort.h>
#include <ATen/ops/topk.h>

namespace {

using namespace bench;
using at::Tensor;

Job prepare(const Case& row) {
    const Tensor x = random_tensor(row.sizes, 1);
    if (row.task == Task::Sort) return job_of([=] { return std::get<0>(at::sort(x, row.axis)); });
    if (row.task == Task::Topk) return job_of([=] { return std::get<0>(at::topk(x, row.count, row.axis)); });
    const Tensor y = random_tensor(row.other_points(), 2);
    return job_of([=] { return at::cdist(x, y); });
}

} // namespace

int main() { return serve_torch(cases(), prepare); }
