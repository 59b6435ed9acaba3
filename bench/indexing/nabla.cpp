#include "nabla.hpp"
#include "cases.hpp"

#include <memory>

namespace {

using namespace bench;
using nabla::Tensor;

/// For a function that writes to a tensor, which it alone owns.
template <class Write>
Job writing(const Tensor& start, const Write& write) {
    const auto x = std::make_shared<Tensor>(start.clone());
    return {[=] { write(*x); },
            [=] {
                write(*x);
                return values_of(*x);
            }};
}

Job with_mask(const Case& row, const Tensor& x) {
    const Tensor mask = random_tensor(row.shape, 2, false, 0, 1) < row.density;
    if (row.task == Task::Mask) return job_of([=] { return x[mask]; });
    if (row.task == Task::Nonzero) return job_of([=] { return mask.nonzero(); });
    if (row.task == Task::FillMask) return writing(x, [=](Tensor& y) { y.set({mask}, 0); });
    const Tensor values = -x[mask];
    return writing(x, [=](Tensor& y) { y.set({mask}, values); });
}

Job prepare(const Case& row) {
    const Tensor x = random_tensor(row.shape, 1);
    if (row.density > 0) return with_mask(row, x);
    const int axis = row.axis;
    const Tensor i = tensor_of(indices_below(x.size(axis), row.picks, 2), row.picks);
    if (row.task == Task::Take) return job_of([=] { return x.take(i, axis); });
    if (row.task == Task::Gather) return job_of([=] { return x.gather(i, axis); });
    if (row.task == Task::Rows) return job_of([=] { return x[i]; });
    if (row.task == Task::Ends) {
        const Tensor j = tensor_of(indices_below(x.size(-1), row.picks, 3), row.picks);
        return x.rank() == 2 ? job_of([=] { return x(i, j); }) : job_of([=] { return x(i, nabla::Slice(), j); });
    }
    // Values that land on one element are equal, so it does not matter which of them a library writes last.
    const Tensor values = row.task == Task::SetRows ? -x[i] : -x.gather(i, axis);
    if (row.task == Task::SetRows) return writing(x, [=](Tensor& y) { y.set({i}, values); });
    if (row.task == Task::Scatter) return job_of([=] { return x.scatter(i, values, axis); });
    return job_of([=] { return x.scatter_add(i, values, axis); });
}

} // namespace

int main() { return serve_nabla(cases(), prepare); }
