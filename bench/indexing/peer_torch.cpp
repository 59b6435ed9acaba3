#include "peer_torch.hpp"
#include "cases.hpp"

#include <ATen/TensorIndexing.h>

namespace {

using namespace bench;
using at::Tensor;

Tensor index_tensor(std::int64_t limit, const Sizes& sizes, unsigned seed) {
    return at::tensor(indices_below(limit, sizes, seed)).view(sizes);
}

Job with_mask(const Case& row, const Tensor& x) {
    const Tensor mask = random_tensor(row.shape, 2, false, 0, 1).lt(row.density);
    if (row.task == Task::Mask) return job_of([=] { return x.index({mask}); });
    if (row.task == Task::Nonzero) return job_of([=] { return mask.nonzero(); });
    if (row.task == Task::FillMask) return job_of([=] { return x.masked_fill_(mask, 0); });
    const Tensor values = x.index({mask}).neg();
    return job_of([=] { return Tensor(x).index_put_({mask}, values); });
}

Job prepare(const Case& row) {
    const Tensor x = random_tensor(row.shape, 1);
    if (row.density > 0) return with_mask(row, x);
    const int axis = row.axis;
    const Tensor i = index_tensor(x.size(axis), row.picks, 2);
    if (row.task == Task::Take) return job_of([=] { return x.index_select(axis, i); });
    if (row.task == Task::Gather) return job_of([=] { return x.gather(axis, i); });
    if (row.task == Task::Rows) return job_of([=] { return x.index({i}); });
    if (row.task == Task::Ends) {
        const Tensor j = index_tensor(x.size(-1), row.picks, 3);
        return job_of([=] { return x.index({i, at::indexing::Ellipsis, j}); });
    }
    const Tensor values = (row.task == Task::SetRows ? x.index({i}) : x.gather(axis, i)).neg();
    if (row.task == Task::SetRows) return job_of([=] { return Tensor(x).index_put_({i}, values); });
    if (row.task == Task::Scatter) return job_of([=] { return x.scatter(axis, i, values); });
    return job_of([=] { return x.scatter_add(axis, i, values); });
}

} // namespace

int main() { return serve_torch(cases(), prepare); }
